"""Stages that compute each element from the same element of their operands, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.common import epilogue
from ..problem import Stage
from .activations import ACTIVATIONS
from .spec import ChainState, define_stage

MATRIX_PARTS: int = epilogue.MATRIX_PARTS.value


def add(term: Tensor | float) -> Stage:
    """A tensor is broadcast to the value's shape, as in ``value + term``."""
    return _make_binary_stage("add", term)


def add_vector(vector: Any) -> Stage:
    return Stage("add", (vector,))


@define_stage("add", is_elementwise=True, broadcasts=True)
def _run_add(state: ChainState, stage: Stage, term: Any = None) -> None:
    state.value = state.value + (stage.number or 0.0 if term is None else term)


def mul(factor: Tensor | float) -> Stage:
    return _make_binary_stage("mul", factor)


def mul_vector(vector: Any) -> Stage:
    return Stage("mul", (vector,))


@define_stage("mul", is_elementwise=True, broadcasts=True)
def _run_mul(state: ChainState, stage: Stage, factor: Any = None) -> None:
    state.value = state.value * (stage.number or 0.0 if factor is None else factor)


def normalize(mean: Any, variance: Any, weight: Any, bias: Any, eps: float) -> Stage:
    """Normalise with vectors. `weight` and `bias` may be None."""
    return Stage("normalize", (mean, variance, weight, bias), float(eps))


@define_stage("normalize", is_elementwise=True, instruction_count=2)
def _run_normalize(state: ChainState, stage: Stage, mean: Any, variance: Any, *affine: Any) -> None:
    state.value = apply_affine((state.value - mean) * torch.rsqrt(variance + stage.number), *affine)


def activate(name: str, slope: float = 0.01) -> Stage:
    return Stage("activation", (), float(slope), name)


@define_stage("activation", is_elementwise=True)
def _run_activation(state: ChainState, stage: Stage) -> None:
    state.value = ACTIVATIONS[str(stage.activation)].forward(state.value, stage.number or 0.0)


def round_to(dtype: torch.dtype | None = None) -> Stage:
    """Round the value as storing it would. The default is the input's dtype, as for `store`."""
    return Stage("round", dtype=dtype)


@define_stage("round", is_elementwise=True)
def _run_round(state: ChainState, stage: Stage) -> None:
    state.value = state.value.to(stage.dtype or state.dtype).to(state.value.dtype)


def store(dtype: torch.dtype | None = None, into: Any = None) -> Stage:
    """Make the value a channels_last result, or write it `into` a tensor of its shape."""
    return Stage("store", dtype=dtype) if into is None else Stage("store", (into,))


@define_stage(
    "store",
    list_results=lambda s, shape, dtype: [] if s.operands else [(shape, s.dtype or dtype)],
    writes_operands=True,
)
def _run_store(state: ChainState, stage: Stage, *_: Tensor) -> list[Tensor]:
    if stage.operands:
        stage.operands[0].copy_(state.value)
        return []
    return [copy_to_channels_last(state.value, stage.dtype or state.dtype)]


def copy_to_channels_last(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.ndim == 3:  # PyTorch has no such format for one spatial axis.
        return copy_to_channels_last(tensor.unsqueeze(2), dtype).squeeze(2)
    memory_format = torch.channels_last_3d if tensor.ndim == 5 else torch.channels_last
    return tensor.to(dtype, memory_format=memory_format, copy=True)


def load_aux(tensor: Any, mean: Any = None, variance: Any = None, eps: float = 0.0) -> Stage:
    """Set `aux` to a tensor of the value's shape, normalised if there is a `mean`."""
    return Stage("keep", (tensor, mean, variance), None if mean is None else float(eps))


@define_stage("keep", is_elementwise=True, uses_aux=True, instruction_count=3)
def _run_load_aux(
    state: ChainState, stage: Stage, tensor: Tensor, mean: Any = None, variance: Any = None
) -> None:
    state.aux = tensor if mean is None else (tensor - mean) * torch.rsqrt(variance + stage.number)


def mul_activation_grad(
    name: str, slope: float = 0.01, weight: Any = None, bias: Any = None
) -> Stage:
    """Multiply by the activation's derivative at ``aux * weight + bias``."""
    return Stage("activation_grad", (weight, bias), float(slope), name)


@define_stage("activation_grad", is_elementwise=True, uses_aux=True, instruction_count=4)
def _run_activation_grad(state: ChainState, stage: Stage, *affine: Any) -> None:
    backward = ACTIVATIONS[str(stage.activation)].backward
    state.value = backward(state.value, apply_affine(state.aux, *affine), stage.number or 0.0)


def normalize_grad(variance: Any, weight: Any, means: Sequence[Any], eps: float) -> Stage:
    """``(value * weight - means[0] - aux * means[1]) / sqrt(variance + eps)``.

    `means` is empty if the statistics do not depend on the input.
    """
    return Stage("normalize_grad", (variance, weight, *(means or (None, None))), float(eps))


@define_stage("normalize_grad", is_elementwise=True, uses_aux=True, instruction_count=3)
def _run_normalize_grad(
    state: ChainState, stage: Stage, variance: Any, weight: Any, *means: Any
) -> None:
    bias = None if means[0] is None else -means[0] - state.aux * means[1]
    state.value = apply_affine(state.value, weight, bias) * torch.rsqrt(variance + stage.number)


def add_product(tensor: Any, matrix: Any) -> Stage:
    """Add the 1x1 convolution of `tensor`, which has the value's shape, with a square matrix.

    `matrix` is contiguous, (channels, MATRIX_PARTS * channels). The weight is `sum_matrix_parts` of
    it, and so has more precision than its dtype.
    """
    return Stage("add_product", (tensor, matrix))


@define_stage("add_product", uses_mma=True, independent_operands=(1,))
def _run_add_product(state: ChainState, stage: Stage, tensor: Tensor, matrix: Tensor) -> None:
    state.value = state.value + torch.einsum("oi...,ni...->no...", sum_matrix_parts(matrix), tensor)


def sum_matrix_parts(matrix: Tensor) -> Tensor:
    return matrix.unflatten(1, (MATRIX_PARTS, -1)).sum(1)


def apply_affine(value: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    value = value if weight is None else value * weight
    return value if bias is None else value + bias


def _make_binary_stage(kind: str, other: Tensor | float) -> Stage:
    if not isinstance(other, Tensor):
        return Stage(kind, number=float(other))
    return Stage(kind, (other if other.ndim >= 3 else other[(None,) * (3 - other.ndim)],))
