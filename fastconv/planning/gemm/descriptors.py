"""TMA descriptors for the operands of a mainloop, a prologue or an epilogue."""

from __future__ import annotations

from functools import lru_cache

from ...kernels.common.epilogue import View
from ...kernels.common.geometry import Axis
from ...kernels.gemm.boxes import Box
from ...problem import Pair
from ..chain import to_kernel_view
from ..device import DeviceProperties
from ..plan import Const, Descriptor, Pointer
from ..views import TensorView, merge_pixels, round_up
from .common import BLACKWELL_TMA_BYTES, get_max_vector, is_expanded

#: Replaces a stride that the descriptor holds.
_UNUSED = Const(0)


def is_tma_compatible(tensor: TensorView, groups: int, frames: int, h: Axis, w: Axis) -> bool:
    """Whether TMA can copy `tensor`. An NCHW plane must have been merged into one row."""
    vector = get_max_vector(tensor.pointer.dtype)
    if tensor.vector < vector or is_expanded(tensor):
        return False
    if not tensor.channels_last:
        return tensor.size.h == 1
    whole_strides = tensor.size.h // frames % h.stride == 0 and tensor.size.w % w.stride == 0
    return whole_strides and tensor.size.c // groups % vector == 0


def make_box_descriptor(
    tensor: TensorView, box: Box, channels: int, frames: int, h: Axis, w: Axis
) -> Descriptor:
    """The descriptor that `load_box` takes."""
    size, s = tensor.size, tensor.strides
    if not tensor.channels_last:
        return make_descriptor(
            tensor.pointer, (size.n, size.c, size.w), (s.n, s.c), (1, channels, box.w)
        )
    height = size.h // frames
    inner_size = (w.stride - 1) * s.w + size.c
    return make_descriptor(
        tensor.pointer,
        (size.n, height // h.stride, size.h - height + h.stride, size.w // w.stride, inner_size),
        (s.n, s.h * h.stride, s.h, s.w * w.stride),
        (box.n, box.h, 1, box.w, channels),
    )


def make_line_descriptor(tensor: TensorView, box: Box, channels: int, frames: int) -> Descriptor:
    """The descriptor that `load_line` takes."""
    if not tensor.channels_last:
        return make_box_descriptor(tensor, box, channels, frames, Axis(), Axis())
    (n, c, h, w), s = tensor.size, tensor.strides
    if box.n > 1:
        layout = (h, w, n, c), (s.h, s.w, s.n)
    elif box.h > 1:
        layout = (n, frames, h // frames * w, c), (s.n, h // frames * s.h * (frames > 1), s.w)
    else:
        layout = (n, h, w, c), (s.n, s.h, s.w)
    return make_descriptor(tensor.pointer, *layout, (1, 1, box.n * box.h * box.w, channels))


def make_descriptor(
    pointer: Pointer, shape: tuple[int, ...], strides: tuple[int, ...], block: tuple[int, ...]
) -> Descriptor:
    """`strides` leaves out the last, which is 1. A dimension of size 1 gets any valid stride."""
    default_stride = max(*strides, round_up(shape[-1], get_max_vector(pointer.dtype)))
    steps = [int(stride) or default_stride for stride in strides]
    return Descriptor(pointer, tuple(map(int, shape)), (*steps, 1), block)


@lru_cache(maxsize=16)  # Choosing a configuration asks, and then its plan does.
def is_pixel_matrix(tensor: TensorView) -> bool:
    """Whether TMA can copy `tensor` as a matrix of (pixel, channel)."""
    return _has_aligned_pixels(tensor) and type(merge_pixels(tensor)[0].size.w) is Const


def get_tile_view(
    device: DeviceProperties, channels: int, pixels: int, tensor: TensorView, by_image: bool = False
) -> View:
    """A descriptor for tiles of consecutive pixels or, if TMA cannot copy those, a pointer.

    With `by_image`, pixels past the end of an image are out of bounds.
    """
    if not (_is_large_enough(tensor, device) and is_pixel_matrix(tensor)):
        return to_kernel_view(tensor)
    pointer, (n, c, _, w), strides = merge_pixels(tensor, by_image=by_image)[0]
    if by_image:
        matrix = make_descriptor(pointer, (n, w, c), (strides.n, strides.w), (1, pixels, channels))
    else:
        matrix = make_descriptor(pointer, (n, c), (strides.n,), (pixels, channels))
    return View(matrix, _UNUSED, _UNUSED, _UNUSED, _UNUSED)


def get_box_view(
    device: DeviceProperties, channels: int, box: Box, frames: int, phases: Pair, tensor: TensorView
) -> View:
    """As `get_tile_view`, for boxes of the pixels of one phase."""
    if not (_is_large_enough(tensor, device) and _has_aligned_pixels(tensor)):
        return to_kernel_view(tensor)
    boxes = make_box_descriptor(
        tensor, box, channels, frames, *(Axis(stride=count) for count in phases)
    )
    return View(boxes, _UNUSED, _UNUSED, _UNUSED, tensor.strides.w)


def _has_aligned_pixels(tensor: TensorView) -> bool:
    """Whether each pixel consists of whole 16-byte vectors."""
    aligned = tensor.channels_last and tensor.vector == get_max_vector(tensor.pointer.dtype)
    return aligned and not is_expanded(tensor)


def _is_large_enough(tensor: TensorView, device: DeviceProperties) -> bool:
    return device.capability < 100 or tensor.bytes >= BLACKWELL_TMA_BYTES
