"""Verify and time the planner's best candidates for each pass, beside PyTorch."""

from __future__ import annotations

import argparse
import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean

from ..bench.entries import BenchEntry, group_by_case
from ..bench.layers import COLUMNS, DEPTH_COLUMNS
from ..grouping import group_by
from ..planning import backward
from ..planning.device import DeviceProperties
from ..problem import PASSES
from ..tables import Cell
from ..tuning import records
from ..tuning.trials import Trial, make_backward_trials, make_trials, run_trials
from ..tuning.workers import Failure
from . import options
from .output import format_speedup, print_table
from .session import Session

_COLUMNS = (
    *(*COLUMNS, "gpu", "torch", "triton", "layout", "dtype", "pass", "rank", "algorithm"),
    *("config", "family", "torch_us", "fastconv_us", "floor_us", "error"),
)
#: "backward" is the kernels for both gradients, where there are any, against one for each.
_PASSES = (*PASSES, "backward")


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_layers(parser, _PASSES, "all", "nchw")
    help = "candidates of each pass (default: 4)"
    parser.add_argument("--top", type=options.parse_positive_int, default=4, help=help)
    parser.add_argument("--no-torch", action="store_true", help="skip cuDNN's slow search")
    help = "the log for `fastconv fit` to append to (default: in fastconv's cache directory)"
    parser.add_argument("--timings", type=Path, metavar="FILE.jsonl", help=help)
    options.add_results(parser)
    options.add_limits(parser)


def run(args: argparse.Namespace, session: Session) -> None:
    entries, gpu = options.list_entries(args, session, _PASSES), session.require_gpu()
    results = session.open_results(_COLUMNS, ("fastconv", "epilogue", *DEPTH_COLUMNS))
    log_path = args.timings or records.get_default_path()
    records.append_records(log_path, [])  # Fail now, and not after the first timing.

    trials = _list_trials(entries, args.top, gpu)
    times: dict[BenchEntry, dict[int, float]] = collections.defaultdict(dict)  # By rank.
    finished = set()
    for trial, entry in trials.items():
        if row := results.find({**entry.cells, "config": trial.name}):
            finished.add(trial)
            session.failure_count += bool(row["error"])
            cells_by_rank = {0: row["torch_us"], trial.rank: row["fastconv_us"]}
            times[entry] |= {rank: float(cell) for rank, cell in cells_by_rank.items() if cell}
    open_entries = {entry for t, entry in trials.items() if t.config and t not in finished}
    for trial, entry in trials.items():
        if not trial.config and (args.no_torch or 0 in times[entry] or entry not in open_entries):
            finished.add(trial)

    pending = [trial for trial in trials if trial not in finished]
    outcomes = run_trials(session.schedule, pending, log_path, benchmark=True)
    for trial, outcome in session.iter_outcomes(
        outcomes, pending, lambda trial: [f"{trials[trial]} {trial.name}"]
    ):
        entry = trials[trial]
        if not isinstance(outcome, Failure):
            times[entry][trial.rank] = outcome.time_us
        if config := trial.config:
            cells = {
                "rank": trial.rank,
                "algorithm": config.algorithm,
                "config": config.name,
                "family": "apart" if config is backward.SEPARATE else config.family,
                "torch_us": times[entry].get(0),
                "fastconv_us": times[entry].get(trial.rank),
                "floor_us": trial.case.roofline_us,
                "error": outcome.reason if isinstance(outcome, Failure) else "",
            }
            results.add({**entry.cells, **cells})
    _print_summary({entry: by_rank for entry, by_rank in times.items() if 1 in by_rank})


def _list_trials(
    entries: Sequence[BenchEntry], count: int, gpu: DeviceProperties
) -> dict[Trial, BenchEntry]:
    """The trials of the distinct entries, breadth first."""
    trials: dict[Trial, BenchEntry] = {}
    for case, (entry, *_) in group_by_case(entries).items():
        if entry.pass_ in ("input_grad", "backward") and entry.layer.reads_images:
            continue
        if entry.pass_ != "backward":
            trials |= dict.fromkeys(make_trials([case], count, gpu), entry)
        elif len(backward_trials := make_backward_trials(case, count, gpu)) > 1:
            trials |= dict.fromkeys(backward_trials, entry)
    return dict(sorted(trials.items(), key=lambda item: max(item[0].rank, 1)))


def _print_summary(times: Mapping[BenchEntry, Mapping[int, float]]) -> None:
    table = []
    for names, entries in group_by(times, lambda entry: (entry.variant, entry.layer.kind)).items():
        own_times = [[us for rank, us in times[entry].items() if rank] for entry in entries]
        first_us = geometric_mean(times[entry][1] for entry in entries)
        best_us = geometric_mean(map(min, own_times))
        cells: list[Cell] = [*names, str(len(entries)), str(sum(map(len, own_times)))]
        cells.append(f"{first_us / best_us:.2f}x")
        if all(0 in times[entry] for entry in entries):
            torch_us = geometric_mean(times[entry][0] for entry in entries)
            cells += format_speedup(torch_us / first_us), format_speedup(torch_us / best_us)
        table.append(cells)
    headers = ["", "class", "layers", "candidates", "best over first"]
    headers += ["first over PyTorch", "best over PyTorch"]
    print_table("Speed-ups, as geometric means", headers, table, text_columns=2)
