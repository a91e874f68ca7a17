"""Addressing for the two depthwise tensor-core kernels.

A patch of one channel's outputs is a linear map of the source pixels around it, and the map is the
same for every patch: a banded matrix made of the channel's filter. So patches from many images
and strips form the rows of a GEMM. The source pixels are taken in bands of a few rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.constant import Constant
from ..common.geometry import Axis, Dims, FilterDims, is_constant, is_in_range, locate, unravel


class Patch(Constant):
    h: int
    w: int


class BandedTile(Constant):
    patches: int
    patch: Patch
    band: Patch
    h: Axis
    w: Axis


class BandedParams(NamedTuple):
    bands: int
    #: A tile has 2^this strips, one below the other, of each of its images.
    strips_log: int
    #: Tiles along each dimension.
    tiles: Dims
    #: The offset of the first band from the patch's position in the source.
    top: int
    left: int
    x_size: Dims
    x_strides: Dims
    w_strides: FilterDims


@triton.jit
def locate_patches(tile, p, T: tl.constexpr, only=None):
    """Image and strip of each row of M, or of `only` one, and the tile's column index."""
    n, strip, tile_w = unravel(tile, p.tiles.h, p.tiles.w)
    if only is None:
        row = tl.arange(0, T.patches)[:, None]
    else:
        row = only + tl.arange(0, 1)[:, None]
    image = row >> p.strips_log
    if not is_constant(p.strips_log):  # A constant is 0.
        strip = ((strip - image) << p.strips_log) + row
    return ((n * T.patches) >> p.strips_log) + image, strip, tile_w


@triton.jit
def locate_pixels(PATCH: tl.constexpr):
    """Row and column of each pixel of a flattened patch."""
    lane = tl.arange(0, PATCH.h * PATCH.w)
    return lane // PATCH.w, lane % PATCH.w


@triton.jit
def load_band(x, c, band, coords, p, T: tl.constexpr):
    n, strip, tile_w = coords
    h_offset, w_offset = locate_pixels(T.band)
    h = strip * (T.patch.h * T.h.stride // T.h.phases) + p.top + band * T.band.h + h_offset[None, :]
    w = tile_w * (T.patch.w * T.w.stride // T.w.phases) + p.left + w_offset[None, :]
    mask = (n < p.x_size.n) & (is_in_range(h, p.x_size.h) & (w >= 0) & (w < p.x_size.w))
    return tl.load(x + locate(p.x_strides, n, c, h, w), mask, 0.0)


@triton.jit
def locate_outputs(coords, size, p, T: tl.constexpr):
    """Coordinates of [patches, pixels of a patch] in the output, and which exist."""
    n, strip, tile_w = coords
    h_offset, w_offset = locate_pixels(T.patch)
    h, w = strip * T.patch.h + h_offset[None, :], tile_w * T.patch.w + w_offset[None, :]
    return n, h, w, (n < size.n) & ((h < size.h) & (w < size.w))
