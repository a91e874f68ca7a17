"""Implicit GEMM for fprop and, on a mirrored `Axis`, for dgrad.

The kernel is composed of a tile `scheduler`, operand `loaders`, a `mainloop` and an `epilogue`.

M is output channels, N is positions of the filter's window, and K is (source channel, tap). A
position yields one output pixel, or a block of them if an axis has phases or is folded:

- Each phase is a small convolution of its own, with the taps that reach it.
- A folded axis has the block's pixels along M, beside the channels. Its weights are transformed
  to match, so that only the epilogue can tell it from a strided convolution.
- On a clipped axis each output is a phase, with only the taps that read in bounds.
- Depth is always clipped: a tile lies in one output frame, and skips taps that read padding.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.constant import Constant
from ..common.geometry import Axis, DepthSizes, Dims, get_program_index
from ..tail import count_producers, signal_tail, start_program
from .boxes import Box
from .epilogue import run_epilogue
from .mainloop import run_mainloop
from .mma import MmaConfig
from .scheduler import get_extra_tile, get_work_tile
from .transforms import Fold, Unshuffle, WeightLayout, WeightTransform


class FpropTile(Constant):
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    #: Channels of one tap in a K step. If it is less than BLOCK_K, several taps share a step.
    tap_channels: int
    #: None in 2-D.
    d: Axis | None
    h: Axis
    w: Axis
    #: The axes' own phases or, for a clipped axis, its output size.
    phases_h: int
    phases_w: int
    fold: Fold
    unshuffle: Unshuffle
    #: Applied while weights are loaded. None if they need none, or were packed with it.
    transform: WeightTransform | None
    #: With `transform`: the elements of one load of weights, along M and along K.
    w_vector_m: int
    w_vector_k: int
    #: Horizontal phases that one program computes. With 2, it stores contiguous runs of NCHW.
    joined: int
    #: Whether loads need a mask: for padding, and for K steps that are only partly filled.
    is_padded: bool
    is_ragged: bool
    #: Whether a program can have no K steps, as in a phase that no tap reaches.
    may_be_empty: bool
    #: Operands are loaded by TMA in these boxes, or by pointers if None.
    box: Box | None
    #: Whether the weights' descriptor is (tap, channel, row) rather than (tap, row, channel).
    rows_last: bool
    persistent: bool
    #: With a descriptor for the output, in how many slices along N a tile is stored.
    slices: int
    #: Whether the last tile comes first.
    reverse: bool
    mma: MmaConfig
    #: Whether each tile lies within one image, as per-image statistics require.
    by_image: bool
    #: Whether every position of every tile is in bounds, so that a reduction needs no mask.
    is_full: bool
    #: A second accumulator for the next `extra.BLOCK_M` rows, which shares the loads of pixels.
    #: Triton's tensor sizes are powers of two, so a tile of 96 or 192 rows needs it.
    extra: "FpropTile | None" = None


class FpropParams(NamedTuple):
    tiles: int
    groups: int
    #: Splits of K. The partial result of each is stored as a further batch of images.
    split_k: int
    #: Output channels of a group, and the rows of M that they take with the fold.
    channels: int
    rows: int
    #: `c` is the channels of a group.
    x_size: Dims
    x_strides: Dims
    weight: WeightLayout
    #: The positions, with axes merged as in the source, and with axes merged as in the output.
    positions: Dims
    output_positions: Dims
    depth: DepthSizes | None


@triton.jit
def gemm_fprop(
    x, w, y, p, prologue, epilogue, fallback, T: tl.constexpr, tail, USE_PDL: tl.constexpr
):
    """`fallback` is empty unless the weights' transform inserts zeros.

    `y` is None, or a descriptor that replaces the last store of `epilogue`. `w` and `epilogue` are
    tuples with one item for each accumulator, since a descriptor holds its block's shape.
    """
    if start_program(tail, USE_PDL):
        return
    if T.persistent:
        for index in tl.range(tl.program_id(0), p.tiles, count_producers(tail), flatten=True):
            _run_tile(tl.cast(index, p.tiles.dtype), x, w, y, p, prologue, epilogue, fallback, T)
    else:
        _run_tile(get_program_index(p.tiles), x, w, y, p, prologue, epilogue, fallback, T)
    signal_tail(tail)


@triton.jit
def _run_tile(index, x, w, y, p, prologue, epilogue, fallback, T: tl.constexpr):
    tile = get_work_tile(index, p, T)
    extra_tile = get_extra_tile(tile, T)
    acc, extra_acc = run_mainloop(x, w, p, prologue, tile, extra_tile, 0, T)  # [BLOCK_M, BLOCK_N]
    odd_acc = run_mainloop(x, w, p, prologue, tile, extra_tile, 1, T)[0] if T.joined == 2 else acc
    run_epilogue(acc, odd_acc, y, p, epilogue[0], fallback, tile, T)
    if T.extra is not None:
        run_epilogue(extra_acc, extra_acc, y, p, epilogue[1], fallback, extra_tile, T.extra)
