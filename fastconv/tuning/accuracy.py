"""Comparing fastconv's results with PyTorch's, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import testing
from .cases import Case, Tensors


class Mismatch(ArithmeticError):
    """A result differs from PyTorch's by more than the tolerance."""


class RelativeError(NamedTuple):
    """The worst element's error, relative to its size plus the tensor's root mean square."""

    worst: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.worst <= self.allowed  # False for NaN.


def get_tolerance(dtype: torch.dtype, tf32: bool, rounds_intermediates: bool = False) -> float:
    """The relative tolerance for rounding error. TF32 rounds both MMA operands.

    With `rounds_intermediates`, a value before the result is also rounded to `dtype`.
    """
    return 8 * 2**-10 if tf32 else (6 if rounds_intermediates else 2) * torch.finfo(dtype).eps


def compute_errors(case: Case, actual: Tensors, expected: Tensors) -> dict[str, RelativeError]:
    sum_eps = torch.finfo(torch.promote_types(case.dtype, torch.float32)).eps
    allowed = get_tolerance(case.dtype, case.tf32, case.rounds_intermediates)
    return {
        name: RelativeError(
            _compute_max_error(actual.get(name), reference),
            allowed + 8 * sum_eps * case.get_reduction_length(reference) ** 0.5,
        )
        for name, reference in expected.items()
        if reference.numel()
    }


def compute_float64_errors(case: Case, device: torch.device) -> dict[str, RelativeError]:
    """The errors of `case` on random tensors, against PyTorch in float64."""
    expected = case.run_reference(_make_random_inputs(case, device), torch.float64)
    return compute_errors(case, _run_on_random_inputs(case, device), expected)


def run_on_kernels[Result](call: Callable[[], Result], must_launch: bool = True) -> Result:
    """Run `call` with outputs prefilled with NaN. Raises if it launches no fastconv kernel."""
    with testing.recording() as launched, testing.poisoned():
        results = call()
    if must_launch and not launched:
        raise RuntimeError("no fastconv kernel ran")
    return results


def check_results(case: Case, tensors: Tensors, actual: Tensors, expected: Tensors) -> None:
    """Raise `Mismatch` unless `actual` is close to `expected` or to a float64 reference."""
    if format_mismatches(compute_errors(case, actual, expected)):
        # Some cuDNN algorithms are inexact, so confirm a mismatch against the slower float64.
        expected = case.run_reference(tensors, torch.float64)
        if message := format_mismatches(compute_errors(case, actual, expected)):
            raise Mismatch(message)


def check_case(case: Case, device: torch.device) -> None:
    """`check_results` on random tensors, regenerated for each run since a call may mutate them."""
    actual = _run_on_random_inputs(case, device)
    with case.activate():
        expected = case.run_reference(_make_random_inputs(case, device))
    check_results(case, _make_random_inputs(case, device), actual, expected)


def check_repeatable(case: Case, device: torch.device) -> None:
    """Raise `Mismatch` unless two runs on equal inputs give equal bits."""
    first, second = (_run_on_random_inputs(case, device) for _ in range(2))
    for name, result in first.items():
        if not result.isclose(second[name], 0, 0, equal_nan=True).all():
            raise Mismatch(f"{name} differs between two runs")


def format_mismatches(errors: dict[str, RelativeError]) -> str:
    """Describe the errors that exceed their tolerance. Empty if there are none."""
    return "; ".join(
        f"{name} is off by {error.worst:.1e} (allowed: {error.allowed:.1e})"
        for name, error in errors.items()
        if not error.ok
    )


def _run_on_random_inputs(case: Case, device: torch.device) -> Tensors:
    tensors = _make_random_inputs(case, device)
    with case.activate():
        return run_on_kernels(lambda: case.run(tensors), must_launch=not case.uses_torch)


def _make_random_inputs(case: Case, device: torch.device) -> Tensors:
    return case.make_tensors(torch.Generator(device).manual_seed(0))


def _compute_max_error(actual: Tensor | None, expected: Tensor) -> float:
    if actual is None or actual.shape != expected.shape:
        return math.inf
    size = expected.to(torch.promote_types(expected.dtype, torch.float32), copy=True)
    # Random operands can be outside an expression's domain.
    is_undefined = size.isfinite().logical_not_()
    error = (actual - size).abs_().masked_fill_(is_undefined, 0)
    size.masked_fill_(is_undefined, 0)
    rms = torch.linalg.vector_norm(size) / size.numel() ** 0.5
    return error.div_(size.abs_().add_(rms + torch.finfo(size.dtype).tiny)).max().item()
