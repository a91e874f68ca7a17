"""Keeps what a fused call's backward reads from being overwritten.

These passes run on the joint graph of forward and backward, after Inductor's own.
"""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ..ops import library
from ..ops.snapshots import SNAPSHOT
from ..torch_private import dynamo
from . import editing
from .aliasing import get_storage_root
from .joint_graph import is_input_view, mark_backward
from .weights import prepare_weights


def _allocate_like(input: Tensor) -> Tensor:
    return input.new_empty_strided(input.shape, input.stride())


_SNAPSHOT = library.define_op(
    "snapshot(Tensor input) -> Tensor",
    lambda input: _allocate_like(input).copy_(input),
    _allocate_like,
)


def protect_saved_inputs(graph: Graph) -> None:
    """Rewrite `graph` in place."""
    _copy_overwritten_inputs(graph)
    prepare_weights(graph)
    _batch_snapshots(graph)


def _copy_overwritten_inputs(graph: Graph) -> None:
    """Copy each input that the graph overwrites and that a fused backward reads.

    Inductor removes the model's own copy of such an input, so backward would read the new values.
    """
    mark_backward(graph)
    calls = graph.find_nodes(op="call_function", target=torch.ops.fastconv.fused.default)
    operands = (node for call in calls if call.meta["is_gradient"] for node in call.all_input_nodes)
    read = set(map(get_storage_root, operands))
    for input in filter(read.__contains__, dynamo.find_overwritten_inputs(graph)):
        readers = [user for user in input.users if not dynamo.is_input_write_back(user, input)]
        with graph.inserting_before(min(readers)):
            copy = graph.call_function(_SNAPSHOT, (input,))
        with input.meta["val"].fake_mode:
            copy.meta["val"] = _SNAPSHOT(input.meta["val"])
        for reader in readers:
            reader.replace_input_with(input, copy)


def _batch_snapshots(graph: Graph) -> None:
    """Take the snapshots of the graph's inputs in one call for each device and pair of dtypes.

    The graph is functional, so an input has the same value wherever the call is. An activation
    checkpoint has calls of its own, which backward repeats as eager PyTorch repeats its casts.
    """
    batches: dict[Any, list[tuple[Node, Node]]] = collections.defaultdict(list)
    calls = sorted(graph.find_nodes(op="call_function", target=SNAPSHOT))
    for call in calls:
        inputs: Any = call.args[0]
        if all(map(is_input_view, inputs)):
            for copy in call.users:
                input = inputs[copy.args[1]]
                kind = input.meta["val"].device, input.meta["val"].dtype, call.args[1]
                batches[(*kind, call.meta.get("ac_graph_id"))].append((input, copy))
    for (_, _, dtype, _), pairs in batches.items():
        first_call: Any = pairs[0][1].args[0]
        inputs = list(dict.fromkeys(input for input, _ in pairs))
        copies = editing.insert_copies(first_call, SNAPSHOT, inputs, dtype)
        for input, copy in pairs:
            editing.replace_nodes([copy], copies[input])
    for call in calls:
        if not call.users:
            graph.erase_node(call)
    for call in graph.find_nodes(op="call_function", target=SNAPSHOT):
        # Under an activation memory budget, the partitioner may recompute any other operator.
        call.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
