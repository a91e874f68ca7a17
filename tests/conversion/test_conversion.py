"""`convert` changes which kernels run and nothing else; `revert` undoes it."""

import pytest
import torch
from parity import (
    expect_kernels,
    expect_no_kernels,
    make_network,
    make_normals,
    needs_torchscript,
    run_training_step,
)
from torch import nn
from torch.nn.utils import parametrizations, prune

import fastconv

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:.*deprecated"
)


def count_convolutions(names):
    return sum(name.endswith("fprop") for name in names)


def assert_conversion_changes_nothing(model, x):
    expected = run_training_step(model, x)
    assert fastconv.convert(model) is model
    with expect_kernels("fprop", "wgrad"):
        torch.testing.assert_close(run_training_step(model, x), expected)


def test_convert_and_revert(device):
    model, x = make_network(device)
    attributes = [set(vars(layer)) for layer in model]
    assert_conversion_changes_nothing(model, x)
    with expect_kernels() as names:
        y = fastconv.convert(model)(x)
    assert count_convolutions(names) == 2
    assert fastconv.revert(model) is model
    assert [set(vars(layer)) for layer in model] == attributes
    with expect_no_kernels():
        torch.testing.assert_close(model(x), y)


def test_a_bare_layer_with_a_padding_mode(device):
    layer = nn.Conv2d(2, 2, 3, padding=2, padding_mode="circular", device=device).double()
    assert_conversion_changes_nothing(layer, *make_normals(device, (2, 4, 5)))


def test_converting_again_changes_the_algorithm(device):
    model, x = make_network(device)
    for algorithm, launches in [("direct", 0), ("implicit_gemm", 2)]:
        with expect_kernels() as names:
            fastconv.convert(model, algorithm=algorithm)(x)
        assert names.count("gemm_fprop") == launches


def test_an_optimizer_made_before_still_trains(device):
    models, x = [make_network(device)[0] for _ in range(2)], make_network(device)[1]
    optimizers = [torch.optim.SGD(model.parameters(), 0.1, 0.9) for model in models]
    fastconv.convert(models[0])
    with expect_kernels("wgrad"):
        for model, optimizer in 2 * list(zip(models, optimizers, strict=True)):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())
    assert not torch.equal(models[0][0].weight, make_network(device)[0][0].weight)


def test_tied_frozen_and_shared_layers(device):
    first, tied, frozen = (nn.Conv2d(2, 2, 1, device=device).double() for _ in range(3))
    tied.weight = first.weight
    model = nn.Sequential(first, tied, frozen.requires_grad_(False), first)
    assert_conversion_changes_nothing(model, *make_normals(device, (1, 2, 3, 4)))
    assert tied.weight is first.weight and not frozen.weight.requires_grad


def test_hooks(device):
    model, x = make_network(device)
    for layer in (model[0], model[2]):
        layer.register_forward_pre_hook(lambda _, args: args[0] + 1)
        layer.register_forward_hook(lambda _, args, output: output * 2)
        layer.register_full_backward_hook(lambda _, grads, __: (grads[0] * 3,))
    assert_conversion_changes_nothing(model, x)


@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
    ids=["weight_norm", "spectral_norm", "hooked_weight_norm", "hooked_spectral_norm", "prune"],
)
@pytest.mark.parametrize("converted_first", [False, True])
def test_reparametrised_weights(device, wrap, converted_first):
    def build(before, after):
        model, x = make_network(device)
        for layer in (before(model)[0], model[2]):
            wrap(layer)
        return after(model), x

    steps = (fastconv.convert, lambda model: model)
    expected = run_training_step(*build(steps[1], steps[1]))
    with expect_kernels("fprop", "wgrad"):
        actual = run_training_step(*build(*(steps if converted_first else reversed(steps))))
    torch.testing.assert_close(actual, expected)


def test_later_changes_to_a_layer_take_effect(device):
    plain, x = make_network(device)
    model = fastconv.convert(make_network(device)[0])
    plain[0].stride = model[0].stride = (2, 1)
    state = {name: -value for name, value in plain.state_dict().items()}
    plain.load_state_dict(state)
    model.load_state_dict(state, assign=True)
    with expect_kernels():
        torch.testing.assert_close(model(x), plain(x))


