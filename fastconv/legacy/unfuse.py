"""Reverting the fused models that version 0.1.0 pickled, which are ``torch.fx`` graphs."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from .. import torch_private
from ..fx_inline import inline_node
from ..ops import aten
from . import fused_layers

_SIZES = ("shape", "size", "ndim", "dim", "numel")


def unfuse(module: fx.GraphModule) -> None:
    """Replace each fused layer with PyTorch's layers and operators. Norms stay folded."""
    traced_by_fuse = torch_private.clear_tracer_class(module, fused_layers.__package__)
    if not traced_by_fuse and not any(
        isinstance(m, fused_layers.FusedConv2d) for m in module.modules()
    ):
        return
    graph, layers = module.graph, {}
    for node in list(graph.nodes):
        if node.op == "call_module":
            layer = module.get_submodule(node.target)
            if isinstance(layer, fused_layers.FusedConv2d):
                layers[node.target] = layer
                inline_node(node, functools.partial(_trace_unfused_layer, layer, node.target))
        elif node.target is fused_layers.lay_out:
            # Not needed once the weights have their original layout.
            inline_node(node, lambda value, _: value)
        elif node.target is fused_layers.require_default:
            inline_node(node, _require_default)
        elif node.op == "call_function":
            _convert_write_to_method(node)
    for node in graph.find_nodes(op="call_function", target=fused_layers.is_channels_last):
        graph.erase_node(node)
    for path, layer in layers.items():
        module.set_submodule(path, _make_torch_layer(layer))
    module.recompile()


def _trace_unfused_layer(layer: Any, path: str, input: Any, residual: Any = None) -> Any:
    if layer.unbatched == "batch":
        input = input[None].flatten(0, -4)
    padded = aten.apply_asymmetric_padding(input, layer.settings)
    output = input.tracer.create_proxy("call_module", path, (padded,), {})
    return layer.apply_epilogue(output, residual)


def _make_torch_layer(fused: Any) -> nn.Module:
    params, weight = fused.settings, fused.weight
    channels = weight.shape[1] * params.groups, weight.shape[0]
    options = {n: getattr(params, n) for n in ("stride", "padding", "dilation", "groups")}
    options |= {"kernel_size": tuple(weight.shape[2:]), "bias": False, "device": "meta"}
    layer: nn.Module
    if params.transposed:
        layer = nn.ConvTranspose2d(*channels[::-1], output_padding=params.extra_padding, **options)
    else:
        layer = nn.Conv2d(*channels, **options)
    layout = torch.channels_last if fused.was_channels_last else torch.contiguous_format
    layer.weight = nn.Parameter(weight.detach().clone(memory_format=layout), weight.requires_grad)
    layer.bias = fused.bias
    return layer.train(fused.training)


def _require_default(name: str, value: Any, default: Any) -> Any:
    message = f"this model was captured with {name}={default!r}, and takes no other value"
    return torch_private.traced_assert(value == default, message)


def _convert_write_to_method(node: fx.Node) -> None:
    """Spell ``a += b`` and ``a[i] = b`` as methods.

    Unpickling traces a graph's code again, and PyTorch's own tracer does not record these writes.
    """
    name = getattr(node.target, "__name__", "")
    writes = name == "setitem" or (name.startswith("i") and hasattr(Tensor, f"__{name[1:]}__"))
    if writes and node.target is getattr(operator, name, None) and not _is_size(node.args[0]):
        node.op, node.target = "call_method", f"__{name}__"


def _is_size(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return True
    if (value.args[1] if value.target is getattr else value.target) in _SIZES:
        return True
    arithmetic = getattr(value.target, "__module__", None) in ("_operator", "builtins", "math")
    return arithmetic and all(map(_is_size, value.all_input_nodes))
