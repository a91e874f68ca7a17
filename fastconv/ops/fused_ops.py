"""The cache entry of each kind of `Program`: its checks, results, reference and plan."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .. import planning
from ..planning.device import DeviceProperties
from ..planning.plan import Config, Plan
from ..planning.pointwise import plan_pointwise
from ..problem import (
    PASSES,
    Buffer,
    Pass,
    Problem,
    Shape,
    Stages,
    TensorLayout,
    get_dense_layout,
    get_output_shape,
    is_channels_last,
    strip_activation,
    uses_tf32,
)
from ..runtime.cache import CacheEntry, find_entry
from ..runtime.target import can_run_kernels
from ..runtime.tensor_meta import TensorMeta
from ..stages import check_conv_stages, check_operands, infer_results, run_stages, store
from ..stages.program import Program
from ..stages.spec import ResultType
from ..torch_private import fakes
from . import arguments, aten, ranks
from .layouts import allocate_dense, get_memory_format, to_layout
from .plain_programs import is_masked_in_kernels, make_backward_program

Results = list[Tensor]


class Operators(NamedTuple):
    """The implementations of the three parts of a call that does not run as one plan."""

    #: A module with the convolution's `forward` and `backward`, as `aten` has them.
    conv: Any
    #: Gives the value after the stages, in the tensor's dtype.
    run_prologue: Callable[[Tensor, Stages], Tensor]
    #: Gives the results of the stages.
    run_epilogue: Callable[[Tensor, Stages], Results]


def _apply_prologue(tensor: Tensor, stages: Stages) -> Tensor:
    return run_stages(tensor, stages, tensor.dtype)[0].to(tensor.dtype) if stages else tensor


def _apply_epilogue(tensor: Tensor, stages: Stages) -> Results:
    return run_stages(tensor, stages, tensor.dtype)[1]


def _launch_prologue(tensor: Tensor, stages: Stages) -> Tensor:
    """The result is channels-last, so that cuDNN's is too."""
    if stages:
        return _launch_epilogue(tensor, (*stages, store()))[0]
    return tensor.contiguous(memory_format=get_memory_format(tensor.ndim, channels_last=True))


def _launch_epilogue(tensor: Tensor, stages: Stages) -> Results:
    if len(stages) == 1 and not stages[0].operands and stages[0] in (store(), store(tensor.dtype)):
        return [tensor]
    program, read, written = Program("pointwise", (), stages).extract_operands(tensor)
    return PointwiseOp.launch(program, [*read, *written])


#: Differentiable, and available on any device.
TORCH_OPERATORS = Operators(aten, _apply_prologue, _apply_epilogue)
#: For a pass that tuning leaves to PyTorch: its convolution between our pointwise kernels.
_CUDNN_OPERATORS = Operators(aten, _launch_prologue, _launch_epilogue)


