"""Allocating and converting tensors of any rank in the two dense layouts."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..problem import TensorLayout

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def get_memory_format(rank: int, channels_last: bool) -> torch.memory_format:
    """PyTorch has no channels-last format for fewer than four dimensions."""
    return _CHANNELS_LAST[rank] if channels_last and rank > 3 else torch.contiguous_format


def allocate_dense(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, channels_last: bool
) -> Tensor:
    """A tensor with the strides of `problem.get_dense_layout`. Sizes may be symbolic."""
    if channels_last and len(shape) == 3:
        return torch.empty_permuted(shape, (0, 2, 1), dtype=dtype, device=device)
    memory_format = get_memory_format(len(shape), channels_last)
    return torch.empty(shape, dtype=dtype, device=device, memory_format=memory_format)


def to_layout(tensor: Tensor, layout: TensorLayout) -> Tensor:
    """`tensor` if it has the strides of `layout`, and otherwise a copy that has them."""
    if tensor.stride() == layout.strides:
        return tensor
    return tensor.new_empty_strided(layout.shape, layout.strides).copy_(tensor)


def append_unit_dims(tensor: Tensor, rank: int) -> Tensor:
    """A view with trailing dimensions of size 1, so that it has `rank` dimensions."""
    return tensor[(..., *[None] * (rank - tensor.ndim))]
