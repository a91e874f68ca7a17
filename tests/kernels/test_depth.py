"""3-D layers: each option of the kernels with a depth axis, against float64."""

import re

import pytest
import torch
from forcing import assert_pass_exact, get_traits, list_configs, make_layer, simulate_small_device
from triton.backends.compiler import GPUTarget

from fastconv import planning
from fastconv.bench.sass import read_cubin
from fastconv.ops.plain_conv import make_conv_problem
from fastconv.planning.device import H100
from fastconv.problem import PASSES
from fastconv.runtime import compiler

GEMM, LAST = {"algorithm": "implicit_gemm"}, {"channels_last": True}
CAUSAL = {"padding": (2, 1, 1), "extra_padding": (-2, 0, 0)}
LAYERS = {
    "dense": make_layer((2, 64, 3, 3, 8), (64, 64, 3, 3, 3), 1, 1, **LAST),
    "one causal frame": make_layer((1, 64, 1, 2, 4), (64, 64, 3, 3, 3), **CAUSAL, **LAST),
    "strided": make_layer((1, 64, 3, 4, 8), (64, 64, 3, 2, 3), 2, (1, 0, 1), **LAST),
    "upsampling": make_layer((1, 32, 2, 2, 4), (32, 16, 2, 2, 2), 2, transposed=True, **LAST),
    "stem": make_layer((1, 3, 3, 4, 16), (8, 3, 2, 3, 3), (1, 2, 2), 1, **GEMM),
    "narrow groups": make_layer((1, 16, 2, 4, 4), (16, 4, 2, 3, 3), 1, 1, groups=4, **GEMM, **LAST),
    "pointwise": make_layer((2, 32, 2, 2, 4), (16, 32, 1, 1, 1), **LAST),
    "depthwise": make_layer((2, 8, 3, 3, 4), (8, 1, 3, 3, 3), 1, 1, groups=8, **LAST),
    "causal depthwise": make_layer(
        (1, 4, 5, 2, 3), (4, 1, 3, 1, 2), 1, (2, 0, 0), groups=4, extra_padding=(-2, 0, 0), **LAST
    ),
}
SLOW_LAYERS = ("stem", "narrow groups", "pointwise", "one causal frame")


def select_covering_configs(configs):
    """The first configuration that has each option, alone and together with a box."""
    seen = set()
    for config in configs:
        has_box = getattr(config, "box", None) is not None
        options = {(has_box, *option) for option in get_traits(config)[1] if option[1] != "early"}
        if not options <= seen:
            seen |= options
            yield config


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_LAYERS)) for name in LAYERS],
)
def test_each_option_is_exact(device, name, pass_):
    case = LAYERS[name]
    tensors = case.make_tensors(device)
    with simulate_small_device(device) as properties:
        for config in select_covering_configs(
            list_configs(case.params, tensors, pass_, properties)
        ):
            print(config.name)
            assert_pass_exact(case.params, tensors, pass_, config.name)


@pytest.mark.parametrize(
    ("channels", "pattern"),
    [(96, "extra32-tma.*swap"), (88, "extra32-swap"), (176, "256w8.*extra64.*tma_epilogue")],
)
def test_tiles_with_extra_rows(device, channels, pattern):
    case = make_layer((1, 32, 2, 2, 4), (channels, 32, 2, 1, 3), 1, (1, 0, 1), **LAST)
    twin = case._replace(weight=(32, channels, 2, 1, 3), input=(1, channels, 2, 2, 4))
    with simulate_small_device(device) as properties:
        for layer, pass_ in ((case, "forward"), (twin, "input_grad")):
            tensors = layer.make_tensors(device)
            names = (c.name for c in list_configs(layer.params, tensors, pass_, properties))
            name = next(name for name in names if re.search(pattern, name))
            assert_pass_exact(layer.params, tensors, pass_, name)


@pytest.mark.parametrize(
    ("input", "out_channels", "options", "pattern"),
    [
        ((1, 64, 3, 2, 64), 32, {"padding": 1}, "32x64.*1x1x64"),
        ((1, 32, 2, 12, 18), 24, {"padding": (1, 0, 0)}, "32x32.*1x4x16"),
        ((9, 16, 2, 3, 3), 64, {"padding": (1, 3, 1), "dilation": (1, 2, 1)}, "64x32.*64x1x1"),
        ((1, 32, 3, 40), 16, {"padding": (0, 1), "stride": (1, 2)}, "16x32.*1x1x64"),
    ],
)
def test_weight_gradient_with_nine_taps(device, input, out_channels, options, pattern):
    weight = (out_channels, input[1], *[3] * (len(input) - 2))
    case = make_layer(input, weight, **options, **LAST)
    tensors = case.make_tensors(device)
    with simulate_small_device(device) as properties:
        names = (c.name for c in list_configs(case.params, tensors, "weight_grad", properties))
        name = next(name for name in names if re.search(f"{pattern}-taps9", name))
        assert_pass_exact(case.params, tensors, "weight_grad", name)


