from fastconv.tables import StatusCell, Table

TABLE = Table(
    ["name", "n"], [["<b>\x1b\n", StatusCell("1", False)], ["short"]], {1}, ["all", "100"]
)


def test_text_is_aligned_and_holds_no_control_character():
    assert TABLE.format_text().splitlines() == [
        "name         n",
        "--------------",
        "<b>\\x1b\\n    1",
        "short",
        "--------------",
        "all        100",
    ]


def test_colour_takes_no_room():
    assert TABLE.format_text(colour=True) == TABLE.format_text().replace(
        " 1\n", " \x1b[31m1\x1b[0m\n"
    )


def test_html_escapes_its_cells():
    assert (
        ">&lt;b&gt;\\x1b\\n</td>" in TABLE.format_html() and TABLE.format_html().count("<tr>") == 4
    )


def test_a_table_needs_no_head_and_no_rows():
    assert [Table((), rows).format_text() for rows in ([], [["a", "b"]])] == ["", "a  b"]
