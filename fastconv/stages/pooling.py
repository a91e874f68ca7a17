"""Max-pooling, and the gradient of pooling."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..problem import Shape, Stage
from .elementwise import copy_to_channels_last
from .spec import ChainState, define_stage

#: (size, stride, padding) of each axis.
Window = tuple[tuple[int, int, int], ...]


def max_pool(window: Window, taps: bool = False) -> Stage:
    """For pointwise programs only, with a `store` next.

    With `taps` it has an int8 result for `unpool`: the index of each maximum within its window.
    """
    return Stage("max_pool", window=window, dtype=torch.int8 if taps else None)


def get_pooled_shape(stage: Stage, shape: Shape) -> Shape:
    axes = zip(shape[2:], stage.window, strict=True)
    return (*shape[:2], *((n + 2 * pad - size) // stride + 1 for n, (size, stride, pad) in axes))


@define_stage(
    "max_pool",
    list_results=lambda stage, shape, _: [(shape, stage.dtype)] if stage.dtype else [],
    get_output_shape=get_pooled_shape,
)
def _run_max_pool(state: ChainState, stage: Stage) -> list[Tensor]:
    (size, stride, padding), value = zip(*stage.window, strict=True), state.value
    pool = getattr(F, f"max_pool{len(size)}d")
    if stage.dtype is None:
        state.value = pool(value, size, stride, padding)
        return []
    state.value, indices = pool(value, size, stride, padding, return_indices=True)
    taps = torch.zeros_like(indices)
    for axis, coords in enumerate(torch.unravel_index(indices, value.shape[2:])):
        outputs = torch.arange(indices.shape[2 + axis], device=value.device)
        starts = (outputs * stride[axis] - padding[axis]).view(-1, *[1] * (len(size) - 1 - axis))
        taps = taps * size[axis] + coords - starts
    return [copy_to_channels_last(taps, torch.int8)]


def unpool(pooled: Any, taps: Any, window: Window) -> Stage:
    """Add each element of `pooled` at its window's tap or, if `taps` is None, at all of them."""
    return Stage("unpool", (pooled, taps), window=window)


@define_stage("unpool", independent_operands=(0, 1), instruction_count=9)
def _run_unpool(state: ChainState, stage: Stage, pooled: Tensor, taps: Tensor | None) -> None:
    size, stride, padding = zip(*stage.window, strict=True)
    margins = [margin for margin in padding[::-1] for _ in range(2)]
    padded: Any = F.pad(state.value, margins)
    for index, offsets in enumerate(itertools.product(*map(range, size))):
        axes = zip(offsets, pooled.shape[2:], stride, strict=True)
        slices = [slice(start, start + (n - 1) * step + 1, step) for start, n, step in axes]
        padded[..., *slices] += pooled if taps is None else torch.where(taps == index, pooled, 0)
    state.value = F.pad(padded, [-margin for margin in margins])
