"""Depthwise layers and pointwise passes in which each thread moves down a strip of blocks.

A thread keeps its weights, its chains' vectors and its sums in registers, and also the source rows
that the next block shares, so that their prologue does not run again. Triton turns every load of a
tensor into an asynchronous copy, which it issues `stages - 1` blocks ahead.

The weight gradient pairs the same window with a block of a second tensor. For both gradients the
window is of dy and the block of x: dx gains dy times a weight, and that tap's gradient dy times x.

In 3-D a strip runs along depth: see `depth_strip`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.constant import Constant
from ..common.epilogue import load_vectors, run_in_loop, store_loop_sums
from ..common.geometry import (
    Axis,
    DepthSizes,
    Dims,
    FilterDims,
    div_mod,
    get_accumulator_type,
    get_program_index,
    is_in_range,
    locate_tile_lanes,
)
from ..tail import signal_tail, start_program
from .depth_strip import accumulate_depth_taps, accumulate_frames, get_last_source_offset
from .window import (
    Stencil,
    accumulate_outputs,
    accumulate_taps,
    get_origin,
    load_window,
    make_block_tiles,
    store_taps,
)


class GradientTile(Constant):
    #: How the second tensor is read: a 1x1 filter on the same blocks.
    h: Stencil
    w: Stencil
    #: For the bias's gradient: the pixels of a window that no other block counts.
    own_rows: tuple[int, ...]
    own_columns: tuple[int, ...]


class StripTile(Constant):
    threads: int
    #: Neighbouring threads that have different channels, and the channels of each.
    lanes: int
    channels: int
    stages: int
    #: How the source is read.
    h: Stencil
    w: Stencil
    #: The rows of `h` that the block above has not read.
    fresh: Stencil
    #: Iterations before a strip's first block, which only load the other rows.
    warm_up_steps: int
    #: Whether those branch around the arithmetic. Triton pipelines no load inside a branch.
    branches: bool
    #: Columns in one store.
    run: int
    #: Whether the epilogue reduces by image. A step then has one image, and stores its own sums.
    by_image: bool
    #: Whether the last step comes first.
    reverse: bool
    #: None in 2-D.
    d: Axis | None
    #: None without a weight gradient.
    gradient: GradientTile | None = None


class StripParams(NamedTuple):
    #: In a step, each thread takes one strip. A program takes every `split_k`th step.
    steps: int
    split_k: int
    #: The blocks of a strip, and the strips along each dimension of the output.
    blocks: int
    block_counts: Dims
    x_size: Dims
    x_strides: Dims
    w_strides: FilterDims | None
    depth: DepthSizes | None


class StripGradients(NamedTuple):
    #: The second tensor.
    tensor: Any
    dw: Any
    #: None without a bias gradient.
    db: Any
    tensor_size: Dims
    tensor_strides: Dims
    strides: FilterDims
    partial_stride: int


# The kernels differ only in their names, by which profiles tell the passes apart.
@triton.jit
def strip_fprop(x, w, grads, p, chains, T: tl.constexpr, tail, USE_PDL: tl.constexpr):
    if start_program(tail, USE_PDL):
        return
    _run_strips(x, w, grads, p, chains[0], chains[1], T, tail)


@triton.jit
def strip_pointwise(x, w, grads, p, chains, T: tl.constexpr, tail, USE_PDL: tl.constexpr):
    if start_program(tail, USE_PDL):
        return
    _run_strips(x, w, grads, p, chains[0], chains[1], T, tail)


@triton.jit
def strip_wgrad(x, w, grads, p, chains, T: tl.constexpr, tail, USE_PDL: tl.constexpr):
    if start_program(tail, USE_PDL):
        return
    _run_strips(x, w, grads, p, chains[0], chains[1], T, tail)


@triton.jit
def window_dgrad_wgrad(x, w, grads, p, chains, T: tl.constexpr, tail, USE_PDL: tl.constexpr):
    if start_program(tail, USE_PDL):
        return
    _run_strips(x, w, grads, p, chains[0], chains[1], T, tail)


@triton.jit
def _run_strips(source, w, grads, p, prologue, epilogue, T: tl.constexpr, tail):
    """`w` is None without a filter, and `grads` without a weight gradient.

    Without a `source`, the epilogue starts from zero.
    """
    G: tl.constexpr = T.gradient
    H: tl.constexpr = T.h
    W: tl.constexpr = T.w
    FRAMES: tl.constexpr = 1 if T.d is None else T.d.taps
    TAPS: tl.constexpr = FRAMES * H.taps * W.taps
    DTYPE: tl.constexpr = tl.float32 if source is None else source.dtype.element_ty
    split, channel_tile = div_mod(get_program_index(p.steps), tl.cdiv(p.block_counts.c, T.lanes))
    thread = tl.arange(0, T.threads)[:, None]
    block_c = channel_tile * T.lanes + thread % T.lanes
    owned = block_c < p.block_counts.c
    stores_sums = owned & (thread < T.lanes)
    # Out-of-range threads take the last channels, so that their loads of weights need no mask.
    c = tl.minimum(block_c, p.block_counts.c - 1) * T.channels + tl.arange(0, T.channels)[None, :]

    taps = ()
    for tap in tl.static_range(0 if w is None else TAPS):
        offset = tap // W.taps * p.w_strides.h + tap % W.taps * p.w_strides.w
        weight = tl.load(w + c * p.w_strides.group + offset)
        taps += (weight.to(DTYPE).to(get_accumulator_type(DTYPE)),)  # [threads, channels]

    zero = tl.zeros((T.threads, T.channels), get_accumulator_type(DTYPE))
    dw_accs, db_acc = (zero,) * (1 if G is None else TAPS), zero
    sums, count, size = (zero,) * 3, tl.zeros_like(block_c), epilogue.size
    if T.d is not None:
        size = Dims(size.n, size.c, p.depth.output_height, size.w)
    # Every program has a step and every strip a block. The maximum tells the compiler so.
    for k in range(tl.maximum(tl.cdiv(p.steps - split, p.split_k), 1)):
        step = p.steps - 1 - split - k * p.split_k if T.reverse else split + k * p.split_k
        n, strip, block_w = locate_tile_lanes(
            step, thread // T.lanes, p.block_counts, T.threads // T.lanes, T.by_image
        )
        if T.d is not None:
            strip, block_h = div_mod(strip, tl.cdiv(size.h, H.outputs))
            frames = tl.minimum(p.depth.output_frames - strip * p.blocks, p.blocks)
        first, has_strip = strip * p.blocks, owned & (n < p.block_counts.n)
        # With 64-bit columns, a constant number of columns becomes an address's immediate offset.
        block_w = block_w.to(tl.int64)
        site, vectors = (n, c, load_vectors(prologue, c, n)), load_vectors(epilogue, c, n)
        carried = ((zero,) * _count_pixels(W),) * (len(H.reads) - len(T.fresh.reads))
        # Of the frames after the current one: partial outputs, or the rows of dy.
        if G is None:
            pending = ((zero,) * (H.outputs * W.outputs),) * (FRAMES - 1)
        else:
            pending = ((zero,) * W.outputs,) * ((FRAMES - 1) * H.outputs)
        for i in tl.range(-T.warm_up_steps, tl.maximum(p.blocks, 1), num_stages=T.stages):
            has_window, source_row, frame_row = has_strip, 0, 0
            if T.d is None:
                block_h = first + i
            else:
                source_frame = first + i + get_last_source_offset(T.d)
                has_window &= is_in_range(source_frame, p.depth.source_frames)
                source_row, frame_row = source_frame * p.x_size.h, (first + i) * size.h
            window, block = carried, (block_h, block_w)
            if source is not None:
                window += _load_source(source, p, prologue, source_row, has_window, block, site, T)
            has_block = has_strip & (i >= 0) if T.warm_up_steps > 0 else has_strip
            inputs = (zero,) * (H.outputs * W.outputs)
            if T.d is not None:
                has_block &= i < frames
            if G is not None and T.d is not None:  # The window is paired with the latest frame.
                mask, dy_row = has_strip & (i + FRAMES <= frames), frame_row + (FRAMES - 1) * size.h
                rows = pending + _load_block(grads, mask, n, c, dy_row, block, G)
                dw_accs = accumulate_depth_taps(dw_accs, window, rows, T.d, H, W)
                pending = _shift_rows(rows, H.outputs, len(pending))
            elif G is not None:
                rows = _load_block(grads, has_block, n, c, 0, block, G)
                inputs = _flatten_rows(rows)
            if (i >= 0) if T.branches else True:
                if G is not None and T.d is None:
                    dw_accs = accumulate_taps(dw_accs, window, rows, H, W)
                    for row in tl.static_range(len(G.own_rows)):
                        for column in tl.static_range(len(G.own_columns)):
                            own = window[G.own_rows[row]][G.own_columns[column]]
                            db_acc += own if T.branches else tl.where(has_block, own, 0.0)
                if epilogue.length > 0 or epilogue.reduction.kind != "":
                    accs = (zero,) * (H.outputs * W.outputs)
                    if T.d is not None:
                        blocks = accumulate_frames(pending + (accs,), window, taps, T.d, H, W)
                        accs, pending = blocks[0], _shift_rows(blocks, 1, 0)
                    elif w is not None:
                        accs = accumulate_outputs(accs, window, taps, H, W)
                    elif source is not None:
                        accs = _flatten_rows(window)
                    tiles, pixels, masks = make_block_tiles(
                        accs, size, block, has_block, T, frame_row
                    )
                    aux = make_block_tiles(inputs, size, block, has_block, T)[0]
                    state = (sums, masks, (count == 0) & (i <= 0))
                    sums = run_in_loop(tiles, aux, epilogue, n, c, pixels, state, vectors, T.lanes)
            carried = _shift_rows(window, len(T.fresh.reads), len(carried))

        if T.d is None:
            height = tl.minimum(size.h - first * H.outputs, p.blocks * H.outputs)
        else:
            height = frames * tl.minimum(size.h - block_h * H.outputs, H.outputs)
        width = tl.minimum(size.w - block_w * W.outputs, W.outputs)
        count += tl.where(has_strip, height * width.to(height.dtype), 0)
        if T.by_image:
            store_loop_sums(sums, count, epilogue, c, (step, stores_sums), T.lanes)
            sums, count = (zero,) * 3, tl.zeros_like(block_c)

    if not T.by_image:
        store_loop_sums(sums, count, epilogue, c, (split, stores_sums), T.lanes)
    if G is not None:
        WIDTH: tl.constexpr = T.lanes * T.channels
        channels = channel_tile * WIDTH + tl.arange(0, WIDTH)
        mask = channels < size.c
        dw = grads.dw + (split * grads.partial_stride + channels * grads.strides.group)
        store_taps(dw, dw_accs, mask, grads.strides, W)
        if grads.db is not None:
            total = tl.sum(db_acc.reshape(T.threads // T.lanes, WIDTH), 0)
            tl.store(grads.db + split * size.c + channels, total, mask)
    signal_tail(tail)


@triton.jit
def _load_source(source, p, prologue, frame_row, mask, block, site, T: tl.constexpr):
    """The rows of a window that the block above has not loaded. For `site`, see `load_window`."""
    offset = site[0] * p.x_strides.n + site[1] * p.x_strides.c
    plane = source + (offset + frame_row * p.x_strides.h)
    corner = get_origin(block[0], 0, T.h), get_origin(block[1], 0, T.w)
    return load_window(plane, mask, corner, p.x_size, p.x_strides, T.fresh, T.w, prologue, site)


@triton.jit
def _load_block(grads, mask, n, c, frame_row, block, G: tl.constexpr):
    offset = n * grads.tensor_strides.n + c * grads.tensor_strides.c
    plane = grads.tensor + (offset + frame_row * grads.tensor_strides.h)
    corner = block[0] * G.h.outputs, block[1] * G.w.outputs
    return load_window(plane, mask, corner, grads.tensor_size, grads.tensor_strides, G.h, G.w)


@triton.constexpr_function
def _count_pixels(stencil):
    return sum(stencil.lengths)


@triton.jit
def _flatten_rows(rows):
    values = ()
    for i in tl.static_range(len(rows)):
        values += rows[i]
    return values


@triton.jit
def _shift_rows(window, FIRST: tl.constexpr, KEPT: tl.constexpr):
    """The rows of `window` from index FIRST on. Its first KEPT rows came from the last iteration.

    Triton does not pipeline a loop that passes a value unchanged from one variable to another, so
    those rows get an addition of zero in place of the register move.
    """
    rows = ()
    for i in tl.static_range(FIRST, len(window)):
        row = ()
        for j in tl.static_range(len(window[i])):
            row += (window[i][j] + 0.0 if i < KEPT else window[i][j],)
        rows += (row,)
    return rows
