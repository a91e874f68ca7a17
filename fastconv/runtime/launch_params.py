"""How a kernel's parameters lie in memory for ``cuLaunchKernelEx``, as Triton's launcher has them.

Triton passes the run-time leaves in order, a descriptor as its tensor map, its int32 sizes and its
int64 strides, and last two pointers to scratch memory. That is not a public interface, so it is
relied on only for the releases in `CHECKED_RELEASES`, and only where the kernel's PTX agrees.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import itertools
import re
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
from triton.compiler import CompiledKernel

from .kernels import KernelCall

#: The releases on which the tests compare our bytes with those of Triton's launcher.
CHECKED_RELEASES = ("3.6", "3.7", "3.8", "3.9")
MAP_BYTES = 128
_FORMATS = {"i32": "i", "i64": "q", "fp32": "f", "fp64": "d"}
#: Above this, Triton 3.8 and later add a launch attribute.
_MAX_SHARED_BYTES = 228 * 1024
#: A ``CUlaunchAttribute`` that sets ``PROGRAMMATIC_STREAM_SERIALIZATION`` (6) to 1.
_PDL = (ctypes.c_int64 * 9)(6, 1)
#: An object's memory as bytes. Unlike ``string_at(id(...))``, it raises no audit events.
_read_object = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


class KernelParamBuffer(threading.local):
    """One block of memory for each kernel and thread, which every launch of the kernel refills.

    It holds, in order: tensor maps, pointers, the `scalars`, and the rest of a ``CUlaunchConfig``
    from its stream on. The driver has copied it by the time that a launch returns.
    """

    def __init__(self, call: KernelCall, device: int) -> None:
        """Runs again in each thread that uses the object."""
        _bind_context(device)
        formats, order = _get_param_formats(call)
        # The launch config starts at the end of `scalars`, so one copy writes both.
        starts = [_get_offset(formats[:i], format) for i, format in enumerate([*formats, "Q"])]
        first_scalar = len(call.descriptors) + len(call.pointers) + 2
        scalars = "".join(formats[first_scalar:]) + "0Q8I"
        self.pack_scalars = struct.Struct(scalars).pack
        param_struct = struct.Struct(
            f"{''.join(formats[:first_scalar])}{struct.calcsize(scalars)}sQ"
        )

        self._memory = memory = ctypes.create_string_buffer(param_struct.size + 16 + MAP_BYTES)
        start = -ctypes.addressof(memory) % MAP_BYTES
        base = ctypes.addressof(memory) + start
        use_pdl = call.kernel.metadata.launch_pdl
        struct.pack_into("QI", memory, start + param_struct.size, ctypes.addressof(_PDL), use_pdl)
        self._parameters = (ctypes.c_void_p * len(order))(*(base + starts[i] for i in order))
        addresses = (base + starts[-1], call.kernel.function, ctypes.addressof(self._parameters))
        #: ``fill(*maps, *pointers, 0, 0, scalars, stream)``, and then ``launch()``.
        self.launch_functions = (
            functools.partial(param_struct.pack_into, memory, start),
            functools.partial(
                _load_libcuda().cuLaunchKernelEx, *map(ctypes.c_void_p, addresses), None
            ),
        )


def get_triton_release() -> str:
    """The installed major and minor version, as `CHECKED_RELEASES` has them."""
    return ".".join(triton.__version__.split(".")[:2])


def is_supported(call: KernelCall) -> bool:
    """Whether Triton would launch this kernel exactly as `KernelParamBuffer` does."""
    kernel = call.kernel
    if (
        get_triton_release() not in CHECKED_RELEASES
        or type(kernel.run) is not _import_nvidia_driver().CudaLauncher
    ):
        return False
    metadata = kernel.metadata
    is_standard_launch = (
        metadata.num_ctas == 1
        and not (metadata.launch_cooperative_grid or metadata.instrumentation_mode)
        and not (metadata.global_scratch_size or metadata.profile_scratch_size)
        and metadata.shared <= _MAX_SHARED_BYTES
        and len(metadata.tensordesc_meta or ()) == len(call.descriptors)
    )
    formats, order = _get_param_formats(call)
    return is_standard_launch and _parse_param_sizes(kernel) == [
        struct.calcsize(formats[i]) for i in order
    ]


class _UncheckedDescriptor(NamedTuple):
    """A ``TensorDescriptor`` without its slow validation, which the driver repeats."""

    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    padding: str = "zero"
    round_f32_to_tf32: bool = False

    @property
    def base(self) -> _UncheckedDescriptor:
        return self

    def data_ptr(self) -> int:
        return self.address


def encode_tensor_map(address: int, extents: Sequence[int], metadata: dict[str, Any]) -> bytes:
    """`extents` are the shape, then the strides. `metadata` is an item of ``tensordesc_meta``."""
    rank, encode = len(extents) // 2, _import_nvidia_driver().make_tensordesc_arg
    unused = [None] * (encode.__code__.co_argcount - 2)
    descriptor = _UncheckedDescriptor(address, extents[:rank], extents[rank:])
    holder = encode(descriptor, metadata, *unused)[0]
    # The map is the last field of a C object that has no accessor.
    return _read_object(holder, type(holder).__basicsize__)[-MAP_BYTES:]


def make_cuda_error(code: int) -> RuntimeError:
    text = ctypes.c_char_p()
    _load_libcuda().cuGetErrorString(code, ctypes.byref(text))
    return RuntimeError(f"CUDA error {code} in a launch: {(text.value or b'unknown').decode()}")


def _get_param_formats(call: KernelCall) -> tuple[list[str], list[int]]:
    """The parameters' struct formats in memory order, and their indices in kernel order."""
    groups: list[list[tuple[str, int]]] = [[], [], [], []]
    maps, pointers, numbers, extents = groups
    position, ranks = itertools.count(), (len(each.shape) for each in call.descriptors)
    for leaf in call.specification.list_parameters():
        if leaf.type.startswith("tensordesc"):
            maps.append((f"{MAP_BYTES}s", next(position)))
            rank = next(ranks)
            extents += [(format, next(position)) for format in "i" * rank + "q" * rank]
        elif leaf.type.startswith("*"):
            pointers.append(("Q", next(position)))
        else:
            numbers.append((_FORMATS[leaf.type], next(position)))
    pointers += [("Q", next(position)), ("Q", next(position))]
    fields = list(itertools.chain(*groups))
    return [format for format, _ in fields], sorted(range(len(fields)), key=lambda i: fields[i][1])


