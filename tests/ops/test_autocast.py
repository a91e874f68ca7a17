"""Autocast casts our arguments as it casts those of ``F.conv2d``."""

import pytest
import torch
import torch.nn.functional as F
from parity import assert_exact, compute_derivatives, expect_kernels, make_integers, to_fp64

import fastconv

SHAPES = (2, 2, 4, 5), (2, 2, 3, 3), (2,)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize(
    ("input", "target"),
    [
        (torch.float32, torch.float16),
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.bfloat16),
    ],
    ids=str,
)
def test_forward_inside_and_backward_outside(device, name, input, target):
    x, w, b = make_integers(device, *SHAPES)
    tensors = [x.to(input), w, b]
    with expect_kernels("fprop", "wgrad"):
        actual = compute_derivatives(
            torch.autocast(device, target)(getattr(fastconv, name)), tensors
        )
    assert [t.dtype for t in actual] == [target, input, torch.float32, torch.float32]
    assert_exact(actual, compute_derivatives(getattr(F, name), to_fp64(tensors)))


def test_operands_are_rounded_before_they_are_multiplied(device):
    x, w = make_integers(device, *SHAPES[:2])
    with torch.autocast(device, torch.bfloat16), expect_kernels():
        actual = fastconv.conv2d(x * (1 + 2**-9), w * (1 + 2**-9))
    assert_exact([actual], [F.conv2d(*to_fp64([x, w]))])


def test_fp64_and_disabled_regions_are_left_alone(device):
    tensors = make_integers(device, *SHAPES)
    with torch.autocast(device, torch.bfloat16), expect_kernels():
        assert fastconv.conv2d(*(t.double() for t in tensors)).dtype == torch.float64
        with torch.autocast(device, enabled=False):
            y = fastconv.conv2d(*(t.requires_grad_() for t in tensors))
        y.sum().backward()
    assert y.dtype == torch.float32
    assert_exact([tensors[2].grad], [torch.full([2], 12)])


@pytest.mark.gpu
def test_autocast_for_another_device_is_ignored():
    with torch.autocast("cpu"), expect_kernels():
        assert fastconv.conv2d(*make_integers("cuda", *SHAPES)).dtype == torch.float32


def run_fused(x, w, b, residual):
    return fastconv.conv2d(x, w, b, residual=residual, activation="relu")


def assert_fused_in_bf16(function, device):
    tensors = make_integers(device, *SHAPES, (2, 2, 2, 3))
    actual = compute_derivatives(torch.autocast(device, torch.bfloat16)(function), tensors)
    assert [t.dtype for t in actual] == [torch.bfloat16] + [torch.float32] * 4
    assert_exact(
        actual, compute_derivatives(lambda *t: F.relu(F.conv2d(*t[:3]) + t[3]), to_fp64(tensors))
    )


def test_the_residual_is_cast_too(device):
    with expect_kernels():
        assert_fused_in_bf16(run_fused, device)


def test_the_residual_is_cast_on_pytorchs_kernels():
    assert_fused_in_bf16(run_fused, "cpu")


def test_compiled(device):
    with expect_kernels():
        assert_fused_in_bf16(torch.compile(run_fused, fullgraph=True, backend="aot_eager"), device)


def test_a_graph_exported_outside_autocast_and_run_inside(device):
    class Fused(torch.nn.Module):
        def forward(self, *tensors):
            return run_fused(*tensors)

    program = torch.export.export(Fused(), tuple(make_integers(device, *SHAPES, (2, 2, 2, 3))))
    with expect_kernels():
        assert_fused_in_bf16(program.module(), device)


def test_gradient_penalty(device):
    def compute_penalty_gradients(function, tensors):
        (dx,) = torch.autograd.grad(function(*tensors).sum(), tensors[0], create_graph=True)
        return torch.autograd.grad(dx.square().sum(), tensors[1])

    tensors = make_integers(device, *SHAPES, requires_grad=True)
    with expect_kernels():
        actual = compute_penalty_gradients(
            torch.autocast(device, torch.float16)(fastconv.conv2d), tensors
        )
    assert actual[0].dtype == torch.float32
    assert_exact(actual, compute_penalty_gradients(F.conv2d, to_fp64(tensors)))
