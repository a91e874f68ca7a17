"""What a converted layer holds: its algorithm, and one method that is bound to it.

The layer keeps its class, parameters and hooks, so whatever recognises layers by their exact type
(FX, quantization, peft) still finds it. Its `forward` is never replaced, because wrappers such as
accelerate's save and restore that attribute.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import type_before_parametrizations

from ..legacy import converted_layers
from ..modules import (
    TORCH_CLASSES,
    conv_forward,
    conv_transpose_forward,
    get_torch_class,
    refuse_scripting,
)
from ..ops.arguments import ALGORITHMS
from ..torch_private import CALL, COMPILED_CALL, CONV_FORWARD, runs_only_forward
from .interception import enabled

#: The attribute that holds the algorithm. A binding whose layer lacks it runs PyTorch's code, so
#: `uninstall` also switches off the bindings that wrappers have kept.
ALGORITHM = "_fastconv_algorithm"
_SCRIPT = "__prepare_scriptable__"
_MODES = {algorithm: enabled(algorithm=algorithm) for algorithm in ALGORITHMS}
#: The code of PyTorch's methods that call a binding as an attribute of ``self``.
_CALLERS = {
    id(f.__code__)
    for f in (nn.Module.__call__, nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)
}


class Binding:
    """A method of one layer. It refers to the layer weakly, so that the two are not a cycle."""

    #: The attribute that it is stored as.
    name: ClassVar[str]

    def __init__(self, layer: nn.Module) -> None:
        self.reference = weakref.ref(layer)

    def get_layer(self) -> Any:
        """The layer being called. It inspects the stack, so call it only from `__call__`."""
        if not is_dynamo_compiling():
            # Code that copies a layer's `__dict__`, as `nn.DataParallel` does, shares the binding.
            caller = sys._getframe(2)
            if id(caller.f_code) in _CALLERS:
                return caller.f_locals["self"]
        layer = self.reference()
        if layer is None:
            raise ReferenceError(
                "this method belongs to a converted layer that has been deleted; if its attributes "
                "were copied to another layer, apply fastconv.convert to that one"
            )
        return layer

    def __reduce__(self) -> tuple[Any, ...]:
        layer = self.reference()
        if layer is None:  # The layer was deleted, so the copy's reference is dead too.
            return type(self), (nn.Module(),)
        if ALGORITHM in vars(layer):
            return type(self), (layer,)
        return functools.partial, (getattr(type(layer), self.name), layer)


class ConvForward(Binding):
    """Replaces the method that calls PyTorch's convolution. This costs the least host time."""

    name = CONV_FORWARD

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        layer = self.get_layer()
        if algorithm := getattr(layer, ALGORITHM, None):
            return conv_forward(layer, algorithm, input, weight, bias)
        return getattr(type(layer), CONV_FORWARD)(layer, input, weight, bias)


class EnabledCall(Binding):
    """Runs the layer's whole call inside `enabled`, whichever code in it calls PyTorch."""

    name = CALL

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layer = self.get_layer()
        cls, algorithm = type(layer), getattr(layer, ALGORITHM, None)
        if algorithm is None:
            return getattr(cls, CALL)(layer, *args, **kwargs)
        plain = layer.transposed and cls.forward is get_torch_class(layer).forward
        if plain and runs_only_forward(layer):  # The mode would cost host time.
            return conv_transpose_forward(layer, algorithm, *args, **kwargs)
        with _MODES[algorithm]:
            return getattr(cls, CALL)(layer, *args, **kwargs)


class _EnabledCompiledCall(Binding):
    """`EnabledCall` for a layer whose own `compile` method ran before it was converted."""

    name = COMPILED_CALL

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self.compiled = vars(layer)[COMPILED_CALL]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        algorithm = getattr(self.get_layer(), ALGORITHM, None)
        with _MODES[algorithm] if algorithm else contextlib.nullcontext():
            return self.compiled(*args, **kwargs)


def install(layer: nn.Module, algorithm: str, kind: type[Binding]) -> None:
    """Convert a layer with a binding of this kind, in place of any earlier one."""
    uninstall(layer)
    attributes = vars(layer)
    attributes.update({ALGORITHM: algorithm, _SCRIPT: refuse_scripting, kind.name: kind(layer)})
    if kind is EnabledCall and attributes.get(COMPILED_CALL):
        attributes[COMPILED_CALL] = _EnabledCompiledCall(layer)
    _register_reducer(type_before_parametrizations(layer))


def uninstall(layer: nn.Module) -> None:
    """Remove all that `install` added, or that version 0.1.0 did."""
    converted_layers.uninstall(layer)
    attributes = vars(layer)
    attributes.pop(ALGORITHM, None)
    if attributes.get(_SCRIPT) is refuse_scripting:
        del attributes[_SCRIPT]
    for name, value in list(attributes.items()):
        if isinstance(value, _EnabledCompiledCall):
            attributes[name] = value.compiled
        elif isinstance(value, Binding) and name == value.name:
            del attributes[name]


def upgrade(layer: nn.Module) -> None:
    """Give a layer that version 0.1.0 converted a binding in place of its old methods."""
    if algorithm := converted_layers.get_algorithm(layer):
        install(layer, algorithm, EnabledCall if layer.transposed else ConvForward)


def _reduce(layer: nn.Module) -> Any:
    """The `copyreg` reducer: the default one, but the copy gets its own binding."""
    upgrade(layer)
    reduced: Any = layer.__reduce_ex__(2)
    if ALGORITHM in vars(layer) and len(reduced) > 2 and isinstance(reduced[2], dict):
        make, args, state, *rest = reduced
        for kind in (ConvForward, EnabledCall):
            if isinstance(state.get(kind.name), kind):
                state = {name: value for name, value in state.items() if name != kind.name}
                return restore, (kind, make, args), state, *rest
    return reduced


def restore(kind: type[Binding], make: Callable[..., nn.Module], args: Any) -> nn.Module:
    """Create a converted layer, before its state is set. Pickles name this function."""
    layer = make(*args)
    vars(layer)[kind.name] = kind(layer)
    _register_reducer(type(layer))
    return layer


def _register_reducer(cls: type) -> None:
    """Register `_reduce` for `cls`, since `copy.copy` ignores an instance's reducer."""
    if cls not in copyreg.dispatch_table:
        copyreg.pickle(cls, _reduce)


# A layer can come to have one of these classes later: a lazy one, or one loaded from an old pickle.
for _cls in TORCH_CLASSES:
    _register_reducer(_cls)
