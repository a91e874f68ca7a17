"""Compiling: specifications, threads, the progress bar, and GPUs that Triton does not know."""

import dataclasses
import pickle
import sys
import threading
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from unittest.mock import MagicMock

import loky
import pytest
import torch
import torch.nn.functional as F
import triton
from parity import expect_no_kernels, make_integers, run_python
from standin import mock_compiler
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import fastconv
from fastconv import testing
from fastconv.bench import coverage
from fastconv.bench.entries import BenchEntry
from fastconv.bench.layers import read_layers
from fastconv.planning.device import DEVICES, H100
from fastconv.runtime import compiler, context, kernels, parallel, specification, target
from fastconv.testing.observers import observe_plans

SM90 = GPUTarget("cuda", 90, 32)


@pytest.fixture
def compile():
    with mock_compiler() as mock, testing.dry_run(90):
        yield mock


def convolve(size=3, **options):
    x, w = torch.empty(2, 16, 8, 8).half(), torch.empty(16, 16, size, size).half()
    return fastconv.conv2d(x, w, **options)


def call_before_each_compile(compile, wait):
    """Have each compile call `wait` first."""
    make = compile.side_effect
    compile.side_effect = lambda *arguments: (wait(), make(*arguments))[1]


def test_a_launch_finds_the_kernel_of_its_own_specification_which_pickles(compile):
    plans = []
    with observe_plans(lambda plan, _: plans.append(plan)):
        for layer in read_layers()[0][::9]:
            case = BenchEntry(dataclasses.replace(layer, batch=1), pass_="all").case
            case.run(case.make_tensors())
    assert len(plans) > 30
    for plan in plans:
        for call in kernels.load_calls(plan.launches):
            expected = compiler.make_specification(call.launch, SM90)
            assert call.specification == expected == pickle.loads(pickle.dumps(expected))


def test_a_plans_kernels_compile_at_the_same_time(compile, monkeypatch):
    monkeypatch.setenv("FASTCONV_COMPILE_JOBS", "2")
    both = threading.Barrier(2)
    call_before_each_compile(compile, lambda: both.wait(20))
    with testing.recording() as names:
        convolve()
    assert compile.call_count == len(names) == 2


def test_a_compile_blocks_only_the_threads_that_need_its_kernel(compile):
    started, release = threading.Event(), threading.Event()
    make = compile.side_effect
    call_before_each_compile(compile, lambda: started.set() or release.wait(60))
    with ThreadPoolExecutor(3) as pool:
        try:
            blocked_calls = [pool.submit(convolve, 1) for _ in range(2)]
            assert started.wait(60)
            compile.side_effect = make
            pool.submit(convolve, 1, algorithm="direct").result(20)
            assert not any(future.done() for future in blocked_calls)
        finally:
            release.set()
    assert all(future.result() is not None for future in blocked_calls)
    assert compile.call_count == 2


_COLD_START = """
import multiprocessing, sys, torch, triton, fastconv
from fastconv import testing
from fastconv.runtime import compiler, kernels, parallel

parallel._MIN_KERNELS_FOR_PROCESSES = 2
hits, executors, make_executor = [], [], parallel._make_executor
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
parallel._make_executor = lambda count: executors.append(count) or make_executor(count)
triton.knobs.cache.dir = sys.argv[1]

def compile_layer(dtype):
    for state in (hits, executors, compiler._compiled, kernels._kernel_cache):
        state.clear()
    x = torch.empty(1, 1, 4, 4, dtype=dtype)
    layers = [fastconv.Conv2d(1, 1, 1, bias=bias, dtype=dtype) for bias in (False, True)]
    with testing.dry_run(90):
        fastconv.warmup(torch.nn.Sequential(*layers).eval(), x)
    print(hits, executors, multiprocessing.active_children())

compile_layer(torch.float64)
compile_layer(torch.float64)
multiprocessing.current_process().daemon = True
compile_layer(torch.float32)
"""


@pytest.mark.slow
def test_worker_processes_compile_only_what_the_disk_cache_lacks(tmp_path):
    """The script has no ``__main__`` guard, so a worker that imported it would print too."""
    (script := tmp_path / "script.py").write_text(_COLD_START)
    output = run_python(script, tmp_path / "cache", FASTCONV_COMPILE_JOBS="2")
    cold, warm, daemon = output.splitlines()
    assert cold == "[True, True] [2] []"
    assert warm == "[True, True] [] []"
    assert daemon == "[False, False] [] []"


