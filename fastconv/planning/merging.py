"""Combining the partials of an epilogue's reduction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..kernels.common.epilogue import View
from ..kernels.common.geometry import Dims
from ..kernels.norm.merge import MergeParams, MergeTile, MomentsJob, RunningStatistics, SumsJob
from ..problem import Stage
from .plan import Const, Pointer, Scalar, specialize_one
from .views import TensorView, next_power_of_two


class Merge(NamedTuple):
    """The `partials` that a reducing `stage` stores for a tensor of this `size`."""

    stage: Stage
    size: Dims
    partials: Sequence[TensorView]

    def make_task(self, elements: int) -> tuple[MergeTile, SumsJob | MomentsJob]:
        """With a tile of that many `elements`. There are three shapes, so sizes share kernels."""
        n, c, h, w = self.size
        segments, members = n if self.stage.group_size else 1, max(self.stage.group_size, 1)
        slots = self.partials[0].size.w // segments
        params = MergeParams(segments, slots, n * h * w // segments, c, specialize_one(members))
        lanes = next(k for k in (4, 128, elements) if slots <= 4 * k or k == elements)
        members = min(next_power_of_two(members), elements // lanes, 16)
        shape = elements // (lanes * members), members, lanes
        if self.stage.kind == "moments":
            return MergeTile("moments", *shape), self._make_moments_job(params)
        return MergeTile("sums", *shape), self._make_sums_job(params)

    def _make_sums_job(self, params: MergeParams) -> SumsJob:
        sources, results = _get_pointers(self.partials), _get_pointers(self.stage.results)
        # A mean has only a mean. The last two sums of "norm_sums" have means too.
        sums = (None,) if self.stage.kind == "mean" else results[: len(sources)]
        means = results if self.stage.kind == "mean" else results[len(sources) :]
        absent = (None,) * (len(sources) - len(means))
        view = View()
        if weight := self.stage.operands and self.stage.operands[0]:
            view = View(weight.pointer, weight.strides.n or None, weight.strides.c)
        return SumsJob(Const(len(sources)), sources, sums, absent + means, view, params)

    def _make_moments_job(self, params: MergeParams) -> MomentsJob:
        means, squares, counts = _get_pointers(self.partials)
        mean, variance = _get_pointers(self.stage.results)
        running = make_running_statistics(self.stage, means.dtype)
        return MomentsJob((means, squares, counts), mean, variance, running, params)


def _get_pointers(tensors: Sequence[TensorView]) -> tuple[Pointer, ...]:
    return tuple(tensor.pointer for tensor in tensors)


def make_running_statistics(stage: Stage, dtype: torch.dtype) -> RunningStatistics:
    """The running statistics that a "moments" stage updates."""
    if not stage.operands:
        return RunningStatistics()
    mean, variance, batches = (tensor and tensor.pointer for tensor in stage.operands)
    momentum = None if stage.number is None else Scalar(stage.number, dtype)
    first, second = (specialize_one(tensor.strides.c) for tensor in stage.operands[:2])
    return RunningStatistics(mean, variance, (first, second), batches, momentum)
