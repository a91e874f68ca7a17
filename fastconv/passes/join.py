"""Joins neighbouring fused calls, for inference and for training.

- A pointwise call that reads another call's last result continues that call's epilogue. A layer
  thus takes the statistics of the norm after it. Its input gradient adds the skip connection's,
  applies the activation's derivative, and takes the sums of the norm before it.
- A pointwise call whose result only fused calls read is inlined into each of them, where that
  moves fewer bytes. Its result is then neither written nor saved for backward.
- In inference, a pointwise call also joins a call whose value it only multiplies or adds, as the
  norm does in a spatially modulated ``norm(x) * conv(z)``.

In Dynamo's graph any node may overwrite a tensor, so each move of a read is checked. The joint
graph is functional, and writes to its inputs only at its very end.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import stages
from ..ops.snapshots import SNAPSHOT
from ..planning import profitability
from ..problem import Stage, Stages
from ..torch_private import dynamo
from . import aliasing, editing, report
from .fused_calls import FusedCall, apply_until_stable
from .joint_graph import is_input_view
from .operators import count_elements, get_value, is_joint, is_known_equal


def join_calls(graph: Graph) -> None:
    """For Dynamo's graph. `merge` orders the same rules for the joint graph."""
    apply_until_stable(graph, extend_epilogue)
    apply_until_stable(graph, _join_through_operand)
    apply_until_stable(graph, inline_into_readers)


def extend_epilogue(call: FusedCall) -> bool:
    """Append a pointwise reader of the call's final value to its epilogue."""
    if (value := call.final_value) is None:
        return False
    epilogue, is_stored = call.program.epilogue, len(value.users) > 1
    for reader in filter(None, map(FusedCall.from_node, sorted(value.users))):
        if not _can_continue(call, reader, value):
            continue
        # The joined call follows all that it reads, and precedes all that reads it.
        operands = set(reader.node.all_input_nodes) - {value}
        users = [user for result in call.results if result for user in result.users]
        position = min(users) if operands or is_joint(value) else call.node
        if not all(operand < position for operand in operands):
            continue
        if not (_can_move(call, position) and _can_move(reader, position)):
            continue
        appended = tuple(_pin_dtype(stage, reader, call) for stage in reader.program.epilogue)
        if not is_stored:
            kept = epilogue[:-1]
        elif appended == (stages.reduce_mean(),):
            kept = epilogue
        else:  # The reader computes from the values that the other readers load.
            kept = (*epilogue, stages.round_to(epilogue[-1].dtype))
        index = call.results.index(value)
        results = (*call.results[: index + is_stored], *reader.results, *call.results[index + 1 :])
        call.update(epilogue=kept + appended, results=results, before=position)
        report.append_entry(call.node, reader.node)
        reader.erase()
        if not is_stored:
            value.graph.erase_node(value)
        return True
    return False


def _pin_dtype(stage: Stage, old: FusedCall, new: FusedCall) -> Stage:
    """A stage of `old` that rounds to the same dtype when it runs in `new`."""
    if stage.kind not in ("store", "round") or stage.operands or old.dtype == new.dtype:
        return stage
    return stage._replace(dtype=stage.dtype or old.dtype)


def _can_continue(call: FusedCall, reader: FusedCall, value: Node) -> bool:
    appended = reader.program.epilogue
    if not reader.is_pointwise or _changes_shape(appended):
        return False
    preceding = call.program.epilogue[:-1]
    if preceding[-1:] and preceding[-1].kind == "max_pool" and len(value.users) == 1:
        return False  # Max-pooling stores its result first.
    if not can_append(call, appended):
        return False
    # The dtype of a call's input sets its precision, and the dtype of a mean.
    is_mixed = reader.dtype != call.dtype and [stage.kind for stage in appended] != ["moments"]
    has_fp64 = torch.float64 in (reader.dtype, call.dtype)
    if is_mixed and (has_fp64 or stages.reduce_mean() in appended):
        return False
    # An input's gradient may be added to the weight's, which exists only when the call ends.
    operands = set(reader.node.all_input_nodes) - {value}
    is_same_phase = reader.phase == call.phase
    return is_same_phase and reader.reads_as_source_only(value) and not operands & {*call.results}


def can_append(call: FusedCall, appended: Stages) -> bool:
    """Whether one launch can run the call's epilogue and then `appended`."""
    is_supported = (
        call.is_pointwise or stages.can_run_in_conv(appended) or _should_sum_channels(call)
    )
    return is_supported and _can_concatenate(call.program.epilogue[:-1], appended)


def _should_sum_channels(call: FusedCall) -> bool:
    params = call.program.params
    if call.program.kind != "forward" or params.transposed or params.algorithm == "direct":
        return False
    sizes = map(dynamo.get_size_hint, get_value(call.inputs[1]).shape[:2])
    return profitability.should_sum_channels(call.dtype, params.groups, *sizes)


def inline_into_readers(call: FusedCall) -> bool:
    """Repeat a pointwise call at the start of each reader, and remove it."""
    inlined, value = call.program.epilogue[:-1], call.final_value
    if not call.is_pointwise or value is None or len(call.results) > 1:
        return False
    readers: list[Any] = [FusedCall.from_node(user) for user in value.users]
    if not all(r and r.reads_as_source_only(value) and _can_prepend(inlined, r) for r in readers):
        return False
    if get_value(value).dtype != call.dtype or not _is_inlining_profitable(call, value, readers):
        return False
    if not all(_can_move(call, reader.node) for reader in readers):
        return False
    if any(user.meta.get("is_gradient") != value.meta.get("is_gradient") for user in value.users):
        if not can_repeat_in_backward(call):
            return False
        inlined = snapshot_operands(call)
    for reader in readers:
        if reader.is_pointwise:
            reader.update(call.source, epilogue=inlined + reader.program.epilogue)
        else:
            reader.update(call.source, prologue=inlined + reader.program.prologue)
        report.prepend_entry(reader.node, call.node)
    call.erase()
    return True


