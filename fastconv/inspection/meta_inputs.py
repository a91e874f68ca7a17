"""Copying a call's arguments with meta tensors in place of their tensors."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..conversion.copying import copy_model


def to_meta_tensor(tensor: Tensor) -> Tensor:
    """A meta tensor with the same layout."""
    if nn.parameter.is_lazy(tensor):
        return type(tensor)(device="meta", dtype=tensor.dtype)  # type: ignore[call-arg]
    if tensor.ndim == 0 and not tensor.is_meta:  # counters and switches, which a forward may read
        replacement = tensor.detach().to("cpu", copy=True)
    else:
        layout = tensor.shape, tensor.stride()
        replacement = torch.empty_strided(*layout, dtype=tensor.dtype, device="meta")
    is_parameter = isinstance(tensor, nn.Parameter)
    return nn.Parameter(replacement, requires_grad=False) if is_parameter else replacement


def copy_to_meta(value: Any) -> tuple[Any, list[Tensor]]:
    """A copy of `value` with meta tensors, and the original tensors.

    It recurses into containers, dataclasses and object attributes, and mutates none of them.
    """
    replaced_tensors: list[Tensor] = []
    visited: dict[int, Any] = {}

    def replace(item: Any) -> Any:
        if isinstance(item, Tensor):
            replaced_tensors.append(item)
            return to_meta_tensor(item)
        if isinstance(item, nn.Module):
            return copy_model(item, to_meta_tensor)
        if id(item) in visited:
            return visited[id(item)]
        visited[id(item)], count_before = item, len(replaced_tensors)
        attributes = torch_private.map_leaves(replace, _get_attributes(item))
        entries = torch_private.map_leaves(replace, dict(item)) if isinstance(item, dict) else {}
        if len(replaced_tensors) > count_before:
            visited[id(item)] = item_copy = copy.copy(item)
            for name, attribute in attributes.items():
                object.__setattr__(item_copy, name, attribute)  # A dataclass may be frozen.
            for key, entry in entries.items():
                item_copy[key] = entry
        return visited[id(item)]

    return torch_private.map_leaves(replace, value), replaced_tensors


def _get_attributes(item: Any) -> dict[str, Any]:
    if inspect.isclass(item) or inspect.ismodule(item) or inspect.isroutine(item):
        return {}
    fields = dataclasses.fields(item) if dataclasses.is_dataclass(item) else ()
    names = [*getattr(type(item), "__slots__", ()), *(field.name for field in fields)]
    slots = {n: getattr(item, n) for n in names if not n.startswith("__") and hasattr(item, n)}
    return {**slots, **getattr(item, "__dict__", {})}
