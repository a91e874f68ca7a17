"""The index arithmetic that all kernels share.

Run-time integers are 32-bit, or all 64-bit when an offset may pass 2^31. The host states what
each is a multiple of, and turns some that are 1 into constants; that is how Triton learns to
use wide loads.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .constant import Constant


class Axis(Constant):
    """How one spatial axis is filtered.

    Output ``o`` reads source ``(o * stride + tap * dilation + offset) / phases`` for each tap
    that makes the division exact. A convolution has one phase. Its input gradient has stride 1,
    a negative dilation, and as many phases as the convolution's stride.
    """

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    offset: int = 0
    phases: int = 1


class Dims(NamedTuple):
    """Sizes or strides of a 4-D tensor."""

    n: int
    c: int
    h: int
    w: int


class DepthSizes(NamedTuple):
    """The depth of a 3-D pass, whose tensors are 4-D with their frames stacked along h.

    Sizes that are passed beside it, except a chain's, have the height of one frame.
    """

    source_frames: int
    output_frames: int
    output_height: int


class FilterDims(NamedTuple):
    """Sizes or strides of a weight, by the role that each dimension has in the pass.

    In 3-D, `h` runs over (depth tap, row).
    """

    group: int
    out: int
    source: int
    h: int
    w: int


#: The value of `USE_PDL` with which a kernel lets the next launch start while it still runs.
RELEASE_EARLY = tl.constexpr(2)


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr):
    """Every kernel's first step. A dependent launch must wait for the kernel ahead of it."""
    if USE_PDL > 0:
        tl.extra.cuda.gdc_wait()
    # Never before the wait: the next kernel could then overtake the one ahead of this one.
    if USE_PDL == RELEASE_EARLY:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def get_program_index(like):
    """The program id, with the dtype of the run-time integer `like`."""
    return tl.program_id(0).to(like.dtype)


@triton.jit
def to_unsigned(index):
    return index.to(tl.uint64 if index.dtype == tl.int64 else tl.uint32)


@triton.jit
def to_int32(coords):
    """TMA takes 32-bit coordinates, even in a kernel whose offsets have 64 bits."""
    narrowed = ()
    for i in tl.static_range(len(coords)):
        narrowed += (tl.cast(coords[i], tl.int32),)
    return narrowed


@triton.jit
def div_mod(index, size):
    """Quotient and remainder of an index that is not negative: unsigned division is shorter."""
    divisor = to_unsigned(tl.cast(size, index.dtype))
    quotient, remainder = to_unsigned(index) // divisor, to_unsigned(index) % divisor
    return quotient.to(index.dtype), remainder.to(index.dtype)


@triton.jit
def unravel(pixel, height, width):
    """Image, row and column of a flat pixel number."""
    rest, w = div_mod(pixel, width)
    n, h = div_mod(rest, height)
    return n, h, w


@triton.jit
def locate_pixel_tile(tile, size, PIXELS: tl.constexpr, BY_IMAGE: tl.constexpr):
    """`locate_tile_lanes` for a whole tile, as [1, PIXELS]."""
    return locate_tile_lanes(tile, tl.arange(0, PIXELS)[None, :], size, PIXELS, BY_IMAGE)


@triton.jit
def locate_tile_lanes(tile, lane, size, PIXELS: tl.constexpr, BY_IMAGE: tl.constexpr):
    """Image, row and column of some lanes of a tile. Lanes past the end get n >= size.n.

    With BY_IMAGE each image starts a new tile.
    """
    if BY_IMAGE:
        n, tile = div_mod(tile, tl.cdiv(size.h * size.w, PIXELS))
        pixel = tile * PIXELS + lane
        if is_constant(size.h):  # The plane is one row, which saves a division for each lane.
            h, w = 0, pixel
        else:
            h, w = div_mod(pixel, size.w)
        return tl.where(pixel < size.h * size.w, n, size.n), h, w
    else:
        return unravel(tile * PIXELS + lane, size.h, size.w)


@triton.jit
def is_in_range(index, size):
    """``0 <= index < size`` in one comparison."""
    return to_unsigned(index) < to_unsigned(tl.cast(size, index.dtype))


@triton.jit
def locate(strides, n, c, h, w):
    """Offsets of a tile whose last dimension runs over pixels.

    Pass `strides` straight from the kernel's arguments: an assignment turns constants into values.
    """
    pixel, channel = n * strides.n + h * strides.h + w * strides.w, c * strides.c
    if is_constant(strides.c) or is_constant(strides.w):
        return pixel + channel
    else:
        return add_scattered(pixel, channel)


@triton.jit
def add_scattered(a, b):
    """``a + b``, as offsets that are accessed one by one, by threads along the last dimension.

    Triton lays threads along the dimension that it knows to be contiguous, and its releases differ
    in which they take when there is none. Pairs that are never aligned are never joined into one
    access, so this claim steers the threads and does nothing else.
    """
    offsets = a + b
    if offsets.shape[1] > 1:
        offsets = tl.multiple_of(tl.max_contiguous(offsets, [1, 2]), [1, 1])
    return offsets


@triton.constexpr_function
def is_constant(value):
    return isinstance(value, int)


@triton.jit
def find_tap(source, output, AXIS: tl.constexpr):
    """The tap through which `output` reads `source`, and whether there is one."""
    distance = source * AXIS.phases - output * AXIS.stride - AXIS.offset
    tap = distance // AXIS.dilation
    return tap, (distance % AXIS.dilation == 0) & is_in_range(tap, AXIS.taps)


@triton.constexpr_function
def get_accumulator_type(dtype):
    """The accumulator dtype for `dtype`, which may be a pointer type."""
    dtype = getattr(dtype, "element_ty", dtype)
    return tl.float64 if dtype == tl.float64 else tl.float32
