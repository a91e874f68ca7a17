"""The tile scheduler of `gemm_fprop`: which part of the GEMM a linear tile index stands for."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.geometry import div_mod


class WorkTile(NamedTuple):
    group: int
    m_tile: int
    first_row: int
    n_tile: int
    split: int
    phase_h: int
    phase_w: int
    #: Of the output.
    frame: int


@triton.jit
def get_work_tile(index, p, T: tl.constexpr):
    """`n_tile` varies slowest, so that concurrent programs share their pixels in the L2 cache."""
    if T.reverse:
        index = p.tiles - 1 - index
    ROWS: tl.constexpr = T.BLOCK_M + (0 if T.extra is None else T.extra.BLOCK_M)
    index, m_tile = div_mod(index, tl.cdiv(p.rows, ROWS))
    index, phase_w = div_mod(index, T.phases_w // T.joined)
    index, phase_h = div_mod(index, T.phases_h)
    index, group = div_mod(index, p.groups)
    n_tile, split = div_mod(index, p.split_k)
    frame = 0
    if T.d is not None:
        n_tile, frame = div_mod(n_tile, p.depth.output_frames)
    return WorkTile(group, m_tile, m_tile * ROWS, n_tile, split, phase_h, phase_w, frame)


@triton.jit
def get_extra_tile(tile, T: tl.constexpr):
    """`tile`, moved along M to the rows of `T.extra`."""
    group, m_tile, first_row, n_tile, split, phase_h, phase_w, frame = tile
    return WorkTile(group, m_tile, first_row + T.BLOCK_M, n_tile, split, phase_h, phase_w, frame)
