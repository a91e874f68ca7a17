"""Stages that end a chain with a reduction over pixels.

Their results are vectors: (images, channels) with a `group_size`, else (channels,). Unless stated
otherwise they have the accumulator's dtype.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..problem import Shape, Stage
from .elementwise import apply_affine
from .spec import ChainState, ResultType, define_stage


def list_vectors(count: int, stage: Stage, shape: Shape, dtype: torch.dtype) -> list[ResultType]:
    dtype = stage.dtype or torch.promote_types(dtype, torch.float32)
    return [(shape[:2] if stage.group_size else shape[1:2], dtype)] * count


def get_reduced_dims(stage: Stage, tensor: Tensor) -> list[int]:
    return [0] * (not stage.group_size) + [*range(2, tensor.ndim)]


def _define_reduction(kind: str, result_count: int, **properties: Any) -> Any:
    list_results = functools.partial(list_vectors, result_count)
    return define_stage(kind, list_results=list_results, is_reduction=True, **properties)


def reduce_mean() -> Stage:
    """Each image's mean of each channel, in the input's dtype."""
    return Stage("mean", group_size=1)


@define_stage(
    "mean",
    list_results=lambda _, shape, dtype: [(shape[:2], dtype)],
    is_reduction=True,
    instruction_count=2,
)
def _run_mean(state: ChainState, stage: Stage) -> list[Tensor]:
    return [_compute_group_mean(stage, state.value).to(state.dtype)]


def reduce_sum(by_image: bool = False, dtype: torch.dtype | None = None) -> Stage:
    return Stage("sum", group_size=int(by_image), dtype=dtype)


@_define_reduction("sum", 1, total_count=1, instruction_count=2)
def _run_sum(state: ChainState, stage: Stage) -> list[Tensor]:
    total = state.value.sum(get_reduced_dims(stage, state.value))
    return [total.to(stage.dtype or total.dtype)]


def reduce_moments(
    group_size: int = 0, running: tuple[Any, Any, Any] | None = None, momentum: float | None = None
) -> Stage:
    """The mean and the variance of each channel or, with `group_size`, of each group of each image.

    `running` is the running mean, the running variance and the batch count (or None), which it
    updates. With no `momentum`, the count must include this batch already.
    """
    return Stage("moments", running or (), momentum, group_size=group_size)


@_define_reduction("moments", 2, writes_operands=True, instruction_count=4)
def _run_moments(state: ChainState, stage: Stage, *_: Any) -> list[Tensor]:
    value = state.value
    mean = _compute_group_mean(stage, value)
    centered = value - mean[(..., *[None] * (value.ndim - 2))]
    variance = _compute_group_mean(stage, centered.square())
    update_running_statistics(stage, mean, variance, value.numel() // value.shape[1])
    return [mean, variance]


@torch.no_grad()
def update_running_statistics(stage: Stage, mean: Tensor, variance: Tensor, count: int) -> None:
    """Update the operands of `reduce_moments`. `count` is the number of elements per channel."""
    if not stage.operands:
        return
    *running, batch_count = stage.operands
    momentum = 1 / batch_count.to(mean.dtype) if stage.number is None else stage.number
    if batch_count is not None and stage.number is not None:
        batch_count.add_(1)
    for old, new in zip(running, (mean, variance * (count / (count - 1))), strict=True):
        old.copy_((1 - momentum) * old.to(new.dtype) + momentum * new)


def reduce_norm_sums(weight: Any, group_size: int = 0) -> Stage:
    """The sums of `value` and of ``value * aux``, then the two `means` of `normalize_grad`."""
    return Stage("norm_sums", (weight,), group_size=group_size)


@_define_reduction("norm_sums", 4, uses_aux=True, total_count=2, instruction_count=3)
def _run_norm_sums(state: ChainState, stage: Stage, weight: Any) -> list[Tensor]:
    terms = state.value, state.value * state.aux
    sums = [term.sum(get_reduced_dims(stage, term)) for term in terms]
    return sums + [_compute_group_mean(stage, apply_affine(term, weight)) for term in terms]


def _compute_group_mean(stage: Stage, tensor: Tensor) -> Tensor:
    """Each group's mean, repeated for each of its channels."""
    by_channel = tensor.mean(get_reduced_dims(stage, tensor))
    if stage.group_size <= 1:
        return by_channel
    groups = by_channel.unflatten(1, (-1, stage.group_size))
    return groups.mean(2, keepdim=True).expand_as(groups).flatten(1).contiguous()
