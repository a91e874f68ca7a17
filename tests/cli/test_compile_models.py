"""`fastconv compile`, on one small block whose batch norm takes its statistics from the input."""

import collections

import pytest
import torch
import triton
from torch import nn

from fastconv.bench import model_kernels, zoo
from fastconv.bench.steps import Run
from fastconv.cli import compile_models, main
from fastconv.planning.device import DEVICES
from fastconv.runtime import compiler
from fastconv.tuning.schedule import Schedule
from fastconv.tuning.workers import try_call

COMMAND = "compile --model resnet18 --size 56 --capability 80 90"
ONE_RUN = "--precision bf16 --mode inference --variants converted --layout channels_last"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(64, 256, 1, bias=False), nn.BatchNorm2d(256)

    def forward(self, x):
        return self.norm(self.conv(x)).relu()


@pytest.fixture
def small_model(monkeypatch):
    """The command's work stays in this process, where the patches apply."""

    def run_in_process(schedule, work, items):
        return ((item, try_call(work, item)) for item in items)

    monkeypatch.setattr(zoo, "create_model", lambda name: Block())
    monkeypatch.setattr(zoo, "get_input_shape", lambda name, batch, size: (batch, 64, *size))
    monkeypatch.setattr(Schedule, "map_without_gpu", run_in_process)


def run_command(capsys, *lines):
    status = main(" ".join(lines).split())
    return status, capsys.readouterr().out


def collect_traced_runs(monkeypatch, capsys, line):
    runs = []
    monkeypatch.setattr(compile_models, "collect_kernels", lambda _, run: runs.append(run) or [])
    assert run_command(capsys, COMMAND, line)[0] == 0
    return runs


def test_each_precision_runs_in_each_mode_and_variant(small_model, monkeypatch, capsys):
    runs = collect_traced_runs(monkeypatch, capsys, "")
    precisions = {(run.dtype, run.stored_dtype, run.autocast) for run in runs}
    assert precisions == {
        ("bfloat16", torch.float32, True),
        ("float16", torch.float32, True),
        ("bfloat16", torch.bfloat16, False),
        ("float16", torch.float16, False),
        ("float32", torch.float32, False),
    }
    counts = collections.Counter((run.mode, run.variant) for run in runs)
    assert counts == {
        ("inference", "converted"): 10,
        ("inference", "fused"): 10,
        ("inference", "backend"): 5,
        ("train", "converted"): 10,
        ("train", "backend"): 5,
    }


def test_a_sample_depends_on_its_seed_and_covers_each_stratum(small_model, monkeypatch, capsys):
    first, repeated, other = (
        collect_traced_runs(monkeypatch, capsys, f"--sample-runs 25 --seed {seed}")
        for seed in (1, 1, 2)
    )
    assert first == repeated != other
    assert len({run._replace(layout="") for run in first}) == len(first) == 25


def test_the_backends_training_kernels_are_listed_for_each_architecture(small_model, monkeypatch):
    model = Block()
    monkeypatch.setattr(zoo, "create_model", lambda name: model)
    run = Run("", 128, (56, 56), "bfloat16", "train", "channels_last", "backend", "", False)
    kernels = model_kernels.collect_kernels(list(DEVICES), run)
    assert len(set(kernels)) == len(kernels)
    for name in ("project", "_fprop", "gemm_wgrad"):
        assert {k.target.arch for k in kernels if k.name.endswith(name)} == set(DEVICES)
    assert model.conv.weight.dtype == torch.bfloat16


def test_kernels_that_compile_pass(small_model, capsys):
    status, text = run_command(capsys, COMMAND, ONE_RUN)
    assert status == 0 and "2 of 2 kernels compiled" in text
    rows = [line.split() for line in text.splitlines()]
    assert ["gemm_fprop", "1", "0"] in rows and ["resident_fprop", "0", "1"] in rows


def test_a_kernel_that_does_not_compile_is_named(small_model, monkeypatch, capsys):
    def fail_on_hopper(source, target, options):
        if target.arch == 90:
            raise RuntimeError("PassManager::run failed")
        return compile_source(source, target, options)

    compile_source = triton.compile
    monkeypatch.setattr(triton, "compile", fail_on_hopper)
    monkeypatch.setattr(compiler, "_compiled", {})
    monkeypatch.setattr(compiler, "_loaded", {})
    status, text = run_command(capsys, COMMAND, ONE_RUN)
    assert status == 1 and "1 of 2 kernels compiled" in text
    (line,) = (line for line in text.splitlines() if line.startswith("FAILED"))
    assert all(word in line for word in ("_fprop for sm_90", "bfloat16 weights", "PassManager"))


def test_a_run_that_launches_no_kernel_fails(small_model, monkeypatch, capsys):
    monkeypatch.setattr(zoo, "create_model", lambda name: nn.ReLU())
    with pytest.warns(match="reached no convolution"):
        status, text = run_command(capsys, COMMAND, ONE_RUN)
    assert status == 1 and "launched none of fastconv's kernels" in text
