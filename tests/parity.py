"""Comparing the public functions with PyTorch's, bit for bit.

Sums of small whole numbers are exact in fp32 and TF32 in any order. On such data the only right
answer is the fp64 result rounded once, so these comparisons have no tolerance.
"""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastconv
from fastconv import testing

ROOT = Path(__file__).parents[1]
ALGORITHMS = ("direct", "implicit_gemm")
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript"
)
each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def make_integers(device, *shapes, dtype=torch.float32, requires_grad=False):
    """A tensor of whole numbers from -2 to 2 for each shape; the same ones every time."""
    generator = torch.Generator().manual_seed(len(shapes))
    drawn = (torch.randint(-2, 3, shape, generator=generator) for shape in shapes)
    return [t.to(device, dtype).requires_grad_(requires_grad) for t in drawn]


def make_normals(device, *shapes, dtype=torch.float64, requires_grad=False):
    generator = torch.Generator().manual_seed(len(shapes))
    drawn = (torch.randn(shape, generator=generator) for shape in shapes)
    return [t.to(device, dtype).requires_grad_(requires_grad) for t in drawn]


def to_channels_last(tensor):
    return tensor.to(
        memory_format=torch.channels_last_3d if tensor.ndim == 5 else torch.channels_last
    )


def to_fp64(tensors):
    """Leaves on the CPU for the reference."""
    return [t.detach().cpu().double().contiguous().requires_grad_() for t in tensors]


def assert_exact(actual, expected):
    """Each tensor of `actual` is that of `expected`, rounded to its dtype."""
    actual = [t.detach().cpu() for t in actual]
    expected = [e.detach().cpu().to(a.dtype) for a, e in zip(actual, expected, strict=True)]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@contextlib.contextmanager
def expect_kernels(*passes):
    """Fails unless one of our kernels runs inside; one for each of `passes`, if any are given.

    A pass is "fprop" (whose kernels run dgrad too) or "wgrad".
    """
    with testing.recording() as names:
        yield names
    assert names, "none of our kernels ran"
    for pass_ in passes:
        ends = (pass_, "dgrad_wgrad") if pass_ == "fprop" else pass_
        assert any(name.endswith(ends) for name in names), f"no {pass_} kernel among {names}"


@contextlib.contextmanager
def expect_no_kernels():
    with testing.recording() as names:
        yield
    assert not names


@contextlib.contextmanager
def use_fp32_precision(name):
    flags = torch.backends.cudnn.conv
    before, flags.fp32_precision = flags.fp32_precision, name
    try:
        yield
    finally:
        flags.fp32_precision = before


def compute_derivatives(function, tensors, grad=None):
    """The output of `function`, then the gradient of each tensor."""
    leaves = [t.detach().requires_grad_() for t in tensors]
    output = function(*leaves)
    if grad is None:
        (grad,) = make_integers(output.device, output.shape, dtype=output.dtype)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad)]


def assert_parity(tensors, *, name="conv2d", algorithm="auto", grad=None, **geometry):
    """Our output and gradients for (input, weight[, bias]) are PyTorch's. Returns ours."""
    ours, theirs = getattr(fastconv, name), getattr(F, name)
    with expect_kernels("fprop", "wgrad"):
        actual = compute_derivatives(
            lambda *t: ours(*t, **geometry, algorithm=algorithm), tensors, grad
        )
    grad = None if grad is None else to_fp64([grad])[0].detach()
    assert {t.dtype for t in actual} == {tensors[0].dtype}
    assert_exact(
        actual, compute_derivatives(lambda *t: theirs(*t, **geometry), to_fp64(tensors), grad)
    )
    return actual


def make_network(device):
    """Plain PyTorch layers of each kind, in fp64, and an input for them."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1),
        nn.Tanh(),
        nn.ConvTranspose2d(3, 2, 2, stride=2, bias=False),
    )
    return model.to(device, torch.float64), *make_normals(device, (2, 2, 4, 5))


def run_training_step(model, input, call=None):
    """The model's output, then the gradients of the input and of every trainable parameter."""
    input = input.detach().requires_grad_()
    output = (call or model)(input)
    leaves = [input, *(p for p in model.parameters() if p.requires_grad)]
    return [output.detach(), *torch.autograd.grad(output.square().sum(), leaves)]


def save_and_load(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def run_python(*args, cwd=ROOT, path=(ROOT, ROOT / "tests"), **environment):
    """Run a new Python process, which must succeed, and return what it printed."""
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    search = os.pathsep.join(filter(None, [*map(str, path), *inherited]))
    result = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": search, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
