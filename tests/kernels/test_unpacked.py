"""Operands that are rearranged as they are loaded, and so need no pass of `pack`."""

import pytest
import torch
from forcing import assert_pass_exact, list_configs, make_layer, run_pass, simulate_small_device

from fastconv import testing
from fastconv.bench.sass import read_cubin
from fastconv.ops import plain_conv
from fastconv.planning.device import H100
from fastconv.runtime import context
from fastconv.testing.observers import observe_plans

GEMM, LAST = {"algorithm": "implicit_gemm"}, {"channels_last": True}
STRIDED = {
    "1x1": make_layer((2, 40, 6, 16), (24, 40, 1, 1), 2),
    "1x1 to an odd plane": make_layer((3, 16, 6, 6), (72, 16, 1, 1), 2, dtype=torch.float16),
    "stem": make_layer((2, 3, 9, 12), (8, 3, 5, 7), 2, (1, 3), **GEMM),
    "stem, channels_last": make_layer((2, 3, 9, 12), (8, 3, 5, 7), 2, (1, 3), **GEMM, **LAST),
    "folded stem": make_layer((2, 3, 6, 24), (8, 3, 3, 3), 2, 1, **GEMM),
    "folded stem, channels_last": make_layer((2, 3, 6, 24), (16, 3, 3, 3), 2, 1, **GEMM, **LAST),
    "stem of one channel": make_layer((2, 1, 5, 16), (8, 1, 2, 6), (1, 4), (0, 1), **GEMM),
    "patchify": make_layer((2, 3, 4, 48), (24, 3, 2, 16), (2, 16), **GEMM),
    "patchify, channels_last": make_layer((2, 3, 4, 48), (24, 3, 2, 16), (2, 16), **GEMM, **LAST),
    "downsampling": make_layer((2, 40, 4, 12), (24, 40, 2, 2), 2),
    "grouped": make_layer((1, 32, 6, 8), (32, 4, 3, 3), 2, 1, groups=8, **GEMM),
}
#: In channels_last. Each has a form that rearranges its weights.
FORMS = {
    "grouped": make_layer((1, 32, 6, 8), (32, 4, 3, 3), 1, 1, groups=8, **GEMM, **LAST),
    "grouped, strided": make_layer((2, 32, 6, 7), (32, 8, 3, 3), 2, 1, groups=4, **LAST),
    "few channels": make_layer((2, 8, 5, 7), (16, 8, 3, 3), 1, 2, 2, **LAST),
    "upsampling": make_layer((2, 32, 3, 4), (32, 16, 2, 2), 2, transposed=True, **LAST),
}


def find_packed_buffers(case, tensors, pass_, name):
    """Checks the pass, and gives the tensors that it copied."""
    launches = []
    with observe_plans(lambda plan, _: launches.extend(plan.launches)):
        assert_pass_exact(case.params, tensors, pass_, name)
    return {
        p.buffer for launch in launches if launch.name == "pack" for p in launch.list_pointers()
    }


def select_one_per_combination(configs, *fields):
    """The cheapest configuration with each combination of these fields."""
    return {
        tuple(getattr(c, field, None) for field in fields): c for c in reversed(configs)
    }.values()


@pytest.mark.parametrize("pass_", ["forward", "weight_grad"])
@pytest.mark.parametrize("name", STRIDED)
def test_a_strided_layer_reads_its_input_in_place(device, name, pass_):
    case = STRIDED[name]
    tensors = case.make_tensors(device)
    with simulate_small_device(device) as device_properties:
        configs = [c for c in list_configs(case.params, tensors, pass_, device_properties) if c.s2d]
        assert configs
        for config in select_one_per_combination(configs, "merged", "fold", "box", "y_unpacked"):
            assert "input" not in find_packed_buffers(case, tensors, pass_, config.name), (
                config.name
            )


