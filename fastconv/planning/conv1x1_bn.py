"""Plans for batch norm after a 1x1 layer whose output before the norm is never stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..kernels.common.epilogue import MATRIX_PARTS, View
from ..kernels.norm.conv1x1_bn import NormArguments, widening_mix, widening_rows
from ..kernels.norm.gram import GramTile, MatrixSizes, gram, project
from ..problem import Buffer, ConvParams, Pass, Problem, Stage
from .builder import PlanBuilder
from .chain import StageChain, to_kernel_view
from .conv_operands import get_conv_operands
from .device import DeviceProperties
from .merging import make_running_statistics
from .plan import Config, Const, Plan, Scalar, Strategy, make_multiple, specialize_one
from .reduction import Reduction
from .views import TensorView, annotate_divisibility, cdiv, merge_pixels, next_power_of_two

#: `widening_rows` holds a whole row of the weight.
_MAX_INPUTS = 1024
_STEP_PIXELS = 64
#: Minimum steps of a `gram` program. With fewer, its fp64 partials are larger than its input.
_MIN_STEPS = 4
#: Rows of a program in the small matrix products. Few, so that there are many programs.
_ROWS = 16
#: Output channels in one step of `widening_mix`.
_MIX_DEPTH = 64

# Timed in ResNet-50 on an H200, where 2.15 million bf16 elements move in a microsecond.
#: `gram` takes 0.13 to 0.17 ns for each pixel and tile of 64 channels. This is for one channel.
_GRAM_CHANNEL_COST = 5
#: A program of `project` takes 1.25 microseconds for each tile of the Gram matrix.
_PROJECT_TILE_COST = 2_700_000
#: `widening_mix` takes 17 ns for each output channel.
_MIX_OUTPUT_COST = 37_000
#: At the 600 TFLOP/s that the GEMM kernels reach.
_MULTIPLY_ADDS_PER_ELEMENT = 140

#: The candidates of the pass "statistics".
FROM_INPUT = Strategy("from_input", "from the input's covariance: the output is not stored twice")
FROM_OUTPUT = Strategy("from_output", "from the convolution's epilogue")


def supports_gram_form(params: ConvParams, weight_shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether `FROM_INPUT` is a candidate.

    bf16 only: `from_g` and `from_x` are stored in `dtype` and can exceed fp16's range, and their
    rounding would cost the wider dtypes precision.
    """
    outputs, inputs, *taps = weight_shape
    is_plain = params == ConvParams(params.stride, dilation=params.dilation)
    if not is_plain or taps != [1, 1] or dtype != torch.bfloat16:
        return False
    return 1 < int(inputs) <= min(int(outputs), _MAX_INPUTS)


def list_candidates(problem: Problem, pass_: Pass, device: DeviceProperties) -> tuple[Config, ...]:
    if not supports_gram_form(problem.params, problem.weight.shape, problem.dtype):
        return (FROM_OUTPUT,)
    return tuple(
        dict.fromkeys((get_default_config(problem, pass_, device), FROM_INPUT, FROM_OUTPUT))
    )


def get_default_config(problem: Problem, pass_: Pass, device: DeviceProperties) -> Config:
    """`problem.epilogue` has the stages after the norm, without operands. Sizes may be symbolic."""
    if not supports_gram_form(problem.params, problem.weight.shape, problem.dtype):
        return FROM_OUTPUT
    # FROM_OUTPUT writes the output, reads it three times, and writes and reads its gradient. But
    # with no residual it needs no other tensor for the activation's derivative, while FROM_INPUT
    # reads its result, or stores and reads the preactivation.
    kinds, saved_passes = [stage.kind for stage in problem.epilogue], 6
    if "activation" in kinds and "add" not in kinds:
        saved_passes -= kinds.count("store")
    (n, _, h, w), (outputs, inputs) = problem.output.shape, map(int, problem.weight.shape[:2])
    is_faster = is_gram_form_faster(outputs, inputs, n * h * w, saved_passes)
    return FROM_INPUT if is_faster else FROM_OUTPUT


def is_gram_form_faster(outputs: int, inputs: int, pixels: int, saved_passes: int) -> bool:
    """Whether `FROM_INPUT` should take less time than `FROM_OUTPUT`.

    It saves `saved_passes` over the output, and adds one over the input and about a dozen over the
    weight. Times are in the elements that could move meanwhile. The first tile of `project` and
    256 outputs of `widening_mix` are free: they take as long as the launches that they replace.
    """
    side = _choose_block(inputs)
    tiles = cdiv(inputs, side) ** 2
    saved = pixels * (saved_passes * outputs - inputs) - 12 * outputs * inputs
    latency = _PROJECT_TILE_COST * (tiles - 1) + _MIX_OUTPUT_COST * max(outputs - 256, 0)
    input_grad_cost = MATRIX_PARTS.value * inputs * inputs // _MULTIPLY_ADDS_PER_ELEMENT
    return saved > pixels * (_GRAM_CHANNEL_COST * side * tiles + input_grad_cost) + latency


