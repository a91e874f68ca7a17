"""What the rules make of each way to write a model.

These test the rewritten graph, in fp64 on the CPU, where PyTorch does a fused call's arithmetic.
test_models.py runs fused models on our kernels.
"""

import pytest
import torch
import torch.nn.functional as F
from fusion_helpers import (
    Net,
    capture_report_entries,
    format_entries,
    fuse_and_check,
    make_input,
    prepare_model,
)
from networks import OperatorCounter, randomize_statistics
from timm.layers import BatchNormAct2d, Conv2dSame, StdConv2d
from torch import nn
from torch.nn.utils import parametrizations
from torchvision.models.convnext import CNBlock
from torchvision.ops import FrozenBatchNorm2d, SqueezeExcitation, StochasticDepth

import fastconv
from fastconv.passes import effects

ACTIVATIONS = [
    ("relu", nn.ReLU(inplace=True)),
    ("relu", torch.relu_),
    ("relu", lambda y: (y.relu_(), y)[1]),
    ("relu", lambda y: y.clamp(min=0)),
    ("relu6", nn.ReLU6(inplace=True)),
    ("relu6", F.relu6),
    ("leaky_relu", nn.LeakyReLU(0.2, inplace=True)),
    ("leaky_relu", lambda y: F.leaky_relu_(y, 0.3)),
    ("silu", nn.SiLU(inplace=True)),
    ("silu", lambda y: y * torch.sigmoid(y)),
    ("gelu", nn.GELU()),
    ("hardswish", nn.Hardswish(inplace=True)),
    ("gelu_tanh", nn.GELU("tanh")),
    ("mish", nn.Mish(inplace=True)),
    ("hardsigmoid", F.hardsigmoid),
    ("tanh", torch.tanh),
    ("sigmoid", lambda y: y.sigmoid_()),
]


def test_takes_batch_norm_a_sum_and_an_activation_in_any_spelling():
    model = Net(lambda m, x: [act(m.bn(m.a(x)) + x) for _, act in ACTIVATIONS])
    assert fuse_and_check(model).split(", ") == [
        f"conv2d+batch_norm+add+{n}" for n, _ in ACTIVATIONS
    ]


def test_other_activations_become_expressions():
    others = nn.ModuleList([nn.Hardtanh(0, 5), nn.PReLU(4), nn.ELU(inplace=True)])
    model = Net(lambda m, x: [m.b(act(m.bn(m.a(x)))) for act in m.others], others=others)
    expected = (f"conv2d+batch_norm+{name}, conv2d" for name in ("hardtanh", "prelu", "elu"))
    assert fuse_and_check(model) == ", ".join(expected)


def add_augmented(m, x):
    y = m.bn(m.a(x))
    y += m.b(x)
    return y


def add_into_shortcut(m, x):
    y = m.b(x).tanh()
    y += m.a(y)
    return y


def activate_as_statement(m, x):
    y = m.a(x)
    y.add_(x)
    F.relu(y, inplace=True)
    return y


def add_time_embedding(m, x):
    y = m.a(x)
    return F.silu(y + x[:, :, 0, 0].cos()[:, :, None, None]) / 2


def read_twice(m, x):
    y = m.a(x) + x
    return m.b(F.relu(m.bn(y))) + y


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: x + m.a(x), "conv2d+add"),
        (add_augmented, "conv2d, conv2d+batch_norm+add"),
        (add_into_shortcut, "conv2d+tanh, conv2d+add"),
        (activate_as_statement, "conv2d+add+relu"),
        (add_time_embedding, "(cos), conv2d+add+silu+div"),
        (read_twice, "conv2d+add+batch_norm+relu, conv2d+add"),
        (lambda m, x: 2 * F.relu(m.a(x)) + x.float() - 3, "(float), conv2d+relu+mul+add+sub"),
        (lambda m, x: x + m.b(x[..., :1, :1]), "conv2d, (add)"),
        (
            lambda m, x: (torch.add(m.a(x), x, alpha=2), 1 - m.a(x), 2 / m.a(x)),
            "conv2d+add, conv2d+sub, conv2d+div",
        ),
    ],
)
def test_arithmetic(function, expected):
    assert fuse_and_check(Net(function)) == expected


