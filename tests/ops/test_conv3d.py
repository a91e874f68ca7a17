"""`conv3d`, `conv_transpose3d` and their layers, beyond the OpInfo samples."""

import copy

import pytest
import torch
import torch.nn.functional as F
from parity import (
    assert_exact,
    assert_parity,
    compute_derivatives,
    each_dtype,
    expect_kernels,
    expect_no_kernels,
    make_integers,
    make_normals,
    run_training_step,
    save_and_load,
    to_channels_last,
    to_fp64,
)
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fastconv
from fastconv.ops import aten, plain_conv
from fastconv.problem import ConvParams

each_function = pytest.mark.parametrize("name", ["conv3d", "conv_transpose3d"])
LAYOUTS = {
    "contiguous": torch.clone,
    "channels_last": to_channels_last,
    "cropped": lambda t: F.pad(t, (1, 0, 0, 1, 1, 1), value=torch.nan)[:, :, 1:-1, :-1, 1:],
    "permuted": lambda t: t.transpose(2, 4).contiguous().transpose(2, 4),
}


def make_model(device):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv3d(2, 3, (3, 1, 2), padding=(1, 0, 1), padding_mode="replicate"),
        nn.Tanh(),
        nn.ConvTranspose3d(3, 2, (2, 2, 1), stride=(2, 1, 1), bias=False),
    )
    return model.to(device, torch.float64), *make_normals(device, (2, 2, 2, 3, 3))


@each_dtype
@each_function
def test_each_dtype(device, name, dtype):
    tensors = make_integers(device, (2, 4, 3, 4, 3), (4, 2, 2, 2, 1), (4,), dtype=dtype)
    assert_parity(tensors, name=name, stride=(2, 1, 2), padding=(1, 0, 0), groups=2)


@each_function
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(device, name, layout):
    x, w = make_integers(device, (2, 3, 4, 3, 3), (3, 3, 2, 1, 2))
    geometry = {"dilation": (2, 1, 1), "padding": (1, 1, 0)}
    grad = make_integers(device, getattr(F, name)(x, w, **geometry).shape)[0]
    x, w, grad = map(LAYOUTS[layout], (x, w, grad))
    y, dx, dw = assert_parity((x, w), name=name, grad=grad, **geometry)
    is_last = layout == "channels_last"
    memory_format = torch.channels_last_3d if is_last else torch.contiguous_format
    assert all(t.is_contiguous(memory_format=memory_format) for t in (y, dx))
    assert dw.stride() == torch.empty_like(w).stride()


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_a_residual_and_an_activation_without_a_batch(device, activation):
    tensors = make_normals(device, (3, 3, 2, 4), (2, 3, 2, 2, 3), (2,), (2, 3, 1, 4))

    def run_fused(x, w, b, residual):
        residual = residual.expand(2, 3, 2, 4)
        return fastconv.conv3d(x, w, b, padding="same", residual=residual, activation=activation)

    def run_unfused(x, w, b, residual):
        return getattr(F, activation)(F.conv3d(F.pad(x, (1, 1, 0, 1, 0, 1)), w, b) + residual)

    with expect_kernels("fprop", "wgrad"):
        actual = compute_derivatives(run_fused, tensors)
    torch.testing.assert_close(actual, compute_derivatives(run_unfused, tensors))


@pytest.mark.parametrize("library", [plain_conv, aten], ids=["kernels", "pytorch"])
@pytest.mark.parametrize("frame_count", [1, 3])
def test_causal_padding(device, library, frame_count):
    x, w, grad = make_integers(
        device, (2, 3, frame_count, 3, 4), (2, 3, 3, 2, 3), (2, 2, frame_count, 3, 4)
    )
    params = ConvParams((1, 1, 1), (2, 0, 1), (1, 1, 1), extra_padding=(-2, 1, 0))
    with expect_no_kernels() if library is aten else expect_kernels("fprop", "wgrad"):
        y = library.forward(x, w, None, None, params)
        dx, dw, _ = library.backward(grad, x, w, params, (True, True, False))
    x, w, grad = to_fp64((x, w, grad))
    expected = compute_derivatives(
        lambda x, w: F.conv3d(F.pad(x, (1, 1, 0, 1, 2, 0)), w), (x, w), grad
    )
    assert_exact((y, dx, dw), expected)


