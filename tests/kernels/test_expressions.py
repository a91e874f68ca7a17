"""Traced expressions, forward and backward, against eager PyTorch in float64."""

import pytest
import torch
import torch.nn.functional as F
from parity import expect_kernels, make_normals
from test_stages import LAYERS, assert_as_reference, iter_mappings, make_operands

from fastconv import stages
from fastconv.autograd.expression import ExpressionPair, apply_expression
from fastconv.ops import fused
from fastconv.stages.expression import PRIMITIVES, parse_expression
from fastconv.stages.program import Program, from_text, to_text
from fastconv.stages.tracing import UnsupportedOperatorError, trace_function

FUNCTIONS = {
    "elu": F.elu,
    "elu in place": lambda x: F.elu(x.clone(), 0.7, inplace=True),
    "softplus": F.softplus,
    "log sigmoid": F.logsigmoid,
    "shrinks": lambda x: F.hardshrink(x) + F.softshrink(x) + F.tanhshrink(x),
    "clamp": lambda x: x.clamp(-1, 2) + torch.maximum(x, 1 - x),
    "gelu": F.gelu,
    "silu": F.silu,
    "powers": lambda x: x**3 + (x.abs() + 1) ** 0.3 + 2**x + (x * x + 1).rsqrt(),
    "masks": lambda x: x * ((x > -1) & (x != 1) | (x <= -4)) + x.sign(),
    "straight-through rounding": lambda x: x + (x.round() - x).detach(),
    "periodic": lambda x: (x * 100).sin() + x.cos(),
    "l2 norm": lambda x: F.normalize(x, dim=1),
    "layer norm": lambda x: (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True) + 1).sqrt(),
}


def make_pair(function, inputs):
    dtypes, shape = [input.dtype for input in inputs], inputs[0].shape
    needs = [input.requires_grad for input in inputs]
    trace = trace_function(function, dtypes, needs, shape[1], len(shape))
    is_vector = [input.shape != shape for input in inputs]
    by_image = any(v and len(i) > 1 for v, i in zip(is_vector, inputs, strict=True))
    return ExpressionPair.from_trace(trace, dtypes, dtypes[0], is_vector, by_image)


def assert_matches_eager(function, *inputs):
    """Returns the names of the kernels that ran."""
    dtype = inputs[0].dtype
    inputs = [input.requires_grad_() for input in inputs]
    (grad,) = make_normals(inputs[0].device, inputs[0].shape, dtype=dtype)
    with expect_kernels() as names:
        output = apply_expression(inputs, make_pair(function, inputs), dtype)
        actual = [output, *torch.autograd.grad(output, inputs, grad)]
    leaves = [input.detach().cpu().double().requires_grad_() for input in inputs]
    output = function(*leaves)
    expected = [output, *torch.autograd.grad(output, leaves, grad.cpu().double())]
    for result, reference in zip(actual, expected, strict=True):
        # One rounding of the result, and a few of the largest intermediate value.
        wide_eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        atol = 32 * wide_eps * reference.nan_to_num(0, 0, 0).abs().max().item()
        rtol = torch.finfo(result.dtype).eps
        result = result.cpu().double()
        torch.testing.assert_close(result, reference, rtol=rtol, atol=atol, equal_nan=True)
    return names


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_and_their_gradients(device, name, dtype):
    x = torch.linspace(-8, 8, 65, device=device, dtype=dtype).view(1, 5, 13, 1)
    assert_matches_eager(FUNCTIONS[name], x)


def test_the_functions_use_every_primitive():
    x = torch.ones(1, 5, 2, 2, requires_grad=True)
    texts = [text for function in FUNCTIONS.values() for text in make_pair(function, [x])[:2]]
    assert {i[0] for text in texts if text for i in parse_expression(text)} >= PRIMITIVES.keys()


@pytest.mark.parametrize(
    "function", [F.softplus, lambda x: x.clamp(-1, 2), torch.expm1, torch.log1p]
)
def test_non_finite_and_extreme_values(device, function):
    values = [torch.nan, torch.inf, -torch.inf, 0, 1e-20, -1, 2, 1e30]
    for value in values:
        assert_matches_eager(function, torch.full((1, 1, 1, 1), value, device=device).float())


@pytest.mark.parametrize("shape", [(3, 20, 50), (3, 20, 5, 7), (2, 4, 3, 2, 5)], ids=str)
@pytest.mark.parametrize("batch_size", [1, None])
def test_gradients_of_vectors_and_of_a_second_tensor(device, shape, batch_size):
    def gated_snake(x, gate, alpha, beta, scale):
        return (x + torch.sin(alpha * x) ** 2 / beta.exp()) * gate.sigmoid() * scale

    vector = (1, shape[1], *[1] * (len(shape) - 2))
    shapes = shape, shape, vector, (batch_size or shape[0], *vector[1:]), [1] * len(shape)
    names = assert_matches_eager(gated_snake, *make_normals(device, *shapes))
    assert list(names).count("pointwise") == 2


