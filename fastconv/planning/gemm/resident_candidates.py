"""The configurations of the kernels with resident weights that suit a pass."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from ..builder import clamp_splits
from ..conv_operands import ConvOperands
from ..device import DeviceProperties
from ..plan import Config
from ..views import TensorView, next_power_of_two
from . import common
from .common import Tile
from .descriptors import is_pixel_matrix
from .resident import GemmBackward, ResidentFprop

#: The most channels of dy with a weight gradient, all of which a program holds.
_MAX_GRAD_CHANNELS = 256
#: Output channels and warps. One warp alone takes fewer than the 64 rows of Hopper's MMA.
_SIDES = ((256, 8), (128, 8), (128, 4), (64, 4), (32, 1), (16, 1))
#: With fewer tiles for each program, loading the weights takes a large part of its time.
_MIN_DEFAULT_STEPS = 3
#: With fewer warps, a multiprocessor idles while its one program waits for an MMA or a barrier.
_MIN_DEFAULT_WARPS = 8
#: The smallest plane for `one_image`. On smaller ones, each image's last tile is mostly padding.
_MIN_IMAGE_PIXELS = 128


def list_configs(conv: ConvOperands, device: DeviceProperties) -> Iterator[Config]:
    return (_list_backward_configs if conv.wgrad else _list_fprop_configs)(conv, device)


def list_defaults(conv: ConvOperands, device: DeviceProperties) -> Iterable[Config]:
    if not conv.wgrad:
        return _list_fprop_defaults(conv, device)
    configs = list(_list_backward_configs(conv, device))
    return [config for config in configs if config.tma] or configs


def resize(
    config: ResidentFprop | GemmBackward, conv: ConvOperands, device: DeviceProperties
) -> Config | None:
    if config.one_image not in _list_image_options(conv):
        return None
    if isinstance(config, ResidentFprop):
        return config if _supports_fprop(conv, device, config.one_image) else None
    if not _supports_backward(conv) or (config.one_image and conv.y.size.n > config.split_k):
        return None
    if config.tma and not _supports_backward_tma(conv, device, config.one_image):
        return None
    return _assign_splits(config, conv, config.split_k)


def list_vectorized_tensors(conv: ConvOperands) -> tuple[TensorView, ...]:
    """The activation tensors whose accesses must be vectorized."""
    if conv.wgrad:
        return (conv.input, conv.y) if _is_head(conv) else (conv.x, conv.input, conv.y)
    return (conv.x,) if _is_head(conv) else (conv.x, conv.y)


def _is_head(conv: ConvOperands) -> bool:
    """Whether the layer has a prologue on its input, and a quarter as many outputs or fewer.

    Saving the prologue's pass then outweighs slow accesses to the output or to its gradient, which
    may therefore have any layout and alignment.
    """
    if conv.wgrad:
        prologue, input, output = conv.input_prologue, conv.input, conv.x
    else:
        prologue, input, output = conv.prologue, conv.x, conv.y
    is_narrow = input.channels_last and 4 * output.size.c <= input.size.c
    return bool(prologue) and is_narrow and conv.pass_ != "input_grad"


def _list_image_options(conv: ConvOperands) -> tuple[bool, ...]:
    """The legal values of `one_image`."""
    chain, (_, _, h, w) = conv.epilogue, conv.y.size
    if h * w < _MIN_IMAGE_PIXELS or chain.uses_mma or not chain.can_run_in_loop:
        return (False,)
    has_vectors = any(c.has_image_vectors for c in (chain, *dict(conv.prologues).values()))
    return (False, True) if has_vectors or chain.reduces_by_image else (False,)


def _assign_splits(config: GemmBackward, conv: ConvOperands, split_k: int) -> GemmBackward:
    clamped = clamp_splits(config.count_steps(conv), split_k)
    return config.with_splits(config.round_splits(conv, clamped))


def _list_fprop_configs(conv: ConvOperands, device: DeviceProperties) -> Iterator[ResidentFprop]:
    options = [each for each in _list_image_options(conv) if _supports_fprop(conv, device, each)]
    whole = max(next_power_of_two(conv.y.size.c), 64)
    for one_image, (block_c, warps), block_p in itertools.product(options, _SIDES, (128, 64, 32)):
        # Narrow tiles are for the channel counts that a tile of 64 would pad.
        if block_c <= whole and (block_c >= 64 or 0 < conv.y.size.c % 64 <= block_c):
            tiles = (Tile(block_c, block_p, warps, stages) for stages in (3, 4))
            configs = (ResidentFprop(tile=tile, one_image=one_image) for tile in tiles)
            yield from (config for config in configs if config.fits(conv, device))


def _list_fprop_defaults(conv: ConvOperands, device: DeviceProperties) -> Iterator[ResidentFprop]:
    if device.capability == 90 and _is_plain_1x1(conv) and _is_memory_bound(conv, 1):
        for config in _list_fprop_configs(conv, device):
            warps = config.get_occupancy(conv, device) * config.tile.warps
            is_busy = warps >= _MIN_DEFAULT_WARPS and _has_enough_steps(config, conv, device)
            if is_busy and _is_wide_enough(config, conv):
                yield config


def _list_backward_configs(conv: ConvOperands, device: DeviceProperties) -> Iterator[GemmBackward]:
    if not _supports_backward(conv):
        return
    whole = max(next_power_of_two(conv.y.size.c), 16)
    options = [
        (uses_tma, one_image)
        for one_image in _list_image_options(conv)
        for uses_tma in (False, True)[: 1 + _supports_backward_tma(conv, device, one_image)]
    ]
    tiles = itertools.product((256, 128, 64, 32, 16), (128, 64, 32), (4, 8), (3, 2))
    for tile, (uses_tma, one_image) in itertools.product(map(Tile._make, tiles), options):
        # TMA fills spare channels with zeros for free, and 64 keep a channel's sums in one warp.
        widest = max(whole, 64) if uses_tma else whole
        config = GemmBackward(tile=tile, tma=uses_tma, one_image=one_image)
        has_rows = tile.warps == 4 or tile.block_m >= 128
        if not (min(widest, 64) <= tile.block_m <= widest and has_rows):
            continue
        # More programs than one wave holds would each add a partial of dw.
        is_one_wave = not one_image or conv.y.size.n <= config.count_slots(conv, device)
        if is_one_wave and config.fits(conv, device):
            yield _assign_splits(config, conv, config.count_splits(conv, device))


def _has_enough_steps(config: ResidentFprop, conv: ConvOperands, device: DeviceProperties) -> bool:
    return config.count_steps(conv) >= _MIN_DEFAULT_STEPS * config.count_splits(conv, device)


def _is_wide_enough(config: ResidentFprop, conv: ConvOperands) -> bool:
    """Tiles of under 64 channels split each output cache line between programs.

    That costs more than padding does, unless the padding goes through a smooth activation.
    """
    splits_lines = config.tile.block_m < min(conv.y.size.c, 64)
    return not splits_lines or conv.epilogue.has_smooth_activation


def _is_plain_1x1(conv: ConvOperands) -> bool:
    return conv.pointwise and conv.weight.size.group == 1 and conv.dtype.itemsize == 2


def _is_memory_bound(conv: ConvOperands, passes: int, other_bytes: int = 0) -> bool:
    """A program's MMAs do not overlap its epilogue, so they must leave it time."""
    moved = conv.bytes + other_bytes - conv.weight.bytes
    # The program also waits for the loads of "unpool", which are not pipelined.
    max_share = 1 / 5 if conv.epilogue.has_kind("unpool") else 1 / 2
    return passes * common.count_multiply_adds(conv) <= common.RIDGE * max_share * moved


