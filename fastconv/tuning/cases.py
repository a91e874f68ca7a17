"""A unit of work to compile, check or time, and the ways to run it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .. import planning, stages
from ..ops import fused
from ..ops.fused_ops import TORCH_OPERATORS, FusedOp
from ..planning.device import DeviceProperties
from ..planning.roofline import estimate_roofline_us
from ..problem import PASSES, Buffer, Pass, Problem, count_pixels, uses_tf32
from ..runtime import choices, context
from ..stages.program import Program
from . import random_inputs

#: The names of a plain convolution's results.
RESULTS = ("output", "input_grad", "weight_grad", "bias_grad")
#: A case's inputs by buffer name, or its results by name.
Tensors = dict[str, Tensor]


class CallSpec(NamedTuple):
    #: Its operands are indices into `buffers`.
    program: Program
    buffers: tuple[Buffer | None, ...]
    problems: tuple[tuple[Problem, Pass], ...]


@dataclasses.dataclass(frozen=True)
class Case:
    """A picklable description of one call, or of a plain layer's forward and backward calls."""

    #: They share the tensors whose buffers have equal names.
    calls: tuple[CallSpec, ...]
    #: The passes under test. Of a plain call only these run, but a fused call runs whole.
    passes: tuple[Pass, ...]
    #: The names of the configurations of the first `passes`. The others take the default.
    configs: tuple[str, ...] = ()

    @classmethod
    def from_entries(cls, *entries: FusedOp) -> Self:
        calls = tuple(CallSpec(e.program, tuple(e.buffers), tuple(e.passes)) for e in entries)
        return cls(calls, tuple(pass_ for call in calls for _, pass_ in call.problems))

    @classmethod
    def from_program(cls, program: Program, *inputs: Tensor) -> Self:
        """From the arguments of `fused.run_program`, which may be meta tensors."""
        program, read, written = program.extract_operands(*inputs)
        return cls.from_entries(fused.make_entry(program, *read, *written))

    @property
    def program(self) -> Program:
        return self.calls[-1].program

    @property
    def problem(self) -> Problem:
        return self.calls[0].problems[0][0]

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {buffer.name: buffer for call in self.calls for buffer in call.buffers if buffer}

    @property
    def dtype(self) -> torch.dtype:
        return self.buffers["input"].dtype

    @property
    def tf32(self) -> bool:
        return bool(self.calls[0].problems) and self.problem.tf32

    @property
    def needs(self) -> tuple[bool, ...]:
        """Whether it computes the gradients of input, weight and bias."""
        return self.program.needs or (False,) * 3

    @property
    def min_bytes(self) -> int:
        """An estimated lower bound on the bytes that a call reads and writes."""
        operand_bytes = sum(b.layout.span * b.dtype.itemsize for b in self.buffers.values())
        return max(operand_bytes, self.problem.min_bytes if self.passes else 0)

    @property
    def roofline_us(self) -> float:
        passes = _expand_backward(self.passes)
        return sum(max(estimate_roofline_us(self.get_problem(pass_))) for pass_ in passes)

    @property
    def uses_torch(self) -> bool:
        """Whether PyTorch runs one of the convolution's passes."""
        return choices.PYTORCH in self.configs

    @property
    def runs_on_torch(self) -> bool:
        """Whether it launches none of our kernels."""
        return self.program.is_plain and set(self.configs) == {choices.PYTORCH}

    @property
    def rounds_intermediates(self) -> bool:
        """Whether a fused call rounds the convolution's input or output to `dtype`."""
        has_prologue = bool(self.program.prologue or self.program.input_prologue)
        return not self.program.is_plain and (has_prologue or self.uses_torch)

    def get_problem(self, pass_: Pass) -> Problem:
        problems = {each: problem for call in self.calls for problem, each in call.problems}
        return problems["input_grad" if pass_ == "backward" else pass_]

    def get_candidates(self, pass_: Pass, device: DeviceProperties) -> tuple[planning.Config, ...]:
        return planning.list_candidates(self.get_problem(pass_), pass_, device)

    def get_configs(self, device: DeviceProperties) -> list[planning.Config]:
        """The configuration of each of `passes`."""
        names = itertools.chain(self.configs, itertools.repeat(None))
        return [
            choices.get_config(self.get_problem(pass_), pass_, device, name)
            for pass_, name in zip(self.passes, names, strict=False)
        ]

    def select_passes(self, passes: Sequence[Pass], *configs: str) -> Self:
        calls, selected = self.calls, _expand_backward(passes)
        if self.program.is_plain:
            narrowed = (_narrow_plain_call(call, selected) for call in calls)
            calls = tuple(call for call in narrowed if call.problems)
        return dataclasses.replace(self, calls=calls, passes=tuple(passes), configs=configs)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Apply the case's configurations and TF32 setting, and ignore tuned results."""
        forced = dict(zip(self.passes, self.configs, strict=False))
        # A chooser is asked on every call, which would add to an eager timing.
        choice = {"chooser": lambda _, pass_: forced.get(pass_)} if forced else {"tuned": False}
        with context.override(progress=False, **choice), override_tf32(self.dtype, self.tf32):
            yield

    def make_tensors(self, generator: torch.Generator | None = None) -> Tensors:
        """Random tensors on the generator's device or, with none, uninitialized CPU memory."""
        device = generator.device if generator else torch.device("cpu")
        tensors = {
            name: random_inputs.allocate_tensor(buffer, device)
            for name, buffer in self.buffers.items()
        }
        if generator:
            random_inputs.fill_tensors(self.program, tensors, generator)
        return tensors

    def run(self, tensors: Tensors) -> Tensors:
        """Make the calls, without autograd. The results include the operands that they write."""
        return self._run_calls(fused.launch_program, tensors)

    def run_reference(self, tensors: Tensors, dtype: torch.dtype | None = None) -> Tensors:
        """The results of `run` from PyTorch's operators, in `dtype` if one is given.

        A fused call does not round between its stages, so its default is at least float32.
        """
        is_fused = not self.program.is_plain
        dtype = dtype or torch.promote_types(self.dtype, torch.float32 if is_fused else self.dtype)
        tensors = {name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()}
        with use_reference_kernels(tensors["input"].ndim, exact=is_fused):
            return self._run_torch(tensors)

    def _run_torch(self, tensors: Tensors) -> Tensors:
        return self._run_calls(lambda p, t: fused.run_reference(p, t, TORCH_OPERATORS), tensors)

    def _run_calls(self, run_program: Callable[..., list[Tensor]], tensors: Tensors) -> Tensors:
        results: Tensors = {}
        for program, buffers, _ in self.calls:
            operands = [buffer and tensors[buffer.name] for buffer in buffers]
            results |= _name_results(program, run_program(program, operands), operands)
        return results

    def get_reduction_length(self, result: Tensor) -> float:
        """The approximate number of terms summed into each element of `result`."""
        if result.ndim > 2:
            return self.problem.flops / 2 / result.numel() if self.passes else 1
        shapes = (buffer.layout.shape for buffer in self.buffers.values())
        return max((count_pixels(shape) for shape in shapes if len(shape) > 2), default=1)


