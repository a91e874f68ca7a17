"""`conv1d` and `conv_transpose1d`, beyond the OpInfo samples."""

import pytest
import torch
import torch.nn.functional as F
from parity import (
    assert_exact,
    assert_parity,
    compute_derivatives,
    expect_kernels,
    make_integers,
    make_normals,
    to_fp64,
)

import fastconv
from fastconv.testing.observers import observe_plans


@pytest.mark.parametrize(
    ("name", "x", "w", "geometry"),
    [
        ("conv1d", (2, 8, 33), (8, 1, 4), {"padding": 3, "groups": 8}),
        ("conv1d", (1, 1, 200), (6, 1, 32), {"stride": 20}),
        ("conv1d", (1, 4, 40), (4, 4, 7), {"dilation": 5, "padding": 15}),
        ("conv_transpose1d", (1, 4, 6), (4, 2, 16), {"stride": 8, "padding": 4}),
    ],
    ids=["causal depthwise", "filter bank", "dilated", "upsampling"],
)
def test_audio_layers(device, name, x, w, geometry):
    assert_parity(make_integers(device, x, w, dtype=torch.float16), name=name, **geometry)


@pytest.mark.parametrize("activation", [None, "relu"])
def test_transposed_operands_give_a_contiguous_output(device, activation):
    x, w = (t.transpose(1, 2) for t in make_integers(device, (2, 9, 4), (3, 2, 4)))
    with expect_kernels():
        actual = compute_derivatives(lambda *t: fastconv.conv1d(*t, activation=activation), (x, w))
    finish = F.relu if activation else torch.clone
    assert_exact(actual, compute_derivatives(lambda *t: finish(F.conv1d(*t)), to_fp64((x, w))))
    assert actual[0].is_contiguous() and actual[2].stride() == w.stride()


def test_a_transposed_depthwise_input_runs_the_plans_of_a_contiguous_one(device):
    x, w = make_integers(device, (2, 40, 8), (8, 1, 4))
    plans = []
    with observe_plans(lambda plan, _: plans.append(plan)):
        for input in (x.mT, x.mT.contiguous()):
            assert_parity((input, w), name="conv1d", groups=8)
    assert plans[:2] == plans[2:]


def test_a_residual_and_an_activation_without_a_batch(device):
    tensors = make_integers(device, (3, 7), (2, 3, 3), (2,), (2, 5))
    with expect_kernels("fprop", "wgrad"):
        actual = compute_derivatives(
            lambda x, w, b, r: fastconv.conv1d(x, w, b, residual=r, activation="relu"), tensors
        )
    expected = compute_derivatives(
        lambda x, w, b, r: F.relu(F.conv1d(x, w, b) + r), to_fp64(tensors)
    )
    assert_exact(actual, expected)


def test_an_in_place_activation_and_second_derivatives(device):
    def compute_penalty(convolve):
        x, w = make_normals(device, (1, 2, 6), (2, 2, 3), requires_grad=True)
        y = convolve(x, w, stride=2)
        assert y._base is None
        (dx,) = torch.autograd.grad(y.tanh_().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), (x, w))

    with expect_kernels("fprop", "wgrad"):
        torch.testing.assert_close(compute_penalty(fastconv.conv1d), compute_penalty(F.conv1d))


def test_autocast_and_an_empty_batch(device):
    x, w = make_integers(device, (0, 2, 6), (3, 2, 3), requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        y = fastconv.conv1d(x, w)
    y.sum().backward()
    assert (y.shape, y.dtype) == ((0, 3, 4), torch.bfloat16)
    assert_exact([w.grad], [torch.zeros(3, 2, 3)])


def test_one_graph_for_every_length(device):
    def run_layers(library, x, w):
        return library.conv_transpose1d(library.conv1d(x.mT, w, padding="same"), w, stride=2)

    compiled = torch.compile(run_layers, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in [(7, "default"), (10, "fail_on_recompile")]:
        tensors = make_integers(device, (3, length, 2), (4, 2, 5))
        with expect_kernels("fprop", "wgrad"), torch.compiler.set_stance(stance):
            actual = compute_derivatives(lambda *t: compiled(fastconv, *t), tensors)
        assert_exact(actual, compute_derivatives(lambda *t: run_layers(F, *t), to_fp64(tensors)))


@pytest.mark.parametrize(
    ("x", "w", "options", "message"),
    [
        ((1, 1, 2, 6), (1, 2, 3), {}, r"Expected 2D \(unbatched\) or 3D \(batched\) input"),
        ((1, 3, 6), (1, 2, 3), {}, r"size \[1, 2, 3\], expected input\[1, 3, 6\] to have 2"),
        ((1, 2, 6), (1, 2, 3), {"stride": (1, 2)}, "a list of 1 values"),
        ((1, 2, 2), (1, 2, 3), {}, "Kernel size can't be greater"),
    ],
)
def test_errors_are_pytorchs(device, x, w, options, message):
    for library in (F, fastconv):
        with pytest.raises(RuntimeError, match=message):
            library.conv1d(*make_integers(device, x, w), **options)
