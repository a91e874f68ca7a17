"""`fastconv.tune` on a stand-in clock, and the file that keeps its results."""

import copy
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from standin import corrupt_results, use_fake_cuda
from torch import nn

import fastconv
from fastconv import stages, testing
from fastconv.bench.entries import BenchEntry
from fastconv.bench.layers import LayerSpec
from fastconv.ops.fused import run_conv
from fastconv.planning.device import DEVICES, H100
from fastconv.problem import ConvParams
from fastconv.runtime import store
from fastconv.runtime.choices import PYTORCH
from fastconv.testing.observers import observe_plans
from fastconv.torch_private import dynamo
from fastconv.tuning import search


def make_problem(batch=1):
    layer = LayerSpec(batch=batch, c_in=8, h=4, w=4, c_out=8, k_h=1, k_w=1)
    return BenchEntry(layer, "float16").case.problem


def make_layer_and_input():
    return fastconv.Conv2d(8, 8, 1, bias=False).half().eval(), torch.randn(1, 8, 4, 4).half()


def list_ranked_configs():
    return fastconv.planning.list_candidates(make_problem(), "forward", H100)


def get_default_name(plan):
    return fastconv.planning.get_default_config(*plan.passes[0], H100).name


def record_config_names(call):
    names = []
    with observe_plans(lambda plan, _: names.extend(config.name for config in plan.configs)):
        call()
    return names


@pytest.mark.parametrize(("second_us", "winner"), [(1000.0, 1), (1990.0, 0)])
def test_a_clearly_faster_candidate_runs_from_then_on(cuda, capsys, second_us, winner):
    model, x = make_layer_and_input()
    cuda.plan_us = lambda plan: second_us if plan.configs == list_ranked_configs()[1:2] else 2000.0
    assert record_config_names(lambda: model(x)) == [list_ranked_configs()[0].name]
    (choice,) = fastconv.tune(model, x, candidates=2)
    assert (choice.default_us, choice.torch_us) == (2000.0, 6000.0)
    assert (
        record_config_names(lambda: model(x))
        == [choice.config]
        == [list_ranked_configs()[winner].name]
    )
    assert choice.config in repr(choice) and "Tuning" in capsys.readouterr().err


def test_a_sliced_input_is_tuned_with_its_strides(cuda):
    model, x = make_layer_and_input()[0], torch.randn(1, 8, 5, 4).half()[:, :, :4]
    cuda.torch_us = 1.0
    fastconv.tune(model, x, candidates=1, progress=False)
    assert record_config_names(lambda: model(x)) == []


def test_a_wrong_candidate_is_rejected_however_fast(cuda):
    model, x = make_layer_and_input()
    cuda.plan_us = lambda plan: 1000.0 if plan.configs == list_ranked_configs()[:1] else 2000.0
    with (
        corrupt_results(lambda plan: plan.configs == list_ranked_configs()[:1]),
        pytest.warns(match="rejected 1.*off by"),
    ):
        (choice,) = fastconv.tune(model, x, candidates=2, progress=False)
    assert (choice.config, choice.default_us) == (list_ranked_configs()[1].name, None)


def test_pytorch_takes_the_passes_that_it_wins(cuda):
    model, x = make_layer_and_input()
    x.requires_grad_()
    cuda.plan_us = lambda plan: 6001.0 if "wgrad" in plan.launches[0].name else 2000.0
    choices = fastconv.tune(model.train(), x, candidates=1, progress=False)
    assert [c.pass_ for c in choices if c.config == PYTORCH] == ["weight_grad"]
    with testing.recording() as names:
        model(x).backward(torch.ones_like(x))
    assert names.count("gemm_fprop") == 2 and "gemm_wgrad" not in names
    expected = x.detach().float().sum((0, 2, 3)).expand(8, 8)
    torch.testing.assert_close(model.weight.grad.flatten(1), expected.half())


def test_a_fused_model_is_tuned_with_its_epilogue(cuda):
    _, x = make_layer_and_input()
    fused = fastconv.fuse(nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU()).half().eval())
    (choice,) = fastconv.tune(fused, x, candidates=1, progress=False)
    assert "relu" in [stage.activation for stage in choice.problem.epilogue]
    assert record_config_names(lambda: fused(x)) == [choice.config]


