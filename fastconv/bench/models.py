"""Timing a whole model, once its results match PyTorch's."""

from __future__ import annotations

import contextlib
import copy
import statistics
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..inspection.warmup import warmup
from ..torch_private import find_tensors
from ..tuning import accuracy, timing
from ..tuning.cases import override_tf32, use_reference_kernels
from ..tuning.collect_cases import collect_cases
from . import zoo
from .entries import DTYPES
from .gpu_lock import GpuLock
from .steps import FASTCONV_VARIANTS, ModelStep, Run

#: How many times PyTorch's own error a result may have. Gradients vary more from run to run.
_OUTPUT_FACTOR, _STATE_FACTOR = 2, 3
_OUTPUT, _GRADIENT = "the output", "the gradient"
#: Added to each batch norm's bias while training is checked, which keeps most ReLUs in their linear
#: range. Without it, rounding to bf16 changes a random ResNet-50's gradients by over 100%.
_CHECK_BIAS = 1.5
_SECONDS = 0.2
#: Above 0, so that dropout launches its kernels; too small to drop anything, so that runs agree.
_DROP_PROBABILITY = 1e-12


class Measurement(NamedTuple):
    graph_us: float
    peak_mb: int
    #: The relative error of the output against a wider dtype, and that of eager PyTorch's.
    error: float | None = None
    torch_error: float | None = None
    #: The wall time of a step that is called from Python.
    eager_us: float | None = None


#: The steps that `measure_graph` has timed in this process, until `add_wall_time` takes them.
_measured_steps: dict[Run, ModelStep] = {}


def measure_graph(device: torch.device, lock_path: Path, run: Run) -> Measurement:
    """Compile, time and check `run` in a CUDA graph. Its steps hold the lock at `lock_path`."""
    lock, model, is_ours = GpuLock(lock_path), create_model(run), run.variant in FASTCONV_VARIANTS
    other_bytes = timing.cuda.memory_allocated()
    with run.activate(), contextlib.ExitStack() as stack:
        stack.callback(lock.release)
        step = make_step(device, run, model)
        if run.variant in ("converted", "fused"):  # A first step would compile layer by layer.
            with step.activate_forward():
                warmup(step.model, step.input, progress=False)
        if run.variant not in ("compile", "backend"):  # Those compile first, and then acquire it.
            lock.acquire()
        with lock.release_while_compiling():
            results = accuracy.run_on_kernels(lambda: _collect_results(step)) if is_ours else {}
            step()
        lock.acquire()
        peak_mb = round((timing.measure_peak_bytes(step) - other_bytes) / 2**20)
        measurement = Measurement(timing.measure_graph_us([step], _SECONDS), peak_mb)
        timing.release_memory()
        if is_ours:
            try:
                error, torch_error = _check_model_results(device, run, model, results)
                for case in collect_cases(step, device)[0]:
                    accuracy.check_case(case, device)
            except accuracy.Mismatch as mismatch:
                graph_ms = measurement.graph_us / 1000
                raise accuracy.Mismatch(f"{mismatch} (graph time: {graph_ms:.2f} ms)") from None
            measurement = measurement._replace(error=error, torch_error=torch_error)
    _measured_steps[run] = step
    return measurement


def add_wall_time(measurement: Measurement, run: Run) -> Measurement:
    """Call the step that `measure_graph` timed from Python. The GPU and the host must be idle."""
    with run.activate():
        wall_us = timing.measure_eager_us(_measured_steps.pop(run), _SECONDS)
    timing.release_memory()
    return measurement._replace(eager_us=wall_us)


def create_model(run: Run) -> nn.Module:
    """The model on the CPU, calibrated, with dropout and stochastic depth that drop nothing."""
    model = zoo.create_model(run.model).eval()
    for module in model.modules():
        if "Drop" in type(module).__name__ or type(module).__name__ == "StochasticDepth":
            for name in ("p", "drop_prob"):
                if getattr(module, name, 0):
                    setattr(module, name, _DROP_PROBABILITY)
    _calibrate_model(run, model)
    return model


