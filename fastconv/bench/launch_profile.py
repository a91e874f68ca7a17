"""The time of each launch of a model's step, beside its roofline on the GPU that ran it."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..grouping import group_by
from ..inspection.conv_calls import find_calls
from ..ops.ranks import normalize_shape
from ..planning.plan import Plan
from ..problem import PASSES, Shape
from ..tables import format_shape
from ..testing.observers import observe_plans
from ..tuning import timing
from ..tuning.cases import override_attributes
from . import models
from .entries import DTYPES
from .kernel_checks import is_convolution_kernel
from .steps import Run

_REPLAY_COUNT = 5
#: The sizes of the copy and of the matrix multiplication that measure the GPU's peak rates.
_COPY_BYTES, _MATRIX_SIDE = 2**29, 8192
#: A convolution's weight shape, and its output shape without the batch.
_LayerKey = tuple[Shape, Shape]


class LaunchProfile(NamedTuple):
    """One launch. For a kernel that is not fastconv's, only `kernel` and `time_us` are known."""

    kernel: str
    layer: str = ""
    shapes: str = ""
    passes: str = ""
    config: str = ""
    bytes_moved: int = 0
    flops: int = 0
    roofline_us: float = 0.0
    time_us: float = 0.0

    @property
    def loss_us(self) -> float:
        return self.time_us - self.roofline_us

    @property
    def roofline_ratio(self) -> float | None:
        return self.time_us / self.roofline_us if self.roofline_us else None


class PeakRates(NamedTuple):
    bytes_per_us: float
    flops_per_us: float


class StepProfile(NamedTuple):
    #: In launch order.
    launches: list[LaunchProfile]
    rates: PeakRates


def profile_run(device: torch.device, run: Run) -> StepProfile:
    """Profile replays of one step in a CUDA graph."""
    model = models.create_model(run)
    plans: list[Plan] = []
    with run.activate():
        timing.profile_kernels(list)  # The profiler must be loaded before a graph is instantiated.
        rates = _measure_peak_rates(device, run.dtype)
        step = models.make_step(device, run, model)
        layer_names = _collect_layer_names(model, step.input)
        step()  # The first step also creates the optimizer's state.
        with observe_plans(lambda plan, _: plans.append(plan)):
            step()
        graph = timing.capture_graph([step])
        replays = [timing.profile_kernels(graph.replay) for _ in range(_REPLAY_COUNT)]
    timing.release_memory()
    return StepProfile(_join_times(_iter_launches(plans, layer_names, rates), replays), rates)


def _measure_peak_rates(device: torch.device, dtype_name: str) -> PeakRates:
    dtype, uses_tf32 = DTYPES[dtype_name]
    source = torch.randint(256, (_COPY_BYTES,), dtype=torch.uint8, device=device)
    matrix = torch.randn(_MATRIX_SIDE, _MATRIX_SIDE, dtype=dtype, device=device)
    copy_us = timing.measure_graph_us([source.clone])
    precision = "tf32" if uses_tf32 else "ieee"
    with override_attributes(torch.backends.cuda.matmul, fp32_precision=precision):
        matmul_us = timing.measure_graph_us([lambda: matrix @ matrix])
    return PeakRates(2 * _COPY_BYTES / copy_us, 2 * _MATRIX_SIDE**3 / matmul_us)


def _collect_layer_names(model: nn.Module, input: Tensor) -> dict[_LayerKey, list[str]]:
    """The names of the convolutions with each key, in call order."""
    with torch.no_grad():
        calls, _ = find_calls(model, [torch.empty(input.shape, device="meta")], {})
    by_key = group_by(calls, lambda call: _get_layer_key(call.weight.shape, call.output.shape))
    return {key: [call.path for call in group] for key, group in by_key.items()}


def _get_layer_key(weight_shape: Shape, output_shape: Shape) -> _LayerKey:
    return normalize_shape(weight_shape), normalize_shape(output_shape)[1:]


def _iter_layer_labels(
    plans: Sequence[Plan], layer_names: Mapping[_LayerKey, list[str]]
) -> Iterator[str]:
    """A label for each plan. Layers of equal shapes are told apart by the order of their calls."""
    keys = [
        (_get_layer_key(problem.weight.shape, problem.output.shape), pass_)
        for plan in plans
        for problem, pass_ in plan.passes[:1]
    ]
    call_counts, remaining_keys = collections.Counter(keys), iter(keys)
    seen_counts: collections.Counter[object] = collections.Counter()
    label = ""
    for plan in plans:
        if not plan.passes:
            yield label and f"after {label}"
            continue
        key = layer_key, pass_ = next(remaining_keys)
        names = layer_names.get(layer_key, [])[:: 1 if pass_ == "forward" else -1]
        label = names[seen_counts[key]] if len(names) == call_counts[key] else " or ".join(names)
        seen_counts[key] += 1
        yield label


def _iter_launches(
    plans: Sequence[Plan], layer_names: Mapping[_LayerKey, list[str]], rates: PeakRates
) -> Iterator[LaunchProfile]:
    for plan, layer in zip(plans, _iter_layer_labels(plans, layer_names), strict=True):
        launches = [launch for launch in plan.launches if launch.programs]
        convolution_count = sum(is_convolution_kernel(launch.name) for launch in launches)
        passes = [pass_ for _, pass_ in plan.passes if pass_ in PASSES]
        configs = [config.name for config in plan.configs]
        is_one_to_one = len(passes) == len(configs) == convolution_count
        total_flops = sum(problem.flops for problem, pass_ in plan.passes if pass_ in PASSES)
        index = 0
        for launch in launches:
            flops, selected = 0, slice(None)
            if is_convolution_kernel(launch.name):
                flops = total_flops // convolution_count
                selected = slice(index, index + 1) if is_one_to_one else selected
                index += 1
            yield LaunchProfile(
                *(launch.name, layer, _format_shapes(plan), "+".join(passes[selected])),
                " | ".join(configs[selected]),
                launch.bytes_moved,
                flops,
                max(launch.bytes_moved / rates.bytes_per_us, flops / rates.flops_per_us),
            )


def _format_shapes(plan: Plan) -> str:
    """Of a convolution's input and weight, or else of the plan's result."""
    if (problem := next((each for each, pass_ in plan.passes if pass_ in PASSES), None)) is None:
        shape = max((each.layout.shape for each in plan.results), key=len, default=())
        return format_shape(shape)
    shapes = f"{format_shape(problem.input.shape)} * {format_shape(problem.weight.shape)}"
    return f"{shapes} s{stride}" if (stride := max(problem.params.stride)) > 1 else shapes


def _join_times(
    launches: Iterator[LaunchProfile], replays: Sequence[list[timing.KernelTime]]
) -> list[LaunchProfile]:
    """Give each kernel of the replays its median time, and the next of `launches` of its name."""
    by_name = group_by(launches, lambda launch: launch.kernel)
    # The profiler can drop events, so only the complete replays count.
    complete_replays = [replay for replay in replays if len(replay) == max(map(len, replays))]
    profiles = []
    for kernel_times in zip(*complete_replays, strict=True):
        name = kernel_times[0].name
        launch = by_name[name].pop(0) if by_name.get(name) else LaunchProfile(name)
        time_us = statistics.median(each.time_us for each in kernel_times)
        profiles.append(launch._replace(time_us=time_us))
    if missing_count := sum(map(len, by_name.values())):
        raise RuntimeError(f"PyTorch's profiler did not report {missing_count} of the launches")
    return profiles
