"""The keys under which earlier releases stored their tuned choices."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from ..problem import Pass, Problem, Shape, TensorLayout


def iter_legacy_keys(
    problem: Problem, pass_: Pass, format_key: Callable[[Problem, Pass], str]
) -> Iterator[str]:
    """The older keys of `problem`, newest first. `format_key` formats a key of format 2."""
    if problem.dtype.itemsize == 2:
        # Version 0.2.0 passed fp32 weights to fused training calls.
        yield format_key(
            problem._replace(weight_dtype=torch.float32, weight_grad_dtype=None), pass_
        )
    if key := format_v1_key(problem, pass_):
        yield key


def format_v1_key(problem: Problem, pass_: Pass) -> str | None:
    """The key that version 0.1.0 wrote, or None if that version did not support `problem`.

    Its choices did not depend on the ReLU mask, nor on whether the preactivation was kept.
    """
    stages = [*problem.epilogue]
    activation: str | None = None
    slope: float | None = 0.01
    if stages and stages[-1].kind == "activation":
        last = stages.pop()
        activation, slope = last.activation, last.number
    names = {buffer and buffer.name for stage in stages for buffer in stage.operands or [None]}
    masked_only = not problem.prologue or problem.find_operand_layout("relu_mask")
    mixed = problem.weight_dtype or problem.weight_grad_dtype
    if mixed or not masked_only or names - {"bias", "residual", "preactivation"}:
        return None
    s = problem.params
    geometry = (s.stride, s.padding, s.dilation, s.groups, s.transposed, s.extra_padding)
    fields = (
        *(pass_, (*geometry, s.algorithm, activation, slope), problem.dtype, problem.tf32),
        *(problem.input, problem.weight, problem.output, problem.channels_last),
        *(problem.find_operand_layout("bias"), problem.find_operand_layout("residual")),
    )
    values = (_get_layout_fields(f) if isinstance(f, TensorLayout) else f for f in fields)
    return " ".join(str(field).replace(" ", "") for field in values)


def _get_layout_fields(operand: TensorLayout) -> tuple[Shape, Shape, int]:
    return operand.shape, operand.canonicalize().strides, operand.alignment
