"""A layer with its dtype, layout and passes: the subject of one report row."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable

import torch

from ..grouping import group_by
from ..ops import plain_conv
from ..problem import PASSES, Pass
from ..tuning.cases import Case, override_tf32
from . import epilogues
from .layers import CLASSES, LayerSpec

#: Each name's dtype, and whether TF32 is on, as it is by default in PyTorch.
DTYPES = {
    "bfloat16": (torch.bfloat16, False),
    "float16": (torch.float16, False),
    "float32": (torch.float32, True),
    "float32_strict": (torch.float32, False),
    "float64": (torch.float64, False),
}


@dataclasses.dataclass(frozen=True)
class BenchEntry:
    layer: LayerSpec
    dtype: str = "bfloat16"
    layout: str = "nchw"
    #: One of `PASSES`, "all", or those that training needs: "train", or of them "backward".
    pass_: str = "train"
    algorithm: str = "auto"
    #: One of `epilogues.BLOCKS`, for a fused call. Forward and backward are then separate entries.
    epilogue: str = ""

    @functools.cached_property
    def case(self) -> Case:
        dtype, tf32 = DTYPES[self.dtype]
        input, weight, bias = self.layer.make_meta_tensors(dtype, self.layout)
        params = self.layer.params._replace(algorithm=self.algorithm)
        with override_tf32(dtype, tf32):
            forward = plain_conv.make_forward_entry(params, input, weight, bias, None)
            shape, strides, _ = forward.problem.output
            grad, needs = input.new_empty_strided(shape, strides), (True, True, bias is not None)
            backward = plain_conv.make_backward_entry((params, needs), input, weight, grad, None)
        if self.epilogue:
            dx = not self.layer.reads_images or "input_grad" in self.passes
            return epilogues.make_conv_case(self.epilogue, forward.problem, self.passes, dx)
        return Case.from_entries(forward, backward).select_passes(self.passes)

    @property
    def passes(self) -> tuple[Pass, ...]:
        gradients = PASSES[2:] if self.layer.reads_images else PASSES[1:]
        sets = {"all": PASSES, "train": (PASSES[0], *gradients), "backward": gradients}
        return sets.get(self.pass_) or (PASSES[PASSES.index(self.pass_)],)

    @property
    def cells(self) -> dict[str, object]:
        run_cells = {"layout": self.layout, "dtype": self.dtype, "pass": self.pass_}
        return {**vars(self.layer), **run_cells, "epilogue": self.epilogue}

    @property
    def variant(self) -> str:
        return f"{self.dtype} {self.layout} {self.pass_} {self.epilogue}".strip()

    def __str__(self) -> str:
        return f"{self.layer.model} {self.layer} ({self.variant})"


def group_by_case(entries: Iterable[BenchEntry]) -> dict[Case, list[BenchEntry]]:
    """Group `entries` by case. Layer classes are interleaved, so a partial run covers each."""
    ordered: list[BenchEntry] = []
    for group in group_by(entries, lambda entry: entry.variant).values():
        classes = ([entry for entry in group if entry.layer.kind == kind] for kind in CLASSES)
        ordered += filter(None, itertools.chain.from_iterable(itertools.zip_longest(*classes)))
    return group_by(ordered, lambda entry: entry.case)
