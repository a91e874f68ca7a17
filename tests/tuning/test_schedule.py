"""Worker processes, and the schedule that compiles ahead and outlives faults."""

import contextlib
import multiprocessing
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
import triton
from standin import CPU

from fastconv import testing
from fastconv.bench.entries import BenchEntry
from fastconv.bench.layers import LayerSpec
from fastconv.tuning import schedule, workers
from fastconv.tuning.cases import override_attributes
from fastconv.tuning.schedule import Schedule
from fastconv.tuning.workers import Failure, try_call


class IsolatedSchedule(Schedule):
    isolated = True


def run_task(task):
    if task.startswith("crash"):
        os._exit(7)
    if task == "hang":
        time.sleep(600)
    if task == "raise":
        raise KeyError("lost")
    return os.getpid()


def test_a_task_that_raises_crashes_or_hangs_costs_only_itself():
    tasks = ["first", "raise", "second", "crash 1", "crash 2", "third", "hang"]
    plan, outcomes = IsolatedSchedule(CPU, jobs=1, timeout_seconds=300), {}
    for task, outcome in plan.run(run_task, tasks, lambda _: None, get_kind=lambda task: task[:5]):
        outcomes[task] = outcome
        plan.timeout_seconds = 0.1 if task == "third" else 300
    # The second crash waits for the end, since one of its kind has cost a process.
    assert list(outcomes) == ["first", "raise", "second", "crash 1", "third", "hang", "crash 2"]
    assert outcomes["first"] == outcomes["second"] != outcomes["third"] != os.getpid()
    assert outcomes["raise"] == Failure("KeyError: 'lost'")
    assert outcomes["crash 1"].fatal and "EXIT(7)" in outcomes["crash 1"].reason
    assert outcomes["hang"] == Failure("no result after 0 s", fatal=True)
    with pytest.raises(ProcessLookupError):
        os.kill(outcomes["third"], 0)


@pytest.mark.slow
def test_a_workers_startup_does_not_count_towards_the_timeout():
    outcomes = IsolatedSchedule(CPU, jobs=1, timeout_seconds=1).run(abs, [-1], lambda _: None)
    assert list(outcomes) == [(-1, 1)]


def test_a_daemonic_process_starts_no_worker(monkeypatch):
    assert Schedule(torch.device("cuda")).isolated
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert not Schedule(torch.device("cuda")).isolated


def test_a_task_that_the_deadline_cuts_short_is_not_a_failure():
    plan = IsolatedSchedule(CPU, jobs=1, deadline=time.monotonic() + 0.2)
    assert not list(plan.run(run_task, ["hang", "never"], lambda _: None))


def collect_cache_hits(case):
    hits = []
    listener_override = override_attributes(
        triton.knobs.compilation, listener=lambda **f: hits.append(f["cache_hit"])
    )
    with listener_override, testing.dry_run(90), case.activate():
        case.run(case.make_tensors())
    return hits


def test_the_timing_process_finds_its_kernels_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    case = BenchEntry(
        LayerSpec(batch=1, c_in=8, h=4, w=4, c_out=8, k_h=3, k_w=3), pass_="forward"
    ).case
    ((_, hits),) = IsolatedSchedule(CPU, jobs=1).run(collect_cache_hits, [case])
    assert hits and all(hits)


def test_a_quiet_batch_is_done_while_nothing_compiles(monkeypatch):
    events = []

    @contextlib.contextmanager
    def start_pool(function, jobs):
        with ThreadPoolExecutor(jobs) as pool:
            yield lambda _: pool.submit(lambda: time.sleep(0.1) or events.append("compile"))

    worker = Mock(call=lambda *_: events.append("work"))
    monkeypatch.setattr(schedule, "start_pool", start_pool)
    monkeypatch.setattr(schedule, "Worker", lambda *_: worker)
    done = IsolatedSchedule(CPU, jobs=1).run(
        run_task, "abc", lambda _: Mock(runs_on_torch=False), quiet_batch=2
    )
    assert [task for task, _ in done] == ["a", "b", "c"]
    assert events == ["compile", "compile", "work", "work", "compile", "work"]


def test_tasks_run_as_their_kernels_compile_and_failed_ones_last(monkeypatch, caplog):
    jobs = {name: Future() for name in ("slow", "failed", "done")}
    jobs["failed"].set_result(Failure("does not compile"))
    jobs["done"].set_result(None)
    pool = contextlib.nullcontext(lambda case: jobs[case.task])
    monkeypatch.setattr(schedule, "start_pool", lambda *_: pool)
    monkeypatch.setattr(schedule, "Worker", Mock())
    outcomes = IsolatedSchedule(CPU).run(
        run_task, jobs, lambda t: Mock(task=t, runs_on_torch=False)
    )
    assert next(outcomes)[0] == "done"
    jobs["slow"].set_result(None)
    assert [task for task, _ in outcomes] == ["slow", "failed"]
    assert caplog.text.count("Compiling ahead failed: does not compile") == 1


@pytest.mark.parametrize(
    ("reason", "is_corrupted", "survives"),
    [("off by 1", False, True), ("illegal address", True, False), ("during capture", False, False)],
)
def test_a_process_that_lost_its_gpu_is_replaced(monkeypatch, reason, is_corrupted, survives):
    def synchronize(device):
        if is_corrupted:
            raise RuntimeError(reason)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    assert workers._is_gpu_usable(Failure(reason)) == survives


def test_a_long_error_keeps_its_start_and_its_end():
    def fail(_):
        raise RuntimeError("start\n" + "x " * 1000 + "end")

    reason = try_call(fail, None).reason
    assert (
        reason.startswith("RuntimeError: start x") and reason.endswith("end") and len(reason) < 450
    )
