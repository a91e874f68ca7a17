"""Sizes that share a choice: it must be legal, nearly as good as their own, and cheap to make."""

import random
import statistics
from unittest.mock import patch

import pytest
import torch
from forcing import assert_pass_exact, make_layer, simulate_small_device
from test_limits import make_plans, make_problems

from fastconv.planning import ranking
from fastconv.planning.builder import PlanBuilder
from fastconv.planning.size_classes import get_representative
from fastconv.problem import PASSES, TensorLayout

#: Input channels, output channels, taps, stride, groups.
KINDS = [
    *((3, 64, 7, 2, 1), (64, 256, 1, 1, 1), (256, 512, 1, 2, 1), (128, 128, 3, 1, 1)),
    *((256, 256, 3, 2, 1), (256, 256, 3, 1, 32), (96, 96, 3, 2, 96), (96, 96, 7, 1, 96)),
]


def make_sized_layer(kind, n, h, w, **options):
    c_in, c_out, taps, stride, groups = kind
    weight = (c_out, c_in // groups, taps, taps)
    return make_layer((n, c_in, h, w), weight, stride, taps // 2, 1, groups, **options)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_class_choice_costs_little_more_than_a_size_s_own(channels_last):
    rng, ratios = random.Random(0), []
    for kind in KINDS * 4:
        size = rng.randrange(1, 70), rng.randrange(9, 130), rng.randrange(9, 130)
        both = make_problems(make_sized_layer(kind, *size, channels_last=channels_last))
        own = make_plans(*both, choose=lambda *call: ranking.rank_defaults(*call)[0].config)
        of_class = make_plans(*both, choose=ranking.get_default_config)
        ratios.append(sum(p.cost for p in of_class) / sum(p.cost for p in own))
    assert statistics.geometric_mean(ratios) < 1.05
    assert max(ratios) < 1.35


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_size_of_a_known_class_drafts_only_its_own_plans(kind):
    make_plans(*make_problems(make_sized_layer(kind, 37, 51, 61)))
    both = make_problems(make_sized_layer(kind, 45, 67, 45))
    with patch.object(PlanBuilder, "finish", autospec=True, side_effect=PlanBuilder.finish) as spy:
        make_plans(*both)
    assert spy.call_count == 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_last_batch_runs_the_kernels_of_the_full_ones(kind):
    full, last = (
        make_plans(*make_problems(make_sized_layer(kind, n, 56, 56, channels_last=True)))
        for n in (128, 117)
    )
    for a, b in zip(full, last, strict=True):
        assert [config.family for config in a.configs] == [config.family for config in b.configs]


def test_a_representative_keeps_the_layout_and_irregular_strides_have_none():
    problem = make_problems(make_sized_layer(KINDS[3], 5, 31, 33))[0]
    of_a_wider_tensor = TensorLayout((5, 128, 31, 33), (31 * 33 * 200, 1, 33 * 200, 200), 8)
    n, c, h, w = (
        standard := get_representative(problem._replace(input=of_a_wider_tensor))
    ).input.shape
    assert (n, c) == (8, 128) and standard.output.shape == (8, 128, h, w) != problem.output.shape
    assert standard.input[1:] == ((h * w * 200, 1, w * 200, 200), 8)
    cropped = problem._replace(input=TensorLayout((5, 128, 31, 33), (128 * 1600, 1600, 40, 1)))
    assert get_representative(cropped) == cropped


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(
    "case",
    [
        make_sized_layer((64, 64, 3, 1, 1), 1, 16, 24, channels_last=True),
        make_sized_layer((64, 64, 3, 2, 1), 1, 20, 22, channels_last=True),
        make_sized_layer((64, 24, 1, 1, 1), 3, 10, 12),
        make_sized_layer((3, 8, 3, 2, 1), 1, 19, 22, dtype=torch.float16),
        make_sized_layer((2, 2, 7, 1, 2), 3, 11, 18),
    ],
)
def test_a_class_choice_is_right(device, case, pass_):
    assert get_representative(problem := make_problems(case)[0]) != problem
    with simulate_small_device(device):
        assert_pass_exact(case.params, case.make_tensors(device), pass_, None)
