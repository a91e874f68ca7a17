"""Restores the original strides wherever the model or its caller could observe channels_last."""

# ruff: noqa: SIM905

from __future__ import annotations

import itertools
import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .. import torch_private
from ..autograd.gradient_layout import get_dim_order, set_gradient_order, to_dim_order
from ..torch_private import dynamo
from . import aliasing, calls, editing, fused_calls, operators, steps
from .operators import get_op_name, get_value

#: Operators whose result depends on their argument's strides.
_STRIDE_READERS = frozenset(
    "stride is_contiguous dim_order as_strided as_strided_copy as_strided_scatter view_as_complex "
    "data_ptr storage untyped_storage storage_offset numpy resize resize_as unsafe_view".split()
)
#: Operators that fill memory in order, so that one seed gives other values in another layout.
_RANDOM = frozenset(
    "rand_like randn_like randint_like bernoulli normal uniform exponential dropout "
    "alpha_dropout rrelu".split()
)
_RESHAPES = ("view", "reshape", "flatten")
#: Operators that return a view or a copy, depending on its strides.
_MAY_COPY = frozenset("reshape reshape_as flatten ravel contiguous to rearrange".split())


def hide_channels_last(graph: Graph, nested: bool, eager_autograd: bool) -> None:
    """Give values their original strides where those can be seen, and nowhere else.

    A `nested` graph takes and returns any layout, and the graph around it hides that. With
    `eager_autograd`, the caller can ask for the gradient of an intermediate value that it is given.
    """
    graph.output_node().meta["takes_any_layout"] = nested
    changed: set[Node] = set()
    for node in graph.nodes:
        node.meta["private"] = aliasing.is_private(node)
    for node in list(graph.nodes):
        is_source = operators.is_inserted(node) or (nested and node.op == "placeholder")
        if not (is_source or changed.intersection(node.all_input_nodes)):
            continue
        if operators.is_opaque(node) or not torch_private.find_tensors(get_value(node)):
            continue
        if aliasing.get_base(node) and not node.meta["private"]:
            if aliasing.get_base(node) in changed.intersection(node.all_input_nodes):
                _tolerate_any_layout(node)
                changed.add(node)
            continue
        _tolerate_any_layout(node)
        if get_op_name(node) in _MAY_COPY and _would_share_a_write(node):
            node = _insert_clone(node)
        changed.add(node)
        if isinstance(get_value(node), Tensor):
            _restore_strides(node, changed, eager_autograd and not nested)
    for node in graph.nodes:
        if node.meta.get("may_keep_layout"):
            node.op, node.target = "call_function", calls.make_dense
    _restore_gradients(graph, changed)


def _restore_gradients(graph: Graph, changed: set[Node]) -> None:
    """Where a value enters the `changed` nodes, give its gradient eager PyTorch's layout.

    The backward of whatever made that value may then call ``view`` on the gradient.
    """
    views: dict[Node, Node] = {}
    for node in sorted(changed):
        results = torch_private.find_tensors([get_value(n) for n in (node, *node.users)])
        if not any(result.requires_grad for result in results):
            continue
        for source in node.all_input_nodes:
            if source in changed or aliasing.may_overwrite(node, source):
                continue
            if (order := _get_gradient_order(source)) is None:
                continue
            # Readers share a view, so that their gradients are summed before the one copy.
            if source not in views or not aliasing.can_move([source], views[source], node):
                views[source] = editing.insert_call(node, set_gradient_order, source, order)
                views[source].meta |= {"example_value": get_value(source), "base": source}
            node.replace_input_with(source, views[source])


def _get_gradient_order(node: Node) -> tuple[int, ...] | None:
    """The dimension order of its gradient in eager PyTorch, or None if fusion cannot change it."""
    tensor = get_value(node)
    if not (steps.is_supported_tensor(node) and tensor.requires_grad) or tensor.ndim < 2:
        return None
    if "gradient_order" in node.meta:
        return node.meta["gradient_order"]
    # A weight's gradient has the weight's strides.
    return None if node.meta.get("is_weight") else get_dim_order(tensor)


