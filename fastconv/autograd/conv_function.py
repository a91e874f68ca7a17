"""The autograd Function behind eager calls."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import torch_private
from ..ops import conv_ops, plain_conv
from ..ops.aten import Gradients, compute_activation_grad
from ..stages.activations import needs_preactivation


class Conv2dFunction(torch.autograd.Function):
    """A convolution of any rank that computes only the gradients that are needed.

    `functional` replaces its `apply` with `conv2d`, so that users pass that function's arguments.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Any = None,
        residual: Any = None,
        params: Any = None,
        *_: Any,
    ) -> Any:
        if is_dynamo_compiling():  # Dynamo ignores an overridden `apply`, so run it eagerly.
            torch_private.break_graph("Call fastconv.conv2d in place of Conv2dFunction.apply")
        ctx.params, needs = params, ctx.needs_input_grad
        activation = params.activation
        if activation is None or not needs_preactivation(activation, params.negative_slope):
            output = plain_conv.forward(input, weight, bias, residual, params, None, needs)
            ctx.save_for_backward(input, weight, output if activation else None)
            return output
        output, preactivation = plain_conv.forward_with_preactivation(
            input, weight, bias, residual, params, needs
        )
        ctx.save_for_backward(input, weight, preactivation)
        ctx.set_materialize_grads(False)
        # Returned so that autograd tracks it: second derivatives pass through it.
        return output, preactivation

    @staticmethod
    def backward(ctx: Any, grad: Any, preactivation_grad: Tensor | None = None) -> Gradients:
        input, weight, saved = ctx.saved_tensors
        params, needs = ctx.params, ctx.needs_input_grad
        if preactivation_grad is not None:
            term = 0 if grad is None else compute_activation_grad(grad, saved, params)
            grad, saved = preactivation_grad + term, None
        if grad is None:
            return (None,) * 5
        if saved is None and not needs[3]:  # Skipping `compute_gradients` saves host time.
            return *conv_ops.backward(grad, input, weight, params, needs[:3]), None, None
        return *conv_ops.compute_gradients(grad, input, weight, saved, params, needs), None


#: As `plain_conv.forward` with autograd. It returns a tuple if it saves the preactivation.
apply = torch_private.get_raw_apply(Conv2dFunction)
