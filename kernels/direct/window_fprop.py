"""Direct convolution for fprop and, on a mirrored `Axis`, for dgrad."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.constant import Constant
from ..common.epilogue import run_chain
from ..common.geometry import (
    Axis,
    DepthSizes,
    Dims,
    FilterDims,
    div_mod,
    get_accumulator_type,
    get_program_index,
    locate_tile_lanes,
    unravel,
)
from ..common.phases import find_in_bounds_taps, get_source_step, get_tap_step
from ..tail import signal_tail, start_program
from .window import (
    Stencil,
    accumulate_outputs,
    get_rolled_tap,
    load_dense_taps,
    load_window,
    make_block_tiles,
)


class WindowTile(Constant):
    threads: int
    #: Whether neighbouring threads have neighbouring channels rather than columns.
    channels_last: bool
    #: Channels of a thread. Several need a depthwise layer.
    channels: int
    h: Stencil
    w: Stencil
    #: Columns in one store.
    run: int
    #: For an epilogue that reduces: a program has this many threads' channels, and no others.
    lanes: int | None
    #: Whether such a program keeps to one image.
    by_image: bool
    #: Whether a thread with several channels reads weights with layout (channel, tap).
    dense_weights: bool
    #: None in 2-D. A run-time loop goes through the depth taps that are in bounds.
    d: Axis | None


class WindowParams(NamedTuple):
    #: The threads' blocks along each dimension of the output. `h` counts those of all frames.
    block_counts: Dims
    #: Of a group.
    out_channels: int
    x_size: Dims
    x_strides: Dims
    #: With `group` counting output channels' groups.
    w_strides: FilterDims
    depth: DepthSizes | None
    #: The most depth taps that are in bounds for one frame.
    depth_steps: int


@triton.jit
def window_fprop(x, w, p, epilogue, T: tl.constexpr, tail, USE_PDL: tl.constexpr):
    if start_program(tail, USE_PDL):
        return
    H: tl.constexpr = T.h
    W: tl.constexpr = T.w
    n, block_c, block_h, block_w, in_bounds, slot = _locate_block(p.block_counts, T)
    c = block_c * T.channels + tl.arange(0, T.channels)[None, :]
    group, member = div_mod(c, p.out_channels)
    ws = p.w_strides
    x += n * p.x_strides.n + group * p.x_size.c * p.x_strides.c
    filters = w + group * ws.group + member * ws.out

    first = tl.zeros((T.threads, T.channels), get_accumulator_type(x.dtype))
    accs = (first,) * (H.outputs * W.outputs)
    if T.d is not None:
        frame, block_h = div_mod(block_h, tl.cdiv(p.depth.output_height, H.outputs))
        first_t, count_t, front = find_in_bounds_taps(frame, p.depth.source_frames, T.d)
    for step in range(p.x_size.c * p.depth_steps * (H.steps * W.steps)):
        source, i, j = unravel(tl.cast(step, n.dtype), H.steps, W.steps)
        r, top = get_rolled_tap(block_h, i, p.x_size.h, H)
        s, left = get_rolled_tap(block_w, j, p.x_size.w, W)
        plane, mask = x, in_bounds
        if T.d is not None:
            source, nth = div_mod(source, p.depth_steps)
            r += tl.minimum(first_t + nth * get_tap_step(T.d), T.d.taps - 1) * H.axis.taps
            plane += (front + nth * get_source_step(T.d)) * p.x_size.h * p.x_strides.h
            mask &= nth < count_t
        plane += source * p.x_strides.c
        window = load_window(plane, mask, (top, left), p.x_size, p.x_strides, H, W)
        if T.dense_weights:
            loaded = load_dense_taps(w, block_c * T.channels, H.taps * W.taps, T.channels)
        else:
            loaded = ()
            for tap in tl.static_range(H.taps * W.taps):
                offset = source * ws.source + (r + tap // W.taps) * ws.h + (s + tap % W.taps) * ws.w
                loaded += (tl.load(filters + offset),)
        taps = ()
        for tap in tl.static_range(H.taps * W.taps):  # [threads, channels], rounded as x is
            taps += (loaded[tap].to(x.dtype.element_ty).to(first.dtype),)
        accs = accumulate_outputs(accs, window, taps, H, W)

    size, frame_row = epilogue.size, 0
    if T.d is not None:
        size = Dims(size.n, size.c, p.depth.output_height, size.w)
        frame_row = frame * size.h
    values, pixels, masks = make_block_tiles(
        accs, size, (block_h, block_w), in_bounds, T, frame_row
    )
    run_chain(values, epilogue, n, c, pixels, slot + (masks,), T.lanes)
    signal_tail(tail)


@triton.jit
def _locate_block(counts, T: tl.constexpr):
    """Each thread's block as (n, c, h, w), whether it is in bounds, and the program's slot."""
    program, thread = get_program_index(counts.n), tl.arange(0, T.threads)[:, None]
    if T.lanes is None:
        if T.channels_last:
            block, c = div_mod(program * T.threads + thread, counts.c)
            n, block_h, block_w = unravel(block, counts.h, counts.w)
        else:
            plane, block_h, block_w = unravel(program * T.threads + thread, counts.h, counts.w)
            n, c = div_mod(plane, counts.c)
        return n, c, block_h, block_w, n < counts.n, (program, thread < 0)
    else:
        BLOCKS: tl.constexpr = T.threads // T.lanes
        slot, channel_tile = div_mod(program, tl.cdiv(counts.c, T.lanes))
        c = channel_tile * T.lanes + thread % T.lanes
        n, block_h, block_w = locate_tile_lanes(slot, thread // T.lanes, counts, BLOCKS, T.by_image)
        owned = c < counts.c
        # Out-of-range threads take the last channels, so that their loads of weights need no mask.
        c = tl.minimum(c, counts.c - 1)
        return n, c, block_h, block_w, owned & (n < counts.n), (slot, owned & (thread < T.lanes))
