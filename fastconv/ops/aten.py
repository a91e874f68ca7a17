"""A plain convolution on PyTorch's kernels: for unsupported tensors, or chosen by tuning."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..problem import ConvParams, Shape
from ..stages.activations import ACTIVATIONS

Gradients = tuple[Tensor | None, ...]


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    params: ConvParams,
    preactivation: Tensor | None = None,
) -> Tensor:
    """As `plain_conv.forward`."""
    output = torch.convolution(
        apply_asymmetric_padding(input, params), weight, bias, *get_aten_params(params)
    )
    if residual is not None:
        output = output + residual
    if preactivation is not None:
        preactivation.copy_(output)
    return apply_activation(output, params.activation, params.negative_slope)


def apply_activation(output: Tensor, activation: str | None, negative_slope: float) -> Tensor:
    return output if activation is None else ACTIVATIONS[activation].forward(output, negative_slope)


def compute_activation_grad(grad: Tensor, saved: Tensor, params: ConvParams) -> Tensor:
    """The gradient of the preactivation.

    `saved` is the preactivation if `needs_preactivation`, and otherwise the output.
    """
    activation = ACTIVATIONS[str(params.activation)]
    backward = activation.backward_from_output or activation.backward
    return backward(grad, saved, params.negative_slope)


def backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    params: ConvParams,
    needs: Sequence[bool],
    relu_output: Tensor | None = None,
) -> Gradients:
    """As `plain_conv.backward`."""
    if relu_output is not None:
        grad = torch.ops.aten.threshold_backward(grad, relu_output, 0)
    padded = apply_asymmetric_padding(input, params)
    grads = torch.ops.aten.convolution_backward(
        grad, padded, weight, [grad.shape[1]], *get_aten_params(params), list(needs)
    )
    dx, dw, db = (g if need else None for g, need in zip(grads, needs, strict=True))
    if dx is not None and padded is not input:
        for dim, extra in enumerate(params.extra_padding, 2):
            dx = dx.narrow(dim, max(-extra, 0), input.shape[dim])
    return dx, dw, db


def apply_asymmetric_padding(input: Tensor, params: ConvParams) -> Tensor:
    """Add the part of the padding that only one end of an axis has, which ATen cannot express."""
    if params.transposed or all(extra == 0 for extra in params.extra_padding):
        return input
    return F.pad(
        input, [max(n, 0) for extra in params.extra_padding[::-1] for n in (-extra, extra)]
    )


def get_aten_params(params: ConvParams) -> tuple[Shape, Shape, Shape, bool, Shape, int]:
    """The arguments of ``torch.convolution`` for the result of `apply_asymmetric_padding`."""
    padding, extra = params.padding, params.extra_padding
    if not params.transposed:
        padding = tuple([padding[axis] + min(size, 0) for axis, size in enumerate(extra)])
        extra = (0,) * len(padding)
    return params.stride, padding, params.dilation, params.transposed, extra, params.groups
