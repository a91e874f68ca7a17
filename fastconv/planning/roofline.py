"""A lower bound on the time of a pass, from its FLOPs and from its bytes."""

from __future__ import annotations

from ..problem import Problem

# What an H100 sustains, per microsecond.
_BYTES, _FLOPS_16_BIT, _FLOPS_TF32, _FLOPS_FULL = 3.0e6, 800e6, 400e6, 60e6


def estimate_roofline_us(problem: Problem) -> tuple[float, float]:
    """The compute-bound and the memory-bound time of one pass on an H100, in microseconds."""
    fp32_rate = _FLOPS_TF32 if problem.tf32 else _FLOPS_FULL
    rate = _FLOPS_16_BIT if problem.dtype.itemsize == 2 else fp32_rate
    return problem.flops / rate, problem.min_bytes / _BYTES
