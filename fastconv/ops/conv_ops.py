"""Plain convolutions of any rank as custom ops, for tracers, dispatch modes and double backward.

Backward is one op, so that its passes share the packed output gradient. Its own backward is made
of both ops again, which gives derivatives of any order.

Each op is told its result's layout: strides of size-1 dimensions can decide that layout, and a
compiler is free to change them between tracing and running.

Compiled graphs hold each op's overload `compiled`, which is below autograd. The dispatcher converts
every argument on each call, so that overload takes the program's text in place of ten parameters,
and the text is the cache key as well. Only compilers may call it: it relies on tracing to have
checked that the tensors share a dtype and a device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..problem import ConvParams, is_channels_last, strip_activation
from ..runtime import cache
from ..stages.activations import needs_preactivation
from ..stages.program import Program, from_text, to_text
from ..torch_private import fakes
from ..tuples import list_leaves
from . import aten, autocast, library, plain_conv
from .arguments import unflatten_conv_params
from .aten import Gradients
from .fused_ops import ConvBackwardOp, ConvForwardOp, Results, get_gradient_selector
from .layouts import append_unit_dims
from .library import LIBRARY
from .plain_programs import is_masked_in_kernels, make_backward_program, make_forward_program
from .routing import select_route

#: The layout, then the fields of `ConvParams` in order.
_PARAMS_SCHEMA = (
    "bool channels_last, SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups, "
    "bool transposed, SymInt[] extra, str algorithm, str? activation, float negative_slope"
)
_NO_GRADIENTS = (None,) * (1 + len(ConvParams._fields))


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    params: ConvParams,
) -> Tensor:
    """As `plain_conv.forward`, and differentiable."""
    if select_route(input, weight, bias, residual) == "torch":
        return aten.forward(input, weight, bias, residual, params)
    channels_last = is_channels_last(input, weight)
    return _forward_op(input, weight, bias, residual, channels_last, *params)


def backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    params: ConvParams,
    needs: Sequence[bool],
    relu_output: Tensor | None = None,
) -> Gradients:
    """As `plain_conv.backward`, and differentiable."""
    route = select_route(grad, input, weight, relu_output)
    if route == "eager" and not torch.is_grad_enabled():
        return plain_conv.backward(grad, input, weight, params, needs, relu_output)
    if route == "torch":
        return aten.backward(grad, input, weight, params, needs, relu_output)
    channels_last = is_channels_last(input, weight)
    grads = _backward_op(grad, input, weight, relu_output, needs, channels_last, *params)
    return tuple(g if need else None for g, need in zip(grads, needs, strict=True))


def compute_gradients(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    saved: Tensor | None,
    params: ConvParams,
    needs: Sequence[bool],
) -> Gradients:
    """The gradients of input, weight, bias and residual, each only if `needs` says so.

    `saved` is as for `aten.compute_activation_grad`, or None if `grad` is the preactivation's.
    """
    if saved is not None and not is_masked_in_kernels(params.activation, needs):
        grad, saved = aten.compute_activation_grad(grad, saved, params), None
    if not any(output_mask := needs[:3]):
        return None, None, None, grad
    return *backward(grad, input, weight, params, output_mask, saved), grad if needs[3] else None


def to_forward_program(*args: Any) -> tuple[Program, tuple[Any, ...]]:
    """The program and the tensors for the arguments of the op ``conv2d``."""
    _, _, bias, residual, channels_last, *fields = args
    present = bias is not None, residual is not None
    program = make_forward_program(unflatten_conv_params(fields), *present, False, channels_last)
    return program, args[:4]


def to_backward_program(*args: Any) -> tuple[Program, tuple[Any, ...]]:
    """The program and the tensors for the arguments of the op ``conv2d_backward``."""
    grad, input, weight, relu_output, needs, channels_last, *fields = args
    params = unflatten_conv_params(fields)
    program = make_backward_program(params, tuple(needs), relu_output is not None, channels_last)
    return program, (input, weight, grad, relu_output)


def _run_backward(run: Callable[..., Results], *args: Any) -> tuple[Tensor, ...]:
    """All three gradients, with an empty tensor for each that is not needed."""
    grads = run(*to_backward_program(*args))
    return tuple(grads.pop(0) if need else args[0].new_empty(0) for need in args[4])


# Exported programs hold these schemas. An argument can be added at the end, with a default.
_forward_op = library.define_differentiable_op(
    f"conv2d(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, {_PARAMS_SCHEMA}) "
    "-> Tensor",
    lambda *args: ConvForwardOp.launch(*to_forward_program(*args))[0],
    lambda *args: ConvForwardOp.run_fake(*to_forward_program(*args))[0],
)
_backward_op = library.define_differentiable_op(
    "conv2d_backward(Tensor grad, Tensor input, Tensor weight, Tensor? relu_output, bool[] needs, "
    f"{_PARAMS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    lambda *args: _run_backward(ConvBackwardOp.launch, *args),
    lambda *args: _run_backward(ConvBackwardOp.run_fake, *args),
)


def _make_compiled_entry(text: str, *tensors: Any) -> Any:
    program = from_text(text)
    return (ConvForwardOp if program.kind == "forward" else ConvBackwardOp)(program, *tensors)


def _run_compiled_forward(*args: Any) -> Tensor:
    entry, addresses = cache.find_entry(_make_compiled_entry, args[4], tensors := args[:4], True)
    return entry.run(tensors, addresses)[0]


def _run_compiled_backward(*args: Any) -> Gradients:
    entry, addresses = cache.find_entry(_make_compiled_entry, args[4], tensors := args[:4], True)
    return entry.select_gradients([*entry.run(tensors, addresses), None])


def _run_compiled_backward_fake(*args: Any) -> Gradients:
    program = from_text(args[4])
    return get_gradient_selector(program.needs)([*ConvBackwardOp.run_fake(program, args[:4]), None])


COMPILED_FORWARD = library.define_op(
    "conv2d.compiled(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, str program) "
    "-> Tensor",
    _run_compiled_forward,
    lambda *args: ConvForwardOp.run_fake(from_text(args[4]), args[:4])[0],
)
COMPILED_BACKWARD = library.define_op(
    "conv2d_backward.compiled(Tensor input, Tensor weight, Tensor grad, Tensor? relu_output, "
    "str program) -> (Tensor?, Tensor?, Tensor?)",
    _run_compiled_backward,
    _run_compiled_backward_fake,
)


def _is_symbolic(params: ConvParams) -> bool:
    return any(isinstance(number, torch.SymInt) for number in list_leaves(params))


def _compile_forward(*args: Any) -> Tensor | None:
    program, tensors = to_forward_program(*args)
    return None if _is_symbolic(program.params) else COMPILED_FORWARD(*tensors, to_text(program))


def _compile_backward(*args: Any) -> tuple[Tensor, ...] | None:
    program, tensors = to_backward_program(*args)
    if _is_symbolic(program.params) or not any(program.needs):
        return None
    grads = COMPILED_BACKWARD(*tensors, to_text(program))
    return tuple(args[0].new_empty(0) if grad is None else grad for grad in grads)


fakes.register_functionalize_rule(torch.ops.fastconv.conv2d.default, _compile_forward, LIBRARY)
fakes.register_functionalize_rule(
    torch.ops.fastconv.conv2d_backward.default, _compile_backward, LIBRARY
)


def _save_forward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.params = params = unflatten_conv_params(inputs[5:])
    # Only a graph that was captured for inference, and is trained after all, recomputes.
    ctx.recomputes = needs_preactivation(params.activation, params.negative_slope)
    saved = inputs[2:4] if ctx.recomputes else [output if params.activation else None]
    ctx.save_for_backward(*inputs[:2], *saved)


def _differentiate_forward(ctx: Any, grad: Tensor) -> Gradients:
    input, weight, *saved = ctx.saved_tensors
    if ctx.recomputes:
        saved = [forward(input, weight, saved[0], saved[1], strip_activation(ctx.params))]
    grads = compute_gradients(grad, input, weight, saved[0], ctx.params, ctx.needs_input_grad)
    return *grads, *_NO_GRADIENTS


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    grad, input, weight, relu_output, ctx.computed, _, *fields = inputs
    ctx.params = strip_activation(unflatten_conv_params(fields))
    ctx.save_for_backward(grad, input, weight, relu_output)
    ctx.set_materialize_grads(False)


def _differentiate_backward(ctx: Any, *grads: Tensor | None) -> Gradients:
    """dx is linear in the gradient and the weight, dw in the gradient and the input."""
    grad, input, weight, relu_output = ctx.saved_tensors
    ddx, ddw, ddb = (g if used else None for g, used in zip(grads, ctx.computed, strict=True))
    params, needs = ctx.params, ctx.needs_input_grad
    d_grad = d_input = d_weight = None
    if needs[0]:
        if ddx is not None:
            d_grad = forward(ddx, weight, None, None, params)
        if ddw is not None:
            d_grad = forward(input, ddw, None, d_grad, params)
        if ddb is not None:
            ddb = append_unit_dims(ddb, grad.ndim - 1).expand_as(grad)
            d_grad = ddb + (0 if d_grad is None else d_grad)
        if d_grad is not None and relu_output is not None:
            d_grad = torch.ops.aten.threshold_backward(d_grad, relu_output, 0)
    if needs[1] and ddw is not None:
        d_input = backward(grad, input, ddw, params, (True, False, False), relu_output)[0]
    if needs[2] and ddx is not None:
        d_weight = backward(grad, ddx, weight, params, (False, True, False), relu_output)[1]
    return d_grad, d_input, d_weight, None, None, *_NO_GRADIENTS


_forward_op.register_autograd(_differentiate_forward, setup_context=_save_forward)
_backward_op.register_autograd(_differentiate_backward, setup_context=_save_backward)


def _run_forward_under_autocast(*args: Any) -> Tensor:
    """For a graph that was captured outside autocast, and is run inside it."""
    tensors = autocast.cast_tensors(*args[:4])
    with torch_private.exclude_autocast():
        return _forward_op(*tensors, *args[4:])


LIBRARY.impl("conv2d", _run_forward_under_autocast, "AutocastCPU")
LIBRARY.impl("conv2d", _run_forward_under_autocast, "AutocastCUDA")
