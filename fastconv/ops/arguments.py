"""Parsing and validating the arguments of a convolution, with PyTorch's exception types."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..problem import ConvParams, Shape, get_output_shape
from ..stages.activations import ACTIVATIONS
from ..torch_private.fakes import evaluate_or_false

ALGORITHMS = ("auto", "direct", "implicit_gemm")
#: One int for all spatial axes, or one for each.
Size = int | Sequence[int]
_MAX_CACHED_PARAMS = 4096
_params_cache: dict[tuple[int, ...], tuple[ConvParams, object, object]] = {}
_RANGE_ERRORS = {
    "stride": "non-positive stride is not supported",
    "dilation": "dilation should be greater than zero",
    "kernel_size": "kernel size should be greater than zero",
    "padding": "negative padding is not supported",
    "output_padding": "negative output_padding is not supported",
}


def parse_conv_params(
    weight: Tensor,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    output_padding: Size | None = None,
    algorithm: str = "auto",
    activation: str | None = None,
    negative_slope: float = 0.01,
    rank: int | None = None,
) -> ConvParams:
    """The parameters of a convolution, which is transposed if `output_padding` is given.

    `rank` is the number of spatial axes, by default that of `weight`.
    """
    rank = rank or weight.ndim - 2
    stride = _parse_sizes("stride", stride, rank, 1)
    dilation = _parse_sizes("dilation", dilation, rank, 1)
    extra_padding = (0,) * rank
    if output_padding is None and isinstance(padding, str):
        padding, extra_padding = _resolve_padding_string(padding, weight, stride, dilation)
    else:
        padding = _parse_sizes("padding", padding, rank, 0)
    if output_padding is not None:
        extra_padding = _parse_sizes("output_padding", output_padding, rank, 0)
    if type(groups) is not int:
        groups = _parse_int("groups", groups)
    if groups < 1:
        raise RuntimeError(f"non-positive groups is not supported, but got groups={groups}")
    if algorithm != "auto" or activation is not None:
        check_options(algorithm, activation)
    slope = float(negative_slope) if activation == "leaky_relu" else 0.01
    transposed = output_padding is not None
    return ConvParams(
        stride, padding, dilation, groups, transposed, extra_padding, algorithm, activation, slope
    )


def get_cached_conv_params(
    weight: Tensor,
    stride: Size,
    padding: Size | str,
    dilation: Size,
    groups: int,
    algorithm: str,
    rank: int,
) -> ConvParams:
    """`parse_conv_params` with a cache, for layers, which pass the same objects on each call.

    The key holds identities, since ``(1.0, 1.0)`` equals ``(1, 1)`` and must still raise.
    """
    key = (id(stride), id(padding), id(dilation), id(groups), id(algorithm), rank)
    if cached := _params_cache.get(key):
        return cached[0]
    sizes = (stride, padding, dilation, groups)
    params = parse_conv_params(weight, *sizes, None, algorithm, rank=rank)
    numbers = [n for size in sizes for n in (size if type(size) is tuple else [size])]
    if all(type(number) is int for number in numbers):  # The arguments are immutable.
        if len(_params_cache) >= _MAX_CACHED_PARAMS:
            _params_cache.clear()
        # The references to `sizes` and `algorithm` keep other objects from reusing their ids.
        _params_cache[key] = params, sizes, algorithm
    return params


def unflatten_conv_params(fields: Iterable[Any]) -> ConvParams:
    """From the arguments that follow an op's `channels_last`."""
    values: list[Any] = [tuple(f) if isinstance(f, list) else f for f in fields]
    return ConvParams(*values)


def check_options(algorithm: str, activation: str | None = None) -> None:
    """Raise `ValueError` for an unknown `algorithm` or `activation`."""
    if algorithm not in ALGORITHMS:
        raise ValueError(f"algorithm must be one of {ALGORITHMS}, but got {algorithm!r}")
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(
            f"activation must be None or one of {tuple(ACTIVATIONS)}, but got {activation!r}"
        )


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, but got {type(model).__name__}")


def check_conv_tensors(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    params: ConvParams,
) -> None:
    """Raise unless the tensors fit each other and `params`. Sizes may be symbolic."""
    check_geometry(input, weight, params, bias)
    _check_dtype_and_device("weight", weight, input)
    if bias is not None:
        _check_dtype_and_device("bias", bias, input)
    if residual is not None:
        shape = get_output_shape(input.shape, weight.shape, params)
        check_like_output("residual", residual, shape, input)


def check_geometry(
    input: Tensor, weight: Tensor, params: ConvParams, bias: Tensor | None = None
) -> None:
    """The checks of `check_conv_tensors` that do not concern dtypes or the residual."""
    rank = len(params.stride)
    if input.dim() != rank + 2:
        name = f"conv{'_transpose' * params.transposed}{rank}d"
        raise RuntimeError(
            f"Expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input to {name}, "
            f"but got input of size: {list(input.shape)}"
        )
    _check_weight_rank(weight, rank)
    _check_channels(input, weight, bias, params)
    _check_spatial_sizes(input, weight, params)
    check_device("weight", weight, input)


