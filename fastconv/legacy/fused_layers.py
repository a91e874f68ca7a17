"""The classes and functions that fused models pickled by version 0.1.0 call at run time.

Pickles refer to them by name, so they cannot be renamed.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx, nn

from .. import torch_private
from ..functional import run_parsed_conv
from ..ops import autocast
from ..ops.aten import apply_activation
from ..ops.routing import select_route
from ..problem import ConvParams, get_output_shape, strip_activation


class Addition(NamedTuple):
    """How the model wrote the sum that a layer absorbed, which decides its dtype and layout."""

    residual_first: bool
    in_place: bool


class FusedConv2d(nn.Module):
    """``activation(conv(input) + bias + residual)`` in one launch, with frozen weights."""

    #: What the absorbed operators did to a single image without a batch dimension.
    unbatched: Literal["keep", "refuse", "batch"] = "keep"
    addition: Addition | None = None
    weight: Tensor
    bias: Tensor | None
    #: The attribute's name is in the pickles.
    settings: ConvParams

    def forward(self, input: Tensor, residual: Any = None) -> Tensor:
        weight, bias, params = self.weight, self.bias, self.settings
        if input.ndim == 3 and self.unbatched != "keep":
            if self.unbatched == "refuse":
                raise ValueError("expected 4D input (got 3D input)")
            input = input.unsqueeze(0)
        if residual is not None and torch_private.is_any_autocast_enabled():
            (input,) = autocast.cast_tensors(input)  # to the dtype that the residual must have
        if residual is None or _can_fuse_residual(residual, input, weight, params):
            route = select_route(input, weight, bias, residual)
            return run_parsed_conv(route, input, weight, bias, residual, params)

        # The graph holds no shapes, so only now does a sum turn out to broadcast or to promote.
        route = select_route(input, weight, bias, None)
        output = run_parsed_conv(route, input, weight, bias, None, strip_activation(params))
        return self.apply_epilogue(output, residual)

    def apply_epilogue(self, output: Any, residual: Any) -> Any:
        """The sum and the activation as PyTorch's operators, on tensors or on FX proxies."""
        if self.addition is not None and residual is not None:
            is_swapped = self.addition.residual_first
            first, second = (residual, output) if is_swapped else (output, residual)
            output = first + second
            if self.addition.in_place and isinstance(first, Tensor | fx.Proxy):
                output = output.to(first.dtype)
        return apply_activation(output, self.settings.activation, self.settings.negative_slope)

    def extra_repr(self) -> str:
        defaults = ConvParams()._asdict()
        options = [f"{k}={v!r}" for k, v in self.settings._asdict().items() if v != defaults[k]]
        residual = [] if self.addition is None else ["residual=True"]
        return ", ".join([f"weight={tuple(self.weight.shape)}", *options, *residual])


def _can_fuse_residual(residual: Any, input: Tensor, weight: Tensor, params: ConvParams) -> bool:
    """Whether `residual` has the output's shape and dtype, so the epilogue can add it."""
    if not isinstance(residual, Tensor) or input.ndim != 4:
        return False
    shape = get_output_shape(input.shape, weight.shape, params)
    return residual.dtype == input.dtype and residual.shape == shape


def is_channels_last(value: Any) -> bool:
    return isinstance(value, Tensor) and torch_private.suggests_channels_last(value)


def lay_out(value: Any, channels_last: bool) -> Any:
    """A tensor, or each piece of a split one, in the layout that the original model gave it."""
    if type(value) in (tuple, list):
        return type(value)(lay_out(piece, channels_last) for piece in value)
    if not isinstance(value, Tensor):
        return value
    if channels_last and value.ndim == 4:
        return value.contiguous(memory_format=torch.channels_last)
    return value.contiguous()


def require_default(name: str, value: Any, default: Any) -> None:
    if type(value) is not type(default) or value != default:
        raise ValueError(
            f"fastconv.fuse captured this model with {name}={default!r}, and it takes no other "
            "value; fuse a module whose forward passes the one you need, or use fastconv.convert"
        )
