"""Converted models against their originals: pretrained logits, gradients and a loss curve."""

import copy
import ssl
import urllib.error
import urllib.request

import huggingface_hub as hub
import pytest
import timm
import torch
import torch.nn.functional as F
from networks import UNet
from parity import use_fp32_precision
from sklearn.datasets import load_digits, load_sample_image
from torch import nn
from torchvision.models import ConvNeXt, MobileNetV2
from torchvision.models.convnext import CNBlockConfig

import fastconv
from fastconv import testing
from fastconv.bench.layers import LAYOUTS


@pytest.fixture(autouse=True)
def strict_fp32():
    torch.manual_seed(0)
    with use_fp32_precision("ieee"):
        yield


def count_launches(names, pass_):
    return sum(name.endswith(pass_) for name in names)


def load_pretrained(name):
    """Skips only where there is no network. An HTTP error status or a TLS error fails the test.

    One request decides, where a download would retry for half a minute.
    """
    if hub.constants.HF_HUB_OFFLINE:
        pytest.skip("HF_HUB_OFFLINE is set")
    request = urllib.request.Request(hub.hf_hub_url(f"timm/{name}", "config.json"), method="HEAD")
    try:
        urllib.request.urlopen(request, timeout=20).close()
    except urllib.error.URLError as error:
        if isinstance(error, urllib.error.HTTPError) or isinstance(error.reason, ssl.SSLError):
            raise
        pytest.skip(f"cannot connect to the Hugging Face hub: {error.reason}")
    return timm.create_model(name, pretrained=True).eval()


@torch.no_grad()
@pytest.mark.slow
def test_pretrained_resnet18_gives_the_same_logits(device):
    model = load_pretrained("resnet18.a1_in1k")
    photo = torch.tensor(load_sample_image("flower.jpg")).permute(2, 0, 1)[None] / 255
    x = F.interpolate((photo - 0.45) / 0.225, (32, 48), mode="area").contiguous()
    exact = copy.deepcopy(model).double()(x.double())
    with testing.recording() as names:
        logits = fastconv.convert(model.to(device))(x.to(device)).cpu()
    assert count_launches(names, "_fprop") == 20
    torch.testing.assert_close(logits, exact.float(), rtol=1e-5, atol=1e-4)


def mobilenet_v2():
    stages = [[1, 8, 1, 1], [2, 8, 1, 2]]
    model = MobileNetV2(3, width_mult=0.25, inverted_residual_setting=stages, dropout=0.0)
    model.features[-1], model.classifier[1] = nn.Identity(), nn.Linear(8, 3)  # was 1,280 wide
    return model


def convnext():
    stages = [CNBlockConfig(4, 8, 1), CNBlockConfig(8, None, 1)]
    return ConvNeXt(stages, layer_scale=1.0, num_classes=3)


def resnext():
    options = {"cardinality": 4, "base_width": 32, "channels": (4,) * 4, "zero_init_last": False}
    model = timm.models.ResNet(timm.models.resnet.Bottleneck, (1,) * 4, num_classes=3, **options)
    model.layer3 = model.layer4 = nn.Identity()
    return model


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("make", "size"), [(mobilenet_v2, 12), (convnext, 16), (resnext, 12), (UNet, 6)]
)
def test_outputs_and_all_gradients_match(device, make, size, layout):
    """In fp64, where no ReLU's sign hangs on rounding."""
    original = make().to(device, torch.float64, memory_format=LAYOUTS[layout])
    converted = fastconv.convert(copy.deepcopy(original))
    x = torch.randn(2, 3, size, size).to(device, torch.float64, memory_format=LAYOUTS[layout])

    def run_step(model):
        leaves = {"input": x.clone().requires_grad_(), **dict(model.named_parameters())}
        output = model(leaves["input"])
        output.sin().sum().backward()
        grads = {name: leaf.grad for name, leaf in leaves.items()}
        return {"output": output, **grads, **dict(model.named_buffers())}

    with testing.recording() as names:
        actual = run_step(converted)
    layers = len(fastconv.conversion_report(converted))
    convolving = count_launches(names, ("_fprop", "_dgrad_wgrad"))
    assert (convolving, count_launches(names, "_wgrad")) == (2 * layers, layers)
    torch.testing.assert_close(actual, run_step(original), rtol=1e-9, atol=1e-10)


def test_training_follows_the_loss_curve_of_nn_conv2d(device):
    images, labels = (torch.tensor(a[:10], device=device) for a in load_digits(return_X_y=True))
    images = images.float().view(-1, 1, 8, 8) / 16
    original = nn.Sequential(
        *(nn.Conv2d(1, 4, 3, stride=2, padding=1), nn.BatchNorm2d(4), nn.SiLU()),
        *(nn.Conv2d(4, 8, 3), nn.SiLU(), nn.Flatten(), nn.Linear(32, 10)),
    ).to(device)
    converted = fastconv.convert(copy.deepcopy(original))

    def compute_loss_curve(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
        for _ in range(12):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            yield loss.item()

    with testing.recording() as names:
        losses = list(compute_loss_curve(converted))
    assert count_launches(names, "_wgrad") == 2 * len(losses)
    assert losses[-1] < losses[0] / 2
    torch.testing.assert_close(losses, list(compute_loss_curve(original)), rtol=1e-4, atol=1e-5)