def modulate_later(m, x, overwrites=False):
    factor, y = m.b(x), m.a(x)
    normalized = m.group(y)
    if overwrites:
        y[:, :2].neg_()
    return factor * normalized + y[:1, :1]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (modulate_later, "group_norm+conv2d+mul+add"),
        (lambda m, x: m.group(m.a(x)).relu() * (1 + m.b(x)), "conv2d+add+group_norm+relu+mul"),
        (lambda m, x: m.group(m.a(x)) + m.b(x), "conv2d+group_norm+add"),
        (lambda m, x: modulate_later(m, x, overwrites=True), "conv2d+mul+add"),
        (lambda m, x: m.b(x) * m.group(m.a(x[:1])), "conv2d+mul"),
        (lambda m, x: m.group(m.a(x)) * m.b(x[:1]), "group_norm+mul"),
        (lambda m, x: m.b(x) * (y := m.group(m.a(x))) + y, "conv2d+mul+add"),
    ],
)
def test_a_norm_joins_the_convolution_that_modulates_it(function, expected):
    model = Net(lambda m, x: m.b(function(m, x)), group=nn.GroupNorm(2, 4))
    assert expected in fuse_and_check(model).removesuffix("+conv2d").split(", ")


def read_before_norm(m, x):
    y = m.a(x)
    return F.relu(m.bn(y)), y


def read_before_activation(m, x):
    y = m.bn(m.a(x))
    return y * torch.sigmoid(y)


def add_to_itself(m, x):
    y = m.a(x)
    return y + y


def read_update_through_view(m, x):
    y = m.a(x)
    half = y[:, :2]
    y.relu_()
    return half, y


def update_through_view(m, x):
    y = m.a(x)
    y.view(-1)[::2] *= 3
    return F.relu(y)


def update_through_data(m, x):
    y = m.a(x)
    data = y.data
    data += 1
    return y


def read_sum_through_alias(m, x):
    y = other = m.a(x)
    y += x
    return y, other * 2


def sum_into_input(m, x):
    x += m.a(x)
    return x


def overwrite_input_before_sum(m, x):
    y = m.a(x)
    x.mul_(2)
    return y + x


def overwrite_value_before_sum(m, x):
    z = m.b(x)
    y = m.a(z)
    return y + z.relu_()


def overwrite_shortcut_after_sum(m, x):
    z = m.b(x).tanh()
    y = m.a(x) + z
    z.zero_()
    return F.relu(y), z


def read_size_before_sum(m, x):
    y = m.a(x)
    return y + F.interpolate(x[..., :3], size=y.shape[2:])


def write_masked(m, x):
    y = m.a(x)
    y[y < 0] = 0.5
    return m.b(y)


def increment_counter(m, x):
    height = before = x.size(2)
    height += 1
    return m.a(x) * height + before


def write_through_dropout(m, x):
    y = m.a(x)
    return F.dropout(y, training=False).relu_(), y


def overwrite_copy(m, x):
    y = m.a(x)
    rows = y.permute(0, 2, 3, 1).reshape(-1, 4)  # A copy, but a view of a channels_last tensor.
    return rows.mul_(2).sum(), y * y


def overwrite_weight_before_sum(m, x):
    weight = m.b.weight.clone()
    y = F.conv2d(x, weight)
    return y + weight.mul_(2)[:, 0]


def write_with_out(m, x):
    y = m.a(x)
    torch.add(y, x, out=y)
    z = torch.empty_like(x)
    torch.mul(m.b(y), 2, out=z)
    return F.relu(y), z


def reshape_in_place(m, x):
    y = F.relu(m.b(m.bn(m.a(x))))
    y.transpose_(2, 3)
    return m.b(y)


def repeat_after_reshape_in_place(m, x):
    y = m.a(x).mean(2).unsqueeze_(2)
    return m.b(torch.cat([y.repeat(1, 1, 2, 1), x.new_empty(0).repeat(1), m.b(x)], 2))


