"""Shared by the implicit-GEMM planners: operand placement, TMA boxes, and mainloop costs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple, Self

import torch

from ...kernels.common.geometry import Dims
from ...kernels.gemm.boxes import Box
from ...kernels.gemm.mma import MmaConfig
from ...kernels.gemm.transforms import Unshuffle
from ...problem import NCHW, NHWC, VECTOR_BYTES, TensorLayout
from ..builder import PlanBuilder
from ..conv_operands import ConvOperands
from ..cost import ASYNC_BYTES, estimate_occupancy
from ..device import DeviceProperties
from ..plan import Config, Const, Pointer
from ..views import Filter, TensorView, cdiv, merge_pixels, next_power_of_two, round_up
from ..workspace import PADDING_BYTES

#: Below this many multiply-adds, a launch to pack operands can cost more than slow loads do.
SMALL_WORK = 2**28
#: Descriptors are encoded on the host at each launch, which only a longer kernel hides.
TMA_WORK = 2**29
#: Blackwell's TMA can fault on a tensor smaller than this. Triton works around it from 3.8 on.
BLACKWELL_TMA_BYTES = 128 * 1024
#: An input with at most this many channels is most likely the network's, and needs no gradient.
STEM_CHANNELS = 4
#: The roofline's ridge point on an H100: multiply-adds per byte of memory traffic.
RIDGE = 130


class Tile(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return "{}x{}w{}s{}".format(*self)


@dataclass(frozen=True, kw_only=True)
class GemmConfig(Config):
    algorithm = "implicit_gemm"
    tile: Tile

    def with_extra_occupancy(
        self, extra: int, conv: ConvOperands, device: DeviceProperties
    ) -> Self:
        return replace(self, extra_occupancy=extra)


def uses_tensor_cores(conv: ConvOperands) -> bool:
    return conv.tf32 or conv.dtype.itemsize == 2


def count_multiply_adds(conv: ConvOperands) -> int:
    weights = math.prod(conv.weight.size[:3]) * conv.frame_taps
    return int(conv.y.pixels * conv.depth_taps.mean) * weights // (conv.h.phases * conv.w.phases)


def make_mma_config(
    conv: ConvOperands, swap: bool, a_unpacked: bool, b_unpacked: bool
) -> MmaConfig:
    """Unpacked operands are rounded to TF32. If the left one is, so is the right one."""
    round_a = conv.tf32 and (a_unpacked or (swap and b_unpacked))
    round_b = conv.tf32 and (b_unpacked or (a_unpacked and not swap))
    return MmaConfig("tf32" if conv.tf32 else "ieee", swap, round_a, round_b)


def is_memory_bound(conv: ConvOperands) -> bool:
    return count_multiply_adds(conv) < RIDGE * conv.bytes


def choose_block_size(extent: int, overhead: int = 32) -> int:
    """The largest tile dimension that covers `extent` with little padding.

    Each tile costs as much as `overhead` more elements.
    """
    return min((128, 64, 32, 16), key=lambda side: cdiv(extent, side) * (side + overhead))


def get_max_block_k(conv: ConvOperands) -> int:
    """BLOCK_K at its largest: for tensor cores, one 128-byte line of shared memory."""
    return 128 // conv.dtype.itemsize if uses_tensor_cores(conv) else 16


@cache
def get_max_vector(dtype: torch.dtype) -> int:
    return VECTOR_BYTES // dtype.itemsize


@lru_cache(maxsize=1024)
def get_padded_width(channels: int, dtype: torch.dtype) -> int:
    """A group's channels in a packed copy. All passes agree, so that they can share the copy."""
    if channels <= 16:
        return max(next_power_of_two(channels), ASYNC_BYTES // dtype.itemsize)
    return round_up(channels, get_max_vector(dtype))


def list_group_merge_factors(conv: ConvOperands) -> list[int]:
    """How many narrow groups to treat as one, with zeros between them in the weights."""
    groups, out, source = conv.weight.size[:3]
    if groups == 1:
        return [1]
    widest = max(out, source)
    divisors = [m for m in range(1, 65) if groups % m == 0]
    fitting = ([m for m in divisors if m * widest <= limit] or [1] for limit in (16, 32, 64))
    counts = sorted({options[-1] for options in fitting})

    def count_padding_bytes(merged: int) -> float:
        sides = ((conv.x, source * merged), (conv.y, out * merged))
        return sum(
            i.bytes * (get_padded_width(width, conv.dtype) / width - 1) for i, width in sides
        )

    return [merged for merged in counts if count_padding_bytes(merged) <= PADDING_BYTES] or counts


def supports_vectorized_load(
    tensor: TensorView, width: int, pointwise: bool, dtype: torch.dtype
) -> bool:
    """Whether `tensor`, in groups of `width` channels, loads as fast as a packed copy would."""
    if pointwise:
        (tensor,) = merge_pixels(tensor)
    if not tensor.channels_last:
        return pointwise and tensor.vector * dtype.itemsize >= ASYNC_BYTES
    vector = math.gcd(tensor.vector, width)
    if pointwise:
        return vector * dtype.itemsize >= ASYNC_BYTES
    return width == get_padded_width(width, dtype) and vector == min(width, get_max_vector(dtype))


def prepare_operand(
    builder: PlanBuilder, tensor: TensorView, groups: int, unpacked: bool, tf32: bool
) -> TensorView:
    if unpacked:
        return builder.apply_prologue(tensor)
    width = get_padded_width(tensor.size.c // groups, tensor.pointer.dtype)
    return builder.pack_tensor(tensor, groups, width, tf32)


def get_operand_layout(
    conv: ConvOperands, tensor: TensorView, groups: int, unpacked: bool
) -> TensorView:
    """The layout that `prepare_operand` returns, with no copy added to a plan."""
    if unpacked and not (conv.prologues and tensor in dict(conv.prologues)):
        return tensor
    dtype, (n, c, h, w) = tensor.pointer.dtype, tensor.size
    size = n, c if unpacked else groups * get_padded_width(c // groups, dtype), h, w
    # The copy that runs a prologue is dense, which may reduce the number of boxes.
    order = NCHW if unpacked and not tensor.channels_last else NHWC
    return TensorView.from_order(Pointer("workspace", dtype, 0), size, order)


def to_lines(*tensors: TensorView) -> list[TensorView]:
    """Tensors of one size, each with its pixels merged into rows as long as all of them allow."""
    return [to_line(tensor) for tensor in merge_pixels(*tensors)]


def to_line(merged: TensorView) -> TensorView:
    """If `merge_pixels` put all pixels along n, move them to w: a single row."""
    pointer, size, s = merged
    if type(size.w) is not Const:
        return merged
    return TensorView(pointer, Dims(1, size.c, size.h, size.n), Dims(0, s.c, 0, s.n))


def should_use_tma(conv: ConvOperands) -> bool:
    return count_multiply_adds(conv) >= TMA_WORK


def can_use_tma(conv: ConvOperands, device: DeviceProperties, other: TensorView | Filter) -> bool:
    """For a kernel whose operands are `conv.x` and `other`."""
    if device.capability >= 100:
        smallest = min(min(t.bytes, _get_span_bytes(t)) for t in (conv.x, other))
        if smallest < BLACKWELL_TMA_BYTES:
            return False
    # TMA coordinates have 32 bits. In 3-D they count rows, offsets within a row, and weights.
    row_span, weight_span = conv.x.size.w * conv.x.strides.w, conv.weight.pointer.span
    has_coordinates = not conv.int64_index or (bool(conv.d) and max(row_span, weight_span) < 2**30)
    return device.capability >= 90 and uses_tensor_cores(conv) and has_coordinates


def _get_span_bytes(tensor: TensorView | Filter) -> int:
    return (TensorLayout(tensor.size, tensor.strides).span - 1) * tensor.pointer.dtype.itemsize


def is_expanded(tensor: TensorView | Filter) -> bool:
    return math.prod(itertools.compress(tensor.size, tensor.strides)) < math.prod(tensor.size)


@lru_cache(maxsize=64)  # The layers of a model's stage have the same plane.
def choose_box(positions: Dims, pixels: int, lines: bool, planar: bool, max_rows: int = 8) -> Box:
    """The box with the least padding. If `planar` (NCHW), wide boxes are preferred."""
    if lines:
        return Box(1, 1, pixels)
    sides = itertools.product((32, 16, 8, 4, 2, 1), (32, 16, 8, 4, 2, 1))
    boxes = (Box(pixels // (h * w), h, w) for w, h in sides if h * w <= pixels and h <= max_rows)
    return min(boxes, key=lambda box: count_boxes(positions, box) * (1 + planar / box.w))


@lru_cache(maxsize=64)
def choose_line_box(size: Dims, strides: Dims, pixels: int) -> Box:
    """The box with the least padding, among those that `load_line` can load."""
    width, boxes = size.w, [Box(1, 1, pixels), Box(pixels, 1, 1)]
    if pixels % width == 0 and width > 1 and strides.h == width * strides.w:
        boxes.insert(0, Box(1, pixels // width, width))
    return min(boxes, key=lambda box: count_boxes(size, box))


def count_boxes(positions: Dims, box: Box) -> int:
    return cdiv(positions.n, box.n) * cdiv(positions.h, box.h) * cdiv(positions.w, box.w)


def format_box(box: Box | None, tma: bool = True) -> str:
    return f"-{'tma' if tma else 'box'}{box.n}x{box.h}x{box.w}" if box else ""


def clamp_stages(
    device: DeviceProperties, requested: int, stage_bytes: int, reserved: int = 0
) -> int:
    return min(requested, (device.shared_bytes - reserved - 2048) // stage_bytes)


def estimate_gemm_occupancy(
    device: DeviceProperties, conv: ConvOperands, accumulators: int, warps: int, shared_bytes: int
) -> int:
    registers = accumulators * cdiv(conv.dtype.itemsize, 4) / (32 * warps) + 60
    return estimate_occupancy(device, warps, registers, shared_bytes)


def count_mainloop_work(
    conv: ConvOperands,
    steps: float,
    block_k: int,
    stages: int,
    sides: Sequence[tuple[int, int | None]],
    unshuffle: Unshuffle | None = None,
) -> dict[str, float]:
    """Counts for the cost model.

    `sides` has (size, vector width) for M and for N, with a width of None for TMA. `unshuffle`
    applies to N.
    """
    size = conv.dtype.itemsize
    vectors = [vector for _, vector in sides if vector]
    pipelined = all(vector * size >= ASYNC_BYTES for vector in vectors)
    mma_bytes = math.prod(side for side, _ in sides) * block_k * size
    per_step: dict[str, float] = {}
    if unshuffle and unshuffle.stride > 1:
        # That operand passes through registers, so each step waits for its own MMA.
        loaded = unshuffle.count_loaded(sides[1][0])
        sides = sides[0], (loaded, sides[1][1])
        per_step = {"packed": loaded * block_k, "drained_steps": 1}
    per_step |= {
        "mma_bytes" if uses_tensor_cores(conv) else "fma_bytes": mma_bytes,
        "loaded_bytes": sum(side for side, _ in sides) * block_k * size,
        "pointer_steps" if vectors else "tma_steps": 1,
        "pipelined_steps" if pipelined else "blocking_steps": stages**-2 if pipelined else 1,
    }
    for side, vector in sides:
        if vector:
            name = "copies" if vector * size > ASYNC_BYTES else "narrow_copies"
            per_step[name] = per_step.get(name, 0) + side * block_k / vector
    return {name: steps * count for name, count in per_step.items()}
