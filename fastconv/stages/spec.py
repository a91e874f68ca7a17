"""The specification of a kind of stage, and the functions of a chain that follow from it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..problem import Shape, Stage

#: The shape and the dtype of a result.
ResultType = tuple[Shape, torch.dtype]
#: The sums over pixels that a kernel can accumulate at once.
MAX_TOTALS = 3


@dataclass
class ChainState:
    """The two tensors that a reference updates, in fp32 (fp64 for fp64)."""

    value: Tensor
    aux: Tensor
    #: The call's dtype, which is the default for results.
    dtype: torch.dtype


@dataclass(frozen=True)
class StageSpec:
    #: ``(state, stage, *operands)`` computes it with PyTorch's operators, and returns any results.
    #: The operands have the dtype of `state.value`, and vectors broadcast to it.
    reference: Callable[..., Sequence[Tensor] | None]
    #: ``(stage, shape, dtype)``, given the value's shape after the stage, and the call's dtype.
    list_results: Callable[[Stage, Shape, torch.dtype], list[ResultType]] = lambda *_: []
    #: ``(stage, shape)`` gives the value's new shape. None if the stage keeps the shape.
    get_output_shape: Callable[[Stage, Shape], Shape] | None = None
    #: It changes the shape, and its reference only gathers: it needs no atomics and no indices.
    is_gather: bool = False
    #: Its output holds the whole value, which starts at the window's padding.
    is_padding: bool = False
    #: It reads only the same element of each operand, and writes nothing.
    is_elementwise: bool = False
    uses_aux: bool = False
    #: It reduces over pixels, and so must end the chain.
    is_reduction: bool = False
    #: The number of plain sums over pixels among its results. Unless it `is_reduction`, other
    #: stages may follow it. A chain has up to `MAX_TOTALS`.
    total_count: int = 0
    #: It reduces over channels, so a tile must have all channels of its pixels.
    sums_channels: bool = False
    writes_operands: bool = False
    #: It needs a tile of channels by pixels.
    uses_mma: bool = False
    #: Whether an operand may have size 1 where the value does not.
    broadcasts: bool = False
    #: The indices of the operands whose shape is unrelated to the value's.
    independent_operands: tuple[int, ...] = ()
    #: The indices of the operands that must not be None, if that depends on `Stage.expression`.
    required_operands: tuple[int, ...] = ()
    #: For each element, roughly, as read from SASS for 16-bit results.
    instruction_count: int = 1
    #: ``(expression)`` gives the fields that depend on `Stage.expression`.
    get_properties: Callable[[str], dict[str, Any]] = lambda _: {}

    @property
    def changes_shape(self) -> bool:
        return self.get_output_shape is not None


#: By `Stage.kind`. Exported programs and tuning files store these keys.
SPECS: dict[str, StageSpec] = {}


def define_stage[F: Callable[..., Any]](kind: str, **properties: Any) -> Callable[[F], F]:
    """Register the decorated function as the reference of `kind`. See `StageSpec`."""

    def register(reference: F) -> F:
        SPECS[kind] = StageSpec(reference, **properties)
        return reference

    return register


def get_spec(stage: Stage) -> StageSpec:
    return _specialize(stage.kind, stage.expression) if stage.expression else SPECS[stage.kind]


@functools.lru_cache(maxsize=1024)
def _specialize(kind: str, expression: str) -> StageSpec:
    return replace(SPECS[kind], **SPECS[kind].get_properties(expression))


def run_stages(
    input: Tensor, stages: Sequence[Stage], dtype: torch.dtype
) -> tuple[Tensor, list[Tensor]]:
    """The last value, unrounded, and the results, by PyTorch's operators. It is differentiable."""
    value = input.to(torch.promote_types(dtype, torch.float32))
    state = ChainState(value, value, dtype)
    results: list[Tensor] = []
    for stage in stages:
        operands = [_prepare_operand(operand, state.value) for operand in stage.operands]
        results += get_spec(stage).reference(state, stage, *operands) or ()
    return state.value, results


def _prepare_operand(operand: Tensor | None, value: Tensor) -> Tensor | None:
    if operand is None:
        return None
    if operand.ndim in (1, 2):
        operand = operand[(..., *[None] * (value.ndim - 2))]
    return operand.to(value.dtype)


