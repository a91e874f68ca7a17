"""What a rewritten graph calls while it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import stages
from ..autograd import norm, pooling
from ..ops import fused
from ..ops.layouts import append_unit_dims, get_memory_format
from ..problem import ConvParams, Stage, Stages, get_output_shape
from ..stages.program import from_text
from .operators import is_known_equal


def run_program(tensors: Sequence[Tensor], text: str) -> list[Tensor]:
    """The fused op for any route and device. It may also store into its tensors."""
    program = from_text(text)
    inputs = tensors[: len(fused.FUSED_OPS[program.kind].input_names)]
    return fused.run_program(program.bind_operands(tensors), *inputs)


def make_upsampling_filter(
    weight: Tensor, scale: tuple[int, ...], groups: int, dtype: torch.dtype
) -> Tensor:
    """The transposed layer's filter that equals nearest upsampling by `scale` and then `weight`.

    Each of its taps is the sum of the taps that fall on the copies of one pixel.
    """
    summed = _sum_windows(weight.flatten(1, -3), scale[-2:]).unflatten(1, weight.shape[1:-2])
    if len(scale) == 3:  # `avg_pool3d` has no deterministic backward.
        summed = _sum_windows(summed.flatten(3), (scale[0], 1)).unflatten(3, summed.shape[3:])
    flipped = summed.flip(list(range(2, weight.ndim)))
    return flipped.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).to(dtype)


def _sum_windows(tensor: Tensor, window: tuple[int, ...]) -> Tensor:
    """The sum of each 2-D `window` that overlaps the last two dimensions."""
    border = (window[0] - 1, window[1] - 1)
    if max(window) > 2:  # Pooling pads by half its window at most.
        tensor, border = F.pad(tensor, (border[1], border[1], border[0], border[0])), (0, 0)
    return F.avg_pool2d(tensor, window, 1, border, divisor_override=1)


def slice_buffer(buffer: Tensor, dim: int, start: int, stop: int, writers: Any) -> Tensor:
    """`writers` are the calls that store into the slice, so that its readers depend on them."""
    return buffer if stop - start == buffer.shape[dim] else buffer.narrow(dim, start, stop - start)


def make_dense(tensor: Tensor) -> Tensor:
    """Replaces ``contiguous()``, and leaves a channels_last tensor as it is."""
    memory_format = get_memory_format(tensor.ndim, tensor.ndim in (4, 5))
    return tensor if tensor.is_contiguous(memory_format=memory_format) else tensor.contiguous()


def select_shuffled_filters(parameter: Tensor, factor: int, row: int) -> Tensor:
    """The part of a weight or a bias that gives one of each `factor` rows, in the order (j, c)."""
    return parameter.unflatten(0, (-1, factor, factor))[:, row].transpose(0, 1).flatten(0, 1)


def view_shuffled(rows: Tensor, factor: int) -> Tensor:
    """The result of a pixel shuffle, from its `rows` as `pixel_shuffle` concatenates them."""
    batch_size, channels, height, width = rows.shape
    shape = batch_size, height * factor, width, channels // factor
    return rows.permute(0, 2, 3, 1).reshape(shape).permute(0, 3, 1, 2)


def run_conv_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    params: ConvParams,
    norm_params: norm.Norm | None,
    modulation: Sequence[Tensor],
    post_ops: Stages,
    is_overwritten: bool,
) -> Tensor:
    """`norm.apply_conv_norm`, for operands as the model has them."""
    shape = input.shape if weight is None else get_output_shape(input.shape, weight.shape, params)
    post_ops = tuple(_prepare_post_op(stage, input, shape) for stage in post_ops)
    if norm_params is not None:
        norm_params = _fold_modulation(_add_unit_statistics(norm_params), *modulation)
    return norm.apply_conv_norm(input, weight, bias, params, norm_params, post_ops, is_overwritten)


def _prepare_post_op(stage: Any, input: Tensor, shape: Sequence[int]) -> Stage:
    if stage.kind == "mul":
        dtype = torch.promote_types(input.dtype, torch.float32)
        (factor,) = stage.operands or [input.new_full((), stage.number, dtype=dtype)]
        return stages.mul(factor)
    if stage.kind != "add":
        return stage
    # A term of shape (n, c, 1, ...), such as a time embedding, gets a fused backward.
    (term,) = stage.operands
    is_per_plane = is_known_equal(term.shape, (*shape[:2], *[1] * (len(shape) - 2)))
    if is_per_plane and not is_known_equal(term.shape, shape):
        term = pooling.BroadcastOverPixels.apply(term, shape)
    return stages.add(term)


def _add_unit_statistics(norm_params: Any) -> norm.Norm:
    if norm_params.training or norm_params.running_mean is not None:
        return norm_params
    scale, shift = (vector.flatten() for vector in (norm_params.weight, norm_params.bias))
    return norm.Norm(torch.zeros_like(scale), torch.ones_like(scale), scale, shift, False, eps=0.0)


def _fold_modulation(
    norm_params: norm.Norm, factor: Tensor | None = None, term: Tensor | None = None
) -> norm.Norm:
    """``norm(x) * factor + term`` is a group norm with a weight and a bias for each image."""
    if factor is None:
        return norm_params
    factor = factor.flatten(1).to(torch.promote_types(factor.dtype, torch.float32))
    # PyTorch takes the factor's gradient from the norm's saved output, and not from its parameters.
    weight = (
        factor if norm_params.weight is None else norm.Snapshot.apply(norm_params.weight) * factor
    )
    bias = None if norm_params.bias is None else norm.Snapshot.apply(norm_params.bias) * factor
    if term is not None:
        bias = term.flatten(1) if bias is None else bias + term.flatten(1)
    return norm_params._replace(weight=weight, bias=bias, copies_weight=False)


def scale_planes(input: Tensor, factor: Tensor) -> Tensor:
    return pooling.Scale.apply(input, factor)


def average_planes(input: Tensor, ndim: int) -> Tensor:
    return append_unit_dims(pooling.Mean.apply(input), ndim)


def run_max_pool(input: Tensor, window: Any) -> Tensor:
    return pooling.MaxPool.apply(input, window)


def run_resampling(input: Tensor, stage: Stage, dtype: torch.dtype) -> Tensor:
    return pooling.Resample.apply(input, stage, dtype)
