"""First and higher derivatives, and the ways in which autograd is used."""

import itertools
import weakref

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
    make_network,
    make_normals,
    run_training_step,
    to_fp64,
)
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import fastconv
from fastconv.runtime import context

SHAPES = (2, 2, 4, 5), (2, 2, 3, 2), (2,)
CALLS = {
    "strided": lambda x, w, b, **k: fastconv.conv2d(x, w, b, (2, 1), 1, (1, 2), **k),
    "same": lambda x, w, b, **k: fastconv.conv2d(x, w[:, :1], b, padding="same", groups=2, **k),
    "transposed": lambda x, w, b, **k: fastconv.conv_transpose2d(x, w, b, 2, 1, (1, 0), **k),
}
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@each_algorithm
@pytest.mark.parametrize("call", CALLS)
def test_gradcheck(device, call, algorithm):
    tensors = make_normals(device, *SHAPES, requires_grad=True)
    modes = {"check_batched_grad": True, "check_forward_ad": True, "nondet_tol": 0}
    with expect_kernels("fprop", "wgrad"):
        assert gradcheck(
            lambda *t: CALLS[call](*t, algorithm=algorithm), tensors, fast_mode=True, **modes
        )


def test_gradcheck_of_the_whole_jacobian(device):
    tensors = make_normals(device, (1, 1, 3, 3), (2, 1, 2, 2), (2,), requires_grad=True)
    with expect_kernels("fprop", "wgrad"):
        assert gradcheck(fastconv.Conv2dFunction.apply, tensors, check_undefined_grad=False)


@pytest.mark.parametrize("call", CALLS)
def test_gradgradcheck(device, call):
    tensors = make_normals(device, *SHAPES, requires_grad=True)
    with expect_kernels("fprop", "wgrad"):
        assert gradgradcheck(CALLS[call], tensors, fast_mode=True, check_batched_grad=True)


def test_third_derivatives(device):
    def compute_third_derivative(function, tensors):
        compute_loss = function(*tensors).sin().sum()
        for _ in range(3):
            grads = torch.autograd.grad(compute_loss, tensors, create_graph=True)
            compute_loss = sum(g.square().mean() for g in grads)
        return grads

    tensors = make_normals(device, *SHAPES, requires_grad=True)
    with expect_kernels():
        actual = compute_third_derivative(fastconv.conv2d, tensors)
    torch.testing.assert_close(
        actual, compute_third_derivative(F.conv2d, to_fp64(tensors)), check_device=False
    )


def test_gradient_penalty(device):
    def compute_penalty_gradients():
        input = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(input).sum(), input, create_graph=True)
        return torch.autograd.grad((slope.norm() - 1) ** 2, list(model.parameters()))

    model, x = make_network(device)
    expected = compute_penalty_gradients()
    fastconv.convert(model)
    with expect_kernels("fprop", "wgrad"):
        torch.testing.assert_close(compute_penalty_gradients(), expected)


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_only_the_needed_gradients_are_computed(device, needs):
    tensors = make_integers(device, *SHAPES)
    y = fastconv.Conv2dFunction.apply(*map(torch.Tensor.requires_grad_, tensors, needs), 1, 1)
    assert isinstance(y.grad_fn, fastconv.Conv2dFunction._backward_cls)
    with expect_kernels() as names:
        y.backward(*make_integers(device, y.shape))
    assert any(name.endswith("fprop") for name in names) == needs[0]
    assert any(name.endswith("wgrad") for name in names) == needs[1]
    expected = compute_derivatives(lambda *t: F.conv2d(*t, 1, 1), to_fp64(tensors))[1:]
    assert [t.grad is not None for t in tensors] == list(needs)
    assert_exact([t.grad for t in tensors if t.requires_grad], itertools.compress(expected, needs))


@pytest.mark.parametrize("activation", [None, "silu"])
def test_the_output_may_be_changed_in_place(device, activation):
    tensors = make_normals(device, *SHAPES)
    then = F.silu if activation else torch.clone
    with expect_kernels():
        actual = compute_derivatives(
            lambda *t: fastconv.conv2d(*t, activation=activation).relu_(), tensors
        )
    expected = compute_derivatives(lambda *t: then(F.conv2d(*t)).relu(), to_fp64(tensors))
    torch.testing.assert_close(actual, expected, check_device=False)


