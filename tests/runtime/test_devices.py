"""Streams, devices, threads and CUDA graphs."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from parity import (
    assert_exact,
    assert_parity,
    compute_derivatives,
    expect_kernels,
    make_integers,
    make_network,
    make_normals,
    run_python,
    run_training_step,
    to_fp64,
)

import fastconv
from fastconv import testing, torch_private
from fastconv.planning.plan import Plan
from fastconv.runtime import context, runner
from fastconv.testing.observers import observe_plans


def test_threads_on_a_cold_cache(device):
    base = make_integers(device, (2, 5, 7, 6), (6, 5, 3, 2), (6,))
    jobs = [[t * scale for t in base] for scale in (1, 2, 3, 4)]
    start = threading.Barrier(len(jobs))

    def work(tensors):
        start.wait(60)
        return compute_derivatives(fastconv.conv2d, tensors)

    context.invalidate()
    with expect_kernels("fprop", "wgrad"), ThreadPoolExecutor(len(jobs)) as pool:
        results = list(pool.map(work, jobs))
    for tensors, actual in zip(jobs, results, strict=True):
        assert_exact(actual, compute_derivatives(F.conv2d, to_fp64(tensors)))


def test_a_runner_works_on_its_own_gpu_whichever_is_current(monkeypatch):
    current, seen = [0], []

    @contextlib.contextmanager
    def device(device):
        before, current[0] = current[0], device.index
        yield
        current[0] = before

    def allocate(*sizes):
        seen.append(current[0])
        return torch.empty(1)

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(runner, "_has_multiple_gpus", lambda: True)
    monkeypatch.setattr(torch_private, "get_current_gpu", lambda: current[0])
    monkeypatch.setattr(torch_private, "get_allocator", lambda _: allocate)
    plan = Plan((), (), workspace_bytes=16)
    with testing.dry_run(90, compile=False), observe_plans(lambda *_: seen.append(current[0])):
        runner.Runner(plan, (), torch.device("cuda:1"), lambda: plan)([])
    assert seen == [1, 1] and current == [0]


@pytest.mark.gpu
def test_launches_wait_for_their_own_stream():
    x, w, grad = make_integers("cuda", (2, 16, 8, 8), (16, 16, 3, 3), (2, 16, 6, 6))
    assert_parity([x, w], grad=grad)  # Prepared on the default stream.
    late, stream = torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), expect_kernels():
        torch.cuda._sleep(500_000_000)  # A launch on any other stream would read zeros.
        actual = compute_derivatives(fastconv.conv2d, [late.copy_(x), w], grad)
    torch.cuda.synchronize()
    assert_exact(actual, compute_derivatives(F.conv2d, to_fp64([x, w]), grad.cpu().double()))


@pytest.mark.gpu
def test_no_pass_waits_for_the_gpu():
    *tensors, grad = make_integers("cuda", (2, 16, 9, 8), (16, 16, 3, 3), (16,), (2, 16, 7, 6))
    context.invalidate()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with expect_kernels("fprop", "wgrad"):
            compute_derivatives(fastconv.conv2d, tensors, grad)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current():
    with torch.cuda.device(0):
        for where in ("cuda:0", "cuda:1", "cuda:0"):
            results = assert_parity(make_integers(where, (2, 16, 8, 8), (16, 16, 3, 3), (16,)))
            assert {str(t.device) for t in results} == {where}
            assert torch.cuda.current_device() == 0


def capture_as_the_first_call():
    for weight in [(64, 64, 3, 3), (64, 64, 1, 1), (64, 1, 3, 3)]:
        geometry = {"padding": weight[2] // 2, "groups": 64 // weight[1]}
        shapes = (4, 64, 16, 16), weight, (64,), (4, 64, 16, 16)
        *tensors, grad = make_integers("cuda", *shapes, dtype=torch.bfloat16)
        graph = torch.cuda.CUDAGraph()
        with expect_kernels("fprop", "wgrad"), torch.cuda.graph(graph):
            actual = compute_derivatives(
                lambda *t, g=geometry: fastconv.conv2d(*t, **g), tensors, grad
            )
        for _ in range(2):
            for tensor in (*tensors, grad):
                tensor.random_(-2, 3)
            graph.replay()
            reference = to_fp64(tensors), grad.cpu().double()
            assert_exact(
                actual, compute_derivatives(lambda *t, g=geometry: F.conv2d(*t, **g), *reference)
            )


@pytest.mark.gpu
def test_a_layer_first_seen_during_graph_capture():
    # A new process has loaded no kernel yet, and a failed capture spoils no other test.
    run_python(__file__)


@pytest.mark.gpu
def test_a_graphed_model_trains():
    plain, x = make_network("cuda")
    model = fastconv.convert(make_network("cuda")[0])
    with expect_kernels("fprop", "wgrad"):
        graphed = torch.cuda.make_graphed_callables(model, (x.requires_grad_(),))
    for input in make_normals("cuda", x.shape, x.shape):
        torch.testing.assert_close(
            run_training_step(graphed, input), run_training_step(plain, input)
        )


if __name__ == "__main__":
    capture_as_the_first_call()
