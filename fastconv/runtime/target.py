"""Which tensors our kernels run on, and the properties of their device."""

from __future__ import annotations

import contextlib
import functools
import subprocess
import warnings

import torch
import triton

from .. import torch_private
from ..planning.device import H100, DeviceProperties
from . import context

_supported_devices: dict[int, bool] = {}


def can_run_kernels(tensor: torch.Tensor) -> bool:
    if tensor.is_cuda:
        return _is_supported_device(tensor.get_device())
    return tensor.is_cpu and context.current.cpu_backend is not None


@torch_private.mark_constant_result
def _is_supported_device(index: int) -> bool:
    """Triton supports NVIDIA GPUs from Ampere on. With no GPU at all, the tensor is a fake."""
    if index not in _supported_devices:
        if torch.version.hip is not None or not torch.cuda.is_available():
            return torch.version.hip is None
        major, minor = torch.cuda.get_device_capability(index)
        _supported_devices[index] = major >= 8 and can_compile_for(10 * major + minor)
    return _supported_devices[index]


@functools.cache
def can_compile_for(capability: int) -> bool:
    """Whether Triton's ptxas knows the architecture. Warns, once, if it does not."""
    from triton.backends.nvidia import compiler as nvidia  # Builds for other GPUs may lack it.

    architecture = nvidia.sm_arch_from_capability(capability)
    command = [nvidia.get_ptxas(capability).path, f"--gpu-name={architecture}", "--version"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0 or architecture not in result.stderr:
        return True
    warnings.warn(
        f"Triton {triton.__version__} cannot compile for sm_{capability}, so fastconv leaves the "
        "convolutions on this GPU to PyTorch. A newer Triton may support it",
        stacklevel=2,
    )
    return False


def get_device_properties(device: torch.device) -> DeviceProperties:
    """The properties of `device` from Triton's active driver, or an H100's if there is none."""
    if device_properties := context.current.device_properties:
        return device_properties
    on_gpu = (kind := device.type) == "cuda" and torch.cuda.is_available()
    if not on_gpu and not (kind == "cpu" and context.current.cpu_backend == "driver"):
        return H100
    driver = triton.runtime.driver.active
    index = device.index if on_gpu and device.index is not None else driver.get_current_device()
    return _query_device_properties(driver, device, index)


def use_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """A context in which Triton compiles for `device` and launches on it."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@functools.lru_cache(maxsize=64)
def _query_device_properties(
    driver: triton.backends.DriverBase, device: torch.device, index: int
) -> DeviceProperties:
    with use_device(device):
        properties = driver.utils.get_device_properties(index)
        name = driver.get_device_interface().get_device_name(index)
        limits = properties["multiprocessor_count"], properties["max_shared_mem"]
        return DeviceProperties(name, driver.get_current_target().arch, *limits)