def _tolerate_any_layout(node: Node) -> None:
    if node.op != "call_method":
        return
    if node.target in ("view", "view_as") and not _depends_on_layout(node):
        node.target = str(node.target).replace("view", "reshape")
    elif node.target == "contiguous" and len(node.args) == 1 and not node.kwargs:
        node.meta["may_keep_layout"] = True


def _would_share_a_write(node: Node) -> bool:
    """Whether it or its source is overwritten. In the original layout it is a copy, not a view."""
    source = node.all_input_nodes[0]
    return bool(aliasing.find_writers(node)) or any(w > node for w in aliasing.find_writers(source))


def _insert_clone(node: Node) -> Node:
    copy = editing.insert_call(node.next, torch.clone, node)
    editing.replace_value(node, copy)
    return copy


def _restore_strides(root: Node, changed: set[Node], eager_autograd: bool) -> None:
    """Copy a tensor to its original strides, for the users through which those can be seen."""
    is_returned = root.graph.output_node() in root.users
    if any(_is_visible_write(user, view) for view in _get_views(root) for user in view.users):
        users = list(root.users)  # A write must be visible through every alias.
        if len(_get_views(root)) == 1 and not any(map(_depends_on_layout, users)):
            return
    elif eager_autograd and is_returned and get_value(root).requires_grad:
        users = list(root.users)  # Every reader's gradient must reach the returned tensor.
    else:
        users = [user for user in root.users if _exposes_layout(user, root)]
    if users and len(users) == len(root.users) and (result := _find_sole_source(root, changed)):
        # Its call can store in that order, which makes the copy below a no-op.
        _insert_reorder(result, list(result.users))
    if users:
        _insert_reorder(root, users)


def _find_sole_source(node: Node, changed: set[Node]) -> Node | None:
    """The one result of a call from which `node` inherits our layout, if it has no other user."""
    while not operators.is_inserted(node):
        sources = changed.intersection(node.all_input_nodes)
        if len(sources) != 1 or len((node := sources.pop()).users) != 1:
            return None
        if fused_calls.can_store_into(node):
            return node
    return None


def _insert_reorder(root: Node, users: list[Node]) -> None:
    order = get_dim_order(get_value(root))
    if len(order) > 1:
        restored = editing.insert_call(min(users), to_dim_order, root, order)
        restored.meta["example_value"] = get_value(root)
        aliasing.replace_uses(root, restored, users)


def _get_views(node: Node) -> list[Node]:
    """`node` and its views. The result of a private in-place operator counts as a new tensor."""
    direct = (u for u in node.users if aliasing.get_base(u) is node and not u.meta.get("private"))
    return [node, *(view for user in direct for view in _get_views(user))]


def _is_visible_write(user: Node, tensor: Node) -> bool:
    return aliasing.may_overwrite(user, tensor) and not user.meta.get("private")


def _would_copy(user: Node, result: Node) -> bool:
    """Whether a view would become a copy, where the call could store the original order."""
    is_view = aliasing.get_base(user) is result and get_op_name(user) in _RESHAPES
    if not (is_view and fused_calls.can_store_into(result)):
        return False
    batch_size, channels = map(dynamo.get_size_hint, get_value(result).shape[:2])
    sizes = map(dynamo.get_size_hint, get_value(user).shape)
    # The view merges channels with another dimension unless both products are among its prefixes.
    prefixes = {1, *itertools.accumulate(sizes, operator.mul)}
    return not {batch_size, batch_size * channels} <= prefixes


def _exposes_layout(user: Node, tensor: Node) -> bool:
    if _depends_on_layout(user) or _would_copy(user, tensor):
        return True
    is_view = aliasing.get_base(user) is tensor and not user.meta.get("private")
    return is_view and any(_depends_on_layout(u) for view in _get_views(user) for u in view.users)


def _depends_on_layout(node: Node) -> bool:
    """Whether its arguments' strides may change more than its result's strides."""
    name = get_op_name(node)
    if name == "view":
        return get_value(node).dtype != get_value(node.args[0]).dtype
    if name in _RANDOM:  # In training only the distribution must match, and a copy is costly.
        return not get_value(node).requires_grad
    if node.op == "output":
        return not node.meta["takes_any_layout"]
    return operators.is_opaque(node) or name in _STRIDE_READERS
