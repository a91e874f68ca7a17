"""Padding, sum-pooling, upsampling and their gradients, between a prologue and an epilogue.

Each output gathers a weighted sum of source pixels, so gradients need no atomics.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.constant import Constant
from ..common.epilogue import run_chain
from ..common.geometry import div_mod, get_accumulator_type, is_in_range, locate
from ..tail import signal_tail, start_program
from .pointwise import locate_tile


class ResampleAxis(Constant):
    #: A kind of `fastconv.stages.resampling`. An axis that stays as it is has "sum_pool".
    kind: str
    #: The largest number of source pixels that one output reads.
    taps: int
    #: The stride of pooling, or the scale factor of upsampling.
    stride: int
    padding_start: int
    padding_end: int
    #: Whether only outputs near the edges have more than the first tap.
    has_border_taps: bool


class ResampleDepth(NamedTuple):
    """The depth axis of 5-D tensors, whose frames are stacked along h. All None in 2-D."""

    axis: ResampleAxis | None = None
    source_frame_count: int | None = None
    source_frame_height: int | None = None
    frame_count: int | None = None
    frame_height: int | None = None


@triton.jit
def resample(x, prologue, epilogue, depth, T: tl.constexpr, tail, USE_PDL: tl.constexpr):
    """`T.h` and `T.w` are `ResampleAxis`es, and `depth` is a `ResampleDepth`.

    `prologue` runs on each source pixel that is read.
    """
    if start_program(tail, USE_PDL):
        return
    slot, n, c, h, w, mask = locate_tile(epilogue.size, T)
    DTYPE: tl.constexpr = get_accumulator_type(x.pointer.dtype)
    total = tl.zeros(mask.shape, DTYPE)
    row, height, row_taps = h, epilogue.size.h, T.h.taps
    if depth.frame_count is not None:
        height = depth.frame_height
        frame, row = div_mod(h, height)
    if T.h.has_border_taps:  # Most tiles skip them.
        margin = tl.minimum(row, height - 1 - row)
        is_border = tl.min(margin) <= max(T.h.padding_start, T.h.padding_end)
        row_taps = tl.where(is_border, T.h.taps, 1)
    for r in range(row_taps if depth.frame_count is None else row_taps * depth.axis.taps):
        if depth.frame_count is None:
            source_h, weight_h = _get_tap(h, r, prologue.size.h, height, T.h, DTYPE)
        else:
            source_h, weight_h = _get_stacked_tap(frame, row, r, depth, T.h, DTYPE)
        is_row_read = mask & is_in_range(source_h, prologue.size.h)
        for s in tl.static_range(T.w.taps):
            source_w, weight_w = _get_tap(w, s, prologue.size.w, epilogue.size.w, T.w, DTYPE)
            is_read = is_row_read & is_in_range(source_w, prologue.size.w)
            value = tl.load(x.pointer + locate(x, n, c, source_h, source_w), is_read, 0.0).to(DTYPE)
            if prologue.length > 0:
                (value,) = run_chain((value,), prologue, n, c, ((source_h, source_w, is_read),))
                value = tl.where(is_read, value, 0.0)
            total += value * (weight_h * weight_w)
    run_chain((total,), epilogue, n, c, ((h, w, mask),), slot)
    signal_tail(tail)


@triton.jit
def _get_stacked_tap(frame, row, tap, depth, AXIS: tl.constexpr, DTYPE: tl.constexpr):
    """`_get_tap` for both depth and height. The index counts the rows of all source frames."""
    frame_count, height = depth.source_frame_count, depth.source_frame_height
    row_tap, frame_tap = tap // depth.axis.taps, tap % depth.axis.taps
    d, weight_d = _get_tap(frame, frame_tap, frame_count, depth.frame_count, depth.axis, DTYPE)
    h, weight_h = _get_tap(row, row_tap, height, depth.frame_height, AXIS, DTYPE)
    in_bounds = is_in_range(d, frame_count) & is_in_range(h, height)
    return tl.where(in_bounds, d * height + h, -1), weight_d * weight_h


@triton.jit
def _get_tap(index, tap, source_size, size, AXIS: tl.constexpr, DTYPE: tl.constexpr):
    """The source index and the weight of one tap of the output `index`.

    A tap that this output does not have gets an index that is out of range.
    """
    weight = tl.full((1, 1), 1.0, DTYPE)
    if AXIS.kind == "sum_pool":
        source = index * AXIS.stride + tap - AXIS.padding_start
    elif AXIS.kind == "upsample_nearest":
        source, _ = div_mod(index, AXIS.stride)
    elif AXIS.kind == "upsample_linear" or AXIS.kind == "upsample_aligned":
        low, high, fraction = _interpolate(index, source_size, size, AXIS, DTYPE)
        source, weight = tl.where(tap == 0, low, high), tl.where(tap == 0, 1 - fraction, fraction)
    elif AXIS.kind == "upsample_linear_grad" or AXIS.kind == "upsample_aligned_grad":
        if AXIS.kind == "upsample_linear_grad":
            source = index * AXIS.stride - AXIS.stride // 2 + tap
        else:  # It starts after the last pixel at or before `index - 1`.
            previous, _ = div_mod(
                tl.maximum(index - 1, 0) * (source_size - 1), tl.maximum(size - 1, 1)
            )
            source = previous + tl.minimum(index, 1) + tap
        low, high, fraction = _interpolate(source, size, source_size, AXIS, DTYPE)
        weight = tl.where(low == index, 1 - fraction, 0.0) + tl.where(high == index, fraction, 0.0)
        source = tl.where((low == index) | (high == index), source, -1)
    elif AXIS.has_border_taps:
        source = _get_padded_copy(index, tap, size, AXIS)
    else:
        source = _get_unpadded_index(index - AXIS.padding_start, source_size, AXIS)
    return source, weight


@triton.jit
def _interpolate(index, small_size, large_size, AXIS: tl.constexpr, DTYPE: tl.constexpr):
    """The two neighbours of an upsampled pixel, and the weight of the second."""
    if AXIS.kind == "upsample_linear" or AXIS.kind == "upsample_linear_grad":
        numerator, denominator = tl.maximum(2 * index + 1 - AXIS.stride, 0), 2 * AXIS.stride
    else:
        numerator, denominator = index * (small_size - 1), tl.maximum(large_size - 1, 1)
    low, remainder = div_mod(numerator, denominator)
    return low, tl.minimum(low + 1, small_size - 1), remainder.to(DTYPE) / denominator


@triton.jit
def _get_unpadded_index(index, size, AXIS: tl.constexpr):
    """The pixel that `index` repeats, where `index` may lie outside ``range(size)``."""
    if AXIS.kind == "pad_reflect":
        return tl.minimum(tl.abs(index), 2 * (size - 1) - tl.abs(index))
    elif AXIS.kind == "pad_replicate":
        return tl.minimum(tl.maximum(index, 0), size - 1)
    else:
        return tl.where(index < 0, index + size, tl.where(index < size, index, index - size))


@triton.jit
def _get_padded_copy(index, tap, size, AXIS: tl.constexpr):
    """Where pixel `index` is in the padded tensor: tap 0 in the interior, the others outside it."""
    last = size - 1
    if AXIS.kind == "pad_replicate_grad":
        is_start = tap <= AXIS.padding_start
        copy = tl.where(is_start, tap - 1, last + tap)
        copy = tl.where(index == tl.where(is_start, 0, last), copy, -1)
    elif AXIS.kind == "pad_reflect_grad":
        copy = AXIS.padding_start + tl.where(tap == 1, -index, 2 * last - index)
        copy = tl.where(index == tl.where(tap == 1, 0, last), -1, copy)  # An edge is not repeated.
    else:
        copy = AXIS.padding_start + index + tl.where(tap == 1, -size, size)
    return tl.where(tap == 0, index + AXIS.padding_start, copy)
