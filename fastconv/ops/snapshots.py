"""Copies that keep a tensor's forward values for backward.

An optimizer may update a parameter between forward and backward. Wherever eager PyTorch saves a
tensor derived from that parameter, such as autocast's cast or an activation's output, a fused
backward reads a snapshot instead of the parameter. Inductor can neither remove nor recompute this
op. `passes.weights` replaces the snapshots of a graph's convolution weights with one launch, and
`passes.saved_inputs` batches the others into one call for each dtype.

Forward must read the snapshot too, or else the partitioner may move the copy into backward.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from . import library
from .routing import select_route


def take_snapshots(*tensors: Tensor | None, dtype: torch.dtype | None = None) -> list[Any]:
    """Copy each tensor that is not None, to `dtype` if given. For a Function's forward."""
    inputs = [tensor for tensor in tensors if tensor is not None]
    if not inputs:
        return list(tensors)
    route = select_route(inputs[0], *inputs)
    if route == "torch" or torch.compiler.is_exporting():  # An export must stay differentiable.
        copies = [input.to(dtype or input.dtype, copy=True) for input in inputs]
    else:
        copies = (_copy_tensors if route == "eager" else SNAPSHOT)(inputs, dtype)
    return [None if tensor is None else copies.pop(0) for tensor in tensors]


def _allocate_copies(inputs: Sequence[Tensor], dtype: torch.dtype | None) -> list[Tensor]:
    return [torch.empty_like(input, dtype=dtype) for input in inputs]


def _copy_tensors(inputs: Sequence[Tensor], dtype: torch.dtype | None) -> list[Tensor]:
    copies = _allocate_copies(inputs, dtype)
    torch_private.foreach_copy(copies, inputs)
    return copies


SNAPSHOT = library.define_op(
    "snapshot.batched(Tensor[] inputs, ScalarType? dtype) -> Tensor[]",
    _copy_tensors,
    _allocate_copies,
)
