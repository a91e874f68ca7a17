"""Copies operands into the layouts that the other kernels read, two of them in one launch."""

from typing import NamedTuple

import triton
import triton.language as tl

from .common.constant import Constant
from .common.epilogue import run_chain
from .common.geometry import (
    Dims,
    add_scattered,
    div_mod,
    get_accumulator_type,
    get_program_index,
    locate,
    pdl_wait,
    unravel,
)
from .gemm.mma import round_to_tf32
from .gemm.transforms import WeightLayout, WeightTransform, locate_weight


class TensorTile(Constant):
    channels: int
    pixels: int
    tf32: bool


class TensorJob(NamedTuple):
    """Copy a 4-D tensor, filling the channels it gains with zeros."""

    #: Tiles of pixels that a program takes.
    repeat: int
    size: Dims
    source_strides: Dims
    target_strides: Dims | None
    target_channels: int
    #: A group's channels before and after, where each group is padded.
    widths: tuple[int, int] | None


class WeightTile(Constant):
    lines: int
    channels: int
    #: Of the copy.
    taps_h: int
    taps_w: int
    transform: WeightTransform
    tf32: bool


class WeightJob(NamedTuple):
    """Write a weight as (group, row, tap, channel)."""

    lines: int
    rows: int
    width: int
    layout: WeightLayout


@triton.jit
def pack(
    tensor,
    prologue,
    packed_tensor,
    sums,
    weight,
    packed_weight,
    weight_tiles,
    tensor_job,
    weight_job,
    TENSOR: tl.constexpr,
    WEIGHT: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    pdl_wait(USE_PDL)
    tile = get_program_index(weight_tiles)
    if weight is not None:
        if tile < weight_tiles:
            _pack_weight(tile, weight, packed_weight, weight_job, WEIGHT)
    if tensor is not None:
        if tile >= weight_tiles:
            _pack_tensor(
                tile - weight_tiles, tensor, prologue, packed_tensor, sums, tensor_job, TENSOR
            )


@triton.jit
def _pack_tensor(tile, source, prologue, target, sums, job, T: tl.constexpr):
    """Runs `prologue` on the way, if there is one. With `sums`, adds up each channel's pixels."""
    split, channel_tile = div_mod(tile, tl.cdiv(job.target_channels, T.channels))
    slot = channel_tile * T.channels + tl.arange(0, T.channels)[:, None]
    c, in_bounds = slot, slot < job.size.c
    if job.widths is not None:
        group, c = div_mod(slot, job.widths[1])
        in_bounds = (c < job.widths[0]) & (slot < job.target_channels)
        c += group * job.widths[0]

    total = tl.zeros((T.channels, T.pixels), get_accumulator_type(source.dtype))
    for k in range(job.repeat):
        pixel = (split * job.repeat + k) * T.pixels + tl.arange(0, T.pixels)[None, :]
        n, h, w = unravel(pixel, job.size.h, job.size.w)
        mask = in_bounds & (n < job.size.n)
        value = tl.load(source + locate(job.source_strides, n, c, h, w), mask, 0.0)  # [C, pixels]
        if prologue.length > 0:
            (result,) = run_chain((value.to(total.dtype),), prologue, n, c, ((h, w, mask),))
            value = tl.where(mask, result, 0.0).to(value.dtype)
        if sums is not None:
            total += value.to(total.dtype)
        if target is not None:
            if T.tf32:
                value = round_to_tf32(value)
            mask = (slot < job.target_channels) & (n < job.size.n)
            tl.store(target + locate(job.target_strides, n, slot, h, w), value, mask)
    if sums is not None:
        tl.store(sums + split * job.size.c + c, tl.sum(total, 1, keep_dims=True), in_bounds)


@triton.jit
def _pack_weight(tile, source, target, job, T: tl.constexpr):
    line_tile, channel_tile = div_mod(tile, tl.cdiv(job.width, T.channels))
    slot = channel_tile * T.channels + tl.arange(0, T.channels)[:, None]
    line = line_tile * T.lines + tl.arange(0, T.lines)[None, :]
    row, r, s = unravel(line, T.taps_h, T.taps_w)
    group, row = div_mod(row, job.rows)
    in_bounds = line < job.lines
    by_line, by_slot, mask = locate_weight(
        group, row, r, s, slot, in_bounds, job.layout, T.transform
    )
    value = tl.load(source + add_scattered(by_line, by_slot), mask, 0.0).to(target.dtype.element_ty)
    if T.tf32:
        value = round_to_tf32(value)
    tl.store(target + line * job.width + slot, value, in_bounds & (slot < job.width))
