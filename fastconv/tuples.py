"""Nested tuples, such as a kernel's arguments."""

from collections.abc import Callable
from typing import Any


def list_leaves(tree: tuple[Any, ...]) -> list[Any]:
    leaves = []
    for item in tree:
        if isinstance(item, tuple):
            leaves += list_leaves(item)
        else:
            leaves.append(item)
    return leaves


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return function(tree)
    return rebuild_tuple(tree, [map_leaves(function, item) for item in tree])


def rebuild_tuple(old: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """`items` in a tuple that has the field names of `old`, if it has any."""
    return getattr(old, "_make", tuple)(items)
