"""A rule fires only where it keeps eager's gradients and eager's order of reads and writes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fusion_helpers import Net, fuse_and_check, make_input, prepare_model
from networks import randomize_statistics
from parity import expect_kernels, make_normals
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import fastconv
from fastconv.passes import effects

pytestmark = [
    pytest.mark.usefixtures("reset_compiler"),
    pytest.mark.filterwarnings("ignore:fastconv"),
]


def assert_backend_matches_eager(model, device, after_forward=lambda model, x: None):
    """In one training step. `after_forward` runs before backward."""
    model = model.to(device, torch.float64)
    (x,) = make_normals(device, (2, 4, 4, 3), requires_grad=True)

    def run_step(wrap):
        twin, input = copy.deepcopy(model), x.clone()
        output = wrap(twin)(input)
        with torch.no_grad():
            after_forward(twin, input)
        sources = [x, *twin.parameters()]
        grads = torch.autograd.grad(output.sin().sum(), sources, materialize_grads=True)
        return output, grads, twin.state_dict()

    with expect_kernels("fprop", "wgrad"):
        actual = run_step(lambda twin: torch.compile(twin, backend="fastconv", fullgraph=True))
    torch.testing.assert_close(actual, run_step(lambda twin: twin), rtol=1e-9, atol=1e-9)


def normalize_by_hand(m, x):
    y = m.a(x)
    mean, variance = y.mean((0, 2, 3)), y.var((0, 2, 3))
    scale = m.bn.weight * torch.rsqrt(variance + 1e-5)
    return y * scale.view(4, 1, 1) + (m.bn.bias - mean * scale).view(4, 1, 1)


def read_statistics_before_activation(m, x):
    y = m.bn(m.a(x))
    updated = m.bn.running_mean * 2
    return y.relu() - updated.view(4, 1, 1)


@pytest.mark.usefixtures("skip_codegen")
@pytest.mark.parametrize(
    "function",
    [
        normalize_by_hand,
        read_statistics_before_activation,
        lambda m, x: m.bn(m.a(x)) + m.bn.running_var.view(4, 1, 1),
    ],
)
def test_statistics_keep_their_gradients_and_their_order(device, function):
    assert_backend_matches_eager(Net(function), device)


def test_a_read_of_running_statistics_precedes_their_update(device):
    """Inductor's own code generation is what delayed the read."""

    def function(m, x):
        previous = m.bn.running_mean * 2 + m.bn.num_batches_tracked
        return m.bn(m.a(x)) - previous.view(4, 1, 1)

    assert_backend_matches_eager(randomize_statistics(Net(function)).train(), device)


@pytest.mark.usefixtures("skip_codegen")
@pytest.mark.parametrize("bounds", [(0, None), (0, 6)])
def test_clamp_keeps_its_derivative_at_zero(device, bounds):
    model = Net(lambda m, x: m.bn(m.a(x)).clamp(*bounds))
    nn.init.zeros_(model.bn.weight)
    assert_backend_matches_eager(model, device)


@pytest.mark.usefixtures("skip_codegen")
def test_the_caller_may_overwrite_what_eager_does_not_save(device):
    def overwrite(model, x):
        for tensor in (x, *model.frozen.buffers()):
            tensor.mul_(2)

    def function(m, x):
        return m.frozen(m.a(F.pad(x, (1, 1, 1, 1))))

    model = randomize_statistics(Net(function, frozen=FrozenBatchNorm2d(4)))
    assert_backend_matches_eager(model, device, overwrite)


@torch.library.custom_op("fastconv_tests::halve_second", mutates_args=["second"])
def halve_second(first: torch.Tensor, second: torch.Tensor) -> None:
    second.mul_(0.5)