@pytest.mark.parametrize("name", ["stem", "narrow groups"])
def test_a_nan_stays_inside_its_window(device, name):
    case = LAYERS[name]
    tensors = case.make_tensors(device)
    tensors[0][0, 0, 0, 1, 2], tensors[0][-1, -1, -1, -1, -1] = torch.nan, torch.inf
    tensors[1][tensors[1] == 0] = 1  # PyTorch's kernels differ on zero times infinity.
    configs = list_configs(case.params, tensors, "forward", H100)
    config = next(c for c in configs if c.tile.block_m <= 32 and (c.s2d or c.merged > 1))
    assert_pass_exact(case.params, tensors, "forward", config.name)


@pytest.mark.parametrize("dim", [0, 2])
def test_tma_with_offsets_past_32_bits(device, dim):
    case = make_layer((2, 64, 2, 2, 4), (64, 64, 2, 1, 3), 1, (1, 0, 1), **LAST)
    tensors = case.make_tensors(device)
    for index in (0, 3, 4):
        tensors[index] = copy_with_large_rows(tensors[index], dim)
    with simulate_small_device(device) as properties:
        for pass_ in PASSES:
            configs = list_configs(case.params, tensors, pass_, properties)
            name = next(config.name for config in configs if "-tma" in config.name)
            assert_pass_exact(case.params, tensors, pass_, name)


def copy_with_large_rows(tensor, dim):
    """A copy that spans over 2³¹ elements along `dim`, with its frames still stacked."""
    strides, (_, _, frames, height, _) = list(tensor.stride()), tensor.shape
    if dim == 0:
        strides[0] = 2**31
    else:
        strides[3] = 2**31 // (frames * height - 1) // 4096 * 4096 + 4096
        strides[2] = height * strides[3]
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def make_model_layer(batch, in_channels, out_channels, *size, **options):
    input, weight = (batch, in_channels, *size), (out_channels, in_channels, 3, 3, 3)
    return make_layer(input, weight, **{"padding": 1, **options}, **LAST)


MODEL_LAYERS = {
    "96": make_model_layer(1, 96, 96, 4, 480, 832, **CAUSAL),
    "192": make_model_layer(1, 192, 192, 4, 240, 416, **CAUSAL),
    "256": make_model_layer(1, 256, 256, 9, 240, 360, **CAUSAL),
    "128, 64-bit": make_model_layer(1, 128, 128, 33, 720, 1280, **CAUSAL),
    "32": make_model_layer(2, 32, 32, 128, 128, 128),
    "64 to 32": make_model_layer(2, 64, 32, 128, 128, 128),
}


def make_default_plan(case, pass_):
    input, weight, bias, residual, grad = case.make_tensors("meta", fill=False)
    if pass_ == "forward":
        problem = make_conv_problem(input, weight, case.params, bias=bias, residual=residual)
        return planning.plan_forward(
            problem, H100, planning.get_default_config(problem, pass_, H100)
        )
    problem = make_conv_problem(input, weight, case.params, grad=grad)
    config, is_dgrad = planning.get_default_config(problem, pass_, H100), pass_ == "input_grad"
    return planning.plan_backward(problem, H100, (is_dgrad, not is_dgrad, False), config, config)


@pytest.mark.parametrize("pass_", ["forward", "input_grad"])
@pytest.mark.parametrize("name", MODEL_LAYERS)
def test_dense_layers_use_tma_and_copy_no_activation(name, pass_):
    *copies, convolution = make_default_plan(MODEL_LAYERS[name], pass_).launches
    assert convolution.uses_tma and convolution.int64_index == ("64-bit" in name)
    assert sum(copy.bytes_moved for copy in copies) < 2**21


@pytest.mark.parametrize("pass_", PASSES)
def test_depthwise_layers_run_in_strips_along_depth(pass_):
    case = make_layer((2, 32, 128, 128, 128), (32, 1, 3, 3, 3), 1, 1, groups=32, **LAST)
    assert make_default_plan(case, pass_).launches[0].name.startswith("strip_")


def test_192_channels_fill_their_tile():
    (config,) = make_default_plan(MODEL_LAYERS["192"], "forward").configs
    assert config.block_m == 192


@pytest.mark.parametrize("pass_", ["forward", "input_grad"])
def test_one_causal_frame_takes_a_third_of_the_steps(pass_):
    def count_mma_work(frames, **options):
        plan = make_default_plan(make_model_layer(1, 128, 128, frames, 512, 512, **options), pass_)
        work = plan.launches[-1].work()
        return work.queue * work.counts["mma_bytes"]

    unpadded = {"frames": 3, "padding": (0, 1, 1)}
    assert count_mma_work(1, **CAUSAL) == pytest.approx(count_mma_work(**unpadded) / 3, rel=0.05)


@pytest.mark.parametrize(
    ("name", "pass_"),
    [
        pytest.param(name, pass_, marks=[pytest.mark.slow] * ((name, pass_) != ("192", "forward")))
        for name in MODEL_LAYERS
        for pass_ in PASSES
    ],
)
def test_default_kernels_neither_spill_nor_race(name, pass_):
    launches = make_default_plan(MODEL_LAYERS[name], pass_).launches
    (launch,) = (launch for launch in launches if launch.name.startswith("gemm"))
    kernel = compiler.compile_kernel(compiler.make_specification(launch, GPUTarget("cuda", 90, 32)))
    code = read_cubin(kernel.kernel)
    assert not (code.spill_bytes or code.may_race or code.serialised)
    assert kernel.metadata.shared <= H100.shared_bytes
