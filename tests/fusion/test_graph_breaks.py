"""What a graph break leaves is fused in pieces, or else named in a warning and in the report."""

import copy
import functools

import pytest
import torch
from fusion_helpers import Net, capture_report_entries, format_entries, make_input, prepare_model
from parity import expect_kernels, make_normals
from torch import nn
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.ops import Conv2dNormActivation

import fastconv

pytestmark = pytest.mark.usefixtures("reset_compiler", "skip_codegen")
compile_model = functools.partial(torch.compile, backend="fastconv")


class Branch(nn.Module):
    def forward(self, x):
        return x * 2 if x.sum() > 0 else x - 1


class Loop(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


def make_cumulative_blocks():
    norm = functools.partial(nn.BatchNorm2d, momentum=None)
    return nn.Sequential(*(InvertedResidual(4, 4, 1, 1, norm) for _ in range(2))).double()


def test_a_norm_that_breaks_the_graph_leaves_the_convolutions_on_our_kernels(device):
    model, (x,) = make_cumulative_blocks().to(device), make_normals(device, (2, 4, 3, 3))
    ours = copy.deepcopy(model)
    with expect_kernels() as names, pytest.warns(UserWarning, match=r"not fused.*batchnorm\.py"):
        actual = compile_model(ours)(x)
    assert sum(name.endswith("fprop") for name in names) == 4
    torch.testing.assert_close((actual, ours.state_dict()), (model(x), model.state_dict()))


@pytest.mark.filterwarnings("error:fastconv")
@pytest.mark.parametrize("wrap", [compile_model, fastconv.fuse])
def test_the_layers_before_a_branch_are_fused(device, wrap):
    model = prepare_model(nn.Sequential(*Conv2dNormActivation(4, 4), Branch())).to(device)
    (x,) = make_normals(device, (2, 4, 3, 3))
    call = wrap(model)
    for _ in range(2):
        with torch.no_grad(), expect_kernels("fprop"):
            torch.testing.assert_close(call(x), model(x))
        # Another backend skips the container, which must not affect ours.
        with capture_report_entries() as entries:
            torch.testing.assert_close(torch.compile(model, backend="eager")(x), model(x))
        assert not entries


@pytest.mark.filterwarnings("ignore:fastconv.fuse")
@pytest.mark.parametrize("wrap", [compile_model, fastconv.fuse])
def test_a_loop_with_a_break_fuses_its_containers_and_warns_of_bare_layers(device, wrap):
    model = prepare_model(Loop([nn.Conv2d(4, 4, 1), Branch(), Conv2dNormActivation(4, 4)])).to(
        device
    )
    (x,) = make_normals(device, (2, 4, 3, 3))
    message = "outside any graph.*forward is not compiled"
    with (
        capture_report_entries() as entries,
        expect_kernels("fprop"),
        pytest.warns(UserWarning, match=message),
    ):
        torch.testing.assert_close(wrap(model)(x), model(x))
    assert format_entries(entries).endswith("conv2d+batch_norm+relu")


def test_the_report_names_each_piece_and_what_runs_between_them():
    model = make_cumulative_blocks()
    for _ in range(2):  # The second report reuses graphs of the first.
        report = fastconv.fusion_report(model, make_input())
        inside = [("0.0", "conv2d"), ("0.1", "batch_norm"), ("0.2", "relu6")]
        inside += [("1", "conv2d"), ("2", "batch_norm")]
        expected = [
            row
            for block in "01"
            for row in (*((f"{block}.conv.{n}", op) for n, op in inside), (block, "add"))
        ]
        assert [(entry.name, *entry.operators) for entry in report.entries] == expected
        (reason,) = report.graph_breaks
        assert "batchnorm.py" in reason


@torch.no_grad()
def test_the_report_lists_every_pass_and_ends_with_shares():
    layers = nn.Conv2d(4, 4, 1), nn.Softmax(2), nn.LogSoftmax(3), nn.Dropout()
    unbatched = nn.Flatten(0, 1), nn.Conv2d(8, 1, 1), nn.BatchNorm1d(6)
    report = fastconv.fusion_report(prepare_model(nn.Sequential(*layers, *unbatched)), make_input())
    left = [(entry.name, *entry.operators) for entry in report.entries if not entry.fused]
    assert left == [("1", "softmax"), ("2", "log_softmax"), ("5", "conv2d"), ("6", "batch_norm")]
    element_count = make_input().numel()
    assert report.flops == (8 * element_count, 10 * element_count)
    assert report.bytes_moved.ours == 8 * (2 * element_count + 16 + 4)
    assert repr(report).splitlines()[-2] == "1 operators in 1 fused calls; 4 left"
    assert repr(report).splitlines()[-1].startswith("80% of FLOPs and ")
    alone = fastconv.fusion_report(prepare_model(nn.Sequential(*unbatched)), make_input())
    assert (format_entries(alone.entries), alone.flops.ours) == ("(conv2d), (batch_norm)", 0)


def test_the_report_prints_nothing_for_a_write_to_a_view_of_a_piece_s_input(capfd):
    def function(m, x):
        y = m.a(x)
        torch._dynamo.graph_break()
        y[:, :2] *= 2
        return m.b(y)

    report = fastconv.fusion_report(Net(function).double(), make_input())
    assert [entry.name for entry in report.entries if entry.fused] == ["a", "b"]
    assert "Traceback" not in capfd.readouterr().err


def test_an_annotated_closure_may_cross_a_graph_break():
    """Dynamo then generates unhashable code, as for the output hooks of transformers."""

    def function(m, x):
        def scale(value: torch.Tensor) -> torch.Tensor:
            return value * 2

        y = m.a(x).relu()
        torch._dynamo.graph_break()
        return scale(y)

    model, x = prepare_model(Net(function)), make_input()
    torch.testing.assert_close(compile_model(model)(x), model(x))
