"""Training through the backend, against the model itself."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from fusion_helpers import Net, capture_report_entries, format_entries
from networks import randomize_statistics
from parity import expect_kernels, make_normals
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.efficientnet import MBConv, MBConvConfig
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.models.resnet import Bottleneck
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d

pytestmark = pytest.mark.usefixtures("reset_compiler")


def make_classifier(*blocks, width):
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 4))


def make_resnet():
    shortcut = nn.Sequential(nn.Conv2d(8, 32, 1, 2, bias=False), nn.BatchNorm2d(32))
    blocks = Bottleneck(8, 8, 2, shortcut), Bottleneck(32, 8)
    return make_classifier(Conv2dNormActivation(4, 8), nn.MaxPool2d(3, 2, 1), *blocks, width=32)


def make_mobilenet():
    blocks = InvertedResidual(8, 8, 2, 4), InvertedResidual(8, 8, 1, 4)
    return make_classifier(Conv2dNormActivation(4, 8, stride=2), *blocks, width=8)


def make_efficientnet():
    block = MBConv(MBConvConfig(4, 3, 1, 8, 8, 1), 0.3, nn.BatchNorm2d)
    return make_classifier(Conv2dNormActivation(4, 8, activation_layer=nn.SiLU), block, width=8)


def read_value_twice(m, x):
    y = m.a(x)
    z = m.bn(y)
    return m.b(F.relu(z)) + y * z


def run_group_norm_block(m, x):
    return x + m.b(F.silu(m.gn(m.a(F.silu(m.gn(x))))))


def run_checkpointed(m, x):
    return m.b(checkpoint(lambda t: F.relu(m.bn(m.a(t))), x, use_reentrant=False))


def run_without_gradients(m, x):
    with torch.no_grad():
        y = F.relu(m.bn(m.a(x)))
    return m.b(y) + x


def apply_norm(m, x):
    return m.b(F.relu(m.norm(m.a(x)) + x))


def make_conv1d_model():
    layers = nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.GELU()
    return Net(lambda m, x: m.block(x.flatten(2)), block=nn.Sequential(*layers))


MODELS = {
    "mobilenet": make_mobilenet,
    "efficientnet": make_efficientnet,
    "norm used twice": lambda: Net(lambda m, x: m.bn(m.b(F.relu(m.bn(m.a(x)))))),
    "second reader": lambda: Net(read_value_twice),
    "group norm": lambda: Net(run_group_norm_block, gn=nn.GroupNorm(2, 4)),
    "checkpointed": lambda: Net(run_checkpointed),
    "without gradients": lambda: Net(run_without_gradients),
    "cumulative": lambda: Net(apply_norm, norm=nn.BatchNorm2d(4, momentum=None)),
    "synchronised": lambda: Net(apply_norm, norm=nn.SyncBatchNorm(4)),
    "frozen": lambda: Net(apply_norm, norm=FrozenBatchNorm2d(4)),
    "eval": lambda: Net(apply_norm, norm=nn.BatchNorm2d(4)),
    "signals": make_conv1d_model,
}


def run_training_steps(model, call, device, sizes):
    """Outputs, gradients and the state after a step at each size. Gradients accumulate."""
    found, optimizer = [], torch.optim.SGD(model.parameters(), lr=0.05)
    torch.manual_seed(0)
    for size in sizes:
        (x,) = make_normals(device, (3, 4, size, 5), dtype=torch.float64, requires_grad=True)
        output = call(x)
        output.sin().sum().backward()
        found += output.detach(), x.grad
        found += [p.grad.clone() for p in model.parameters() if p.grad is not None]
        optimizer.step()
    return found, model.state_dict()


def assert_trains_alike(make, device, sizes=(6, 6), training=True, then=lambda y: y, **options):
    """The kernels that ran, and the report's entries. `then` runs uncompiled on each output."""
    torch.manual_seed(0)
    model = randomize_statistics(make()).to(device, torch.float64).train(training)
    ours = copy.deepcopy(model)
    compiled = torch.compile(ours, backend="fastconv", **options)
    with expect_kernels("fprop", "wgrad") as names, capture_report_entries() as entries:
        actual = run_training_steps(ours, lambda x: then(compiled(x)), device, sizes)
    # Under a compiler, a checkpointed norm counts each batch once; eagerly, twice.
    recomputes = getattr(model, "function", None) is run_checkpointed
    call = torch.compile(model, backend="aot_eager") if recomputes else model
    expected = run_training_steps(model, lambda x: then(call(x)), device, sizes)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)
    return names, entries


