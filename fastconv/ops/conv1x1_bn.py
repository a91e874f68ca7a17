"""The programs of a 1x1 convolution with batch norm whose statistics come from a Gram matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..planning import conv1x1_bn, get_default_config
from ..planning.device import DeviceProperties
from ..planning.plan import Plan
from ..problem import Pass, Problem, get_dense_layout
from ..stages import MATRIX_PARTS, update_running_statistics
from ..stages.program import Program
from .fused_ops import FusedOp, Operators, Results, allocate_tensors


class GramStatisticsOp(FusedOp):
    """Returns the output's mean and variance, the weight in the input's dtype, and `w_cov`.

    That is the weight times the input's covariance, with the input's mean as a last row. The
    program's one stage is "moments", for the running statistics.
    """

    input_names = ("input", "weight")

    @classmethod
    def allocate_results(cls, program: Program, *tensors: Tensor) -> Results:
        input, weight = tensors[:2]
        outputs, inputs = weight.shape[:2]
        vector, w_cov = ((outputs,), torch.float32), ((outputs + 1, inputs), torch.float32)
        return allocate_tensors([vector, vector, (weight.shape, input.dtype), w_cov], input.device)

    @classmethod
    def run_reference(cls, program: Program, tensors: Sequence[Any], using: Operators) -> Results:
        input, weight = tensors[:2]
        rounded = cls.allocate_results(program, *tensors)[2].copy_(weight)
        x, w = _flatten_pixels(input), _flatten_pixels(rounded)
        mu = x.mean(0)
        y = (x - mu) @ w.T
        mean, variance, w_cov = w @ mu, y.square().mean(0), y.T @ (x - mu) / len(x)
        (moments,) = program.bind_operands(tensors).epilogue
        update_running_statistics(moments, mean, variance, len(x))
        return [mean, variance, rounded, torch.cat([w_cov, mu[None]])]

    def make_plan(self, properties: DeviceProperties, configs: dict[Pass, Any]) -> Plan:
        program, (input, weight, *_) = self.convert_to_planner_rank()
        results = self.make_result_buffers([input, weight])
        return conv1x1_bn.plan_statistics(input, weight, program.epilogue[0], results, properties)


class GramGradientsOp(FusedOp):
    """Returns the gradients of the layer's and the norm's weights, then from_g, from_x and shift.

    The program's one stage is "normalize", of which it reads the variance, weight and epsilon.
    """

    input_names = ("input", "weight", "grad", "w_cov", "grad_sum")

    @classmethod
    def allocate_results(cls, program: Program, *tensors: Tensor) -> Results:
        input, weight = tensors[:2]
        outputs, inputs = weight.shape[:2]
        from_g, from_x = (weight.shape, input.dtype), ((inputs, MATRIX_PARTS * inputs), input.dtype)
        types = ((outputs,), torch.float32), from_g, from_x, ((inputs,), torch.float32)
        weight_grad = torch.empty_like(weight, dtype=program.weight_grad_dtype)
        return [weight_grad, *allocate_tensors(types, input.device)]

    @classmethod
    def run_reference(cls, program: Program, tensors: Sequence[Any], using: Operators) -> Results:
        input, weight, grad, w_cov, grad_sum = tensors[:5]
        (norm,) = program.bind_operands(tensors).epilogue
        _, variance, gamma, _ = norm.operands
        x, w, mu = _flatten_pixels(input), _flatten_pixels(weight.to(input.dtype)), w_cov[-1]
        centered = _flatten_pixels(grad).T @ (x - mu)
        rstd = torch.rsqrt(variance + norm.number)
        scale = rstd if gamma is None else rstd * gamma
        gamma_grad = (centered * w).sum(1) * rstd
        slopes = (-rstd * gamma_grad)[:, None]
        weight_grad = scale[:, None] * (centered + slopes * w_cov[:-1])
        from_g = (scale[:, None] * w).to(input.dtype)
        remainder = from_g.to(x.dtype).T @ (slopes * w) / len(x)
        shift = -(grad_sum / len(x)) @ from_g.to(x.dtype) - remainder @ mu
        parts = []
        for _ in range(MATRIX_PARTS):
            parts.append(remainder.to(input.dtype))
            remainder = remainder - parts[-1]
        results = cls.allocate_results(program, *tensors)
        values = weight_grad, gamma_grad, from_g, torch.cat(parts, 1), shift
        return [r.copy_(v.view(r.shape)) for r, v in zip(results, values, strict=True)]

    def list_passes(self) -> list[tuple[Problem, Pass]]:
        problem = self.make_problem(grad_index=2)
        product = get_dense_layout(problem.weight.shape, channels_last=True)
        problem = problem._replace(
            weight=product, epilogue=(), weight_dtype=torch.float32, weight_grad_dtype=None
        )
        return [(problem, "weight_grad")]

    def make_plan(self, properties: DeviceProperties, configs: dict[Pass, Any]) -> Plan:
        program, (input, weight, _, w_cov, grad_sum, *_) = self.convert_to_planner_rank()
        problem = self.passes[0][0]
        (norm,) = program.epilogue
        return conv1x1_bn.plan_gradients(
            problem,
            # PyTorch has no weight gradient with float32 results for 16-bit operands.
            configs["weight_grad"] or get_default_config(problem, "weight_grad", properties),
            [weight, w_cov, grad_sum, *filter(None, norm.operands)],
            norm.number or 0.0,
            self.make_result_buffers([input, weight]),
            properties,
        )


def _flatten_pixels(tensor: Tensor) -> Tensor:
    """[pixels, channels], in the accumulator's dtype."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.movedim(1, -1).flatten(0, -2).to(dtype)
