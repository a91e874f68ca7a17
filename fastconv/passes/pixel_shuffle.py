"""Removes the pass of a pixel shuffle that follows a convolution.

In channels_last, a shuffle by r orders its result as (n, h, i, w, j, c), where the convolution's
output channel is (c, i, j). For each i, one convolution with the filters in the order (j, c) gives
the rows of that result. So the shuffle is a view of r convolutions, concatenated along the width,
and `concat_elimination` makes each of them store in place.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..planning import profitability
from . import aliasing, calls, editing, operators, report, steps
from .convolutions import ConvMatch
from .operators import count_elements, get_constant, get_value


def split_shuffled_convolution(shuffle: Node) -> None:
    """Rewrite a prepared convolution and `shuffle`, with one activation before or after it."""
    arguments = operators.get_arguments(shuffle)
    source, factor = arguments["input"], get_constant(arguments["upscale_factor"])
    if ConvMatch.from_node(source):
        activation = _match_activation(next(iter(shuffle.users), shuffle), shuffle)
        nodes = [source, shuffle, *([activation.node] if activation else [])]
    else:
        conv = next(iter(source.all_input_nodes), source)
        if (activation := _match_activation(source, conv)) is None:
            return
        nodes = [conv, source, shuffle]
    conv, layer = nodes[0], ConvMatch.from_node(nodes[0])
    if layer is None or any(len(node.users) != 1 for node in nodes[:-1]):
        return
    if not (_should_split(layer, factor) and aliasing.can_move([], conv, nodes[-1])):
        return

    def insert_filters(whole: Any, row: int) -> Any:
        call = calls.select_shuffled_filters, whole, factor, row
        return whole and _insert_part(conv, whole, 0, factor, *call)

    def insert_row(row: int) -> Node:
        weight, bias = insert_filters(layer.weight, row), insert_filters(layer.bias, row)
        part = _insert_part(conv, conv, 1, factor, ConvMatch)
        epilogue: Any = (activation.stage,) if activation else ()
        layer._replace(node=part, weight=weight, bias=bias, epilogue=epilogue).write()
        return part

    parts = list(map(insert_row, range(factor)))
    rows = editing.insert_call(conv, torch.cat, parts, 3)
    rows.meta["example_value"] = _make_example(torch.cat(list(map(get_value, parts)), 3), conv)
    result = editing.insert_call(conv, calls.view_shuffled, rows, factor)
    result.meta["after_convolution"] = True
    report.record_entry(result, shuffle, ["pixel_shuffle"], "it is a view of the results before it")
    editing.replace_nodes(nodes, result)


def _match_activation(node: Node, source: Node) -> steps.Step | None:
    step = steps.match_step(node, source) if len(source.users) == 1 else None
    return step if step and step.kind == "activation" else None


def _should_split(layer: ConvMatch, factor: int) -> bool:
    result, params = get_value(layer.node), layer.params
    if result.ndim != 4 or layer.epilogue or params.transposed or params.groups > 1:
        return False
    if torch.compiler.is_exporting() or not editing.get_static_size(result.shape[3]):
        return False  # The concatenation would stay.
    sizes = map(count_elements, (layer.input, layer.node))
    return profitability.should_split_for_shuffle(factor, *sizes)


def _insert_part(before: Node, whole: Node, dim: int, factor: int, *call: Any) -> Node:
    """Insert `call`, whose result is smaller than `whole` by `factor` along `dim`."""
    part, example = editing.insert_call(before, *call), get_value(whole)
    piece = example.narrow(dim, 0, example.shape[dim] // factor)
    part.meta["example_value"] = _make_example(piece, whole)
    return part


def _make_example(tensor: Tensor, origin: Node) -> Tensor:
    """In new memory. The graph may change the gradient mode, so `origin` decides that."""
    return tensor.detach().clone().requires_grad_(get_value(origin).requires_grad)
