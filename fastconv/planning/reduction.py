"""Plans for adding up partials: in the tail of the preceding launch, or in a `reduce` launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ..kernels.reduce import UNROLL, ReduceJob, ReduceTask, ReduceTasks, ReduceTile, reduce
from ..kernels.tail import Tail
from ..problem import NHWC
from .device import DeviceProperties
from .merging import Merge
from .plan import Const, KernelLaunch, Pointer, annotate_factor, make_simple_launch
from .views import TensorView, annotate_divisibility, cdiv, merge_pixels, next_power_of_two

NO_TAIL = Tail(ReduceTasks(Const(0)))
#: Of a `reduce` launch.
_WARPS = 4
#: A tile has 8 elements for each thread.
_WARP_ELEMENTS = 256
#: Before a producer signals, it waits for its stores to reach L2. That delays each wave of programs
#: by one memory latency, and a launch takes about four.
MAX_TAIL_WAVES = 4
#: Reducers have the occupancy of their kernel, so each takes several tiles in turn. This limits
#: their dependent rounds of loads to about the time that `reduce` needs for 10 MB of partials.
MAX_TAIL_ROUNDS = 12


class Reduction(NamedTuple):
    """The split-K partials of a gradient, each laid out as `y` would be in channels-last order."""

    partials: Pointer
    split_k: int
    y: TensorView


class _TiledJob(NamedTuple):
    tile: Any
    job: Any
    tile_count: int
    #: For one tile: the iterations over partials, and the rounds of loads that they take.
    steps: int
    rounds: int


def make_reduce_launch(
    device: DeviceProperties, totals: Sequence[Reduction], merge: Merge | None = None
) -> KernelLaunch:
    jobs = _tile_jobs(totals, merge, _WARPS)
    programs = sum(job.tile_count for job in jobs)
    # Of the epilogue's reduction and of the weight gradient. A bias gradient has few tiles.
    steps = max(jobs[0].steps if merge else 0, jobs[-1].steps)
    counts = {"summed": _WARPS * _WARP_ELEMENTS * steps, "sum_steps": steps}
    tasks = _assign_programs(jobs, programs)
    return make_simple_launch(device, reduce, programs, _WARPS, tasks, **counts)


def append_tail(
    launch: KernelLaunch,
    device: DeviceProperties,
    totals: Sequence[Reduction],
    merge: Merge | None,
    allocate: Callable[[int, torch.dtype], Pointer],
) -> KernelLaunch | None:
    """`launch` with reducers for `totals` and `merge`, or None if a launch of their own is better.

    `allocate` reserves workspace for the producers' flags.
    """
    # A reducer on sm_100 allocates tensor memory, for which a resident producer may still wait.
    if launch.arguments[-1] is not NO_TAIL or device.capability // 10 in (10, 11):
        return None
    partials = [total.partials for total in totals]
    partials += [view.pointer for view in merge.partials] if merge else []
    must_wait = any(_overlaps(a, b) for a in launch.list_pointers() for b in partials)
    if must_wait and launch.programs > MAX_TAIL_WAVES * device.multiprocessors * launch.occupancy:
        return None
    jobs = _tile_jobs(totals, merge, launch.warps)
    # Fewer than the device holds, so that no dispatch order could starve a producer of this launch.
    max_reducers = max(device.multiprocessors * min(launch.occupancy, 2) - 1, 1)
    reducers = min(sum(job.tile_count for job in jobs), max_reducers)
    if cdiv(sum(job.tile_count * job.rounds for job in jobs), reducers) > MAX_TAIL_ROUNDS:
        return None
    flags = allocate(launch.programs + 1, torch.int64) if must_wait else None
    tail = Tail(_assign_programs(jobs, reducers), launch.programs, flags)
    arguments = (*launch.arguments[:-1], tail)
    return launch._replace(programs=launch.programs + reducers, arguments=arguments)


def _overlaps(a: Pointer, b: Pointer) -> bool:
    a_end, b_end = (p.offset_bytes + p.span * p.dtype.itemsize for p in (a, b))
    return a.buffer == b.buffer and a.offset_bytes < b_end and b.offset_bytes < a_end


def _assign_programs(jobs: Sequence[_TiledJob], programs: int) -> ReduceTasks:
    tasks, first_tile = [], 0
    for tile, job, tile_count, *_ in jobs:
        tasks.append(ReduceTask(tile, job, tile_count, first_tile % programs))
        first_tile += tile_count
    return ReduceTasks(Const(len(tasks)), tuple(tasks), programs)


def _tile_jobs(totals: Sequence[Reduction], merge: Merge | None, warps: int) -> list[_TiledJob]:
    """The jobs with few tiles come first, so that they overlap the weight gradient's."""
    jobs, elements = [], warps * _WARP_ELEMENTS
    if merge:
        tile, merge_job = merge.make_task(elements)
        p, steps = merge_job.p, cdiv(merge_job.p.slots, tile.slots)
        tile_count = cdiv(p.segments * p.channels // p.members, tile.groups)
        rounds = steps if tile.kind == "moments" else steps * len(merge.partials)
        jobs.append(_TiledJob(tile, merge_job, tile_count, steps, rounds))
    for partials, split_k, y in reversed(totals):
        tile_count, run, y, split_tile = _choose_tiling(y, split_k < 4, partials.vector, elements)
        job = ReduceJob(partials, y.pointer, split_k, run, y.size, y.strides)
        steps = cdiv(split_k, split_tile.partials)
        jobs.append(_TiledJob(split_tile, job, tile_count, steps, cdiv(steps, UNROLL.value)))
    return jobs


@lru_cache(maxsize=2048)  # The arguments do not depend on the batch or image size.
def _choose_tiling(
    y: TensorView, few_partials: bool, vector: int, tile_size: int
) -> tuple[int, int, TensorView, ReduceTile]:
    """The tile count, the pixels of a tile that are used, `y` annotated, and the tile."""
    n, c, h, w = y.size
    elements = n * c * h * w
    # The fewer the results, the more partials a program must take at once to fill the device.
    partials = 1 if elements >= 2**18 or few_partials else 8 if elements >= 2**13 else 64
    if y == TensorView.from_order(y.pointer, y.size, NHWC):
        y, pixels, run = TensorView.from_vector(y.pointer), 1, 1
    else:
        pixels = min(next_power_of_two(h * w), 16)
        partials, run = min(partials, tile_size // (4 * pixels)), min(h * w, pixels)
    # Few results are summed here, so narrow stores cost less than more kernels to compile.
    (y,) = annotate_divisibility(*merge_pixels(y), columns=1)
    size = y.size
    if not y.channels_last:
        size = size._replace(c=annotate_factor(size.c, vector))
    max_channels = next_power_of_two(size.c) if run > 1 else tile_size
    channels = min(max(tile_size // (partials * pixels), 4), max_channels)
    tile_count = cdiv(size.c, channels) * cdiv(y.pixels, run)
    return tile_count, Const(run), y._replace(size=size), ReduceTile(partials, channels, pixels)
