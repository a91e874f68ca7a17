"""One launch copies a graph's weights to the dtype and order that its convolutions read."""

import copy

import pytest
import torch
from parity import assert_exact, make_integers, make_normals, to_channels_last
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastconv import testing
from fastconv.ops import fused
from fastconv.ops.weights import make_weights_program
from fastconv.planning import profitability
from fastconv.testing.observers import observe_plans

pytestmark = pytest.mark.usefixtures("reset_compiler")
BF16 = torch.bfloat16


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 3, 3, 3), (70, 64, 1, 1), (9, 1, 5, 5), (33, 9, 7, 7), (1, 300, 1, 2)],
        [(4, 6, 5), (3, 1, 4)],
        [(2, 3, 2, 3, 3)],
        [(2, 1 + index % 3, 2, 1) for index in range(98)],
    ],
    ids=["2-D", "1-D", "3-D", "two launches"],
)
def test_copies_are_rounded_and_channels_last(device, shapes):
    weights = make_normals(device, *shapes, dtype=torch.float32)
    # One that is already channels_last, at an address that is not aligned.
    buffer = weights[0].new_empty(weights[0].numel() + 1)[1:]
    weights.append(buffer.view(weights[0].movedim(1, -1).shape).movedim(-1, 1).copy_(weights[0]))
    with testing.recording() as names:
        copies = fused.launch_program(make_weights_program(BF16), weights)
    assert names == ["prepare_weights"] * (1 + (len(weights) > 96))
    assert all(c.dtype == BF16 and c.movedim(1, -1).is_contiguous() for c in copies)
    assert_exact(copies, weights)


def test_a_weight_with_gaps_is_refused(device):
    (weight,) = make_integers(device, (4, 4, 3, 6))
    with pytest.raises(RuntimeError, match="contiguous or channels_last weight"):
        fused.launch_program(make_weights_program(BF16), [weight[..., ::2]])


class Network(nn.Module):
    """Dense, depthwise and 1x1 layers. The first runs twice, so its weight is tied."""

    def __init__(self, use_checkpoint=False):
        super().__init__()
        self.use_checkpoint = use_checkpoint
        self.dense, self.other = (nn.Conv2d(16, 16, 3, padding=1) for _ in range(2))
        self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.pointwise, self.norm = nn.Conv2d(16, 8, 1, bias=False), nn.BatchNorm2d(16)

    def run_block(self, x):
        return self.depthwise(self.other(x).relu()).relu()

    def forward(self, x):
        x = self.dense(self.norm(self.dense(x)).relu()).relu()
        if self.use_checkpoint:
            return self.pointwise(checkpoint(self.run_block, x, use_reentrant=False))
        return self.pointwise(self.run_block(x))


def run_step(model, x, autocast):
    """The output and, in training, the gradients; and the launches that read a weight to copy."""
    launches, torch_model = [], torch.compile(copy.deepcopy(model), backend="fastconv")
    with observe_plans(lambda plan, _: launches.extend(plan.launches)):
        with torch.autocast(x.device.type, BF16, autocast), torch.set_grad_enabled(model.training):
            results = [torch_model(x)]
        if model.training:
            results += torch.autograd.grad(results[0].sum(), [*torch_model.parameters()])
    copies = [
        launch.name
        for launch in launches
        if launch.name == "prepare_weights"
        or (launch.name == "pack" and any(p.buffer == "weight" for p in launch.list_pointers()))
    ]
    return results, copies


@pytest.mark.usefixtures("skip_codegen")
@pytest.mark.parametrize(
    ("autocast", "use_checkpoint", "count"),
    [(True, False, 1), (False, False, 1), pytest.param(True, True, 3, marks=pytest.mark.slow)],
)
def test_training_reads_prepared_weights_and_keeps_the_gradients_layout(
    device, monkeypatch, autocast, use_checkpoint, count
):
    torch.manual_seed(0)
    model = Network(use_checkpoint).to(device, None if autocast else BF16)
    x = to_channels_last(*make_normals(device, (1, 16, 4, 4), dtype=BF16))
    actual, copies = run_step(model, x, autocast)
    # Backward repeats a checkpoint's own launch. Without autocast, it reads the current weights.
    assert copies == ["prepare_weights"] * count + ["pack"] * (0 if autocast else 2)
    for grad, parameter in zip(actual[1:], model.parameters(), strict=True):
        assert (grad.dtype, grad.stride()) == (parameter.dtype, parameter.stride())

    torch.compiler.reset()
    monkeypatch.setattr("fastconv.passes.saved_inputs.prepare_weights", lambda graph: None)
    expected, copies = run_step(model, x, autocast)
    assert set(copies) == {"pack"}
    assert_exact(actual, expected)


@pytest.mark.parametrize(
    ("max_bytes", "count"), [(2**20, 1), pytest.param(5000, 2, marks=pytest.mark.slow)]
)
def test_inference_under_autocast_rounds_weights_together(device, monkeypatch, max_bytes, count):
    monkeypatch.setattr(profitability, "MAX_PREPARED_BYTES", max_bytes)
    torch.manual_seed(0)
    model = Network().to(device).eval()
    x = to_channels_last(*make_normals(device, (1, 16, 4, 4), dtype=BF16))
    with torch.compiler.config.patch(force_disable_caches=True):
        (actual,), copies = run_step(model, x, autocast=True)
    assert copies == ["prepare_weights"] * count
    with torch.no_grad():
        torch.testing.assert_close(actual.float(), model(x.float()), atol=0.01, rtol=0.02)
