"""Seeded random geometry, strides and configurations, against float64."""

import math
import os
import random

import pytest
import torch
from forcing import assert_pass_exact, list_configs, make_layer, simulate_small_device

from fastconv.problem import PASSES, get_output_shape

SEEDS = range(int(os.environ.get("FASTCONV_TEST_SEEDS", "60")))


def make_random_layer(rng):
    def choose_pair(*values):
        first = rng.choice(values)
        return first, first if rng.random() < 0.6 else rng.choice(values)

    groups = rng.choice((1, 1, 1, 2, 3, 8))
    c_in, c_out = (
        choose_pair(1, 1, 2, 3, 4, 8, 12, 17)
        if groups > 1
        else choose_pair(1, 3, 8, 17, 32, 40, 64)
    )
    algorithm = rng.choice(("direct", "implicit_gemm")) if c_in * c_out <= 9 else "auto"
    if c_in * c_out > 9 and min(c_in, c_out) <= 4:
        algorithm = "implicit_gemm"  # Direct kernels are slow to interpret with many channels.
    taps, stride, dilation = (
        choose_pair(1, 1, 2, 3, 3, 4, 5),
        choose_pair(1, 1, 1, 2, 2, 3, 4),
        choose_pair(1, 1, 1, 2, 3),
    )
    transposed = rng.random() < 0.25
    extra = tuple(rng.randrange(s) if transposed else int(rng.random() < 0.1) for s in stride)
    channels = (groups * c_in, c_out) if transposed else (groups * c_out, c_in)
    plane = choose_pair(1, 2, 4, 5) if transposed else choose_pair(1, 4, 6, 7, 8, 12, 16)
    case = make_layer(
        (rng.choice((1, 2, 3)), groups * c_in, *plane),
        (*channels, *taps),
        stride,
        choose_pair(0, 0, 1, 1, 2, 4),
        dilation,
        groups,
        transposed=transposed,
        extra_padding=extra,
        algorithm=algorithm,
        activation=rng.choice((None, "relu")),
        dtype=rng.choice((torch.bfloat16,) * 2 + (torch.float16, torch.float32, torch.float64)),
        channels_last=rng.random() < 0.4,
        tf32=rng.random() < 0.7,
    )
    valid = min(get_output_shape(case.input, case.weight, case.params)) > 0
    return case if valid else make_random_layer(rng)


def add_random_depth(case, rng):
    """`case` as a 3-D layer. Its depth may be causal, and have taps that read only padding."""
    params = case.params
    taps, stride, dilation = (
        rng.choice(values) for values in ((1, 2, 3, 3), (1, 1, 2, 3), (1, 1, 2))
    )
    padding = rng.choice((0, 0, 1, 1, 2, 3))
    extra = rng.randrange(stride) if params.transposed else rng.choice((0, 0, 1, -padding))
    depth = {"stride": stride, "padding": padding, "dilation": dilation, "extra_padding": extra}
    frames = rng.choice((1, 2) if params.transposed else (1, 2, 3, 4))
    volume = case._replace(
        input=(min(case.input[0], 2), case.input[1], frames, *case.input[2:]),
        weight=(*case.weight[:2], taps, *case.weight[2:]),
        params=params._replace(**{k: (v, *getattr(params, k)) for k, v in depth.items()}),
    )
    output = get_output_shape(volume.input, volume.weight, volume.params)
    return volume if 0 < output[2] <= 5 else add_random_depth(case, rng)


def to_strided_view(tensor, rng):
    """The same values, cut from a buffer of NaN in any order, with gaps and an offset."""
    order = rng.sample(range(tensor.dim()), tensor.dim())
    if tensor.dim() >= 4 and rng.random() < 0.6:
        order = rng.choice((range(tensor.dim()), (0, *range(2, tensor.dim()), 1)))
    strides, step = [0] * tensor.dim(), rng.choice((1, 1, 1, 2))
    for dim in reversed(order):
        strides[dim] = step
        step *= tensor.shape[dim] + rng.choice((0, 0, 1, 8))
    offset = rng.choice((0, 0, 1, 2, 8))
    buffer = tensor.new_full((step + offset,), torch.nan)
    return buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_layer(device, seed):
    rng = random.Random(seed)
    assert_random_configs_exact(make_random_layer(rng), rng, device)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("input", "weight", "padding", "groups"),
    [
        ((2, 16, 1, 24), (16, 1, 1, 4), (0, 3), 16),
        ((1, 8, 9, 8), (8, 1, 3, 3), (2, 2), 8),
        ((1, 16, 1, 24), (16, 16, 1, 3), (0, 2), 1),
        ((1, 16, 5, 8), (16, 16, 3, 2), (2, 1), 1),
    ],
)
def test_causal_padding_on_each_kernel(device, input, weight, padding, groups, channels_last):
    options = {"extra_padding": tuple(-n for n in padding), "channels_last": channels_last}
    case = make_layer(input, weight, 1, padding, 1, groups, **options)
    tensors = case.make_tensors(device)
    with simulate_small_device(device) as device_properties:
        for pass_ in PASSES:
            configs = list_configs(case.params, tensors, pass_, device_properties)
            kinds = {(type(c), getattr(c, "box", None) is None): c for c in configs[::-1]}
            for config in kinds.values():
                if (config.algorithm == "direct") == (groups > 1):
                    assert_pass_exact(case.params, tensors, pass_, config.name)


@pytest.mark.parametrize("seed", SEEDS[::8])
def test_random_3d_layer(device, seed):
    rng = random.Random(seed + 1000)
    while math.prod((case := make_random_layer(rng)).weight) * math.prod(case.input[2:]) > 2**16:
        pass  # Too slow to interpret with a third axis.
    assert_random_configs_exact(add_random_depth(case, rng), rng, device)


def assert_random_configs_exact(case, rng, device):
    tensors = [
        to_strided_view(t, rng) if rng.random() < 0.3 else t for t in case.make_tensors(device)
    ]
    if rng.random() < 0.5:
        tensors[3] = None
    with simulate_small_device(device) as device_properties, case.use_precision():
        for pass_ in PASSES:
            config = rng.choice(list_configs(case.params, tensors, pass_, device_properties)[:30])
            print(case, [t if t is None else t.stride() for t in tensors], pass_, config.name)
            assert_pass_exact(case.params, tensors, pass_, config.name)
