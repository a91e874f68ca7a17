"""Copying a model, for the tools that must leave the original as it was."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .. import torch_private
from ..ops.arguments import check_model


def copy_model(
    model: nn.Module, convert_tensor: Callable[[Tensor], Tensor] | None = None
) -> nn.Module:
    """A deep copy, in which `convert_tensor` replaces each tensor that a module holds.

    Unlike ``deepcopy`` it takes computed tensors, such as weight norm leaves behind, and its hooks
    still report to the objects that the original's hooks report to.
    """
    check_model(model)
    modules = set(map(id, model.modules()))
    memo: dict[int, Any] = {}
    for module in model.modules():
        for hook in torch_private.get_hooks(module):
            if modules.isdisjoint(map(id, list_bound_objects(hook))):
                memo[id(hook)] = hook
        for value in vars(module).values():
            for item in list_contents(value):
                if isinstance(item, Tensor) and id(item) not in memo:
                    if convert_tensor is not None:
                        memo[id(item)] = convert_tensor(item)
                    elif not item.is_leaf:
                        memo[id(item)] = item.detach().clone()
    return copy.deepcopy(model, memo)


def list_contents(value: Any) -> list[Any]:
    """A value, followed by its items if it is a container."""
    if isinstance(value, dict):
        return [value, *value.values()]
    return [value, *value] if isinstance(value, list | tuple | set) else [value]


def list_bound_objects(function: Any) -> list[Any]:
    """A callable, and the objects that are bound to it."""
    if isinstance(function, functools.partial):
        return [*list_bound_objects(function.func), *function.args, *function.keywords.values()]
    if inspect.ismethod(function):
        return [function, function.__self__]
    if inspect.isfunction(function):
        return [function, *inspect.getclosurevars(function).nonlocals.values()]
    return [function]
