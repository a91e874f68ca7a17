"""Reductions that run as the last programs of the launch before them."""

import re

import pytest
import torch
from forcing import make_layer, simulate_small_device
from parity import assert_exact, make_integers, make_normals, to_channels_last
from test_stages import assert_as_reference
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import interpreter_builder

from fastconv import stages, testing
from fastconv.bench.sass import read_cubin
from fastconv.kernels.tail import _DONE
from fastconv.ops import fused
from fastconv.planning import reduction
from fastconv.planning.device import H100
from fastconv.planning.plan import Pointer
from fastconv.planning.reduction import Reduction
from fastconv.planning.views import TensorView
from fastconv.problem import Buffer, TensorLayout
from fastconv.runtime import compiler, context
from fastconv.runtime.interpreter import make_launcher
from fastconv.stages.program import Program
from fastconv.testing.observers import observe_plans

LAST = {"channels_last": True}
LAYERS = {
    "dense": make_layer((3, 16, 12, 12), (24, 16, 3, 3), 1, 1, **LAST),
    "depthwise": make_layer((4, 8, 16, 16), (8, 1, 3, 3), 1, 1, groups=8, **LAST),
}


def run_step(case, input, weight, grad):
    """Forward with moments, and backward with three gradients and a sum of dx."""
    forward = [stages.store(), stages.reduce_moments()]
    backward = [stages.store(), stages.reduce_sum()]
    return [
        *fused.run_conv(input, weight, case.params, forward),
        *fused.run_conv_backward(grad, input, weight, case.params, (True,) * 3, backward),
    ]


def list_launches(function, capability=90):
    launches = []
    with (
        testing.dry_run(capability, compile=False),
        observe_plans(lambda plan, _: launches.extend(plan.launches)),
    ):
        function()
    return launches


@pytest.mark.parametrize("name", LAYERS)
def test_a_tail_gives_the_results_of_a_launch_and_clears_its_flags(device, monkeypatch, name):
    case, runs = LAYERS[name], []
    input, weight, _, _, grad = case.make_tensors(device)
    with observe_plans(lambda plan, tensors: runs.append((plan, tensors[-1]))):
        actual = run_step(case, input, weight, grad)
    if device == "cuda" and torch.cuda.get_device_capability()[0] in (10, 11):
        pytest.skip("this architecture has no tails")
    for plan, workspace in runs:
        assert plan.launches[-1].arguments[-1].flags
        assert not (workspace.view(torch.int64) == _DONE.value).any()
    monkeypatch.setattr(reduction, "MAX_TAIL_ROUNDS", 0)
    with context.override(tuned=False), testing.recording() as names:
        expected = run_step(case, input, weight, grad)
    assert names.count("reduce") == 2
    assert_exact(actual[3:], expected[3:])
    torch.testing.assert_close(actual[:3], expected[:3])


@pytest.mark.parametrize("by_image", [False, True])
def test_a_persistent_default_has_a_tail(device, by_image):
    case, plans = make_layer((10, 64, 8, 8), (128, 64, 3, 3), 1, 1, **LAST), []
    input, weight, *_ = case.make_tensors(device)
    epilogue = stages.store(), stages.reduce_mean() if by_image else stages.reduce_moments()
    with simulate_small_device(device) as device_properties:
        if device_properties.capability != 90:
            pytest.skip("only sm_90 has persistent defaults")
        with observe_plans(lambda plan, _: plans.append(plan)):
            assert_as_reference(Program("forward", (), epilogue, case.params), input, weight)
    ((launch,), (config,)) = plans[0].launches, plans[0].configs
    assert config.persistent and launch.arguments[-1].flags


def test_the_order_of_producers_does_not_change_the_bits(monkeypatch):
    (input,) = make_normals("cpu", (6, 40, 24, 24), dtype=torch.float32)
    chain, tails = [stages.reduce_moments()], []
    with testing.interpreted(), testing.poisoned():
        with observe_plans(lambda plan, _: tails.append(plan.launches[-1].arguments[-1])):
            expected = fused.run_pointwise(to_channels_last(input), chain)
        count, set_index = tails[0].producers, interpreter_builder.set_grid_idx
        monkeypatch.setattr(
            interpreter_builder,
            "set_grid_idx",
            lambda x, y, z: set_index(count - 1 - x if x < count else x, y, z),
        )
        assert count > 2
        assert_exact(fused.run_pointwise(to_channels_last(input), chain), expected)


def test_one_launch_adds_any_number_of_gradients():
    tensors = make_integers("cpu", (3, 5), (70, 9), (2, 1500))
    totals, results = [], []
    for index, (splits, size) in enumerate(tensor.shape for tensor in tensors):
        buffer = Buffer(f"sum{index}", TensorLayout((1, size, 1, 1), (0, 1, 0, 0)), torch.float32)
        partials = Pointer(f"partials{index}", torch.float32, splits * size)
        totals.append(Reduction(partials, splits, TensorView.from_buffer(*buffer)))
        results.append(torch.full((size,), torch.nan))
    names = [f"{kind}{index}" for kind in ("partials", "sum") for index in range(3)]
    launch_all = make_launcher([reduction.make_reduce_launch(H100, totals)], names)
    launch_all(0, [tensor.data_ptr() for tensor in (*tensors, *results)])
    assert_exact(results, [tensor.sum(0) for tensor in tensors])


@pytest.mark.parametrize(
    ("batch", "capability", "has_tail"), [(8, 90, True), (8, 100, False), (512, 90, False)]
)
def test_many_waves_and_tensor_memory_rule_out_a_tail(batch, capability, has_tail):
    case = make_layer((batch, 256, 56, 56), (64, 256, 3, 3), 1, 1, **LAST)  # Not persistent.
    input, weight, *_ = case.make_tensors("cpu", fill=False)
    chain = [stages.store(), stages.reduce_moments()]
    launches = list_launches(lambda: fused.run_conv(input, weight, case.params, chain), capability)
    assert [launch.name for launch in launches] == ["gemm_fprop", "reduce"][: 2 - has_tail]


def test_the_machine_code_orders_partials_before_flags_and_flags_before_loads():
    case = make_layer((32, 64, 14, 14), (64, 64, 3, 3), 1, 1, **LAST)
    input, weight, *_ = case.make_tensors("cpu", fill=False)
    chain = [stages.store(), stages.reduce_moments()]
    (launch,) = list_launches(lambda: fused.run_conv(input, weight, case.params, chain))
    kernel = compiler.compile_kernel(compiler.make_specification(launch, GPUTarget("cuda", 90, 32)))
    code = read_cubin(kernel.kernel)
    assert not (code.spill_bytes or code.may_race)
    opcodes = " ".join(code.opcodes)
    # Non-coherent loads could return partials from before the producers stored them.
    assert "CONSTANT" not in opcodes
    no_access = r"(?: (?!LDG|STG)\S+)*"
    assert re.search(rf"BAR\S+{no_access} MEMBAR\S+GPU{no_access} ATOMG\S+EXCH", opcodes)
    assert re.search(rf"LDG\S+STRONG\S+{no_access} MEMBAR\S+GPU{no_access} BAR", opcodes)
