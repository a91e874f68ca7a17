"""Selecting the implementation of a call. Forward and backward select theirs independently."""

from __future__ import annotations

import contextlib
import contextvars
from typing import Any, Literal

import torch
from torch.compiler import is_compiling

from ..runtime.context import set_variable
from ..runtime.target import can_run_kernels
from ..torch_private import (
    TRACER_TENSORS,
    is_dispatch_mode_active,
    is_exporting_to_onnx,
    is_transform_active,
    needs_dispatcher,
)

#: "torch": PyTorch's own kernels. "ops": our kernels behind custom ops, for tracers and
#: dispatch modes. "eager": our kernels, launched directly.
Route = Literal["torch", "ops", "eager"]

DTYPES = frozenset({torch.bfloat16, torch.float16, torch.float32, torch.float64})
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_ops_on_any_device = contextvars.ContextVar("ops_on_any_device", default=False)


def select_route(first: Any, second: Any, *others: Any) -> Route:
    """The route for a call's tensors, of which the `others` may be None."""
    if first is None or second is None or is_transform_active():
        return "torch"
    is_traced = is_compiling() or is_dispatch_mode_active()
    for tensor in (first, second, *others):
        if tensor is None:
            continue
        if type(tensor) in _PLAIN:
            if not is_traced and needs_dispatcher(tensor):
                if tensor.layout != torch.strided:
                    return "torch"
                is_traced = True
        elif type(tensor) in TRACER_TENSORS:
            is_traced = True
        else:
            return "torch"
    if first.dtype not in DTYPES or (is_traced and is_exporting_to_onnx()):
        return "torch"
    if can_run_kernels(first):
        return "ops" if is_traced else "eager"
    is_recorded = is_traced and not is_compiling() and _ops_on_any_device.get()
    return "ops" if first.is_meta or is_recorded else "torch"


def use_ops_on_any_device() -> contextlib.AbstractContextManager[object]:
    """Let a dispatch mode see our ops even on a device where they run PyTorch's kernels."""
    return set_variable(_ops_on_any_device, True)
