"""The rule that replaces an elementwise subgraph after a fused call with an expression stage."""

from __future__ import annotations

import torch
from torch.fx import Node

from ..autograd import expression
from . import aliasing, editing, regions, report, steps, training
from .fused_calls import insert_pointwise_call, is_stored
from .operators import get_op_name, get_value, is_known_equal

#: They return a range of their argument's channels or pixels, as a view.
_SLICES = ("getitem", "chunk", "split", "narrow")


def fuse_region(first: Node) -> bool:
    """Replace the largest region that starts at `first` with a pointwise call, for `join`."""
    source = max(filter(is_fused_result, first.all_input_nodes), default=None)
    if source is None or (region := next(regions.iter_regions(first, source), None)) is None:
        return False
    output = region.nodes[-1]
    dtype, needs_gradient = get_value(output).dtype, get_value(output).requires_grad
    if not needs_gradient and _is_chain(region) and (is_stored(source) or output is first):
        return False  # The rules for steps have found it unprofitable. They do not see slices.
    value, *operands = _insert_detaches(region)
    operands = [
        editing.insert_broadcast_view(output, node, get_value(output).ndim) for node in operands
    ]
    if needs_gradient and not torch.compiler.is_exporting():
        arguments = tuple(region.pair), dtype, tuple(region.list_unstable_inputs())
        call = result = editing.insert_call(
            output, expression.apply_expression, (value, *operands), *arguments
        )
    else:
        epilogue = expression.make_forward_stages(region.pair.forward, operands, dtype)
        fused = insert_pointwise_call(output, value, *epilogue)
        call, result = fused.node, fused.results[0]
    labels = [get_op_name(node) for node in region.nodes if not node.meta.get("autocast")]
    report.record_entry(call, first, labels or ["to"])
    editing.replace_value(output, result)
    for node in region.nodes:
        node.replace_all_uses_with(source)  # The users outside the region read a size.
    editing.erase_nodes(region.nodes)
    return True


def is_fused_result(node: Node) -> bool:
    """Whether a fused call returns this feature map, or a tensor of which it is a view."""
    root = _skip_frame_views(node)
    while get_op_name(root) in _SLICES and (base := aliasing.get_base(root)):
        root = base
    return steps.is_feature_map(node) and (is_stored(root) or training.is_fused(root))


def _skip_frame_views(node: Node) -> Node:
    """The (n * d, c, h, w) tensor of which `node` is the 5-D form, or else `node`.

    Video models apply a 2-D layer to each frame this way. In channels-last it copies nothing.
    """
    if get_op_name(node) not in ("permute", "transpose") or get_value(node).ndim != 5:
        return node
    split = node.all_input_nodes[0]
    if get_op_name(split) not in ("view", "reshape", "unflatten"):
        return node
    frames = split.all_input_nodes[0]
    n, c, d, h, w = get_value(node).shape
    is_frames = steps.is_feature_map(frames) and is_known_equal(
        (*get_value(frames).shape, *get_value(split).shape), (n * d, c, h, w, n, d, c, h, w)
    )
    return frames if is_frames else node


def _is_chain(region: regions.Region) -> bool:
    """Whether each node is a step on the one before it."""
    previous = [region.inputs[0], *region.nodes]
    matches = map(steps.match_step, region.nodes, previous)
    return all(step and {*step.operands}.isdisjoint(previous) for step in matches)


def _insert_detaches(region: regions.Region) -> list[Node]:
    """The region's inputs, detached where it stops their gradient, as ``x.detach().exp()`` does."""
    if torch.compiler.is_exporting():  # The caller may enable gradients later.
        return region.inputs
    return [
        editing.insert_model_call(region.nodes[-1], torch.detach, node, base=node)
        if grad_index is None and get_value(node).requires_grad
        else node
        for node, grad_index in zip(region.inputs, region.pair.grad_indices, strict=True)
    ]
