"""The context, and the plan cache that belongs to it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastconv
from fastconv import testing
from fastconv.planning.device import DEVICES
from fastconv.runtime import cache, context
from fastconv.testing.observers import observe_plans


def test_other_threads_see_an_override():
    with context.override(tuned=False), ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: context.current.tuned).result() is False
    assert context.current.tuned


def test_blocks_may_end_in_any_order():
    before = context.current
    first, second = context.override(tuned=False), context.override(device_properties=DEVICES[80])
    first.__enter__(), second.__enter__()
    context.current.entries["made while untuned"] = None
    first.__exit__(None, None, None)
    assert (context.current.tuned, context.current.device_properties) == (True, DEVICES[80])
    assert not context.current.entries
    second.__exit__(None, None, None)
    assert context.current is before


def test_an_unknown_field_changes_nothing():
    before = context.current
    with pytest.raises(TypeError, match="no_such_field"), context.override(no_such_field=None):
        pass
    assert context.current is before


def test_a_plan_is_reused_only_under_the_context_that_made_it():
    x, plans = torch.ones(1, 1, 2, 2), []
    with testing.interpreted(), observe_plans(lambda plan, _: plans.append(plan)):
        fastconv.conv2d(x, x)
        with context.override(device_properties=DEVICES[80]):
            fastconv.conv2d(x, x)
        with testing.recording():
            assert len(context.current.entries) == 1
            fastconv.conv2d(x, x)
    assert [plan.launches[0].use_pdl for plan in plans] == [True, False, True]


def test_a_dry_run_records_the_bytes_of_each_launch():
    x, w = torch.empty(1, 1, 4, 4), torch.empty(1, 1, 1, 1)
    with testing.dry_run(90) as launches:
        y = fastconv.conv2d(x, w, algorithm="direct")
    assert [launch.bytes_moved for launch in launches] == [x.nbytes + w.nbytes + y.nbytes]


def test_the_cache_is_bounded_and_keeps_what_is_in_use(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_ENTRIES", 8)
    w, plans = torch.empty(1, 1, 1, 1), []
    with testing.dry_run(90, compile=False):
        for size in range(2, 40):
            fastconv.conv2d(torch.empty(1, 1, size, size), w)
            fastconv.conv2d(w, w)
            entries = context.current.entries.values()
            plans += [entry for entry in entries if entry.problem.input.shape == w.shape]
        assert len(entries) == 8
    assert len(plans) == 38 and len(set(plans)) == 1


def test_deterministic_mode_fills_no_result_or_workspace():
    x, w = (torch.empty(2, 16, 8, size).half().requires_grad_() for size in (8, 3))
    grad = torch.empty(2, 2, 1, 6).half()
    torch.use_deterministic_algorithms(True)
    try:
        with testing.dry_run(90, compile=False) as launches, torch.profiler.profile() as profile:
            torch.autograd.grad(fastconv.conv2d(x, w), (x, w), grad)
            torch.empty(1)
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(launches) > 3
    assert [event.name for event in profile.events()].count("aten::fill_") == 1
