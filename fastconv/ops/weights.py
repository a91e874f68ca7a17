"""The program kind "weights": channels_last copies of many weights, in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..planning.device import DeviceProperties
from ..planning.plan import Plan
from ..planning.weights import MAX_WEIGHT_ELEMENTS, plan_weights
from ..problem import TensorLayout
from ..stages import store
from ..stages.program import Program
from .fused_ops import FusedOp, Operators, Results
from .layouts import allocate_dense


def make_weights_program(dtype: torch.dtype) -> Program:
    return Program("weights", (), (store(dtype),))


def has_channels_last_order(weight: Tensor) -> bool:
    return weight.movedim(1, -1).is_contiguous()


def can_prepare(weight: Tensor) -> bool:
    """Whether `weight` has a static size, and is dense in one of the two orders."""
    if weight.ndim < 3 or any(type(n) is not int for n in (*weight.shape, *weight.stride())):
        return False
    is_contiguous = weight.stride() == TensorLayout.make_dense(weight.shape, range(weight.ndim))[1]
    is_dense = is_contiguous or has_channels_last_order(weight)
    return is_dense and 0 < weight.numel() <= MAX_WEIGHT_ELEMENTS


def allocate_prepared(weight: Tensor, dtype: torch.dtype | None) -> Tensor:
    """A weight in channels_last order keeps its strides, also those of dimensions of size 1."""
    if has_channels_last_order(weight):
        return weight.new_empty_strided(weight.shape, weight.stride(), dtype=dtype)
    return allocate_dense(weight.shape, dtype or weight.dtype, weight.device, channels_last=True)


class PrepareWeightsOp(FusedOp):
    """Takes any number of weights of one dtype. Its only stage stores each of them."""

    input_names = ("input",)

    @classmethod
    def check_tensors(cls, program: Program, *tensors: Any) -> None:
        if len({(weight.dtype, weight.device) for weight in tensors}) > 1:
            raise RuntimeError("Expected weights of one dtype and device")
        for weight in tensors:
            if not can_prepare(weight):
                raise RuntimeError(
                    f"Expected a contiguous or channels_last weight of 1 to {MAX_WEIGHT_ELEMENTS} "
                    f"elements, but got size {list(weight.shape)} and strides {weight.stride()}"
                )

    @classmethod
    def allocate_results(cls, program: Program, *tensors: Any) -> Results:
        return [allocate_prepared(weight, program.epilogue[0].dtype) for weight in tensors]

    @classmethod
    def run_reference(cls, program: Program, tensors: Sequence[Any], using: Operators) -> Results:
        results = cls.allocate_results(program, *tensors)
        return [result.copy_(weight) for result, weight in zip(results, tensors, strict=True)]

    def plan(self, properties: DeviceProperties, configs: Sequence[Any]) -> Plan:
        return plan_weights(self.buffers, self.make_result_buffers(self.buffers), properties)
