"""Fusing convolutions with what surrounds them: `fuse`, and the ``torch.compile`` backend.

Both capture with Dynamo and apply the same rules; `passes.pipeline` has the passes in their order.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ..conversion import conversion_report, convert_layers, warn_if_unreached
from ..conversion.copying import copy_model
from ..legacy.fused_layers import FusedConv2d
from ..ops.arguments import check_model
from ..passes.report import FusionReport
from ..torch_private import dynamo
from . import installing
from .methods import run_with_report, suspend_fusion

__all__ = ["FusedConv2d", "FusionReport", "fuse", "fusion_report", "suspend_fusion"]

dynamo.register_backend_entry_point("fastconv", f"{__name__}.backend:fastconv")


def fuse[Model: nn.Module](model: Model) -> Model:
    """A faster copy of a model in eval mode, of the same class, for any batch and image size.

    Norms, sums and activations run in the launches of the convolutions. Each method is captured
    when it is first called.

    Raises:
        ValueError: The model is in training mode, is compiled with TorchScript, or has a
            `forward` that a copy would share with it.
    """
    _require_eval(model)
    model = dynamo.unwrap_compiled(model)  # type: ignore[assignment]
    _reject_forward_closures(model)
    # Tensors made in inference mode could not serve a caller who wants the input's gradient.
    with torch.inference_mode(False), torch.no_grad():
        copy: Any = copy_model(model).requires_grad_(False)
        installing.uninstall_fused_methods(copy)
        for layer in conversion_report(copy):
            if not layer.converted:  # The others have chosen an algorithm.
                convert_layers(copy.get_submodule(layer.name))
        installing.install_fused_methods(copy)
    warn_if_unreached(copy, "fastconv.fuse")
    return copy


def fusion_report(model: Any, /, *example_inputs: Any, **keyword_inputs: Any) -> FusionReport:
    """What `fuse` and the backend fuse in a call of a model or of its method, and what they leave.

    A copy of the model makes the call, in the current mode of gradients and of autocast.
    """
    module, name = getattr(model, "__self__", model), "__call__"
    if module is not model:
        name = getattr(model, "name", model.__name__)
    check_model(module)
    copy = copy_model(dynamo.unwrap_compiled(module))
    return run_with_report(copy, name, example_inputs, keyword_inputs)


def _require_eval(model: nn.Module) -> None:
    check_model(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise ValueError("cannot fuse a model that is compiled with TorchScript")
    for path, module in model.named_modules():
        if module.training:
            raise ValueError(
                f"{repr(path) if path else 'the model'} is in training mode, and fuse is for "
                "inference: call model.eval() first. For training, use "
                'torch.compile(model, backend="fastconv") or fastconv.convert(model)'
            )


def _reject_forward_closures(model: nn.Module) -> None:
    """Functions are not copied, so such a `forward` would go on calling the original."""
    modules = set(map(id, model.modules()))
    for path, module in model.named_modules():
        held = installing.iter_closure_values(vars(module).get("forward"))
        if any(id(getattr(value, "__self__", value)) in modules for value in held):
            raise ValueError(
                f"the forward of {repr(path) if path else 'the model'} was replaced by a function "
                "that holds the original: fuse a model before compiling or wrapping its methods"
            )
