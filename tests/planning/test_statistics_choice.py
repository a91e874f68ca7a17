"""The pass "statistics": a 1x1 layer's batch statistics from its input or from its output."""

import pytest
import torch
from torch import nn

import fastconv
from fastconv import planning, testing
from fastconv.planning.device import H100
from fastconv.runtime import context, store


def run_layer(side):
    """The names of the launches of a 16 to 64 layer and its norm, forward."""
    input = torch.empty(8, 16, side, side, dtype=torch.bfloat16, memory_format=torch.channels_last)
    conv, norm = nn.Conv2d(16, 64, 1, bias=False, dtype=torch.bfloat16), nn.BatchNorm2d(64)
    with testing.dry_run(90, compile=False) as launches:
        fastconv.conv_norm(input, conv, norm, activation="relu")
    return {launch.name for launch in launches}


@pytest.mark.parametrize(
    ("side", "expected"),
    [(56, ["from_input", "from_output"]), (1, ["from_output", "from_input"])],
)
def test_a_chooser_and_a_stored_name_replace_the_default(monkeypatch, tmp_path, side, expected):
    monkeypatch.setenv("FASTCONV_CACHE_DIR", str(tmp_path))
    problems = {}

    def choose(problem, pass_):
        problems[pass_] = problem
        return expected[1] if pass_ == "statistics" else None

    assert ("gram" in run_layer(side)) == (expected[0] == "from_input")
    with context.override(chooser=choose):
        assert ("gram" in run_layer(side)) == (expected[1] == "from_input")
    key = problems["statistics"], "statistics"
    assert [config.name for config in planning.list_candidates(*key, H100)] == expected
    store.save_choices({key: expected[1]}, H100)
    assert ("gram" in run_layer(side)) == (expected[1] == "from_input")
    monkeypatch.undo()
    context.invalidate()
