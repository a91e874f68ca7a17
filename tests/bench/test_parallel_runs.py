"""Runs of whole models in parallel processes, and the lock that gives them the GPU in turn."""

import functools
import os
import time

import pytest
import torch
from filelock import FileLock, Timeout
from functorch.compile import make_boxed_func
from standin import CPU, use_fake_cuda
from torch._dynamo.backends.common import aot_autograd

from fastconv.bench import models, parallel_runs
from fastconv.bench.gpu_lock import GpuLock
from fastconv.bench.models import Measurement
from fastconv.bench.steps import Run
from fastconv.runtime import parallel
from fastconv.torch_private import compile_hooks
from fastconv.tuning import timing
from fastconv.tuning.schedule import Schedule
from fastconv.tuning.workers import Failure

OVERVIEW_RUNS = [
    Run(model, 128, (224, 224), "bfloat16", mode, "channels_last", variant)
    for model in "abc"
    for mode in ("inference", "train")
    for variant in ("eager", "compile", "backend")
]


def is_locked(path):
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True


def test_the_lock_is_released_only_while_compiling(tmp_path, monkeypatch):
    path, states = tmp_path / "lock", []
    benchmarker = compile_hooks.get_inductor_benchmarker()

    def record_state(name):
        states.append((name, is_locked(path)))

    def compile_graph(name, module, _):
        record_state(name)
        benchmarker.benchmark_gpu()
        return make_boxed_func(module)

    backend = aot_autograd(
        fw_compiler=functools.partial(compile_graph, "forward"),
        bw_compiler=functools.partial(compile_graph, "backward"),
    )
    monkeypatch.setattr(benchmarker, "benchmark_gpu", lambda: record_state("autotune"))
    monkeypatch.setattr(parallel, "compile_all", record_state)
    lock = GpuLock(path)
    with use_fake_cuda(), lock.release_while_compiling():
        output = torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(1).requires_grad_())
        record_state("run")
        output.backward()
        parallel.compile_all("kernels")
        record_state("run")
        lock.release()
    assert states == [
        *[("forward", False), ("autotune", True), ("run", True)],
        *[("backward", False), ("autotune", True), ("kernels", False), ("run", True)],
    ]
    assert not is_locked(path)


@pytest.mark.parametrize(
    ("gigabytes", "max_size", "sizes"), [(79, 28, [12]), (79, 8, [8, 4]), (8, 28, [1] * 12)]
)
def test_runs_compile_at_once_as_far_as_memory_and_cores_allow(gigabytes, max_size, sizes):
    groups = parallel_runs.group_by_process(OVERVIEW_RUNS)
    batches = parallel_runs.split_into_batches(groups, max_size, gigabytes * 2**30)
    assert list(map(len, batches)) == sizes
    assert [run for batch in batches for group in batch for run in group] == OVERVIEW_RUNS


def test_a_volumes_depth_counts_towards_its_memory():
    run = Run("fastconv/nnunet", 2, (128, 128), "bfloat16", "train", "channels_last", "backend")
    batches = parallel_runs.split_into_batches([[run]] * 3, 8, 24 * 2**30)
    assert list(map(len, batches)) == [2, 1]


@pytest.mark.slow
def test_wall_times_follow_all_compiles_in_other_processes(monkeypatch):
    def measure_graph(device, lock_path, run):
        if run.variant == "compile":
            raise ValueError("does not compile")
        time.sleep(run.variant == "backend")
        return Measurement(time.monotonic(), os.getpid())

    monkeypatch.setattr(models, "measure_graph", measure_graph)
    monkeypatch.setattr(models, "add_wall_time", lambda m, _: m._replace(eager_us=time.monotonic()))
    monkeypatch.setattr(timing, "get_memory_bytes", lambda: 80 * 2**30)
    outcomes = parallel_runs.measure_runs(Schedule(CPU, 2, timeout_seconds=300), OVERVIEW_RUNS[:3])
    eager, failure, backend = dict(outcomes).values()
    assert failure == Failure("ValueError: does not compile")
    assert eager.peak_mb != backend.peak_mb
    assert max(eager.graph_us, backend.graph_us) < eager.eager_us < backend.eager_us
