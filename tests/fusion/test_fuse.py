"""A fused model is still the model: its Python runs as it did, and tools take it as they did."""

import collections
import copy
import dataclasses
import inspect
import io
import random
import types

import numpy
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from fusion_helpers import (
    Net,
    assert_same,
    capture_report_entries,
    format_entries,
    fuse_and_check,
    make_input,
    prepare_model,
)
from networks import OperatorCounter
from parity import expect_kernels
from torch import nn
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode
from transformers.utils import ModelOutput

import fastconv

pytestmark = pytest.mark.filterwarnings("error:fastconv.fuse")
in_pieces = pytest.mark.filterwarnings("ignore:fastconv.fuse.*in pieces")
BLOCK = "conv2d+batch_norm+relu"


def run_block(m, x):
    return F.relu(m.bn(m.a(x)))


def run_in_no_grad(m, x):
    y = m.a(x)
    with torch.no_grad():
        gate = torch.sigmoid(m.bn(y))
    return m.b(y * gate)


def return_a_value_that_no_grad_reads_first(m, x):
    y = m.a(x)
    with torch.no_grad():
        m.maximum = y.amax()
    return y


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.relu(x)

    @staticmethod
    def backward(ctx, grad):
        return -3 * grad.contiguous()


@pytest.mark.parametrize(
    "function",
    [
        run_block,
        run_in_no_grad,
        return_a_value_that_no_grad_reads_first,
        lambda m, x: m.b(Reversed.apply(m.bn(m.a(x)))),
    ],
)
def test_gives_the_gradient_of_the_input(function):
    model, x = prepare_model(Net(function)), make_input().requires_grad_()
    with torch.inference_mode():
        fused = fastconv.fuse(model)
    torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (fused, model)))


def store_state(m, x):
    m.state.calls += 1
    m.state.last = run_block(m, x) + m.state.last
    return m.state.last * m.state.calls


def append_to_deque(m, x):
    m.window.append(run_block(m, x))
    return sum(m.window)


def check_types(m, x):
    y = run_block(m, x)
    return y * (1 + isinstance(x.shape[2], int) + 2 * isinstance(y, torch.Tensor))


@pytest.mark.filterwarnings("ignore:fastconv.fuse")
@pytest.mark.parametrize(
    "function",
    [
        store_state,
        append_to_deque,
        check_types,
        lambda m, x: run_block(m, x) * numpy.random.rand(),
        lambda m, x: run_block(m, x) + torch.from_numpy(numpy.random.randn(5)),
        lambda m, x: run_block(m, x) * random.random() + torch.rand(1),
        lambda m, x: run_block(m, x) if x[0, 0, 0, 0] > 0 else m.b(x),
    ],
)
def test_python_runs_on_every_call(function):
    model = prepare_model(Net(function))
    model.state = types.SimpleNamespace(calls=0, last=0)
    model.window = collections.deque(maxlen=2)
    results = []
    for twin in (fastconv.fuse(model), model):
        for seed in (torch.manual_seed, numpy.random.seed, random.seed):
            seed(0)
        with torch.no_grad():
            results.append([twin(sign * make_input().abs()) for sign in (1, -1, 1, 1)])
    torch.testing.assert_close(*results)


@dataclasses.dataclass
class Output(ModelOutput):
    features: torch.Tensor = None
    mask: torch.Tensor = None


class Codec(Net):
    def __init__(self):
        super().__init__(run_block, decoder=Net(run_block))
        self.config = {"width": 4}

    def forward(self, x, mask=None, *, gain=1.0):
        y = run_block(self, x) * gain
        return Output(y if mask is None else y * mask, mask)

    def decode(self, z):
        return self._decode(z)

    def _decode(self, z):
        return self.decoder(F.silu(self.b(z)))

    def describe(self):
        return repr(self.decoder)


def test_keeps_the_class_its_methods_and_its_output_types():
    model, x = prepare_model(Codec()), make_input()
    fused = fastconv.fuse(model)
    assert (type(fused), fused.config, fused.describe()) == (Codec, model.config, model.describe())
    assert inspect.signature(fused.forward) == inspect.signature(model.forward)
    with capture_report_entries() as entries:
        assert type(fused(x)) is Output
        assert_same(lambda x: model(x, x, gain=3.0), lambda x: fused(x, x, gain=3.0), x)
        entries.clear()
        assert_same(model.decode, fused.decode, x)
        assert_same(model.decoder, fused.decoder, x)
    assert format_entries(entries) == f"conv2d+silu, {BLOCK}, {BLOCK}"


