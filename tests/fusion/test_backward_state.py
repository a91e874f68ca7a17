"""Backward reads the values that eager PyTorch saves, and gives gradients in eager's layout."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fusion_helpers import Net
from networks import randomize_statistics
from parity import expect_kernels, make_normals
from torch import nn

import fastconv

pytestmark = pytest.mark.usefixtures("reset_compiler")


def compile_model(model):
    return torch.compile(model, backend="fastconv", fullgraph=True)


def get_gradients_after_step(model, x, make_optimizer, autocast):
    """The gradients of a forward pass whose parameters an optimizer updates before backward."""
    parameters = list(model.parameters())
    optimizer = make_optimizer(parameters)
    for parameter in parameters:
        parameter.grad = parameter.detach().sign()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        output = model(x)
    optimizer.step()
    grads = torch.autograd.grad(output.float().sin().sum(), [x, *parameters], allow_unused=True)
    return [grad for grad in grads if grad is not None]


def make_fused_adam(parameters):
    return torch.optim.Adam(parameters, lr=0.7, fused=True)


def make_sgd_for_filters(parameters):
    return torch.optim.SGD([p for p in parameters if p.ndim > 1], lr=0.7)


@pytest.mark.parametrize("make_optimizer", [make_fused_adam, make_sgd_for_filters])
@pytest.mark.parametrize("use_backend", [True, False])
def test_backward_reads_the_weight_as_autocast_rounded_it(
    device, monkeypatch, make_optimizer, use_backend
):
    def function(m, x):
        y = fastconv.conv_norm(x, m.dense, m.bn, activation="silu")
        return fastconv.conv_norm(y, m.expand, m.expand_norm)

    # At this size it would not pay to take a layer's statistics from its input.
    monkeypatch.setattr("fastconv.planning.conv1x1_bn.is_gram_form_faster", lambda *_: True)
    layers = {"dense": nn.Conv2d(4, 4, 3, bias=False), "expand": nn.Conv2d(4, 8, 1, bias=False)}
    model = Net(function, **layers, expand_norm=nn.BatchNorm2d(8)).to(device)
    ours = copy.deepcopy(model)
    model.function = lambda m, x: m.expand_norm(m.expand(F.silu(m.bn(m.dense(x)))))
    (x,) = make_normals(device, (2, 4, 6, 6), dtype=torch.float32, requires_grad=True)
    with expect_kernels("fprop", "wgrad") as names:
        call = compile_model(ours) if use_backend else ours
        actual = get_gradients_after_step(call, x, make_optimizer, True)
    assert "gram" in names
    expected = get_gradients_after_step(model, x, make_optimizer, True)
    for grad, reference in zip(actual, expected, strict=True):
        assert grad.dtype == torch.float32
        assert (grad - reference).norm() < 0.05 * reference.norm()


@pytest.mark.usefixtures("skip_codegen")
def test_a_graph_rounds_its_weights_in_one_call(device):
    def function(m, x):
        return m.signal(m.b(m.a(m.a(x))).flatten(2))

    model = Net(function, signal=nn.Conv1d(4, 4, 3)).to(device)
    (x,) = make_normals(device, (2, 4, 3, 3), dtype=torch.float32)
    compiled = compile_model(model)
    with torch.autocast(device, torch.bfloat16), expect_kernels("fprop", "wgrad") as names:
        compiled(x).sum().backward()
    assert names.count("prepare_weights") == 1


def excite(m, x):
    y = m.bn(m.a(x))
    return y * m.b(y.mean((2, 3), keepdim=True))


@pytest.mark.usefixtures("skip_codegen")
@pytest.mark.parametrize(
    ("function", "norm_class"),
    [
        (lambda m, x: m.b(F.relu(m.bn(m.a(x)))), nn.BatchNorm2d),
        (excite, nn.BatchNorm2d),
        (lambda m, x: m.b(F.relu(m.bn(m.a(x)))), nn.InstanceNorm2d),
        (lambda m, x: F.relu(m.bn(m.a(x)) + x), nn.InstanceNorm2d),
        (lambda m, x: m.b(m.bn(m.a(x)) * x[:, :, :1, :1].cos()), nn.InstanceNorm2d),
    ],
    ids=["relu", "excite", "instance norm", "instance norm and residual", "modulated"],
)
def test_backward_recomputes_a_norm_with_its_forward_parameters(device, function, norm_class):
    model = Net(function, bn=norm_class(4, affine=True)).to(device, torch.float64)
    (x,) = make_normals(device, (2, 4, 4, 4), requires_grad=True)
    with expect_kernels("fprop", "wgrad"):
        compiled = compile_model(copy.deepcopy(model))
        actual = get_gradients_after_step(compiled, x, make_fused_adam, False)
    torch.testing.assert_close(actual, get_gradients_after_step(model, x, make_fused_adam, False))


class ViewInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.view(len(grad), -1).mul(2).view_as(grad)


def overwrite_input(m, x):
    return m.a(x.relu_())


LAYOUT_CASES = {
    "input and residual": lambda m, x: fastconv.conv_norm(x, m.a, m.bn, residual=x),
    "through other operators": lambda m, x: m.a(x.sin()) * x,
    "overwritten input": overwrite_input,
    "function in the graph": lambda m, x: m.b(ViewInBackward.apply(m.a(x))),
    "signal": lambda m, x: m.signal(x.flatten(2)).relu(),
}


@pytest.mark.usefixtures("skip_codegen")
@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        *((name, wrap) for name in LAYOUT_CASES for wrap in (compile_model, fastconv.fuse)),
        ("input and residual", copy.deepcopy),
    ],
)
def test_a_contiguous_input_gets_a_contiguous_gradient(device, name, wrap):
    model = Net(LAYOUT_CASES[name], signal=nn.Conv1d(4, 4, 3))
    model = randomize_statistics(model).to(device, torch.float64)
    (x,) = make_normals(device, (2, 4, 3, 5), requires_grad=True)

    def get_gradient(call):
        return torch.autograd.grad(call(ViewInBackward.apply(x)).sin().sum(), x)

    with expect_kernels("fprop"):
        actual = get_gradient(wrap(model))
    torch.testing.assert_close(actual, get_gradient(model), check_stride=True)


def test_an_export_whose_example_needs_a_gradient_stays_differentiable(device):
    model = randomize_statistics(Net(lambda m, x: m.bn(m.a(x)).relu())).to(device, torch.float64)
    (x,) = make_normals(device, (2, 4, 3, 5), requires_grad=True)
    exported = torch.export.export(fastconv.fuse(model), (x,)).module()
    with expect_kernels("fprop"):
        actual = torch.autograd.grad(exported(x).sum(), x)
    torch.testing.assert_close(actual, torch.autograd.grad(model(x).sum(), x))
