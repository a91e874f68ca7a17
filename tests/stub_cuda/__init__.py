"""Triton's real driver and launcher with no GPU, over a libcuda on which nothing runs.

This shows all of the host's work up to the CUDA driver. The library cannot be unloaded, so use it
in a process of its own, with ``CUDA_VISIBLE_DEVICES`` empty.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
import types
import warnings
from pathlib import Path

import triton
from triton.backends.nvidia.driver import CudaDriver

from fastconv.planning.device import H100
from fastconv.runtime import context

COMPILER = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
_ON_LAUNCH = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2, ctypes.POINTER(ctypes.c_void_p))


@functools.cache
def load_library():
    warnings.filterwarnings("ignore", "CUDA initialization")  # torch finds the stub too.
    load_library.directory = tempfile.TemporaryDirectory()
    file, source = (
        f"{load_library.directory.name}/libcuda.so.1",
        Path(__file__).with_name("libcuda.c"),
    )
    flags = ["-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([COMPILER, *flags, source, "-o", file], check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = load_library.directory.name
    loaded = ctypes.CDLL(file, ctypes.RTLD_GLOBAL)
    assert hasattr(ctypes.CDLL("libcuda.so.1"), "stub_launches"), "the real libcuda came first"
    return loaded


def get_count(name):
    """The number of "launches" or "encodes" so far."""
    return ctypes.c_long.in_dll(load_library(), f"stub_{name}").value


@contextlib.contextmanager
def activate(device_properties=H100):
    """Send CPU tensors the way that CUDA tensors go. Gives the driver."""
    ctypes.c_int.in_dll(
        load_library(), "stub_multiprocessors"
    ).value = device_properties.multiprocessors
    ctypes.c_int.in_dll(load_library(), "stub_shared_bytes").value = device_properties.shared_bytes
    driver = CudaDriver()
    driver.get_current_device = int  # 0, by a call into C, as torch's own is.
    driver.get_current_stream = (0).__mul__
    driver.get_device_capability = lambda _: divmod(device_properties.capability, 10)
    driver.get_device_interface = lambda: types.SimpleNamespace(
        get_device_name=lambda _: device_properties.name
    )
    triton.runtime.driver.set_active(driver)
    with context.override(cpu_backend="driver", tuned=False):
        yield driver


@contextlib.contextmanager
def observe_launches(function):
    """Call ``function(config, kernel, parameters)`` in each launch. It returns a status."""
    slot, callback = ctypes.c_void_p.in_dll(load_library(), "stub_on_launch"), _ON_LAUNCH(function)
    slot.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        slot.value = None
