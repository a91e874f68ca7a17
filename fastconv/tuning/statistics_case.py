"""The case of the pass "statistics": a 1x1 layer and its batch norm, forward and backward."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import stages
from ..autograd import norm
from ..ops import aten
from ..ops.fused_ops import make_buffer
from ..problem import Problem
from ..stages.program import Program
from .cases import CallSpec, Case, Tensors

_LEAVES = ("input", "weight", "gamma", "beta", "residual")


@dataclasses.dataclass(frozen=True)
class StatisticsCase(Case):
    """It runs `norm.apply_conv_norm` through autograd, since the forms differ in several calls."""

    @classmethod
    def from_problem(cls, problem: Problem) -> StatisticsCase:
        kinds, shape = [stage.kind for stage in problem.epilogue], problem.output.shape
        buffers = [
            make_buffer("input", problem.input.shape, problem.dtype),
            make_buffer("weight", problem.weight.shape, torch.float32),
            *(make_buffer(name, shape[1:2], torch.float32) for name in ("gamma", "beta")),
            make_buffer("grad", shape, problem.dtype),
        ]
        if "add" in kinds:
            buffers.append(make_buffer("residual", shape, problem.dtype))
        if "mul" in kinds:
            buffers.append(make_buffer("scale", (shape[0], *[1] * len(shape[1:])), problem.dtype))
        program = Program("forward", params=problem.params)
        call = CallSpec(program, tuple(buffers), ((problem, "statistics"),))
        return cls((call,), ("statistics",))

    @property
    def rounds_intermediates(self) -> bool:
        return True

    def make_tensors(self, generator: torch.Generator | None = None) -> Tensors:
        """Preactivations are near -1.5 or 1.5, so rounding moves none across a ReLU's corner."""
        tensors = super().make_tensors(generator)
        if generator:
            tensors["gamma"].mul_(0.1)
            tensors["beta"].fill_(1.5)[::2].neg_()
            tensors.get("residual", torch.empty(0)).mul_(0.05)
            tensors.get("scale", torch.empty(0)).fill_(1.125)
        return tensors

    def run(self, tensors: Tensors) -> Tensors:
        return self._run_with_gradients(self._run_fused_forward, tensors)

    def _run_torch(self, tensors: Tensors) -> Tensors:
        return self._run_with_gradients(self._run_torch_forward, tensors)

    def _run_fused_forward(self, t: Tensors) -> Tensor:
        post_ops = (
            *([stages.mul(t["scale"])] if "scale" in t else []),
            *([stages.add(t["residual"])] if "residual" in t else []),
            *([stages.activate(self._activation)] if self._activation else []),
            stages.store(),
        )
        is_overwritten = sum(stage.kind == "store" for stage in self.problem.epilogue) > 1
        following = norm.Norm(weight=t["gamma"], bias=t["beta"]), post_ops, is_overwritten
        return norm.apply_conv_norm(t["input"], t["weight"], None, self.problem.params, *following)

    def _run_torch_forward(self, t: Tensors) -> Tensor:
        value = aten.forward(t["input"], t["weight"], None, None, self.problem.params)
        value = F.batch_norm(value, None, None, t["gamma"], t["beta"], training=True)
        value = value * t.get("scale", 1) + t.get("residual", 0)
        return aten.apply_activation(value, self._activation, 0.01)

    @property
    def _activation(self) -> str | None:
        return next((stage.activation for stage in self.problem.epilogue if stage.activation), None)

    def _run_with_gradients(self, run: Callable[[Tensors], Tensor], tensors: Tensors) -> Tensors:
        leaves = {n: tensors[n].detach().requires_grad_() for n in _LEAVES if n in tensors}
        with torch.enable_grad():
            output = run(tensors | leaves)
        grads = torch.autograd.grad(output, list(leaves.values()), tensors["grad"])
        names = (f"{name}_grad" for name in leaves)
        return {"output": output.detach(), **dict(zip(names, grads, strict=True))}
