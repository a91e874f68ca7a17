"""The planner: pure functions from a problem and device properties to a plan. All heuristics.

`get_default_config` and `list_candidates` give configurations, and `plan_*` make launches of them.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..problem import PASSES, Buffer, Pass, Problem, Shape, TensorLayout
from ..stages import has_implicit_store
from . import backward, conv1x1_bn, keys, measured, ranking, workspace
from .builder import PlanBuilder
from .conv_operands import get_conv_operands
from .device import DeviceProperties
from .frames import expand_operands
from .plan import Config, KernelLaunch, Plan, list_result_buffers
from .ranking import get_zero_workspace_config
from .restride import add_restride_copies
from .views import TensorView

__all__ = [
    "Config",
    "KernelLaunch",
    "Plan",
    "get_default_config",
    "list_candidates",
    "plan_backward",
    "plan_forward",
]
#: For each pass, the module with its `get_default_config` and `list_candidates` by the cost model.
_CHOOSERS = dict.fromkeys(PASSES, ranking) | {"backward": backward, "statistics": conv1x1_bn}


def get_default_config(problem: Problem, pass_: Pass, device: DeviceProperties) -> Config:
    """The configuration that runs unless the layer was tuned."""
    config = _find_measured_config(problem, pass_, device)
    return config or _CHOOSERS[pass_].get_default_config(problem, pass_, device)


def list_candidates(problem: Problem, pass_: Pass, device: DeviceProperties) -> tuple[Config, ...]:
    """All configurations that can run `pass_`, the default first."""
    configs = _CHOOSERS[pass_].list_candidates(problem, pass_, device)
    first = _find_measured_config(problem, pass_, device)
    return (first, *(config for config in configs if config != first)) if first else configs


def list_occupancy_variants(
    problem: Problem, pass_: Pass, device: DeviceProperties
) -> tuple[Config, ...]:
    """The cost model's first choice with one program more, and one fewer, on a multiprocessor."""
    if pass_ == "statistics":
        return ()
    first = _CHOOSERS[pass_].list_candidates(problem, pass_, device)[0]
    conv = get_conv_operands(problem, pass_)
    return tuple(filter(None, (first.with_extra_occupancy(n, conv, device) for n in (1, -1))))


def _find_measured_config(problem: Problem, pass_: Pass, device: DeviceProperties) -> Config | None:
    """The fastest in this GPU model's committed timings, if it is still a candidate."""
    choices = measured.load_data(device.name).choices
    if not choices or not all(type(size) is int for size in problem.input.shape):
        return None
    if (name := choices.get(keys.format_key(problem, pass_))) is None:
        return None
    if pass_ in PASSES and "@" not in name:  # This needs no ranking.
        configs = tuple(ranking.iter_legal_configs(problem, pass_, device))
    else:
        configs = _CHOOSERS[pass_].list_candidates(problem, pass_, device)
        configs += list_occupancy_variants(problem, pass_, device)
    return next((config for config in configs if config.name == name), None)


def plan_forward(problem: Problem, device: DeviceProperties, config: Config) -> Plan:
    plan = _build_forward(problem, device, config)
    if not workspace.is_within_limit(plan, problem, backward=False):
        config = get_zero_workspace_config(problem, "forward", device)
        plan = _build_forward(problem, device, config)
    return _add_copies(plan, problem, device, problem.input.shape, problem.output.shape)


def plan_backward(
    problem: Problem,
    device: DeviceProperties,
    needs: tuple[bool, bool, bool],
    input_config: Config | None,
    weight_config: Config | None,
) -> Plan:
    """The gradients of input, weight and bias, as far as needed.

    A kernel of the pass "backward" is passed as both `input_config` and `weight_config`.
    """
    for pair in _iter_workspace_fallbacks(problem, device, input_config, weight_config):
        plan = _build_backward(problem, device, needs, *pair)
        if workspace.is_within_limit(plan, problem, backward=True):
            break
    return _add_copies(plan, problem, device, problem.output.shape, problem.input.shape)


def _add_copies(
    plan: Plan, problem: Problem, device: DeviceProperties, source: Shape, result: Shape
) -> Plan:
    """The prologue runs on a value of the shape `source`, and the epilogue on one of `result`."""
    if problem.spatial_rank == 2:
        return plan
    operands = (
        Buffer("input", problem.input, problem.dtype),
        Buffer("weight", problem.weight, problem.get_weight_dtype("forward")),
        Buffer("grad", problem.output, problem.dtype),
    )
    stages = expand_operands(problem.prologue, source) + expand_operands(problem.epilogue, result)
    stages += expand_operands(problem.input_prologue, result)
    return add_restride_copies(plan, device, operands, stages)


def _iter_workspace_fallbacks(
    problem: Problem, device: DeviceProperties, dgrad: Config | None, wgrad: Config | None
) -> Iterator[tuple[Config | None, Config | None]]:
    """Two configurations that each keep to the workspace limit may not do so together."""
    yield dgrad, wgrad
    dgrad = dgrad and dgrad.with_splits(1)
    yield dgrad, wgrad
    yield dgrad, wgrad and wgrad.with_splits(1)
    wgrad = wgrad and get_zero_workspace_config(problem, "weight_grad", device)
    yield dgrad, wgrad
    yield dgrad and get_zero_workspace_config(problem, "input_grad", device), wgrad


def _build_forward(problem: Problem, device: DeviceProperties, config: Config) -> Plan:
    builder = PlanBuilder(device)
    builder.add_pass(config, get_conv_operands(problem, "forward"))
    return builder.finish(_list_results(problem, Buffer("output", problem.output, problem.dtype)))


def _list_results(problem: Problem, output: Buffer) -> tuple[Buffer, ...]:
    """Of the pass that runs the epilogue."""
    return list_result_buffers(problem.epilogue) + (output,) * has_implicit_store(problem.epilogue)


def _build_backward(
    problem: Problem,
    device: DeviceProperties,
    needs: tuple[bool, bool, bool],
    input_config: Config | None,
    weight_config: Config | None,
) -> Plan:
    builder, weight_dtype = PlanBuilder(device), problem.get_weight_dtype("weight_grad")
    if needs[2]:
        grad = TensorView.from_buffer("grad", problem.output, problem.dtype)
        builder.request_bias_grad(grad, weight_dtype)
    convs = [get_conv_operands(problem, pass_) for pass_ in PASSES[1:]]
    for conv in convs:  # The bias's gradient needs the prologue even if neither pass runs.
        builder.declare_operands(conv)
    if input_config and input_config.computes_both_gradients:
        builder.add_pass(input_config, get_conv_operands(problem, "backward"))
    else:
        for config, conv, need in zip((input_config, weight_config), convs, needs, strict=False):
            if config and need:
                builder.add_pass(config, conv)
    results: list[Buffer] = []
    if needs[0]:
        results += _list_results(problem, Buffer("input_grad", problem.input_grad, problem.dtype))
    if needs[1]:
        results.append(Buffer("weight_grad", problem.weight_grad, weight_dtype))
    if needs[2]:
        results.append(Buffer("bias_grad", TensorLayout(grad.size[1:2], (1,)), weight_dtype))
    return builder.finish(results)
