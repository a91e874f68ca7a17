"""Reading machine code, the checks of it, and `bench --dry-run`."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from standin import read_rows

from fastconv.bench import sass
from fastconv.bench.entries import BenchEntry
from fastconv.bench.kernel_checks import Inspection, KernelStats, inspect_case, iter_warnings
from fastconv.bench.layers import LayerSpec
from fastconv.cli import main
from fastconv.ops import plain_conv
from fastconv.ops.aten import ACTIVATIONS
from fastconv.planning.device import H100
from fastconv.tuning.cases import Case


def make_layer(c_in, size, c_out, k, stride=1, groups=1, batch=128):
    square = {"k_h": k, "k_w": k, "pad_h": k // 2, "pad_w": k // 2, "h": size, "w": size}
    strides = {"stride_h": stride, "stride_w": stride}
    return LayerSpec(batch=batch, c_in=c_in, c_out=c_out, groups=groups, **square, **strides)


DENSE, POINTWISE = make_layer(256, 14, 256, 3), make_layer(64, 56, 256, 1)
DEPTHWISE_3X3 = make_layer(96, 56, 96, 3, groups=96)
#: The lightest and the heaviest.
EXTREME_ACTIVATIONS = ("relu", "gelu")
DEPTHWISE, STEM = make_layer(96, 56, 96, 7, groups=96), make_layer(3, 224, 64, 7, 2)


@pytest.mark.parametrize(
    "sample", [DENSE, make_layer(256, 64, 256, 3, batch=8), POINTWISE, DEPTHWISE, STEM], ids=str
)
def test_real_layers_neither_spill_nor_race(sample):
    inspection = inspect_case(90, BenchEntry(sample, pass_="all").case)
    assert sum(kernel.convolves for kernel in inspection.kernels) == len(inspection.configs) > 1
    assert inspection.traffic >= len(inspection.configs) / 3  # One kernel may do both gradients.
    assert not inspection.faults


def make_dump(*instructions):
    lines = (f"   /*{16 * i:04x}*/   {text} ;   /* 0x0 */" for i, text in enumerate(instructions))
    return "\n".join(["  REG:168 STACK:24 SHARED:0 LOCAL:0", *lines])


def test_the_main_loop_is_the_innermost_with_tensor_core_work():
    code = sass.parse_dump(
        make_dump(
            "MOV R1, R2",
            "LDGSTS.E.128 [R0], [R2]",
            "HGMMA.64x128x16.F32.BF16 R24, gdesc[UR4], R24",
            "NOP",
            "@!P0 BRA 0x10",
            "STG.E.128 [R2], R4",
            "STG.E.U16 [R2], R4",
            "@P1 BRA 0x0",
            "EXIT",
            "HGMMA.64x256x16.F32.BF16 R24, gdesc[UR4], R24",
            "BRA 0x20",
        )
    )
    assert (code.registers, code.spill_bytes) == (168, 24)
    assert code.uses_hgmma and code.copies_asynchronously
    assert code.per_tensor_cycle == 3 / 64
    assert code.per_output(2) == 10 / 9


@pytest.mark.parametrize(
    ("left", "in_flight", "serialised", "may_race"),
    [("R8, ", 3, False, True), ("R8, ", 0, True, False), ("", 1, False, False)],
)
def test_waits_between_products_are_read(left, in_flight, serialised, may_race):
    product = f"HGMMA.64x128x16.F32.BF16 R24, {left}gdesc[UR4], R24, gsb0"
    wait = f"WARPGROUP.DEPBAR.LE gsb0, 0x{in_flight}"
    code = sass.parse_dump(make_dump(product, wait, product, wait, "@P0 BRA 0x0", "EXIT"))
    assert (code.serialised, code.may_race) == (serialised, may_race)


def test_a_loop_that_stores_is_counted_alone():
    code = sass.parse_dump(
        make_dump("MOV R1, R2", "FFMA R1", "STG.E [R2], R4", "@P0 BRA 0x10", "EXIT")
    )
    assert code.per_output(2) == 3 / 2
    assert code.per_tensor_cycle is None and not code.copies_asynchronously


def make_kernel(name="gemm_fprop", programs=96, per_output=39.0, **changes):
    code = {"uses_hgmma": True, "copies_asynchronously": True, "per_tensor_cycle": 1.0}
    code |= {"spill_bytes": 0, "serialised": False, "may_race": False, **changes}
    return KernelStats("forward", name, programs, 1.0, per_output, SimpleNamespace(**code))


GOOD = make_kernel()
PACK = make_kernel("pack", 1, 100.0, uses_hgmma=False, copies_asynchronously=False)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (make_kernel("pack", spill_bytes=8), "spills 8 bytes"),
        (make_kernel(may_race=True), "reloads"),
    ],
)
def test_spills_and_races_are_the_faults(kernel, expected):
    (fault,) = Inspection([], [make_kernel(programs=1), kernel], 1.0, 0).faults
    assert fault.startswith(f"forward {kernel.name} {expected}")


@pytest.mark.parametrize(
    ("entry", "kernels", "warning"),
    [
        (BenchEntry(DENSE), [PACK, GOOD], None),
        (BenchEntry(DENSE), [PACK] * 3 + [GOOD], "4 launches forward"),
        (BenchEntry(DENSE), [make_kernel(uses_hgmma=False)], "HGMMA"),
        (BenchEntry(DENSE, layout="channels_last"), [make_kernel(programs=90)], "90 programs"),
        (BenchEntry(DENSE), [make_kernel(per_tensor_cycle=1.01)], "1.01 loop instructions"),
        (BenchEntry(DENSE), [make_kernel(serialised=True)], "waits after every"),
        (BenchEntry(DENSE, "float32"), [make_kernel(programs=1)], None),
        (BenchEntry(make_layer(256, 14, 256, 3, batch=1)), [make_kernel(programs=1)], None),
        (BenchEntry(POINTWISE), [make_kernel(per_tensor_cycle=2.0)], None),
        (BenchEntry(POINTWISE), [make_kernel(copies_asynchronously=False)], "copies"),
        (BenchEntry(DEPTHWISE), [PACK, make_kernel(uses_hgmma=False)], None),
        (BenchEntry(DEPTHWISE), [make_kernel(per_output=41.0)], "41 instructions an output"),
        (BenchEntry(make_layer(96, 56, 96, 7, 2, 96)), [make_kernel(per_output=41.0)], None),
    ],
)
def test_each_warning_is_given_where_it_applies(entry, kernels, warning):
    inspection = Inspection([], kernels, 1.0, 0)
    given = iter_warnings(entry.case, inspection, H100)
    assert [warning in text for text in given] == ([True] if warning else [])
    assert not inspection.faults


def test_dry_run_compiles_a_layer_with_its_epilogue(tmp_path):
    flags = "--batch 128 --c-in 64 --size 56 --c-out 64 --kernel 1 --pass forward --jobs 1"
    line = f"bench --dry-run 90 {flags} --epilogue residual --out={tmp_path}/dry.csv"
    assert main(line.split()) == 0
    (row,) = read_rows(tmp_path / "dry.csv")
    # The residual is a third tensor beside the input and the output.
    assert (row["epilogue"], row["launches"], row["traffic"]) == ("residual", "1", "1.50")


def test_dry_run_reports_the_code_and_no_time(tmp_path, capsys):
    flags = "--batch 128 --c-in 64 --size 56 --c-out 256 --kernel 1 --pass forward --jobs 1"
    assert main(["bench", "--dry-run", "90", *flags.split(), f"--out={tmp_path}/dry.csv"]) == 0
    (row,) = read_rows(tmp_path / "dry.csv")
    assert (row["launches"], row["traffic"], row["spill_bytes"]) == ("1", "1.00", "0")
    assert float(row["waves"]) > 0 and 16 < int(row["registers"]) <= 255
    printed = capsys.readouterr().out
    assert row["plan"] in printed and "1 of 1 layers neither spill nor race" in printed
    assert "speed-up" not in printed


@pytest.mark.parametrize(
    ("sample", "activation"),
    [
        *((POINTWISE, name) for name in EXTREME_ACTIVATIONS),
        *((DEPTHWISE_3X3, name) for name in EXTREME_ACTIVATIONS),
        *(
            pytest.param(DEPTHWISE_3X3, name, marks=pytest.mark.slow)
            for name in ACTIVATIONS
            if name not in EXTREME_ACTIVATIONS
        ),
    ],
    ids=str,
)
def test_no_epilogue_spills(sample, activation):
    input, weight, bias = dataclasses.replace(sample, bias=1).make_meta_tensors(
        torch.bfloat16, "nchw"
    )
    residual = input.new_empty(BenchEntry(sample).case.problem.output.shape)
    params = sample.params._replace(activation=activation)
    case = Case.from_entries(plain_conv.make_forward_entry(params, input, weight, bias, residual))
    assert not inspect_case(90, case).faults
