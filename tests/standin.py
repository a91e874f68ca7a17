"""A stand-in for the parts of `torch.cuda` that timing uses, with a clock that tests control.

Kernels really run, in the interpreter, and their results are really checked. Only time is made up.
"""

import contextlib
import csv
import functools
import inspect
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import triton
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from fastconv import testing
from fastconv.bench import compare, launch_profile, parallel_runs
from fastconv.ops import aten
from fastconv.runtime import compiler, kernels, specification
from fastconv.runtime.compiled_code import ResourceUsage
from fastconv.runtime.runner import Runner
from fastconv.testing.observers import observe_plans
from fastconv.tuning import timing
from fastconv.tuning.workers import try_call

CPU = torch.device("cpu")
COPIES = 2
REAL_PROFILE = torch.profiler.profile


class FakeCuda:
    """Each of our plans takes `plan_us(plan)`, and a graph with none takes `torch_us` a copy."""

    def __init__(self):
        self.now, self.torch_us, self.plan_us = 0.0, 6000.0, lambda plan: 2000.0
        self.streams, self.capturing, self.reserved = ["default"], False, 0
        self.pools, self.emptied = [], 0
        #: What each pass of PyTorch's convolution adds to the clock.
        self.torch_pass_us = 0.0
        #: The name and microseconds of each launch so far. A plan's launches share its time.
        self.kernels = []

    def advance(self, plan, _):
        self.now += (plan_us := self.plan_us(plan))
        self.kernels += [(launch.name, plan_us / len(plan.launches)) for launch in plan.launches]

    def run_torch_passes(self, name, function, *arguments):
        pass_count = sum(arguments[4][:2]) if name == "backward" else 1
        self.now += pass_count * self.torch_pass_us
        return function(*arguments)

    def Stream(self, device):
        return "side"

    @contextlib.contextmanager
    def stream(self, stream):
        self.streams.append(stream)
        try:
            yield
        finally:
            self.streams.pop()

    def current_stream(self):
        return self.streams[-1]

    def current_device(self):
        return 0

    def synchronize(self):
        assert not self.capturing

    def get_device_properties(self, device):
        return SimpleNamespace(L2_cache_size=2**20, total_memory=2**30)

    def memory_reserved(self):
        return self.reserved

    def empty_cache(self):
        self.emptied += 1

    def reset_peak_memory_stats(self):
        pass

    def memory_allocated(self):
        return 0

    def max_memory_allocated(self):
        return 3 * 2**20

    def Event(self, enable_timing):
        return FakeEvent(self)

    def CUDAGraph(self):
        return FakeGraph(self)


class FakeEvent:
    def __init__(self, cuda):
        self.cuda = cuda

    def record(self, stream):
        self.at = self.cuda.now

    def elapsed_time(self, end):
        return (end.at - self.at or COPIES * self.cuda.torch_us) / 1000


class FakeGraph:
    def __init__(self, cuda):
        self.cuda = cuda

    def capture_begin(self, **options):
        inspect.signature(torch.cuda.CUDAGraph.capture_begin).bind(self, **options)
        assert self.cuda.current_stream() != "default" and not self.cuda.capturing
        self.cuda.pools.append(options["pool"])
        self.memory = options["pool"] or object()
        self.start, self.cuda.capturing = self.cuda.now, True
        self.first_kernel = len(self.cuda.kernels)

    def capture_end(self):
        self.length = self.cuda.now - self.start
        self.cuda.now, self.cuda.capturing = self.start, False
        self.kernels = self.cuda.kernels[self.first_kernel :]

    def pool(self):
        return self.memory

    def replay(self):
        self.cuda.now += self.length
        self.cuda.kernels += self.kernels


#: What the profiler reports after our launches: each event's name, device and microseconds.
EVENTS = [
    ("void cudnn::engines_precompiled::nchwToNhwcKernel<float, true>(int)", DeviceType.CUDA, 2),
    ("cudaLaunchKernel", DeviceType.CPU, 50),
    ("void cutlass__5x_cudnn::Kernel<cutlass_fprop_128x64>(Params)", DeviceType.CUDA, 9),
]


@contextlib.contextmanager
def profile(cuda, **options):
    inspect.signature(REAL_PROFILE).bind(**options)
    first_kernel, events, now = len(cuda.kernels), [], 0
    yield SimpleNamespace(events=lambda: events)
    launches = [(name, DeviceType.CUDA, us) for name, us in cuda.kernels[first_kernel:]]
    for name, device, us in launches + EVENTS:
        # Like a dependent launch, each but the first starts before the previous one ends.
        start, now = max(now - 1, 0), now + us * (device == DeviceType.CUDA)
        events.append(FunctionEvent(0, name, 0, start_us=start, end_us=now, device_type=device))


class InProcessWorker:
    """In place of a `Worker`, whose process would not have the stand-in."""

    def __init__(self, device, **environment):
        pass

    def call(self, function, item, timeout_seconds):
        return try_call(function, item)

    def close(self):
        pass


@contextlib.contextmanager
def use_fake_cuda():
    cuda = FakeCuda()
    with pytest.MonkeyPatch.context() as patch, testing.interpreted(), observe_plans(cuda.advance):
        for name in ("forward", "backward"):
            patch.setattr(
                aten, name, functools.partial(cuda.run_torch_passes, name, getattr(aten, name))
            )
        patch.setattr(timing, "cuda", cuda)
        patch.setattr(timing, "find_gpu", lambda tensors=None: CPU)
        patch.setattr(timing, "_last_graph", [])
        patch.setattr(timing, "_get_side_stream", cuda.Stream)
        patch.setattr(timing, "_MAX_INPUT_COPIES", COPIES)
        patch.setattr(torch.profiler, "profile", functools.partial(profile, cuda))
        patch.setattr(launch_profile, "_COPY_BYTES", 6000)
        patch.setattr(launch_profile, "_MATRIX_SIDE", 60)
        patch.setattr(parallel_runs, "Worker", InProcessWorker)
        # With no GPU, torch 2.11 crashes once a thread that used fake tensors has ended.
        this_thread = contextlib.nullcontext(SimpleNamespace(map=map))
        patch.setattr(parallel_runs, "ThreadPoolExecutor", lambda _: this_thread)
        patch.setattr(compare, "_MAX_CHAIN_LENGTH", COPIES)
        yield cuda


@contextlib.contextmanager
def mock_compiler():
    """As in a new process, with a mock in place of ``triton.compile``. For use under `dry_run`."""
    mock = Mock(side_effect=lambda source, *_: _FakeKernel(source.name))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton, "compile", mock)
        patch.setattr(specification, "read_usage", lambda _: ResourceUsage(32, 0))
        for module, name in (
            (compiler, "_compiled"),
            (compiler, "_loaded"),
            (kernels, "_kernel_cache"),
        ):
            patch.setattr(module, name, {})
        yield mock


class _FakeKernel:
    src = function = packed_metadata = None
    metadata = SimpleNamespace(shared=0)

    def __init__(self, name):
        self.kernel, self.asm = name.encode(), {"ttgir": "tt.func public @kernel()"}

    def run(self, *arguments):
        pass


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@contextlib.contextmanager
def corrupt_results(is_affected=lambda plan: True, result=0):
    """Spoil one element of what these plans compute."""
    run = Runner.__call__

    def run_and_corrupt(self, addresses):
        results = run(self, addresses)
        if is_affected(self.plan):
            results[result][(0,) * results[result].ndim] += 100
        return results

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "__call__", run_and_corrupt)
        yield
