"""Plans for the sliding-window kernels."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch

from ...kernels.common.geometry import Axis, Dims, FilterDims
from ...kernels.direct.window import Stencil
from ...kernels.direct.window_fprop import WindowParams, WindowTile, window_fprop
from ...kernels.direct.window_wgrad import WindowWgradParams, WindowWgradTile, window_wgrad
from ..axes import count_taps_per_phase
from ..builder import PlanBuilder, list_split_counts
from ..conv_operands import ConvOperands
from ..cost import Work, estimate_occupancy
from ..device import DeviceProperties
from ..plan import Config, Const, specialize_one
from ..views import (
    Filter,
    TensorView,
    annotate_divisibility,
    cdiv,
    count_pixel_tiles,
    get_divisibility,
    get_frame_size,
    next_power_of_two,
)

WARPS = 4
THREADS = 32 * WARPS


@lru_cache(maxsize=4096)
def make_stencil(axis: Axis, outputs: int, rolled: bool = False, vector: int = 1) -> Stencil:
    if rolled:  # `get_origin` adds the tap's offset.
        read = {(output, 0): output * axis.stride for output in range(outputs)}
    else:  # The source pixel of each (output, tap) that has one.
        read = {}
        for output, tap in itertools.product(range(outputs), range(axis.taps)):
            position = output * axis.stride + tap * axis.dilation + axis.offset
            if position % axis.phases == 0:
                read[output, tap] = position // axis.phases
    loads = []
    for _, group in itertools.groupby(sorted(set(read.values())), lambda at: at // vector):
        first, *rest = group
        # The shortest aligned run that holds them all.
        length = 1 << (first ^ max(rest, default=first)).bit_length()
        loads.append((first // length * length, length))
    pixels = (start + i for start, length in loads for i in range(length))
    loaded = {pixel: index for index, pixel in enumerate(pixels)}
    taps = 1 if rolled else axis.taps
    uses = tuple(
        loaded[read[key]] if key in read else -1
        for key in itertools.product(range(outputs), range(taps))
    )
    starts, lengths = (tuple(load[i] for load in loads) for i in range(2))
    return Stencil(axis, outputs, rolled, taps, axis.taps // taps, starts, lengths, uses)


def _limit_rolled_steps(s: Stencil, size: int) -> Stencil:
    """`s` with its loop limited to the taps that can read inside a source of `size` pixels."""
    if s.rolled and s.axis.dilation < 0 and s.outputs == 1:
        return replace(s, steps=min(count_taps_per_phase(s.axis), next_power_of_two(size)))
    return s


def is_rolled(axis: Axis, requested: bool) -> bool:
    return requested and axis.taps * axis.phases > 1


@dataclass(frozen=True, kw_only=True)
class Window(Config):
    algorithm = "direct"
    #: A thread's block of outputs.
    rows: int
    columns: int
    channels: int
    #: How many axes, rows first, have their taps in a run-time loop.
    rolled: int

    @property
    def family(self) -> str:
        return f"window-{self.rows}x{self.columns}x{self.channels}" + "-rolled" * self.rolled

    @property
    def traits(self) -> dict[str, object]:
        traits = super().traits
        return {"tile": tuple(map(traits.pop, ("rows", "columns", "channels"))), **traits}

    def count_blocks(self, conv: ConvOperands) -> Dims:
        n, c, h, w = conv.y_frame_size
        rows = conv.y_frames * cdiv(h, self.rows)
        return Dims(n, c // self.channels, rows, cdiv(w, self.columns))

    def choose_lanes(self, conv: ConvOperands) -> int:
        """The number of adjacent threads with distinct channels, when summing over pixels."""
        if not conv.y.channels_last:
            return 1
        count = conv.y.size.c // self.channels
        return min((16, 8, 4), key=lambda lanes: cdiv(count, lanes) * (lanes + 1))

    def get_source_step(self, conv: ConvOperands) -> int:
        """The distance between adjacent blocks' windows, which limits the vector width."""
        return 1 if self.rolled == 2 else self.columns * conv.w.stride // conv.w.phases

    def get_source(self, conv: ConvOperands, x: TensorView) -> tuple[TensorView, Stencil, Stencil]:
        (x,) = annotate_divisibility(x, channels=self.channels, columns=self.get_source_step(conv))
        size = get_frame_size(x.size, conv.x_frames, specialize_one(conv.weight.size.source))
        x = x._replace(size=size)
        h = make_stencil(conv.h, self.rows, is_rolled(conv.h, self.rolled > 0))
        vector = get_divisibility(x.size.w)
        w = make_stencil(conv.w, self.columns, is_rolled(conv.w, self.rolled > 1), vector)
        if self.rolled:
            h, w = _limit_rolled_steps(h, x.size.h), _limit_rolled_steps(w, x.size.w)
        return x, h, w

    def count_live_values(self, conv: ConvOperands) -> float:
        """A thread's live values, in registers: accumulators, taps and the loaded window."""
        _, h, w = self.get_source(conv, conv.x)
        window = len(h.reads) * sum(w.lengths) * min(conv.dtype.itemsize / 4, 1)
        values = self.rows * self.columns + h.taps * w.taps + window
        return values * self.channels * cdiv(conv.dtype.itemsize, 4)

    def get_occupancy(self, conv: ConvOperands, device: DeviceProperties) -> int:
        return estimate_occupancy(device, WARPS, self.count_live_values(conv) * 0.7 + 32)

    def count_fmas(self, conv: ConvOperands) -> int:
        _, h, w = self.get_source(conv, conv.x)
        return math.prod(sum(use >= 0 for use in s.uses) for s in (h, w)) * self.channels

    def count_cache_lines(self, conv: ConvOperands) -> float:
        """Cache lines that one load of a warp touches."""
        if conv.x.channels_last:
            return cdiv(32 * self.channels * conv.dtype.itemsize, 128)
        pitch = self.columns * conv.w.stride / conv.w.phases * conv.dtype.itemsize
        return min(pitch / 4 + 32 / self.count_blocks(conv).w, 32)

    def _count_window_work(
        self, conv: ConvOperands, device: DeviceProperties, programs: int, steps: int, runs: int
    ) -> Work:
        """Besides the source and the weights, a thread makes `runs` accesses in its `steps`."""
        _, h, w = self.get_source(conv, conv.x)
        is_wgrad, taps = conv.pass_ == "weight_grad", h.taps * w.taps
        weights = 0 if is_wgrad else taps
        accesses = steps * len(h.reads) * len(w.reads) + runs
        unpacked = (len(h.reads) * sum(w.lengths) + weights) * self.channels
        arithmetic = steps * (self.count_fmas(conv) + unpacked + 2 * weights + 30) + 120
        return Work.from_counts(
            device,
            programs,
            self.get_occupancy(conv, device),
            instructions=4 * (arithmetic + 4 * accesses),
            cache_lines=4 * (accesses * self.count_cache_lines(conv) + steps * weights),
            window_starts=1,
            window_steps=steps,
            thread_sums=taps * (3 + self.channels) / 4 * is_wgrad,
        )


