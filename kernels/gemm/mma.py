"""The matrix multiply-accumulate (MMA) of the GEMM kernels, and its accumulator."""

import triton
import triton.language as tl

from ..common.constant import Constant
from ..common.geometry import get_accumulator_type


class MmaConfig(Constant):
    """How ``a @ b`` is computed.

    On Hopper, a left operand that is not the direct result of a load is passed in registers, which
    Triton may overwrite while an asynchronous MMA still reads them. So the left operand is never a
    reshaped box; and if it is rounded, so is the right one, which makes the MMA synchronous.
    """

    #: "tf32" or "ieee". It applies to fp32 only.
    precision: str = "ieee"
    #: Compute ``b.T @ a.T`` instead. Hopper's asynchronous MMA needs 64 rows or more.
    swap: bool = False
    #: Round the operand to TF32, because it was not packed, and so has not been rounded yet.
    round_a: bool = False
    round_b: bool = False


@triton.jit
def round_to_tf32(x):
    """Round to nearest. Tensor cores truncate the low 13 bits, which biases results towards 0."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x == x, ((bits + 0x1000) & -0x2000).to(tl.float32, bitcast=True), x)


@triton.jit
def make_accumulator(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, operand, MMA: tl.constexpr):
    """Zeros in the accumulator dtype of `operand`, which is a pointer or a descriptor."""
    SHAPE: tl.constexpr = (BLOCK_N, BLOCK_M) if MMA.swap else (BLOCK_M, BLOCK_N)
    return tl.zeros(SHAPE, get_accumulator_type(operand.dtype))


@triton.jit
def mma(a, b, acc, MMA: tl.constexpr):
    if MMA.round_a:
        a = round_to_tf32(a)
    if MMA.round_b:
        b = round_to_tf32(b)
    if MMA.swap:
        a, b = b.T, a.T
    return tl.dot(a, b, acc, input_precision=MMA.precision, out_dtype=acc.dtype)


@triton.jit
def unswap(acc, MMA: tl.constexpr):
    """The accumulator as [BLOCK_M, BLOCK_N]."""
    return acc.T if MMA.swap else acc
