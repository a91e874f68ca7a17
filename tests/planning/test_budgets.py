"""What calls may cost besides time: compiles, and memory beyond their results."""

import gc
import random

import pytest
import torch
from standin import mock_compiler
from torch.multiprocessing.reductions import StorageWeakRef

import fastconv
from fastconv import testing
from fastconv.bench.layers import LAYOUTS
from fastconv.testing.observers import observe_plans


@pytest.fixture
def compiles():
    """Counts calls of the compiler, and saves its seconds: nothing would run anyway."""
    with mock_compiler() as compiler, testing.dry_run(90):
        yield compiler


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("c_in", "c_out", "kernel", "stride", "groups"),
    [
        (64, 64, 3, 1, 1),
        (256, 256, 3, 2, 1),
        (64, 256, 1, 1, 1),
        (3, 64, 7, 2, 1),
        (128, 128, 3, 1, 32),
        (96, 96, 3, 1, 96),
        (96, 96, 7, 1, 96),
    ],
)
def test_200_sizes_compile_at_most_24_kernels(
    compiles, c_in, c_out, kernel, stride, groups, layout
):
    def make_empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, memory_format=LAYOUTS[layout])

    weight = make_empty(c_out, c_in // groups, kernel, kernel)
    for index in random.Random(0).sample(range(32 * 120 * 120), 200):
        batch, h, w = 1 + index % 32, 8 + index // 32 % 120, 8 + index // 32 // 120
        fastconv.conv2d(make_empty(batch, c_in, h, w), weight, None, stride, kernel // 2, 1, groups)
    assert 0 < compiles.call_count <= 24


def test_slopes_share_a_kernel(compiles):
    x = torch.empty(2, 16, 8, 8, dtype=torch.float16)
    for slope in (0.01, 0.1, 0.2):
        fastconv.conv2d(x, x[..., :1, :1], activation="leaky_relu", negative_slope=slope)
    assert compiles.call_count == 1


def test_no_workspace_outlives_its_call(device):
    workspaces = []

    def record_workspace(plan, tensors):
        if plan.workspace_bytes:
            assert tensors[-1].untyped_storage().nbytes() == plan.workspace_bytes
            workspaces.append(StorageWeakRef(tensors[-1].untyped_storage()))

    layer = fastconv.Conv2d(8, 8, 3, device=device, dtype=torch.float16)
    x = torch.randn(2, 8, 6, 6, device=device, dtype=torch.float16, requires_grad=True)
    gc.disable()  # Freed at once, and not by a later collection.
    try:
        with observe_plans(record_workspace):
            output = layer(x)
            assert [workspace.expired() for workspace in workspaces] == [True]
            output.sum().backward(retain_graph=True)
            assert [workspace.expired() for workspace in workspaces] == [True, True]
    finally:
        gc.enable()