def check_like_output(name: str, tensor: Tensor, shape: Sequence[int], input: Tensor) -> None:
    """Raise unless `tensor` has this shape, and the dtype and device of `input`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"argument '{name}' must be Tensor, not {type(tensor).__name__}")
    differences = map(operator.ne, tensor.shape, shape)
    if tensor.dim() != len(shape) or any(map(evaluate_or_false, differences)):
        raise RuntimeError(
            f"Expected {name} to have the output's size {list(shape)}, "
            f"but got {name} of size {list(tensor.shape)}"
        )
    _check_dtype_and_device(name, tensor, input)


def _parse_int(name: str, value: Any) -> Any:
    if isinstance(value, torch.SymInt):
        return value
    is_integer = not isinstance(value, bool) and hasattr(value, "__index__")
    if not is_integer or math.prod(getattr(value, "shape", ())) != 1:
        raise TypeError(f"argument '{name}' must hold ints, not {type(value).__name__}")
    return operator.index(value)


def _parse_sizes(name: str, value: Any, rank: int, minimum: int) -> Shape:
    sizes = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(sizes) != 1 and len(sizes) != rank:
        raise RuntimeError(
            f"expected {name} to be a single integer value or a list of {rank} values, "
            f"but got {name}={list(value)}"
        )
    for size in sizes:
        if type(size) is not int:
            sizes = tuple([_parse_int(name, each) for each in sizes])
            break
    for size in sizes:
        if size < minimum:
            raise RuntimeError(f"{_RANGE_ERRORS[name]}, but got {name}={value}")
    return sizes * (rank // len(sizes))


def _resolve_padding_string(
    name: str, weight: Tensor, stride: Shape, dilation: Shape
) -> tuple[Shape, Shape]:
    """The `padding` and `extra_padding` of `ConvParams`."""
    rank = len(stride)
    if name == "valid":
        return (0,) * rank, (0,) * rank
    if name != "same":
        raise RuntimeError(f"Invalid padding string: {name!r}; expected 'same' or 'valid'")
    if stride != (1,) * rank:
        raise RuntimeError("padding='same' is not supported for strided convolutions")
    _check_weight_rank(weight, rank)
    taps = _parse_sizes("kernel_size", weight.shape[2:], rank, 1)
    totals = [dilation[axis] * (taps[axis] - 1) for axis in range(rank)]
    return tuple([total // 2 for total in totals]), tuple([total % 2 for total in totals])


def _check_weight_rank(weight: Tensor, rank: int) -> None:
    if weight.dim() != rank + 2:
        cause = "weight should have at least three dimensions" if weight.dim() < 3 else ""
        raise RuntimeError(
            f"Expected a {rank + 2}D weight, but got weight of size {list(weight.shape)}"
            + (cause and f": {cause}")
        )


def _check_channels(input: Tensor, weight: Tensor, bias: Tensor | None, params: ConvParams) -> None:
    def make_error(expected: str) -> RuntimeError:
        return RuntimeError(
            f"Given groups={groups}, weight of size {list(weight.shape)}, expected {expected}"
        )

    (total, per_group), groups = weight.shape[:2], params.groups
    if total < groups:
        raise make_error(f"weight to be at least {groups} at dimension 0")
    if total % groups != 0:
        raise make_error(f"weight to be divisible by {groups} at dimension 0")
    inputs, outputs = per_group * groups, total
    if params.transposed:
        inputs, outputs = outputs, inputs
    if input.shape[1] != inputs:
        raise make_error(
            f"input{list(input.shape)} to have {inputs} channels, "
            f"but got {input.shape[1]} channels instead"
        )
    if outputs == 0:
        raise make_error("at least one output channel")
    if bias is not None and (bias.dim() != 1 or bias.shape[0] != outputs):
        raise make_error(
            f"bias to be 1-dimensional with {outputs} elements, "
            f"but got bias of size {list(bias.shape)} instead"
        )


def _check_spatial_sizes(input: Tensor, weight: Tensor, params: ConvParams) -> None:
    batch, channels, *sizes = input.shape
    axes = range(len(sizes))
    stride, dilation, extra = params.stride, params.dilation, params.extra_padding
    if any(taps == 0 for taps in weight.shape[2:]):
        raise RuntimeError(
            f"kernel size should be greater than zero, but got weight of size {list(weight.shape)}"
        )
    if params.transposed and any(extra[i] >= max(stride[i], dilation[i]) for i in axes):
        raise RuntimeError(
            "output padding must be smaller than either stride or dilation, but got "
            f"output_padding={extra}, stride={stride}, dilation={dilation}"
        )
    output_sizes = get_output_shape(input.shape, weight.shape, params)[2:]
    if any(evaluate_or_false(size < 1) for size in output_sizes):
        if params.transposed:
            raise RuntimeError(
                f"Given input size per channel: {_format_sizes(sizes)}. Calculated output "
                f"size per channel: {_format_sizes(output_sizes)}. Output size is too small"
            )
        padded = [sizes[i] + 2 * params.padding[i] + extra[i] for i in axes]
        window = [dilation[i] * (weight.shape[2 + i] - 1) + 1 for i in axes]
        raise RuntimeError(
            f"Calculated padded input size per channel: {_format_sizes(padded)}. Kernel size: "
            f"{_format_sizes(window)}. Kernel size can't be greater than actual input size"
        )
    has_empty_axis = any(evaluate_or_false(size == 0) for size in sizes)
    if has_empty_axis and evaluate_or_false(batch != 0) and channels != 0:
        raise RuntimeError(
            "Only zero batch or zero channel inputs are supported, "
            f"but got input shape: {list(input.shape)}"
        )


def _format_sizes(sizes: Sequence[int]) -> str:
    return f"({' x '.join(map(str, sizes))})"


def check_device(name: str, tensor: Tensor, input: Tensor) -> None:
    # Shape inference may pass a meta input to a model whose weights are on another device.
    if tensor.device != input.device and not input.is_meta:
        raise RuntimeError(
            "Expected all tensors to be on the same device, "
            f"but input is on {input.device} and {name} is on {tensor.device}"
        )


def _check_dtype_and_device(name: str, tensor: Tensor, input: Tensor) -> None:
    check_device(name, tensor, input)
    if tensor.dtype != input.dtype:
        raise RuntimeError(
            f"Input type ({input.dtype}) and {name} type ({tensor.dtype}) should be the same"
        )
