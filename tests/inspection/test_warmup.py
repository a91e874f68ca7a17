"""Compiling ahead: a layer's passes together, a captured graph's at once, and `warmup`."""

import copy
import random

import pytest
import torch
from parity import expect_no_kernels, make_network
from standin import mock_compiler
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

import fastconv
from fastconv import testing
from fastconv.runtime import kernels, parallel


@pytest.fixture
def batches(monkeypatch):
    """How many kernels each round of compiling took on. Nothing is really compiled."""
    sizes, compile_all = [], parallel.compile_all

    def count_compiles(specifications):
        before = mock.call_count
        compile_all(specifications)
        sizes.append(mock.call_count - before)

    monkeypatch.setattr(parallel, "compile_all", count_compiles)
    torch.compiler.reset()
    with mock_compiler() as mock, testing.dry_run(90):
        yield sizes


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16)
        self.depthwise, self.up = nn.Conv2d(16, 16, 3, groups=16), nn.ConvTranspose2d(16, 8, 2, 2)
        self.weight, self.line = nn.Parameter(torch.ones(8, 8, 1, 1)), nn.Conv1d(8, 8, 3)

    def forward(self, x, scale=1.0):
        x = self.norm(self.stem(x.mul_(scale))).relu_()
        x = self.up(self.depthwise(nn.functional.dropout(x, 0.5, self.training)))
        x = fastconv.conv2d(x, self.weight, activation="silu")
        return {"output": self.line(x.flatten(2))}


def run_step(model, x):
    output = model(x.clone())["output"]
    if output.requires_grad:
        output.backward(torch.empty_like(output))


@pytest.mark.parametrize("options", [{}, {"activation": "relu"}, {"activation": "silu"}], ids=str)
def test_a_layers_forward_and_backward_compile_together(batches, options):
    tensors = [torch.empty(s).half().requires_grad_() for s in [(2, 16, 8, 8), (16, 16, 3, 3), 16]]
    y = fastconv.conv2d(*tensors, **options)
    assert len(batches) == 1 and batches[0] > 3
    y.backward(torch.empty_like(y))
    assert len(batches) == 1


def test_a_compiled_graphs_kernels_compile_at_once(batches):
    model = torch.compile(fastconv.convert(Net()), backend="aot_eager")
    with torch.autocast("cpu"), testing.recording() as names:
        run_step(model, torch.empty(2, 3, 16, 16))
    assert len(batches) == 1 and batches[0] > 8 and any("wgrad" in name for name in names)


def make_blocks():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16)]
    return nn.Sequential(*layers, nn.SiLU(), nn.Conv2d(16, 32, 1), nn.BatchNorm2d(32))


@pytest.mark.parametrize("warm", [False, True])
def test_a_fused_models_kernels_compile_at_once(batches, warm):
    model, x = fastconv.fuse(make_blocks().eval()), torch.empty(2, 3, 16, 16)
    with torch.no_grad():
        if warm:
            assert batches == [] and [fastconv.warmup(model, x)] == batches
        model(x)
    assert len(batches) == 1 and batches[0] > 3


@pytest.mark.parametrize(("training", "is_part"), [(True, False), (False, True)])
def test_warmup_compiles_the_backends_fused_kernels(batches, training, is_part):
    blocks = nn.Sequential(nn.Conv2d(8, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU())
    blocks.extend([nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16)])
    blocks.train(training).to(memory_format=torch.channels_last)
    if is_part:
        blocks.compile(backend="fastconv")
    model = nn.Sequential(blocks).eval() if is_part else torch.compile(blocks, backend="fastconv")
    x = torch.empty(2, 8, 16, 16, memory_format=torch.channels_last)
    with torch.set_grad_enabled(training):
        with expect_no_kernels():
            count = fastconv.warmup(model, x)
        y = model(x)
        if training:
            y.backward(torch.empty_like(y))
    assert batches == [count] and count == len(kernels._kernel_cache) > 1


