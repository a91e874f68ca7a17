"""What a compile depends on, and compiling that with Triton.

Compile workers import this module and the kernels, neither of which may import torch.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import importlib
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import JITCallable

from ..kernels.common.constant import Constant
from ..tuples import list_leaves, rebuild_tuple
from .compiled_code import read_usage

#: By Python function, since hashing a `JITCallable` would compute its key too early.
_cache_keys: dict[object, str] = {}


@dataclasses.dataclass(frozen=True)
class Parameter:
    """The type and divisibility of a run-time kernel argument."""

    type: str
    #: A factor of the integer, or of the pointer's address.
    factor: int | None = None


@dataclasses.dataclass(frozen=True)
class Specification:
    """All that a compile depends on. It can be hashed and pickled."""

    module: str
    name: str
    #: All of the kernel's arguments, with a `Parameter` for each leaf that is not compiled in.
    arguments: tuple[Any, ...]
    warps: int
    stages: int
    #: In ascending order. The first that causes no spill applies, or else the last.
    register_limits: tuple[int, ...]
    use_pdl: bool
    target: GPUTarget

    def list_parameters(self) -> list[Parameter]:
        return [leaf for leaf in list_leaves(self.arguments) if isinstance(leaf, Parameter)]


class CacheMissError(LookupError):
    """The kernel is not in Triton's disk cache."""


class _CachedSource(ASTSource):
    """Triton calls `make_ir` only on a miss in its disk cache."""

    def make_ir(self, *args: Any, **kwargs: Any) -> None:
        raise CacheMissError(self.name)


def compile_specification(
    specification: Specification, cached_only: bool = False
) -> CompiledKernel:
    """Compile, or read Triton's disk cache. It needs no GPU.

    Raises:
        CacheMissError: `cached_only` is true, and the kernel would have to be compiled.
    """
    source = _make_source(specification, _CachedSource if cached_only else ASTSource)
    options = {
        "num_warps": specification.warps,
        "num_stages": specification.stages,
        "enable_fp_fusion": True,
        "launch_pdl": specification.use_pdl,
    }
    # Without any limit, ptxas may spill to get down to a round number of registers.
    for limit in specification.register_limits:
        kernel = triton.compile(source, specification.target, options | {"maxnreg": limit})
        if limit == specification.register_limits[-1] or not read_usage(kernel.kernel).spill_bytes:
            break
    # Triton builds its launcher from this signature, and 3.6's takes no descriptor in a tuple.
    flat = {f"leaf{i}": each.type for i, each in enumerate(specification.list_parameters())}
    kernel.src = ASTSource(source.fn, flat)
    return kernel


def fill_disk_cache(specification: Specification) -> None:
    """For a worker process. It returns nothing, since a kernel cannot be pickled."""
    compile_specification(specification)


def _make_source(specification: Specification, source_class: type[ASTSource]) -> ASTSource:
    constants, factors = {}, {}

    def get_type(value: Any, path: tuple[int, ...]) -> Any:
        if isinstance(value, tuple):
            return rebuild_tuple(value, [get_type(v, (*path, i)) for i, v in enumerate(value)])
        if not isinstance(value, Parameter):
            constants[path] = _mark_fields_constexpr(value)
            return "constexpr"
        if value.factor is not None:
            factors[path] = [["tt.divisibility", value.factor]]
        return value.type

    kernel = getattr(importlib.import_module(specification.module), specification.name)
    hash_kernel(kernel)
    types = get_type(tuple(map(append_sentinel, specification.arguments)), ())
    return source_class(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, factors)


def hash_kernel(kernel: JITCallable) -> str:
    """`kernel.cache_key`, after hashing each function that it calls.

    Triton 3.6 includes a callee's constants only if that callee was hashed before. The key would
    then depend on the order of compiles, and so differ between processes that share the disk cache.
    """
    if kernel.fn not in _cache_keys:
        for callee in map(kernel.fn.__globals__.get, kernel.fn.__code__.co_names):
            if isinstance(callee, JITCallable) and callee is not kernel:
                hash_kernel(callee)
        _cache_keys[kernel.fn] = kernel.cache_key
    return _cache_keys[kernel.fn]


def append_sentinel(value: Any) -> Any:
    """Append None to nested tuples: otherwise Triton 3.6 loses their inner constants."""
    if not isinstance(value, tuple) or not any(isinstance(item, tuple) for item in value):
        return value
    items = (*map(append_sentinel, value), None)
    return items if type(value) is tuple else _make_sentinel_type(type(value))(*items)


@functools.cache
def _make_sentinel_type(kind: Any) -> Any:
    """The named tuple type `kind`, with one more field for the sentinel."""
    return collections.namedtuple(kind.__name__, [*kind._fields, "end"])


def _mark_fields_constexpr(value: Any) -> Any:
    """Triton takes a dataclass as a constant, but not its fields unless each is marked as one."""
    if not isinstance(value, Constant):
        return value
    marked = object.__new__(type(value))  # The constructor would return the interned original.
    vars(marked).update(
        {k: tl.constexpr(_mark_fields_constexpr(v)) for k, v in vars(value).items()}
    )
    return marked
