"""The operand loaders of `gemm_fprop`, by pointers or, with `T.box`, by TMA.

A loader is a tuple of loop-invariant values. `make_*_loader` computes it before the mainloop, and
`load_*` uses it to load the operand's tile for one `KStep`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.epilogue import run_chain
from ..common.geometry import div_mod, is_in_range, locate, locate_pixel_tile
from ..common.phases import get_source_step, is_tiled_exactly
from .boxes import get_box_corner, load_block, load_box
from .transforms import locate_weight, unshuffle


class KStep(NamedTuple):
    """One step of K. Where several taps share a step, `c` and the fields after it are 0."""

    #: Among the steps of one depth tap.
    index: int
    #: The depth tap, and the first row of the source frame that it reads.
    t: int
    frame_row: int
    #: The first channel.
    c: int
    #: The tap's row and column among the taps of this phase, and in the weight.
    i: int
    j: int
    r: int
    s: int


@triton.jit
def make_source_loader(x, p, tile, top, left, T: tl.constexpr):
    """(`top`, `left`) is the source offset of the phase's first tap."""
    if T.box is not None:
        return x, get_box_corner(tile.n_tile, p.positions, T.box), top, left
    else:
        # Before `unshuffle`, a tile has one row for every KEPT of K, and more columns.
        KEPT: tl.constexpr = T.unshuffle.kept
        k = tl.arange(0, T.BLOCK_K // KEPT)[:, None] * KEPT
        PIXELS: tl.constexpr = T.BLOCK_N * T.unshuffle.stride
        n, h, w = locate_pixel_tile(tile.n_tile, p.positions, PIXELS, T.by_image)
        h, w = h * T.h.stride + top, w * T.w.stride + left
        x += locate(p.x_strides, n, (tile.group * p.x_size.c + k % T.tap_channels) // KEPT, h, w)
        # Positions past the end get a row far out of bounds, which saves the loop a comparison.
        return x, k, n, tl.where(n < p.positions.n, h, -(2**30)), w


@triton.jit
def load_source(loader, step, p, prologue, tile, T: tl.constexpr):
    """[BLOCK_K, BLOCK_N], after the prologue."""
    if T.box is not None:
        x, corner, top, left = loader
        h_offset, w_offset = step.i * _get_pixel_step(T.h), step.j * _get_pixel_step(T.w)
        channel = tile.group * p.x_size.c + step.c
        top, left = top + h_offset, left + w_offset
        return load_box(x, corner, channel, step.frame_row, top, left, p.x_strides.w, T.h, T.w)
    else:
        x, k, n, h, w = loader
        if T.tap_channels < T.BLOCK_K:
            i, j, _, in_bounds = _locate_shared_step(step.index, k, p, T)
        else:
            i, j, in_bounds = step.i, step.j, step.c + k < p.x_size.c
        h_offset, w_offset = i * _get_pixel_step(T.h), j * _get_pixel_step(T.w)
        mask = n < p.positions.n
        if T.is_padded:
            mask = is_in_range(h + h_offset, p.x_size.h) & is_in_range(w + w_offset, p.x_size.w)
        if T.is_ragged:
            mask &= in_bounds
        strides, channel = p.x_strides, step.c // T.unshuffle.kept
        offset = (
            (step.frame_row + h_offset) * strides.h + w_offset * strides.w + channel * strides.c
        )
        pixels = unshuffle(tl.load(x + offset, mask, 0.0), T.unshuffle)
        if prologue.length > 0:  # Only 1x1 layers have one here, so there is no padding.
            c, value = tile.group * p.x_size.c + step.c + k, pixels.to(tl.float32)
            (value,) = run_chain((value,), prologue, n, c, ((h, w, mask),))
            pixels = (tl.where(mask, value, 0.0) if T.is_ragged else value).to(pixels.dtype)
        return pixels


@triton.jit
def make_weight_loader(w, p, tile, T: tl.constexpr):
    if T.box is not None:
        return w, tile.first_row
    else:
        row, row_in_vector = _split_into_vectors(T.BLOCK_M, T.w_vector_m)
        k, k_in_vector = _split_into_vectors(T.BLOCK_K, T.w_vector_k)
        row, k, strides = tile.first_row + row[:, None], k[None, :], p.weight.strides
        if T.transform is None:
            w += tile.group * strides.group + row * strides.out + k * strides.source
        else:
            w += row_in_vector[:, None] + k_in_vector[None, :]
        return w, row, k


@triton.jit
def locate_weights(loader, step, p, T: tl.constexpr):
    """The tap (r, s), channels, offset and channel mask that `load_weights` takes for `step`."""
    if T.box is not None:
        return step.r, step.s, step.c
    elif T.tap_channels < T.BLOCK_K:
        r, s, c, in_bounds = _locate_shared_step(step.index, loader[2], p, T)
        r += step.t * T.h.taps
        FRAME_K: tl.constexpr = T.h.taps * T.w.taps * T.tap_channels
        return r, s, c, step.t * FRAME_K + step.index * T.BLOCK_K, in_bounds
    else:
        strides = p.weight.strides
        offset = step.r * strides.h + step.s * strides.w + step.c * strides.source
        c = step.c + loader[2]
        return step.r, step.s, c, offset, c < p.x_size.c


@triton.jit
def load_weights(loader, coords, p, tile, T: tl.constexpr):
    """[BLOCK_M, BLOCK_K]."""
    if T.box is not None:
        w, first_row = loader
        r, s, c = coords
        row, tap = tile.group * p.rows + first_row, r * T.w.taps + s
        if T.rows_last:
            return load_block(w, (tap, c, row)).reshape(T.BLOCK_K, T.BLOCK_M).T
        else:
            return load_block(w, (tap, row, c)).reshape(T.BLOCK_M, T.BLOCK_K)
    else:
        w, row, _ = loader
        r, s, c, offset, in_bounds = coords
        mask = row < p.rows
        if T.is_ragged:
            mask &= in_bounds
        if T.transform is not None:
            by_row, by_c, mask = locate_weight(
                tile.group, row, r, s, c, mask, p.weight, T.transform
            )
            offset = by_row + by_c
        return tl.load(w + offset, mask, 0.0)


@triton.jit
def _locate_shared_step(index, k, p, T: tl.constexpr):
    """The tap (r, s), channel and mask of each `k`, in a step that several taps share."""
    tap, c = index * (T.BLOCK_K // T.tap_channels) + k // T.tap_channels, k % T.tap_channels
    r, s = div_mod(tap, T.w.taps)
    return r, s, c, (tap < T.h.taps * T.w.taps) & (c < p.x_size.c)


@triton.jit
def _split_into_vectors(COUNT: tl.constexpr, VECTOR: tl.constexpr):
    """``arange(COUNT)``, as the start of each element's vector and its index in that vector.

    A transform's divisions apply to the starts alone. Otherwise Triton cannot prove that elements
    are contiguous, and loads them one by one.
    """
    index = tl.arange(0, COUNT)
    if VECTOR == 1:
        return index, tl.zeros_like(index)
    else:
        return index // VECTOR * VECTOR, index % VECTOR


@triton.constexpr_function
def _get_pixel_step(axis):
    """A constant 0 where each phase has one tap, so that loads keep their alignment."""
    return 0 if is_tiled_exactly(axis) else get_source_step(axis)
