"""The configurations of `gemm_fprop` that suit a pass."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...kernels.gemm.boxes import Box
from ...kernels.gemm.transforms import Fold
from ..builder import MAX_PARTIALS_BYTES, count_nonempty_splits
from ..conv_operands import ConvOperands
from ..cost import MAX_REGISTERS, estimate_busy_cycles
from ..device import DeviceProperties
from ..views import cdiv, get_accumulator_dtype, next_power_of_two, round_up
from . import common
from .common import Tile
from .descriptors import is_tma_compatible
from .fprop import GemmFprop
from .mapping import (
    GemmMapping,
    ImplicitGemm,
    allows_s2d,
    find_aligned_mapping,
    get_implicit_gemm,
    list_mappings,
)
from .registers import count_registers

#: BLOCK_M is output channels, and BLOCK_N is positions.
TENSOR_CORE_TILES = (
    Tile(128, 256, 8, 4),
    Tile(256, 128, 8, 4),
    Tile(128, 128, 8, 3),
    Tile(128, 128, 4, 3),
    Tile(128, 64, 4, 4),
    Tile(256, 64, 8, 3),
    Tile(64, 256, 4, 2),
    Tile(64, 256, 8, 4),
    Tile(64, 128, 4, 3),
    Tile(64, 64, 4, 4),
    Tile(32, 256, 4, 3),
    Tile(32, 128, 4, 3),
    Tile(32, 64, 4, 3),
    Tile(16, 256, 4, 3),
    Tile(16, 128, 4, 3),
    Tile(16, 32, 4, 4),
)
PLAIN_TILES = (Tile(64, 64, 4, 3), Tile(32, 64, 4, 3), Tile(16, 64, 4, 3))
#: BLOCK_M, BLOCK_N and warps of the tile that is left when all others would spill.
_SMALLEST_DEFAULT = (32, 64, 4)
#: The tiles that can have `GemmFprop.has_extra_rows`.
_EXTENSIBLE_TILES = ((128, 256, 8), (128, 128, 8), (64, 256, 8), (64, 128, 4))
#: The padding that a default box may have. On an H200, a 3x3 filter takes 1.18 times as long by
#: pointers as by TMA.
_MAX_BOX_OVERHEAD = 1.15
#: On an H200, persistent programs save about 10% at 8 to 18 steps of K, and nothing at 36.
_MAX_PERSISTENT_STEPS = 24


def list_configs(conv: ConvOperands, device: DeviceProperties) -> Iterator[GemmFprop]:
    for gemm in _iter_gemms(conv, list_mappings(conv)):
        for config in _iter_variants(gemm, device):
            configs = list(_iter_schedules(gemm, config, device))
            configs += [_enable_tma_epilogue(gemm, each, device) for each in configs]
            configs += _iter_persistent(gemm, config, device)
            yield from (each for each in dict.fromkeys(configs) if _is_legal(gemm, each, device))
    if device.capability >= 90:
        yield from (replace(config, early=True) for config in list_defaults(conv, device))


def list_defaults(conv: ConvOperands, device: DeviceProperties) -> Iterator[GemmFprop]:
    for gemm in filter(_is_default_placement, _iter_gemms(conv, [_choose_default_mapping(conv)])):
        if persistent := _list_persistent_defaults(gemm, device):
            yield from persistent
            continue
        # Where the preferred tiles would spill, the next has half as many accumulators a thread.
        block_m = max(common.choose_block_size(gemm.rows), 32)
        smaller: list[tuple[int, ...]]
        smaller = [(block_m, 128, 8), (min(block_m, 64), 64, 4), _SMALLEST_DEFAULT]
        preferred = _list_default_tiles(gemm)
        if conv.d and gemm.rows % 128 and not conv.is_small:
            # On Hopper, 64 + 32 rows take about as much shared-memory bandwidth as 128 do.
            min_rows = 128 if device.capability == 90 else 64
            preferred += [tile for tile in _EXTENSIBLE_TILES if min_rows <= tile[0] < gemm.rows]
        for tiles in (preferred, *([tile] for tile in smaller)):
            if configs := list(_list_defaults_with(gemm, device, tiles)):
                yield from _prefer_boxes(gemm, configs)
                break


def _prefer_boxes(gemm: ImplicitGemm, configs: list[GemmFprop]) -> list[GemmFprop]:
    """A spatial filter's addresses and masks delay its MMAs, which the cost model does not show."""
    boxed = [config for config in configs if config.box]
    if gemm.conv.d:
        return boxed or configs
    if gemm.pointwise or gemm.fold is not Fold() or not gemm.conv.y.channels_last:
        return configs  # With a fold or NCHW, a box also changes how the output is stored.
    tiles = {config.tile for config in boxed}
    return [config for config in configs if config.box or config.tile not in tiles]


