"""Dynamo's frame callback for fastconv's backends. Importing this loads Dynamo."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._dynamo.convert_frame import CatchErrorsWrapper
from torch._dynamo.guards import GuardManagerWrapper
from torch._dynamo.types import GuardedCode, wrap_guarded_code
from torch._dynamo.utils import counters, graph_break_reasons

from . import dynamo, frames
from .patching import ScopedPatch


class ObservingCallback(CatchErrorsWrapper):
    """Records why a frame is not compiled, and applies `frames.SUBSTITUTES` and `LISTENERS`."""

    def __call__(self, frame: Any, *args: Any) -> Any:  # type: ignore[override]
        code, break_count = frame.f_code, len(graph_break_reasons)
        if code not in frames.LISTENERS:
            _reset_frame_actions((*frames.SUBSTITUTES, *frames.LISTENERS))
        errors_before = counters["unimplemented"] + counters["graph_break"]
        result = super().__call__(frame, *args)
        if result.guarded_code is not None:
            if len(graph_break_reasons) > break_count:
                reason = dynamo.format_break(graph_break_reasons[-1])
                frames.BREAK_REASONS[result.guarded_code.code] = reason
            return result
        if errors := counters["unimplemented"] + counters["graph_break"] - errors_before:
            causes = "; ".join(dict.fromkeys(str(e).strip().partition("\n")[0] for e in errors))
            location = f"{code.co_filename}:{code.co_firstlineno}"
            frames.BREAK_REASONS[code] = f"{code.co_name} is not compiled: {causes} ({location})"
        if code in frames.LISTENERS:
            frames.LISTENERS[code](frame.f_locals)
        if code not in frames.SUBSTITUTES:
            return result
        guards: Any = GuardManagerWrapper()  # A cache entry without guards.
        compile_id = torch._guards.CompileId(frame_id=None, frame_compile_id=None)
        return wrap_guarded_code(GuardedCode(frames.SUBSTITUTES[code], guards, compile_id))


def _reset_frame_actions(codes: Any) -> None:
    """Any other backend marks these frames as skipped, for all backends."""
    for code in codes:
        dynamo.set_frame_action(code, "DEFAULT", "DEFAULT")


def _enter_call() -> contextlib.AbstractContextManager[None]:
    _reset_frame_actions(frames.SUBSTITUTES)
    return contextlib.nullcontext()


def _create_context(
    create_context: Any, compile_fn: Any, hooks: Any, *args: Any, **kwargs: Any
) -> Any:
    """Gives each backend that holds `_PATCH` an `ObservingCallback`, and ends a thread's hold."""
    backend = dynamo.unwrap_backend(compile_fn)
    holder = _get_holder(getattr(backend, "compiler_fn", backend))
    if _PATCH.holders.isdisjoint({holder, holder[:1]}):
        return create_context(compile_fn, hooks, *args, **kwargs)
    _PATCH.set_holder(holder, False)
    context = create_context(compile_fn, hooks, _enter_call, *args[1:], **kwargs)
    context.callback.__class__ = ObservingCallback
    return context


_PATCH = ScopedPatch(eval_frame, "_optimize_catch_errors", _create_context)


def _get_holder(backend: Any) -> tuple[int, ...]:
    """Without its thread's identifier, it stands for all threads."""
    return id(backend), threading.get_ident()


def observe_once(backend: Any) -> contextlib.AbstractContextManager[None]:
    """For one ``torch.compile`` with `backend`, inside this context."""
    return _PATCH.hold(_get_holder(backend))


def observe_always(backend: Any) -> None:
    """For each later ``torch.compile`` with `backend`.

    Dynamo calls `_dynamo_backend_init` just before it creates the callback, so the patch lasts for
    that call alone. torch 2.11 has no such hook. It reads a named backend from its registry, wraps
    it, and runs none of its code until a graph is complete, which may be after frames have been
    skipped. There the patch must stay, and passes other backends through.
    """
    if hasattr(eval_frame, "_maybe_fire_backend_init"):
        backend._dynamo_backend_init = lambda: _PATCH.set_holder(_get_holder(backend), True)
    else:
        _PATCH.set_holder(_get_holder(backend)[:1], True)
