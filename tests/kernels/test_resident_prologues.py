"""1x1 layers that compute their input as they load it, and programs that stay in one image."""

import pytest
import torch
from forcing import make_layer, simulate_small_device
from test_both_gradients import make_depthwise, make_norm_backward_stages
from test_stages import assert_as_reference, make_chain, make_operands

from fastconv import planning, stages, testing
from fastconv.bench.entries import BenchEntry
from fastconv.bench.layers import LayerSpec
from fastconv.bench.sass import read_cubin
from fastconv.planning.gemm.resident import GemmBackward, ResidentFprop
from fastconv.problem import get_output_shape
from fastconv.runtime import context
from fastconv.stages.program import Program

LAST, ALL = {"channels_last": True}, (True, True, True)
#: An image's last tile is full only where the name says so.
LAYERS = {
    "narrowing": make_layer((2, 40, 11, 13), (24, 40, 1, 1), **LAST),
    "full tiles": make_layer((2, 32, 16, 16), (32, 32, 1, 1), dtype=torch.float16, **LAST),
    "3-D head": make_layer((2, 16, 3, 7, 7), (3, 16, 1, 1, 1), **LAST),
    "one class": make_layer((2, 8, 10, 15), (1, 8, 1, 1), **LAST),
}


def make_input_prologue(device, shape, by_image):
    """A norm and an activation with exact results, which are not zero for an input of zero."""
    _, _, image_vector, vector, variance = make_operands(device, shape)
    mean = image_vector.float() if by_image else vector
    norm = stages.normalize(mean, variance * 0 + 0.75, vector, vector.abs() + 1, 0.25)
    return norm, stages.activate("relu")


def run_each_variant(program, *own):
    """Runs the cheapest resident configuration of each (`tma`, `one_image`), and returns those."""
    is_forward, variants = program.kind == "forward", {}
    own_pass, kind = ("forward", ResidentFprop) if is_forward else ("backward", GemmBackward)

    def choose(problem, pass_):
        if pass_ != own_pass:
            return None
        for config in planning.list_candidates(problem, pass_, device_properties):
            if isinstance(config, kind):
                variants.setdefault((config.tma, config.one_image), config.name)
        return list(variants.values())[index]

    index = 0
    with simulate_small_device(own[0].device.type) as device_properties:
        if device_properties.capability != 90:
            pytest.skip("needs Hopper's TMA")
        while index < max(len(variants), 1):
            with context.override(chooser=choose):
                names = assert_as_reference(program, *own)
            assert names[0] == ("resident_fprop" if is_forward else "gemm_dgrad_wgrad")
            assert "pack" not in names
            index += 1
    return set(variants)


@pytest.mark.parametrize("reduction", ["batch", "groups"])
@pytest.mark.parametrize("name", LAYERS)
def test_forward_with_a_norm_by_image(device, name, reduction):
    case = LAYERS[name]
    input, weight, *_ = case.make_tensors(device)
    epilogue = make_chain(reduction, device, get_output_shape(case.input, case.weight, case.params))
    prologue = make_input_prologue(device, input.shape, by_image=True)
    variants = run_each_variant(
        Program("forward", prologue, tuple(epilogue), case.params), input, weight
    )
    assert variants == ({(True, True)} if reduction == "groups" else {(True, True), (True, False)})


@pytest.mark.parametrize(
    ("name", "by_image", "is_grad_contiguous"),
    [
        ("narrowing", False, False),
        ("narrowing", True, False),
        ("full tiles", True, False),
        ("3-D head", True, False),
        ("3-D head", True, True),
        ("3-D head", False, True),
        ("one class", True, True),
    ],
)
def test_both_gradients_repeat_the_prologue_on_the_input(
    device, name, by_image, is_grad_contiguous
):
    case = LAYERS[name]
    input, weight, _, _, grad = case.make_tensors(device)
    input_prologue = make_input_prologue(device, input.shape, by_image)
    mean, variance, scale, shift = input_prologue[0].operands
    epilogue = (
        stages.store(),
        stages.round_to(),
        stages.load_aux(input, mean, variance, 0.25),
        stages.mul_activation_grad("relu", 0, scale, shift),
        stages.reduce_norm_sums(scale, int(by_image)),
    )
    prologue = () if is_grad_contiguous else make_norm_backward_stages(device, grad.shape)
    options = {"input_prologue": input_prologue, "weight_grad_dtype": torch.float32}
    program = Program("backward", prologue, epilogue, case.params, (True, True, False), **options)
    variants = run_each_variant(
        program, input, weight, grad.contiguous() if is_grad_contiguous else grad
    )
    other_variants = {(True, True), (False, True)} if by_image else {(True, False)}
    assert variants == {(False, False), *other_variants}


@pytest.mark.parametrize(
    "case",
    [
        make_layer((2, 16, 5, 6), (16, 16, 3, 3), 1, 1, **LAST),
        make_layer((2, 16, 6, 6), (16, 16, 1, 1), 2, **LAST),
        make_layer((2, 16, 3, 4), (16, 8, 2, 2), 2, transposed=True, **LAST),
        make_layer((2, 16, 4, 4), (16, 8, 1, 1), transposed=True, **LAST),
        make_layer((2, 8, 2, 3, 4), (8, 8, 3, 1, 3), 1, (1, 0, 1), dtype=torch.float32),
        make_depthwise((2, 8, 5, 6), 3, 1, 1, **LAST),
    ],
    ids=["dense", "strided", "upsampling", "transposed 1x1", "3-D", "depthwise"],
)
def test_any_weight_gradient_takes_a_prologue_on_the_input(device, case):
    input, weight, _, _, grad = case.make_tensors(device)
    program = Program(
        "backward",
        make_norm_backward_stages(device, grad.shape),
        (stages.store(),),
        case.params,
        ALL,
        input_prologue=make_input_prologue(device, input.shape, by_image=True),
    )
    assert any("wgrad" in name for name in assert_as_reference(program, input, weight, grad))


@pytest.mark.parametrize(("c_in", "c_out"), [(32, 3), (128, 32)])
@pytest.mark.parametrize("pass_", ["forward", "backward"])
def test_real_layers_compile_without_faults_or_scalar_shared_loads(c_in, c_out, pass_):
    layer = LayerSpec(batch=2, c_in=c_in, d=64, h=64, w=64, c_out=c_out, k_d=1, k_h=1, k_w=1)
    case = BenchEntry(layer, "bfloat16", "channels_last", pass_, epilogue="recomputed_input").case
    with testing.dry_run(90) as launches:
        case.run(case.make_tensors())
    assert launches[0].name == ("resident_fprop" if pass_ == "forward" else "gemm_dgrad_wgrad")
    code = read_cubin(launches[0].cubin)
    assert not code.spill_bytes and not code.may_race
    assert code.loop.count("LDS.U16") < 16
