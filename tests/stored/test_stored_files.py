"""What each release stored opens whole, and runs on our kernels."""

import copy
import pickle
import shutil
from pathlib import Path

import originals as v1
import originals_0_2_0 as v2
import originals_0_3_0 as v3
import pytest
import torch
from originals import collect_passes, fill_weights, make_pattern
from parity import expect_kernels, expect_no_kernels, run_training_step, save_and_load

import fastconv
from fastconv import planning, testing
from fastconv.planning.device import H100
from fastconv.runtime import choices, store

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def parametrize_files(names_by_release):
    pairs = [(release, name) for release, names in names_by_release.items() for name in names]
    ids = [f"{release.VERSION}-{name}" for release, name in pairs]
    return pytest.mark.parametrize(("release", "name"), pairs, ids=ids)


def get_directory(release):
    return Path(__file__).with_name(release.VERSION)


def load_model(release, name, device):
    """The stored model, a plain one with the same weights, and an input."""
    model = torch.load(get_directory(release) / name, weights_only=False).to(device)
    x = make_pattern((1, *release.INPUT_SHAPE)).to(device)
    return model, release.make_network().to(device), x


def count_fprop_launches(kernel_names):
    return sum(name.endswith("fprop") for name in kernel_names)


@parametrize_files(dict.fromkeys((v1, v2, v3), ("converted.pt", "layers.pt")))
def test_a_pickled_model_trains(device, release, name):
    model, plain, x = load_model(release, name, device)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    with expect_kernels("fprop", "wgrad") as names:
        torch.testing.assert_close(run_training_step(model, x), run_training_step(plain, x))
    assert not any(name.startswith("gemm") for name in names), "algorithm='direct' was lost"
    report = fastconv.conversion_report(model)
    assert [layer.converted for layer in report] == [True] * release.CONVOLUTION_COUNT


@parametrize_files({v1: ["converted.pt"], **dict.fromkeys((v2, v3), ("converted.pt", "fused.pt"))})
def test_a_pickled_model_saves_copies_and_reverts(device, release, name):
    stored, plain, x = load_model(release, name, device)
    original = save_and_load(stored)
    model = copy.deepcopy(original)
    for parameter in original.parameters():
        parameter.detach().zero_()
    with expect_kernels() as names:
        torch.testing.assert_close(model(x), plain(x))
    assert count_fprop_launches(names) == release.CONVOLUTION_COUNT
    with expect_no_kernels():
        torch.testing.assert_close(fastconv.revert(model)(x), plain(x))
    assert b"fastconv." not in pickle.dumps(model)


@pytest.mark.parametrize("duplicate", [lambda model: model, save_and_load], ids=["once", "twice"])
def test_a_fused_model_of_0_1_0_runs_as_it_was_traced(device, duplicate):
    model, plain, x = load_model(v1, "fused.pt", device)
    model = duplicate(model)
    with expect_kernels("fprop") as names:
        output = model(x)
    assert count_fprop_launches(names) == v1.CONVOLUTION_COUNT
    torch.testing.assert_close(output, plain(x))
    assert output.is_contiguous()
    with pytest.raises(ValueError, match="flip"):
        model(x, flip=True)


def test_a_pickled_fused_model_keeps_its_methods_and_state_dict(device):
    model, plain, x = load_model(v2, "fused.pt", device)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert all(tensor.is_contiguous() for tensor in model.state_dict().values())
    with expect_kernels("fprop") as names:
        features = model.extract_features(x)
    assert "max_pool" in names, "the method ran unfused"
    torch.testing.assert_close(features, plain.extract_features(x))
    assert features.is_contiguous()


EXPORTS = ("converted.pt2", "fused.pt2")


@parametrize_files({v1: EXPORTS, v2: [*EXPORTS, "fused_direct.pt2"], v3: EXPORTS})
def test_an_exported_program_runs_differentiates_and_decomposes(release, name):
    program, plain = torch.export.load(get_directory(release) / name), release.make_network()
    (example,), _ = program.example_inputs
    model, x = program.module(), make_pattern((3, *example.shape[1:]))
    with testing.interpreted(), torch.no_grad(), expect_kernels() as names:
        torch.testing.assert_close(model(x), plain(x))
    assert count_fprop_launches(names) == release.CONVOLUTION_COUNT
    if name != "fused.pt2":
        assert not any(name.startswith("gemm") for name in names), "algorithm='direct' was lost"

    x.requires_grad_()
    with testing.interpreted(), expect_kernels("fprop"):
        gradient = torch.autograd.grad(model(x).sin().sum(), x)
    torch.testing.assert_close(gradient, torch.autograd.grad(plain(x).sin().sum(), x))

    decomposed = program.run_decompositions(fastconv.decompositions()).module()
    with testing.interpreted(), expect_no_kernels():
        torch.testing.assert_close(decomposed(x), plain(x))


def test_an_exported_cast_is_kept():
    model = torch.export.load(get_directory(v2) / "fused_cast.pt2").module()
    x = make_pattern((3, 2, 4, 5)).float()
    with testing.interpreted(), torch.no_grad(), expect_kernels("fprop"):
        torch.testing.assert_close(model(x), fill_weights(v2.CastNetwork())(x), rtol=0, atol=0)


def list_offered_names(problem, pass_):
    configs = planning.list_candidates(problem, pass_, H100)
    configs += planning.list_occupancy_variants(problem, pass_, H100)
    return [choices.PYTORCH, *(config.name for config in configs)]


@parametrize_files({v1: ["plain"], v2: ["plain", "fused"], v3: ["plain", "fused"]})
def test_stored_choices_are_found_and_apply_while_offered(release, name, tmp_path, monkeypatch):
    (file,) = get_directory(release).glob("tuned*.json")
    shutil.copy(file, tmp_path)
    monkeypatch.setenv("FASTCONV_CACHE_DIR", str(tmp_path))
    ignored_passes = ["backward"] if release in (v1, v2) else []
    passes = collect_passes(getattr(release, f"run_{name}_calls"), ignored_passes)
    lines = (get_directory(release) / f"{name}_choices.txt").read_text().splitlines()
    stored = [line.split() for line in lines]
    assert [[pass_, store.find_choice(problem, pass_, H100)] for problem, pass_ in passes] == stored

    applied = [choices.get_tuned_name(problem, pass_, H100) for problem, pass_ in passes]
    assert applied == [
        config if config in list_offered_names(*call) else None
        for call, (_, config) in zip(passes, stored, strict=True)
    ]
    assert applied.count(None) < len(stored) / 4, "configurations were renamed, which drops tuning"
