"""After `revert`, any model pickles and runs without fastconv."""

import copy
import io
import operator
import pickle
from pathlib import Path

import accelerate
import pytest
import torch
from originals import make_network as make_stored_network
from originals import make_pattern
from parity import expect_kernels, expect_no_kernels, make_network, make_normals, needs_torchscript
from torch import fx, nn
from torch.nn.utils import parametrizations, parametrize

import fastconv
from fastconv.fusion import runtime

STORED = Path(__file__).parents[1] / "stored" / "0.1.0"
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def assert_reverts(model, x):
    """Returns the model after a round trip through a file."""
    with expect_kernels():
        expected = model(x)
    assert fastconv.revert(model) is model
    file = io.BytesIO()
    torch.save(model, file)
    assert b"fastconv" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with expect_no_kernels():
        for plain in (model, loaded):
            torch.testing.assert_close(plain(x), expected, check_stride=True)
    assert not any(layer.converted for layer in fastconv.conversion_report(model))
    return loaded


def test_our_layers_become_pytorchs(device):
    layers = [fastconv.Conv2d(2, 2, 2, algorithm="direct"), fastconv.ConvTranspose2d(2, 2, 2)]
    layers += [nn.Flatten(2), fastconv.Conv1d(2, 2, 2), fastconv.ConvTranspose1d(2, 2, 2)]
    (x,) = make_normals(device, (1, 2, 3, 3))
    model = nn.Sequential(*layers).to(x)
    parameters = list(model.parameters())
    assert_reverts(model, x)
    assert [type(layer) for layer in model] == [getattr(nn, type(m).__name__) for m in layers]
    assert all(map(operator.is_, model.parameters(), parameters))


def test_a_fused_model(device):
    (x,) = make_normals(device, (1, 2, 3, 3))
    model = make_stored_network().to(device)
    fused = fastconv.fuse(model)
    assert_reverts(fused, x)
    assert [set(vars(m)) for m in fused.modules()] == [set(vars(m)) for m in model.modules()]
    torch.testing.assert_close(fused.state_dict(), model.state_dict(), check_stride=True)


@pytest.mark.parametrize("source", ["fused", "converted.pt"])
def test_a_model_that_is_reverted_while_offloaded(device, source):
    x = make_pattern((1, 2, 3, 3)).to(device)
    stored = source.endswith(".pt")
    model = (
        torch.load(STORED / source, weights_only=False)
        if stored
        else fastconv.fuse(make_stored_network())
    )
    accelerate.cpu_offload(model, device)
    assert all(layer.converted for layer in fastconv.conversion_report(model))
    with expect_no_kernels():
        torch.testing.assert_close(fastconv.revert(model)(x), make_stored_network().to(device)(x))
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert b"fastconv" not in pickle.dumps(model)


def test_a_parametrised_layer_of_ours_reverts_without_its_copies(device):
    (x,) = make_normals(device, (1, 2, 3, 3))
    layer = parametrizations.weight_norm(fastconv.Conv2d(2, 2, 2).to(x))
    twin = copy.deepcopy(layer)
    with expect_no_kernels():
        actual = fastconv.revert(layer)(x)
    with expect_kernels():
        torch.testing.assert_close(actual, twin(x))
    assert type(parametrize.remove_parametrizations(layer, "weight")) is nn.Conv2d


@pytest.mark.parametrize("name", ["converted.pt", "layers.pt", "fused.pt"])
def test_models_that_the_first_release_pickled(device, name):
    model = torch.load(STORED / name, weights_only=False).to(device)
    x = make_pattern((1, 2, 3, 3)).to(device)
    loaded = assert_reverts(model, x)
    torch.testing.assert_close(loaded(x), make_stored_network().to(device)(x))
    if name == "fused.pt":
        with pytest.raises(AssertionError, match="flip=False"):
            loaded(x, flip=True)


def test_a_stored_fused_graph_keeps_its_writes(device):
    model = torch.load(STORED / "fused.pt", weights_only=False).to(device)
    graph = model.graph
    (output,) = graph.find_nodes(op="output")
    y = output.args[0]
    with graph.inserting_before(output):
        view = graph.call_function(operator.getitem, (y, 0))
        size = graph.call_function(operator.iadd, (graph.call_method("size", (y, 1)), 1))
        graph.call_function(operator.iadd, (view, size))
        graph.call_function(operator.setitem, (y, (0, 0), 7.0))
    model.recompile()
    assert any(isinstance(module, runtime.FusedConv2d) for module in model.modules())
    assert_reverts(model, make_pattern((1, 2, 3, 3)).to(device))


class Calls(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = fastconv.ConvTranspose1d(2, 2, 2)
        self.weight = nn.Parameter(torch.randn(2, 2, 2, 3))

    def forward(self, x):
        x = fastconv.conv2d(x, self.weight, padding="same", residual=x, activation="silu")
        return self.layer(x.flatten(2))


def test_a_graph_that_fx_traced(device):
    (x,) = make_normals(device, (1, 2, 3, 3))
    assert_reverts(fx.symbolic_trace(Calls().to(x)), x)


def test_the_module_of_an_exported_program(device):
    model, x = make_network(device)
    exported = torch.export.export(fastconv.convert(model), (x,)).module()
    with expect_no_kernels():
        torch.testing.assert_close(fastconv.revert(exported)(x), fastconv.revert(model)(x))
    assert "fastconv" not in exported.code


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_cannot_be_reverted_and_says_so(device):
    model, x = make_network(device)
    traced = torch.jit.trace(fastconv.convert(model), x, check_trace=False)
    with pytest.warns(UserWarning, match="left fastconv's ops"):
        fastconv.revert(traced)
