"""`convert`: installing a binding on each supported convolution layer."""

from __future__ import annotations

import collections
import warnings

from torch import nn

from ..modules import Layer
from ..ops.arguments import check_options
from ..torch_private import CONV_FORWARD
from . import bindings
from .overrides import ReachableCalls
from .report import conversion_report, find_conv_layers, get_layer_status, get_unsupported_reason


def convert[Model: nn.Module](model: Model, *, algorithm: str = "auto") -> Model:
    """Run the model's convolution layers of any rank, transposed ones too, on our kernels.

    Works in place and returns `model`. `conversion_report` lists the layers that were left.
    """
    convert_layers(model, algorithm)
    warn_if_unreached(model, "fastconv.convert")
    return model


def convert_layers(model: nn.Module, algorithm: str = "auto") -> None:
    """`convert`, without its warning."""
    check_options(algorithm)
    for layer in find_conv_layers(model).values():
        if get_unsupported_reason(layer):
            continue
        if isinstance(layer, Layer):  # It keeps the algorithm that it was built with.
            layer.algorithm = layer.algorithm or algorithm
            if not get_layer_status(layer).converted:
                bindings.install(layer, layer.algorithm, bindings.EnabledCall)
        else:
            bindings.uninstall(layer)
            bindings.install(layer, algorithm, _select_binding(layer))


def warn_if_unreached(model: nn.Module, caller: str) -> None:
    """Warn the caller of the public function `caller` unless some layer runs on our kernels."""
    if any(get_layer_status(layer).converted for layer in find_conv_layers(model).values()):
        return
    reasons = collections.Counter(layer.reason for layer in conversion_report(model))
    details = "; ".join(f"{count} left because {reason}" for reason, count in reasons.items())
    details = (
        details
        or "the model has none; fastconv.enabled() reaches calls of functions such as F.conv2d"
    )
    warnings.warn(f"{caller} reached no convolution layer: {details}", stacklevel=3)


def _select_binding(layer: nn.Module) -> type[bindings.Binding]:
    """`ConvForward` if all of the layer's convolutions use that method, else `EnabledCall`."""
    if layer.transposed or CONV_FORWARD in vars(layer):
        return bindings.EnabledCall
    calls = ReachableCalls(layer)
    is_overridden = getattr(type(layer), CONV_FORWARD) is not getattr(calls.base, CONV_FORWARD)
    if is_overridden or calls.function or calls.through_class:
        return bindings.EnabledCall
    return bindings.ConvForward
