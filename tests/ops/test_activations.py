"""``activation(conv + bias + residual)``: values, gradients and NaN, as in separate operations."""

import functools

import pytest
import torch
import torch.nn.functional as F
from parity import (
    assert_exact,
    compute_derivatives,
    each_algorithm,
    expect_kernels,
    expect_no_kernels,
    make_integers,
    make_normals,
    to_channels_last,
    to_fp64,
)
from torch.autograd import gradgradcheck

import fastconv
from fastconv.ops import aten

#: Our keywords and PyTorch's function.
ACTIVATIONS = {
    "none": ({}, lambda x: x),
    **{
        name: ({"activation": name}, getattr(F, name))
        for name in ("relu", "relu6", "leaky_relu", "silu", "gelu", "hardswish", "sigmoid")
    },
    **{name: ({"activation": name}, getattr(F, name)) for name in ("hardsigmoid", "tanh", "mish")},
    "gelu_tanh": ({"activation": "gelu_tanh"}, functools.partial(F.gelu, approximate="tanh")),
    **{
        f"slope{slope}": (
            {"activation": "leaky_relu", "negative_slope": slope},
            functools.partial(F.leaky_relu, negative_slope=slope),
        )
        for slope in (0, 0.2, -0.5)
    },
}
each_activation = pytest.mark.parametrize("activation", ACTIVATIONS)
SHAPES = (2, 2, 4, 5), (3, 2, 3, 3), (3,), (2, 3, 2, 3)


def make_function_pair(activation, name="conv2d", algorithm="auto", **geometry):
    """The fused call, and the same as separate PyTorch operations."""
    options, function = ACTIVATIONS[activation]

    def run_fused(x, w, b=None, residual=None):
        ours = getattr(fastconv, name)
        return ours(x, w, b, residual=residual, algorithm=algorithm, **geometry, **options)

    def run_unfused(x, w, b=None, residual=0):
        return function(getattr(F, name)(x, w, b, **geometry) + residual)

    return run_fused, run_unfused


def test_every_activation_is_covered():
    assert set(aten.ACTIVATIONS) <= set(ACTIVATIONS)


@each_activation
@each_algorithm
def test_output_and_gradients(device, algorithm, activation):
    run_fused, run_unfused = make_function_pair(activation, algorithm=algorithm)
    tensors = make_integers(device, *SHAPES, dtype=torch.float64)  # These land on the kinks too.
    with expect_kernels("fprop", "wgrad"):
        actual = compute_derivatives(run_fused, tensors)
    torch.testing.assert_close(
        actual, compute_derivatives(run_unfused, to_fp64(tensors)), check_device=False
    )


@each_activation
def test_on_pytorchs_kernels(activation):
    run_fused, run_unfused = make_function_pair(activation)
    tensors = make_normals("cpu", *SHAPES)
    with expect_no_kernels():
        assert_exact(
            compute_derivatives(run_fused, tensors), compute_derivatives(run_unfused, tensors)
        )


@pytest.mark.parametrize("activation", ["none", "relu", "relu6", "silu", "sigmoid"])
def test_second_derivatives(device, activation):
    tensors = make_normals(device, *SHAPES, requires_grad=True)
    with expect_kernels():
        assert gradgradcheck(make_function_pair(activation)[0], tensors, fast_mode=True)


@pytest.mark.parametrize("activation", ["relu", "gelu", "hardswish", "slope-0.5"])
def test_a_loss_on_the_output_and_on_its_gradient(device, activation):
    def compute_gradients(function, tensors):
        loss = function(*tensors).square().sum()
        (dx,) = torch.autograd.grad(loss, tensors[0], create_graph=True)
        return torch.autograd.grad(loss + dx.square().sum(), tensors)

    run_fused, run_unfused = make_function_pair(activation)
    tensors = make_normals(device, *SHAPES[:3], requires_grad=True)
    with expect_kernels():
        actual = compute_gradients(run_fused, tensors)
    torch.testing.assert_close(
        actual, compute_gradients(run_unfused, to_fp64(tensors)), check_device=False
    )


@each_activation
def test_non_finite_values_and_kinks(device, activation):
    huge = 1e15 if activation == "gelu_tanh" else 1e30  # PyTorch's own gradient squares it.
    values = [torch.nan, torch.inf, -torch.inf, 0, 3, -3, 6, 100, -100, huge, -huge]
    residual = torch.tensor(values, device=device).view(1, 1, 1, -1)
    tensors = [torch.zeros_like(residual), residual.new_ones(1, 1, 1, 1), residual.new_zeros(1)]
    run_fused, run_unfused = make_function_pair(activation)
    grad = torch.ones_like(residual)
    with expect_kernels():
        y, *_, d_residual = compute_derivatives(run_fused, [*tensors, residual], grad)
    expected, *_, d_expected = compute_derivatives(
        run_unfused, to_fp64([*tensors, residual]), to_fp64([grad])[0]
    )
    options = {"equal_nan": True, "check_device": False}
    torch.testing.assert_close(y, expected.float(), **options)
    torch.testing.assert_close(d_residual[..., 3:], d_expected[..., 3:].float(), **options)
    # For NaN and infinity, PyTorch's gradient depends on the device and on the dtype.
    d_expected = compute_derivatives(ACTIVATIONS[activation][1], [residual], grad)[1]
    torch.testing.assert_close(d_residual[..., :3], d_expected[..., :3], **options)


