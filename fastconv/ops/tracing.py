"""Listing the calls of our ops, and planning a call from its tensors' metadata."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter

from .. import torch_private
from ..planning.plan import Plan
from ..runtime import cache
from ..runtime.context import set_variable
from ..runtime.tensor_meta import TensorMeta
from ..stages.program import Program
from ..torch_private import fakes
from . import fused
from .fused_ops import FusedOp
from .library import LIBRARY
from .op_calls import to_program

#: The overloads that remain in a graph once AOTAutograd has traced it.
COMPILED_OPS = (
    torch.ops.fastconv.conv2d.compiled,
    torch.ops.fastconv.conv2d_backward.compiled,
    torch.ops.fastconv.fused.default,
    torch.ops.fastconv.fused_.default,
)
_expects_traced_calls = contextvars.ContextVar("expects_traced_calls", default=True)


class TracedCall(NamedTuple):
    """A hashable description of one call."""

    #: Its operands are indices into `tensors`.
    program: Program
    tensors: tuple[TensorMeta | None, ...]
    device: torch.device

    @classmethod
    def from_tensors(cls, program: Program, tensors: Sequence[Any]) -> TracedCall | None:
        """None if a size depends on tensor data."""
        try:
            metas = tuple(t if t is None else TensorMeta.from_tensor(t) for t in tensors)
        except LookupError:
            return None
        return cls(program, metas, tensors[0].device)

    def make_entry(self) -> FusedOp:
        with fakes.disable_torch_modes():
            tensors = (None if meta is None else meta.to_meta_tensor() for meta in self.tensors)
            return fused.make_entry(self.program, *tensors, device=self.device)


def plan_call(
    program: Program, tensor_metas: Sequence[TensorMeta | None], device: torch.device
) -> Plan | None:
    """The plan that such a call would run, or None if PyTorch would run it. It compiles nothing."""
    if not program.is_plain and 0 in tensor_metas[0].shape:  # type: ignore[union-attr]
        return None
    return TracedCall(program, tuple(tensor_metas), device).make_entry().make_default_plan()


class CallTracer(torch_private.TorchDispatchMode):
    """Lists our calls in order, on real, fake or meta tensors, in eager and in compiled code."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[TracedCall] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let Dynamo compile as usual, and see only what the compiled code calls."""
        return True

    def run_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Compute the results of any op, ours or not."""
        return op(*args, **kwargs)

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if run_mutating_op := torch_private.find_auto_functionalized_kernel(op):
            with self:
                return run_mutating_op(*args, **kwargs)
        results = self.run_op(op, args, kwargs or {})
        if (program_call := to_program(op, args)) and (
            call := TracedCall.from_tensors(*program_call)
        ):
            self.calls.append(call)
        return results


def replace_traced_call(program: Program, tensors: Sequence[Tensor | None]) -> None:
    """Make active tracers list this call in place of their last: the one that eager code makes."""
    for mode in torch_private.get_dispatch_modes():
        if isinstance(mode, CallTracer) and (call := TracedCall.from_tensors(program, tensors)):
            mode.calls[-1:] = [call]


def expect_graph(module: GraphModule, inputs: Sequence[Any]) -> None:
    """Queue the calls of a Dynamo graph that runs without AOTAutograd, to compile in one batch."""
    tracer = CallTracer()

    def run_graph(*fake_inputs: Any) -> None:
        with tracer:  # A GraphModule's own call would print the traceback of a failure.
            Interpreter(module).run(*fake_inputs)

    with contextlib.suppress(Exception):  # The actual run raises the errors that matter.
        fakes.run_on_copies_of_fakes(run_graph, inputs)
    cache.expect_calls(tracer.calls)


def ignore_traced_calls() -> contextlib.AbstractContextManager[object]:
    """Do not queue the calls that AOTAutograd traces, since graph passes will replace them."""
    return set_variable(_expects_traced_calls, False)


def _expect_traced_call(op: Any, *args: Any) -> None:
    if _expects_traced_calls.get() and (call := TracedCall.from_tensors(*to_program(op, args))):  # type: ignore[misc]
        cache.expect_calls([call])


for _op in COMPILED_OPS:
    fakes.register_functionalize_rule(_op, functools.partial(_expect_traced_call, _op), LIBRARY)
