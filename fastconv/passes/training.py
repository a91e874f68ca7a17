"""The rules for values that need a gradient or a batch's statistics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from .. import stages
from ..autograd.expression import apply_expression
from ..autograd.norm import Norm, is_batch_counter
from ..problem import Stage
from . import aliasing, calls, editing, frozen_norm, operators, report
from .chains import OpChain
from .convolutions import ConvMatch
from .operators import get_op_name, get_readers, get_value, is_known_equal
from .steps import Step


def is_applicable(chain: OpChain) -> bool:
    norm = chain.steps[0].norm if chain.steps else None
    return chain.needs_gradient or bool(norm and norm.training and not norm.groups)


def fuse_chain(chain: OpChain) -> None:
    if not _fuse_conv_norm(chain):
        _fuse_plane_scale(chain)


def _fuse_conv_norm(chain: OpChain) -> bool:
    """A convolution or a norm or both, and the post-ops after them.

    After a fused call it also takes post-ops alone, which `join` then appends to that call.
    """
    chain, layer = chain.get_unshared_prefix(), chain.convolution
    steps = list(chain.steps)
    norm = _take_norm(steps)
    modulation = _take_modulation(steps) if norm and norm.groups else ()
    post_ops, source = _take_post_ops(steps), chain.input
    if layer is None and norm is None:
        source, post_ops = _start_from_later_term(source, post_ops)
        if not post_ops or not is_fused(source):
            return False
    if layer is None and not (_is_near_convolution(chain) and _records_gradient(chain)):
        return False
    chain = chain.truncate(len(chain.steps) - len(steps), "no rule has a backward for")
    if layer is None and norm and not _can_save_input(chain, norm):
        return False
    is_cast = get_value(chain.output).dtype != get_value(layer.node if layer else source).dtype
    post_ops.append(stages.store(get_value(chain.output).dtype if is_cast else None))
    counter = None
    writes: list[Any] = []
    if norm and norm.training and norm.running_mean:
        counter = _find_batch_counter(chain.steps[0])
        writes = [norm.running_mean, norm.running_var, counter and counter.args[0]]
        # Inductor may schedule another reader of the old statistics after a launch's update.
        is_exclusive = all(n and aliasing.is_only_user(chain.steps[0].node, n) for n in writes[:2])
        is_separate = operators.is_recomputed(chain.output) or (layer is None and is_fused(source))
        norm = norm._replace(batches=writes[2], updates_separately=is_separate or not is_exclusive)
    weights = (layer.weight, layer.bias, layer.params) if layer else (None, None, None)
    following = norm, modulation, tuple(post_ops), _may_be_overwritten(chain)
    result = _replace_chain(chain, calls.run_conv_norm, source, *weights, *following)
    aliasing.record_writes(result, writes)
    if norm and norm.groups:
        result.meta["is_instance_norm"] = is_known_equal(norm.groups, get_value(result).shape[1])
    editing.erase_nodes([counter] if counter else [])
    return True


def _fuse_plane_scale(chain: OpChain) -> None:
    """A factor for each plane of a fused call's result, as squeeze-excite applies."""
    step, source = chain.steps[0], get_value(chain.input)
    if step.kind == "mul" and is_fused(chain.input) and source.ndim >= 4:
        chain = chain.truncate(1, "no rule has a backward for")
        keeps_dtype = get_value(chain.output).dtype == source.dtype
        if keeps_dtype and _is_per_plane(step) and _records_gradient(chain):
            _replace_chain(chain, calls.scale_planes, chain.input, *step.operands)


def _replace_chain(chain: OpChain, *call: Any) -> Node:
    result = editing.insert_call(chain.insertion_point, *call)
    report.record_chain(result, chain)
    chain.replace_with([result])
    return result


def is_fused(node: Any) -> bool:
    """Whether it comes from a call whose epilogue `join` can extend."""
    return isinstance(node, Node) and node.target in (
        calls.run_conv_norm,
        calls.scale_planes,
        calls.run_resampling,
        calls.view_shuffled,
        apply_expression,
    )


def _start_from_later_term(source: Node, post_ops: list[Stage]) -> tuple[Node, list[Stage]]:
    """A sum can only join the call that computes the later of its two terms."""
    other: Any = post_ops[0].operands[0] if post_ops and post_ops[0].kind == "add" else None
    if is_fused(other) and not other < source and operators.has_same_shape(other, source):
        return other, [stages.add_vector(source), *post_ops[1:]]
    return source, post_ops


