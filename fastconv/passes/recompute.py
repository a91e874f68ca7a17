"""Lets a 1x1 layer in training compute its input as it loads it, forward and backward.

The result of a norm and its activation is otherwise stored by one pass, and kept for the weight's
gradient. The kernel for both gradients loads the norm's input anyway, for the activation's
derivative, so it can repeat those stages. That saves up to three passes and the kept tensor.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch.fx import Graph, Node

from ..planning import profitability
from ..problem import Stages
from . import join
from .fused_calls import FunctionalUpdate, FusedCall
from .operators import count_elements, get_value, is_known_equal


def recompute_layer_inputs(graph: Graph) -> None:
    """For the joint graph, once its calls are final."""
    for call in filter(None, map(FusedCall.from_node, list(graph.nodes))):
        if call.is_pointwise and len(call.results) == 1 and (value := call.final_value):
            _move_into_layers(call, value)


def _move_into_layers(call: FusedCall, value: Node) -> None:
    chain = call.program.epilogue[:-1]
    if not (join.is_self_contained(chain) and join.can_repeat_in_backward(call)):
        return
    readers: list[Any] = [
        FusedCall.from_node(user) or FunctionalUpdate.from_node(user)
        for user in sorted(value.users)
    ]
    if not all(reader and _can_recompute(reader, call, value) for reader in readers):
        return
    if {reader.program.kind for reader in readers} != {"forward", "backward"}:
        return
    stored = (each.make_plan() for each in (call, *readers))
    recomputed = (_prepend_input_stages(each, call.source, chain).make_plan() for each in readers)
    input_bytes = count_elements(value) * call.dtype.itemsize
    if profitability.should_recompute_input(stored, recomputed, input_bytes):
        chain = join.snapshot_operands(call)
        for reader in readers:
            _prepend_input_stages(reader, call.source, chain).update()
        call.erase()


def _can_recompute(reader: FusedCall, producer: FusedCall, value: Node) -> bool:
    """Whether `value` is the input of a 1x1 layer's call, and has no other role in it."""
    program = reader.program
    if program.kind not in ("forward", "backward") or get_value(value).dtype != producer.dtype:
        return False
    if value in reader.inputs[1:] or any(value in stage.operands for stage in program.stages):
        return False
    if not all(is_known_equal(size, 1) for size in get_value(reader.inputs[1]).shape[2:]):
        return False
    return program.kind == "backward" or reader.phase == producer.phase


def _prepend_input_stages(call: FusedCall, source: Node, chain: Stages) -> FusedCall:
    """`call` on the result of `chain` on `source`. The graph is unchanged until its `update`."""
    name = "prologue" if call.program.kind == "forward" else "input_prologue"
    chains: Any = {name: chain + getattr(call.program, name)}
    return replace(call, program=call.program._replace(**chains), inputs=(source, *call.inputs[1:]))
