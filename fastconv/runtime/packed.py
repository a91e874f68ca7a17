"""Launching with arguments that were packed once, and tensor maps that are cached by address."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import triton
from triton.compiler import CompiledKernel

from ..planning.plan import Pointer
from . import launch_params
from .kernels import KernelCall

#: About 4 MB. A map takes microseconds to encode again, so a full cache is simply emptied.
_MAX_TENSOR_MAPS = 16_384
#: Encoded tensor maps, keyed by the descriptor's serial number plus its base address.
_maps: dict[int, bytes] = {}
_serials = itertools.count(1 << 64, 1 << 64)
_param_buffers: dict[CompiledKernel, launch_params.KernelParamBuffer | None] = {}
#: Shared, since the plans of one layer at many sizes select the same positions.
_make_getter = functools.lru_cache(maxsize=4096)(operator.itemgetter)


class PackedLauncher:
    """`launch_all` is a `Launcher`. Each launch selects its arguments from one list.

    The list holds buffer addresses, offset addresses, tensor maps, each launch's packed scalars, a
    null pointer and the stream.
    """

    __slots__ = ("_descriptors", "_launches", "_offset_pointers", "_packed_scalars")

    def __init__(self, calls: Sequence[KernelCall], names: Sequence[str]) -> None:
        offset_pointers: dict[tuple[int, int], int] = {}

        def get_value_index(pointer: Pointer) -> int:
            buffer = names.index(pointer.buffer)
            if not pointer.offset_bytes:
                return buffer
            return offset_pointers.setdefault(
                (buffer, pointer.offset_bytes), len(names) + len(offset_pointers)
            )

        calls = [call for call in calls if call.launch.programs]
        # Offset addresses precede tensor maps in the list, so collect them all first.
        pointers = [list(map(get_value_index, call.pointers)) for call in calls]
        tensor_maps = []
        for call in calls:
            encodings = call.kernel.metadata.tensordesc_meta or ()
            for each, encoding in zip(call.descriptors, encodings, strict=True):
                address_index, extents = get_value_index(each.pointer), each.shape + each.strides
                tensor_maps.append((next(_serials), address_index, extents, encoding))
        launches, packed_scalars, next_map = [], [], len(names) + len(offset_pointers)
        for index, (launch, _, kernel, numbers, _, descriptors) in enumerate(calls):
            param_buffer: Any = _param_buffers[kernel]
            for each in descriptors:
                numbers = [*numbers, *each.shape, *each.strides]
            metadata, maps = kernel.metadata, range(next_map, next_map + len(descriptors))
            config = (launch.programs, 1, 1, 32 * metadata.num_warps, 1, 1, metadata.shared, 0)
            packed_scalars.append(param_buffer.pack_scalars(*numbers, *config))
            positions = (*maps, *pointers[index], -2, -2, index - len(calls) - 2, -1)
            launches.append((param_buffer, _make_getter(*positions)))
            next_map = maps.stop
        self._offset_pointers, self._descriptors = tuple(offset_pointers), tuple(tensor_maps)
        self._launches, self._packed_scalars = tuple(launches), (*packed_scalars, 0)

    def launch_all(self, stream: int, values: list[Any]) -> None:
        for buffer, offset in self._offset_pointers:
            values.append(values[buffer] + offset)
        for serial, address_index, extents, metadata in self._descriptors:
            key = serial + values[address_index]
            if (encoded := _maps.get(key)) is None:
                self._launches[0][0].launch_functions  # noqa: B018 (Binds a CUDA context.)
                if len(_maps) >= _MAX_TENSOR_MAPS:
                    _maps.clear()
                encoded = _maps[key] = launch_params.encode_tensor_map(
                    values[address_index], extents, metadata
                )
            values.append(encoded)
        values += self._packed_scalars
        values.append(stream)
        for param_buffer, select_arguments in self._launches:
            fill, launch = param_buffer.launch_functions
            fill(*select_arguments(values))
            if code := launch():
                raise launch_params.make_cuda_error(code)


def can_pack(call: KernelCall) -> bool:
    if call.kernel not in _param_buffers:
        device = triton.runtime.driver.active.get_current_device()
        _param_buffers[call.kernel] = (
            launch_params.KernelParamBuffer(call, device)
            if launch_params.is_supported(call)
            else None
        )
    return _param_buffers[call.kernel] is not None
