"""One step of a model, in each way of running it. Timing and counting both use these."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import torch_private
from ..conversion import convert
from ..fusion import fuse
from ..grouping import group_by
from ..ops.layouts import get_memory_format
from ..runtime import context
from ..tuning.cases import override_attributes, override_tf32
from . import zoo
from .entries import DTYPES

MODES = ("inference", "train")
BASELINE_VARIANTS = ("eager", "compile")
#: `fastconv.convert`, `fastconv.fuse`, and ``torch.compile(backend="fastconv")``.
FASTCONV_VARIANTS = ("converted", "fused", "backend")
VARIANTS = (*BASELINE_VARIANTS, *FASTCONV_VARIANTS)
#: The modes in which the peer is compiled. The benchmark captures all CUDA graphs itself.
COMPILE_MODES = {"default": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class Run(NamedTuple):
    #: As `zoo.resolve_name` returns it.
    model: str
    batch: int
    size: tuple[int, int]
    dtype: str
    mode: str
    layout: str
    variant: str
    #: One of `COMPILE_MODES` for the variant "compile", where empty means the default.
    compile_mode: str = ""
    #: For a 16-bit dtype, overrides the default of `autocast`.
    use_autocast: bool | None = None

    def __str__(self) -> str:
        return f"{self.title}: {self.label}, {self.layout}"

    @property
    def title(self) -> str:
        """What the runs that are compared with each other have in common."""
        weights = {None: "", True: " autocast", False: " weights"}[self.use_autocast]
        return f"{self.model}, batch {self.batch}, {self.dtype}{weights}, {self.mode}"

    @property
    def label(self) -> str:
        return f"{self.variant} {self.compile_mode}".strip()

    @property
    def cells(self) -> dict[str, object]:
        return {**self._asdict(), "h": self.size[0], "w": self.size[1]}

    @property
    def autocast(self) -> bool:
        """By default, training in 16 bits keeps float32 weights, and inference casts the model."""
        if self.use_autocast is not None:
            return self.use_autocast
        return self.mode == "train" and DTYPES[self.dtype][0].itemsize == 2

    @property
    def stored_dtype(self) -> torch.dtype:
        """Of the weights and the input."""
        return torch.float32 if self.autocast else DTYPES[self.dtype][0]

    def make_empty_input(self, device: torch.device) -> Tensor:
        shape = zoo.get_input_shape(self.model, self.batch, self.size)
        layout = get_memory_format(len(shape), self.layout == "channels_last")
        return torch.empty(shape, dtype=self.stored_dtype, device=device, memory_format=layout)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """A context with the settings for building and running this run's steps."""
        is_frozen = (self.variant, self.mode) == ("compile", "inference")
        with (
            context.override(tuned=False, progress=False),
            override_tf32(*DTYPES[self.dtype]),
            override_attributes(torch.backends.cudnn, benchmark=True),
            torch_private.patch_inductor_config(freezing=is_frozen),
        ):
            yield


def group_runs[Value](values: Mapping[Run, Value]) -> Iterator[tuple[str, dict[Run, Value]]]:
    """Each title with its runs, in the order of a report."""
    ordered = sorted(values, key=lambda run: (run.title, VARIANTS.index(run.variant)))
    for title, runs in group_by(ordered, lambda run: run.title).items():
        yield title, {run: values[run] for run in runs}


class ModelStep:
    """Inference, or forward, loss, backward and SGD with momentum. It takes over `model`."""

    def __init__(self, run: Run, model: nn.Module, input: Tensor) -> None:
        self.run, self.input = run, input
        model.to(input.device, run.stored_dtype)
        for parameter in model.parameters():  # `Module.to` takes one format, and so one rank.
            layout = get_memory_format(parameter.ndim, run.layout == "channels_last")
            parameter.data = parameter.data.to(memory_format=layout)
        model.train(run.mode == "train")
        if run.variant == "converted":
            convert(model)
        elif run.variant == "fused":
            model = fuse(model)
        elif run.variant == "backend":
            torch.compiler.reset()
            model.compile(backend="fastconv", dynamic=False)
        elif run.variant == "compile":
            torch.compiler.reset()
            model.compile(mode=COMPILE_MODES[run.compile_mode or "default"], dynamic=False)
        self.model = model
        if run.mode == "train":
            # `foreach` is the default on a GPU.
            self.optimizer = torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9, foreach=True)

    def __call__(self, before_backward: Callable[[], None] = lambda: None) -> Tensor | None:
        if self.run.mode == "inference":
            return self.run_forward()
        loss = self.compute_loss(self.run_forward())
        before_backward()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return None

    @contextlib.contextmanager
    def activate_forward(self) -> Iterator[None]:
        """A context with the gradient mode and autocast setting of the forward pass."""
        run, device = self.run, self.input.device.type
        with (
            torch.set_grad_enabled(run.mode == "train"),
            torch.autocast(device, DTYPES[run.dtype][0] if run.autocast else None, run.autocast),
        ):
            yield

    def run_forward(self) -> Tensor:
        with self.activate_forward():
            return torch_private.find_tensors(self.model(self.input))[0]

    def compute_loss(self, output: Tensor) -> Tensor:
        output = output.to(self.run.stored_dtype)
        if output.ndim != 2:
            return output.square().mean()
        labels = torch.arange(len(output), device=output.device) % output.shape[1]
        return nn.functional.cross_entropy(output, labels)