def test_keeps_the_state_dict_and_reads_live_weights():
    model = prepare_model(
        Net(lambda m, x: m.depthwise(run_block(m, x)), depthwise=nn.Conv2d(4, 4, 3, groups=4))
    )
    fused = fastconv.fuse(model)
    assert fused.a.weight.is_contiguous(memory_format=torch.channels_last)
    assert fused.depthwise.weight.permute(1, 2, 3, 0).is_contiguous()
    stored = safetensors.torch.load(safetensors.torch.save(fused.state_dict()))
    torch.testing.assert_close(stored, dict(model.state_dict()), rtol=0, atol=0)
    assert_same(model, fused, make_input())
    for tensor in model.state_dict().values():
        tensor.add_(1)
    fused.load_state_dict(model.state_dict())
    assert_same(model, fused, make_input())


def test_a_weight_that_other_code_reads_keeps_its_order():
    class Viewer(Net):
        def forward(self, x):
            return self.a(x) * self.a.weight.view(4, -1).sum()

    assert fuse_and_check(Viewer(None)) == "conv2d+mul"


def test_leaves_the_original_alone_and_shares_nothing_with_it():
    model = prepare_model(Net(run_block))
    before, attributes = copy.deepcopy(model), [set(vars(m)) for m in model.modules()]
    fused = fastconv.fuse(model)
    assert [set(vars(m)) for m in model.modules()] == attributes
    assert all(p.requires_grad and p.is_contiguous() for p in model.parameters())
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert_same(before, fused, make_input())


def save_and_load(model):
    file = io.BytesIO()
    torch.save(model, file)
    return file.getvalue()


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: torch.load(io.BytesIO(save_and_load(model)), weights_only=False),
        fastconv.fuse,
    ],
    ids=["deepcopy", "save", "fuse"],
)
def test_a_copy_is_fused_and_has_its_own_weights(duplicate):
    model = prepare_model(nn.Sequential(Net(run_block)))
    fused = fastconv.fuse(model)
    twin = duplicate(fused)
    fused[0].a.weight.zero_()
    with capture_report_entries() as entries:
        assert_same(model, twin, make_input())
    assert format_entries(entries) == BLOCK
    assert all(tensor.is_contiguous() for tensor in twin.state_dict().values())


def test_a_replica_calls_its_own_layers():
    fused = fastconv.fuse(prepare_model(Net(lambda m, x: m.b(x))))
    replica = fused._replicate_for_data_parallel()
    replica.b = nn.Conv2d(4, 1, 1).double()
    assert replica(make_input()).shape[1] == 1


def test_revert_leaves_no_trace():
    model = prepare_model(nn.Sequential(nn.Conv2d(4, 4, 3), nn.Sequential(nn.Conv2d(4, 4, 3))))
    reverted = fastconv.revert(fastconv.fuse(model))
    assert b"fastconv" not in save_and_load(reverted)
    assert_same(model, reverted, make_input())


def test_any_size_and_any_number_of_instances():
    model = prepare_model(
        Net(lambda m, x: m.b(run_block(m, x) + F.interpolate(x[..., :3], x.shape[2:])))
    )
    with torch._dynamo.config.patch(recompile_limit=1), capture_report_entries() as entries:
        first, second = fastconv.fuse(model), fastconv.fuse(model)
        for size in range(5, 9):
            assert_same(model, first, make_input(size, 4, size + 1, size + 3))
        assert_same(model, second, make_input())
    assert format_entries(entries) == ", ".join([f"(interpolate), {BLOCK}+add, conv2d"] * 3)


@in_pieces
@pytest.mark.parametrize("name", ["", "a", "bn"])
def test_hooks_keep_their_effects(name):
    model, outputs = Net(lambda m, x: m.b(run_block(m, x))), []
    hooked = model.get_submodule(name)
    hooked.register_forward_hook(lambda _, args, output: outputs.append(output.clone()))
    hooked.register_forward_hook(lambda _, args, output: output - 1)
    hooked.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
    assert "relu" in fuse_and_check(model)
    torch.testing.assert_close(*outputs, check_stride=True)


def test_a_hook_that_is_added_later_runs():
    fused, outputs = fastconv.fuse(prepare_model(Net(run_block))), []
    fused(make_input())
    handle = fused.bn.register_forward_hook(lambda _, args, output: outputs.append(output))
    fused(make_input())
    handle.remove()
    fused(make_input())
    assert len(outputs) == 1


def test_a_pruned_layer():
    model = prepare_model(Net(run_block))
    prune.l1_unstructured(model.a, "weight", 0.5)
    assert fuse_and_check(model) == BLOCK


