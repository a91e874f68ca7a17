"""Finding the distinct calls that a model's step makes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch

from ..ops.tracing import CallTracer, TracedCall
from ..problem import Pass, Problem
from ..runtime import choices, context
from ..runtime.target import get_device_properties
from .cases import Case
from .statistics_case import StatisticsCase


def collect_cases(
    step: Callable[[], object], device: torch.device, conv_config: str | None = None
) -> tuple[list[Case], list[Case]]:
    """Run `step` once. Return the cases of its calls, and those of the pass "statistics".

    The convolutions run in `conv_config`: ``"pytorch"`` avoids compiling their kernels. Compiled
    code chooses its statistics while it is traced, so it has such cases only on its first call.
    """
    with record_statistics_cases(device, conv_config) as statistics, CallTracer() as tracer:
        step()
    return make_cases(tracer.calls), list(dict.fromkeys(statistics))


def make_cases(calls: Iterable[TracedCall]) -> list[Case]:
    """One for each distinct call that has a non-empty input."""
    cases = dict.fromkeys(Case.from_entries(call.make_entry()) for call in dict.fromkeys(calls))
    return [case for case in cases if case.buffers["input"].layout.numel]


@contextlib.contextmanager
def record_statistics_cases(
    device: torch.device, conv_config: str | None = None
) -> Iterator[list[Case]]:
    """Gives a list that gains a case whenever the block chooses for the pass "statistics"."""
    cases: list[Case] = []

    def choose_config(problem: Problem, pass_: Pass) -> str | None:
        if pass_ != "statistics":
            return conv_config
        cases.append(StatisticsCase.from_problem(problem))
        return choices.get_tuned_name(problem, pass_, get_device_properties(device))

    with context.override(chooser=choose_config):
        yield cases
