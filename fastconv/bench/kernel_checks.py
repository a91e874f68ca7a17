"""Static checks of a layer's SASS: errors for spills and races, and performance warnings."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .. import testing
from ..planning.cost import estimate_occupancy
from ..planning.device import DEVICES, DeviceProperties
from ..planning.roofline import estimate_roofline_us
from ..planning.views import cdiv, round_up
from ..runtime.compiled_code import read_usage
from ..testing.observers import observe_plans
from ..tuning.cases import Case
from . import sass

#: What an H100 can issue in the time that it needs to read and write one 16-bit element.
_INSTRUCTIONS_PER_OUTPUT = 39
#: Two for each of a multiprocessor's four schedulers.
_MAX_EXPOSED_WARPS = 8
_MAX_LAUNCHES = {"forward": 3, "backward": 6}


class KernelStats(NamedTuple):
    #: "forward" or "backward".
    direction: str
    name: str
    programs: int
    #: Programs divided by the number that the device can run concurrently.
    waves: float
    #: Instructions for each element that it stores.
    per_output: float | None
    code: sass.SassCode

    @property
    def convolves(self) -> bool:
        return is_convolution_kernel(self.name)

    def __str__(self) -> str:
        return f"{self.direction} {self.name}"


class Inspection(NamedTuple):
    configs: list[str]
    kernels: list[KernelStats]
    #: Bytes moved, over those of passes that each move their three tensors once.
    traffic: float
    workspace_bytes: int
    warnings: tuple[str, ...] = ()

    @property
    def launch_counts(self) -> dict[str, int]:
        return collections.Counter(kernel.direction for kernel in self.kernels)

    @property
    def faults(self) -> list[str]:
        """What no kernel may do, on any device: spill registers, or race."""
        spills = [
            f"{k} spills {k.code.spill_bytes} bytes" for k in self.kernels if k.code.spill_bytes
        ]
        races = [f"{k} reloads registers that are in use" for k in self.kernels if k.code.may_race]
        return spills + races

    @property
    def severity(self) -> tuple[float, ...]:
        return len(self.faults), len(self.warnings), self.traffic


def is_convolution_kernel(name: str) -> bool:
    return "prop" in name or "grad" in name


def inspect_case(capability: int, case: Case) -> Inspection:
    """Compile a case and read its code. Nothing runs."""
    device, kernels, plans = DEVICES[capability], [], []
    for is_forward, passes in itertools.groupby(case.passes, lambda pass_: pass_ == "forward"):
        part, direction = case.select_passes(list(passes)), "forward" if is_forward else "backward"
        with (
            part.activate(),
            testing.dry_run(capability) as launches,
            observe_plans(lambda plan, _: plans.append(plan)),
        ):
            part.run(part.make_tensors())
        for launch in launches:
            code, programs = sass.read_cubin(launch.cubin), launch.grid[0]
            waves = programs / (_get_occupancy(launch, device) * device.multiprocessors)
            per_output = code.per_output(case.dtype.itemsize)
            kernels.append(KernelStats(direction, launch.name, programs, waves, per_output, code))
    configs = [config.name for plan in plans for config in plan.configs]
    min_bytes = sum(case.get_problem(pass_).min_bytes for pass_ in case.passes)
    traffic = sum(plan.bytes_moved for plan in plans) / min_bytes
    inspection = Inspection(configs, kernels, traffic, max(plan.workspace_bytes for plan in plans))
    return inspection._replace(warnings=tuple(iter_warnings(case, inspection, device)))


def iter_warnings(case: Case, inspection: Inspection, device: DeviceProperties) -> Iterator[str]:
    """Signs of slow code. Only a timing can say whether they matter."""
    for direction, count in inspection.launch_counts.items():
        if count > _MAX_LAUNCHES[direction]:
            yield f"{count} launches {direction}"

    problem = case.get_problem(case.passes[0])
    arithmetic_us, memory_us = estimate_roofline_us(problem)
    if device.capability != 90 or problem.dtype.itemsize != 2 or max(arithmetic_us, memory_us) < 10:
        return
    params, c_in, c_out = problem.params, problem.input.shape[1], problem.output.shape[1]
    is_small_window = max(problem.weight.shape[2:]) <= 7 and max(params.stride) == 1
    for kernel in (kernel for kernel in inspection.kernels if kernel.convolves):
        if params.groups == 1 and min(c_in, c_out) >= 64:
            yield from _iter_dense_warnings(kernel, device, arithmetic_us > memory_us)
        cost = kernel.per_output if kernel.direction == "forward" else None
        if 1 < params.groups == c_in and is_small_window and (cost or 0) > _INSTRUCTIONS_PER_OUTPUT:
            yield f"{kernel} takes {cost:.0f} instructions an output"


def _iter_dense_warnings(
    kernel: KernelStats, device: DeviceProperties, is_compute_bound: bool
) -> Iterator[str]:
    if not kernel.code.uses_hgmma:
        yield f"{kernel} does not use HGMMA"
    if is_compute_bound and kernel.code.serialised:
        yield f"{kernel} waits after every HGMMA"
    if kernel.programs < 0.7 * (count := device.multiprocessors):
        yield f"{kernel} has {kernel.programs} programs for {count} multiprocessors"
    if not kernel.code.copies_asynchronously:
        yield f"{kernel} has no async or TMA copies"
    if is_compute_bound and (load := kernel.code.per_tensor_cycle or 0) > 1:
        yield f"{kernel} takes {load:.2f} loop instructions a tensor-core cycle"


def is_exposed(launch: testing.Launch, device: DeviceProperties) -> bool:
    """Whether a multiprocessor holds too few of its warps to cover their blocking loads."""
    if not launch.has_blocking_loads:
        return False
    programs = min(_get_occupancy(launch, device), cdiv(launch.grid[0], device.multiprocessors))
    return programs * launch.warps <= _MAX_EXPOSED_WARPS


def _get_occupancy(launch: testing.Launch, device: DeviceProperties) -> int:
    allotted = round_up(read_usage(launch.cubin).registers, 8)  # Allocated in units of 8.
    return estimate_occupancy(device, launch.warps, allotted, launch.shared_bytes)
