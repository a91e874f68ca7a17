"""Our calls in Inductor's generated code. These graphs leave Inductor no kernel to build."""

import copy

import pytest
import torch
from parity import (
    expect_kernels,
    expect_no_kernels,
    make_normals,
    to_channels_last,
    use_fp32_precision,
)
from torch import nn

import fastconv
from fastconv import testing
from fastconv.inductor.graph_calls import CallSite
from fastconv.ops.conv_ops import COMPILED_FORWARD
from fastconv.ops.tracing import CallTracer
from fastconv.runtime import cache, choices, context
from fastconv.testing.observers import observe_plans


@pytest.fixture
def lookups(monkeypatch):
    """One item for each lookup in the plan cache."""
    calls, find_entry = [], cache.find_entry
    monkeypatch.setattr(cache, "find_entry", lambda *args: calls.append(0) or find_entry(*args))
    torch.compiler.reset()
    return calls


def make_block():
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU())


def run_step(model, x, grad):
    model.zero_grad()
    y = model(x)
    y.backward(grad)
    return [y.detach(), *(p.grad for p in model.parameters()), *model.buffers()]


@pytest.mark.parametrize("backend", ["fastconv", "inductor"])
def test_a_static_step_resolves_its_plans_once(device, lookups, backend):
    model = make_block() if backend == "fastconv" else nn.Conv2d(4, 4, 3, padding=1)
    model.to(device, torch.float64, memory_format=torch.channels_last)
    compiled_model = torch.compile(fastconv.convert(copy.deepcopy(model)), backend=backend)
    lookup_counts = []
    with expect_kernels("fprop", "wgrad"):
        for scale in range(1, 5):
            x, grad = (
                to_channels_last(scale * t) for t in make_normals(device, *[(2, 4, 3, 2)] * 2)
            )
            lookups.clear()
            torch.testing.assert_close(run_step(compiled_model, x, grad), run_step(model, x, grad))
            lookup_counts.append(len(lookups))
    assert lookup_counts[0] > 0 and lookup_counts[2:] == [0, 0]


@torch.no_grad()
def test_a_resolved_call_follows_its_tensors_and_the_context(device, lookups):
    function = torch.compile(lambda x, weight: fastconv.conv2d(x, weight, padding=1))
    memory = torch.arange(200.0, device=device) % 5
    x, weight = memory[:48].view(1, 4, 3, 4), memory[:144].view(4, 4, 3, 3)

    def resolve_and_run(x=x):
        for _ in range(3):
            actual = function(x, weight)
        assert torch.equal(actual.cpu(), torch.conv2d(x.cpu(), weight.cpu(), padding=1))

    plans = []
    with observe_plans(lambda plan, _: plans.append(plan)):
        for precision in ("ieee", "tf32"):
            with use_fp32_precision(precision):
                resolve_and_run()
                assert plans[-1].passes[0][0].tf32 == (precision == "tf32")
        resolve_and_run(memory[1:49].view_as(x))
        assert device == "cuda" or plans[-1].passes[0][0].input.alignment == 4  # A GPU copies it.
        with CallTracer() as tracer:
            function(x, weight)
        assert len(tracer.calls) == 1
    with context.override(chooser=lambda *_: choices.PYTORCH), expect_no_kernels():
        resolve_and_run()


def test_a_result_with_other_strides_than_the_graph_expects_raises():
    with testing.dry_run(90, compile=False), CallTracer() as tracer:
        output = fastconv.conv2d(torch.empty(1, 2, 3, 3), torch.empty(2, 2, 1, 1))
    site = CallSite(COMPILED_FORWARD, tracer.calls[0], ((0, (1, 2, 3, 3), (18, 1, 6, 2)),))
    with pytest.raises(AssertionError, match="stride"):
        site.check([output])


@pytest.mark.gpu
@pytest.mark.parametrize("training", [False, True])
def test_reduce_overhead_replays_a_cuda_graph(lookups, training):
    model = nn.Sequential(make_block(), make_block()).train(training)
    model.to("cuda", torch.float64, memory_format=torch.channels_last)
    compiled_model = torch.compile(copy.deepcopy(model), backend="fastconv", mode="reduce-overhead")
    call = run_step if training else lambda model, x, _: model(x)
    launch_counts = []
    with torch.set_grad_enabled(training), testing.recording() as names:
        for step in range(6):
            x, grad = (
                to_channels_last(t + step) for t in make_normals("cuda", *[(8, 4, 9, 9)] * 2)
            )
            names.clear()
            torch.testing.assert_close(call(compiled_model, x, grad), call(model, x, grad))
            launch_counts.append(len(names))
    assert launch_counts[0] > 0 and launch_counts[-2:] == [0, 0], "a replay calls no Python"
