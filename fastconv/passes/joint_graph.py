"""What the passes over AOTAutograd's joint graph of forward and backward share."""

from __future__ import annotations

import contextlib
from typing import Any

from torch.fx import Graph, Node, map_arg

from .. import torch_private
from .aliasing import get_base, get_storage_root
from .operators import get_op_name, get_value, is_joint, is_known_equal

#: The keys of a node's meta by which the partitioner places it.
PARTITION_KEYS = ("recompute", "ac_graph_id", "partitioner_tag", "is_gradient")


def mark_backward(graph: Graph) -> None:
    """Set ``meta["is_gradient"]`` to whether the node depends on an output's gradient."""
    for node in graph.nodes:
        tangent = node.op == "placeholder" and "tangent" in str(node.target)
        node.meta["is_gradient"] = tangent or any(
            source.meta["is_gradient"] for source in node.all_input_nodes
        )


def get_phase(node: Node) -> tuple[Any, ...]:
    """Nodes in different phases run at different times, or a different number of times."""
    return tuple(map(node.meta.get, ("is_gradient", "recompute", "ac_graph_id")))


def infer_value(node: Node, function: Any = None) -> None:
    """Set ``meta["val"]`` by calling `function`, by default the node's own, on fake tensors."""
    record_input_values(node)
    args, kwargs = node.meta["eager_input_vals"]
    tensors = torch_private.find_tensors((args, kwargs))
    with tensors[0].fake_mode if tensors else contextlib.nullcontext():  # type: ignore[attr-defined]
        node.meta["val"] = (function or node.target)(*args, **kwargs)  # type: ignore[operator]
    node.meta.pop("tensor_meta", None)


def record_input_values(node: Node) -> None:
    """Inductor gives a custom op's arguments the strides of these values."""
    node.meta["eager_input_vals"] = map_arg((node.args, node.kwargs), get_value)


def is_generated(node: Node) -> bool:
    """Whether Inductor computes it in a kernel of its own making, which can store it anywhere."""
    if not is_joint(node):
        return False
    root = get_storage_root(node)
    is_extern = get_op_name(root) in ("getitem", "convolution", "mm", "addmm", "bmm")
    return root.op == "call_function" and not is_extern


def is_dense_channels_last(tensor: Any) -> bool:
    if tensor.ndim < 3:
        return False
    stride = 1
    for dim in (1, *range(tensor.ndim - 1, 1, -1), 0):
        if not (is_known_equal(tensor.shape[dim], 1) or is_known_equal(tensor.stride(dim), stride)):
            return False
        stride *= tensor.shape[dim]
    return True


def is_input_view(node: Node) -> bool:
    """Whether `node` is an input of the graph, or a view that depends on inputs alone."""
    if get_base(node) is None:
        return node.op == "placeholder"
    return all(map(is_input_view, node.all_input_nodes))


def hoist_view(view: Node, before: Node) -> None:
    """Move a node for which `is_input_view` holds ahead of `before`."""
    if view > before:
        for source in view.all_input_nodes:
            hoist_view(source, before)
        before.prepend(view)
