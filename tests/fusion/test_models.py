"""Fused instances of real models: the same outputs on our kernels, with few passes left."""

import pytest
import small_models
import torch
from networks import OperatorCounter, randomize_statistics
from parity import use_fp32_precision
from torch import nn
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.models.resnet import BasicBlock

import fastconv
from fastconv import testing
from fastconv.bench.layers import LAYOUTS

#: Norms, sums and activations.
PASSES = ["native_batch_norm", "native_group_norm", "add", "relu", "hardtanh", "silu", "gelu"]
PASSES += ["sigmoid", "hardswish", "hardsigmoid"]
COPIES = ["clone", "copy", "to_copy", "cat"]


def prepare_case(make, device, dtype=torch.float64, layout="nchw"):
    torch.manual_seed(0)
    model, call, shape = make()
    x = torch.randn(shape).to(device, dtype, memory_format=LAYOUTS[layout])
    return randomize_statistics(model).to(device, dtype), call, x


@pytest.mark.filterwarnings("ignore:fastconv.fuse.*in pieces", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("blocks", 0),
        ("timm_resnet", 0),
        ("hf_resnet", 0),
        ("convnext", 0),
        ("vae", 0),
        ("yolo", 0),
        # What is left of these belongs to transformers, time embeddings and boxes.
        pytest.param("diffusion_unet", 6, marks=pytest.mark.slow),
        ("detr", 20),
        pytest.param("retinanet", 26, marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_keeps_its_outputs_and_loses_its_passes(device, name, others):
    model, call, x = prepare_case(getattr(small_models, f"make_{name}"), device)
    fused = fastconv.fuse(model)
    with OperatorCounter() as before:
        expected = call(model, x)
    with OperatorCounter() as after, testing.recording() as names:
        actual = call(fused, x)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)
    assert sum(name.endswith("_fprop") for name in names) >= before["convolution"]
    assert after["convolution"] == 0
    assert sum(before[name] for name in PASSES) > others
    assert sum(after[name] for name in PASSES) <= others
    assert sum(after[name] for name in COPIES) <= sum(before[name] for name in COPIES)


@pytest.mark.parametrize(
    ("make", "dtype", "layout"),
    [
        (small_models.make_blocks, torch.bfloat16, "nchw"),
        (small_models.make_yolo, torch.float16, "channels_last"),
    ],
)
@torch.no_grad()
def test_errs_at_most_twice_as_much_as_pytorch(device, make, dtype, layout):
    model, call, x = prepare_case(make, device, dtype, layout)
    with testing.recording() as names:
        actual = call(fastconv.fuse(model), x)
    eager = call(model, x)
    exact = call(model.double(), x.double())
    assert names
    assert (actual.dtype, actual.stride()) == (eager.dtype, eager.stride())
    assert (actual - exact).norm() <= 2 * (eager - exact).norm()


@torch.no_grad()
def test_a_layer_inside_is_one_launch(device):
    """With channels in whole vectors, neither the activations nor the weights need packing."""
    model = randomize_statistics(nn.Sequential(InvertedResidual(64, 64, 1, 2), BasicBlock(64, 64)))
    fused = fastconv.fuse(model.to(device, torch.bfloat16))
    x = torch.randn(1, 64, 4, 4).to(device, torch.bfloat16, memory_format=torch.channels_last)
    with testing.recording() as names:
        fused(x)
    assert len(names) == len(fastconv.conversion_report(model))


@pytest.mark.gpu
@torch.no_grad()
def test_runs_in_cuda_graphs():
    model, _, x = prepare_case(small_models.make_blocks, "cuda", torch.float32)
    fused, graph = fastconv.fuse(model), torch.cuda.CUDAGraph()
    compiled = torch.compile(model, backend="fastconv", mode="reduce-overhead")
    with use_fp32_precision("ieee"):
        fused(x)
        with torch.cuda.graph(graph):
            output = fused(x)
        for _ in range(3):
            x.normal_()
            graph.replay()
            assert torch.equal(output, fused(x))
            torch.testing.assert_close(compiled(x), output, rtol=0, atol=1e-4)