@each_algorithm
def test_the_relu_mask_passes_nan_outputs_and_stops_nan_gradients(device, algorithm):
    x = torch.tensor([torch.nan, -1, 0, 2], device=device).view(4, 1, 1, 1)
    grad = torch.tensor([5, torch.nan, torch.inf, 7], device=device).view_as(x)
    with expect_kernels():
        tensors = [x, x.new_ones(1, 1, 1, 1), x.new_zeros(1)]
        _, dx, _, db = compute_derivatives(
            make_function_pair("relu", algorithm=algorithm)[0], tensors, grad
        )
    assert dx.flatten().tolist() == [5, 0, 0, 7]
    assert db.item() == 12


@pytest.mark.parametrize("layout", [torch.clone, to_channels_last], ids=["nchw", "channels_last"])
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("groups", [1, 4])
def test_relu_in_bf16(device, groups, residual, layout):
    shapes = (2, 4, 5, 6), (4, 4 // groups, 3, 3), (4,), (2, 4, 5, 6)
    x, *rest = make_integers(device, *shapes[: 3 + residual], dtype=torch.bfloat16)
    run_fused, run_unfused = make_function_pair("relu", padding=1, groups=groups)
    with expect_kernels():
        actual = compute_derivatives(run_fused, [layout(x), *rest])
    assert_exact(actual, compute_derivatives(run_unfused, to_fp64([x, *rest])))


def test_fusing_costs_no_launch(device):
    tensors = make_integers(device, *SHAPES)
    with expect_kernels() as plain:
        make_function_pair("none")[0](*tensors[:3])
    with expect_kernels() as run_fused:
        make_function_pair("silu")[0](*tensors)
    assert run_fused == plain


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_transposed_and_unbatched(device, activation):
    tensors = make_normals(device, (2, 3, 3), (2, 3, 3, 3), (3,), (3, 8, 8))
    run_fused, run_unfused = make_function_pair(
        activation, "conv_transpose2d", stride=2, output_padding=1
    )
    with expect_kernels():
        actual = compute_derivatives(run_fused, tensors)
    torch.testing.assert_close(
        actual, compute_derivatives(run_unfused, to_fp64(tensors)), check_device=False
    )


def test_the_input_as_its_own_residual(device):
    run_fused, run_unfused = make_function_pair("relu", padding=1)
    tensors = make_integers(device, (1, 2, 4, 5), (2, 2, 3, 3))
    with expect_kernels():
        actual = compute_derivatives(lambda x, w: run_fused(x, w, None, x), tensors)
    assert_exact(
        actual, compute_derivatives(lambda x, w: run_unfused(x, w, None, x), to_fp64(tensors))
    )


def test_a_broadcast_residual_that_alone_needs_a_gradient(device):
    *tensors, row = make_integers(device, *SHAPES[:3], (3,))
    run_fused, run_unfused = make_function_pair("relu")
    with expect_kernels():
        actual = compute_derivatives(lambda r: run_fused(*tensors, r.expand(SHAPES[3])), [row])
    assert_exact(
        actual, compute_derivatives(lambda r: run_unfused(*to_fp64(tensors), r), to_fp64([row]))
    )


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_empty_batch(device, activation):
    tensors = make_integers(device, (0, 2, 4, 5), *SHAPES[1:3], (0, 3, 2, 3))
    run_fused, run_unfused = make_function_pair(activation)
    assert_exact(
        compute_derivatives(run_fused, tensors), compute_derivatives(run_unfused, to_fp64(tensors))
    )


@pytest.mark.parametrize("activation", ["none", "silu"])
@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda r: r[:1], RuntimeError, "residual to have the output's size"),
        (lambda r: r.double(), RuntimeError, "residual type"),
        (lambda r: 1.0, TypeError, "'residual' must be Tensor"),
    ],
    ids=["shape", "dtype", "number"],
)
def test_a_residual_that_does_not_fit(device, activation, change, error, cause):
    *tensors, residual = make_integers(device, *SHAPES, requires_grad=True)
    with expect_no_kernels(), pytest.raises(error, match=cause):
        make_function_pair(activation)[0](*tensors, change(residual))
