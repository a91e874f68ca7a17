"""Replacing the calls of fastconv in a ``torch.fx`` graph with PyTorch's own operators."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from ..functional import CONV_FUNCTIONS, CONV_TRANSPOSE_FUNCTIONS
from ..fx_inline import inline_node
from ..ops.aten import apply_activation
from .decompositions import decompose_conv2d


def _call_torch_function(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    output, options = getattr(F, function.__name__)(*call.args), call.kwargs
    if options["residual"] is not None:
        output = output + options["residual"]
    return apply_activation(output, options["activation"], options["negative_slope"])


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    torch.ops.fastconv.conv2d.default: decompose_conv2d,
    torch.ops.fastconv.conv2d: decompose_conv2d,
    **{
        function: functools.partial(_call_torch_function, function)
        for function in (*CONV_FUNCTIONS.values(), *CONV_TRANSPOSE_FUNCTIONS.values())
    },
}


def replace_calls(module: fx.GraphModule) -> None:
    """Replace our convolution functions, which FX records, and the op that export records."""
    calls = [n for n in module.graph.nodes if n.op == "call_function" and n.target in _REPLACEMENTS]
    for node in calls:
        inline_node(node, _REPLACEMENTS[node.target])
    if calls:
        module.recompile()
