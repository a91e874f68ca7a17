"""The one renderer of tables, as text and as HTML. Cells are shown as written, never as markup."""

from __future__ import annotations

import html
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple


class StatusCell(NamedTuple):
    """A cell that a terminal shows in green if `is_success`, and otherwise in red."""

    text: str
    is_success: bool


Cell = str | StatusCell
Row = Sequence[Cell]


class Table(NamedTuple):
    #: Empty for a table without a header row.
    headers: Sequence[str]
    #: Short rows are padded with empty cells.
    rows: Sequence[Row]
    #: The indexes of the columns that are aligned to the right.
    numeric_columns: Collection[int] = ()
    #: A footer row, below a horizontal rule.
    total: Row = ()

    def format_text(self, colour: bool = False) -> str:
        """Lines are never wrapped or cut, so that no number loses a digit."""
        sections = self._get_sections()
        columns = zip(*(row for section in sections.values() for row in section), strict=True)
        widths = [max(len(_get_cell_text(cell)) for cell in column) for column in columns]

        def pad_cell(index: int, cell: Cell) -> str:
            text, gap = _get_cell_text(cell), " " * (widths[index] - len(_get_cell_text(cell)))
            if colour and isinstance(cell, StatusCell):
                text = f"\x1b[{32 if cell.is_success else 31}m{text}\x1b[0m"
            return gap + text if index in self.numeric_columns else text + gap

        def format_row(row: Row) -> str:
            return "  ".join(pad_cell(*each) for each in enumerate(row)).rstrip()

        rule = "-" * (sum(widths) + 2 * (len(widths) - 1))
        return f"\n{rule}\n".join("\n".join(map(format_row, rows)) for rows in sections.values())

    def format_html(self) -> str:
        def format_cell(tag: str, index: int, cell: Cell) -> str:
            side = "right" if index in self.numeric_columns else "left"
            text = html.escape(_get_cell_text(cell))
            return f'<{tag} style="text-align:{side};white-space:nowrap">{text}</{tag}>'

        sections = []
        for name, rows in self._get_sections().items():
            tag = "td" if name == "tbody" else "th"
            lines = ("".join(format_cell(tag, *each) for each in enumerate(row)) for row in rows)
            sections.append(f"<{name}><tr>{'</tr><tr>'.join(lines)}</tr></{name}>")
        return f"<table>{''.join(sections)}</table>"

    def _get_sections(self) -> dict[str, list[Row]]:
        """The non-empty sections by HTML tag, with all rows padded to one length."""
        sections = {"thead": [self.headers], "tbody": self.rows, "tfoot": [self.total]}
        length = max(map(len, (self.headers, *self.rows, self.total)))
        return {
            name: [[*row, *[""] * (length - len(row))] for row in rows]
            for name, rows in sections.items()
            if any(rows)
        }


def format_shape(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))


def escape_control_characters(text: str) -> str:
    """Replace control characters with escape sequences, so that a terminal prints them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _get_cell_text(cell: Cell) -> str:
    return escape_control_characters(cell.text if isinstance(cell, StatusCell) else cell)
