"""Every tile compiles for each architecture, and fits its shared memory."""

import itertools

import pytest
import torch
from forcing import get_traits, list_configs, make_layer, run_pass

from fastconv import stages, testing
from fastconv.bench import epilogues
from fastconv.bench.sass import read_cubin
from fastconv.ops import fused, plain_conv
from fastconv.ops.plain_conv import make_conv_problem
from fastconv.planning.device import DEVICES
from fastconv.planning.window.launches import Window
from fastconv.runtime import context
from fastconv.stages.program import Program

#: Deep sums, so that each tile has all its stages.
LAYERS = {
    "bf16": [
        make_layer((64, 256, 32, 32), (256, 256, 3, 3), 1, 1, channels_last=True),
        make_layer((64, 512, 32, 32), (32, 512, 1, 1)),
        make_layer((1, 512, 4, 4), (64, 512, 1, 1)),
    ],
    "tf32": [make_layer((64, 256, 32, 32), (256, 256, 1, 1), dtype=torch.float32)],
    "strict": [
        make_layer((1, 256, 8, 8), (64, 256, 3, 3), dtype=torch.float32, tf32=False),
        make_layer((1, 256, 8, 8), (64, 256, 3, 3), dtype=torch.float64),
    ],
    "depthwise": [make_layer((128, 8, 64, 64), (8, 1, 3, 3), 1, 1, groups=8, dtype=torch.float16)],
}
#: Unless the slow tests run too, sm_86 in bf16 stands for all that multiplies from registers.
FAST_CASES = ((90, "bf16"), (90, "tf32"), (90, "depthwise"), (86, "bf16"))
CASES = [
    pytest.param(*case, marks=[pytest.mark.slow] * (case not in FAST_CASES))
    for case in itertools.product(DEVICES, LAYERS)
]


@pytest.mark.parametrize("pass_", ["forward", "weight_grad"])
@pytest.mark.parametrize(("capability", "kind"), CASES)
def test_every_tile_compiles_and_fits(capability, kind, pass_):
    device_properties, seen = DEVICES[capability], set()
    for case in LAYERS[kind]:
        tensors = case.make_tensors("cpu", fill=False)
        with case.use_precision():
            for config in list_configs(case.params, tensors, pass_, device_properties):
                tile, options = get_traits(config)
                # Window blocks differ only in their unrolling, and long ones compile slowly.
                if isinstance(config, Window) and tile[1] != (2, 4, 1):
                    continue
                if new := {(case.dtype, trait) for trait in (tile, *options)} - seen:
                    seen |= new
                    forced = context.override(chooser=lambda *_, name=config.name: name)
                    with testing.dry_run(capability) as launches, forced:
                        run_pass(case.params, tensors, pass_)
                    assert launches, config.name
                    assert (
                        max(launch.shared_bytes for launch in launches)
                        <= device_properties.shared_bytes
                    )
                    if capability == 90:
                        assert not any(read_cubin(x.cubin).may_race for x in launches), config.name
    assert seen


def test_one_backward_pass_may_need_64_bit_offsets_while_the_other_uses_tma():
    case = make_layer((64, 256, 256, 256), (512, 256, 1, 1), 2, channels_last=True)
    input, weight, _, _, grad = case.make_tensors("cpu", fill=False)
    with testing.dry_run(90) as launches:
        plain_conv.backward(grad, input, weight, case.params, (True, True, False))
    assert {"gemm_fprop", "gemm_wgrad"} <= {launch.name for launch in launches}


def test_dry_run_refuses_an_unknown_capability():
    with pytest.raises(ValueError, match="capability must be one of"), testing.dry_run(75):
        pass


def make_block_case(name, *geometry, backward=False, **options):
    """A layer of 128 images in channels_last, with the chains that it has in a block."""
    channels, side, outputs, taps, stride, groups = geometry
    shapes = (128, channels, side, side), (outputs, channels // groups, taps, taps)
    case = make_layer(*shapes, stride, taps // 2, groups=groups, channels_last=True, **options)
    with case.use_precision():
        problem = make_conv_problem(*case.make_tensors("meta", fill=False)[:2], case.params)
    return epilogues.make_conv_case(name, problem, ["input_grad" if backward else "forward"], True)


def make_conv1x1_bn_case(part):
    return epilogues.make_widening_cases((128, 256, 14, 14), 1024)[f"256->1024 {part}"]


def make_pointwise_case(name, dtype):
    return epilogues.make_pointwise_cases((128, 64, 28, 28), dtype)[name]


FP16, FP32, FP64 = ({"dtype": dtype} for dtype in (torch.float16, torch.float32, torch.float64))
#: Each is near a limit of that device's registers or shared memory.
FUSED = {
    "mean after an activation": (90, lambda: make_block_case("squeeze", 512, 7, 512, 3, 1, 1)),
    "statistics by image": (
        90,
        lambda: make_block_case("group_norm", 128, 28, 128, 3, 1, 1, **FP16),
    ),
    "a folded mean": (90, lambda: make_block_case("squeeze", 256, 28, 256, 3, 1, 32)),
    "folded statistics": (90, lambda: make_block_case("batch_norm", 1024, 7, 1024, 3, 1, 32)),
    "statistics in TF32": (90, lambda: make_block_case("batch_norm", 256, 56, 64, 1, 1, 1, **FP32)),
    "statistics of a deep 1x1 layer": (
        90,
        lambda: make_block_case("batch_norm", 512, 28, 128, 1, 1, 1),
    ),
    "sums in TF32": (
        90,
        lambda: make_block_case("batch_norm_on_load", 512, 7, 512, 3, 1, 1, backward=True, **FP32),
    ),
    "sums in fp64": (
        80,
        lambda: make_block_case("batch_norm_on_load", 128, 28, 128, 3, 1, 1, backward=True, **FP64),
    ),
    "sums in a window": (
        86,
        lambda: make_block_case("batch_norm", 144, 56, 144, 5, 2, 144, backward=True),
    ),
    "a norm by image on load": (89, lambda: make_block_case("group_norm", 256, 56, 64, 1, 1, 1)),
    "a scale by image on load": (120, lambda: make_block_case("squeeze", 144, 56, 24, 1, 1, 1)),
    "covariance": (100, lambda: make_conv1x1_bn_case("statistics")),
    "gradients from the covariance": (90, lambda: make_conv1x1_bn_case("gradients")),
    "a second product": (90, lambda: make_conv1x1_bn_case("input gradient")),
    "pooling": (120, lambda: make_pointwise_case("pool", torch.float32)),
    "unpooling": (100, lambda: make_pointwise_case("unpool", torch.float16)),
}


@pytest.mark.parametrize("name", FUSED)
def test_fused_calls_neither_spill_nor_race(name):
    capability, case = FUSED[name][0], FUSED[name][1]()
    with case.activate(), testing.dry_run(capability) as launches:
        case.run(case.make_tensors())
    assert launches
    for launch in launches:
        code = read_cubin(launch.cubin)
        assert not (code.spill_bytes or code.may_race), launch.name
        assert launch.shared_bytes <= DEVICES[capability].shared_bytes


@pytest.mark.parametrize("capability", [80, 90])
def test_batch_norm_statistics_compile_for_bf16_weights(capability):
    input = torch.empty(128, 64, 56, 56, dtype=torch.bfloat16, memory_format=torch.channels_last)
    weight = torch.empty(256, 64, 1, 1, dtype=torch.bfloat16)
    with testing.dry_run(capability) as launches:
        fused.run_program(Program("statistics", epilogue=(stages.reduce_moments(),)), input, weight)
    assert "project" in {launch.name for launch in launches}
