"""The rules for defaults that follow from timings, on layers other than those that were timed."""

import importlib

import pytest
from parity import ROOT

from fastconv import planning
from fastconv.bench.entries import BenchEntry
from fastconv.bench.layers import LayerSpec
from fastconv.planning.device import DEVICES, H100


def get_default_name(
    c_in, size, c_out, taps, stride=1, groups=1, *, pass_="forward", block="", device=H100, batch=64
):
    layer = LayerSpec(
        **{"batch": batch, "c_in": c_in, "h": size, "w": size, "c_out": c_out, "groups": groups},
        **dict.fromkeys(("k_h", "k_w"), taps),
        **dict.fromkeys(("stride_h", "stride_w"), stride),
        **dict.fromkeys(("pad_h", "pad_w"), (taps - 1) // 2),
    )
    case = BenchEntry(layer, layout="channels_last", pass_=pass_, epilogue=block).case
    return planning.get_default_config(case.get_problem(pass_), pass_, device).name


def test_only_a_short_mainloop_with_many_tiles_and_no_loads_is_persistent():
    assert "persistent" in get_default_name(128, 48, 128, 3)
    assert "persistent" not in get_default_name(512, 48, 128, 3)
    assert "persistent" not in get_default_name(128, 48, 128, 3, batch=4)
    assert "persistent" not in get_default_name(128, 48, 128, 3, block="residual")


@pytest.mark.parametrize("capability", sorted(DEVICES.keys() - {90}))
def test_no_other_architecture_has_persistent_defaults(capability):
    assert "persistent" not in get_default_name(128, 48, 128, 3, device=DEVICES[capability])


def test_a_size_that_no_box_fits_is_not_persistent():
    """Its size class is, but a spatial filter by pointers is slower in a persistent loop."""
    names = [get_default_name(128, size, 128, 3, batch=33) for size in range(25, 36)]
    assert {("-tma" in name, "persistent" in name) for name in names} == {(1, 1), (0, 0)}


def test_a_filter_on_an_odd_plane_loads_by_tma():
    assert "-tma32x1x8" in get_default_name(768, 7, 512, 3, batch=128)


def test_a_tile_that_reduces_by_image_fits_a_small_plane():
    assert get_default_name(256, 6, 1024, 3, block="squeeze").startswith("gemm-128x64w4")


def test_a_stem_is_folded_in_place_only_if_its_windows_do_not_overlap():
    assert "s2d" not in get_default_name(3, 256, 24, 3, 2)
    assert "-fold1x4-s2d" in get_default_name(3, 256, 24, 2, 2)


def test_a_weight_gradient_has_four_stages_or_wide_mmas():
    assert "s4" in get_default_name(768, 16, 512, 1, pass_="weight_grad")
    assert "128x64" not in get_default_name(384, 16, 384, 3, pass_="weight_grad")


@pytest.mark.parametrize(("block", "is_strip"), [("", 0), ("squeeze", 0), ("residual", 1)])
def test_a_depthwise_layer_runs_strips_if_its_epilogue_loads(block, is_strip):
    name = get_default_name(160, 40, 160, 3, groups=160, block=block)
    assert "strip" in name if is_strip else name.endswith("x2")


def test_the_defaults_keep_most_of_the_gain_in_the_committed_timings(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    script = importlib.import_module("timed_calls")
    totals, _ = script.score_defaults(script.read_timed_calls())
    assert len(totals) == 4
    for timed_us, default_us, fastest_us in totals.values():
        assert default_us < (timed_us + fastest_us) / 2
