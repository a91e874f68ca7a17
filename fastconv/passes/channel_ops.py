"""Operators with an implicit channel dimension, rewritten so that their operands broadcast.

`regions` then finds them as it finds any elementwise code. Where no region takes one, it runs as
PyTorch's own operator.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ..torch_private import prelu_kernel
from . import editing, operators, steps
from .editing import insert_model_call
from .operators import get_constant, get_value


def apply_prelu(input: Tensor, weight: Tensor) -> Tensor:
    return torch.prelu(input, weight.flatten())


def apply_channel_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, is_rms: bool
) -> Tensor:
    """Layer norm or RMS norm over dimension 1. `weight` and `bias` broadcast to `input`."""
    moved, shape = input.movedim(1, -1), input.shape[1:2]
    weight, bias = (vector if vector is None else vector.flatten() for vector in (weight, bias))
    if is_rms:
        return F.rms_norm(moved, shape, weight, eps).movedim(-1, 1)
    return F.layer_norm(moved, shape, weight, bias, eps).movedim(-1, 1)


def _decompose_channel_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, is_rms: bool
) -> Tensor:
    centered = input if is_rms else input - input.mean(1, keepdim=True)
    output = centered * torch.rsqrt(centered.square().mean(1, keepdim=True) + eps)
    output = output if weight is None else output * weight
    return output if bias is None else output + bias


#: For each function above, the same on tensors that all have the input's shape.
DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {
    apply_prelu: lambda input, weight: prelu_kernel(input, weight.to(input.dtype)),
    apply_channel_norm: _decompose_channel_norm,
}


def rewrite_prelu(node: Node) -> None:
    arguments = operators.get_arguments(node)
    input, weight = arguments["input"], arguments["weight"]
    if steps.is_feature_map(input) and steps.is_supported_tensor(weight):
        vector = insert_channel_view(weight, get_value(input).ndim, node)
        editing.set_call(node, apply_prelu, input, vector, spelling="prelu")


def rewrite_glu(node: Node) -> None:
    """Split it into the halves of its input and their gated product."""
    arguments = operators.get_arguments(node)
    input, dim = arguments["input"], get_constant(arguments["dim"])
    if not steps.is_feature_map(input) or dim not in (1, 1 - get_value(input).ndim):
        return
    with torch.set_grad_enabled(get_value(node).requires_grad):
        halves = insert_model_call(node, torch.chunk, input, 2, 1, base=input)
        first, second = (
            insert_model_call(node, operator.getitem, halves, i, base=halves) for i in (0, 1)
        )
        editing.set_call(node, torch.mul, first, insert_model_call(node, torch.sigmoid, second))


def insert_channel_view(vector: Node, rank: int, before: Node) -> Node:
    """A view of `vector` that broadcasts along the channels of a tensor with `rank` dimensions."""
    shape = (1, -1, *[1] * (rank - 2))
    return insert_model_call(before, torch.reshape, vector, shape, base=vector)
