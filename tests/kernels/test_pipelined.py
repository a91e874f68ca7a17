"""The kernels that load ahead in a loop: resident 1x1 layers, strips, and TMA epilogues."""

from dataclasses import replace

import pytest
import torch
from forcing import make_layer, simulate_small_device
from parity import assert_exact, expect_kernels, make_integers, make_normals
from test_both_gradients import make_depthwise, make_norm_backward_stages
from test_stages import assert_as_reference, make_chain, make_channels_last, make_operands

from fastconv import planning, stages
from fastconv.ops import fused
from fastconv.planning import backward, pointwise
from fastconv.planning.gemm.fprop import GemmFprop
from fastconv.planning.gemm.resident import ResidentFprop
from fastconv.planning.window.strip import Strip
from fastconv.problem import get_output_shape
from fastconv.runtime import context
from fastconv.stages.program import Program

LAST = {"channels_last": True}
#: Each has several steps for a program, and a last one that is not full unless its name says so.
LAYERS = {
    "widening": make_layer((5, 24, 9, 11), (96, 24, 1, 1), **LAST),
    "narrowing in chunks": make_layer(
        (5, 144, 9, 11), (24, 144, 1, 1), dtype=torch.float16, **LAST
    ),
    "full tiles": make_layer((4, 64, 8, 16), (72, 64, 1, 1), **LAST),
    "depthwise": make_depthwise((5, 24, 9, 11), 3, 1, 1, **LAST),
    "depthwise in whole blocks": make_depthwise((3, 8, 14, 14), 3, 1, 1, **LAST),
    "depthwise strided": make_depthwise((3, 8, 11, 12), 5, 2, 2, dtype=torch.float16, **LAST),
    "depthwise dilated": make_depthwise((2, 4, 8, 7), 3, 1, 2, 2, **LAST),
    "depthwise transposed": make_depthwise((2, 4, 4, 5), 4, 2, 1, transposed=True, **LAST),
    "dense": make_layer((2, 64, 6, 7), (72, 64, 3, 3), 1, 1, **LAST),
    "dense strided": make_layer((2, 64, 8, 12), (64, 64, 3, 3), 2, 1, **LAST),
}


def is_pipelined(config):
    if isinstance(config, GemmFprop):
        return config.tma_epilogue and config.box is not None and not config.swap
    return isinstance(config, ResidentFprop) or (isinstance(config, Strip) and config.stages > 1)


def run_pipelined(function, device):
    """Calls `function` with the cheapest such configuration, and at most two splits, forced."""
    chosen = []

    def choose(problem, pass_):
        offered = list(
            filter(is_pipelined, planning.list_candidates(problem, pass_, device_properties))
        )
        if pass_ == "backward" or (not offered and pass_ == "weight_grad"):
            return None
        resident = [config for config in offered if isinstance(config, ResidentFprop)]
        chosen.append((resident or offered)[0])
        return chosen[-1].name

    with simulate_small_device(device) as device_properties:
        device_properties = device_properties._replace(multiprocessors=1)
        if device_properties.capability < 90 and device == "cuda":
            pytest.skip("needs TMA")
        with context.override(device_properties=device_properties, chooser=choose):
            result = function()
    assert chosen
    return result


def get_kernel_name(name):
    if name.startswith("depthwise"):
        return "strip_fprop"
    return "gemm_fprop" if name.startswith("dense") else "resident_fprop"


@pytest.mark.parametrize("name", LAYERS)
def test_forward_with_a_residual_and_moments(device, name):
    case = LAYERS[name]
    input, weight, *_ = case.make_tensors(device)
    shape = get_output_shape(case.input, case.weight, case.params)
    residual, _, by_image, _, _ = make_operands(device, shape, case.dtype)
    epilogue = (
        stages.add(residual),
        stages.add_vector(by_image),
        *make_chain("batch", device, shape),
    )
    program = Program("forward", (), epilogue, case.params)
    names = run_pipelined(lambda: assert_as_reference(program, input, weight), device)
    assert get_kernel_name(name) in names


@pytest.mark.parametrize("name", LAYERS)
def test_separate_gradients_with_the_sums_of_a_norm(device, name):
    case = LAYERS[name]._replace(dtype=torch.bfloat16)
    input, weight, _, _, grad = case.make_tensors(device)
    epilogue = tuple(make_chain("gradient", device, input.shape))
    program = Program("backward", (), epilogue, case.params, (True, True, False))
    names = run_pipelined(lambda: assert_as_reference(program, input, weight, grad), device)
    assert get_kernel_name(name) in names
    assert ("strip_wgrad" in names) == name.startswith("depthwise")


@pytest.mark.parametrize("kind", ["inference", "groups"])
def test_strips_reduce_by_image(device, kind):
    case = LAYERS["depthwise"]
    input, weight, *_ = case.make_tensors(device)
    epilogue = tuple(make_chain(kind, device, case.input))
    program = Program("forward", (), epilogue, case.params)
    assert "strip_fprop" in run_pipelined(
        lambda: assert_as_reference(program, input, weight), device
    )


