"""Plans for the kernels that keep a 1x1 layer's weights in shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from typing import Any, Self

from ...kernels.common.epilogue import MATRIX_PARTS, View
from ...kernels.gemm.mma import MmaConfig
from ...kernels.gemm.resident import (
    ResidentGradients,
    ResidentParams,
    ResidentTile,
    gemm_dgrad_wgrad,
    resident_fprop,
)
from ...problem import Pair
from ..builder import PlanBuilder
from ..chain import EMPTY_CHAIN, StageChain, to_kernel_view
from ..conv_operands import ConvOperands
from ..cost import MAX_ESTIMATED_REGISTERS, Work, estimate_occupancy, get_register_limit
from ..device import DeviceProperties
from ..views import (
    TensorView,
    annotate_divisibility,
    cdiv,
    count_pixel_tiles,
    get_divisibility,
    inherit_divisibility,
    next_power_of_two,
)
from .common import GemmConfig, choose_block_size
from .descriptors import get_tile_view, is_pixel_matrix

#: Shared memory for barriers and alignment.
_SPARE_BYTES = 3072


@lru_cache(maxsize=256)
def _get_chunks(channels: int, max_size: int = 128) -> tuple[int, int]:
    """The size and count of the chunks that cover `channels` with little padding."""
    size = min(choose_block_size(channels, overhead=12), max_size)
    return size, cdiv(channels, size)


def _count_addend_channels(conv: ConvOperands) -> int:
    """Of the tensor of an "add_product" stage, padding included."""
    return math.prod(_get_chunks(conv.y.size.c)) * conv.epilogue.uses_mma


@dataclass(frozen=True, kw_only=True)
class _Resident(GemmConfig):
    """`tile` is output channels by pixels."""

    #: Whether tensors move by TMA where their layout allows.
    tma: bool = True
    #: See `ResidentTile.one_image`. Each image then has the same number of programs.
    one_image: bool = False

    def get_chunks(self, conv: ConvOperands) -> tuple[int, int]:
        raise NotImplementedError

    def get_prologue(self, conv: ConvOperands) -> StageChain:
        """The stages that run in the loop."""
        return conv.prologue

    def get_epilogue(self, conv: ConvOperands) -> StageChain:
        """Without the loads that the loop makes itself."""
        raise NotImplementedError

    def get_loop_chains(self, conv: ConvOperands) -> tuple[StageChain, StageChain]:
        """For estimates: the stages that run on a tile of the source, and on one of the output."""
        prologue, epilogue = self.get_prologue(conv), self.get_epilogue(conv)
        if conv.input_prologue:
            epilogue = StageChain(conv.input_prologue.stages + epilogue.stages, conv.dtype)
        if self.one_image:
            return prologue.select_one_image(), epilogue.select_one_image()
        return prologue, epilogue

    def stores_tile_partials(self, conv: ConvOperands) -> bool:
        """See `ResidentTile.by_image`."""
        return conv.epilogue.reduces_by_image and not self.one_image

    def count_registers(self, conv: ConvOperands, device: DeviceProperties) -> float:
        """Of a thread, roughly: the larger of the output and the source tile, with their chains."""
        block_c, block_p, warps, _ = self.tile
        (block_k, chunk_count), threads = self.get_chunks(conv), 32 * warps
        prologue, epilogue = self.get_loop_chains(conv)
        output = block_c * block_p * (1.25 + 0.5 * epilogue.loads + 0.25 * bool(epilogue.reduction))
        source = block_k * block_p * (1 + 0.5 * prologue.loads) * bool(prologue)
        # A thread has eight channels of the source, and two of the output for each 16 of its warp.
        vectors = 8 * chunk_count * prologue.vector_count + 16 * prologue.has_smooth_activation
        vectors += max(block_c // (8 * warps), 2) * (epilogue.vector_count + 3)
        # Only Hopper and data-centre Blackwell multiply straight from shared memory, and only with
        # 64 rows or more. Otherwise the weights stay in registers, and several warps hold each.
        depth = block_k * chunk_count + _count_addend_channels(conv) * MATRIX_PARTS.value
        weights = 0 if device.capability // 10 in (9, 10) and block_c >= 64 else block_c * depth
        weights *= 0.5 if warps == 1 else 2
        return (max(output, source) + weights) / threads + vectors + (50 if self.tma else 80)

    def count_shared_bytes(self, conv: ConvOperands) -> int:
        block_c, block_p, _, stages = self.tile
        depth = math.prod(self.get_chunks(conv))
        prologue, epilogue = self.get_loop_chains(conv)
        addend = _count_addend_channels(conv)
        size = conv.dtype.itemsize
        # An operand that a chain reads leaves its buffer early, and so needs one stage fewer.
        source = (depth + addend) * stages * size + depth * (stages - 1) * prologue.loaded_bytes
        output = block_c * ((stages - 1) * epilogue.loaded_bytes + epilogue.stored_bytes)
        if not (self.tma and all(map(is_pixel_matrix, epilogue.tile_loads + epilogue.stores))):
            output += block_c * 4 * bool(epilogue.loads)  # For fp32 values that change layout.
        weights = block_c * (depth + addend * MATRIX_PARTS.value) * size
        return (source + output) * block_p + weights + _SPARE_BYTES

    @lru_cache(maxsize=4)  # noqa: B019 (One plan asks several times.)
    def get_occupancy(self, conv: ConvOperands, device: DeviceProperties) -> int:
        registers, shared_bytes = self.count_registers(conv, device), self.count_shared_bytes(conv)
        return self.adjust_occupancy(
            estimate_occupancy(device, self.tile.warps, registers, shared_bytes)
        )

    def with_extra_occupancy(
        self, extra: int, conv: ConvOperands, device: DeviceProperties
    ) -> Self:
        config = replace(self, extra_occupancy=extra)
        return config.with_splits(config.count_splits(conv, device)) if self.split_k > 1 else config

    def fits(self, conv: ConvOperands, device: DeviceProperties) -> bool:
        has_registers = self.count_registers(conv, device) <= MAX_ESTIMATED_REGISTERS
        return has_registers and self.count_shared_bytes(conv) <= device.shared_bytes

    def count_channel_tiles(self, conv: ConvOperands) -> int:
        return cdiv(conv.y.size.c, self.tile.block_m)

    def count_steps(self, conv: ConvOperands) -> int:
        by_image = self.one_image or conv.epilogue.reduces_by_image
        return count_pixel_tiles(conv.y.size, self.tile.block_n, by_image)

    def count_slots(self, conv: ConvOperands, device: DeviceProperties) -> int:
        """Programs for each tile of channels, in one wave that fills every multiprocessor."""
        programs = device.multiprocessors * self.get_occupancy(conv, device)
        return programs // self.count_channel_tiles(conv)

    def count_splits(self, conv: ConvOperands, device: DeviceProperties) -> int:
        splits = min(self.count_slots(conv, device), self.count_steps(conv))
        return self.round_splits(conv, max(splits, 1))

    def round_splits(self, conv: ConvOperands, split_k: int) -> int:
        """With `one_image`, to a multiple of the batch size."""
        batch = conv.y.size.n
        return max(split_k // batch, 1) * batch if self.one_image else split_k

    def _make_params(self, conv: ConvOperands, split_k: int, source: TensorView) -> ResidentParams:
        strides, images = conv.weight.annotate_strides(), conv.y.size.n if self.one_image else 1
        steps = self.count_steps(conv) // images
        return ResidentParams(steps, split_k // images, source.size.c, strides)

    def _make_tile(self, conv: ConvOperands, addend_chunks: Pair, *mmas: Any) -> ResidentTile:
        (block_c, block_p, _, stages), (block_k, chunk_count) = self.tile, self.get_chunks(conv)
        # False where no mask would be saved, so that one kernel serves all sizes.
        has_masks = bool(conv.epilogue.reduction or self.get_prologue(conv) or conv.input_prologue)
        is_full = has_masks and self.count_steps(conv) * block_p == conv.y.pixels
        by_image = self.stores_tile_partials(conv)
        options: Any = *mmas, by_image, self.one_image, is_full, conv.runs_in_reverse
        blocks = block_c, block_k, block_p, chunk_count, *addend_chunks
        return ResidentTile(*blocks, stages, *options)

    def _merge_jointly(
        self, chains: Sequence[StageChain], *tensors: TensorView
    ) -> tuple[Sequence[StageChain], list[TensorView]]:
        """One set of pixel coordinates serves every operand, so all merge their axes alike."""
        *prologues, epilogue = chains
        if not any(prologues):
            epilogue, merged = epilogue.merge_pixels(*tensors, by_image=self.one_image)
            return (*prologues, epilogue), merged
        joint = StageChain([stage for chain in chains for stage in chain.stages], epilogue.dtype)
        joint, merged = joint.merge_pixels(*tensors, by_image=self.one_image)
        stages = iter(joint.stages)
        parts = (tuple(islice(stages, len(chain.stages))) for chain in chains)
        return [StageChain(part, joint.dtype) for part in parts], merged

    def _get_viewer(self, channels: int, device: DeviceProperties) -> Callable[[TensorView], View]:
        if self.tma:
            return partial(
                get_tile_view, device, channels, self.tile.block_n, by_image=self.one_image
            )
        return to_kernel_view

    def _count_work(self, conv: ConvOperands, device: DeviceProperties, split_k: int) -> Work:
        block_c, block_p, warps, stages = self.tile
        share, depth = cdiv(self.count_steps(conv), split_k), math.prod(self.get_chunks(conv))
        prologue, epilogue = self.get_loop_chains(conv)
        addend, size = _count_addend_channels(conv), conv.dtype.itemsize
        # For one tile.
        mma_depth = depth * (1 + self.computes_both_gradients) + addend * MATRIX_PARTS.value
        loaded = (depth + addend) * size + depth * prologue.loaded_bytes
        loaded += block_c * (epilogue.loaded_bytes + size * self.computes_both_gradients)
        moved = block_p * (loaded + block_c * epilogue.stored_bytes)
        values = block_c * (epilogue.instruction_count + epilogue.loads)
        values += depth * (prologue.instruction_count + 2 * bool(prologue))
        # Of a thread. Each pointer access also takes an address and a mask.
        instructions = values * block_p / (32 * warps) + mma_depth / 4 + 100
        vector_bytes = min(conv.x.vector, conv.y.vector) * size
        instructions += 0 if self.tma else 6 * moved / (vector_bytes * 32 * warps)
        gathered = depth * prologue.image_vector_bytes
        if not self.one_image:
            gathered += block_c * conv.input_prologue.image_vector_bytes
        operands = mma_depth * size * cdiv(block_c, 64) * (min(block_c, 64) + block_p)
        return Work.from_counts(
            device,
            self.count_channel_tiles(conv) * split_k,
            self.get_occupancy(conv, device),
            # Hopper's asynchronous MMA needs 64 rows. The synchronous one has about half its rate.
            mma_bytes=share * block_c * block_p * mma_depth * size * (1 + (block_c < 64)),
            loaded_bytes=share * moved,
            shared_bytes=share * (2 * moved + operands),
            instructions=share * instructions * warps,
            special_functions=share * block_c * block_p * 2 * epilogue.has_smooth_activation,
            dependent_instructions=share * instructions,
            pipelined_steps=share * (1 + 9 / stages**2) / 3,
            gathered_bytes=share * block_p * gathered,
            partial_sums=block_c * depth * self.computes_both_gradients,
            gemm_starts=1 + block_c * depth / 2**15,
        )

    def _add_launch(
        self, builder: PlanBuilder, conv: ConvOperands, split_k: int, kernel: Any, *arguments: Any
    ) -> None:
        device, (_, _, warps, stages) = builder.device, self.tile
        programs = self.count_channel_tiles(conv) * split_k
        options = partial(self._count_work, conv, device, split_k), self.get_occupancy(conv, device)
        builder.add_launch(kernel, programs, warps, stages, arguments, *options)


class ResidentFprop(_Resident):
    @property
    def family(self) -> str:
        return f"resident-{self.tile}" + "-image" * self.one_image

    @property
    def reason(self) -> str:
        return "memory-bound 1x1 layer: resident weights, and TMA copies several tiles ahead"

    def get_chunks(self, conv: ConvOperands) -> tuple[int, int]:
        if not self.get_prologue(conv):
            return _get_chunks(conv.x.size.c)
        # A vector with an element for each thread would give the whole tile its scalar layout.
        return _get_chunks(conv.x.size.c, max_size=16 * self.tile.warps)

    def get_prologue(self, conv: ConvOperands) -> StageChain:
        # Backward, the weight gradient needs a copy anyway.
        seen = conv.prologue.select_one_image() if self.one_image else conv.prologue
        return conv.prologue if seen.is_cheap and not conv.reads_grad else EMPTY_CHAIN

    def get_epilogue(self, conv: ConvOperands) -> StageChain:
        chain = conv.epilogue
        return StageChain(chain.stages[1:], conv.dtype) if chain.uses_mma else chain

    def add_to(self, builder: PlanBuilder, conv: ConvOperands) -> None:
        device, block_c = builder.device, self.tile.block_m
        chunks, split_k = self.get_chunks(conv), self.count_splits(conv, device)
        prologue = self.get_prologue(conv)
        x = conv.x if prologue else builder.apply_prologue(conv.x)
        (prologue, epilogue), (x, y) = self._merge_jointly((prologue, conv.epilogue), x, conv.y)
        get_source_view = self._get_viewer(chunks[0], device)
        prologue_argument, x = prologue.make_args(x, get_view=get_source_view)

        addend, addend_chunks = None, (0, 0)
        if epilogue.uses_mma:
            (tensor, matrix), addend_chunks = epilogue.stages[0].operands, _get_chunks(y.size.c)
            get_view = self._get_viewer(addend_chunks[0], device)
            addend = (
                get_view(*annotate_divisibility(tensor)),
                to_kernel_view(*annotate_divisibility(matrix, columns=1)),
            )
            epilogue = StageChain(epilogue.stages[1:], conv.dtype)
        sums = builder.allocate_partials(conv.epilogue, conv.y.size, split_k)
        epilogue_argument, _ = epilogue.make_args(y, sums, self._get_viewer(block_c, device))

        params = self._make_params(conv, split_k, x)
        tile = self._make_tile(conv, addend_chunks, MmaConfig(), None)
        operands = (get_source_view(x), conv.weight.pointer, addend)
        arguments = (*operands, params, prologue_argument, epilogue_argument, tile)
        self._add_launch(builder, conv, split_k, resident_fprop, *arguments)


class GemmBackward(_Resident):
    computes_both_gradients = True

    @property
    def family(self) -> str:
        return f"both-gemm-{self.tile}" + "-tma" * self.tma + "-image" * self.one_image

    @property
    def reason(self) -> str:
        return "narrow 1x1 layer: both gradients from one read of the output gradient"

    def get_chunks(self, conv: ConvOperands) -> tuple[int, int]:
        return max(next_power_of_two(conv.x.size.c), 16), 1

    def get_epilogue(self, conv: ConvOperands) -> StageChain:
        return conv.epilogue if self.stores_tile_partials(conv) else conv.epilogue.drop_input_load()

    def count_registers(self, conv: ConvOperands, device: DeviceProperties) -> float:
        dw = self.tile.block_m * self.get_chunks(conv)[0] / (32 * self.tile.warps)
        # x is held in fp32 beside the result of its prologue, or for a norm's sums.
        holds_x = bool(conv.input_prologue) or (
            conv.epilogue.has_kind("norm_sums") and self.get_epilogue(conv) is not conv.epilogue
        )
        x = self.tile.block_m * self.tile.block_n / (32 * self.tile.warps)
        return super().count_registers(conv, device) + dw + x * holds_x

    def count_shared_bytes(self, conv: ConvOperands) -> int:
        block_c, block_p, _, stages = self.tile
        # The tiles of x, and the 16 rows of ones that sum the bias's gradient.
        rows = stages * block_c + 16
        rows += block_c * bool(conv.input_prologue)  # Its result may be an MMA's right operand.
        return super().count_shared_bytes(conv) + rows * block_p * conv.dtype.itemsize

    def add_to(self, builder: PlanBuilder, conv: ConvOperands) -> None:
        device, (block_c, block_p, warps, _) = builder.device, self.tile
        block_k, steps = self.get_chunks(conv)[0], self.count_steps(conv)
        split_k = self.round_splits(conv, self.split_k)
        chains = conv.prologue, conv.input_prologue, self.get_epilogue(conv)
        (prologue, x_prologue, epilogue), (dy, x, dx) = self._merge_jointly(
            chains, conv.x, conv.input, conv.y
        )
        columns = 0 if dx.channels_last else math.gcd(dy.vector, x.vector, dx.vector)
        get_dy_view, get_x_view = (self._get_viewer(side, device) for side in (block_k, block_c))
        prologue_argument, dy = prologue.make_args(dy, get_view=get_dy_view, columns=columns)
        slots = steps if self.stores_tile_partials(conv) else split_k
        sums = builder.allocate_partials(conv.epilogue, conv.y.size, slots)
        epilogue_argument, dx = epilogue.make_args(dx, sums, get_x_view, columns=columns)
        limits = {"channels": get_divisibility(dx.size.c), "columns": get_divisibility(dx.size.w)}
        x_prologue_argument, x = x_prologue.make_args(x, (), get_x_view, **limits)

        limit = get_register_limit(warps, self.get_occupancy(conv, device))
        has_room = self.count_registers(conv, device) + block_k / (2 * warps) <= limit
        dw, db = builder.allocate_gradient_partials(conv, split_k, has_room)
        strides = dw.annotate_strides()
        grads = ResidentGradients(
            dw.pointer, db, strides, inherit_divisibility(math.prod(dw.size), strides.group)
        )
        params = self._make_params(conv, split_k, dy)
        # Hopper's MMA needs 64 rows or more. With pixels as rows, pointers store channels_last
        # without transposing; with channels as rows, a thread has few channels' vectors and sums.
        plain_store = dx.channels_last and len(epilogue.stages) == 1 and not self.tma
        swap_dx = block_p >= 64 and (plain_store or (block_c < 64 and not sums))
        dx_mma, dw_mma = (MmaConfig(swap=s) for s in (swap_dx, block_k > block_c))
        tile = self._make_tile(conv, (0, 0), dx_mma, dw_mma)
        operands = (get_dy_view(dy), get_x_view(x), conv.weight.pointer, grads)
        chain_arguments = prologue_argument, x_prologue_argument, epilogue_argument
        arguments = (*operands, params, *chain_arguments, tile)
        self._add_launch(builder, conv, split_k, gemm_dgrad_wgrad, *arguments)
