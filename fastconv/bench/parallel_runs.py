"""Timing several runs of whole models: they compile in parallel, and use the GPU one at a time.

Graph times are taken as soon as a run is compiled. Wall times depend on the host, so they are taken
last, when no process is compiling.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..grouping import group_by
from ..tuning import timing
from ..tuning.schedule import Schedule
from ..tuning.workers import Failure, Worker
from . import models, zoo
from .models import Measurement
from .steps import Run

#: GPU memory: of an idle process, and for the float32 check of the process that holds the lock.
_IDLE_BYTES, _CHECK_BYTES = 1.25 * 2**30, 14 * 2**30
#: For each input pixel, the activations that ResNet-50 keeps while its backward graph compiles.
_ACTIVATION_BYTES = 900
#: Time to leave before the deadline for each run's wall timing.
_WALL_TIMING_SECONDS = 1.5


def measure_runs(
    schedule: Schedule, runs: Sequence[Run]
) -> Iterator[tuple[Run, Measurement | Failure]]:
    """Yield the outcome of each run that finishes before the schedule's deadline."""
    groups = group_by_process(runs)
    batches = split_into_batches(groups, 2 * schedule.jobs, timing.get_memory_bytes())
    with tempfile.TemporaryDirectory() as directory:
        for batch in itertools.takewhile(lambda _: schedule.seconds_left, batches):
            yield from _measure_batch(schedule, batch, Path(directory, "gpu.lock"))


def group_by_process(runs: Sequence[Run]) -> list[list[Run]]:
    """Eager and default torch.compile share a process, and so cuDNN's search, which is slow."""
    groups = group_by(runs, lambda r: r._replace(variant="eager") if r.label == "compile" else r)
    return list(groups.values())


def split_into_batches(
    groups: Sequence[list[Run]], max_size: int, memory_bytes: int
) -> list[list[list[Run]]]:
    """Consecutive groups whose processes fit into `memory_bytes` of GPU memory together."""
    batches: list[list[list[Run]]] = []
    free_bytes = 0.0
    for group in groups:
        run, group_bytes = group[0], _IDLE_BYTES
        if run.mode == "train" and any(each.variant in ("compile", "backend") for each in group):
            depth = math.prod(zoo.get_input_shape(run.model, run.batch, run.size)[2:-2])
            group_bytes += _ACTIVATION_BYTES * run.batch * depth * math.prod(run.size)
        if group_bytes > free_bytes or len(batches[-1]) == max_size:
            batches.append([])
            free_bytes = memory_bytes - _CHECK_BYTES
        batches[-1].append(group)
        free_bytes -= group_bytes
    return batches


def _measure_batch(
    schedule: Schedule, groups: Sequence[list[Run]], lock_path: Path
) -> Iterator[tuple[Run, Measurement | Failure]]:
    measure_graph = functools.partial(models.measure_graph, schedule.device, lock_path)
    # By default, each worker would start one compile process for each core.
    environment = dict.fromkeys(("TORCHINDUCTOR_COMPILE_THREADS", "FASTCONV_COMPILE_JOBS"), "4")
    environment["OMP_NUM_THREADS"] = "1"
    workers = [Worker(schedule.device, **environment) for _ in groups]
    reserved_seconds = min(_WALL_TIMING_SECONDS * sum(map(len, groups)), schedule.seconds_left / 4)

    def measure(worker: Worker, group: list[Run]) -> dict[Run, Measurement | Failure]:
        """Runs that are lost with their process, but did not fail themselves, have no outcome."""
        outcomes: dict[Run, Measurement | Failure] = {}
        for run in group:
            if (seconds_left := schedule.seconds_left - reserved_seconds) <= 0:
                break
            outcome = worker.call(measure_graph, run, min(schedule.timeout_seconds, seconds_left))
            if isinstance(outcome, Failure) and outcome.fatal:
                outcomes = {r: each for r, each in outcomes.items() if isinstance(each, Failure)}
                if schedule.seconds_left <= reserved_seconds:
                    break
            outcomes[run] = outcome
        return outcomes

    with ThreadPoolExecutor(len(groups)) as threads, contextlib.ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.close)
        graph_outcomes = list(threads.map(measure, workers, groups))
        for worker, outcomes in zip(workers, graph_outcomes, strict=True):
            for run, outcome in outcomes.items():
                if isinstance(outcome, Measurement):
                    measure_wall = functools.partial(models.add_wall_time, outcome)
                    outcome = worker.call(measure_wall, run, schedule.timeout_seconds)
                yield run, outcome
