"""The rules for values that need no gradient. Each emits a small program, which `join` extends."""

from __future__ import annotations

from typing import Any

from .. import stages
from ..planning import profitability
from ..problem import Stage
from ..stages.program import Program
from . import editing, report, windows
from .chains import OpChain
from .convolutions import ConvMatch
from .fused_calls import insert_fused_call, insert_pointwise_call, is_stored
from .operators import get_constant, get_op_name, get_readers, get_value
from .steps import Step


def fuse_chain(chain: OpChain) -> None:
    """A convolution and the steps that follow it, or steps alone as one pass."""
    layer = chain.convolution
    start = 0 if layer else 1  # A first step can get a call of its own for its statistics.
    blocked = [i for i, step in enumerate(chain.steps) if i >= start and step.needs_statistics]
    if blocked:
        chain = chain.truncate(blocked[0], "the whole result is needed for the statistics of")
    if layer:
        bias = [stages.add_vector(layer.bias)] if layer.bias else []
        program = Program("forward", (), (*bias, *_get_chain_stages(chain)), layer.params)
        call = insert_fused_call(chain.insertion_point, program, layer.input, layer.weight)
    elif _is_fusion_profitable(chain):
        call = insert_pointwise_call(chain.insertion_point, chain.input, *_get_chain_stages(chain))
    else:
        return
    report.record_chain(call.node, chain)
    chain.replace_with(call.results)


def _get_chain_stages(chain: OpChain) -> tuple[Stage, ...]:
    """The chain's steps, with a store after its output and each value that is read elsewhere."""
    stored, result = {*chain.shared_nodes, chain.output}, []
    for node in chain.nodes:
        for step in chain.steps:
            if step.node is node and step.kind != "copy":
                result.append(_get_step_stage(step, chain))
        if node in stored:
            result.append(stages.store(get_value(node).dtype))
    return tuple(result)


def _get_step_stage(step: Step, chain: OpChain) -> Stage:
    if step.stage:
        before, rank = chain.insertion_point, get_value(step.node).ndim
        operands = (editing.insert_broadcast_view(before, n, rank) for n in step.stage.operands)
        return step.stage._replace(operands=tuple(operands))
    norm: Any = step.norm
    mean, variance = norm.running_mean, norm.running_var
    if norm.groups:
        group_size = get_constant(get_value(chain.input).shape[1]) // norm.groups
        call = insert_pointwise_call(step.node, chain.input, stages.reduce_moments(group_size))
        reason = "no fused call ends with the norm's input"
        report.record_entry(call.node, step.node, ["statistics"], reason)
        mean, variance = call.results
    return stages.normalize(mean, variance, norm.weight, norm.bias, norm.eps)


def _is_fusion_profitable(chain: OpChain) -> bool:
    steps = [step for step in chain.steps if not step.node.meta.get("autocast")]
    inputs = [chain.input, *(operand for step in steps for operand in step.operands)]
    reads_call, readers = any(map(is_stored, inputs)), get_readers(chain.output)
    becomes_prologue = False
    if len(readers) == 1 and readers[0].all_input_nodes[0] is chain.output:
        is_pool = get_op_name(readers[0]) in windows.MAX_POOLS
        becomes_prologue = bool(ConvMatch.from_node(readers[0])) or (is_pool and reads_call)
    return profitability.should_fuse_pointwise(
        # A group norm takes a pass for its statistics too.
        op_count=len(steps) + chain.steps[0].needs_statistics,
        has_norm=any(step.norm for step in steps),
        reads_call=reads_call,
        after_conv=bool(chain.output.meta.get("after_convolution")),
        becomes_prologue=becomes_prologue,
    )
