"""`fastconv fit`: timings become data that the planner's defaults follow."""

import dataclasses
import json

import pytest
import torch

import fastconv
from fastconv import planning
from fastconv.bench.entries import BenchEntry
from fastconv.bench.layers import LayerSpec
from fastconv.cli import main
from fastconv.planning import cost, keys, measured, ranking
from fastconv.planning.device import DEVICES, H100
from fastconv.runtime import context
from fastconv.testing.observers import observe_plans
from fastconv.tuning import fitting, records
from fastconv.tuning.records import LaunchCounts, TimingRecord

SMALL = LayerSpec(batch=1, c_in=8, h=4, w=4, c_out=8, k_h=1, k_w=1)


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """Runs the command, and then makes the planner read its data as a new process would."""

    def clear_caches():
        measured.load_data.cache_clear()
        cost.get_constants.cache_clear()
        ranking.rank_defaults.cache_clear()
        ranking.list_candidates.cache_clear()
        context.invalidate()

    def fit(*arguments):
        status = main(["fit", *map(str, arguments)])
        clear_caches()
        return status

    monkeypatch.setattr(measured, "DIRECTORY", tmp_path / "measured")
    yield fit
    clear_caches()


@pytest.mark.parametrize("source", ["tune", "sweep"])
def test_a_timed_layers_default_is_its_fastest_kernel(cuda, fit, cache_directory, source):
    layer, x = fastconv.Conv2d(8, 8, 1, bias=False).half().eval(), torch.randn(1, 8, 4, 4).half()
    problem = BenchEntry(SMALL, "float16").case.problem
    default, second = planning.list_candidates(problem, "forward", H100)[:2]
    cuda.plan_us = lambda plan: 1000.0 if plan.configs == (second,) else 2000.0
    cuda.torch_us = 500.0  # PyTorch's kernel is never a default.
    if source == "tune":
        fastconv.tune(layer, x, candidates=2, progress=False)
    else:
        line = "sweep --batch 1 --c-in 8 --size 4 --c-out 8 --kernel 1 --dtype fp16 --pass forward"
        assert main([*line.split(), "--top", "2"]) == 0
    assert fit() == 0
    plans = []
    with context.override(tuned=False), observe_plans(lambda plan, _: plans.append(plan)):
        output = layer(x)
    assert [plan.configs for plan in plans] == [(second,)]
    expected = torch.conv2d(x.float(), layer.weight.float()).half()
    torch.testing.assert_close(output, expected)
    assert planning.list_candidates(problem, "forward", H100)[:2] == (second, default)
    assert planning.get_default_config(problem, "forward", H100._replace(name="other")) == default


def test_untimed_layers_are_ranked_by_the_fitted_model(fit, tmp_path):
    planted = cost.DEFAULT_CONSTANTS | {"us_per_launch": 30.0, "summed": 1.0}

    def list_records(channels, size):
        layer = dataclasses.replace(
            SMALL, c_in=channels, c_out=channels, h=size, w=size, k_h=3, k_w=3
        )
        problem = BenchEntry(layer, layout="channels_last").case.problem
        for rank, candidate in enumerate(ranking.rank_defaults(problem, "forward", H100), 1):
            launches = planning.plan_forward(problem, H100, candidate.config).launches
            key, counts = (
                keys.format_key(problem, "forward"),
                map(LaunchCounts.from_launch, launches),
            )
            record = TimingRecord("H100", key, "", candidate.config.name, rank, 1, tuple(counts))
            yield record._replace(time_us=fitting.predict_us(record, planted))

    def compute_untimed_regret():
        times = [record.time_us for record in list_records(192, 14)]
        return times[0] / min(times)

    timed = (list_records(c, size) for c in (64, 128, 256, 384, 512) for size in (7, 10, 16, 28))
    records.append_records(tmp_path / "a.jsonl", (record for each in timed for record in each))
    before = compute_untimed_regret()
    assert fit(tmp_path / "a.jsonl") == 0
    assert compute_untimed_regret() < 1.05 < 1.2 < before
    assert cost.get_constants(DEVICES[80].name) == cost.DEFAULT_CONSTANTS


def test_a_later_fit_adds_to_the_committed_timings(fit, tmp_path, capsys):
    def write_log(name, *timings):
        log = (
            TimingRecord("A GPU", key, "", config, rank, us) for key, config, rank, us in timings
        )
        records.append_records(tmp_path / name, log)
        return tmp_path / name

    fit(write_log("a", ("x", "first", 1, 9), ("x", "second", 2, 5), ("y", "second", 2, 1)))
    path = measured.DIRECTORY / "A_GPU.json"
    assert json.loads(path.read_text()) == {"choices": {"x": "second"}, "constants": {}}
    log = write_log("b", ("x", "second", 2, 8.9), ("y", "first", 1, 2))
    log.write_text(log.read_text() + '{"gpu": "A G')
    assert fit(log) == 1 and "b, line 3: not a timing record" in capsys.readouterr().out
    assert json.loads(path.read_text())["choices"] == {"x": "first", "y": "second"}


@pytest.mark.parametrize(
    ("arguments", "cause"), [((), "run tune or sweep"), ((__file__,), "no timing")]
)
def test_fit_names_a_missing_or_foreign_log(fit, capsys, arguments, cause):
    assert fit(*arguments) == 2 and cause in capsys.readouterr().err
    assert not measured.DIRECTORY.exists()
