"""From a launch to a kernel: `make_specification`, then `compile_kernel` and `load_kernel`.

``kernel[grid](...)`` would specialise on whether each integer is 1 or a multiple of 16, and so
compile again for new batch and image sizes. Here the plan alone says what the compiler knows.
"""

from __future__ import annotations

import copy
import functools
import os
import threading
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from ..kernels.common.geometry import RELEASE_EARLY
from ..planning.cost import get_register_limit
from ..planning.plan import TYPE_NAMES, Const, Descriptor, KernelLaunch, Pointer, Scalar
from ..tuples import map_leaves
from .specification import Parameter, Specification, append_sentinel, compile_specification

_compiled: dict[Specification, CompiledKernel] = {}
#: Never emptied: a captured CUDA graph may launch a kernel for as long as the process lives.
_loaded: dict[object, CompiledKernel] = {}
_locks: dict[object, threading.Lock] = {}
os.register_at_fork(after_in_child=_locks.clear)


def to_parameter(int64_index: bool, leaf: Any) -> Any:
    """The `Parameter` for a leaf of a launch's arguments, or its value if it is compiled in."""
    if isinstance(leaf, Descriptor):
        return Parameter(f"tensordesc<{TYPE_NAMES[leaf.pointer.dtype]}{list(leaf.block)}>")
    if isinstance(leaf, Pointer):
        return Parameter(f"*{TYPE_NAMES[leaf.dtype]}", leaf.alignment)
    if isinstance(leaf, Scalar):
        return Parameter(TYPE_NAMES[leaf.dtype])
    if isinstance(leaf, Const):
        return int(leaf)
    if isinstance(leaf, int):
        return Parameter("i64" if int64_index else "i32", getattr(leaf, "of", None))
    return leaf


def make_specification(launch: KernelLaunch, target: GPUTarget) -> Specification:
    convert = functools.partial(to_parameter, launch.int64_index)
    arguments = map_leaves(convert, (*launch.arguments, _get_pdl_argument(launch)))
    limits = {get_register_limit(launch.warps, n + 1) for n in range(launch.occupancy)}
    options = (launch.warps, launch.stages, tuple(sorted(limits)), launch.use_pdl)
    return Specification(launch.kernel.fn.__module__, launch.name, arguments, *options, target)


def is_compiled(specification: Specification) -> bool:
    return specification in _compiled


def compile_kernel(specification: Specification, cached_only: bool = False) -> CompiledKernel:
    """As `compile_specification`, once. It waits only for a thread that compiles the same."""
    with _locks.setdefault(specification, threading.Lock()):
        if specification not in _compiled:
            _compiled[specification] = compile_specification(specification, cached_only)
        return _compiled[specification]


def load_kernel(specification: Specification) -> CompiledKernel:
    """The kernel on the active driver's current device. Raises if it exceeds its limits."""
    driver = triton.runtime.driver.active
    key = (specification, driver, driver.get_current_device())
    with _locks.setdefault(key, threading.Lock()):
        if key not in _loaded:
            kernel = copy.copy(compile_kernel(specification))  # One object serves one device.
            kernel.run  # noqa: B018 (Loads it.)
            _loaded[key] = kernel
        return _loaded[key]


def get_kernel_arguments(launch: KernelLaunch) -> tuple[Any, ...]:
    """The launch's arguments as the kernel declares them, for the interpreter."""
    return (*map(append_sentinel, launch.arguments), _get_pdl_argument(launch))


def _get_pdl_argument(launch: KernelLaunch) -> Const:
    """The kernel's last argument, `USE_PDL`."""
    return Const(
        RELEASE_EARLY.value if launch.use_pdl and launch.releases_early else launch.use_pdl
    )
