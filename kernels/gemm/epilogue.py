"""The epilogue of `gemm_fprop`: maps the accumulator to output coordinates, and runs the chain."""

import triton
import triton.language as tl

from ..common.epilogue import load_vectors, run_chain
from ..common.geometry import locate_pixel_tile, unravel
from ..common.nonfinite_fallback import is_all_finite, recompute_without_mma
from .boxes import get_box_corner
from .transforms import unfold_row


@triton.jit
def run_epilogue(acc, odd_acc, y, p, epilogue, fallback, tile, T: tl.constexpr):
    """`odd_acc` is the accumulator of the second phase, if `T.joined` is 2."""
    ROWS: tl.constexpr = T.BLOCK_M // T.fold.inner
    if y is not None:
        n, _, first_pixel = get_box_corner(tile.n_tile, p.positions, T.box)
        _store_slices(acc, y, epilogue, n, tile.first_row, first_pixel, T.slices)
    elif fallback.x is None or is_all_finite(acc + odd_acc if T.joined == 2 else acc, 0):
        rows = _get_first_row(tile, T) + tl.arange(0, ROWS)[:, None]
        _run_rows(_interleave_pixels(acc, odd_acc, T), rows, p, epilogue, fallback, tile, T)
    else:
        for index in range(ROWS):
            row = _get_first_row(tile, T) + index + tl.arange(0, 1)[:, None]
            _run_rows(None, row, p, epilogue, fallback, tile, T)


@triton.jit
def _get_first_row(tile, T: tl.constexpr):
    """Among the rows that `_interleave_pixels` leaves."""
    return tile.first_row if T.fold.inner == 1 else tile.m_tile * (T.BLOCK_M // T.fold.inner)


@triton.jit
def _interleave_pixels(acc, odd_acc, T: tl.constexpr):
    """Make pixels that are adjacent in an output row adjacent along N."""
    if T.joined == 2:
        acc = tl.join(acc, odd_acc).reshape(T.BLOCK_M, T.BLOCK_N * 2)
    INNER: tl.constexpr = T.fold.inner
    if INNER > 1:
        acc = acc.reshape(T.BLOCK_M // INNER, INNER, T.BLOCK_N).permute(0, 2, 1)
        acc = acc.reshape(T.BLOCK_M // INNER, T.BLOCK_N * INNER)
    return acc


@triton.jit
def _run_rows(acc, row, p, epilogue, fallback, tile, T: tl.constexpr):
    """Run `epilogue` on these rows of M. If `acc` is None, `fallback` recomputes their values."""
    fold_h, fold_w, c = unfold_row(row, p.channels, T.fold)
    INTERLEAVED: tl.constexpr = T.fold.inner * T.joined
    n, h, w, in_bounds = _locate_positions(tile.n_tile, p, INTERLEAVED, T)
    in_bounds = in_bounds & (n < p.output_positions.n)
    STEP_H: tl.constexpr = T.phases_h * T.fold.h
    STEP_W: tl.constexpr = T.phases_w * T.fold.w // INTERLEAVED
    if STEP_H > 1:
        h = h * STEP_H + tile.phase_h + fold_h
        in_bounds &= h < (epilogue.size.h if T.d is None else p.depth.output_height)
    if STEP_W * INTERLEAVED > 1:
        w = w * STEP_W + tile.phase_w + fold_w
        in_bounds &= w < epilogue.size.w
    n_tile, frame_row = tile.n_tile, 0
    if T.d is not None:
        n_tile = n_tile * p.depth.output_frames + tile.frame
        frame_row = tile.frame * p.depth.output_height
        h += frame_row
        if T.by_image:  # With a scalar n, a per-image vector is loaded once for each row.
            n = _get_image(tile.n_tile, p, T)
    if T.is_full:
        in_bounds = tl.full(in_bounds.shape, True, tl.int1)
    c += tile.group * p.channels
    row_mask = row < p.rows // T.fold.inner
    mask = row_mask & in_bounds
    if acc is None:
        acc = recompute_without_mma(fallback, epilogue.size, n, c, h, w, mask)
    slot = (n_tile * STEP_H + tile.phase_h + fold_h) * STEP_W + tile.phase_w + fold_w
    n += tile.split * p.output_positions.n
    corner = (tile.first_row, tile.n_tile * T.BLOCK_N)
    if T.box is not None:
        corner += get_box_corner(tile.n_tile, p.positions, T.box)
        corner += (frame_row + tile.phase_h, tile.phase_w)
    # Loading all stages' vectors up front exposes the memory latency once, not once per stage.
    vectors = load_vectors(epilogue, c)
    pixels = ((h, w, mask, corner),)
    run_chain((acc,), epilogue, n, c, pixels, (slot, row_mask, (in_bounds,)), None, vectors)


@triton.jit
def _locate_positions(n_tile, p, INTERLEAVED: tl.constexpr, T: tl.constexpr):
    """(n, h, w) of each column of the tile, and a mask of those whose h and w are in bounds.

    Each position has INTERLEAVED columns, which w counts.
    """
    size = p.output_positions
    if T.box is None:
        n, h, w = locate_pixel_tile(n_tile, p.output_positions, T.BLOCK_N * INTERLEAVED, T.by_image)
        return n, h, w, True
    else:
        lane = tl.arange(0, T.BLOCK_N * INTERLEAVED)[None, :]
        n, h, w = get_box_corner(n_tile, p.positions, T.box)
        if T.box.n * T.box.h == 1:
            w, width = w * INTERLEAVED + lane, p.positions.w * INTERLEAVED
            in_bounds = w < width
            n, h, w = unravel((n * p.positions.h + h) * width + w, size.h, size.w)
        else:
            dn, dh, dw = unravel(lane, T.box.h, T.box.w * INTERLEAVED)
            n, h, w = n + dn, h + dh, w * INTERLEAVED + dw
            in_bounds = (h < size.h) & (w < size.w)
        return n, h, w, in_bounds


@triton.jit
def _get_image(n_tile, p, T: tl.constexpr):
    """Of a tile that lies within one image."""
    if T.box is None:
        return n_tile // tl.cdiv(p.positions.h * p.positions.w, T.BLOCK_N)
    else:
        return get_box_corner(n_tile, p.positions, T.box)[0]


@triton.jit
def _store_slices(acc, y, epilogue, n, first_c, first_pixel, SLICES: tl.constexpr):
    """Run `epilogue` on [channels, pixels] of a 1x1 layer, and store the result by TMA to `y`.

    The stores overlap the next tile's MMAs, and a slice needs less shared memory than a tile.
    """
    M: tl.constexpr = acc.shape[0]
    N: tl.constexpr = acc.shape[1]
    if SLICES > 1:
        left, right = acc.reshape(M, 2, N // 2).permute(0, 2, 1).split()
        _store_slices(left, y, epilogue, n, first_c, first_pixel, SLICES // 2)
        _store_slices(right, y, epilogue, n, first_c, first_pixel + N // 2, SLICES // 2)
    else:
        c, w = first_c + tl.arange(0, M)[:, None], first_pixel + tl.arange(0, N)[None, :]
        pixels = ((0, w, (c < epilogue.size.c) & (w < epilogue.size.w)),)
        value = run_chain((acc,), epilogue, n, c, pixels)[0].to(y.dtype)
        if len(y.block_shape) == 3:  # NCHW, as (image, channel, pixel).
            y.store([n, first_c, first_pixel], value.reshape(1, M, N))
        else:  # channels_last, as (pixel, channel).
            y.store([first_pixel, first_c], value.T)