def test_a_fused_call_is_judged_whole_and_its_winner_runs(cuda):
    class Block(nn.Conv2d):
        def forward(self, x):
            running = self.mean, self.variance, None
            chain = stages.add(x), stages.store(), stages.reduce_moments(0, running, 0.1)
            return run_conv(x, self.weight, ConvParams(), chain)

    model, x = Block(8, 8, 1).eval(), torch.randn(2, 8, 4, 4).half()
    model.mean, model.variance = torch.zeros(8), torch.ones(8)
    seen = []

    def plan_us(plan):
        seen.append(plan)
        if not plan.configs:  # The pointwise kernels after PyTorch's convolution.
            return 4000.0
        return 2000.0 if plan.configs[0].name == get_default_name(plan) else 1000.0

    cuda.plan_us = plan_us
    (choice,) = fastconv.tune(model, x, candidates=2, progress=False)
    assert all(plan.passes[0][0].epilogue[-1].kind == "moments" for plan in seen if plan.passes)
    assert (choice.tuned_us, choice.default_us, choice.torch_us) == (1000.0, 2000.0, 4000.0)
    assert not model.mean.any()
    with torch.no_grad():
        assert record_config_names(lambda: model(x)) == [choice.config]


@pytest.mark.parametrize(("shared_us", "kernels"), [(1000.0, 1), (3000.0, 2)])
def test_the_winners_must_beat_a_kernel_for_both_gradients(cuda, shared_us, kernels):
    model = fastconv.Conv2d(8, 8, 3, padding=1, groups=8, bias=False).half()
    x = torch.randn(2, 8, 12, 12).half().to(memory_format=torch.channels_last).requires_grad_()

    def backward():
        y = model(x)
        return record_config_names(lambda: y.backward(torch.ones_like(y)))

    (shared,) = backward()
    cuda.plan_us = lambda plan: shared_us if plan.configs[0].name == shared else 2000.0
    _, *choices = fastconv.tune(model, x, candidates=1, progress=False)
    assert len(ran := backward()) == kernels and set(ran) == {choice.config for choice in choices}


def test_a_compiled_model_is_tuned_as_it_runs_and_keeps_its_state(cuda, monkeypatch):
    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(
        dynamo, "compile_with_inductor", lambda module, inputs, *_: aot_eager(module, inputs)
    )
    model = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
    compiled, x = torch.compile(model, backend="fastconv"), torch.randn(2, 8, 4, 4)
    before = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(search, "NOISE_MARGIN", 2)  # The last candidate wins, and no default.
    choices = fastconv.tune(compiled, x, candidates=2, progress=False)
    assert {choice.pass_ for choice in choices} == {"forward", "weight_grad"}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    ran = record_config_names(lambda: compiled(x).backward(torch.ones_like(x)))
    assert set(ran) == {choice.config for choice in choices}


def test_the_model_its_input_and_the_random_state_stay_as_they_were(cuda):
    convolution = nn.utils.spectral_norm(nn.Conv2d(8, 8, 1))
    model = nn.Sequential(nn.ReLU(inplace=True), convolution, nn.BatchNorm2d(8), nn.Dropout())
    fastconv.convert(model)
    convolution.bias.grad = torch.ones(8)
    x = torch.randn(2, 8, 2, 2)

    def state():
        grads = [parameter.grad for parameter in model.parameters()]
        return copy.deepcopy([model.state_dict(), grads, x, torch.get_rng_state()])

    before = state()
    choices = fastconv.tune(model, x, candidates=1, progress=False)
    assert [choice.pass_ for choice in choices] == ["forward", "weight_grad"]
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert model.training


def test_a_3d_model_is_tuned_with_keyword_inputs_and_keeps_pythons_random_state(cuda):
    class LayerDrop(fastconv.Conv3d):
        def forward(self, *, volume):
            return super().forward(volume) if random.random() < 2 else volume

    model, x, state = LayerDrop(8, 8, 2).eval(), torch.randn(1, 8, 2, 2, 2), random.getstate()
    (choice,) = fastconv.tune(model, volume=x, candidates=1, progress=False)
    assert choice.problem.spatial_rank == 3 and random.getstate() == state
    assert record_config_names(lambda: model(volume=x)) == [choice.config]


