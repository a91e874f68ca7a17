"""The settings that apply to every call. `override` changes them for the length of a block.

There is one context for the whole process, since autograd runs backward passes in threads of its
own. Each context owns the plan cache that is valid under it.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Literal

import triton
from torch import Tensor

from ..planning.device import DeviceProperties
from ..planning.plan import Plan
from ..problem import Pass, Problem

#: Names the configuration of a pass: a `Config.name`, "pytorch", or None for the planner's best.
Chooser = Callable[[Problem, Pass], str | None]
#: Called before a plan runs, with the tensors that were allocated for it.
Observer = Callable[[Plan, list[Tensor]], None]


@dataclasses.dataclass(frozen=True, eq=False)
class Context:
    #: The backend for CPU tensors: Triton's interpreter, its active driver, or (None) PyTorch.
    cpu_backend: Literal["interpreter", "driver"] | None = None
    #: The properties to plan for, in place of the device's own.
    device_properties: DeviceProperties | None = None
    #: Whether stored tuning results apply.
    tuned: bool = True
    #: Called on every call, and overrides the stored tuning results.
    chooser: Chooser | None = None
    #: `override` adds to these, and replaces every other field.
    observers: tuple[Observer, ...] = ()
    #: Whether long compiles show a progress bar.
    progress: bool = True
    #: The plan cache, oldest first. `runtime.cache` fills it.
    entries: OrderedDict[object, Any] = dataclasses.field(default_factory=OrderedDict, repr=False)
    #: The calls whose kernels join the next compile batch. `cache.expect_calls` fills it.
    expected: dict[Any, None] = dataclasses.field(default_factory=dict, repr=False)


#: The fields that are read on every call, so that no cache entry depends on them.
_READ_PER_CALL = {"chooser", "observers", "progress"}


@dataclasses.dataclass(eq=False)
class _Scope:
    changes: dict[str, Any]
    context: Context


#: Access it as ``context.current``: `override` rebinds it, so an imported name goes stale.
current = Context(cpu_backend="interpreter" if triton.knobs.runtime.interpret else None)
_scopes = [_Scope({}, current)]
_lock = threading.RLock()


@contextlib.contextmanager
def override(**changes: Any) -> Iterator[None]:
    """Change fields of the `Context` in all threads. Blocks may end in any order."""
    global current
    with _lock:
        scope = _Scope(changes, _apply_changes(current, changes))
        _scopes.append(scope)
        current = scope.context
    try:
        yield
    finally:
        with _lock:
            index = _scopes.index(scope)
            del _scopes[index]
            _rebuild_scopes_from(index)


def invalidate() -> None:
    """Clear the plan cache of every context. Compiled kernels are kept."""
    with _lock:
        _scopes[0].context = dataclasses.replace(_scopes[0].context, entries=OrderedDict())
        _rebuild_scopes_from(1)


def _rebuild_scopes_from(first: int) -> None:
    global current
    for outer, scope in zip(_scopes[first - 1 :], _scopes[first:], strict=False):
        scope.context = _apply_changes(outer.context, scope.changes)
    current = _scopes[-1].context


def _apply_changes(outer: Context, changes: dict[str, Any]) -> Context:
    fields = {**changes, "observers": (*outer.observers, *changes.get("observers", ()))}
    if not changes.keys() <= _READ_PER_CALL:
        fields.update(entries=OrderedDict(), expected={})
    return dataclasses.replace(outer, **fields)


@contextlib.contextmanager
def set_variable(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[Any]:
    """Set a context variable for a block. Unlike `override`, it affects only this thread."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)
