"""Tuning keys that stay the same, and files that outlive upgrades."""

import collections
import json
import os

import pytest
import torch

from fastconv.legacy.tuning_keys import format_v1_key
from fastconv.ops.plain_conv import make_conv_problem, make_forward_entry
from fastconv.planning import keys
from fastconv.planning.device import H100
from fastconv.problem import ConvParams, Problem, TensorLayout
from fastconv.runtime import store
from fastconv.stored_names import STORED_NAMES, build_record, get_stored_fields

X, W = torch.empty(1, 8, 4, 6).half(), torch.empty(2, 8, 3, 1).half()
SETTINGS = ConvParams(stride=(1, 2), activation="leaky_relu", negative_slope=0.5)
PROBLEM = make_conv_problem(X, W, SETTINGS, bias=torch.empty(2).half())


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTCONV_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_a_key_is_as_users_have_stored_it():
    assert keys.format_key(PROBLEM, "forward") == (
        "forward channels_last=False dtype=float16 epilogue=["
        "(kind=add operands=[float16(shape=[2] strides=[1])]),"
        "(activation=leaky_relu kind=activation)] "
        "input=(shape=[1,8,4,6] strides=[0,24,6,1]) output=(shape=[1,2,2,3] strides=[0,6,3,1]) "
        "settings=(stride=[1,2]) tf32=False weight=(shape=[2,8,3,1] strides=[24,3,1,0])"
    )


def test_a_new_field_changes_only_the_keys_that_use_it(monkeypatch):
    defaults = [*Problem._field_defaults.values(), 0]
    grown = collections.namedtuple("Grown", [*Problem._fields, "later"], defaults=defaults)
    monkeypatch.setitem(STORED_NAMES, grown, {**STORED_NAMES[Problem], "later": "later"})
    assert keys.format_key(grown(*PROBLEM), "forward") == keys.format_key(PROBLEM, "forward")
    assert keys.format_key(grown(*PROBLEM, 1), "forward") != keys.format_key(PROBLEM, "forward")


def test_a_renamed_field_keeps_its_stored_name():
    renamed = collections.namedtuple("Renamed", ["output_padding"])
    names = {"output_padding": "extra"}
    assert get_stored_fields(renamed((1, 0)), names) == {"extra": (1, 0)}
    assert build_record(renamed, {"extra": (1, 0)}, names) == renamed((1, 0))
    with pytest.raises(TypeError, match="no field stored as output_padding"):
        build_record(renamed, {"output_padding": (1, 0)}, names)


def test_a_field_without_a_stored_name_is_an_error():
    with pytest.raises(TypeError, match="needs one stored name"):
        get_stored_fields(SETTINGS, {"stride": "stride"})


def test_whatever_changes_a_plan_changes_its_key():
    volume = TensorLayout((1, 8, 1, 4, 6), (0, 24, 0, 6, 1))
    problems = [
        PROBLEM,
        PROBLEM._replace(epilogue=PROBLEM.epilogue[:1]),
        PROBLEM._replace(prologue=PROBLEM.epilogue, epilogue=()),
        PROBLEM._replace(weight_dtype=torch.float32),
        PROBLEM._replace(input=PROBLEM.input._replace(alignment=2)),
        PROBLEM._replace(input=volume, params=ConvParams(stride=(1, 1, 2))),
        make_forward_entry(SETTINGS, X, W, torch.empty(2).half(), None, X).problem,
    ]
    assert len({keys.format_key(problem, "forward") for problem in problems}) == len(problems)
    assert [format_v1_key(problem, "forward") for problem in problems[2:4]] == [None] * 2


def test_choices_outlive_upgrades_and_the_nearest_file_wins(cache_directory):
    def write_choice(name, choice, age):
        content = {"format": 2, "choices": {keys.format_key(PROBLEM, "forward"): choice}}
        (cache_directory / name).write_text(json.dumps(content))
        os.utime(cache_directory / name, (0, 1e9 - age))
        store.save_choices({}, H100)
        return store.find_choice(PROBLEM, "forward", H100)

    assert write_choice("tuned2-H100_PCIe-torch2.0-triton3.0.json", "another GPU", 0) is None
    assert write_choice("tuned3-H100-torch2.0-triton3.0.json", "a later format", 0) is None
    assert write_choice("tuned2-H100-torch2.0-triton3.0.json", "newer", 1) == "newer"
    assert write_choice("tuned2-H100-torch2.1-triton3.0.json", "older", 2) == "newer"
    assert write_choice(store.get_path(H100).name, "own", 3) == "own"