def test_warmup_leaves_a_compiled_part_compiling(batches):
    counter = CompileCounter()
    model = nn.Sequential(torch.compile(fastconv.convert(make_blocks()), backend=counter))
    x = torch.empty(2, 3, 16, 16)
    assert fastconv.warmup(model, x) > 6
    assert counter.frame_count == 0
    model(x)
    assert counter.frame_count == 1 and len(batches) == 1


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_after_warmup_a_step_compiles_nothing(batches, training, layout):
    model = fastconv.convert(Net()).train(training).to(memory_format=layout)
    x = torch.empty(2, 3, 16, 16).to(memory_format=layout)
    with torch.autocast("cpu"), torch.inference_mode(not training):
        with expect_no_kernels():
            count = fastconv.warmup(model, x, scale=2.0)
        assert batches == [count] and count > (10 if training else 4)
        run_step(model, x)
    assert len(batches) == 1


def test_warmup_computes_and_changes_nothing(batches):
    class Noisy(Net):
        def forward(self, x):
            self.seen = random.random(), x + torch.rand(1)
            return super().forward(x, 2.0)

    model, x = fastconv.convert(Noisy()), torch.ones(2, 3, 16, 16, requires_grad=True)
    state = copy.deepcopy(model.state_dict())
    seeds = random.getstate(), torch.get_rng_state().tolist()
    assert fastconv.warmup(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert seeds == (random.getstate(), torch.get_rng_state().tolist())
    assert all(t.grad is None for t in (x, *model.parameters()))
    assert not hasattr(model, "seen") and x.eq(1).all()
    # Its activations would take terabytes.
    assert fastconv.warmup(model, torch.ones(1).expand(4096, 3, 4096, 4096).requires_grad_())


@pytest.mark.parametrize(
    "read", [torch.nonzero, torch.Tensor.tolist, lambda t: bool(t.sum()), lambda t: t.numpy()]
)
def test_warmup_goes_as_far_as_it_can_without_data(batches, read):
    class Detector(Net):
        def forward(self, x):
            results = super().forward(x)
            read(results["output"].detach())
            return results

    model, x = fastconv.convert(Detector()), torch.ones(2, 3, 16, 16)
    with pytest.warns(match="compile on first use"):
        count = fastconv.warmup(model, x)
    assert count >= fastconv.warmup(fastconv.convert(Net()), x) > 10
    assert len(batches) == 1


def test_warmup_gives_no_gradient_to_a_tensor_outside_the_model(batches):
    outside = torch.ones(16, 1, 1, requires_grad=True)
    model = fastconv.convert(make_blocks())
    model[0].register_forward_hook(lambda _, __, output: output * outside)
    assert fastconv.warmup(model, torch.ones(2, 3, 16, 16)) > 6
    assert outside.grad is None


@pytest.mark.parametrize("lazy", [False, True])
def test_warmup_follows_checkpoints_and_leaves_lazy_layers_lazy(batches, lazy):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=not lazy)

    first = nn.LazyConv2d(3, 1) if lazy else nn.Conv2d(4, 3, 1)
    model, x = Checkpointed(first, fastconv.convert(make_blocks())), torch.ones(2, 4, 9, 9)
    assert fastconv.warmup(model, x) > 6 and nn.parameter.is_lazy(first.weight) == lazy
    y = model(x)
    y.backward(torch.empty_like(y))
    assert len(batches) == 1


def test_warmup_raises_the_models_own_errors(batches):
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        fastconv.warmup(fastconv.convert(Net()), torch.ones(2, 4, 16, 16))
    with pytest.raises(TypeError, match="Module"):
        fastconv.warmup(torch.relu, torch.ones(1))


def test_warmup_has_nothing_to_do_off_the_gpu():
    model, x = make_network("cpu")
    assert fastconv.warmup(fastconv.convert(model), x) == 0
    with testing.interpreted():
        assert fastconv.warmup(model, x) == 0


def test_warmup_reaches_3d_layers(batches):
    model = fastconv.convert(nn.Sequential(nn.Conv3d(4, 8, 3), nn.ConvTranspose3d(8, 4, 2, 2)))
    x = torch.empty(1, 4, 4, 5, 6)
    fastconv.warmup(model, x)
    compiled_count = sum(batches)
    with testing.recording() as names:
        output = model(x)
        output.backward(torch.empty_like(output))
    assert names and sum(batches) == compiled_count > 0
