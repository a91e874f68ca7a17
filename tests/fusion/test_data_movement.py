"""Concatenation, padding, pooling, upsampling and pixel shuffles in a compiled training step."""

import collections
import copy

import pytest
import torch
import torch.nn.functional as F
from fusion_helpers import Net, capture_report_entries, compile_without_codegen, format_entries
from parity import expect_kernels, make_normals
from torch import nn

import fastconv
from fastconv.testing.observers import observe_plans
from fastconv.torch_private import dynamo

pytestmark = pytest.mark.usefixtures("reset_compiler")


def run_step(model, call, x):
    output = call(x)
    leaves = [x, *model.parameters()]
    grads = torch.autograd.grad(output.sin().sum(), leaves, materialize_grads=True)
    return output, grads, model.state_dict()


def assert_step_matches_eager(model, device, shapes=((2, 4, 4, 3),), **options):
    """Returns the names of the kernels that ran."""
    layout = torch.channels_last_3d if len(shapes[0]) == 5 else torch.channels_last
    model = model.to(device, torch.float64, memory_format=layout)
    ours = copy.deepcopy(model)
    compiled = torch.compile(ours, backend="fastconv", fullgraph=True, **options)
    for shape in shapes:
        (x,) = make_normals(device, shape)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()
        with expect_kernels("fprop", "wgrad") as names:
            actual = run_step(ours, compiled, x)
        torch.testing.assert_close(actual, run_step(model, model, x), rtol=1e-9, atol=1e-9)
    return names


@pytest.fixture
def joint_ops(monkeypatch):
    """Counts the operators of the joint graph after our passes, and skips Inductor."""
    counts = collections.Counter()

    def count_operators(graph):
        counts.update(getattr(node.target, "__name__", "").split(".")[0] for node in graph.nodes)

    def compile_and_count(module, inputs, mode, options, name):
        last_pass = options["joint_custom_post_pass"]
        options["joint_custom_post_pass"] = lambda graph: (last_pass(graph), count_operators(graph))
        return compile_without_codegen(module, inputs, mode, options, name)

    monkeypatch.setattr(dynamo, "compile_with_inductor", compile_and_count)
    return counts


def run_split_block(m, x):
    """YOLO's C2f."""
    pieces = list(F.silu(m.bn(m.b(x))).chunk(2, 1))
    pieces.append(pieces[-1] + F.silu(m.narrow(pieces[-1])))
    return m.merge(torch.cat(pieces, 1))


def run_dense_block(m, x):
    first = m.b(x)
    second = F.leaky_relu(m.shrink(first))
    third = F.leaky_relu(m.merge(torch.cat([first, second], 1)))
    return m.last(torch.cat([first, second, third], 1))


def make_concat_model(function):
    layers = {"narrow": (2, 2), "shrink": (4, 2), "merge": (6, 2), "last": (8, 2)}
    return Net(function, **{name: nn.Conv2d(*widths, 1) for name, widths in layers.items()})


@pytest.mark.parametrize("function", [run_split_block, run_dense_block])
def test_calls_store_into_one_buffer_for_any_size(device, joint_ops, function):
    shapes = (2, 4, 5, 3), (3, 4, 2, 5)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_step_matches_eager(make_concat_model(function), device, shapes, dynamic=True)
    assert joint_ops["cat"] == 0
    assert joint_ops["empty"] == (2 if function is run_split_block else 1)


def test_stores_into_a_buffer_match_eager_under_inductor(device):
    assert_step_matches_eager(make_concat_model(run_split_block), device)


def test_a_concatenated_layers_bias_gradient_takes_no_pass(device):
    def function(m, x):
        return m.merge(torch.cat([x, m.up(x[..., ::2, ::2])], 1))

    model = Net(function, up=nn.ConvTranspose2d(4, 2, 2, 2), merge=nn.Conv2d(6, 2, 1, bias=False))
    results = []
    with observe_plans(lambda plan, _: results.extend(plan.results)):
        assert_step_matches_eager(model, device, [(2, 4, 4, 4)])
    assert {"weight_grad", "bias_grad"} & {result.name for result in results} == {"weight_grad"}


def run_decoder_step(m, x):
    skip = F.relu(m.bn(m.b(x)))
    low = F.relu(m.shrink(F.avg_pool2d(skip, 2)))
    return m.merge(torch.cat([skip, F.interpolate(low, scale_factor=2, mode="bilinear")], 1))


