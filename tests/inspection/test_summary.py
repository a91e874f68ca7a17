import contextlib
import copy
import dataclasses
import logging
import types

import accelerate
import pytest
import torch
import torch.nn.functional as F
import torchvision
from networks import UNet
from parity import needs_torchscript
from timm.layers import Conv2dSame
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import fastconv
from fastconv import testing
from fastconv.bench.layers import LAYOUTS
from fastconv.ops.plain_conv import make_conv_problem
from fastconv.problem import PASSES, ConvParams
from fastconv.runtime import choices, store, target
from fastconv.runtime.target import get_device_properties


def list_reasons(summary):
    return [layer.plans["forward"].reason for layer in summary.layers]


@pytest.mark.parametrize("conv", [nn.Conv2d, fastconv.Conv2d])
@pytest.mark.parametrize(
    ("inputs", "outputs", "written"),
    [
        (3, 4, "112"),
        (3, 16, "448"),
        (16, 32, "4,640"),
        (32, 64, "18,496"),
        (3, 64, "1,792"),
        (64, 64, "36,928"),
    ],
)
def test_known_layers(conv, inputs, outputs, written):
    summary = fastconv.summary(conv(inputs, outputs, 3), torch.empty(1, inputs, 32, 32))
    shapes = [f"1x{inputs}x32x32", f"1x{outputs}x30x30", f"{outputs}x{inputs}x3x3"]
    flops = f"{2 * 30 * 30 * 9 * inputs * outputs:,}"
    _, _, row, _, total, *_ = str(summary).splitlines()
    assert row.split()[:6] == ["(model)", *shapes, written, flops]
    assert total.split() == ["Total", written, flops]
    assert f">{written}</td>" in summary._repr_html_()


@pytest.mark.parametrize("prepare", [lambda model: model, fastconv.convert])
@pytest.mark.parametrize("make", [UNet, torchvision.models.mobilenet_v3_small])
def test_totals_are_those_of_pytorch(make, prepare):
    model, x = make(), torch.randn(2, 3, 32, 32)
    with FlopCounterMode(display=False) as counter:
        model(x)
    summary = fastconv.summary(prepare(model), x)
    names = [layer.name for layer in fastconv.conversion_report(model)]
    assert [layer.name for layer in summary.layers] == names
    assert summary.flops == counter.get_flop_counts()["Global"][torch.ops.aten.convolution]
    layers = nn.ModuleList(map(model.get_submodule, names))
    assert summary.parameters == sum(p.numel() for p in layers.parameters())


def test_shared_weights_count_once_and_idle_layers_are_named():
    first, tied = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1)
    tied.weight = first.weight
    normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 2, 1))
    model = nn.Sequential(first, tied, first, normed, normed, nn.Identity())
    model[-1].spare = nn.Conv2d(2, 2, 1)
    summary = fastconv.summary(model, torch.empty(2, 3, 3))
    assert [layer.name for layer in summary.layers] == ["0", "1", "0", "3", "3"]
    assert {layer.output_shape for layer in summary.layers} == {(2, 3, 3)}
    assert summary.parameters == 6 + 2 + 6
    assert "Not called: 5.spare." in str(summary)


def test_bounds_of_a_batch_too_large_to_compute():
    model = nn.Sequential(nn.Conv2d(512, 512, 3), nn.Conv2d(512, 512, 3, groups=512)).bfloat16()
    x = torch.zeros((), dtype=torch.bfloat16).expand(100_000, 512, 56, 56)
    with testing.recording() as names:
        summary = fastconv.summary(fastconv.convert(model), x)
    assert names == []
    assert [layer.bound for layer in summary.layers] == ["compute", "memory"]
    dense, depthwise = (
        {plan.algorithm for plan in layer.plans.values()} for layer in summary.layers
    )
    assert (dense, depthwise) == ({"implicit_gemm"}, {"direct"})
    assert all(plan.reason in str(summary) for plan in summary.layers[0].plans.values())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_plans_are_those_that_run_and_that_the_logger_gives_once(device, layout, caplog):
    model = nn.Sequential(nn.Conv2d(5, 11, 3), nn.ReLU(), nn.Conv2d(11, 11, 2, groups=11))
    model = fastconv.convert(model).to(device)
    x = torch.randn(1, 5, 5, 7).to(device, memory_format=LAYOUTS[layout]).requires_grad_()
    with caplog.at_level(logging.DEBUG, "fastconv"):
        first, second = fastconv.summary(model, x).layers
        for _ in range(2):
            output = model(x)
            output.backward(torch.ones_like(output))
    expected = [
        (first, PASSES[:1]),
        (second, PASSES[:1]),
        (second, PASSES[1:]),
        (first, PASSES[1:]),
    ]
    for message, (layer, of) in zip(caplog.messages, expected, strict=True):
        named = (f"{layer.plans[p].config} ({layer.plans[p].reason})" for p in of)
        assert ", ".join(dict.fromkeys(named)) in message  # One kernel may run both gradients.


