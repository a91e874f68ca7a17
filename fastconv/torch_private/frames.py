"""What Dynamo does with each Python frame under fastconv's backends.

Dynamo starts no graph in PyTorch's own modules, and tells a backend nothing of the frames that it
skips. It has no hook for either, so our backends get a frame callback of their own. Other backends
keep Dynamo's.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .lookup import import_private, warn_if_missing

#: The code to run in place of each key that Dynamo skips, with the key's arguments and globals.
SUBSTITUTES: dict[types.CodeType, types.CodeType] = {}
#: The function to call with the arguments of a skipped frame that runs each key.
LISTENERS: dict[types.CodeType, Callable[[Mapping[str, Any]], None]] = {}
#: Why Dynamo broke the graph in a frame, or skipped it, by the identity of its code. The code that
#: Dynamo generates may have a dict among its constants, and is then unhashable.
BREAK_REASONS = WeakIdKeyDictionary()
#: Frames whose ``self`` is a module that runs outside any graph.
_MODULE_CALL = import_private("torch.nn:Module._call_impl.__code__")
_FEATURE = "fuse across graph breaks in containers"


def observe_backend(backend: Callable[..., Any]) -> None:
    """Give `backend` our callback in each later ``torch.compile``."""
    with warn_if_missing(_FEATURE):
        from .frame_callback import observe_always

        observe_always(backend)


def compile_observed(
    function: Callable[..., Any], backend: Callable[..., Any], **options: Any
) -> Any:
    """``torch.compile`` with our callback. Dynamo is left as it was."""
    with contextlib.ExitStack() as stack:
        with warn_if_missing(_FEATURE):
            from .frame_callback import observe_once

            stack.enter_context(observe_once(backend))
        return torch.compile(function, backend=backend, **options)


def _iter_stack() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def find_break_reason() -> str | None:
    """Why the innermost caller that Dynamo could not compile whole runs outside a graph."""
    return next(filter(None, (BREAK_REASONS.get(frame.f_code) for frame in _iter_stack())), None)


def find_running_module(*methods: types.CodeType) -> Any:
    """The innermost module whose call is on Python's stack, as opposed to inlined in a graph.

    If one of `methods` is running inside that call, this gives the method's ``self`` instead.
    """
    calls = (frame for frame in _iter_stack() if frame.f_code in (_MODULE_CALL, *methods))
    return next((frame.f_locals["self"] for frame in calls), None)
