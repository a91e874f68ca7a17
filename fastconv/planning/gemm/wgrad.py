"""Plans for the `gemm_wgrad` kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

from ...kernels.common.geometry import Axis, Dims
from ...kernels.gemm.boxes import Box
from ...kernels.gemm.wgrad import BoxSides, WgradParams, WgradTile, gemm_wgrad
from ..axes import reads_padding
from ..builder import PlanBuilder
from ..conv_operands import ConvOperands
from ..cost import Work
from ..device import DeviceProperties
from ..plan import Const, Descriptor, Pointer, annotate_factor, specialize_one
from ..views import (
    TensorView,
    annotate_divisibility,
    cdiv,
    count_pixel_tiles,
    get_divisibility,
    get_frame_size,
    inherit_divisibility,
    merge_pixels,
)
from . import common
from .common import GemmConfig
from .descriptors import make_box_descriptor, make_line_descriptor
from .source import get_source


class WgradGemm:
    """A weight gradient as a GEMM, with its operands in the layouts that the kernel reads."""

    def __init__(
        self,
        conv: ConvOperands,
        merged: int,
        x_unpacked: bool,
        y_unpacked: bool,
        s2d: bool,
        tma: bool,
    ) -> None:
        self.groups, self.tma = conv.weight.size.group // merged, tma
        self.source = get_source(conv, conv.w, self.groups, x_unpacked, s2d)
        self.x, self.d, self.h, self.w = self.source.x, conv.d, conv.h, self.source.w
        self.dy = common.get_operand_layout(conv, conv.y, self.groups, y_unpacked)
        #: The channels of a merged group, padding included: of dy, and of `x`.
        self.rows, self.width = self.dy.size.c // self.groups, self.x.size.c // self.groups
        self.x_frame_size = get_frame_size(self.x.size, conv.x_frames)
        self.dy_frame_size = get_frame_size(self.dy.size, conv.y_frames)
        #: For one depth tap, each of which is a GEMM of its own.
        self.taps = self.h.taps * self.w.taps
        #: N. With TMA, each tap is a GEMM of its own.
        self.columns = self.width if tma else self.width * self.taps
        self.channels_last = self.x.channels_last and self.dy.channels_last
        self.pointwise = (
            not self.d and self.h is self.w is Axis() and self.x.size[2:] == self.dy.size[2:]
        )

    @cached_property
    def layouts(self) -> list[TensorView]:
        """`x` and dy, with their pixel axes merged as the kernel iterates over them."""
        if self.source.unshuffles and not self.d:
            return [self.x, *merge_pixels(self.dy)]
        if not self.pointwise:
            return [self.x, self.dy]
        if self.tma:
            return common.to_lines(self.x, self.dy)
        return [*merge_pixels(self.x), *merge_pixels(self.dy)]

    @property
    def reads_padding(self) -> bool:
        x, dy = self.x_frame_size, self.dy_frame_size
        columns = dy.w * self.source.unshuffle.stride
        return reads_padding(self.h, dy.h, x.h) or reads_padding(self.w, columns, x.w)


_get_gemm = lru_cache(maxsize=32)(WgradGemm)


@dataclass(frozen=True, kw_only=True)
class GemmWgrad(GemmConfig):
    merged: int
    x_unpacked: bool
    y_unpacked: bool
    s2d: bool = False
    box: Box | None = None
    tma: bool = False
    #: Taps that one program accumulates. 3 share a load of dy, and 9 share 3 loads of each operand.
    taps: int = 1

    @property
    def shifts(self) -> tuple[int, int]:
        """The loads of a step: of `x`, and of dy."""
        return min(self.taps, 3), cdiv(self.taps, 3)

    @property
    def shifts_dy(self) -> bool:
        """Whether K runs over the rows of `x`, with dy loaded at several vertical offsets."""
        return self.shifts[1] > 1

    @property
    def prefers_swap(self) -> bool:
        """Whether only the transposed MMA has the 64 rows that Hopper's asynchronous MMA needs."""
        return self.tile.block_m < 64 <= self.tile.block_n

    @property
    def family(self) -> str:
        packed = "x" * (not self.x_unpacked) + "y" * (not self.y_unpacked)
        return f"gemm-{self.tile}" + "".join(
            (
                f"-merge{self.merged}" * (self.merged > 1),
                f"-packed_{packed}" * bool(packed) + "-s2d" * self.s2d,
                common.format_box(self.box, self.tma),
                f"-taps{self.taps}" * (self.taps > 1),
            )
        )

    @property
    def reason(self) -> str:
        return "implicit GEMM over pixels" + "".join(
            (
                ", operands read in place" * (self.x_unpacked and self.y_unpacked),
                ", the input in whole rows" * self.s2d,
                ", by TMA" * self.tma,
                f", {self.merged} narrow groups to a tile" * (self.merged > 1),
                ", split-K to fill the device" * (self.split_k > 1),
            )
        )

    def get_gemm(self, conv: ConvOperands) -> WgradGemm:
        return _get_gemm(conv, self.merged, self.x_unpacked, self.y_unpacked, self.s2d, self.tma)

    def add_to(self, builder: PlanBuilder, conv: ConvOperands) -> None:
        block_m, block_n, warps, stages = self.tile
        gemm, size, block_k = self.get_gemm(conv), conv.weight.size, common.get_max_block_k(conv)
        packed_dy = common.prepare_operand(builder, conv.y, gemm.groups, self.y_unpacked, conv.tf32)
        packed_x = common.prepare_operand(builder, conv.x, gemm.groups, self.x_unpacked, conv.tf32)
        dw = builder.allocate_weight_partials(conv.weight, self.split_k)
        (x, dy), (_, _, s2d, unshuffle) = gemm.layouts, gemm.source
        if gemm.pointwise:
            (x,) = annotate_divisibility(x, channels=gemm.width)
            positions = x.size
        else:
            x, positions = gemm.source.get_iteration_layout(gemm.dy_frame_size, gemm.width)
        x, dy = TensorView(packed_x.pointer, *x[1:]), TensorView(packed_dy.pointer, *dy[1:])
        (dy,) = annotate_divisibility(dy, channels=gemm.rows, columns=self.box.w if self.box else 0)
        # Stores can be vectorized only if the tile's columns are the weight's own input channels.
        is_vectorized = (
            not s2d and (self.merged == 1 or self.tma) and dw.find_contiguous_dim()[1] > 1
        )
        strides = dw.annotate_strides() if is_vectorized else dw.strides
        steps, side = self.count_steps(conv), int if self.has_run_time_box(conv) else Const
        width = annotate_factor(gemm.width, common.get_max_vector(conv.dtype))
        params = WgradParams(
            steps // conv.y_frames,
            None if conv.d else cdiv(steps, self.split_k),
            BoxSides(*map(side, vars(self.box).values())) if self.box else None,
            None if self.box else positions,
            specialize_one(gemm.groups),
            get_frame_size(x.size, conv.x_frames, width),
            x.strides,
            get_frame_size(dy.size, conv.y_frames, inherit_divisibility(gemm.rows, dy.size.c)),
            dy.strides,
            size.out,
            inherit_divisibility(size.source, strides.out),
            strides,
            inherit_divisibility(math.prod(size), strides.out),
            conv.depth_sizes,
            self.split_k if conv.d else None,
        )
        # A reshaped tile of `x` must not be the left operand: see `MmaConfig`.
        is_reshaped = unshuffle.stride > 1 or (self.tma and not (self.shifts_dy or gemm.pointwise))
        swap = self.prefers_swap and not is_reshaped
        mma = common.make_mma_config(conv, swap, self.y_unpacked, self.x_unpacked)
        box, axes = self.box if self.tma else None, (conv.d, gemm.h, gemm.w, gemm.reads_padding)
        chunk_steps = math.gcd(params.steps, 8) if conv.d and self.shifts_dy else 1
        blocks = block_m, block_n, block_k, *self.shifts, chunk_steps
        tile = WgradTile(*blocks, *axes, self.merged, s2d, unshuffle, box, mma)
        operands: tuple[Pointer | Descriptor, ...] = (x.pointer, dy.pointer)
        if box:
            boxes = make_box_descriptor(x, box, block_n, conv.x_frames, gemm.h, gemm.w)
            operands = boxes, make_line_descriptor(dy, box, block_m, conv.y_frames)
            if conv.int64_index:  # The descriptors hold these strides, so the kernel stays 32-bit.
                unused = Dims(0, 0, 0, 0)
                params = params._replace(
                    x_strides=unused._replace(w=x.strides.w), dy_strides=unused
                )
        programs = self.count_tiles(conv) * conv.depth_taps.total * self.split_k
        occupancy = self.get_occupancy(conv, builder.device)

        def count_work() -> Work:
            vectors = (None if box else max(map(get_divisibility, t.strides)) for t in (dy, x))
            x_shifts, dy_shifts = self.shifts
            sides = list(zip((block_m * dy_shifts, block_n * x_shifts), vectors, strict=True))
            counts = common.count_mainloop_work(
                conv, cdiv(steps, self.split_k), block_k, stages, sides, unshuffle
            )
            counts |= {"partial_sums": block_m * block_n * self.taps, "gemm_starts": 1}
            is_wide = min(size.out, size.source) >= 64 and conv.dtype.itemsize == 2
            is_channels_last = conv.x.channels_last and conv.y.channels_last
            if builder.device.capability == 90 and is_channels_last and is_wide:
                counts |= self._count_hopper_stalls(conv, cdiv(steps, self.split_k))
            return Work.from_counts(
                builder.device, self.count_active_tiles(conv) * self.split_k, occupancy, **counts
            )

        arguments = (*operands, dw.pointer, params, tile)
        builder.add_launch(gemm_wgrad, programs, warps, stages, arguments, count_work, occupancy)

    def _count_hopper_stalls(self, conv: ConvOperands, steps: int) -> dict[str, float]:
        """What else limits a wide 16-bit mainloop in channels_last, as timings on an H200 show."""
        block_m, block_n, warps, stages = self.tile
        gemm, block_k = self.get_gemm(conv), common.get_max_block_k(conv)
        # Each MMA of 64 rows reads both of its operands from shared memory again.
        operands = self.taps * cdiv(block_m, 64) * (min(block_m, 64) + block_n)
        per_step: dict[str, float] = {
            "shared_bytes": operands * block_k * 2 + self.count_stage_bytes(conv),
            "shallow_steps": stages < 4 and block_m * block_n * self.taps <= 128 * 128,
        }
        if not (self.tma or (gemm.pointwise and type(gemm.layouts[0].size.w) is Const)):
            # The pixels of `x` are not evenly spaced, so each load computes its own address.
            per_step["dependent_instructions"] = 60 * block_n * block_k / (8 * 32 * warps)
        return {name: steps * count for name, count in per_step.items()}

    def has_run_time_box(self, conv: ConvOperands) -> bool:
        """Loads along channels do not depend on the box's shape, so one kernel serves all shapes.

        An unpacked stem has so many loads that their addresses must be mostly constants.
        """
        return not (self.tma or self.s2d) and self.get_gemm(conv).channels_last

    def count_steps(self, conv: ConvOperands) -> int:
        """Of all frames."""
        size = get_frame_size(self.get_gemm(conv).layouts[1].size, conv.y_frames)
        if self.shifts_dy:
            size = size._replace(h=self.get_gemm(conv).x_frame_size.h)
        if self.box:
            return conv.y_frames * common.count_boxes(size, self.box)
        return conv.y_frames * count_pixel_tiles(size, common.get_max_block_k(conv), False)

    def count_active_tiles(self, conv: ConvOperands) -> int:
        """The tiles of the depth taps that read in bounds. The others only store zeros."""
        return self.count_tiles(conv) * max(conv.depth_taps.used, 1)

    def count_tiles(self, conv: ConvOperands) -> int:
        """For one depth tap and one split."""
        gemm = self.get_gemm(conv)
        gemm_count = gemm.groups * (gemm.taps // self.taps if self.tma else 1)
        return (
            cdiv(gemm.rows, self.tile.block_m) * cdiv(gemm.columns, self.tile.block_n) * gemm_count
        )

    def count_stage_bytes(self, conv: ConvOperands) -> int:
        x_shifts, dy_shifts = self.shifts
        loaded = self.get_gemm(conv).source.unshuffle.count_loaded(self.tile.block_n * x_shifts)
        sides = self.tile.block_m * dy_shifts + loaded
        return sides * common.get_max_block_k(conv) * conv.dtype.itemsize

    def get_occupancy(self, conv: ConvOperands, device: DeviceProperties) -> int:
        block_m, block_n, warps, stages = self.tile
        # With fewer than 4 warps the MMAs are synchronous, and one stage is held in registers.
        shared = (stages - (warps < 4)) * self.count_stage_bytes(conv)
        accumulators = block_m * block_n * self.taps
        return self.adjust_occupancy(
            common.estimate_gemm_occupancy(device, conv, accumulators, warps, shared)
        )
