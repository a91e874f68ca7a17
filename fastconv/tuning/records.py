"""The log of every timing that `tune` and `sweep` take, in JSON lines, for `fastconv fit`."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from ..planning.plan import KernelLaunch
from ..runtime import store


class LaunchCounts(NamedTuple):
    """The cost model's inputs for one launch. With them, a fit needs neither planner nor GPU."""

    bytes_moved: int
    queue: int
    waves: int
    counts: Mapping[str, float]

    @classmethod
    def from_launch(cls, launch: KernelLaunch) -> LaunchCounts:
        queue, waves, counts, *_ = launch.work()
        return cls(launch.bytes_moved, queue, waves, dict(counts))


class TimingRecord(NamedTuple):
    gpu: str
    #: The problem and pass, as `keys.format_key` gives them.
    key: str
    #: What else was included in the time. Records are comparable if this and `key` are equal.
    scope: str
    config: str
    #: The planner's default has rank 1.
    rank: int
    time_us: float
    launches: tuple[LaunchCounts, ...] = ()


def get_default_path() -> Path:
    return store.get_directory() / "timings.jsonl"


def append_records(path: Path, records: Iterable[TimingRecord]) -> None:
    """Any number of processes may append at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(store.get_lock_path("timings")), path.open("a", encoding="utf-8") as file:
        file.write(format_records(records))


def format_records(records: Iterable[TimingRecord]) -> str:
    return "".join(json.dumps(r._asdict(), separators=(",", ":")) + "\n" for r in records)


def read_records(path: Path) -> tuple[list[TimingRecord], list[str]]:
    """The file's records, and an error message for each line that is not one."""
    records, line_errors = [], []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            records += [_parse_record(line)] if line.strip() else []
        except (TypeError, ValueError) as error:
            line_errors.append(f"{path}, line {number}: not a timing record ({error})")
    return records, line_errors


def _parse_record(line: bytes) -> TimingRecord:
    record = TimingRecord(**json.loads(line))
    if not all(isinstance(text, str) for text in record[:4]) or not isinstance(record.rank, int):
        raise TypeError("gpu, key, scope and config must be strings, and rank an integer")
    if not 0 < record.time_us < math.inf:
        raise ValueError(f"time_us must be above 0, not {record.time_us}")
    launches = tuple(
        LaunchCounts(
            int(size), int(queue), int(waves), {n: float(v) for n, v in dict(counts).items()}
        )
        for size, queue, waves, counts in record.launches
    )
    return record._replace(launches=launches)
