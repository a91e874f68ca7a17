"""Random programs give eager's outputs, gradients and buffers, through Inductor's own code.

FASTCONV_TEST_SEEDS=200 draws that many programs for each test.
"""

import copy
import itertools
import os
import random

import pytest
import torch
from parity import expect_kernels
from random_programs import CHANNELS, RandomModel, checkpoint_block

import fastconv

SEEDS = range(int(os.environ.get("FASTCONV_TEST_SEEDS", "8")))


def add_hooks(model):
    """Returns the list in which forward hooks collect feature maps."""
    features = []
    for name in model.hooked:
        module = model.get_submodule(name)
        module.register_forward_hook(lambda _, args, output: features.append(output))
    return features


def run_steps(model, wrap, x, needs_gradient, steps_before_backward, retains_gradients):
    """All that two steps show to the caller, by name."""
    model = copy.deepcopy(model)
    call = wrap(model)
    model = getattr(call, "_orig_mod", call)
    features, results = add_hooks(model), {}
    # Inductor's code for the operators that are left may recompute from updated parameters.
    updated = [*model.convs.parameters(), *model.merge.parameters()]
    optimizer = torch.optim.Adam(updated, lr=0.1, fused=True)
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for step in range(2):
        features.clear()
        leaf = (x + step).requires_grad_(needs_gradient)
        with torch.set_grad_enabled(needs_gradient):
            outputs = [*call(input := leaf.clone()), *features]
        results[f"outputs {step}"] = [tensor.detach().clone() for tensor in (*outputs, input)]
        for parameter in updated:
            parameter.grad = parameter.detach().cos()
        if steps_before_backward:
            optimizer.step()
        if needs_gradient:
            sources = parameters | {"input": leaf}
            if retains_gradients:
                sources |= {f"output {i}": y for i, y in enumerate(outputs) if y.requires_grad}
            loss = sum(output.sin().sum() for output in outputs)
            grads = torch.autograd.grad(loss, list(sources.values()), materialize_grads=True)
            results[f"gradients {step}"] = dict(zip(sources, grads, strict=True))
        if not steps_before_backward:
            optimizer.step()
    return results | {"state": dict(model.state_dict())}


def assert_matches_eager(device, seed, wrap, is_fuse):
    """Draws programs until eager PyTorch accepts one: it rejects many in-place writes."""
    draw = random.Random(seed)
    training, needs_gradient = draw.random() < 0.7 and not is_fuse, draw.random() < 0.7
    layout = draw.choice([torch.contiguous_format, torch.channels_last])
    steps_early = draw.random() < 0.5
    for attempt in itertools.count():
        model = RandomModel(1000 * seed + attempt).to(device, torch.float64, memory_format=layout)
        model.train(training).requires_grad_(not is_fuse)
        x = torch.randn(2, CHANNELS, 3, 4).to(device, torch.float64, memory_format=layout)
        # What a captured checkpoint recomputes from the updated weights is up to torch.compile.
        recomputes = any(f is checkpoint_block for f, *_ in model.statements)
        options = needs_gradient, steps_early and not recomputes, is_fuse
        try:
            expected = run_steps(model, lambda model: model, x, *options)
            break
        except RuntimeError as error:
            assert "inplace" in str(error) or "single memory location" in str(error)
    print(model.extra_repr(), f"{training=}, {options=}, {layout=}")
    torch.compiler.reset()
    with expect_kernels("fprop"):
        actual = run_steps(model, wrap, x, *options)
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8)


def compile_model(model):
    return torch.compile(model, backend="fastconv", fullgraph=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_backend_matches_eager(device, seed):
    assert_matches_eager(device, seed, compile_model, is_fuse=False)


@pytest.mark.parametrize("seed", SEEDS)
def test_fuse_matches_eager(device, seed):
    assert_matches_eager(device, seed, fastconv.fuse, is_fuse=True)
