"""The arguments that PyTorch takes are taken, and those it refuses raise the same exception."""

import inspect
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from parity import (
    assert_exact,
    assert_parity,
    expect_kernels,
    expect_no_kernels,
    make_integers,
    to_fp64,
)

import fastconv

SPELLINGS = [2, (2,), [2], (2, 2), [2, 2], torch.Size([2, 2]), np.int64(2), (np.int32(2), 2)]
SPELLINGS += [torch.tensor(2), torch.tensor([2]), (torch.tensor(2), 2)]


@pytest.mark.parametrize("two", SPELLINGS, ids=repr)
def test_every_spelling_of_a_size(device, two):
    tensors = make_integers(device, (1, 2, 6, 7), (2, 1, 2, 2))
    geometry = {"stride": two, "padding": two, "dilation": two, "groups": np.int64(2)}
    with expect_kernels():
        actual = fastconv.conv2d(*tensors, **geometry)
    assert_exact([actual], [F.conv2d(*to_fp64(tensors), **geometry)])


def test_positional_arguments_are_in_pytorchs_order(device):
    x, w, b = tensors = make_integers(device, (1, 2, 6, 7), (2, 1, 2, 2), (2,))
    for name, geometry in [("conv2d", (2, 1, 3, 2)), ("conv_transpose2d", (3, 0, 1, 2, 4))]:
        with expect_kernels():
            actual = getattr(fastconv, name)(x, w, b, *geometry)
        assert_exact([actual], [getattr(F, name)(*to_fp64(tensors), *geometry)])


def test_valid_padding(device):
    assert_parity(make_integers(device, (1, 2, 6, 7), (3, 2, 3, 2)), padding="valid", stride=(1, 2))


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_unbatched_input(device, name):
    assert_parity(make_integers(device, (2, 4, 5), (2, 2, 3, 2), (2,)), name=name)


# What differs from a valid call, in which tuples under a tensor's name are shapes; and the cause.
BAD_FOR_BOTH = [
    ({"input": (5, 5)}, "3D .* or 4D"),
    ({"input": (1, 1, 4, 5, 5)}, "3D .* or 4D"),
    ({"input": (1, 3, 5, 5)}, "to have 4 channels, but got 3"),
    ({"input": (1, 4, 0, 5), "weight": (4, 4, 3, 3), "padding": 2}, "zero batch|too small"),
    ({"input": None}, "input"),
    ({"input": [[1.0]]}, "input"),
    ({"weight": (4, 4, 3)}, "4D weight"),
    ({"weight": (4, 4, 3, 3, 3)}, "4D weight"),
    ({"weight": (4, 4, 0, 3)}, "kernel size"),
    ({"weight": (0, 4, 3, 3)}, "at least 1 at dimension 0"),
    ({"weight": None}, "weight"),
    ({"weight": torch.float64}, "weight type"),
    ({"weight": torch.int64}, "weight type"),
    ({"bias": (3,)}, "with 4 elements"),
    ({"bias": (4, 1)}, "1-dimensional"),
    ({"bias": ()}, "1-dimensional"),
    ({"bias": 1.0}, "bias"),
    ({"stride": 0}, "stride"),
    ({"stride": (1, -1)}, "stride"),
    ({"stride": (1, 1, 1)}, "stride"),
    ({"stride": ()}, "stride"),
    ({"stride": 1.0}, "stride"),
    ({"stride": (1.0, 1.0)}, "stride"),
    ({"stride": True}, "stride"),
    ({"stride": None}, "stride"),
    ({"stride": np.array([1, 1])}, "stride"),
    ({"padding": -1}, "padding"),
    ({"padding": (1, 1, 1, 1)}, "padding"),
    ({"padding": "full"}, "padding"),
    ({"dilation": 0}, "dilation"),
    ({"dilation": "1"}, "dilation"),
    ({"groups": 0}, "groups"),
    ({"groups": 3}, "divisible by 3"),
    ({"groups": 8}, "at least 8"),
    ({"groups": 1.0}, "groups"),
]
BAD = [(name, *case) for name in ("conv2d", "conv_transpose2d") for case in BAD_FOR_BOTH] + [
    ("conv2d", {"bias": torch.float64}, "bias type"),
    ("conv2d", {"weight": (4, 4, 6, 3)}, "greater than actual input size"),
    ("conv2d", {"dilation": 3, "stride": 4}, "greater than actual input size"),
    ("conv2d", {"padding": "same", "stride": 2}, "strided"),
    ("conv_transpose2d", {"padding": "same"}, "padding"),
    ("conv_transpose2d", {"padding": 5}, "too small"),
    ("conv_transpose2d", {"output_padding": 1}, "smaller than either stride or dilation"),
    ("conv_transpose2d", {"output_padding": -1}, "output_padding"),
    ("conv_transpose2d", {"output_padding": None}, "output_padding"),
]