def overwrite_concat_input(m, x):
    y, z = m.a(x), m.b(x)
    both = torch.cat([y, z], 1)
    y.zero_()
    return torch.cat([z, m.b(z)], 1).relu_(), both, z * 2


@pytest.mark.parametrize(
    "function",
    [
        read_before_norm,
        read_before_activation,
        add_to_itself,
        read_update_through_view,
        update_through_view,
        update_through_data,
        read_sum_through_alias,
        sum_into_input,
        overwrite_input_before_sum,
        overwrite_value_before_sum,
        overwrite_shortcut_after_sum,
        read_size_before_sum,
        write_masked,
        increment_counter,
        write_through_dropout,
        overwrite_copy,
        overwrite_weight_before_sum,
        write_with_out,
        reshape_in_place,
        repeat_after_reshape_in_place,
        overwrite_concat_input,
    ],
)
def test_shared_and_overwritten_values_keep_their_meaning(function):
    assert "conv2d" in fuse_and_check(Net(function))


def read_strides(m, x):
    return (
        {"features": [F.max_pool2d(m.a(x), 2)]},
        torch.cat([m.a(x), m.b(x)], 1),
        torch.cat([m.a(x), x], 1),
        m.a(x).chunk(2),
        m.a(m.b(x).contiguous()),
        m.a(x).permute(0, 2, 3, 1),
        x * m.a(x).cos(),
        m.a(x).stride(),
        m.a(x).as_strided((5,), (3,)),
        m.a(x).view(torch.int64)[..., :0].sum(),
        torch.rand_like(m.a(x)),
    )


@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("inputs", [torch.contiguous_format, torch.channels_last])
def test_callers_see_the_original_layout(weights, inputs):
    assert fuse_and_check(Net(read_strides).to(memory_format=weights), make_input(layout=inputs))


def test_views_that_need_nchw_still_work():
    def function(m, x):
        y = F.relu(m.a(x))
        return y.view(x.size(0), -1), F.linear(m.b(x).view(-1, 4), m.a.bias.expand(3, 4))

    assert fuse_and_check(Net(function)) == "conv2d+relu, conv2d, (linear)"


def test_outputs_share_memory_as_they_did():
    model = prepare_model(
        Net(lambda m, x: (y := m.a(x), y[:, :2], y.permute(0, 2, 3, 1).flatten(1)))
    )
    whole, half, flat = fastconv.fuse(model)(make_input())
    whole.zero_()
    assert not half.any()
    assert flat.all()


def test_channels_last_inside_costs_no_copy():
    def function(m, x):
        y = m.a(m.b(x).contiguous())
        return y, m.b(y).view(2, 4, -1).sum(2), m.b(x).flatten(1).sum(1), m.b(x).cos().sin()

    fused, x = fastconv.fuse(prepare_model(Net(function)).to("meta")), make_input().to("meta")
    with OperatorCounter() as counts:
        outputs = fused(x)
    assert outputs[0].is_contiguous()
    assert counts["fused"] == 5
    assert counts["clone"] == counts["copy"] == counts["to_copy"] == 0


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_kinds_of_convolution():
    layers = nn.ModuleList(
        [
            nn.Conv2d(4, 4, (2, 4), padding="same", dilation=(2, 1)),
            nn.Conv2d(4, 4, 3, 2, 1, groups=2, padding_mode="reflect"),
            nn.Conv2d(4, 4, 3, groups=4),
            nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, groups=2),
            fastconv.Conv2d(4, 4, 3),
            fastconv.convert(nn.ConvTranspose2d(4, 4, 2, 2)),
            Conv2dSame(4, 4, 3, stride=2),
            StdConv2d(4, 4, 3),
            parametrizations.weight_norm(nn.Conv2d(4, 4, 3)),
            parametrizations.spectral_norm(nn.Conv2d(4, 4, 3)),
        ]
    )
    model = Net(lambda m, x: [F.relu(m.bn(layer(x))) for layer in m.layers], layers=layers)
    assert fuse_and_check(model).count("2d+batch_norm+relu") == len(layers)


