"""Plans for the `gemm_fprop` kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...kernels.common import epilogue as kernel
from ...kernels.common.geometry import Dims
from ...kernels.common.nonfinite_fallback import FallbackArgs
from ...kernels.gemm.boxes import Box
from ...kernels.gemm.fprop import FpropParams, FpropTile, gemm_fprop
from ...kernels.gemm.transforms import Fold
from ...problem import NHWC, Stage
from ..builder import PlanBuilder
from ..chain import EMPTY_CHAIN_ARGS, StageChain
from ..conv_operands import ConvOperands, make_fallback_args
from ..cost import Work
from ..device import DeviceProperties
from ..plan import Const, Descriptor, annotate_factor, specialize_one
from ..pointwise import add_pointwise
from ..views import (
    Filter,
    TensorView,
    annotate_divisibility,
    cdiv,
    count_pixel_tiles,
    get_accumulator_dtype,
    get_divisibility,
    get_frame_size,
    inherit_divisibility,
    merge_pixels,
)
from . import common
from .common import GemmConfig
from .descriptors import (
    get_box_view,
    get_tile_view,
    is_pixel_matrix,
    make_box_descriptor,
    make_descriptor,
)
from .mapping import ImplicitGemm, get_implicit_gemm
from .weights import prepare_weights


@dataclass(frozen=True, kw_only=True)
class GemmFprop(GemmConfig):
    merged: int
    fold: Fold
    unpacked: bool
    joined: int
    box: Box | None = None
    persistent: bool = False
    #: Pixels are the MMA's rows: for few channels, and to store channels_last without a transpose.
    swap: bool = False
    zero_workspace: bool = False
    s2d: bool = False
    clipped: tuple[bool, bool] = (False, False)
    #: If above 1, the output is stored by TMA in that many slices of a tile.
    slices: int = 1
    early: bool = False
    #: Whether the epilogue loads and stores its tensors by TMA.
    tma_epilogue: bool = False
    #: Whether a tile has half as many rows again, in a second accumulator.
    has_extra_rows: bool = False

    @property
    def row_blocks(self) -> tuple[int, ...]:
        """The rows of each accumulator."""
        return (self.tile.block_m, self.tile.block_m // 2)[: 1 + self.has_extra_rows]

    @property
    def block_m(self) -> int:
        return self.tile.block_m * (2 + self.has_extra_rows) // 2

    @property
    def family(self) -> str:
        return f"gemm-{self.tile}" + "".join(
            (
                f"-extra{self.tile.block_m // 2}" * self.has_extra_rows,
                f"-merge{self.merged}" * (self.merged > 1),
                f"-fold{self.fold.h}x{self.fold.w}" * (self.fold != Fold()),
                "-clip_h" * self.clipped[0] + "-clip_w" * self.clipped[1],
                "-joined" * (self.joined > 1),
                "-packed" * (not self.unpacked) + "-s2d" * self.s2d,
                common.format_box(self.box),
                "-persistent" * self.persistent,
                f"-store{self.slices}" * (self.slices > 1),
                "-early" * self.early,
                "-tma_epilogue" * self.tma_epilogue,
                "-swap" * self.swap,
                "-lean" * self.zero_workspace,
            )
        )

    @property
    def reason(self) -> str:
        return "implicit GEMM" + "".join(
            (
                ", input read in place" if self.unpacked else " on a channels-last copy",
                ", in whole rows" * self.s2d,
                ", by TMA" * bool(self.box),
                f", {self.merged} narrow groups to a tile" * (self.merged > 1),
                ", adjacent pixels folded into M" * (self.fold != Fold()),
                ", only the taps that are in bounds" * any(self.clipped),
                ", split-K to fill the device" * (self.split_k > 1),
            )
        )

    def get_gemm(self, conv: ConvOperands) -> ImplicitGemm:
        mapping = (self.merged, self.fold, self.clipped)
        return get_implicit_gemm(conv, *mapping, self.unpacked, self.zero_workspace, self.s2d)

    def add_to(self, builder: PlanBuilder, conv: ConvOperands) -> None:
        gemm = self.get_gemm(conv)
        block_m, block_n, warps, stages = self.tile
        x = conv.x
        if not gemm.runs_prologue:
            x = common.prepare_operand(builder, x, gemm.groups, self.unpacked, conv.tf32)
        fallback = make_fallback_args(conv, x, self.merged) if gemm.has_zeros else FallbackArgs()
        weights = prepare_weights(gemm, builder, tma=bool(self.box))
        weight, (read, positions, prologue) = weights.filter, self._get_iteration_layout(gemm)
        x = TensorView(x.pointer, read.size, read.strides)
        y, epilogue = conv.y, conv.epilogue
        if not self._runs_epilogue(gemm):
            size = y.size._replace(n=self.split_k * y.size.n)
            buffer = builder.allocate_tensor(size, NHWC, get_accumulator_dtype(conv.dtype))
            y = buffer._replace(size=y.size)
            epilogue = StageChain((Stage("store", (y,)),))

        interleaved = self.fold.inner * self.joined
        position_pixels = gemm.phases * self.fold.h * self.fold.w
        is_strided = gemm.positions[2:] != y.size[2:] or gemm.phases * gemm.rows > gemm.channels
        is_strided |= bool(conv.d)
        whole_rows = interleaved == gemm.phases_w * self.fold.w
        # In these cases vectorized stores gain too little to justify compiling another kernel.
        is_unaligned = not is_strided and math.prod(y.size[2:]) % 4 and not gemm.pointwise
        is_scalar = conv.is_small or is_unaligned or (is_strided and not whole_rows)
        partials = []
        if epilogue.reduction:
            slots = self._count_n_tiles(gemm) * position_pixels // interleaved
            partials = builder.allocate_partials(epilogue, y.size, slots)
        view_chain, out = epilogue, y
        if not is_strided and (not self.box or self.box.n * self.box.h == 1):
            view_chain, (out,) = epilogue.merge_pixels(y, by_image=conv.epilogue.reduces_by_image)
        columns = 1 if is_scalar else gemm.positions.w * interleaved * is_strided
        target = None
        if self.slices > 1:
            view_chain, out, target = self._slice_epilogue(epilogue, y)
        chains, limits = [], {"channels": gemm.channels, "columns": columns}
        for rows in self.row_blocks:
            get_view = self._get_viewer(gemm, rows, builder.device) if self.tma_epilogue else None
            chain, annotated_out = view_chain.make_args(out, partials, get_view, **limits)
            chains.append(chain)
        out = annotated_out
        output_positions = out.size
        if is_strided:
            width = inherit_divisibility(gemm.positions.w * interleaved, out.size.w)
            output_positions = gemm.positions._replace(w=width)

        tiles = self.count_tiles(gemm)
        vector = common.get_max_vector(conv.dtype)
        shares_steps = gemm.tap_channels < gemm.block_k
        width = Const(gemm.width) if shares_steps else annotate_factor(gemm.width, vector)
        params = FpropParams(
            tiles,
            specialize_one(gemm.groups),
            specialize_one(self.split_k),
            inherit_divisibility(gemm.channels, out.size.c),
            annotate_factor(gemm.rows, vector),
            get_frame_size(x.size, conv.x_frames, width),
            x.strides,
            weights.get_layout(),
            positions,
            output_positions,
            conv.depth_sizes,
        )
        tile = FpropTile(
            block_m,
            block_n,
            gemm.block_k,
            gemm.tap_channels,
            conv.d,
            gemm.h,
            gemm.w,
            gemm.phases_h,
            gemm.phases_w,
            self.fold,
            gemm.source.unshuffle,
            weights.transform,
            *weights.vector,
            self.joined,
            is_padded=gemm.reads_padding,
            is_ragged=gemm.is_ragged,
            may_be_empty=self._has_empty_programs(gemm),
            box=self.box,
            rows_last=bool(self.box) and weight.strides.source != 1,
            persistent=self.persistent,
            slices=self.slices,
            reverse=conv.runs_in_reverse,
            mma=common.make_mma_config(conv, self.swap, weights.unpacked, self.unpacked),
            by_image=conv.epilogue.reduces_by_image,
            is_full=bool(partials)
            and self._count_n_tiles(gemm) * block_n * position_pixels == conv.y.pixels,
        )
        if self.has_extra_rows:
            tile = replace(tile, extra=replace(tile, BLOCK_M=self.row_blocks[1]))
        operands: tuple[Any, ...] = x.pointer, (weight.pointer,) * len(chains)
        if self.box:
            operands = (
                make_box_descriptor(x, self.box, gemm.block_k, conv.x_frames, gemm.h, gemm.w),
                tuple([_make_weight_descriptor(gemm, weight, rows) for rows in self.row_blocks]),
            )
        programs, device = tiles, builder.device
        occupancy = self.get_occupancy(gemm, device)
        if self.persistent:
            programs = min(tiles, device.multiprocessors * occupancy)

        def count_work() -> Work:
            vectors = (max(map(get_divisibility, view.strides)) for view in (x, out))
            counts = self._count_work(gemm, weight.find_contiguous_dim()[1], *vectors)
            return Work.from_counts(device, tiles, occupancy, **counts)

        arguments = (*operands, target, params, prologue, tuple(chains), fallback, tile)
        options = occupancy, self.early, conv.int64_index
        builder.add_launch(gemm_fprop, programs, warps, stages, arguments, count_work, *options)
        if epilogue is not conv.epilogue:
            add_pointwise(builder, y, conv.epilogue, self.split_k)

    def count_tiles(self, gemm: ImplicitGemm) -> int:
        copies = gemm.groups * self.split_k * gemm.phases // self.joined
        return self._count_n_tiles(gemm) * cdiv(gemm.rows, self.block_m) * copies

    def has_all_channels(self, gemm: ImplicitGemm) -> bool:
        """Whether each column of the epilogue's tile has all channels of one pixel."""
        is_plain = gemm.groups == self.merged == 1 and self.fold is Fold() and not gemm.has_zeros
        return is_plain and gemm.rows <= self.tile.block_m

    def supports_tma_epilogue(self, gemm: ImplicitGemm, device: DeviceProperties) -> bool:
        """Whether each tile is one block of a descriptor of the output."""
        conv = gemm.conv
        is_whole = gemm.groups == self.split_k == self.slices == 1
        if not is_whole or self.fold is not Fold() or any(gemm.clipped):
            return False
        if gemm.has_zeros or (conv.epilogue.reduces_by_image and not conv.d):
            return False
        if not (common.can_use_tma(conv, device, conv.y) and is_pixel_matrix(conv.y)):
            return False
        if self.box and not gemm.pointwise:
            _, c, h, w = conv.y_frame_size
            # With phases, channels past the end of a pixel would overwrite the next pixel.
            is_exact = not (h % gemm.phases_h or w % gemm.phases_w or c % self.block_m)
            return self.box.n * self.box.h > 1 and (gemm.phases == 1 or is_exact)
        return not conv.d and gemm.phases == 1 and (not self.box or is_pixel_matrix(gemm.x))

    def _get_viewer(
        self, gemm: ImplicitGemm, channels: int, device: DeviceProperties
    ) -> Callable[[TensorView], kernel.View]:
        if self.box and not gemm.pointwise:
            phases = gemm.phases_h, gemm.phases_w
            return partial(get_box_view, device, channels, self.box, gemm.conv.y_frames, phases)
        return partial(get_tile_view, device, channels, self.tile.block_n)

    def count_stage_bytes(self, gemm: ImplicitGemm) -> int:
        # A prologue's operands are staged too, in up to twice the bytes, and so is its result.
        copies = 2 + 2 * gemm.conv.prologue.loads if gemm.runs_prologue else 1
        sides = self.block_m + gemm.source.unshuffle.count_loaded(self.tile.block_n) * copies
        return sides * gemm.block_k * gemm.conv.dtype.itemsize

    def count_epilogue_bytes(self, gemm: ImplicitGemm) -> int:
        """The most shared memory that the epilogue takes to rearrange a tile."""
        itemsize = 4 if gemm.conv.epilogue.loads else gemm.conv.dtype.itemsize
        return self.tile.block_m * self.tile.block_n * itemsize // self.slices

    def get_occupancy(self, gemm: ImplicitGemm, device: DeviceProperties) -> int:
        block_m, (_, block_n, warps, stages) = self.block_m, self.tile
        shared = stages * self.count_stage_bytes(gemm)
        if self.persistent:
            shared += self.count_epilogue_bytes(gemm) // 2
        accumulators = block_m * block_n * self.joined
        return self.adjust_occupancy(
            common.estimate_gemm_occupancy(device, gemm.conv, accumulators, warps, shared)
        )

    def _count_n_tiles(self, gemm: ImplicitGemm) -> int:
        """Of all frames."""
        if not self.box:
            by_image = gemm.conv.epilogue.reduces_by_image
            tiles = count_pixel_tiles(gemm.positions, self.tile.block_n, by_image)
        else:
            size = self._merge_source(gemm).size if gemm.pointwise else gemm.positions
            tiles = common.count_boxes(size, self.box)
        return tiles * gemm.conv.y_frames

    def _has_empty_programs(self, gemm: ImplicitGemm) -> bool:
        """Whether a phase, a frame or a split can be left without K steps."""
        if gemm.phases > 1 and (self.split_k > 1 or not gemm.reaches_every_phase):
            return True
        return gemm.frame_steps * gemm.conv.depth_taps.min < self.split_k

    def _merge_source(self, gemm: ImplicitGemm) -> TensorView:
        """The layout of a pointwise source, with its pixels on as few axes as it allows."""
        by_image = gemm.conv.epilogue.reduces_by_image
        return (
            gemm.lines if self.box and not by_image else merge_pixels(gemm.x, by_image=by_image)[0]
        )

    def _get_iteration_layout(
        self, gemm: ImplicitGemm
    ) -> tuple[TensorView, Dims, kernel.ChainArgs]:
        """The source and the positions with axes merged alike, and the mainloop's prologue."""
        if not gemm.pointwise:
            return *gemm.source.get_iteration_layout(gemm.positions, gemm.width), EMPTY_CHAIN_ARGS
        if gemm.runs_prologue:
            chain, (x,) = gemm.conv.prologue.merge_pixels(
                gemm.x, by_image=gemm.conv.epilogue.reduces_by_image
            )
            prologue, x = chain.make_args(x, channels=gemm.width)
            return x, x.size, prologue
        (x,) = annotate_divisibility(self._merge_source(gemm), channels=gemm.width)
        if self.box and not gemm.conv.y.channels_last:  # Stores run along this width.
            width = annotate_factor(x.size.w, x.pointer.vector)
            return x, x.size._replace(w=width), EMPTY_CHAIN_ARGS
        return x, x.size, EMPTY_CHAIN_ARGS

    def _runs_epilogue(self, gemm: ImplicitGemm) -> bool:
        """If not, the kernel stores its accumulators, and a pointwise launch runs the epilogue."""
        if gemm.conv.epilogue.sums_channels and not self.has_all_channels(gemm):
            return False
        # The non-finite fallback handles one row at a time, which is too few for an MMA stage.
        return self.split_k == 1 and not (gemm.has_zeros and gemm.conv.epilogue.uses_mma)

    def _slice_epilogue(
        self, epilogue: StageChain, y: TensorView
    ) -> tuple[StageChain, TensorView, Descriptor]:
        """The epilogue without its store, and `y`, both as lines; and the store's descriptor."""
        chain, (y,) = StageChain(epilogue.stages[:-1], epilogue.dtype).merge_pixels(y)
        chain, (y,) = chain.map_views(common.to_line), (common.to_line(y),)
        (n, c, _, w), s = y.size, y.strides
        channels, pixels = self.tile.block_m, self.tile.block_n // self.slices
        if y.channels_last:
            return chain, y, make_descriptor(y.pointer, (w, c), (s.w,), (pixels, channels))
        return chain, y, make_descriptor(y.pointer, (n, c, w), (s.n, s.c), (1, channels, pixels))

    def _count_work(
        self, gemm: ImplicitGemm, w_vector: int, x_vector: int, y_vector: int
    ) -> dict[str, float]:
        block_m, (_, block_n, _, stages) = self.block_m, self.tile
        steps = gemm.steps * self.joined / (gemm.phases * self.split_k)
        sides = [
            (block_m, None if self.box else w_vector),
            (block_n, None if self.box else x_vector),
        ]
        outputs, run = block_m * block_n * self.joined, 16
        if self.box and not gemm.conv.y.channels_last:
            run = min(self.box.w * self.fold.inner * self.joined, run)
        return common.count_mainloop_work(
            gemm.conv, steps, gemm.block_k, stages, sides, gemm.source.unshuffle
        ) | {
            "outputs": outputs,
            "stores": outputs / y_vector,
            "runs": outputs / run,
            "persistent_starts" if self.persistent else "gemm_starts": 1,
        }


def _make_weight_descriptor(gemm: ImplicitGemm, weight: Filter, block_m: int) -> Descriptor:
    """(tap, row, channel), or (tap, channel, row) if rows are contiguous."""
    pointer, size, s = weight
    taps, rows, by_tap = gemm.taps * gemm.conv.depth_taps.total, size.group * size.out, s.w or s.h
    if s.source == 1:
        layout = (taps, rows, size.source), (by_tap, s.out or s.group)
        return make_descriptor(pointer, *layout, (1, block_m, gemm.block_k))
    layout = (taps, size.source, rows), (by_tap, s.source)
    return make_descriptor(pointer, *layout, (1, gemm.block_k, block_m))