@pytest.mark.slow
def test_a_worker_reads_every_kind_of_kernel_without_importing_torch(compile):
    """It also derives the same cache key, or else this process would compile everything again."""
    cases = [
        *coverage.list_configurations(["bfloat16"], H100, "quick"),
        *(e.case for e in coverage.list_fused_samples(coverage.SAMPLES, ["bfloat16"], True)),
    ]
    for case in cases:
        with case.activate():
            case.run(case.make_tensors())
    specifications = list(compiler._compiled)
    assert len({each.name for each in specifications}) > 10

    def hash_sources(specifications):
        hashes = [specification._make_source(each, ASTSource).hash() for each in specifications]
        return hashes, "torch" in sys.modules

    with parallel._make_executor(1) as executor:
        hashes, has_torch = executor.submit(hash_sources, specifications).result(120)
    assert hashes == hash_sources(specifications)[0] and not has_torch


def test_kernels_compile_here_if_the_workers_fail(compile, monkeypatch):
    executor = MagicMock(**{"submit.side_effect": BrokenExecutor})
    monkeypatch.setattr(parallel, "_make_executor", lambda _: executor)
    monkeypatch.setattr(parallel, "_MIN_KERNELS_FOR_PROCESSES", 2)
    monkeypatch.setenv("FASTCONV_COMPILE_JOBS", "2")
    make_kernel = compile.side_effect

    def compile_with_empty_cache(source, *args):
        return source.make_ir() if type(source) is not ASTSource else make_kernel(source)

    compile.side_effect = compile_with_empty_cache
    convolve()
    assert executor.submit.call_count == len(compiler._compiled) == 2


def test_the_job_count(monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: 48)
    monkeypatch.delenv("FASTCONV_COMPILE_JOBS", raising=False)
    for rank_count, expected in [("1", 32), ("8", 6), ("64", 1)]:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", rank_count)
        assert parallel._count_jobs() == expected
    monkeypatch.setenv("FASTCONV_COMPILE_JOBS", "all")
    with pytest.raises(ValueError, match="FASTCONV_COMPILE_JOBS must be a positive integer"):
        parallel._count_jobs()


def test_a_failed_compile_raises_and_is_tried_again(compile):
    make, compile.side_effect = compile.side_effect, ValueError("no such instruction")
    with pytest.raises(ValueError, match="no such instruction"):
        convolve()
    compile.side_effect = make
    assert convolve().shape == (2, 16, 6, 6)


@pytest.mark.parametrize(
    ("delay_seconds", "variable", "option", "shown"),
    [(0, "1", True, True), (600, "1", True, False), (0, "0", True, False), (0, "1", False, False)],
)
def test_the_progress_bar(compile, monkeypatch, capsys, delay_seconds, variable, option, shown):
    monkeypatch.setattr(parallel, "_PROGRESS_DELAY_SECONDS", delay_seconds)
    monkeypatch.setenv("FASTCONV_PROGRESS", variable)
    with context.override(progress=option):
        convolve()
    out, err = capsys.readouterr()
    assert not out and ("compiling kernels" in err if shown else not err)


def test_triton_compiles_for_the_known_architectures():
    assert all(target.can_compile_for(capability) for capability in (80, 86, 89, 90, 100, 120))


@pytest.mark.parametrize("capability", [110, 990])
def test_a_gpu_that_triton_does_not_know_goes_to_pytorch(monkeypatch, capability):
    monkeypatch.setitem(DEVICES, capability, H100._replace(capability=capability))
    x, w = make_integers("cpu", (1, 1, 4, 4), (1, 1, 1, 1))
    if capability == 110 and not triton.__version__.startswith("3.6"):
        with testing.dry_run(capability) as launches:
            fastconv.conv2d(x, w)
        assert launches[0].cubin
        return
    target.can_compile_for.cache_clear()
    with testing.dry_run(capability), expect_no_kernels(), pytest.warns(match=f"sm_{capability}"):
        assert torch.equal(fastconv.conv2d(x, w), F.conv2d(x, w))
    monkeypatch.setattr(target, "_supported_devices", {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "get_device_capability", [(9, 0), divmod(capability, 10)].__getitem__
    )
    assert [target._is_supported_device(0), target._is_supported_device(1)] == [True, False]


def test_a_kernels_hash_does_not_depend_on_the_order_of_compiles():
    """It also fails where Triton cannot hash a kernel, which would leave its disk cache stale."""
    script = """
import sys, triton, fastconv
from fastconv.runtime.specification import hash_kernel
modules = [m for name, m in sorted(sys.modules.items()) if name.startswith("fastconv.kernels.")]
kernels = [v for m in modules for v in vars(m).values() if isinstance(v, triton.JITFunction)]
print(*sorted(f"{k.__name__}:{hash_kernel(k)}" for k in kernels[:: int(sys.argv[1])]))
"""
    forward, backward = (run_python("-c", script, step).split() for step in ("1", "-1"))
    assert forward == backward and any(line.startswith("gemm_fprop:") for line in forward)
