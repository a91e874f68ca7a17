"""The blocks of the strip kernels that suit a pass."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from ...kernels.common.geometry import Axis
from ..conv_operands import ConvOperands
from ..cost import ASYNC_BYTES, MAX_ESTIMATED_REGISTERS
from ..device import DeviceProperties
from ..views import cdiv, next_power_of_two
from .candidates import prefers_tall_blocks
from .strip import Strip, StripBackward, StripFprop, StripWgrad, drop_prologue

#: With more taps, a thread has no registers for the weights and the rows of a window.
_MAX_TAPS = 25
#: Compile time grows with the square of a loop's length.
_MAX_FMAS = 640
#: With two blocks in flight for each thread, a multiprocessor has enough to cover the latency.
ASYNC_STAGES = 3
#: In rows. A shorter strip ends before the pipeline is full.
MIN_HEIGHT = 4
#: In rows, for a reduction by image, which ends with each strip.
_MIN_REDUCED_HEIGHT = 64
_KINDS: dict[str, type[Strip]] = {"weight_grad": StripWgrad, "backward": StripBackward}


def list_configs(conv: ConvOperands, device: DeviceProperties) -> list[Strip]:
    return [*_iter_configs(conv, device, ASYNC_STAGES), *_iter_configs(conv, device, 1)]


def list_defaults(conv: ConvOperands, device: DeviceProperties) -> list[Strip]:
    """Strips are short where longer ones would leave multiprocessors without work."""
    min_height = MIN_HEIGHT
    if not conv.wgrad and prefers_tall_blocks(conv):
        # The loop is faster only if it pipelines the epilogue's loads or carries a long reduction.
        if not conv.epilogue.reduction:
            return []
        min_height = _MIN_REDUCED_HEIGHT
    tall = [c for c in _iter_configs(conv, device, ASYNC_STAGES) if c.strip * c.rows >= min_height]
    # Both gradients have no other kernel where asynchronous copies are impossible or too short.
    return list(_iter_configs(conv, device, 1)) if conv.wgrad and not tall else tall


def resize(config: Strip, conv: ConvOperands, device: DeviceProperties) -> Strip | None:
    conv = drop_prologue(conv)
    is_legal = _is_within_limits(config, conv, device) if conv.wgrad else _is_supported(conv)
    if is_legal and config.channels in _list_channels(conv):
        return config.schedule(conv, device)
    return None


def _iter_configs(conv: ConvOperands, device: DeviceProperties, stages: int) -> Iterator[Strip]:
    conv = drop_prologue(conv)
    if not _is_supported(conv) or (stages > 1 and not conv.y.channels_last):
        return
    kind = _KINDS.get(conv.pass_, StripFprop)
    rows, columns = map(_list_sides, (conv.h, conv.w), conv.y_frame_size[2:])
    # Without asynchronous copies, only a tall block keeps enough loads in flight.
    options = itertools.product(rows[:2] if stages > 1 else rows, columns, _list_channels(conv))
    blocks = [kind(rows=h, columns=w, channels=c, stages=stages) for h, w, c in options]
    blocks = [block for block in blocks if _is_within_limits(block, conv, device)]
    # Larger blocks load less of their halo again. Much smaller ones cannot win.
    sizes = [block.rows * block.columns * block.channels for block in blocks]
    for block, size in zip(blocks, sizes, strict=True):
        if 3 * size > max(sizes):
            yield block.schedule(conv, device)


def _is_supported(conv: ConvOperands) -> bool:
    chain = conv.epilogue
    if not (conv.depthwise and conv.frame_taps <= _MAX_TAPS):
        return False
    if chain.uses_mma or not chain.can_run_in_loop:
        return False
    if conv.wgrad:
        return not (conv.d or chain.reduces_by_image or conv.input_prologue)
    if conv.d and (conv.d.stride, conv.d.phases, abs(conv.d.dilation)) != (1, 1, 1):
        return False
    # Other depthwise passes have the sliding-window kernels.
    return conv.x.channels_last and conv.y.channels_last and conv.y.size.h >= MIN_HEIGHT


def _list_sides(axis: Axis, size: int) -> list[int]:
    """Block sizes along `axis`, in whole phases. 7 is offered only where it divides `size`."""
    sides = (n * axis.phases for n in (1, 2, 4, 7, 8) if n != 7 or size % (7 * axis.phases) == 0)
    return [side for side in sides if side <= min(max(next_power_of_two(size), axis.phases), 16)]


def _list_channels(conv: ConvOperands) -> list[int]:
    """The possible channel counts of one thread, in descending order."""
    tensors = [conv.x, conv.y, conv.input] if conv.wgrad else [conv.x, conv.y]
    if not all(tensor.channels_last for tensor in tensors):
        return [1]
    widest = math.gcd(*(tensor.vector for tensor in tensors))
    return [count for count in (4, 2, 1) if widest % count == 0]


def _is_within_limits(block: Strip, conv: ConvOperands, device: DeviceProperties) -> bool:
    copies = block.has_weights + block.has_weight_gradient
    return (
        (block.stages == 1 or block.channels >= cdiv(ASYNC_BYTES, conv.dtype.itemsize))
        and block.count_registers(conv) <= MAX_ESTIMATED_REGISTERS
        and copies * block.count_fmas(conv) <= _MAX_FMAS
        and 2 * block.count_shared_bytes(conv) <= device.shared_bytes
    )
