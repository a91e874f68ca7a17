"""The benchmark's own models, at a small width, train through the backend as they do eagerly."""

import copy

import pytest
import torch
from parity import expect_kernels, make_normals

from fastconv.bench import architectures, zoo

#: A small instance of each model, and its input's shape.
CASES = {
    "unet": (lambda: architectures.UNet((4, 8)), (2, 3, 4, 6)),
    "yolo": (lambda: architectures.YoloDetector(2, classes=1), (2, 3, 32, 64)),
    "srresnet": (lambda: architectures.SRResNet(4, depth=1), (2, 3, 2, 2)),
    "hifigan": (lambda: architectures.HiFiGAN(4, (2,)), (2, 80, 5)),
}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("unet", (2, 2, 64, 64)),
        ("yolo", (2, 144, 84)),
        ("srresnet", (2, 3, 256, 256)),
        ("hifigan", (2, 1, 64 * 256)),
        ("nnunet", (2, 3, 64, 64, 64)),
        ("wan_decoder", (2, 3, 9, 64, 64)),
        ("cogvideox_decoder", (2, 3, 17, 64, 64)),
    ],
)
def test_each_name_gives_a_model_and_its_input(name, expected):
    if name.endswith("decoder"):
        pytest.importorskip("diffusers")
    name = zoo.resolve_name(name)
    with torch.device("meta"):
        output = zoo.create_model(name)(torch.empty(zoo.get_input_shape(name, 2, (64, 64))))
    assert output.shape == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_training_step_matches_eager(device, name):
    def run_step(model, call):
        output = call(x)
        return output, torch.autograd.grad(output.sin().sum(), list(model.parameters()))

    make_model, shape = CASES[name]
    torch.manual_seed(0)
    torch.compiler.reset()
    model = make_model().to(device, torch.float64, memory_format=torch.channels_last)
    (x,), ours = make_normals(device, shape), copy.deepcopy(model)
    x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
    with expect_kernels("fprop", "wgrad"):
        actual = run_step(ours, torch.compile(ours, backend="fastconv", fullgraph=True))
    torch.testing.assert_close(actual, run_step(model, model), rtol=1e-7, atol=1e-7)
