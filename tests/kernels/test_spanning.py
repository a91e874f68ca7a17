"""dgrad where the filter spans an axis, and the transposed layer's fprop, which is its twin."""

import math

import pytest
import torch
from forcing import assert_pass_exact, list_configs, make_layer

from fastconv import planning
from fastconv.ops.plain_conv import make_conv_problem
from fastconv.planning.conv_operands import get_conv_operands
from fastconv.planning.device import H100
from fastconv.planning.gemm.fprop import GemmFprop
from fastconv.problem import get_output_shape

LAST, FP32 = {"channels_last": True}, {"dtype": torch.float32}
#: Each with the most products that it may run for one that it needs.
MODEL_LAYERS = {
    "text": (make_layer((64, 1, 200, 300), (100, 1, 5, 300)), 2),
    "text, two to spare": (make_layer((64, 1, 200, 302), (100, 1, 5, 300)), 2),
    "fc6": (make_layer((64, 512, 7, 7), (4096, 512, 7, 7)), 2),
    "fc6 on 9x9": (make_layer((64, 512, 9, 9), (4096, 512, 7, 7), **LAST), 2),
    "strided": (make_layer((64, 64, 33, 33), (128, 64, 31, 31), 2, **LAST), 2.5),
    "dilated": (make_layer((32, 128, 40, 50), (128, 128, 3, 7), 1, (1, 0), (1, 8), **FP32), 2),
    "electrodes": (make_layer((64, 8, 64, 500), (16, 1, 64, 1), groups=8), 1.5),
    "global depthwise": (make_layer((64, 512, 7, 7), (512, 1, 7, 7), groups=512), 1.5),
    "nearly global": (make_layer((64, 512, 16, 16), (512, 1, 14, 14), groups=512, **LAST), 3),
    "depthwise upsampling": (make_layer((8, 21, 544, 544), (21, 1, 64, 64), 32, groups=21), 2),
    "short": (make_layer((256, 1, 400, 20), (32, 1, 1, 20)), 2),
}


def make_transposed_layer(case):
    """The transposed layer whose fprop is this layer's dgrad."""
    output = get_output_shape(case.input, case.weight, case.params)
    return case._replace(input=output, params=case.params._replace(transposed=True))


def count_fmas(problem, pass_):
    """Multiply-adds of the default plan, with those of masked lanes."""
    config, conv = (
        planning.get_default_config(problem, pass_, H100),
        get_conv_operands(problem, pass_),
    )
    if isinstance(config, GemmFprop):
        m, tile = config.get_gemm(conv), config.tile
        steps = m.steps * config.joined / (m.phases * config.split_k)
        return config.count_tiles(m) * steps * tile.block_m * tile.block_n * m.block_k
    _, h, w = config.get_source(conv, conv.x)
    steps = conv.weight.size.source * h.steps * w.steps
    return math.prod(config.count_blocks(conv)) * steps * config.count_fmas(conv)


@pytest.mark.parametrize("pass_", ["input_grad", "forward"])
@pytest.mark.parametrize("name", MODEL_LAYERS)
def test_products_stay_near_those_needed(name, pass_):
    case, most = MODEL_LAYERS[name]
    case = make_transposed_layer(case) if pass_ == "forward" else case
    input, weight, _, _, grad = case.make_tensors("meta", fill=False)
    problem = make_conv_problem(
        input, weight, case.params, grad=None if pass_ == "forward" else grad
    )
    assert count_fmas(problem, pass_) <= most * problem.flops / 2


SMALL = [
    make_layer((2, 1, 6, 12), (5, 1, 2, 12), algorithm="implicit_gemm"),
    make_layer((3, 8, 4, 3), (16, 8, 3, 3), **LAST),
    make_layer((2, 6, 3, 8), (4, 3, 2, 6), (1, 2), 1, groups=2, algorithm="implicit_gemm", **FP32),
    make_layer((2, 5, 1, 9), (3, 5, 1, 3), (1, 2), 0, (1, 3), algorithm="implicit_gemm"),
    make_layer((2, 4, 6, 9), (4, 1, 5, 8), groups=4, **LAST),
    make_layer((2, 2, 13, 4), (4, 1, 4, 2), (2, 1), 1, (4, 1), groups=2),
    make_layer((1, 2, 16, 28), (2, 1, 14, 14), (7, 14), 3, groups=2, **FP32),
]


@pytest.mark.parametrize("case", SMALL)
def test_each_form_is_right(device, case):
    for pass_, layer_ in (("input_grad", case), ("forward", make_transposed_layer(case))):
        tensors = layer_.make_tensors(device)
        forms = {}
        for config in list_configs(layer_.params, tensors, pass_, H100):
            form = (getattr(config, field, None) for field in ("fold", "clipped", "rolled"))
            forms.setdefault(tuple(form), config.name)
        for name in forms.values():
            print(pass_, name)
            assert_pass_exact(layer_.params, tensors, pass_, name)


def test_an_axis_folded_whole_keeps_a_nan_in_its_window(device):
    case = make_layer((1, 1, 1, 2), (1, 1, 1, 3), transposed=True, algorithm="implicit_gemm")
    tensors = case.make_tensors(device)
    tensors[0][..., 0] = torch.nan
    names = [config.name for config in list_configs(case.params, tensors, "forward", H100)]
    assert_pass_exact(case.params, tensors, "forward", next(n for n in names if "fold1x4" in n))
