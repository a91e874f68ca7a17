"""Which of a model's convolution layers run on our kernels, and why the others do not."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from ..legacy import converted_layers
from ..modules import TORCH_CLASSES, Layer
from ..ops.arguments import check_model
from ..tables import Table
from ..torch_private import CALL, ConvNd
from . import bindings
from .overrides import ReachableCalls

_SCRIPTED = {f"Conv{kind}{rank}d" for kind in ("", "Transpose") for rank in (1, 2, 3)}


class LayerStatus(NamedTuple):
    """Whether a convolution layer runs on our kernels and, if not, why."""

    name: str
    kind: str
    converted: bool
    reason: str


class ConversionReport(tuple[LayerStatus, ...]):
    """One `LayerStatus` for each convolution layer. Prints as a table."""

    def __repr__(self) -> str:
        rows = [
            (name or "(model)", kind, "converted" if converted else f"left: {reason}")
            for name, kind, converted, reason in self
        ]
        total = f"{sum(layer.converted for layer in self)} of {len(self)} convolutions converted"
        return f"{Table((), rows).format_text()}\n{total}" if rows else total


def conversion_report(model: nn.Module) -> ConversionReport:
    """Which of the model's convolution layers run on our kernels, and why the others do not."""
    return ConversionReport(
        get_layer_status(layer, name) for name, layer in find_conv_layers(model).items()
    )


def find_conv_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The convolution layers of any rank, TorchScript's too, by name."""
    check_model(model)
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, ConvNd) or getattr(module, "original_name", None) in _SCRIPTED
    }


def get_layer_status(layer: nn.Module, name: str = "") -> LayerStatus:
    """The status of one convolution layer."""
    reason = get_unsupported_reason(layer) or _get_unconverted_reason(layer)
    return LayerStatus(name, type(layer).__name__, not reason, reason)


def get_algorithm(layer: nn.Module) -> str | None:
    """The algorithm that a converted or fastconv layer asks for; None for any other layer."""
    if isinstance(layer, Layer):
        return layer.algorithm
    return vars(layer).get(bindings.ALGORITHM) or converted_layers.get_algorithm(layer)


def get_unsupported_reason(layer: nn.Module) -> str:
    """Why `convert` cannot convert `layer`, or an empty string if it can."""
    if not isinstance(layer, ConvNd):
        return "it is compiled with TorchScript"
    if not isinstance(layer, TORCH_CLASSES):
        return "it is not a subclass of one of PyTorch's six convolution layers"
    if not isinstance(vars(layer).get(CALL), (bindings.EnabledCall, type(None))):
        return f"its {CALL} has been replaced; fastconv.enabled() reaches the calls in it"
    if not ReachableCalls(layer).convolves:
        return "no call of a convolution was found in its forward"
    return ""


def _get_unconverted_reason(layer: nn.Module) -> str:
    if get_algorithm(layer) is None:
        return "fastconv.convert has not been applied to it"
    if CALL in vars(layer):
        return ""
    calls = ReachableCalls(layer)
    if calls.fastconv and (isinstance(layer, Layer) or not calls.through_class):
        return ""
    return "its forward now calls PyTorch's convolution itself; fastconv.convert reaches that"
