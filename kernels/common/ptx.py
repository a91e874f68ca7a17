"""Instructions that Triton does not select by itself.

The interpreter cannot run PTX. It calls the function that `PORTABLE` has for each of these.
"""

import triton
import triton.language as tl


@triton.jit
def narrow(value, DTYPE: tl.constexpr):
    """``value.to(DTYPE)``, with one instruction for two fp32 values.

    Where a rounded value is read again, Triton converts it alone, and then needs more to pack it.
    """
    if value.dtype == tl.float32 and tl.bfloat16 == DTYPE:
        return tl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [value], tl.bfloat16, is_pure=True, pack=2
        )
    elif value.dtype == tl.float32 and tl.float16 == DTYPE:
        return tl.inline_asm_elementwise(
            "cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [value], tl.float16, is_pure=True, pack=2
        )
    else:
        return value.to(DTYPE)


@triton.jit
def _convert(value, DTYPE: tl.constexpr):
    return value.to(DTYPE)


@triton.jit
def widen(value, DTYPE: tl.constexpr):
    """``value.to(DTYPE)`` for values that were loaded in pairs, with one instruction for each.

    Triton takes two for the upper half of a pair of bf16 values.
    """
    if value.dtype == tl.bfloat16 and tl.float32 == DTYPE:
        return tl.inline_asm_elementwise(
            "{ .reg .b32 p; mov.b32 p, $2; shl.b32 $0, p, 16; and.b32 $1, p, 0xffff0000; }",
            "=r,=r,r",
            [value],
            tl.float32,
            is_pure=True,
            pack=2,
        )
    else:
        return value.to(DTYPE)


@triton.jit
def fence_gpu():
    """Orders this thread's earlier and later memory accesses, as seen by the whole device."""
    tl.inline_asm_elementwise("fence.acq_rel.gpu; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def _do_nothing():
    pass


@triton.jit
def approximate_sine(x, IS_COSINE: tl.constexpr):
    """For fp32 values from -pi to pi, with an absolute error of about 1e-6."""
    ASM: tl.constexpr = "cos.approx.f32 $0, $1;" if IS_COSINE else "sin.approx.f32 $0, $1;"
    return tl.inline_asm_elementwise(ASM, "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def _compute_sine(x, IS_COSINE: tl.constexpr):
    return tl.cos(x) if IS_COSINE else tl.sin(x)


@triton.jit
def multiply_add(a, FACTOR: tl.constexpr, c):
    """``a * FACTOR + c`` in fp32, with one rounding. The interpreter's ``tl.fma`` has two."""
    return tl.fma(a, tl.full(a.shape, FACTOR, a.dtype), c)


@triton.jit
def _multiply_add_in_fp64(a, FACTOR: tl.constexpr, c):
    return (a.to(tl.float64) * tl.full(a.shape, FACTOR, a.dtype).to(tl.float64) + c).to(a.dtype)


PORTABLE = {
    approximate_sine.fn: _compute_sine.fn,
    fence_gpu.fn: _do_nothing.fn,
    multiply_add.fn: _multiply_add_in_fp64.fn,
    narrow.fn: _convert.fn,
    widen.fn: _convert.fn,
}