WRITES = {
    "foreach": lambda other, weight: torch._foreach_mul_([other, weight], 0.5),
    "keyword": lambda other, weight: torch.relu_(input=weight),
    "second view": lambda other, weight: torch.broadcast_tensors(other, weight)[1].mul_(2),
    "inactive dropout": lambda other, weight: F.alpha_dropout(weight).mul_(2),
    "custom op": halve_second,
    "embedding": lambda _, weight: F.embedding(torch.arange(4), weight.view(4, 4), max_norm=0.1),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_convolution_does_not_move_past_a_write_to_its_weight(name):
    def function(m, x):
        other, weight = m.b.weight.clone(), m.b.weight.clone()
        y = F.conv2d(x, weight)
        WRITES[name](other, weight)
        return y.relu()

    assert fuse_and_check(Net(function)).startswith("conv2d, ")


def test_two_inputs_may_become_views_of_one_tensor():
    class TwoInputs(Net):
        def forward(self, x, other):
            y = self.a(x)
            other.mul_(2)
            return y.relu()

    model, x = prepare_model(TwoInputs(None)), make_input()
    fused = fastconv.fuse(model)
    fused(x.clone(), x.clone())
    with torch.no_grad():
        torch.testing.assert_close(*(call(own := x.clone(), own[:]) for call in (fused, model)))


def test_only_functions_with_known_effects_have_a_list_of_writes():
    graph = torch.fx.Graph()
    x, mean, variance = map(graph.placeholder, "xmv")

    def get_written(function, *args, **kwargs):
        return effects.get_written_arguments(graph.call_function(function, args, kwargs))

    assert get_written(torch.sort, x) == get_written(F.batch_norm, x, mean, variance) == []
    assert get_written(F.elu, x, 1.0, True) == get_written(torch.sin, mean, out=x) == [x]
    assert get_written(F.instance_norm, x, mean, variance) == [mean, variance]
    assert get_written(torch.batch_norm_update_stats, x, mean, variance, 0.1) == [mean, variance]
    assert get_written(nn.init.normal_, x) is get_written(setattr, x, "data", mean) is None


def return_padded_piece(m, x):
    piece = F.pad(m.b(x), (0, 0))
    return piece, m.a(torch.cat([piece, x], 2))


def return_one_of_two_permutations(m, x):
    y = m.b(x).movedim(1, -1)
    y = y - y.mean(-1, True)
    return y.movedim(-1, 1), m.a(y.movedim(-1, 1))


@pytest.mark.parametrize("function", [return_padded_piece, return_one_of_two_permutations])
def test_a_returned_value_gets_the_gradient_of_its_own_readers(function):
    model, x = prepare_model(Net(function)), make_input().requires_grad_()

    def get_gradient(twin):
        features, output = twin(x)
        return torch.autograd.grad(features.sum() + output.square().sum(), features)

    torch.testing.assert_close(get_gradient(fastconv.fuse(model)), get_gradient(model))


def make_classifier():
    def function(m, x):
        y = m.act(m.bn(m.a(x)))
        return m.last(m.pad(y)).sum() + m.b(y).square().sum()

    return Net(function, act=nn.SiLU(), pad=nn.ZeroPad2d(1), last=nn.Conv2d(4, 2, 3))


@pytest.mark.parametrize("name", ["a", "act", "pad"])
@pytest.mark.parametrize("method", ["retain later", "retain in the hook", "tensor hook"])
def test_a_hooked_feature_map_gets_its_whole_gradient(device, name, method):
    model = prepare_model(make_classifier()).to(device)

    def get_gradient(twin):
        features, grads = [], []

        def collect(module, args, output):
            features.append(output)
            if method == "retain in the hook":
                output.retain_grad()

        twin.get_submodule(name).register_forward_hook(collect)
        loss = twin(*make_normals(device, (2, 4, 3, 3), requires_grad=True))
        if method == "tensor hook":
            features[0].register_hook(grads.append)
        elif method == "retain later":
            features[0].retain_grad()
        loss.backward()
        return grads or features[0].grad

    with expect_kernels("fprop"):
        actual = get_gradient(fastconv.fuse(model))
    torch.testing.assert_close(actual, get_gradient(model))