def test_second_derivatives(device):
    def compute_penalty_gradients(convolve):
        leaves = make_normals(device, (1, 2, 3, 2, 2), (2, 2, 2, 1, 2), (2,), requires_grad=True)
        grads = torch.autograd.grad(convolve(*leaves).tanh().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    with expect_kernels("fprop", "wgrad"):
        actual = compute_penalty_gradients(fastconv.conv3d)
    torch.testing.assert_close(actual, compute_penalty_gradients(F.conv3d))


@each_function
def test_autocast_and_an_empty_batch(device, name):
    x, w = make_integers(device, (0, 2, 3, 3, 3), (2, 2, 2, 2, 2), requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        y, expected = (getattr(library, name)(x, w) for library in (fastconv, F))
    y.sum().backward()
    assert (y.shape, y.dtype) == (expected.shape, torch.bfloat16)
    assert_exact([w.grad], [torch.zeros_like(w)])


@each_function
@pytest.mark.parametrize(
    ("x", "w", "options", "message"),
    [
        ((2, 3, 3), (2, 2, 1, 1, 1), {}, r"Expected 4D \(unbatched\) or 5D \(batched\) input"),
        ((1, 3, 3, 3, 3), (2, 2, 1, 1, 1), {}, "to have 2 channels, but got 3"),
        ((1, 2, 3, 3, 3), (2, 2, 1, 1, 1), {"stride": (1, 2)}, "a list of 3 values"),
        ((1, 2, 3, 3, 3), (2, 2, 1, 1, 1), {"padding": (-1, 0, 0)}, "negative padding"),
    ],
)
def test_errors_are_pytorchs(device, name, x, w, options, message):
    for library in (F, fastconv):
        with expect_no_kernels(), pytest.raises(RuntimeError, match=message):
            getattr(library, name)(*make_integers(device, x, w), **options)


def test_layers_take_pytorchs_arguments(device):
    model, x = make_model(device)
    ours = nn.Sequential(
        fastconv.Conv3d(2, 3, (3, 1, 2), padding=(1, 0, 1), padding_mode="replicate"),
        nn.Tanh(),
        fastconv.ConvTranspose3d(3, 2, (2, 2, 1), stride=(2, 1, 1), bias=False),
    ).to(x)
    ours.load_state_dict(model.state_dict())
    hidden = model[0](x)
    with expect_kernels("fprop", "wgrad"):
        actual = run_training_step(ours, x), ours[2](hidden, output_size=(5, 4, 4))
    expected = run_training_step(model, x), model[2](hidden, output_size=(5, 4, 4))
    torch.testing.assert_close(actual, expected)
    assert list(map(type, fastconv.revert(ours))) == list(map(type, model))


def test_convert_and_enabled(device):
    model, x = make_model(device)
    expected = run_training_step(model, x)
    converted = save_and_load(fastconv.convert(copy.deepcopy(model)))
    assert [layer.converted for layer in fastconv.conversion_report(converted)] == [True] * 2
    for call in (converted, fastconv.enabled()(model)):
        with expect_kernels("fprop", "wgrad") as names:
            actual = run_training_step(converted if call is converted else model, x, call)
        torch.testing.assert_close(actual, expected)
        assert sum(name.endswith("wgrad") for name in names) == 2


@pytest.mark.slow
def test_one_graph_for_every_size(device):
    model, _ = make_model(device)
    converted = fastconv.convert(copy.deepcopy(model))
    compiled = torch.compile(converted, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape, stance in [((3, 2, 4, 5, 6), "default"), ((4, 2, 3, 4, 5), "fail_on_recompile")]:
        (x,) = make_normals(device, shape)
        with expect_kernels("fprop", "wgrad"), torch.compiler.set_stance(stance):
            actual = run_training_step(converted, x, compiled)
        torch.testing.assert_close(actual, run_training_step(model, x))


def test_export_and_its_decomposition(device):
    model, x = make_model(device)
    x, expected = to_channels_last(x), model(x)
    program = torch.export.export(fastconv.convert(model), (x,))
    with expect_kernels("fprop"):
        torch.testing.assert_close(program.module()(x), expected)
    with expect_no_kernels():
        decomposed = program.run_decompositions(fastconv.decompositions())
        torch.testing.assert_close(decomposed.module()(x), expected)


def test_summary_has_plans_and_pytorchs_flops(device):
    model, x = make_model(device)
    with FlopCounterMode(display=False) as counter:
        model(x)
    layers = fastconv.summary(fastconv.convert(model), x).layers
    assert sum(layer.flops for layer in layers) == counter.get_total_flops()
    assert all(plan.algorithm != "PyTorch" for layer in layers for plan in layer.plans.values())


@pytest.mark.parametrize("norm", [nn.BatchNorm3d(3), nn.GroupNorm(1, 3)], ids=["batch", "group"])
def test_conv_norm(device, norm):
    x, residual = make_normals(device, (2, 2, 3, 2, 4), (2, 3, 3, 2, 4))
    model = nn.Sequential(nn.Conv3d(2, 3, (3, 1, 1), padding="same"), copy.deepcopy(norm)).to(x)
    fused = copy.deepcopy(model)
    with expect_kernels("fprop", "wgrad") as names:
        actual = run_training_step(
            fused, x, lambda x: fastconv.conv_norm(x, *fused, residual=residual, activation="silu")
        )
    expected = run_training_step(model, x, lambda x: F.silu(model(x) + residual))
    torch.testing.assert_close((actual, fused.state_dict()), (expected, model.state_dict()))
    assert "pointwise" in names
