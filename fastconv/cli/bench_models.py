"""`fastconv bench --model`."""

from __future__ import annotations

import argparse
from collections.abc import Mapping

from ..bench.layers import LAYOUTS
from ..bench.parallel_runs import measure_runs
from ..bench.steps import BASELINE_VARIANTS, COMPILE_MODES, FASTCONV_VARIANTS, Run, group_runs
from ..tables import Cell
from . import options
from .output import format_speedup, print_table
from .results import Row
from .session import Session

_COLUMNS = (
    *("model", "batch", "h", "w", "gpu", "torch", "triton", "layout", "dtype", "mode", "variant"),
    *("graph_us", "eager_us", "peak_mb"),
)


def run(args: argparse.Namespace, session: Session) -> None:
    runs = options.list_runs(args, list(LAYOUTS), list(COMPILE_MODES))
    session.require_gpu()
    results = session.open_results(_COLUMNS, ("fastconv", "compile_mode", "error", "torch_error"))
    pending = [run for run in runs if not results.find(run.cells)]
    session.schedule.timeout_seconds *= 30
    outcomes = measure_runs(session.schedule, pending)
    for run, measurement in session.iter_successes(outcomes, pending):
        results.add({**run.cells, **measurement._asdict()})
    for title, rows in group_runs({r: row for r in runs if (row := results.find(r.cells))}):
        _print_runs(title, rows)


def _print_runs(title: str, rows: Mapping[Run, Row]) -> None:
    table = []
    for run, row in rows.items():
        cells: list[Cell] = [run.label, run.layout]
        for column in ("graph_us", "eager_us"):
            cells.append(f"{float(row[column]) / 1000:.2f}")
            for peer in BASELINE_VARIANTS:
                peer_times = [float(rows[r][column]) for r in rows if r.variant == peer]
                compared = peer_times and run.variant in FASTCONV_VARIANTS
                cells.append(
                    format_speedup(min(peer_times) / float(row[column])) if compared else ""
                )
        table.append([*cells, row["peak_mb"], row["error"], row["torch_error"]])
    speedups = ["vs eager", "vs compile"]
    headers = ["", "layout", "graph ms", *speedups, "wall ms", *speedups, "peak MB"]
    print_table(title, [*headers, "error", "eager's error"], table, text_columns=2)
