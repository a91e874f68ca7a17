"""From timing records to a GPU model's data: the fastest configurations, and fitted constants."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..grouping import group_by
from ..planning import cost
from ..planning.measured import MeasuredData
from .records import TimingRecord

#: Timings of different ways to do the same work.
Comparison = Sequence[TimingRecord]
Constants = Mapping[str, float]

#: A candidate must beat a better-ranked one by more than the noise of a timing.
NOISE_MARGIN = 0.98
#: An L1 penalty, which keeps at its default each constant that the timings say little about.
_REGULARIZATION = 1e-3
_SOFTMAX_SCALE = 10
_FOLD_COUNT = 4
#: With fewer comparisons, cross-validation cannot tell a better model from chance.
_MIN_COMPARISONS = 20


class FitResult(NamedTuple):
    data: MeasuredData
    #: Passes whose fastest configuration is not the default that was timed.
    changed_count: int
    #: `compute_regret` of the default constants, and of fitted ones on held-out comparisons.
    regrets: tuple[float, float] | None


def fit_records(records: Iterable[TimingRecord], iterations: int = 250) -> FitResult:
    """The fitted constants are kept only if they rank held-out comparisons better."""
    comparisons = group_comparable(records)
    winners = {each[0].key: _find_winner(each) for each in comparisons}
    countable = [each for each in comparisons if all(record.launches for record in each)]
    constants: Constants = {}
    regrets = None
    if len(countable) >= _MIN_COMPARISONS:
        folds = [countable[first::_FOLD_COUNT] for first in range(_FOLD_COUNT)]
        held_out_regrets = list(map(compute_regret, folds, fit_each_fold(folds, iterations)))
        regrets = (
            statistics.geometric_mean(compute_regret(f, cost.DEFAULT_CONSTANTS) for f in folds),
            statistics.geometric_mean(held_out_regrets),
        )
        fitted = fit_constants(countable, iterations)
        if regrets[1] < regrets[0] and all(map(math.isfinite, fitted.values())):
            constants = {name: float(f"{value:.3g}") for name, value in fitted.items()}
    data = MeasuredData({key: winner.config for key, winner in winners.items()}, constants)
    changed_count = sum(winner.rank != 1 for winner in winners.values())
    return FitResult(data, changed_count, regrets)


def keep_latest(records: Iterable[TimingRecord]) -> list[TimingRecord]:
    """The last timing of each candidate, in a fixed order."""
    latest = {record[:4]: record for record in records}
    return [latest[key] for key in sorted(latest)]


def group_comparable(records: Iterable[TimingRecord]) -> list[Comparison]:
    """The groups that hold the planner's default and at least one other candidate."""
    groups = group_by(keep_latest(records), lambda record: (record.key, record.scope))
    return [g for g in groups.values() if len(g) > 1 and any(record.rank == 1 for record in g)]


def _find_winner(comparison: Comparison) -> TimingRecord:
    return min(comparison, key=lambda r: r.time_us * (NOISE_MARGIN if r.rank == 1 else 1))


def predict_us(record: TimingRecord, constants: Constants) -> float:
    return sum(
        cost.Work(queue, waves, counts, constants).estimate_us(bytes_moved)
        for bytes_moved, queue, waves, counts in record.launches
    )


def compute_regret(comparisons: Iterable[Comparison], constants: Constants) -> float:
    """The time of the model's first choice over the fastest time, as a geometric mean."""
    return statistics.geometric_mean(
        min(each, key=lambda record: predict_us(record, constants)).time_us
        / min(record.time_us for record in each)
        for each in comparisons
    )


def fit_each_fold(folds: Sequence[Sequence[Comparison]], iterations: int = 250) -> list[Constants]:
    """For each fold, the constants that fit all other folds."""
    return [
        fit_constants([each for other in folds if other is not fold for each in other], iterations)
        for fold in folds
    ]


@torch.enable_grad()
def fit_constants(comparisons: Sequence[Comparison], iterations: int = 250) -> Constants:
    """Gradient descent on log times. Fast candidates weigh most, and order more than scale."""

    def make_column(values: Iterable[Any]) -> Any:
        return torch.tensor(list(values), dtype=torch.float64)

    def sum_by(values: Tensor, index: Tensor) -> Tensor:
        return values.new_zeros(int(index.max()) + 1).index_add(0, index, values)

    records = [record for each in comparisons for record in each]
    launches = [launch for record in records for launch in record.launches]
    record_index = torch.tensor([i for i, record in enumerate(records) for _ in record.launches])
    group_index = torch.tensor([i for i, each in enumerate(comparisons) for _ in each])
    bytes_moved, queue, waves = (make_column(each[i] for each in launches) for i in range(3))
    defaults = cost.DEFAULT_CONSTANTS
    # A count of exactly zero would make the gradient of the p-norm NaN.
    counts = {
        name: make_column(launch.counts.get(name) or 1e-9 for launch in launches)
        for name in defaults
        if name not in cost.GLOBAL_PARAMETERS
    }
    times = make_column(record.time_us for record in records)
    fastest = make_column(min(record.time_us for record in each) for each in comparisons)
    log_regrets = (times / fastest[group_index]).log()
    weights = (-2 * log_regrets).exp()

    log_factors = torch.zeros(len(defaults), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([log_factors], lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)
    for _ in range(iterations):
        values = make_column(defaults.values()) * log_factors.exp()
        work = cost.Work(queue, waves, counts, dict(zip(defaults, values, strict=True)))
        launch_times: Any = work.estimate_us(bytes_moved)
        errors = (sum_by(launch_times, record_index) / times).log()
        mean_errors = sum_by(weights * errors, group_index) / sum_by(weights, group_index)
        offsets = mean_errors[group_index]
        loss = (weights * (3 * (errors - offsets).abs() + offsets.abs())).sum() / weights.sum()
        # The expected log regret, if each candidate is chosen by a softmax of its prediction.
        odds = (-_SOFTMAX_SCALE * (errors - offsets + log_regrets)).clamp(max=50).exp()
        regret = (sum_by(odds * log_regrets, group_index) / sum_by(odds, group_index)).mean()
        optimizer.zero_grad()
        (loss + 3 * regret + _REGULARIZATION * log_factors.abs().sum()).backward()
        optimizer.step()
        schedule.step()
        # The exponent of a p-norm must be at least 1, and a large one overflows.
        limit = math.log(defaults["sharpness"])
        log_factors.detach()[list(defaults).index("sharpness")].clamp_(-limit, limit)
    factors = map(math.exp, log_factors.tolist())
    return {name: defaults[name] * factor for name, factor in zip(defaults, factors, strict=True)}
