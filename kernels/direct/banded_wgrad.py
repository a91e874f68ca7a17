"""Depthwise weight gradient on tensor cores.

M is the pixels of one band, N those of a patch, and K is patches. The result is the gradient of
the banded matrix, and a tap's gradient is the sum of the entries that hold the tap. Each band and
each split of K stores one partial for `reduce`.
"""

import triton
import triton.language as tl

from ..common.geometry import div_mod, get_program_index, is_in_range, locate, pdl_wait
from .banded import load_band, locate_outputs, locate_patches, locate_pixels

_BLOCK_TAPS = tl.constexpr(32)


@triton.jit
def banded_wgrad(
    x, dy, partials, p, dy_size, dy_strides, step_count, T: tl.constexpr, USE_PDL: tl.constexpr
):
    pdl_wait(USE_PDL)
    tile, band = div_mod(get_program_index(p.top), p.bands)
    split, c = div_mod(tile, p.tiles.c)

    acc = tl.zeros((T.band.h * T.band.w, T.patch.h * T.patch.w), tl.float32)
    tiles = p.tiles.n * p.tiles.h * p.tiles.w
    for step in range(split * step_count, tl.minimum(tiles, split * step_count + step_count)):
        coords = locate_patches(tl.cast(step, c.dtype), p, T)
        n, h, w, mask = locate_outputs(coords, dy_size, p, T)
        grads = tl.load(dy + locate(dy_strides, n, c, h, w), mask, 0.0)  # [patches, N]
        acc = tl.dot(load_band(x, c, band, coords, p, T).T, grads, acc)  # [M, patches] @ grads

    TAPS: tl.constexpr = T.h.taps * T.w.taps
    partials += ((split * p.bands + band) * p.tiles.c + c) * TAPS
    out_h, out_w = locate_pixels(T.patch)
    for first in range(0, TAPS, _BLOCK_TAPS):
        tap = first + tl.arange(0, _BLOCK_TAPS)
        r, s = div_mod(tap[:, None], T.w.taps)
        h_offset = out_h[None, :] * T.h.stride + r * T.h.dilation + T.h.offset
        w_offset = out_w[None, :] * T.w.stride + s * T.w.dilation + T.w.offset
        h_offset, w_offset = h_offset - p.top - band * T.band.h, w_offset - p.left
        in_band = is_in_range(h_offset, T.band.h) & is_in_range(w_offset, T.band.w)
        entries = tl.gather(
            acc, tl.where(in_band, h_offset * T.band.w + w_offset, 0).to(tl.int32), 0
        )
        tl.store(partials + tap, tl.sum(tl.where(in_band, entries, 0.0), 1), tap < TAPS)
