"""Backward of a 1x1 layer and batch norm whose output before the norm was never stored.

With g the gradient after the norm, the one product ``g.T @ x`` gives the gradients of the layer's
and the norm's weights. The input's gradient is ``g @ from_g + x @ from_x + shift``.

The second product often cancels: against the first, where g follows the output, and within itself,
where input channels are correlated. So `from_x` keeps all of fp32's bits, as a sum of 16-bit parts.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.epilogue import MATRIX_PARTS
from ..common.geometry import div_mod, get_program_index, pdl_wait
from .gram import load_weight

#: `widening_mix` has few programs, so each must keep several steps of loads in flight.
_STAGES = tl.constexpr(4)


class NormArguments(NamedTuple):
    #: Views of vectors: the sum of g, the variance, and the norm's weight if it has one.
    g_sum: Any
    variance: Any
    weight: Any
    eps: Any


@triton.jit
def widening_rows(
    partials,
    split_k,
    weight,
    w_cov,
    norm,
    weight_grad,
    norm_grad,
    from_g,
    slopes,
    p,
    SPLITS: tl.constexpr,
    INPUTS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """One output channel. `partials` are those of g.T @ x.

    `slopes` is for `widening_mix`, and the output's means follow it.
    """
    pdl_wait(USE_PDL)
    m, k = get_program_index(p.inputs), tl.arange(0, INPUTS)
    in_bounds = k < p.inputs
    acc = tl.zeros((SPLITS, INPUTS), tl.float32)
    for first in range(0, split_k, SPLITS):
        split = first + tl.arange(0, SPLITS)[:, None]
        at = (split * p.outputs + m) * p.inputs + k[None, :]
        acc += tl.load(partials + at, (split < split_k) & in_bounds[None, :], 0.0)
    mu = tl.load(w_cov + p.outputs * p.inputs + k, in_bounds, 0.0)
    centered = tl.sum(acc, 0) - _load_element(norm.g_sum, m) * mu

    row = load_weight(weight, m, k, p, from_g.dtype.element_ty)
    rstd = tl.rsqrt(_load_element(norm.variance, m) + norm.eps)
    scale = rstd if norm.weight.pointer is None else rstd * _load_element(norm.weight, m)
    gamma_grad = tl.sum(centered.to(tl.float64) * row).to(tl.float32) * rstd  # It may cancel.
    slope = -rstd * gamma_grad
    grad = scale * (centered + slope * tl.load(w_cov + m * p.inputs + k, in_bounds, 0.0))
    at = weight_grad.pointer + (m * weight_grad.n + k * weight_grad.c)
    tl.store(at, grad.to(at.dtype.element_ty), in_bounds)
    tl.store(from_g + m * p.inputs + k, (scale * row).to(from_g.dtype.element_ty), in_bounds)
    tl.store(norm_grad + m, gamma_grad)
    tl.store(slopes + m, slope / p.pixels.to(tl.float32))
    tl.store(slopes + p.outputs + m, tl.sum(mu.to(tl.float64) * row).to(tl.float32))


@triton.jit
def widening_mix(
    weight,
    w_cov,
    g_sum,
    from_g,
    slopes,
    from_x,
    shift,
    p,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """``from_x = from_g.T @ diag(slopes) @ W``, and the shift.

    Both come from `from_g` as it was rounded, so that its rounding errors cancel too.
    """
    pdl_wait(USE_PDL)
    DTYPE: tl.constexpr = from_x.dtype.element_ty
    # Each tile of rows has a program for each tile of columns, and a last one for the shift.
    column_tiles = tl.cdiv(p.inputs, BLOCK)
    row_tile, column_tile = div_mod(get_program_index(p.inputs), column_tiles + 1)
    i, lane = row_tile * ROWS + tl.arange(0, ROWS), tl.arange(0, DEPTH)
    if column_tile == column_tiles:
        total = tl.zeros((ROWS, DEPTH), tl.float32)
        for first_m in tl.range(0, p.outputs, DEPTH, num_stages=_STAGES):
            m = first_m + lane
            columns, high, low = _load_scaled_columns(from_g, slopes, i, m, p)
            sums = tl.load(g_sum.pointer + m * g_sum.c, m < p.outputs, 0.0)
            means = tl.load(slopes + p.outputs + m, m < p.outputs, 0.0)
            total += columns * (sums / p.pixels.to(tl.float32))[None, :]
            total += (high.to(tl.float32) + low.to(tl.float32)) * means[None, :]
        tl.store(shift + i, -tl.sum(total, 1), i < p.inputs)
    else:
        j = column_tile * BLOCK + tl.arange(0, BLOCK)
        acc = tl.zeros((ROWS, BLOCK), tl.float32)
        for first_m in tl.range(0, p.outputs, DEPTH, num_stages=_STAGES):
            m = first_m + lane
            _, high, low = _load_scaled_columns(from_g, slopes, i, m, p)
            right = load_weight(weight, m[:, None], j[None, :], p, DTYPE).to(DTYPE)
            acc = tl.dot(high, right, tl.dot(low, right, acc))  # [i, m] @ [m, j]
        mask = (i < p.inputs)[:, None] & (j < p.inputs)[None, :]
        at = from_x + i[:, None] * (MATRIX_PARTS * p.inputs) + j[None, :]
        for index in tl.static_range(MATRIX_PARTS):
            part, acc = _split_rounded(acc, DTYPE)
            tl.store(at + index * p.inputs, part, mask)


@triton.jit
def _load_scaled_columns(from_g, slopes, i, m, p):
    """[i, m] of the transpose in fp32, and its product with the slopes as two 16-bit parts."""
    DTYPE: tl.constexpr = from_g.dtype.element_ty
    mask = (i < p.inputs)[:, None] & (m < p.outputs)[None, :]
    columns = tl.load(from_g + m[None, :] * p.inputs + i[:, None], mask, 0.0).to(tl.float32)
    high, low = _split_rounded(columns * tl.load(slopes + m, m < p.outputs, 0.0)[None, :], DTYPE)
    return columns, high, low.to(DTYPE)


@triton.jit
def _split_rounded(value, DTYPE: tl.constexpr):
    """`value` rounded to DTYPE, and the rounding error."""
    high = value.to(DTYPE)
    return high, value - high.to(value.dtype)


@triton.jit
def _load_element(vector, index):
    return tl.load(vector.pointer + index * vector.c).to(tl.float32)
