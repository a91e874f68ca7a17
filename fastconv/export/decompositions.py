"""Decompositions of fastconv's custom ops into ATen ops, for exported programs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops import conv_ops, fused
from ..ops.fused_ops import TORCH_OPERATORS, ConvForwardOp
from ..ops.layouts import get_memory_format
from ..stages.program import from_text


def decompositions() -> dict[Any, Callable[..., Any]]:
    """A table for ``ExportedProgram.run_decompositions`` that replaces fastconv's ops."""
    library = torch.ops.fastconv
    fused_ops = dict.fromkeys((library.fused.default, library.fused.exported), _decompose_fused)
    return {library.conv2d.default: decompose_conv2d, **fused_ops}


def _decompose_fused(tensors: list[Tensor], program: str) -> list[Tensor]:
    return fused.run_reference(from_text(program), tensors)


def decompose_conv2d(*args: Any) -> Tensor:
    program, tensors = conv_ops.to_forward_program(*args)
    (output,) = ConvForwardOp.run_reference(program, tensors, TORCH_OPERATORS)
    # The rest of the graph was traced with this layout, and may take views that need it.
    rank = len(program.params.stride) + 2
    return output.contiguous(memory_format=get_memory_format(rank, bool(program.channels_last)))
