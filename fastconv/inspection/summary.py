"""`summary`: a model's convolutions, with their sizes and what runs them."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .. import conversion, torch_private
from ..fusion import installing
from ..ops import autocast
from ..ops.arguments import check_model
from ..ops.plain_conv import make_conv_problem
from ..ops.routing import DTYPES
from ..planning.device import DeviceProperties
from ..planning.roofline import estimate_roofline_us
from ..problem import PASSES, Pass, Problem
from ..runtime import choices
from ..runtime.target import can_run_kernels, get_device_properties
from .conv_calls import LAYERS, ConvCall, find_calls
from .meta_inputs import copy_to_meta
from .summary_table import LayerSummary, PlanChoice, Summary


def summary(model: nn.Module, /, *example_inputs: Any, **keyword_inputs: Any) -> Summary:
    """A table of the convolutions in ``model(*example_inputs, **keyword_inputs)``.

    It runs a copy of the model on the meta device, so it needs no GPU and does no arithmetic.
    """
    check_model(model)
    with torch.inference_mode(False), torch.no_grad():
        (args, kwargs), tensors = copy_to_meta((example_inputs, keyword_inputs))
        try:
            calls, stop_reason = find_calls(model, args, kwargs)
        except (TypeError, AttributeError) as error:
            if tensors:
                raise
            advice = "summary takes example tensors, such as torch.empty(1, 3, 224, 224)"
            raise TypeError(f"{advice}, and got none") from error
    # A tensor on the model's compute device: a GPU, else the CPU, else meta.
    tensors += model.parameters()
    sample = min(tensors, key=lambda t: (t.is_meta, t.is_cpu), default=torch.empty(0))
    gpu = get_device_properties(sample.device if can_run_kernels(sample) else torch.device("meta"))
    layers = tuple(_summarize_layer(call, model, gpu, sample.device) for call in calls)

    parameter_counts = {}
    for call in calls:
        for tensor in torch_private.find_tensors([call.weight, call.bias]):
            # A weight that is computed for each call is a new tensor each time.
            key = id(tensor) if isinstance(tensor, nn.Parameter) else (call.path, tensor.shape)
            parameter_counts[key] = tensor.numel()
    notes = [f"FLOPs and bounds are of the forward pass. Plans are for the {gpu.name}."]
    if not (can_run_kernels(sample) or sample.is_meta) and any(c.uses_fastconv for c in calls):
        notes.append(f"These tensors are on {sample.device}, where PyTorch runs every layer.")
    if any(installing.ATTRIBUTE in vars(module) for module in model.modules()):
        notes.append("Plans are for the layers unfused; see fastconv.fusion_report for the rest.")
    if stop_reason:
        notes.append(f"The table ends where the model first {stop_reason}.")
        warnings.warn(notes[-1], stacklevel=2)
    called = {call.path for call in calls}
    if paths := [p for p, m in model.named_modules() if isinstance(m, LAYERS) and p not in called]:
        notes.append(f"{'Not reached' if stop_reason else 'Not called'}: {', '.join(paths)}.")
    if not any(map(nn.parameter.is_lazy, model.parameters())):
        total_count = sum(map(Tensor.numel, model.parameters()))
        notes.append(f"The whole model has {total_count:,} parameters.")
    return Summary(layers, sum(parameter_counts.values()), tuple(notes), complete=not stop_reason)


def _summarize_layer(
    call: ConvCall, model: nn.Module, gpu: DeviceProperties, device: torch.device
) -> LayerSummary:
    tensors = (call.input, call.weight, call.output, call.bias, call.residual)
    input, weight, output, bias, residual = autocast.cast_tensors(*tensors, device=device.type)
    backward = make_conv_problem(input, weight, call.params, grad=output)
    if call.uses_fastconv:
        forward = make_conv_problem(input, weight, call.params, bias=bias, residual=residual)
        problems = zip((forward, backward, backward), PASSES, strict=True)
        plans = {pass_: _get_plan_choice(problem, pass_, gpu) for problem, pass_ in problems}
    else:
        reason = _get_fallback_reason(call, model.get_submodule(call.path))
        plans = dict.fromkeys(PASSES, PlanChoice("PyTorch", "", reason))
    unbatched = len(call.layer_input_shape) == call.input.ndim - 1
    arithmetic, memory = estimate_roofline_us(backward)
    return LayerSummary(
        call.path,
        call.layer_input_shape,
        tuple(call.output.shape[unbatched:]),
        tuple(call.weight.shape),
        weight.numel() + (0 if call.bias is None else call.bias.numel()),
        backward.flops,
        "compute" if arithmetic > memory else "memory",
        plans,
    )


def _get_plan_choice(problem: Problem, pass_: Pass, gpu: DeviceProperties) -> PlanChoice:
    if not (problem.input.numel and problem.output.numel):
        return PlanChoice("none", "", "the tensors are empty")
    passes = [(problem, each) for each in (PASSES[:1] if pass_ == "forward" else PASSES[1:])]
    names = [choices.get_tuned_name(*c, gpu) for c in choices.list_choices(passes)]
    index = passes.index((problem, pass_))
    if (config := choices.get_configs(passes, gpu, names)[index]) is None:
        return PlanChoice("PyTorch", "", "tuning found it faster")
    is_tuned = config.name in (names[index], names[-1])
    reason = "tuning found it fastest" if is_tuned else config.reason
    return PlanChoice(config.algorithm, config.name, reason)


def _get_fallback_reason(call: ConvCall, module: nn.Module) -> str:
    if call.input.dtype not in DTYPES:
        return f"our kernels do not take {call.input.dtype}"
    is_layer = isinstance(module, torch_private.ConvNd)
    if is_layer and (reason := conversion.get_layer_status(module).reason):
        return reason
    return "the module calls PyTorch's function itself; fastconv.enabled() reaches such calls"
