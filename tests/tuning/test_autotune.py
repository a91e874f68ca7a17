"""``mode="max-autotune"`` on the stand-in clock. These graphs leave Inductor no kernel to build."""

import copy
import dataclasses
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
from standin import CPU, use_fake_cuda
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.codecache import PyCodeCache

from fastconv import planning
from fastconv.bench.entries import BenchEntry
from fastconv.bench.layers import LayerSpec
from fastconv.planning.device import H100
from fastconv.runtime import choices, store
from fastconv.runtime.target import get_device_properties
from fastconv.testing.observers import observe_plans
from fastconv.tuning import autotune
from fastconv.tuning.workers import Worker


def test_the_first_step_tunes_forward_and_backward_and_a_restart_does_not(
    cuda, monkeypatch, capsys
):
    def get_plan_us(plan):
        """PyTorch wins the input's gradient, and the second candidate the forward pass."""
        for (problem, pass_), config in zip(plan.passes, plan.configs, strict=False):
            if pass_ == "input_grad":
                return 20_000.0
            if pass_ == "forward" and config == planning.list_candidates(problem, pass_, H100)[1]:
                return 500.0
        return 1e5 if any(launch.name == "gram" for launch in plan.launches) else 1000.0

    def run_step(model):
        output = model(x)
        return [
            output,
            *torch.autograd.grad(output, [x, *model.parameters()], grad.to(output.dtype)),
        ]

    def start(mode):
        """As a new process would. Returns the plans of its second step."""
        torch.compiler.reset()
        PyCodeCache.cache_clear()
        store.reload_choices()
        model, plans = torch.compile(copy.deepcopy(block), backend="fastconv", mode=mode), []
        run_step(model)
        with observe_plans(lambda plan, _: plans.append(plan)):
            results = run_step(model)
        for actual, expected in zip(results, run_step(reference), strict=True):
            assert (actual.float() - expected).norm() < 0.02 * expected.float().norm()
        return plans

    monkeypatch.setenv("FASTCONV_PROGRESS", "1")
    monkeypatch.setattr(autotune, "CANDIDATE_COUNT", 2)
    monkeypatch.setattr(planning.conv1x1_bn, "is_gram_form_faster", lambda *_: True)
    cuda.plan_us, cuda.torch_pass_us = get_plan_us, 3000.0
    torch.manual_seed(0)
    block = nn.Sequential(nn.Conv2d(8, 16, 1, bias=False), nn.BatchNorm2d(16), nn.SiLU())
    block.to(torch.bfloat16, memory_format=torch.channels_last)
    x, grad = (
        torch.randn(2, c, 4, 4).to(torch.bfloat16, memory_format=torch.channels_last)
        for c in (8, 16)
    )
    x.requires_grad_()
    reference = copy.deepcopy(block).float()
    reference.register_forward_pre_hook(lambda _, inputs: inputs[0].float())

    plans = start("max-autotune-no-cudagraphs")
    assert all(launch.name != "gram" for plan in plans for launch in plan.launches)
    forward, backward = (plan for plan in plans if plan.passes)
    assert forward.configs[0] == planning.list_candidates(*forward.passes[0], H100)[1]
    assert [pass_ for _, pass_ in backward.passes] == ["weight_grad"]
    report = capsys.readouterr().err
    assert "statistics: from_output" in report and "input_grad: pytorch" in report

    timing_count = len(cuda.pools)
    counters.clear()
    assert [plan.configs for plan in start("max-autotune-no-cudagraphs")] == [
        p.configs for p in plans
    ]
    assert len(cuda.pools) == timing_count and counters["aot_autograd"]["autograd_cache_hit"]


def test_a_case_without_a_valid_candidate_is_tried_once(cuda, monkeypatch):
    case = BenchEntry(
        LayerSpec(batch=1, c_in=8, h=2, w=2, c_out=8, k_h=1, k_w=1), pass_="forward"
    ).case
    monkeypatch.setattr(autotune, "CANDIDATE_COUNT", 1)
    monkeypatch.setattr(cuda, "CUDAGraph", Mock(side_effect=torch.OutOfMemoryError("no memory")))
    with pytest.warns(match="rejected 2 candidates.*no memory") as caught:
        assert autotune.autotune_cases([case], CPU) == []
    assert len(caught) == 1


def run_rank(barrier_directory):
    """Rank 0 finds our kernels faster, and rank 1 PyTorch's."""
    rank, layer = (
        int(os.environ["LOCAL_RANK"]),
        LayerSpec(batch=1, c_in=8, h=2, w=2, c_out=8, k_h=1, k_w=1),
    )
    cases = [
        BenchEntry(dataclasses.replace(layer, batch=n), pass_="forward").case for n in range(1, 13)
    ]
    autotune.CANDIDATE_COUNT = 1
    with use_fake_cuda() as cuda:
        cuda.torch_us = 1000.0 if rank else 9000.0
        assert not store.load_choices(H100)
        (barrier_directory / str(rank)).touch()
        while len(list(barrier_directory.iterdir())) < 2:
            time.sleep(0.01)
        tuned = autotune.autotune_cases(cases, CPU)
    return len(tuned), [choices.get_tuned_name(case.problem, "forward", H100) for case in cases]


@pytest.mark.slow
def test_local_ranks_share_the_work_and_agree(tmp_path):
    (barrier_directory := tmp_path / "barrier").mkdir()
    workers = [Worker(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2") for rank in range(2)]
    with ThreadPoolExecutor(2) as threads:
        outcomes = list(threads.map(lambda w: w.call(run_rank, barrier_directory, 300), workers))
    for worker in workers:
        worker.close()
    (first_count, first_names), (second_count, second_names) = outcomes
    assert first_names == second_names and all(first_names)
    assert first_count + second_count == 12
    assert 0 < second_count == first_names.count(choices.PYTORCH) < 12


@pytest.mark.gpu
def test_max_autotune_on_a_real_gpu():
    block = nn.Sequential(nn.Conv2d(32, 128, 1, bias=False), nn.BatchNorm2d(128), nn.SiLU())
    block.to("cuda", memory_format=torch.channels_last)
    x = torch.randn(16, 32, 28, 28, device="cuda").to(memory_format=torch.channels_last)
    grad, results = torch.randn(16, 128, 28, 28, device="cuda"), []
    model = torch.compile(
        copy.deepcopy(block), backend="fastconv", mode="max-autotune-no-cudagraphs"
    )
    for each in (model, block):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*tuning rejected")
            with torch.autocast("cuda", torch.bfloat16, each is model):
                output = each(x.requires_grad_()).float()
            results.append([output, *torch.autograd.grad(output, [x, *each.parameters()], grad)])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 0.02 * expected.norm()
    tuned_passes = {key.split()[0] for key in store.load_choices(get_device_properties(x.device))}
    assert tuned_passes >= {"statistics", "forward", "input_grad", "weight_grad"}