class FusedOp(CacheEntry):
    """A program with the layouts of its tensors. Creating one reads no data and compiles nothing.

    The class methods take a program whose operands are indices, and all tensors of the call.
    """

    #: The buffer names of the tensors that come before the stages' operands.
    input_names: ClassVar[tuple[str, ...]]
    #: The buffer names of a plain program's other tensors, each of which may be None.
    plain_operand_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, program: Program, *tensors: Any, device: torch.device | None = None) -> None:
        """`device` is the one to plan for, if not that of `tensors`."""
        self.check_tensors(program, *tensors)
        operand_names = self.plain_operand_names if program.is_plain else _iter_operand_names()
        pairs = list(zip(itertools.chain(self.input_names, operand_names), tensors, strict=False))
        self.program = program
        #: In the caller's rank. An absent tensor has None.
        self.buffers: list[Any] = [
            None if t is None else Buffer(name, TensorLayout.from_tensor(t), t.dtype)
            for name, t in pairs
        ]
        self.rank, self.runs_kernels = tensors[0].ndim, can_run_kernels(tensors[0])
        names = [name for name, _ in pairs]
        super().__init__(device or tensors[0].device, names, self.list_passes())

    @classmethod
    def launch(cls, program: Program, tensors: Sequence[Any]) -> Results:
        """The results of a call, without autograd."""
        entry, addresses = find_entry(cls, program, tensors)
        return entry.run(tensors, addresses)

    @classmethod
    def run_fake(cls, program: Program, tensors: Sequence[Any]) -> Results:
        """`launch` for fake and meta tensors."""
        cls.check_tensors(program, *tensors)
        return cls.allocate_results(program, *tensors)

    @classmethod
    def check_tensors(cls, program: Program, *tensors: Any) -> None:
        """Raise unless the tensors fit each other and `program`."""

    @classmethod
    def allocate_results(cls, program: Program, *tensors: Any) -> Results:
        """Uninitialized results. Sizes may be symbolic."""
        raise NotImplementedError

    @classmethod
    def run_reference(cls, program: Program, tensors: Sequence[Any], using: Operators) -> Results:
        """The results, with the convolution and the stages as separate operators."""
        raise NotImplementedError

    def list_passes(self) -> list[tuple[Problem, Pass]]:
        """The passes that need a configuration."""
        return []

    def make_plan(self, properties: DeviceProperties, configs: dict[Pass, Any]) -> Plan | None:
        """`plan`, with results in the planner's rank."""
        raise NotImplementedError

    def plan(self, properties: DeviceProperties, configs: Sequence[Config | None]) -> Plan | None:
        by_pass = {pass_: config for (_, pass_), config in zip(self.passes, configs, strict=True)}
        plan = self.make_plan(properties, by_pass)
        if plan is None or self.rank != 3:
            return plan
        results = (r._replace(layout=ranks.restore_layout(r.layout, 3)) for r in plan.results)
        return plan._replace(results=tuple(results))

    def run(self, tensors: Sequence[Any], addresses: list[int]) -> Results:
        """The results: from the plan, and from PyTorch for the passes that the plan lacks."""
        runner = self.get_runner() if self.runs_kernels else None
        if runner is None:
            return self.run_on_torch(tensors)
        results = runner(addresses)[: len(runner.results)]
        if len(runner.passes) == len(self.passes):
            return results
        return self.add_missing_results(results, runner.passes, tensors)

    def add_missing_results(
        self, results: Results, passes: Sequence[Pass], tensors: Sequence[Any]
    ) -> Results:
        """All results, given those of a plan that has only these `passes`."""
        return results

    def run_on_torch(self, tensors: Sequence[Any]) -> Results:
        """The results from PyTorch's convolution, with the strides that the plan would give."""
        results = self.run_reference(self.program, tensors, _CUDNN_OPERATORS)
        return list(map(to_layout, results, self._result_layouts))

    @functools.cached_property
    def _result_layouts(self) -> list[TensorLayout]:
        return [buffer.layout for buffer in self.make_result_buffers(self.buffers)]

    def make_result_buffers(self, buffers: Sequence[Buffer | None]) -> list[Buffer]:
        """The results of `allocate_results` for the tensors that `buffers` describe."""
        with fakes.disable_torch_modes():
            results = self.allocate_results(self.program, *map(_to_meta_tensor, buffers))
        return [
            Buffer(f"result{index}", TensorLayout.from_tensor(result), result.dtype)
            for index, result in enumerate(results)
        ]

    def convert_to_planner_rank(self) -> tuple[Program, list[Any]]:
        """The program, with buffers for operands, and all buffers."""
        program = ranks.add_height(self.program) if self.rank == 3 else self.program
        buffers = [
            Buffer(b.name, ranks.normalize_layout(b.layout, self.rank), b.dtype)
            if b and 2 < len(b.layout.shape) < max(self.rank, 4)
            else b
            for b in self.buffers
        ]
        return program.bind_operands(buffers), buffers

    def make_problem(self, grad_index: int | None = None) -> Problem:
        """The forward problem or, if the output's gradient has an index, the backward problem."""
        program, buffers = self.convert_to_planner_rank()
        input, weight, params = buffers[0], buffers[1], strip_activation(program.params)
        if (channels_last := program.channels_last) is None:
            layouts = self.buffers[1].layout, self.buffers[0].layout
            channels_last = any(map(TensorLayout.suggests_channels_last, layouts))
        if grad_index is None:
            shape = get_output_shape(input.layout.shape, weight.layout.shape, params)
            output = get_dense_layout(shape, channels_last)
        else:
            shape, output = input.layout.shape, buffers[grad_index].layout
        return Problem(
            params,
            input.dtype,
            uses_tf32(input.dtype),
            input.layout,
            weight.layout,
            output,
            channels_last,
            program.prologue,
            program.epilogue if program.is_plain else _bind_results(program, shape, input.dtype),
            None if weight.dtype == input.dtype else weight.dtype,
            program.weight_grad_dtype,
            program.contiguous_weight_grad,
            program.input_prologue,
        )


class PointwiseOp(FusedOp):
    input_names = ("input",)

    @classmethod
    def check_tensors(cls, program: Program, *tensors: Any) -> None:
        _check_operands(program.bind_operands(tensors).epilogue, tensors[0].shape, tensors[0])

    @classmethod
    def allocate_results(cls, program: Program, *tensors: Any) -> Results:
        return _allocate_epilogue_results(program, tensors[0].shape, tensors[0])

    @classmethod
    def run_reference(cls, program: Program, tensors: Sequence[Any], using: Operators) -> Results:
        return _apply_epilogue(tensors[0], program.bind_operands(tensors).epilogue)

    def make_plan(self, properties: DeviceProperties, configs: dict[Pass, Any]) -> Plan | None:
        program, (input, *_) = self.convert_to_planner_rank()
        stages = _bind_results(program, input.layout.shape, input.dtype)
        return plan_pointwise(input, stages, properties)


