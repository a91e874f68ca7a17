"""A fused model's methods: each is captured by Dynamo and rewritten when it is first called."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from .. import torch_private
from ..ops import tracing
from ..ops.routing import use_ops_on_any_device
from ..passes.pipeline import rewrite_graph
from ..passes.report import FusionReport, name_modules
from ..runtime.context import set_variable
from ..torch_private import dynamo, frames
from . import graph_breaks  # noqa: F401  It registers what `frames` does at a break.
from .recording import Recorder, current_recorder

#: Marks a module with fused methods. Without it, a `FusedMethod` calls the original.
ATTRIBUTE = "_fastconv_fused"
_suspended = contextvars.ContextVar("suspended", default=False)
#: For each graph that a call has run, whether it holds a convolution or a norm.
_graphs: contextvars.ContextVar[list[bool] | None] = contextvars.ContextVar("graphs", default=None)


def suspend_fusion() -> contextlib.AbstractContextManager[object]:
    """Run fused models as they are written: converted, and not fused."""
    return set_variable(_suspended, True)


class FusedMethod:
    """Replaces one method of one module. Pickled models name this class and its state."""

    def __init__(self, module: nn.Module, name: str, replaced: Callable[..., Any] | None) -> None:
        self.fused_module, self.name = module, name
        #: What the instance had under that name, if the method was not its class's.
        self.replaced = replaced
        self._compiled: Callable[..., Any] | None = None
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        if ATTRIBUTE in vars(self.fused_module):
            return FusedMethod, (self.fused_module, self.name, self.replaced)
        if self.replaced is not None:
            return functools.partial, (self.replaced,)
        return functools.partial, (getattr(type(self.fused_module), self.name), self.fused_module)

    @property
    def __wrapped__(self) -> Any:
        module = self.fused_module
        return self.replaced or getattr(type(module), self.name).__get__(module)

    @property
    def __self__(self) -> nn.Module:
        return self.fused_module

    def __getattr__(self, name: str) -> Any:
        """Its name, code and so on are the method's, for those who inspect it."""
        if name not in ("__name__", "__qualname__", "__code__", "__globals__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def call_original(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return getattr(type(self.fused_module), self.name)(self.fused_module, *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self.fused_module, ATTRIBUTE):
            return self.call_original(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            _rewrite_enclosing_graph()
            return self.call_original(*args, **kwargs)
        return self.run(args, kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_suspended = _suspended.get() or torch_private.is_transform_active()
        if is_suspended or torch.onnx.is_in_onnx_export():
            return self.call_original(*args, **kwargs)
        may_only_configure = self.name not in ("forward", "__call__")
        if may_only_configure and not torch_private.find_tensors((args, kwargs)):
            return self.call_original(*args, **kwargs)
        if torch.compiler.is_exporting():
            return self._call_in_export(args, kwargs)
        if dynamo.is_jit_or_fx_tracing():
            return self._call_unfused(
                "this tracer cannot run Dynamo; use torch.export", args, kwargs
            )
        if self._compiled is None:
            self._compiled = frames.compile_observed(self._make_entry_function(), _compile_eager)
        with dynamo.patch_dynamo_for_exact_capture():
            if _graphs.get() is not None:  # After a graph break in another fused method.
                return self._compiled(*args, **kwargs)
            with set_variable(_graphs, []) as graphs:
                result = self._compiled(*args, **kwargs)
        if not graphs:
            self._warn_once("ran unfused: Dynamo is switched off, or could capture none of it")
        elif sum(graphs) > 1:
            self._warn_once("was captured in pieces, and nothing is fused across their edges")
        return result

    def _make_entry_function(self) -> Callable[..., Any]:
        """Dynamo keeps graphs, and their budget, with a function's code, so each has its own."""

        def entry(*args: Any, **kwargs: Any) -> Any:
            return self.call_original(*args, **kwargs)

        return dynamo.copy_function_code(entry, f"{type(self.fused_module).__name__}_{self.name}")

    def _call_in_export(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return dynamo.call_inside_export(
                self._make_entry_function(), _rewrite_everywhere, args, kwargs
            )
        except dynamo.CaptureError as error:
            return self._call_unfused(f"it is not one graph: {error}", args, kwargs)

    def _call_unfused(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._warn_once(f"is traced unfused: {reason}")
        with suspend_fusion():
            return self.call_original(*args, **kwargs)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            method = f"{type(self.fused_module).__name__}.{self.name}"
            advice = "fastconv.fusion_report shows what is fused"
            warnings.warn(f"fastconv.fuse: {method} {message}. {advice}", stacklevel=2)


dynamo.skip_dynamo_frame(FusedMethod.__call__)
dynamo.skip_dynamo_frame(FusedMethod.run, recursive=True)
_rewrite_everywhere = functools.partial(rewrite_graph, on_any_device=True)


@torch_private.mark_constant_result
def _rewrite_enclosing_graph() -> None:
    """Dynamo calls this while it traces, so a fused model stays fused under any backend."""
    dynamo.transform_before_backend(_rewrite_everywhere)


def _find_owner() -> nn.Module | None:
    """The innermost module whose call or fused method runs outside any graph."""
    running = frames.find_running_module(FusedMethod.run.__code__)
    return running.fused_module if isinstance(running, FusedMethod) else running


def _compile_eager(module: GraphModule, example_inputs: Any) -> Callable[..., Any]:
    """The backend without a compiler."""
    # Other instances of the owner's class may run this graph too, so names are relative to it.
    if (owner := _find_owner()) is not None:
        name_modules(module, owner)
    reason = dynamo.get_break_reason(module)
    report = FusionReport(tuple(_rewrite_everywhere(module)), (reason,) if reason else ())
    # A graph with a norm but no convolution is not rewritten, but it shows that a layer was split.
    has_layers = any(entry.fused or "batch_norm" in entry.operators for entry in report.entries)
    tracing.expect_graph(module, example_inputs)

    def run(*inputs: Any) -> Any:
        if (graphs := _graphs.get()) is not None:
            graphs.append(has_layers)
        if (recorder := current_recorder.get()) is None:
            return module.forward(*inputs)
        with recorder.record_graph(report, _find_owner()):
            return module.forward(*inputs)

    return run


def run_with_report(module: nn.Module, name: str, args: Any, kwargs: Any) -> FusionReport:
    """Call the method `name` of `module` fused, and report on that call."""
    with (
        set_variable(_graphs, []),
        use_ops_on_any_device(),
        set_variable(current_recorder, Recorder(module)) as recorder,
        recorder,
    ):
        FusedMethod(module, name, vars(module).get(name)).run(args, kwargs)
    return recorder.get_report()
