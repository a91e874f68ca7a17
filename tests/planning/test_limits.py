"""What holds for the plans of any layer: bounded planning, code and workspace, and safe TMA."""

import contextlib
import math
import random
import sys

import pytest
import torch
from forcing import assert_pass_exact, make_layer

from fastconv import planning
from fastconv.kernels.direct.window import Stencil
from fastconv.ops.plain_conv import make_conv_problem
from fastconv.planning import ranking
from fastconv.planning.device import DEVICES, H100
from fastconv.planning.plan import Descriptor, list_leaves
from fastconv.problem import PASSES, get_output_shape
from fastconv.runtime import context

FP32, LAST = {"dtype": torch.float32}, {"channels_last": True}
EXTREMES = {
    "inverse STFT": make_layer(
        (4, 4098, 1, 431), (4098, 1, 1, 4096), (1, 1024), transposed=True, **FP32
    ),
    "STFT": make_layer((4, 1, 1, 441001), (4098, 1, 1, 4096), (1, 1024)),
    "long stride, depthwise": make_layer(
        (2, 8, 3, 9), (8, 1, 3, 3), 4096, groups=8, transposed=True
    ),
    "long stride, one tap": make_layer((2, 8, 9001, 9001), (8, 8, 1, 1), 3000),
    "upsampling by 32": make_layer((2, 21, 9, 9), (21, 1, 64, 64), 32, groups=21, transposed=True),
    "long filter": make_layer((2, 16, 1, 131072), (16, 1, 1, 65536), 1, (0, 32768), groups=16),
    "large filter": make_layer((2, 4, 600, 600), (4, 1, 255, 255), 1, 127, groups=4),
    "large dense filter": make_layer((2, 3, 600, 600), (8, 3, 129, 129), 2, 64),
    "wide dilation": make_layer((2, 64, 1, 40000), (64, 1, 1, 3), 1, (0, 8192), (1, 8192), 64),
    "tall dilation": make_layer((2, 64, 9000, 8), (64, 1, 7, 7), 1, 3, (1024, 1), 64),
    "many groups": make_layer((1, 32768, 8, 8), (32768, 8, 7, 7), 1, 3, groups=4096, **FP32),
    "very many groups": make_layer(
        (1, 720720, 4, 4), (720720, 2, 3, 3), 2, 1, groups=360360, **LAST
    ),
    "narrow groups": make_layer((37, 256, 51, 77), (256, 8, 5, 5), 2, 2, groups=32, **FP32),
}


def make_problems(case):
    input, weight, bias, _, grad = case.make_tensors("meta", fill=False)
    with case.use_precision():
        forward = make_conv_problem(input, weight, case.params, bias=bias)
        return forward, make_conv_problem(input, weight, case.params, grad=grad)


def make_plans(forward, backward, device_properties=H100, choose=planning.get_default_config):
    gradients = [choose(backward, pass_, device_properties) for pass_ in PASSES[1:]]
    if choose is planning.get_default_config:
        both = choose(backward, "backward", device_properties)
        gradients = gradients if both is planning.backward.SEPARATE else [both, both]
    return (
        planning.plan_forward(
            forward, device_properties, choose(forward, "forward", device_properties)
        ),
        planning.plan_backward(backward, device_properties, (True, True, True), *gradients),
    )


@contextlib.contextmanager
def count_executed_lines():
    """Lines of Python that run, loop iterations included: work, with no clock."""
    count, before = [0], sys.gettrace()

    def trace(frame, event, argument):
        count[0] += event == "line"
        return trace

    sys.settrace(trace)
    try:
        yield count
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("name", EXTREMES)
def test_planning_and_code_do_not_grow_with_the_geometry(name):
    both = make_problems(EXTREMES[name])
    with count_executed_lines() as lines:
        made = make_plans(*both)
    assert lines[0] < 300_000  # For all three passes. A line takes about 0.1 microseconds.
    for launch in (launch for plan in made for launch in plan.launches):
        tiles = (leaf for leaf in list_leaves(launch.arguments) if hasattr(leaf, "__dict__"))
        stencils = [s for tile in tiles for s in vars(tile).values() if isinstance(s, Stencil)]
        assert math.prod(sum(use >= 0 for use in s.uses) for s in stencils[:2]) <= 1600
        assert math.prod(s.outputs for s in stencils[:2]) <= 170


