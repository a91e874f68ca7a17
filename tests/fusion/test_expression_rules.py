"""Elementwise code and norms over channels that no rule names, against the model itself."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fusion_helpers import Net, capture_report_entries, format_entries, fuse_and_check, make_input
from parity import expect_kernels
from timm.models.convnext import ConvNeXtBlock
from torch import nn
from torchvision.models.convnext import CNBlock, LayerNorm2d

import fastconv

pytestmark = pytest.mark.usefixtures("reset_compiler", "skip_codegen")


def make_net(function):
    vectors = {name: nn.Parameter(torch.rand(4, 1, 1) + 0.5) for name in ("alpha", "beta")}
    return Net(function, prelu=nn.PReLU(4), slope=nn.PReLU(), wide=nn.Conv2d(4, 8, 1), **vectors)


def apply_snake(x, alpha):
    x = x.reshape(shape := x.shape)
    return (x + (alpha + 1e-9).reciprocal() * torch.sin(alpha * x).pow(2)).reshape(shape)


def apply_gate(y):
    first, second = y.chunk(2, 1)
    return first.tanh() * second.sigmoid()


def apply_layer_norm(m, y):
    mean = y.mean(1, keepdim=True)
    variance = (y - mean).pow(2).mean(1, keepdim=True)
    return m.alpha * ((y - mean) / torch.sqrt(variance + 1e-6)) + m.beta


def run_snake_block(m, x):
    y = m.a(x)
    return m.b(apply_snake(y, m.alpha)) + y


#: Each function, and its calls in inference.
MODELS = {
    "prelu": (lambda m, x: m.b(m.prelu(m.bn(m.a(x)))), "conv2d+batch_norm+prelu, conv2d"),
    "one slope": (lambda m, x: m.b(m.slope(m.a(x)) + x), "conv2d+prelu+add, conv2d"),
    "elu": (lambda m, x: m.b(F.elu(m.a(x), inplace=True)), "conv2d+elu, conv2d"),
    "snake": (run_snake_block, "conv2d+add+reciprocal+mul+sin+pow+mul+add, conv2d+add"),
    "quick gelu": (
        lambda m, x: m.b((y := m.a(x)) * torch.sigmoid(1.702 * y)),
        "conv2d+mul+sigmoid+mul, conv2d",
    ),
    "glu": (lambda m, x: m.b(F.glu(m.wide(x), 1)), "conv2d, sigmoid+mul+conv2d"),
    "gate": (lambda m, x: m.b(apply_gate(m.wide(x))), "conv2d, tanh+sigmoid+mul+conv2d"),
    "layer scale": (lambda m, x: m.b(m.a(x) * m.alpha + x), "conv2d+mul+add, conv2d"),
    "layer norm": (
        lambda m, x: m.b(apply_layer_norm(m, m.a(x))),
        "conv2d, mean+sub+pow+mean+sub+add+sqrt+div+mul+add, conv2d",
    ),
    "l2 norm": (
        lambda m, x: m.b(F.silu(F.normalize(m.a(x), dim=1) * 2 * m.alpha)),
        "conv2d, normalize+mul+mul+silu, conv2d",
    ),
}


def assert_same_gradients(model, compiled, x, before_backward=lambda module: None):
    """`compiled` shares its parameters with `model`. Returns the calls that were compiled."""

    def run(module):
        input = x.clone().requires_grad_()
        torch.manual_seed(0)
        module.zero_grad()
        output = module(input)
        before_backward(module)
        output.square().sum().backward()
        return [output, input.grad, *(parameter.grad for parameter in module.parameters())]

    expected = run(copy.deepcopy(model))
    with expect_kernels(), capture_report_entries() as entries:
        torch.testing.assert_close(run(compiled), expected, rtol=1e-9, atol=1e-9)
    return format_entries(entries)


def check_training(model, x, **options):
    model = model.double().to(x.device)
    return assert_same_gradients(model, torch.compile(model, backend="fastconv"), x, **options)


@pytest.mark.parametrize("name", MODELS)
def test_inference(name):
    function, expected = MODELS[name]
    assert fuse_and_check(make_net(function)) == expected


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("prelu", "snake", "glu") else pytest.mark.slow)
        for name in MODELS
    ],
)
def test_training(device, name):
    assert "(" not in check_training(make_net(MODELS[name][0]), make_input().to(device))


def test_convnext_in_training(device):
    stem = nn.Conv2d(4, 8, 2, 2), LayerNorm2d(8)
    model = nn.Sequential(*stem, CNBlock(8, 0.5, 0.3), LayerNorm2d(8), nn.Conv2d(8, 4, 1))
    block = "conv2d, layer_norm, conv2d+gelu, conv2d, mul+mul+add"
    expected = f"conv2d, layer_norm, {block}, layer_norm, conv2d"
    assert check_training(model, make_input().to(device)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("is_training", [False, True])
def test_convnext_v2(device, is_training):
    block = ConvNeXtBlock(4, kernel_size=3, mlp_ratio=2, use_grn=True, ls_init_value=None)
    for vector in block.mlp.grn.parameters():
        nn.init.normal_(vector)
    check = check_training if is_training else fuse_and_check
    calls = check(nn.Sequential(block).to(device), make_input().to(device))
    assert "(linear)" not in calls and "(norm)" not in calls and "mul+addcmul+add" in calls


@pytest.mark.slow
def test_a_3d_rms_norm_and_an_expression_that_only_inductor_reads(device):
    def function(m, x):
        y = m.second(F.silu(F.normalize(m.first(x), dim=1) * 2 * m.alpha[..., None]))
        return apply_snake(y, m.beta[..., None]).sum(2)

    model = make_net(function)
    model.first, model.second = nn.Conv3d(4, 4, 1), nn.Conv3d(4, 4, 3, padding=1)
    calls = check_training(model, make_input(2, 4, 3, 4, 5).to(device))
    assert calls.startswith("conv3d, normalize+mul+mul+silu, conv3d, add+reciprocal+mul+sin")


def test_a_1d_block_with_rms_norm_and_its_scale_on_the_last_dimension():
    def function(m, x):
        y = m.conv(x).transpose(1, 2)
        return (m.alpha.flatten() * m.linear(F.elu(m.norm(y)))).transpose(1, 2) + x

    model = make_net(function)
    model.conv, model.norm, model.linear = nn.Conv1d(4, 4, 1), nn.RMSNorm(4), nn.Linear(4, 4)
    calls = fuse_and_check(model, make_input(2, 4, 4))
    assert calls == "conv1d, rms_norm+elu, conv1d+mul+add"


def test_a_norm_over_channels_joins_a_convolution_whose_tile_has_them_all(device):
    model = nn.Sequential(nn.Conv2d(32, 96, 3), LayerNorm2d(96), nn.SiLU()).eval()
    model, x = model.to(device, torch.bfloat16), make_input(2, 32, 6, 6).to(device, torch.bfloat16)
    expected = copy.deepcopy(model).double()(x.double())
    with torch.no_grad(), expect_kernels() as names, capture_report_entries() as entries:
        actual = fastconv.fuse(model)(x)
    assert format_entries(entries) == "conv2d+layer_norm+silu" and "pointwise" not in names
    torch.testing.assert_close(actual.double(), expected, rtol=2**-8, atol=1e-5)


@pytest.mark.slow
def test_convnext_under_autocast_is_as_accurate_as_eager(device):
    """Its residual stream is in float32, so the joined calls store several dtypes."""
    torch.manual_seed(0)
    blocks = CNBlock(16, 0.5, 0), CNBlock(16, 0.5, 0)
    model = nn.Sequential(nn.Conv2d(4, 16, 1), *blocks, nn.Conv2d(16, 4, 1)).to(device)
    x = make_input().to(device)

    def run(module, input):
        with torch.autocast(device, torch.bfloat16, enabled=input.dtype == torch.float32):
            output = module(input)
        grads = torch.autograd.grad(output.double().square().sum(), list(module.parameters()))
        return [tensor.double() for tensor in (output, *grads)]

    exact, eager = run(copy.deepcopy(model).double(), x), run(model, x.float())
    with expect_kernels():
        actual = run(torch.compile(model, backend="fastconv"), x.float())
    for ours, theirs, reference in zip(actual, eager, exact, strict=True):
        assert (ours - reference).norm() <= 2 * (theirs - reference).norm()


def overwrite_before_second_read(m, x):
    y = m.a(x)
    sine = y.sin()
    y.add_(1)
    return sine * y.cos()


def overwrite_the_operand(m, x):
    shift = x.clone()
    difference = m.a(x) - shift
    shift.zero_()
    return difference.exp() + shift


def overwrite_through_a_view(m, x):
    y = m.a(x)
    view = y[:, :2]
    return F.elu(y, inplace=True), view


@pytest.mark.parametrize(
    "function",
    [
        overwrite_before_second_read,
        lambda m, x: (y := m.a(x)).to(y.dtype, copy=True).mul_(2).sin() + y,
        lambda m, x: m.a(x).half().abs().view(torch.bfloat16).neg(),
        lambda m, x: (y := m.a(x)) * torch.linalg.vector_norm(x=y, dim=(2, 3), keepdim=True),
        overwrite_the_operand,
        overwrite_through_a_view,
        lambda m, x: ((s := m.a(x).sin()).exp(), s),
        lambda m, x: (y := m.a(x)) - y.transpose(2, 3).sin(),
        lambda m, x: (y := m.a(x)) - y.mean(3, keepdim=True),
        lambda m, x: (y := m.a(x)) - y[:, :, :2].cos().sum(2, keepdim=True),
        lambda m, x: (y := m.a(x)) / m.alpha.sum(1, keepdim=True).exp() - y,
        lambda m, x: m.a(x).sin() * m.alpha.flatten(),  # It broadcasts along the width.
        lambda m, x: m.a(x).sin() > 0,
        lambda m, x: F.layer_norm(m.a(x), (4,)),
        lambda m, x: F.layer_norm(m.a(x).permute(0, 2, 3, 1), (4, 4)).permute(0, 3, 1, 2),
        lambda m, x: ((y := m.a(x).movedim(1, -1)) - y.mean(1, True)).movedim(-1, 1),
        lambda m, x: ((y := m.a(x).movedim(1, -1)) - y.sum(-1)).movedim(-1, 1),
        lambda m, x: m.a(x).movedim(1, -1).sum(-1, True).movedim(-1, 1),
    ],
)
def test_aliases_and_other_dimensions_keep_their_meaning(function):
    fuse_and_check(make_net(function), make_input(4, 4, 4, 4))


def permute_without_gradient(m, x):
    y = m.a(x)
    with torch.no_grad():
        permuted = y.permute(0, 2, 3, 1)
    return F.layer_norm(permuted, (4,)).permute(0, 3, 1, 2) * y


def view_without_gradient(m, x):
    y = m.a(x)
    with torch.no_grad():
        view = y.view(y.shape)
    return view.sin() * y


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: (y := m.a(x)).detach().sin().exp() + m.b(y),
        permute_without_gradient,
        view_without_gradient,
    ],
)
def test_a_stopped_gradient_stays_stopped(device, function):
    check_training(make_net(function), make_input().to(device))


def test_parameters_with_equal_gradients_accumulate_separately(device):
    model = make_net(lambda m, x: m.b((m.a(x) - m.alpha - m.beta).sin())).to(device, torch.float64)
    x, reference = make_input().to(device), copy.deepcopy(model)
    for module in [torch.compile(model, backend="fastconv"), reference] * 2:
        module(x).sum().backward()
    torch.testing.assert_close(*((m.alpha.grad, m.beta.grad) for m in (model, reference)))


@pytest.mark.parametrize(("precision", "expected"), [("ieee", "(linear)"), ("tf32", "conv2d")])
def test_an_fp32_linear_layer_is_a_convolution_only_if_it_may_use_tf32(
    device, request, precision, expected
):
    def function(m, x):
        return m.linear(m.a(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = precision
    model = Net(function, linear=nn.Linear(4, 4)).to(device).eval()
    report = fastconv.fusion_report(model, make_input().to(device, torch.float32))
    assert format_entries(report.entries) == f"conv2d, {expected}"


@pytest.mark.slow
def test_backward_reads_the_forward_values_of_a_parameter_that_eager_does_not_save(device):
    def update(module):
        with torch.no_grad():
            module.alpha.add_(1)

    model = make_net(lambda m, x: m.b((m.a(x) - m.alpha).sin()))
    calls = check_training(model, make_input().to(device), before_backward=update)
    assert calls == "conv2d, sub+sin, conv2d"


@pytest.mark.slow
def test_one_graph_takes_any_size(device):
    model = make_net(run_snake_block).double().to(device)
    compiled = torch.compile(model, backend="fastconv", dynamic=True)
    assert "(" not in assert_same_gradients(model, compiled, make_input(3, 4, 6, 5).to(device))
    assert assert_same_gradients(model, compiled, make_input(2, 4, 7, 9).to(device)) == ""


def test_an_export_keeps_the_gradients_of_eager(device):
    def function(m, x):
        y = 100 * m.a(x)  # The unselected branch of ELU overflows.
        return m.b(F.elu(100 * y) * m.alpha + (y.round() - y).detach())

    model, x = make_net(function).to(device, torch.float64).eval(), make_input().to(device)
    with torch.no_grad():
        program = torch.export.export(fastconv.fuse(model), (x,))
    assert "expression" in str(program.graph)
    grads = [
        torch.autograd.grad(module(x.requires_grad_()).sum(), x)
        for module in (program.module(), model)
    ]
    torch.testing.assert_close(*grads)
