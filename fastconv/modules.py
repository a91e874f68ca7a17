"""PyTorch's convolution layers, on our kernels."""

from __future__ import annotations

from typing import Any, NoReturn

import torch.nn.functional as F
from torch import Tensor, nn

from . import torch_private
from .functional import run_conv, run_conv_transpose
from .ops.arguments import check_options

TORCH_CLASSES = (
    *(nn.Conv2d, nn.Conv1d, nn.Conv3d),
    *(nn.ConvTranspose2d, nn.ConvTranspose1d, nn.ConvTranspose3d),
)


def get_torch_class(layer: nn.Module) -> type[nn.Module]:
    """The one of `TORCH_CLASSES` that the layer is an instance of."""
    for cls in TORCH_CLASSES:
        if isinstance(layer, cls):
            return cls
    raise TypeError(f"{type(layer).__name__} is not a 1-D, 2-D or 3-D convolution layer")


def conv_forward(
    layer: Any, algorithm: str, input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """What an `nn.Conv1d`, `nn.Conv2d` or `nn.Conv3d` computes with this weight and bias.

    Models that version 0.1.0 pickled name this function, with these parameters.
    """
    padding = layer.padding
    if layer.padding_mode != "zeros":
        input = F.pad(input, torch_private.get_explicit_padding(layer), mode=layer.padding_mode)
        padding = 0
    rank = 2 if isinstance(layer, nn.Conv2d) else 1 if isinstance(layer, nn.Conv1d) else 3
    stride, dilation, groups = layer.stride, layer.dilation, layer.groups
    return run_conv(
        rank, input, weight, bias, stride, padding, dilation, groups, algorithm=algorithm
    )


def conv_transpose_forward(
    layer: Any, algorithm: str, input: Tensor, output_size: list[int] | None = None
) -> Tensor:
    """What a transposed layer of any rank computes.

    Models that version 0.1.0 pickled name this function, with these parameters.
    """
    rank = (
        2
        if isinstance(layer, nn.ConvTranspose2d)
        else 1
        if isinstance(layer, nn.ConvTranspose1d)
        else 3
    )
    if layer.padding_mode != "zeros":
        raise ValueError(f"Only `zeros` padding mode is supported for ConvTranspose{rank}d")
    output_padding = torch_private.get_output_padding(layer, input, output_size, rank)
    geometry = (layer.stride, layer.padding, output_padding, layer.groups, layer.dilation)
    return run_conv_transpose(rank, input, layer.weight, layer.bias, *geometry, algorithm=algorithm)


def refuse_scripting() -> NoReturn:
    """As a layer's ``__prepare_scriptable__``, replaces an obscure error with a clear one."""
    raise RuntimeError(
        "torch.jit.script cannot compile fastconv's layers. Use torch.export, "
        "or script PyTorch's layers, which fastconv.revert restores"
    )


class Layer(nn.Module):
    """What the six layers share. Each lists it before the PyTorch class that it extends."""

    #: None or missing after `revert`, when a subclass or a wrapper may still call these methods.
    algorithm: str | None = "auto"
    __prepare_scriptable__ = staticmethod(refuse_scripting)

    def extra_repr(self) -> str:
        shown = "" if self.algorithm in ("auto", None) else f", algorithm={self.algorithm!r}"
        return super().extra_repr() + shown


class _ConvLayer(Layer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        algorithm: str = "auto",
    ) -> None:
        check_options(algorithm)
        geometry = (kernel_size, stride, padding, dilation, groups)
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        self.algorithm = algorithm

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if algorithm := getattr(self, "algorithm", None):
            return conv_forward(self, algorithm, input, weight, bias)
        return getattr(get_torch_class(self), torch_private.CONV_FORWARD)(self, input, weight, bias)


class _ConvTransposeLayer(Layer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        algorithm: str = "auto",
    ) -> None:
        check_options(algorithm)
        geometry = (kernel_size, stride, padding, output_padding, groups)
        super().__init__(
            in_channels, out_channels, *geometry, bias, dilation, padding_mode, device, dtype
        )
        self.algorithm = algorithm

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if algorithm := getattr(self, "algorithm", None):
            return conv_transpose_forward(self, algorithm, input, output_size)
        return get_torch_class(self).forward(self, input, output_size)


class Conv1d(_ConvLayer, nn.Conv1d):
    """`nn.Conv1d` on Triton kernels. `algorithm` is as for `fastconv.conv2d`."""


class Conv2d(_ConvLayer, nn.Conv2d):
    """`nn.Conv2d` on Triton kernels. `algorithm` is as for `fastconv.conv2d`."""


class Conv3d(_ConvLayer, nn.Conv3d):
    """`nn.Conv3d` on Triton kernels. `algorithm` is as for `fastconv.conv2d`."""


class ConvTranspose1d(_ConvTransposeLayer, nn.ConvTranspose1d):
    """`nn.ConvTranspose1d` on Triton kernels. `algorithm` is as for `fastconv.conv2d`."""


class ConvTranspose2d(_ConvTransposeLayer, nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` on Triton kernels. `algorithm` is as for `fastconv.conv2d`."""


class ConvTranspose3d(_ConvTransposeLayer, nn.ConvTranspose3d):
    """`nn.ConvTranspose3d` on Triton kernels. `algorithm` is as for `fastconv.conv2d`."""
