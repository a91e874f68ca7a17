"""With planted timings, each kind of candidate wins, then runs, and matches PyTorch."""

import contextlib
import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from standin import CPU, corrupt_results
from torch import nn

import fastconv
from fastconv import planning, stages, testing
from fastconv.bench.entries import BenchEntry
from fastconv.bench.layers import LayerSpec
from fastconv.ops import aten
from fastconv.planning.device import H100
from fastconv.problem import make_default_params
from fastconv.runtime.choices import PYTORCH
from fastconv.stages.program import Program
from fastconv.testing.observers import observe_plans
from fastconv.tuning import accuracy, precompile, search
from fastconv.tuning.cases import Case, override_attributes
from fastconv.tuning.schedule import Schedule

LAYER = LayerSpec(batch=2, c_in=8, h=4, w=4, c_out=8, k_h=3, k_w=3, pad_h=1, pad_w=1)


class ConvBlock(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, outputs, 1, bias=False), nn.BatchNorm2d(outputs)

    def forward(self, x):
        with torch.autocast("cpu", x.dtype):
            return fastconv.conv_norm(x, self.conv, self.norm, activation="silu")


@contextlib.contextmanager
def record_plans():
    plans = []
    with observe_plans(lambda plan, _: plans.append(plan)):
        yield plans


def list_passes(plans):
    return sorted(pass_ for plan in plans for _, pass_ in plan.passes)


def check_training_step(block, x):
    """Compare a step with PyTorch's in float32, and return the plans that ran."""
    reference, x = copy.deepcopy(block), x.detach().requires_grad_()
    expected = F.silu(reference.norm(reference.conv(x.float())))
    grad = torch.randn_like(expected).to(x.dtype)
    expected_grads = torch.autograd.grad(expected, [x, *reference.parameters()], grad)
    with record_plans() as plans, testing.poisoned():
        actual = block(x)
        grads = torch.autograd.grad(actual, [x, *block.parameters()], grad)
    results = actual, *grads, *block.buffers()
    for result, value in zip(
        results, (expected, *expected_grads, *reference.buffers()), strict=True
    ):
        assert (result.float() - value).norm() <= 2 * torch.finfo(
            x.dtype
        ).eps * value.float().norm()
    return plans


def make_input(dtype):
    torch.manual_seed(0)
    return torch.randn(2, 8, 4, 4).to(dtype, memory_format=torch.channels_last).requires_grad_()


@pytest.mark.parametrize("slow_pass", ["forward", "input_grad", "weight_grad"])
def test_cudnn_wins_one_pass_of_a_fused_call(cuda, slow_pass):
    x, block = make_input(torch.float16), ConvBlock(8)
    cuda.plan_us = lambda plan: 9000.0 if slow_pass in list_passes([plan]) else 1000.0
    cuda.torch_pass_us = 3000.0
    choices = fastconv.tune(block, x, candidates=1, progress=False)
    assert [choice.pass_ for choice in choices if choice.config == PYTORCH] == [slow_pass]
    own_passes = list_passes(check_training_step(block, x))
    assert own_passes == sorted({"forward", "input_grad", "weight_grad"} - {slow_pass})


@pytest.mark.parametrize(
    ("pass_", "names"),
    [
        ("forward", [PYTORCH]),
        ("backward", [PYTORCH, None]),
        ("backward", [None, PYTORCH]),
        ("backward", [PYTORCH, PYTORCH]),
    ],
)
def test_cudnn_runs_between_a_prologue_and_an_epilogue(pass_, names):
    case = BenchEntry(LAYER, "bfloat16", "nchw", pass_, epilogue="batch_norm_on_load").case
    case = case.select_passes(case.passes, *names)
    with testing.interpreted(), record_plans() as plans:
        accuracy.check_case(case, CPU)
        with case.activate():
            strides = [t.stride() for t in case.run(case.make_tensors(torch.Generator())).values()]
        default = case.select_passes(case.passes).run(case.make_tensors(torch.Generator()))
    assert strides == [result.stride() for result in default.values()]
    assert len(list_passes(plans)) == 2 * names.count(None) + len(names)


@pytest.mark.parametrize("size", [(5,), (2, 3, 3)], ids=["1d", "3d"])
def test_cudnn_runs_in_a_fused_call_of_any_rank(size):
    x, weight = (
        torch.empty(shape, device="meta") for shape in ((2, 4, *size), (4, 4, *[1] * len(size)))
    )
    chain, params = (stages.mul(torch.empty_like(x)),), make_default_params(len(size))
    forward = Program("forward", chain, (*chain, stages.store()), params)
    backward = forward._replace(kind="backward", needs=(True, True, True))
    for program, inputs in ((forward, (x, weight)), (backward, (x, weight, x.clone()))):
        case = Case.from_program(program, *inputs)
        with testing.interpreted(), record_plans() as plans:
            accuracy.check_case(case.select_passes(case.passes, *[PYTORCH] * len(case.passes)), CPU)
        assert len(plans) == 2 and not list_passes(plans)