def _list_persistent_defaults(gemm: ImplicitGemm, device: DeviceProperties) -> list[GemmFprop]:
    """For a short mainloop, whose pipeline would otherwise be refilled for each tile."""
    conv, chain, block_m = gemm.conv, gemm.conv.epilogue, common.choose_block_size(gemm.rows)
    is_dense = conv.dtype.itemsize == 2 and gemm.groups == 1 and gemm.fold is Fold()
    if not (is_dense and conv.x.channels_last and conv.y.channels_last and block_m >= 64):
        return []
    if gemm.steps > _MAX_PERSISTENT_STEPS or gemm.runs_prologue or not gemm.is_vectorized:
        return []
    if chain.has_long_expression:  # It may need the registers that the tile loop holds.
        return []
    # A persistent epilogue loads by pointers, so only one that could not use TMA may load at all.
    if chain.uses_mma or chain.sums_channels or chain.loads > chain.reduces_by_image:
        return []
    # A multiprocessor holds one program of 256 positions, so nothing overlaps its epilogue.
    has_short_epilogue = gemm.steps >= 8 and not chain.has_smooth_activation
    if _prefers_narrow_tile(gemm):
        tiles = [(block_m, 64, 4)]
    elif block_m == 64:
        tiles = [(64, 256, 8)] * has_short_epilogue
    else:
        is_wide = has_short_epilogue and gemm.pointwise and not chain.reduction
        tiles = [(128, 128, 8), *[(128, 256, 8)] * is_wide]
    return [
        config
        for variant in _iter_variants(gemm, device, tiles)
        if gemm.pointwise or (variant.box and _is_default_box(gemm, variant.box))
        if not _list_swaps(gemm, variant.tile, variant.box)[0]
        for config in _iter_persistent(gemm, variant, device)
        if config.slices == 1 and _is_legal(gemm, config, device)
    ]


def _prefers_narrow_tile(gemm: ImplicitGemm) -> bool:
    """A tile that reduces by image holds one image, which fills at most half of 128 positions."""
    positions = gemm.positions.h * gemm.positions.w
    return gemm.conv.epilogue.reduces_by_image and positions <= 64


def _list_defaults_with(
    gemm: ImplicitGemm, device: DeviceProperties, tiles: Container[tuple[int, ...]]
) -> Iterator[GemmFprop]:
    for config in _iter_variants(gemm, device, tiles):
        tile, box = config.tile, config.box
        default_box = box is None or gemm.pointwise or _is_default_box(gemm, box)
        if default_box and config.swap == _list_swaps(gemm, tile, box)[0]:
            for scheduled in _iter_schedules(gemm, config, device):
                scheduled = _enable_tma_epilogue(gemm, scheduled, device)
                is_balanced = scheduled.split_k == 1 or tile.block_n <= 128
                if is_balanced and _is_legal(gemm, scheduled, device):
                    yield scheduled


def _is_legal(gemm: ImplicitGemm, config: GemmFprop, device: DeviceProperties) -> bool:
    conv, fits = gemm.conv, count_registers(config, gemm, device) <= MAX_REGISTERS
    if conv.epilogue.sums_channels and should_sum_channels(conv.dtype, *conv.weight.size[:3]):
        return fits and config.has_all_channels(gemm)  # Others need a workspace for all of y.
    return fits


def should_sum_channels(
    dtype: torch.dtype, groups: int, channels: int, source_channels: int
) -> bool:
    """Whether an epilogue should sum over channels: where the usual tile has all of them anyway."""
    is_covered = 32 <= channels <= common.choose_block_size(channels)
    return dtype.itemsize == 2 and groups == 1 and is_covered and source_channels >= 32


def get_zero_workspace_config(conv: ConvOperands, device: DeviceProperties) -> GemmFprop:
    gemm = get_implicit_gemm(conv, *GemmMapping(), True, True)
    tile = Tile(min(max(common.choose_block_size(gemm.rows), 32), 64), 64, 4, 3)
    swap = _list_swaps(gemm, tile, None)[0]
    return GemmFprop(
        tile=tile, merged=1, fold=Fold(), unpacked=True, joined=1, swap=swap, zero_workspace=True
    )


