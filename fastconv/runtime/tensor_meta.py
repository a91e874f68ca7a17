"""The metadata of a tensor that planning depends on."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..problem import VECTOR_BYTES
from ..torch_private import fakes


class TensorMeta(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    #: In elements, from an aligned address. Only the resulting alignment matters.
    offset: int
    dtype: torch.dtype

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> TensorMeta:
        """Symbolic sizes take their example values.

        Raises:
            LookupError: A size depends on tensor data.
        """
        shape, strides, (offset,) = (
            tuple(map(fakes.get_example_value, sizes))
            for sizes in (tensor.shape, tensor.stride(), [tensor.storage_offset()])
        )
        return cls(shape, strides, offset % VECTOR_BYTES, tensor.dtype)

    def to_meta_tensor(self) -> torch.Tensor:
        memory = torch.empty(0, dtype=self.dtype, device="meta")
        return memory.set_(memory.untyped_storage(), self.offset, self.shape, self.strides)
