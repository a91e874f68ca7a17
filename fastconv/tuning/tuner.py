"""`tune`: time each layer's best candidates, and store the winners."""

from __future__ import annotations

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..conversion.copying import copy_model
from ..inspection.warmup import preserve_random_state
from ..ops.arguments import check_model
from ..runtime.choices import PYTORCH
from ..runtime.target import get_device_properties
from ..torch_private import dynamo, find_tensors, map_tensors
from . import timing
from .collect_cases import collect_cases
from .schedule import Schedule
from .search import TunedChoice, check_store_is_writable, tune_cases


def tune(
    model: nn.Module,
    *example_inputs: Any,
    candidates: int = 4,
    backward: bool | None = None,
    progress: bool = True,
    **keyword_inputs: Any,
) -> list[TunedChoice]:
    """Find the fastest kernel for each layer and pass of a converted, fused or compiled model.

    The winners are stored on disk, and apply from then on, in any process, to calls of the same
    shapes, strides and dtype. The model is left as it was.

    Args:
        candidates: How many of the planner's best to time, beside PyTorch's own kernel.
        backward: Whether to tune the gradients too. By default, if the model is in training mode.
    """
    check_model(model)
    if not isinstance(candidates, int) or candidates < 1:
        raise ValueError(f"candidates must be a whole number above 0, not {candidates!r}")
    inputs = example_inputs, keyword_inputs
    if (device := timing.find_gpu([*find_tensors(inputs), *model.parameters()])) is None:
        warnings.warn("fastconv.tune did nothing, since the model is not on a GPU", stacklevel=2)
        return []
    if backward is None:
        backward = model.training and torch.is_grad_enabled()
    schedule, step = Schedule(device), lambda: _run_step(model, inputs, backward, device)
    # Compiled code chooses where its batch norms take their statistics only while it is traced.
    must_retrace = backward and _is_compiled(model)
    if must_retrace:
        torch.compiler.reset()
    cases, statistics_cases = collect_cases(step, device, PYTORCH)
    if not any(case.passes for case in cases):
        raise ValueError("the model ran no fastconv convolution; apply fastconv.convert first")
    check_store_is_writable(get_device_properties(device))
    choices = []
    if statistics_cases:  # Their winners decide which calls there are.
        choices = tune_cases(statistics_cases, candidates, schedule, progress)
        if must_retrace:
            torch.compiler.reset()
        cases, _ = collect_cases(step, device, PYTORCH)
    return choices + tune_cases(cases, candidates, schedule, progress)


def _is_compiled(model: nn.Module) -> bool:
    return any(map(dynamo.is_compiled, model.modules()))


def _run_step(model: nn.Module, inputs: Any, backward: bool, device: torch.device) -> None:
    """Run a copy of the model on copies of its inputs, and leave the random state alone."""
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        preserve_random_state(),
        torch.inference_mode(False),
        torch.set_grad_enabled(backward),
    ):
        outputs = _call_copy(model, *map_tensors(_copy_input, inputs))
        if roots := [output for output in find_tensors(outputs) if output.requires_grad]:
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])


def _call_copy(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _is_compiled(model):
        return copy_model(model)(*args, **kwargs)
    # A copy of a compiled module would run uncompiled, so only its tensors are copied.
    state = dict(model.named_parameters()) | dict(model.named_buffers())
    return torch.func.functional_call(model, copy.deepcopy(state), args, kwargs)


def _copy_input(tensor: Tensor) -> Tensor:
    """With the same strides, on which winners depend. It is no leaf, so the model may mutate it."""
    leaf = tensor.detach().requires_grad_(tensor.requires_grad)
    if tensor.layout != torch.strided or 0 in tensor.stride():  # `copy_` rejects these.
        return leaf.clone()
    return leaf.new_empty_strided(tensor.shape, tensor.stride()).copy_(leaf)
