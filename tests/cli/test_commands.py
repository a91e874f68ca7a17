"""`check`, `bench`, `sweep` and `suite`, on interpreted kernels and a stand-in clock."""

import gc
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from parity import ROOT
from standin import COPIES, CPU, corrupt_results, read_rows, use_fake_cuda
from torch import nn

import fastconv
from fastconv import functional
from fastconv.bench import compare, coverage, epilogues, zoo
from fastconv.bench.entries import BenchEntry
from fastconv.bench.layers import COLUMNS, LAYOUTS, LayerSpec, read_layers
from fastconv.cli import main, sanitizer, session, suite
from fastconv.planning.device import H100
from fastconv.runtime import choices, launch_params, store
from fastconv.tuning import timing
from fastconv.tuning.schedule import Schedule

LAYERS = f"""{",".join(COLUMNS)}
one,1,3,8,4,4,8,1,1,1,1,0,0,1,1,1,1,0
=[red]two,1,1,8,4,4,8,1,1,1,1,0,0,1,1,1,1,0
one,1,1,2,4,4,2,3,3,1,1,1,1,1,1,2,0,0
"""
ONE = "--batch 1 --c-in 8 --size 2 3 --c-out 8 --kernel 2 --stride 2"
SMALL = LayerSpec(batch=1, c_in=8, h=4, w=4, c_out=8, k_h=1, k_w=1, bias=1)


