"""Plans for the kernels whose threads move down strips of blocks."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

from ...kernels.common.epilogue import View
from ...kernels.common.geometry import Axis, Dims
from ...kernels.direct.strip import (
    GradientTile,
    StripGradients,
    StripParams,
    StripTile,
    strip_fprop,
    strip_pointwise,
    strip_wgrad,
    window_dgrad_wgrad,
)
from ...kernels.direct.window import Stencil
from ..builder import PlanBuilder
from ..chain import StageChain, to_kernel_view
from ..conv_operands import ConvOperands
from ..cost import Work, estimate_occupancy
from ..device import DeviceProperties
from ..plan import Const
from ..views import (
    TensorView,
    annotate_divisibility,
    cdiv,
    count_pixel_tiles,
    get_divisibility,
    get_frame_size,
)
from .launches import THREADS, WARPS, Window, make_stencil

#: The time to fill a strip's pipeline, in rows. A program's own start and end take twice that.
_START_ROWS = 2


@dataclass(frozen=True, kw_only=True)
class Strip(Window):
    kernel: ClassVar[Any]
    has_weights: ClassVar[bool] = False
    has_weight_gradient: ClassVar[bool] = False
    rolled: int = 0
    #: The most blocks of one thread, which are adjacent along h, or in 3-D along depth. It is a
    #: run-time value.
    strip: int = 1
    #: With more than one, loads are asynchronous copies.
    stages: int = 1

    @property
    def family(self) -> str:
        return f"{super().family}-strip{self.strip}" + f"-s{self.stages}" * (self.stages > 1)

    @property
    def traits(self) -> dict[str, object]:
        return {name: value for name, value in super().traits.items() if name != "strip"}

    @property
    def reason(self) -> str:
        return "depthwise: each thread moves down a strip of blocks, and loads each row once"

    def get_epilogue(self, conv: ConvOperands) -> StageChain:
        """Without the loads that the loop makes itself."""
        return conv.epilogue.drop_input_load() if self.has_weight_gradient else conv.epilogue

    def choose_lanes(self, conv: ConvOperands) -> int:
        if not conv.y.channels_last:
            return 1
        strips = self._get_strips(conv)[0]
        per_image = strips.h * strips.w if conv.epilogue.reduces_by_image else THREADS

        def estimate_cost(lanes: int) -> float:
            """The threads, idle ones included, with a penalty for accesses under a cache line."""
            pixel_threads = THREADS // lanes
            threads = cdiv(strips.c, lanes) * lanes * cdiv(per_image, pixel_threads) * pixel_threads
            return threads * (1 + 12 / min(lanes * self.channels * conv.dtype.itemsize, 128))

        return min((4, 8, 16, 32, 64, 128), key=estimate_cost)

    def count_registers(self, conv: ConvOperands) -> float:
        """Weights and their gradients, the window, the blocks, vectors, and addresses."""
        (h, w), epilogue = self._get_stencils(conv), self.get_epilogue(conv)
        copies = self.has_weights + self.has_weight_gradient
        block = self.rows * self.columns * (max(copies, conv.depth_taps.total) + epilogue.loads / 2)
        vectors = conv.prologue.vector_count + epilogue.vector_count + 3 * bool(epilogue.reduction)
        values = copies * conv.weight.taps + sum(w.lengths) * len(h.reads) + block + vectors
        values += self._count_window_pixels(conv) * conv.prologue.loads
        if self.stages == 1:  # All of a block's loads are in flight at once.
            values += self._count_loaded_pixels(conv) * (0.5 if self.channels > 1 else 1)
        masks = 2 * self.columns * (conv.y.size.w % self.columns > 0)
        return values * self.channels * cdiv(conv.dtype.itemsize, 4) + 44 + masks

    def count_fmas(self, conv: ConvOperands) -> int:
        return super().count_fmas(conv) * conv.depth_taps.total

    def count_shared_bytes(self, conv: ConvOperands) -> int:
        stage = self._count_loaded_pixels(conv) * self.channels * conv.dtype.itemsize * THREADS
        return (self.stages - 1) * stage + 4096

    def get_occupancy(self, conv: ConvOperands, device: DeviceProperties) -> int:
        registers, shared_bytes = self.count_registers(conv), self.count_shared_bytes(conv)
        return self.adjust_occupancy(estimate_occupancy(device, WARPS, registers, shared_bytes))

    def with_extra_occupancy(
        self, extra: int, conv: ConvOperands, device: DeviceProperties
    ) -> Self:
        return replace(self, extra_occupancy=extra).schedule(conv, device)

    def count_channel_tiles(self, conv: ConvOperands) -> int:
        return cdiv(self.count_blocks(conv).c, self.choose_lanes(conv))

    def count_steps(self, conv: ConvOperands) -> int:
        strips, pixel_threads = self._get_strips(conv)[0], THREADS // self.choose_lanes(conv)
        return count_pixel_tiles(strips, pixel_threads, conv.epilogue.reduces_by_image)

    def schedule(self, conv: ConvOperands, device: DeviceProperties) -> Self:
        """A copy with the `strip` and `split_k` that balance the waves of programs best."""
        slots = device.multiprocessors * self.get_occupancy(conv, device)
        height = conv.y_frames if conv.d else self.count_blocks(conv).h
        start, tiles = _START_ROWS / self.rows, self.count_channel_tiles(conv)
        overhead, options = start + self._count_warm_up_steps(conv) / (1 if conv.d else 2), []
        for strip in {cdiv(height, 2**shift) for shift in range(height.bit_length())}:
            steps = replace(self, strip=strip).count_steps(conv)
            for split_k in {max(min(waves * slots // tiles, steps), 1) for waves in (1, 2, 4)}:
                blocks = cdiv(steps, split_k) * (strip + overhead) + 2 * start
                options.append((cdiv(tiles * split_k, slots) * blocks, split_k, strip))
        _, split_k, strip = min(options)
        return replace(self, strip=strip, split_k=split_k)

    def _get_stencils(self, conv: ConvOperands) -> tuple[Stencil, Stencil]:
        vector = 1 if conv.x.channels_last else math.gcd(conv.x.vector, self.get_source_step(conv))
        return make_stencil(conv.h, self.rows), make_stencil(conv.w, self.columns, False, vector)

    def _get_strips(self, conv: ConvOperands) -> tuple[Dims, int]:
        """The number of strips along each dimension, and the number of blocks in a strip."""
        block_counts = self.count_blocks(conv)
        length = conv.y_frames if conv.d else block_counts.h
        blocks = cdiv(length, cdiv(length, self.strip))
        return block_counts._replace(h=block_counts.h // length * cdiv(length, blocks)), blocks

    def _get_fresh_rows(self, conv: ConvOperands) -> Stencil:
        """The rows of a window that the window of the block above has not loaded."""
        h, shift = make_stencil(conv.h, self.rows), self.rows * conv.h.stride // conv.h.phases
        shared = () if conv.d else tuple(row - shift for row in h.reads[shift:])
        return replace(h, reads=h.reads[len(shared) :]) if shared == h.reads[: len(shared)] else h

    def _count_warm_up_steps(self, conv: ConvOperands) -> int:
        if conv.d:
            return conv.d.taps - 1
        fresh = len(self._get_fresh_rows(conv).reads)
        return cdiv(len(make_stencil(conv.h, self.rows).reads) - fresh, fresh)

    def _count_window_pixels(self, conv: ConvOperands) -> int:
        """The source pixels that a thread loads for one block."""
        return len(self._get_fresh_rows(conv).reads) * sum(self._get_stencils(conv)[1].lengths)

    def _count_loaded_pixels(self, conv: ConvOperands) -> int:
        """The pixels of all operands that a thread loads for one block."""
        others = self.has_weight_gradient + self.get_epilogue(conv).loads
        source = self._count_window_pixels(conv) * (1 + conv.prologue.loads)
        return source + self.rows * self.columns * others

    def _count_strip_work(self, conv: ConvOperands, device: DeviceProperties) -> Work:
        program_steps = cdiv(self.count_steps(conv), self.split_k)
        blocks = self._get_strips(conv)[1]
        (h, w), fresh = self._get_stencils(conv), self._get_fresh_rows(conv)
        outputs, loaded = self.rows * self.columns, self._count_loaded_pixels(conv)
        # Of a thread, for one block.
        accesses = loaded * len(w.reads) / sum(w.lengths) + outputs * bool(conv.epilogue)
        moves = max(len(h.reads) - 2 * len(fresh.reads), 0) * sum(w.lengths)
        values = loaded + moves + self._count_window_pixels(conv) * conv.prologue.instruction_count
        loading = values * self.channels + 3 * accesses + 50
        copies = self.has_weights + self.has_weight_gradient
        arithmetic = outputs * self.channels * conv.epilogue.instruction_count
        arithmetic += copies * self.count_fmas(conv)
        steps = blocks + self._count_warm_up_steps(conv)
        instructions = program_steps * (
            steps * loading + (steps if conv.d else blocks) * arithmetic + 150
        )
        run_bytes = self.choose_lanes(conv) * self.channels * conv.dtype.itemsize
        lines = self.count_cache_lines(conv) * (cdiv(128, run_bytes) if self.channels > 1 else 1)
        return Work.from_counts(
            device,
            self.count_channel_tiles(conv) * self.split_k,
            self.get_occupancy(conv, device),
            instructions=WARPS * instructions,
            dependent_instructions=instructions,
            cache_lines=WARPS * program_steps * steps * accesses * lines,
            window_starts=program_steps,
            window_steps=program_steps * steps / self.stages**2,
            thread_sums=conv.weight.taps * (3 + self.channels) / 4 * self.has_weight_gradient,
        )

    def add_to(self, builder: PlanBuilder, conv: ConvOperands) -> None:
        if not self.computes_both_gradients:
            x, y = builder.apply_prologue(conv.x), builder.apply_prologue(conv.y)
            conv = conv._replace(x=x, y=y, prologues=())
        params, chains, tile = self._get_arguments(builder, conv)
        source, grads = conv.x.pointer if conv.x.pointer.buffer else None, None
        if self.has_weight_gradient:
            grads, gradient_tile = self._get_gradients(builder, conv, tile)
            tile = replace(tile, gradient=gradient_tile)
        weights = conv.weight.pointer if self.has_weights else None
        arguments = source, weights, grads, params, chains, tile
        programs = self.count_channel_tiles(conv) * self.split_k
        work = partial(self._count_strip_work, conv, builder.device)
        occupancy = self.get_occupancy(conv, builder.device)
        builder.add_launch(self.kernel, programs, WARPS, 1, arguments, work, occupancy)

    def _get_arguments(self, builder: PlanBuilder, conv: ConvOperands) -> tuple[Any, ...]:
        """The parameters, both chains, and the tile."""
        steps, (strips, blocks) = self.count_steps(conv), self._get_strips(conv)
        shift, by_image = self.get_source_step(conv), conv.epilogue.reduces_by_image
        prologue, source = conv.prologue.make_args(
            conv.x, (), _get_view, channels=self.channels, columns=shift
        )
        h = make_stencil(conv.h, self.rows)
        w = make_stencil(conv.w, self.columns, False, get_divisibility(source.size.w))
        if (strips.w * self.columns, strips.w * shift) == (conv.y.size.w, conv.x.size.w):
            w = replace(w, interior=shift)
        sums = builder.allocate_partials(
            conv.epilogue, conv.y.size, steps if by_image else self.split_k
        )
        chain, columns = self.get_epilogue(conv), 1 if sums or self.channels > 1 else self.columns
        epilogue, y = chain.make_args(
            conv.y, sums, _get_view, channels=self.channels, columns=columns
        )
        w_strides = conv.weight.specialize_tap_strides() if self.has_weights else None
        source_size = get_frame_size(source.size, conv.x_frames)
        layouts = source_size, _fix_pixel_stride(source), w_strides, conv.depth_sizes
        warm_up_steps = self._count_warm_up_steps(conv)
        has_async_operands = self.stages > 1 and chain.list_pixel_loads()
        tile = StripTile(
            THREADS,
            self.choose_lanes(conv),
            self.channels,
            self.stages,
            h,
            w,
            self._get_fresh_rows(conv),
            warm_up_steps,
            branches=warm_up_steps > 0 and not (conv.d or has_async_operands),
            run=get_divisibility(y.size.w),
            by_image=by_image,
            reverse=self.has_weights and conv.runs_in_reverse,
            d=conv.d,
        )
        params = StripParams(steps, self.split_k, blocks, strips, *layouts)
        return params, (prologue, epilogue), tile

    def _get_gradients(
        self, builder: PlanBuilder, conv: ConvOperands, tile: StripTile
    ) -> tuple[StripGradients, GradientTile]:
        own: tuple[tuple[int, ...], ...] = ((), ())
        if conv.wgrad:
            (_, _, rows, columns), size = self.count_blocks(conv), conv.x.size
            pixels = _get_own_pixels(tile.h, rows, size.h), _get_own_pixels(tile.w, columns, size.w)
            dw, db = builder.allocate_gradient_partials(conv, self.split_k, all(pixels))
            tensor, own = conv.input, pixels if db else own
        else:
            tensor, db = conv.y, None
            dw = builder.allocate_weight_partials(conv.weight, self.split_k)
        (tensor,) = annotate_divisibility(tensor, channels=self.channels, columns=self.columns)
        layout = get_frame_size(tensor.size, conv.y_frames), _fix_pixel_stride(tensor)
        grads = StripGradients(
            tensor.pointer, dw.pointer, db, *layout, dw.strides, math.prod(dw.size)
        )
        w = make_stencil(Axis(), self.columns, False, get_divisibility(tensor.size.w))
        w = replace(w, interior=self.columns * bool(tile.w.interior))
        return grads, GradientTile(make_stencil(Axis(), self.rows), w, *own)


class StripFprop(Strip):
    kernel, has_weights = strip_fprop, True


class StripWgrad(Strip):
    kernel, has_weight_gradient = strip_wgrad, True


class StripBackward(Strip):
    kernel = window_dgrad_wgrad
    has_weights = has_weight_gradient = computes_both_gradients = True

    @property
    def family(self) -> str:
        return f"both-{super().family}"

    @property
    def reason(self) -> str:
        return "depthwise: both gradients from one read of the output gradient"


class StripPointwise(Strip):
    """For a `ConvOperands` with one tap. If `x` names no buffer, the chain starts from zero."""

    kernel = strip_pointwise

    def _get_arguments(self, builder: PlanBuilder, conv: ConvOperands) -> tuple[Any, ...]:
        params, (prologue, epilogue), tile = super()._get_arguments(builder, conv)
        stages = list(epilogue.stages or ())
        for index, (op, *_, frame_heights) in enumerate(stages):
            if frame_heights and frame_heights[0] % self.rows:
                continue  # A block may span two frames.
            if op.kind == "unpool" and (op.h.stride, op.w.stride) == (self.rows, self.columns):
                stages[index] = stages[index]._replace(op=replace(op, is_aligned=True))
        return params, (prologue, epilogue._replace(stages=tuple(stages) or None)), tile


def drop_prologue(conv: ConvOperands) -> ConvOperands:
    """Only the kernel for both gradients runs a prologue. Others leave it to a `pack` launch."""
    return conv._replace(prologues=()) if conv.prologues and not conv.wgrad else conv


def _fix_pixel_stride(tensor: TensorView) -> Dims:
    """The strides, with a constant pixel stride so that a row's accesses share a base address."""
    strides = tensor.strides
    return strides._replace(w=Const(strides.w)) if tensor.channels_last else strides


def _get_view(tensor: TensorView) -> View:
    return to_kernel_view(tensor._replace(strides=_fix_pixel_stride(tensor)))


def _get_own_pixels(s: Stencil, blocks: int, size: int) -> tuple[int, ...]:
    """Indices of the window's pixels that partition dy among the blocks, or () if none do."""
    shift = s.outputs * s.axis.stride // s.axis.phases
    loaded = [start + i for start, n in zip(s.reads, s.lengths, strict=True) for i in range(n)]
    if blocks * shift < size or not all(pixel in loaded for pixel in range(shift)):
        return ()
    return tuple(map(loaded.index, range(shift)))
