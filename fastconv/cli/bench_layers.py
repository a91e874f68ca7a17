"""`fastconv bench` on layers: each layout, and each side's better layout against the other's."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections.abc import Collection, Mapping
from statistics import geometric_mean

from ..bench import chart
from ..bench.compare import compare_layer
from ..bench.entries import BenchEntry, group_by_case
from ..bench.layers import CLASSES, COLUMNS, DEPTH_COLUMNS, LAYOUTS
from ..grouping import group_by
from ..tables import Cell
from . import options
from .output import format_microseconds, format_speedup, print_table
from .results import Row
from .session import Session

_COLUMNS = (
    *(*COLUMNS, "gpu", "torch", "triton", "layout", "dtype", "pass"),
    *("algorithm", "torch_us", "fastconv_us", "floor_us"),
)
_ADDED = ("fastconv", "input_grad", "torch_eager_us", "fastconv_eager_us", "torch_kernels")
#: The columns of the baseline's time and of ours, by the header of their ratio.
_SPEEDUPS = {
    "speed-up": ("torch_us", "fastconv_us"),
    "no graph": ("torch_eager_us", "fastconv_eager_us"),
    "vs compile": ("compile_us", "fastconv_us"),
}
#: Characters of a kernel's name that the table shows. The file has all names in full.
_NAME_WIDTH = 60


def run(args: argparse.Namespace, session: Session) -> None:
    entries = options.list_entries(args, session, ["train"], list(LAYOUTS))
    gpu, schedule = session.require_gpu(), session.schedule
    results = session.open_results(
        _COLUMNS + ("compile_us",) * args.compile, _ADDED + DEPTH_COLUMNS
    )

    def get_key_cells(entry: BenchEntry) -> dict[str, object]:
        algorithms = sorted({config.algorithm for config in entry.case.get_configs(gpu)})
        return {**entry.cells, "algorithm": "+".join(algorithms)}

    pending = group_by_case(entry for entry in entries if not results.find(get_key_cells(entry)))
    schedule.timeout_seconds *= 10 if args.compile else 1
    outcomes = schedule.run(
        functools.partial(compare_layer, schedule.device, args.compile),
        pending,
        get_kind=lambda case: tuple(config.family for config in case.get_configs(gpu)),
        quiet_batch=8 * args.jobs,
    )
    for case, cells in session.iter_successes(outcomes, pending, pending.get):
        for entry in pending[case]:
            results.add({**get_key_cells(entry), **cells})

    rows = {entry: row for entry in entries if (row := results.find(get_key_cells(entry)))}
    by_layer = group_by(rows, lambda entry: dataclasses.replace(entry, layout="better layout"))
    for best_entry, layer_entries in by_layer.items():
        if len(layer_entries) > 1:
            rows[best_entry] = _merge_best_times([rows[entry] for entry in layer_entries])
    extra_speedups = ["no graph", *["vs compile"] * args.compile]
    for title, group in group_by(rows, lambda entry: f"{entry.dtype} {entry.pass_}").items():
        _print_layers(title, {entry: rows[entry] for entry in group}, extra_speedups)
    for variant, group in group_by(rows, lambda entry: entry.variant).items():
        if len(group) > 1:
            _print_means(variant, {entry: rows[entry] for entry in group}, extra_speedups)
    if args.chart and rows:
        chart.draw_speedups({e: _get_speedup(row) for e, row in rows.items()}, gpu.name, args.chart)


def _get_speedup(row: Row, name: str = "speed-up") -> float:
    baseline_us, fastconv_us = (float(row[column]) for column in _SPEEDUPS[name])
    return baseline_us / fastconv_us


def _merge_best_times(rows: Collection[Row]) -> Row:
    """The row of PyTorch's better layout, with the minimum of each time over all `rows`."""
    best = min(rows, key=lambda row: float(row["torch_us"]))
    return best | {c: min((r[c] for r in rows), key=float) for c in best if c.endswith("_us")}


def _print_layers(title: str, rows: Mapping[BenchEntry, Row], extra_speedups: list[str]) -> None:
    layouts = list(dict.fromkeys(entry.layout for entry in rows))
    headers = ["model", "layer", "roofline"]
    for layout in layouts:
        headers += [f"{layout}: PyTorch", "fastconv", "speed-up"]
    table = []
    for entries in group_by(rows, lambda entry: entry.layer).values():
        layer, last_row = entries[0].layer, rows[entries[-1]]
        cells: list[Cell] = [layer.model, str(layer), format_microseconds(last_row["floor_us"])]
        for row in map({entry.layout: rows[entry] for entry in entries}.get, layouts):
            if row:
                cells += map(format_microseconds, (row["torch_us"], row["fastconv_us"]))
            cells += [format_speedup(_get_speedup(row))] if row else [""] * 3
        cells += (format_speedup(_get_speedup(last_row, name)) for name in extra_speedups)
        table.append([*cells, last_row["torch_kernels"].partition(" | ")[0][:_NAME_WIDTH]])
    headers += [*extra_speedups, "PyTorch's longest kernel"]
    print_table(f"{title}: microseconds for one call in a CUDA graph", headers, table, 2)


def _print_means(variant: str, rows: Mapping[BenchEntry, Row], extra_speedups: list[str]) -> None:
    groups = {kind: [e for e in rows if e.layer.kind == kind] for kind in CLASSES}
    groups["larger than 1x1"] = [e for e in rows if e.layer.kind != "1x1"]
    groups["all"] = list(rows)
    groups |= group_by(rows, lambda entry: f"model {entry.layer.model}")
    table = []
    for group_name, entries in groups.items():
        if not entries:
            continue
        speedups = [_get_speedup(rows[entry]) for entry in entries]
        torch_us = sum(e.layer.count * float(rows[e]["torch_us"]) for e in entries)
        fastconv_us = sum(e.layer.count * float(rows[e]["fastconv_us"]) for e in entries)
        ratios = [geometric_mean(speedups), min(speedups), max(speedups), torch_us / fastconv_us]
        for name in extra_speedups:
            ratios.append(geometric_mean(_get_speedup(rows[entry], name) for entry in entries))
        counts = len(speedups), sum(speedup < 1 for speedup in speedups)
        table.append([group_name, *map(str, counts), *map(format_speedup, ratios)])
    headers = ["", "layers", "slower", "geometric mean", "worst", "best", "by total time"]
    print_table(f"{variant}: speed-up over PyTorch", headers + extra_speedups, table)
