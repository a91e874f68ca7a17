"""A traced function as one pointwise program forward and one backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import stages
from ..ops import fused
from ..ops.snapshots import take_snapshots
from ..problem import Stage
from ..stages.expression import AUX, VALUE, list_used_inputs, parse_expression
from ..stages.spec import MAX_TOTALS
from ..stages.tracing import GRAD, Trace, UnsupportedOperatorError, format_outputs
from .post_ops import check_first_order

#: A chain has two values, so one launch can store two gradients.
_STORED_OUTPUTS = ["value", "aux"]
SUM_OF_SQUARES = stages.evaluate("mul:0,0;total:6", by_image=True)


class ExpressionPair(NamedTuple):
    forward: str
    #: Empty if no gradient needs a launch.
    backward: str = ""
    #: For each input, the index of its gradient in ``[output_grad, *results]``, or None.
    grad_indices: tuple[int | None, ...] = ()
    #: The dtype of each gradient that backward stores.
    grad_dtypes: tuple[torch.dtype, ...] = ()
    #: Whether the gradients of vectors are by image.
    by_image: bool = False

    @classmethod
    def from_trace(
        cls,
        trace: Trace,
        dtypes: Sequence[torch.dtype],
        output_dtype: torch.dtype,
        is_vector: Sequence[bool],
        by_image: bool = False,
    ) -> ExpressionPair:
        """An input that needs a gradient has the output's shape, or else `is_vector`."""
        # Each gradient's term, and its dtype unless it is a total.
        grads: list[Any] = [
            term and (term, None if vector else dtype)
            for term, dtype, vector in zip(trace.grads, dtypes, is_vector, strict=True)
        ]
        distinct = [grad for grad in dict.fromkeys(grads) if grad and grad != (GRAD, output_dtype)]
        totals = [grad for grad in distinct if grad[1] is None]
        # The first input's gradient is stored last, so that other stages can follow it.
        stores = [grad for grad in reversed(distinct) if grad[1]]
        if len(totals) > MAX_TOTALS or len(stores) > len(_STORED_OUTPUTS):
            raise UnsupportedOperatorError("too many of its inputs need a gradient")
        opcodes = ["total"] * len(totals) + _STORED_OUTPUTS[: len(stores)]
        outputs = [(op, term) for op, (term, _) in zip(opcodes, totals + stores, strict=True)]
        indices = {grad: index for index, grad in enumerate(totals + stores, 1)}
        return cls(
            format_outputs([("value", trace.output)]),
            format_outputs(outputs, is_backward=True) if outputs else "",
            tuple(grad and indices.get(grad, 0) for grad in grads),
            tuple(dtype for _, dtype in stores),
            by_image,
        )

    def list_saved_inputs(self) -> list[int]:
        """The indices of the inputs that backward reads."""
        registers = list_used_inputs(parse_expression(self.backward)) if self.backward else ()
        return sorted(register - AUX for register in registers if register >= AUX)


def apply_expression(
    inputs: Sequence[Tensor], pair_fields: Any, dtype: torch.dtype, snapshots: Sequence[int] = ()
) -> Tensor:
    """The traced function of `inputs`, in `dtype` and channels_last.

    The other inputs have the rank of the first, and broadcast to it. `pair_fields` is an
    `ExpressionPair`. `snapshots` are the indices of the inputs that may change before backward.
    """
    return _ExpressionFunction.apply((ExpressionPair(*pair_fields), dtype, snapshots), *inputs)


def make_forward_stages(text: str, operands: Sequence[Any], dtype: torch.dtype) -> list[Stage]:
    return [*_make_expression(text, operands), stages.store(dtype)]


def _make_expression(text: str, operands: Sequence[Any], by_image: bool = False) -> list[Stage]:
    """No stage for a cast, so that it can join more chains."""
    return [] if text == f"value:{VALUE}" else [stages.evaluate(text, operands, by_image)]


def compute_plane_norm(input: Tensor, dtype: torch.dtype) -> Tensor:
    """The 2-norm of each channel of each image, with the rank of `input`."""
    return _PlaneNormFunction.apply(input).to(dtype)


class _PlaneNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        (squares,) = fused.run_pointwise(input, [SUM_OF_SQUARES])
        norm = finish_plane_norm(squares, input.ndim, squares.dtype)
        ctx.save_for_backward(input, norm)
        return norm

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        check_first_order()
        input, norm = ctx.saved_tensors
        scale = torch.where(norm == 0, 0, grad / norm)
        return fused.run_pointwise(input, [stages.mul(scale), stages.store()])[0]


def finish_plane_norm(squares: Tensor, rank: int, dtype: torch.dtype) -> Tensor:
    """From the result of `SUM_OF_SQUARES`."""
    return squares[(..., *[None] * (rank - 2))].sqrt().to(dtype)


class _ExpressionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, static: Any, *tensors: Tensor) -> Tensor:
        ctx.pair, dtype, snapshots = static
        inputs, saved = list(tensors), ctx.pair.list_saved_inputs()
        copies = take_snapshots(*(inputs[index] for index in snapshots))
        for index, copy in zip(snapshots, copies, strict=True):
            inputs[index] = copy
        ctx.save_for_backward(*(input if i in saved else None for i, input in enumerate(inputs)))
        chain = make_forward_stages(ctx.pair.forward, inputs[1:], dtype)
        return fused.run_pointwise(inputs[0], chain)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        check_first_order()
        pair, (first, *operands), results = ctx.pair, ctx.saved_tensors, []
        if pair.backward:
            chain = [] if first is None else [stages.load_aux(first)]
            chain += _make_expression(pair.backward, operands, pair.by_image)
            for index, dtype in enumerate(pair.grad_dtypes):
                chain += [stages.evaluate(f"value:{AUX}")] * index + [stages.store(dtype)]
            results = fused.run_pointwise(grad, chain)
        # Autograd sums a total over the dimensions along which its input was broadcast.
        spatial = (None,) * (grad.ndim - 2)
        grads = [grad, *(r[(..., *spatial)] if r.ndim < 3 else r for r in results)]
        grads = [g[None] if g.ndim < grad.ndim else g for g in grads]
        input_grads = []
        for position, index in enumerate(pair.grad_indices):
            is_total = index and index < len(grads) - len(pair.grad_dtypes)
            if is_total and index in pair.grad_indices[:position]:
                # Views of one total would become the `grad` of two parameters, in shared memory.
                grads[index] = grads[index].clone()
            input_grads.append(None if index is None else grads[index])
        return None, *input_grads