def test_a_signal_is_an_image_of_height_one():
    def function(m, x):
        y = F.gelu(m.norm(m.dense(F.pad(x, (1, 2)))) + m.a.bias[:, None]) * x[:, :1, :1]
        return m.up(F.silu(m.group(torch.cat([y, m.depthwise(y) + y], 1)))), m.depthwise(y).mean(-1)

    layers = {"dense": nn.Conv1d(4, 4, 4), "depthwise": nn.Conv1d(4, 4, 3, padding=1, groups=4)}
    norms = {"norm": nn.BatchNorm1d(4), "group": nn.GroupNorm(2, 8)}
    model = Net(function, up=nn.ConvTranspose1d(8, 2, 4, 2, 1), **layers, **norms)
    assert fuse_and_check(model, make_input(2, 4, 9)).split(", ") == [
        "pad+conv1d+batch_norm+add+gelu+mul+cat",
        "conv1d+add+cat",
        "statistics",
        "group_norm+silu+conv_transpose1d",
        "conv1d+mean",
    ]


@pytest.mark.parametrize(
    ("norm", "expected"),
    [
        (nn.BatchNorm2d(4, eps=0.1, affine=False), "conv2d+batch_norm"),
        (nn.SyncBatchNorm(4), "conv2d+batch_norm"),
        (BatchNormAct2d(4, act_layer=nn.SiLU), "conv2d+batch_norm+silu"),
        (FrozenBatchNorm2d(4), "conv2d+batch_norm"),
        (nn.Sequential(nn.Softplus(), FrozenBatchNorm2d(4)), "conv2d+softplus, (batch_norm)"),
        (nn.Sequential(nn.Dropout2d(), StochasticDepth(0.5, "row"), nn.ReLU()), "conv2d+relu"),
        (nn.BatchNorm2d(4, track_running_stats=False), "conv2d+batch_norm"),
        (nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU()), "conv2d+statistics, group_norm+silu"),
        (
            nn.Sequential(
                nn.InstanceNorm2d(4, affine=True), nn.ReLU(True), nn.Conv2d(4, 4, 3, 1, 1)
            ),
            "conv2d+statistics, instance_norm+relu+conv2d",
        ),
        (nn.InstanceNorm2d(4, track_running_stats=True), "conv2d+instance_norm"),
        (
            nn.Sequential(nn.AvgPool2d(2), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
            "conv2d, avg_pool2d+batch_norm+relu, max_pool2d",
        ),
        (
            nn.Sequential(nn.SiLU(), SqueezeExcitation(4, 2), nn.Conv2d(4, 4, 1)),
            "conv2d+silu+mean, conv2d+relu, conv2d+sigmoid, mul+conv2d",
        ),
    ],
)
def test_what_follows_a_convolution(norm, expected):
    assert fuse_and_check(nn.Sequential(nn.Conv2d(4, 4, 3), norm)) == expected


def test_arguments_are_read_by_each_spellings_own_signature():
    def function(m, x):
        vectors = m.bn.weight, m.bn.bias, m.bn.running_mean, m.bn.running_var
        return (
            torch.batch_norm(m.a(x), *vectors, False, 0.1, 0.5, False),
            torch.instance_norm(m.a(x), *vectors[:2], None, None, True, 0.1, 0.5, False),
            torch.batch_norm(m.a(x[:1, :, :1, :1]), *vectors[:2], None, None, True, 0, 0.5, False),
            torch.concatenate(tensors=[m.a(x), m.b(x)], axis=1),
            m.a(x).mean(axis=(2, 3), keepdims=True),
            torch.dropout(input=m.a(x), p=0.5, train=False).relu(),
        )

    assert fuse_and_check(Net(function)).split(", ") == [
        *("conv2d+batch_norm", "conv2d+statistics", "instance_norm", "conv2d", "(batch_norm)"),
        *("conv2d+cat", "conv2d+cat", "conv2d+mean", "conv2d+relu"),
    ]