def can_repeat_in_backward(call: FusedCall) -> bool:
    """Whether the graph's inputs that a pointwise call reads are vectors, which are cheap to copy.

    The caller may overwrite any input before backward runs.
    """
    inputs = filter(is_input_view, call.node.all_input_nodes)
    return not any(node is call.inputs[0] or _count_bytes(node) for node in inputs)


def snapshot_operands(call: FusedCall) -> Stages:
    """The stages before a pointwise call's store, with a copy in place of each graph input."""
    inputs = filter(is_input_view, call.node.all_input_nodes)
    snapshots = {n: editing.insert_copies(call.node, SNAPSHOT, [n], None)[n] for n in inputs}
    return call.program.map_operands(lambda node: snapshots.get(node, node)).epilogue[:-1]


def _join_through_operand(reader: FusedCall) -> bool:
    """Join a call with the call that stores the factor or the term of one of its stages.

    One of the two must be pointwise. Its stages before that product or sum run on its source,
    while the other call's value waits in `aux`.
    """
    epilogue = reader.program.epilogue
    for index, stage in enumerate(epilogue):
        operand = stage.operands[0] if stage.kind in ("add", "mul") and stage.operands else None
        producer = FusedCall.from_final_value(operand)
        if not (operand and producer and _is_private_operand(operand, producer, reader)):
            continue
        if producer.is_pointwise and _can_move(producer, reader.node):
            if combined := _merge_stages(stage, producer.source, producer.program.epilogue[:-1]):
                reader.replace_stage(index, combined)
                report.prepend_entry(reader.node, producer.node)
                producer.erase()
                return True
        elif reader.is_pointwise and (
            combined := _merge_stages(stage, reader.source, epilogue[:index])
        ):
            reader.update(operand, epilogue=combined + epilogue[index + 1 :])
            extend_epilogue(producer)
            return True
    return False


def _is_private_operand(value: Node, producer: FusedCall, reader: FusedCall) -> bool:
    """Whether `value` is stored for one stage of `reader` alone, and has its value's type."""
    chain = reader.program.stages
    uses = [*reader.inputs, *(operand for stage in chain for operand in stage.operands)]
    if len(value.users) > 1 or uses.count(value) > 1:
        return False
    if any(spec.uses_aux or spec.changes_shape for spec in map(stages.get_spec, chain)):
        return False
    example, stored = get_value(value), get_value(reader.results[0])
    is_same_shape = stored is not None and is_known_equal(example.shape, stored.shape)
    return is_same_shape and example.dtype == producer.dtype == reader.dtype


def _merge_stages(stage: Stage, source: Node, inlined: Stages) -> Stages:
    """Stages that add `inlined` of `source` to the value, or multiply by it. Empty if none can."""
    if not is_self_contained(inlined):
        return ()
    load = stages.evaluate("aux:0;value:2", [source])
    return load, *inlined, stages.evaluate(f"{stage.kind}:0,1;value:6")


def is_self_contained(chain: Stages) -> bool:
    """Whether it is elementwise and leaves `aux` alone, so that it can run in any other chain."""
    return all(spec.is_elementwise and not spec.uses_aux for spec in map(stages.get_spec, chain))


def _can_prepend(inlined: Stages, reader: FusedCall) -> bool:
    if reader.is_pointwise:
        is_pooled = any(stage.kind == "max_pool" for stage in inlined)
        return not is_pooled and _can_concatenate(inlined, reader.program.epilogue)
    if any(stage.window for stage in inlined):  # A prologue's pixels may be reordered.
        return False
    prologue = reader.program.prologue
    return stages.can_run_in_conv(inlined) and stages.can_concatenate(inlined, prologue)


def _is_inlining_profitable(call: FusedCall, value: Node, readers: Collection[FusedCall]) -> bool:
    if not is_joint(value):  # The examples of Dynamo's graph do not have our strides.
        return len(readers) == 1
    return profitability.should_inline(
        len(readers),
        read_bytes=sum(map(_count_bytes, call.node.all_input_nodes)),
        value_bytes=_count_bytes(value),
        has_conv_reader=not all(reader.is_pointwise for reader in readers),
        channels_last=is_known_equal(get_value(call.inputs[0]).stride(1), 1),
    )


def _count_bytes(node: Node) -> int:
    """The bytes that reading a tensor moves. One that does not vary by pixel counts as 0."""
    tensor = get_value(node)
    if tensor.ndim < 3 or all(is_known_equal(stride, 0) for stride in tensor.stride()[2:]):
        return 0
    return count_elements(node) * tensor.itemsize


def _can_move(call: FusedCall, position: Node) -> bool:
    """Whether the call's tensors have the same values at `position`."""
    return aliasing.can_move(call.node.all_input_nodes, call.node, position)


def _can_concatenate(first: Stages, second: Stages) -> bool:
    """A launch may change the shape once, and then runs the stages that follow as its epilogue."""
    if _changes_shape(first) and not stages.can_run_in_conv(second):
        return False
    epilogue = tuple(itertools.takewhile(_keeps_shape, first[::-1]))[::-1]
    return stages.can_concatenate(epilogue, second)


def _keeps_shape(stage: Stage) -> bool:
    return not stages.get_spec(stage).changes_shape


def _changes_shape(epilogue: Stages) -> bool:
    return not all(map(_keeps_shape, epilogue))
