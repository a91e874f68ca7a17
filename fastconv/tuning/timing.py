"""Timing: CUDA-graph replays and eager calls, between CUDA events."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import math
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import cuda, profiler

from ..runtime.target import can_run_kernels

TimedCall = Callable[[], object]
_MAX_INPUT_COPIES = 16
_last_graph: list[cuda.CUDAGraph] = []


class KernelTime(NamedTuple):
    name: str
    #: Without the time in which the previous kernel still ran: a dependent launch starts early.
    time_us: float


def find_gpu(tensors: Iterable[torch.Tensor] | None = None) -> torch.device | None:
    """The GPU that holds some of `tensors`, or the current one, if it runs our compiled kernels."""
    if not cuda.is_available() or triton.knobs.runtime.interpret:
        return None
    if tensors is None:
        tensors = [torch.empty(0, device="cuda")]
    return next((t.device for t in tensors if t.is_cuda and can_run_kernels(t)), None)


def get_memory_bytes() -> int:
    return _get_device_properties().total_memory


def count_input_copies(bytes_per_call: int) -> int:
    """How many sets of tensors to rotate through, so that none is still in the L2 cache."""
    cache_bytes = _get_device_properties().L2_cache_size
    return min(math.ceil(8 * cache_bytes / bytes_per_call), _MAX_INPUT_COPIES)


def measure_graph_us(calls: Sequence[TimedCall], seconds: float = 0.01) -> float:
    """Time `calls`, which do the same work on different tensors, for about `seconds`."""
    return _measure_median_us(capture_graph(calls).replay, seconds) / len(calls)


def measure_eager_us(call: TimedCall, seconds: float = 0.01) -> float:
    """Time `call` including host time, which needs an otherwise idle host."""
    with _use_side_stream():
        call()  # The allocator's first requests go to the driver.
        return _measure_median_us(call, seconds)


def profile_kernels(call: TimedCall) -> list[KernelTime]:
    """The GPU kernels that `call` runs, in order, named without their C++ arguments."""
    with (
        _use_side_stream(),
        profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile,
    ):
        call()
        cuda.synchronize()
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    kernels, previous_end = [], -math.inf
    for event in sorted(events, key=lambda event: event.time_range.start):
        name = re.sub(r"^void |\(anonymous namespace\)::", "", event.name)
        # CUTLASS's kernels are all called `Kernel`, and have their name as a template argument.
        name = re.split(r"[<>(]", re.sub(r"^cutlass\w*::Kernel\d*<", "", name))[0].strip()
        start, end = max(event.time_range.start, previous_end), event.time_range.end
        kernels.append(KernelTime(name, max(end - start, 0.0)))
        previous_end = max(end, previous_end)
    return kernels


def capture_graph(calls: Sequence[TimedCall]) -> cuda.CUDAGraph:
    """One graph of all `calls`, replayed once. It is valid until the next one is captured."""
    # Not `torch.cuda.graph`: it hands all cached memory back to the driver, which takes longer
    # than the measurement. Each graph inherits the memory of the one before it.
    if cuda.memory_reserved() > get_memory_bytes() // 2:
        release_memory()  # During a capture, the allocator cannot do so itself.
    graph = cuda.CUDAGraph()
    with _use_side_stream():
        calls[0]()  # Compiling and cuDNN's search cannot be captured.
        cuda.synchronize()
        pool = _last_graph[0].pool() if _last_graph else None
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            # Keep all outputs alive, or every call would reuse one L2-resident buffer.
            outputs = [call() for call in calls]
        finally:
            graph.capture_end()
        del outputs
    _last_graph[:] = [graph]
    graph.replay()
    return graph


def release_memory() -> None:
    """Free the last captured graph and the allocator's cached memory."""
    _last_graph.clear()
    cuda.empty_cache()


def measure_peak_bytes(call: TimedCall) -> int:
    """The most GPU memory that tensors hold during a call other than the first."""
    with _use_side_stream():
        call()
        gc.collect()
        cuda.reset_peak_memory_stats()
        call()
    return cuda.max_memory_allocated()


def _get_device_properties() -> Any:
    return cuda.get_device_properties(cuda.current_device())


def _measure_median_us(action: TimedCall, seconds: float) -> float:
    (once,) = _measure_intervals_us(action, 1)
    if once > 10 * seconds * 1e6:
        return once
    repeats = min(max(round(seconds * 1e6 / max(once, 1.0)), 3), 100)
    return statistics.median(_measure_intervals_us(action, repeats))


def _measure_intervals_us(action: TimedCall, repeats: int) -> list[float]:
    events = [cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    stream = cuda.current_stream()
    events[0].record(stream)
    for event in events[1:]:
        action()
        event.record(stream)
    cuda.synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in itertools.pairwise(events)]


@contextlib.contextmanager
def _use_side_stream() -> Iterator[None]:
    """Autograd replays each step on the stream that it ran on, so all must use the capture's."""
    cuda.synchronize()
    with cuda.stream(_get_side_stream(cuda.current_device())):
        yield
    cuda.synchronize()


@functools.cache
def _get_side_stream(device: int) -> cuda.Stream:
    return cuda.Stream(device)
