"""Replacing a node of a ``torch.fx`` graph with the traced body of a function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx


def inline_node(node: fx.Node, function: Callable[..., Any]) -> None:
    """Replace `node` with the operations that `function` performs on its arguments."""
    graph = node.graph
    tracer: Any = fx.proxy.GraphAppendingTracer(graph)
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), tracer.proxy)
    with graph.inserting_before(node):
        result = function(*args, **kwargs).node
    node.replace_all_uses_with(result)
    graph.erase_node(node)
