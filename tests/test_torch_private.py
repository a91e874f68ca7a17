"""Each private interface of torch that we use still means what we take it to mean."""

import itertools
import re

import pytest
import torch
from parity import ROOT, needs_torchscript, run_python, use_fp32_precision
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from fastconv import torch_private
from fastconv.torch_private import dynamo, frames


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (1, 3, 1, 5), (2, 1, 4, 5), (2, 3, 1, 1)], ids=str)
def test_suggests_channels_last(shape):
    for order in itertools.permutations(range(4)):
        x = torch.empty_permuted(shape, order).zero_()
        y = torch.conv2d(x, torch.zeros(2, shape[1], 3, 3), padding=2)
        assert torch_private.suggests_channels_last(x) == (not y.is_contiguous()), order


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_conv_fp32_precision(precision):
    with use_fp32_precision(precision):
        assert torch_private.get_conv_fp32_precision() == precision


def test_conv_fp32_precision_follows_the_older_flag(monkeypatch):
    for allowed in (False, True):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        assert (torch_private.get_conv_fp32_precision() == "tf32") == allowed


@pytest.mark.parametrize(
    ("predicate", "context"),
    [
        (torch_private.is_any_autocast_enabled, lambda: torch.autocast("cpu")),
        (torch_private.is_dispatch_mode_active, lambda: FlopCounterMode(display=False)),
        (torch_private.is_dispatch_mode_active, FakeTensorMode),
        (torch_private.is_transform_active, forward_ad.dual_level),
    ],
    ids=["autocast", "dispatch_mode", "fake_mode", "forward_ad"],
)
def test_predicates_hold_inside_their_context_alone(predicate, context):
    with context():
        assert predicate()
    assert not predicate()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("predicate", "run"),
    [
        (torch_private.is_transform_active, lambda f, x: torch.vmap(f)(x)),
        pytest.param(
            torch_private.is_dispatch_mode_active,
            lambda f, x: torch.jit.trace(f, x, check_trace=False),
            marks=needs_torchscript,
        ),
        (torch_private.is_dispatch_mode_active, lambda f, x: make_fx(f, pre_dispatch=True)(x)),
    ],
    ids=["vmap", "jit", "pre_dispatch"],
)
def test_predicates_hold_inside_their_tracer_alone(predicate, run):
    seen = []
    run(lambda x: seen.append(predicate()) or x + 1, torch.ones(2))
    assert seen == [True] and not predicate()


def test_needs_dispatcher():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x + 1
    y.register_hook(lambda grad: seen.append(torch_private.needs_dispatcher(grad)))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [False, True]
    assert torch_private.needs_dispatcher(torch._efficientzerotensor(2))
    assert torch_private.needs_dispatcher(x._neg_view())


def test_below_autocast():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"):
        with torch_private.exclude_autocast():
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_allocator(device):
    torch.empty(1, device=device)
    made = torch_private.get_allocator(device)((2, 3), (1, 2), torch.half)
    assert (made.shape, made.stride(), made.dtype) == ((2, 3), (1, 2), torch.half)
    assert made.device.type == device


def test_import_survives_renamed_private_names():
    script = """
import pytest, torch, torch._prims_common, torch._subclasses.functional_tensor
del torch._C._has_storage, torch._prims_common.suggest_memory_format, torch._assert
del torch._subclasses.functional_tensor.FunctionalTensorMode, torch._guards.CompileContext
del torch._C._dynamo.eval_frame._FrameAction
with pytest.warns(UserWarning, match="_FrameAction"):
    import fastconv
with pytest.raises(RuntimeError, match="needs torch._C._has_storage"):
    fastconv.torch_private.needs_dispatcher(torch.ones(1))
"""
    run_python("-c", script)


def test_deques_are_patched_only_during_a_capture_and_only_before_2_16():
    from torch._dynamo.variables.lists import BaseListVariable

    original = BaseListVariable.cls_for_instance
    with dynamo.patch_dynamo_for_exact_capture():
        with dynamo.patch_dynamo_for_exact_capture():
            pass
        assert (BaseListVariable.cls_for_instance is original) == (torch.__version__ >= "2.16")
    assert BaseListVariable.cls_for_instance is original


def test_only_our_backends_get_our_frame_callback():
    from torch._dynamo import eval_frame

    model, create_context = torch.nn.Identity(), eval_frame._optimize_catch_errors
    compiled = [frames.compile_observed(model, print)]
    assert eval_frame._optimize_catch_errors is create_context
    compiled += [torch.compile(model, backend=backend) for backend in ("fastconv", "eager", print)]
    if torch.__version__ >= "2.16":  # The backend's own patch must stay in earlier releases.
        assert eval_frame._optimize_catch_errors.__code__.co_filename == eval_frame.__file__
    modules = [type(each.dynamo_ctx.callback).__call__.__module__ for each in compiled]
    assert [module.partition(".")[0] for module in modules] == ["fastconv"] * 2 + ["torch"] * 2


def test_no_other_module_uses_a_private_interface_of_torch():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import _[a-zA-Z]")
    files = [
        file for file in (ROOT / "fastconv").rglob("*.py") if "torch_private" not in file.parts
    ]
    assert len(files) > 50 and not [file for file in files if private.search(file.read_text())]
