"""The patches of the depthwise tensor-core kernels that suit a pass."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

from ...kernels.direct.banded import Patch
from ...problem import Pair
from ..axes import MAX_OVERHANG
from ..builder import clamp_splits
from ..conv_operands import ConvOperands
from ..device import DeviceProperties
from .launches import STAGES, Banded, BandedFprop, BandedWgrad

PATCHES = tuple(
    Patch(*sides) for sides in ((8, 8), (4, 16), (8, 16), (2, 32), (4, 32), (1, 64), (2, 64))
)
_MAX_BAND_WIDTH = 128
#: Multiply-adds of a band for each that the filter needs. Past this, as with dilation, the zeros
#: cost more than tensor cores gain.
_MAX_BAND_OVERHEAD = 128
#: Patches of a forward tile, and its warps.
_SIZES = ((64, 4), (128, 4), (128, 8), (256, 8))


def list_configs(conv: ConvOperands, device: DeviceProperties) -> Iterator[Banded]:
    return _iter_configs(conv, device, _SIZES, _list_patches(conv))


def list_defaults(conv: ConvOperands, device: DeviceProperties) -> Iterator[Banded]:
    if _is_preferred(conv) and (patch := _get_default_patch(conv)) in _list_patches(conv):
        # Narrow accesses need a register for each address, so a thread takes fewer outputs.
        vector, width = min(conv.x.vector, conv.y.vector), conv.y.size.w
        size = (128, 4) if vector >= 4 else (128, 8) if vector == 2 and width <= 16 else (64, 4)
        yield from _iter_configs(conv, device, [size], [patch])


def _iter_configs(
    conv: ConvOperands, device: DeviceProperties, sizes: Iterable[Pair], patches: list[Patch]
) -> Iterator[Banded]:
    """`sizes` are for fprop. The weight gradient has only the smallest."""
    kind, sizes = (BandedWgrad, _SIZES[:1]) if conv.pass_ == "weight_grad" else (BandedFprop, sizes)
    for (patch_count, warps), patch in itertools.product(sizes, patches):
        config = kind(patch=patch, patches=patch_count, warps=warps)
        if _is_within_limits(config, conv, device):
            yield from map(config.with_splits, config.list_splits(conv, device))


def resize(config: Banded, conv: ConvOperands, device: DeviceProperties) -> Banded | None:
    if not _is_within_limits(config, conv, device):
        return None
    if config.split_k == 1:
        return config
    tiles = config.get_arguments(conv, conv.x)[0].tiles
    return config.with_splits(clamp_splits(math.prod(tiles) // tiles.c, config.split_k))


def _is_preferred(conv: ConvOperands) -> bool:
    """Whether it beats the window kernels, which are slow with many taps or short or odd rows."""
    strided, width = conv.h.stride * conv.h.phases > 1, conv.y.size.w
    taps, narrow = conv.weight.taps, min(conv.x.vector, conv.y.vector) < (4 if strided else 8)
    if math.prod(conv.overhangs) > MAX_OVERHANG:
        return False
    return _is_supported(conv) and (
        taps > 25 or (taps > 9 and narrow and width <= 32) or width <= 8
    )


def _is_supported(conv: ConvOperands) -> bool:
    planar = not conv.x.channels_last and not conv.y.channels_last
    plain = conv.dtype.itemsize == 2 and not conv.epilogue.reduction
    return conv.depthwise and planar and plain and conv.weight.taps > 1 and not conv.d


def _list_patches(conv: ConvOperands) -> list[Patch]:
    """The patches that hold whole phases, and are less than twice as wide as the output."""
    widest = max(2 * conv.y.size.w - 1, 8) if _is_supported(conv) else 0
    whole = (patch for patch in PATCHES if not patch.h % conv.h.phases + patch.w % conv.w.phases)
    return [patch for patch in whole if patch.w <= widest]


def _get_default_patch(conv: ConvOperands) -> Patch:
    width = conv.y.size.w
    if width > 32:
        return Patch(conv.h.phases, 64) if conv.w.taps > 15 else Patch(4, 16)
    return Patch(8, 8) if width <= 8 else Patch(4, 16) if width <= 16 else Patch(2, 32)


def _is_within_limits(config: Banded, conv: ConvOperands, device: DeviceProperties) -> bool:
    """Whether its band is dense enough, and its tiles fit registers and shared memory."""
    params, tile = config.get_arguments(conv, conv.x)
    band, pixels = tile.band.h * tile.band.w, config.patch.h * config.patch.w
    if tile.band.w > _MAX_BAND_WIDTH or params.bands * band > _MAX_BAND_OVERHEAD * max(
        conv.weight.taps, 9
    ):
        return False
    if isinstance(config, BandedWgrad):
        return band * pixels <= 64 * 128
    shared = STAGES * (config.patches + pixels) * band * 2
    return shared < device.shared_bytes and config.patches * pixels // (32 * config.warps) <= 64
