"""Every tile and every option of every kernel, forced, against float64."""

import functools

import pytest
import torch
from forcing import assert_pass_exact, get_traits, list_configs, make_layer, simulate_small_device
from parity import assert_exact

from fastconv.ops import aten, plain_conv
from fastconv.planning.banded import candidates as banded
from fastconv.planning.gemm import fprop_candidates, wgrad_candidates
from fastconv.problem import PASSES

GEMM, DIRECT = {"algorithm": "implicit_gemm"}, {"algorithm": "direct"}
LAST = {"channels_last": True}
LAYERS = {
    "narrow 1x1": make_layer((3, 24, 12, 20), (12, 24, 1, 1), dtype=torch.float16),
    "odd plane": make_layer((3, 40, 7, 7), (24, 40, 1, 1)),
    "one pixel": make_layer((5, 20, 1, 1), (6, 20, 1, 1), activation="relu6"),
    "channels_last 1x1": make_layer((2, 72, 9, 9), (40, 72, 1, 1), **LAST),
    "strided 1x1": make_layer((2, 32, 8, 16), (32, 32, 1, 1), 2),
    "nothing divides": make_layer((2, 33, 14, 21), (34, 33, 3, 3), (2, 3), (4, 5)),
    "dense": make_layer((2, 64, 8, 12), (64, 64, 3, 3), 1, 1),
    "dense strided": make_layer((4, 64, 8, 16), (64, 64, 3, 3), 2, 1, activation="relu"),
    "channels_last dilated": make_layer((1, 64, 9, 9), (72, 64, 3, 3), 1, 2, 2, **LAST),
    "lines of images": make_layer((64, 64, 1, 3), (64, 64, 1, 3), 1, (0, 1), **LAST),
    "lines of a row": make_layer((1, 64, 2, 60), (64, 64, 3, 1), 1, (1, 0), **LAST),
    "wide 1x1": make_layer((2, 264, 8, 17), (264, 264, 1, 1), activation="relu"),
    "stem": make_layer((2, 3, 16, 16), (16, 3, 7, 7), 2, 3, **GEMM),
    "patchify": make_layer((2, 3, 16, 16), (24, 3, 4, 4), 4, **GEMM),
    "upsampling": make_layer((2, 32, 4, 8), (32, 16, 2, 2), 2, transposed=True),
    "narrow groups": make_layer((1, 32, 8, 8), (32, 4, 3, 3), 1, 1, groups=8, **GEMM),
    "padded groups": make_layer((1, 18, 6, 7), (15, 6, 3, 3), 2, 1, groups=3, **GEMM),
    "tf32": make_layer((2, 40, 8, 8), (40, 40, 3, 3), 1, 1, dtype=torch.float32, **LAST),
    "tf32 1x1": make_layer((2, 40, 8, 8), (72, 40, 1, 1), dtype=torch.float32),
    "strict": make_layer((2, 70, 5, 6), (70, 70, 2, 1), dtype=torch.float32, tf32=False),
    "fp64": make_layer((2, 70, 5, 6), (70, 70, 1, 2), dtype=torch.float64),
    "depthwise": make_layer((3, 2, 18, 40), (2, 1, 3, 3), 1, 1, groups=2, activation="relu"),
    "depthwise strided": make_layer((9, 2, 14, 14), (2, 1, 3, 3), 2, 1, groups=2),
    "depthwise channels_last": make_layer((2, 24, 7, 9), (24, 1, 3, 3), 1, 1, groups=24, **LAST),
    "depthwise 15x15": make_layer((1, 2, 9, 16), (2, 1, 15, 15), 1, 7, groups=2),
    "direct dense": make_layer(
        (2, 3, 6, 8), (4, 3, 2, 3), (1, 2), 1, dtype=torch.float32, **DIRECT
    ),
}


