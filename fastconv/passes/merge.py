"""The passes over AOTAutograd's joint graph, which join calls across their autograd Functions."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import stages
from ..planning import profitability
from ..problem import Stage
from ..stages.program import Program
from . import compiler_boundary, concat_elimination, editing, join, recompute
from .functionalize import functionalize_stores
from .fused_calls import FUSED_OP, FusedCall, apply_until_stable, insert_pointwise_call
from .joint_graph import is_dense_channels_last, is_generated, mark_backward, record_input_values
from .operators import count_elements, get_value, has_same_shape, is_known_equal

_ALIASES = (torch.ops.aten.alias.default, torch.ops.aten.detach.default)
_SLICE = torch.ops.aten.slice.Tensor
#: Of a sum in one launch. Each term takes as many registers as the tile itself.
_MAX_TERMS = 5


def merge_fused_calls(graph: Graph) -> None:
    """Rewrite `graph` in place."""
    if not graph.find_nodes(op="call_function", target=FUSED_OP):
        return
    _skip_aliases(graph)
    graph.eliminate_dead_code()
    mark_backward(graph)
    for node in list(graph.nodes):
        _convert_gradient_sum(node)
    # Convolutions go first: a pass that joins an epilogue costs no read of its own.
    for rule in (
        _reuse_sum,
        _extend_conv_epilogue,
        _read_padded_interior,
        join.inline_into_readers,
        join.extend_epilogue,
        _hoist_gradient_pass,
    ):
        apply_until_stable(graph, rule)
    concat_elimination.eliminate_concats(graph)
    compiler_boundary.leave_passes_to_inductor(graph)
    recompute.recompute_layer_inputs(graph)
    functionalize_stores(graph)
    graph.lint()


def _extend_conv_epilogue(call: FusedCall) -> bool:
    return not call.is_pointwise and join.extend_epilogue(call)


def _skip_aliases(graph: Graph) -> None:
    """Saving a tensor for backward leaves alias nodes between a call and its readers."""
    for node in graph.nodes:
        source = node
        while source.target in _ALIASES:
            source = source.args[0]
        if source is not node:
            for user in [user for user in node.users if user.target is FUSED_OP]:
                user.replace_input_with(node, source)


def _convert_gradient_sum(node: Node) -> None:
    """Turn autograd's sum of the gradients of a value with several readers into a pointwise call.

    That call then joins the call that computes a term, or else the calls that read the sum.
    """
    if not _is_gradient_sum(node) or not is_dense_channels_last(node.meta["val"]):
        return  # A view of the sum depends on its strides.
    sums, terms = [node], list(node.all_input_nodes)
    while len(terms) < _MAX_TERMS:
        inner = next((t for t in terms if _is_gradient_sum(t) and len(t.users) == 1), None)
        if inner is None or not set(terms).isdisjoint(inner.all_input_nodes):
            break
        sums.append(inner)
        terms = [*(term for term in terms if term is not inner), *inner.all_input_nodes]
    private_terms = [term for term in terms if len(term.users) == 1]
    producers = {t: call for t in private_terms if (call := FusedCall.from_final_value(t))}
    unpools = {term: call for term, call in producers.items() if _is_unpool_call(call)}
    # The latest call can wait for the other terms. A call that starts from zeros is only added.
    first = max(producers.keys() - unpools.keys(), default=None)
    if first is None:
        readers = [FusedCall.from_node(user) for user in node.users]
        is_inlined = all(reader and reader.reads_as_source_only(node) for reader in readers)
        if not (is_inlined or unpools) or any(map(is_generated, terms)):
            return
        if (first := next((term for term in terms if term not in unpools), None)) is None:
            return
    added = [
        unpools[term].program.epilogue[0] if term in unpools else Stage("add", (term,))
        for term in terms
        if term is not first
    ]
    total = insert_pointwise_call(node, first, *added, stages.store())
    editing.replace_nodes(sums[::-1], *total.results)
    for unpool in unpools.values():
        unpool.erase()


def _is_gradient_sum(node: Node) -> bool:
    if node.target is not torch.ops.aten.add.Tensor or node.kwargs or not node.meta["is_gradient"]:
        return False
    total = get_value(node)
    terms = [t for t in node.all_input_nodes if getattr(get_value(t), "dtype", None) == total.dtype]
    return total.ndim >= 3 and len(terms) == 2 and all(has_same_shape(t, node) for t in terms)


def _is_unpool_call(call: FusedCall) -> bool:
    """Whether it is a call of `pooling.run_unpool`."""
    kinds = [stage.kind for stage in call.program.epilogue]
    strides = call.inputs[0].meta["val"].stride()
    return kinds == ["unpool", "store"] and all(is_known_equal(stride, 0) for stride in strides)


def _reuse_sum(call: FusedCall) -> bool:
    """Replace a call that only sums a gradient, if the call that stored the gradient has that sum.

    The two norms at the end of a block with a projection shortcut need the same sum.
    """
    value, total = call.inputs[0], stages.reduce_sum()
    if call.program != Program("pointwise", (), (total,)):
        return False
    producer, result = FusedCall.from_result(value), call.results[0]
    if not (producer and producer.is_pointwise and producer.phase == call.phase):
        return False
    ending = stages.store(), stages.round_to(call.dtype), total
    if producer.program.epilogue[-3:] != ending or producer.results[-2] is not value:
        return False
    if result is None or (existing := producer.results[-1]) is None or existing > result:
        return False
    # A copy, since each sum may become the gradient of a parameter.
    result.replace_all_uses_with(
        editing.insert_call(result, torch.ops.aten.clone.default, existing)
    )
    call.erase()
    return True


def _hoist_gradient_pass(call: FusedCall) -> bool:
    """Move a backward call's prologue and bias sum into the call that stores its gradient.

    That saves a pass over the gradient, unless one kernel computes both gradients and runs them.
    """
    program, grad = call.program, call.source
    # Backward, a concatenation is a slice of the channels. Its sums are a slice of all channels'.
    is_slice = grad.target is _SLICE and grad.args[1:2] == (1,) and not program.prologue
    unsliced: Any = grad.args[0] if is_slice else grad
    producer = FusedCall.from_final_value(unsliced)
    if program.kind != "backward" or not program.needs[1]:
        return False
    if not (producer and (program.prologue or program.needs[2]) and producer.dtype == call.dtype):
        return False
    if producer.phase != call.phase or not call.reads_as_source_only(grad):
        return False
    if program.prologue and len(grad.users) > 1:
        return False
    hoisted = [*program.prologue, stages.store()] if program.prologue else []
    if program.needs[2]:
        bias_dtype = program.weight_grad_dtype or call.inputs[1].meta["val"].dtype
        hoisted += [stages.round_to()] * bool(hoisted) + [stages.reduce_sum(dtype=bias_dtype)]
    if not (join.can_append(producer, tuple(hoisted)) and _has_gradient_pass(call)):
        return False
    new, results = insert_pointwise_call(call.node, unsliced, *hoisted).results, list(call.results)
    if program.needs[2] and (bias_grad := results.pop()):
        sums = new[-1]
        if is_slice:
            sums = editing.insert_call(call.node, _SLICE, sums, 0, *grad.args[2:])
        editing.replace_nodes([bias_grad], sums)
    source = new[0] if program.prologue else grad
    call.update(source, results, prologue=(), needs=(*program.needs[:2], False))
    join.extend_epilogue(producer)
    return True


def _has_gradient_pass(call: FusedCall) -> bool:
    """Whether a backward call's prologue or bias sum takes a launch of its own."""
    weight, grad = map(get_value, call.inputs[1:])
    if call.program.params.groups == 1 and not is_known_equal(weight[0, 0].numel(), 1):
        return True  # No kernel computes both gradients of such a filter.
    if (plan := call.make_plan()) is None:
        return False
    return profitability.has_pack_pass(plan, count_elements(call.source) * grad.itemsize)


def _read_padded_interior(call: FusedCall) -> bool:
    """Let later calls read a padded value from its padding's result, so that it is stored once.

    In a residual block, the sum reads the value that the first convolution pads.
    """
    stage, source, padded = call.program.epilogue[:1], call.source, call.final_value
    if not (call.is_pointwise and padded and call.program.epilogue[1:] == (stages.store(),)):
        return False
    producer = FusedCall.from_result(source)
    if not stages.get_spec(stage[0]).is_padding or len(source.users) == 1:
        return False
    if not (producer and producer.is_pointwise and producer.results == (source,)):
        return False
    readers: Any = [FusedCall.from_node(user) for user in source.users if user is not call.node]
    if not all(r and r.is_pointwise and r.phase == call.phase for r in readers):
        return False
    if any(reader.node < padded or source in reader.inputs for reader in readers):
        return False
    interior, position = padded, min(reader.node for reader in readers)
    for dim, (size, _, start) in enumerate(stage[0].window, 2):
        stop = start + 1 - size or sys.maxsize
        interior = editing.insert_call(position, _SLICE, interior, dim, start, stop)
    for reader in readers:
        reader.node.replace_input_with(source, interior)
        record_input_values(reader.node)
    return True