def _get_offset(before: list[str], format: str) -> int:
    return struct.calcsize("".join(before) + format) - struct.calcsize(format)


def _parse_param_sizes(kernel: CompiledKernel) -> list[int] | None:
    """The bytes of each parameter in the kernel's PTX."""
    entry = re.search(r"\.entry [^(]*\(([^)]*)\)", kernel.asm.get("ptx", ""))
    declarations = entry and re.findall(
        r"\.param [^,]*?\.[busf](\d+) [^,\[]*(?:\[(\d+)\])?", entry[1]
    )
    return (
        [int(bits) // 8 * int(count or 1) for bits, count in declarations] if declarations else None
    )


@functools.cache
def _import_nvidia_driver() -> Any:
    """Imported late, since Triton's builds for other GPUs may lack it."""
    return importlib.import_module("triton.backends.nvidia.driver")


@functools.cache
def _load_libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _bind_context(device: int) -> None:
    """A new thread may have no current CUDA context yet."""
    cuda, context, handle = _load_libcuda(), ctypes.c_void_p(), ctypes.c_int()
    cuda.cuCtxGetCurrent(ctypes.byref(context))
    if not context and (
        code := cuda.cuDeviceGet(ctypes.byref(handle), device)
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle)
        or cuda.cuCtxSetCurrent(context)
    ):
        raise make_cuda_error(code)
