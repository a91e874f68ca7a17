"""Reading layers files, and writing results."""

import pytest
from standin import read_rows

from fastconv.bench.entries import BenchEntry, group_by_case
from fastconv.bench.layers import CLASSES, COLUMNS, DEFAULT_LAYERS, LayerSpec, read_layers
from fastconv.cli.results import Results

HEADER = ",".join(COLUMNS)
ROW = "net,2,3,8,6,5,16,3,1,1,1,1,0,1,1,2,1,0"
LAYER = LayerSpec(
    model="net",
    batch=2,
    count=3,
    c_in=8,
    h=6,
    w=5,
    c_out=16,
    k_h=3,
    k_w=1,
    pad_h=1,
    groups=2,
    bias=1,
)


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "layers.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_layers(path)

    return read


def test_the_default_layers_are_measured_once_and_classes_take_turns():
    layers, errors = read_layers()
    assert (len(layers), len({layer.model for layer in layers}), errors) == (216, 12, [])
    groups = list(group_by_case(map(BenchEntry, layers)).values())
    assert sum(map(len, groups)) == 216 > len(groups)
    assert tuple(same[0].layer.kind for same in groups[: len(CLASSES)]) == CLASSES


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER}\n{ROW}",
        f"\ufeff{HEADER}\r\n\r\n{ROW}\r\n,,,,\r\n",
        f"{HEADER}\r{ROW}\r",
        f"# My layers\n{HEADER.upper()}\n# The first\n{ROW}\n{HEADER}\n",
        f"{HEADER}\n{ROW}\n".replace(",", ";"),
        f"{HEADER}\n{ROW}\n".replace(",", "\t"),
        f"{HEADER}\n{ROW}\n".replace(",", " , "),
        f'{HEADER},note\n{ROW},"a, b"\n',
        f"{HEADER}\n{ROW[:-3]}TRUE,false\n".replace(",16,", ",16.0,"),
        "w,h,c_in,c_out,k_h,k_w,batch,pad_h,groups,bias,count,model\n5,6,8,16,3,1,2,1,2,1,3,net",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, text):
    assert read(text) == ([LAYER], [])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (ROW.replace(",16,", ",x,"), "c_out must be a whole number"),
        (ROW.replace(",16,", ",,"), "c_out must be a whole number"),
        (ROW.replace(",16,", ",1.600,"), "c_out must be a whole number"),
        (ROW.replace(",16,", ",0,"), "c_out must be from 1"),
        (ROW.replace(",16,", ",15,"), "groups (2) must divide"),
        (ROW.replace(",16,3,", ",16,9,"), "no output"),
        (ROW[:-2], "17 values for 18 columns"),
        (ROW + ",7", "19 values for 18 columns"),
        ('"' + ROW, "1 values for 18 columns"),
    ],
)
def test_a_bad_row_is_named_by_line_and_the_rest_are_kept(read, row, cause):
    layers, (error,) = read(f"{HEADER}\n\n{row}\n{ROW}\n")
    assert layers == [LAYER]
    assert "layers.csv, line 3: " in error and cause in error


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header line"),
        (ROW, "no header line"),
        (HEADER, "has no layers"),
        (f"{HEADER.replace('stride_h', 'strid_h')}\n{ROW}", "stride_h .not understood: strid_h"),
        (f"{HEADER},h\n{ROW},1", "more than one column is named h"),
        (f"{HEADER}\n{ROW}".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(read, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content)


def test_results_are_on_disk_as_they_come_and_text_stays_text(tmp_path):
    path = tmp_path / "new" / "out.csv"
    results = Results(path, ["name", "us"])
    results.add({"name": "=SUM(A1)", "us": 1.239})
    assert read_rows(path) == [{"name": "'=SUM(A1)", "us": "1.24"}]
    results.add({"name": 'a,"b"\nc', "us": None})
    assert read_rows(path)[1] == {"name": 'a,"b" c', "us": ""}
    assert Results(path, ["name", "us"], resume=True).find({"name": "=SUM(A1)"})["us"] == "1.24"


def test_resuming_drops_only_an_unfinished_row(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("\ufeffname,us\r\na,1\r\n\r\nb")
    Results(path, ["name", "us"], resume=True).add({"name": "c", "us": 3})
    assert [row["name"] for row in read_rows(path)] == ["a", "c"]


def test_old_results_stay_until_there_are_new_ones_and_other_files_for_good(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("name,us\na,1\n")
    results = Results(path, ["name", "us"])
    with pytest.raises(ValueError, match="holds something other"):
        Results(path, ["model", "us"])
    assert path.read_text() == "name,us\na,1\n"
    results.add({"name": "b", "us": 2})
    assert path.read_text() == "name,us\nb,2\n"


def test_depth_columns_make_a_layer_3d(tmp_path):
    rows = ["1,2,6,5,4,3,3,7,2,2", "1,2,6,5,4,3,3,,,", "1,2,6,5,4,3,3,7,,"]
    path = tmp_path / "layers.csv"
    path.write_text("\n".join(["batch,c_in,h,w,c_out,k_h,k_w,d,k_d,stride_d", *rows]))
    layers, (error,) = read_layers(path)
    assert list(map(str, layers)) == ["1x2x7x6x5->4 k2x3x3 s2x1x1", "1x2x6x5->4 k3"]
    assert BenchEntry(layers[0]).case.problem.output.shape == (1, 4, 3, 4, 3)
    assert "line 4" in error and "needs both d and k_d" in error


@pytest.mark.parametrize(("name", "count"), [("signals.csv", 53), ("volumes.csv", 12)])
def test_the_packaged_layers_files_are_valid(name, count):
    layers, errors = read_layers(DEFAULT_LAYERS.with_name(name))
    assert (len(layers), errors) == (count, [])