def test_a_wrong_pointwise_kernel_disqualifies_cudnn(cuda):
    case = BenchEntry(LAYER, "float16", "channels_last", "forward", epilogue="residual").case
    cuda.plan_us = lambda plan: 2000.0 if plan.passes else 1000.0
    with corrupt_results(lambda plan: not plan.passes), pytest.warns(match="forward pytorch: Mism"):
        (choice,) = search.tune_cases([case], 1, Schedule(CPU), False)
    assert choice.config != PYTORCH and choice.torch_us is None


def test_compiling_ahead_for_cudnn_runs_no_convolution(monkeypatch):
    case = BenchEntry(LAYER, "bfloat16", "nchw", "backward", epilogue="batch_norm_on_load").case
    case = case.select_passes(case.passes, PYTORCH, PYTORCH)
    dry_run = testing.dry_run
    with record_plans() as expected, dry_run(90, compile=False), case.activate():
        case.run(case.make_tensors())
    monkeypatch.setattr(aten, "get_aten_params", None)
    monkeypatch.setattr(testing, "dry_run", lambda capability: dry_run(capability, compile=False))
    with record_plans() as actual:
        precompile.precompile(H100, case)
    assert len(actual) == 2
    assert [k.arguments for p in actual for k in p.launches] == [
        k.arguments for p in expected for k in p.launches
    ]


@pytest.mark.parametrize("extra", [1, -1])
def test_another_occupancy_wins(cuda, extra):
    def run_forward():
        with record_plans() as plans:
            torch.testing.assert_close(layer(x), F.conv2d(x.float(), layer.weight.float()).half())
        return plans[0].launches[-1].occupancy

    layer, x = fastconv.Conv2d(8, 8, 1, bias=False).half().eval(), make_input(torch.float16)
    default_occupancy = run_forward()
    cuda.plan_us = lambda plan: 1000.0 if plan.configs[0].extra_occupancy == extra else 2000.0
    fastconv.tune(layer, x, progress=False)
    assert run_forward() == default_occupancy + extra


@pytest.mark.parametrize("rank", [1, 2])
def test_another_kernel_for_both_gradients_or_two_kernels_win(cuda, rank):
    x, block = make_input(torch.float16), ConvBlock(16)
    (problem, _), _ = next(p.passes for p in check_training_step(block, x) if len(p.passes) == 2)
    winner = planning.list_candidates(problem, "backward", H100)[rank]
    is_separate = winner is planning.backward.SEPARATE

    def is_winner(plan):
        return len(plan.configs) == 2 if is_separate else plan.configs == (winner,)

    cuda.plan_us, cuda.torch_pass_us = lambda plan: 1000.0 if is_winner(plan) else 2000.0, 3000.0
    fastconv.tune(block, x, candidates=2, progress=False)
    assert any(map(is_winner, check_training_step(block, x)))


@pytest.mark.parametrize("winner", ["from_input", "from_output"])
def test_either_source_of_statistics_wins(cuda, monkeypatch, winner):
    def uses_gram(plans):
        return any(launch.name == "gram" for plan in plans for launch in plan.launches)

    x, block = make_input(torch.bfloat16), ConvBlock(16)
    is_gram_faster = winner == "from_input"
    monkeypatch.setattr(planning.conv1x1_bn, "is_gram_form_faster", lambda *_: not is_gram_faster)

    def get_plan_us(plan):
        has_moments = any(s.kind == "moments" for p, _ in plan.passes for s in p.epilogue)
        return 1e5 if (has_moments if is_gram_faster else uses_gram([plan])) else 1000.0

    cuda.plan_us = get_plan_us
    cuda.torch_pass_us = 3e5
    statistics, *choices = fastconv.tune(block, x, candidates=1, progress=False)
    assert (statistics.pass_, statistics.config) == ("statistics", winner)
    assert statistics.tuned_us < min(statistics.default_us, statistics.torch_us)
    plans = check_training_step(block, x)
    assert uses_gram(plans) == is_gram_faster
    assert {each for plan in plans for each in plan.passes} == {choice[:2] for choice in choices}


@pytest.mark.parametrize(
    ("is_benchmark", "is_repeatable", "can_win"),
    [(False, True, True), (True, True, False), (False, False, False)],
)
def test_with_determinism_only_repeatable_candidates_compete(
    cuda, monkeypatch, is_benchmark, is_repeatable, can_win
):
    case, forward, calls = (
        BenchEntry(LAYER, "float32_strict", pass_="forward").case,
        aten.forward,
        itertools.count(),
    )

    def run_cudnn(*arguments):
        assert torch.backends.cudnn.deterministic
        return forward(*arguments) * (1 + 2**-22 * (next(calls) % 2) * (not is_repeatable))

    monkeypatch.setattr(aten, "forward", run_cudnn)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    cuda.plan_us = lambda plan: 9000.0
    with (
        override_attributes(torch.backends.cudnn, benchmark=is_benchmark),
        contextlib.nullcontext() if is_repeatable else pytest.warns(match="differs between two"),
    ):
        (choice,) = search.tune_cases([case], 1, Schedule(CPU), False)
    assert (choice.config == PYTORCH) == can_win