def _calibrate_model(run: Run, model: nn.Module) -> None:
    """Fit the running statistics to the random weights, and round all values to bfloat16."""
    # With the initial statistics, activations fade to zero, and a GPU is faster on zeros.
    norms = {m: m.momentum for m in model.modules() if isinstance(m, nn.BatchNorm2d)}
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        shape = zoo.get_input_shape(run.model, 8, run.size)
        with torch.no_grad():
            model(_make_random_input(shape, torch.device("cpu")))
    for norm, momentum in norms.items():
        norm.eval().momentum = momentum
    # Then every dtype holds the same values, and a wider run differs only by its arithmetic.
    model.bfloat16().float()


def make_step(device: torch.device, run: Run, model: nn.Module) -> ModelStep:
    """A step of a copy of `model`, on the same random input every time."""
    input = run.make_empty_input(device)
    input.copy_(_make_random_input(input.shape, device))
    return ModelStep(run, copy.deepcopy(model), input)


def _make_random_input(shape: tuple[int, ...], device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(0)
    return torch.randn(shape, dtype=torch.bfloat16, device=device, generator=generator).float()


def _check_model_results(
    device: torch.device, run: Run, model: nn.Module, actual: dict[str, Tensor]
) -> tuple[float, float]:
    """Compare `actual` with `model` in a wider dtype. Return the output's error, and PyTorch's.

    Errors grow with a model's depth, so a multiple of PyTorch's own is allowed.
    """
    eager, is_16_bit = run._replace(variant="eager"), DTYPES[run.dtype][0].itemsize == 2
    wide = "float32_strict" if is_16_bit else "float64"
    ndim = len(zoo.get_input_shape(run.model, run.batch, run.size))
    with use_reference_kernels(ndim, exact=is_16_bit):
        torch_results = _collect_results(make_step(device, eager, model))
        with override_tf32(*DTYPES[wide]):
            expected = _collect_results(make_step(device, eager._replace(dtype=wide), model))
    errors = {
        name: (_compute_error(actual.get(name), value), _compute_error(torch_results[name], value))
        for name, value in expected.items()
    }
    # PyTorch's error in a small module can be far below its typical one, by chance.
    gradient_errors = [pair[1] for name, pair in errors.items() if name.startswith(_GRADIENT)]
    median_error = statistics.median(gradient_errors or [0.0])
    for name, (error, torch_error) in errors.items():
        factor = _OUTPUT_FACTOR if name == _OUTPUT else _STATE_FACTOR
        allowed = factor * max(torch_error, median_error * name.startswith(_GRADIENT))
        if not error <= allowed + 64 * accuracy.get_tolerance(DTYPES[wide][0], False):
            raise accuracy.Mismatch(
                f"{name} is off by {error:.1e}, and PyTorch's by {torch_error:.1e}"
            )
    return errors[_OUTPUT]


def _collect_results(step: ModelStep) -> dict[str, Tensor]:
    """Matrices: the output by image and, in training, each module's gradients and statistics."""
    if step.run.mode == "inference":
        return {_OUTPUT: step.run_forward().flatten(1).cpu()}
    norms = (module for module in step.model.modules() if isinstance(module, nn.BatchNorm2d))
    biases = {norm.bias: norm.bias.detach().clone() for norm in norms if norm.bias is not None}
    for bias in biases:
        bias.detach().add_(_CHECK_BIAS)
    output = step.run_forward()
    step.compute_loss(output).backward()
    for bias, original in biases.items():
        bias.detach().copy_(original)
    results = {_OUTPUT: output.detach().flatten(1)}
    for path, module in step.model.named_modules():
        # A bias before a batch norm has a gradient of zero, so the weight's gives it a scale.
        gradients = find_tensors([parameter.grad for parameter in module.parameters(recurse=False)])
        for kind, tensors in ((_GRADIENT, gradients), ("the state", list(module.buffers(False)))):
            if tensors:
                results[f"{kind} of {path}"] = torch.cat([t.flatten() for t in tensors])[None]
    step.model.zero_grad()
    return {name: result.cpu() for name, result in results.items()}


def _compute_error(actual: Tensor | None, expected: Tensor) -> float:
    """The worst row's error, relative to the typical row."""
    if actual is None or actual.shape != expected.shape:
        return torch.inf
    mean_norm = expected.double().norm(dim=1).mean().clamp_min(torch.finfo(torch.float32).tiny)
    return ((actual.double() - expected).norm(dim=1).max() / mean_norm).item()
