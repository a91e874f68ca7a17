"""Installs fused methods and reordered weights on `fuse`'s copy of a model, and removes them."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import Tensor, nn

from .. import torch_private
from ..modules import TORCH_CLASSES
from ..ops.layouts import get_memory_format
from ..torch_private import REPLICATE
from .methods import ATTRIBUTE, FusedMethod


class Installation:
    """One module's fused methods, or its reordered weight. Pickled models name this class."""

    def __init__(self, module: nn.Module, methods: tuple[str, ...]) -> None:
        self.module, self.methods = module, methods
        self.hook: Any = None
        vars(module)[ATTRIBUTE] = self
        self._bind(module)

    def _bind(self, module: nn.Module) -> None:
        attributes = vars(module)
        attributes[REPLICATE] = self.replicate
        for name in self.methods:
            attributes[name] = FusedMethod(module, name, attributes.get(name))
        if not self.methods:
            attributes["forward"] = functools.partial(forward_as_if_contiguous, module)

    def _unbind(self, module: nn.Module) -> None:
        attributes = vars(module)
        del attributes[ATTRIBUTE], attributes[REPLICATE]
        for name in self.methods or ["forward"]:
            method = attributes.get(name)
            if isinstance(method, FusedMethod) and method.replaced:
                attributes[name] = method.replaced
            elif _is_installed_method(method):
                del attributes[name]

    def replicate(self) -> nn.Module:
        """``nn.DataParallel`` copies shallowly, so its methods would use the original's weights."""
        replica = getattr(type(self.module), REPLICATE)(self.module)
        self._unbind(replica)
        Installation(replica, self.methods)
        return replica

    def remove(self) -> None:
        self._unbind(self.module)
        for saved in vars(self.module).values():  # A wrapper may have kept our `forward`.
            if getattr(saved, "func", None) is forward_as_if_contiguous:
                saved.__setstate__((type(self.module).forward, (self.module,), {}, None))
        if self.hook is not None:
            self.hook.remove()
            weight: Any = self.module.weight
            weight.data = weight.data.contiguous()


def _is_installed_method(method: Any) -> bool:
    return isinstance(method, FusedMethod) or getattr(method, "func", 0) is forward_as_if_contiguous


def install_fused_methods(model: nn.Module) -> None:
    """Fuse the methods of the model, and of each module in it that holds convolution layers."""
    uninstall_fused_methods(model)
    owner_counts = collections.Counter(id(p) for m in model.modules() for p in m.parameters(False))
    read_directly: set[nn.Module] = set()
    for module in model.modules():
        children = {name for name, child in module.named_children() if _contains_convolution(child)}
        methods = _find_methods_using(module, children) if children else {}
        if module is model:
            methods.setdefault("forward", set())
        if methods:
            Installation(module, tuple(methods))
        for names in methods.values():
            if "weight" in names:
                read_directly.update(
                    m for n in children & names for m in getattr(module, n).modules()
                )
    for layer in model.modules():
        if (
            _can_reorder(layer)
            and layer not in read_directly
            and owner_counts[id(layer.weight)] == 1
        ):
            _reorder_weight(layer)


def uninstall_fused_methods(model: nn.Module) -> None:
    for module in model.modules():
        if ATTRIBUTE in vars(module):
            vars(module)[ATTRIBUTE].remove()


def _contains_convolution(module: nn.Module) -> bool:
    return any(isinstance(inner, TORCH_CLASSES) for inner in module.modules())


def _find_methods_using(module: nn.Module, children: set[str]) -> dict[str, set[str]]:
    """``forward``, and the public methods whose code names one of these children.

    Each comes with the names in its code, and in the code of the other methods that it names.
    """
    names_by_method = {
        name: set(_iter_attribute_names(function))
        for cls in reversed(type(module).__mro__)
        if cls not in nn.Module.__mro__
        for name, function in vars(cls).items()
        if inspect.isfunction(function)
    }
    methods = {}
    for method in names_by_method:
        names: set[str] = set()
        reached = {method}
        while new_names := (reached & names_by_method.keys()) - names:
            names |= new_names
            reached = reached.union(*(names_by_method[name] for name in new_names))
        is_public = not method.startswith("_") and not hasattr(nn.Module, method)
        if method == "forward" or (is_public and reached & children):
            methods[method] = reached
    return {
        name: names
        for name, names in methods.items()
        if inspect.ismethod(getattr(module, name)) or name in vars(module)
    }


def _iter_attribute_names(code: Any, depth: int = 4) -> Iterator[str]:
    """The attributes that a function may read, through the decorators around it."""
    if isinstance(code, CodeType):
        yield from code.co_names
        inner = list(code.co_consts)
    elif inspect.isfunction(code) and depth:
        inner = [code.__code__, getattr(code, "__wrapped__", None), *iter_closure_values(code)]
        depth -= 1
    else:
        return
    for item in inner:
        yield from _iter_attribute_names(item, depth)


def iter_closure_values(function: Any) -> Iterator[Any]:
    """The variables of enclosing functions that it uses."""
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # The variable is not set.
            yield cell.cell_contents


def _can_reorder(layer: nn.Module) -> bool:
    """Whether only PyTorch's 2-D or 3-D layer reads its weight, and reads it contiguous."""
    if type(layer).forward not in (nn.Conv2d.forward, nn.Conv3d.forward) or "forward" in vars(
        layer
    ):
        return False
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    is_plain = type(weight) is nn.Parameter and not torch_private.get_hooks(layer)
    return is_plain and weight.is_contiguous() and weight[0, 0].numel() > 1  # type: ignore[union-attr, index]


def _reorder_weight(layer: Any) -> None:
    """Store the weight in the order that the kernels read, which saves a launch on each call."""
    weight = layer.weight.data
    if layer.groups > 1 and weight.shape[1] == 1:  # Depthwise: the channels run fastest.
        layer.weight.data = weight.movedim(0, -1).contiguous().movedim(-1, 0)
    else:
        layer.weight.data = weight.contiguous(memory_format=get_memory_format(weight.ndim, True))
    Installation(layer, ()).hook = layer.register_state_dict_post_hook(contiguous_state)


def forward_as_if_contiguous(layer: Any, input: Tensor) -> Tensor:
    """The weight's order must not decide the result's. The rules skip this copy."""
    return layer._conv_forward(input, layer.weight.contiguous(), layer.bias)


def contiguous_state(layer: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """safetensors saves only contiguous tensors. With ``keep_vars`` the parameter itself stays."""
    weight = state.get(f"{prefix}weight")
    if type(weight) is Tensor:
        state[f"{prefix}weight"] = weight.contiguous()
