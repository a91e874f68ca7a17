"""Changing a graph: what every rule uses to put its calls in."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from ..torch_private import dynamo
from . import aliasing, joint_graph
from .operators import get_value, is_joint

#: The keys of a node's meta that tell exporters and compilers where in the model it comes from.
_ORIGIN_KEYS = ("nn_module_stack", "source_fn_stack", "stack_trace", "module_name")
#: By the name of their class in SymPy.
_SIZE_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
}


def insert_node(before: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """`insert_call`, without a value in the joint graph."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args, kwargs)
    keys = (*_ORIGIN_KEYS, *joint_graph.PARTITION_KEYS)
    node.meta |= {key: before.meta[key] for key in keys if key in before.meta} | {"fastconv": True}
    return node


def insert_call(before: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Insert a call of any Python function. The arguments may hold nodes, at any depth.

    `fuse` runs the function on each call, and the backend's compiler traces through it, so it may
    apply autograd Functions. It must take any layout. If it overwrites arguments, such as running
    statistics, say so with `aliasing.record_writes`.
    """
    node = insert_node(before, function, *args, **kwargs)
    if is_joint(node):
        joint_graph.infer_value(node)
    return node


def insert_with_example(
    before: Node, function: Callable[..., Any], *args: Any, base: Node | None = None
) -> Node:
    """A call whose example value later rules read. If it is a view, `base` has its memory."""
    node = insert_call(before, function, *args)
    node.meta |= {"example_value": function(*map_arg(args, get_value)), "base": base}
    return node


def insert_model_call(before: Node, *call: Any, base: Node | None = None) -> Node:
    """`insert_with_example`, as if the model had written the call."""
    node = insert_with_example(before, *call, base=base)
    node.meta["fastconv"] = False
    return node


def insert_broadcast_view(before: Node, operand: Node, rank: int) -> Node:
    """`operand` with `rank` dimensions, since a stage takes one of fewer for a vector."""
    if index := (None,) * (rank - get_value(operand).ndim):
        return insert_with_example(before, operator.getitem, operand, index, base=operand)
    return operand


def insert_getitem(results: Node, index: int) -> Node:
    """One of a call's results."""
    item = insert_call(results, operator.getitem, results, index)
    results.append(item)
    return item


def insert_copies(before: Node, op: Any, inputs: Sequence[Node], option: Any) -> dict[Node, Node]:
    """Copy views of the joint graph's inputs in one call, ``op(inputs, option)``."""
    for input in inputs:
        joint_graph.hoist_view(input, before)
    call = insert_call(before, op, list(inputs), option)
    return {input: insert_getitem(call, index) for index, input in enumerate(inputs)}


def insert_empty(before: Node, like: torch.Tensor, order: Sequence[int]) -> Node | None:
    """Allocate a tensor whose strides decrease along `order`. None if its sizes are unavailable."""
    sizes = [_insert_size(before, dynamo.get_size_expression(like.shape[dim])) for dim in order]
    if None in sizes:
        return None
    aten, options = torch.ops.aten, {"dtype": like.dtype, "device": like.device}
    # The partitioner merges equal calls of any other allocating op.
    with like.fake_mode:  # type: ignore[attr-defined]
        empty = insert_call(before, aten.empty.memory_format, sizes, **options)
    return insert_call(before, aten.permute.default, empty, [*map(order.index, sorted(order))])


def _insert_size(before: Node, expression: Any) -> Any:
    """An int, or a node that computes `expression` from the graph's inputs, or else None."""
    if isinstance(expression, int) or expression.is_Integer:
        return int(expression)
    for input in before.graph.find_nodes(op="placeholder"):
        size = get_value(input)
        if isinstance(size, torch.SymInt) and dynamo.get_size_expression(size) == expression:
            return input
    function = _SIZE_OPERATORS.get(type(expression).__name__)
    terms = [_insert_size(before, term) for term in expression.args]
    if function is None or None in terms:
        return None
    insert = insert_call if is_joint(before) else insert_with_example
    return functools.reduce(functools.partial(insert, before, function), terms)


def set_call(node: Node, function: Callable[..., Any], *args: Any, spelling: str = "") -> None:
    """Compute the value of `node` with another call, which counts as the operator `spelling`."""
    node.op, node.target, node.args, node.kwargs = "call_function", function, args, {}
    if spelling:
        node.meta["spelling"] = spelling


def get_static_size(size: Any) -> int | None:
    """A size that is the same for all inputs of the graph, or else None. It adds no guard."""
    hint = dynamo.get_size_hint(size)
    return hint if dynamo.is_statically_true(size == hint) else None


def replace_value(old: Node, new: Node) -> None:
    """Give the users of `old` to `new`, a tensor in new memory and in any layout."""
    if not is_joint(old):  # An example describes the value of the model as written.
        new.meta["example_value"] = old.meta["example_value"]
    aliasing.replace_uses(old, new)


def replace_nodes(nodes: Sequence[Node], new: Node) -> None:
    """`replace_value` for the last of `nodes`, and remove them all."""
    replace_value(nodes[-1], new)
    erase_nodes(nodes)


def erase_nodes(nodes: Iterable[Node]) -> None:
    """Remove nodes that only each other read."""
    for node in sorted(nodes, reverse=True):
        node.graph.erase_node(node)
