"""Launches of the `pointwise` and `max_pool` kernels."""

from __future__ import annotations

import math
from typing import Any

from ..kernels.common.epilogue import View
from ..kernels.common.geometry import Axis, FilterDims
from ..kernels.norm.pointwise import PointwiseTile, max_pool, pointwise, pointwise_loop
from ..problem import NHWC, Buffer, Stage, Stages, TensorLayout
from ..stages import get_spec
from .builder import PlanBuilder
from .chain import StageChain, get_frame_heights, get_window_axes, to_kernel_view
from .conv_operands import ConvOperands
from .device import DeviceProperties
from .frames import expand_operands, stack_frames
from .plan import Plan, list_result_buffers
from .resample import add_resample
from .restride import add_restride_copies
from .views import (
    Filter,
    TensorView,
    annotate_divisibility,
    cdiv,
    choose_channel_block,
    count_pixel_tiles,
    get_accumulator_dtype,
    next_power_of_two,
)
from .window.strip import StripPointwise
from .window.strip_candidates import ASYNC_STAGES, MIN_HEIGHT

#: For each multiprocessor: two tiles of a reduction. With fewer, a loop has nothing to overlap.
_MIN_STRIP_ELEMENTS = 16_384
#: The size of a tile that has all channels, unless one pixel has more.
_ALL_CHANNELS_ELEMENTS = 2048


def plan_pointwise(source: Buffer, stages: Stages, device: DeviceProperties) -> Plan:
    """`stages` on a tensor. One of them may change the shape."""
    builder, x, max_index = PlanBuilder(device), TensorView.from_buffer(*source), 0
    shape, stages = source.layout.shape, expand_operands(stages, source.layout.shape)
    index = next((i for i, stage in enumerate(stages) if get_spec(stage).changes_shape), None)
    if index is None:
        chain = StageChain.from_stages(stages, source.dtype)
        (_add_strips if _should_use_strips(x, chain, device) else add_pointwise)(builder, x, chain)
    else:
        prologue = StageChain.from_stages(stages[:index], source.dtype)
        epilogue = StageChain.from_stages(stages[index + 1 :], source.dtype)
        if stages[index].kind == "max_pool":
            _add_max_pool(builder, x, stages[index], prologue, epilogue)
        else:
            max_index = add_resample(builder, x, shape, stages[index], prologue, epilogue)
    results = list_result_buffers(stages)
    buffers = (source, *results, *(b for stage in stages for b in stage.operands if b))
    # Pixels are counted too, and a broadcast source has more of them than elements.
    max_offset = max(x.pixels, max_index, *(stack_frames(b.layout).span for b in buffers))
    plan = builder.finish(results, int64_index=max_offset >= 2**31)
    return add_restride_copies(plan, device, [source], stages)