class ConvForwardOp(FusedOp):
    input_names = ("input", "weight")
    plain_operand_names = ("bias", "residual", "preactivation")

    @classmethod
    def check_tensors(cls, program: Program, *tensors: Any) -> None:
        (input, weight), params = tensors[:2], program.params
        if program.is_plain:
            arguments.check_conv_tensors(input, weight, tensors[2], tensors[3], params)
            return
        arguments.check_geometry(input, weight, params)
        shape = get_output_shape(input.shape, weight.shape, params)
        _check_conv_stages(program.bind_operands(tensors), input, shape)

    @classmethod
    def allocate_results(cls, program: Program, *tensors: Any) -> Results:
        input, weight = tensors[:2]
        shape = get_output_shape(input.shape, weight.shape, program.params)
        return _allocate_epilogue_results(program, shape, input, weight)

    @classmethod
    def run_reference(cls, program: Program, tensors: Sequence[Any], using: Operators) -> Results:
        if program.is_plain:
            input, weight, bias, residual, *preactivation = tensors
            return [aten.forward(input, weight, bias, residual, program.params, *preactivation)]
        (input, weight), program = tensors[:2], program.bind_operands(tensors)
        input = using.run_prologue(input, program.prologue)
        output = using.conv.forward(input, weight.to(input.dtype), None, None, program.params)
        return using.run_epilogue(output, program.epilogue)

    def list_passes(self) -> list[tuple[Problem, Pass]]:
        self.problem = self.make_problem()
        return [(self.problem, "forward")] if self.problem.output.numel else []

    def make_plan(self, properties: DeviceProperties, configs: dict[Pass, Any]) -> Plan | None:
        problem = self.problem
        if not configs:
            return Plan((), (), 0, (Buffer("output", problem.output, problem.dtype),))
        return configs["forward"] and planning.plan_forward(problem, properties, configs["forward"])

    def get_successors(self, needs: Sequence[bool]) -> Iterator[CacheEntry]:
        """The backward pass of a plain program, for a gradient with the output's layout."""
        if not any(needs[:3]):
            return
        params, (input, weight) = self.program.params, map(_to_meta_tensor, self.buffers[:2])
        (grad,) = self.allocate_results(self.program, input, weight)
        is_masked = is_masked_in_kernels(params.activation, needs)
        program = make_backward_program(params, tuple(needs[:3]), is_masked)
        tensors = (input, weight, grad, grad if is_masked else None)
        yield ConvBackwardOp(program, *tensors, device=self.device)


class ConvBackwardOp(FusedOp):
    input_names = ("input", "weight", "grad")
    plain_operand_names = ("relu_mask",)

    @classmethod
    def check_tensors(cls, program: Program, *tensors: Any) -> None:
        (input, weight, grad), params = tensors[:3], program.params
        if program.is_plain:
            arguments.check_conv_tensors(input, weight, None, None, params)
        else:
            arguments.check_geometry(input, weight, params)
        shape = get_output_shape(input.shape, weight.shape, params)
        arguments.check_like_output("grad", grad, shape, input)
        if program.stages:
            _check_conv_stages(bound := program.bind_operands(tensors), grad, input.shape)
            check_conv_stages(bound.input_prologue, ())
            _check_operands(bound.input_prologue, input.shape, input)

    @classmethod
    def allocate_results(cls, program: Program, *tensors: Any) -> Results:
        (input, weight, grad), needs = tensors[:3], program.needs
        results = []
        if needs[0]:
            results = _allocate_epilogue_results(program, input.shape, input, weight)
        weight_grad = torch.empty_like(weight, **_get_weight_grad_options(program, weight))
        # With no input channels the output has none either, but the bias keeps its size.
        channels = grad.shape[1] if program.params.transposed else weight.shape[0]
        parameter_grads = weight_grad, weight_grad.new_empty(channels)
        return [*results, *itertools.compress(parameter_grads, needs[1:])]

    @classmethod
    def run_reference(cls, program: Program, tensors: Sequence[Any], using: Operators) -> Results:
        (input, weight, grad), params, needs = tensors[:3], program.params, program.needs
        if program.is_plain and grad.numel() == 0:
            return [result.zero_() for result in cls.allocate_results(program, *tensors)]
        if program.is_plain:
            grads = aten.backward(grad, input, weight, params, needs, *tensors[3:])
            return [grad for grad in grads if grad is not None]
        program = program.bind_operands(tensors)
        grad = using.run_prologue(grad, program.prologue)
        input = using.run_prologue(input, program.input_prologue * needs[1])
        dx, *grads = using.conv.backward(grad, input, weight.to(grad.dtype), params, needs)
        results = [] if dx is None else using.run_epilogue(dx, program.epilogue)
        options = _get_weight_grad_options(program, weight)
        return results + [grad.to(**options) for grad in grads if grad is not None]

    def list_passes(self) -> list[tuple[Problem, Pass]]:
        self.problem = problem = self.make_problem(grad_index=2)
        self.select_gradients = get_gradient_selector(self.program.needs)
        passes = itertools.compress(PASSES[1:], self.program.needs)
        return [(problem, pass_) for pass_ in passes] if problem.output.numel else []

    def make_plan(self, properties: DeviceProperties, configs: dict[Pass, Any]) -> Plan | None:
        dx, dw, needs = configs.get("input_grad"), configs.get("weight_grad"), self.program.needs
        # Whichever library computes the weight's gradient also computes the bias's.
        db = needs[2] and self.problem.output.numel > 0 and (bool(dw) or not needs[1])
        mask = (bool(dx), bool(dw), db)
        return planning.plan_backward(self.problem, properties, mask, dx, dw) if any(mask) else None

    def add_missing_results(
        self, results: Results, passes: Sequence[Pass], tensors: Sequence[Any]
    ) -> Results:
        """The plan has computed either the input's gradient or those of the parameters."""
        is_first, needs = "input_grad" in passes, self.program.needs
        missing = (False, *needs[1:]) if is_first else (needs[0], False, False)
        others = self.run_reference(self.program._replace(needs=missing), tensors, _CUDNN_OPERATORS)
        results = results + others if is_first else others + results
        return list(map(to_layout, results, self._result_layouts))