class WindowFprop(Window):
    @property
    def reason(self) -> str:
        return "few input channels a group: each thread keeps a window of the input in registers"

    def count_live_values(self, conv: ConvOperands) -> float:
        """In the epilogue, each operand and a reduction take as many as the accumulators."""
        sums = self.rows * self.columns * self.channels * cdiv(conv.dtype.itemsize, 4)
        copies = 1 + conv.epilogue.loads + bool(conv.epilogue.reduction)
        return max(super().count_live_values(conv), sums * copies)

    def add_to(self, builder: PlanBuilder, conv: ConvOperands) -> None:
        x, h, w = self.get_source(conv, builder.apply_prologue(conv.x))
        weight, dense = conv.weight, not conv.d and self._can_read_dense_weights(conv.weight)
        if self.channels > 1 and not dense:
            weight = _make_channels_adjacent(builder, conv.weight, conv.dtype)
        block_counts, size, epilogue = self.count_blocks(conv), conv.weight.size, conv.epilogue
        lanes = self.choose_lanes(conv) if epilogue.reduction else None
        by_image = epilogue.reduces_by_image
        programs, partials = cdiv(math.prod(block_counts), THREADS), []
        if lanes:
            slots = count_pixel_tiles(block_counts, THREADS // lanes, by_image)
            programs = slots * cdiv(block_counts.c, lanes)
            partials = builder.allocate_partials(epilogue, conv.y.size, slots)
        columns = self.columns if self.channels == 1 and not lanes else 1
        chain, out = epilogue.make_args(conv.y, partials, channels=self.channels, columns=columns)
        run = get_divisibility(out.size.w)
        is_vectorized = weight.strides.group == 1 and self.channels > 1
        strides = weight.annotate_strides() if is_vectorized else weight.specialize_tap_strides()
        depth = conv.depth_sizes, max(conv.depth_taps.max, 1) if conv.d else Const(1)
        params = WindowParams(
            block_counts, specialize_one(size.out), x.size, x.strides, strides, *depth
        )
        last = conv.y.channels_last
        tile = WindowTile(THREADS, last, self.channels, h, w, run, lanes, by_image, dense, conv.d)
        steps = size.source * params.depth_steps * h.steps * w.steps
        stores = self.rows * self.columns // run
        work = partial(self._count_window_work, conv, builder.device, programs, steps, stores)
        arguments = (x.pointer, weight.pointer, params, chain, tile)
        builder.add_launch(window_fprop, programs, WARPS, 1, arguments, work)

    def _can_read_dense_weights(self, weight: Filter) -> bool:
        """This saves a launch to transpose `weight`. Past 9 taps its loads coalesce badly."""
        (_, _, _, h, w), s = weight.size, weight.strides
        dense = (s.group, s.h, s.w) == (h * w, w * (h > 1), w > 1)
        aligned = weight.pointer.alignment >= min(self.channels * weight.pointer.dtype.itemsize, 16)
        return self.channels > 1 and not self.rolled and 1 < h * w <= 9 and dense and aligned


def _make_channels_adjacent(builder: PlanBuilder, weight: Filter, dtype: torch.dtype) -> Filter:
    """A depthwise weight, laid out for threads that take several channels at once."""
    if weight.strides.group == 1 and weight.pointer.dtype == dtype:
        return weight
    size, s = weight.size, weight.strides
    as_sources = FilterDims(1, 1, size.group, size.h, size.w), FilterDims(0, 0, s.group, s.h, s.w)
    copy = builder.copy_weight(Filter(weight.pointer, *as_sources), dtype)
    return Filter(copy.pointer, size, s._replace(group=1, h=copy.strides.h, w=copy.strides.w))


class WindowWgrad(Window):
    @property
    def reason(self) -> str:
        return "few weights a channel: each thread keeps an accumulator for every tap"

    def count_live_values(self, conv: ConvOperands) -> float:
        """The loop issues all loads before it unpacks any, so a 2-byte load holds a register."""
        _, h, w = self.get_source(conv, conv.x)
        halves = sum(length * self.channels * conv.dtype.itemsize < 4 for length in w.lengths)
        return super().count_live_values(conv) + len(h.reads) * halves

    def count_tiles(self, conv: ConvOperands) -> int:
        _, h, w = self.get_source(conv, conv.x)
        rolled = conv.weight.size.source * conv.weight.taps // (h.taps * w.taps)
        return rolled * cdiv(conv.y.size.c, self.choose_lanes(conv) * self.channels)

    def list_splits(self, conv: ConvOperands, device: DeviceProperties) -> list[int]:
        work = self.count_tiles(conv), self.get_occupancy(conv, device), self.count_steps(conv)
        return list_split_counts(conv.weight, device, *work)

    def count_steps(self, conv: ConvOperands) -> int:
        n, _, h, w = self.count_blocks(conv)
        return cdiv(n * h * w, THREADS // self.choose_lanes(conv))

    def add_to(self, builder: PlanBuilder, conv: ConvOperands) -> None:
        x, h, w = self.get_source(conv, builder.apply_prologue(conv.x))
        (dy,) = annotate_divisibility(
            builder.apply_prologue(conv.y), channels=self.channels, columns=self.columns
        )
        dw = builder.allocate_weight_partials(conv.weight, self.split_k)
        size, steps = conv.weight.size, cdiv(self.count_steps(conv), self.split_k)
        params = WindowWgradParams(
            steps,
            get_frame_size(self.count_blocks(conv), conv.y_frames),
            specialize_one(size.out),
            x.size,
            x.strides,
            get_frame_size(dy.size, conv.y_frames),
            dy.strides,
            dw.strides,
            math.prod(size),
            conv.depth_sizes,
        )
        dy_h = make_stencil(Axis(), self.rows, False)
        dy_w = make_stencil(Axis(), self.columns, False, get_divisibility(dy.size.w))
        lanes, programs = self.choose_lanes(conv), self.count_tiles(conv) * self.split_k
        tile = WindowWgradTile(THREADS, lanes, self.channels, h, w, dy_h, dy_w, conv.d)
        dy_loads = steps * self.rows * len(dy_w.reads)
        work = partial(self._count_window_work, conv, builder.device, programs, steps, dy_loads)
        arguments = (x.pointer, dy.pointer, dw.pointer, params, tile)
        builder.add_launch(window_wgrad, programs, WARPS, 1, arguments, work)