@functools.cache
def choose_config_names(device):
    """Names for each layer and pass. Each tile comes once, and each option once for each layer."""
    chosen, tiles = {}, set()
    with simulate_small_device(device) as device_properties:
        for name, case in LAYERS.items():
            for pass_ in PASSES:
                options, chosen[name, pass_] = set(), []
                with case.use_precision():
                    configs = list_configs(
                        case.params, case.make_tensors("meta", False), pass_, device_properties
                    )
                for config in configs:
                    tile, its_options = get_traits(config)
                    tile = (type(config), tile, case.dtype.itemsize > 2 and not case.tf32)
                    if tile not in tiles or not its_options <= options:
                        chosen[name, pass_].append(config)
                    tiles.add(tile)
                    options |= its_options
    return chosen


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("name", LAYERS)
def test_forced_configurations(device, name, pass_):
    case, configs = LAYERS[name], choose_config_names(device)[name, pass_]
    assert configs
    with simulate_small_device(device), case.use_precision():
        for config in configs:
            print(config.name)
            assert_pass_exact(case.params, case.make_tensors(device), pass_, config.name)


def test_the_layers_above_reach_every_tile_and_option():
    configs = [config for configs in choose_config_names("cpu").values() for config in configs]

    def list_configs_of(kind):
        return [config for config in configs if isinstance(config, kind)]

    for module, kind, other_tiles in (
        (fprop_candidates, fprop_candidates.GemmFprop, ()),
        (wgrad_candidates, wgrad_candidates.GemmWgrad, wgrad_candidates.NINE_TAP_TILES),
    ):
        all_tiles = *module.TENSOR_CORE_TILES, *module.PLAIN_TILES, *other_tiles
        tiles = {tile[:3] for tile in all_tiles}
        assert {config.tile[:3] for config in list_configs_of(kind)} == tiles
    assert {config.patch for config in list_configs_of(banded.BandedFprop)} == set(banded.PATCHES)
    names = " ".join(config.name for config in configs)
    for option in ("tma", "persistent", "joined", "fold", "merge", "s2d", "taps", "rolled", "/"):
        assert option in names


@pytest.mark.parametrize("stride", [2, (1, 3)])
def test_a_relu_masks_a_gradient_that_is_read_with_a_stride(device, stride):
    case = make_layer((2, 8, 4, 4), (8, 8, 1, 1), stride, transposed=True)
    input, weight, _, gate, grad = tensors = case.make_tensors(device)
    actual = plain_conv.backward(grad, input, weight, case.params, (True,) * 3, gate)
    input, weight, _, gate, grad = (t.cpu().double() for t in tensors)
    assert_exact(actual, aten.backward(grad, input, weight, case.params, (True,) * 3, gate))


def test_grouped_weights_stored_with_their_output_channels_last(device):
    case = make_layer((1, 128, 8, 8), (128, 64, 3, 3), 1, 1, groups=2, **LAST)
    tensors = case.make_tensors(device)
    tensors[1] = tensors[1].permute(2, 3, 1, 0).contiguous().permute(3, 2, 0, 1)
    with simulate_small_device(device) as device_properties:
        names = [
            c.name for c in list_configs(case.params, tensors, "input_grad", device_properties)
        ]
        name = max(names, key=lambda name: "tma" in name)
        assert_pass_exact(case.params, tensors, "input_grad", name)


def test_one_tap_with_a_stride_too_long_to_unroll(device):
    case = make_layer((1, 2, 33, 33), (2, 1, 1, 1), 13, groups=2, dtype=torch.float32)
    assert_pass_exact(case.params, case.make_tensors(device), "input_grad", None)


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_residual_in_the_other_layout(device, groups, channels_last):
    case = make_layer(
        (1, 8, 8, 8), (8, 8 // groups, 3, 3), 1, 1, 1, groups, channels_last=channels_last
    )
    tensors = case.make_tensors(device)
    tensors[3] = case._replace(channels_last=not channels_last).make_tensors(device)[3]
    assert_pass_exact(case.params, tensors, "forward", None)


def test_a_single_channel_keeps_a_nan_inside_its_window(device):
    case = make_layer((1, 1, 8, 16), (1, 1, 5, 7), 1, (2, 3))
    tensors = case.make_tensors(device)
    tensors[0][0, 0, 1, 2] = torch.nan
    assert_pass_exact(case.params, tensors, "forward", None)
