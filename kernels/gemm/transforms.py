"""Transforms of a convolution's operands that give its GEMM a more efficient shape."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.constant import Constant
from ..common.geometry import Axis, FilterDims, div_mod, find_tap, is_in_range


class Fold(Constant):
    """Output pixels that share a column of N. A row of M is (pixel, channel, one of `inner`)."""

    h: int = 1
    w: int = 1
    inner: int = 1


class SpaceToDepth(Constant):
    """Adjacent source pixels of a row that the GEMM treats as one pixel with more channels."""

    pixels: int
    #: The channels of one pixel in channels_last order, or None in NCHW order.
    channels: int | None
    #: The taps of the original axis, and the number of pixels before its first tap.
    taps: int
    lead: int


class Unshuffle(Constant):
    """Space-to-depth in registers, for NCHW.

    A strided layer's rows are loaded whole, which keeps the loads wide and asynchronous. Of each
    `stride` pixels, the first `kept` then become channels.
    """

    stride: int = 1
    kept: int = 1

    def count_loaded(self, elements: int) -> int:
        """How many elements are loaded for a tile of that many."""
        return elements * self.stride // self.kept


class WeightTransform(Constant):
    #: The axes before and after the fold.
    h: Axis
    w: Axis
    folded_h: Axis
    folded_w: Axis
    fold: Fold = Fold()
    #: Groups that count as one, with zeros between them.
    merged: int = 1
    s2d: SpaceToDepth | None = None
    depth_taps: int = 1


class WeightLayout(NamedTuple):
    """The caller's weight. Channel counts are those of one group before merging."""

    out_channels: int | None
    source_channels: int | None
    strides: FilterDims


@triton.jit
def unfold_row(row, channels, FOLD: tl.constexpr):
    """The offsets along h and w within the folded block, and the channel, of a `row` of M."""
    OUTER_W: tl.constexpr = FOLD.w // FOLD.inner
    if FOLD.h * OUTER_W == 1:
        return 0, 0, row
    else:
        pixel, channel = div_mod(row, channels)
        if OUTER_W == 1:
            return pixel, 0, channel
        else:
            return pixel // OUTER_W, pixel % OUTER_W, channel


@triton.jit
def depth_to_space(s, c, S2D: tl.constexpr):
    """The filter's tap and channel for the GEMM's (`s`, `c`), and whether that tap exists."""
    if S2D.channels is None:
        c, pixel = div_mod(c, S2D.pixels)
    else:
        pixel, c = div_mod(c, S2D.channels)
    s = s * S2D.pixels + pixel - S2D.lead
    return s, c, is_in_range(s, S2D.taps) & (pixel < S2D.pixels)


@triton.jit
def unshuffle(tile, U: tl.constexpr):
    """From [channels, pixels * stride] to [channels * kept, pixels]."""
    if U.stride > 1:
        CHANNELS: tl.constexpr = tile.shape[0]
        PIXELS: tl.constexpr = tile.shape[1] // U.stride
        tile = tile.reshape(CHANNELS, PIXELS, U.stride)
        if U.kept == 1:
            tile, _ = tl.split(tile)
        else:
            tile = tile.permute(0, 2, 1).reshape(CHANNELS * U.stride, PIXELS)
    return tile


@triton.jit
def locate_weight(group, row, r, s, c, mask, layout, F: tl.constexpr):
    """Locate the GEMM's element (group, row, tap, channel) in the caller's weight.

    Returns its offset as two terms, and `mask` without the elements that `F` fills with zeros.
    """
    if F.s2d is not None:
        s, c, exists = depth_to_space(s, c, F.s2d)
        mask &= exists
    mask &= c < layout.source_channels * F.merged
    inner = 0
    if F.fold.inner > 1:
        row, inner = div_mod(row, F.fold.inner)
    fold_h, fold_w, out = unfold_row(row, layout.out_channels * F.merged, F.fold)
    if F.fold.h > 1:
        t = 0
        if F.depth_taps > 1:
            t, r = div_mod(r, F.folded_h.taps)
        r, exists = find_tap(r + F.folded_h.offset, fold_h, F.h)
        r += t * F.h.taps
        mask &= exists
    if F.fold.w > 1:
        s, exists = find_tap(s + F.folded_w.offset, fold_w + inner, F.w)
        mask &= exists
    if F.merged > 1:
        member, out = div_mod(out, layout.out_channels)
        source_member, c = div_mod(c, layout.source_channels)
        mask &= member == source_member
        group = group * F.merged + member
    by_row = group * layout.strides.group + out * layout.strides.out
    taps = r * layout.strides.h + s * layout.strides.w
    return by_row + taps, c * layout.strides.source, mask
