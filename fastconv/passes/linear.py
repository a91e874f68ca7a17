"""Moves operators on a feature map's last dimension back to its channels, as ConvNeXt needs.

Such a block permutes the channels last, normalises them, applies linear layers with elementwise
operators between them, and permutes the channels back. Here the linear layers become 1x1
convolutions, and the rest can join their launches.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ..runtime.target import can_run_kernels
from . import aliasing, channel_ops, convolutions, editing, operators, regions, steps
from .channel_ops import insert_channel_view
from .editing import insert_model_call
from .operators import get_constant, get_op_name, get_value, is_known_equal

PERMUTATIONS = ("permute", "transpose", "movedim")
_NORMS = ("layer_norm", "rms_norm")
#: Of a norm that is written by hand.
_SUMS = ("mean", "sum")
_CONVOLUTIONS = {3: torch.conv1d, 4: torch.conv2d, 5: torch.conv3d}


def rewrite_block(first: Node) -> None:
    """Rewrite the block that starts with the permutation `first`, if it is one."""
    source: Any = first.args[0] if first.args else None
    if not (steps.is_feature_map(source) and _follows_convolution(source)):
        return
    rank = get_value(source).ndim
    to_last, to_first = (0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))
    if _get_permutation(first) != to_last or not (block := _match_block(first, to_first)):
        return
    moved = {first: source}
    for node in block:
        if _get_permutation(node) == to_first:
            aliasing.replace_uses(node, moved[node.all_input_nodes[0]])
        elif steps.is_plane_norm(node, 1):
            _move_plane_norm(node, moved[node.all_input_nodes[0]], to_first, to_last)
        else:
            moved[node] = _insert_moved(node, moved, to_first)
    editing.erase_nodes(block)
    if not first.users:
        first.graph.erase_node(first)


def _follows_convolution(node: Node, depth: int = 8) -> bool:
    """Whether its dimension 1 is the channels of a convolution, and not a sequence's tokens."""
    if convolutions.is_convolution(node):
        return True
    if aliasing.returns_view(node) or not depth or get_op_name(node) in ("linear", "matmul"):
        return False
    inputs = filter(steps.is_feature_map, node.all_input_nodes)
    same = (n for n in inputs if operators.has_same_shape(n, node))
    return any(_follows_convolution(input, depth - 1) for input in same)


def _match_block(first: Node, to_first: tuple[int, ...]) -> list[Node]:
    """The nodes after `first`, up to the permutations that undo it. Empty if one cannot move."""
    block, inside = [], {first}
    pending = {user for user in first.users if not operators.is_metadata(user)}
    while pending:
        pending.remove(node := min(pending))
        block.append(node)
        if _get_permutation(node) == to_first:
            # It will be the same tensor as its input, and so get that one's whole gradient.
            input = node.all_input_nodes[0]
            is_shared = len(input.users) > 1 or aliasing.get_base(input)
            if is_shared and aliasing.is_returned_with_gradient(node):
                return []
        elif not steps.is_plane_norm(node, 1):
            if not _can_move_to_channels(node, inside):
                return []
            inside.add(node)
            pending.update(node.users)
    # Elementwise operators alone gain nothing, and a bare view must stay one.
    has_layer = any(get_op_name(node) in ("linear", *_NORMS, *_SUMS) for node in block)
    is_bare = any(_get_permutation(user) == to_first for user in first.users)
    if not has_layer or is_bare:
        return []
    # A permutation under no_grad stops the gradient, so it cannot be removed.
    return block if aliasing.can_move([], first, block[-1]) else []


