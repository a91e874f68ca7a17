"""Which source pixels the outputs of one axis read, in time that does not grow with the axis."""

from __future__ import annotations

import math
from functools import lru_cache

from ..kernels.common.geometry import Axis
from .views import cdiv

#: Past this `get_overhang`, a direct kernel loops over the taps that are in bounds.
MAX_OVERHANG = 4


def get_source_range(axis: Axis, outputs: int) -> tuple[int, int]:
    """The first and the last source pixel that the first `outputs` outputs can read."""
    extent = (axis.taps - 1) * axis.dilation
    first = axis.offset + min(extent, 0)
    last = axis.offset + max(extent, 0) + (outputs - 1) * axis.stride
    return cdiv(first, axis.phases), last // axis.phases


@lru_cache(maxsize=256)  # The layers of a model's stage have the same axes.
def reads_padding(axis: Axis, outputs: int, size: int) -> bool:
    """Whether any of the first `outputs` outputs reads outside a source of `size` pixels."""
    first, last = get_source_range(axis, outputs)
    return first < 0 or last >= size


def reaches_every_phase(axis: Axis) -> bool:
    """Whether each phase has at least one tap."""
    return axis.taps >= axis.phases and math.gcd(axis.dilation, axis.phases) == 1


def count_taps_per_phase(axis: Axis) -> int:
    """The most taps that reach one output."""
    return cdiv(axis.taps, axis.phases // math.gcd(axis.phases, axis.dilation))


def list_in_bounds_outputs(axis: Axis, outputs: int, size: int) -> list[range]:
    """For each tap, the outputs for which it reads inside a source of `size` pixels."""
    ranges = []
    for tap in range(axis.taps):
        shift = tap * axis.dilation + axis.offset
        first = max(cdiv(-shift, axis.stride), 0)
        first += -(first + shift) % axis.phases  # An axis with phases has a stride of 1.
        end = min(cdiv(size * axis.phases - shift, axis.stride), outputs)
        ranges.append(range(first, end, axis.phases))
    return ranges


def get_overhang(axis: Axis, outputs: int, size: int) -> float:
    """For a mirrored axis: all (output, tap) pairs, divided by those that read in bounds.

    It is large in dgrad where the filter spans most of the input, so that dy is short.
    """
    overlaps = axis.dilation < 0 and (axis.taps - 1) * -axis.dilation >= axis.phases
    return max(outputs / (size * axis.phases), 1) if overlaps else 1
