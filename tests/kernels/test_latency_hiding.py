"""What the compiled kernels do to keep memory busy: occupancy, loads ahead, early launches."""

import re

import pytest
import torch
import triton
import triton.language as tl
from test_architectures import make_block_case, make_conv1x1_bn_case, make_pointwise_case
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fastconv import testing
from fastconv.bench import sass
from fastconv.bench.kernel_checks import is_exposed
from fastconv.kernels.common.ptx import narrow, widen
from fastconv.planning.cost import get_register_limit
from fastconv.planning.device import H100
from fastconv.runtime import compiler
from fastconv.runtime.compiled_code import read_usage, run_cuobjdump
from fastconv.testing.observers import observe_plans

HOPPER = GPUTarget("cuda", 90, 32)
BACKWARD = {"backward": True}
#: Calls of a training step, with each one's main kernel.
CALLS = {
    "1x1 with a residual": (
        lambda: make_block_case("residual", 96, 28, 384, 1, 1, 1),
        "resident_fprop",
    ),
    "1x1 with statistics": (
        lambda: make_block_case("batch_norm", 144, 56, 24, 1, 1, 1),
        "resident_fprop",
    ),
    "1x1 gradients": (
        lambda: make_block_case("batch_norm", 256, 56, 64, 1, 1, 1, **BACKWARD),
        "gemm_dgrad_wgrad",
    ),
    "3x3 with sums": (
        lambda: make_block_case("batch_norm", 256, 14, 256, 3, 1, 1, **BACKWARD),
        "gemm_fprop",
    ),
    "depthwise": (lambda: make_block_case("batch_norm", 144, 56, 144, 3, 1, 144), "strip_fprop"),
    "depthwise 5x5": (lambda: make_block_case("residual", 240, 28, 240, 5, 2, 240), "strip_fprop"),
    "a second matrix": (lambda: make_conv1x1_bn_case("input gradient"), "gemm_fprop"),
    "unpooling": (lambda: make_pointwise_case("unpool", torch.bfloat16), "strip_pointwise"),
}


def compile_case(case):
    """Its launches for sm_90, and its plans."""
    plans = []
    observe = observe_plans(lambda plan, _: plans.append(plan))
    with case.activate(), testing.dry_run(90) as launches, observe:
        case.run(case.make_tensors())
    return launches, plans


@pytest.mark.parametrize("name", CALLS)
def test_default_kernels_are_not_exposed(name):
    create_case, kernel = CALLS[name]
    (launch,) = (each for each in compile_case(create_case())[0] if each.name == kernel)
    assert not is_exposed(launch, H100)
    code = sass.read_cubin(launch.cubin)
    assert code.copies_asynchronously and not (code.spill_bytes or code.may_race)


def test_a_kernel_with_many_registers_and_blocking_loads_is_exposed():
    case = make_block_case("batch_norm", 240, 28, 240, 5, 1, 240).select_passes(
        ["forward"], "window-2x7x2"
    )
    launch = max(compile_case(case)[0], key=lambda launch: launch.bytes_moved)
    assert launch.name == "window_fprop" and launch.has_blocking_loads
    assert is_exposed(launch, H100)


def test_the_register_limit_follows_the_occupancy():
    limits = [get_register_limit(*each) for each in ((4, 1), (4, 3), (8, 2), (1, 9), (4, 16))]
    assert limits == [255, 168, 128, 168, 32]


def test_an_occupancy_that_would_spill_gives_way():
    (plan,) = compile_case(CALLS["depthwise"][0]())[1]
    launch = plan.launches[0]._replace(occupancy=8)  # Its weights and window need over 64.
    kernel = compiler.compile_kernel(compiler.make_specification(launch, HOPPER))
    registers, spill_bytes = read_usage(kernel.kernel)
    assert 64 < registers <= get_register_limit(4, 3) and not spill_bytes


def test_a_launch_releases_a_short_one_early_and_only_after_its_own_wait():
    (with_statistics,), (alone_plan,) = (
        compile_case(CALLS[name][0]())[1] for name in ("1x1 with statistics", "1x1 with a residual")
    )
    for launch in (*with_statistics.launches, *alone_plan.launches):
        ptx = compiler.compile_kernel(compiler.make_specification(launch, HOPPER)).asm["ptx"]
        before, _, after = ptx.partition("griddepcontrol.wait")
        assert "launch_dependents" not in before
        assert ("launch_dependents" in after) == (launch not in alone_plan.launches)


@pytest.mark.parametrize(("channels", "is_reversed"), [((64, 256), False), ((256, 64), True)])
def test_a_narrowing_layer_starts_where_a_widening_one_ends(channels, is_reversed):
    case = make_block_case("residual", channels[0], 56, channels[1], 1, 1, 1)
    plans = []
    with testing.dry_run(90, compile=False), observe_plans(lambda plan, _: plans.append(plan)):
        case.run(case.make_tensors())
    assert plans[0].launches[0].arguments[-2].reverse == is_reversed


@triton.jit
def convert_pairs(source, target, FUNCTION: tl.constexpr):
    DTYPE: tl.constexpr = target.dtype.element_ty
    value = tl.load(source + tl.arange(0, 256))
    if FUNCTION == "narrow":
        converted = narrow(value, DTYPE)
    elif FUNCTION == "widen":
        converted = widen(value, DTYPE)
    else:
        converted = value.to(DTYPE)
    tl.store(target + tl.arange(0, 256), converted)


def compile_conversion(source, target, function):
    """The instructions of a thread that converts one pair."""
    signature = {"source": f"*{source}", "target": f"*{target}", "FUNCTION": "constexpr"}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(2)}
    kernel = ASTSource(convert_pairs, signature, {(2,): function}, aligned)
    cubin = triton.compile(kernel, HOPPER, {"enable_fp_fusion": True}).kernel
    return re.findall(r"\*/\s+([A-Z][^;]*);", run_cuobjdump(cubin, "-sass").replace(".reuse", ""))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_narrowing_in_ptx_is_tritons_own_conversion(dtype):
    expected = compile_conversion("fp32", dtype, "to")
    assert any(line.startswith("F2FP") for line in expected)
    assert compile_conversion("fp32", dtype, "narrow") == expected


def test_widening_in_ptx_stores_the_lower_half_first():
    code = "\n".join(compile_conversion("bf16", "fp32", "widen"))
    (first,) = re.findall(r"STG.E.64 .*, R(\d+)", code)
    assert re.search(rf"R{first}, R\d+, (0x10000|0x10),", code)
    assert re.search(rf"LOP3.LUT R{int(first) + 1}, R\d+, 0xffff0000, RZ, 0xc0", code)