def has_channels_last_results(program: Program, input: Tensor, weight: Tensor) -> bool:
    chosen = program.channels_last
    return is_channels_last(input, weight) if chosen is None else chosen


def make_buffer(name: str, shape: Shape, dtype: torch.dtype) -> Buffer:
    return Buffer(name, get_dense_layout(shape, channels_last=True), dtype)


def allocate_tensors(types: Iterable[ResultType], device: torch.device) -> Results:
    """Tensors with the layouts of `make_buffer`."""
    return [allocate_dense(shape, dtype, device, channels_last=True) for shape, dtype in types]


@functools.cache
def get_gradient_selector(needs: tuple[bool, ...]) -> Callable[[list[Any]], aten.Gradients]:
    """A function from ``[*needed_gradients, None]`` to the gradients of input, weight and bias."""
    indices = itertools.count()
    return operator.itemgetter(*(next(indices) if need else -1 for need in needs))


def _to_meta_tensor(buffer: Buffer | None) -> Any:
    if buffer is None:
        return None
    (shape, strides, alignment), dtype = buffer.layout, buffer.dtype
    return TensorMeta(shape, strides, alignment // dtype.itemsize, dtype).to_meta_tensor()


def _iter_operand_names() -> Iterator[str]:
    return (f"operand{index}" for index in itertools.count())


def _bind_results(program: Program, shape: Sequence[int], dtype: torch.dtype) -> Stages:
    """The epilogue with a buffer for each result, for a value of `shape`."""
    stages, count = program.epilogue, itertools.count()
    return tuple(
        stage._replace(results=tuple(make_buffer(f"result{next(count)}", *r) for r in results))
        for stage, results in zip(stages, infer_results(stages, shape, dtype), strict=True)
    )


def _get_weight_grad_options(program: Program, weight: Tensor) -> dict[str, Any]:
    order = torch.contiguous_format if program.contiguous_weight_grad else torch.preserve_format
    return {"dtype": program.weight_grad_dtype or weight.dtype, "memory_format": order}


def _allocate_epilogue_results(
    program: Program, shape: Sequence[int], input: Tensor, weight: Any = None
) -> Results:
    if program.is_plain:
        channels_last = has_channels_last_results(program, input, weight)
        return [allocate_dense(shape, input.dtype, input.device, channels_last)]
    results = infer_results(program.epilogue, shape, input.dtype)
    return allocate_tensors(itertools.chain(*results), input.device)


def _check_conv_stages(program: Program, source: Tensor, shape: Sequence[int]) -> None:
    """The prologue of the bound `program` runs on `source`, and its epilogue on that `shape`."""
    check_conv_stages(program.prologue, program.epilogue)
    _check_operands(program.prologue, source.shape, source)
    _check_operands(program.epilogue, shape, source)


def _check_operands(stages: Stages, shape: Sequence[int], input: Tensor) -> None:
    for stage in stages:
        for operand in (o for o in stage.operands if o is not None):
            arguments.check_device(f"an operand of {stage.kind}", operand, input)
    check_operands(stages, shape)
