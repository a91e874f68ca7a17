"""The cost model against the committed timings, the script that fits it, and the timed plans."""

import importlib
import math
import random
import statistics

import pytest
from parity import ROOT

from fastconv.planning.cost import DEFAULT_CONSTANTS, estimate_occupancy
from fastconv.planning.device import DEVICES
from fastconv.tuning import fitting


@pytest.fixture(scope="module")
def script():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        return importlib.import_module("fit_costs")


@pytest.fixture(scope="module")
def committed(script):
    return script.read_records()


def test_a_timed_plan_changes_only_for_fewer_bytes_in_no_more_launches(script):
    layers = script.timed_plans.read_timed_layers()
    changes = {timed.layer: change for timed in layers if (change := timed.compare_with_defaults())}
    for layer, (names, moved, launches) in changes.items():
        assert launches <= 0 and (moved < 1 or launches < 0), (layer, names)
    assert len(changes) < len(layers) / 2


def test_the_model_stays_near_the_committed_timings(script, committed):
    errors = script.compute_errors(committed)
    assert statistics.median(errors) < 1.25 and max(errors) < 2.2


def test_the_fit_finds_planted_constants_and_predicts_other_networks(script, committed):
    planted, rng = {"us_per_megabyte": 0.15, "instructions": 1.0}, random.Random(0)
    times = (fitting.predict_us(record, DEFAULT_CONSTANTS | planted) for record in committed)
    noisy = [
        record._replace(time_us=time_us * math.exp(rng.gauss(0, 0.02)))
        for record, time_us in zip(committed, times, strict=True)
    ]
    held_out, unfitted = script.cross_validate(noisy, iterations=80), script.compute_errors(noisy)
    assert len(held_out) == len(noisy)
    assert statistics.median(held_out) < 1.04 < 1.1 < statistics.median(unfitted)
    fitted = fitting.fit_constants([[record] for record in noisy], iterations=80)
    expected = planted | {"fma_bytes": DEFAULT_CONSTANTS["fma_bytes"]}
    assert {name: fitted[name] for name in expected} == pytest.approx(expected, rel=0.1)


def test_occupancy_is_limited_by_each_architectures_resident_warps():
    occupancy = {
        key: estimate_occupancy(device_properties, warps=4, registers=16)
        for key, device_properties in DEVICES.items()
    }
    assert occupancy == {80: 16, 86: 12, 89: 12, 90: 16, 100: 16, 120: 12}
