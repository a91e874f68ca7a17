"""Eager calls of a plain convolution, without autograd. A repeated call costs one cache lookup.

The cache key holds `ConvParams`, which hash faster than the `Program` that a miss builds from them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import torch_private
from ..problem import ConvParams, Problem, get_dense_layout, get_output_shape, is_channels_last
from ..runtime import cache
from ..runtime.target import use_device
from ..torch_private import dynamo
from . import arguments
from .aten import Gradients
from .fused_ops import ConvBackwardOp, ConvForwardOp
from .plain_programs import make_backward_program, make_forward_program

# A layer's entries for all sizes share one program.
_get_forward_program = functools.lru_cache(maxsize=1024)(make_forward_program)
_get_backward_program = functools.lru_cache(maxsize=1024)(make_backward_program)


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    params: ConvParams,
    preactivation: Tensor | None = None,
    needs: Sequence[bool] = (),
) -> Tensor:
    """``activation(conv + bias + residual)`` of a batch.

    `preactivation`, a new tensor with the output's layout, receives the value before the
    activation. `needs` is that of the later `backward`, whose kernels compile in the same batch.
    """
    tensors = (input, weight, bias, residual, preactivation)
    entry, addresses = cache.find_entry(make_forward_entry, params, tensors)
    if run := entry.get_runner(needs):
        return run(addresses)[0]
    return entry.run_on_torch(tensors)[0]


def forward_with_preactivation(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    params: ConvParams,
    needs: Sequence[bool] = (),
) -> tuple[Tensor, Tensor]:
    """The output of `forward`, and the value before its activation."""
    arguments.check_conv_tensors(input, weight, bias, residual, params)
    shape = get_output_shape(input.shape, weight.shape, params)
    strides = get_dense_layout(shape, is_channels_last(input, weight)).strides
    with use_device(input.device):
        preactivation = torch_private.get_allocator(input.device.type)(shape, strides, input.dtype)
    return forward(input, weight, bias, residual, params, preactivation, needs), preactivation


def backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    params: ConvParams,
    needs: Sequence[bool],
    relu_output: Tensor | None = None,
) -> Gradients:
    """The gradients of input, weight and bias, with None for those that `needs` excludes.

    With `relu_output`, `grad` is the gradient after that ReLU.
    """
    tensors = (input, weight, grad, relu_output)
    entry, addresses = cache.find_entry(make_backward_entry, (params, tuple(needs)), tensors)
    return entry.select_gradients([*entry.run(tensors, addresses), None])


# Where Dynamo has skipped a caller, it would otherwise try to compile the planner.
for _function in (forward, forward_with_preactivation, backward):
    dynamo.skip_dynamo_frame(_function, recursive=True)


def make_forward_entry(params: ConvParams, *tensors: Any) -> ConvForwardOp:
    """For the tensors of `make_forward_program`."""
    is_present: list[Any] = [tensor is not None for tensor in tensors[2:]]
    return ConvForwardOp(_get_forward_program(params, *is_present), *tensors)


def make_backward_entry(key: tuple[ConvParams, tuple[bool, ...]], *tensors: Any) -> ConvBackwardOp:
    """For the params and `needs` in `key`, and the tensors of `make_backward_program`."""
    return ConvBackwardOp(_get_backward_program(*key, tensors[3] is not None), *tensors)


def make_conv_problem(
    input: Tensor,
    weight: Tensor,
    params: ConvParams,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    grad: Tensor | None = None,
) -> Problem:
    """The problem that `forward` plans or, given `grad`, the one that `backward` plans."""
    if grad is None:
        return make_forward_entry(params, input, weight, bias, residual).problem
    return make_backward_entry((params, (True, True, False)), input, weight, grad, None).problem
