"""Filling Triton's disk cache from a process that has no GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import triton
from torch import Tensor
from triton.backends.nvidia import driver

from .. import testing
from ..ops import aten
from ..ops.layouts import allocate_dense
from ..planning.device import DEVICES, DeviceProperties
from ..problem import ConvParams, get_output_shape
from .cases import Case, override_attributes
from .workers import Failure, try_call


def precompile(device: DeviceProperties, case: Case) -> None:
    """Compile what `case` needs on `device`. For a worker that does nothing else."""
    DEVICES[device.capability] = device  # Plans also depend on the number of multiprocessors.
    compiled: list[dict[str, Any]] = []
    with (
        override_attributes(triton.knobs.compilation, listener=lambda **f: compiled.append(f)),
        override_attributes(aten, forward=_allocate_output, backward=_allocate_gradients),
        testing.dry_run(device.capability),
        case.activate(),
    ):
        case.run(case.make_tensors())
    if _needs_launchers():
        for event in compiled:
            driver.CudaLauncher(event["src"], SimpleNamespace(**event["metadata"]))


def _allocate_output(input: Tensor, weight: Tensor, _: Any, __: Any, params: ConvParams) -> Tensor:
    """In place of PyTorch's convolution, which would run on the CPU."""
    shape = get_output_shape(input.shape, weight.shape, params)
    return allocate_dense(shape, input.dtype, input.device, input.ndim > 3)


def _allocate_gradients(
    grad: Tensor, input: Tensor, weight: Tensor, _: ConvParams, needs: Sequence[bool], *__: Any
) -> list[Tensor | None]:
    input_grad = allocate_dense(input.shape, input.dtype, input.device, input.ndim > 3)
    grads = input_grad, weight, grad.new_empty(grad.shape[1])
    return [each if need else None for each, need in zip(grads, needs, strict=True)]


@functools.cache
def _needs_launchers() -> bool:
    """Triton 3.6 builds and caches a C launcher for each kernel signature, which needs libcuda."""
    has_libcuda = not isinstance(try_call(lambda _: driver.libcuda_dirs(), None), Failure)
    return has_libcuda and hasattr(driver, "make_launcher")
