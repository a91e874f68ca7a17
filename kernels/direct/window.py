"""Loads, accumulation and stores for the sliding-window kernels.

A thread owns a small block of outputs, and loads each source pixel of their windows once. All
values are [threads, channels of a thread]. Rows and columns are unrolled into tuples, so the
window lives in registers.
"""

import triton
import triton.language as tl

from ..common.constant import Constant
from ..common.epilogue import run_chain
from ..common.geometry import Axis, get_accumulator_type, is_in_range
from ..common.phases import find_in_bounds_taps, get_source_step, get_tap_step
from ..common.ptx import widen


class Stencil(Constant):
    """A thread's work along one axis."""

    axis: Axis
    outputs: int
    #: Whether a run-time loop goes through the taps, and how many are unrolled: then 1, else all.
    rolled: bool
    taps: int
    #: Iterations of that loop. Fewer than the taps, if each takes a tap that reaches the output.
    steps: int
    #: The offsets of its loads from the block's position in the source, and their lengths.
    reads: tuple[int, ...]
    lengths: tuple[int, ...]
    #: For each (output, tap), its pixel among those loaded, or -1.
    uses: tuple[int, ...]
    #: If whole blocks cover the source and the output: the source pixels of one block. Reads of
    #: those need no test of their position, and neither do stores. Otherwise 0.
    interior: int = 0


