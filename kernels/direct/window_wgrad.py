"""Direct convolution for the weight gradient.

Each thread keeps an accumulator for each tap while it loops over output blocks. The threads of a
channel are then added up, and `reduce` adds the programs.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.constant import Constant
from ..common.geometry import (
    Axis,
    DepthSizes,
    Dims,
    FilterDims,
    div_mod,
    get_accumulator_type,
    get_program_index,
    unravel,
)
from ..common.phases import find_in_bounds_frames
from ..tail import signal_tail, start_program
from .window import Stencil, accumulate_taps, get_origin, load_window, store_taps


class WindowWgradTile(Constant):
    threads: int
    #: Neighbouring threads that have different channels, and the channels of each.
    lanes: int
    channels: int
    h: Stencil
    w: Stencil
    #: How the output gradient is read: a 1x1 filter on the same blocks.
    dy_h: Stencil
    dy_w: Stencil
    #: None in 2-D. A program has one depth tap, and takes the frames for which it is in bounds.
    d: Axis | None


class WindowWgradParams(NamedTuple):
    #: The loop count of one program. In a step, each thread takes one block.
    steps: int
    #: Of one frame.
    block_counts: Dims
    out_channels: int
    x_size: Dims
    x_strides: Dims
    dy_size: Dims
    dy_strides: Dims
    dw_strides: FilterDims
    partial_stride: int
    depth: DepthSizes | None


@triton.jit
def window_wgrad(x, dy, dw, p, T: tl.constexpr, tail, USE_PDL: tl.constexpr):
    if start_program(tail, USE_PDL):
        return
    H: tl.constexpr = T.h
    W: tl.constexpr = T.w
    WIDTH: tl.constexpr = T.lanes * T.channels
    BLOCKS: tl.constexpr = T.threads // T.lanes
    tile, rolled_s = div_mod(get_program_index(p.steps), W.axis.taps // W.taps)
    tile, rolled_r = div_mod(tile, H.axis.taps // H.taps)
    if T.d is not None:
        tile, t = div_mod(tile, T.d.taps)
        first_frame, frames, front = find_in_bounds_frames(t, p.depth, T.d)
        dw += t * H.axis.taps * p.dw_strides.h
    tile, source = div_mod(tile, p.x_size.c)
    split, channel_tile = div_mod(tile, tl.cdiv(p.dy_size.c, WIDTH))
    thread = tl.arange(0, T.threads)[:, None]
    first_c = channel_tile * WIDTH + thread % T.lanes * T.channels
    c = first_c + tl.arange(0, T.channels)[None, :]
    x += (div_mod(c, p.out_channels)[0] * p.x_size.c + source) * p.x_strides.c
    dy += c * p.dy_strides.c

    accs = (tl.zeros(c.shape, get_accumulator_type(x.dtype)),) * (H.taps * W.taps)
    steps = p.steps
    if T.d is not None:
        blocks = p.block_counts.n * frames * p.block_counts.h * p.block_counts.w
        steps = tl.minimum(steps, tl.cdiv(blocks, BLOCKS) - split * steps)
    for step in range(steps):
        block = (split * p.steps + step) * BLOCKS + thread // T.lanes
        n, block_h, block_w = unravel(block, p.block_counts.h, p.block_counts.w)
        x_frame, dy_frame = x, dy
        if T.d is not None:
            n, nth = div_mod(n, frames)
            x_frame += (front + nth * T.d.stride) * p.x_size.h * p.x_strides.h
            dy_frame += (first_frame + nth) * p.dy_size.h * p.dy_strides.h
        in_bounds = (n < p.block_counts.n) & (first_c < p.dy_size.c)
        corner = get_origin(block_h, rolled_r, H), get_origin(block_w, rolled_s, W)
        x_frame += n * p.x_strides.n
        window = load_window(x_frame, in_bounds, corner, p.x_size, p.x_strides, H, W)
        corner = block_h * H.outputs, block_w * W.outputs
        dy_frame += n * p.dy_strides.n
        grads = load_window(dy_frame, in_bounds, corner, p.dy_size, p.dy_strides, T.dy_h, T.dy_w)
        accs = accumulate_taps(accs, window, grads, H, W)

    c = channel_tile * WIDTH + tl.arange(0, WIDTH)
    group, member = div_mod(c, p.out_channels)
    ws = p.dw_strides
    dw += split * p.partial_stride + group * ws.group + member * ws.out + source * ws.source
    store_taps(dw + (rolled_r * ws.h + rolled_s * ws.w), accs, c < p.dy_size.c, p.dw_strides, W)
    signal_tail(tail)
