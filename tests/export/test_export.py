"""ONNX files and decomposed programs hold only PyTorch's own convolutions."""

import io

import onnx
import pytest
import torch
from parity import expect_kernels, expect_no_kernels, make_normals
from torch import nn

import fastconv

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Net(nn.Module):
    def __init__(self, library):
        super().__init__()
        self.stem = library.Conv2d(2, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4)
        self.depthwise = library.Conv2d(4, 4, 3, padding=1, groups=4)
        self.up = library.ConvTranspose2d(8, 2, 2, stride=2)
        self.signal = library.Conv1d(2, 2, 3)

    def forward(self, x):
        x = self.norm(self.stem(x)).relu()
        x = self.up(torch.cat([x, (self.depthwise(x) + x).relu()], 1))
        return self.signal(x.view(x.shape[0], 2, -1))


KINDS = {
    "converted": lambda: fastconv.convert(Net(nn).eval()),
    "fused": lambda: fastconv.fuse(Net(nn).eval()),
    "layers": lambda: Net(fastconv).eval(),
}


def make_model_and_input(kind, device):
    torch.manual_seed(0)
    return KINDS[kind]().to(device), *make_normals(device, (2, 2, 3, 4), dtype=torch.float32)


def assert_onnx(proto, x, expected):
    kinds = [node.op_type for node in proto.graph.node]
    assert (kinds.count("Conv"), kinds.count("ConvTranspose")) == (3, 1)
    assert not any(node.domain for node in proto.graph.node)
    onnxruntime = pytest.importorskip(
        "onnxruntime", reason="needs onnxruntime, which has no build for Python 3.15"
    )
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    (actual,) = session.run(None, {proto.graph.input[0].name: x.cpu().numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), expected.detach().cpu())


@pytest.fixture(autouse=True)
def strict_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # Export reads this flag.


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
def test_onnx(device, kind, dynamo):
    model, x = make_model_and_input(kind, device)
    if dynamo:
        proto = torch.onnx.export(model, (x,), verbose=False).model_proto
    else:
        torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False)
        proto = onnx.load_from_string(file.getvalue())
    with expect_kernels():
        assert_onnx(proto, x, model(x))


class NeedsDynamo(nn.Sequential):
    def forward(self, x):
        assert torch.compiler.is_dynamo_compiling()
        return self[0](x)


def test_onnx_when_the_exporter_falls_back_on_strict_export(device):
    model, x = make_model_and_input("converted", device)
    proto = torch.onnx.export(NeedsDynamo(model).eval(), (x,), verbose=False).model_proto
    assert_onnx(proto, x, model(x))


@pytest.mark.parametrize("kind", KINDS)
def test_a_decomposed_program(device, kind):
    model, x = make_model_and_input(kind, device)
    sizes = ({0: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(model, (x,), dynamic_shapes=sizes)
    assert "torch.ops.fastconv" in program.graph_module.code
    plain = program.run_decompositions(fastconv.decompositions())
    assert "fastconv" not in plain.graph_module.code
    (x,) = make_normals(device, (3, 2, 3, 5), dtype=torch.float32)
    with expect_no_kernels():
        actual = plain.module()(x)
    torch.testing.assert_close(actual, model(x))
