"""Giving a gradient the layout that it has in eager PyTorch. Fused calls give channels_last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_private import dynamo


def get_dim_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from the largest stride to the smallest. It adds no guard on sizes."""
    strides = [dynamo.get_size_hint(stride) for stride in tensor.stride()]
    if 0 in strides:  # An expanded tensor has no order of its own.
        return tuple(range(tensor.ndim))
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))


def to_dim_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """A dense tensor whose strides decrease along `order`: `tensor` itself, or else a copy."""
    if tensor.requires_grad and not torch.is_grad_enabled():
        with torch.enable_grad():  # The copy also replaces `tensor` after the no_grad block.
            return to_dim_order(tensor, order)
    permuted = tensor.permute(*order)
    if permuted.is_contiguous():
        return tensor
    return permuted.contiguous().permute(*map(order.index, range(len(order))))


def set_gradient_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """An alias of `tensor` whose backward applies `to_dim_order` to the gradient."""
    # An exported graph would hold only the forward below, which cuts the gradient off.
    if not (tensor.requires_grad and torch.is_grad_enabled()) or torch.compiler.is_exporting():
        return tensor
    return _GradientOrder.apply(tensor, order)


class _GradientOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, order: Sequence[int]) -> Tensor:
        ctx.order = order
        ctx.set_materialize_grads(False)
        return input.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return None if grad is None else to_dim_order(grad, ctx.order), None
