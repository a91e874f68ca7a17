"""The statistics of a 1x1 layer's output, from those of its input.

With the input's mean mu and covariance C, output channel m has the mean ``W[m] @ mu`` and the
variance ``W[m] @ C @ W[m]``. `gram` sums the input's products, and `project` applies the weight.

Where the weight cancels a signal that the channels share, the variance is smaller than C by the
square of that signal's size, and fp32's rounding of C would swamp it. So C has more bits than fp32.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.constant import Constant
from ..common.geometry import (
    div_mod,
    get_program_index,
    locate,
    locate_pixel_tile,
    pdl_wait,
    unravel,
)
from ..tail import signal_tail, start_program
from .merge import update_running

#: The number of pixels from which each channel's mean and magnitude are estimated.
_SAMPLES = tl.constexpr(32)
#: Adding and subtracting `v * _ROUNDER` in fp32 rounds to multiples of about `v / 1000`.
_ROUNDER = tl.constexpr(2.0**14)


class GramTile(Constant):
    channels: int
    pixels: int
    #: Whether one tile has all channels, so that both operands are the same.
    whole: bool


class MatrixSizes(NamedTuple):
    """Sizes of a 1x1 layer, whose weight is [outputs, inputs]."""

    outputs: int
    inputs: int
    pixels: int


@triton.jit
def gram(x, size, step_count, partials, pivots, T: tl.constexpr, tail, USE_PDL: tl.constexpr):
    """Per split, [channels + 1, channels]: the Gram matrix of x - pivot, then its column sums.

    Tensor cores accumulate in fp32. So each value is split into a coarse part, a small integer
    multiple of its channel's unit, and a fine remainder. The coarse products add up exactly, and
    the sum of the others is small enough for its rounding error to be negligible.
    """
    if start_program(tail, USE_PDL):
        return
    tiles = tl.cdiv(size.c, T.channels)
    split, i, j = unravel(get_program_index(size.n), tiles, tiles)
    row = i * T.channels + tl.arange(0, T.channels)
    column = j * T.channels + tl.arange(0, T.channels)
    quantization = _choose_quantization(x, size, column, step_count * T.pixels)
    row_quantization = (
        quantization if T.whole else _choose_quantization(x, size, row, step_count * T.pixels)
    )

    exact = tl.zeros((T.channels, T.channels), tl.float32)
    rest = exact
    sums = tl.zeros((T.channels, T.pixels), tl.float32)
    for k in range(tl.maximum(step_count, 1)):
        at = locate_pixel_tile(split * step_count + k, size, T.pixels, False)
        b, b_coarse, b_fine = _load_split(x, size, column, at, quantization)
        sums += b
        if T.whole:
            a, a_coarse, a_fine = b, b_coarse, b_fine
        else:
            a, a_coarse, a_fine = _load_split(x, size, row, at, row_quantization)
        exact = tl.dot(a_coarse, b_coarse.T, exact)  # [channels, pixels] @ [pixels, channels]
        rest = tl.dot(a_fine, b_coarse.T, rest)
        rest = tl.dot(a.to(b_fine.dtype), b_fine.T, rest)

    partials += split * (size.c + 1) * size.c
    in_bounds = column < size.c
    mask = (row < size.c)[:, None] & in_bounds[None, :]
    products = exact.to(tl.float64) + rest.to(tl.float64)
    tl.store(partials + row[:, None] * size.c + column[None, :], products, mask)
    tl.store(
        partials + size.c * size.c + column, tl.sum(sums.to(tl.float64), 1), in_bounds & (i == 0)
    )
    tl.store(pivots + column, quantization[0], in_bounds & (i == 0) & (split == 0))
    signal_tail(tail)


@triton.jit
def _choose_quantization(x, size, c, terms):
    """Each channel's pivot, and the number whose last bit is its unit.

    The pivot is near the mean if that is over 32 deviations, and zero otherwise. Either way it is
    subtracted without rounding, from all values within a factor of 2 of it.

    In units, the squares of that many `terms` sum to about 2**20. fp32 is exact up to 2**24, which
    leaves room for a low estimate. Past that, the sums round as any in fp32 do.
    """
    pixels = size.n * size.h * size.w
    # An odd stride is unlikely to be a multiple of H*W, which would sample one (h, w) per image.
    sample = tl.arange(0, _SAMPLES)[None, :] * (pixels // (_SAMPLES + 1) | 1)
    n, h, w = unravel(div_mod(sample, pixels)[1], size.h, size.w)
    stored = tl.load(x.pointer + locate(x, n, c[:, None], h, w), c[:, None] < size.c, 0.0)
    values = stored.to(tl.float32)
    mean = tl.sum(values, 1) * (1 / _SAMPLES)
    needs_pivot = mean * mean > _compute_mean_square(values, mean) * 32**2
    pivot = tl.where(needs_pivot, mean, 0.0).to(stored.dtype).to(tl.float32)
    rounder = tl.sqrt(_compute_mean_square(values, pivot) * terms) * _ROUNDER
    # The cast keeps the compiler from fusing this product into the sums that must round.
    return pivot, rounder.to(stored.dtype).to(tl.float32)


@triton.jit
def _compute_mean_square(samples, center):
    centered = samples - center[:, None]
    return tl.sum(centered * centered, 1) * (1 / _SAMPLES)


@triton.jit
def _load_split(x, size, c, at, quantization):
    """x - pivot in fp32, then its coarse and fine parts in the dtype of x."""
    n, h, w = at
    pivot, rounder = quantization[0][:, None], quantization[1][:, None]
    mask = (c[:, None] < size.c) & (n < size.n)
    stored = tl.load(x.pointer + locate(x, n, c[:, None], h, w), mask, 0.0)
    values = tl.where(mask, stored.to(tl.float32) - pivot, 0.0)
    coarse = ((values + rounder) - rounder).to(stored.dtype)
    return values, coarse, (values - coarse.to(tl.float32)).to(stored.dtype)


@triton.jit
def project(
    gram,
    pivots,
    weight,
    mean,
    variance,
    rounded,
    w_cov,
    running,
    p,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Also stores the weight in the input's dtype, and W @ C with mu as a last row."""
    pdl_wait(USE_PDL)
    m = get_program_index(p.inputs) * ROWS + tl.arange(0, ROWS)
    DTYPE: tl.constexpr = rounded.dtype.element_ty
    per_pixel, lane = 1 / p.pixels.to(tl.float64), tl.arange(0, BLOCK)
    # The output's mean, and the part of it that remains after subtracting the pivots.
    center = tl.zeros((ROWS,), tl.float64)
    drift = center
    for first_k in range(0, p.inputs, BLOCK):
        k = first_k + lane
        offset = tl.load(gram + p.inputs * p.inputs + k, k < p.inputs, 0.0) * per_pixel
        mu = tl.load(pivots + k, k < p.inputs, 0.0) + offset
        rows = load_weight(weight, m[:, None], k[None, :], p, DTYPE)
        center += tl.sum(rows * mu[None, :], 1)
        drift += tl.sum(rows * offset[None, :], 1)
        tl.store(w_cov + p.outputs * p.inputs + k, mu, (k < p.inputs) & (tl.program_id(0) == 0))

    variances = tl.zeros((ROWS,), tl.float64)
    for first_j in range(0, p.inputs, BLOCK):
        j = first_j + lane
        acc = tl.zeros((ROWS, BLOCK), tl.float64)
        for first_k in range(0, p.inputs, BLOCK):
            k = first_k + lane
            inside = (k < p.inputs)[:, None] & (j < p.inputs)[None, :]
            products = tl.load(gram + k[:, None] * p.inputs + j[None, :], inside, 0.0)
            rows = load_weight(weight, m[:, None], k[None, :], p, DTYPE).to(tl.float64)
            # An identity. Triton 3.6 and 3.8 choose an MMA operand's layout from the narrowest load
            # that reaches it elementwise, and abort on a 16-bit one for fp64. A reduction hides it.
            rows = tl.sum(rows[:, :, None], 2)
            acc = tl.dot(rows, products, acc, out_dtype=tl.float64)  # [m, k] @ [k, j]
        sums = tl.load(gram + p.inputs * p.inputs + j, j < p.inputs, 0.0)
        acc = (acc - drift[:, None] * sums[None, :]) * per_pixel
        rows = load_weight(weight, m[:, None], j[None, :], p, DTYPE)
        variances += tl.sum(rows * acc, 1)
        at = m[:, None] * p.inputs + j[None, :]
        mask = (m < p.outputs)[:, None] & (j < p.inputs)[None, :]
        tl.store(rounded + at, rows.to(DTYPE), mask)
        tl.store(w_cov + at, acc, mask)

    moments = center.to(tl.float32), tl.maximum(variances.to(tl.float32), 0.0, tl.PropagateNan.ALL)
    tl.store(mean + m, moments[0], m < p.outputs)
    tl.store(variance + m, moments[1], m < p.outputs)
    if running.mean is not None:
        update_running(
            running, tl.program_id(0), m, m < p.outputs, *moments, p.pixels.to(tl.float32)
        )


@triton.jit
def load_weight(weight, m, k, p, DTYPE: tl.constexpr):
    """In fp32, after rounding to DTYPE."""
    at = weight.pointer + (m * weight.n + k * weight.c)
    return tl.load(at, (m < p.outputs) & (k < p.inputs), 0.0).to(DTYPE).to(tl.float32)