def add_pointwise(builder: PlanBuilder, x: TensorView, chain: StageChain, split_k: int = 1) -> None:
    """With `split_k`, `x` is the first of that many partials."""
    # A reduction takes large tiles, which keeps its partials few. Split-K means a small output.
    elements = 1024 if split_k > 1 else 8192 if chain.reduction else 4096
    tile = _choose_tile(x, chain, elements)
    slots = count_pixel_tiles(x.size, tile.pixels, tile.by_image)
    if chain.sums_channels and chain.has_totals and not tile.by_image and split_k == 1:
        return _add_loop(builder, x, chain, tile, slots)
    partials = builder.allocate_partials(chain, x.size, slots)
    batch_size = x.size.n
    x, chain = _move_broadcast_source(x, chain)
    chain, (x,) = chain.merge_pixels(x)
    chain_args, x = chain.make_args(x, partials, columns=int(split_k > 1))
    if split_k > 1 and batch_size == 1 and not x.strides.n:
        # With batch size 1, `strides.n` is 0, but the kernel steps between partials by it.
        x = x._replace(strides=x.strides._replace(n=x.pointer.span // split_k))
    source = to_kernel_view(x) if x.pointer.buffer else View()
    arguments = source, split_k if split_k > 1 else None, chain_args, tile
    counts = {"packed": elements}
    if split_k > 1:
        counts = {"summed": elements * split_k, "sum_steps": split_k}
    programs, warps = slots * cdiv(x.size.c, tile.channels), _count_warps(tile, chain)
    builder.add_simple_launch(pointwise, programs, warps, 1, *arguments, **counts)


def _add_loop(
    builder: PlanBuilder, x: TensorView, chain: StageChain, tile: PointwiseTile, tile_count: int
) -> None:
    programs = _count_loop_programs(tile_count, builder.device)
    partials = builder.allocate_partials(chain, x.size, programs)
    chain, (x,) = chain.merge_pixels(x)
    chain_args, x = chain.make_args(x, partials, columns=0)
    arguments = to_kernel_view(x), tile_count, programs, chain_args, tile
    elements = tile.channels * tile.pixels * cdiv(tile_count, programs)
    warps = _count_warps(tile, chain)
    builder.add_simple_launch(pointwise_loop, programs, warps, 1, *arguments, packed=elements)


def _count_loop_programs(tile_count: int, device: DeviceProperties) -> int:
    """One wave: at up to 168 registers a thread, a multiprocessor holds three of 4 warps."""
    return min(tile_count, 3 * device.multiprocessors)


def _count_warps(tile: PointwiseTile, chain: StageChain) -> int:
    tile_bytes = tile.channels * tile.pixels * get_accumulator_dtype(chain.dtype).itemsize
    # A thread holds each vector and each total for each of its channels.
    return 8 if tile_bytes > 2**14 or tile.channels > 1024 else 4


def _move_broadcast_source(x: TensorView, chain: StageChain) -> tuple[TensorView, StageChain]:
    """A source that is broadcast over pixels becomes a stage's operand, which is loaded once.

    A dense view that names no buffer then takes its place.
    """
    if x.strides.h or x.strides.w or x.size.h * x.size.w == 1:
        return x, chain
    chain = StageChain((Stage("add", (x,)), *chain.stages), chain.dtype)
    return TensorView.from_buffer("", TensorLayout.make_dense(x.size, NHWC), chain.dtype), chain


def _should_use_strips(x: TensorView, chain: StageChain, device: DeviceProperties) -> bool:
    """Whether to use the pipelined loop of the strip kernel.

    For these chains, registers limit `pointwise` to one or two programs on each multiprocessor, too
    few to hide the latency of its loads.
    """
    x, chain = _move_broadcast_source(x, chain)
    tensors = (x, *chain.list_pixel_loads())
    return (
        bool(chain.reduction or chain.has_window)
        and chain.dtype.itemsize == 2
        and chain.can_run_in_loop
        and not (chain.uses_mma or chain.sums_channels)
        and x.size.h >= MIN_HEIGHT
        and math.prod(x.size) >= device.multiprocessors * _MIN_STRIP_ELEMENTS
        and all(tensor.channels_last and tensor.vector >= 4 for tensor in tensors)
    )


def _add_strips(builder: PlanBuilder, x: TensorView, chain: StageChain) -> None:
    x, chain = _move_broadcast_source(x, chain)
    weight = Filter(x.pointer, FilterDims(x.size.c, 1, 1, 1, 1), FilterDims(0, 0, 0, 0, 0))
    conv = ConvOperands("forward", x, weight, x, Axis(), Axis(), chain.dtype, False, False, chain)
    # A block of 2x2 pixels shares the loads of a pooled gradient with a stride of 2.
    is_wide = x.vector == 8 and chain.vector_count <= 4 and not chain.has_window
    columns, channels = (1, 8) if is_wide else (2, 4)
    config = StripPointwise(rows=2, columns=columns, channels=channels, stages=ASYNC_STAGES)
    config.schedule(conv, builder.device).add_to(builder, conv)


def _add_max_pool(
    builder: PlanBuilder, x: TensorView, pool: Stage, prologue: StageChain, epilogue: StageChain
) -> None:
    y = epilogue.operands[0] if epilogue.stages[0].kind == "store" else None
    assert y, "the pooled value is stored first"
    tile = _choose_tile(y, epilogue, 1024, *get_window_axes(pool))
    slots = count_pixel_tiles(y.size, tile.pixels, tile.by_image)
    prologue_args, x = prologue.make_args(x, columns=1)
    partials = builder.allocate_partials(epilogue, y.size, slots)
    epilogue_args, y = epilogue.make_args(y, partials, columns=1)
    taps = View()
    if pool.results:
        (view,) = annotate_divisibility(TensorView.from_buffer(*pool.results[0]), columns=1)
        taps = to_kernel_view(view)
    arguments = to_kernel_view(x), taps, get_frame_heights(pool), prologue_args, epilogue_args, tile
    builder.add_simple_launch(max_pool, slots * cdiv(y.size.c, tile.channels), 4, 1, *arguments)


def _choose_tile(x: TensorView, chain: StageChain, elements: int, *window: Any) -> PointwiseTile:
    elements = elements * 4 // get_accumulator_dtype(chain.dtype).itemsize
    channels = min(choose_channel_block(x.size.c), 32 if elements <= 1024 else 64)
    if chain.sums_channels:  # Such an expression has several tiles live at once.
        channels = next_power_of_two(x.size.c)
        elements = max(min(elements, _ALL_CHANNELS_ELEMENTS), channels)
    min_channels = 16 if chain.uses_mma else 1  # The smallest side of an MMA tile.
    pixels = min(elements // max(channels, min_channels), 256 if chain.has_window else 512)
    if chain.reduces_by_image and x.size.h * x.size.w <= 64:
        pixels = min(pixels, 64)
    return PointwiseTile(max(channels, min_channels), pixels, chain.reduces_by_image, *window)