@pytest.mark.parametrize("name", ["1x1", "stem", "folded stem", "folded stem, channels_last"])
def test_the_pixels_that_come_along_spread_no_nan(device, name):
    case = STRIDED[name]
    tensors = case.make_tensors(device)
    tensors[0][0, 0, 2, 5], tensors[0][-1, -1, 0, -1] = torch.nan, torch.inf
    tensors[1][tensors[1] == 0] = 1  # PyTorch's kernels differ on zero times infinity.
    with simulate_small_device(device) as device_properties:
        configs = [
            c for c in list_configs(case.params, tensors, "forward", device_properties) if c.s2d
        ]
        config = max(configs, key=lambda config: config.fold.w)
        assert_pass_exact(case.params, tensors, "forward", config.name)


def test_no_pixel_is_read_past_the_end_of_a_view():
    case = make_layer((2, 16, 4, 8), (16, 16, 1, 1))
    tensors = case.make_tensors("meta", fill=False)
    tensors[0] = tensors[0].new_empty(2, 16, 4, 16)[..., ::2]
    assert not any(config.s2d for config in list_configs(case.params, tensors, "forward", H100))


@pytest.mark.parametrize("pass_", ["forward", "input_grad"])
@pytest.mark.parametrize("name", FORMS)
def test_channels_last_weights_are_read_in_place_in_every_form(device, name, pass_):
    case = FORMS[name]
    tensors = case.make_tensors(device)
    with simulate_small_device(device) as device_properties:
        configs = list_configs(case.params, tensors, pass_, device_properties)
        plain = [c for c in configs if name == "upsampling" or not c.box]
        for config in select_one_per_combination(plain, "merged", "fold", "box"):
            assert not find_packed_buffers(case, tensors, pass_, config.name), config.name


#: With how often each packs its weight.
MODEL_LAYERS = {
    "patchify": (make_layer((128, 3, 224, 224), (768, 3, 16, 16), 16, **LAST), 0),
    "grouped": (make_layer((128, 128, 56, 56), (128, 4, 3, 3), 1, 1, groups=32, **LAST), 0),
    "downsampling": (make_layer((128, 96, 56, 56), (192, 96, 2, 2), 2), 1),
    "strided 1x1": (make_layer((128, 256, 56, 56), (512, 256, 1, 1), 2), 0),
}


@pytest.mark.parametrize("name", MODEL_LAYERS)
def test_by_default_they_copy_no_image_and_load_asynchronously(name):
    case, weight_packs = MODEL_LAYERS[name]
    tensors = case.make_tensors("cpu", fill=False)
    with testing.dry_run(90) as launches:
        run_pass(case.params, [*tensors[:2], None, None, None], "forward")
        plain_conv.backward(tensors[4], *tensors[:2], case.params, (False, True, False))
    packs = [launch for launch in launches if launch.name == "pack"]
    assert len(packs) == weight_packs
    assert all(launch.bytes_moved <= 3 * tensors[1].nbytes for launch in packs)
    products = [read_cubin(launch.cubin) for launch in launches if launch.name.startswith("gemm")]
    assert len(products) == 2
    for code in products:
        assert code.copies_asynchronously and not (code.spill_bytes or code.may_race)
        assert not [opcode for opcode in code.loop if opcode.startswith("LDG.")]


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_fold_gives_a_stem_full_loads_of_its_input(channels_last):
    case = make_layer((128, 3, 224, 224), (32, 3, 3, 3), 2, 1, channels_last=channels_last)
    input, weight, *_ = tensors = case.make_tensors("cpu", fill=False)
    configs = list_configs(case.params, tensors, "forward", H100)
    folded = next(c.name for c in configs if "fold1x4-s2d" in c.name)
    with testing.dry_run(90) as launches, context.override(chooser=lambda *_: folded):
        plain_conv.forward(input, weight, None, None, case.params)
    pack, product = launches
    assert pack.bytes_moved < input.nbytes / 100
    loads = {op for op in read_cubin(product.cubin).opcodes if op.startswith(("LDGSTS", "UTMALDG"))}
    assert loads and all(op.endswith(".128") or op.startswith("UTMALDG") for op in loads)
