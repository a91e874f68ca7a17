"""`enabled` routes PyTorch's own functions, in one thread and for as long as it is entered."""

from concurrent.futures import ThreadPoolExecutor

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
    run_training_step,
    to_fp64,
)
from torch.utils.checkpoint import checkpoint

import fastconv

SHAPES = (1, 2, 4, 5), (2, 2, 3, 3), (2,)


@each_algorithm
@pytest.mark.parametrize(
    "call",
    [
        lambda x, w, b: F.conv2d(x, w, b, 2, 1),
        lambda x, w, b: torch.conv2d(input=x, weight=w, bias=b, padding="same"),
        lambda x, w, b: F.conv_transpose2d(x, w, b, stride=2, output_padding=1),
        lambda x, w, b: F.conv1d(x[:, :, 0], w[:, :, 0], b, padding="same"),
        lambda x, w, b: F.conv_transpose1d(x[:, :, 0], w[:, :, 0], b, 2),
    ],
    ids=["positional", "keywords", "transposed", "1-D", "transposed 1-D"],
)
def test_calls_are_routed(device, call, algorithm):
    tensors = make_integers(device, *SHAPES)
    with fastconv.enabled(algorithm=algorithm), expect_kernels("fprop", "wgrad") as names:
        actual = compute_derivatives(call, tensors)
    assert ("gemm_fprop" in names) == (algorithm == "implicit_gemm")
    assert_exact(actual, compute_derivatives(call, to_fp64(tensors)))


def test_it_nests_and_ends_even_on_an_error(device):
    tensors = make_integers(device, *SHAPES)
    with pytest.raises(RuntimeError, match="stride"), fastconv.enabled(algorithm="direct"):
        with fastconv.enabled(algorithm="implicit_gemm"), expect_kernels() as names:
            F.conv2d(*tensors)
        assert names.count("gemm_fprop") == 1
        F.conv2d(*tensors, stride=0)
    with expect_no_kernels():
        F.conv2d(*tensors)


def test_other_threads_are_left_alone(device):
    tensors = make_integers(device, *SHAPES)
    with fastconv.enabled(), expect_no_kernels(), ThreadPoolExecutor(1) as pool:
        pool.submit(F.conv2d, *tensors).result()


def test_what_we_leave_to_pytorch_is_not_routed_back():
    tensors = make_integers("cpu", *SHAPES)
    with fastconv.enabled(), expect_no_kernels():
        actual = [F.conv2d(*tensors), fastconv.conv2d(*tensors)]
    assert_exact(actual, [F.conv2d(*tensors)] * 2)


def test_it_decorates_a_function(device):
    tensors = make_integers(device, *SHAPES)
    with expect_kernels():
        actual = fastconv.enabled()(F.conv2d)(*tensors)
    with expect_no_kernels():
        assert_exact([actual], [F.conv2d(*to_fp64(tensors))])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_checkpointing(device):
    model, x = make_network(device)
    model.append(torch.nn.Conv2d(2, 2, (2, 4), padding="same").to(x))  # PyTorch pads a copy.
    model.extend([torch.nn.Flatten(2), torch.nn.Conv1d(2, 2, 2, padding="same").to(x)])
    with fastconv.enabled(), expect_kernels("fprop", "wgrad"):
        actual = run_training_step(model, x, lambda x: checkpoint(model, x, use_reentrant=False))
    torch.testing.assert_close(actual, run_training_step(model, x))


def test_an_unknown_algorithm_raises_at_once():
    with pytest.raises(ValueError, match="algorithm"):
        fastconv.enabled(algorithm="fft")
