"""Pooling and per-(n, c) operands, as pointwise programs that `fastconv.passes` can join."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import stages
from ..ops import fused
from ..ops.layouts import append_unit_dims
from ..problem import Stage
from .post_ops import check_first_order


class MaxPool(torch.autograd.Function):
    """``apply(input, window)``. It saves an int8 tap index for each output, not the input."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, window: stages.Window) -> Tensor:
        ctx.window, ctx.shape = window, input.shape
        taps, output = fused.run_pointwise(
            input, [stages.max_pool(window, taps=True), stages.store()]
        )
        ctx.save_for_backward(taps)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        check_first_order()
        return run_unpool(grad, ctx.saved_tensors[0], ctx.window, ctx.shape), None


class Resample(torch.autograd.Function):
    """``apply(input, stage, dtype)`` for a stage of `stages.resampling`. It saves no tensor.

    A "sum_pool" stage gives the average.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, stage: Stage, dtype: torch.dtype) -> Tensor:
        ctx.stage, ctx.shape, ctx.dtype = stage, input.shape, input.dtype
        chain = *stages.normalize_resampling(stage), stages.store(dtype)
        return fused.run_pointwise(input, chain)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        check_first_order()
        stage, *scale = stages.normalize_resampling(ctx.stage)
        if stage.kind == "sum_pool":
            source = grad.new_zeros((), dtype=ctx.dtype).expand(ctx.shape)
            transposed = stages.unpool(grad, None, stage.window)
        else:
            source, transposed = grad, stages.transpose_resampling(stage)
        chain = transposed, *scale, stages.store(ctx.dtype)
        return fused.run_pointwise(source, chain)[0], None, None


class Mean(torch.autograd.Function):
    """``apply(input)`` returns the mean over the spatial axes, as (n, c)."""

    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        ctx.shape = input.shape
        return fused.run_pointwise(input, [stages.reduce_mean()])[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return append_unit_dims(grad / math.prod(ctx.shape[2:]), len(ctx.shape)).expand(ctx.shape)


class BroadcastOverPixels(torch.autograd.Function):
    """``apply(input, shape)`` expands (n, c, 1, ...) to `shape`, with a fused backward."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, shape: Sequence[int]) -> Tensor:
        ctx.dtype = input.dtype
        return input.expand(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (total,) = fused.run_pointwise(grad, [stages.reduce_sum(by_image=True, dtype=ctx.dtype)])
        return append_unit_dims(total, grad.ndim), None


class Scale(torch.autograd.Function):
    """``apply(input, scale)``, where `scale` is (n, c, 1, ...)."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, scale)
        return fused.run_pointwise(input, [stages.mul(scale), stages.store()])[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        check_first_order()
        input, scale = ctx.saved_tensors
        input_grad = scale_grad = None
        if ctx.needs_input_grad[1]:
            chain = stages.mul(grad), stages.reduce_sum(by_image=True, dtype=scale.dtype)
            scale_grad = append_unit_dims(fused.run_pointwise(input, chain)[0], grad.ndim)
        if ctx.needs_input_grad[0]:
            (input_grad,) = fused.run_pointwise(grad, [stages.mul(scale), stages.store()])
        return input_grad, scale_grad


def run_unpool(
    pooled: Tensor, taps: Tensor | None, window: stages.Window, shape: Sequence[int]
) -> Tensor:
    """`stages.unpool` onto zeros of that shape."""
    zeros = pooled.new_zeros(()).expand(shape)
    return fused.run_pointwise(zeros, [stages.unpool(pooled, taps, window), stages.store()])[0]
