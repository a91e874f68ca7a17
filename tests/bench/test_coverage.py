"""What `check` reaches, and that it notices a wrong result of a fused call."""

import dataclasses

import pytest
import torch
from standin import CPU, corrupt_results
from torch.utils._python_dispatch import TorchDispatchMode

from fastconv import testing
from fastconv.bench import coverage, epilogues
from fastconv.bench.entries import BenchEntry
from fastconv.bench.layers import LayerSpec, read_layers
from fastconv.ops import fused
from fastconv.planning.device import H100
from fastconv.problem import uses_tf32
from fastconv.stages.spec import SPECS
from fastconv.tuning import accuracy

SMALL = LayerSpec(batch=2, c_in=8, h=4, w=4, c_out=8, k_h=1, k_w=1)


@pytest.fixture(scope="module")
def quick():
    dtypes = ["bfloat16"]
    return [
        *coverage.list_configurations(dtypes, H100, "quick"),
        *coverage.list_normalise_cases(dtypes, True),
        *(entry.case for entry in coverage.list_fused_samples(coverage.SAMPLES, dtypes, True)),
    ]


def test_the_quick_check_launches_every_kernel(quick):
    with testing.dry_run(90, compile=False) as launches:
        for case in quick:
            with case.activate():
                case.run(case.make_tensors())
    assert sorted({launch.name for launch in launches}) == coverage.list_kernel_names()


def test_it_makes_every_kind_of_call_with_every_kind_of_stage(quick):
    programs = [case.program for case in quick]
    assert {program.kind for program in programs} == set(fused.FUSED_OPS)
    # The kinds that change the shape share two kernels, which the test above requires.
    expected = {kind for kind, spec in SPECS.items() if not spec.changes_shape}
    assert {stage.kind for p in programs for stage in (*p.prologue, *p.epilogue)} >= expected


def test_the_check_covers_the_tiles_and_options_that_real_layers_pick(monkeypatch):
    def traits(case):
        return {
            (type(config), trait)
            for config in case.get_configs(H100)
            for trait in config.traits.items()
        }

    layers = read_layers()[0][::9]
    monkeypatch.setattr(coverage, "read_layers", lambda: (layers, []))
    covered = set().union(*map(traits, coverage.list_configurations(["bfloat16"], H100)))
    for layout in ("nchw", "channels_last"):
        assert (
            set().union(*(traits(BenchEntry(layer, layout=layout).case) for layer in layers))
            <= covered
        )


@pytest.mark.parametrize("index", [0, 2])
def test_a_wrong_output_or_statistic_is_a_mismatch(index):
    case = BenchEntry(SMALL, "bfloat16", "channels_last", "forward", epilogue="batch_norm").case
    with testing.interpreted():
        accuracy.check_case(case, CPU)
        with (
            corrupt_results(result=index),
            pytest.raises(accuracy.Mismatch, match=f"^result {index} is"),
        ):
            accuracy.check_case(case, CPU)


def test_running_statistics_are_matched_too(monkeypatch):
    case = epilogues.make_pointwise_cases((2, 8, 4, 4), torch.bfloat16)["statistics"]
    monkeypatch.setattr("fastconv.stages.reductions.update_running_statistics", lambda *_: None)
    with testing.interpreted():
        errors = accuracy.compute_float64_errors(case, CPU)
    assert [error.ok for error in errors.values()] == [True, True, False, False, False]


@pytest.mark.parametrize("depth", [None, 2])
def test_only_a_volumes_reference_uses_cudnn_and_never_with_tf32(monkeypatch, depth):
    """PyTorch's own kernels would unfold a volume to 27 times its size."""
    cudnn, flags = torch.backends.cudnn, []

    class FlagRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.convolution.default:
                flags.append((cudnn.enabled, cudnn.benchmark, uses_tf32(torch.float32)))
            return op(*args, **(kwargs or {}))

    layer = dataclasses.replace(SMALL, d=depth, k_d=depth)
    case = BenchEntry(layer, pass_="forward", epilogue="residual").case
    monkeypatch.setattr(cudnn, "benchmark", True)
    with FlagRecorder():
        case.run_reference(case.make_tensors())
    assert flags == [(bool(depth), False, False)]


def test_a_widening_layers_calls_match_on_random_tensors():
    with testing.interpreted():
        for case in epilogues.make_widening_cases((2, 16, 3, 5), 48).values():
            accuracy.check_case(case, CPU)
