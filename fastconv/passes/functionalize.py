"""Makes the joint graph functional again after `concat_elimination` has put stores into it.

Each store becomes a functional update that returns a new version of its buffer. Every later reader
gets its views from the latest version, so that Inductor can run all updates in place.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from ..ops.fused import MUTATING_OP_RESULT_COUNT
from ..torch_private import dynamo
from . import aliasing, calls, editing, joint_graph
from .fused_calls import FusedCall

_SLICE = torch.ops.aten.slice.Tensor


def functionalize_stores(graph: Graph) -> None:
    slices = graph.find_nodes(op="call_function", target=calls.slice_buffer)
    #: The latest version of each buffer.
    versions: dict[Any, Node] = {node.args[0]: node.args[0] for node in slices}  # type: ignore[misc]
    views = set(slices)
    for node in list(graph.nodes) if slices else ():
        if node in views:
            continue
        if aliasing.get_base(node) in views:
            views.add(node)
            continue
        targets = _get_targets(node)
        for view in [source for source in node.all_input_nodes if source in views]:
            if view not in targets:
                node.replace_input_with(view, _rebuild_view(view, versions, node))
                if "eager_input_vals" in node.meta:
                    joint_graph.record_input_values(node)
        if targets:
            _functionalize_call(node, targets, versions)
    graph.eliminate_dead_code()


def _get_targets(node: Node) -> list[Any]:
    call = FusedCall.from_node(node)
    return call.program.extract_operands(*call.inputs)[2] if call else []


def _rebuild_view(view: Any, versions: dict[Any, Node], before: Node) -> Node:
    """A copy of `view`, and of the views under it, on the latest version of its buffer."""
    if view.target is calls.slice_buffer:
        buffer, dim, start, stop = view.args[:4]
        if stop - start == editing.get_static_size(buffer.meta["val"].shape[dim]):
            return versions[buffer]
        return editing.insert_call(before, _SLICE, versions[buffer], dim, start, stop)
    source = _rebuild_view(view.args[0], versions, before)
    return editing.insert_call(before, view.target, source, *view.args[1:], **view.kwargs)


def _functionalize_call(node: Any, targets: list[Node], versions: dict[Any, Node]) -> None:
    buffers = list(dict.fromkeys(target.args[0] for target in targets))
    tensors, text = node.args
    function, kwargs = dynamo.make_functional_update(
        {"tensors": tensors[: -len(targets)], "program": text},
        "targets",
        [versions[buffer] for buffer in buffers],
        [(buffers.index(target.args[0]), *target.args[1:4]) for target in targets],
    )
    node.target, node.args, node.kwargs = function, (torch.ops.fastconv.fused_.default,), kwargs
    joint_graph.infer_value(node)
    for user in node.users:
        if user.target is operator.getitem:
            user.meta["val"] = node.meta["val"][user.args[1]]
    for index, buffer in enumerate(buffers, MUTATING_OP_RESULT_COUNT):
        versions[buffer] = editing.insert_getitem(node, index)
