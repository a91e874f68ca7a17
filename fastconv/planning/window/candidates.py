"""The blocks of the sliding-window kernels that suit a pass."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from ..axes import MAX_OVERHANG
from ..builder import clamp_splits
from ..conv_operands import ConvOperands
from ..device import DeviceProperties
from ..views import next_power_of_two
from .launches import Window, WindowFprop, WindowWgrad, is_rolled

#: Limits on a thread's live values, and on the FMAs in its unrolled code.
_MAX_VALUES = 170
_MAX_FMAS = 1600


def list_configs(conv: ConvOperands, device: DeviceProperties) -> Iterator[Window]:
    if not conv.epilogue.uses_mma:  # That needs a tile of channels by pixels.
        for block in _list_blocks(conv):
            yield from map(block.with_splits, block.list_splits(conv, device))


def list_defaults(conv: ConvOperands, device: DeviceProperties) -> Iterator[Window]:
    for block in _list_default_blocks(conv):
        yield from map(block.with_splits, block.list_splits(conv, device))


def get_zero_workspace_config(conv: ConvOperands, device: DeviceProperties) -> Window:
    # With several channels a thread, fprop may copy the weights.
    return _list_blocks(conv, None if conv.pass_ == "weight_grad" else [1])[-1]


def resize(config: Window, conv: ConvOperands, device: DeviceProperties) -> Window | None:
    has_channels = config.channels in (1, *_list_thread_channels(conv))
    if not (has_channels and _is_within_limits(config, conv)):
        return None
    if isinstance(config, WindowWgrad):
        return config.with_splits(clamp_splits(config.count_steps(conv), config.split_k))
    return config


def prefers_tall_blocks(conv: ConvOperands) -> bool:
    """Whether `conv` is a 16-bit depthwise fprop in channels_last that loads only its source.

    On an H200, tall blocks of 2 channels run it faster than 4 channels or the strip kernel do.
    """
    if conv.pass_ == "weight_grad":
        return False
    chain = conv.epilogue
    is_light = not chain.loads and (chain.reduces_by_image or not chain.reduction)
    is_plain = conv.depthwise and conv.h.phases * conv.w.phases == 1 and not conv.d
    is_vectorized = conv.dtype.itemsize == 2 and 2 in _list_thread_channels(conv)
    return is_light and is_plain and is_vectorized and conv.y.size.h >= 4


def _list_thread_channels(conv: ConvOperands) -> list[int]:
    """The possible channel counts of one thread."""
    if conv.depthwise and conv.x.channels_last and conv.y.channels_last:
        widest = math.gcd(conv.x.vector, conv.y.vector)
        return [c for c in (8, 4, 2) if widest % c == 0] or [1]
    return [1]


def _is_within_limits(block: Window, conv: ConvOperands) -> bool:
    if block.rows * block.columns > _MAX_VALUES:  # The other tests are slow for large blocks.
        return False
    return block.count_live_values(conv) <= _MAX_VALUES and block.count_fmas(conv) <= _MAX_FMAS


def _list_blocks(conv: ConvOperands, channels: list[int] | None = None) -> list[Window]:
    """The blocks that fit in registers, with as few axes rolled as that takes."""
    kind = WindowWgrad if conv.pass_ == "weight_grad" else WindowFprop
    channels = channels or _list_thread_channels(conv)
    for rolled, taps in enumerate((conv.frame_taps, conv.w.taps, 1)):
        if taps > _MAX_VALUES or math.prod(conv.overhangs[rolled:]) > MAX_OVERHANG:
            continue
        sides = []
        for index, axis in enumerate((conv.h, conv.w)):
            max_side = next_power_of_two(conv.y_frame_size[2 + index])
            counts = [
                n * axis.phases for n in (1, 2, 4, 7, 8) if n == 1 or n * axis.phases <= max_side
            ]
            if is_rolled(axis, rolled > index):  # Outputs of a rolled axis share no loads.
                counts = [1] if axis.phases > 1 or conv.overhangs[index] > 1.5 else counts[:3]
            sides.append([n for n in counts if n <= 16] or counts[:1])
        options = (
            kind(rows=rows, columns=columns, channels=c, rolled=rolled)
            for rows, columns, c in itertools.product(*sides, channels)
        )
        fitting: list[Window] = [block for block in options if _is_within_limits(block, conv)]
        if fitting:
            return fitting
    return [kind(rows=1, columns=1, channels=1, rolled=2)]


def _list_default_blocks(conv: ConvOperands) -> list[Window]:
    blocks = _list_blocks(conv)
    height, width = conv.y_frame_size[2:]

    def select_best(rank: Callable[[Window], Any]) -> list[Window]:
        best = min(map(rank, blocks))
        return [block for block in blocks if rank(block) == best]

    # A side of 7 or 14 is only for a plane that it divides.
    blocks = select_best(
        lambda b: any(n % 7 == 0 and size % n for n, size in ((b.rows, height), (b.columns, width)))
    )
    if prefers_tall_blocks(conv):
        blocks = select_best(lambda b: b.channels)
        # A reduction's terms are live beside the outputs, so large blocks lower the occupancy.
        max_outputs = 16 if conv.epilogue.reduction else _MAX_VALUES
        blocks = select_best(lambda b: b.rows * b.columns > max_outputs)
        return select_best(lambda b: not 1 < b.columns <= b.rows)
    if conv.y.channels_last:
        blocks = select_best(lambda b: abs(b.channels - (4 if conv.frame_taps <= 9 else 2)))
        return select_best(lambda b: min(b.rows, b.columns) == 1 < min(height, width))
    # A block as wide as one vector load keeps a warp's loads contiguous. If a vector is only a
    # pixel or two, a wider block is better, since its columns share the loads of the halo.
    min_columns = (4 if conv.x.vector == 1 else 2) * abs(conv.w.dilation)
    if conv.frame_taps > 9:
        min_columns = 4 if conv.w.stride * conv.w.phases > 1 else 8
    columns = min(max(conv.x.vector * conv.w.phases // conv.w.stride, min_columns), 8)
    blocks = select_best(lambda b: (abs(b.columns - columns), b.columns))
    rows = 2 if conv.is_small else 7 * conv.h.phases if height % 7 == 0 else 8
    return select_best(lambda b: (abs(b.rows - rows), b.rows))
