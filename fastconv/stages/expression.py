"""The stage that evaluates any straight-line program of primitives on each element.

The program is text, such as ``mul:0,2;sin:6;value:7`` for ``value = sin(value * operands[0])``. It
is data: `parse_expression` accepts only the instructions below, and nothing evaluates it as code.

Registers 0 and 1 hold `value` and `aux`, and 2 to 5 the operands. Each instruction but an output
defines the next register. All are floating-point, and a comparison gives 0 or 1.

================= ======================================================================
``const:number``  A constant
``name:a,b``      One of `PRIMITIVES`, of those registers
``value:a``       Output: the new `value`
``aux:a``         Output: the new `aux`
``total:a``       Output: a result of the stage, which is the sum of `a` over all pixels
================= ======================================================================

An exported program appends ``|`` and a backward program for the gradient of each input, in which
`value` is the output's gradient and `aux` the first input. Only the reference uses those: the
derivative of the primitives differs at kinks, and is NaN where an unselected branch overflows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..problem import Stage
from .reductions import get_reduced_dims, list_vectors
from .spec import MAX_TOTALS, ChainState, define_stage

#: An opcode, and its registers or its constant.
Instruction = tuple[Any, ...]
VALUE, AUX, FIRST_OPERAND = 0, 1, 2
MAX_OPERANDS = 4
FIRST_TEMPORARY = FIRST_OPERAND + MAX_OPERANDS
#: Compile time grows with the square of a kernel's length.
MAX_INSTRUCTIONS = 128
#: With `channel_sum`, a tile has all channels of a pixel, and must fit in registers.
MAX_SUMMED_CHANNELS = 4096
OUTPUTS = ("value", "aux", "total")


class Primitive(NamedTuple):
    arity: int
    reference: Callable[..., Tensor]
    #: For each element, roughly, with 16-bit results.
    instruction_count: int = 1


PRIMITIVES = {
    "add": Primitive(2, torch.add),
    "sub": Primitive(2, torch.sub),
    "mul": Primitive(2, torch.mul),
    "div": Primitive(2, torch.div, 7),
    "maximum": Primitive(2, torch.maximum),
    "minimum": Primitive(2, torch.minimum),
    "lt": Primitive(2, torch.lt),
    "le": Primitive(2, torch.le),
    "eq": Primitive(2, torch.eq),
    "where": Primitive(3, lambda condition, a, b: torch.where(condition != 0, a, b)),
    "abs": Primitive(1, torch.abs),
    "floor": Primitive(1, torch.floor),
    "sqrt": Primitive(1, torch.sqrt, 2),
    "rsqrt": Primitive(1, torch.rsqrt, 2),
    "exp": Primitive(1, torch.exp, 4),
    "expm1": Primitive(1, torch.expm1, 8),
    "log": Primitive(1, torch.log, 20),
    "log1p": Primitive(1, torch.log1p, 30),
    "sin": Primitive(1, torch.sin, 6),
    "cos": Primitive(1, torch.cos, 6),
    "tanh": Primitive(1, torch.tanh, 16),
    "sigmoid": Primitive(1, torch.sigmoid, 7),
    "erf": Primitive(1, torch.erf, 25),
    "channel_sum": Primitive(1, lambda a: a.sum(1, keepdim=True), 2),
}


def evaluate(text: str, operands: Sequence[Any] = (), by_image: bool = False) -> Stage:
    """Operands broadcast to the value. The totals are by channel or, `by_image`, by both."""
    return Stage("expression", tuple(operands), group_size=int(by_image), expression=text)


def format_expression(code: Sequence[Instruction]) -> str:
    return ";".join(f"{opcode}:{','.join(map(repr, arguments))}" for opcode, *arguments in code)


@functools.lru_cache(maxsize=1024)
def parse_expression(text: str) -> tuple[Instruction, ...]:
    """The instructions before any ``|``. Raises `ValueError` unless they are valid."""
    code, register_count = [], FIRST_TEMPORARY
    for item in text.partition("|")[0].split(";"):
        opcode, _, rest = item.partition(":")
        try:
            code.append((opcode, *_parse_arguments(opcode, rest.split(","), register_count)))
        except ValueError as error:
            raise ValueError(f"invalid instruction {item!r} in an expression: {error}") from None
        register_count += opcode not in OUTPUTS
    if len(code) > MAX_INSTRUCTIONS or _count(code, "total") > MAX_TOTALS:
        raise ValueError(
            f"an expression has at most {MAX_INSTRUCTIONS} instructions and {MAX_TOTALS} totals, "
            f"but this one has {len(code)} and {_count(code, 'total')}"
        )
    return tuple(code)


def _parse_arguments(opcode: str, words: list[str], register_count: int) -> list[Any]:
    if opcode not in (*PRIMITIVES, *OUTPUTS, "const"):
        raise ValueError("the opcode is unknown")
    if len(words) != (arity := PRIMITIVES[opcode].arity if opcode in PRIMITIVES else 1):
        raise ValueError(f"expected {arity} arguments")
    if opcode == "const":
        number = float(words[0])
        # Instructions are cache keys. NaN would not equal itself, and -0.0 would equal 0.0.
        return [math.nan if math.isnan(number) else number + 0.0]
    registers = list(map(int, words))
    if not all(0 <= register < register_count for register in registers):
        raise ValueError(f"only registers 0 to {register_count - 1} are defined")
    return registers


def list_used_inputs(code: Sequence[Instruction]) -> set[int]:
    """The registers below `FIRST_TEMPORARY` that `code` reads."""
    return {r for opcode, *rest in code if opcode != "const" for r in rest if r < FIRST_TEMPORARY}


def _count(code: Sequence[Instruction], opcode: str) -> int:
    return sum(instruction[0] == opcode for instruction in code)


def _get_properties(text: str) -> dict[str, Any]:
    code = parse_expression(text)
    total_count, sums_channels = _count(code, "total"), _count(code, "channel_sum") > 0
    costs = [PRIMITIVES[opcode].instruction_count for opcode, *_ in code if opcode in PRIMITIVES]
    inputs = list_used_inputs(code)
    return {
        "list_results": functools.partial(list_vectors, total_count),
        "is_elementwise": not (total_count or sums_channels),
        "uses_aux": AUX in inputs or _count(code, "aux") > 0,
        "total_count": total_count,
        "sums_channels": sums_channels,
        "required_operands": tuple(r - FIRST_OPERAND for r in inputs if r >= FIRST_OPERAND),
        "instruction_count": sum(costs) + 2 * total_count,
    }


@define_stage("expression", broadcasts=True, get_properties=_get_properties)
def _run_expression(state: ChainState, stage: Stage, *operands: Any) -> list[Tensor]:
    if "|" in stage.expression and torch.is_grad_enabled():
        state.value = _DifferentiableExpression.apply(stage.expression, state.value, *operands)
        return []
    state.value, state.aux, terms = _interpret(stage.expression, state.value, state.aux, operands)
    return [term.sum(get_reduced_dims(stage, term)) for term in terms]


def _interpret(
    text: str, value: Tensor, aux: Tensor, operands: Sequence[Any]
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The new `value` and `aux`, and the term of each total."""
    registers: list[Any] = [value, aux, *operands, *[None] * (MAX_OPERANDS - len(operands))]
    outputs: dict[str, list[Tensor]] = {"value": [value], "aux": [aux], "total": []}
    for opcode, *arguments in parse_expression(text):
        if opcode == "const":
            registers.append(value.new_full((), arguments[0]))
            continue
        inputs = [registers[register].expand_as(value) for register in arguments]
        if opcode in OUTPUTS:
            outputs[opcode] += inputs
        else:
            registers.append(PRIMITIVES[opcode].reference(*inputs).to(value.dtype))
    return outputs["value"][-1], outputs["aux"][-1], outputs["total"]


class _DifferentiableExpression(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, text: str, value: Tensor, *operands: Tensor) -> Tensor:
        ctx.texts = text.split("|")[1:]
        ctx.save_for_backward(value, *operands)
        return _interpret(text, value, value, operands)[0].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        value, *operands = ctx.saved_tensors
        pairs = zip(ctx.texts, ctx.needs_input_grad[1:], strict=True)
        grads = [_interpret(t, grad, value, operands)[0] if need else None for t, need in pairs]
        return None, *grads