def plan_statistics(
    input: Buffer,
    weight: Buffer,
    moments: Stage,
    results: Sequence[Buffer],
    device: DeviceProperties,
) -> Plan:
    """`results` are the mean, the variance, the rounded weight, and what backward needs."""
    builder, x = PlanBuilder(device), TensorView.from_buffer(*input)
    inputs, steps = x.size.c, cdiv(x.pixels, _STEP_PIXELS)
    steps_per_program = max(cdiv(steps, _count_gram_splits(device, inputs)), min(steps, _MIN_STEPS))
    splits, side = cdiv(steps, steps_per_program), _choose_block(inputs)
    elements = (inputs + 1) * inputs
    partials = builder.allocate(splits * elements, torch.float64)
    pivots = builder.allocate(inputs, torch.float32)
    p = _get_matrix_sizes(weight, x.pixels)
    int64_index = max(splits * steps_per_program * _STEP_PIXELS, x.pointer.span) >= 2**31
    (x,) = annotate_divisibility(*merge_pixels(x), columns=1)
    cuts = 2 if side == 64 else 1  # The widest tile has registers for half a step at a time.
    tile = GramTile(side, _STEP_PIXELS // cuts, inputs <= side)
    arguments: tuple[Any, ...]
    arguments = to_kernel_view(x), x.size, steps_per_program * cuts, partials, pivots, tile
    # Only sm_90 and sm_100 have MMAs that read their operands from shared memory.
    warps = 4 if tile.whole or device.capability // 10 in (9, 10) else 8
    programs = splits * cdiv(inputs, side) ** 2
    builder.add_simple_launch(gram, programs, warps, 1 + 2 * cuts, *arguments)

    total = partials
    if splits > 1:
        total = builder.allocate(elements, torch.float64)
        builder.add_reduction(Reduction(partials, splits, TensorView.from_vector(total)))
        builder.flush_reductions(allow_tail=True)
    (stage,) = StageChain.from_stages([moments], input.dtype).stages
    running = make_running_statistics(stage, torch.float32)
    outputs = map(_get_pointer, results)
    sizes = Const(_ROWS), Const(side)
    arguments = (total, pivots, _get_view(weight), *outputs, running, p, *sizes)
    builder.add_simple_launch(project, cdiv(p.outputs, _ROWS), max(side // 8, 4), 2, *arguments)
    return builder.finish(results, int64_index)


def plan_gradients(
    problem: Problem,
    config: Config,
    buffers: Sequence[Buffer],
    eps: float,
    results: Sequence[Buffer],
    device: DeviceProperties,
) -> Plan:
    """`problem` is the product ``g.T @ x``, as a weight gradient in fp32.

    `buffers` are the weight, `project`'s last result, the sum of g, the variance and, if there is
    one, the norm's weight. `results` are both weights' gradients, from_g, from_x and the shift.
    """
    builder, conv = PlanBuilder(device), get_conv_operands(problem, "weight_grad")
    weight, w_cov, g_sum, variance, *gamma = buffers
    p = _get_matrix_sizes(weight, conv.y.pixels)
    product = builder.allocate_filter(conv.weight.size, torch.float32)
    builder.add_pass(config, conv._replace(weight=product))
    partials, split_k, _ = builder.pop_reduction() or (product.pointer, 1, None)

    weight_grad, norm_grad, from_g, from_x, shift = results
    slopes = builder.allocate(2 * p.outputs, torch.float32)
    width = max(next_power_of_two(p.inputs), 32)
    vectors = _get_view(g_sum), _get_view(variance), _get_view(*gamma) if gamma else View()
    norm = NormArguments(*vectors, Scalar(eps, torch.float32))
    operands = _get_view(weight), _get_pointer(w_cov)
    targets = _get_view(weight_grad), _get_pointer(norm_grad), _get_pointer(from_g), slopes
    sizes = Const(2 * _MAX_INPUTS // width), Const(width)
    arguments: tuple[Any, ...] = (partials, split_k, *operands, norm, *targets, p, *sizes)
    builder.add_simple_launch(widening_rows, p.outputs, 4, 1, *arguments)

    targets = _get_pointer(from_g), slopes, _get_pointer(from_x), _get_pointer(shift)
    side = _choose_block(p.inputs)
    arguments = (*operands, norm.g_sum, *targets, p, Const(_ROWS), Const(side), Const(_MIX_DEPTH))
    programs = cdiv(p.inputs, _ROWS) * (cdiv(p.inputs, side) + 1)
    builder.add_simple_launch(widening_mix, programs, 4, 1, *arguments)
    return builder.finish(results)


def _choose_block(inputs: int) -> int:
    return min(max(next_power_of_two(inputs), 16), 64)


def _count_gram_splits(device: DeviceProperties, inputs: int) -> int:
    """Two programs a multiprocessor keep enough loads in flight."""
    return max(2 * device.multiprocessors // cdiv(inputs, _choose_block(inputs)) ** 2, 1)


def _get_matrix_sizes(weight: Buffer, pixels: int) -> MatrixSizes:
    outputs, inputs = weight.layout.shape[:2]
    return MatrixSizes(outputs, make_multiple(inputs, 1 if inputs % 8 else 8), pixels)


def _get_pointer(buffer: Buffer) -> Any:
    return TensorView.from_buffer(*buffer).pointer


def _get_view(buffer: Buffer) -> View:
    """Of a vector, or of a weight as a matrix."""
    pointer, _, (rows, columns, *_) = TensorView.from_buffer(*buffer)
    return View(pointer, make_multiple(rows, 1 if rows % 8 else 8), specialize_one(columns))
