"""The rules for operators that change the shape of a fused call's result.

Each becomes a pointwise call or, with a gradient, a Function that makes one. `join` then adds the
stages before and after it, so the value between them is never stored.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from .. import stages
from ..autograd import expression
from ..ops.layouts import append_unit_dims
from ..problem import Stage
from . import aliasing, calls, editing, expressions, operators, report, steps, training, windows
from .fused_calls import FusedCall, insert_pointwise_call, is_stored
from .operators import get_input, get_op_name, get_value

#: Max-pooling saves the index of each maximum within its window as an int8.
_MAX_POOLED_TAPS = 127


def fuse_pooling(node: Node) -> None:
    """Replace `node` if it pads, pools or upsamples, or reduces each plane."""
    if stage := windows.match_window_stage(node):
        fuse = _fuse_max_pool if stage.kind == "max_pool" else _fuse_resampling
        fuse(node, get_input(node), stage)
    elif steps.is_plane_mean(node):
        _fuse_plane_mean(node, get_input(node))
    elif steps.is_plane_norm(node):
        _fuse_plane_norm(node, get_input(node))


def _fuse_resampling(node: Node, source: Node, stage: Stage) -> None:
    if not _is_from_call(source):
        return
    nodes = [node, *filter(None, [steps.find_narrowing_cast(node)])]
    dtype = get_value(nodes[-1]).dtype
    if get_value(node).requires_grad:
        _replace_with_function(nodes, calls.run_resampling, source, stage, dtype)
    else:
        _replace_with_stages(nodes, [*stages.normalize_resampling(stage), stages.store(dtype)])


def _is_from_call(node: Node) -> bool:
    """Whether our calls store it. A compiler would resample its own values as it computes them."""
    root = aliasing.get_storage_root(node)
    if get_op_name(root) == "cat":
        return any(map(_is_from_call, root.all_input_nodes))
    return operators.is_inserted(root)


def _fuse_max_pool(node: Node, source: Node, stage: Stage) -> None:
    """PyTorch's kernel would also write indices."""
    tap_count = math.prod(size for size, _, _ in stage.window)
    if _follows_function(node, source) and tap_count <= _MAX_POOLED_TAPS:
        _replace_with_function([node], calls.run_max_pool, source, stage.window)
    elif is_stored(source) and not get_value(node).requires_grad:
        _replace_with_stages([node], [stage, stages.store(get_value(node).dtype)])


def _fuse_plane_mean(node: Node, source: Node) -> None:
    result, producer = get_value(node), FusedCall.from_final_value(source)
    if _follows_function(node, source):
        _replace_with_function([node], calls.average_planes, source, result.ndim)
        return
    # As a pass of its own, the mean would be no faster than PyTorch's.
    can_join = producer and result.dtype == producer.dtype == get_value(source).dtype
    if can_join and not result.requires_grad and aliasing.can_move([source], source, node):
        finish = append_unit_dims, result.ndim
        _replace_with_stages([node], [stages.reduce_mean()], finish, "mean")


def _follows_function(node: Node, source: Node) -> bool:
    """Whether a rule for training computes `source`, in 2-D or 3-D and in the dtype of `node`."""
    is_fused = training.is_fused(source) or source.target is calls.run_max_pool
    value = get_value(source)
    return is_fused and value.ndim >= 4 and value.dtype == get_value(node).dtype


def _fuse_plane_norm(node: Node, source: Node) -> None:
    """The 2-norm of each plane, as ConvNeXt V2 has it."""
    if not expressions.is_fused_result(source) or torch.compiler.is_exporting():
        return
    result = get_value(node)
    if not result.requires_grad:
        finish = expression.finish_plane_norm, result.ndim, result.dtype
        _replace_with_stages([node], [expression.SUM_OF_SQUARES], finish, "norm")
    elif not aliasing.may_change_before_backward(source, node):
        call = expression.compute_plane_norm, source, result.dtype
        _replace_with_function([node], *call, label="norm")


def _replace_with_function(nodes: list[Node], *call: Any, label: str = "") -> None:
    result = editing.insert_call(nodes[0], *call)
    report.record_entry(result, nodes[0], [label or get_op_name(nodes[0])])
    editing.replace_nodes(nodes, result)


def _replace_with_stages(
    nodes: list[Node], epilogue: list[Stage], finish: Sequence[Any] = (), label: str = ""
) -> None:
    """`finish` is a function to apply to the call's result, and its other arguments."""
    call = insert_pointwise_call(nodes[0], get_input(nodes[0]), *epilogue)
    report.record_entry(call.node, nodes[0], [label or get_op_name(nodes[0])])
    (result,) = call.results
    if finish:
        result = editing.insert_call(nodes[0], finish[0], result, *finish[1:])
    editing.replace_nodes(nodes, result)
