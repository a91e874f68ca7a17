"""Whether a rewrite of a graph saves time. The graph passes decide only whether it is legal."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from ..problem import Problem
from . import get_default_config, plan_forward
from .device import DeviceProperties
from .gemm.fprop_candidates import should_sum_channels as should_sum_channels
from .plan import Plan
from .ranking import COST_TOLERANCE

#: The copies of one `prepare_weights` call are alive together. This bounds the memory that they
#: add to inference, and a launch of this size is long enough for its overhead not to matter.
MAX_PREPARED_BYTES = 256 * 2**20
_RESIDENT_KERNELS = frozenset({"resident_fprop", "gemm_dgrad_wgrad"})


def should_prepare_weight(given: Problem, prepared: Problem, device: DeviceProperties) -> bool:
    """Whether `prepare_weights` saves a launch. The forward problems differ in their weights."""
    return _count_launches(prepared, device) < _count_launches(given, device)


def has_pack_pass(plan: Plan, tensor_bytes: int) -> bool:
    """Whether a `pack` launch moves as many bytes as a tensor of `tensor_bytes` has."""
    return any(each.name == "pack" and each.bytes_moved >= tensor_bytes for each in plan.launches)


def should_inline(
    reader_count: int, read_bytes: int, value_bytes: int, has_conv_reader: bool, channels_last: bool
) -> bool:
    """Whether each reader should recompute a pointwise value from `read_bytes` of operands.

    The alternative stores `value_bytes` once, and loads them in each reader.
    """
    # A convolution copies its source to run a prologue, and the copy has the source's layout.
    if has_conv_reader and (reader_count > 1 or not channels_last):
        return False
    return reader_count * read_bytes <= read_bytes + (1 + reader_count) * value_bytes


def should_recompute_input(
    stored: Iterable[Plan | None], recomputed: Iterable[Plan | None], input_bytes: int
) -> bool:
    """Whether layers should compute their input as they load it, forward and backward.

    `stored` has the pointwise pass and the layers' calls, and `recomputed` those calls with the
    pass's stages. Only the kernels with resident weights load ahead of a prologue.
    """
    cost = 0.0
    for plan in recomputed:
        is_resident = plan and not _RESIDENT_KERNELS.isdisjoint(k.name for k in plan.launches)
        if not (plan and is_resident) or has_pack_pass(plan, input_bytes):
            return False
        cost += plan.cost
    return COST_TOLERANCE * cost < sum(plan.cost for plan in stored if plan)


def should_fuse_pointwise(
    op_count: int, has_norm: bool, reads_call: bool, after_conv: bool, becomes_prologue: bool
) -> bool:
    """Whether a chain of `op_count` pointwise operators should become a fused call.

    A compiler fuses arithmetic as well as we do, and attention's tensors have the same ranks. So
    the chain must be next to a fused call or a convolution, and save a pass over a feature map.
    """
    if becomes_prologue:
        return has_norm or (reads_call and op_count > 0)
    return (reads_call or (has_norm and after_conv)) and op_count > 1


def should_fold_upsampling(
    kernel_size: Sequence[int], scale: Sequence[int], weight_elements: int, upsampled_elements: int
) -> bool:
    """Whether a wider filter, which each call builds, moves fewer bytes than upsampling does."""
    growth = math.prod((k + s - 1) / k for k, s in zip(kernel_size, scale, strict=True))
    return 4 * growth * weight_elements <= 2 * upsampled_elements


def should_split_for_shuffle(factor: int, input_elements: int, output_elements: int) -> bool:
    """Whether a pixel shuffle should become `factor` convolutions, each of part of the filters.

    In training, each further convolution makes four passes over the input or its gradient, and the
    shuffle makes four over the output. At least half of the saving must remain.
    """
    return factor > 1 and 2 * (factor - 1) * input_elements <= output_elements


def should_fold_unshuffle(weight_elements: int, unshuffled_elements: int) -> bool:
    """Whether shuffling the filter, on each call, moves fewer bytes than the unshuffle does."""
    return weight_elements <= unshuffled_elements


def should_concatenate_in_place(
    saved_passes: int, copy_count: int, stored_count: int, concat_count: int
) -> bool:
    """`saved_passes` counts each pass by its size along the concatenated dimension.

    Each of the `copy_count` pieces that no call stores costs a launch, as each concatenation did.
    """
    return saved_passes > 0 and copy_count <= stored_count + concat_count


def _count_launches(problem: Problem, device: DeviceProperties) -> int:
    config = get_default_config(problem, "forward", device)
    return len(plan_forward(problem, device, config).launches)
