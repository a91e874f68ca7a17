"""What the strip kernels do in 3-D, where a strip runs along depth.

A thread keeps its block's position in the frame, and loads one source frame's window in each
iteration. That window serves all depth taps: it is paired with as many output frames, oldest first.
The depth axis has a stride of 1 and a dilation of 1 or -1.
"""

import triton
import triton.language as tl

from .window import accumulate_outputs, accumulate_taps


@triton.constexpr_function
def get_last_source_offset(axis):
    """From an output frame to the last source frame that it reads."""
    return axis.offset + max((axis.taps - 1) * axis.dilation, 0)


@triton.jit
def accumulate_frames(blocks, window, taps, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr):
    """Add `window` to the accumulators of each output frame. That completes the first."""
    updated = ()
    for frame in tl.static_range(D.taps):
        frame_taps = _get_slice(taps, _get_depth_tap(frame, D), H.taps * W.taps)
        updated += (accumulate_outputs(blocks[frame], window, frame_taps, H, W),)
    return updated


@triton.jit
def accumulate_depth_taps(accs, window, blocks, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr):
    """`accumulate_taps` for each depth tap. `blocks` has the rows of each frame of dy in turn."""
    updated = ()
    for tap in tl.static_range(D.taps):
        block = _get_slice(blocks, _get_depth_tap(tap, D), H.outputs)
        updated += accumulate_taps(_get_slice(accs, tap, H.taps * W.taps), window, block, H, W)
    return updated


@triton.constexpr_function
def _get_depth_tap(frame, axis):
    """The tap that pairs the window with that frame. The mapping is its own inverse."""
    return axis.taps - 1 - frame if axis.dilation > 0 else frame


@triton.jit
def _get_slice(values, INDEX: tl.constexpr, LENGTH: tl.constexpr):
    return values[INDEX * LENGTH : (INDEX + 1) * LENGTH]
