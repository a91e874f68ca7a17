"""`warmup`: compile a model's kernels before its first step, all at once."""

from __future__ import annotations

import contextlib
import random
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import torch_private
from ..ops.arguments import check_model
from ..ops.tracing import CallTracer, TracedCall, plan_call
from ..runtime import context, kernels, target
from ..torch_private import fakes
from .compiled_modules import copy_for_tracing


def warmup(
    model: nn.Module,
    /,
    *example_inputs: Any,
    backward: bool | None = None,
    progress: bool = True,
    **keyword_inputs: Any,
) -> int:
    """Compile the kernels that this call of a model needs, on all cores, and return their number.

    A copy of the model runs on tensors without data, so nothing is computed or changed. Call it
    as you call the model: under the same autocast and TF32 settings.

    Args:
        backward: Whether to compile for the gradients too. By default, if they are enabled and
            the model is in training mode.
        progress: Whether to show a progress bar if compiling takes long.
    """
    check_model(model)
    if backward is None:
        backward = model.training and torch.is_grad_enabled()
    with preserve_random_state():
        calls, error = _trace_step(model, example_inputs, keyword_inputs, backward)
    if error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        message = f"fastconv.warmup could not follow the model to its end without data ({cause})"
        warnings.warn(f"{message}. Other kernels compile on first use", stacklevel=2)
    specifications = set()
    device_types = ("cuda", "cpu") if context.current.cpu_backend == "driver" else ("cuda",)
    for device in {call.device for call in calls if call.device.type in device_types}:
        plans = (plan_call(*call) for call in dict.fromkeys(calls) if call.device == device)
        launches = [launch for plan in plans if plan for launch in plan.launches]
        with target.use_device(device), context.override(progress=progress):
            specifications |= {call.specification for call in kernels.load_calls(launches)}
    return len(specifications)


def _trace_step(
    model: nn.Module, args: Any, kwargs: Any, backward: bool
) -> tuple[list[TracedCall], Exception | None]:
    """The calls of `model` on fake tensors, and the first data-dependent error, if any."""
    mode, tracer = fakes.make_fake_mode(), _OutputTracer()
    to_fake = fakes.make_fake_converter(mode)
    errors: list[Exception] = []
    with torch.inference_mode(False), torch.set_grad_enabled(backward):
        copy, dynamo_context = copy_for_tracing(model, to_fake)
        inputs = torch_private.map_tensors(to_fake, (args, kwargs))

        def run_backward(outputs: list[Tensor]) -> None:
            leaves = _find_differentiable([list(copy.parameters()), inputs])
            if leaves and (roots := _find_differentiable(outputs)):
                # `inputs=` protects non-fake leaves, but reentrant checkpoints reject it.
                only_leaves = leaves if tracer.has_real_leaf else None
                grads = list(map(torch.empty_like, roots))
                torch.autograd.backward(roots, grads, retain_graph=True, inputs=only_leaves)

        with dynamo_context, mode, tracer, torch.autograd.set_multithreading_enabled(False):
            args, kwargs = torch_private.map_tensors(_make_non_leaf, inputs)
            outputs = []
            with _catch_data_errors(errors):
                outputs = _find_differentiable(copy(*args, **kwargs))
                run_backward(outputs)
            if errors or not outputs:  # Run backward from each convolution's output.
                with _catch_data_errors(errors):
                    run_backward(tracer.outputs)
    return tracer.calls, errors[0] if errors else None


@contextlib.contextmanager
def _catch_data_errors(errors: list[Exception]) -> Iterator[None]:
    """Catch an error from a data-dependent operation, and append it to `errors`."""
    try:
        yield
    except Exception as error:
        if not fakes.is_data_dependent_error(error):
            raise
        errors.append(error)


def _find_differentiable(value: Any) -> list[Tensor]:
    return [tensor for tensor in torch_private.find_tensors(value) if tensor.requires_grad]


def _make_non_leaf(tensor: Tensor) -> Tensor:
    """Clone a tensor that requires grad, since autograd forbids mutating a leaf."""
    return tensor.clone() if tensor.requires_grad else tensor


class _OutputTracer(CallTracer):
    def __init__(self) -> None:
        super().__init__()
        #: The outputs of fastconv's ops.
        self.outputs: list[Tensor] = []
        #: Whether a non-fake tensor that requires grad was used, for example through a closure.
        self.has_real_leaf = False

    def run_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        grad_inputs = _find_differentiable((args, kwargs))
        self.has_real_leaf |= any(type(t) not in torch_private.TRACER_TENSORS for t in grad_inputs)
        results = op(*args, **kwargs)
        if op.namespace == "fastconv":
            self.outputs += torch_private.find_tensors(results)
        return results


@contextlib.contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the Python and NumPy RNGs, which layer drop may use. Fake tensors skip torch's."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
