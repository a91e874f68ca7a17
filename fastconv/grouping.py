"""Grouping items by a key. Unlike `itertools.groupby`, equal keys need not be adjacent."""

from collections.abc import Callable, Iterable


def group_by[Item, Key](
    items: Iterable[Item], get_key: Callable[[Item], Key]
) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return groups