@pytest.mark.usefixtures("skip_codegen")
@pytest.mark.parametrize("name", MODELS)
def test_outputs_gradients_and_statistics_match_float64(device, name):
    _, entries = assert_trains_alike(MODELS[name], device, training=name != "eval")
    assert not [e for e in entries if not e.fused and "norm" in e.operators[0]], format_entries(
        entries
    )


def run_block(m, x):
    return F.relu(m.bn(m.a(x)))


def overwrite_result(m, x):
    y = F.leaky_relu(m.a(x))
    y[:, :2].neg_()
    return y.sin()


def overwrite_input(m, x):
    y = x.sin()
    padded = m.a(F.pad(y, (1, 0)))[..., 1:]
    frozen = m.b(F.silu(y * m.bn.running_var.view(4, 1, 1) + m.bn.running_mean.view(4, 1, 1)))
    return padded * frozen * y.neg_()


def overwrite_without_gradients(m, x):
    y = m.a(x)
    with torch.no_grad():
        y.mul_(x[:, :, :1, :1])
    return y


def use_input_as_weight(m, x):
    y = run_block(m, x)
    return F.conv2d(y, y, padding=1)


def pool_with_indices(m, x):
    return torch.add(*F.max_pool2d(m.a(x), 2, return_indices=True))


@pytest.mark.usefixtures("skip_codegen")
@pytest.mark.parametrize(
    "function",
    [
        overwrite_result,
        overwrite_input,
        overwrite_without_gradients,
        use_input_as_weight,
        pool_with_indices,
    ],
)
def test_awkward_graphs_keep_their_gradients(device, function):
    assert_trains_alike(lambda: Net(function), device, (4,), fullgraph=True)


@pytest.mark.usefixtures("skip_codegen")
def test_the_caller_may_overwrite_a_result_that_pytorch_does_not_keep(device):
    def make():
        return Net(lambda m, x: F.leaky_relu(m.a(x))).to(memory_format=torch.channels_last)

    assert_trains_alike(make, device, (4,), then=torch.Tensor.neg_)


@pytest.mark.parametrize("needs_gradient", [True, False])
def test_the_copy_of_an_input_outlives_a_write_to_that_input(device, needs_gradient):
    """Inductor itself compiles this, since it is what removes the copy."""

    def function(m, x):
        y = m.a(x.clone()[1:])
        x.neg_()
        return y

    model = Net(function).to(device, torch.float64)
    (x,) = make_normals(device, (3, 4, 4, 5), requires_grad=needs_gradient)

    def step(call):
        output = call(overwritten := x.clone())
        leaves = [model.a.weight, x][: 1 + needs_gradient]
        return output, overwritten, torch.autograd.grad(output.sin().sum(), leaves)

    with expect_kernels("fprop", "wgrad"):
        actual = step(torch.compile(model, backend="fastconv", fullgraph=True))
    torch.testing.assert_close(actual, step(model), rtol=1e-9, atol=1e-9)


def embed_and_modulate(m, x):
    term, factor, shift = (x[:, :, :1, i : i + 1] for i in range(3))
    return F.silu(m.gn(m.a(x) + term) * factor + shift)


def excite_and_add(m, x):
    y = m.a(x)
    return F.relu(y * y.mean((2, 3), keepdim=True) + x)


#: Each function, its fused calls, and how many passes without a convolution a step has.
JOINED = {
    "sum after the activation": (
        lambda m, x: x + run_block(m, x),
        "conv2d+batch_norm+relu, add",
        3,
    ),
    "constant factor": (lambda m, x: m.a(x) * 0.1 + x, "conv2d+mul+add", 0),
    "norm after a sum": (lambda m, x: m.bn(m.a(x) + x), "conv2d+add, batch_norm", 3),
    "embeddings": (embed_and_modulate, "conv2d+add, group_norm+mul+add+silu", 3),
    "sum after squeeze-excite": (excite_and_add, "conv2d, mean, mul, add+relu", 3),
}


@pytest.mark.usefixtures("skip_codegen")
@pytest.mark.parametrize("name", JOINED)
def test_what_follows_a_call_joins_its_launches(device, name):
    function, calls, passes = JOINED[name]
    names, entries = assert_trains_alike(lambda: Net(function, gn=nn.GroupNorm(2, 4)), device, (4,))
    assert (format_entries(entries), names.count("pointwise")) == (calls, passes)