def test_plans_under_autocast_are_for_its_dtype():
    layer, x = fastconv.Conv2d(64, 64, 7, groups=64), torch.empty(32, 64, 56, 56)
    plain = fastconv.summary(layer, x).layers
    with torch.autocast("cpu", torch.bfloat16):
        cast = fastconv.summary(layer, x).layers
    assert plain != cast == fastconv.summary(layer.bfloat16(), x.bfloat16()).layers


def test_shows_what_tuning_chose(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTCONV_CACHE_DIR", str(tmp_path))
    layer, x = fastconv.Conv2d(8, 8, 1, bias=False), torch.empty(1, 8, 4, 4)
    problem = make_conv_problem(x, layer.weight, ConvParams())
    store.save_choices({(problem, "forward"): choices.PYTORCH}, get_device_properties(x.device))
    plans = fastconv.summary(layer, x).layers[0].plans
    assert plans["forward"] == ("PyTorch", "", "tuning found it faster")
    assert plans["weight_grad"].algorithm == "implicit_gemm"


class Functional(nn.Module):
    @torch.inference_mode()
    def forward(self, x, *, size=1):
        return F.conv2d(x, torch.ones(2, 2, size, size))


def test_says_why_pytorch_runs_a_layer():
    model = nn.Sequential(Conv2dSame(2, 2, 3, 2), Functional(), nn.Conv3d(1, 3, 2))
    summary = fastconv.summary(model, torch.empty(1, 2, 6, 6))
    whys = ["has not been applied", "fastconv.enabled()", "has not been applied"]
    assert all(why in reason for why, reason in zip(whys, list_reasons(summary), strict=True))
    assert summary.layers[2][1:6] == ((1, 2, 3, 3), (3, 1, 2, 2), (3, 1, 2, 2, 2), 27, 2 * 4 * 24)
    first = fastconv.summary(fastconv.convert(model), torch.empty(1, 2, 6, 6)).layers[0]
    assert first.input_shape == (1, 2, 6, 6) and first.plans["forward"].config
    with fastconv.enabled():
        (layer,) = fastconv.summary(Functional(), torch.empty(1, 2, 6, 6), size=3).layers
    assert layer.filter_shape == (2, 2, 3, 3)
    assert layer.plans["forward"].config


@pytest.mark.parametrize("x", [torch.empty(2, 9), torch.empty(4, 9, 2).mT], ids=["one", "batch"])
def test_one_dimension(x):
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.ConvTranspose1d(3, 2, 3, 2))
    model[1].weight = model[0].weight
    plain, ours = fastconv.summary(model, x), fastconv.summary(fastconv.convert(model), x)
    assert [layer[:6] for layer in ours.layers] == [layer[:6] for layer in plain.layers]
    assert ours.layers[0][2:4] == ((*x.shape[:-2], 3, 7), (3, 2, 3))
    assert ours.parameters == plain.parameters == 18 + 3 + 2
    assert all(plan.config for layer in ours.layers for plan in layer.plans.values())


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    image: torch.Tensor
    extras: object


class TakesBatch(nn.Sequential):
    def forward(self, batch):
        batch.extras.mask.zero_()
        return self[0](batch.image.to("cpu") * batch.extras.mask + OFFSET)


OFFSET = torch.ones(3, 1, 1)


def test_tensors_in_dataclasses_objects_and_globals():
    batch = Batch(torch.empty(1, 3, 8, 8), types.SimpleNamespace(mask=torch.ones(8, 8)))
    batch.extras.batch = batch
    summary = fastconv.summary(TakesBatch(nn.Conv2d(3, 4, 3)), batch)
    assert summary.complete and summary.layers[0].output_shape == (1, 4, 6, 6)
    assert batch.extras.mask.all()


def test_an_offloaded_model():
    model = fastconv.convert(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ConvTranspose2d(4, 2, 2)))
    expected = fastconv.summary(model, torch.empty(1, 3, 8, 8)).layers
    accelerate.cpu_offload(model, "cpu")
    assert fastconv.summary(model, torch.empty(1, 3, 8, 8)).layers == expected