def call_with_changes(function, device, changes):
    shapes = {"input": (1, 4, 5, 5), "weight": (4, 4, 3, 3), "bias": (4,)}
    arguments = {**shapes, **changes}
    for name, shape in shapes.items():
        if isinstance(arguments[name], torch.dtype):
            arguments[name] = torch.ones(shape, dtype=arguments[name], device=device)
        elif isinstance(arguments[name], tuple):
            arguments[name] = torch.ones(arguments[name], device=device)
    return function(**arguments)


@pytest.mark.parametrize(("name", "changes", "cause"), BAD, ids=str)
def test_bad_arguments_raise_what_pytorch_raises(device, name, changes, cause):
    with pytest.raises((RuntimeError, TypeError)) as expected:
        call_with_changes(getattr(F, name), "cpu", changes)
    for where in (device, "meta"):
        with expect_no_kernels(), pytest.raises(expected.type, match=cause):
            call_with_changes(getattr(fastconv, name), where, changes)


def test_a_valid_call_does_not_let_a_bad_one_through(device):
    with expect_kernels():
        call_with_changes(fastconv.conv2d, device, {"stride": (1, 1)})
    for changes in ({"bias": (3,)}, {"bias": torch.float64}, {"weight": torch.float16}):
        with expect_no_kernels(), pytest.raises(RuntimeError):
            call_with_changes(fastconv.conv2d, device, changes)
    with pytest.raises(TypeError):
        call_with_changes(fastconv.conv2d, device, {"stride": (1.0, 1.0)})


@pytest.mark.parametrize("name", ["weight", "bias", "residual"])
def test_tensors_on_different_devices(device, name):
    shapes = {"weight": (4, 4, 3, 3), "bias": (4,), "residual": (1, 4, 3, 3)}
    valid = {"residual": torch.ones(shapes["residual"], device=device)}
    call_with_changes(fastconv.conv2d, device, valid)
    stray = torch.ones(shapes[name], device="meta" if device == "cpu" else "cpu")
    with expect_no_kernels(), pytest.raises(RuntimeError, match=f"same device.*{name}"):
        call_with_changes(fastconv.conv2d, device, {**valid, name: stray})


@pytest.mark.parametrize("option", ["algorithm", "activation"])
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_unknown_names_list_the_known_ones(option, where):
    with pytest.raises(ValueError, match=f"{option} must be .*(implicit_gemm|hardswish).*'fft'"):
        call_with_changes(fastconv.conv2d, where, {option: "fft"})


def test_an_argument_is_not_taken_for_an_equal_one_nor_for_what_it_was(device):
    x, w = make_integers(device, (1, 1, 4, 4), (1, 1, 1, 1))
    strides = [(2, 2), [2, 2], (torch.tensor(2), 2)]
    with expect_kernels():
        assert [fastconv.conv2d(x, w, None, stride).shape[2] for stride in strides] == [2, 2, 2]
        strides[1][0] = 1
        strides[2][0].fill_(1)
        assert [fastconv.conv2d(x, w, None, stride).shape[2] for stride in strides] == [2, 4, 4]
    with pytest.raises(TypeError):
        fastconv.conv2d(x, w, None, (2.0, 2.0))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("prefix", ["conv", "conv_transpose"])
def test_a_public_function_has_its_own_name_signature_and_docstring(prefix, rank):
    function = getattr(fastconv, name := f"{prefix}{rank}d")
    assert pickle.loads(pickle.dumps(function)) is function
    assert list(inspect.signature(function).parameters)[:3] == ["input", "weight", "bias"]
    assert f"F.{name}" in function.__doc__
