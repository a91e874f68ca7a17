"""The combinations of options and edge values that the planner reaches, each on whole numbers.

A fault may need two options at once, on a layer where some count happens to be 1. So many tiny
layers are planned, each configuration is described by its facts, and enough of them run to cover
every combination of the facts that shape the operands, and every pair of any facts.
"""

import functools
import itertools
import math
import random

import pytest
import torch
from forcing import assert_pass_exact, make_layer, simulate_small_device

from fastconv.ops.plain_conv import make_conv_problem
from fastconv.planning import ranking
from fastconv.planning.conv_operands import get_conv_operands
from fastconv.planning.gemm import common as gemm
from fastconv.planning.gemm.fprop import GemmFprop
from fastconv.planning.gemm.wgrad import GemmWgrad
from fastconv.problem import PASSES, get_output_shape
from fastconv.runtime import context

#: (input size, taps, stride, padding, dilation) of one axis.
AXES = [
    *((1, 1, 1, 0, 1), (8, 1, 1, 0, 1), (3, 1, 1, 1, 1), (4, 1, 2, 0, 1), (3, 1, 2, 0, 1)),
    *((2, 2, 2, 0, 1), (8, 2, 2, 0, 1), (4, 2, 2, 1, 1), (4, 4, 4, 0, 1), (7, 2, 3, 0, 1)),
    *((8, 3, 1, 1, 1), (3, 3, 1, 0, 1), (5, 4, 1, 0, 1), (8, 3, 2, 1, 1), (5, 3, 2, 0, 1)),
    *((5, 2, 1, 1, 2), (6, 2, 2, 1, 2), (1, 3, 1, 1, 1)),
]
#: (groups, input channels of a group, output channels of a group)
CHANNELS = [
    *(
        (1, 1, 2),
        (1, 2, 1),
        (1, 3, 8),
        (1, 8, 3),
        (1, 16, 16),
        (1, 24, 40),
        (1, 64, 64),
        (1, 2, 264),
    ),
    *((4, 2, 2), (2, 8, 8), (3, 5, 3), (2, 1, 1), (4, 1, 1), (2, 1, 2)),
]
SHARDS = 8
_IGNORED_TRAITS = ("tile", "fold", "clipped", "early")


def iter_tiny_layers():
    rng = random.Random(0)
    for w, (groups, c_in, c_out), _ in itertools.product(AXES, CHANNELS, range(3)):
        h = rng.choice((AXES[0], w, rng.choice(AXES)))
        plane, taps, *geometry = zip(h, w, strict=True)
        transposed = rng.random() < 0.2
        channels = (groups * c_in, c_out) if transposed else (groups * c_out, c_in)
        case = make_layer(
            (rng.choice((1, 2)), groups * c_in, *plane),
            (*channels, *taps),
            *geometry,
            groups,
            transposed=transposed,
            algorithm="direct" if groups > 1 and c_in == 1 else "implicit_gemm",
            dtype=rng.choice((torch.float16, torch.bfloat16, torch.float32)),
            channels_last=rng.random() < 0.5,
        )
        if min(get_output_shape(case.input, case.weight, case.params)) > 0:
            yield case


def get_operand_features(config, conv):
    """What decides how the operands are laid out and indexed."""
    if isinstance(config, GemmFprop):
        m = config.get_gemm(conv)
        return {
            "space-to-depth": bool(m.source.s2d),
            "unshuffled": m.source.unshuffles,
            "merged": m.merged > 1,
            "folded": m.rows > m.channels,
            "phases": m.phases > 1,
            "clipped": any(m.clipped),
            "one tap": m.taps == 1,
            "taps share a step": m.tap_channels < m.block_k,
            "under a vector wide": m.width < gemm.get_max_vector(conv.dtype),
            "unpacked": m.unpacked,
        }
    if isinstance(config, GemmWgrad):
        m = config.get_gemm(conv)
        return {
            "space-to-depth": bool(m.source.s2d),
            "unshuffled": m.source.unshuffles,
            "merged": config.merged > 1,
            "one tap": m.taps == 1,
            "pointwise": m.pointwise,
            "unpacked": config.x_unpacked,
            "tma": config.tma,
        }
    return {"phases": conv.h.phases * conv.w.phases > 1, "one tap": conv.weight.taps == 1}


