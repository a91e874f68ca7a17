"""Checking and timing the candidates of a pass."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ..planning import Config, backward, conv1x1_bn, list_occupancy_variants
from ..planning.device import DeviceProperties
from ..planning.keys import format_key
from ..planning.plan import KernelLaunch, Strategy
from ..problem import PASSES, Pass
from ..runtime.choices import PYTORCH
from ..runtime.target import get_device_properties
from ..testing.observers import observe_plans
from . import accuracy, timing
from .cases import Case, Tensors, override_attributes
from .records import LaunchCounts, TimingRecord, append_records
from .schedule import Schedule
from .workers import Failure

_SECONDS = 0.004
#: From this many candidates on, the default also competes at other occupancies.
_MIN_COUNT_FOR_OCCUPANCY = 4


class Trial(NamedTuple):
    """One candidate of the first pass of `case`."""

    case: Case
    #: The planner's default has rank 1, and PyTorch's kernel rank 0.
    rank: int = 0
    config: Config | None = None

    @property
    def pass_(self) -> Pass:
        return self.case.passes[0]

    @property
    def name(self) -> str:
        return self.case.configs[0]


def make_trials(cases: Iterable[Case], count: int, device: DeviceProperties) -> list[Trial]:
    """PyTorch and the `count` best candidates of each pass, breadth first."""
    trials = []
    for case in cases:
        for pass_ in case.passes:
            if pass_ == "statistics":
                names = conv1x1_bn.FROM_OUTPUT.name, *[PYTORCH] * len(PASSES)
                trials.append(Trial(case.select_passes([pass_, *PASSES], *names)))
            elif case.program.kind in ("forward", "backward"):
                trials.append(Trial(case.select_passes([pass_], PYTORCH)))
            for rank, config in enumerate(_list_configs(case, pass_, count, device), 1):
                trials.append(Trial(case.select_passes([pass_], config.name), rank, config))
    return sorted({t.case: t for t in trials}.values(), key=lambda trial: max(trial.rank, 1))


def make_backward_trials(
    case: Case, count: int, device: DeviceProperties, separate_names: Sequence[str] = ()
) -> list[Trial]:
    """For a case of both gradients: the `count` best kernels for both, and one kernel for each.

    Those two have the configurations `separate_names`, or else their defaults.
    """
    trials = []
    for rank, config in enumerate(_list_configs(case, "backward", count, device), 1):
        passes, names = (PASSES[1:], separate_names) if config is backward.SEPARATE else ((), ())
        selected = case.select_passes(["backward", *passes], config.name, *names)
        trials.append(Trial(selected, rank, config))
    return trials


def _list_configs(case: Case, pass_: Pass, count: int, device: DeviceProperties) -> list[Config]:
    """The `count` best kernels, and all strategies, which launch no kernel of their own."""
    configs = case.get_candidates(pass_, device)
    kernels = [config for config in configs if not isinstance(config, Strategy)][:count]
    selected = [config for config in configs if isinstance(config, Strategy) or config in kernels]
    if count >= _MIN_COUNT_FOR_OCCUPANCY:
        selected += list_occupancy_variants(case.get_problem(pass_), pass_, device)
    return list(dict.fromkeys(selected))


def run_trials(
    schedule: Schedule, trials: Sequence[Trial], log_path: Path, **cudnn_flags: bool
) -> Iterator[tuple[Trial, TimingRecord | Failure]]:
    """Yield each trial's result, and log those of our kernels. Plain PyTorch trials come first."""
    outcomes = schedule.run(
        functools.partial(_run_trial, schedule.device, cudnn_flags),
        trials,
        get_case=lambda trial: trial.case,
        get_kind=lambda trial: (trial.pass_, trial.config.family) if trial.config else trial.case,
    )
    for trial, outcome in outcomes:
        if isinstance(outcome, TimingRecord) and not trial.case.uses_torch:
            append_records(log_path, [outcome])
        yield trial, outcome


def make_l2_rotation_inputs(case: Case, device: torch.device) -> list[Tensors]:
    """Enough sets of random tensors to defeat the L2 cache."""
    generator = torch.Generator(device).manual_seed(0)
    return [case.make_tensors(generator) for _ in range(timing.count_input_copies(case.min_bytes))]


def _run_trial(device: torch.device, cudnn_flags: dict[str, bool], trial: Trial) -> TimingRecord:
    case = trial.case
    launches: list[KernelLaunch] = []
    with (
        override_attributes(torch.backends.cudnn, **cudnn_flags),
        torch.autocast(device.type, enabled=False),
    ):
        if not case.runs_on_torch:
            with observe_plans(lambda plan, _: launches.extend(plan.launches)):
                accuracy.check_case(case, device)
        if cudnn_flags.get("deterministic"):
            accuracy.check_repeatable(case, device)
        with case.activate():
            calls = [functools.partial(case.run, t) for t in make_l2_rotation_inputs(case, device)]
            time_us = round(timing.measure_graph_us(calls, _SECONDS), 3)
    gpu = get_device_properties(device).name
    key = format_key(case.get_problem(trial.pass_), trial.pass_)
    scope = "".join(str(int(need)) for need in case.needs)
    counts = tuple(map(LaunchCounts.from_launch, launches))
    return TimingRecord(gpu, key, scope, trial.name, trial.rank, time_us, counts)
