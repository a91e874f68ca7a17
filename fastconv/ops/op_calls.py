"""The `Program` behind a call of any of our custom ops, and the FLOP count that follows from it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry, register_flop_formula

from ..problem import get_output_shape
from ..stages.program import Program, from_text
from . import aten, fused  # noqa: F401 (`fused` registers the ops.)
from .conv_ops import to_backward_program, to_forward_program

_ops = torch.ops.fastconv


def to_program(op: Any, args: Sequence[Any]) -> tuple[Program, tuple[Any, ...]] | None:
    """The program and its tensors. None unless `op`, an overload or a packet, runs a program."""
    packet = getattr(op, "overloadpacket", op)
    if packet is _ops.fused or packet is _ops.fused_:
        return from_text(args[-1]), tuple(tensor for tensors in args[:-1] for tensor in tensors)
    if packet is not _ops.conv2d and packet is not _ops.conv2d_backward:
        return None
    if isinstance(args[4], str):  # The `compiled` overload.
        return from_text(args[4]), tuple(args[:4])
    return (to_forward_program if packet is _ops.conv2d else to_backward_program)(*args)


def _count_flops(packet: Any, *args: Any, out_val: Any) -> int:
    """Of the convolution alone, by PyTorch's formulas, so that a model's count does not change."""
    program, tensors = to_program(packet, args)  # type: ignore[misc]
    if program.kind not in ("forward", "backward"):
        return 0
    (input, weight), params = tensors[:2], aten.get_aten_params(program.params)
    if program.kind == "forward":
        shape = torch.Size(get_output_shape(input.shape, weight.shape, program.params))
        return flop_registry[torch.ops.aten.convolution](
            input, weight, None, *params, out_val=shape
        )
    return flop_registry[torch.ops.aten.convolution_backward](
        tensors[2], input, weight, None, *params, program.needs, out_val=(input, weight, None)
    )


for _packet in (_ops.conv2d, _ops.conv2d_backward, _ops.fused, _ops.fused_):
    register_flop_formula(_packet, get_raw=True)(functools.partial(_count_flops, _packet))