@triton.jit
def get_origin(block, tap, S: tl.constexpr):
    """The source position of `block`, or far out of bounds if `tap` is not in its phase."""
    AXIS: tl.constexpr = S.axis
    if not S.rolled:
        return block * (S.outputs * AXIS.stride // AXIS.phases)
    else:
        position = block * (S.outputs * AXIS.stride) + tap * AXIS.dilation + AXIS.offset
        return tl.where(position % AXIS.phases == 0, position // AXIS.phases, -(2**30))


@triton.jit
def get_rolled_tap(block, step, size, S: tl.constexpr):
    """The tap that an iteration of the run-time loop takes, and its `get_origin`."""
    if S.steps * S.taps == S.axis.taps:
        return step, get_origin(block, step, S)
    else:
        first, count, source = find_in_bounds_taps(block, size, S.axis)
        tap = tl.minimum(first + step * get_tap_step(S.axis), S.axis.taps - 1)
        return tap, tl.where(step < count, source + step * get_source_step(S.axis), -(2**30))


@triton.jit
def load_dense_taps(w, first_channel, TAPS: tl.constexpr, CHANNELS: tl.constexpr):
    """Each tap as [threads, CHANNELS], from depthwise weights with layout (channel, tap)."""
    values = ()
    for i in tl.static_range(TAPS):  # A thread's weights are one run, which it loads in vectors.
        at = first_channel * TAPS + i * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        values += _split_columns(tl.load(w + at))
    taps = ()
    for tap in tl.static_range(TAPS):
        channels = ()
        for channel in tl.static_range(CHANNELS):
            channels += (values[channel * TAPS + tap],)
        taps += (_join_columns(channels, 0, CHANNELS),)
    return taps


@triton.jit
def load_window(
    x, mask, corner, size, strides, H: tl.constexpr, W: tl.constexpr, prologue=None, site=None
):
    """A tuple of rows, each a tuple of pixels. `corner` is the block's position in the source.

    With a `prologue`, `site` is the image and the channels that `x` points at, and the prologue's
    vectors. Padding is zero after the prologue.
    """
    top, left = corner
    DTYPE: tl.constexpr = get_accumulator_type(x.dtype.scalar)
    x += top * strides.h + left * strides.w
    rows = ()
    for i in tl.static_range(len(H.reads)):
        row_mask = mask & is_in_range(top + H.reads[i], size.h)
        row = ()
        for j in tl.static_range(len(W.reads)):
            at = x + H.reads[i] * strides.h + W.reads[j] * strides.w
            inside = row_mask
            if W.reads[j] < 0 or W.reads[j] + W.lengths[j] > W.interior:
                inside &= is_in_range(left + W.reads[j], size.w)
            column = tl.arange(0, W.lengths[j])[None, :]
            # [threads, channels] of one pixel, or [threads, columns] of one channel
            run = tl.load(at if W.lengths[j] == 1 else at + column, inside, 0.0)
            run = widen(run, DTYPE) if run.shape[1] > 1 else run.to(DTYPE)
            if site is not None:
                if prologue.length > 0:
                    pixel = (top + H.reads[i], left + W.reads[j] + column, inside)
                    (run,) = run_chain(
                        (run,), prologue, site[0], site[1], (pixel,), vectors=site[2]
                    )
                    run = tl.where(inside, run, 0.0)
            row += (run,) if W.lengths[j] == 1 else _split_columns(run)
        rows += (row,)
    return rows


@triton.jit
def accumulate_outputs(accs, window, taps, H: tl.constexpr, W: tl.constexpr):
    """Adds to each output of a block the products of its window with the weights."""
    updated = ()
    for i in tl.static_range(H.outputs):
        for j in tl.static_range(W.outputs):
            acc = accs[i * W.outputs + j]
            for r in tl.static_range(H.taps):
                if H.uses[i * H.taps + r] >= 0:
                    row = window[H.uses[i * H.taps + r]]
                    for s in tl.static_range(W.taps):
                        if W.uses[j * W.taps + s] >= 0:
                            acc = tl.fma(row[W.uses[j * W.taps + s]], taps[r * W.taps + s], acc)
            updated += (acc,)
    return updated


@triton.jit
def accumulate_taps(accs, window, block, H: tl.constexpr, W: tl.constexpr):
    """Adds to each tap's gradient the products of a block with the pixels that the tap pairs."""
    # Row by row, so that only the rows of one window are unpacked at a time.
    for i in tl.static_range(H.outputs):
        updated = ()
        for r in tl.static_range(H.taps):
            for s in tl.static_range(W.taps):
                acc = accs[r * W.taps + s]
                if H.uses[i * H.taps + r] >= 0:
                    row = window[H.uses[i * H.taps + r]]
                    for j in tl.static_range(W.outputs):
                        if W.uses[j * W.taps + s] >= 0:
                            acc = tl.fma(row[W.uses[j * W.taps + s]], block[i][j], acc)
                updated += (acc,)
        accs = updated
    return accs


@triton.jit
def make_block_tiles(accs, size, block, in_bounds, T: tl.constexpr, frame_row=0):
    """A block as `run_chain` takes it: tiles of `T.run` columns, their pixels, and their masks."""
    values, pixels, masks = (), (), ()
    for i in tl.static_range(T.h.outputs):
        h = block[0] * T.h.outputs + i
        for j in tl.static_range(0, T.w.outputs, T.run):
            left = block[1] * T.w.outputs + j
            mask = in_bounds & (h < size.h)
            if T.w.interior == 0:
                mask &= left < size.w
            values += (_join_columns(accs, i * T.w.outputs + j, T.run),)
            pixels += ((frame_row + h, left + tl.arange(0, T.run)[None, :], mask),)
            masks += (mask,)
    return values, pixels, masks


@triton.jit
def store_taps(dw, accs, mask, strides, W: tl.constexpr):
    """Adds up the threads of each channel, and stores every tap. `dw` points at each channel."""
    for tap in tl.static_range(len(accs)):
        total = tl.sum(accs[tap].reshape(accs[tap].numel // dw.shape[0], dw.shape[0]), 0)
        offset = tap // W.taps * strides.h + tap % W.taps * strides.w
        tl.store(dw + offset, total.to(dw.dtype.element_ty), mask)


@triton.jit
def _split_columns(run):
    """The columns of a [threads, n] tensor."""
    N: tl.constexpr = run.shape[1]
    if N == 1:
        return (run,)
    else:
        first, second = run.reshape(run.shape[0], 2, N // 2).permute(0, 2, 1).split()
        return _split_columns(first) + _split_columns(second)


@triton.jit
def _join_columns(columns, FIRST: tl.constexpr, N: tl.constexpr):
    """N of `columns` as one [threads, N] tensor."""
    if N == 1:
        return columns[FIRST]
    else:
        pair = tl.join(
            _join_columns(columns, FIRST, N // 2), _join_columns(columns, FIRST + N // 2, N // 2)
        )
        return pair.permute(0, 2, 1).reshape(pair.shape[0], N)