def test_an_input_changed_before_backward_is_noticed(device):
    x, w = make_integers(device, *SHAPES[:2])
    y = fastconv.conv2d(x, w.requires_grad_())
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_only_the_callers_tensors_are_saved(device):
    x, w, b = make_integers(device, *SHAPES, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fastconv.conv2d(x, w, b)
    assert [t.data_ptr() for t in saved] == [x.data_ptr(), w.data_ptr()]


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_no_tensor_outlives_the_call(device, activation):
    def run_step():
        tensors = make_integers(device, (1, 3, 7, 2), (2, 3, 2, 2), (2,))
        results = compute_derivatives(
            lambda *t: fastconv.conv2d(*t, activation=activation), tensors
        )
        return [weakref.ref(t.untyped_storage()) for t in tensors + results]

    run_step()
    # Autograd's thread for the GPU may hold the gradients a moment longer.
    with expect_kernels(), torch.autograd.set_multithreading_enabled(False):
        storages = run_step()
    assert not any(storage() is not None for storage in storages)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_and_then_training(device, mode):
    model, x = make_network(device)
    expected = run_training_step(model, x)
    fastconv.convert(model)
    context.invalidate()
    with mode(), expect_kernels():
        y = model(x.clone())
    assert not y.requires_grad
    assert y.is_inference() == (mode is torch.inference_mode)
    torch.testing.assert_close(y, expected[0])
    torch.testing.assert_close(run_training_step(model, x), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    model, x = make_network(device)
    expected = run_training_step(model, x)
    fastconv.convert(model)
    with expect_kernels("fprop", "wgrad"):
        y = checkpoint(model, x.requires_grad_(), use_reentrant=reentrant)
        y.square().sum().backward()
    torch.testing.assert_close([y, x.grad, *(p.grad for p in model.parameters())], expected)


def test_selective_checkpointing_can_keep_our_output(device):
    model, x = make_network(device)
    expected = run_training_step(model, x)
    fastconv.convert(model)
    with expect_kernels() as plain:
        run_training_step(model, x)

    def make_contexts():
        kept = [torch.ops.fastconv.conv2d.default]
        return torch.utils.checkpoint.create_selective_checkpoint_contexts(kept)

    with expect_kernels() as names:
        options = {"use_reentrant": False, "context_fn": make_contexts}
        actual = run_training_step(model, x, lambda x: checkpoint(model, x, **options))
    torch.testing.assert_close(actual, expected)
    assert names == plain


def test_batched_output_gradients(device):
    def compute_jacobian(function, tensors):
        return torch.autograd.functional.jacobian(function, tuple(tensors), vectorize=True)

    tensors = make_integers(device, (1, 2, 3, 3), *SHAPES[1:])
    with expect_kernels("wgrad"):
        actual = compute_jacobian(fastconv.conv2d, tensors)
    assert_exact(actual, compute_jacobian(F.conv2d, to_fp64(tensors)))


@pytest.mark.parametrize("transform", ["dual", "vmap"])
def test_a_transform_that_starts_after_forward(device, transform):
    def compute_gradients(function):
        y = function(*tensors)
        grads = make_normals(device, y.shape, y.shape)
        if transform == "vmap":
            backward = torch.vmap(lambda g: torch.autograd.grad(y, tensors, g, retain_graph=True))
            return backward(torch.stack(grads))
        with forward_ad.dual_level():
            duals = torch.autograd.grad(y, tensors, forward_ad.make_dual(*grads))
            return [tuple(forward_ad.unpack_dual(dual)) for dual in duals]

    tensors = make_normals(device, *SHAPES, requires_grad=True)
    with expect_kernels():
        torch.testing.assert_close(compute_gradients(fastconv.conv2d), compute_gradients(F.conv2d))


TRANSFORMS = {
    "grad": lambda f, t: torch.func.grad(lambda *t: f(*t).sin().sum(), (0, 1, 2))(*t),
    "jvp": lambda f, t: torch.func.jvp(f, t, t),
    "vjp": lambda f, t: torch.func.vjp(f, *t)[1](F.conv2d(*t)),
    "vmap": lambda f, t: torch.vmap(f, (0, None, None))(*t),
    "vmap_of_weights": lambda f, t: torch.vmap(f, (None, 0))(t[0], torch.stack([t[1], -t[1]])),
    "hessian": lambda f, t: torch.func.hessian(lambda w: f(t[0], w).sin().sum())(t[1]),
    "functionalize": lambda f, t: torch.func.functionalize(f)(*t),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_function_transforms_get_pytorchs_answer(device, transform):
    tensors = tuple(make_normals(device, *SHAPES))
    with expect_no_kernels():
        actual = TRANSFORMS[transform](fastconv.conv2d, tensors)
    torch.testing.assert_close(actual, TRANSFORMS[transform](F.conv2d, tensors))


def test_a_tensor_that_outlived_its_transform(device):
    x, w = make_integers(device, *SHAPES[:2])
    escaped = []
    torch.func.grad(lambda x: escaped.append(2 * x) or x.sum())(x)
    with expect_kernels():
        actual = compute_derivatives(lambda w: fastconv.conv2d(escaped[0], w), [w])
    assert_exact(
        actual, compute_derivatives(lambda w: F.conv2d(2 * to_fp64([x])[0], w), to_fp64([w]))
    )


def test_per_sample_gradients_of_a_converted_model(device):
    def compute_per_sample_gradients():
        def compute_loss(parameters, sample):
            return torch.func.functional_call(model, parameters, sample).square().sum()

        return torch.vmap(torch.func.grad(compute_loss), (None, 0))(
            dict(model.named_parameters()), x
        )

    model, x = make_network(device)
    expected = compute_per_sample_gradients()
    fastconv.convert(model)
    torch.testing.assert_close(compute_per_sample_gradients(), expected)