@pytest.mark.usefixtures("skip_codegen")
def test_one_graph_takes_any_size(device):
    def function(m, x):
        y = F.max_pool2d(run_block(m, x), 3, 1, 1)
        return embed_and_modulate(m, m.bn(excite_and_add(m, y)))

    make = functools.partial(Net, function, gn=nn.GroupNorm(2, 4))
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_trains_alike(make, device, (6, 7), dynamic=True, fullgraph=True)


def test_under_inductor_with_a_pass_of_the_users(device):
    graphs = []
    options = {"joint_custom_pre_pass": graphs.append, "fallback_random": True}
    _, entries = assert_trains_alike(make_resnet, device, options=options, fullgraph=True)
    assert graphs
    assert format_entries(entry for entry in entries if not entry.fused) == "(linear)"


@pytest.mark.usefixtures("skip_codegen")
def test_backward_needs_no_pass_for_sums_masks_or_skip_connections(device):
    blocks = Conv2dNormActivation(4, 8), Bottleneck(8, 2), nn.Conv2d(8, 2, 1)
    model = nn.Sequential(*blocks).to(device)
    output = torch.compile(model, backend="fastconv")(
        *make_normals(device, (2, 4, 5, 5), dtype=torch.float32)
    )
    with expect_kernels() as names, torch.profiler.profile() as profile:
        output.backward(torch.ones_like(output))
    assert "pointwise" not in names
    assert not [event for event in profile.events() if event.name == "aten::add"]


def collect_losses(model, call, device, dtype, steps=4):
    """Training on patterns that it can learn, under autocast; then the loss in eval mode."""
    patterns, *noise = make_normals(device, *[(4, 4, 12, 12)] * (steps + 2), dtype=torch.float32)
    labels, curve = torch.arange(4, device=device), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    scaler = torch.amp.GradScaler(device, 2.0**8, enabled=dtype == torch.float16)
    autocast = functools.partial(torch.autocast, device, dtype, enabled=dtype.itemsize == 2)
    for step in range(steps):
        with autocast():
            loss = F.cross_entropy(call(patterns + 0.3 * noise[step]), labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        curve.append(loss.item())
    with torch.no_grad():
        curve.append(F.cross_entropy(model.eval()(patterns), labels).item())
    return torch.tensor(curve)


@pytest.mark.usefixtures("skip_codegen")
@pytest.mark.parametrize(
    ("make", "dtype"), [(make_resnet, torch.bfloat16), (make_mobilenet, torch.float16)]
)
def test_a_short_run_follows_pytorchs_loss_curve(device, make, dtype, monkeypatch):
    # At this size it would not pay to take a layer's statistics from its input.
    monkeypatch.setattr(
        "fastconv.planning.conv1x1_bn.is_gram_form_faster",
        lambda outputs, inputs, *_: outputs >= inputs,
    )
    torch.manual_seed(0)
    ours, theirs, exact = (copy.deepcopy(model).to(device) for model in [make()] * 3)
    with expect_kernels() as names:
        actual = collect_losses(ours, torch.compile(ours, backend="fastconv"), device, dtype)
    assert ("gram" in names) == (dtype == torch.bfloat16)
    expected = collect_losses(exact, exact, device, torch.float32)
    usual = (collect_losses(theirs, theirs, device, dtype) - expected).abs().max()
    assert expected[-2] < 0.8 * expected[0]
    assert (actual - expected).abs().max() <= max(2 * usual, 0.02 * expected[0])


def test_the_two_norms_before_a_sum_share_the_sum_of_its_gradient(device, monkeypatch):
    monkeypatch.setattr("fastconv.planning.conv1x1_bn.is_gram_form_faster", lambda *_: True)
    torch.manual_seed(0)
    first, second = (
        nn.Sequential(nn.Conv2d(8, 16, 1, bias=False), nn.BatchNorm2d(16)).to(device)
        for _ in range(2)
    )
    (input,) = make_normals(device, (2, 8, 4, 4), dtype=torch.bfloat16)
    step = torch.compile(lambda x: F.relu(first(x) + second(x)), backend="fastconv")
    with torch.autocast(device, torch.bfloat16):
        output = step(input.contiguous(memory_format=torch.channels_last))
    with expect_kernels() as names:
        output.backward(torch.ones_like(output))
    assert names.count("pointwise") == 1 and names.count("widening_rows") == 2
    grads = first[1].bias.grad, second[1].bias.grad
    assert grads[0].data_ptr() != grads[1].data_ptr()
    for grad in grads:
        assert torch.equal(grad, (output > 0).sum((0, 2, 3)).float())
