"""A step's counts, against sums done by hand for a small model."""

import functools

import pytest
import torch
from standin import read_rows
from torch import nn

from fastconv.bench import traffic, zoo
from fastconv.bench.steps import Run
from fastconv.cli import main

#: Bytes of one activation in bf16, and elements of one weight.
PLANE, WEIGHT = 8 * 64 * 32 * 32 * 2, 64 * 64


class Model(nn.Sequential):
    def forward(self, x):  # torch 2.11's `Module.compile` skips a forward of torch's own.
        return super().forward(x)


@functools.cache
def count_small_model(mode, variant):
    layers = [nn.Conv2d(64, 64, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True)]
    model = Model(*layers, nn.Conv2d(64, 64, 1, bias=False))
    run = Run("", 8, (32, 32), "bfloat16", mode, "channels_last", variant)
    input = torch.empty(8, 64, 32, 32, dtype=run.stored_dtype, memory_format=torch.channels_last)
    return traffic.count_step(90, run, model, input)


def count_activations(counts, field="bytes_moved"):
    """The rows that hold whole activations, in units of one."""
    rounded = {name: round(getattr(each, field) / PLANE) for name, each in counts.items()}
    return {name: n for name, n in rounded.items() if n}


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("eager", {"convolution": 4, "native_batch_norm": 2, "relu_": 2}),
        ("compile", {"convolution": 4, "inductor pointwise": 2}),
    ],
)
def test_pytorchs_inference_moves_each_operand_once(variant, expected):
    assert count_activations(count_small_model("inference", variant)) == expected


def test_autocast_pools_in_16_bits_as_on_the_gpu():
    model = Model(nn.Conv3d(64, 64, 1), nn.MaxPool3d(1))
    run = Run("", 8, (32, 32), "bfloat16", "inference", "channels_last", "eager", use_autocast=True)
    input = torch.empty(8, 64, 1, 32, 32)
    counts = count_activations(traffic.count_step(90, run, model, input))
    assert counts["max_pool3d_with_indices"] == 1 + 1 + 4  # The indices are int64.
    with torch.autocast("cpu"):
        assert model[1](input[:1].bfloat16()).dtype == torch.float32


def test_inductor_stores_a_layers_input_in_the_layout_that_it_reads():
    model = Model(nn.Softsign(), nn.Conv2d(64, 64, 3, padding=1))
    run = Run("", 8, (32, 32), "bfloat16", "inference", "channels_last", "backend")
    counts = traffic.count_step(90, run, model, torch.empty(8, 64, 32, 32, dtype=torch.bfloat16))
    rows = {name.split()[-1]: n for name, n in count_activations(counts).items()}
    assert rows == {"pointwise": 2, "gemm_fprop": 2}


class ChunkedNorm(nn.GroupNorm):
    def forward(self, x):
        return torch.cat([nn.GroupNorm.forward(self, chunk) for chunk in x.chunk(2)]).atan()


def test_inductor_computes_the_pieces_of_a_concatenation_that_only_it_reads():
    model = Model(nn.Conv2d(64, 64, 1), ChunkedNorm(4, 64))
    run = Run("", 8, (32, 32), "bfloat16", "inference", "channels_last", "backend")
    input = torch.empty(8, 64, 32, 32, dtype=run.stored_dtype, memory_format=torch.channels_last)
    counts = count_activations(traffic.count_step(90, run, model, input))
    del counts["inductor pointwise"]
    assert counts == {"fastconv::fused gemm_fprop": 2, "fastconv::fused pointwise": 1}  # Moments.


def test_inductor_splits_a_long_reduction_as_on_the_gpu():
    """Unsplit, the statistics and the normalization are one kernel, which counts one read."""
    run = Run("", 1, (256, 256), "bfloat16", "inference", "nchw", "compile")
    input = torch.empty(1, 128, 256, 256, dtype=torch.bfloat16)
    counts = traffic.count_step(90, run, Model(nn.InstanceNorm2d(128)), input)
    assert round(traffic.sum_counts(counts.values()).bytes_moved / input.nbytes) == 3


def test_a_fused_model_counts_as_its_launches():
    ((name, actual),) = count_small_model("inference", "fused").items()
    assert name.startswith("fastconv::")
    assert actual == traffic.TrafficCount(4 * PLANE + 2 * 2 * WEIGHT + 4 * 2 * 64, 2, 0)


