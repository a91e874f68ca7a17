"""The cost model's error on the committed timings of whole layers, before and after a fit.

python benchmarks/fit_costs.py
"""

import math
import statistics

import timed_plans

from fastconv.planning import cost
from fastconv.tuning import fitting
from fastconv.tuning.records import LaunchCounts, TimingRecord


def read_records():
    """One record for each distinct layer, with the name of its network as the `scope`."""
    records = []
    for timed in timed_plans.read_timed_layers():
        launches = (launch for plan in timed.make_plans(True) for launch in plan.launches)
        counts = tuple(map(LaunchCounts.from_launch, launches))
        layer, time_us = timed.layer, timed.microseconds
        records.append(TimingRecord("H200", str(layer), layer.model, "", 1, time_us, counts))
    return records


def compute_errors(records, constants=cost.DEFAULT_CONSTANTS):
    """For each record, the larger of predicted over measured time and its inverse."""
    return [math.exp(abs(math.log(fitting.predict_us(r, constants) / r.time_us))) for r in records]


def cross_validate(records, iterations=250):
    """Each record's error under a fit that left its network out."""
    models = sorted({record.scope for record in records})
    folds = [[[r] for r in records if r.scope in models[first::4]] for first in range(4)]
    return [
        error
        for fold, constants in zip(folds, fitting.fit_each_fold(folds, iterations), strict=True)
        for error in compute_errors([record for (record,) in fold], constants)
    ]


def format_errors(errors):
    median, ninth_decile = statistics.median(errors), statistics.quantiles(errors, n=10)[-1]
    return f"median {median:.2f}x, nine in ten within {ninth_decile:.2f}x, worst {max(errors):.2f}x"


if __name__ == "__main__":
    records = read_records()
    print(f"Error over {len(records)} layers: {format_errors(compute_errors(records))}")
    print(f"Fitted, on networks left out of the fit: {format_errors(cross_validate(records))}")