def resize(config: GemmFprop, conv: ConvOperands, device: DeviceProperties) -> GemmFprop | None:
    """Keep the tile and mapping, drop TMA if it no longer applies, and choose split-K again."""
    if config.zero_workspace:
        return config
    if config.s2d and not allows_s2d(conv, config.fold):
        return None
    gemm, box = config.get_gemm(conv), config.box
    if box:
        pixels = box.n * box.h * box.w
        fits = box.w == pixels if gemm.pointwise else _get_box_overhead(gemm, box) <= 1.25
        if not (fits and _allows_tma(gemm, config.tile, device)):
            swap = _list_swaps(gemm, config.tile, None)[0]
            config = replace(config, box=None, swap=swap, persistent=False)
    if config.tma_epilogue and not config.supports_tma_epilogue(gemm, device):
        config = replace(config, tma_epilogue=False)
    if not _is_legal(gemm, config, device):
        return None
    # A third of the multiprocessors is enough for tiles 128 wide, and two thirds for those of 256.
    block_m, block_n = config.tile[:2]
    tiles = math.prod(conv.y.size) / (block_m * block_n * config.joined)
    if config.split_k == 1 and 3 * tiles >= device.multiprocessors * block_n / 128:
        return config
    if block_n > 128:  # Too few tiles of this size to fill the device.
        return None
    unsplit_tiles = config.count_tiles(gemm) // config.split_k
    config = config.with_splits(_choose_split_k(gemm, unsplit_tiles, device))
    return replace(config, tma_epilogue=False, persistent=False) if config.split_k > 1 else config


def _enable_tma_epilogue(
    gemm: ImplicitGemm, config: GemmFprop, device: DeviceProperties
) -> GemmFprop:
    """Where supported. The epilogue then computes no addresses and exchanges no fp32 values."""
    usable = common.should_use_tma(gemm.conv) and gemm.conv.dtype.itemsize == 2
    return replace(config, tma_epilogue=usable and config.supports_tma_epilogue(gemm, device))


def _iter_gemms(conv: ConvOperands, mappings: Iterable[GemmMapping]) -> Iterator[ImplicitGemm]:
    """With `x` unpacked, packed, or both where it is not clear which is faster."""
    small = common.count_multiply_adds(conv) < common.SMALL_WORK
    for mapping in mappings:
        gemm = get_implicit_gemm(conv, *mapping, True)
        if gemm.is_vectorized or gemm.pointwise or small or conv.x.size.c <= common.STEM_CHANNELS:
            yield gemm
        if not gemm.is_vectorized or conv.tf32:
            yield get_implicit_gemm(conv, *mapping, False)
        if allows_s2d(conv, mapping.fold):
            yield get_implicit_gemm(conv, *mapping, True, False, True)
    if aligned := find_aligned_mapping(conv):
        yield get_implicit_gemm(conv, *aligned, True, False, True)


def _iter_variants(
    gemm: ImplicitGemm, device: DeviceProperties, only: Container[tuple[int, ...]] | None = None
) -> Iterator[GemmFprop]:
    """Each load method and MMA orientation of each tile; `only` filters by (M, N, warps)."""
    y = gemm.conv.y
    fills_device = math.prod(y.size) >= device.multiprocessors * 128 * 128
    # Two phases side by side make whole runs of an NCHW row.
    joins = gemm.phases_w == gemm.w.phases == 2 and not y.channels_last and y.vector > 1
    joined = 2 if joins and fills_device else 1
    mapping: dict[str, Any] = {"merged": gemm.merged, "fold": gemm.fold, "clipped": gemm.clipped}
    make_config = partial(GemmFprop, unpacked=gemm.unpacked, s2d=gemm.s2d, joined=joined, **mapping)
    for tile in _iter_tiles(gemm):
        if only is None or tile[:3] in only:
            for box in dict.fromkeys((None, *_list_boxes(gemm, tile, device))):
                for swap in _list_swaps(gemm, tile, box):
                    config = make_config(tile=tile, box=box, swap=swap)
                    yield config
                    if _allows_extra_rows(gemm, config, device):
                        yield replace(config, has_extra_rows=True)