def test_pooling_and_upsampling_run_between_our_calls_for_any_size(device, joint_ops):
    def function(m, x):
        return run_decoder_step(m, F.interpolate(m.b(x), scale_factor=2))

    with torch._dynamo.config.patch(error_on_recompile=True):
        shapes = (2, 4, 5, 3), (3, 4, 2, 2)
        names = assert_step_matches_eager(make_concat_model(function), device, shapes, dynamic=True)
    assert names.count("resample") == 3
    assert not [name for name in joint_ops if "upsample" in name or name == "cat"]


@pytest.mark.parametrize(("mode", "rank"), [("reflect", 2), ("replicate", 1), ("circular", 2)])
def test_padding_runs_with_the_norm_before_it(device, joint_ops, mode, rank):
    def function(m, x):
        y = F.relu(m.norm(m.first(x)))
        return m.last(m.norm(m.padded(y)) + y)

    conv = nn.Conv1d if rank == 1 else nn.Conv2d
    layers = {"first": conv(4, 4, 1), "padded": conv(4, 4, 3, 1, 1, padding_mode=mode)}
    model = Net(function, last=conv(4, 2, 1), norm=nn.GroupNorm(4, 4), **layers)
    assert "resample" in assert_step_matches_eager(model, device, [(2, 4, 5, 3)[: 2 + rank]])
    assert not [name for name in joint_ops if "pad" in name or "index" in name or "scatter" in name]


def test_a_pixel_shuffle_is_a_view_of_our_results(device, joint_ops):
    def function(m, x):
        y = F.leaky_relu(F.pixel_shuffle(m.widen(m.b(x)), 2))
        return m.strided(F.pixel_unshuffle(y, 2))

    layers = {"widen": nn.Conv2d(4, 8, 3, padding=1), "strided": nn.Conv2d(8, 2, (1, 2), 2, (0, 1))}
    assert_step_matches_eager(Net(function, **layers), device)
    assert joint_ops["cat"] == 0
    # Only the filter of `strided` is shuffled, and its gradient unshuffled.
    assert joint_ops["pixel_shuffle"] == joint_ops["pixel_unshuffle"] == 1


def test_the_call_that_stores_a_gradient_masks_and_sums_it(device, joint_ops):
    model = Net(lambda m, x: m.b(F.leaky_relu(m.a(x))))
    names = assert_step_matches_eager(model, device)
    with_plain_backward = Net(
        lambda m, x: m.b(m.unbiased(x)), unbiased=nn.Conv2d(4, 4, 3, 1, 1, bias=False)
    )
    assert names.count("pack") == assert_step_matches_eager(with_plain_backward, device).count(
        "pack"
    )


def roll_between_passes(m, x):
    y = F.relu(m.bn(m.b(x))).roll(1, 2)
    return m.b(F.gelu(m.a(y)).flip(3))


@pytest.mark.parametrize("builds_kernels", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_passes_next_to_inductors_kernels_are_left_to_it(device, caplog, request, builds_kernels):
    if not builds_kernels:
        request.getfixturevalue("skip_codegen")
    model = Net(roll_between_passes)
    with caplog.at_level("DEBUG", "fastconv"):
        assert_step_matches_eager(model, device)
    messages = [message for message in caplog.messages if message.startswith("left to Inductor")]
    assert [message.partition(": ")[2] for message in messages] == [
        "normalize + activation + store",
        "activation + store",
        "keep + activation_grad + store",
    ]
    first, *_ = fastconv.fusion_report(
        model, torch.ones(2, 4, 3, 3, dtype=torch.float64, device=device)
    ).entries
    assert "followed by roll; the backend leaves its last pass to Inductor" in first.reason


def test_a_concatenation_is_cast_in_its_pieces(device):
    """As on a GPU, where autocast upsamples in fp32."""

    def function(m, x):
        return m.last(torch.cat([m.a(x).float().relu(), m.b(x)], 1))

    model, x = make_concat_model(function).to(device).eval(), torch.randn(2, 4, 3, 3, device=device)
    with (
        torch.autocast(device, torch.bfloat16),
        torch.no_grad(),
        capture_report_entries() as entries,
    ):
        torch.testing.assert_close(fastconv.fuse(model)(x), model(x), rtol=0.02, atol=0.02)
    assert (
        format_entries(entry for entry in entries if entry.fused)
        == "conv2d+cat, conv2d+float+relu+cat, conv2d"
    )