@pytest.fixture
def cuda():
    with use_fake_cuda() as cuda:
        yield cuda


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a directory that holds layers.csv, and returns its status and text."""
    monkeypatch.chdir(tmp_path)
    Path("layers.csv").write_text(LAYERS)

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as exit:
            status = exit.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def few_samples(monkeypatch):
    monkeypatch.setattr(coverage, "SAMPLES", (SMALL,))
    monkeypatch.setattr(coverage, "_list_layer_variants", lambda: [(SMALL, "nchw", "auto")])
    monkeypatch.setattr(coverage, "list_normalise_cases", lambda *_: {})
    monkeypatch.setattr(epilogues, "BLOCKS", {"batch_norm": epilogues.BLOCKS["batch_norm"]})


@pytest.fixture
def tiny_model(monkeypatch, cuda):
    # So long that one call is enough for a timing.
    cuda.plan_us, cuda.torch_us = lambda plan: 3e6, 9e6
    monkeypatch.setattr(gc, "collect", lambda *_: None)

    def build(name):
        convolution = nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU()
        return nn.Sequential(*convolution, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))

    monkeypatch.setattr(pytest.importorskip("torchvision").models, "get_model", build)


def fake_compile(model, backend="inductor", **_):
    if backend == "fastconv":
        fastconv.convert(model)


def find_line(text, *words):
    (line,) = (line for line in text.splitlines() if all(word in line for word in words))
    return line


def is_direct(plan):
    return plan.configs[0].algorithm == "direct"


def test_check_without_a_gpu_interprets_the_samples(run, no_gpu, monkeypatch):
    monkeypatch.setattr(coverage, "SAMPLES", coverage.SAMPLES[7::2])
    status, text = run("check")
    assert status == 0 and "No GPU found" in text and torch.__version__ in text
    assert text.partition("Fused")[0].count(" ok") == 2 * len(coverage.SAMPLES)
    assert all(f"\n{name} " in text for name in (*epilogues.BLOCKS, "normalise kernels"))


def test_check_fails_on_one_wrong_element(run, no_gpu, few_samples):
    with corrupt_results(is_direct):
        status, text = run("check")
    assert status == 1
    assert "output is off by" in find_line(text, "FAILED", "direct:")
    assert find_line(text, "implicit_gemm").split()[-1] == "ok"


@pytest.mark.parametrize("is_checked", [True, False])
def test_check_names_an_unchecked_triton(run, no_gpu, few_samples, monkeypatch, is_checked):
    release = launch_params.get_triton_release()
    monkeypatch.setattr(
        launch_params, "CHECKED_RELEASES", (release,) if is_checked else ("2.0", "2.1")
    )
    monkeypatch.setattr(coverage, "list_fused_samples", lambda *_: [])
    status, text = run("check --dtype bf16")
    assert status == 0 and ("direct launcher is off" in text) != is_checked
    assert is_checked or f"Triton 2.0, 2.1 and not {release}" in text


def test_check_on_a_gpu_forces_configurations_that_are_not_the_first(run, cuda, few_samples):
    case = BenchEntry(SMALL, pass_="forward").case
    second = case.get_candidates("forward", H100)[1]
    with corrupt_results(lambda plan: plan.configs == (second,)):
        status, text = run("check --dtype bf16")
    assert status == 1 and f"{second.name}: output is off" in text


@pytest.mark.parametrize("command", ["bench", "bench --model resnet18", "sweep", "suite out"])
def test_without_a_gpu_nothing_is_timed(run, no_gpu, command):
    status, text = run(command)
    assert status == 0 and "No GPU found" in text and len(text.splitlines()) == 1


def test_a_gpu_that_is_too_old_is_named(run, monkeypatch):
    monkeypatch.setattr(timing, "find_gpu", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
    assert "Tesla T4 is not an NVIDIA GPU from Ampere on" in run("bench")[1]


def test_the_module_runs_as_a_command():
    command = [sys.executable, "-m", "fastconv", "bench", "--layers", "absent.csv"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and "absent.csv" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("bench --c-in 8 --size 4", "also needs --batch, --c-out, --kernel"),
        (f"bench {ONE} --groups 3", "groups (3) must divide"),
        (f"bench {ONE} --padding -1", "pad_h must be from 0"),
        (f"bench {ONE} --dilation 1 2 3", "takes 1 or 2 numbers, not 3"),
        (f"bench {ONE} --size 4 4 4 --stride 1 2", "takes 1 or 3 numbers, not 2"),
        ("bench --layers layers.csv --kernel 3", "--kernel cannot be used with --layers"),
        ("bench --layers layers.csv --class stem", "no layer is of the class stem"),
        ("bench --layers layers.csv --out layers.csv", "holds something other"),
        ("bench --chart chart.txt", "must end in .png"),
        ("bench --dry-run 90 --compile", "--compile cannot be used with --dry-run"),
        ("bench --dry-run 75", "invalid choice"),
        ("bench --seconds nan", "a time above 0"),
        ("bench --mode train", "--mode cannot be used without --model"),
        ("bench --model torchvision/resnet5", "did you mean resnet50"),
        ("bench --model resnet50 --kernel 3", "--kernel cannot be used with --model"),
        ("bench --profile", "--profile cannot be used without --model"),
        ("bench --model resnet50 --profile --variants eager", "takes only the --variants"),
        ("bench --model resnet50 --chart chart.png", "except with --profile"),
        ("bench --epilogue residual", "--epilogue cannot be used without --dry-run"),
        ("sweep --epilogue residual --pass weight_grad", "no layer has that pass"),
        ("sweep --top 0", "above 0"),
        ("sweep --resume", "--resume needs --out"),
        ("suite out", "tests is not a directory"),
    ],
)
def test_bad_options_are_refused_with_their_cause(run, cuda, line, cause):
    status, text = run(line)
    assert status == 2 and cause in text
    assert Path("layers.csv").read_text() == LAYERS


def test_bench_reports_wins_losses_and_means(run, cuda):
    cuda.plan_us = lambda plan: 12_000.0 if is_direct(plan) else 1500.0
    status, text = run(
        "bench --layers layers.csv --layout nchw --pass forward --out out.csv --chart out.svg"
    )
    assert status == 0
    rows = read_rows("out.csv")
    added = "gpu,torch,triton,layout,dtype,pass,algorithm,torch_us,fastconv_us,floor_us,fastconv"
    added += ",input_grad,torch_eager_us,fastconv_eager_us,torch_kernels"
    added += ",d,k_d,stride_d,pad_d,dilation_d"
    assert list(rows[0]) == [*COLUMNS, *added.split(",")]
    assert [(r["model"], r["algorithm"], r["torch_us"], r["fastconv_us"]) for r in rows] == [
        ("one", "direct", "6000.00", "12000.00"),
        ("one", "implicit_gemm", "6000.00", "1500.00"),
        ("'=[red]two", "implicit_gemm", "6000.00", "1500.00"),
    ]
    assert len(cuda.pools) == 4  # Ours and PyTorch's, for two distinct layers.
    assert "SLOWER 0.50x" in find_line(text, "k3 p1 g2")
    assert "4.00x" in find_line(text, "=[red]two", "k1")
    assert find_line(text, "all  ").split()[:4] == ["all", "3", "1", "2.00x"]
    assert "1.45x" in find_line(text, "model one")  # 4 * 6000 / (3 * 1500 + 12000)
    assert Path("out.svg").stat().st_size > 1000


def test_each_sides_better_layout_is_compared_also_after_resuming(run, cuda):
    line = f"bench {ONE} --pass forward --out out.csv --resume"
    cuda.torch_us, cuda.plan_us = 9000.0, lambda plan: 1000.0
    run(f"{line} --layout nchw")
    cuda.torch_us, cuda.plan_us = 3000.0, lambda plan: 2000.0
    status, text = run(line)
    assert status == 0 and [row["layout"] for row in read_rows("out.csv")] == list(LAYOUTS)
    gains = [word for word in find_line(text, "k2 s2").split() if re.fullmatch(r"[\d.]+x", word)]
    assert gains == ["9.00x", "1.50x", "3.00x", "3.00x"]  # The last is without a graph.
    assert find_line(text, "k2 s2").endswith(" cutlass_fprop_128x64")
    names = "cutlass_fprop_128x64 | cudnn::engines_precompiled::nchwToNhwcKernel"
    assert {row["torch_kernels"] for row in read_rows("out.csv")} == {names}


def test_images_get_no_gradient_and_an_eager_chain_has_one_backward_call(run, cuda, monkeypatch):
    calls, grad = [], torch.autograd.grad

    def count_grad_calls(outputs, leaves, grads):
        calls.append((len(outputs), len(leaves)))
        return grad(outputs, leaves, grads)

    monkeypatch.setattr(torch.autograd, "grad", count_grad_calls)
    assert run(f"bench {ONE} --c-in 3 --layout nchw --out out.csv")[0] == 0
    assert set(calls) == {(1, 1), (COPIES, COPIES)}
    (row,) = read_rows("out.csv")
    figures = [row[name] for name in ("input_grad", "fastconv_eager_us", "fastconv")]
    assert figures == ["0", "4000.00", fastconv.__version__]


@pytest.mark.parametrize("name", ["conv1d", "conv_transpose1d"])
def test_a_layer_of_height_1_is_called_in_one_dimension(run, cuda, monkeypatch, name):
    spies = {side: Mock(wraps=getattr(side, name)) for side in (functional, nn.functional)}
    for side, spy in spies.items():
        monkeypatch.setattr(side, name, spy)
    flags = "--size 1 9 --kernel 1 3 --padding 0 1 --bias" + " --transposed" * (name != "conv1d")
    assert run(f"bench {ONE} {flags} --layout nchw")[0] == 0
    assert [spy.call_args.args[0].shape for spy in spies.values()] == [(1, 8, 9)] * 2


def test_a_file_from_an_earlier_version_keeps_its_rows(run, cuda):
    added = "gpu,torch,triton,layout,dtype,pass,algorithm,torch_us,fastconv_us,floor_us"
    head, row = LAYERS.splitlines()[:2]
    Path("old.csv").write_text(
        f"{head},{added}\n{row},H200,2.11,3.6,nchw,bf16,train,direct,3,2,1\n"
    )
    assert run(f"bench {ONE} --layout nchw --pass forward --out old.csv --resume")[0] == 0
    versions = [(row["fastconv_us"], row["fastconv"]) for row in read_rows("old.csv")]
    assert versions == [("2", ""), ("2000.00", fastconv.__version__)]


def test_bench_takes_one_layer_from_flags(run, cuda):
    assert (
        run(f"bench {ONE} --transposed --bias --dtype fp16 --layout channels_last --out o")[0] == 0
    )
    (row,) = read_rows("o")
    names = ("h", "w", "stride_w", "transposed", "dtype", "layout", "pass", "fastconv_us")
    assert " ".join(map(row.get, names)) == "2 3 2 1 float16 channels_last train 4000.00"


def test_three_sizes_make_a_layer_3d(run, cuda):
    assert run(f"sweep {ONE} --size 2 2 3 --padding 1 0 0 --pass forward --top 1 --out o")[0] == 0
    (row,) = read_rows("o")
    names = ("d", "w", "k_d", "stride_d", "pad_d", "pad_h", "fastconv_us", "torch_us")
    assert " ".join(map(row.get, names)) == "2 3 2 2 1 0 2000.00 6000.00"


@pytest.mark.parametrize(("algorithm", "time_us"), [("direct", 12_000), ("implicit_gemm", 1500)])
def test_bench_times_the_algorithm_that_it_names(run, cuda, algorithm, time_us):
    cuda.plan_us = lambda plan: 12_000.0 if is_direct(plan) else 1500.0
    assert run(f"bench --layers layers.csv --pass forward --algorithm {algorithm} --out o")[0] == 0
    assert {(r["algorithm"], float(r["fastconv_us"])) for r in read_rows("o")} == {
        (algorithm, time_us)
    }


def test_resuming_does_not_take_another_algorithms_time(run, cuda):
    cuda.plan_us = lambda plan: 12_000.0 if is_direct(plan) else 1500.0
    line = f"bench {ONE} --pass forward --layout nchw --out o --resume --algorithm"
    assert "4.00x" in run(f"{line} implicit_gemm")[1] and "0.50x" in run(f"{line} direct")[1]


def test_a_wrong_layer_gets_no_time_and_the_run_goes_on_and_resumes(run, cuda):
    line = "bench --layers layers.csv --layout nchw --pass forward --out out.csv --resume"
    with corrupt_results(is_direct):
        status, text = run(line)
    assert status == 1 and "Mismatch: output is off" in find_line(text, "k3 p1 g2")
    assert [row["k_h"] for row in read_rows("out.csv")] == ["1", "1"]
    cuda.torch_us = 8000.0
    assert run(line)[0] == 0
    assert [row["torch_us"] for row in read_rows("out.csv")] == ["6000.00", "6000.00", "8000.00"]


def test_bench_times_our_kernels_even_where_tuning_chose_pytorch(run, cuda, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTCONV_CACHE_DIR", str(tmp_path))
    layers, _ = read_layers(Path("layers.csv"))
    store.save_choices(
        {(BenchEntry(layer).case.problem, "forward"): choices.PYTORCH for layer in layers}, H100
    )
    assert run("bench --layers layers.csv --layout nchw --pass forward --out out.csv")[0] == 0
    assert {row["fastconv_us"] for row in read_rows("out.csv")} == {"2000.00"}


def test_both_sides_get_the_same_settings_and_torch_compile_is_a_peer(run, cuda, monkeypatch):
    seen = set()

    def compile(function, mode, dynamic):
        seen.add((mode, torch.backends.cudnn.benchmark, torch.backends.cudnn.conv.fp32_precision))
        return function

    monkeypatch.setattr(torch, "compile", compile)
    status, text = run(f"bench {ONE} --pass forward --dtype float32_strict --compile --out out.csv")
    assert status == 0 and "vs compile" in text
    assert read_rows("out.csv")[0]["compile_us"] == "6000.00"
    assert seen == {("max-autotune-no-cudagraphs", True, "ieee")}
    assert not torch.backends.cudnn.benchmark
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_graphs_share_their_memory_until_it_runs_short(cuda):
    first = timing.capture_graph([list])
    timing.capture_graph([list])
    cuda.reserved = 2**30
    timing.capture_graph([list])
    assert cuda.pools == [None, first.pool(), None] and cuda.emptied == 1


def test_buffers_rotate_until_they_overflow_the_cache(cuda):
    assert [timing.count_input_copies(size) for size in (2**10, 2**30)] == [COPIES, 1]
    first, second = compare.make_l2_rotation_inputs(BenchEntry(SMALL).case, CPU)
    assert all(first[name].data_ptr() != second[name].data_ptr() for name in first)


def test_the_sweep_goes_breadth_first_names_wrong_candidates_and_resumes(run, cuda):
    line = "sweep --layers layers.csv --pass forward weight_grad --out out.csv --resume --top"
    wrong = BenchEntry(SMALL).case.get_candidates("forward", H100)[1]
    with corrupt_results(lambda plan: plan.configs == (wrong,)):
        assert run(f"{line} 2")[0] == 1
    rows = read_rows("out.csv")
    ranks = [row["rank"] for row in rows]
    assert ranks[:4] == ["1"] * 4 and set(ranks[4:]) == {"2"}
    (failed,) = (row for row in rows if row["error"])
    assert (failed["config"], failed["fastconv_us"]) == (wrong.name, "")
    cuda.torch_us, captures = 1.0, len(cuda.pools)
    assert run(f"{line} 3")[0] == 1
    again = read_rows("out.csv")
    assert again[: len(rows)] == rows and {row["rank"] for row in again[len(rows) :]} == {"3"}
    assert len(cuda.pools) - captures == len(again) - len(rows)
    assert {row["torch_us"] for row in again} == {"6000.00"}


def test_the_sweep_times_a_fused_call_whole(run, cuda):
    cuda.plan_us = lambda plan: 1000.0 * len(plan.results)
    line = f"sweep {ONE} --batch 2 --epilogue batch_norm residual --top 1"
    assert run(f"{line} --pass forward input_grad weight_grad --out out.csv")[0] == 0
    names = ("epilogue", "pass", "layout", "fastconv_us", "torch_us")
    assert sorted(tuple(map(row.get, names)) for row in read_rows("out.csv")) == [
        (
            "batch_norm",
            "forward",
            "channels_last",
            "3000.00",
            "3000.00",
        ),  # with its mean and variance
        (
            "batch_norm",
            "input_grad",
            "channels_last",
            "6000.00",
            "6000.00",
        ),  # with four sums, and dw
        ("batch_norm", "weight_grad", "channels_last", "6000.00", "5000.00"),
        ("residual", "forward", "channels_last", "1000.00", "1000.00"),
    ]


def test_the_sweep_compares_a_kernel_for_both_gradients_with_one_for_each(run, cuda):
    cuda.plan_us = lambda plan: 1000.0 * len(plan.configs)
    layer = "--batch 2 --c-in 8 --size 12 --c-out 8 --groups 8 --kernel 3 --padding 1"
    assert (
        run(f"sweep {layer} --layout channels_last --pass backward --top 1 --out out.csv")[0] == 0
    )
    shared, apart = read_rows("out.csv")
    assert (shared["rank"], shared["fastconv_us"]) == ("1", "1000.00")
    assert (apart["family"], apart["fastconv_us"]) == ("apart", "2000.00")


def test_a_model_is_timed_in_every_way(run, cuda, tiny_model, monkeypatch):
    compiled = []

    def compile(model, backend="inductor", mode=None, **_):
        compiled.append((model.training, backend, mode, torch._inductor.config.freezing))
        fake_compile(model, backend)

    monkeypatch.setattr(nn.Module, "compile", compile)
    status, text = run("bench --model resnet18 --batch 2 --size 8 --out out.csv")
    assert status == 0, text
    peers = [("inductor", "default"), ("inductor", "max-autotune-no-cudagraphs")]
    assert set(compiled) == {
        *((train, *peer, not train) for peer in peers for train in (False, True)),
        *((train, "fastconv", None, False) for train in (False, True)),
    }
    rows = {(r["mode"], r["variant"], r["layout"]): r for r in read_rows("out.csv")}
    assert len(rows) == 14 and {row["peak_mb"] for row in rows.values()} == {"3"}
    assert [bool(row["error"]) for row in rows.values()] == [
        variant not in ("eager", "compile") for _, variant, _ in rows
    ]
    assert rows["inference", "fused", "nchw"]["graph_us"] == "3000000.00"
    assert rows["train", "converted", "channels_last"]["graph_us"] == "6000000.00"
    assert find_line(text, "fused", "nchw").count("6.00x") == 4


def test_a_model_with_wrong_logits_gets_no_time(run, cuda, tiny_model):
    with corrupt_results():
        status, text = run("bench --model resnet18 --batch 2 --size 8 --variants fused --out o.csv")
    assert status == 1 and "output is off" in text and not read_rows("o.csv")


def test_a_model_with_a_wrong_gradient_gets_no_time(run, cuda, tiny_model):
    line = "bench --model resnet18 --batch 2 --size 8 --variants converted --mode train"
    with corrupt_results(lambda plan: plan.results[0].name != "output"):
        status, text = run(line)
    assert status == 1 and "the gradient of 0 is off" in text


def test_a_profile_lists_each_launch_by_loss(run, cuda, tiny_model, monkeypatch):
    def build_model(name):
        return nn.Sequential(nn.Conv2d(3, 8, 4, 4), *(nn.Conv2d(8, 8, 1) for _ in range(2)))

    monkeypatch.setattr(pytest.importorskip("torchvision").models, "get_model", build_model)
    cuda.torch_us = 500.0  # So the copy moves 12 bytes a microsecond.
    cuda.plan_us = lambda plan: 5e6 if plan.passes[0][0].input.shape[1] == 3 else 1e6
    line = "bench --model resnet18 --batch 2 --size 8 --variants converted --mode train --profile"
    status, text = run(line)
    assert status == 0, text
    rows = read_rows("fastconv-profile.csv")
    losses = [float(row["loss_us"]) for row in rows]
    assert losses == sorted(losses, reverse=True) and rows[0]["layer"] == "0"
    assert sum(float(row["time_us"]) for row in rows) == pytest.approx(14e6 + 11)
    in_order = sorted(rows, key=lambda row: int(row["index"]))
    convolutions = [row for row in in_order if int(row["flops"])]
    assert [row["layer"] for row in convolutions if "forward" in row["passes"]] == ["0", "1", "2"]
    assert [row["layer"] for row in convolutions if "weight" in row["passes"]] == ["2", "1", "0"]
    assert sum(int(row["flops"]) for row in rows) == 2 * 8 * 8 * (2 * 48 + 6 * 8)
    second = convolutions[1]
    assert second["shapes"] == "2x8x2x2 * 8x8x1x1" and second["config"] in text
    assert int(second["bytes_moved"]) == 2 * (3 * 64 + 8)
    assert float(second["roofline_us"]) == pytest.approx(400 / 12, abs=0.01)
    assert [(row["kernel"], row["roofline_ratio"]) for row in rows[-2:]] == [
        ("cutlass_fprop_128x64", ""),
        ("cudnn::engines_precompiled::nchwToNhwcKernel", ""),
    ]
    assert Path("fastconv-profile.png").stat().st_size > 1000


def test_a_profile_names_3d_layers_without_running_them_on_the_cpu(run, cuda, monkeypatch):
    def record_dtype(module, inputs):
        dtypes.update(input.dtype for input in inputs if not input.is_meta)

    model, dtypes = nn.Sequential(nn.Conv3d(1, 8, 2), nn.ConvTranspose3d(8, 8, 1)), set()
    model.register_forward_pre_hook(record_dtype)
    monkeypatch.setattr(zoo, "create_model", lambda name: model)
    cuda.plan_us = lambda plan: 3e6
    line = "bench --model nnunet --size 3 --variants converted --mode inference --profile --out o"
    assert run(line)[0] == 0 and dtypes == {torch.bfloat16}
    layers = {(row["layer"], row["shapes"]) for row in read_rows("o") if int(row["flops"])}
    assert layers == {("0", "2x1x3x3x3 * 8x1x2x2x2"), ("1", "2x8x2x2x2 * 8x8x1x1x1")}


def test_the_pytest_benchmark_suite_reports_the_gpus_time(tmp_path):
    pytest.importorskip("pytest_benchmark")
    script = """
