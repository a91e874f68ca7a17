"""`conv_norm`: convolution, norm, residual sum and activation, fused without a compiler."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .. import stages, torch_private
from ..autograd import norm
from ..autograd.gradient_layout import set_gradient_order
from ..conversion import get_algorithm
from ..conversion.bindings import Binding
from ..modules import TORCH_CLASSES, Layer
from ..ops import autocast
from ..ops.arguments import check_options, parse_conv_params
from ..ops.aten import apply_activation
from ..ops.routing import select_route
from ..problem import Shape, count_pixels, get_dense_order, get_output_shape

#: By the input's number of dimensions.
_BATCH_NORMS = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_AUTOCAST_DTYPES = frozenset({torch.bfloat16, torch.float16, torch.float32})


def conv_norm(
    input: Tensor,
    conv: nn.Module,
    norm: nn.Module,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """``activation(norm(conv(input)) + residual)``, in fused launches forward and backward.

    It fuses a 2-D or 3-D convolution layer with a batch norm or a group norm, in training or
    eval mode, and the result is channels_last. Any other module, and one with hooks or a replaced
    method, is called as it is. `activation` is as for `fastconv.conv2d`.
    """
    check_options("auto", activation)
    for name, module in (("conv", conv), ("norm", norm)):
        if not isinstance(module, nn.Module):
            raise TypeError(f"{name} must be a torch.nn.Module, not {type(module).__name__}")
    # The fastconv backend fuses the plain calls, and with their neighbours too.
    if not torch.compiler.is_compiling() and _are_modules_unmodified(input, conv, norm, residual):
        output = _run_fused(input, conv, norm, residual, activation, negative_slope)
        if output is not None:
            return output
    output = norm(conv(input))
    return apply_activation(
        output if residual is None else output + residual, activation, negative_slope
    )


def _are_modules_unmodified(input: Tensor, conv: Any, layer: Any, residual: Tensor | None) -> bool:
    """Whether calling the modules would do nothing but what their classes are known to do."""
    return (
        (type(conv) in TORCH_CLASSES or type(conv).__module__ == Layer.__module__)
        and input.ndim in _BATCH_NORMS
        and type(layer) in (_BATCH_NORMS[input.ndim], nn.GroupNorm)
        and not any(map(torch_private.get_hooks, (conv, layer)))
        and all(map(_has_original_methods, (conv, layer)))
        and conv.padding_mode == "zeros"
        and select_route(input, conv.weight, conv.bias, residual) != "torch"
        and input.ndim == conv.weight.ndim
        and input.numel() > 0
    )


def _has_original_methods(module: nn.Module) -> bool:
    """Whether each method that a call of `module` may run is PyTorch's own, or fastconv's."""
    attributes, cls = vars(module), type(module)
    for name in torch_private.CALLED_METHODS:
        method = attributes.get(name) or getattr(cls, name, None)
        if isinstance(method, Binding):
            method = getattr(cls, name) if method.reference() is module else method
        elif name in attributes:
            return False
        # Unlike `__module__`, a function's globals are not copied by `functools.wraps`.
        module_name = getattr(method, "__globals__", {}).get("__name__", "")
        if method is not None and not module_name.startswith(
            ("torch.nn.modules.", Layer.__module__)
        ):
            return False
    return True


def _run_fused(
    input: Tensor, conv: Any, layer: Any, residual: Tensor | None, activation: Any, slope: float
) -> Tensor | None:
    """None where the modules would promote, broadcast or raise."""
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups
    extra = conv.output_padding if conv.transposed else None
    params = parse_conv_params(conv.weight, *geometry, extra, get_algorithm(conv) or "auto")
    shape, dtype = get_output_shape(input.shape, conv.weight.shape, params), input.dtype
    dtypes = {t.dtype for t in (input, conv.weight, conv.bias) if t is not None}
    if torch.is_autocast_enabled(input.device.type) and dtypes <= _AUTOCAST_DTYPES:
        (input,) = autocast.cast_tensors(input)
        # Autocast runs a group norm in fp32 on a GPU.
        is_float32 = isinstance(layer, nn.GroupNorm) and input.is_cuda
        dtype = torch.promote_types(input.dtype, torch.float32) if is_float32 else input.dtype
    elif len(dtypes) > 1:
        return None
    if residual is not None and (residual.shape, residual.dtype) != (shape, dtype):
        return None
    if min(shape) < 1 or not _is_norm_compatible(layer, shape, input):
        return None
    if not torch_private.suggests_channels_last(input):
        order = get_dense_order(input.ndim, torch_private.suggests_channels_last(conv.weight))
        input = set_gradient_order(input, order)
    if residual is not None and not torch_private.suggests_channels_last(residual):
        residual = set_gradient_order(residual, get_dense_order(input.ndim, False))
    post_ops = (
        *([] if residual is None else [stages.add(residual)]),
        *([] if activation is None else [stages.activate(activation, slope)]),
        stages.store(None if dtype == input.dtype else dtype),
    )
    # The caller may overwrite the result, unless PyTorch's activation saves it too.
    following = _get_norm_params(layer), post_ops, activation != "relu"
    return norm.apply_conv_norm(input, conv.weight, conv.bias, params, *following)


def _is_norm_compatible(layer: Any, shape: Shape, input: Tensor) -> bool:
    """Whether the norm takes the convolution's output, and holds what its constructor makes."""
    channels = shape[1]
    vectors = [layer.weight, layer.bias]
    if isinstance(layer, nn.GroupNorm):
        group_size, remainder = divmod(channels, layer.num_groups)
        is_standard = not remainder and group_size * count_pixels(shape) > 1
    elif layer.running_mean is None:
        is_standard = layer.running_var is None and layer.num_batches_tracked is None
    else:
        vectors += layer.running_mean, layer.running_var
        count = layer.num_batches_tracked
        is_counter = count is not None and norm.is_batch_counter(count, input.device)
        is_standard = layer.running_var is not None and is_counter
    dtypes = input.dtype, torch.promote_types(input.dtype, torch.float32)
    vectors_fit = all(v is None or (v.shape == (channels,) and v.dtype in dtypes) for v in vectors)
    return is_standard and vectors_fit and layer.eps > 0


def _get_norm_params(layer: Any) -> norm.Norm:
    affine = {"weight": layer.weight, "bias": layer.bias, "eps": layer.eps}
    if isinstance(layer, nn.GroupNorm):
        return norm.Norm(**affine, groups=layer.num_groups)
    if layer.running_mean is None or (layer.training and not layer.track_running_stats):
        return norm.Norm(**affine)
    batches = layer.num_batches_tracked if layer.training else None
    if batches is not None and layer.momentum is None:
        batches.add_(1)
    return norm.Norm(
        layer.running_mean,
        layer.running_var,
        **affine,
        training=layer.training,
        momentum=layer.momentum,
        batches=batches,
    )
