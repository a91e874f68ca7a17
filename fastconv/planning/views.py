"""Tensors as the kernels see them, and what the compiler may be told about their alignment."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..kernels.common.geometry import Dims, FilterDims
from ..problem import TensorLayout
from .frames import stack_frames
from .plan import Const, Pointer, annotate_factor, get_multiple_type, make_multiple

_ONE = Const(1)
#: ``_new(Dims, (n, c, h, w))`` skips a named tuple's constructor, which runs Python code.
_new: Any = tuple.__new__


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return a + -a % b


def next_power_of_two(a: int) -> int:
    """The smallest power of two that is at least `a`."""
    return 1 << (a - 1).bit_length()


def get_accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def count_pixel_tiles(size: Dims, pixels: int, by_image: bool) -> int:
    """How many tiles cover all pixels. With `by_image`, each image starts a new tile."""
    plane = size.h * size.w
    return size.n * cdiv(plane, pixels) if by_image else cdiv(size.n * plane, pixels)


def choose_channel_block(channels: int) -> int:
    """The channels of a memory-bound kernel's tile: 64, unless those would be padded."""
    return min(next_power_of_two(channels), 32 if channels % 64 else 64)


def get_frame_size(size: Dims, frames: int, channels: int | None = None) -> Dims:
    """`size` with the height of one of the `frames` that are stacked along h, and `channels`."""
    if frames == 1 and channels is None:
        return size
    n, c, h, w = size
    return _new(Dims, (n, channels or c, h if frames == 1 else h // frames, w))


class TensorView(NamedTuple):
    """A 4-D tensor. A dimension of size 1 has stride 0."""

    pointer: Pointer
    size: Dims
    strides: Dims

    @classmethod
    def from_strides(
        cls, pointer: Pointer, size: Sequence[int], strides: Sequence[int]
    ) -> TensorView:
        (n, c, h, w), (by_n, by_c, by_h, by_w) = size, strides
        steps = by_n * (n > 1), by_c * (c > 1), by_h * (h > 1), by_w * (w > 1)
        return _new(cls, (pointer, _new(Dims, size), _new(Dims, steps)))

    @classmethod
    def from_order(cls, pointer: Pointer, size: Sequence[int], order: Sequence[int]) -> TensorView:
        """Dense, with strides that decrease along the dimensions in `order`."""
        return cls.from_strides(pointer, size, TensorLayout.make_dense(size, order).strides)

    @classmethod
    def from_vector(cls, pointer: Pointer) -> TensorView:
        """All elements of `pointer` as the channels of one pixel."""
        return cls.from_strides(pointer, (1, pointer.span, 1, 1), (0, 1, 0, 0))

    @classmethod
    @functools.lru_cache(maxsize=128)  # A layer's passes and its neighbours share operands.
    def from_buffer(cls, name: str, layout: TensorLayout, dtype: torch.dtype) -> TensorView:
        """From the fields of a `Buffer` of any rank."""
        layout = stack_frames(layout.to_4d())
        touched = math.prod(itertools.compress(layout.shape, layout.strides))
        pointer = Pointer(name, dtype, layout.span, layout.alignment, touched=touched)
        return cls.from_strides(pointer, layout.shape, layout.strides)

    @property
    def pixels(self) -> int:
        return self.size.n * self.size.h * self.size.w

    @property
    def bytes(self) -> int:
        return self.pixels * self.size.c * self.pointer.dtype.itemsize

    @property
    def channels_last(self) -> bool:
        return self.strides.c == 1

    @property
    def vector(self) -> int:
        """Elements of the widest aligned access, along channels if contiguous, else along w."""
        pointer, size, (n, c, h, w) = self
        if c == 1:
            return math.gcd(pointer.vector, size.c, n, h, w)
        return math.gcd(pointer.vector, size.w, n, c, h) if w == 1 else 1


class Filter(NamedTuple):
    """A weight, by the role that each dimension has in the pass."""

    pointer: Pointer
    size: FilterDims
    strides: FilterDims

    @property
    def taps(self) -> int:
        return self.size.h * self.size.w

    @property
    def bytes(self) -> int:
        return math.prod(self.size) * self.pointer.dtype.itemsize

    def transpose(self) -> Filter:
        """Swap the output and source channels."""
        size, strides = (FilterDims(d.group, d.source, d.out, d.h, d.w) for d in self[1:])
        return Filter(self.pointer, size, strides)

    def find_contiguous_dim(self) -> tuple[str | None, int]:
        """The dimension whose elements are adjacent, and the widest access along it."""
        for dim in (2, 1, 0):
            if self.strides[dim] == 1:
                others = (*self.strides[:dim], self.size[dim], *self.strides[dim + 1 :])
                return FilterDims._fields[dim], math.gcd(self.pointer.vector, *others)
        return None, 1

    def specialize_tap_strides(self) -> FilterDims:
        """For taps that are loaded one by one: make their strides constants, if they are dense."""
        h, w = self.strides[3:]
        if w <= 1 and h in (0, self.size.w):
            return self.strides._replace(h=Const(h), w=Const(w))
        return self.strides

    @functools.lru_cache(maxsize=4096)  # noqa: B019 (A layer has the same at every size.)
    def annotate_strides(self) -> FilterDims:
        name, vector = self.find_contiguous_dim()
        fields = zip(FilterDims._fields, self.strides, strict=True)
        return FilterDims(
            *[_ONE if f == name else make_multiple(step, vector) for f, step in fields]
        )


def merge_pixels(*tensors: TensorView, by_image: bool = False) -> list[TensorView]:
    """Views of `tensors` with their pixel axes merged, as far as all of their strides allow.

    Planes become (n, 1, pixels), and channels_last batches (pixels, 1, 1) unless `by_image`. An
    axis that was merged away has a constant size, which saves the kernel a division.
    """
    n, _, h, w = tensors[0].size
    is_flat = not by_image
    for _, _, s in tensors:
        if h > 1 and w > 1 and s.h != w * s.w:
            return list(tensors)
        is_flat = is_flat and s.c == 1 and (n == 1 or s.n == h * w * (s.w if w > 1 else s.h))
    merged = []
    for pointer, size, s in tensors:
        step = s.w if w > 1 else s.h
        if h * w == 1:
            size = _new(Dims, (n, size.c, _ONE, _ONE))
        elif is_flat:
            size, s = _new(Dims, (n * h * w, size.c, _ONE, _ONE)), _new(Dims, (step, 1, 0, 0))
        else:
            size, s = _new(Dims, (n, size.c, _ONE, h * w)), _new(Dims, (s.n, s.c, 0, step))
        merged.append(_new(TensorView, (pointer, size, s)))
    return merged


def annotate_divisibility(
    *tensors: TensorView, channels: int = 0, columns: int = 0
) -> list[TensorView]:
    """`tensors`, which have one size, with divisibility hints that allow vectorized accesses.

    Vector widths are limited to divisors of `channels` and `columns`. Each distinct hint compiles
    another kernel, so tensors that are contiguous along the same dimension get the same one.
    """
    channel_vectors, row_vectors = [], []
    for tensor in tensors:
        if tensor.strides.c == 1:
            channel_vectors.append(tensor.vector)
        elif tensor.strides.w == 1:
            row_vectors.append(tensor.vector)
    c_vector = math.gcd(channels, *channel_vectors) if channel_vectors else 1
    w_vector = math.gcd(columns, *row_vectors) if row_vectors else 1
    n, c, h, w = tensors[0].size
    by_c, by_w = get_multiple_type(c_vector), get_multiple_type(w_vector)
    size = _new(Dims, (n, by_c(c), h, w if type(w) is Const else by_w(w)))

    annotated = []
    steps: tuple[int, ...]
    for pointer, _, (n, c, h, w) in tensors:
        if c == 1:
            steps = by_c(n), _ONE, by_c(h), by_c(w)
        elif w == 1 and w_vector > 1:
            steps = by_w(n), by_w(c), by_w(h), _ONE
        else:  # A row that allows no wide access has a run-time stride: see `geometry.locate`.
            steps = int(n), int(c), int(h), int(w)
        annotated.append(_new(TensorView, (pointer, size, _new(Dims, steps))))
    return annotated


def get_divisibility(annotated: int) -> int:
    """What the compiler knows an integer to be a multiple of."""
    return getattr(annotated, "of", 1)


def inherit_divisibility(value: int, annotated: int) -> int:
    """`value`, with as much of the hint on `annotated` as is true of it."""
    return annotate_factor(value, get_divisibility(annotated))
