"""Which values share memory, and which operators overwrite it.

In Dynamo's graph, `analyze_aliasing` finds that out. The joint graph has views and no writes.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tag, Tensor
from torch.fx import Graph, Node

from .. import torch_private
from ..torch_private import dynamo
from . import effects, operators
from .operators import get_value, is_joint

#: Stands for the memory of every activation input. Dynamo has no guard against a later call
#: whose inputs are views of one tensor.
_ACTIVATION_INPUTS = 0


def analyze_aliasing(graph: Graph) -> None:
    """Record the memory that each node shares with an argument, and the memory that it writes.

    Later users of an overwritten tensor become users of the operator, so that ``y.relu_()`` on a
    line of its own reads like ``y = y.relu_()``.
    """
    # Dynamo's example of a tensor that is reshaped or detached in place shows only its last state.
    mutations = filter(is_metadata_mutation, graph.nodes)
    reshaped = {id(get_value(n)) for node in mutations for n in (node, *node.all_input_nodes[:1])}
    graph.output_node().meta["writers"] = []
    inputs = map(_get_storage_ids, graph.find_nodes(op="placeholder"))
    graph.output_node().meta["input_storages"] = Counter(inputs)
    for node in graph.nodes:
        storages = _get_storage_ids(node)
        # A tuple of new tensors, such as a maximum with its indices, owns no memory itself.
        sources = (
            n for n in node.all_input_nodes if isinstance(get_value(n), Tensor) or get_base(n)
        )
        shared = [source for source in sources if storages & _get_storage_ids(source)]
        if operators.is_inactive_dropout(node):
            shared = node.all_input_nodes[:1]
        node.meta["base"] = next(iter(shared), None)
        # One base cannot describe results that are views of several arguments.
        node.meta["opaque"] = len({_get_storage_ids(source) for source in shared}) > 1
        record_writes(node, _find_written_arguments(node))
        target = get_base(node)
        if target and operators.is_in_place(node) and isinstance(get_value(node), Tensor):
            replace_uses(target, node, [user for user in target.users if user > node])
    for node in [
        n for n in graph.nodes if get_value(n) is not None and id(get_value(n)) in reshaped
    ]:
        node.meta["reshaped"] = node.meta["opaque"] = True


def is_view(node: Node) -> bool:
    """Whether all its results share memory with its arguments. It needs no `analyze_aliasing`."""
    if get_base(node) or operators.is_inactive_dropout(node):
        return True
    arguments = [_get_storage_ids(source) for source in node.all_input_nodes]
    return bool(storages := _get_storage_ids(node)) and storages <= frozenset().union(*arguments)


def is_metadata_mutation(node: Node) -> bool:
    packet = getattr(node.target, "overloadpacket", node.target)
    name = getattr(packet, "__name__", str(packet))
    is_in_place = node.op.startswith("call") and name.endswith("_")
    return is_in_place and dynamo.has_aten_tag(name, Tag.inplace_view)


def _find_written_arguments(node: Node) -> list[Node]:
    if not node.op.startswith("call"):
        return []
    if "written_inputs" in node.meta:
        return [node.args[1 + index] for index in node.meta["written_inputs"]]
    written = effects.get_written_arguments(node)
    return node.all_input_nodes if written is None else written


def find_written_inputs(graph: Graph) -> list[int]:
    """The indices of the inputs that a graph may overwrite, such as a checkpoint's body."""
    written = get_storages(n for node in graph.nodes for n in _find_written_arguments(node))
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    return [index for index, input in inputs if written & get_storages([input])]


def record_writes(node: Node, arguments: Iterable[Node | None]) -> None:
    """Record that `node` overwrites the memory of `arguments`."""
    if written := get_storages(filter(None, arguments)):
        node.meta["written"] = written
        node.graph.output_node().meta["writers"].append(node)


def get_storages(nodes: Iterable[Node]) -> frozenset[int]:
    """Identifiers of the memory that these values have in the model as written."""
    storages: set[int] = set()
    for node in nodes:
        root = get_storage_root(node)
        storages |= _get_storage_ids(node) | _get_storage_ids(root)
        tensor = root.meta.get("example_value")
        is_batch = root.op == "placeholder" and getattr(tensor, "ndim", 0) > 2
        if is_batch and not dynamo.is_module_state(root):
            storages.add(_ACTIVATION_INPUTS)
    return frozenset(storages)


