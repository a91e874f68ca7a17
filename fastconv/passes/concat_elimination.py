"""Stores a call's result where it is needed, instead of copying it there, in either graph."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from .. import stages, torch_private
from ..autograd.gradient_layout import to_dim_order
from ..planning import profitability
from . import aliasing, calls, editing, fused_calls, joint_graph, operators, report, steps
from .compiler_boundary import is_inductor_concat
from .joint_graph import get_phase
from .operators import get_constant, get_op_name, get_value, is_joint, is_known_equal

_SPLITS = ("chunk", "split", "split_with_sizes")


class _Concat(NamedTuple):
    node: Node
    dim: int
    pieces: list[Node]


def eliminate_concats(graph: Graph, has_inductor: bool = True) -> None:
    """Calls store their pieces of a concatenation straight into its result.

    A concatenation of consecutive pieces of a wider one, as in a dense block, becomes a slice.
    """
    nodes = [n for n in graph.nodes if not (has_inductor and is_inductor_concat(n))]
    concats = sorted(filter(None, map(_match_concat, nodes)), key=lambda c: -len(c.pieces))
    while concats:
        widest = concats.pop(0)
        slices = {c.node: span for c in concats if (span := _find_span(c, widest))}
        if _eliminate_concat(widest, slices):
            # The pieces of the remaining concatenations may have been replaced.
            nodes = [concat.node for concat in concats if concat.node not in slices]
            concats = list(filter(None, map(_match_concat, nodes)))


def _match_concat(node: Node) -> _Concat | None:
    if get_op_name(node) != "cat" or not steps.is_feature_map(node) or "out" in node.kwargs:
        return None
    arguments, result = operators.get_arguments(node), get_value(node)
    pieces, dim = arguments["input"], get_constant(arguments["dim"]) % result.ndim
    if not isinstance(pieces, tuple | list) or not all(map(steps.is_feature_map, pieces)):
        return None
    if is_joint(node):
        # Views of the result depend on its strides.
        is_dense = joint_graph.is_dense_channels_last(result)
        if not is_dense or node.meta.get("ac_graph_id") is not None:
            return None
    elif result.requires_grad or aliasing.find_writers(node):
        return None
    elif dim == 1:
        get_constant([get_value(piece).shape[1] for piece in pieces])  # Guard on the widths.
    elif (dim, result.ndim) == (2, 5) and _is_read_by_convolution(node):
        # Guard on the frame counts that take few values: those before the chunk, which the filter
        # bounds, and the chunk's own if the graph is called for each chunk, with its cache.
        guarded = pieces if pieces[0].op == "placeholder" else pieces[:-1]
        get_constant([get_value(piece).shape[2] for piece in guarded])
    if not all(editing.get_static_size(get_value(piece).shape[dim]) for piece in pieces):
        return None
    return _Concat(node, dim, _rejoin_chunks(list(pieces), dim))


def _is_read_by_convolution(node: Node) -> bool:
    calls = map(fused_calls.FusedCall.from_node, node.users)
    return any(call and call.program.kind == "forward" for call in calls)


def _rejoin_chunks(pieces: list[Node], dim: int) -> list[Node]:
    """With a tensor in place of all its chunks, where those follow each other in order."""
    for index, piece in enumerate(pieces):
        split: Any = piece.args[0] if piece.target is operator.getitem else None
        if split is None or get_op_name(split) not in _SPLITS:
            continue
        whole, count = split.all_input_nodes[0], len(get_value(split))
        is_along_dim = not is_known_equal(get_value(whole).shape[dim], get_value(piece).shape[dim])
        items = [p.target is operator.getitem and p.args for p in pieces[index : index + count]]
        if is_along_dim and items == [(split, item) for item in range(count)]:
            return _rejoin_chunks([*pieces[:index], whole, *pieces[index + count :]], dim)
    return pieces


def _find_span(concat: _Concat, widest: _Concat) -> range | None:
    """The indices of the pieces of `widest` that make up `concat`, if the two can share memory."""
    first, count = concat.pieces[0], len(concat.pieces)
    if concat.dim != widest.dim or first not in widest.pieces:
        return None
    start = widest.pieces.index(first)
    if widest.pieces[start : start + count] != concat.pieces:
        return None
    if get_value(concat.node).dtype != get_value(widest.node).dtype:
        return None
    if not (_can_share_memory(concat.node) and _can_share_memory(widest.node, keeps_strides=True)):
        return None
    is_valid = all(_is_unchanged(piece, concat.node, widest.node) for piece in concat.pieces)
    return range(start, start + count) if is_valid else None


def _is_unchanged(piece: Node, first: Node, second: Node) -> bool:
    """Whether a store of `piece` at one of the two nodes can stand for a store at the other."""
    if is_joint(piece):
        return get_phase(first) == get_phase(second)
    return not aliasing.find_writers(piece) and aliasing.can_move([], first, second)


def _can_share_memory(value: Node, keeps_strides: bool = False) -> bool:
    """Whether no user can tell that `value` is part of a buffer that other calls write.

    Unless it `keeps_strides` there, its views must take any strides.
    """
    users = [user for alias in aliasing.iter_aliases(value) for user in alias.users]
    if is_joint(value):
        names = map(get_op_name, users)
        is_visible = not keeps_strides and any("view" in n or "stride" in n for n in names)
    else:  # Eager autograd would reject a saved value after a write to any part of its buffer.
        results = torch_private.find_tensors(list(map(get_value, users)))
        is_visible = any(result.requires_grad for result in results)
    return not is_visible and not aliasing.is_graph_output(value)


def _eliminate_concat(concat: _Concat, slices: dict[Node, range]) -> bool:
    """`slices` has the other concatenations that are part of it, with their pieces' indices."""
    cat, dim, pieces = concat
    example, spans = get_value(cat), slices | {cat: range(len(pieces))}
    sizes: Any = [editing.get_static_size(get_value(piece).shape[dim]) for piece in pieces]
    starts = list(itertools.accumulate(sizes, initial=0))
    #: For each piece, the first concatenation that reads it.
    deadlines = [min(n for n, span in spans.items() if i in span) for i in range(len(pieces))]
    stored = {
        pieces.index(piece): piece
        for piece in pieces
        if fused_calls.can_store_into(piece) and get_value(piece).dtype == example.dtype
        if _is_unchanged(piece, piece.args[0], cat)  # type: ignore[arg-type]
    }
    is_private = _can_share_memory(cat, keeps_strides=True)
    moved = {
        index
        for index, piece in stored.items()
        if _can_share_memory(piece) and (is_private or list(piece.users) == [cat])
    }
    # In passes over a piece. The compiler would have computed its own pieces in place.
    saved = sum(sizes[index] for index in (*stored, *moved))
    saved += 2 * sum(sizes[index] for span in slices.values() for index in span)
    saved -= 2 * sum(s for s, p in zip(sizes, pieces, strict=True) if joint_graph.is_generated(p))
    counts = len(pieces) - len(stored), len(stored), len(spans)
    if not profitability.should_concatenate_in_place(saved, *counts):
        return False
    first: Any = min([*spans, *(piece.args[0] for piece in stored.values())])  # type: ignore[type-var]
    buffer = editing.insert_empty(first, example, (0, *range(2, example.ndim), 1))
    if buffer is None:
        return False

    def insert_slice(before: Node, span: range, writers: Sequence[Node] = ()) -> Node:
        start, stop = starts[span.start], starts[span.stop]
        return editing.insert_call(before, calls.slice_buffer, buffer, dim, start, stop, writers)

    writers: list[Any] = []
    for index, piece in enumerate(pieces):
        span = range(index, index + 1)
        if index in stored:
            writers.append(piece.args[0])
            fused_calls.add_store(piece, insert_slice(writers[-1], span))
            report.append_label(writers[-1], "cat")
        else:  # A compiler would turn `copy_` into a pass over the whole buffer.
            store = stages.store(into=insert_slice(deadlines[index], span))
            writers.append(fused_calls.insert_pointwise_call(deadlines[index], piece, store).node)
    for node, span in spans.items():
        chunks = [piece for piece in node.all_input_nodes if piece not in pieces]
        editing.replace_nodes([node], insert_slice(node, span, writers[span.start : span.stop]))
        editing.erase_nodes(chunk for chunk in chunks if not chunk.users)
    for index in moved:
        piece = pieces[index]
        view = insert_slice(piece.next, range(index, index + 1), [writers[index]])
        fused_calls.replace_result(piece, view)
        editing.erase_nodes([] if view.users else [view])
    return True


def store_in_final_layout(graph: Graph) -> None:
    """A call whose result is copied to another layout stores it in that layout itself."""
    for copy in [node for node in graph.nodes if node.target is to_dim_order]:
        result, order = copy.args
        if not fused_calls.can_store_into(result):
            continue
        example, call = get_value(result), result.args[0]
        if 1 not in [dim for dim in order if not is_known_equal(example.shape[dim], 1)][:-1]:
            continue  # The result is in that order already.
        if destination := editing.insert_empty(call, example, order):
            fused_calls.add_store(result, destination)
            bounds = 1, 0, get_constant(example.shape[1])
            view = editing.insert_call(copy, calls.slice_buffer, destination, *bounds, [call])
            editing.replace_nodes([copy], view)
            if not result.users:
                fused_calls.replace_result(result, view)
