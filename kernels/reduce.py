"""Adds up partials in a fixed order, so that every run gives the same bits.

One launch runs any number of tasks: weight and bias gradients, and an epilogue's sums or moments.
`tail` runs the same tasks inside the launch that precedes them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .common.constant import Constant
from .common.geometry import (
    Dims,
    div_mod,
    get_accumulator_type,
    get_program_index,
    locate,
    pdl_wait,
    unravel,
)
from .norm.merge import merge_moments, merge_sums

#: Tiles of partials that are loaded before any is added.
UNROLL = tl.constexpr(4)


class ReduceTile(Constant):
    partials: int
    channels: int
    pixels: int
    kind: str = "split_k"


class ReduceJob(NamedTuple):
    #: With layout (split, n, h, w, c).
    partials: Any
    y: Any
    split_k: int
    #: Pixels of a tile that are used. A whole filter makes the stores of a tile one run.
    run: int
    size: Dims
    strides: Dims


class ReduceTask(NamedTuple):
    #: A `ReduceTile` with a `ReduceJob`, or a `MergeTile` with a `SumsJob` or a `MomentsJob`.
    tile: Any
    job: Any
    tile_count: int
    #: Tiles are assigned to programs round-robin, starting at this one.
    first_program: int


class ReduceTasks(NamedTuple):
    length: int
    items: tuple[ReduceTask, ...] | None = None
    programs: int | None = None


@triton.jit
def reduce(tasks, USE_PDL: tl.constexpr):
    pdl_wait(USE_PDL)
    run_tasks(get_program_index(tasks.programs), tasks)


@triton.jit
def run_tasks(program, tasks):
    for i in tl.static_range(tasks.length):
        _run_task(program, tasks.programs, tasks.items[i], tasks.items[i].tile)


@triton.jit
def _run_task(program, programs, task, T: tl.constexpr):
    first = program - task.first_program
    for index in range(tl.where(first < 0, first + programs, first), task.tile_count, programs):
        tile = tl.cast(index, program.dtype)
        if T.kind == "split_k":
            _sum_partials(tile, task.job, T)
        elif T.kind == "sums":
            merge_sums(tile, task.job, T)
        else:
            merge_moments(tile, task.job, task.job.p, T)


@triton.jit
def _sum_partials(tile, job, T: tl.constexpr):
    size = job.size
    pixel_tile, channel_tile = div_mod(tile, tl.cdiv(size.c, T.channels))
    c = channel_tile * T.channels + tl.arange(0, T.channels)[:, None]
    lane = tl.arange(0, T.pixels)[None, :]
    pixel, pixels = pixel_tile * job.run + lane, size.n * size.h * size.w
    mask = (c < size.c) & (lane < job.run) & (pixel < pixels)

    acc = tl.zeros((T.partials, T.channels, T.pixels), get_accumulator_type(job.partials.dtype))
    for first in range(0, job.split_k, UNROLL * T.partials):
        for i in tl.static_range(UNROLL):
            split = first + i * T.partials + tl.arange(0, T.partials)[:, None, None]
            offset = (split * pixels + pixel[None]) * size.c + c[None]
            in_bounds = mask[None] & (split < job.split_k)
            acc += tl.load(job.partials + offset, in_bounds, 0.0).to(acc.dtype)
    n, h, w = unravel(pixel, size.h, size.w)
    value = tl.sum(acc, 0).to(job.y.dtype.element_ty)
    tl.store(job.y + locate(job.strides, n, c, h, w), value, mask)