def _expand_backward(passes: Sequence[Pass]) -> set[Pass]:
    return {each for pass_ in passes for each in (PASSES[1:] if pass_ == "backward" else [pass_])}


def _narrow_plain_call(call: CallSpec, passes: set[Pass]) -> CallSpec:
    """The bias's gradient goes with the weight's."""
    owners = "input_grad", "weight_grad", "weight_grad"
    needs = tuple(need and p in passes for need, p in zip(call.program.needs, owners, strict=False))
    problems = tuple(each for each in call.problems if each[1] in passes)
    return CallSpec(call.program._replace(needs=needs), call.buffers, problems)


def _name_results(
    program: Program, results: list[Tensor], operands: list[Tensor | None]
) -> Tensors:
    if program.kind == "gradients":  # Implementations may split `from_x` into parts differently.
        results[3] = stages.sum_matrix_parts(results[3])
    written = program.bind_operands(operands).extract_operands()[2]
    names = [f"result {index}" for index in range(len(results) + len(written))]
    if program.is_plain:
        gradient_names = list(itertools.compress(RESULTS[1:], program.needs))
        names = gradient_names if program.needs else ["output", "preactivation"]
    return dict(zip(names, [*results, *written], strict=False))


@contextlib.contextmanager
def use_reference_kernels(ndim: int, exact: bool) -> Iterator[None]:
    """Select PyTorch's convolutions for a reference on `ndim`-D tensors. `exact` rules out TF32.

    cuDNN's search takes seconds, and its first calls in a dtype can take 40. PyTorch's own kernels
    need neither, but they unfold the input, which for a volume can exceed the GPU's memory.
    """
    with (
        override_attributes(torch.backends.cudnn, benchmark=False, enabled=ndim == 5 or not exact),
        override_tf32(torch.float32, False) if exact else contextlib.nullcontext(),
    ):
        yield


def override_tf32(dtype: torch.dtype, tf32: bool) -> contextlib.AbstractContextManager[None]:
    """Turn TF32 on or off for convolutions, where `dtype` makes that matter."""
    if dtype is not torch.float32 or uses_tf32(dtype) == tf32:
        return contextlib.nullcontext()
    flags = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    return override_attributes(flags, fp32_precision="tf32" if tf32 else "ieee")


@contextlib.contextmanager
def override_attributes(owner: object, **values: object) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
