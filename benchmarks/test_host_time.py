"""The limits on the host's time, as `host_time.py` measures it. Needs no GPU."""

import csv
from pathlib import Path

import pytest
from parity import run_python


@pytest.mark.parametrize(
    ("part", "max_ratio"), [("call", 2.5), ("graph", 1.3), ("step", 0.6), ("size", 6)]
)
def test_host_time(part, max_ratio):
    table = run_python(Path(__file__).with_name("host_time.py"), part)
    print(table)
    rows = list(csv.DictReader(table.splitlines()))
    assert rows and not [row for row in rows if float(row["ratio"]) > max_ratio]
