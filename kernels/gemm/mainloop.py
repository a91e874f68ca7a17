"""The mainloop of `gemm_fprop`: one MMA for each step of K, over the taps of one phase."""

import triton
import triton.language as tl

from ..common.geometry import div_mod
from ..common.phases import (
    find_in_bounds_taps,
    find_phase_taps,
    get_source_step,
    get_tap_step,
    is_tiled_exactly,
)
from .loaders import (
    KStep,
    load_source,
    load_weights,
    locate_weights,
    make_source_loader,
    make_weight_loader,
)
from .mma import make_accumulator, mma, unswap


@triton.jit
def run_mainloop(x, w, p, prologue, tile, extra_tile, PHASE_OFFSET: tl.constexpr, T: tl.constexpr):
    """The accumulators of `T` and `T.extra`, for horizontal phase ``tile.phase_w + PHASE_OFFSET``.

    Each is [BLOCK_M, BLOCK_N]. Without `T.extra`, both are the same.
    """
    first_r, count_r, top = _find_taps(tile.phase_h, p.x_size.h, T.h, T.phases_h)
    first_s, count_s, left = _find_taps(tile.phase_w + PHASE_OFFSET, p.x_size.w, T.w, T.phases_w)
    taps = count_r * count_s
    if T.tap_channels < T.BLOCK_K:
        steps = tl.cdiv(taps * T.tap_channels, T.BLOCK_K)
    else:
        steps = taps * tl.cdiv(p.x_size.c, T.BLOCK_K)
    split_steps = tl.cdiv(steps, p.split_k)

    source = make_source_loader(x, p, tile, top, left, T)
    weights = make_weight_loader(w[0], p, tile, T)
    acc = make_accumulator(T.BLOCK_M, T.BLOCK_N, w[0], T.mma)
    if T.extra is not None:
        extra_weights = make_weight_loader(w[1], p, extra_tile, T.extra)
        extra_acc = make_accumulator(T.extra.BLOCK_M, T.BLOCK_N, w[1], T.mma)
    if T.d is None:
        first_step = tile.split * split_steps
        step_count = tl.minimum(split_steps, steps - first_step)
    else:  # Frames differ in their tap count. An even division leaves the fewest splits empty.
        first_t, count_t, front = find_in_bounds_taps(tile.frame, p.depth.source_frames, T.d)
        first_step = tile.split * count_t * steps // p.split_k
        step_count = (tile.split + 1) * count_t * steps // p.split_k - first_step
    if not T.may_be_empty:  # ptxas serialises the MMAs of a loop that can be skipped.
        step_count = tl.maximum(step_count, 1)
    for k in range(step_count):
        index, t, frame_row = first_step + k, 0, 0
        # The pipeline's prologue divides even if the phase has no taps, hence each maximum.
        if T.d is not None:
            nth, index = div_mod(index, max(steps, 1))
            t = first_t + nth * get_tap_step(T.d)
            frame_row = (front + nth * get_source_step(T.d)) * p.x_size.h
        if T.tap_channels < T.BLOCK_K:
            step = KStep(index, t, frame_row, 0, 0, 0, 0, 0)
        else:
            chunk, tap = div_mod(index, max(taps, 1))
            c = chunk * T.BLOCK_K
            i, j = div_mod(tap, max(count_s, 1))
            r, s = first_r + i * get_tap_step(T.h), first_s + j * get_tap_step(T.w)
            step = KStep(index, t, frame_row, c, i, j, t * T.h.taps + r, s)
        coords = locate_weights(weights, step, p, T)
        b = load_source(source, step, p, prologue, tile, T)  # [K, N]
        a = load_weights(weights, coords, p, tile, T)  # [M, K]
        acc = mma(a, b, acc, T.mma)
        if T.extra is not None:
            extra_acc = mma(
                load_weights(extra_weights, coords, p, tile, T.extra), b, extra_acc, T.mma
            )
    return unswap(acc, T.mma), unswap(acc if T.extra is None else extra_acc, T.mma)


@triton.jit
def _find_taps(phase, size, AXIS: tl.constexpr, PHASES: tl.constexpr):
    """The first tap that reaches `phase`, the count of such taps, and the first's source offset."""
    if AXIS.phases < PHASES:
        return find_in_bounds_taps(phase, size, AXIS)
    elif AXIS.phases == 1:
        return 0, AXIS.taps, AXIS.offset
    elif is_tiled_exactly(AXIS):
        return phase, (phase < AXIS.taps).to(phase.dtype), 0
    else:
        return find_phase_taps(phase, AXIS)
