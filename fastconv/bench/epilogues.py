"""The prologues and epilogues that fusion gives a layer in common blocks, as cases to run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import stages
from ..autograd.expression import ExpressionPair
from ..ops.layouts import get_memory_format
from ..ops.weights import make_weights_program
from ..problem import Pass, Problem, Shape, Stage, Stages, get_output_shape, make_default_params
from ..stages.activations import ACTIVATIONS
from ..stages.program import Program
from ..stages.tracing import trace_function
from ..tuning.cases import Case, override_tf32
from .layers import LayerSpec

_EPS = 1e-5
#: ``sin(value * operand) - value.sum(channels) / 128``, and the total of that over all pixels.
_CENTRED_SINE = "mul:0,2;sin:6;channel_sum:0;const:0.0078125;mul:8,9;sub:7,10;value:11;total:11"
#: Functions of a feature map and a vector.
_EXPRESSIONS = {
    "snake": lambda x, alpha: x + torch.sin(alpha * x).square(),
    "rms norm": lambda x, weight: x * (x.square().mean(1, keepdim=True) + _EPS).rsqrt() * weight,
}


class _OperandFactory(NamedTuple):
    """Makes the operands of stages that run on a value of this shape, as meta tensors."""

    shape: Shape
    dtype: torch.dtype
    #: If given, the one tensor that all stages load.
    activation: Tensor | None = None

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def make_activation(self) -> Tensor:
        if self.activation is not None:
            return self.activation
        layout = get_memory_format(len(self.shape), channels_last=True)
        return torch.empty(self.shape, dtype=self.dtype, device="meta", memory_format=layout)

    def make_vector(self, by_image: bool = False) -> Tensor:
        return torch.empty(self.shape[0 if by_image else 1 : 2], dtype=self.wide, device="meta")

    def normalize(self, by_image: bool = False) -> Stage:
        mean, variance = self.make_vector(by_image), self.make_vector(by_image)
        return stages.normalize(mean, variance, self.make_vector(), self.make_vector(), _EPS)

    def make_activation_grad(self, activation: str) -> list[Stage]:
        """From the gradient after a norm and its activation, to that of the norm's output."""
        aux = stages.load_aux(self.make_activation(), self.make_vector(), self.make_vector(), _EPS)
        return [
            aux,
            stages.mul_activation_grad(activation, 0.01, self.make_vector(), self.make_vector()),
        ]

    def make_norm_grad(self, activation: str) -> list[Stage]:
        """As `make_activation_grad`, and on to the gradient of the norm's input."""
        means = self.make_vector(), self.make_vector()
        gradient = stages.normalize_grad(self.make_vector(), self.make_vector(), means, _EPS)
        return [*self.make_activation_grad(activation), gradient]

    def make_batch_moments(self) -> Stage:
        count = torch.empty((), dtype=torch.long, device="meta")
        return stages.reduce_moments(0, (self.make_vector(), self.make_vector(), count), 0.1)

    def make_group_moments(self) -> Stage:
        return stages.reduce_moments(self.shape[1] // math.gcd(self.shape[1], 32))

    def make_norm_sums(self, by_image: bool = False) -> Stage:
        return stages.reduce_norm_sums(self.make_vector(), int(by_image))

    def add_residual(self) -> Stage:
        return stages.add(self.make_activation())


_STORE, _ROUND = stages.store(), stages.round_to()
_RELU, _SILU = stages.activate("relu"), stages.activate("silu")
#: Gives a prologue and an epilogue, for a layer's input and output.
_MakeChains = Callable[[_OperandFactory, _OperandFactory], tuple[list[Stage], list[Stage]]]

BLOCKS: dict[str, _MakeChains] = {
    # A ResNet's last convolution in eval mode.
    "residual": lambda x, y: ([], [y.normalize(), y.add_residual(), _RELU, _STORE]),
    # Around squeeze-and-excite: its scale on the way in, and its mean on the way out.
    "squeeze": lambda x, y: (
        [stages.mul_vector(x.make_vector(by_image=True))],
        [y.normalize(), _SILU, _STORE, stages.reduce_mean()],
    ),
    # A diffusion decoder: one group norm is applied, and the next one's statistics are taken.
    "group_norm": lambda x, y: (
        [x.normalize(by_image=True), _SILU],
        [stages.add_vector(y.make_vector()), _STORE, _ROUND, y.make_group_moments()],
    ),
    # Training between two batch norms, with a skip connection.
    "batch_norm": lambda x, y: ([], [_STORE, _ROUND, y.make_batch_moments()]),
    # The same, with the norms applied as the operands are loaded.
    "batch_norm_on_load": lambda x, y: (
        [x.normalize(), _SILU],
        [_STORE, _ROUND, y.make_batch_moments()],
    ),
    # Training between two group norms, where the layer's input is never stored.
    "recomputed_input": lambda x, y: (
        [x.normalize(by_image=True), _RELU],
        [_STORE, _ROUND, y.make_group_moments()],
    ),
}
#: The backward calls of the blocks that train. Their weights' gradients are at least float32.
_BACKWARD_BLOCKS: dict[str, _MakeChains] = {
    "batch_norm": lambda x, y: (
        [],
        [x.add_residual(), *x.make_activation_grad("relu"), _STORE, x.make_norm_sums()],
    ),
    "batch_norm_on_load": lambda x, y: (
        y.make_norm_grad("silu"),
        [*x.make_activation_grad("silu"), _STORE, x.make_norm_sums()],
    ),
    "recomputed_input": lambda x, y: (
        [],
        [_STORE, _ROUND, *x.make_activation_grad("relu"), x.make_norm_sums(by_image=True)],
    ),
}


def filter_passes(block: str, layer: LayerSpec, passes: Iterable[str]) -> list[str]:
    """Those of `passes` that the layer has in that block."""
    if block not in _BACKWARD_BLOCKS:
        return [pass_ for pass_ in passes if pass_ == "forward"]
    batch, _, *size = get_output_shape(*layer.shapes, layer.params)
    return list(passes) if batch * math.prod(size) > 1 else []  # One value has no variance.


def make_conv_case(block: str, problem: Problem, passes: Sequence[Pass], dx: bool) -> Case:
    """The forward or backward call of a layer in `block`. `dx` requests the input gradient."""
    x = _OperandFactory(problem.input.shape, problem.dtype)
    y = x._replace(shape=problem.output.shape)
    input, weight = (
        torch.empty_strided(operand.shape, operand.strides, dtype=x.dtype, device="meta")
        for operand in (problem.input, problem.weight)
    )
    with override_tf32(problem.dtype, problem.tf32):
        if "forward" in passes or block not in _BACKWARD_BLOCKS:
            prologue, epilogue = map(tuple, BLOCKS[block](x, y))
            program = Program("forward", prologue, epilogue, problem.params)
            return Case.from_program(program, input, weight)
        input_prologue: Stages = ()
        if block == "recomputed_input":
            x, input_prologue = x._replace(activation=input), tuple(BLOCKS[block](x, y)[0])
        prologue, epilogue = map(tuple, _BACKWARD_BLOCKS[block](x, y))
        program = Program("backward", prologue, epilogue * dx, problem.params, (dx, True, False))
        grad_dtype = None if x.wide == x.dtype else x.wide
        program = program._replace(weight_grad_dtype=grad_dtype, input_prologue=input_prologue)
        return Case.from_program(program, input, weight, y.make_activation()).select_passes(passes)


def make_pointwise_cases(shape: Shape, dtype: torch.dtype) -> dict[str, Case]:
    """The passes that the normalise kernels make alone, by name."""
    x, rank = _OperandFactory(shape, dtype), len(shape) - 2
    window, padding = ((3, 2, 1),) * rank, [(1, 1), (1, 2), (2, 1)][-rank:]
    (((pooled_shape, _),),) = stages.infer_results([stages.max_pool(window, True)], shape, dtype)
    pooled = _OperandFactory(pooled_shape, dtype).make_activation()
    taps, image_scales = pooled.to(torch.int8), x.make_vector(by_image=True)[:, :1, *[None] * rank]
    chains = {
        "statistics": [x.make_batch_moments()],
        "sums": [*x.make_activation_grad("relu"), x.make_norm_sums()],
        "stochastic depth": [stages.mul(image_scales), _STORE],
        "bias gradient": [stages.reduce_sum()],
        "pool": [x.normalize(), stages.max_pool(window, taps=True), _STORE],
        "unpool": [stages.unpool(pooled, taps, window), _STORE],
        "expression": [stages.evaluate(_CENTRED_SINE, [x.make_vector()]), _STORE],
        "padding": [stages.pad("reflect", padding), _STORE],
        "average pool": [stages.sum_pool(window), stages.mul(1 / 9), _STORE],
        "upsampling": [x.normalize(), stages.upsample("linear", (2,) * rank), _STORE],
    }
    for name, function in _EXPRESSIONS.items():
        trace = trace_function(function, [dtype] * 2, [True] * 2, shape[1], len(shape))
        pair = ExpressionPair.from_trace(trace, [dtype] * 2, dtype, is_vector=[False, True])
        vectors = [x.make_vector()]
        chains[name] = [stages.evaluate(pair.forward, vectors), _STORE]
        gradient = stages.evaluate(pair.backward, vectors)
        chains[f"{name} gradient"] = [stages.load_aux(x.make_activation()), gradient, _STORE]
    for name in ACTIVATIONS:
        chains[name] = [x.normalize(), x.add_residual(), stages.activate(name), _STORE]
        chains[f"{name} gradient"] = [*x.make_norm_grad(name), _STORE]
    return {
        name: Case.from_program(Program("pointwise", (), tuple(chain)), x.make_activation())
        for name, chain in chains.items()
    }


def make_video_case(dtype: torch.dtype) -> Case:
    """A causal 3-D convolution of frames that are cropped in height, and so must be copied."""
    frames, weight = (
        torch.empty(shape, dtype=dtype, device="meta", memory_format=torch.channels_last_3d)
        for shape in ((1, 16, 3, 6, 5), (16, 16, 3, 3, 3))
    )
    params = make_default_params(3)._replace(padding=(2, 1, 1), extra_padding=(-2, 0, 0))
    program = Program("forward", (), (_STORE,), params)
    return Case.from_program(program, frames[:, :, :, 1:], weight)


def make_weights_case(dtype: torch.dtype) -> Case:
    """Float32 weights that are copied to `dtype`: with and without a transposition."""
    shapes = (40, 24, 3, 3), (72, 70, 1, 1), (8, 3, 7, 7)
    weights = (torch.empty(shape, device="meta") for shape in shapes)
    return Case.from_program(make_weights_program(dtype), *weights)


def make_widening_cases(shape: Shape, outputs: int) -> dict[str, Case]:
    """The calls of a 1x1 layer in bf16 whose batch norm takes its statistics from the input."""
    x, inputs = _OperandFactory(shape, torch.bfloat16), shape[1]
    y = x._replace(shape=(shape[0], outputs, *shape[2:]))
    input, weight = x.make_activation(), torch.empty(outputs, inputs, 1, 1, device="meta")
    backward_inputs = input, weight.bfloat16(), y.make_activation()
    w_cov = weight.new_empty(outputs + 1, inputs)
    from_x = input.new_empty(inputs, stages.MATRIX_PARTS * inputs)
    norm = Stage("normalize", (None, y.make_vector(), y.make_vector(), None), _EPS)
    epilogue = stages.add_product(input, from_x), stages.add_vector(x.make_vector()), _STORE
    statistics = Program("statistics", (), (y.make_batch_moments(),))
    gradients = Program("gradients", (), (norm,), weight_grad_dtype=weight.dtype)
    input_gradient = Program("backward", (), epilogue, needs=(True, False, False))
    cases = {
        "statistics": Case.from_program(statistics, input, weight),
        "gradients": Case.from_program(gradients, *backward_inputs, w_cov, y.make_vector()),
        "input gradient": Case.from_program(input_gradient, *backward_inputs),
    }
    return {f"{inputs}->{outputs} {name}": case for name, case in cases.items()}
