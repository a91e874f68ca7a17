"""The plan IR: launches whose arguments name buffers instead of holding addresses."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch

from ..kernels.tail import Tail
from ..problem import VECTOR_BYTES, Buffer, Pass, Problem, Stages
from ..tuples import list_leaves
from .cost import Work, make_simple_work
from .device import DeviceProperties

#: Triton's name for each dtype of a buffer.
TYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int8: "i8",
    torch.int64: "i64",
}


# `Pointer` and `Descriptor` are immutable by convention: frozen dataclasses construct slowly.
@dataclass(slots=True, unsafe_hash=True)
class Pointer:
    #: A tensor of the call, such as "input", or "workspace".
    buffer: str
    dtype: torch.dtype
    #: Elements from the first that may be touched to the last.
    span: int
    alignment: int = VECTOR_BYTES
    offset_bytes: int = 0
    #: Elements that are touched, if those are fewer than `span`.
    touched: int | None = field(default=None, compare=False)

    @property
    def bytes(self) -> int:
        return (self.span if self.touched is None else self.touched) * self.dtype.itemsize

    @property
    def vector(self) -> int:
        """The maximum vector width, in elements, that `alignment` allows."""
        return self.alignment // self.dtype.itemsize or 1


@dataclass(slots=True, unsafe_hash=True)
class Descriptor:
    """A tensor that TMA copies in blocks."""

    pointer: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]


@dataclass(frozen=True)
class Scalar:
    """A floating-point number that is passed at run time, as fp32 or fp64."""

    value: float
    dtype: torch.dtype


class Const(int):
    """An integer that is compiled into the kernel. A plain one is passed at run time."""


@functools.cache
def get_multiple_type(of: int) -> type[int]:
    """The type of the run-time integers that the compiler knows to be divisible by `of`.

    There is a class for each factor, so that an instance is as light as an int.
    """
    return type(f"Multiple{of}", (int,), {"__slots__": (), "of": of}) if of > 1 else int


def make_multiple(value: int, of: int) -> int:
    if value % of:
        raise AssertionError(f"the planner declared {value} divisible by {of}")
    return get_multiple_type(of)(value)


def annotate_factor(value: int, max_factor: int) -> int:
    """`value`, declared divisible by as much of `max_factor` as it is."""
    return get_multiple_type(math.gcd(value, max_factor))(value)


def specialize_one(value: int) -> int:
    return Const(1) if value == 1 else value


class KernelLaunch(NamedTuple):
    """One launch."""

    kernel: Any
    #: Whether it is a programmatic dependent launch.
    use_pdl: bool
    programs: int
    warps: int
    stages: int
    #: All of the kernel's arguments but the last, `USE_PDL`, in tuples nested to any depth. A leaf
    #: is a `Pointer`, a `Descriptor`, a `Scalar` or an int, or else it is compiled in: a `Const`,
    #: None, or a `Constant`.
    arguments: tuple[Any, ...]
    #: For the cost model. Lazy, since a plan that follows its size class is never ranked.
    work: Callable[[], Work]
    #: The programs that one multiprocessor should hold at once, which limits their registers.
    occupancy: int = 1
    #: Whether the next launch's programs may start, and wait, as soon as all of its own have.
    releases_early: bool = False
    #: Whether integers have 64 bits.
    int64_index: bool = False

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__

    @property
    def uses_tma(self) -> bool:
        return any(isinstance(leaf, Descriptor) for leaf in list_leaves(self.arguments))

    @property
    def bytes_moved(self) -> int:
        """The bytes that it reads and writes, if each operand is accessed once."""
        tail = self.list_tail_pointers()  # Reducers read the partials that producers write.
        body = _list_pointers(self.arguments[:-1] if tail else self.arguments)
        return _count_bytes(body) + _count_bytes(tail)

    @property
    def cost(self) -> float:
        """The cost model's estimate, in microseconds."""
        return self.work().estimate_us(self.bytes_moved)

    def list_pointers(self) -> list[Pointer]:
        return _list_pointers(self.arguments)

    def list_tail_pointers(self) -> list[Pointer]:
        """Those of its reducers, which are the last of its pointers."""
        tail = self.arguments[-1]
        return _list_pointers(tail) if type(tail) is Tail and tail.producers else []