def get_feature_combinations(config, conv):
    core = get_operand_features(config, conv)
    traits = {name: value for name, value in config.traits.items() if name not in _IGNORED_TRAITS}
    features = {
        **{name: value not in (None, False, 1) or value is True for name, value in traits.items()},
        **core,
        "fp32": conv.dtype is torch.float32,
        "channels_last": conv.y.channels_last,
        "dilated": abs(conv.w.dilation) > 1,
        "padded": conv.w.offset != 0,
        "one pixel": math.prod(conv.y.size[2:]) == 1,
    }
    present = sorted(name for name, value in features.items() if value)
    kind = type(config).__name__
    pairs = itertools.combinations_with_replacement(present, 2)
    return frozenset(
        {(kind, *filter(core.get, core), "and no other"), *((kind, *p) for p in pairs)}
    )


@functools.cache
def find_covering_runs(device):
    """(layer, device, pass, configuration) for each run, and the combinations that they cover."""
    offered = {}
    with simulate_small_device(device) as small:
        # Sums are split on a device with multiprocessors to spare, and loops persist on a full one.
        devices = itertools.cycle((small, small._replace(multiprocessors=64)))
        for case, device_properties in zip(iter_tiny_layers(), devices, strict=False):
            input, weight, bias, residual, grad = case.make_tensors("meta", fill=False)
            with case.use_precision():
                forward = make_conv_problem(
                    input, weight, case.params, bias=bias, residual=residual
                )
                backward = make_conv_problem(input, weight, case.params, grad=grad)
            for problem, pass_ in zip((forward, backward, backward), PASSES, strict=True):
                conv = get_conv_operands(problem, pass_)
                for config in ranking.iter_legal_configs(problem, pass_, device_properties):
                    # The interpreter's time goes by programs and by steps.
                    work = conv.weight.taps * conv.y.size.c * conv.h.phases * conv.w.phases
                    run = (work, case, device_properties, pass_, config.name)
                    key = get_feature_combinations(config, conv)
                    offered[key] = min(offered.get(key, run), run, key=lambda run: run[0])
    runs, covered = [], set()
    for key in sorted(offered, key=lambda key: (-len(key), offered[key][0], sorted(key))):
        if not key <= covered:
            covered |= key
            runs.append(offered[key][1:])
    return runs, covered


@pytest.mark.parametrize("shard", range(SHARDS))
def test_each_combination(device, shard):
    with simulate_small_device(device):
        for case, device_properties, pass_, name in find_covering_runs(device)[0][shard::SHARDS]:
            print(case, pass_, name)
            with case.use_precision(), context.override(device_properties=device_properties):
                assert_pass_exact(case.params, case.make_tensors(device), pass_, name)


def test_the_layers_above_reach_rare_combinations():
    assert find_covering_runs("cpu")[1] >= {
        ("GemmFprop", "space-to-depth", "one tap", "under a vector wide", "and no other"),
        ("GemmFprop", "folded", "merged"),
        ("GemmFprop", "phases", "split_k"),
        ("GemmFprop", "box", "space-to-depth"),
        ("GemmFprop", "merged", "unshuffled"),
        ("GemmWgrad", "merged", "tma"),
        ("GemmWgrad", "padded", "unshuffled"),
        ("GemmWgrad", "pointwise", "space-to-depth"),
    }


@pytest.mark.parametrize("transposed", [False, True])
def test_a_stride_that_leaves_one_tap_of_two_pixels(device, transposed):
    case = make_layer((1, 2, 1, 2), (1, 2, 1, 2), (1, 2), dtype=torch.float16)
    if transposed:
        case = make_layer((1, 1, 1, 1), (1, 2, 1, 2), (1, 2), dtype=torch.float16, transposed=True)
    tensors = case.make_tensors(device)
    tensors[1].fill_(1)
    tensors[4 if transposed else 0].view(-1).copy_(torch.tensor([1, 10, 100, 1000]))
    assert_pass_exact(case.params, tensors, "input_grad" if transposed else "forward", None)
