"""In training, the input of a memory-bound 1x1 layer is computed on load, and not stored."""

import copy

import pytest
import torch
import torch.nn.functional as F
from forcing import simulate_small_device
from fusion_helpers import Net
from networks import randomize_statistics
from parity import expect_kernels, make_normals
from test_backward_state import compile_model, get_gradients_after_step, make_fused_adam
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastconv.passes import recompute
from fastconv.planning import profitability
from fastconv.planning.gemm import resident_candidates

pytestmark = pytest.mark.usefixtures("reset_compiler")


def run_block(m, x):
    return m.narrow(m.activation(m.norm(m.wide(x))))


def run_with_norm_after(m, x):
    return m.last_norm(run_block(m, x))


def run_two_heads(m, x):
    y = F.relu(m.norm(m.wide(x)))
    return m.narrow(y) * m.other(y)


def run_with_second_reader(m, x):
    y = F.relu(m.norm(m.wide(x)))
    return m.narrow(y) + y[:, :8]


def make_model(function, norm, activation=nn.ReLU, classes=8, rank=2):
    conv = getattr(nn, f"Conv{rank}d")
    layers = {"wide": conv(8, 32, 3, padding=1), "activation": activation()}
    heads = {"narrow": conv(32, classes, 1), "other": conv(32, classes, 1)}
    return Net(function, norm=norm, last_norm=nn.BatchNorm2d(8), **layers, **heads)


MODELS = {
    "batch norms": lambda: make_model(run_with_norm_after, nn.BatchNorm2d(32), nn.ReLU6),
    "no activation": lambda: make_model(run_block, nn.GroupNorm(4, 32), nn.Identity),
    "3-D head": lambda: make_model(run_block, nn.InstanceNorm3d(32, affine=True), nn.SiLU, 3, 3),
    "two heads": lambda: make_model(run_two_heads, nn.BatchNorm2d(32)),
    "checkpointed": lambda: make_model(
        lambda m, x: checkpoint(run_block, m, x, use_reentrant=False), nn.GroupNorm(4, 32)
    ),
}


@pytest.fixture
def small_device(device, monkeypatch):
    monkeypatch.setattr(resident_candidates, "_MIN_DEFAULT_STEPS", 0)
    monkeypatch.setattr(profitability, "COST_TOLERANCE", 0)  # Launch overheads dominate here.
    with simulate_small_device(device) as device_properties:
        if device_properties.capability != 90:
            pytest.skip("the resident kernels are defaults on Hopper only")
        yield


def run_step(model, device, wrap=compile_model):
    """The gradients and the buffers, with an optimizer step between forward and backward."""
    torch.compiler.reset()
    model, size = (
        copy.deepcopy(model).to(device),
        (3, 7, 7) if model.wide.weight.ndim == 5 else (12, 12),
    )
    (x,) = make_normals(device, (2, 8, *size), dtype=torch.float32, requires_grad=True)
    gradients = get_gradients_after_step(wrap(model), x, make_fused_adam, autocast=True)
    return [*gradients, *(buffer.float() for buffer in model.buffers())]


def assert_as_with_stored_input(model, device, monkeypatch):
    """Both forms round the input alike, so only the order of their sums differs."""
    with expect_kernels("fprop", "wgrad") as names:
        actual = run_step(model, device)
    monkeypatch.setattr(recompute, "recompute_layer_inputs", lambda graph: None)
    with torch.compiler.config.patch(force_disable_caches=True), expect_kernels() as stored_names:
        expected = run_step(model, device)
    largest = max(tensor.abs().max().item() for tensor in expected)
    for result, reference in zip(actual, expected, strict=True):
        # A bias before a norm has a gradient of zero, so its value is rounding error.
        tolerance = 2**-7 * max(reference.abs().max().item(), 0.05 * largest)
        torch.testing.assert_close(result, reference, rtol=0, atol=tolerance)
    return stored_names.count("pointwise") - names.count("pointwise")


@pytest.mark.usefixtures("skip_codegen", "small_device")
@pytest.mark.parametrize("name", MODELS)
def test_a_step_has_one_pass_fewer_and_the_same_gradients(device, monkeypatch, name):
    torch.manual_seed(0)
    model = randomize_statistics(MODELS[name]()).train()
    saved_passes = assert_as_with_stored_input(model, device, monkeypatch)
    assert saved_passes == (2 if name == "checkpointed" else 1)


@pytest.mark.usefixtures("skip_codegen", "small_device")
def test_a_head_gives_the_gradients_of_eager_pytorch(device):
    model = MODELS["3-D head"]()
    model.wide.bias = None  # Before a norm, its gradient is rounding error.
    with expect_kernels("resident_fprop", "gemm_dgrad_wgrad") as names:
        actual = run_step(model, device)
    assert "pointwise" not in names
    expected = run_step(model, device, wrap=lambda eager: eager)
    for result, reference in zip(actual, expected, strict=True):
        assert (result - reference).norm() <= 0.05 * reference.norm()


@pytest.mark.usefixtures("small_device")
def test_inductor_runs_a_rewritten_call_that_updates_running_statistics(device, monkeypatch):
    assert assert_as_with_stored_input(MODELS["batch norms"](), device, monkeypatch) == 1


@pytest.mark.usefixtures("skip_codegen", "small_device")
def test_an_input_with_another_reader_is_stored(device, monkeypatch):
    monkeypatch.setattr(profitability, "should_recompute_input", lambda *_: True)
    model = make_model(run_with_second_reader, nn.BatchNorm2d(32))
    assert assert_as_with_stored_input(model, device, monkeypatch) == 0
