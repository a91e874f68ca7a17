"""Each pass of a problem as one convolution from `x` to `y`.

The input gradient is a convolution on mirrored axes, and a transposed layer has the same three
passes as a plain one, with the input and the output swapped.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..kernels.common.geometry import Axis, DepthSizes, Dims, FilterDims
from ..kernels.common.nonfinite_fallback import Axes, FallbackArgs
from ..problem import PASSES, ConvParams, Pass, Problem, Shape, TensorLayout
from .axes import get_overhang, list_in_bounds_outputs
from .chain import EMPTY_CHAIN, StageChain
from .frames import expand_operands
from .views import Filter, TensorView, get_frame_size


class DepthTaps(NamedTuple):
    """Counts of depth taps."""

    total: int = 1
    #: Those that are in bounds for at least one output frame.
    used: int = 1
    #: Those that are in bounds for one output frame: the minimum, mean and maximum over frames.
    min: int = 1
    mean: float = 1
    max: int = 1


_ONE_TAP = DepthTaps()


class ConvOperands(NamedTuple):
    """For the weight gradient, `y` is read and `weight` is written.

    Those of the pass "backward" are the input gradient's, with `wgrad`.
    """

    pass_: Pass
    x: TensorView
    weight: Filter
    y: TensorView
    h: Axis
    w: Axis
    dtype: torch.dtype
    tf32: bool
    #: Whether an offset can pass 2^31, counting the padding and a packed copy.
    int64_index: bool
    #: It includes the store to `y`.
    epilogue: StageChain = EMPTY_CHAIN
    #: The chain that runs on each view of a tensor before it is read.
    prologues: tuple[tuple[TensorView, StageChain], ...] = ()
    #: The depth axis. It is None in 2-D, and where stacking the frames along h makes the pass 2-D.
    d: Axis | None = None
    #: With `d`: the frames that `x` and `y` have stacked along h.
    x_frames: int = 1
    y_frames: int = 1
    #: For the pass "backward": the `ConvOperands` of the weight gradient.
    wgrad: Any = None

    # Compare by identity, which is fast. `get_conv_operands` caches one object for each pass.
    __hash__, __eq__, __ne__ = object.__hash__, object.__eq__, object.__ne__  # type: ignore[assignment, misc]

    @property
    def prologue(self) -> StageChain:
        """The chain that runs on `x`."""
        return dict(self.prologues).get(self.x, EMPTY_CHAIN) if self.prologues else EMPTY_CHAIN

    @property
    def input(self) -> TensorView:
        """For the pass "backward": the layer's input."""
        return self.wgrad.y if self.wgrad.reads_grad else self.wgrad.x

    @property
    def input_prologue(self) -> StageChain:
        """The chain that runs on `input`. It is empty unless the pass is "backward"."""
        return dict(self.prologues).get(self.input, EMPTY_CHAIN) if self.wgrad else EMPTY_CHAIN

    @property
    def reads_grad(self) -> bool:
        """Whether `x` is the output gradient."""
        return self.x.pointer.buffer == "grad"

    @property
    def depthwise(self) -> bool:
        return self.weight.size.out == self.weight.size.source == 1

    @property
    def pointwise(self) -> bool:
        """Whether each output reads only the source pixel with the same coordinates."""
        return not self.d and self.h is self.w is Axis() and self.x.size[2:] == self.y.size[2:]

    @property
    def x_frame_size(self) -> Dims:
        return get_frame_size(self.x.size, self.x_frames)

    @property
    def y_frame_size(self) -> Dims:
        return get_frame_size(self.y.size, self.y_frames)

    @property
    def depth_sizes(self) -> DepthSizes | None:
        return DepthSizes(self.x_frames, self.y_frames, self.y_frame_size.h) if self.d else None

    @property
    def depth_taps(self) -> DepthTaps:
        return _count_depth_taps(self.d, self.x_frames, self.y_frames) if self.d else _ONE_TAP

    @property
    def frame_taps(self) -> int:
        """The taps for one depth tap."""
        return self.h.taps * self.w.taps

    @property
    def runs_in_reverse(self) -> bool:
        """Whether the pass starts at the last image, where its source's producer most likely ended.

        That part is still in the L2 cache. Pointwise passes, copies, and layers that widen the
        channels run forward, and the layers that follow those run in reverse.
        """
        return self.y.channels_last and self.y.size.c <= self.x.size.c

    @property
    def overhangs(self) -> tuple[float, float]:
        """For each axis: see `axes.get_overhang`."""
        x, y = self.x_frame_size, self.y_frame_size
        return get_overhang(self.h, y.h, x.h), get_overhang(self.w, y.w, x.w)

    @property
    def is_small(self) -> bool:
        """Whether the output is too small to fill the device with large tiles."""
        return math.prod(self.y.size) < 2**20

    @property
    def bytes(self) -> int:
        return self.x.bytes + self.weight.bytes + (self.epilogue.bytes or self.y.bytes)


