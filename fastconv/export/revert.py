"""`revert`: removing fastconv's layers, bindings and ops from a model."""

from __future__ import annotations

import warnings

import torch
from torch import fx, nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from ..conversion import bindings
from ..fusion import installing
from ..legacy.unfuse import unfuse
from ..modules import TORCH_CLASSES, Layer, get_torch_class
from ..ops.arguments import check_model
from . import fx_graphs


def revert[Model: nn.Module](model: Model) -> Model:
    """Return a converted or fused model, and fastconv's own layers, to plain PyTorch.

    Works in place and returns `model`, which then pickles and runs without fastconv.
    """
    check_model(model)
    installing.uninstall_fused_methods(model)
    for module in list(model.modules()):
        if isinstance(module, fx.GraphModule):
            unfuse(module)
            fx_graphs.replace_calls(module)
        if isinstance(module, TORCH_CLASSES):
            bindings.uninstall(module)
        if isinstance(module, Layer):
            _restore_torch_class(module)
    if any(map(_has_fastconv_ops, model.modules())):
        warnings.warn(
            "fastconv.revert left fastconv's ops in a traced graph. Revert the model before "
            "tracing it, or run an exported program's run_decompositions with "
            "fastconv.decompositions()",
            stacklevel=2,
        )
    return model


def _has_fastconv_ops(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return "fastconv::" in str(getattr(module, "graph", ""))
    nodes = module.graph.nodes if isinstance(module, fx.GraphModule) else ()
    return any(str(node.target).startswith("fastconv.") for node in nodes if callable(node.target))


def _restore_torch_class(layer: Layer) -> None:
    if type_before_parametrizations(layer).__module__ != Layer.__module__:
        layer.algorithm = None  # A user's subclass keeps its class and uses PyTorch's kernels.
        return
    cls: type[nn.Module] = get_torch_class(layer)
    if is_parametrized(layer):
        # Parametrization created a subclass that deep copies share, so create a new one.
        cls = type(type(layer).__name__, (cls,), dict(vars(type(layer))))
    vars(layer).pop("algorithm", None)
    layer.__class__ = cls  # type: ignore[assignment]
