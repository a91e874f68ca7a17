"""A 1x1 layer and a batch norm in training, without storing the value between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import stages
from ..ops import fused, ranks
from ..planning import conv1x1_bn
from ..problem import NHWC, ConvParams, Problem, Stage, Stages, TensorLayout, make_default_params
from ..runtime import choices
from ..stages.program import Program
from .pooling import run_unpool
from .post_ops import load_saved, save_for_backward


def should_use_gram_statistics(
    input: Tensor, weight: Tensor, params: ConvParams, shape: Sequence[int], post_ops: Stages
) -> bool:
    """Whether the choice for the pass "statistics" is `Conv1x1BatchNorm`."""
    params = ranks.normalize_params(params)
    shapes = [ranks.normalize_shape(s) for s in (input.shape, weight.shape, shape)]
    if not conv1x1_bn.supports_gram_form(params, shapes[1], input.dtype):
        return False
    layouts = [TensorLayout.make_dense(s, NHWC) for s in shapes]
    epilogue = tuple([Stage(stage.kind, activation=stage.activation) for stage in post_ops])
    problem = Problem(params, input.dtype, False, *layouts, True, (), epilogue)  # type: ignore[call-arg, arg-type]
    return choices.choose_strategy(problem, "statistics", input.device) is conv1x1_bn.FROM_INPUT


class Conv1x1BatchNorm(torch.autograd.Function):
    """A 1x1 layer and a batch norm, whose statistics follow from the layer's input."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, gamma: Any, beta: Any, *rest: Any) -> Any:
        """`rest` is the residual of the post-ops, then (stride, moments, eps, post_ops)."""
        ctx.stride, moments, ctx.eps, post_ops = rest[1]
        x, ctx.params = _subsample(input, ctx.stride), make_default_params(input.ndim - 2)
        statistics = Program("statistics", (), (moments,))
        mean, variance, rounded, w_cov = fused.run_program(statistics, x, weight)
        norm = stages.normalize(mean, variance, gamma, beta, ctx.eps)
        results = fused.run_conv(x, rounded, ctx.params, (norm, *post_ops))
        ctx.weight_dtype = weight.dtype
        ctx.weight_strides = weight.stride() if weight.is_contiguous() else None
        # `rounded` is a snapshot: `w_cov` and `variance` hold only for these values of `weight`.
        save_for_backward(ctx, post_ops, results[0], input, rounded, gamma, variance, w_cov)
        ctx.mark_non_differentiable(mean, variance)
        ctx.set_materialize_grads(False)
        return results[-1], mean, variance

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        if grad is None:
            return (None,) * 6
        activation_stages, scale_stages, (input, weight, gamma, variance, w_cov) = load_saved(ctx)
        x, needs, chain = _subsample(input, ctx.stride), ctx.needs_input_grad, activation_stages
        if activation_stages and scale_stages and needs[4]:
            chain = [*chain, stages.store()]
        if chain or scale_stages or grad.dtype != x.dtype:
            chain = [*chain, *scale_stages, stages.store(x.dtype), stages.round_to(x.dtype)]
        *stored, grad_sum = fused.run_pointwise(grad, [*chain, stages.reduce_sum()])
        g = stored[-1] if stored else grad

        norm = stages.normalize(None, variance, gamma, None, ctx.eps)
        program = Program("gradients", (), (norm,), weight_grad_dtype=ctx.weight_dtype)
        weight_grad, gamma_grad, from_g, from_x, shift = fused.run_program(
            program, x, weight, g, w_cov, grad_sum
        )
        if ctx.weight_strides:  # DDP compares the strides of size-1 dimensions too.
            weight_grad = weight_grad.as_strided(weight.shape, ctx.weight_strides)
        input_grad = None
        if needs[0]:
            epilogue = stages.add_product(x, from_x), stages.add_vector(shift), stages.store()
            mask = (True, False, False)
            (input_grad,) = fused.run_conv_backward(g, x, from_g, ctx.params, mask, epilogue)
            if max(ctx.stride) > 1:
                window = tuple((1, step, 0) for step in ctx.stride)
                input_grad = run_unpool(input_grad, None, window, input.shape)
        residual_grad = stored[0] if activation_stages else grad
        grads = input_grad, weight_grad, gamma_grad, grad_sum, residual_grad
        return *(g if need else None for g, need in zip(grads, needs, strict=False)), None


def _subsample(input: Tensor, stride: Sequence[int]) -> Tensor:
    return input[tuple(slice(None, None, step) for step in (1, 1, *stride))]
