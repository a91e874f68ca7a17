"""Implicit GEMM for the weight gradient.

M is output channels, N is (tap, input channel), and K is output pixels. K is split between
programs, and `reduce` adds their partials in a fixed order. In 3-D a program has one depth
tap, and K has only the frames for which that tap reads in bounds.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.constant import Constant
from ..common.geometry import (
    Axis,
    DepthSizes,
    Dims,
    FilterDims,
    add_scattered,
    div_mod,
    get_program_index,
    is_constant,
    is_in_range,
    locate,
    unravel,
)
from ..common.phases import find_in_bounds_frames
from ..tail import signal_tail, start_program
from .boxes import Box, get_box_corner, load_box, load_line
from .mma import MmaConfig, make_accumulator, mma, unswap
from .transforms import SpaceToDepth, Unshuffle, depth_to_space, unshuffle


class WgradTile(Constant):
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    #: With TMA an accumulator holds one tap. A step loads `x` at `x_shifts` horizontal offsets and
    #: dy at `dy_shifts` vertical ones, and a program has an accumulator for each pair. If dy is
    #: shifted, K runs over the rows of `x` and not over those of dy.
    x_shifts: int
    dy_shifts: int
    #: In 3-D, the consecutive steps in one frame. Their shifted rows of dy overlap in L2.
    chunk_steps: int
    #: None in 2-D.
    d: Axis | None
    h: Axis
    w: Axis
    is_padded: bool
    #: Groups that a tile treats as one. Only the diagonal blocks of the result are stored.
    merged: int
    s2d: SpaceToDepth | None
    unshuffle: Unshuffle
    #: The box that TMA copies, or None for loads by pointers.
    tma: Box | None
    mma: MmaConfig


class BoxSides(NamedTuple):
    n: int
    h: int
    w: int


class WgradParams(NamedTuple):
    #: K steps of BLOCK_K pixels: of one frame of all images, and of one split in 2-D.
    steps: int
    split_steps: int | None
    #: The pixels of a step. If None they are consecutive, which suits a 1x1 filter or whole rows.
    box: BoxSides | None
    #: If `box` is None: the size of dy, with axes merged as they are in `x`.
    positions: Dims | None
    groups: int
    #: `c` is the channels of a merged group as they lie in memory, padding included.
    x_size: Dims
    x_strides: Dims
    dy_size: Dims
    dy_strides: Dims
    #: Output and input channels of one group before merging.
    out_channels: int
    in_channels: int
    dw_strides: FilterDims
    partial_stride: int
    #: Both are None in 2-D.
    depth: DepthSizes | None
    split_k: int | None


@triton.jit
def gemm_wgrad(x, dy, dw, p, T: tl.constexpr, tail, USE_PDL: tl.constexpr):
    if start_program(tail, USE_PDL):
        return
    TAPS: tl.constexpr = T.h.taps * T.w.taps
    PROGRAM_TAPS: tl.constexpr = T.x_shifts * T.dy_shifts
    lane = tl.arange(0, T.BLOCK_N)
    tile = get_program_index(p.steps)
    if T.tma is not None:
        tile, tap = div_mod(tile, TAPS // PROGRAM_TAPS)
        tile, first_c = div_mod(tile, tl.cdiv(p.x_size.c, T.BLOCK_N))
        tap, first_c = tap * PROGRAM_TAPS, first_c * T.BLOCK_N
        x_tap = tap
        c = (first_c + lane)[:, None]
    else:
        tile, n_tile = div_mod(tile, tl.cdiv(TAPS * p.x_size.c, T.BLOCK_N))
        tap, c = div_mod((n_tile * T.BLOCK_N + lane)[:, None], p.x_size.c)
        # Before `unshuffle`, a tile of x has one row for every KEPT of N.
        KEPT: tl.constexpr = T.unshuffle.kept
        x_lane = tl.arange(0, T.BLOCK_N // KEPT)[:, None] * KEPT
        x_tap, x_c = div_mod(n_tile * T.BLOCK_N + x_lane, p.x_size.c)
    tile, m_tile = div_mod(tile, tl.cdiv(p.dy_size.c, T.BLOCK_M))
    t = 0
    if T.d is not None:
        tile, t = div_mod(tile, T.d.taps)
    split, group = div_mod(tile, p.groups)
    row = m_tile * T.BLOCK_M + tl.arange(0, T.BLOCK_M)[:, None]

    accs = (make_accumulator(T.BLOCK_M, T.BLOCK_N, dw, T.mma),) * PROGRAM_TAPS
    if T.d is None:
        first_step = split * p.split_steps
        step_count = tl.minimum(p.split_steps, p.steps - first_step)
    else:
        first_frame, frames, front = find_in_bounds_frames(t, p.depth, T.d)
        split_steps = tl.cdiv(p.steps * frames, p.split_k)
        step_count = tl.minimum(split_steps, p.steps * frames - split * split_steps)
        # An empty split runs the first step of frame 0, and discards the result.
        is_used = (step_count > 0).to(split.dtype)
        first_step = split * split_steps * is_used
        first_frame, front = first_frame * is_used, front * is_used
    # ptxas serialises the MMAs of a loop that can be skipped.
    for k in range(tl.maximum(step_count, 1)):
        step, frame, frame_row = first_step + k, 0, 0
        if T.d is not None:  # Each chunk visits all frames, so depth taps share loads in L2.
            step, step_in_chunk = div_mod(step, T.chunk_steps)
            step, nth = div_mod(step, tl.maximum(frames, 1))
            step = step * T.chunk_steps + step_in_chunk
            frame, frame_row = first_frame + nth, (front + nth * T.d.stride) * p.x_size.h
        if T.tma is not None:
            height = p.x_size.h if T.dy_shifts > 1 else p.dy_size.h
            corner = get_box_corner(step, BoxSides(0, height, p.dy_size.w), T.tma)
            first_row = group * p.dy_size.c + m_tile * T.BLOCK_M
            grads = _load_grad_lines(dy, corner, first_row, frame, p.dy_size.h, T)
        else:
            grads = (_load_grad(dy, step, group, row, frame, p, T),)
        updated = ()
        for i in tl.static_range(T.x_shifts):
            r, s = div_mod(x_tap + i, T.w.taps)
            h_offset = 0 if T.dy_shifts > 1 else r * T.h.dilation + T.h.offset
            w_offset = s * T.w.dilation + T.w.offset
            if T.tma is not None:
                channel = group * p.x_size.c + first_c
                pixels = load_box(
                    x, corner, channel, frame_row, h_offset, w_offset, p.x_strides.w, T.h, T.w
                )
            else:
                channel = (group * p.x_size.c + x_c) // KEPT
                pixels = _load_source(
                    x, step, channel, x_tap < TAPS, frame_row, h_offset, w_offset, p, T
                )
            for j in tl.static_range(T.dy_shifts):  # [BLOCK_M, BLOCK_K] @ [BLOCK_N, BLOCK_K].T
                updated += (mma(grads[j], pixels.T, accs[i * T.dy_shifts + j], T.mma),)
        accs = updated

    if T.tma is None:
        tap = tap.T
    for i in tl.static_range(PROGRAM_TAPS):
        value = unswap(accs[i % T.x_shifts * T.dy_shifts + i // T.x_shifts], T.mma)
        if T.d is not None:
            value = tl.where(step_count > 0, value, 0.0)
        _store_tile(dw + split * p.partial_stride, value, group, row, t, tap + i, c.T, p, T)
    signal_tail(tail)


@triton.jit
def _locate_pixels(step, size, PIXELS: tl.constexpr, p):
    """(n, h, w) and mask of a step's pixels. Without a box, `size` says how axes are merged."""
    lane = tl.arange(0, PIXELS)[None, :]
    if p.box is None:
        n, h, w = unravel(step * PIXELS + lane, size.h, size.w)
        return (n, h, w), n < size.n
    else:
        n, h, w = get_box_corner(step, p.dy_size, p.box)
        dn, dh, dw = unravel(lane, p.box.h, p.box.w)
        n, h, w = n + dn, h + dh, w + dw
        return (n, h, w), (n < p.dy_size.n) & (h < p.dy_size.h) & (w < p.dy_size.w)


