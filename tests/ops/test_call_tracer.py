"""Listing a step's calls, and planning a call without running it."""

import contextlib

import pytest
import torch
from parity import expect_no_kernels
from torch import nn
from torch._subclasses import FakeTensorMode

import fastconv
from fastconv import testing
from fastconv.ops.tracing import CallTracer, plan_call


def run_step():
    weight, x = (torch.empty(shape).requires_grad_() for shape in [(16, 8, 3, 3), (2, 8, 9, 10)])
    y = fastconv.conv2d(x[..., 1:], weight, activation="silu")
    y = fastconv.conv_norm(y, nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), activation="relu")
    y.backward(torch.empty_like(y))


@pytest.mark.parametrize("make_mode", [contextlib.nullcontext, FakeTensorMode])
def test_traced_calls_plan_the_launches_of_an_eager_step(make_mode):
    with testing.dry_run(80, compile=False):
        with testing.recording() as expected:
            run_step()
        with make_mode(), CallTracer() as tracer:
            run_step()
        with expect_no_kernels():
            plans = [plan_call(*call) for call in tracer.calls]
    assert tracer.calls[0].tensors[0].offset == 1
    assert tracer.calls[0].tensors[4] is not None, "an eager call stores its preactivation"
    assert [launch.name for plan in plans for launch in plan.launches] == expected
