"""Depthwise fprop and dgrad on tensor cores.

M is patches, N is the pixels of a patch, and K is the source pixels of its bands.
"""

import triton
import triton.language as tl

from ..common.epilogue import run_chain
from ..common.geometry import div_mod, find_tap, get_program_index, pdl_wait
from ..common.nonfinite_fallback import is_all_finite, recompute_without_mma
from .banded import load_band, locate_outputs, locate_patches, locate_pixels


@triton.jit
def banded_fprop(x, w, p, epilogue, exact, T: tl.constexpr, USE_PDL: tl.constexpr):
    pdl_wait(USE_PDL)
    # Programs go through memory in order: a plane, then the next channel's.
    plane_tiles = p.tiles.h * p.tiles.w
    plane, tile = div_mod(get_program_index(p.top), plane_tiles)
    image_tile, c = div_mod(plane, p.tiles.c)
    tile += image_tile * plane_tiles
    coords = locate_patches(tile, p, T)

    source_h, source_w = locate_pixels(T.band)
    out_h, out_w = locate_pixels(T.patch)
    s, in_row = find_tap(p.left + source_w[:, None], out_w[None, :], T.w)
    w += c * p.w_strides.group
    acc = tl.zeros((T.patches, T.patch.h * T.patch.w), tl.float32)
    for band in range(p.bands):
        r, in_column = find_tap(p.top + band * T.band.h + source_h[:, None], out_h[None, :], T.h)
        matrix = tl.load(w + (r * p.w_strides.h + s * p.w_strides.w), in_row & in_column, 0.0)
        # [patches, band pixels] @ [band pixels, patch pixels]
        acc = tl.dot(load_band(x, c, band, coords, p, T), matrix, acc)

    if is_all_finite(acc, 1):
        n, h, w_, mask = locate_outputs(coords, epilogue.size, p, T)
        run_chain((acc,), epilogue, n, c, ((h, w_, mask),))
    else:
        for row in range(T.patches):
            _recompute_row(locate_patches(tile, p, T, row), c, p, epilogue, exact, T)


@triton.jit
def _recompute_row(coords, c, p, epilogue, exact, T: tl.constexpr):
    n, h, w, mask = locate_outputs(coords, epilogue.size, p, T)
    acc = recompute_without_mma(exact, epilogue.size, n, c, h, w, mask)
    run_chain((acc,), epilogue, n, c, ((h, w, mask),))
