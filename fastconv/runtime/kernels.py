"""Looking up each launch's loaded kernel, in one traversal of its arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import triton
from triton.compiler import CompiledKernel

from ..planning.plan import Const, Descriptor, KernelLaunch, Pointer, Scalar
from . import compiler, parallel


class KernelCall(NamedTuple):
    """A launch with its kernel. Each list of run-time arguments is in the kernel's order."""

    launch: KernelLaunch
    specification: compiler.Specification
    kernel: CompiledKernel
    numbers: list[float]
    pointers: list[Pointer]
    descriptors: list[Descriptor]


#: Keyed by a flat tuple, which is several times faster to build and hash than a specification.
_kernel_cache: dict[tuple[Any, ...], tuple[compiler.Specification, CompiledKernel]] = {}


def load_calls(
    launches: Sequence[KernelLaunch],
    get_upcoming_launches: Callable[[], Iterable[KernelLaunch]] = tuple,
) -> list[KernelCall]:
    """Load the kernels of `launches` on the active driver's current device.

    If any kernel needs compiling, those of `get_upcoming_launches()` compile in the same batch.
    """
    driver = triton.runtime.driver.active
    device = driver.get_current_device()
    keys, values = [], []
    for launch in launches:
        options = (launch.warps, launch.stages, launch.int64_index, launch.use_pdl)
        key = [driver, device, launch.kernel.fn, options, launch.occupancy, launch.releases_early]
        lists: tuple[list[Any], ...] = ([], [], [])
        _flatten(launch.arguments, key, *lists)
        keys.append(tuple(key))
        values.append(lists)
    loaded: list[Any] = list(map(_kernel_cache.get, keys))
    if None in loaded:
        specify = functools.partial(compiler.make_specification, target=driver.get_current_target())
        specifications = list(map(specify, launches))
        if not all(map(compiler.is_compiled, specifications)):
            parallel.compile_all([*specifications, *map(specify, get_upcoming_launches())])
        loaded = [(each, compiler.load_kernel(each)) for each in specifications]
        _kernel_cache.update(zip(keys, loaded, strict=True))
    return [KernelCall(a, *b, *c) for a, b, c in zip(launches, loaded, values, strict=True)]


def _flatten(
    tree: tuple[Any, ...],
    key: list[Any],
    numbers: list[float],
    pointers: list[Pointer],
    descriptors: list[Descriptor],
) -> None:
    """Append each leaf's compile-time properties to `key`, and its value to its type's list."""
    for leaf in tree:
        if leaf is None or (kind := type(leaf)) is Const:
            key.append(leaf)
        elif isinstance(leaf, int):
            key.append(kind)
            numbers.append(leaf)
        elif isinstance(leaf, tuple):
            if leaf and leaf[0] is None and leaf.count(None) == len(leaf):  # An absent operand.
                key += kind, -len(leaf)
            else:
                key += kind, len(leaf)
                _flatten(leaf, key, numbers, pointers, descriptors)
        elif kind is Pointer:
            key += Pointer, leaf.dtype, leaf.alignment
            pointers.append(leaf)
        elif kind is Descriptor:
            key += Descriptor, leaf.pointer.dtype, leaf.block
            descriptors.append(leaf)
        elif kind is Scalar:
            key += Scalar, leaf.dtype
            numbers.append(leaf.value)
        else:
            key.append(leaf)
