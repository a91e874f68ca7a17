"""A copy of a converted layer is a layer of its own, and no layer outlives its last reference."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from parity import expect_kernels, expect_no_kernels, make_normals
from torch import nn
from torch.nn.utils import parametrizations

import fastconv


class Shifted(nn.Conv2d):
    def forward(self, x):
        return nn.functional.conv2d(x, self.weight + 1, self.bias, self.stride)


def copy_by_attributes(layer):
    twin = type(layer).__new__(type(layer))
    vars(twin).update(vars(layer))
    return twin


each_class = pytest.mark.parametrize("cls", [nn.Conv2d, nn.ConvTranspose2d, Shifted])
DUPLICATES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
    "replica": lambda layer: layer._replicate_for_data_parallel(),
    "attributes": copy_by_attributes,
}


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@each_class
@pytest.mark.parametrize("how", DUPLICATES)
def test_a_copy_has_its_own_weight_and_stride(device, no_collector, cls, how):
    x, weight = make_normals(device, (1, 2, 4, 5), (2, 2, 2, 2))
    layer = fastconv.convert(cls(2, 2, 2).to(x))
    twin = DUPLICATES[how](layer)
    twin._parameters, twin.stride = {"weight": weight, "bias": None}, (2, 1)
    with expect_kernels():
        outputs = [twin(x)]
    fastconv.revert(layer)
    del layer
    with expect_kernels():
        outputs.append(twin(x))
    with expect_no_kernels():
        torch.testing.assert_close(outputs, [fastconv.revert(twin)(x)] * 2)


@each_class
def test_a_shallow_copy_compiles_as_itself(device, cls):
    x, weight = make_normals(device, (1, 2, 4, 5), (2, 2, 2, 2))
    layer = fastconv.convert(cls(2, 2, 2).to(x))
    twin = copy.copy(layer)
    twin._parameters, twin.stride = {"weight": weight, "bias": None}, (2, 1)
    model = nn.ModuleList([layer, twin])

    def run_both(x):
        return [module(x) for module in model]

    torch.compiler.reset()
    with expect_kernels() as names:
        actual = torch.compile(run_both, backend="eager", fullgraph=True)(x)
    assert sum(name.endswith("fprop") for name in names) == 2
    fastconv.revert(model)
    torch.testing.assert_close(actual, run_both(x))


@pytest.mark.parametrize("cls", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_copy_of_a_parametrised_layer_uses_its_own_weights(device, cls):
    (x,) = make_normals(device, (1, 2, 4, 5))
    layer = parametrizations.weight_norm(cls(2, 2, 2).to(x))
    expected = layer(x)
    twin = copy.deepcopy(fastconv.convert(layer))
    nn.init.zeros_(layer.parametrizations.weight.original0)
    with expect_kernels():
        torch.testing.assert_close([twin(x), twin.forward(x)], [expected] * 2)


@each_class
def test_layers_and_their_copies_are_freed_at_once(device, no_collector, cls):
    layers = [fastconv.convert(cls(2, 2, 2, device=device))]
    layers += [duplicate(layers[0]) for duplicate in DUPLICATES.values()]
    layers[0](torch.ones(1, 2, 3, 3, device=device))  # Planning and compiling leave cycles.
    layers[0] = copy.deepcopy(layers[0])
    assert fastconv.conversion_report(layers[0])[0].converted
    with expect_kernels():
        layers[0](torch.ones(1, 2, 3, 3, device=device))
    references = list(map(weakref.ref, layers))
    del layers
    assert [reference() for reference in references] == [None] * len(references)
