"""Random tensors that are valid inputs of a program."""

from __future__ import annotations

import torch
from torch import Tensor

from ..problem import Buffer
from ..stages import get_spec
from ..stages.program import Program


def allocate_tensor(buffer: Buffer, device: torch.device) -> Tensor:
    """An uninitialized tensor with the strides and the alignment of `buffer`."""
    layout = buffer.layout
    offset = layout.alignment % 16 // buffer.dtype.itemsize
    memory = torch.empty(max(offset + layout.span, 0), dtype=buffer.dtype, device=device)
    return memory.as_strided(layout.shape, layout.strides, offset).detach()


def fill_tensors(program: Program, tensors: dict[str, Tensor], generator: torch.Generator) -> None:
    """`tensors` has those of `program` in order, by buffer name."""
    dtype, inner_sizes = tensors["input"].dtype, _find_matrix_operands(program, tensors)
    for name, tensor in tensors.items():
        memory = tensor.new_empty(0).set_(tensor.untyped_storage())  # `tensor` may overlap itself.
        if name in inner_sizes:
            memory.normal_(std=inner_sizes[name] ** -0.5, generator=generator)
            memory.copy_(memory.to(dtype))
        elif program.is_plain:
            memory.normal_(std=0.5 if name in ("bias", "residual") else 1, generator=generator)
        elif not tensor.is_floating_point():  # A pooling window's taps, or a count of batches.
            memory.random_(1, 4, generator=generator)
        elif tensor.ndim > 2:  # Multiples of 1/8, so that rounding flips no ReLU or max pool.
            memory.normal_(std=8, generator=generator).round_().div_(8)
        else:  # Positive, as it may be a variance. Odd multiples of 1/8 have irrational roots.
            memory.random_(2, 6, generator=generator).mul_(2).add_(1).div_(8)
    if (grad_sum := tensors.get("grad_sum")) is not None:
        grad = tensors["grad"]
        grad_sum.copy_(grad.sum((0, *range(2, grad.ndim)), dtype=grad_sum.dtype))


def _find_matrix_operands(program: Program, tensors: dict[str, Tensor]) -> dict[str, int]:
    """The tensors that are multiplied as matrices, with the length of their sums."""
    names = list(tensors)
    matrices = [names[s.operands[1]] for s in program.epilogue if get_spec(s).uses_mma]
    inner_sizes = {name: tensors[name].shape[1] for name in matrices}
    if (weight := tensors.get("weight")) is not None:
        params = program.params
        outputs = weight.shape[1] * params.groups if params.transposed else len(weight)
        inner_sizes["weight"] = max(weight.numel() // outputs, 1)
    return inner_sizes
