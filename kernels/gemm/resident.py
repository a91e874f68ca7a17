"""1x1 layers whose weights stay in shared memory while a program loops over tiles of pixels.

Every load is inside that one loop, so Triton issues the operands of the MMA, the prologue and the
epilogue several tiles ahead. A reduction is carried through the loop and stored once.

With `dw`, the source is dy, and the program also accumulates the weight gradient of its channels,
so that dy is read once. `reduce` adds the programs' partials in a fixed order. It can run a
prologue on x too, so that the layer's input need not have been stored.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.constant import Constant
from ..common.epilogue import (
    MATRIX_PARTS,
    load_tile,
    load_vectors,
    run_chain,
    run_in_loop,
    store_loop_sums,
)
from ..common.geometry import FilterDims, div_mod, get_program_index, locate_pixel_tile
from ..tail import signal_tail, start_program
from .mma import MmaConfig, make_accumulator, mma, unswap


class ResidentTile(Constant):
    #: Output channels, source channels of one chunk, and pixels.
    BLOCK_C: int
    BLOCK_K: int
    BLOCK_P: int
    #: Chunks that cover the source's channels.
    chunk_count: int
    #: The same for the tensor of a leading "add_product" stage, which has no chunks if absent.
    ADDEND_K: int
    addend_chunk_count: int
    stages: int
    output_mma: MmaConfig
    #: None without a weight gradient.
    dw_mma: MmaConfig | None
    #: Whether no tile spans two images. Each tile then stores its own partials.
    by_image: bool
    #: Whether all tiles of a program lie in one image, so that it loads that image's vectors once
    #: and carries a reduction by image. It excludes `by_image`.
    one_image: bool
    #: Whether the last tile is full, so that no access needs a pixel mask.
    is_full: bool
    #: Whether the last tile of pixels comes first.
    reverse: bool


class ResidentParams(NamedTuple):
    #: Tiles of pixels. A program takes every `split_k`th. With `one_image`, both are of one image.
    steps: int
    split_k: int
    source_channels: int
    #: `out` runs over the output's channels, which backward are those of x.
    w_strides: FilterDims


class ResidentGradients(NamedTuple):
    """Each pointer is None if its gradient is not computed."""

    dw: Any = None
    db: Any = None
    strides: FilterDims | None = None
    partial_stride: int | None = None


@triton.jit
def resident_fprop(
    source, w, addend, p, prologue, epilogue, T: tl.constexpr, tail, USE_PDL: tl.constexpr
):
    """`addend` is the views of the tensor and the matrix of a leading "add_product" stage."""
    if start_program(tail, USE_PDL):
        return
    _run_tiles(source, None, w, None, addend, p, prologue, None, epilogue, T)
    signal_tail(tail)


@triton.jit
def gemm_dgrad_wgrad(
    dy, x, w, grads, p, prologue, x_prologue, epilogue, T: tl.constexpr, tail, USE_PDL: tl.constexpr
):
    if start_program(tail, USE_PDL):
        return
    split, c, acc, db_acc = _run_tiles(dy, x, w, grads, None, p, prologue, x_prologue, epilogue, T)
    k = tl.arange(0, T.BLOCK_K)[:, None]
    has_k = k < p.source_channels
    if grads.db is not None:
        first = has_k & (tl.arange(0, 16)[None, :] == 0) & (tl.min(c) == 0)
        pointer = grads.db + split * p.source_channels + k
        tl.store(tl.broadcast_to(pointer, first.shape), db_acc, first)
    offset = split * grads.partial_stride + c * grads.strides.out + k.T * grads.strides.source
    value = unswap(acc, T.dw_mma).to(grads.dw.dtype.element_ty)
    tl.store(grads.dw + offset, value, (c < epilogue.size.c) & has_k.T)
    signal_tail(tail)


@triton.jit
def _run_tiles(source, x, w, grads, addend, p, prologue, x_prologue, epilogue, T: tl.constexpr):
    """Returns the program's split and channels, and its accumulators of dw and db."""
    DTYPE: tl.constexpr = _get_element_type(source.pointer.dtype)
    HAS_DW: tl.constexpr = T.dw_mma is not None
    # Neighbouring programs read the same pixels, which then come from L2.
    split, c_tile = div_mod(get_program_index(p.steps), tl.cdiv(epilogue.size.c, T.BLOCK_C))
    first_c = c_tile * T.BLOCK_C
    c = first_c + tl.arange(0, T.BLOCK_C)[:, None]
    has_c = c < epilogue.size.c
    if T.one_image:
        image, first_index = div_mod(split, p.split_k)
        pixel_count = epilogue.size.h * epilogue.size.w
    else:
        image, first_index = None, split
        pixel_count = epilogue.size.n * epilogue.size.h * epilogue.size.w

    weights, source_vectors, matrices = (), (), ()  # For each chunk. Weights are [C, K].
    for chunk in tl.static_range(T.chunk_count):
        k = chunk * T.BLOCK_K + tl.arange(0, T.BLOCK_K)[:, None]
        offset = c * p.w_strides.out + k.T * p.w_strides.source
        weights += (tl.load(w + offset, has_c & (p.source_channels > k.T), 0.0).to(DTYPE),)
        source_vectors += (load_vectors(prologue, k, image),)
    for chunk in tl.static_range(T.addend_chunk_count):
        j = chunk * T.ADDEND_K + tl.arange(0, T.ADDEND_K)[None, :]
        parts = ()
        for part in tl.static_range(MATRIX_PARTS):
            offset = c * addend[1].n + (part * epilogue.size.c + j)
            parts += (tl.load(addend[1].pointer + offset, has_c & (j < epilogue.size.c), 0.0),)
        matrices += (parts,)
    output_vectors = load_vectors(epilogue, c, image)

    zero = tl.zeros((T.BLOCK_C, 1), tl.float32)
    sums, dw_acc, db_acc = (zero,) * 3, zero, tl.zeros((T.BLOCK_K, 16), tl.float32)
    if HAS_DW:
        dw_acc = make_accumulator(T.BLOCK_C, T.BLOCK_K, source.pointer, T.dw_mma)
        x_vectors = load_vectors(x_prologue, c, image)
    # The bias's gradient is an MMA with ones, so that dy can stay in shared memory.
    ones = tl.full((T.BLOCK_P, 16), 1.0, tl.float32).to(DTYPE)
    count = tl.zeros_like(split)
    for index in tl.range(first_index, p.steps, p.split_k, num_stages=T.stages):
        step = tl.cast(p.steps - 1 - index if T.reverse else index, split.dtype)
        first_pixel = step * T.BLOCK_P
        n, h, w_ = locate_pixel_tile(step, epilogue.size, T.BLOCK_P, T.by_image or T.one_image)
        if T.one_image:
            n = image
        if T.is_full:
            in_bounds = tl.full((1, T.BLOCK_P), True, tl.int1)
        elif T.by_image:
            in_bounds = n < epilogue.size.n
        else:
            in_bounds = tl.arange(0, T.BLOCK_P)[None, :] < pixel_count - first_pixel
        pixels = ((h, w_, has_c & in_bounds, (first_c, first_pixel, n)),)
        acc = make_accumulator(T.BLOCK_C, T.BLOCK_P, source.pointer, T.output_mma)
        inputs = unswap(acc, T.output_mma)
        for chunk in tl.static_range(T.chunk_count):
            k = chunk * T.BLOCK_K + tl.arange(0, T.BLOCK_K)[:, None]
            mask = (k < p.source_channels) & in_bounds
            pixel = (h, w_, mask, (chunk * T.BLOCK_K, first_pixel, n))
            tile = load_tile(source, n, k, pixel)  # [K, P]
            tile = _run_prologue(tile, prologue, n, k, pixel, source_vectors[chunk], mask)
            if HAS_DW:  # There is one chunk.
                x_tile = load_tile(x, n, c, pixels[0])  # [C, P]
                inputs = x_tile.to(tl.float32)
                x_tile = _run_prologue(x_tile, x_prologue, n, c, pixels[0], x_vectors, in_bounds)
                dw_acc = mma(x_tile, tile.T, dw_acc, T.dw_mma)  # [C, P] @ [P, K]
                if grads.db is not None:
                    db_acc = tl.dot(tile, ones, db_acc)  # [K, P] @ [P, 16]
            acc = mma(weights[chunk], tile, acc, T.output_mma)  # [C, K] @ [K, P]
        for chunk in tl.static_range(T.addend_chunk_count):
            channel = chunk * T.ADDEND_K + tl.arange(0, T.ADDEND_K)[:, None]
            addend_mask = (channel < epilogue.size.c) & in_bounds
            corner = (chunk * T.ADDEND_K, first_pixel)
            addend_tile = load_tile(addend[0], n, channel, (h, w_, addend_mask, corner))
            for part in tl.static_range(MATRIX_PARTS):
                acc = mma(matrices[chunk][part], addend_tile, acc, T.output_mma)
        values = (unswap(acc, T.output_mma),)
        if T.by_image:
            slot = (step, has_c, (in_bounds,))
            run_chain(values, epilogue, n, c, pixels, slot, vectors=output_vectors)
        else:
            state = (sums, (in_bounds,), index == first_index)
            sums = run_in_loop(values, (inputs,), epilogue, n, c, pixels, state, output_vectors)
            count += tl.minimum(pixel_count - first_pixel, T.BLOCK_P)
    if not T.by_image:
        store_loop_sums(sums, count, epilogue, c, (split, has_c), None)
    return split, c, dw_acc, db_acc


@triton.jit
def _run_prologue(tile, prologue, n, c, pixel, vectors, is_summed):
    """The result has the dtype of `tile`, and is zero outside the mask `is_summed`."""
    if prologue.length > 0:
        (value,) = run_chain((tile.to(tl.float32),), prologue, n, c, (pixel,), vectors=vectors)
        tile = tl.where(is_summed, value, 0.0).to(tile.dtype)
    return tile


@triton.constexpr_function
def _get_element_type(dtype):
    return getattr(dtype, "element_ty", dtype)
