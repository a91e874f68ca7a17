"""Prepares the weights of a joint graph's fused convolutions together, ahead of the first.

A weight takes part if autocast rounds it, or if its convolution would otherwise need a launch to
change its dtype or order. Backward reads the copy only of a weight that autocast rounds: eager
PyTorch saves any other weight itself, and so sees an update between forward and backward.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from .. import stages
from ..ops import weights
from ..ops.snapshots import SNAPSHOT
from ..ops.tracing import TracedCall
from ..planning import profitability
from ..stages.program import Program, from_text, to_text
from . import editing, joint_graph
from .fused_calls import FUSED_OP


class _WeightReader(NamedTuple):
    """A fused convolution: a call of `fused`, or the functional form of a call of `fused_`."""

    node: Node
    program: Program
    tensors: list[Node]

    @classmethod
    def from_node(cls, node: Any) -> _WeightReader | None:
        if node.target is FUSED_OP:
            tensors, text = node.args
        elif node.args and node.args[0] is torch.ops.fastconv.fused_.default:
            tensors, text = node.kwargs["tensors"], node.kwargs["program"]
        else:
            return None
        program = from_text(text)
        return cls(node, program, tensors) if program.kind in ("forward", "backward") else None

    @property
    def dtype(self) -> torch.dtype:
        return self.tensors[0].meta["val"].dtype

    def replace_weight(self, weight: Node, is_reordered: bool) -> None:
        """The weight's gradient keeps its dtype and strides."""
        program, old_dtype = self.program, self.tensors[1].meta["val"].dtype
        if any(program.needs[1:]):
            dtype = program.weight_grad_dtype or old_dtype
            program = program._replace(
                weight_grad_dtype=None if dtype == weight.meta["val"].dtype else dtype,
                contiguous_weight_grad=is_reordered and program.needs[1],
            )
        tensors, text = [self.tensors[0], weight, *self.tensors[2:]], to_text(program)
        if self.node.target is FUSED_OP:
            self.node.args = tensors, text
        else:
            self.node.kwargs = {**self.node.kwargs, "tensors": tensors, "program": text}
        joint_graph.record_input_values(self.node)


#: For each view of a graph input, the calls that read it as their weight, in order.
_Readers = dict[Node, list[_WeightReader]]


def prepare_weights(graph: Graph) -> None:
    """Rewrite `graph` in place. `joint_graph.mark_backward` must have run."""
    readers: _Readers = collections.defaultdict(list)
    for call in filter(None, map(_WeightReader.from_node, graph.nodes)):
        if _is_snapshot(call.tensors[1]) or not call.node.meta["is_gradient"]:
            readers[call.tensors[1]].append(call)
    groups: dict[Any, _Readers] = collections.defaultdict(dict)
    for weight, calls in readers.items():
        if source := _find_source(weight, calls):
            value, dtype = source.meta["val"], calls[0].dtype
            # An activation checkpoint has a call of its own, which backward repeats.
            key = dtype, value.dtype, value.device, joint_graph.get_phase(calls[0].node)
            groups[key].setdefault(source, []).extend(calls)
    for (dtype, *_), group in groups.items():
        for batch in _split_by_size(group, dtype):
            _insert_preparation(batch, dtype)
    for snapshot in graph.find_nodes(op="call_function", target=SNAPSHOT):
        if not any(item.users for item in snapshot.users):
            editing.erase_nodes([snapshot, *snapshot.users])


def _is_snapshot(weight: Node) -> bool:
    return bool(weight.args) and getattr(weight.args[0], "target", None) is SNAPSHOT


def _find_source(weight: Any, calls: list[_WeightReader]) -> Node | None:
    """The view of a graph input from which `weight` should be prepared, if any."""
    first, source = calls[0], weight
    input = first.tensors[0].meta["val"]
    if is_snapshot := _is_snapshot(weight):
        source = weight.args[0].args[0][weight.args[1]]
    if not (joint_graph.is_input_view(source) and weights.can_prepare(source.meta["val"])):
        return None
    if first.node.meta["is_gradient"] or any(call.dtype != input.dtype for call in calls):
        return None
    if is_snapshot:
        is_only_weight = set(weight.users) == {call.node for call in calls}
        return source if is_only_weight and weight.meta["val"].dtype == input.dtype else None
    return source if _saves_launch(first.program, input, source.meta["val"]) else None


def _saves_launch(program: Program, input: Any, weight: Any) -> bool:
    if weight.dtype == input.dtype and weights.has_channels_last_order(weight):
        return False
    with weight.fake_mode:
        prepared = weights.allocate_prepared(weight, input.dtype)
    forward = Program("forward", (), (stages.store(),), program.params)
    calls = [TracedCall.from_tensors(forward, (input, each)) for each in (weight, prepared)]
    entries = [call.make_entry() for call in calls if call]
    problems = [problem for entry in entries for problem, _ in entry.passes]
    if len(problems) < 2:  # A size depends on data, or the output is empty.
        return False
    device = entries[0].device_properties
    return profitability.should_prepare_weight(problems[0], problems[1], device)


def _split_by_size(group: _Readers, dtype: torch.dtype) -> Iterator[_Readers]:
    batch: _Readers = {}
    batch_bytes = 0
    for source, calls in group.items():
        size = source.meta["val"].numel() * dtype.itemsize
        if batch and batch_bytes + size > profitability.MAX_PREPARED_BYTES:
            yield batch
            batch, batch_bytes = {}, 0
        batch[source], batch_bytes = calls, batch_bytes + size
    yield batch


def _insert_preparation(batch: _Readers, dtype: torch.dtype) -> None:
    first = min(call.node for calls in batch.values() for call in calls)
    text = to_text(weights.make_weights_program(dtype))
    for source, copy in editing.insert_copies(first, FUSED_OP, list(batch), text).items():
        # Backward must not recompute the copies from parameters that an optimizer has updated.
        copy.all_input_nodes[0].meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
        for call in batch[source]:
            call.replace_weight(copy, not weights.has_channels_last_order(source.meta["val"]))
