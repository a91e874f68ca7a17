"""Offsets past 2³¹, and CUDA's limits on grids."""

import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock
from parity import (
    assert_exact,
    assert_parity,
    compute_derivatives,
    each_algorithm,
    expect_kernels,
    make_integers,
)

import fastconv
from fastconv import testing

LARGE = {
    "one_large_image": ((1, 514, 2048, 2048), (16, 514, 3, 3)),
    "large_output": ((50_000, 8, 1, 3840), (16, 1, 1, 1)),
    "large_batch": ((65_536, 4, 4, 4), (4, 4, 3, 3)),
    "many_groups": ((2, 65_536, 4, 4), (65_536, 1, 3, 3)),
    "large_plane": ((1, 2, 4096, 4096), (2, 1, 3, 3)),
}


def copy_with_large_stride(tensor, dim):
    """A copy whose last index along `dim` lies past 2³¹ elements, in memory barely touched.

    The stride itself fits 32 bits, so that only its multiples overflow.
    """
    strides = list(tensor.stride())
    strides[dim] = 2**31 // (tensor.shape[dim] - 1) + 4096
    return torch.empty_strided(
        tensor.shape, strides, dtype=tensor.dtype, device=tensor.device
    ).copy_(tensor)


@pytest.fixture(autouse=True)
def memory_returned():
    yield
    torch.cuda.empty_cache()


@pytest.fixture
def one_at_a_time(tmp_path_factory):
    """Parallel workers would run out of GPU memory together."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "large_layers.lock"):
        yield
        torch.cuda.empty_cache()


@pytest.mark.parametrize("dim", range(4))
@pytest.mark.parametrize("weight", [(3, 3, 3, 3), (3, 3, 1, 1), (3, 1, 3, 3)], ids=str)
def test_small_tensors_with_offsets_past_32_bits(device, weight, dim):
    x, w, grad = make_integers(device, (3, 3, 4, 8), weight, (3, 3, 4, 8), dtype=torch.float16)
    geometry = {"padding": weight[2] // 2, "groups": 3 // weight[1]}
    assert_parity([copy_with_large_stride(x, dim), w], grad=grad, **geometry)
    assert_parity([x, w], grad=copy_with_large_stride(grad, dim), **geometry)


@each_algorithm
@pytest.mark.parametrize("position", [1, 2, 3], ids=["weight", "bias", "residual"])
def test_other_operands_with_offsets_past_32_bits(device, algorithm, position):
    dense = make_integers(
        device, (3, 3, 4, 4), (3, 3, 2, 2), (3,), (3, 3, 3, 3), dtype=torch.float16
    )
    tensors = [copy_with_large_stride(t, 0) if i == position else t for i, t in enumerate(dense)]
    with expect_kernels():
        actual = compute_derivatives(
            lambda *t: fastconv.conv2d(*t[:3], residual=t[3], algorithm=algorithm), tensors
        )
    reference = [t.cpu().double() for t in dense]
    assert_exact(actual, compute_derivatives(lambda *t: F.conv2d(*t[:3]) + t[3], reference))


@pytest.mark.parametrize("layer", LARGE)
def test_large_layers_fit_cudas_grid(layer):
    input, weight = LARGE[layer]
    # Nothing runs, so none of this memory is touched.
    tensors = [torch.empty(s, dtype=torch.float16).requires_grad_() for s in LARGE[layer]]
    with testing.dry_run(90) as launches:
        y = fastconv.conv2d(*tensors, groups=input[1] // weight[1])
        torch.autograd.grad(y, tensors, torch.empty_like(y))
    assert sum(p in launch.name for launch in launches for p in ("fprop", "dgrad", "wgrad")) == 3
    for launch in launches:
        assert 0 < launch.grid[0] < 2**31 and max(launch.grid[1:]) <= 65_535


@pytest.mark.gpu
@each_algorithm
@pytest.mark.parametrize("layer", LARGE)
def test_large_layers_are_right_at_their_far_end(one_at_a_time, layer, algorithm):
    input, weight = LARGE[layer]
    groups = input[1] // weight[1]
    torch.manual_seed(0)
    x, w, b = (
        torch.empty(shape, dtype=torch.float16, device="cuda").random_(-2, 3).requires_grad_()
        for shape in (input, weight, weight[:1])
    )
    # With a gradient for the last images' last rows alone, a crop gives the whole answer.
    near_x = x[-2:, :, -weight[2] - 1 :]
    near_y = (slice(-2, None), slice(None), slice(-2, None))
    with expect_kernels("fprop", "wgrad"):
        y = fastconv.conv2d(x, w, b, groups=groups, algorithm=algorithm)
        grad = torch.zeros_like(y)
        grad[near_y].random_(-2, 3)
        dx, dw, db = torch.autograd.grad(y, (x, w, b), grad)
    near_dx = dx[-2:, :, -weight[2] - 1 :]
    crop = [t.detach().cpu().double() for t in (near_x, w, b)]
    expected = compute_derivatives(
        lambda *t: F.conv2d(*t, groups=groups), crop, grad[near_y].cpu().double()
    )
    assert_exact([y[near_y], near_dx, dw, db], expected)
    near_dx.zero_()
    assert not dx.any()
