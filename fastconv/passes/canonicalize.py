"""Removes no-ops, and replaces known compositions with one operator, before the rules run."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from ..ops.aten import ACTIVATIONS
from ..torch_private import dynamo
from . import (
    aliasing,
    channel_ops,
    convolutions,
    editing,
    frozen_norm,
    linear,
    operators,
    steps,
    windows,
)
from .operators import get_constant, get_op_name, get_value

#: Dynamo leaves these behind with no user.
_BOOKKEEPING_CALLS = frozenset({"_log_api_usage_once", "_are_functorch_transforms_active"})
#: Each repetition of a piece of a concatenation takes a launch.
_MAX_REPEATS = 2


def canonicalize_graph(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        name = get_op_name(node)
        is_size = name == "getitem" and not isinstance(get_value(node), Tensor)
        is_bookkeeping = getattr(node.target, "__name__", "") in _BOOKKEEPING_CALLS
        if not node.users and (is_bookkeeping or operators.is_metadata(node) or is_size):
            graph.erase_node(node)
    for node in list(graph.nodes):
        if _is_identity(node):
            aliasing.replace_uses(node, operators.get_input(node))
            graph.erase_node(node)
        elif get_op_name(node) == "mul":
            _match_silu(node)
        elif get_op_name(node) == "add":
            frozen_norm.match_frozen_norm(node)
        elif get_op_name(node) == "cat":
            _unroll_repeats(node)
        elif get_op_name(node) == "prelu":
            channel_ops.rewrite_prelu(node)
        elif get_op_name(node) == "glu":
            channel_ops.rewrite_glu(node)
        elif get_op_name(node) in ACTIVATIONS and steps.is_supported_tensor(node):
            _deduplicate_activation(node)
    for node in list(graph.nodes):
        if get_op_name(node) in linear.PERMUTATIONS and not dynamo.is_erased(node):
            linear.rewrite_block(node)


def _is_identity(node: Node) -> bool:
    is_conversion = get_op_name(node) in operators.CONVERSIONS and aliasing.get_base(node)
    return bool(is_conversion) or operators.is_inactive_dropout(node) or _is_trivial_view(node)


def _is_trivial_view(node: Node) -> bool:
    """Whether it is a `view` or a `reshape` of a feature map to the same shape."""
    base = aliasing.get_base(node)
    if get_op_name(node) not in ("view", "reshape") or not (base and steps.is_feature_map(base)):
        return False
    result, source = get_value(node), get_value(base)
    is_same = result.dtype == source.dtype and operators.has_same_shape(node, base)
    if not is_same or aliasing.find_writers(node):
        return False
    # Under no_grad a view stops the gradient, although its `requires_grad` is True.
    return not (source.requires_grad or result.requires_grad) or aliasing.can_move([], base, node)


def _deduplicate_activation(node: Node) -> None:
    """Compute an activation once: each block of a U-Net applies its own to the time embedding."""
    call = (node.target, node.args, node.kwargs)
    users = node.all_input_nodes[0].users
    first = min(user for user in users if (user.target, user.args, user.kwargs) == call)
    if first is node or aliasing.get_base(node) or any(map(aliasing.find_writers, (node, first))):
        return
    # The caller may overwrite a result, or ask for its gradient.
    is_returned = aliasing.is_graph_output(node) or aliasing.is_returned_with_gradient(first)
    if not is_returned and aliasing.can_move(node.all_input_nodes, first, node):
        aliasing.replace_uses(node, first)
        node.graph.erase_node(node)


def _match_silu(product: Node) -> None:
    """``x * sigmoid(x)``, as older models spell it."""
    if len(product.args) != 2 or product.kwargs or operators.is_in_place(product):
        return
    for x, gate in (product.args, product.args[::-1]):
        if not isinstance(gate, Node) or get_op_name(gate) != "sigmoid" or gate.args != (x,):
            continue
        is_private = len(gate.users) == 1 and not gate.kwargs and not operators.is_in_place(gate)
        can_move = aliasing.can_move(gate.all_input_nodes, gate, product)
        if is_private and get_value(x).is_floating_point() and can_move:
            editing.set_call(product, F.silu, x)
            product.graph.erase_node(gate)
            return


def _unroll_repeats(cat: Node) -> None:
    """List a piece several times in place of its ``repeat`` along the concatenated dimension.

    Causal layers pad with their first frame this way. A ``repeat`` is contiguous, and so would be
    the concatenation. A U-Net's padding by 0 before its skip connection counts as one repetition.
    """
    arguments = operators.get_arguments(cat)
    readers = operators.get_readers(cat)
    if not (steps.is_feature_map(cat) and all(map(convolutions.is_convolution, readers))):
        return
    if "out" in cat.kwargs or not isinstance(arguments["input"], tuple | list):
        return
    dim, pieces = get_constant(arguments["dim"]), []
    for piece in arguments["input"]:
        count = _count_repeats(piece, dim, cat)
        pieces += [operators.get_input(piece)] * count if count else [piece]
    editing.set_call(cat, torch.cat, pieces, dim)
    editing.erase_nodes({piece for piece in arguments["input"] if not piece.users})


def _count_repeats(piece: Node, dim: int, cat: Node) -> int:
    """How often `piece` repeats its input along `dim`, or 0 if `cat` cannot read that input."""
    # Only the method tiles its input. The function of einops may interleave or permute it.
    if get_op_name(piece) != "pad" and piece.target != "repeat":
        return 0
    source = operators.get_input(piece)
    if not (steps.is_feature_map(source) and steps.is_feature_map(piece)):
        return 0
    if aliasing.find_writers(piece) or aliasing.is_returned_with_gradient(piece):
        return 0
    if get_op_name(piece) == "pad":
        is_empty = set(windows.parse_padding(operators.get_arguments(piece)["pad"])) == {(0, 0)}
        if not is_empty or get_value(source).dtype != get_value(piece).dtype:
            return 0
    shape = list(get_value(source).shape)
    if len(shape) != get_value(piece).ndim or not aliasing.can_move([source], piece, cat):
        return 0
    size, shape[dim] = shape[dim], get_value(piece).shape[dim]
    counts = (
        n for n in range(1, _MAX_REPEATS + 1) if operators.is_known_equal(shape[dim], n * size)
    )
    return next(counts, 0) if operators.is_known_equal(shape, get_value(piece).shape) else 0
