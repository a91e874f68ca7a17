"""The public convolution functions: argument parsing, autocast, unbatched input and routing."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from .autograd import conv_function
from .ops import autocast, conv_ops, plain_conv, tracing
from .ops.arguments import (
    Size,
    check_like_output,
    check_options,
    get_cached_conv_params,
    parse_conv_params,
)
from .ops.aten import apply_activation
from .ops.plain_programs import make_forward_program
from .ops.routing import Route, select_route
from .problem import ConvParams, strip_activation
from .stages.activations import needs_preactivation
from .torch_private import is_any_autocast_enabled


def run_conv(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    algorithm: str = "auto",
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """``activation(F.conv{rank}d(input, weight, bias, ...) + residual)``, on Triton kernels.

    Args:
        algorithm: ``"auto"``, ``"direct"`` or ``"implicit_gemm"``. Each is right for any layer.
        residual: A tensor of the output's shape and dtype, added before the activation.
        activation: ``"relu"``, ``"relu6"``, ``"leaky_relu"``, ``"silu"``, ``"gelu"``,
            ``"gelu_tanh"``, ``"mish"``, ``"hardswish"``, ``"sigmoid"``, ``"hardsigmoid"`` or
            ``"tanh"``.
        negative_slope: The slope of ``"leaky_relu"``.
    """
    route = select_route(input, weight, bias, residual)
    if route == "torch":
        args = (input, weight, bias, stride, padding, dilation, groups)
        options = (algorithm, residual, activation, negative_slope)
        return _run_on_torch(CONV_FUNCTIONS[rank], args, *options)
    if route == "eager" and activation is None:
        params = get_cached_conv_params(weight, stride, padding, dilation, groups, algorithm, rank)
    else:
        geometry = (stride, padding, dilation, groups, None)
        params = parse_conv_params(weight, *geometry, algorithm, activation, negative_slope, rank)
    return run_parsed_conv(route, input, weight, bias, residual, params)


def run_conv_transpose(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    algorithm: str = "auto",
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """``F.conv_transpose{rank}d`` on Triton kernels, with the keyword arguments of `conv2d`."""
    route = select_route(input, weight, bias, residual)
    if route == "torch":
        args = (input, weight, bias, stride, padding, output_padding, groups, dilation)
        options = (algorithm, residual, activation, negative_slope)
        return _run_on_torch(CONV_TRANSPOSE_FUNCTIONS[rank], args, *options)
    if output_padding is None:
        raise TypeError("argument 'output_padding' must hold ints, not NoneType")
    geometry = (stride, padding, dilation, groups, output_padding)
    params = parse_conv_params(weight, *geometry, algorithm, activation, negative_slope, rank)
    return run_parsed_conv(route, input, weight, bias, residual, params)


def _bind_rank[**P](
    run: Callable[Concatenate[int, P], Tensor], rank: int, name: str
) -> Callable[P, Tensor]:
    """A function with that `name`, by which FX graphs and pickles refer to it."""

    def function(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        return run(rank, *args, **kwargs)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = run.__doc__ and run.__doc__.format(rank=rank)
    vars(function)["__signature__"] = inspect.signature(functools.partial(run, rank))
    return function


conv1d = _bind_rank(run_conv, 1, "conv1d")
conv2d = _bind_rank(run_conv, 2, "conv2d")
conv3d = _bind_rank(run_conv, 3, "conv3d")
conv_transpose1d = _bind_rank(run_conv_transpose, 1, "conv_transpose1d")
conv_transpose2d = _bind_rank(run_conv_transpose, 2, "conv_transpose2d")
conv_transpose3d = _bind_rank(run_conv_transpose, 3, "conv_transpose3d")
#: By the number of spatial axes.
CONV_FUNCTIONS: dict[int, Callable[..., Tensor]] = {1: conv1d, 2: conv2d, 3: conv3d}
CONV_TRANSPOSE_FUNCTIONS = {1: conv_transpose1d, 2: conv_transpose2d, 3: conv_transpose3d}
conv_function.Conv2dFunction.apply = staticmethod(conv2d)  # type: ignore[method-assign, assignment]


def run_parsed_conv(
    route: Route,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    params: ConvParams,
) -> Tensor:
    """Run a convolution of any rank, batched or not, on the route "eager" or "ops"."""
    rank, ndim = len(params.stride), input.ndim
    if ndim == rank + 1:
        residual = None if residual is None else residual.unsqueeze(0)
        return run_parsed_conv(route, input.unsqueeze(0), weight, bias, residual, params).squeeze(0)
    if is_any_autocast_enabled():
        input, weight, bias, residual = autocast.cast_tensors(input, weight, bias, residual)
    if rank == 1 and ndim == 3 and 1 < params.groups == input.shape[1] and input.stride(2) != 1:
        # A 1-D output is contiguous, and depthwise kernels read in the order in which they write.
        input = input.contiguous()
    training = torch.is_grad_enabled() and (
        weight.requires_grad
        or input.requires_grad
        or (bias is not None and bias.requires_grad)
        or (residual is not None and residual.requires_grad)
    )
    if route == "eager":
        if not training:
            return plain_conv.forward(input, weight, bias, residual, params)
        result = conv_function.apply(input, weight, bias, residual, params)
        return result[0] if type(result) is tuple else result
    if training and needs_preactivation(params.activation, params.negative_slope):
        # Backward needs the preactivation, and a compiler fuses the activation with its users.
        output = conv_ops.forward(input, weight, bias, residual, strip_activation(params))
        if not torch.compiler.is_compiling():
            program = make_forward_program(params, bias is not None, residual is not None, True)
            tracing.replace_traced_call(program, (input, weight, bias, residual, output))
        return apply_activation(output, params.activation, params.negative_slope)
    return conv_ops.forward(input, weight, bias, residual, params)


def _run_on_torch(
    function: Callable[..., Tensor],
    args: tuple[Any, ...],
    algorithm: str,
    residual: Tensor | None,
    activation: str | None,
    negative_slope: float,
) -> Tensor:
    """Call PyTorch's function of the same name, with `args` unchanged, as subclasses expect."""
    check_options(algorithm, activation)
    proxies = [t for t in (*args[:3], residual) if isinstance(t, Proxy)]
    if proxies:  # FX records the call as one node, so the traced module keeps our kernels.
        options = {"residual": residual, "activation": activation, "negative_slope": negative_slope}
        return handle_torch_function(function, proxies, *args, algorithm=algorithm, **options)
    output = getattr(F, function.__name__)(*args)
    if residual is not None:
        if is_any_autocast_enabled() and isinstance(residual, Tensor):
            (residual,) = autocast.cast_tensors(residual)
        check_like_output("residual", residual, output.shape, output)
        output = output + residual
    return apply_activation(output, activation, negative_slope)
