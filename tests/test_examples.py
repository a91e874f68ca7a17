"""The examples and the README's code, run as a reader would run them."""

import re
import runpy
import struct
import sys

import numpy as np
import pytest
import torch
from parity import ROOT, expect_kernels, use_fp32_precision
from PIL import Image
from torchvision.models.resnet import BasicBlock

import fastconv
from fastconv import testing
from fastconv.testing.observers import observe_plans

README = (ROOT / "README.md").read_text(encoding="utf-8")


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs an example in an empty folder, and returns its output and the kernels it launched."""

    def run(name, options=""):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *options.split()])
        with testing.recording() as names:
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out, names

    return run


def test_train_cnn_trains_on_our_kernels_and_draws(run, tmp_path):
    _, names = run("train_cnn.py", "--samples 6 --epochs 2 --filters 3")
    assert sum(name.endswith("_wgrad") for name in names) == 2
    for picture in ("filters", "feature_maps", "errors"):
        assert np.asarray(Image.open(tmp_path / "pictures" / f"{picture}.png")).std() > 10


def parse_test_accuracy(output):
    return float(re.search(r"Test accuracy: ([\d.]+)%", output)[1])


@pytest.mark.slow
def test_train_cnn_reaches_90_percent_by_default(run):
    output, names = run("train_cnn.py")
    step_count = 3 * 1400 // 50
    assert sum(name.endswith("_wgrad") for name in names) == step_count
    assert parse_test_accuracy(output) >= 90


def test_train_cnn_reads_fashion_mnist(run, tmp_path):
    folder = tmp_path / "data" / "FashionMNIST" / "raw"
    folder.mkdir(parents=True)
    for part in ("train", "t10k"):
        images = struct.pack(">4i", 0x803, 2, 28, 28) + np.random.default_rng(0).bytes(2 * 28 * 28)
        (folder / f"{part}-images-idx3-ubyte").write_bytes(images)
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i2B", 0x801, 2, 9, 0))
    output, names = run("train_cnn.py", "--dataset fashion-mnist --epochs 1 --filters 1")
    assert "2x1x28x28" in output
    assert sum(name.endswith("_wgrad") for name in names) == 1


def test_train_resnet_trains_on_fused_kernels(run):
    plans = []
    with observe_plans(lambda plan, _: plans.append(plan)):
        output, _ = run("train_resnet.py", "--steps 2 --batch 4 --width 4")
    epilogues = [problem.epilogue for plan in plans for problem, _ in plan.passes]
    moment_count = sum(stage.kind == "moments" for stages in epilogues for stage in stages)
    assert moment_count == 2 * 3 and "Test accuracy" in output


@pytest.mark.slow
def test_train_resnet_reaches_90_percent_by_default(run):
    output, names = run("train_resnet.py")
    assert "pointwise" in names and any(name.endswith("_wgrad") for name in names)
    assert parse_test_accuracy(output) >= 90


def test_pretrained_converts_and_fuses(run):
    torch.manual_seed(0)
    options = "--model test_resnet --random-weights --size 16 --batch 1"
    with use_fp32_precision("ieee"):
        output, names = run("pretrained.py", options)
    errors = dict(re.findall(r"(\w+) +logits differ by (\S+)", output))
    limit = 0.05 if torch.cuda.is_available() else 1e-5  # bf16 on a GPU, fp32 without
    assert float(errors["converted"]) < limit
    assert float(errors["fused"]) < limit
    assert sum(name.endswith("_fprop") for name in names) >= 2 * output.count("implicit_gemm") > 0


def test_readme_code(device, capsys):
    scope = {}
    with testing.recording() as names:
        for block in re.findall(r"```python\n(.*?)```", README, re.DOTALL):
            exec(block, scope)
    assert sum(name.endswith("_fprop") for name in names) >= 2
    torch.testing.assert_close(scope["output"], scope["features"], rtol=5e-3, atol=5e-3)  # TF32
    assert "448" in capsys.readouterr().out


def test_each_of_the_readmes_one_liners_reaches_our_kernels(device):
    lines = re.findall(
        r"`((?:model = )?(?:model|fastconv)\.\w+\(.*?\))`",
        README.partition("## Three ways in")[2].partition("##")[0],
    )
    assert len(lines) == 3
    for line in lines:
        scope = {"fastconv": fastconv, "model": BasicBlock(4, 4).to(device).eval()}
        exec(line, scope)
        with torch.no_grad(), expect_kernels("fprop"):
            scope["model"](torch.ones(1, 4, 3, 3, device=device))


def test_readme_links_lead_to_files():
    links = re.findall(r"\]\((?!http)([^)#]+)", README)
    assert links
    assert [link for link in links if not (ROOT / link).exists()] == []