def test_arithmetic_that_only_resembles_a_frozen_norm():
    def function(m, x):
        scale = m.bn.weight * (m.bn.running_var + 1e-5).rsqrt()
        along_the_width = m.b(x) * scale + (m.bn.bias - m.bn.running_mean * scale)
        scale = m.bn.weight * (m.bn.running_var + 1e-5).rsqrt()
        shift = m.bn.bias - m.bn.running_mean * m.bn.weight
        return along_the_width, m.b(x) * scale.view(4, 1, 1) + shift.view(4, 1, 1)

    assert fuse_and_check(Net(function), make_input(2, 4, 4, 4)) == "conv2d+mul+add, conv2d+mul+add"


def test_linear_layers_on_the_channels_are_convolutions():
    block = CNBlock(4, 0.5, 0.1)
    assert fuse_and_check(nn.Sequential(block)) == "conv2d, layer_norm, conv2d+gelu, conv2d+mul+add"


def test_padding_and_upsampling_before_a_convolution():
    up = nn.Upsample
    cases = [
        ("pad+conv2d", nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(4, 2, 3, 2)),
        ("pad+conv2d", nn.ZeroPad2d((1, 4, 2, 2)), nn.Conv2d(4, 2, 3, padding=1)),
        ("pad+conv2d", nn.ZeroPad2d((2, 0, 0, 0)), nn.Conv2d(4, 2, 3)),
        ("(pad), conv2d", nn.ConstantPad2d(1, 0.5), nn.Conv2d(4, 2, 3)),
        ("interpolate+conv2d", up(scale_factor=2), nn.Conv2d(4, 2, 3, padding=1)),
        ("interpolate+conv2d", up(scale_factor=(3, 2)), nn.Conv2d(4, 6, (3, 2), groups=2)),
        ("interpolate+conv2d", up((12, 20), mode="nearest-exact"), nn.Conv2d(4, 2, 1)),
        ("(interpolate), conv2d", up(scale_factor=2.1), nn.Conv2d(4, 2, 3)),
        ("(interpolate), conv2d", up(scale_factor=2, mode="bilinear"), nn.Conv2d(4, 2, 3)),
        ("(interpolate), conv2d", up(scale_factor=2), nn.Conv2d(4, 2, 3, 2)),
        # The filter outweighs the image.
        ("(interpolate), conv2d", up(scale_factor=2), nn.Conv2d(4, 64, 3)),
    ]
    pairs = nn.ModuleList(nn.Sequential(*case[1:]) for case in cases)
    model = Net(lambda m, x: [pair(x) for pair in m.pairs], pairs=pairs)
    assert fuse_and_check(model) == ", ".join(case[0] for case in cases)


def test_launches_store_into_a_concatenation():
    def function(m, x):
        pieces = list(F.silu(m.a(x)).chunk(2, 1))
        pieces.append(pieces[-1] + m.half_width(pieces[-1]))
        pooled = F.max_pool2d(pieces[-1], 3, 1, 1)
        return m.merge(torch.cat([*pieces, pooled, x, pooled], 1))

    model = Net(function, half_width=nn.Conv2d(2, 2, 1), merge=nn.Conv2d(14, 3, 1))
    assert fuse_and_check(model) == "conv2d+silu+cat, conv2d+add+cat, max_pool2d+cat, conv2d"


def test_the_repeat_of_einops_is_not_taken_for_the_method(monkeypatch):
    @torch.compiler.allow_in_graph
    def repeat(tensor, pattern):
        return tensor.repeat_interleave(2, 2)

    def function(m, x):
        return m.a(torch.cat([repeat(m.b(x), "n c h w -> n c (h 2) w"), x], 2))

    get_schemas = effects._get_schemas  # It gives no schema, and so no write, for einops.
    monkeypatch.setattr(effects, "_get_schemas", lambda f: [] if f is repeat else get_schemas(f))
    assert "(repeat)" in fuse_and_check(Net(function))


def test_a_sum_that_promotes_keeps_its_dtype():
    model = Net(lambda m, x: (m.a(x) + x.double(), m.a(x).add_(x.double()))).eval()
    x = make_input().float()
    torch.testing.assert_close(fastconv.fuse(model)(x), model(x), rtol=1e-5, atol=1e-5)


