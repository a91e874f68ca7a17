"""Finding the fastest candidate of each pass of some cases, and storing it."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from tqdm.auto import tqdm

from ..planning import backward
from ..planning.device import DeviceProperties
from ..problem import PASSES, Pass, Problem
from ..runtime import store
from ..runtime.choices import PYTORCH
from ..runtime.target import get_device_properties
from ..tables import format_shape
from . import records
from .cases import Case
from .fitting import NOISE_MARGIN
from .schedule import Schedule
from .trials import Trial, make_backward_trials, make_trials, run_trials
from .workers import Failure


class TunedChoice(NamedTuple):
    """The winner for one pass of one layer. Times are in microseconds, or None if not taken."""

    problem: Problem
    pass_: Pass
    #: A configuration's name, or ``"pytorch"``.
    config: str
    tuned_us: float
    default_us: float | None
    torch_us: float | None

    def __repr__(self) -> str:
        shapes = (format_shape(t.shape) for t in (self.problem.input, self.problem.weight))
        others = {"default": self.default_us, "PyTorch": self.torch_us}
        known = ", ".join(f"{name} {us:.1f}" for name, us in others.items() if us)
        return f"{' * '.join(shapes)} {self.pass_}: {self.config}, {self.tuned_us:.1f} us ({known})"


def check_store_is_writable(device: DeviceProperties) -> None:
    try:
        store.save_choices({}, device)
    except OSError as error:
        raise OSError(f"cannot store tuning results ({error}); set FASTCONV_CACHE_DIR") from error


def tune_cases(
    cases: Sequence[Case], count: int, schedule: Schedule, progress: bool
) -> list[TunedChoice]:
    """Time PyTorch and the `count` best candidates of each pass. Store and return the winners."""
    device, cudnn = get_device_properties(schedule.device), torch.backends.cudnn
    is_deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    flags = {"benchmark": cudnn.benchmark, "deterministic": is_deterministic}
    rejected: list[str] = []

    def time_trials(trials: Sequence[Trial]) -> list[dict[Trial, float]]:
        """The times of each group of comparable trials."""
        if is_deterministic and cudnn.benchmark:  # cuDNN's search may differ between processes.
            trials = [trial for trial in trials if not trial.case.uses_torch]
        outcomes = run_trials(schedule, trials, records.get_default_path(), **flags)
        times: dict[Case, dict[Trial, float]] = {}
        is_silent = not (progress and trials)
        for trial, outcome in tqdm(outcomes, "Tuning", len(trials), disable=is_silent):
            if isinstance(outcome, Failure):
                rejected.append(f"{trial.pass_} {trial.name}: {outcome.reason}")
            else:
                unconfigured = trial.case.select_passes([trial.pass_])
                times.setdefault(unconfigured, {})[trial] = outcome.time_us
        return list(times.values())

    winners = {}
    for times in time_trials(make_trials(cases, count, device)):
        choice = _make_choice(times, fastest := _find_fastest(times), fastest.pass_)
        winners[choice.problem, choice.pass_] = choice
    names = {key: choice.config for key, choice in winners.items()}

    final_trials = (t for case in cases for t in _make_final_trials(case, count, device, names))
    for times in time_trials(list(dict.fromkeys(final_trials))):
        fastest = _find_fastest(times)
        problem = fastest.case.get_problem("backward")
        for pass_, name in zip(fastest.case.passes, fastest.case.configs, strict=True):
            names[problem, pass_] = name
        if fastest.config is not backward.SEPARATE:  # Then both passes report the joint time.
            for pass_ in PASSES[1:]:
                choice = _make_choice(times, fastest, pass_)
                winners[problem, pass_] = choice._replace(config=fastest.case.configs[-1])

    store.save_choices(names, device)
    for choice in winners.values():
        logging.getLogger("fastconv").info("tuned %s", choice)
    if rejected:
        message = f"fastconv's tuning rejected {len(rejected)} candidates, first {rejected[0]}"
        warnings.warn(message, stacklevel=3)
    return list(winners.values())


def _make_final_trials(
    case: Case, count: int, device: DeviceProperties, names: Mapping[tuple[Problem, Pass], str]
) -> list[Trial]:
    """The two gradients' winners together, against each way to compute both at once."""
    winner_names = [names.get((case.get_problem(pass_), pass_), "") for pass_ in case.passes]
    if case.passes != PASSES[1:] or not all(winner_names):
        return []
    trials = make_backward_trials(case, count, device, winner_names)
    if winner_names != [PYTORCH] * 2:
        passes: list[Pass] = ["backward", *case.passes]
        trials.append(Trial(case.select_passes(passes, backward.SEPARATE.name, PYTORCH, PYTORCH)))
    return trials if len(trials) > 1 else []


def _find_fastest(times: Mapping[Trial, float]) -> Trial:
    """A candidate must beat a better-ranked one by more than noise, but PyTorch by any margin."""
    best, *others = sorted(times, key=lambda trial: (trial.config is None, trial.rank))
    for trial in others:
        if times[trial] < times[best] * (NOISE_MARGIN if trial.config else 1):
            best = trial
    return best


def _make_choice(times: Mapping[Trial, float], best: Trial, pass_: Pass) -> TunedChoice:
    by_rank = {trial.rank: us for trial, us in times.items()}
    problem = best.case.get_problem(pass_)
    return TunedChoice(problem, pass_, best.name, times[best], by_rank.get(1), by_rank.get(0))
