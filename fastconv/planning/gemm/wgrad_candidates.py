"""The configurations of `gemm_wgrad` that suit a pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...kernels.common.geometry import Axis
from ...kernels.gemm.boxes import Box
from ..builder import clamp_splits, list_split_counts
from ..conv_operands import ConvOperands
from ..cost import ASYNC_BYTES
from ..device import DeviceProperties
from ..views import next_power_of_two
from . import common
from .common import Tile
from .descriptors import is_tma_compatible
from .source import find_unpacked_s2d
from .wgrad import GemmWgrad

#: BLOCK_M is output channels, and BLOCK_N is taps and input channels.
TENSOR_CORE_TILES = (
    Tile(128, 256, 8, 4),
    Tile(256, 128, 8, 4),
    Tile(128, 128, 8, 3),
    Tile(128, 128, 4, 3),
    Tile(128, 64, 8, 4),
    Tile(128, 64, 4, 4),
    Tile(128, 32, 4, 4),
    Tile(64, 256, 4, 4),
    Tile(64, 128, 4, 4),
    Tile(64, 64, 4, 4),
    Tile(64, 32, 4, 4),
    Tile(64, 16, 4, 4),
    Tile(32, 128, 4, 4),
    Tile(32, 64, 4, 4),
    Tile(32, 32, 4, 4),
    Tile(16, 256, 4, 3),
    Tile(16, 64, 4, 4),
    Tile(16, 32, 4, 4),
)
PLAIN_TILES = (Tile(64, 64, 4, 3), Tile(32, 32, 4, 3), Tile(16, 32, 4, 3))
#: For nine taps. With 4 warps on 32 x 32, Triton would give two warps the same rows of each MMA.
NINE_TAP_TILES = (Tile(64, 32, 4, 3), Tile(32, 64, 4, 3), Tile(32, 32, 2, 3), Tile(16, 32, 4, 4))


def list_configs(conv: ConvOperands, device: DeviceProperties) -> Iterator[GemmWgrad]:
    for config in _iter_variants(conv, device):
        yield from _iter_schedules(conv, config, device)


def list_defaults(conv: ConvOperands, device: DeviceProperties) -> Iterator[GemmWgrad]:
    for config in _iter_variants(conv, device):
        if _is_default(config, conv):
            yield from _iter_schedules(conv, config, device)


def get_zero_workspace_config(conv: ConvOperands, device: DeviceProperties) -> GemmWgrad:
    config = GemmWgrad(tile=Tile(32, 32, 4, 3), merged=1, x_unpacked=True, y_unpacked=True)
    return next(_iter_load_methods(conv, config, device))


def resize(config: GemmWgrad, conv: ConvOperands, device: DeviceProperties) -> GemmWgrad | None:
    box = config.box
    if config.s2d and not find_unpacked_s2d(conv, conv.w):
        return None
    if config.tma and not _allows_tma(conv, config, device):
        return None
    if box and not config.get_gemm(conv).pointwise and box != (best := _choose_box(conv, config)):
        dy = config.get_gemm(conv).dy
        legal = not config.tma or box.h == 1
        tolerance = 1 if config.has_run_time_box(conv) else 1.15
        # Reusing the size class's box saves a compile, unless it pads this size too much.
        if not legal or common.count_boxes(dy.size, box) > tolerance * common.count_boxes(
            dy.size, best
        ):
            config = replace(config, box=best)
    if not _is_legal_box(config):
        return None
    return config.with_splits(clamp_splits(config.count_steps(conv), config.split_k))


def _iter_variants(conv: ConvOperands, device: DeviceProperties) -> Iterator[GemmWgrad]:
    """Each combination of merged groups, operand placement, load method and tile."""
    tiles = TENSOR_CORE_TILES if common.uses_tensor_cores(conv) else PLAIN_TILES
    for merged in common.list_group_merge_factors(conv):
        for x_unpacked, y_unpacked, s2d in _list_placements(conv, merged):
            plain = GemmWgrad(
                tile=tiles[0], merged=merged, x_unpacked=x_unpacked, y_unpacked=y_unpacked, s2d=s2d
            )
            for variant in _iter_load_methods(conv, plain, device):
                yield from (
                    replace(variant, tile=t) for t in _filter_tiles(conv, variant, tiles, device)
                )
                if variant.taps == 3:
                    yield from _iter_nine_tap_variants(conv, variant, device)


def _iter_nine_tap_variants(
    conv: ConvOperands, config: GemmWgrad, device: DeviceProperties
) -> Iterator[GemmWgrad]:
    """For few channels, where the cost model finds that loads limit the MMAs. Not yet timed."""
    gemm = config.get_gemm(conv)
    is_supported = (gemm.h.taps, gemm.w.taps, gemm.h.stride, conv.dtype.itemsize) == (3, 3, 1, 2)
    if not is_supported or device.capability != 90 or min(gemm.rows, gemm.columns) > 32:
        return
    for tile in NINE_TAP_TILES:
        fits = tile.block_m < 2 * max(gemm.rows, 16) and tile.block_n < 2 * max(gemm.columns, 32)
        if fits and _is_legal_box(variant := replace(config, tile=tile, taps=9)):
            yield variant


def _is_legal_box(config: GemmWgrad) -> bool:
    """With `shifts_dy`, a swap makes `x` the left operand, which needs a box in one row."""
    is_swapped = config.shifts_dy and config.prefers_swap
    return not (is_swapped and config.box and config.box.n * config.box.h > 1)


def _is_default(config: GemmWgrad, conv: ConvOperands) -> bool:
    if common.count_multiply_adds(conv) < common.SMALL_WORK and conv.pointwise:
        return True
    if config.shifts_dy and not conv.d:
        return False
    gemm = config.get_gemm(conv)
    x, dy = gemm.layouts
    vector_bytes = min(x.vector, dy.vector) * conv.dtype.itemsize
    if vector_bytes < ASYNC_BYTES:
        return conv.pointwise  # Narrow loads are not pipelined, and each tap would repeat them.
    if config.s2d:
        return not conv.reads_grad  # As for dgrad.
    if not (
        gemm.pointwise or dy.channels_last or vector_bytes == 16 or common.is_memory_bound(conv)
    ):
        return conv.x.size.c <= common.STEM_CHANNELS
    if not (gemm.pointwise or x.channels_last or x.size.c == 1):
        return False
    # A narrow MMA waits for shared memory, so `taps` is for channels that fill no wider tile.
    is_narrow = config.taps > 1 and config.tile.block_n < 128 and conv.x.channels_last
    if is_narrow and min(gemm.rows, gemm.columns) >= 256:
        return False
    # With a smaller tile, instruction issue limits the tensor cores.
    is_large = config.tile.block_m * config.tile.block_n * config.taps >= 64 * 192
    wide = min(gemm.rows, gemm.columns) >= 64 and common.uses_tensor_cores(conv)
    return is_large or not wide or common.is_memory_bound(conv) or conv.is_small


def _list_placements(conv: ConvOperands, merged: int) -> list[tuple[bool, bool, bool]]:
    """The choices of whether x and dy are unpacked, and of `GemmWgrad.s2d`."""
    size, pointwise = conv.weight.size, conv.pointwise
    x_in_place = common.supports_vectorized_load(
        conv.x, size.source * merged, pointwise, conv.dtype
    )
    y_in_place = common.supports_vectorized_load(conv.y, size.out * merged, pointwise, conv.dtype)
    options = [(x_in_place, y_in_place)]
    # If dgrad packs dy anyway, wgrad shares that copy. It does not in a stem, which has no dgrad,
    # where windows do not overlap, or in a transposed layer, whose `y` is the input.
    overlap = any(axis.taps > axis.stride for axis in (conv.d, conv.h, conv.w) if axis)
    shared = overlap and conv.x.size.c > common.STEM_CHANNELS and conv.y.pointer.buffer == "grad"
    if not shared or conv.tf32:
        options.append(
            (
                x_in_place,
                common.supports_vectorized_load(conv.y, size.out * merged, True, conv.dtype),
            )
        )
    if common.count_multiply_adds(conv) < common.SMALL_WORK or (pointwise and not y_in_place):
        options.append((True, True))
    if conv.tf32:
        options.append((False, False))
    whole_rows = [(True, y, True) for _, y in options] if find_unpacked_s2d(conv, conv.w) else []
    return list(dict.fromkeys([(x, y, False) for x, y in options] + whole_rows))


def _iter_load_methods(
    conv: ConvOperands, config: GemmWgrad, device: DeviceProperties
) -> Iterator[GemmWgrad]:
    """By pointers, by TMA, and by TMA with three taps to a program."""
    gemm = config.get_gemm(conv)
    in_order = gemm.pointwise or gemm.source.unshuffles
    yield config if in_order else replace(config, box=_choose_box(conv, config))
    config = replace(config, tma=True)
    if common.should_use_tma(conv) and _allows_tma(conv, config, device):
        yield (config := replace(config, box=_choose_box(conv, config)))
        if gemm.taps % 3 == 0:
            yield replace(config, taps=3)


def _allows_tma(conv: ConvOperands, config: GemmWgrad, device: DeviceProperties) -> bool:
    if not common.can_use_tma(conv, device, conv.y):
        return False
    gemm = config.get_gemm(conv)
    x, dy = gemm.layouts
    return (
        (gemm.pointwise or (x.channels_last and dy.channels_last))
        and is_tma_compatible(x, gemm.groups, conv.x_frames, gemm.h, gemm.w)
        and is_tma_compatible(dy, gemm.groups, conv.y_frames, Axis(), Axis())
    )


def _choose_box(conv: ConvOperands, config: GemmWgrad) -> Box:
    """The pixels of one step of K."""
    gemm, pixels = config.get_gemm(conv), common.get_max_block_k(conv)
    if config.tma and not gemm.pointwise:
        return common.choose_line_box(gemm.dy_frame_size, gemm.dy.strides, pixels)
    return common.choose_box(gemm.dy_frame_size, pixels, gemm.pointwise, not gemm.channels_last)


def _filter_tiles(
    conv: ConvOperands, config: GemmWgrad, tiles: Iterable[Tile], device: DeviceProperties
) -> Iterator[Tile]:
    """The tiles that are neither far too large nor far too small, and fit in registers."""
    gemm = config.get_gemm(conv)
    max_m, max_n = max(next_power_of_two(gemm.rows), 16), max(next_power_of_two(gemm.columns), 32)
    large = common.count_multiply_adds(conv) >= common.SMALL_WORK and common.uses_tensor_cores(conv)
    min_m, min_n = (min(size // 2, 64) * large for size in (max_m, max_n))
    vector = min(tensor.vector for tensor in gemm.layouts)
    gathers = vector * conv.dtype.itemsize < ASYNC_BYTES
    rounds_both = conv.tf32 and config.x_unpacked and config.y_unpacked
    # With 4 warps, rounding or merged groups' addresses leave no registers for 128 accumulators.
    has_register_pressure = rounds_both or (config.merged > 1 and not config.tma)
    for tile in tiles:
        block_m, block_n, warps, _ = tile
        allows_large = (
            device.capability == 90 and not gathers and not (has_register_pressure and warps == 4)
        )
        max_accumulators = (192 if config.taps > 1 and warps == 8 else 128) if allows_large else 64
        if (
            min_m <= block_m <= max_m
            and min_n <= block_n <= max_n
            and (warps <= 4 or not gathers)
            and gemm.source.count_unshuffled_loads(block_n * common.get_max_block_k(conv), warps)
            <= 16
            and block_m * block_n * config.taps // (32 * warps) <= max_accumulators
        ):
            yield tile


def _iter_schedules(
    conv: ConvOperands, config: GemmWgrad, device: DeviceProperties
) -> Iterator[GemmWgrad]:
    # Operands that are rounded or transposed on their way need one more buffer, and each tap's
    # barriers are padded to the buffers' alignment.
    stage_bytes = config.count_stage_bytes(conv)
    reserved = stage_bytes * (conv.tf32 or config.s2d) + 2048 * (sum(config.shifts) - 2)
    stages = common.clamp_stages(device, config.tile.stages, stage_bytes, reserved)
    if stages < 2:
        return
    config = replace(config, tile=config.tile._replace(stages=stages))
    occupancy = config.get_occupancy(conv, device)
    for split_k in list_split_counts(
        conv.weight, device, config.count_active_tiles(conv), occupancy, config.count_steps(conv)
    ):
        yield config.with_splits(split_k)