@triton.jit
def _load_grad(dy, step, group, row, frame, p, T: tl.constexpr):
    """[BLOCK_M, BLOCK_K] of dy, by pointers."""
    coords, in_bounds = _locate_pixels(step, p.dy_size, T.BLOCK_K, p)
    c, h = group * p.dy_size.c + row, frame * p.dy_size.h + coords[1]
    offset = locate(p.dy_strides, coords[0], c, h, coords[2])
    return tl.load(dy + offset, in_bounds & (row < p.dy_size.c), 0.0)


@triton.jit
def _load_grad_lines(dy, corner, c, frame, height, T: tl.constexpr):
    """[BLOCK_M, BLOCK_K] of dy by TMA, for each of `T.dy_shifts`."""
    if T.dy_shifts == 1:
        return (load_line(dy, corner, c, frame, height, T.tma),)
    else:
        lines = ()
        for r in tl.static_range(T.dy_shifts):
            h = corner[1] - (r * T.h.dilation + T.h.offset)
            if T.tma.h == 1:  # The descriptor stacks the frames, so only row -1 reads as padding.
                h = tl.where(is_in_range(h, height), h, -1 - frame * height)
            lines += (load_line(dy, (corner[0], h, corner[2]), c, frame, height, T.tma),)
        return lines


@triton.jit
def _load_source(x, step, c, tap_mask, frame_row, h_offset, w_offset, p, T: tl.constexpr):
    """[BLOCK_N, BLOCK_K] of x: each column's tap and channel, at the pixels of a step."""
    coords, in_bounds = _locate_pixels(step, p.positions, T.BLOCK_K * T.unshuffle.stride, p)
    h, w = coords[1] * T.h.stride, coords[2] * T.w.stride
    mask = tap_mask & in_bounds
    if T.is_padded:
        mask &= is_in_range(h + h_offset, p.x_size.h) & is_in_range(w + w_offset, p.x_size.w)
    offset = locate(p.x_strides, coords[0], c, h, w)
    if p.box is not None or T.unshuffle.kept > 1:
        offset += (frame_row + h_offset) * p.x_strides.h + w_offset * p.x_strides.w
    return unshuffle(tl.load(x + offset, mask, 0.0), T.unshuffle)


@triton.jit
def _store_tile(dw, value, group, row, t, tap, c, p, T: tl.constexpr):
    """Store [BLOCK_M, BLOCK_N], undoing space-to-depth and the merging of groups."""
    r, s = div_mod(tap, T.w.taps)
    mask = r < T.h.taps
    r += t * T.h.taps
    if T.s2d is not None:
        s, c, exists = depth_to_space(s, c, T.s2d)
        mask &= exists
    if T.merged > 1:
        member, row = div_mod(row, p.out_channels)
        source_member, c = div_mod(c, p.in_channels)
        mask &= (member == source_member) & (member < T.merged)
        group = group * T.merged + member
    else:
        mask &= (row < p.out_channels) & (c < p.in_channels)
    ws = p.dw_strides
    by_row, by_column = group * ws.group + row * ws.out, r * ws.h + s * ws.w + c * ws.source
    offset = (
        by_row + by_column if is_constant(p.dw_strides.source) else add_scattered(by_row, by_column)
    )
    tl.store(dw + offset, value.to(dw.dtype.element_ty), mask)
