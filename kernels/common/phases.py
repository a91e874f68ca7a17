"""Which taps reach one output of an `Axis`, so that no zeros are multiplied."""

import math

import triton
import triton.language as tl


@triton.jit
def find_phase_taps(output, AXIS: tl.constexpr):
    """The first tap that reaches `output`, the count of such taps, and the first's source pixel.

    The others follow at intervals of `get_tap_step` taps and `get_source_step` source pixels.
    """
    PERIOD: tl.constexpr = get_tap_step(AXIS)
    COMMON: tl.constexpr = AXIS.phases // PERIOD
    residue = (output + AXIS.offset % AXIS.phases) % AXIS.phases
    first = residue // COMMON * _invert_source_step(AXIS) % PERIOD
    count = tl.where(residue % COMMON == 0, (AXIS.taps - first + PERIOD - 1) // PERIOD, 0)
    return first, count, (output + first * AXIS.dilation + AXIS.offset) // AXIS.phases


@triton.jit
def find_in_bounds_taps(output, size, AXIS: tl.constexpr):
    """As `find_phase_taps`, without the taps that read outside a source of `size` pixels."""
    if AXIS.dilation > 0:
        return _clip_sequence(output * AXIS.stride + AXIS.offset, AXIS.dilation, AXIS.taps, size)
    else:
        first, count, source = find_phase_taps(output, AXIS)
        BACK: tl.constexpr = -get_source_step(AXIS)
        skipped = tl.maximum(source - size + BACK, 0) // BACK
        count = tl.minimum(count, tl.maximum(source + BACK, 0) // BACK)
        first += skipped * get_tap_step(AXIS)
        return first, tl.maximum(count - skipped, 0), source - skipped * BACK


@triton.jit
def find_in_bounds_frames(tap, depth, AXIS: tl.constexpr):
    """The first output frame whose depth `tap` is in bounds, their count, and the first's source.

    AXIS is not mirrored.
    """
    start = tap * AXIS.dilation + AXIS.offset
    return _clip_sequence(start, AXIS.stride, depth.output_frames, depth.source_frames)


@triton.jit
def _clip_sequence(start, STEP: tl.constexpr, count, size):
    """Of ``start + i * STEP`` for i < count, those in [0, size): the first i, count and value."""
    first = tl.maximum(STEP - 1 - start, 0) // STEP
    end = tl.minimum(tl.maximum(size - start + STEP - 1, 0) // STEP, count)
    return first, tl.maximum(end - first, 0), start + first * STEP


@triton.constexpr_function
def get_tap_step(axis):
    return axis.phases // math.gcd(axis.phases, axis.dilation)


@triton.constexpr_function
def get_source_step(axis):
    return axis.dilation // math.gcd(axis.phases, axis.dilation)


@triton.constexpr_function
def is_tiled_exactly(axis):
    """Whether windows do not overlap, so that phase `i` reads only tap `i`, at source offset 0."""
    return axis.dilation == -1 and axis.offset == 0 and axis.taps <= axis.phases


@triton.constexpr_function
def _invert_source_step(axis):
    return pow(-int(get_source_step(axis)), -1, int(get_tap_step(axis)))