def _iter_tiles(gemm: ImplicitGemm) -> Iterator[Tile]:
    """The tiles that are neither far too large nor far too small for `gemm`."""
    is_small = gemm.conv.is_small or any(gemm.clipped)
    max_m = max(next_power_of_two(gemm.rows), 32 if gemm.gathers or gemm.conv.y.vector == 1 else 16)
    min_m = 16 if is_small else min(max_m // 2, 64, common.choose_block_size(gemm.rows))
    for tile in TENSOR_CORE_TILES if common.uses_tensor_cores(gemm.conv) else PLAIN_TILES:
        block_m, block_n, warps, _ = tile
        if (
            (min_m <= block_m <= max_m or tile[:3] == _SMALLEST_DEFAULT)
            and (block_n >= 64 or is_small)
            # Triton has miscompiled convolutions that gather with 8 warps.
            and ((block_n <= 64 and warps == 4) or not gemm.gathers)
        ):
            yield tile


def _allows_extra_rows(gemm: ImplicitGemm, config: GemmFprop, device: DeviceProperties) -> bool:
    """Whether `GemmFprop.has_extra_rows` is legal and saves padding."""
    block_m = config.tile.block_m
    if not gemm.conv.d or config.tile[:3] not in _EXTENSIBLE_TILES or device.capability // 10 == 10:
        return False
    # On Hopper, 32 rows would be a synchronous MMA beside an asynchronous one. Triton then omits
    # the buffer that keeps the next load from overwriting pixels that are still being read.
    if device.capability == 90 and block_m < 128 and not config.swap:
        return False
    saves_rows = block_m < gemm.rows and round_up(gemm.rows, block_m * 3 // 2) < round_up(
        gemm.rows, 128
    )
    return saves_rows and gemm.fold.inner * config.joined == 1


def _list_swaps(gemm: ImplicitGemm, tile: Tile, box: Box | None) -> list[bool]:
    """The legal values of `GemmFprop.swap`, the preferred one first."""
    rounds = gemm.conv.tf32 and gemm.unpacked
    if rounds or gemm.runs_prologue or gemm.source.unshuffles or (box and box.n * box.h > 1):
        return [False]  # Pixels would be a register operand, which can race: see `MmaConfig`.
    # Unswapped, a thread has few channels and many pixels, so a reduction needs few shuffles; and
    # an MMA stage can continue in the same accumulator.
    if gemm.conv.epilogue.reduction or gemm.conv.epilogue.uses_mma:
        return [False]
    if tile.block_m < 64:
        return [True]
    if gemm.conv.epilogue.has_kind("normalize"):
        return [False]  # A thread would hold four vectors of many channels.
    return (
        [True, False] if gemm.conv.y.channels_last and tile.block_n >= 16 * tile.warps else [False]
    )


def _allows_tma(gemm: ImplicitGemm, tile: Tile, device: DeviceProperties) -> bool:
    if (
        not common.can_use_tma(gemm.conv, device, gemm.conv.weight)
        or gemm.tap_channels < gemm.block_k
        or gemm.runs_prologue
        or (tile.block_m < 64 and not gemm.pointwise)
    ):
        return False
    x = gemm.lines if gemm.pointwise else gemm.x
    # Channels past a group's end must read as zero.
    is_tail_zero = gemm.width % gemm.block_k == 0 or gemm.groups * gemm.w.stride == 1
    has_tma_layout = x.channels_last or gemm.pointwise
    return (
        has_tma_layout
        and is_tail_zero
        and is_tma_compatible(x, gemm.groups, gemm.conv.x_frames, gemm.h, gemm.w)
    )


def _list_boxes(gemm: ImplicitGemm, tile: Tile, device: DeviceProperties) -> list[Box]:
    if not (common.should_use_tma(gemm.conv) and _allows_tma(gemm, tile, device)):
        return []
    runs = {False, not gemm.conv.y.channels_last}
    size, max_rows = gemm.positions, 32 if gemm.conv.d else 8
    if gemm.conv.d and gemm.conv.epilogue.reduces_by_image:
        size = size._replace(n=1)
    boxes = [
        common.choose_box(size, tile.block_n, gemm.pointwise, planar, max_rows) for planar in runs
    ]
    if gemm.conv.d and tile.block_m == 64 < gemm.rows:  # Only a line can be swapped.
        boxes.append(Box(1, 1, tile.block_n))
    if gemm.conv.epilogue.reduces_by_image:
        return [box for box in boxes if box.n == 1 and gemm.x.size.h * gemm.x.size.w > 1]
    return boxes


def _choose_split_k(gemm: ImplicitGemm, tiles: int, device: DeviceProperties) -> int:
    """The splits that give each multiprocessor a program, if K is long enough."""
    if gemm.has_zeros:  # The non-finite fallback recomputes all of K.
        return 1
    steps = cdiv(gemm.steps, gemm.phases)
    max_partials = MAX_PARTIALS_BYTES // (
        math.prod(gemm.conv.y.size) * get_accumulator_dtype(gemm.conv.dtype).itemsize
    )
    return count_nonempty_splits(
        steps, max(min(device.multiprocessors // tiles, steps // 4, max_partials), 1)
    )


def _iter_schedules(
    gemm: ImplicitGemm, config: GemmFprop, device: DeviceProperties
) -> Iterator[GemmFprop]:
    tile, tiles, steps = config.tile, config.count_tiles(gemm), cdiv(gemm.steps, gemm.phases)
    # More stages than K steps would only reduce occupancy.
    stage_bytes = config.count_stage_bytes(gemm)
    unshuffled = stage_bytes * gemm.source.unshuffles  # One more buffer takes the result.
    stages = common.clamp_stages(device, min(tile.stages, max(steps, 2)), stage_bytes, unshuffled)
    if stages < (2 if gemm.runs_prologue and tile.block_n > 64 else 1):
        return
    plain = replace(config, tile=tile._replace(stages=stages))
    yield plain
    if (split_k := _choose_split_k(gemm, tiles, device)) > 1:
        yield plain.with_splits(split_k)


def _iter_persistent(
    gemm: ImplicitGemm, config: GemmFprop, device: DeviceProperties
) -> Iterator[GemmFprop]:
    """The non-finite fallback's inner loop rules these out."""
    if gemm.has_zeros or gemm.source.unshuffles or device.capability != 90:
        return
    if gemm.phases > 1 or gemm.conv.d:  # Triton flattens only loops whose trip count is uniform.
        return
    if config.count_tiles(gemm) <= 2 * device.multiprocessors:
        return
    for slices in (1, 2, 4) if _can_store_by_tma(gemm, config) else (1,):
        config = replace(config, persistent=True, slices=slices)
        # A persistent program keeps its pipeline while the epilogue needs shared memory too.
        reserved = config.count_epilogue_bytes(gemm) * min(slices, 2)
        stages = common.clamp_stages(
            device, config.tile.stages, config.count_stage_bytes(gemm), reserved
        )
        if stages > 1 and (slices == 1 or config.tile.block_n >= 64 * slices):
            yield replace(config, tile=config.tile._replace(stages=stages))


def _can_store_by_tma(gemm: ImplicitGemm, config: GemmFprop) -> bool:
    """Whether a tile is one box of the output, which the epilogue's last stage stores."""
    conv, last = gemm.conv, gemm.conv.epilogue.stages[-1]
    plain = conv.pointwise and gemm.groups == 1 and last.kind == "store" and not config.swap
    if not (config.box and plain and last.operands == (conv.y,)):
        return False
    y = common.to_line(conv.epilogue.merge_pixels(conv.y)[1][0])
    lines_match = y.size._replace(c=0) == gemm.lines.size._replace(c=0)
    one_line = y.size.n == 1 or not y.channels_last
    return lines_match and one_line and is_tma_compatible(y, 1, 1, gemm.h, gemm.w)


def _choose_default_mapping(conv: ConvOperands) -> GemmMapping:
    """The mapping with the fewest cycles per output. Size matters only if an axis overhangs."""
    options = list_mappings(conv)
    if conv.epilogue.sums_channels:
        options = [mapping for mapping in options if mapping.fold is Fold()]
    overhangs = any(any(mapping.clipped) for mapping in options)

    def estimate_cycles(mapping: GemmMapping) -> float:
        gemm = get_implicit_gemm(conv, *mapping, False)
        block_m = common.choose_block_size(gemm.rows)
        loop = common.count_mainloop_work(
            conv, gemm.steps / gemm.phases, gemm.block_k, 3, [(block_m, 8), (128, 8)]
        )
        # Each phase starts its pipeline anew.
        overhead = 500 if gemm.phases == 1 else 700
        tile = cdiv(gemm.rows, block_m) * (estimate_busy_cycles(loop) + overhead)
        if overhangs:  # There may be fewer positions than BLOCK_N.
            return tile * gemm.groups * gemm.phases * cdiv(math.prod(gemm.positions), 32)
        return tile / gemm.rows

    return min(options, key=estimate_cycles) if len(options) > 1 else options[0]


def _list_default_tiles(gemm: ImplicitGemm) -> list[tuple[int, ...]]:
    """(BLOCK_M, BLOCK_N, warps) of the preferred tiles, before the register check."""
    block_m, is_long = common.choose_block_size(gemm.rows), gemm.steps // gemm.phases >= 8
    if not common.uses_tensor_cores(gemm.conv):
        return [(min(block_m, 64), 64, 4)]
    # With 4 warps on the widest tiles, a thread has 128 accumulators and a multiprocessor 8 warps.
    # That suits a long mainloop, if the warps have little else to do.
    y, chain, rounds = gemm.conv.y, gemm.conv.epilogue, gemm.conv.tf32 and gemm.unpacked
    has_extra_work = (gemm.phases > 1 and not y.channels_last) or gemm.runs_prologue
    has_extra_work |= rounds and gemm.x.strides.c != 1 and gemm.x.vector == 1
    has_extra_work |= chain.loads > 1 or bool(
        chain.reduction and (chain.loads or chain.has_kind("activation"))
    )
    plain = (
        is_long and not has_extra_work and gemm.tap_channels == gemm.block_k and gemm.fold == Fold()
    )
    plain &= not (chain.reduces_by_image or gemm.source.unshuffles)
    medium = (block_m, 128, 4 if plain or block_m < 128 else 8)
    if gemm.runs_prologue and gemm.conv.prologue.loads and not gemm.conv.is_small and y.vector > 1:
        # The first has room for a third stage, and the second runs the prologue less often.
        tiles: list[tuple[int, ...]] = [(min(block_m, 64), 128, 4)]
        tiles += [(256, 64, 8)] * (gemm.rows > 128)
        if block_m == 128 and chain.loads:  # With two stages, `medium` took 1.2 times as long.
            return tiles
        return [medium, (block_m, 64, 4), *tiles]
    if gemm.source.unshuffles and gemm.rows > 128 and not (has_extra_work or gemm.conv.is_small):
        return [medium, (256, 128, 8)]  # Each tile of rows unshuffles the pixels again.
    if gemm.gathers or _prefers_narrow_tile(gemm):
        medium = (max(block_m, 32), 64, 4)
    if any(gemm.clipped) and math.prod(gemm.positions) <= 64:
        return [(min(block_m, 64), 64, 4) if math.prod(gemm.positions) > 32 else (16, 32, 4)]
    if gemm.conv.is_small:
        return [(64, 64, 4) if gemm.rows > 32 else (16, 32, 4), medium]
    large = (block_m, 256, 8 if block_m == 128 else 4)
    return [medium, large] if (is_long or block_m < 64) and not has_extra_work else [medium]


def _is_default_placement(gemm: ImplicitGemm) -> bool:
    if gemm.gathers:  # Narrow loads are not pipelined, and a spatial filter would repeat them.
        return gemm.pointwise
    if gemm.s2d:
        # If windows overlap, a fold multiplies mostly zeros, and takes longer than a copy does.
        folds_overlap = gemm.fold is not Fold() and gemm.conv.w.taps > gemm.conv.w.stride
        # Both gradients and the bias's share a copy of dy.
        return not (folds_overlap or gemm.conv.reads_grad)
    # Unpacked pixels would be rounded to TF32 again for each tap.
    rounds_once = not gemm.conv.tf32 or gemm.pointwise
    is_vectorized = get_implicit_gemm(
        gemm.conv, gemm.merged, gemm.fold, gemm.clipped, True
    ).is_vectorized
    return gemm.unpacked == (rounds_once and is_vectorized)


def _get_box_overhead(gemm: ImplicitGemm, box: Box) -> float:
    """The ratio of the positions that the boxes cover to those that exist."""
    return (
        common.count_boxes(gemm.positions, box) * box.n * box.h * box.w / math.prod(gemm.positions)
    )


def _is_default_box(gemm: ImplicitGemm, box: Box) -> bool:
    """Whether `box` keeps stores vectorized and has no padding; in 3-D or odd planes, little."""
    y, overhead = gemm.conv.y, _get_box_overhead(gemm, box)
    if not (y.channels_last or min(y.vector, box.w) == common.get_max_vector(gemm.conv.dtype)):
        return False
    if gemm.conv.d or (y.channels_last and gemm.positions.w % 2):
        return overhead <= _MAX_BOX_OVERHEAD
    return overhead == 1 and box.h == min(box.w, 8, box.n * box.h)
