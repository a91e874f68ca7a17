"""Linear maps between planes of different sizes: padding, sum-pooling and upsampling.

Each is for pointwise programs only, and treats the axes separately. A stage's window has a
(size, stride, padding) for each axis, where (1, 1, 0) leaves the axis as it is:

=============== =========================================================
pad_*           (1 + the padding at both ends, 1, the padding at the start)
sum_pool        as for max-pooling
upsample_*      (1, the scale factor, 0)
=============== =========================================================

A kind that ends in "_grad" is the transpose of the kind without that suffix.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ..problem import Shape, Stage
from .elementwise import mul
from .pooling import Window, get_pooled_shape
from .spec import ChainState, define_stage, infer_shape

PADDING_MODES = ("reflect", "replicate", "circular")
_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def pad(mode: str, padding: Sequence[tuple[int, int]]) -> Stage:
    """As ``F.pad``, with the padding at the start and at the end of each axis, in order."""
    return Stage(f"pad_{mode}", window=tuple((1 + start + end, 1, start) for start, end in padding))


def sum_pool(window: Window) -> Stage:
    return Stage("sum_pool", window=window)


def upsample(mode: str, scales: Sequence[int]) -> Stage:
    """`mode` is "nearest", "linear", or "aligned" for linear with ``align_corners=True``."""
    return Stage(f"upsample_{mode}", window=tuple((1, scale, 0) for scale in scales))


def normalize_resampling(stage: Stage) -> list[Stage]:
    """`stage`, and after a "sum_pool" the factor that makes it an average."""
    if stage.kind != "sum_pool":
        return [stage]
    return [stage, mul(1 / math.prod(size for size, _, _ in stage.window))]


def transpose_resampling(stage: Stage) -> Stage:
    """The stage that gives the input's gradient of `pad` or `upsample`."""
    if stage.kind == "upsample_nearest":
        return sum_pool(tuple((scale, scale, 0) for _, scale, _ in stage.window))
    return stage._replace(kind=f"{stage.kind}_grad")


def _get_grown_shape(stage: Stage, shape: Shape) -> Shape:
    axes = zip(shape[2:], stage.window, strict=True)
    return (*shape[:2], *(n * scale + size - 1 for n, (size, scale, _) in axes))


def _get_shrunk_shape(stage: Stage, shape: Shape) -> Shape:
    axes = zip(shape[2:], stage.window, strict=True)
    return (*shape[:2], *((n - size + 1) // scale for n, (size, scale, _) in axes))


@define_stage("sum_pool", get_output_shape=get_pooled_shape, is_gather=True)
def _run_sum_pool(state: ChainState, stage: Stage) -> None:
    # `avg_pool1d` has no `divisor_override`, so a single axis gets a height of 1.
    window = ((1, 1, 0), *stage.window) if (is_1d := len(stage.window) == 1) else stage.window
    size, stride, padding = zip(*window, strict=True)
    pool = F.avg_pool3d if len(size) == 3 else F.avg_pool2d
    value = state.value.unsqueeze(2) if is_1d else state.value
    value = pool(value, size, stride, padding, divisor_override=1)
    state.value = value.squeeze(2) if is_1d else value


def _run_pad(state: ChainState, stage: Stage) -> None:
    padding = [n for size, _, start in stage.window[::-1] for n in (start, size - 1 - start)]
    state.value = F.pad(state.value, padding, stage.kind.removeprefix("pad_"))


def _run_pad_grad(state: ChainState, stage: Stage) -> None:
    value, shape = state.value, infer_shape(stage, state.value.shape)
    for dim, (size, _, start) in enumerate(stage.window, 2):
        indices = torch.arange(shape[dim], dtype=torch.float64, device="cpu")[None]
        sources = F.pad(indices, (start, size - 1 - start), stage.kind.split("_")[1])[0]
        zeros = value.new_zeros((*shape[: dim + 1], *value.shape[dim + 1 :]))
        value = zeros.index_add(dim, sources.to(value.device, torch.int64), value)
    state.value = value


def _run_upsample(state: ChainState, stage: Stage) -> None:
    plane = infer_shape(stage, state.value.shape)[2:]
    if stage.kind == "upsample_nearest":
        state.value = F.interpolate(state.value, plane)
    else:
        is_aligned = stage.kind == "upsample_aligned"
        mode = _LINEAR_MODES[len(plane)]
        state.value = F.interpolate(state.value, plane, mode=mode, align_corners=is_aligned)


def _run_upsample_grad(state: ChainState, stage: Stage) -> None:
    shape, is_aligned = infer_shape(stage, state.value.shape), "aligned" in stage.kind
    rank = len(stage.window)
    backward = getattr(torch.ops.aten, f"upsample_{_LINEAR_MODES[rank]}{rank}d_backward")
    state.value = backward(state.value, state.value.shape[2:], shape, is_aligned)


_define_growing = functools.partial(define_stage, get_output_shape=_get_grown_shape, is_gather=True)
_define_transpose = functools.partial(define_stage, get_output_shape=_get_shrunk_shape)
for _mode in PADDING_MODES:
    _define_growing(f"pad_{_mode}", is_padding=True)(_run_pad)
    _define_transpose(f"pad_{_mode}_grad")(_run_pad_grad)
for _mode in ("nearest", "linear", "aligned"):
    _define_growing(f"upsample_{_mode}")(_run_upsample)
for _mode in ("linear", "aligned"):
    _define_transpose(f"upsample_{_mode}_grad")(_run_upsample_grad)
