"""Matches the frozen batch norms of detectors, which are written as elementwise arithmetic.

They compute ``scale = weight * rsqrt(variance + eps)``, ``shift = bias - mean * scale`` and
``x * scale + shift``. Five launches on tiny vectors would take longer than the layer does.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from . import aliasing, editing, operators, steps
from .operators import get_constant, get_op_name, get_value, is_known_equal

#: A pattern is the name of an argument, or an operator's name and the patterns of its arguments.
_SCALE = ("mul", "weight", ("rsqrt", ("add", "running_var", "eps")))
_SHIFT = ("sub", "bias", ("mul", "running_mean", _SCALE))
_VECTORS = ("running_mean", "running_var", "weight", "bias")


def apply_frozen_batch_norm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
) -> Tensor:
    """Runs if no fused call absorbs it. Unlike ``F.batch_norm`` it promotes, as the model did."""
    scale = weight * (running_var + eps).rsqrt()
    return input * scale.view(-1, 1, 1) + (bias - running_mean * scale).view(-1, 1, 1)


def match_frozen_norm(total: Node) -> None:
    """If the sum `total` is the last operator of such a norm, replace all of them with one."""
    product, shift = _get_operands(total, "add", 2)
    input, scale = _get_operands(product, "mul", 2)
    if not (steps.is_feature_map(total) and steps.is_feature_map(input)):
        return
    channels, inner = get_value(total).shape[1], {product}
    shapes = ((channels,), (channels, 1, 1), (1, channels, 1, 1))
    arguments: dict[str, Any] = {}

    def match(node: Any, pattern: Any) -> bool:
        if pattern == "eps":
            is_number = isinstance(get_value(node), float | torch.SymFloat)
            return is_number and arguments.setdefault(pattern, node) is node
        # A vector among larger factors would broadcast to a matrix.
        shape = get_value(node).shape if steps.is_supported_tensor(node) else ()
        if not any(is_known_equal(shape, expected) for expected in shapes):
            return False
        if get_op_name(node) in ("reshape", "view"):
            inner.add(node)
            source = operators.get_input(node)
            return match(source, pattern) and get_value(source).dtype == get_value(node).dtype
        if pattern in _VECTORS:
            return len(shape) == 1 and arguments.setdefault(pattern, node) is node
        inner.add(node)
        return all(map(match, _get_operands(node, pattern[0], len(pattern) - 1), pattern[1:]))

    if not (match(scale, _SCALE) and match(shift, _SHIFT) and get_value(total).ndim == 4):
        return
    if min(get_value(scale).ndim, get_value(shift).ndim) == 1:
        return  # It would broadcast along the width.
    vectors = [arguments[name] for name in _VECTORS]
    if any(get_value(statistic).requires_grad for statistic in vectors[:2]):
        return  # A norm's backward gives its statistics no gradient.
    is_private = all(set(node.users) <= {total, *inner} for node in inner)
    is_legal = is_private and operators.has_same_shape(input, total)
    if is_legal and aliasing.can_move([input, *vectors], min(inner), total):
        call = apply_frozen_batch_norm, input, *vectors, get_constant(arguments["eps"])
        editing.set_call(total, *call, spelling="batch_norm")
        editing.erase_nodes(inner)


def _get_operands(node: Any, name: str, count: int) -> tuple[Any, ...]:
    """The arguments of `node` if it is that operator, out of place and without options."""
    is_match = isinstance(node, Node) and get_op_name(node) == name and len(node.args) == count
    is_plain = is_match and not (node.kwargs or operators.is_in_place(node))
    return node.args if is_plain else (None,) * count