def test_a_resident_layer_runs_a_prologue_and_a_second_matrix(device):
    case = LAYERS["widening"]
    input, weight, _, _, grad = case.make_tensors(device)
    (matrix,) = make_integers(device, (24, stages.MATRIX_PARTS * 24), dtype=input.dtype)
    _, _, by_image, vector, _ = make_operands(device, input.shape)
    prologue = stages.mul_vector(by_image), stages.add_vector(vector)
    forward = Program("forward", prologue, (stages.store(),))
    epilogue = stages.add_product(input, matrix), stages.store()
    backward = Program("backward", (), epilogue, needs=(True, False, False))
    for program, *own in ((forward, input, weight), (backward, input, weight, grad)):
        names = run_pipelined(lambda: assert_as_reference(program, *own), device)  # noqa: B023
        assert list(names) == ["resident_fprop"]


@pytest.mark.parametrize(
    "name", ["widening", "full tiles", "depthwise", "depthwise in whole blocks"]
)
def test_both_gradients_mask_dx_with_the_loaded_input(device, monkeypatch, name):
    case = LAYERS[name]
    input, weight, _, _, grad = case.make_tensors(device)
    epilogue = (
        stages.load_aux(input),
        stages.mul_activation_grad("relu"),
        stages.store(),
        stages.reduce_sum(),
    )
    prologue = make_norm_backward_stages(device, grad.shape)
    program = Program("backward", prologue, epilogue, case.params, (True, True, True))

    def choose(problem, pass_, device_properties):
        return replace(
            backward.rank_configs(problem, device_properties, only_defaults=True)[0],
            split_k=2,
        )

    monkeypatch.setattr(backward, "get_default_config", choose)
    with simulate_small_device(device):
        assert assert_as_reference(program, input, weight, grad)[0].endswith("dgrad_wgrad")


@pytest.fixture
def pointwise_strips(device, monkeypatch):
    monkeypatch.setattr(pointwise, "_MIN_STRIP_ELEMENTS", 0)
    with simulate_small_device(device):
        yield


@pytest.mark.parametrize("kind", ["gradient", "batch", "groups"])
def test_pointwise_strips(device, pointwise_strips, kind):
    shape = (5, 40, 9, 7)
    (input,) = make_integers(device, shape, dtype=torch.bfloat16)
    program = Program("pointwise", (), tuple(make_chain(kind, device, shape)))
    assert_as_reference(program, make_channels_last(input), kernel="strip_pointwise")


@pytest.mark.parametrize(
    ("size", "window"),
    [
        *(((9, 8), window) for window in [(3, 2, 1), (2, 2, 0), (3, 2, 0), (1, 2, 0), (3, 1, 1)]),
        ((3, 4, 2), (3, 2, 1)),
        ((2, 3, 2), (2, 2, 0)),  # A block of two rows spans two frames.
    ],
    ids=str,
)
@pytest.mark.parametrize("has_taps", [True, False])
def test_pointwise_strips_unpool(device, pointwise_strips, size, window, has_taps):
    (input,) = make_integers(device, (2, 8, *size), dtype=torch.bfloat16)
    windows = (window,) * len(size)
    taps, pooled = fused.run_pointwise(
        make_channels_last(input), [stages.max_pool(windows, True), stages.store()]
    )
    epilogue = stages.unpool(pooled, taps if has_taps else None, windows), stages.store()
    zeros = input.new_zeros(()).expand(input.shape)
    assert_as_reference(Program("pointwise", (), epilogue), zeros, kernel="strip_pointwise")


@pytest.mark.parametrize("kernel", ["resident_fprop", "strip_fprop", "strip_pointwise"])
def test_carried_moments_of_constant_and_offset_channels(device, pointwise_strips, kernel):
    """Channels 0 to 3 are constant, and the others have a mean of 200 deviations."""
    (noise,) = make_normals(device, (6, 8, 12, 11), dtype=torch.float32)
    noise[:, :4] = 0
    levels = 200 + torch.arange(8, device=device)[:, None, None] / 8
    input, epilogue = (
        make_channels_last((levels + noise).half()),
        make_chain("batch", device, noise.shape),
    )
    if kernel == "resident_fprop":
        case, weight = (
            make_layer(input.shape, (8, 8, 1, 1)),
            torch.eye(8, device=device)[:, :, None, None],
        )
    else:
        case = make_depthwise(input.shape, 3, 1, 1)
        weight = torch.nn.functional.pad(torch.ones(8, 1, 1, 1, device=device), (1,) * 4)
    with expect_kernels() as names:
        if kernel == "strip_pointwise":
            _, mean, variance = fused.run_pointwise(input, epilogue)
        else:
            _, mean, variance = run_pipelined(
                lambda: fused.run_conv(input, weight.half(), case.params, epilogue), device
            )
    assert kernel in names
    expected_variance, expected_mean = torch.var_mean(input.double(), (0, 2, 3), correction=0)
    assert_exact([mean[:4], variance[:4]], [expected_mean[:4], expected_variance[:4]])
    torch.testing.assert_close(mean.double(), expected_mean, rtol=2e-7, atol=0)
    torch.testing.assert_close(variance.double(), expected_variance, rtol=2e-6, atol=0)


@pytest.mark.parametrize("name", ["widening", "narrowing in chunks", "depthwise strided"])
def test_a_nan_stays_inside_its_window(device, name):
    case = LAYERS[name]
    input, weight, *_ = case.make_tensors(device)
    input[0, 0, 0, 0] = input[1, -1, 4, -1] = input[-1, 3, -1, -1] = torch.nan
    program = Program("forward", (), (stages.store(),), case.params)
    names = run_pipelined(lambda: assert_as_reference(program, input, weight), device)
    assert get_kernel_name(name) in names
