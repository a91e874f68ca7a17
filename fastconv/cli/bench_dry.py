"""`fastconv bench --dry-run`: each layer's plan and compiled code, with no GPU."""

from __future__ import annotations

import argparse
import functools

from ..bench.entries import BenchEntry, group_by_case
from ..bench.kernel_checks import Inspection, inspect_case
from ..bench.layers import COLUMNS, DEPTH_COLUMNS
from ..grouping import group_by
from ..tables import Cell, StatusCell
from . import options
from .output import print_message, print_table
from .session import Session

#: Columns of the file, with their headers in the table.
_METRICS = {
    "plan": "plan",
    "launches": "launches",
    "traffic": "bytes / least",
    "workspace_mb": "workspace MB",
    "waves": "waves",
    "registers": "registers",
    "spill_bytes": "spilled",
}
_COLUMNS = (*COLUMNS, "layout", "dtype", "pass", "capability", *_METRICS, "loop", "violations")
_ADDED = ("torch", "triton", "fastconv", "warnings", "epilogue", *DEPTH_COLUMNS)


def run(args: argparse.Namespace, session: Session) -> None:
    pending = group_by_case(options.list_entries(args, session, ["train"]))
    results = session.open_results(_COLUMNS, _ADDED)
    inspections: dict[BenchEntry, Inspection] = {}
    outcomes = session.schedule.map_without_gpu(
        functools.partial(inspect_case, args.dry_run), pending
    )
    for case, inspection in session.iter_successes(outcomes, pending, pending.get):
        for entry in pending[case]:
            inspections[entry] = inspection
            results.add({**entry.cells, "capability": args.dry_run, **_format_cells(inspection)})

    # The worst rows come last, where they stay in view.
    ranked = sorted(inspections, key=lambda entry: inspections[entry].severity)
    for variant, entries in group_by(ranked, lambda entry: entry.variant).items():
        title = f"{variant}, compiled for sm_{args.dry_run}. Nothing ran, and nothing was timed."
        headers = ["model", "layer", *_METRICS.values(), "SASS checks"]
        print_table(title, headers, [_format_row(e, inspections[e]) for e in entries], 3)
    for entry in ranked:
        if warnings := inspections[entry].warnings:
            print_message(f"Warning: {entry}: {'; '.join(warnings)}")
        if faults := inspections[entry].faults:
            session.report_failure(f"FAILED {entry}: {'; '.join(faults)}")
    passed_count = sum(not inspection.faults for inspection in inspections.values())
    print_message(f"{passed_count} of {len(inspections)} layers neither spill nor race.")


def _format_cells(inspection: Inspection) -> dict[str, str]:
    main = [kernel for kernel in inspection.kernels if kernel.convolves]
    return {
        "plan": " | ".join(inspection.configs),
        "launches": "+".join(map(str, inspection.launch_counts.values())),
        "traffic": f"{inspection.traffic:.2f}",
        "workspace_mb": f"{inspection.workspace_bytes / 2**20:.0f}",
        "waves": " ".join(f"{kernel.waves:.1f}" for kernel in main),
        "registers": " ".join(str(kernel.code.registers) for kernel in main),
        "spill_bytes": str(sum(kernel.code.spill_bytes for kernel in inspection.kernels)),
        "loop": " ".join(f"{k.code.per_tensor_cycle or k.per_output or 0:.2f}" for k in main),
        "violations": "; ".join(inspection.faults),
        "warnings": "; ".join(inspection.warnings),
    }


def _format_row(entry: BenchEntry, inspection: Inspection) -> list[Cell]:
    cells = _format_cells(inspection)
    status = StatusCell("FAILED" if inspection.faults else "passed", not inspection.faults)
    return [entry.layer.model, str(entry.layer), *(cells[name] for name in _METRICS), status]
