"""Running tasks on a GPU while worker processes compile the kernels of later tasks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import multiprocessing
import time
from collections.abc import Callable, Collection, Hashable, Iterator
from concurrent.futures import Future, as_completed
from typing import Any

import torch

from ..runtime.target import get_device_properties, use_device
from .cases import Case
from .precompile import precompile
from .workers import Failure, Worker, get_default_job_count, start_pool, try_call

_POLL_SECONDS = 0.05
#: Loading torch and cuDNN beside many compiling processes can take longer than a task may.
_STARTUP_TIMEOUT_SECONDS = 600.0


@dataclasses.dataclass
class Schedule:
    device: torch.device
    jobs: int = dataclasses.field(default_factory=get_default_job_count)
    #: By `time.monotonic`. Tasks that are not done by then are dropped.
    deadline: float = math.inf
    #: A task that runs longer is killed and reported as failed.
    timeout_seconds: float = 60.0
    #: Start no other process, as debuggers and sanitizers prefer.
    in_process: bool = False

    @property
    def isolated(self) -> bool:
        """Whether to compile ahead and to work in another process, where a fault costs one task."""
        may_have_children = not multiprocessing.current_process().daemon
        return self.device.type == "cuda" and may_have_children and not self.in_process

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0.0)

    def map_without_gpu[Task, Result](
        self, work: Callable[[Task], Result], tasks: Collection[Task]
    ) -> Iterator[tuple[Task, Result | Failure]]:
        """Run `work` on the tasks in `jobs` processes that see no GPU, in any order."""
        with start_pool(work, self.jobs) as submit, contextlib.suppress(TimeoutError):
            jobs = {submit(task): task for task in tasks}
            for job in as_completed(jobs, self.seconds_left if self.deadline < math.inf else None):
                yield jobs[job], job.result()

    def run[Task, Result](
        self,
        work: Callable[[Task], Result],
        tasks: Collection[Task],
        get_case: Callable[[Any], Case | None] = lambda task: task,
        get_kind: Callable[[Task], Hashable] = id,
        quiet_batch: int = 0,
    ) -> Iterator[tuple[Task, Result | Failure]]:
        """Run `work` on each task once its case's kernels are compiled, in order where possible.

        Restarting a crashed worker takes seconds, so a task is deferred if its kernels failed to
        compile or a task of the same kind has crashed.

        Compiling distorts timings that include host time. With `quiet_batch`, tasks run in batches
        of that size, each after all of its kernels are compiled.
        """
        if not self.isolated or not tasks:
            with use_device(self.device):
                yield from ((task, try_call(work, task)) for task in tasks if self.seconds_left)
            return
        worker, spare = Worker(self.device), Worker(self.device)
        compile_case = functools.partial(precompile, get_device_properties(self.device))
        crashed_kinds: set[Hashable] = set()
        warn_once = functools.cache(logging.getLogger("fastconv").warning)

        def is_deferred(task: Task, job: Future[Any] | None) -> bool:
            # Such a task still runs: it compiles for itself, and reports the error if it is real.
            if (failure := job and job.result()) and not failure.fatal:
                warn_once("Compiling ahead failed: %s", failure.reason)
            return bool(failure or (crashed_kinds and get_kind(task) in crashed_kinds))

        with (
            start_pool(compile_case, self.jobs) as submit,
            contextlib.closing(worker),
            contextlib.closing(spare),
        ):
            worker.start()
            for batch in itertools.batched(tasks, quiet_batch or len(tasks)):
                cases = zip(batch, map(get_case, batch), strict=True)
                jobs = {task: submit(c) if c and not c.runs_on_torch else None for task, c in cases}
                for task in self._iter_ready_tasks(jobs, is_deferred, bool(quiet_batch)):
                    worker.wait_until_started(min(_STARTUP_TIMEOUT_SECONDS, self.seconds_left))
                    result = worker.call(work, task, min(self.timeout_seconds, self.seconds_left))
                    if isinstance(result, Failure) and result.fatal:
                        if not self.seconds_left:
                            return  # The deadline stopped the task, so it is not a failure.
                        crashed_kinds.add(get_kind(task))
                        worker.start()
                        worker, spare = spare, worker
                    yield task, result

    def _iter_ready_tasks[Task](
        self,
        jobs: dict[Task, Future[Any] | None],
        is_deferred: Callable[[Task, Future[Any] | None], bool],
        wait_for_all: bool,
    ) -> Iterator[Task]:
        """Remove and yield each task once its job is done, until the deadline."""
        while jobs and self.seconds_left:
            ready = [task for task, job in jobs.items() if job is None or job.done()]
            if len(ready) < (len(jobs) if wait_for_all else 1):
                time.sleep(_POLL_SECONDS)
                continue
            task = next((task for task in ready if not is_deferred(task, jobs[task])), ready[0])
            del jobs[task]
            yield task