@pytest.mark.parametrize("channels", [24, 96])
def test_layer_norm_accumulates_its_vectors_gradients_in_a_loop(device, channels, monkeypatch):
    def normalize(x, weight, bias):
        centered = x - x.mean(1, keepdim=True)
        return centered * (centered.square().mean(1, keepdim=True) + 1e-6).rsqrt() * weight + bias

    monkeypatch.setattr("fastconv.planning.pointwise._count_loop_programs", lambda *_: 2)
    x, weight, bias = make_normals(device, (3, channels, 7, 9), *[(1, channels, 1, 1)] * 2)
    x = x.contiguous(memory_format=torch.channels_last)
    assert "pointwise_loop" in assert_matches_eager(normalize, x, weight, bias)


#: ``aux * value`` and ``|value|`` as totals, and a quotient that is not finite in masked lanes.
TOTALS = "mul:0,1;abs:0;div:0,2;maximum:8,3;total:6;total:7;total:8;value:9"


@pytest.mark.parametrize(
    ("name", "by_image"),
    [
        ("1x1", False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("strided", True), ("depthwise", False)]
        ),
    ],
)
def test_totals_in_the_middle_of_an_epilogue(device, name, by_image):
    case = LAYERS[name]
    input, weight, _, _, grad = case.make_tensors(device)
    skip, other, *_, variance = make_operands(device, input.shape)
    expression = stages.evaluate(TOTALS, (variance + 0.25, other), by_image)
    epilogue = stages.load_aux(input), expression, stages.add(skip), stages.store()
    program = Program("backward", (), epilogue, case.params, (True, True, False))
    iter_mappings(program, input, weight.float(), grad)


@pytest.mark.parametrize("name", ["1x1", "depthwise"])
@pytest.mark.parametrize("reduction", ["sum", "norm_sums", "expression"])
def test_totals_share_a_chain_with_other_sums(device, name, reduction):
    case = LAYERS[name]
    input, weight, _, _, grad = case.make_tensors(device)
    other, _, _, vector, _ = make_operands(device, input.shape)
    last = {
        "sum": stages.reduce_sum(dtype=torch.bfloat16),
        "norm_sums": stages.reduce_norm_sums(vector),
        "expression": stages.evaluate("abs:0;total:6;total:1"),
    }[reduction]
    first = stages.load_aux(other), stages.evaluate("mul:0,1;total:6;add:0,1;value:7")
    assert stages.can_concatenate(first, [last])
    assert not stages.can_concatenate(first, [stages.reduce_sum(by_image=True)])
    program = Program("backward", (), (*first, stages.store(), last), case.params, (True,) * 3)
    assert_as_reference(program, input, weight.float(), grad)


@pytest.mark.parametrize("name", ["strided", "1x1", "grouped", "depthwise"])
def test_a_sum_over_channels_in_an_epilogue(device, name):
    """Where no tile has all channels, a second launch runs the epilogue."""
    case = LAYERS[name]
    input, weight, *_ = case.make_tensors(device)
    epilogue = stages.add(1), stages.evaluate("channel_sum:0;sub:0,6;value:7"), stages.store()
    program = Program("forward", (), epilogue, case.params)
    if name == "strided":
        iter_mappings(program, input, weight)
    assert_as_reference(program, input, weight)
    with pytest.raises(RuntimeError, match="cannot run this expression stage"):
        fused.run_conv(input, weight, case.params, epilogue[2:], epilogue[:2])


@pytest.mark.parametrize("name", ["1x1", "stem", "depthwise"])
def test_padding_is_zero_after_a_prologue(device, name):
    case = LAYERS[name]
    input, weight, *_ = case.make_tensors(device)
    variance = make_operands(device, input.shape)[-1]
    prologue = stages.evaluate("div:2,2;abs:0;add:6,7;value:8", (variance,))
    program = Program("forward", (prologue,), (stages.store(),), case.params)
    assert_as_reference(program, input, weight)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.softmax(1),
        lambda x: x.transpose(2, 3),
        lambda x: x.flip(1),
        lambda x: x - x.mean(2, keepdim=True),
        lambda x: x - x.mean(1),
        lambda x: x.long().float(),
        lambda x: x * x.bool(),
        lambda x: x * ((x > 0) + (x > 1)),
        lambda x: x * torch.ones(2),
        lambda x: x * x.max().item(),
        lambda x: F.dropout(x),
    ],
)
def test_other_functions_are_refused(function):
    state = torch.get_rng_state()
    with pytest.raises(UnsupportedOperatorError):
        trace_function(function, [torch.float32], [False], 2, 4)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("__import__:0", "opcode is unknown"),
        ("const:len([])", "could not convert"),
        ("add:0;value:6", "expected 2 arguments"),
        ("add:0,6;value:6", "only registers 0 to 5"),
        ("value:-1", "only registers 0 to 5"),
        ("total:0;" * 4 + "value:0", "at most 128 instructions and 3 totals"),
        ("add:0,3;value:6", r"operands at the indices \[1\]"),
    ],
)
def test_invalid_text_is_refused(device, text, cause):
    x = torch.ones(1, 2, 3, 3, device=device)
    with pytest.raises((ValueError, RuntimeError), match=cause):
        fused.run_pointwise(x, [stages.evaluate(text, [x]), stages.store()])


def test_the_text_is_deterministic_and_survives_in_a_program():
    x = torch.ones(1, 5, 2, 2, requires_grad=True)
    first, second = (make_pair(FUNCTIONS["powers"], [x]) for _ in range(2))
    program = Program("pointwise", (), (stages.evaluate(first.backward, (None, 1)),))
    assert first == second and from_text(to_text(program)) == program
