"""Copies a tensor of any rank between any two layouts."""

import triton
import triton.language as tl

from .common.geometry import div_mod, get_program_index, pdl_wait


@triton.jit
def restride(
    source,
    target,
    sizes,
    source_strides,
    target_strides,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Adjacent threads differ in the first dimension of `sizes`, and so on outwards."""
    pdl_wait(USE_PDL)
    index = get_program_index(sizes[0]) * BLOCK + tl.arange(0, BLOCK)
    source_offset, target_offset = tl.zeros_like(index), tl.zeros_like(index)
    for dim in tl.static_range(len(sizes)):
        index, coordinate = div_mod(index, sizes[dim])
        source_offset += coordinate * source_strides[dim]
        target_offset += coordinate * target_strides[dim]
    in_bounds = index == 0
    tl.store(target + target_offset, tl.load(source + source_offset, in_bounds), in_bounds)
