"""Copies many weights in one launch, each to channels_last and to the dtype of the computation."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .common.geometry import add_scattered, div_mod, pdl_wait

#: Elements of a tile that needs no transposition.
FLAT_BLOCK = tl.constexpr(4096)
#: A tile that is transposed has this many kernels, and loops over their taps.
KERNEL_BLOCK = tl.constexpr(256)
_TAP_BLOCK = tl.constexpr(16)


class WeightJobs(NamedTuple):
    """One item for each weight.

    A source is (rows, channels, taps) and a target (rows, taps, channels): the same with one tap.
    """

    length: int
    sources: tuple[Any, ...]
    targets: tuple[Any, ...]
    #: Ascending. A weight takes the programs from its own value up to the next.
    first_programs: tuple[int, ...]
    #: Rows times channels.
    kernel_counts: tuple[int, ...]
    channels: tuple[int, ...]
    taps: tuple[int, ...]


@triton.jit
def prepare_weights(jobs, USE_PDL: tl.constexpr):
    pdl_wait(USE_PDL)
    program = tl.program_id(0)
    source, target, first = jobs.sources[0], jobs.targets[0], jobs.first_programs[0]
    count, channels, taps = jobs.kernel_counts[0], jobs.channels[0], jobs.taps[0]
    for i in tl.static_range(1, jobs.length):  # Arguments cannot be indexed at run time.
        is_later = program >= jobs.first_programs[i]
        source = tl.where(is_later, jobs.sources[i], source)
        target = tl.where(is_later, jobs.targets[i], target)
        first = tl.where(is_later, jobs.first_programs[i], first)
        count = tl.where(is_later, jobs.kernel_counts[i], count)
        channels = tl.where(is_later, jobs.channels[i], channels)
        taps = tl.where(is_later, jobs.taps[i], taps)
    if taps == 1:
        _copy_tile(program - first, source, target, count)
    else:
        _transpose_tile(program - first, source, target, count, channels, taps)


@triton.jit
def _copy_tile(tile, source, target, count):
    index = tile * FLAT_BLOCK + tl.arange(0, FLAT_BLOCK)
    values = tl.load(source + index, index < count)
    tl.store(target + index, values.to(target.dtype.element_ty), index < count)


@triton.jit
def _transpose_tile(tile, source, target, count, channels, taps):
    kernel = tile * KERNEL_BLOCK + tl.arange(0, KERNEL_BLOCK)
    row, channel = div_mod(kernel, channels)
    for first_tap in range(0, taps, _TAP_BLOCK):
        tap = first_tap + tl.arange(0, _TAP_BLOCK)
        mask = (kernel < count)[:, None] & (tap < taps)[None, :]
        values = tl.load(source + (kernel[:, None] * taps + tap[None, :]), mask)  # [kernels, taps]
        offsets = add_scattered(tap[:, None] * channels, (row * taps * channels + channel)[None, :])
        tl.store(target + offsets, values.to(target.dtype.element_ty).T, mask.T)
