"""Fake tensors, symbolic sizes, and the tracing that torch.compile does with them."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from . import FakeTensor, FakeTensorMode
from .lookup import MissingPrivateName, import_private

CompileContext = import_private("torch._guards:CompileContext")
fake_tensor = import_private("torch._subclasses:fake_tensor")
FunctionalTensorMode = import_private("torch._subclasses.functional_tensor:FunctionalTensorMode")
_disable_current_modes = import_private("torch.utils._python_dispatch:_disable_current_modes")


def get_example_value(value: Any) -> Any:
    """A symbolic number's value in the trace's example, without a guard; else `value` itself.

    Raises:
        LookupError: It depends on tensors' data.
    """
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    if (hint := value.node.hint) is None:
        raise LookupError(f"{value} depends on data")
    return hint


def evaluate_or_false(condition: Any) -> bool:
    """A condition on sizes. One that depends on tensors' data counts as false while tracing."""
    if type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def make_fake_mode() -> Any:
    return FakeTensorMode(allow_non_fake_inputs=True)


def make_fake_converter(mode: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that gives a new fake leaf with a tensor's layout, at its example sizes."""

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            lazy_class: Any = type(tensor)
            lazy = lazy_class(
                requires_grad=tensor.requires_grad, device=tensor.device, dtype=tensor.dtype
            )
            lazy.materialize = disable_torch_modes()(
                lazy.materialize
            )  # It cannot turn into a fake.
            return lazy
        if tensor.layout != torch.strided:
            return mode.from_tensor(tensor)
        sizes = [list(map(get_example_value, each)) for each in (tensor.shape, tensor.stride())]
        with disable_torch_modes():
            meta = torch.empty(0, dtype=tensor.dtype, device="meta")
            meta.set_(meta.untyped_storage(), get_example_value(tensor.storage_offset()), *sizes)
            # A forward may read a counter or a switch.
            has_value = tensor.ndim == 0 and not (tensor.is_meta or fake_tensor.is_fake(tensor))
            value = tensor.detach().clone() if has_value and not tensor.requires_grad else None
        result = FakeTensor(mode, meta, tensor.device, constant=value)
        if value is not None:
            mode.fake_tensor_converter.add_constant_storage_mapping(result)
        result._is_param = isinstance(tensor, torch.nn.Parameter)  # type: ignore[attr-defined]
        return result.requires_grad_(tensor.requires_grad)

    return fake


def is_data_dependent_error(error: Exception) -> bool:
    """Whether a call failed because its tensors are fake."""
    error_classes = (
        fake_tensor.DataDependentOutputException,
        fake_tensor.DynamicOutputShapeException,
        fake_tensor.UnsupportedOperatorException,
        fake_tensor.UnsupportedFakeTensorException,
    )
    phrases = ("FakeTensor", "fake tensor", "tensor subclasses", "not allocated")
    return isinstance(error, error_classes) or any(word in str(error) for word in phrases)


def run_on_copies_of_fakes(function: Callable[..., Any], inputs: Sequence[Any]) -> None:
    """Call it at the example sizes of a trace, which gains no guard by that."""
    mode = make_fake_mode()
    fake = make_fake_converter(mode)
    with disable_torch_modes(), torch.set_grad_enabled(torch.is_grad_enabled()):
        inputs = [fake(x) if isinstance(x, torch.Tensor) else get_example_value(x) for x in inputs]
        with mode:
            # The function may overwrite an input that needs a gradient, which a leaf forbids.
            function(*(_NonLeaf.apply(x) if getattr(x, "requires_grad", 0) else x for x in inputs))


class _NonLeaf(torch.autograd.Function):
    """Unlike ``clone``, it keeps the strides and the offset of any tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()


@contextlib.contextmanager
def disable_torch_modes() -> Iterator[None]:
    """Without the thread's dispatch modes and function modes."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def register_functionalize_rule(
    op: Any, rule: Callable[..., Any], library: torch.library.Library
) -> None:
    """Where torch.compile has traced autograd and meets `op`, it calls ``rule(*arguments)``.

    The rule may give results that take the place of the op's, or else None.
    """

    def dispatch(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if CompileContext.try_get() is not None and not torch.compiler.is_exporting():
            with mode:
                if (results := rule(*args, **kwargs)) is not None:
                    return results
        return mode.__torch_dispatch__(func, types, args, kwargs)

    if not issubclass(FunctionalTensorMode, MissingPrivateName):
        torch.library.register_torch_dispatch(op, FunctionalTensorMode, dispatch, lib=library)


def add_to_compile_cache_key(name: str, value: str) -> None:
    """Make `value` a part of the keys of AOTAutograd's and Inductor's caches, from now on."""
    config: Any = sys.modules.get("torch._inductor.config")  # Slow to import; compiling has.
    if config and (marked := config.unsafe_marked_cacheable_functions).get(name) != value:
        config.unsafe_marked_cacheable_functions = {**marked, name: value}
