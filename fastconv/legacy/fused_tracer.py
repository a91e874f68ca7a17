"""Loading a fused model that version 0.1.0 pickled.

Such a file holds the source of a ``torch.fx`` graph, and names `_Tracer` as the class with which
PyTorch is to rebuild the graph from that source.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

_AUGMENTED = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"


class _Proxy(fx.Proxy):
    """Records ``a += b`` and ``a[i] = b`` as writes, which ``fx.Proxy`` does not."""

    def __getattr__(self, name: str) -> Any:
        return _Attribute(self, name)


class _Attribute(fx.proxy.Attribute, _Proxy):
    """The same for ``x.data`` and the like."""


def _make_proxy_method(function: Callable[..., Any]) -> Callable[..., fx.Proxy]:
    return lambda *args: args[0].tracer.create_proxy("call_function", function, args, {})


for _name in ("setitem", *(f"i{name}" for name in _AUGMENTED.split())):
    setattr(_Proxy, f"__{_name}__", _make_proxy_method(getattr(operator, _name)))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)
