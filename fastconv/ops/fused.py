"""Convolutions and pointwise passes with any `stages`, and the ops that graphs hold for them.

A call returns the results of its stages, in order. It computes in the dtype of its input, and
rounds a weight of another dtype to that. Where a gradient is needed the stages run unfused:
`autograd.norm` has the functions with a fused backward.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..problem import ConvParams, Stage
from ..runtime.target import can_run_kernels
from ..stages import store
from ..stages.program import Program, from_text, to_text
from . import autocast, conv1x1_bn, conv_ops, fused_ops, library, weights
from .routing import select_route

FUSED_OPS: dict[str, type[fused_ops.FusedOp]] = {
    "pointwise": fused_ops.PointwiseOp,
    "forward": fused_ops.ConvForwardOp,
    "backward": fused_ops.ConvBackwardOp,
    "statistics": conv1x1_bn.GramStatisticsOp,
    "gradients": conv1x1_bn.GramGradientsOp,
    "weights": weights.PrepareWeightsOp,
}
#: PyTorch can functionalize a mutating op only if its schema has a fixed number of results.
MUTATING_OP_RESULT_COUNT = 4
_REFERENCE_OPERATORS = fused_ops.TORCH_OPERATORS._replace(conv=conv_ops)


def run_conv(
    input: Tensor,
    weight: Tensor,
    params: ConvParams,
    epilogue: Sequence[Stage],
    prologue: Sequence[Stage] = (),
) -> list[Tensor]:
    """`params` has no activation. Autocast applies to the input."""
    if torch_private.is_any_autocast_enabled():
        (input,) = autocast.cast_tensors(input)
    return run_program(Program("forward", tuple(prologue), tuple(epilogue), params), input, weight)


def run_pointwise(input: Tensor, stages: Sequence[Stage]) -> list[Tensor]:
    return run_program(Program("pointwise", (), tuple(stages)), input)


def run_conv_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    params: ConvParams,
    needs: Sequence[bool],
    epilogue: Sequence[Stage] = (store(),),
    prologue: Sequence[Stage] = (),
    weight_grad_dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """The results of `epilogue` on the input's gradient, then the weight's and the bias's.

    Each comes only if `needs` says so. `prologue` runs on `grad`.
    """
    chains = tuple(prologue), tuple(epilogue) * needs[0]
    if weight_grad_dtype == weight.dtype or not any(needs[1:]):
        weight_grad_dtype = None
    program = Program("backward", *chains, params, tuple(needs), weight_grad_dtype)
    return run_program(program, input, weight, grad)


def run_program(program: Program, *inputs: Tensor) -> list[Tensor]:
    """Run a program that holds its operands."""
    program, read, written = program.extract_operands(*inputs)
    tensors = [*read, *written]
    route = select_route(inputs[0], *tensors)
    if route == "torch" or needs_gradient(tensors):
        return run_reference(program, tensors)
    if route == "eager":
        return launch_program(program, tensors)
    if not written:
        op = torch.ops.fastconv.fused.exported if torch.compiler.is_exporting() else _fused_op
        return op(read, to_text(program))
    count = len(FUSED_OPS[program.kind].allocate_results(program, *tensors))
    return list(_mutating_op(read, written, to_text(program))[:count])


def make_entry(
    program: Program, *tensors: Tensor | None, device: torch.device | None = None
) -> fused_ops.FusedOp:
    """The uncached entry of a program whose operands are indices into `tensors`."""
    return FUSED_OPS[program.kind](program, *tensors, device=device)


def launch_program(program: Program, tensors: Sequence[Any]) -> list[Tensor]:
    """Run a program whose operands are indices into `tensors`, without autograd."""
    # An exported graph may have been moved to a device that Triton does not support.
    if not program.is_plain and not (tensors[0].numel() and can_run_kernels(tensors[0])):
        return run_reference(program, tensors)
    return FUSED_OPS[program.kind].launch(program, tensors)


def run_reference(
    program: Program, tensors: Sequence[Any], using: fused_ops.Operators = _REFERENCE_OPERATORS
) -> list[Tensor]:
    """The results of `launch_program`, with each stage as differentiable PyTorch operators.

    By default the convolution of a fused program still runs on our kernels, if those can run.
    """
    if not torch_private.is_any_autocast_enabled():
        return FUSED_OPS[program.kind].run_reference(program, tensors, using)
    with torch.autocast(tensors[0].device.type, enabled=False):
        return FUSED_OPS[program.kind].run_reference(program, tensors, using)


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _run_fused_op(tensors: Sequence[Tensor], text: str) -> list[Tensor]:
    return launch_program(from_text(text), tensors)


def _run_exported_op(tensors: Sequence[Tensor], text: str) -> list[Tensor]:
    """An exported graph may be asked for gradients later, which the other ops do not give."""
    if needs_gradient(tensors):
        return run_reference(from_text(text), tensors)
    return _fused_op(tensors, to_text(from_text(text)))  # 0.2.0's text has double quotes.


def _run_fused_fake(tensors: Sequence[Tensor], text: str) -> list[Tensor]:
    program = from_text(text)
    return FUSED_OPS[program.kind].run_fake(program, tensors)


def _pad_results(results: list[Tensor], like: Tensor) -> tuple[Tensor, ...]:
    return (*results, *(like.new_empty(0) for _ in range(MUTATING_OP_RESULT_COUNT - len(results))))


_fused_op = library.define_op(
    "fused(Tensor[] tensors, str program) -> Tensor[]", _run_fused_op, _run_fused_fake
)
_mutating_op = library.define_op(
    "fused_(Tensor[] tensors, Tensor(a!)[] targets, str program) -> "
    f"({', '.join(['Tensor'] * MUTATING_OP_RESULT_COUNT)})",
    lambda read, written, text: _pad_results(_run_fused_op([*read, *written], text), read[0]),
    lambda read, written, text: _pad_results(_run_fused_fake([*read, *written], text), read[0]),
)
library.LIBRARY.define("fused.exported(Tensor[] tensors, str program) -> Tensor[]")
library.LIBRARY.impl("fused.exported", _run_exported_op, "CompositeImplicitAutograd")