@functools.lru_cache(maxsize=8)  # Choosing a configuration asks for it, and then its plan does.
def get_conv_operands(problem: Problem, pass_: Pass) -> ConvOperands:
    if pass_ == "backward":
        dgrad, wgrad = (get_conv_operands(problem, each) for each in PASSES[1:])
        return dgrad._replace(pass_=pass_, prologues=wgrad.prologues + dgrad.prologues, wgrad=wgrad)
    dtype, params = problem.dtype, problem.params
    weight_dtype = problem.get_weight_dtype(pass_)
    layout = problem.weight_grad if pass_ == "weight_grad" else problem.weight
    weight, (*depth_axes, h, w) = _get_filter_and_axes(layout, weight_dtype, params, pass_)
    input, grad = ("input", problem.input), ("grad", problem.output)
    if pass_ == "forward":
        x_operand, y_operand = input, ("output", problem.output)
    elif pass_ == "input_grad":
        x_operand, y_operand = grad, ("input_grad", problem.input_grad)
    else:
        x_operand, y_operand = (grad, input) if params.transposed else (input, grad)
    x_shape, y_shape = x_operand[1].shape, y_operand[1].shape
    x, y = TensorView.from_buffer(*x_operand, dtype), TensorView.from_buffer(*y_operand, dtype)
    depth: tuple[Any, ...] = ()
    if depth_axes and _needs_depth(depth_axes[0], h, x_shape, y_shape):
        depth = depth_axes[0], x_shape[2], y_shape[2]

    view, view_h, view_w = (x, h, w) if depth else _subsample(x, y.size, h, w)
    prologues = {}
    for source, shape in ((x, x_shape), (y, y_shape))[: 1 + (pass_ == "weight_grad")]:
        is_saved_input = pass_ == "weight_grad" and source.pointer.buffer == "input"
        if not (stages := problem.input_prologue if is_saved_input else problem.prologue):
            continue
        prologue = StageChain.from_stages(expand_operands(stages, shape), dtype)
        if source is x and view is not x:
            prologues[view] = prologue.map_views(lambda tensor: _subsample(tensor, y.size, h, w)[0])
        prologues[source] = prologue
    epilogue = EMPTY_CHAIN
    if pass_ != "weight_grad":
        epilogue = StageChain.from_stages(expand_operands(problem.epilogue, y_shape), dtype, y)
    tensors = [view, y]
    for chain in (epilogue, *prologues.values()):
        tensors += [tensor for tensor in chain.operands if tensor is not y]
    needs_int64 = _get_max_offset(tensors, weight, view_h, view_w) >= 2**31
    chains = epilogue, tuple(prologues.items())
    return ConvOperands(
        pass_, view, weight, y, view_h, view_w, dtype, problem.tf32, needs_int64, *chains, *depth
    )


def _needs_depth(d: Axis, h: Axis, x_shape: Shape, y_shape: Shape) -> bool:
    """False if there is only one frame, or if each output row reads only its own source row."""
    if (d.taps, d.offset) == (1, 0) and x_shape[2] == y_shape[2] == 1:
        return False
    return not (d is h is Axis() and x_shape[2:4] == y_shape[2:4])