def _can_move_to_channels(node: Node, inside: set[Node]) -> bool:
    if not steps.is_feature_map(node) or "spelling" in node.meta:
        return False
    name, arguments, shape = get_op_name(node), operators.get_arguments(node), get_value(node).shape
    others = [n for n in node.all_input_nodes if n not in inside]
    tensors = [n for n in others if isinstance(get_value(n), Tensor)]
    if not all(map(steps.is_supported_tensor, tensors)):
        return False
    ranks = [get_value(tensor).ndim for tensor in tensors]
    if name in _SUMS:
        dim, last = get_constant(arguments["dim"]), len(shape) - 1
        is_plain = arguments["dtype"] is None and "out" not in node.kwargs
        return is_plain and arguments["keepdim"] and dim in (-1, last, (-1,), (last,))
    if name in ("linear", *_NORMS):
        if any(arguments.get(key) in inside for key in ("weight", "bias")):
            return False
        if name == "linear":
            if _may_lose_precision(get_value(node)):
                return False
            has_bias = arguments["bias"] is not None
            is_matrix = ranks == [2, 1][: 1 + has_bias]
            return is_matrix and (not has_bias or get_value(tensors[1]).shape == shape[-1:])
        eps = get_constant(arguments["eps"])
        is_constant = isinstance(eps, float | int) or arguments["eps"] is None
        return is_constant and len(get_constant(arguments["normalized_shape"])) == 1
    if aliasing.returns_view(node) or aliasing.get_base(node) not in (None, *inside):
        return False
    pixel_sizes = [size for tensor in tensors for size in get_value(tensor).shape[1:-1]]
    is_small = all(is_known_equal(size, 1) for size in pixel_sizes)
    inner_shapes = [get_value(n).shape for n in inside.intersection(node.all_input_nodes)]
    has_same_pixels = all(is_known_equal(inner[:-1], shape[:-1]) for inner in inner_shapes)
    can_broadcast = is_small and set(ranks) <= {0, 1, len(shape)}
    return has_same_pixels and can_broadcast and regions.is_pointwise(node)


def _may_lose_precision(output: Tensor) -> bool:
    """Whether a convolution could use TF32 where a linear layer must not, as by default."""
    is_strict = torch.backends.cuda.matmul.fp32_precision != "tf32"  # Dynamo guards on this flag.
    return output.dtype is torch.float32 and is_strict and can_run_kernels(output)


def _insert_moved(node: Node, moved: dict[Node, Node], to_first: tuple[int, ...]) -> Node:
    """The same operator on tensors whose channels are dimension 1."""
    name, arguments, rank = get_op_name(node), operators.get_arguments(node), len(to_first)

    def move(argument: Any) -> Any:
        if argument in moved or not isinstance(get_value(argument), Tensor):
            return moved.get(argument, argument)
        if get_value(argument).ndim == rank:
            return insert_model_call(node, torch.permute, argument, to_first, base=argument)
        return insert_channel_view(argument, rank, node) if get_value(argument).ndim else argument

    if name == "linear":
        weight = arguments["weight"]
        shape = (*get_constant(get_value(weight).shape), *[1] * (rank - 2))
        weight = insert_model_call(node, torch.reshape, weight, shape, base=weight)
        input, bias = move(arguments["input"]), arguments["bias"]
        copy = editing.insert_call(node, _CONVOLUTIONS[rank], input, weight, bias)
    elif name in _SUMS:
        copy = editing.insert_call(node, getattr(torch, name), move(arguments["input"]), 1, True)
    elif name in _NORMS:
        dtype = torch.promote_types(get_value(arguments["input"]).dtype, torch.float32)
        eps = torch.finfo(dtype).eps if arguments["eps"] is None else get_constant(arguments["eps"])
        tensors = [move(arguments.get(key)) for key in ("input", "weight", "bias")]
        function = channel_ops.apply_channel_norm
        copy = editing.insert_call(node, function, *tensors, eps, name == "rms_norm")
        copy.meta["spelling"] = name
    else:
        args, kwargs = map_arg((node.args, node.kwargs), move)
        with node.graph.inserting_before(node):
            copy = node.graph.create_node(node.op, node.target, args, kwargs)
        copy.meta = {key: value for key, value in node.meta.items() if key != "written"}
    base = moved.get(aliasing.get_base(node))  # type: ignore[arg-type]
    example = get_value(node).permute(to_first)
    copy.meta |= {"fastconv": False, "example_value": example, "base": base}
    aliasing.record_writes(copy, [base])
    return copy


def _move_plane_norm(node: Node, input: Node, to_first: Any, to_last: Any) -> None:
    """Its users stay on the last dimension. ConvNeXt V2's response normalisation has one."""
    dims = tuple(range(2, len(to_first)))
    norm = editing.insert_call(node, torch.linalg.vector_norm, input, 2, dims, True)
    norm.meta |= {"fastconv": False, "example_value": get_value(node).permute(to_first)}
    aliasing.replace_uses(node, insert_model_call(node, torch.permute, norm, to_last, base=norm))


def _get_permutation(node: Node) -> tuple[int, ...] | None:
    """The order of dimensions that a ``permute``, a ``transpose`` or a ``movedim`` gives."""
    name = get_op_name(node)
    if name not in PERMUTATIONS or node.kwargs or not aliasing.get_base(node):
        return None
    # On an empty tensor whose sizes are the indices of its dimensions.
    probe = torch.empty(tuple(range(get_value(node).ndim)), device="meta")
    return tuple(getattr(probe, name)(*get_constant(node.args[1:])).shape)
