"""Combines the partials of an epilogue's reduction, in a fixed order.

A segment is one image, or else the whole batch. A group is the channels that share their
statistics. Tiles are [(group, segment), channels of the group, slots]; results have the layout
(segment, channel).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.constant import Constant
from ..common.geometry import div_mod
from ..common.partials import divide


class MergeTile(Constant):
    #: "sums" or "moments".
    kind: str
    groups: int
    members: int
    slots: int


class MergeParams(NamedTuple):
    segments: int
    #: Of one segment.
    slots: int
    pixels: int
    channels: int
    #: Channels of a group.
    members: int


class SumsJob(NamedTuple):
    """Of `count` partials: each channel's sum, and its group's mean of `weight` times that.

    A result that is not needed is None.
    """

    count: int
    partials: tuple[Any, ...]
    sums: tuple[Any, ...]
    means: tuple[Any, ...]
    weight: Any
    p: MergeParams


class RunningStatistics(NamedTuple):
    """Batch norm's running statistics."""

    mean: Any = None
    variance: Any = None
    strides: tuple[int, int] | None = None
    #: The count of batches, or None.
    batches: Any = None
    #: None weighs all batches equally. `batches` then counts this one already.
    momentum: Any = None


class MomentsJob(NamedTuple):
    #: The partials: each slot's mean, centered sum of squares and element count.
    partials: tuple[Any, Any, Any]
    mean: Any
    variance: Any
    running: RunningStatistics
    p: MergeParams


@triton.jit
def merge_moments(tile, job, p, T: tl.constexpr):
    means, squares, counts = job.partials
    group, segment, in_bounds = _locate_groups(tile, p, T)
    count = tl.zeros((T.groups, T.members, T.slots), means.dtype.element_ty)
    total, square = count, count
    # Means are summed as differences from the first, which keeps them exact where all are equal.
    pivot = tl.load(means + (group * p.members * p.segments + segment) * p.slots, in_bounds, 0.0)
    center = count
    for first_member in range(0, p.members, T.members):
        c, owned = _locate_members(group, first_member, in_bounds, p, T)
        for first in range(0, p.slots, T.slots):
            slot, at, mask = _locate_slots(c, segment, first, owned, p, T)
            n = tl.load(tl.broadcast_to(counts + slot, mask.shape), mask, 0.0)
            # Chan's update of each lane's count, mean and centered sum of squares.
            delta = tl.where(n > 0, tl.load(means + at, mask, 0.0) - pivot - center, 0.0)
            fraction = n / tl.maximum(count + n, 1.0)
            square += tl.load(squares + at, mask, 0.0) + delta * delta * count * fraction
            center += delta * fraction
            count += n

    elements = tl.cast(p.pixels, total.dtype) * p.members
    offset = divide(_sum_by_group(count * center), elements)
    group_variance = divide(
        _sum_by_group(square + count * (center - offset) * (center - offset)), elements
    )
    for first_member in range(0, p.members, T.members):
        c, owned = _locate_members(group, first_member, in_bounds, p, T)
        tl.store(job.mean + segment * p.channels + c, pivot + offset, owned)
        tl.store(job.variance + segment * p.channels + c, group_variance, owned)
    if job.running.mean is not None:
        update_running(
            job.running, tile, group, in_bounds, pivot + offset, group_variance, elements
        )


@triton.jit
def update_running(running, tile, c, mask, mean, variance, count):
    """The program of `tile` 0 also increments the batch count."""
    if running.momentum is None:
        momentum = 1 / tl.load(running.batches).to(mean.dtype)
    else:
        momentum = running.momentum
        if running.batches is not None:
            if tile == 0:
                tl.store(running.batches, tl.load(running.batches) + 1)
    _update_moving_average(running.mean + c * running.strides[0], mask, mean, momentum)
    _update_moving_average(
        running.variance + c * running.strides[1], mask, variance * (count / (count - 1)), momentum
    )


@triton.jit
def _update_moving_average(at, mask, value, momentum):
    old = tl.load(at, mask, 0.0)
    tl.debug_barrier()  # Several threads may hold one channel, and all must read before one writes.
    tl.store(at, ((1 - momentum) * old.to(value.dtype) + momentum * value).to(old.dtype), mask)


@triton.jit
def merge_sums(tile, job, T: tl.constexpr):
    for i in tl.static_range(job.count):
        _merge_sum(tile, job.partials[i], job.sums[i], job.means[i], job.weight, job.p, T)


@triton.jit
def _merge_sum(tile, partials, sums, means, weight, p, T: tl.constexpr):
    group, segment, in_bounds = _locate_groups(tile, p, T)
    weighted = tl.zeros((T.groups, T.members, 1), partials.dtype.element_ty)
    for first_member in range(0, p.members, T.members):
        c, owned = _locate_members(group, first_member, in_bounds, p, T)
        acc = tl.zeros((T.groups, T.members, T.slots), weighted.dtype)
        for first in range(0, p.slots, T.slots):
            _, at, mask = _locate_slots(c, segment, first, owned, p, T)
            acc += tl.load(partials + at, mask, 0.0)
        total = tl.sum(acc, 2, keep_dims=True)
        if sums is not None:
            tl.store(sums + segment * p.channels + c, total.to(sums.dtype.element_ty), owned)
        if weight.pointer is not None:
            offset = c * weight.c if weight.n is None else segment * weight.n + c * weight.c
            total *= tl.load(weight.pointer + offset, owned, 0.0).to(total.dtype)
        weighted += total
    if means is not None:
        mean = divide(_sum_by_group(weighted), tl.cast(p.pixels, weighted.dtype) * p.members)
        for first_member in range(0, p.members, T.members):
            c, owned = _locate_members(group, first_member, in_bounds, p, T)
            tl.store(means + segment * p.channels + c, mean.to(means.dtype.element_ty), owned)


@triton.jit
def _locate_groups(tile, p, T: tl.constexpr):
    index = tile * T.groups + tl.arange(0, T.groups)[:, None, None]
    group, segment = div_mod(index, p.segments)
    return group, segment, group * p.members < p.channels


@triton.jit
def _locate_members(group, first, in_bounds, p, T: tl.constexpr):
    member = first + tl.arange(0, T.members)[None, :, None]
    return group * p.members + member, in_bounds & (member < p.members)


@triton.jit
def _locate_slots(c, segment, first, owned, p, T: tl.constexpr):
    lane = first + tl.arange(0, T.slots)[None, None, :]
    slot = segment * p.slots + lane
    return slot, c * (p.segments * p.slots) + slot, owned & (lane < p.slots)


@triton.jit
def _sum_by_group(tile):
    return tl.sum(tl.sum(tile, 2, keep_dims=True), 1, keep_dims=True)
