"""Turn the timings of `tune` and `sweep` into the planner's data for that GPU model."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from ..grouping import group_by
from ..planning import measured
from ..tuning import fitting, records
from ..tuning.records import TimingRecord
from .output import print_message
from .session import Session


def configure(parser: argparse.ArgumentParser) -> None:
    help = "logs of timings (default: the one in fastconv's cache directory)"
    parser.add_argument("files", type=Path, nargs="*", metavar="FILE.jsonl", help=help)
    help = "where to write (default: this package's planning/measured)"
    parser.add_argument("--out", type=Path, metavar="DIRECTORY", help=help)


def run(args: argparse.Namespace, session: Session) -> None:
    if not args.files and not records.get_default_path().exists():
        raise ValueError(f"{records.get_default_path()} does not exist: run tune or sweep first")
    new_records: list[TimingRecord] = []
    for path in args.files or [records.get_default_path()]:
        file_records, line_errors = records.read_records(path)
        if not file_records:
            raise ValueError(f"{path} has no timing records; `sweep --timings` writes them")
        for line_error in line_errors:
            session.report_failure(f"Skipped {line_error}")
        new_records += file_records
    for gpu, gpu_records in group_by(new_records, lambda record: record.gpu).items():
        _update_data(gpu, gpu_records, measured.get_path(gpu, args.out or measured.DIRECTORY))


def _update_data(gpu: str, new_records: Sequence[TimingRecord], data_path: Path) -> None:
    """The records are kept beside the data, so that a later run adds to them."""
    records_path = data_path.with_suffix(".jsonl")
    old_records = records.read_records(records_path)[0] if records_path.exists() else []
    all_records = fitting.keep_latest([*old_records, *new_records])
    result = fitting.fit_records(all_records)
    data_path.parent.mkdir(parents=True, exist_ok=True)
    records_path.write_text(records.format_records(all_records), encoding="utf-8")
    data_path.write_text(json.dumps(result.data._asdict(), indent=1) + "\n", encoding="utf-8")
    print_message(
        f"{gpu}: {len(all_records)} timings decide {len(result.data.choices)} passes, of which "
        f"{result.changed_count} are faster than in the default that was timed."
    )
    if result.regrets is None:
        print_message("They are too few to fit the cost model, which keeps its constants.")
    else:
        print_message(
            f"The cost model's first choice takes {result.regrets[0]:.3f} times the fastest time, "
            f"and after the fit {result.regrets[1]:.3f} on held-out layers, so it "
            f"{'takes the fitted' if result.data.constants else 'keeps its'} constants."
        )
    print_message(f"Commit {data_path} and {records_path.name}.")