import sys, pytest, standin
from fastconv.bench import layers
layer = layers.LayerSpec(batch=1, c_in=8, h=2, w=2, c_out=8, k_h=1, k_w=1)
layers.read_layers = lambda: ([layer], [])
with standin.use_fake_cuda():
    sys.exit(pytest.main(sys.argv[1:]))
"""
    report = tmp_path / "report.json"
    flags = [str(ROOT / "benchmarks/test_layers.py"), "-k", "train", f"--benchmark-json={report}"]
    path = f"import sys; sys.path[:0] = {[str(ROOT), str(ROOT / 'tests')]}"
    # pytest-benchmark turns itself off if it inherits xdist's variables.
    env = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    subprocess.run([sys.executable, "-c", path + script, *flags], cwd=tmp_path, env=env, check=True)
    medians = [b["stats"]["median"] for b in json.loads(report.read_text())["benchmarks"]]
    assert medians == pytest.approx([0.004, 0.006])


TESTS = """
import os, pathlib, time
def count(name):
    with open("ran", "a") as file:
        print(name, file=file)
def test_passes():
    count("passes")
def test_passes_not():
    count("fails")
    assert not pathlib.Path("fail").exists()
"""


def test_the_suite_runs_every_part_and_resumes(run, cuda, few_samples, tiny_model, monkeypatch):
    Path("tests").mkdir()
    Path("tests/test_it.py").write_text(TESTS)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(nn.Module, "compile", fake_compile)
    Path("layers.csv").write_text("\n".join(LAYERS.splitlines()[:2]))
    smaller = {
        "bench": "--layers layers.csv",
        "sweep": "--layers layers.csv --top 1 --pass forward",
    }
    parts = {
        name: f"{line} {smaller.get(line.partition(' ')[0], '')}"
        for name, line in suite.PARTS.items()
    }
    for name, line in suite.PARTS.items():
        if "--model" in line:
            parts[name] = f"{line} --model resnet18 --batch 2 --size 4 --variants eager compile"
    parts["profile"] += " --variants converted --mode inference"
    monkeypatch.setattr(sanitizer, "find_executable", lambda: None)
    monkeypatch.setattr(
        suite,
        "_find_missing_dependency",
        lambda name, lack=suite._find_missing_dependency: (
            name not in ("vae", "video") and lack(name)
        ),
    )
    parts["sweep_fused"] = parts["sweep_fused"].replace("residual", "")
    parts["check"] += "--dtype bf16"
    monkeypatch.setattr(suite, "PARTS", parts)

    # The first part runs out of time after one measurement. The first schedule is the suite's own.
    limits = []

    class ExpiringSchedule(Schedule):
        def __init__(self, device, jobs, deadline):
            super().__init__(device, jobs, deadline)
            limits.append(deadline - time.monotonic())
            self.expires = len(limits) == 2

        @property
        def seconds_left(self):
            return 0.0 if self.expires and cuda.pools else super().seconds_left

    monkeypatch.setattr(session, "Schedule", ExpiringSchedule)
    status, text = run("suite out --jobs 1")
    assert status == 0, text
    turns = [line[3:] for line in text.splitlines() if line.startswith("== ")]
    assert turns == [*(name for name in parts if name not in sanitizer.TOOLS), "overview"]
    assert (
        "compute-sanitizer is not installed" in find_line(text, "racecheck")
        and max(limits[1:]) < 8 * 60
    )
    counts = {file.stem: len(read_rows(file)) for file in Path("out").glob("*.csv")}
    assert counts == {
        **{"layers": 4, "signals": 4, "channels_last": 2, "dtypes": 8, "batch1": 4},
        **{"overview": 4, "profile": 4},
        **{"models": 8, "models_batch32": 6, "models_batch1": 3, "vae": 4},
        **{"video": 3, "nnunet": 6, "volumes": 4},
        **{"sweep": 1, "sweep_fused": 1, "sweep_channels_last": 1},
    }
    assert Path("out/layers.png").exists() and "speed-up" in Path("out/layers.log").read_text()
    assert Path("ran").read_text().split() == ["passes", "fails"]

    status, text = run("suite out")
    assert status == 0 and "==" not in text


def test_the_suite_runs_every_kernel_under_the_sanitizer(run, cuda, monkeypatch):
    program = Path("compute-sanitizer").resolve()
    program.write_text('#!/bin/sh\necho "$PYTORCH_NO_CUDA_MEMORY_CACHING $*"\n[ $2 = memcheck ]\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent))
    status, text = run("suite out --parts memcheck racecheck")
    assert status == 1 and re.search("memcheck +ok\nracecheck +failed", text)
    words = find_line(text, "--tool memcheck").split()
    assert words[0] == "1" and words[-4:] == ["check", "--quick", "--dtype", "bfloat16"]
    pattern = words[words.index("--kernel-name") + 1].removeprefix("regex=")
    assert all(re.search(pattern, name) for name in ("window_wgrad", "banded_fprop", "pack"))


def test_the_suites_tests_resume_and_keep_their_failures(run, cuda, monkeypatch):
    Path("tests").mkdir()
    Path("tests/test_it.py").write_text(TESTS)
    Path("fail").touch()
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    assert run("suite out --parts tests --seconds 0.05")[0] == 3
    Path("out/tests.jsonl").write_text(
        '{"nodeid": "tests/test_it.py::test_passes", "when": "teardown"}\n{"nodeid": "tests/te'
    )
    status, text = run("suite out --parts tests --jobs 2")
    assert status == 1 and "1 tests failed" in text
    assert Path("ran").read_text().split() == ["fails"]
    assert "AssertionError" in Path("out/tests.jsonl").read_text()


def test_the_suites_tests_run_though_one_file_lacks_a_package(run, cuda, monkeypatch):
    Path("tests").mkdir()
    Path("tests/test_it.py").write_text(TESTS)
    Path("tests/test_a.py").write_text("import absent_package")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    status, text = run("suite out --parts tests --jobs 1")
    assert status == 1 and "absent_package" in text
    assert Path("ran").read_text().split() == ["passes", "fails"]


@pytest.mark.gpu
def test_bench_and_sweep_on_a_real_gpu(run):
    layer = "--batch 8 --c-in 64 --size 28 --c-out 64 --kernel 3 --jobs 2"
    assert run(f"bench {layer} --out bench.csv")[0] == 0
    assert run(f"sweep {layer} --top 1 --out sweep.csv")[0] == 0
    rows = read_rows("bench.csv") + read_rows("sweep.csv")
    assert len(rows) == 5 and all(row["torch_us"] and row["fastconv_us"] for row in rows)
