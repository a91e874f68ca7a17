"""Launching through Triton's own launcher, which suits any release and calls Triton's hooks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from triton.knobs import HookChain
from triton.tools.tensor_descriptor import TensorDescriptor

from ..planning.plan import Const, Descriptor, Pointer, Scalar
from ..tuples import list_leaves
from .kernels import KernelCall

#: Launches a plan's kernels, given the stream and buffer addresses. It may append to the list.
Launcher = Callable[[int, list[int]], None]

_knobs = triton.knobs.runtime
_thread = threading.local()


def has_launch_hooks() -> bool:
    """Whether a Triton launch hook is set. A hook is a ``HookChain``, a function or None."""
    before, after = _knobs.launch_enter_hook, _knobs.launch_exit_hook
    return bool(
        (before.calls if type(before) is HookChain else before is not None)
        or (after.calls if type(after) is HookChain else after is not None)
    )


def make_triton_launcher(
    calls: Sequence[KernelCall], names: Sequence[str], device: torch.device
) -> Launcher:
    """`names` are the buffers, in the order of their addresses."""
    steps = [(call.kernel, call.launch.programs, *_split_arguments(call, names)) for call in calls]
    needs_context = device.type == "cuda" and any(call.descriptors for call in calls)

    def launch_all(stream: int, addresses: list[int]) -> None:
        if needs_context and not hasattr(_thread, "bound"):
            # Encoding a descriptor needs a current CUDA context, which a new thread may lack.
            torch.cuda.set_device(device)
            _thread.bound = True
        has_hooks = has_launch_hooks()
        for kernel, programs, values, operands in steps:
            arguments = values.copy()
            for index, buffer, offset, descriptor in operands:
                address = addresses[buffer] + offset
                arguments[index] = _make_descriptor(descriptor, address) if descriptor else address
            hooks: tuple[Any, ...] = (None, None, None)
            if has_hooks:
                launch_metadata = kernel.launch_metadata((programs, 1, 1), stream, *arguments)
                hooks = (launch_metadata, _knobs.launch_enter_hook, _knobs.launch_exit_hook)
            function, metadata = kernel.function, kernel.packed_metadata
            kernel.run(programs, 1, 1, stream, function, metadata, *hooks, *arguments)

    return launch_all


def _split_arguments(call: KernelCall, names: Sequence[str]) -> tuple[list[Any], list[Any]]:
    """The flat run-time arguments, and what replaces those that depend on a buffer's address."""
    values: list[Any] = []
    operands = []
    for leaf in list_leaves(call.launch.arguments):
        descriptor = leaf if isinstance(leaf, Descriptor) else None
        if isinstance(pointer := descriptor.pointer if descriptor else leaf, Pointer):
            buffer = names.index(pointer.buffer)
            operands.append((len(values), buffer, pointer.offset_bytes, descriptor))
        if isinstance(leaf, Pointer | Descriptor | Scalar | int) and type(leaf) is not Const:
            values.append(leaf.value if isinstance(leaf, Scalar) else leaf)
    return values, operands


class _DescriptorBase(NamedTuple):
    """The subset of the tensor interface that ``TensorDescriptor`` uses."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def _make_descriptor(layout: Descriptor, address: int) -> TensorDescriptor:
    base = _DescriptorBase(address, layout.pointer.dtype)
    return TensorDescriptor(base, list(layout.shape), list(layout.strides), list(layout.block))
