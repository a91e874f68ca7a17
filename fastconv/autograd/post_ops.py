"""Post-ops: the stages after a convolution or a norm that have a fused backward.

They compute ``activation(value * scale + residual)``, so their kinds are "mul", "add",
"activation" and "store", in this order. All but the last are optional. The scale needs no gradient;
the mask of stochastic depth is an example.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import stages
from ..ops import fused
from ..problem import Stage, Stages
from ..stages.activations import accepts_output_in_backward


def get_operand(post_ops: Stages, kind: str) -> Tensor | None:
    """The scale for "mul", and the residual for "add"."""
    return next((stage.operands[0] for stage in post_ops if stage.kind == kind), None)


def get_activation(post_ops: Stages) -> tuple[Any, Any] | None:
    """Its name and its slope."""
    return next(((stage.activation, stage.number) for stage in post_ops if stage.activation), None)


def insert_preactivation_store(post_ops: Stages, is_overwritten: bool) -> Stages:
    """The chain for training, whose first result gives the activation's derivative.

    That is the output, unless it is not enough, or `is_overwritten` before backward.
    """
    activation = get_activation(post_ops)
    if activation is None or (accepts_output_in_backward(*activation) and not is_overwritten):
        return post_ops
    return *post_ops[:-2], stages.store(), *post_ops[-2:]


def save_for_backward(ctx: Any, post_ops: Stages, result: Tensor | None, *tensors: Any) -> None:
    """Save `tensors`, and what the backward of `post_ops` reads, given their first `result`."""
    ctx.activation, scale = get_activation(post_ops), get_operand(post_ops, "mul")
    ctx.save_for_backward(result if ctx.activation else None, scale, *tensors)


def load_saved(ctx: Any) -> tuple[list[Stage], list[Stage], list[Any]]:
    """The backward stages of the activation and of the scale, and the other saved tensors.

    Between those two chains, the value is the residual's gradient.
    """
    check_first_order()
    result, scale, *tensors = ctx.saved_tensors
    activation_stages = []
    if result is not None:
        activation_stages = [stages.load_aux(result), stages.mul_activation_grad(*ctx.activation)]
    return activation_stages, [] if scale is None else [stages.mul_vector(scale)], tensors


def check_first_order() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "fastconv's fused norms have no second derivative. Where create_graph=True is needed, "
            "call the layers one by one: fastconv.conv2d has derivatives of any order"
        )


class PostOpsFunction(torch.autograd.Function):
    """Post-ops by themselves. `residual` is their operand, repeated so that autograd sees it."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, residual: Any, post_ops: Stages) -> Tensor:
        ctx.dtype, results = input.dtype, fused.run_pointwise(input, post_ops)
        save_for_backward(ctx, post_ops, results[0])
        return results[-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (activation_stages, scale_stages, _), needs = load_saved(ctx), ctx.needs_input_grad
        if activation_stages:
            (grad,) = fused.run_pointwise(grad, [*activation_stages, stages.store()])
        input_grad = grad if needs[0] else None
        if scale_stages and needs[0]:
            (input_grad,) = fused.run_pointwise(grad, [*scale_stages, stages.store(ctx.dtype)])
        return input_grad, grad if needs[1] else None, None