def make_simple_launch(
    device: DeviceProperties,
    kernel: Any,
    programs: int,
    warps: int,
    *arguments: Any,
    **counts: float,
) -> KernelLaunch:
    work = make_simple_work(device, programs, **counts)
    return KernelLaunch(kernel, device.supports_pdl, programs, warps, 1, arguments, work)


def _list_pointers(tree: tuple[Any, ...]) -> list[Pointer]:
    leaves = [leaf for leaf in list_leaves(tree) if type(leaf) in (Pointer, Descriptor)]
    return [leaf.pointer if type(leaf) is Descriptor else leaf for leaf in leaves]


def _count_bytes(pointers: list[Pointer]) -> int:
    by_size = sorted(pointers, key=lambda pointer: pointer.bytes)
    return sum({(p.buffer, p.offset_bytes): p.bytes for p in by_size}.values())


@dataclass(frozen=True, kw_only=True)
class Config:
    """One way to run one pass."""

    algorithm: ClassVar[str]
    #: Whether it is a kernel of the pass "backward".
    computes_both_gradients: ClassVar[bool] = False
    #: The number of splits of the reduction dimension, so that a small result fills the device.
    split_k: int = 1
    #: Added to the estimated occupancy, which sets the register limit and a persistent grid.
    extra_occupancy: int = 0

    @property
    def family(self) -> str:
        """The name without the splits. There are finitely many."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        name = self.family if self.split_k == 1 else f"{self.family}/{self.split_k}"
        return f"{name}@{self.extra_occupancy:+}" if self.extra_occupancy else name

    @property
    def traits(self) -> dict[str, Any]:
        """The fields that select its code, by name: "tile" and each option. For test coverage."""
        return {**vars(self), "split_k": self.split_k > 1}

    @property
    def reason(self) -> str:
        raise NotImplementedError

    def list_splits(self, conv: Any, device: Any) -> list[int]:
        """The split-K factors to offer."""
        return [self.split_k]

    def with_splits(self, split_k: int) -> Self:
        return self if split_k == self.split_k else replace(self, split_k=split_k)

    def adjust_occupancy(self, estimate: int) -> int:
        return max(estimate + self.extra_occupancy, 1)

    def with_extra_occupancy(self, extra: int, conv: Any, device: Any) -> Self | None:
        """None if its launch does not depend on the occupancy."""
        return None

    def add_to(self, builder: Any, conv: Any) -> None:
        """Add the pass `conv` to a `PlanBuilder`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Strategy(Config):
    """A candidate that selects which passes run, and has no launch of its own."""

    algorithm = "auto"
    label: str
    description: str

    @property
    def family(self) -> str:
        return self.label

    @property
    def reason(self) -> str:
        return self.description


class Plan(NamedTuple):
    launches: tuple[KernelLaunch, ...]
    configs: tuple[Config, ...]
    workspace_bytes: int
    #: What a run allocates and returns, in order.
    results: tuple[Buffer, ...] = ()
    #: The passes that it runs, which exclude those left to PyTorch. The plan cache sets them.
    passes: Sequence[tuple[Problem, Pass]] = ()

    @property
    def bytes_moved(self) -> int:
        """To and from memory, if each launch moves each of its operands once."""
        return sum(launch.bytes_moved for launch in self.launches)

    @property
    def cost(self) -> float:
        return sum(launch.cost for launch in self.launches)


def list_result_buffers(stages: Stages) -> tuple[Buffer, ...]:
    return tuple(result for stage in stages for result in stage.results)
