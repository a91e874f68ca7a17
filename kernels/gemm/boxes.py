"""Loads of boxes of pixels by TMA. `planning.gemm.descriptors` makes the descriptors."""

import triton
import triton.language as tl

from ..common.constant import Constant
from ..common.geometry import to_int32, unravel


class Box(Constant):
    """The images, rows and columns of one TMA copy."""

    n: int
    h: int
    w: int


@triton.jit
def get_box_corner(index, size, box):
    """(n, h, w) of the first pixel of box number `index`, where boxes tile `size`."""
    n, h, w = unravel(index, tl.cdiv(size.h, box.h), tl.cdiv(size.w, box.w))
    return n * box.n, h * box.h, w * box.w


@triton.jit
def load_box(
    source, corner, c, frame_row, h_offset, w_offset, w_stride, H: tl.constexpr, W: tl.constexpr
):
    """[channels, pixels] of the box at `corner`, shifted by an offset in source pixels.

    A descriptor of rank 3 is (n, c, pixel) of NCHW. One of rank 5 is channels_last, viewed as
    (n, h / stride, h % stride, w / stride, (w % stride, c)) so that a box can skip pixels.
    TMA fills out-of-bounds elements with zeros, which implements the padding.

    In 3-D the third dimension extends over all frames, and `frame_row` is the first row of the
    box's frame. The second dimension still ends with the frame, and so pads each of them.
    """
    n, h, w = corner
    SHAPE: tl.constexpr = source.block_shape
    if len(SHAPE) == 3:
        return source.load([n, c, w]).reshape(SHAPE[1], SHAPE[2])
    else:
        h_offset, row = _floor_div_mod(h_offset, H)
        w_offset, column = _floor_div_mod(w_offset, W)
        box = load_block(
            source, (n, h + h_offset, frame_row + row, w + w_offset, column * w_stride + c)
        )
        return box.reshape(SHAPE[0] * SHAPE[1] * SHAPE[3], SHAPE[4]).T


@triton.jit
def load_line(source, corner, c, frame, height, BOX: tl.constexpr):
    """As `load_box` with no offset, for a box that lies along one dimension of its descriptor.

    That dimension runs over images, over whole rows, or along one row. Triton then needs no
    reshape, so the result can be an MMA's left operand.
    """
    n, h, w = corner
    SHAPE: tl.constexpr = source.block_shape
    if len(SHAPE) == 3:
        return source.load([n, c, w]).reshape(SHAPE[1], SHAPE[2])
    else:
        if BOX.n > 1:
            line = load_block(source, (frame * height + h, w, n, c))
        elif BOX.h > 1:
            line = load_block(source, (n, frame, h * BOX.w, c))
        else:
            line = load_block(source, (n, frame * height + h, w, c))
        return line.reshape(SHAPE[2], SHAPE[3]).T


@triton.jit
def load_block(descriptor, coords):
    return descriptor.load(to_int32(coords))


@triton.jit
def _floor_div_mod(offset, AXIS: tl.constexpr):
    """Python's ``divmod(offset, AXIS.stride)``. Triton's `//` truncates towards zero."""
    if AXIS.stride == 1:
        return offset, 0
    else:
        BIAS: tl.constexpr = max(-AXIS.offset, 0)  # Enough strides to make `offset` non-negative.
        offset += BIAS * AXIS.stride
        return offset // AXIS.stride - BIAS, offset % AXIS.stride
