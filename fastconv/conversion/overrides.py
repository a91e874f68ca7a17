"""How a layer's `forward` reaches a convolution, through its subclasses and wrappers.

This reads the names in their code and follows them; it runs nothing.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import Tensor, nn

from ..functional import conv2d
from ..modules import Layer, get_torch_class
from ..torch_private import CONV_FORWARD
from .bindings import ConvForward
from .interception import TORCH_FUNCTIONS

_FUNCTION_NAMES = frozenset(function.__name__ for function in TORCH_FUNCTIONS)
#: A bound on the objects visited: a wrapper can lead to most of a program.
_MAX_VISITED_OBJECTS = 2000


class ReachableCalls:
    """What the `forward` of an instance of one of `TORCH_CLASSES` may call."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer, self.base = layer, get_torch_class(layer)
        #: A ``torch.nn.functional`` convolution, called from outside PyTorch's layer.
        self.function = False
        #: The inherited method of PyTorch's layer that runs the convolution.
        self.inherited = False
        #: fastconv's replacement for that method.
        self.fastconv = False
        #: That method, looked up on a class, which bypasses a binding on the instance.
        self.through_class = False
        #: The globals and attributes that the code visited so far mentions.
        self._names: set[str] = set()
        #: The objects on which those attributes are looked up.
        self._owners: list[Any] = [layer]
        self._seen: dict[int, Any] = {id(layer): layer}
        self._search_attributes()

    @property
    def convolves(self) -> bool:
        return self.function or self.inherited or self.fastconv

    def _search_attributes(self) -> None:
        pending = self._get_attributes(self.layer, {"forward"})
        while pending and len(self._seen) < _MAX_VISITED_OBJECTS:
            value = pending.pop(0)
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                pending += self._visit(value)
            if not pending:
                attributes = (self._get_attributes(owner, self._names) for owner in self._owners)
                pending = [v for values in attributes for v in values if id(v) not in self._seen]

    def _get_attributes(self, owner: Any, names: set[str]) -> list[Any]:
        """The attributes of `owner` in `names`, with overridden ones if `super` can reach them."""
        tables = [getattr(owner, "__dict__", {}), *map(vars, type(owner).__mro__)]
        entries = [(name, table[name]) for table in tables for name in sorted(names & table.keys())]
        if not _refers_to_class(self._names, owner):
            entries = list(dict(reversed(entries)).items())
        return [value for _, value in entries]

    def _visit(self, value: Any) -> list[Any]:
        """Classify `value`, and return the objects that it may call."""
        if any(value is function for function in TORCH_FUNCTIONS):
            self.function = True
        elif value is self.base.forward and not self.layer.transposed:
            return self._get_attributes(self.layer, {CONV_FORWARD})
        elif value is self.base.forward or value is getattr(self.base, CONV_FORWARD):
            self.inherited = True
        elif isinstance(value, ConvForward):  # A wrapper may also lead to other layers.
            held = vars(self.layer).get(value.name)
            self.fastconv |= value is held or value.reference() is self.layer
        elif _is_fastconv_function(value):
            self.fastconv = True
        elif inspect.isfunction(value):
            return list(self._iter_references(value))
        elif inspect.ismethod(value):
            return [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            return [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, (staticmethod, classmethod)):
            return [value.__func__]
        elif isinstance(value, (dict, list, tuple)):
            return list(filter(callable, value.values() if isinstance(value, dict) else value))
        elif _may_hold_code(value):
            self._owners.append(value)
            if callable(value) and not isinstance(value, nn.Module):
                return [
                    getattr(value, "__wrapped__", None),
                    *self._get_attributes(value, {"__call__"}),
                ]
        return []

    def _iter_references(self, function: Any) -> Iterator[Any]:
        names = set(_iter_code_names(function.__code__))
        self._names |= names
        self.function |= not names.isdisjoint(_FUNCTION_NAMES)
        self.through_class |= CONV_FORWARD in names and _refers_to_class(names, self.layer)
        used = (function.__globals__[name] for name in names if name in function.__globals__)
        yield from (v for v in used if not (inspect.isfunction(v) and _is_library(v)))
        yield from (function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # The variable has not been assigned yet.
                continue


def _iter_code_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_names(constant)


def _refers_to_class(names: set[str], owner: Any) -> bool:
    """Whether code with these names may look a method up on one of the owner's classes."""
    classes = (cls.__name__ for cls in type(owner).__mro__)
    return not names.isdisjoint(("super", "type", "__class__", *classes))


def _may_hold_code(value: Any) -> bool:
    if isinstance(value, nn.Module) or inspect.ismodule(value):
        return not _is_library(value)
    return hasattr(value, "__dict__") and not isinstance(value, Tensor)


def _is_fastconv_function(value: Any) -> bool:
    return inspect.isfunction(value) and value.__module__ in (Layer.__module__, conv2d.__module__)


def _is_library(value: Any) -> bool:
    """Whether it is from PyTorch or Python's own library, whose code the search skips."""
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    package = str(name).partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names
