"""A chain of stages as a pass of its own: on a tensor, on split-K partials, or around pooling."""

import triton
import triton.language as tl

from ..common.constant import Constant
from ..common.epilogue import load_vectors, run_chain, run_in_loop, store_loop_sums
from ..common.geometry import (
    div_mod,
    get_accumulator_type,
    get_program_index,
    is_in_range,
    locate,
    locate_pixel_tile,
)
from ..common.ptx import widen
from ..tail import signal_tail, start_program

#: The rows of a pooling window whose loads are in flight together.
_POOL_ROWS = tl.constexpr(3)


class PointwiseTile(Constant):
    channels: int
    pixels: int
    #: Whether no tile spans two images.
    by_image: bool = False
    #: The window of `max_pool` as an `Axis`, or that of `resample` as a `ResampleAxis`.
    h: Constant | None = None
    w: Constant | None = None
    #: Of `max_pool` in 3-D.
    d: Constant | None = None


@triton.jit
def pointwise(x, split_k, epilogue, T: tl.constexpr, tail, USE_PDL: tl.constexpr):
    """The chain starts from `x`, or from zero. With `split_k`, from the sum of that many `x`."""
    if start_program(tail, USE_PDL):
        return
    slot, n, c, h, w, mask = locate_tile(epilogue.size, T)
    if x.pointer is None:
        first_operand = epilogue.stages[0].operands[0].pointer
        value = tl.full(mask.shape, -0.0, get_accumulator_type(first_operand.dtype))
    else:
        source = x.pointer + locate(x, n, c, h, w)  # [channels, pixels]
        value = tl.load(source, mask, 0.0).to(get_accumulator_type(source.dtype))
    if split_k is not None:
        for split in tl.range(1, split_k, loop_unroll_factor=4):
            value += tl.load(source + split * epilogue.size.n * x.n, mask, 0.0)
    run_chain((value,), epilogue, n, c, ((h, w, mask),), slot)
    signal_tail(tail)


@triton.jit
def pointwise_loop(
    x, tile_count, program_count, epilogue, T: tl.constexpr, tail, USE_PDL: tl.constexpr
):
    """`pointwise` for tiles that have all channels, and a chain with a reduction over all images.

    Such a tile has few pixels, so each program accumulates many tiles into one partial. The loop is
    not pipelined: Triton then picks a layout that takes up to twice the instructions.
    """
    if start_program(tail, USE_PDL):
        return
    program, c = get_program_index(tile_count), tl.arange(0, T.channels)[:, None]
    channel_mask, vectors = c < epilogue.size.c, load_vectors(epilogue, c)
    zero = tl.zeros((T.channels, T.pixels), get_accumulator_type(x.pointer.dtype))
    sums = (zero,) * 3
    for tile in range(program, tile_count, program_count):
        n, h, w = locate_pixel_tile(tl.cast(tile, program.dtype), epilogue.size, T.pixels, False)
        in_bounds = n < epilogue.size.n
        mask = channel_mask & in_bounds
        values = (tl.load(x.pointer + locate(x, n, c, h, w), mask, 0.0).to(zero.dtype),)
        # With LANES of 1, each thread keeps its own terms until the loop has ended.
        state = (sums, (in_bounds,))
        sums = run_in_loop(values, values, epilogue, n, c, ((h, w, mask),), state, vectors, 1)
    sums = (tl.sum(sums[0], 1)[:, None], tl.sum(sums[1], 1)[:, None], tl.sum(sums[2], 1)[:, None])
    store_loop_sums(sums, None, epilogue, c, (program, channel_mask), None)
    signal_tail(tail)


@triton.jit
def max_pool(
    x, taps, frame_heights, prologue, epilogue, T: tl.constexpr, tail, USE_PDL: tl.constexpr
):
    """With `taps`, also stores the index of each maximum within its window.

    In 3-D, `frame_heights` has the height of one frame of `x`, and of the result.
    """
    if start_program(tail, USE_PDL):
        return
    slot, n, c, h, w, mask = locate_tile(epilogue.size, T)
    maximum = tl.full(mask.shape, -float("inf"), get_accumulator_type(x.pointer.dtype))
    row, skipped_rows = h, 0
    if T.d is not None:
        frame, row = div_mod(h, frame_heights[1])
        first_d = frame * T.d.stride + T.d.offset
        skipped_rows = tl.maximum(-first_d, 0) * T.h.taps
    # The first tap inside the source, which is the result if all values are -inf.
    first_h, first_w = row * T.h.stride + T.h.offset, w * T.w.stride + T.w.offset
    argmax = (skipped_rows + tl.maximum(-first_h, 0)) * T.w.taps + tl.maximum(-first_w, 0)
    argmax = tl.broadcast_to(argmax, mask.shape).to(tl.int32)
    ROWS: tl.constexpr = T.h.taps * (1 if T.d is None else T.d.taps)
    for r in tl.range(ROWS, loop_unroll_factor=_POOL_ROWS):
        values, pixels = (), ()
        if T.d is None:
            source_h = first_h + r
        else:
            source_h = first_h + r % T.h.taps
            frame_row = (first_d + r // T.h.taps) * frame_heights[0]
            source_h = tl.where(is_in_range(source_h, frame_heights[0]), frame_row + source_h, -1)
        for s in tl.static_range(T.w.taps):
            source_w = first_w + s
            in_bounds = mask & (
                is_in_range(source_h, prologue.size.h) & is_in_range(source_w, prologue.size.w)
            )
            value = tl.load(
                x.pointer + locate(x, n, c, source_h, source_w), in_bounds, -float("inf")
            )
            values += (widen(value, maximum.dtype),)
            pixels += ((source_h, source_w, in_bounds),)
        values = run_chain(values, prologue, n, c, pixels)
        for s in tl.static_range(T.w.taps):
            value = values[s]
            if prologue.length > 0:
                value = tl.where(pixels[s][2], value, -float("inf"))
            # As in PyTorch: the first of equal values, and the last NaN.
            argmax = tl.where((value > maximum) | (value != value), r * T.w.taps + s, argmax)
            maximum = tl.maximum(maximum, value, tl.PropagateNan.ALL)
    if taps.pointer is not None:
        tl.store(taps.pointer + locate(taps, n, c, h, w), argmax.to(tl.int8), mask)
    run_chain((maximum,), epilogue, n, c, ((h, w, mask),), slot)
    signal_tail(tail)


@triton.jit
def locate_tile(size, T: tl.constexpr):
    tile, channel_tile = div_mod(get_program_index(size.n), tl.cdiv(size.c, T.channels))
    c = channel_tile * T.channels + tl.arange(0, T.channels)[:, None]
    n, h, w = locate_pixel_tile(tile, size, T.pixels, T.by_image)
    channel_mask, in_bounds = c < size.c, n < size.n
    return (tile, channel_mask, (in_bounds,)), n, c, h, w, channel_mask & in_bounds