def test_training_counts_casts_the_optimizer_and_what_is_kept():
    counts = count_small_model("train", "eager")
    moved = count_activations(counts)
    assert (moved["native_batch_norm"], moved["native_batch_norm_backward"]) == (3, 5)
    assert moved["convolution_backward"] == 2 + 4  # The images get no gradient.
    assert moved["_to_copy"] == 3 * 3  # The input, the output and its gradient.
    assert counts["_foreach_add_"].bytes_moved == 2 * 3 * 4 * (2 * WEIGHT + 2 * 64)
    # The input in bf16 and the output in fp32; the norm's input; the ReLU's output.
    assert count_activations(counts, "bytes_kept") == {
        "_to_copy": 3,
        "convolution": 1,
        "native_batch_norm": 1,
    }


@pytest.mark.parametrize("variant", ["converted", "compile"])
def test_other_variants_keep_what_eager_keeps(variant):
    counts = count_small_model("train", variant)
    assert round(traffic.sum_counts(counts.values()).bytes_kept / PLANE) == 5
    assert any(name.startswith("fastconv::") for name in counts) == (variant == "converted")


def test_the_backend_counts_as_its_launches_and_moves_less_than_inductor():
    ours, theirs = count_small_model("train", "backend"), count_small_model("train", "compile")
    assert any(name.startswith("fastconv::fused_ ") for name in ours)  # which writes its arguments
    assert not {"convolution", "convolution_backward"} & ours.keys()
    assert (
        traffic.sum_counts(ours.values()).bytes_moved
        < traffic.sum_counts(theirs.values()).bytes_moved
    )


def test_a_resnet50_step_moves_about_half_of_eagers_bytes_in_six_launches_a_layer():
    def count_variant(variant):
        model = zoo.resolve_name("resnet50")
        run = Run(model, 128, (224, 224), "bfloat16", "train", "channels_last", variant)
        return traffic.count_run(90, run)

    counts = count_variant("backend")
    ours, eager = (traffic.sum_counts(c.values()) for c in (counts, count_variant("eager")))
    assert ours.bytes_moved <= 0.51 * eager.bytes_moved
    assert ours.bytes_kept <= 0.75 * eager.bytes_kept
    assert sum(c.launches for name, c in counts.items() if name.startswith("fastconv")) <= 6 * 53


@pytest.mark.parametrize(("size", "saved_passes"), [(64, 3), (4, 0)])
def test_a_large_head_neither_stores_nor_keeps_its_input(monkeypatch, size, saved_passes):
    def count_head():
        layers = nn.Conv3d(1, 32, 3, padding=1), nn.InstanceNorm3d(32), nn.LeakyReLU()
        run = Run("", 2, (size, size), "bfloat16", "train", "channels_last", "backend")
        input = torch.empty(2, 1, size, size, size)
        with torch.compiler.config.patch(force_disable_caches=True):
            counts = traffic.count_step(90, run, Model(*layers, nn.Conv3d(32, 3, 1)), input)
        return traffic.sum_counts(counts.values())

    recomputed, activation_bytes = count_head(), 2 * 32 * size**3 * 2
    monkeypatch.setattr("fastconv.passes.recompute.recompute_layer_inputs", lambda graph: None)
    stored = count_head()
    assert round((stored.bytes_moved - recomputed.bytes_moved) / activation_bytes) == saved_passes
    assert (
        round((stored.bytes_kept - recomputed.bytes_kept) / activation_bytes) == saved_passes // 3
    )


def test_the_command_prints_and_stores_the_counts(tmp_path, capsys):
    pytest.importorskip("torchvision")
    line = "bench --model squeezenet1_1 --dry-run 90 --mode inference --variants eager fused"
    assert main([*line.split(), "--jobs=1", f"--out={tmp_path / 'out.csv'}"]) == 0
    moved = {"eager": 0, "fused": 0}
    for row in read_rows(tmp_path / "out.csv"):
        moved[row["variant"]] += int(row["bytes_moved"])
    assert 0 < moved["fused"] < moved["eager"]
    (fused,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("fused"))
    assert (
        f"{moved['fused'] / 1e9:.3f}" in fused and f"{moved['fused'] / moved['eager']:.0%}" in fused
    )