def _supports_tma(conv: ConvOperands, device: DeviceProperties, one_image: bool) -> bool:
    usable = common.can_use_tma(conv, device, conv.y)
    usable &= one_image or not conv.epilogue.reduces_by_image
    is_long = common.RIDGE * conv.bytes >= common.TMA_WORK
    return usable and is_long and all(map(is_pixel_matrix, list_vectorized_tensors(conv)))


def _supports_fprop(conv: ConvOperands, device: DeviceProperties, one_image: bool) -> bool:
    chain = conv.epilogue
    if not (_is_plain_1x1(conv) and _supports_tma(conv, device, one_image)):
        return False
    return chain.can_run_in_loop and all(s.kind != "add_product" for s in chain.stages[1:])


def _supports_backward_tma(conv: ConvOperands, device: DeviceProperties, one_image: bool) -> bool:
    return device.capability == 90 and _supports_tma(conv, device, one_image)


def _supports_backward(conv: ConvOperands) -> bool:
    """A narrow, memory-bound, 16-bit 1x1 layer whose operands load asynchronously."""
    if not (_is_plain_1x1(conv) and conv.wgrad.pointwise) or conv.x.size.c > _MAX_GRAD_CHANNELS:
        return False
    if not (conv.epilogue.can_run_in_loop or conv.epilogue.reduces_by_image):
        return False
    return _is_memory_bound(conv, 2, conv.input.bytes + conv.prologue.bytes) and all(
        common.supports_vectorized_load(tensor, tensor.size.c, True, conv.dtype)
        for tensor in list_vectorized_tensors(conv)
    )
