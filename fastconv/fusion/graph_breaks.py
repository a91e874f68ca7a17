"""Fusing what a graph break would leave outside any graph, and warning of the rest.

Dynamo cannot resume inside a loop, so one break would make all of an `nn.Sequential` run eagerly.
Under our backends such a container runs as straight-line code, which Dynamo compiles in pieces.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from ..modules import TORCH_CLASSES
from ..runtime.target import can_run_kernels
from ..torch_private import dynamo, frames
from .recording import current_recorder

#: For each container: the number of its layers, and the function that calls them.
_unrolled: weakref.WeakKeyDictionary[nn.Module, tuple[int, Callable[..., Any]]]
_unrolled = weakref.WeakKeyDictionary()


def warn_unfused(message: str, reason: str | None) -> None:
    if current_recorder.get() is None:  # A report lists what this would say.
        cause = f" Graph break: {reason}." if reason else ""
        advice = "fastconv.fusion_report shows what is fused"
        warnings.warn(f"fastconv: {message}.{cause} {advice}", stacklevel=2)


def _forward_in_pieces(self: nn.Sequential, input: Any) -> Any:
    """Runs in place of `nn.Sequential.forward`, with the globals of PyTorch's module."""
    from fastconv.fusion.graph_breaks import bind_layers

    return bind_layers(self)(input)


def bind_layers(container: nn.Sequential) -> Callable[[Any], Any]:
    """A function without a loop that applies the layers of `container` to its argument."""
    layers = tuple(container)
    if _unrolled.get(container, (None,))[0] != len(layers):
        _unrolled[container] = len(layers), _generate_forward(len(layers), repr(container))
    return functools.partial(_unrolled[container][1], *layers)


@functools.lru_cache(maxsize=1024)
def _generate_forward(layer_count: int, structure: str) -> Callable[..., Any]:
    """Containers with the same `structure`, such as replicas, share Dynamo's graphs and budget."""
    names = [f"layer{index}" for index in range(layer_count)]
    calls = "".join(f"    input = {name}(input)\n" for name in names)
    source = f"def forward({', '.join([*names, 'input'])}):\n{calls}    return input\n"
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, "<fastconv: nn.Sequential>", "exec"), namespace)
    return dynamo.copy_function_code(namespace["forward"], "Sequential_forward")


def _warn_of_eager_layer(arguments: Mapping[str, Any]) -> None:
    input = arguments.get("input")
    if isinstance(input, Tensor) and can_run_kernels(input):
        message = "convolution layers are called outside any graph, so nothing is fused with them"
        warn_unfused(message, frames.find_break_reason())


dynamo.skip_dynamo_frame(_forward_in_pieces)
dynamo.skip_dynamo_frame(bind_layers, recursive=True)
frames.SUBSTITUTES[nn.Sequential.forward.__code__] = _forward_in_pieces.__code__
frames.LISTENERS.update({cls.forward.__code__: _warn_of_eager_layer for cls in TORCH_CLASSES})