def test_autocast_gives_the_original_dtypes_and_casts_in_the_epilogue():
    def function(m, x):
        y = F.relu(m.frozen(m.a(x)))  # In fp32, as its buffers are.
        with torch.autocast("cpu", enabled=False):
            exact = m.b(y)
        return m.b(y) + y, m.b(x), exact

    model, x = (
        randomize_statistics(Net(function, frozen=FrozenBatchNorm2d(4))),
        make_input().float(),
    )
    with (
        torch.autocast("cpu", torch.bfloat16),
        torch.no_grad(),
        capture_report_entries() as entries,
    ):
        torch.testing.assert_close(fastconv.fuse(model)(x), model(x), rtol=0.05, atol=0.05)
    assert format_entries(entries) == "conv2d+batch_norm+relu, conv2d, conv2d+add, conv2d"


def test_a_tiny_variance_does_not_overflow_fp16():
    model = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.BatchNorm2d(1)).half().eval()
    nn.init.constant_(model[0].weight, 1000)
    model[1].running_var.zero_()
    x = torch.full((1, 1, 2, 2), 1e-3, dtype=torch.float16)
    torch.testing.assert_close(fastconv.fuse(model)(x), model(x))


def test_a_single_image_and_an_empty_batch_do_what_they_did():
    assert (
        fuse_and_check(Net(lambda m, x: m.b(x).relu()), make_input(4, 4, 5)) == "(conv2d), (relu)"
    )
    assert (
        fuse_and_check(Net(lambda m, x: m.bn(m.b(x))), make_input(0, 4, 4, 5))
        == "(conv2d), (batch_norm)"
    )


def test_resampling_after_a_convolution():
    up = nn.Upsample
    cases = [
        ("pad", nn.ReflectionPad2d((1, 2, 0, 3))),
        ("pad", nn.CircularPad2d(2)),
        ("(pad)", nn.ReplicationPad2d((-1, 1, 1, 1))),
        ("avg_pool2d", nn.AvgPool2d(3, 2, 1)),
        ("avg_pool2d", nn.AvgPool2d((2, 5), ceil_mode=True, count_include_pad=False)),
        ("(avg_pool2d)", nn.AvgPool2d(2, ceil_mode=True)),
        ("(avg_pool2d)", nn.AvgPool2d(3, 1, 1, count_include_pad=False)),
        ("(avg_pool2d)", nn.AvgPool2d(2, divisor_override=3)),
        ("interpolate", up((18, 5), mode="nearest-exact")),
        ("interpolate", up(scale_factor=2, mode="bilinear", align_corners=True)),
        ("(interpolate)", up(scale_factor=2.1, mode="bilinear")),
        ("(interpolate)", up(scale_factor=0.5)),
        ("(interpolate)", up(scale_factor=2, mode="bicubic")),
    ]
    layers = nn.ModuleList(layer for _, layer in cases)
    model = Net(lambda m, x: [layer(m.b(x)) for layer in m.layers], layers=layers)
    assert fuse_and_check(model) == ", ".join(f"conv2d, {name}" for name, _ in cases)


def test_pixel_shuffles():
    def make_case(*layers):
        return nn.Sequential(nn.Conv2d(4, 36, 3, padding=1), *layers)

    cases = {
        "conv2d+relu+cat, " * 2 + "pixel_shuffle": make_case(nn.PixelShuffle(2), nn.ReLU(True)),
        "conv2d+gelu+cat, " * 3 + "pixel_shuffle": make_case(nn.GELU(), nn.PixelShuffle(3)),
        # The further passes over the input would cost more than the shuffle.
        "conv2d, (pixel_shuffle)": nn.Sequential(nn.Conv2d(4, 4, 3), nn.PixelShuffle(2)),
        "pixel_unshuffle+conv2d": nn.Sequential(
            nn.ZeroPad2d((0, 1, 0, 0)), nn.PixelUnshuffle(2), nn.Conv2d(16, 2, 3, (1, 2), 1)
        ),
    }
    model = Net(lambda m, x: [case(x) for case in m.cases], cases=nn.ModuleList(cases.values()))
    assert fuse_and_check(model).replace("(pad), ", "") == ", ".join(cases)
