"""Launches of the `pack` kernel."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

from ..kernels.common.geometry import FilterDims
from ..kernels.gemm.transforms import WeightLayout, WeightTransform
from ..kernels.pack import TensorJob, TensorTile, WeightJob, WeightTile, pack
from .chain import EMPTY_CHAIN, EMPTY_CHAIN_ARGS, StageChain
from .device import DeviceProperties
from .plan import Const, KernelLaunch, Pointer, annotate_factor, make_simple_launch
from .views import (
    Filter,
    TensorView,
    annotate_divisibility,
    cdiv,
    choose_channel_block,
    get_divisibility,
    next_power_of_two,
)

#: Elements of a tile: 32 for each thread keeps enough loads in flight.
_TILE = 4096
#: Programs that sum a bias gradient: enough to fill any device, with few partials to reduce.
_SUMMING_PROGRAMS = 2048


class PackJob(NamedTuple):
    """A tensor copy or a weight copy. One of each can share a launch."""

    programs: int
    buffers: tuple[Any, ...]
    integers: Any = None
    tile: Any = None


class TensorCopy(NamedTuple):
    source: TensorView
    #: None if the source is only summed.
    target: TensorView | None
    #: A group's channels before and after, where each of several groups is padded.
    widths: tuple[int, int] | None = None
    tf32: bool = False
    prologue: StageChain = EMPTY_CHAIN
    sums: Pointer | None = None

    @property
    def channels(self) -> int:
        return (self.target or self.source).size.c

    @property
    def tile(self) -> TensorTile:
        return _choose_tensor_tile(self.channels, self.source.pointer.dtype.itemsize, self.tf32)

    def split_pixels(self, summing: bool) -> tuple[int, int]:
        """How many programs divide the pixels, and how many tiles each takes."""
        tile = self.tile
        tiles = cdiv(self.source.pixels, tile.pixels)
        if not summing:
            return tiles, Const(1)
        if tiles <= 4:  # Too few to be worth a launch that adds up the programs' sums.
            return 1, tiles
        repeat = cdiv(tiles * cdiv(self.channels, tile.channels), _SUMMING_PROGRAMS)
        return cdiv(tiles, repeat), repeat


class WeightCopy(NamedTuple):
    source: Filter
    target: Filter
    transform: WeightTransform
    tf32: bool = False


def make_pack_launch(
    device: DeviceProperties, tensor: TensorCopy | None, weight: WeightCopy | None
) -> KernelLaunch:
    first = _make_weight_job(weight) if weight else PackJob(0, (None,) * 2)
    second = _make_tensor_job(tensor) if tensor else PackJob(0, (None,) * 4)
    buffers, tiles = (*second.buffers, *first.buffers), (second.tile, first.tile)
    arguments = (*buffers, first.programs, second.integers, first.integers, *tiles)
    programs, elements = first.programs + second.programs, _TILE if tensor else 1024
    return make_simple_launch(device, pack, programs, 4, *arguments, packed=elements)


@lru_cache(maxsize=256)
def _choose_tensor_tile(channels: int, itemsize: int, tf32: bool) -> TensorTile:
    block, elements = choose_channel_block(channels), _TILE * 2 // max(itemsize, 2)
    return TensorTile(block, min(elements // block, 1024), tf32)


def _make_tensor_job(copy: TensorCopy) -> PackJob:
    present = filter(None, (copy.source, copy.target))
    chain, prologue, tile = copy.prologue, EMPTY_CHAIN_ARGS, copy.tile
    chain, merged = chain.merge_pixels(*present)
    # Pairs gain too little over single elements to be worth another kernel to compile.
    columns = int(merged[0].vector < 4 and copy.source.pointer.dtype.itemsize == 2)
    channels = math.gcd(*copy.widths or (0,))
    if chain:
        prologue, source = chain.make_args(merged[0], channels=channels, columns=columns)
    else:
        (source,) = annotate_divisibility(merged[0], channels=channels, columns=columns)
    target = None
    if copy.target:
        (target,) = annotate_divisibility(merged[-1], columns=get_divisibility(source.size.w))
    partials, repeat = copy.split_pixels(copy.sums is not None)
    strides, channels = (source.strides, target and target.strides), (target or source).size.c
    job = TensorJob(repeat, source.size, *strides, channels, copy.widths)
    buffers = (source.pointer, prologue, target and target.pointer, copy.sums)
    return PackJob(partials * cdiv(copy.channels, tile.channels), buffers, job, tile)


def _make_weight_job(copy: WeightCopy) -> PackJob:
    source, target = copy.source, copy.target
    layouts = source.size, source.strides, target.size, target.pointer.vector
    programs, job, tile = _choose_weight_tiling(*layouts, copy.transform, copy.tf32)
    return PackJob(programs, (source.pointer, target.pointer), job, tile)


@lru_cache(maxsize=2048)  # The arguments do not depend on the batch or image size.
def _choose_weight_tiling(
    source: FilterDims, strides: FilterDims, target: FilterDims, vector: int, *options: Any
) -> tuple[int, WeightJob, WeightTile]:
    """The program count comes first. `source` and `target` are sizes."""
    width, lines = target.source, math.prod(target) // target.source
    channels = min(next_power_of_two(width), 32)
    tile = WeightTile(1024 // channels, channels, target.h, target.w, *options)
    layout = WeightLayout(source.out, source.source, strides)
    job = WeightJob(lines, target.out, annotate_factor(width, vector), layout)
    return cdiv(lines, tile.lines) * cdiv(width, channels), job, tile