def test_refuses_training_mode():
    model = Net(run_block)
    with pytest.raises(ValueError, match=r"the model is in training mode.*fastconv\.convert"):
        fastconv.fuse(model)
    model.eval().bn.train()
    with pytest.raises(ValueError, match="'bn' is in training mode"):
        fastconv.fuse(model)
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        fastconv.fuse(F.relu)


def test_takes_a_compiled_model_but_not_a_forward_that_holds_the_original():
    model = prepare_model(Net(run_block))
    assert type(fastconv.fuse(torch.compile(model).eval())) is Net
    model.forward = torch.compile(model.forward)
    with pytest.raises(ValueError, match="fuse a model before compiling"):
        fastconv.fuse(model)


def branch_on_data(m, x):
    y = m.a(x)
    return F.relu(m.bn(y)) if y.sum().item() < 1e9 else y


def test_says_when_it_fuses_less():
    model = prepare_model(Net(branch_on_data))
    with pytest.warns(UserWarning, match=r"Net\.forward was captured in pieces"):
        assert_same(model, fastconv.fuse(model), make_input())
    with torch.compiler.set_stance("force_eager"), pytest.warns(UserWarning, match="ran unfused"):
        assert_same(model, fastconv.fuse(model), make_input())
    with pytest.warns(UserWarning, match="traced unfused"):
        torch.fx.symbolic_trace(
            nn.Sequential(fastconv.fuse(prepare_model(Net(lambda m, x: m.b(x)))))
        )
    with pytest.warns(UserWarning, match="reached no convolution"):
        fastconv.fuse(nn.Linear(1, 1).eval())


@torch.no_grad()
def test_the_report_says_what_and_why():
    def function(m, x):
        y = m.head[0](m.b(run_block(m, x)).cumsum(1) + x)
        return y if y.sum().item() else x

    model = prepare_model(Net(function, head=nn.Sequential(nn.Conv2d(4, 4, 1))))
    report = fastconv.fusion_report(model, make_input())
    assert [tuple(entry) for entry in report.entries] == [
        ("a", ("conv2d", "batch_norm", "relu"), True, "followed by conv2d"),
        ("b", ("conv2d",), True, "followed by cumsum"),
        ("", ("cumsum",), False, "no rule takes it"),
        ("", ("add",), False, "it follows cumsum"),
        ("head.0", ("conv2d",), True, "followed by sum; its result leaves the graph"),
        ("", ("sum",), False, "no rule takes it"),
    ]
    assert "test_fuse.py" in report.graph_breaks[0]
    assert "5 operators in 3 fused calls; 3 left" in repr(report)
    method = fastconv.fuse(prepare_model(Codec())).decode
    assert [e.name for e in fastconv.fusion_report(method, make_input()).entries] == [
        "b",
        "decoder.a",
    ]


def test_stays_fused_under_dispatch_modes():
    model, x = prepare_model(Net(run_block)).to("meta"), make_input().to("meta")
    fused, flops = fastconv.fuse(model), []
    with OperatorCounter() as counts:
        fused(x)
    assert counts["fused"] == 1
    assert counts["native_batch_norm"] == counts["relu"] == 0
    for twin in (model, fused):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            twin(x)
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1]


@torch.no_grad()
def test_stays_fused_inside_another_compiler():
    model = prepare_model(nn.Sequential(Net(run_block)))
    compiled = torch.compile(
        fastconv.fuse(model), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    with capture_report_entries() as entries:
        assert_same(model, compiled, make_input())
        assert_same(model, compiled, make_input(3, 4, 9, 7))
    assert format_entries(entries) == BLOCK


@torch.no_grad()
def test_a_fused_method_compiles():
    model = prepare_model(Codec())
    compiled = torch.compile(fastconv.fuse(model).decode, fullgraph=True, backend="eager")
    with capture_report_entries() as entries:
        assert_same(model.decode, compiled, make_input())
    assert format_entries(entries) == f"conv2d+silu, {BLOCK}"


@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_exports_for_any_size(device, strict):
    model = prepare_model(Net(lambda m, x: m.b(run_block(m, x)) + x)).to(device)
    sizes = (dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),)
    program = torch.export.export(
        fastconv.fuse(model), (make_input().to(device),), dynamic_shapes=sizes, strict=strict
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    names = [str(node.target) for node in program.graph.nodes]
    assert sum(name.startswith("fastconv.fused") for name in names) == 2
    assert not any("batch_norm" in name or "relu" in name for name in names)
    with expect_kernels("fprop"):
        assert_same(model, program.module(), make_input(3, 4, 3, 4).to(device))
    x = make_input().to(device).requires_grad_()
    with torch.enable_grad():
        grads = [torch.autograd.grad(call(x).sum(), x) for call in (program.module(), model)]
    torch.testing.assert_close(*grads)
