"""`fastconv bench --model NAME --dry-run`: a step's bytes and launches, counted with no GPU."""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Mapping

from ..bench.steps import BASELINE_VARIANTS, Run, group_runs
from ..bench.traffic import TrafficCount, count_run, sum_counts
from . import options
from .output import print_message, print_table
from .session import Session

_COLUMNS = (
    *("model", "batch", "h", "w", "layout", "dtype", "mode", "variant", "capability"),
    *("torch", "triton", "fastconv", "operator", "bytes_moved", "launches", "bytes_kept"),
)
_HEADERS = ["GB moved", "launches", "GB kept", "exposed"]
#: Operators below this share of both the bytes moved and the bytes kept are shown as one row.
_MIN_SHOWN_FRACTION = 0.003


def run(args: argparse.Namespace, session: Session) -> None:
    runs = options.list_runs(args, ["channels_last"], ["default"])
    results, totals = session.open_results(_COLUMNS, ["bytes_exposed"]), {}
    work = functools.partial(count_run, args.dry_run, compile=True)
    for run, counts in session.iter_successes(session.schedule.map_without_gpu(work, runs), runs):
        totals[run] = sum_counts(counts.values())
        _print_operators(run, counts, totals[run])
        for operator, count in counts.items():
            results.add(
                {**run.cells, "capability": args.dry_run, "operator": operator, **vars(count)}
            )
    for title, group in group_runs(totals):
        _print_totals(title, group)
    print_message(f"\nCounted for sm_{args.dry_run}. Nothing ran, and nothing was timed.")


def _format_cells(count: TrafficCount) -> list[str]:
    kept = f"{count.bytes_kept / 1e9:.3f}" if count.bytes_kept else ""
    exposed = f"{count.bytes_exposed / count.bytes_moved:.0%}" if count.bytes_exposed else ""
    return [f"{count.bytes_moved / 1e9:.3f}", str(count.launches), kept, exposed]


def _print_operators(run: Run, counts: Mapping[str, TrafficCount], total: TrafficCount) -> None:
    shown = {
        name: count
        for name, count in counts.items()
        if count.bytes_moved > _MIN_SHOWN_FRACTION * total.bytes_moved
        or count.bytes_kept > _MIN_SHOWN_FRACTION * total.bytes_kept
    }
    if others := [count for name, count in counts.items() if name not in shown]:
        shown[f"{len(others)} others"] = sum_counts(others)
    rows = [[name, *_format_cells(count)] for name, count in {**shown, "total": total}.items()]
    print_table(str(run), ["operator", *_HEADERS], rows)


def _print_totals(title: str, totals: Mapping[Run, TrafficCount]) -> None:
    headers = ["", "layout", *_HEADERS]
    rows = [[run.variant, run.layout, *_format_cells(count)] for run, count in totals.items()]
    for field, peer in itertools.product(("moved", "kept"), BASELINE_VARIANTS):
        sizes = {run: getattr(count, f"bytes_{field}") for run, count in totals.items()}
        peer_size = min((sizes[run] for run in sizes if run.variant == peer), default=0)
        headers.append(f"{field} / {peer}")
        for row, size in zip(rows, sizes.values(), strict=True):
            row.append(f"{size / peer_size:.0%}" if peer_size else "")
    print_table(f"{title}: one step", headers, rows, text_columns=2)
