"""Runs a launch in Triton's interpreter, with patches for its bugs.

Unpatched, the interpreter multiplies bf16 matrices as integers, truncates casts to bf16, keeps all
bits of a TF32 product, gives comparisons the dtype of their operands, fails on run-time loop bounds
with NumPy 2.4, and works only if ``TRITON_INTERPRET`` was set before the kernels were imported. The
patches last for one launch, so other kernels are not affected. Each memory access is also
bounds-checked against the launch's buffers.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, TensorHandle
from triton.runtime.jit import JITFunction

from ..kernels.common.ptx import PORTABLE
from ..planning.plan import Descriptor, KernelLaunch, Pointer
from ..tuples import map_leaves
from .compiler import get_kernel_arguments, to_parameter
from .launcher import Launcher
from .specification import Parameter

#: The interpreter patches `triton.language` itself, and keeps the program's number in a global.
_lock = threading.RLock()
_builder = interpreter.interpreter_builder


def make_launcher(launches: Sequence[KernelLaunch], names: Sequence[str]) -> Launcher:
    def launch_all(_: int, addresses: list[int]) -> None:
        def get_address(pointer: Pointer) -> int:
            return addresses[names.index(pointer.buffer)] + pointer.offset_bytes

        for launch in launches:
            _run_launch(launch, get_address)

    return launch_all


def _run_launch(launch: KernelLaunch, get_address: Callable[[Pointer], int]) -> None:
    pointers = launch.list_pointers()
    extents = [(get_address(p), get_address(p) + p.span * p.dtype.itemsize) for p in pointers]
    with _lock, _patch_interpreter(launch, extents), np.errstate(all="ignore"):
        convert = functools.partial(_convert_argument, get_address, launch.int64_index)
        arguments = map_leaves(convert, get_kernel_arguments(launch))
        _builder.set_grid_dim(launch.programs, 1, 1)
        for program in range(launch.programs):
            _builder.set_grid_idx(program, 0, 0)
            launch.kernel(*arguments)


def _make_scalar(value: float, type_name: str) -> Any:
    dtype = tl.str_to_ty(type_name, None)
    return tl.tensor(
        TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype
    )


def _convert_argument(get_address: Callable[[Pointer], int], int64: bool, leaf: Any) -> Any:
    """What the interpreter takes for one leaf of a launch's arguments."""
    if isinstance(leaf, Descriptor):
        return interpreter.interpreter_semantic.make_tensor_descriptor(
            _convert_argument(get_address, int64, leaf.pointer),
            [_make_scalar(size, "i32") for size in leaf.shape],
            [*(_make_scalar(stride, "i64") for stride in leaf.strides[:-1]), tl.constexpr(1)],
            [tl.constexpr(side) for side in leaf.block],
        )
    if not isinstance(parameter := to_parameter(int64, leaf), Parameter):
        return parameter
    value = get_address(leaf) if isinstance(leaf, Pointer) else getattr(leaf, "value", leaf)
    if parameter.factor and value % parameter.factor:
        raise AssertionError(f"{leaf} is not as aligned as its kernel assumes")
    return _make_scalar(value, parameter.type)


def _memoize_by_type_names(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a pure function of Triton's types, whose own hashes are missing or slow."""
    results: dict[tuple[Any, ...], Any] = {}

    def call(*arguments: Any) -> Any:
        key = tuple([getattr(argument, "name", argument) for argument in arguments])
        if key not in results:
            results[key] = function(*arguments)
        return results[key]

    return call


#: The interpreter calls these for each operation, and they rebuild their results each time.
_MEMOIZED_TYPE_FUNCTIONS = [
    (owner, name, _memoize_by_type_names(getattr(owner, name)))
    for owner, name in (
        (interpreter, "_get_np_dtype"),
        (tl.block_type, "to_ir"),
        (tl.block_type, "with_element_ty"),
    )
]


@contextlib.contextmanager
def _patch_interpreter(launch: KernelLaunch, extents: list[tuple[int, int]]) -> Iterator[None]:
    def add_bounds_check(access: Callable[..., Any], mask_index: int) -> Callable[..., Any]:
        def call(pointers: TensorHandle, *rest: Any, **options: Any) -> Any:
            touched = pointers.data[
                np.broadcast_to(rest[mask_index].data, pointers.data.shape) != 0
            ]
            if touched.size:
                first, last = touched.min(), touched.max()
                if not any(start <= first and last < end for start, end in extents):
                    raise IndexError(f"{launch.name} touched memory outside its buffers")
            return access(pointers, *rest, **options)

        return call

    with contextlib.ExitStack() as stack:
        stack.callback(interpreter._patch_lang(_LANGUAGE).restore)
        for owner, name, value in (
            (JITFunction, "__call__", _call_kernel),
            (InterpretedFunction, "__call__", _call_kernel),
            (tl.tensor, "__index__", lambda self: self.handle.data.item()),
            (tl.extra.cuda, "gdc_wait", lambda: None),
            (tl.extra.cuda, "gdc_launch_dependents", lambda: None),
            (_builder, "options", dataclasses.replace(_builder.options, sanitize_overflow=False)),
            (_builder, "cast_impl", functools.partial(_cast, _builder.cast_impl)),
            (_builder, "binary_op", functools.partial(_apply_binary_op, _builder.binary_op)),
            (_builder, "create_dot", _dot),
            (_builder, "create_masked_load", add_bounds_check(_builder.create_masked_load, 0)),
            (_builder, "create_masked_store", add_bounds_check(_builder.create_masked_store, 1)),
            *_MEMOIZED_TYPE_FUNCTIONS,
        ):
            stack.enter_context(patch.object(owner, name, value))
        yield


class _LANGUAGE:
    """A mock function whose globals hold both Triton namespaces, for ``_patch_lang``."""

    __globals__ = {"tl": tl, "core": tl.core}  # noqa: RUF012


@functools.cache
def _rewrite_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return InterpretedFunction(PORTABLE.get(function, function)).rewrite()


def _call_kernel(kernel: Any, *arguments: Any, **options: Any) -> Any:
    values = (a.value if isinstance(a, tl.constexpr) else a for a in arguments)
    return _rewrite_function(kernel.fn)(*values, **options)


def _get_values(handle: TensorHandle) -> np.ndarray:
    """NumPy has no bf16, so the interpreter holds its bits as integers."""
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data


def _cast(original: Callable[..., TensorHandle], source: TensorHandle, to: Any) -> TensorHandle:
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(_get_values(source), tl.float32)
    if to.scalar != tl.bfloat16:
        return original(source, to)
    rounded = torch.from_numpy(source.data.astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _apply_binary_op(original: Callable[..., TensorHandle], *arguments: Any) -> TensorHandle:
    """A comparison gives int1. With its operands' dtype, broadcasting it makes an integer mask."""
    result = original(*arguments)
    if result.data.dtype == np.bool_:
        result.dtype = tl.int1
    return result


def _dot(
    a: TensorHandle, b: TensorHandle, accumulator: TensorHandle, precision: Any, _: int
) -> Any:
    factors = [_get_values(operand).astype(accumulator.data.dtype) for operand in (a, b)]
    if a.dtype.scalar == tl.float32 and precision.name == "TF32":
        factors = [(f.view(np.uint32) & 0xFFFFE000).view(np.float32) for f in factors]
    return TensorHandle(factors[0] @ factors[1] + accumulator.data, accumulator.dtype.scalar)
