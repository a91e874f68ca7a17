"""Our layers are PyTorch's layers on other kernels."""

import copy
import inspect
import pickle

import pytest
import torch
from parity import each_algorithm, expect_kernels, make_normals, run_training_step
from torch import nn

import fastconv

each_class = pytest.mark.parametrize(
    "name", ["Conv1d", "Conv2d", "ConvTranspose1d", "ConvTranspose2d"]
)


def make_layer_pair(name, *args, **kwargs):
    """Our layer and PyTorch's, from the same seed."""
    layers = []
    for library in (fastconv, nn):
        torch.manual_seed(0)
        layers.append(getattr(library, name)(*args, **kwargs, dtype=torch.float64))
    return layers


@each_class
def test_the_constructor_is_pytorchs(name):
    def list_parameters(library):
        signature = inspect.signature(getattr(library, name))
        return [(p.name, p.kind, p.default) for p in signature.parameters.values()]

    keyword = ("algorithm", inspect.Parameter.KEYWORD_ONLY, "auto")
    assert list_parameters(fastconv) == [*list_parameters(nn), keyword]
    with pytest.raises(ValueError, match="algorithm"):
        getattr(fastconv, name)(1, 1, 1, algorithm="fft")


@each_class
def test_initialisation_state_and_repr(name):
    ours, theirs = make_layer_pair(name, 4, 6, 3, stride=2, padding=1, dilation=3, groups=2)
    assert isinstance(ours, type(theirs))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert repr(ours) == repr(theirs)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [(1, 2), "same"], ids=str)
def test_padding_modes(device, mode, padding):
    ours, theirs = make_layer_pair(
        "Conv2d", 2, 3, (2, 3), padding=padding, padding_mode=mode, device=device
    )
    (x,) = make_normals(device, (2, 2, 4, 5))
    with expect_kernels("fprop", "wgrad"):
        torch.testing.assert_close(run_training_step(ours, x), run_training_step(theirs, x))


@pytest.mark.parametrize("output_size", [None, (8, 9), (1, 3, 7, 10)], ids=str)
def test_output_size(device, output_size):
    layers = make_layer_pair("ConvTranspose2d", 2, 3, 3, 2, 1, output_padding=1, device=device)
    (x,) = make_normals(device, (1, 2, 4, 5))
    with expect_kernels("fprop", "wgrad"):
        results = [run_training_step(m, x, lambda x, m=m: m(x, output_size)) for m in layers]
    torch.testing.assert_close(*results)
    with pytest.raises(ValueError, match="valid sizes"):
        layers[0](x, output_size=(20, 20))


def test_a_padding_mode_and_an_output_size_in_one_dimension(device):
    (x,) = make_normals(device, (2, 2, 5))
    for layers, arguments in [
        (
            make_layer_pair(
                "Conv1d", 2, 3, 4, padding="same", padding_mode="reflect", device=device
            ),
            (),
        ),
        (make_layer_pair("ConvTranspose1d", 2, 3, 3, 2, 1, device=device), ([10],)),
    ]:
        with expect_kernels("fprop", "wgrad"):
            results = [
                run_training_step(m, x, lambda x, m=m, a=arguments: m(x, *a)) for m in layers
            ]
        torch.testing.assert_close(*results)


@each_class
@each_algorithm
def test_the_algorithm_is_used_shown_and_copied(device, name, algorithm):
    layer = getattr(fastconv, name)(2, 2, 3, algorithm=algorithm, device=device)
    layer = pickle.loads(pickle.dumps(copy.deepcopy(layer)))
    assert f"algorithm={algorithm!r}" in repr(layer)
    with expect_kernels() as names:
        layer(torch.ones(1, 2, *(4, 5)[: len(layer.stride)], device=device))
    assert ("gemm_fprop" in names) == (algorithm == "implicit_gemm")
