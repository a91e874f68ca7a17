"""Running CPU tensors through the kernels: interpreted, or compiled without a GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from ..planning.device import DEVICES, DeviceProperties
from ..planning.plan import KernelLaunch, Plan
from ..runtime import context, kernels
from ..runtime.compiled_code import list_blocking_pointers
from ..runtime.launcher import Launcher, make_triton_launcher


@dataclass(frozen=True)
class Launch:
    name: str
    grid: tuple[int, int, int]
    warps: int
    shared_bytes: int
    cubin: bytes = field(repr=False)
    #: The bytes that it reads and writes, counting each operand once.
    bytes_moved: int = 0
    #: Whether it loads an operand of at least `bytes_moved / 10` without an asynchronous copy.
    has_blocking_loads: bool = False


def interpreted() -> contextlib.AbstractContextManager[None]:
    """Run CPU tensors through Triton's interpreter, with the plans of an H100."""
    return context.override(cpu_backend="interpreter")


@contextlib.contextmanager
def dry_run(capability: int = 90, *, compile: bool = True) -> Iterator[list[Launch]]:
    """Send CPU tensors the way that CUDA tensors go, and record the launches.

    Kernels are compiled for that compute capability and checked against its limits. Nothing runs,
    so results are never written. With ``compile=False`` the calls are only planned, and a launch
    has no `cubin` and no `shared_bytes`.
    """
    if capability not in DEVICES:
        raise ValueError(f"capability must be one of {tuple(DEVICES)}, but got {capability!r}")
    if triton.knobs.runtime.interpret:
        raise RuntimeError("dry_run compiles kernels, which TRITON_INTERPRET=1 rules out")
    drivers, driver = triton.runtime.driver, _get_dry_driver(DEVICES[capability], compile)
    # Asking for `drivers.active` would raise on a machine with no GPU.
    previous_driver, outer_launches = drivers._active, driver.launches
    driver.launches = []
    drivers.set_active(driver)
    try:
        with context.override(cpu_backend="driver"):
            yield driver.launches
    finally:
        drivers.set_active(previous_driver)
        driver.launches = outer_launches


class _DryDriver:
    """The subset of Triton's driver interface that compiling and launching use."""

    def __init__(self, device_properties: DeviceProperties, compiles: bool) -> None:
        self.device_properties, self.compiles = device_properties, compiles
        self.launches: list[Launch] = []
        self.utils = self

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.device_properties.capability, 32)

    def get_current_device(self) -> int:
        # Triton caches by device index, so each architecture needs its own.
        return self.device_properties.capability

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_device_interface(self) -> _DryDriver:
        return self

    def get_device_name(self, device: int) -> str:
        return self.device_properties.name

    def get_device_properties(self, device: int) -> dict[str, int]:
        gpu = self.device_properties
        return {"multiprocessor_count": gpu.multiprocessors, "max_shared_mem": gpu.shared_bytes}

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[Any, ...]:
        # With no module, Triton has nothing to unload from whichever driver is active by then.
        return None, cubin, 0, 0, 1024

    def launcher_cls(self, source: object, metadata: Any) -> Callable[..., None]:
        def launch(x: int, y: int, z: int, stream: int, *rest: Any) -> None:
            launch_metadata, *hooks = rest[2:5]
            for hook in hooks:
                if hook is not None:
                    hook(launch_metadata)

        return launch

    def make_recording_launcher(
        self,
        plan: Plan,
        names: Sequence[str],
        get_upcoming_launches: Callable[[], Iterable[KernelLaunch]],
    ) -> Launcher:
        """A `Launcher` for `plan` that appends its launches to `self.launches`."""
        records = list(map(_make_launch_record, plan.launches))
        calls = kernels.load_calls(plan.launches, get_upcoming_launches) if self.compiles else []
        for index, call in enumerate(calls):
            code = {"shared_bytes": call.kernel.metadata.shared, "cubin": call.kernel.kernel}
            count = len(call.pointers) - len(call.launch.list_tail_pointers())
            blocking = [call.pointers[i] for i in list_blocking_pointers(call.kernel) if i < count]
            largest = max((pointer.bytes for pointer in blocking), default=0)
            blocks = 10 * largest >= records[index].bytes_moved
            records[index] = replace(records[index], **code, has_blocking_loads=blocks)
        launch_all = make_triton_launcher(calls, names, torch.device("cpu"))

        def launch_and_record(stream: int, addresses: list[int]) -> None:
            launch_all(stream, addresses)
            self.launches += records

        return launch_and_record


def _make_launch_record(launch: KernelLaunch) -> Launch:
    grid = (launch.programs, 1, 1)
    if launch.programs >= 2**31:
        raise RuntimeError(f"{launch.name}: the grid {grid} is past CUDA's limits")
    return Launch(launch.name, grid, launch.warps, 0, b"", launch.bytes_moved)


@functools.cache
def _get_dry_driver(device_properties: DeviceProperties, compiles: bool) -> _DryDriver:
    return _DryDriver(device_properties, compiles)
