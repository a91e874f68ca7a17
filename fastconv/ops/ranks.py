"""The one place where a call's rank is normalised.

The planner takes two or three spatial axes, so a 1-D call gets a height of 1. Only layouts are
converted: kernels take addresses, so no view is created.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..problem import ConvParams, Shape, Stage, TensorLayout
from ..stages.program import Program


def normalize_layout(layout: TensorLayout, rank: int) -> TensorLayout:
    """The planner's layout of a tensor with spatial axes, in a call of `rank` dimensions."""
    shape, strides, alignment = layout
    missing = rank - len(shape)  # It broadcasts from the right.
    shape, strides = (1,) * missing + shape, (0,) * missing + strides
    if rank == 3:
        shape, strides = normalize_shape(shape), (*strides[:2], 0, strides[2])
    return TensorLayout(shape, strides, alignment)


def restore_layout(layout: TensorLayout, rank: int) -> TensorLayout:
    """The inverse of `normalize_layout`, for a result."""
    shape, strides, _ = layout
    if rank != 3 or len(shape) != 4:
        return layout
    return TensorLayout(shape[:2] + shape[3:], strides[:2] + strides[3:])


def normalize_shape(shape: Sequence[int]) -> Shape:
    """The planner's shape of a tensor that has all dimensions of the call."""
    return (*shape[:2], 1, shape[2]) if len(shape) == 3 else tuple(shape)


def normalize_params(params: ConvParams) -> ConvParams:
    if len(params.stride) != 1:
        return params
    return params._replace(
        stride=(1, *params.stride),
        padding=(0, *params.padding),
        dilation=(1, *params.dilation),
        extra_padding=(0, *params.extra_padding),
    )


def add_height(program: Program) -> Program:
    """The 2-D form of a 1-D program."""
    params = normalize_params(program.params)
    prologue, epilogue = (
        tuple(map(_add_window_height, stages)) for stages in (program.prologue, program.epilogue)
    )
    return program._replace(prologue=prologue, epilogue=epilogue, params=params)


def _add_window_height(stage: Stage) -> Stage:
    return stage._replace(window=((1, 1, 0), *stage.window)) if len(stage.window) == 1 else stage
