"""Classes of sizes that share a choice of kernels.

Ranking configurations takes milliseconds, and each new winner is one more kernel to compile. So a
problem of an irregular size is ranked as the representative of its class: the same layer, with the
same layouts and alignment, at a standard size nearby. The class follows from the problem alone, so
results never depend on which sizes came first.
"""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

from ..problem import Buffer, ConvParams, Pair, Problem, Stage, TensorLayout, get_output_shape
from .views import next_power_of_two

#: Pixels in the widest access. An axis of at most this size is not rounded.
_VECTOR = 8
#: For each dimension of a tensor, pairs of an old size and its new one.
_Sizes = tuple[tuple[Pair, ...], ...]


class _Geometry(NamedTuple):
    """What a plane's class depends on."""

    params: ConvParams
    taps: Pair
    channels_last: bool

    @lru_cache(maxsize=16)  # noqa: B019 (Each of the other methods asks.)
    def get_output_plane(self, plane: Pair) -> Pair:
        _, _, h, w = get_output_shape((1, 1, *plane), (1, 1, *self.taps), self.params)
        return h, w

    def get_roundable_axes(self, plane: Pair) -> tuple[bool, ...]:
        """An axis is not rounded if it is short, or if filter or padding are a third of it."""
        output = self.get_output_plane(plane)
        inner, outer = (plane, output) if self.params.transposed else (output, plane)
        return tuple(
            few > _VECTOR and 2 * many < 3 * few * stride and 2 * few * stride < 3 * many
            for few, many, stride in zip(inner, outer, self.params.stride, strict=True)
        )

    def get_alignment(self, plane: Pair) -> tuple[int, ...]:
        """The divisibilities of `plane` that decide the vector widths, and whether TMA applies."""
        output, stride = self.get_output_plane(plane), self.params.stride
        strided = output if self.params.transposed else plane
        key: list[int] = [side % step == 0 for side, step in zip(strided, stride, strict=True)]
        pointwise = self.taps == stride == (1, 1) and plane == output
        for h, w in () if self.channels_last else (plane, output):
            key += math.gcd(h * w, _VECTOR), pointwise or math.gcd(w, _VECTOR)
        return tuple(key)


@lru_cache(maxsize=4)  # Both gradients ask for it, and then the choice of a shared kernel does.
def get_representative(problem: Problem) -> Problem:
    """The representative of the size class of `problem`. A standard size represents itself."""
    if problem.spatial_rank == 3:  # These layers take much longer than their ranking.
        return problem
    n, _, h, w = problem.input.shape
    taps = (problem.weight.shape[2], problem.weight.shape[3])
    planes = _find_planes(_Geometry(problem.params, taps, problem.channels_last), h, w)
    batch = _round_batch(n)
    if planes is None or (batch == n and planes[0] == (h, w)):
        return problem
    (new_h, new_w), (out_h, out_w) = planes
    _, _, old_out_h, old_out_w = problem.output.shape
    sizes = ((n, batch),), (), ((h, new_h), (old_out_h, out_h)), ((w, new_w), (old_out_w, out_w))
    try:
        return problem._replace(
            input=_resize_layout(problem.input, sizes),
            output=_resize_layout(problem.output, sizes),
            prologue=tuple([_resize_stage(stage, sizes) for stage in problem.prologue]),
            epilogue=tuple([_resize_stage(stage, sizes) for stage in problem.epilogue]),
            input_prologue=tuple([_resize_stage(stage, sizes) for stage in problem.input_prologue]),
        )
    except _IrregularStridesError:
        return problem


def _round_batch(n: int) -> int:
    """A power of two is unchanged. Others round up to 4, 8, 32, 128, 512 and so on."""
    above = next_power_of_two(n)
    return above if above in (n, 4) or above.bit_length() % 2 == 0 else 2 * above


def _is_standard(h: int, w: int) -> bool:
    """Whether models of a fixed size have such planes, which are then ranked individually.

    Those are squares of 1, 3, 5 or 7 times a power of two, and rectangles of powers of two.
    """
    return h < 8 * (h & -h) if h == w else h * w == next_power_of_two(h * w)


@lru_cache(maxsize=4096)
def _find_planes(geometry: _Geometry, h: int, w: int) -> tuple[Pair, Pair] | None:
    """The representative's input and output planes, if the class has one."""
    output = geometry.get_output_plane((h, w))
    if _is_standard(h, w):
        return (h, w), output
    roundable = geometry.get_roundable_axes((h, w))
    sides: tuple[float, ...] = (h, w)
    if all(roundable) and max(h, w) <= 4 * min(h, w):
        sides = (math.sqrt(h * w),) * 2
    centres = tuple(
        7 * 2 ** round(math.log2(side / 7)) if rounds else side
        for side, rounds in zip(sides, roundable, strict=True)
    )
    plane = _find_nearest_planes(geometry, centres, roundable).get(geometry.get_alignment((h, w)))
    return plane and (plane, geometry.get_output_plane(plane))


@lru_cache(maxsize=256)
def _find_nearest_planes(
    geometry: _Geometry, centre: Pair, roundable: tuple[bool, ...]
) -> dict[tuple[int, ...], Pair]:
    """For each alignment, the plane nearest to `centre` that has it."""
    steps = [range(-_VECTOR, _VECTOR + 1) if rounds else range(1) for rounds in roundable]
    nearest: dict[tuple[int, ...], Pair] = {}
    for dh, dw in sorted(itertools.product(*steps), key=lambda d: d[0] ** 2 + d[1] ** 2):
        plane = (centre[0] + dh, centre[1] + dw)
        if geometry.get_roundable_axes(plane) == roundable:
            nearest.setdefault(geometry.get_alignment(plane), plane)
    return nearest


class _IrregularStridesError(Exception):
    """A tensor has gaps between its rows or images, which do not scale with its size."""


def _resize_stage(stage: Stage, sizes: _Sizes) -> Stage:
    def resize(buffers: tuple[Buffer | None, ...]) -> tuple[Buffer | None, ...]:
        return tuple(
            [b and Buffer(b.name, _resize_layout(b.layout, sizes), b.dtype) for b in buffers]
        )

    return stage._replace(operands=resize(stage.operands), results=resize(stage.results))


@lru_cache(maxsize=64)  # A layer's passes and its neighbours share operands.
def _resize_layout(operand: TensorLayout, sizes: _Sizes) -> TensorLayout:
    if len(operand.shape) != 4:
        return operand
    shape = tuple(map(dict.get, map(dict, sizes), operand.shape, operand.shape))
    strides, old_inner, new_inner = [0] * 4, 1, 1
    for stride, old, new, dim in sorted(zip(operand.strides, operand.shape, shape, range(4))):  # noqa: B905
        if stride and old > 1:
            if stride % old_inner:
                raise _IrregularStridesError
            strides[dim] = stride // old_inner * new_inner
            if old != new:
                old_inner, new_inner = old_inner * old, new_inner * new
    return TensorLayout(shape, tuple(strides), operand.alignment)