def test_lazy_layers(device):
    model = fastconv.convert(nn.Sequential(nn.LazyConv2d(3, 2), nn.LazyConvTranspose2d(2, 2)))
    (x,) = make_normals(device, (1, 2, 4, 5))
    with expect_kernels() as names:
        actual = model.to(x)(x)
    assert count_convolutions(names) == 2
    torch.testing.assert_close(actual, fastconv.revert(model)(x))


class Unconvertible(nn.Conv3d):
    def forward(self, x):
        return x * self.weight


def test_the_report_gives_each_layer_its_reason():
    model = fastconv.convert(nn.Sequential(nn.Conv1d(1, 1, 1), Unconvertible(1, 1, 1)))
    model.extend([fastconv.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1)])
    assert str(fastconv.conversion_report(model)).splitlines() == [
        "0  Conv1d         converted",
        "1  Unconvertible  left: no call of a convolution was found in its forward",
        "2  Conv2d         converted",
        "3  Conv2d         left: fastconv.convert has not been applied to it",
        "2 of 4 convolutions converted",
    ]


@pytest.mark.parametrize("prepare", [fastconv.convert, fastconv.fuse])
@pytest.mark.parametrize(
    ("layer", "why"), [(Unconvertible(1, 1, 1), "1 left because no call"), (nn.ReLU(), "has none")]
)
def test_reaching_nothing_warns_the_caller(prepare, layer, why):
    with pytest.warns(UserWarning, match=f"reached no convolution layer: .*{why}") as caught:
        prepare(nn.Sequential(layer).eval())
    assert [warning.filename for warning in caught] == [__file__]


@needs_torchscript
def test_a_traced_layer_is_left_and_reported():
    traced = torch.jit.trace(nn.Conv2d(1, 1, 1), torch.ones(1, 1, 2, 2))
    with pytest.warns(UserWarning, match="TorchScript"):
        (status,) = fastconv.conversion_report(fastconv.convert(traced))
    assert not status.converted and "TorchScript" in status.reason


def test_bad_arguments_change_nothing():
    model, _ = make_network("cpu")
    with pytest.raises(ValueError, match="algorithm"):
        fastconv.convert(model, algorithm="fft")
    with pytest.raises(TypeError, match="Module, but got OrderedDict"):
        fastconv.convert(model.state_dict())
    assert not any(layer.converted for layer in fastconv.conversion_report(model))


@pytest.mark.parametrize("layer", [nn.Conv2d, fastconv.Conv2d], ids=["converted", "ours"])
def test_lora(device, layer):
    peft = pytest.importorskip("peft")

    def apply_adapter(layer, prepare):
        torch.manual_seed(0)
        model = prepare(nn.Sequential(layer(2, 3, 3)).to(x))
        config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
        return peft.get_peft_model(model, config).to(x)

    (x,) = make_normals(device, (1, 2, 4, 5))
    expected = run_training_step(apply_adapter(nn.Conv2d, lambda model: model), x)
    model = apply_adapter(layer, fastconv.convert)
    with expect_kernels():
        torch.testing.assert_close(run_training_step(model, x), expected)
    with expect_kernels():
        torch.testing.assert_close(model.merge_and_unload()(x), expected[0])


@pytest.mark.filterwarnings("ignore:Please use quant_min")
@pytest.mark.parametrize("mode", ["eager", "fx"])
def test_quantization(mode):
    quantization = pytest.importorskip("torch.ao.quantization")
    (x,) = make_normals("cpu", (2, 2, 6, 6), dtype=torch.float32)

    def quantize_model(prepare):
        torch.manual_seed(0)
        layers = [nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 2, 1)]
        model = prepare(nn.Sequential(*layers).eval())
        if mode == "fx":
            from torch.ao.quantization import quantize_fx

            model = quantize_fx.prepare_fx(model, quantization.get_default_qconfig_mapping(), (x,))
            model(x)
            return quantize_fx.convert_fx(model)
        model = quantization.QuantWrapper(quantization.fuse_modules(model, ["0", "1", "2"]))
        model.qconfig = quantization.get_default_qconfig()
        model = quantization.prepare(model)
        model(x)
        return quantization.convert(model)

    model = quantize_model(fastconv.convert)
    assert sum(isinstance(m, torch.ao.nn.quantized.Conv2d) for m in model.modules()) == 2
    assert torch.equal(model(x), quantize_model(lambda model: model)(x))
