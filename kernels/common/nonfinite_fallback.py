"""The fallback for NaN and infinity.

Merged groups, folds, space-to-depth and bands insert zeros into a weight tile. Zero times NaN is
NaN, which would reach outputs whose own window is finite. A program with a non-finite accumulator
therefore recomputes its outputs with scalar multiply-adds.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .constant import Constant
from .geometry import (
    Axis,
    DepthSizes,
    Dims,
    FilterDims,
    div_mod,
    get_accumulator_type,
    is_in_range,
    unravel,
)


class Axes(Constant):
    h: Axis
    w: Axis
    d: Axis | None = None


class FallbackArgs(NamedTuple):
    """The convolution before any transform. All fields are None if no fallback is needed."""

    x: Any = None
    weight: Any = None
    axes: Axes | None = None
    #: `c` is the channels of a group, here and in `y_size`.
    x_size: Dims | None = None
    x_strides: Dims | None = None
    y_size: Dims | None = None
    w_strides: FilterDims | None = None
    #: In `x`, each `merged` groups take `width` channels.
    merged: int | None = None
    width: int | None = None
    depth: DepthSizes | None = None


@triton.jit
def is_all_finite(acc, AXIS: tl.constexpr):
    """Whether all inputs of `acc` were finite.

    A non-finite input affects a whole line along AXIS, so testing the start of each line suffices.
    The compiler drops the other registers from the sum, since adding -0.0 is the identity.
    """
    first = tl.expand_dims(tl.arange(0, acc.shape[AXIS]) < 8, 1 - AXIS)
    return tl.abs(tl.sum(tl.where(first, acc, -0.0))) < float("inf")


@triton.jit
def recompute_without_mma(args, size, n, c, h, w, mask):
    """The outputs at (n, c, h, w), which are coordinates in `size`, whose axes may be merged."""
    H: tl.constexpr = args.axes.h
    W: tl.constexpr = args.axes.w
    D: tl.constexpr = args.axes.d
    TAPS: tl.constexpr = H.taps * W.taps * (1 if D is None else D.taps)
    n, h, w = unravel((n * size.h + h) * size.w + w, args.y_size.h, args.y_size.w)
    if D is not None:
        n, frame = div_mod(n, args.depth.output_frames)
    group, member = div_mod(c, args.y_size.c)
    outer, inner = div_mod(group, args.merged)
    x = (
        args.x
        + n * args.x_strides.n
        + (outer * args.width + inner * args.x_size.c) * args.x_strides.c
    )
    weight = args.weight + group * args.w_strides.group + member * args.w_strides.out

    acc = tl.zeros(mask.shape, get_accumulator_type(args.x.dtype))
    # The maximum keeps the compiler from copying the epilogue for a loop that never runs.
    for step in tl.range(tl.maximum(args.x_size.c * TAPS, 1), num_stages=1):
        k, r, s = unravel(tl.cast(step, n.dtype), H.taps, W.taps)
        source_h = h * H.stride + r * H.dilation + H.offset
        source_w = w * W.stride + s * W.dilation + W.offset
        has_tap = mask & (source_h % H.phases == 0) & (source_w % W.phases == 0)
        source_h, source_w = source_h // H.phases, source_w // W.phases
        in_bounds = (
            has_tap & is_in_range(source_h, args.x_size.h) & is_in_range(source_w, args.x_size.w)
        )
        if D is not None:
            k, t = div_mod(k, D.taps)
            source_d = frame * D.stride + t * D.dilation + D.offset
            has_tap &= source_d % D.phases == 0
            source_d //= D.phases
            in_bounds &= has_tap & is_in_range(source_d, args.depth.source_frames)
            source_h, r = source_d * args.x_size.h + source_h, t * H.taps + r
        offset = k * args.x_strides.c + source_h * args.x_strides.h + source_w * args.x_strides.w
        pixel = tl.load(x + offset, in_bounds, 0.0)
        offset = k * args.w_strides.source + r * args.w_strides.h + s * args.w_strides.w
        tap = tl.load(tl.broadcast_to(weight + offset, has_tap.shape), has_tap, 0.0).to(pixel.dtype)
        acc += pixel.to(acc.dtype) * tap.to(acc.dtype)
    return acc
