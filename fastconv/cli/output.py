"""Console output of the commands."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence

from tqdm import tqdm

from ..tables import Cell, StatusCell, Table, escape_control_characters


def print_message(text: str) -> None:
    tqdm.write("\n".join(map(escape_control_characters, text.split("\n"))), sys.stdout)
    sys.stdout.flush()


def print_table(
    title: str, headers: Sequence[str], rows: Iterable[Sequence[Cell]], text_columns: int = 1
) -> None:
    """Print a table whose first `text_columns` columns are text, and whose others are numbers."""
    table = Table(headers, list(rows), range(text_columns, len(headers)))
    if table.rows:
        print_message(f"\n{title}")
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        tqdm.write(table.format_text(colour), sys.stdout)


def format_speedup(ratio: float) -> Cell:
    return StatusCell("SLOWER " * (ratio < 1) + f"{ratio:.2f}x", ratio >= 1)


def format_microseconds(value: float | str) -> str:
    return f"{float(value):,.1f}"
