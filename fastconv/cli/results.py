"""CSV files of results, written row by row so that an interrupted run loses nothing."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..bench.layers import read_text

Row = dict[str, str]


class Results:
    """A run's rows, kept in `path` if there is one. With `resume`, the file's rows are kept too.

    The columns `added` come last. A file from an earlier version may lack them. Each row has the
    cells `common`. Values that have no column are ignored.
    """

    def __init__(
        self,
        path: Path | None,
        columns: Sequence[str],
        resume: bool = False,
        added: Sequence[str] = (),
        common: Mapping[str, object] = {},
    ) -> None:
        self.path, self.columns, self._common = path, [*columns, *added], common
        self.rows: list[Row] = []
        self._started = False
        self._indexes: dict[tuple[str, ...], dict[tuple[str, ...], Row]] = {}
        if path is None:
            if resume:
                raise ValueError("--resume needs --out")
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()  # Fail now, and not after the first measurement.
        # A pipe or a terminal, such as /dev/stdout, has nothing to read.
        reader = csv.DictReader(io.StringIO(read_text(path).lstrip() if path.is_file() else ""))
        if reader.fieldnames and not set(columns) <= set(reader.fieldnames) <= set(self.columns):
            raise ValueError(f"{path} holds something other than these results; name another file")
        if resume:
            # A row that a killed run left unfinished is measured again.
            complete_rows = (row for row in reader if None not in (*row, *row.values()))
            self.rows = [dict.fromkeys(self.columns, "") | row for row in complete_rows]

    def add(self, values: Mapping[str, object]) -> None:
        self.rows.append(dict.fromkeys(self.columns, "") | self._format_cells(values))
        self._indexes.clear()
        if self.path is None:
            return
        with self.path.open("a" if self._started else "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self.columns, lineterminator="\n")
            if not self._started:
                writer.writeheader()
            writer.writerows(self.rows[-1:] if self._started else self.rows)
        self._started = True

    def find(self, values: Mapping[str, object]) -> Row | None:
        """The last row that has these values."""
        cells = self._format_cells(values)
        if (names := tuple(cells)) not in self._indexes:
            self._indexes[names] = {tuple(row[name] for name in names): row for row in self.rows}
        return self._indexes[names].get(tuple(cells.values()))

    def _format_cells(self, values: Mapping[str, object]) -> Row:
        values = {**self._common, **values}
        return {name: _format_cell(values[name]) for name in self.columns if name in values}


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2f}" if value >= 1 else f"{value:.3g}"
    text = "" if value is None else " ".join(str(value).split())
    # A spreadsheet would run such a cell as a formula.
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
