"""The activations and their derivatives. `fastconv.stages.activations` has the references."""

import math

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(math.log2(math.e))
_LOG2_DENSITY = tl.constexpr(-0.5 * math.log2(2 * math.pi))  # Of the normal distribution, at 0.
_GELU_SCALE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit
def activate(x, grad, slope, NAME: tl.constexpr, FAST_MATH: tl.constexpr):
    """The activation of `x`, and `grad` times its derivative. The compiler drops the unused one.

    With FAST_MATH, the result will be rounded to 16 bits, so an error of 1e-6 is negligible.
    """
    if NAME == "relu":
        y, dx = tl.maximum(x, 0.0, tl.PropagateNan.ALL), tl.where(x <= 0, 0.0, grad)
    elif NAME == "relu6":
        y, dx = _relu6(x), tl.where((x <= 0) | (x >= 6), 0.0, grad)
    elif NAME == "leaky_relu":
        y, dx = tl.where(x > 0, x, x * slope), tl.where(x > 0, grad, grad * slope)
    elif NAME == "silu":
        sigmoid = compute_sigmoid(x, FAST_MATH)
        y, dx = x * sigmoid, grad * sigmoid * (1 + x * (1 - sigmoid))
    elif NAME == "gelu":
        cdf, density = _evaluate_normal(x, FAST_MATH)
        y, dx = x * cdf, grad * (cdf + x * density)
    elif NAME == "hardswish":
        y = x * _relu6(x + 3) * (1 / 6)
        dx = tl.where(x <= -3, 0.0, tl.where(x < 3, grad * (x * (1 / 3) + 0.5), grad))
    elif NAME == "hardsigmoid":
        y, dx = _relu6(x + 3) * (1 / 6), tl.where(tl.abs(x) < 3, grad * (1 / 6), 0.0)
    elif NAME == "tanh":
        y = compute_tanh(x, FAST_MATH)
        dx = grad * (1 - y * y)
    elif NAME == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z).
        cubic = tl.minimum(0.044715 * x * x, 100.0)  # The gate is 0 or 1 long before that.
        gate = compute_sigmoid(_GELU_SCALE * x * (1 + cubic), FAST_MATH)
        y, dx = x * gate, grad * gate * (1 + _GELU_SCALE * x * (1 - gate) * (1 + 3 * cubic))
    elif NAME == "mish":  # tanh(softplus(x)) is n / (n + 2), which rounds to 1 from 20 on.
        power = tl.exp(tl.minimum(x, 20.0))
        n = power * (power + 2)
        reciprocal = 1 / (n + 2)
        gate_grad = tl.where(x < 20, 4 * power * (power + 1) * reciprocal * reciprocal, 0.0)
        y, dx = x * (n * reciprocal), grad * (n * reciprocal + x * gate_grad)
    else:
        tl.static_assert(NAME == "sigmoid")
        y = compute_sigmoid(x, FAST_MATH)
        dx = grad * y * (1 - y)
    return y, dx


@triton.jit
def _relu6(x):
    return tl.minimum(tl.maximum(x, 0.0, tl.PropagateNan.ALL), 6.0, tl.PropagateNan.ALL)


@triton.jit
def compute_sigmoid(x, FAST_MATH: tl.constexpr):
    if FAST_MATH:
        return _reciprocal(1 + tl.exp2(x * -_LOG2_E))
    else:
        return 1 / (1 + tl.exp(-x))


@triton.jit
def compute_tanh(x, FAST_MATH: tl.constexpr):
    exponent = -2 * tl.abs(x)
    expm1 = _compute_negative_expm1(exponent, tl.exp(exponent), FAST_MATH)
    magnitude = -expm1 / (2 + expm1)
    return tl.where(x < 0, -magnitude, magnitude)


@triton.jit
def compute_expm1(x, FAST_MATH: tl.constexpr):
    """``exp(x) - 1``, which would cancel near zero if it were computed as written."""
    power = tl.exp(x)
    if FAST_MATH:
        return tl.where(tl.abs(x) < 0.01, x * (1 + 0.5 * x), power - 1)
    else:  # For a positive x it is -exp(x) * expm1(-x).
        expm1 = _compute_negative_expm1(-tl.abs(x), tl.exp(-tl.abs(x)), False)
        return tl.where(x > 0, -power * expm1, expm1)


@triton.jit
def _compute_negative_expm1(x, power, FAST_MATH: tl.constexpr):
    """`compute_expm1` for ``x <= 0``, where `power` is ``exp(x)``."""
    if FAST_MATH:
        return tl.where(x > -0.01, x * (1 + 0.5 * x), power - 1)
    else:  # Kahan's method: the logarithm has the same rounding error as the difference.
        can_correct = (power > 0.25) & (power < 1)
        corrected = (power - 1) * x / tl.log(tl.where(can_correct, power, 0.5))
        return tl.where(can_correct, corrected, tl.where(power >= 1, x, power - 1))


@triton.jit
def _evaluate_normal(x, FAST_MATH: tl.constexpr):
    """The normal distribution's cumulative probability and density."""
    density = tl.exp2(x * x * (-0.5 * _LOG2_E) + _LOG2_DENSITY)
    if FAST_MATH:  # Abramowitz and Stegun, formula 26.2.17: the error is under 7.5e-8.
        t = _reciprocal(1 + 0.2316419 * tl.abs(x))
        series = (((1.330274429 * t - 1.821255978) * t + 1.781477937) * t - 0.356563782) * t
        tail = (series + 0.319381530) * t * density
        return tl.where(x > 0, 1 - tail, tail), density
    else:
        return 0.5 * (1 + tl.erf(x * 0.7071067811865476)), density


@triton.jit
def _reciprocal(x):
    """Two instructions, where a division takes seven."""
    root = tl.rsqrt(x)
    return root * root
