"""Layers that version 0.1.0 converted and pickled.

Their `_conv_forward`, or a transposed layer's `forward`, is a partial of a function in `modules`
with the layer and the algorithm. They run as loaded, and `bindings.upgrade` replaces the partials.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn

from ..modules import conv_forward, conv_transpose_forward
from ..torch_private import CONV_FORWARD, REPLICATE

#: The method of the layer's class that each function stands in for.
_REPLACED = {conv_forward: CONV_FORWARD, conv_transpose_forward: "forward"}


def replicate(layer: Any, algorithm: str) -> nn.Module:
    """A transposed layer's copy for `nn.DataParallel`, computing with its own weights."""
    replica = getattr(type(layer), REPLICATE)(layer)
    vars(replica)["forward"] = partial(conv_transpose_forward, replica, algorithm)
    vars(replica)[REPLICATE] = partial(replicate, replica, algorithm)
    return replica


def get_algorithm(layer: nn.Module) -> str | None:
    """The algorithm of such a layer; None for any other."""
    return next((method.args[1] for method in _find_partials(layer).values()), None)


def uninstall(layer: nn.Module) -> None:
    """Remove the partials, also from the attributes in which wrappers have saved them."""
    for name, method in _find_partials(layer).items():
        replaced = _REPLACED.get(method.func, REPLICATE)
        # A wrapper may hold the partial where we cannot see, so it is changed in place.
        original = getattr(type(layer), replaced)
        method.__setstate__((original, (method.args[0],), {}, None))  # type: ignore[attr-defined]
        if name == replaced:
            del vars(layer)[name]


def _find_partials(layer: nn.Module) -> dict[str, partial[Any]]:
    return {
        name: value
        for name, value in vars(layer).items()
        if type(value) is partial and value.func in (*_REPLACED, replicate)
    }