def _records_gradient(chain: OpChain) -> bool:
    """False if the first step may be in place under ``no_grad``, where autograd ignores it."""
    first = chain.nodes[0]
    return not operators.is_in_place(first) or aliasing.can_move([], chain.input, first)


def _can_save_input(chain: OpChain, norm: Norm) -> bool:
    """Whether backward may read the norm's input. PyTorch sometimes saves a copy, or nothing."""
    if chain.steps[0].kind == "mul" or norm.is_decomposed:
        return not aliasing.may_change_before_backward(chain.input, chain.output)
    return not aliasing.is_overwritten_after(chain.input, chain.output)


def _may_be_overwritten(chain: OpChain) -> bool:
    """Whether the model or its caller may overwrite the result, and still call backward."""
    if chain.steps and chain.steps[-1].label == "relu":  # PyTorch saves this result too.
        return False
    result = chain.output
    return aliasing.is_graph_output(result) or aliasing.is_overwritten_after(result, result)


def _is_near_convolution(chain: OpChain) -> bool:
    """Other tensors of the same rank, such as attention's, must not become channels_last."""
    readers = (reader for node in chain.nodes for reader in get_readers(node))
    feeds_convolution = any(ConvMatch.from_node(n) or "autocast" in n.meta for n in readers)
    return feeds_convolution or chain.nodes[0].meta["after_convolution"]


def _take_norm(steps: list[Step]) -> Norm | None:
    """Remove a norm from the front of `steps`. The result's tensors are nodes."""
    if steps and (norm := steps[0].norm):
        target = steps.pop(0).node.target
        return norm._replace(is_decomposed=target is frozen_norm.apply_frozen_batch_norm)
    if [step.kind for step in steps[:2] if _is_per_channel(step)] == ["mul", "add"]:
        weight, bias = (steps.pop(0).operands[0] for _ in range(2))  # A frozen batch norm.
        return Norm(weight=weight, bias=bias, training=False, eps=0.0)  # type: ignore[arg-type]
    return None


def _is_per_channel(step: Step) -> bool:
    channels = get_value(step.node).shape[1]
    return _has_operand_shape(step, (channels,)) or _has_operand_shape(step, (1, channels))


def _is_per_plane(step: Step) -> bool:
    return _has_operand_shape(step, get_value(step.node).shape[:2])


def _has_operand_shape(step: Step, leading_sizes: Sequence[int]) -> bool:
    """Whether it has one operand, with these sizes and then a 1 for each spatial axis."""
    shape = (*leading_sizes, *[1] * (get_value(step.node).ndim - 2))
    return is_known_equal([get_value(operand).shape for operand in step.operands], [shape])


def _take_modulation(steps: list[Step]) -> tuple[Node, ...]:
    """Remove a factor and then a term, each of shape (n, c, 1, ...), from the front of `steps`."""
    operands = []
    for kind in ("mul", "add"):
        if not (steps and steps[0].kind == kind and _is_per_plane(steps[0])):
            break
        operands += steps.pop(0).operands
    return tuple(operands)


def _take_post_ops(steps: list[Step]) -> list[Any]:
    """Remove the stages of `autograd.post_ops` from the front of `steps`, and any casts after."""
    post_ops = []
    is_factor = steps and steps[0].kind == "mul"
    if is_factor and not any(get_value(factor).requires_grad for factor in steps[0].operands):
        post_ops.append(steps.pop(0).stage)
    if steps and steps[0].kind == "add" and steps[0].operands:
        post_ops.append(steps.pop(0).stage)
    if steps and steps[0].kind == "activation":
        post_ops.append(steps.pop(0).stage)
    while steps and steps[0].kind == "copy":
        steps.pop(0)
    return post_ops


def _find_batch_counter(step: Step) -> Node | None:
    """The module's ``num_batches_tracked.add_(1)``, if nothing in the graph reads the count."""
    node = step.node.prev
    while node.op.startswith("call") and not isinstance(get_value(node), Tensor):
        node = node.prev
    if get_op_name(node) != "add" or not operators.is_in_place(node) or node.args[1:] != (1,):
        return None
    is_counter = is_batch_counter(get_value(node), get_value(step.node).device)
    is_unread = not node.users and aliasing.is_only_user(node, node.all_input_nodes[0])
    return node if is_counter and is_unread and not node.kwargs else None
