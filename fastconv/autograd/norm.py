"""Convolution, normalisation, residual sum and activation as fused launches, with their backward.

These functions need no compiler. In a compiled graph, `fastconv.passes` also joins the programs of
adjacent calls: a layer's dgrad then computes the gradient sums of the norm before it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import stages
from ..ops import arguments, autocast, fused
from ..ops.fused_ops import get_gradient_selector
from ..ops.snapshots import take_snapshots
from ..problem import ConvParams, Stage, Stages, count_pixels, get_output_shape
from .conv1x1_bn import Conv1x1BatchNorm, should_use_gram_statistics
from .post_ops import (
    PostOpsFunction,
    get_activation,
    get_operand,
    insert_preactivation_store,
    load_saved,
    save_for_backward,
)


class Norm(NamedTuple):
    """A batch norm or, with `groups`, a group norm. The fields are those of ``F.batch_norm``."""

    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    #: A group norm's weight and bias may be (n, c).
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = True
    #: None gives the cumulative average, for which `batches` must count this batch already.
    momentum: float | None = 0.1
    eps: float = 1e-5
    #: ``num_batches_tracked``, which the call increments.
    batches: Tensor | None = None
    groups: int = 0
    #: Whether PyTorch's operators update the running statistics. A launch that writes them can be
    #: neither repeated by a compiled backward nor joined with another.
    updates_separately: bool = False
    #: Whether the model computes a scale and a shift from the vectors, as frozen norms do. PyTorch
    #: then saves that scale, so backward must not read the vectors themselves.
    is_decomposed: bool = False
    #: Whether PyTorch saves a copy of `weight`, as an instance norm does by repeating it.
    copies_weight: bool = False


def is_batch_counter(count: Tensor, device: torch.device) -> bool:
    """Whether a launch on `device` can increment it as `Norm.batches`."""
    return (count.ndim, count.dtype, count.device) == (0, torch.int64, device)


def apply_conv_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    params: ConvParams,
    norm: Norm | None,
    post_ops: Stages,
    is_overwritten: bool = False,
) -> Tensor:
    """A convolution if there is a `weight`, then `norm` if there is one, then `post_ops`.

    The result is channels-last. If it `is_overwritten` before backward, backward does not read it.
    """
    residual = get_operand(post_ops, "add")
    chain = insert_preactivation_store(post_ops, is_overwritten)
    if weight is not None:
        arguments.check_geometry(input, weight, params, bias)
        (input,) = autocast.cast_tensors(input)
    if norm is None:
        if weight is None:
            return PostOpsFunction.apply(input, residual, chain)
        return _FusedConvFunction.apply(input, weight, bias, residual, params, chain)[0]

    statistics: Sequence[Any] = norm.running_mean, norm.running_var
    if weight is None:
        if norm.training:
            statistics = fused.run_pointwise(input.detach(), [_make_moments(norm, input.shape)])
    elif norm.training:
        shape = get_output_shape(input.shape, weight.shape, params)
        moments, has_gram_form = _make_moments(norm, shape), bias is None and not norm.groups
        if has_gram_form and should_use_gram_statistics(input, weight, params, shape, chain):
            constants: Any = params.stride, moments, norm.eps, chain
            output, *statistics = Conv1x1BatchNorm.apply(
                input, weight, norm.weight, norm.bias, residual, constants
            )
            _update_running_separately(norm, statistics, shape)
            return output
        epilogue = [stages.store(), *_prepend_rounding([moments])]
        input, *statistics = _FusedConvFunction.apply(input, weight, bias, None, params, epilogue)
    elif fused.needs_gradient((input, weight, bias, norm.weight, norm.bias, residual)):
        (input,) = _FusedConvFunction.apply(input, weight, bias, None, params, [stages.store()])
    else:  # With fixed statistics and no backward, everything is the convolution's epilogue.
        normalize = stages.normalize(statistics[0], statistics[1], norm.weight, norm.bias, norm.eps)
        return fused.run_conv(input, weight, params, (*_add_bias(bias), normalize, *post_ops))[0]
    _update_running_separately(norm, statistics, input.shape)
    constants = *statistics, norm, chain
    return _NormalizeFunction.apply(input, norm.weight, norm.bias, residual, constants)


def _add_bias(bias: Tensor | None) -> list[Stage]:
    return [] if bias is None else [stages.add_vector(bias)]


def _get_group_size(norm: Norm, shape: Sequence[int]) -> int:
    return int(shape[1]) // norm.groups if norm.groups else 0


def _make_moments(norm: Norm, shape: Sequence[int]) -> Stage:
    if not norm.groups and count_pixels(shape) == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {list(shape)}"
        )
    if norm.running_mean is None or norm.running_var is None or norm.updates_separately:
        return stages.reduce_moments(_get_group_size(norm, shape))
    return stages.reduce_moments(
        0, (norm.running_mean, norm.running_var, norm.batches), norm.momentum
    )


def _update_running_separately(norm: Norm, statistics: Sequence[Any], shape: Sequence[int]) -> None:
    if norm.training and norm.updates_separately:
        moments = _make_moments(norm._replace(updates_separately=False), shape)
        mean, variance = statistics
        stages.update_running_statistics(moments, mean, variance, count_pixels(shape))


class Snapshot(torch.autograd.Function):
    """``apply(parameter)`` is a differentiable `take_snapshots`, for other operators to save."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor) -> Tensor:
        return take_snapshots(parameter)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _FusedConvFunction(torch.autograd.Function):
    """Returns the output, then the statistics if "moments" follows the post-ops of `epilogue`."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, _: Any, *constants: Any) -> Any:
        (ctx.params, epilogue), ctx.weight_dtype = constants, weight.dtype
        if weight.dtype != input.dtype:
            (weight,) = take_snapshots(weight, dtype=input.dtype)
        results = fused.run_conv(input, weight, ctx.params, (*_add_bias(bias), *epilogue))
        save_for_backward(ctx, epilogue, results[0], input, weight)
        outputs = results if stages.get_spec(epilogue[-1]).is_reduction else results[-1:]
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        if grad is None:
            return (None,) * 6
        activation_stages, scale_stages, (input, weight) = load_saved(ctx)
        mask, needs_residual = ctx.needs_input_grad[:3], ctx.needs_input_grad[3]
        if activation_stages and needs_residual:
            (grad,) = fused.run_pointwise(grad, [*activation_stages, stages.store()])
            activation_stages = []
        grads = []
        if any(mask):
            source, chain = grad.to(input.dtype), activation_stages + scale_stages
            options: Any = {"prologue": chain, "weight_grad_dtype": ctx.weight_dtype}
            grads = fused.run_conv_backward(source, input, weight, ctx.params, mask, **options)
        residual_grad = grad if needs_residual else None
        return *get_gradient_selector(mask)([*grads, None]), residual_grad, None, None


class _NormalizeFunction(torch.autograd.Function):
    """`mean` and `variance` are those of `input` if the norm is training, and else constants."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Any, bias: Any, residual: Any, constants: Any
    ) -> Any:
        mean, variance, norm, post_ops = constants
        ctx.group_size = _get_group_size(norm, input.shape) if norm.training else None
        ctx.needs_sums = norm.training or any(ctx.needs_input_grad[1:3])
        # With no residual and no scale, backward can recompute the preactivation from `input`.
        # It does so if it reads `input` anyway, or if that saves storing the preactivation.
        is_activation_only = residual is None and get_operand(post_ops, "mul") is None
        has_activation, has_store = get_activation(post_ops) is not None, len(post_ops) > 2
        recomputes = is_activation_only and has_activation and (ctx.needs_sums or has_store)
        # PyTorch saves the activation's argument or result, which no later update can change.
        # The norm's own derivative reads the current `weight`, unless PyTorch has copied that.
        affine = [weight, bias]
        if norm.is_decomposed or (recomputes and not norm.training):
            mean, variance, *affine = take_snapshots(mean, variance, weight, bias)
        elif recomputes:
            affine = take_snapshots(weight, bias)
        elif norm.copies_weight:
            affine = [*take_snapshots(weight), bias]
        weight = affine[0] if norm.is_decomposed or norm.copies_weight else weight
        normalize = stages.normalize(mean, variance, affine[0], affine[1], norm.eps)
        results = fused.run_pointwise(input, (normalize, *post_ops[-2 if recomputes else 0 :]))
        ctx.eps, ctx.dtype = norm.eps, input.dtype
        if recomputes:
            save_for_backward(ctx, post_ops, None, input, mean, variance, weight, *affine)
        else:
            saved_input = input if ctx.needs_sums else None
            save_for_backward(ctx, post_ops, results[0], saved_input, mean, variance, weight)
        return results[-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        activation_stages, remaining_stages, saved = load_saved(ctx)
        (input, mean, variance, weight, *affine), needs = saved, ctx.needs_input_grad
        if input is not None:
            remaining_stages.append(stages.load_aux(input, mean, variance, ctx.eps))
        if affine:
            remaining_stages.append(stages.mul_activation_grad(*ctx.activation, *affine))

        sums = (
            [*remaining_stages, stages.reduce_norm_sums(weight, ctx.group_size or 0)]
            if ctx.needs_sums
            else []
        )
        vectors: list[Any] = [None] * 4
        if activation_stages and needs[3]:  # Store the residual's gradient, and continue from it.
            grad, *vectors = fused.run_pointwise(
                grad, [*activation_stages, stages.store(), *_prepend_rounding(sums)]
            )
            activation_stages = []
        elif sums:
            vectors = fused.run_pointwise(grad, activation_stages + sums)
        input_grad = None
        if needs[0]:
            means = () if ctx.group_size is None else vectors[2:]
            last = stages.normalize_grad(variance, weight, means, ctx.eps)
            (input_grad,) = fused.run_pointwise(
                grad, [*activation_stages, *remaining_stages, last, stages.store(ctx.dtype)]
            )
        # A group norm's sums are (n, c). Autograd reduces them if the parameter is (c,).
        weight_grad, bias_grad = vectors[1] if needs[1] else None, vectors[0] if needs[2] else None
        return input_grad, weight_grad, bias_grad, grad if needs[3] else None, None


def _prepend_rounding(chain: list[Stage]) -> list[Stage]:
    """Round the value before a reduction, so that it sums the values that were stored."""
    return [stages.round_to(), *chain] if chain else []