def test_tune_says_why_it_has_nothing_to_do(cache_directory):
    model, x = make_layer_and_input()
    with pytest.warns(match="not on a GPU"):
        assert fastconv.tune(model, x) == []
    with use_fake_cuda(), pytest.raises(ValueError, match=r"fastconv\.convert"):
        fastconv.tune(nn.Conv2d(8, 8, 1), x.float())
    with pytest.raises(ValueError, match="candidates"):
        fastconv.tune(model, x, candidates=0)
    assert not list(cache_directory.iterdir())


def test_results_belong_to_one_problem_pass_and_gpu(monkeypatch):
    store.save_choices({(make_problem(), "forward"): "chosen"}, H100)
    assert store.find_choice(make_problem(), "forward", H100) == "chosen"
    assert store.find_choice(make_problem(2), "forward", H100) is None
    assert store.find_choice(make_problem(), "input_grad", H100) is None
    assert store.find_choice(make_problem(), "forward", DEVICES[80]) is None
    monkeypatch.setattr(fastconv, "__version__", "99")
    assert store.find_choice(make_problem(), "forward", H100) == "chosen"


def test_writers_keep_each_others_results():
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                lambda n: store.save_choices({(make_problem(n), "forward"): str(n)}, H100),
                range(1, 17),
            )
        )
    assert all(store.find_choice(make_problem(n), "forward", H100) == str(n) for n in range(1, 17))


def test_an_interrupted_write_leaves_the_old_file(monkeypatch):
    file = store.save_choices({(make_problem(), "forward"): "old"}, H100)
    before = file.read_bytes()

    def raise_disk_full(content, stream, **_):
        stream.write("{")
        raise OSError("no space left")

    monkeypatch.setattr(json, "dump", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        store.save_choices({(make_problem(), "forward"): "new"}, H100)
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    "content",
    [b"", b'{"format": 1, "cho', b"\xff\xfe", b"[]", b'{"format": 1, "choices": {"a": 1}}'],
)
def test_a_damaged_file_warns_and_is_kept(cache_directory, content):
    store.get_path(H100).write_bytes(content)
    model, x = make_layer_and_input()
    with testing.interpreted(), pytest.warns(match="uses default plans"):
        assert record_config_names(lambda: model(x)) == [list_ranked_configs()[0].name]
    with pytest.warns(match="is kept as"):
        store.save_choices({(make_problem(), "forward"): "new"}, H100)
    assert [file.read_bytes() for file in cache_directory.glob("*.damaged-*")] == [content]
    assert store.find_choice(make_problem(), "forward", H100) == "new"


def test_a_stored_name_that_the_planner_does_not_offer_is_ignored():
    store.save_choices({(make_problem(), "forward"): "gone"}, H100)
    model, x = make_layer_and_input()
    with testing.interpreted():
        assert record_config_names(lambda: model(x)) == [list_ranked_configs()[0].name]


def test_a_directory_that_cannot_be_written_is_found_before_the_timing(
    cuda, cache_directory, monkeypatch
):
    (cache_directory / "file").touch()
    monkeypatch.setenv("FASTCONV_CACHE_DIR", str(cache_directory / "file" / "below"))
    with pytest.raises(OSError, match="FASTCONV_CACHE_DIR"):
        fastconv.tune(*make_layer_and_input())
    assert not cuda.pools


@pytest.mark.gpu
def test_tuning_on_a_real_gpu():
    model = fastconv.Conv2d(64, 64, 3).to("cuda", torch.bfloat16)
    x = torch.randn(8, 64, 28, 28, device="cuda", dtype=torch.bfloat16)
    forward, weight_grad = fastconv.tune(model, x, candidates=2, progress=False)
    assert forward.default_us and forward.torch_us and weight_grad.pass_ == "weight_grad"
    expected = [] if forward.config == PYTORCH else [forward.config]
    assert record_config_names(lambda: model(x)) == expected