def infer_shape(stage: Stage, shape: Sequence[int]) -> Shape:
    """The value's shape after `stage`."""
    get_output_shape = get_spec(stage).get_output_shape
    return get_output_shape(stage, tuple(shape)) if get_output_shape else tuple(shape)


def infer_results(
    stages: Sequence[Stage], shape: Sequence[int], dtype: torch.dtype
) -> list[list[ResultType]]:
    """Each stage's results, for a value of this shape. Sizes may be symbolic."""
    results = []
    for stage in stages:
        shape = infer_shape(stage, shape)
        results.append(get_spec(stage).list_results(stage, shape, dtype))
    return results


def count_results(stage: Stage) -> int:
    return len(get_spec(stage).list_results(stage, (1, 1, 1, 1), torch.float32))


def check_operands(stages: Sequence[Stage], shape: Sequence[int]) -> None:
    """Raise unless each operand fits a value of `shape`: a kernel would read past a small one."""
    if not _can_share_reduction(stages):
        raise RuntimeError("Expected a chain's sums over pixels to fit one reduction")
    for stage in stages:
        spec, shape = get_spec(stage), infer_shape(stage, shape)
        present = [index for index, operand in enumerate(stage.operands) if operand is not None]
        if missing := sorted({*spec.required_operands} - {*present}):
            raise RuntimeError(f"Expected {stage.kind} to have operands at the indices {missing}")
        for index, operand in enumerate(stage.operands):
            if operand is None or index in spec.independent_operands:
                continue
            trailing = shape[-operand.ndim :] if spec.broadcasts else shape
            expected = {0: (), 1: shape[1:2], 2: shape[:2]}.get(operand.ndim, trailing)
            if operand.ndim != len(expected) or not all(
                (spec.broadcasts and size == 1) or size == expected_size
                for size, expected_size in zip(operand.shape, expected, strict=True)
            ):
                raise RuntimeError(
                    f"Expected an operand of {stage.kind} to fit the size {list(expected)}, "
                    f"but got one of size {list(operand.shape)}"
                )


def has_implicit_store(stages: Sequence[Stage]) -> bool:
    """Whether no stage writes the last value, which is then stored as the output."""
    last = get_spec(stages[-1]) if stages else None
    return last is None or not (last.writes_operands or last.is_reduction or last.total_count)


def can_concatenate(first: Sequence[Stage], second: Sequence[Stage]) -> bool:
    """Whether one launch can run `second` on the value that `first` leaves."""
    before, after = list(map(get_spec, first)), list(map(get_spec, second))
    if any(spec.is_reduction or spec.changes_shape for spec in before):
        return False
    if any(spec.changes_shape for spec in after):
        # Pooling runs the stages before it once for each window that holds the element.
        return all(spec.is_elementwise for spec in before)
    if not _can_share_reduction([*first, *second]):
        return False
    # An MMA tile of all channels would not fit in registers.
    return not (any(s.uses_mma for s in before) and any(s.sums_channels for s in after))


def _can_share_reduction(stages: Sequence[Stage]) -> bool:
    """Whether one set of accumulators, and one final reduction, serve all sums over pixels."""
    summing = [s for s in stages if get_spec(s).total_count or get_spec(s).is_reduction]
    counts = [get_spec(stage).total_count for stage in summing]
    group_sizes = {stage.group_size for stage in summing}
    return len(summing) < 2 or (all(counts) and sum(counts) <= MAX_TOTALS and len(group_sizes) == 1)


def check_conv_stages(prologue: Sequence[Stage], epilogue: Sequence[Stage]) -> None:
    """Raise for a stage that a convolution's kernels cannot run there."""
    for stage in (*prologue, *epilogue):
        spec = get_spec(stage)
        is_local = not (spec.sums_channels or spec.total_count or spec.is_reduction)
        if spec.changes_shape or (not is_local and any(stage is s for s in prologue)):
            raise RuntimeError(f"A convolution cannot run this {stage.kind} stage at its position")


def can_run_in_conv(stages: Sequence[Stage]) -> bool:
    """Whether they can be a convolution's epilogue or, if they have no results, its prologue."""
    return not any(spec.changes_shape or spec.sums_channels for spec in map(get_spec, stages))