def _get_storage_ids(node: Node) -> frozenset[int]:
    example = node.meta.get("example_value")
    tensors = [example] if isinstance(example, Tensor) else torch_private.find_tensors(example)
    return frozenset(map(dynamo.get_storage_id, tensors))


def get_base(node: Node) -> Node | None:
    """The argument whose memory it returns in the model as written."""
    if not is_joint(node):
        return node.meta.get("base")
    producer: Any = node.args[0] if node.target is operator.getitem else node  # Of a split.
    return node.all_input_nodes[0] if getattr(producer.target, "is_view", False) else None


def replace_uses(old: Node, new: Node, users: list[Node] | None = None) -> None:
    """Make `users`, by default all users of `old` but `new` itself, use `new`."""
    for user in [user for user in old.users if user is not new] if users is None else users:
        user.replace_input_with(old, new)
        if user.meta.get("base") is old:
            user.meta["base"] = new


def get_storage_root(node: Node) -> Node:
    """The node that allocated the memory of `node`."""
    while source := get_base(node):
        node = source
    return node


def iter_aliases(node: Node) -> Iterator[Node]:
    """`node`, and the later nodes that alias it."""
    yield node
    for user in node.users:
        if get_base(user) is node:
            yield from iter_aliases(user)


def find_element_readers(node: Node) -> set[Node]:
    """The nodes that read its elements, directly or through views."""
    aliases = set(iter_aliases(node))
    return {user for alias in aliases for user in operators.get_readers(alias)} - aliases


def returns_view(node: Node) -> bool:
    """Whether it returns an argument's memory without overwriting that."""
    return get_base(node) is not None and not operators.is_in_place(node)


def writes_visibly(node: Node) -> bool:
    """Whether it is an in-place operator whose write can be seen through another value."""
    return operators.is_in_place(node) and not is_private(node)


def is_graph_output(node: Node) -> bool:
    """Whether the graph returns it, or a view of it."""
    return any(user.op == "output" for alias in iter_aliases(node) for user in alias.users)


def is_returned_with_gradient(node: Node) -> bool:
    """Whether the caller can ask for its gradient, so that its readers must remain the same."""
    return get_value(node).requires_grad and is_graph_output(node)


def may_change_before_backward(node: Node, reader: Node) -> bool:
    """Whether the graph or its caller may overwrite the memory of `node` after `reader` has run."""
    root = get_storage_root(node)
    return root.op == "placeholder" or is_graph_output(root) or is_overwritten_after(node, reader)


def may_overwrite(node: Node, tensor: Node) -> bool:
    """Whether `node` may overwrite the memory of `tensor`."""
    return "written" in node.meta and bool(node.meta["written"] & get_storages([tensor]))


def find_writers(node: Node) -> list[Node]:
    """The operators that may overwrite its memory, through any alias."""
    storages, candidates = get_storages([node]), node.graph.output_node().meta["writers"]
    return [n for n in candidates if n.meta["written"] & storages and not dynamo.is_erased(n)]


def is_only_user(node: Node, input: Node) -> bool:
    """Whether `input` is a graph input whose memory no node but `node` reads or writes."""
    if input.op != "placeholder" or list(input.users) != [node]:
        return False
    return node.graph.output_node().meta["input_storages"][_get_storage_ids(input)] == 1


def is_overwritten_after(node: Node, position: Node) -> bool:
    return any(writer > position for writer in find_writers(node))


def is_private(node: Node) -> bool:
    """Whether an in-place operator's write can be seen only through its own result."""
    target = get_base(node)
    if target is None or not operators.is_in_place(node) or not isinstance(get_value(node), Tensor):
        return False
    first = get_storage_root(target)
    if not first.op.startswith("call") or operators.is_opaque(first):
        return False
    later = set(iter_aliases(node))
    users = (u for alias in iter_aliases(first) if alias not in later for u in alias.users)
    return not any(u > node or operators.is_opaque(u) for u in users if u is not node)


def can_move(
    read: Collection[Node],
    first: Node,
    last: Node,
    ignored: Collection[Node] = (),
    written: frozenset[int] = frozenset(),
) -> bool:
    """Whether an operator has the same effect anywhere between `first` and `last`.

    It reads the values `read`, and overwrites the storages `written`.
    """
    if is_joint(first):
        return True
    storages = get_storages(read)
    node, last = sorted((first, last))
    while node is not last:
        if operators.is_barrier(node):
            return False
        if node not in ignored:
            if not storages.isdisjoint(node.meta.get("written", ())):
                return False
            if written and written & get_storages(node.all_input_nodes):
                return False
        node = node.next
    return True