def test_a_gpu_that_the_kernels_do_not_serve_is_not_asked_for_its_properties(monkeypatch):
    with FakeTensorMode():
        x = torch.empty(1, 2, 3, 3, device="cuda")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(target, "_supported_devices", {})
    summary = fastconv.summary(fastconv.Conv2d(2, 2, 1), x)
    assert "on cuda:0, where PyTorch runs every layer" in str(summary)


def test_says_that_cpu_tensors_go_to_pytorch():
    summary = fastconv.summary(fastconv.Conv2d(2, 2, 1), torch.empty(1, 2, 3, 3))
    assert "on cpu, where PyTorch runs every layer" in str(summary)


def test_fused_compiled_lazy_and_empty_models():
    x = torch.empty(1, 3, 8, 8)
    plain = fastconv.summary(UNet(), x)
    fused = fastconv.summary(fastconv.fuse(UNet().eval()), x)
    assert all(layer.plans["forward"].config for layer in fused.layers)
    assert "layers unfused" in str(fused) and "unfused" not in str(plain)
    assert fused.flops == fastconv.summary(torch.compile(UNet()), x).flops == plain.flops
    lazy = nn.LazyConv2d(4, 3)
    assert fastconv.summary(lazy, x).parameters == 112
    assert lazy.has_uninitialized_params()
    assert fastconv.summary(fastconv.Conv2d(3, 4, 3), x[:0]).flops == 0
    assert "Total" in str(fastconv.summary(nn.ReLU(), x))


def test_changes_nothing():
    model = nn.Sequential(nn.ReLU(inplace=True), UNet(), nn.Dropout(), nn.AdaptiveAvgPool2d(1))
    model.append(nn.BatchNorm2d(2, momentum=None))
    x = torch.randn(1, 3, 4, 4)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    fastconv.summary(model, x)
    after = model.state_dict(), x, torch.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert all(m.training and not m._forward_hooks for m in model.modules())


def test_names_stay_text():
    model = nn.Sequential()
    model.add_module("<b>\x1b[31m", nn.Conv2d(1, 1, 1))
    summary = fastconv.summary(model, torch.empty(1, 1, 1, 1))
    assert "<b>\\x1b[31m" in str(summary)
    assert "<b>" not in summary._repr_html_()


class Branches(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def suppress_data_error(x):
    with contextlib.suppress(RuntimeError):
        x = x * x.max().item()
    return x


def raise_device_error(x):
    raise ValueError(f"no kernel for {x.device}")


@pytest.mark.parametrize(
    ("step", "why"),
    [
        (Branches(), "needs its tensors' values"),
        (Applies(lambda x: x[x > 0]), "needs its tensors' values"),
        (Applies(lambda x: x.unique()), "needs its tensors' values"),
        (Applies(lambda x: x.tolist()), "needs its tensors' values"),
        (Applies(lambda x: x.cpu().numpy()), "needs its tensors' values"),
        (Applies(suppress_data_error), "needs its tensors' values"),
        (Applies(raise_device_error), r"fails on meta tensors \(no kernel for meta\)"),
    ],
)
def test_a_model_that_cannot_finish_is_shown_up_to_there(step, why):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), step, nn.Conv2d(4, 4, 1))
    with pytest.warns(UserWarning, match=why):
        summary = fastconv.summary(model, torch.empty(1, 3, 8, 8))
    assert summary.parameters == 112 and not summary.complete
    assert all(text in str(summary) for text in ("Total so far", "table ends", "Not reached: 2."))


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match="needs its tensors' values"):
        fastconv.summary(Branches(), torch.empty(1, 2))
    with pytest.raises(RuntimeError, match="to have 3 channels, but got 2"):
        fastconv.summary(nn.Conv2d(3, 4, 3), torch.empty(1, 2, 8, 8))
    with pytest.raises(KeyError, match="metadata"):
        fastconv.summary(Applies(lambda x: {}["metadata"]), torch.empty(1))
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        fastconv.summary(F.relu, torch.empty(1))
    with pytest.raises(TypeError, match="takes example tensors"):
        fastconv.summary(nn.Conv2d(3, 4, 3), (1, 3, 8, 8))


@needs_torchscript
def test_torchscript_is_refused_by_summary_and_by_fuse():
    model = torch.jit.trace(nn.ReLU().eval(), torch.empty(1))
    with pytest.raises(ValueError, match="TorchScript"):
        fastconv.summary(model, torch.empty(1))
    with pytest.raises(ValueError, match="TorchScript"):
        fastconv.fuse(model)
