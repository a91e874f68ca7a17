"""Subclasses and wrappers: the layer computes what it did, and the report says what runs it."""

import functools
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from accelerate import cpu_offload
from accelerate.hooks import remove_hook_from_module
from parity import expect_kernels, make_normals, run_training_step
from timm.layers import Conv2dSame, StdConv2d
from torch import nn

import fastconv
from fastconv import testing


def assert_runs(layer, x, expected, converted):
    with testing.recording() as names:
        torch.testing.assert_close(layer(x), expected)
    (status,) = fastconv.conversion_report(layer)
    assert (bool(names), status.converted) == (converted, converted), status


class Pads(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (1, 0)))


class Masks(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight.triu(), self.bias)


class SkipsItsOwn(nn.Conv2d):
    def forward(self, x):
        return super()._conv_forward(x, self.weight.triu(), self.bias)


class Doubles(nn.Conv2d):
    def _conv_forward(self, input, weight, bias):
        return 2 * super()._conv_forward(input, weight, bias)


class Flips(nn.ConvTranspose2d):
    def forward(self, x):
        return super().forward(x).flip(2)


class Causal(nn.Conv1d):
    def forward(self, x):
        return nn.Conv1d.forward(self, F.pad(x.flatten(2), (2, 0)))


class Trims(nn.ConvTranspose1d):
    convolve = staticmethod(F.conv_transpose1d)

    def forward(self, x):
        return self.convolve(x.flatten(2), self.weight, self.bias)[..., :-2]


class OursPadded(fastconv.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (1, 0)))


class OursBypassed(fastconv.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight, self.bias)


SUBCLASSES = [Pads, Masks, SkipsItsOwn, Doubles, Flips, Causal, Trims, Conv2dSame, StdConv2d]


@pytest.mark.parametrize("cls", [*SUBCLASSES, OursPadded, OursBypassed])
def test_subclasses_are_reached_and_reverted(device, cls):
    (x,) = make_normals(device, (1, 2, 4, 5))
    layer = fastconv.revert(cls(2, 2, 3).to(x))
    expected = run_training_step(layer, x)
    assert_runs(layer, x, expected[0], converted=False)
    with expect_kernels("fprop", "wgrad"):
        torch.testing.assert_close(run_training_step(fastconv.convert(layer), x), expected)
    assert type(layer) is cls and fastconv.conversion_report(layer)[0].converted
    assert_runs(fastconv.revert(layer), x, expected[0], converted=False)
    assert b"fastconv" not in pickle.dumps(layer)


@pytest.mark.parametrize("strict", [False, True])
def test_subclasses_export_with_their_parameters_names(device, strict):
    (x,) = make_normals(device, (1, 2, 6, 6))
    model = nn.Sequential(Pads(2, 2, 3), Flips(2, 2, 3), StdConv2d(2, 2, 3), Trims(2, 2, 3)).to(x)
    expected = model(x)
    program = torch.export.export(fastconv.convert(model), (x,), strict=strict)
    assert list(program.graph_signature.parameters) == list(model.state_dict())
    with expect_kernels() as names:
        torch.testing.assert_close(program.module()(x), expected)
    assert sum(name.endswith("fprop") for name in names) == 4


class Multiplies(nn.Conv2d):
    def forward(self, x):
        return torch.einsum("nchw,kc->nkhw", x, self.weight[:, :, 0, 0])


def test_a_subclass_with_no_convolution_is_reported_as_left(device):
    (x,) = make_normals(device, (1, 2, 4, 5))
    layer = Multiplies(2, 2, 1).to(x)
    with pytest.warns(UserWarning, match="no call of a convolution"):
        assert_runs(fastconv.convert(layer), x, Multiplies.forward(layer, x), converted=False)


def offload(layer):
    cpu_offload(layer, layer.weight.device)
    return lambda: remove_hook_from_module(layer)


def wrap_in_closure(layer, name="forward"):
    inner = getattr(layer, name)
    setattr(layer, name, lambda *args: inner(*args))
    return lambda: setattr(layer, name, inner)


class Adapter:
    def __init__(self, layer):
        self.inner, layer.forward = layer.forward, self.run
        self.remove = lambda: delattr(layer, "forward")

    def run(self, x):
        return self.inner(x)


REGISTRY = {}


def wrap_in_registry(layer):
    REGISTRY["inner"] = layer.forward
    layer.forward = functools.partial(lambda key, x: REGISTRY[key](x), "inner")
    return lambda: delattr(layer, "forward")


def compile_in_place(layer):
    torch.compiler.reset()
    layer.compile(backend="eager")
    return lambda: delattr(layer, "_compiled_call_impl")


WRAPPERS = {
    "cpu_offload": offload,
    "closure": wrap_in_closure,
    "inner closure": functools.partial(wrap_in_closure, name="_conv_forward"),
    "adapter": lambda layer: Adapter(layer).remove,
    "registry": wrap_in_registry,
    "compile": compile_in_place,
}


@pytest.mark.parametrize("cls", [nn.Conv2d, nn.ConvTranspose2d, fastconv.ConvTranspose2d])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("order", ["cwru", "cwur", "wcru", "wcur"])
def test_wrapping_and_converting_in_any_order(device, cls, wrapper, order):
    """`order` spells convert, wrap, revert and unwrap."""
    (x,) = make_normals(device, (1, 1, 2, 2))
    layer = cls(1, 1, 1).to(x)
    expected, converted = layer(x), cls is fastconv.ConvTranspose2d
    for step in order:
        if step == "w":
            unwrap = WRAPPERS[wrapper](layer)
        elif step == "u":
            unwrap()
        else:
            converted = step == "c"
            (fastconv.convert if converted else fastconv.revert)(layer)
        assert_runs(layer, x, expected, converted)
    assert b"fastconv" not in pickle.dumps(layer)


def convolve_tiled(layer, input, weight, bias):
    return F.conv2d(F.pad(input, (1, 1, 0, 0), "circular"), weight, bias)


@pytest.mark.parametrize("cls", [nn.Conv2d, fastconv.Conv2d])
@pytest.mark.parametrize("name", ["forward", "_conv_forward"])
def test_a_later_replacement_is_reported_and_reached_by_converting_again(device, cls, name):
    (x,) = make_normals(device, (1, 2, 4, 5))
    layer = fastconv.convert(cls(2, 2, 3).to(x))
    if name == "forward":
        layer.forward = lambda x: convolve_tiled(layer, x, layer.weight, layer.bias)
    else:
        layer._conv_forward = types.MethodType(convolve_tiled, layer)
    expected = convolve_tiled(layer, x, layer.weight, layer.bias)
    assert_runs(layer, x, expected, converted=False)
    assert_runs(fastconv.convert(layer), x, expected, converted=True)
    assert_runs(fastconv.revert(layer), x, expected, converted=False)


def test_an_interrupted_layer_leaves_pytorch_as_it_was(device):
    def interrupt(*_):
        raise KeyboardInterrupt

    layer = fastconv.convert(nn.ConvTranspose2d(1, 1, 1, device=device))
    layer.register_forward_pre_hook(interrupt)
    x = torch.ones(1, 1, 1, 1, device=device)
    with pytest.raises(KeyboardInterrupt):
        layer(x)
    with testing.recording() as names:
        F.conv2d(x, x)
    assert not names
