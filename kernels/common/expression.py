"""Evaluates an expression stage. `fastconv.stages.expression` defines the instructions.

The loop over instructions is unrolled at compile time, so only their arithmetic reaches the kernel.
Registers keep the shapes of their operands: arithmetic on vectors is not repeated for each pixel.
"""

import math

import triton
import triton.language as tl

from .activations import compute_expm1, compute_sigmoid, compute_tanh
from .ptx import approximate_sine, multiply_add

_TWO_PI = tl.constexpr(2 * math.pi)


@triton.jit
def evaluate(registers, OP: tl.constexpr, channel_mask, FAST_MATH: tl.constexpr):
    """The new `value`, the new `aux`, and a tuple that has `value` and then each summed term.

    `registers` starts as (value, aux, four operands). `OP.code` has the instructions.
    """
    value, aux = registers[0], registers[1]
    terms = (value,)
    for i in tl.static_range(_count_instructions(OP)):
        a = registers[_get_register(OP, i, 0)]
        if _get_opcode(OP, i) == "value":
            value = tl.broadcast_to(a, value.shape)
        elif _get_opcode(OP, i) == "aux":
            aux = tl.broadcast_to(a, value.shape)
        elif _get_opcode(OP, i) == "total":
            terms += (tl.broadcast_to(a, value.shape),)
        elif _get_opcode(OP, i) == "const":
            registers += (tl.full((1, 1), _get_constant(OP, i), value.dtype),)
        elif _get_opcode(OP, i) == "channel_sum":  # The tile is [all channels, pixels].
            registers += (tl.sum(tl.where(channel_mask, a, 0.0), 0)[None, :],)
        else:
            b, c = registers[_get_register(OP, i, 1)], registers[_get_register(OP, i, 2)]
            registers += (_apply(a, b, c, _get_opcode(OP, i), FAST_MATH),)
    return value, aux, terms


@triton.jit
def _apply(a, b, c, OPCODE: tl.constexpr, FAST_MATH: tl.constexpr):
    if OPCODE == "add":
        result = a + b
    elif OPCODE == "sub":
        result = a - b
    elif OPCODE == "mul":
        result = a * b
    elif OPCODE == "div" and FAST_MATH and b.numel < a.numel:  # Divide once for each `b`.
        result = a * (1 / b)
    elif OPCODE == "div":
        result = a / b
    elif OPCODE == "maximum":
        result = tl.maximum(a, b, tl.PropagateNan.ALL)
    elif OPCODE == "minimum":
        result = tl.minimum(a, b, tl.PropagateNan.ALL)
    elif OPCODE == "lt":
        result = (a < b).to(a.dtype)
    elif OPCODE == "le":
        result = (a <= b).to(a.dtype)
    elif OPCODE == "eq":
        result = (a == b).to(a.dtype)
    elif OPCODE == "where":
        result = tl.where(a == 0, c, b)
    elif OPCODE == "abs":
        result = tl.abs(a)
    elif OPCODE == "floor":
        result = tl.floor(a)
    elif OPCODE == "sqrt":
        result = tl.sqrt(a)
    elif OPCODE == "rsqrt":
        result = tl.rsqrt(a)
    elif OPCODE == "exp":
        result = tl.exp(a)
    elif OPCODE == "expm1":
        result = compute_expm1(a, FAST_MATH)
    elif OPCODE == "log":
        result = tl.log(a)
    elif OPCODE == "log1p":  # The quotient corrects for the rounding of `shifted`.
        shifted = 1 + a
        result = tl.where(a > 1e9, 1.0, a / (shifted - 1)) * tl.log(shifted)
        result = tl.where(shifted == 1, a, result)
    elif OPCODE == "sin":
        result = _compute_sine(a, False, FAST_MATH)
    elif OPCODE == "cos":
        result = _compute_sine(a, True, FAST_MATH)
    elif OPCODE == "tanh":
        result = compute_tanh(a, FAST_MATH)
    elif OPCODE == "sigmoid":
        result = compute_sigmoid(a, FAST_MATH)
    else:
        tl.static_assert(OPCODE == "erf")
        result = tl.erf(a)
    return result


@triton.jit
def _compute_sine(x, IS_COSINE: tl.constexpr, FAST_MATH: tl.constexpr):
    """The error is within the format's up to 1e9, or with FAST_MATH about 1e-6 up to 1e7.

    ``tl.sin`` has a branch for larger arguments, with which an fp32 epilogue has four times as many
    instructions and needs local memory.
    """
    if x.dtype == tl.float64:
        result = tl.cos(x) if IS_COSINE else tl.sin(x)
    elif FAST_MATH:
        turns = tl.floor(x * (1 / _TWO_PI) + 0.5)
        # 2 pi is the sum of two fp32 numbers.
        angle = multiply_add(turns, 1.7484556e-07, multiply_add(turns, -6.2831854820251465, x))
        result = approximate_sine(angle, IS_COSINE)
    else:
        turns = x.to(tl.float64) * tl.full((1, 1), 1 / _TWO_PI, tl.float64)
        if IS_COSINE:
            turns += 0.25
        turns -= tl.floor(turns + 0.5)
        turns = tl.where(tl.abs(turns) > 0.25, tl.where(turns > 0, 0.5, -0.5) - turns, turns)
        angle = turns.to(tl.float32) * _TWO_PI
        square, series = angle * angle, tl.full(x.shape, 1.0, tl.float32)
        for n in tl.static_range(12, 0, -2):  # The Taylor series to degree 13.
            series = 1 - series * (square * (1 / (n * (n + 1))))
        result = angle * series
    return result


@triton.constexpr_function
def _get_code(op):
    return getattr(op.code, "value", op.code)  # The compiler wraps each field in a constexpr.


@triton.constexpr_function
def _count_instructions(op):
    return len(_get_code(op))


@triton.constexpr_function
def _get_opcode(op, index):
    return _get_code(op)[index][0]


@triton.constexpr_function
def _get_constant(op, index):
    return _get_code(op)[index][1]


@triton.constexpr_function
def _get_register(op, index, position):
    """The register of an instruction's argument, or 0 if it has no such argument."""
    opcode, *arguments = _get_code(op)[index]
    return arguments[position] if opcode != "const" and position < len(arguments) else 0