@functools.lru_cache(maxsize=256)
def _count_depth_taps(d: Axis, x_frames: int, y_frames: int) -> DepthTaps:
    frames = list_in_bounds_outputs(d, y_frames, x_frames)
    by_frame = collections.Counter(itertools.chain(*frames))
    counts = [by_frame[frame] for frame in range(y_frames)]
    return DepthTaps(
        d.taps, sum(map(bool, frames)), min(counts), sum(counts) / y_frames, max(counts)
    )


def make_fallback_args(conv: ConvOperands, x: TensorView, merged: int = 1) -> FallbackArgs:
    """`x` is `conv.x`, or a copy in which each set of `merged` groups is padded."""
    size = conv.weight.size
    # Only the fallback reads them, so they do not count towards the launch's traffic.
    pixels, weight = (replace(pointer, touched=0) for pointer in (x.pointer, conv.weight.pointer))
    return FallbackArgs(
        pixels,
        weight,
        Axes(conv.h, conv.w, conv.d),
        get_frame_size(x.size, conv.x_frames, size.source),
        x.strides,
        conv.y_frame_size._replace(c=size.out),
        conv.weight.strides,
        merged,
        x.size.c * merged // size.group,
        conv.depth_sizes,
    )


def _get_max_offset(tensors: list[TensorView], weight: Filter, axis_h: Axis, axis_w: Axis) -> int:
    """A bound on the offsets of a pass."""
    halo_h = abs(axis_h.offset) + axis_h.taps * abs(axis_h.dilation)
    halo_w = abs(axis_w.offset) + axis_w.taps * abs(axis_w.dilation)
    max_offset = max(weight.pointer.span, 2 * math.prod(weight.size))
    for pointer, (n, c, h, w), strides in tensors:
        strided = pointer.span + halo_h * strides.h + halo_w * strides.w
        max_offset = max(max_offset, strided, 2 * n * c * (h + halo_h) * (w + halo_w))
    return max_offset


@functools.lru_cache(maxsize=4096)
def _get_filter_and_axes(
    layout: TensorLayout, dtype: torch.dtype, params: ConvParams, pass_: Pass
) -> tuple[Filter, tuple[Axis, ...]]:
    """The part of a pass that is the same at every size."""
    is_wgrad = pass_ == "weight_grad"
    weight = TensorView.from_buffer("weight_grad" if is_wgrad else "weight", layout, dtype)
    mirrored = not is_wgrad and params.transposed != (pass_ == "input_grad")
    (channels, *size), groups = weight.size, params.groups
    out, step = channels // groups, weight.strides.n
    strides = FilterDims(out * step * (groups > 1), step * (out > 1), *weight.strides[1:])
    grouped = Filter(weight.pointer, FilterDims(groups, out, *size), strides)
    axes = (_make_axis(taps, params, i, mirrored) for i, taps in enumerate(layout.shape[2:]))
    return grouped.transpose() if mirrored else grouped, tuple(axes)


def _make_axis(taps: int, params: ConvParams, axis: int, mirrored: bool) -> Axis:
    stride, padding = params.stride[axis], params.padding[axis]
    dilation = params.dilation[axis] if taps > 1 else 1
    if mirrored and (taps, stride) != (1, 1):
        return Axis(taps, 1, -dilation, padding, phases=stride)
    return Axis(taps, stride, dilation, padding if mirrored else -padding)


def _subsample(x: TensorView, y: Dims, h: Axis, w: Axis) -> tuple[TensorView, Axis, Axis]:
    """One tap with a stride is the same as no stride on a view that skips pixels."""
    if h.stride == w.stride == 1 and x.size[2:] == y[2:]:
        return x, h, w
    size, strides, axes = [*x.size], [*x.strides], [h, w]
    for dim, axis in enumerate(axes, 2):
        if axis is Axis(1, axis.stride) and (y[dim] - 1) * axis.stride < size[dim]:
            size[dim], strides[dim], axes[dim - 2] = y[dim], strides[dim] * axis.stride, Axis()
    if size != [*x.size]:
        x = TensorView.from_strides(replace(x.pointer, touched=math.prod(size)), size, strides)
    return x, axes[0], axes[1]