def make_random_large_layer(rng):
    groups = rng.choice((1, 1, 2, 3, 32, 4096, 30000))
    widths = (1, 3, 9, 64, 520, 4096) if groups < 4 else (1, 1, 2, 3, 5, 8, 9, 17, 33)
    c_in, c_out = rng.choice(widths), rng.choice(widths)
    taps, stride = rng.choice((1, 2, 3, 3, 7, 13)), rng.choice((1, 1, 2, 3))
    side = max(math.isqrt(rng.choice((2**20, 2**24, 2**27)) // (groups * max(c_in, c_out))), 1)
    transposed = rng.random() < 0.2
    channels = (groups * c_in, c_out) if transposed else (groups * c_out, c_in)
    case = make_layer(
        (rng.choice((1, 3, 8)), groups * c_in, side, side + rng.randrange(9)),
        (*channels, taps, taps),
        *(stride, rng.choice((0, taps // 2)), 1, groups),
        transposed=transposed,
        algorithm=rng.choice(("auto", "auto", "auto", "implicit_gemm", "direct")),
        dtype=rng.choice((torch.bfloat16, torch.float32, torch.float64)),
        channels_last=rng.random() < 0.5,
    )
    valid = min(get_output_shape(case.input, case.weight, case.params)) > 0
    return case if valid else make_random_large_layer(rng)


def count_packed_bytes(operand, dtype):
    """Channels are padded to whole 16-byte vectors."""
    channels = operand.shape[1]
    return operand.numel // channels * -(-channels * dtype.itemsize // 16) * 16


def test_workspace_is_one_packed_copy_of_each_operand_and_64_mib():
    rng = random.Random(0)

    def choose_any_config(problem, pass_, device_properties):
        return rng.choice(list(ranking.iter_legal_configs(problem, pass_, device_properties)))

    for case in (*EXTREMES.values(), *(make_random_large_layer(rng) for _ in range(120))):
        forward, backward = make_problems(case)
        operands = (forward.input, forward.weight, forward.output)
        x, w, y = (count_packed_bytes(operand, case.dtype) for operand in operands)
        for choose in (planning.get_default_config, choose_any_config):
            made = make_plans(forward, backward, choose=choose)
            for plan, packed in zip(made, (x + w, x + w + y), strict=True):
                assert plan.workspace_bytes <= packed + 64 * 2**20, (case, plan.configs)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(
    "case",
    [
        make_layer((2, 15, 5, 6), (6, 5, 3, 2), (2, 1), 1, groups=3, algorithm="implicit_gemm"),
        make_layer((2, 3, 4, 4), (3, 5, 3, 3), algorithm="implicit_gemm", transposed=True, **FP32),
        make_layer((1, 8, 3, 4), (8, 1, 3, 3), 1, 1, groups=8, **LAST),
    ],
)
def test_the_last_resort_needs_no_workspace_and_is_right(device, monkeypatch, case, pass_):
    monkeypatch.setattr(planning, "get_default_config", ranking.get_zero_workspace_config)
    tensors, sizes = case.make_tensors(device), []
    observers = (lambda plan, _: sizes.append(plan.workspace_bytes),)
    with case.use_precision(), context.override(tuned=False, observers=observers):
        assert_pass_exact(case.params, tensors, pass_, None)
    assert sizes == [0]


@pytest.mark.parametrize("capability", [90, 100, 120])
def test_blackwell_has_no_tma_on_tensors_under_128_kib(capability):
    extents = []
    for case in (
        make_layer((64, 64, 56, 56), (64, 64, 3, 3), 1, 1, **LAST),
        make_layer((1, 1024, 7, 7), (2048, 1024, 3, 3), 1, 1, **LAST),
        make_layer((37, 64, 40, 72), (128, 64, 1, 1)),
        make_layer((64, 256, 32, 32), (256, 256, 3, 3), 1, 1, **LAST),
    ):
        for plan in make_plans(*make_problems(case), DEVICES[capability]):
            arguments = [argument for launch in plan.launches for argument in launch.arguments]
            # The weights' descriptors are a tuple, with one for each accumulator.
            for leaf in (leaf for a in arguments for leaf in (a if type(a) is tuple else [a])):
                if isinstance(leaf, Descriptor):
                    steps = zip(leaf.shape, leaf.strides, strict=True)
                    extents.append(2 * sum((n - 1) * stride for n, stride in steps))
    assert (min(extents) < 128 * 1024) == (capability == 90)
