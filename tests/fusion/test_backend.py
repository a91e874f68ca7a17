"""``torch.compile(backend="fastconv")``. Few tests let Inductor build anything, as that is slow."""

import copy
import inspect
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from fusion_helpers import (
    Net,
    assert_same,
    capture_report_entries,
    format_entries,
    make_input,
    prepare_model,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastconv
from fastconv import testing
from fastconv.autograd.gradient_layout import to_dim_order
from fastconv.torch_private import dynamo

pytestmark = pytest.mark.usefixtures("reset_compiler")


@pytest.fixture
def without_inductor(monkeypatch):
    """The rewritten graph goes through AOTAutograd, and its operators then run one by one."""
    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(
        dynamo, "compile_with_inductor", lambda module, inputs, *_: aot_eager(module, inputs)
    )


def run_residual_block(m, x):
    return F.relu(m.b(F.relu6(m.bn(m.a(x)))) + x)


@pytest.mark.parametrize(
    "imports",
    [
        "import fastconv; assert 'torch._dynamo' not in sys.modules; import torch._dynamo;"
        "assert 'fastconv.torch_private.frame_callback' not in sys.modules",
        # As its entry point makes it known, before anything has imported the package.
        "from torch._dynamo.backends import registry; from importlib.metadata import EntryPoint;"
        "registry._BACKENDS['fastconv'] = EntryPoint('', 'fastconv.fusion.backend:fastconv', '')",
    ],
    ids=["import", "entry_point"],
)
def test_is_found_by_name(imports, pytestconfig):
    code = f"import sys, torch; {imports}; torch.compile(abs, backend='fastconv')"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=pytestconfig.rootpath)
    project = (pytestconfig.rootpath / "pyproject.toml").read_text()
    assert 'torch_dynamo_backends]\nfastconv = "fastconv.fusion.backend:fastconv"' in project


@pytest.mark.parametrize("converted", [False, True])
def test_runs_our_kernels_on_live_weights_for_any_size(device, converted):
    """Nothing is left for Inductor to generate."""
    plain = prepare_model(Net(run_residual_block)).to(device)
    model = fastconv.convert(copy.deepcopy(plain)) if converted else plain
    compiled = torch.compile(model, backend="fastconv", dynamic=True, fullgraph=True)
    with capture_report_entries() as entries:
        for shape in [(2, 4, 3, 5), (3, 4, 6, 2)]:
            entries_before = len(entries)
            with testing.recording() as names:
                assert_same(plain, compiled, make_input(*shape).to(device))
            assert sum(name.endswith("fprop") for name in names) == 2
            for twin in {plain, model}:
                twin.a.weight.data.mul_(2)
                twin.bn.running_mean.data.add_(1)
    assert len(entries) == entries_before, "the second size was compiled again"
    assert format_entries(entries[-2:]) == "conv2d+batch_norm+relu6, conv2d+add+relu"


@torch.no_grad()
def test_inductor_computes_the_rest_and_keeps_a_concatenation_in_place(device):
    def function(m, x):
        y = F.silu(m.a(x))
        return m.merge(torch.cat([y, m.b(y), x], 1)).cumsum(1).view(2, -1)

    model = prepare_model(Net(function, merge=nn.Conv2d(12, 2, 1))).to(device)
    with capture_report_entries() as entries:
        assert_same(
            model, torch.compile(model, backend="fastconv"), make_input(2, 4, 3, 2).to(device)
        )
    assert format_entries(entries) == "conv2d+silu+cat, conv2d+cat, conv2d, (cumsum)"


def test_is_plain_inductor_where_our_kernels_do_not_run(monkeypatch):
    given = []

    def compile_fx(module, inputs, config_patches, **_):
        given.append((module.code, config_patches))
        return module.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    for backend in ("inductor", "fastconv"):
        for options in ({"mode": "reduce-overhead"}, {"options": {"max_autotune": True}}):
            torch.compile(prepare_model(Net(run_residual_block)), backend=backend, **options)(
                make_input()
            )
    assert len(given) == 4
    assert given[:2] == given[2:]


def run_checkpointed(m, x):
    return m.b(checkpoint(lambda x: F.silu(m.a(x) + x), x, use_reentrant=False)).view(2, -1)


def run_with_graph_break(m, x):
    y = F.leaky_relu(m.a(x))
    torch._dynamo.graph_break()
    return m.b(F.interpolate(y.view(2, 4, 2, -1), scale_factor=2))


@pytest.mark.parametrize("function", [run_residual_block, run_checkpointed, run_with_graph_break])
def test_trains(device, without_inductor, function):
    results = []
    for compiled in (True, False):
        model = Net(function).to(device, torch.float64)
        x = make_input(2, 4, 3, 2).to(device).requires_grad_()
        with testing.recording() as names:
            y = (torch.compile(model, backend="fastconv") if compiled else model)(x)
            y.square().sum().backward()
        assert sum("wgrad" in name for name in names) == 2 * compiled
        gradients = [p.grad for p in (x, *model.parameters()) if p.grad is not None]
        results.append((y, y.is_contiguous(), gradients, model.state_dict()))
    torch.testing.assert_close(*results)


@pytest.mark.skipif(
    "name" not in inspect.signature(torch.compile).parameters,
    reason="this torch.compile has no `name`",
)
def test_the_name_reaches_inductor(device, monkeypatch):
    def compile_fx(module, inputs, *, compile_region_name, **_):
        names.append(compile_region_name)
        return module.forward

    names = []
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    model = prepare_model(Net(run_residual_block)).to(device)
    compiled = torch.compile(model, backend="fastconv", name="encoder")
    assert_same(model, compiled, make_input(1, 4, 3, 2).to(device))
    assert names == ["encoder"]


def test_checkpoints_pass_channels_last_on(device, monkeypatch):
    def function(m, x):
        for _ in range(2):
            x = checkpoint(lambda x: m.b(x.view(2, 4, -1, 2)).relu(), x, use_reentrant=False)
        return x

    def inductor(module, *_):
        targets = [node.target for part in module.modules() for node in part.graph.nodes]
        copies.append(targets.count(to_dim_order))
        return module.forward

    copies = []
    monkeypatch.setattr(dynamo, "compile_with_inductor", inductor)
    model, x = Net(function).to(device, torch.float64), make_input(2, 4, 2, 3).to(device)
    actual = torch.compile(model, backend="fastconv")(x)
    torch.testing.assert_close(actual, model(x), check_stride=True)
    assert copies == [1]


def test_takes_a_method_under_autocast(device, without_inductor):
    model, x = (
        Net(run_residual_block).to(device).eval(),
        make_input(2, 4, 3, 2).to(device, torch.float32),
    )
    with (
        torch.autocast(device, torch.bfloat16),
        torch.no_grad(),
        capture_report_entries() as entries,
    ):
        actual, expected = torch.compile(model.forward, backend="fastconv")(x), model(x)
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02, check_stride=True)
    assert format_entries(entries) == "conv2d+batch_norm+relu6, conv2d+add+relu"
