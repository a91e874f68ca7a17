"""Every stage, in each kernel that runs it, against its reference in float64."""

import re

import pytest
import torch
from forcing import CHANNELS_LAST, make_layer, simulate_small_device
from parity import DTYPES, assert_exact, expect_kernels, make_integers, make_normals

from fastconv import planning, stages
from fastconv.ops import fused
from fastconv.planning.conv_operands import ConvOperands
from fastconv.planning.device import H100
from fastconv.problem import ConvParams, get_output_shape, make_default_params
from fastconv.runtime import context
from fastconv.stages.activations import ACTIVATIONS
from fastconv.stages.program import Program, from_text, to_text

LAST = {"channels_last": True}
LAYERS = {
    "1x1": make_layer((3, 24, 5, 7), (40, 24, 1, 1), **LAST),
    "strided": make_layer((2, 64, 8, 12), (64, 64, 3, 3), 2, 1, **LAST),
    "stem": make_layer((2, 3, 10, 12), (8, 3, 3, 3), 2, 1),
    "grouped": make_layer((2, 16, 5, 6), (16, 4, 3, 3), 1, 1, groups=4, **LAST),
    "upsampling": make_layer((2, 16, 3, 4), (16, 8, 4, 4), 2, 1, transposed=True, **LAST),
    "depthwise": make_layer((2, 24, 5, 6), (24, 1, 3, 3), 1, 1, groups=24, **LAST),
    "one channel": make_layer((2, 4, 5, 6), (1, 4, 1, 1)),
    "3-D": make_layer((2, 64, 3, 4, 4), (64, 64, 2, 1, 3), 1, (0, 0, 1), **LAST),
    "3-D depthwise": make_layer((2, 8, 2, 3, 4), (8, 1, 3, 3, 1), 1, (1, 1, 0), groups=8, **LAST),
}
POOL = ((3, 2, 1), (2, 2, 0))


def make_channels_last(tensor):
    return tensor.contiguous(memory_format=CHANNELS_LAST[tensor.ndim])


def make_operands(device, shape, dtype=torch.bfloat16):
    """Two images, a vector by image and one by channel, and a variance with a root of 1, 2 or 4."""
    a, b, by_image, by_channel = make_integers(
        device, shape, shape, shape[:2], shape[1:2], dtype=dtype
    )
    return (
        make_channels_last(a),
        make_channels_last(b),
        by_image,
        by_channel.float(),
        4 ** by_channel.float().abs() - 0.25,
    )


def make_chain(name, device, shape):
    a, b, by_image, vector, variance = make_operands(device, shape)
    if name == "inference":
        return [
            stages.normalize(vector, variance, vector, vector, 0.25),
            stages.add_vector(by_image),
            stages.mul(0.5),
            stages.store(torch.float32),
            stages.add(a),
            stages.activate("leaky_relu", 0.25),
            stages.mul(by_image[:, :1, *[None] * len(shape[2:])]),
            stages.store(),
            stages.reduce_mean(),
        ]
    if name == "gradient":
        return [
            stages.add(a),
            stages.load_aux(b, vector, variance, 0.25),
            stages.mul_activation_grad("relu", 0, vector, vector),
            stages.store(),
            stages.reduce_norm_sums(vector),
        ]
    group_size = {"batch": 0, "groups": min(shape[1], 4)}[name]
    return [stages.store(), stages.round_to(), stages.reduce_moments(group_size)]


def assert_as_reference(program, *own, kernel=None):
    """Images are exact. Means are quotients, so they are right to the accumulator's rounding."""
    indexed, read, written = program.extract_operands(*own)
    wide = [t.cpu().double() if t.is_floating_point() else t.cpu().clone() for t in read + written]
    rounding = [
        s._replace(dtype=own[0].dtype) if s.kind == "round" else s for s in indexed.epilogue
    ]
    with context.override(cpu_backend=None):
        expected = fused.run_reference(indexed._replace(epilogue=tuple(rounding)), wide)
    with expect_kernels() as names:
        actual = fused.run_program(program, *own)
    assert kernel is None or kernel in names
    for got, wanted in zip(actual + written, expected + wide[len(read) :], strict=True):
        if got.ndim >= 4 or not got.is_floating_point():
            assert_exact([got], [wanted])
        else:
            scale = 8 * torch.finfo(got.dtype).eps if got.itemsize > 2 else 2**-8
            error = scale * wanted.abs().max().item()
            torch.testing.assert_close(got.cpu().double(), wanted.double(), rtol=0, atol=error)
    return names


def iter_mappings(program, *own):
    """Runs it in a configuration of each form that the planner offers."""
    seen, names = set(), [None]

    def choose(problem, pass_):
        if pass_ in ("weight_grad", "backward"):
            return None
        for config in (
            planning.list_candidates(problem, pass_, device_properties) if not seen else ()
        ):
            fields = ("box", "split_k", "fold", "joined", "swap")
            form = type(config), *(getattr(config, field, None) for field in fields)
            for trait in {(form[0], i, getattr(x, "n", x == 1)) for i, x in enumerate(form)} - seen:
                seen.add(trait)
                names.extend({config.name} - {*names})
        return name

    with (
        simulate_small_device(own[0].device.type) as device_properties,
        context.override(chooser=choose),
    ):
        for name in names:
            print(name)
            assert_as_reference(program, *own)


@pytest.mark.parametrize("kind", ["inference", "batch", "groups"])
@pytest.mark.parametrize("name", LAYERS)
def test_forward_epilogues(device, name, kind):
    case = LAYERS[name]
    input, weight, *_ = case.make_tensors(device)
    epilogue = make_chain(kind, device, get_output_shape(case.input, case.weight, case.params))
    # A weight in fp32 is rounded on its way.
    weight = weight.float() + 2**-20 * (weight != 0) if kind == "batch" else weight
    program = Program("forward", (), tuple(epilogue), case.params)
    if kind == "batch":
        with expect_kernels():
            assert_exact(
                fused.run_program(program, input, weight),
                fused.run_program(program, input, weight.round()),
            )
        weight = weight.round()
    iter_mappings(program, input, weight)


#: An input with gaps, from a dense one; and the layer's stride.
VIEWS = {
    "strided": (make_channels_last, 2),
    "some channels": (lambda x: make_channels_last(x)[:, :16], 1),
    "some planes": (lambda x: x[:, 16:], 1),
    "expanded": (lambda x: make_channels_last(x)[:1].expand(2, -1, -1, -1), 1),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_prologue_in_the_mainloop_reads_the_input_as_it_lies(device, name):
    view, stride = VIEWS[name]
    input = view(*make_integers(device, (2, 32, 4, 8), dtype=torch.bfloat16))
    channels = input.shape[1]
    weight, scale = make_integers(device, (16, channels, 1, 1), (2, channels), dtype=torch.bfloat16)
    params = ConvParams(stride=(stride, stride))
    program = Program("forward", (stages.mul_vector(scale),), (stages.store(),), params)
    assert list(assert_as_reference(program, input, weight)) == ["gemm_fprop"]


@pytest.mark.parametrize("name", LAYERS)
def test_backward_prologues_and_epilogues(device, name):
    case = LAYERS[name]
    input, weight, _, _, grad = case.make_tensors(device)
    y, _, _, vector, variance = make_operands(device, grad.shape)
    prologue = stages.load_aux(y), stages.normalize_grad(variance, vector, (vector, vector), 0.25)
    epilogue = tuple(make_chain("gradient", device, input.shape))
    program = Program("backward", prologue, epilogue, case.params, (True, True, False))
    iter_mappings(program, input, weight.float(), grad)


@pytest.mark.parametrize("name", ["1x1", "strided", "depthwise"])
def test_forward_prologues(device, name):
    case = LAYERS[name]
    input, weight, *_ = case.make_tensors(device)
    _, _, by_image, vector, _ = make_operands(device, input.shape)
    prologue = stages.mul_vector(by_image), stages.add_vector(vector), stages.activate("relu")
    program = Program("forward", prologue, (stages.store(),), case.params)
    names = assert_as_reference(program, input, weight)
    assert ("pack" in names) == (name != "1x1")


def test_a_prologues_copy_is_tiled_as_it_lies(device):
    """The layer reads every other pixel, so its input has rows that the copy does not have."""
    case = make_layer((3, 16, 5, 6), (8, 16, 1, 1), 2, **LAST)
    input, weight, *_ = case.make_tensors(device)
    epilogue = stages.store(), stages.reduce_mean()
    iter_mappings(
        Program("forward", (stages.add(input.flip(0)),), epilogue, case.params), input, weight
    )


@pytest.mark.parametrize("kind", ["inference", "gradient", "batch", "groups"])
@pytest.mark.parametrize("shape", [(2, 40, 17, 19), (5, 4, 1, 1), (1, 1, 3, 4)], ids=str)
@pytest.mark.parametrize("layout", [make_channels_last, torch.clone])
def test_pointwise(device, shape, kind, layout):
    (x,) = make_integers(device, shape, dtype=torch.bfloat16)
    program = Program("pointwise", (), tuple(make_chain(kind, device, shape)))
    assert_as_reference(program, layout(x), kernel="pointwise")


@pytest.mark.parametrize("momentum", [0.25, None])
def test_running_statistics(device, momentum):
    x, mean, variance = make_integers(device, (3, 5, 4, 6), (5,), (5,))
    moments = stages.reduce_moments(0, (mean, variance, torch.tensor(4, device=device)), momentum)
    assert_as_reference(Program("pointwise", (), (moments,)), x, kernel="pointwise")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_constant_channel_has_no_variance(device, dtype):
    (levels,) = make_normals(device, (16,), dtype=dtype)
    x = make_channels_last((100 * levels)[:, None, None].expand(5, 16, 11, 13))
    with expect_kernels():
        mean, variance = fused.run_pointwise(x, [stages.reduce_moments()])
    assert_exact([mean, variance], [100 * levels, 0 * levels])


def test_two_billion_pixels_are_counted_in_64_bits():
    x = torch.empty(2**11, 1, 2**10, 2**10, device="meta")
    plan = fused.FUSED_OPS["pointwise"](
        Program("pointwise", (), (stages.reduce_moments(),)), x
    ).plan(H100, [])
    assert [launch.int64_index for launch in plan.launches] == [True, True]


def test_a_store_into_a_slice_leaves_the_rest(device):
    input, weight, *_ = LAYERS["1x1"].make_tensors(device)
    whole = make_channels_last(input.new_full((3, 56, 5, 7), 7))
    program = Program("forward", (), (stages.store(into=whole[:, 8:48]),))
    assert_as_reference(program, input, weight)
    assert (whole[:, :8] == 7).all() and (whole[:, 48:] == 7).all()


@pytest.mark.parametrize("channels", [24, 4])
def test_a_second_product(device, channels):
    case = make_layer((3, channels, 5, 7), (40, channels, 1, 1), **LAST)
    input, weight, _, _, grad = case.make_tensors(device)
    (matrix,) = make_integers(device, (channels, stages.MATRIX_PARTS * channels), dtype=input.dtype)
    epilogue = stages.add_product(input, matrix), stages.store()
    iter_mappings(
        Program("backward", (), epilogue, needs=(True, False, False)), input, weight, grad
    )


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 12, 7, 9), POOL),
        ((2, 4, 4, 5, 3), ((3, 2, 1), *POOL)),
        ((2, 4, 3, 5, 3), ((2, 2, 0), (2, 1, 1), (1, 1, 0))),  # It leaves one frame.
    ],
)
def test_pooling_and_its_gradient(device, shape, window):
    x, _, _, vector, _ = make_operands(device, shape)
    x[0, 0, 2, 2], x[1, 0] = torch.nan, -torch.inf
    pool = stages.mul_vector(vector), stages.max_pool(window, taps=True), stages.store()
    assert_as_reference(Program("pointwise", (), pool), x, kernel="max_pool")
    taps, pooled = fused.run_pointwise(x, pool[1:])
    zeros, grad = x.new_zeros(()).expand(x.shape), pooled.nan_to_num(neginf=0) + 3
    unpool = stages.unpool(grad, taps, window), stages.store()
    with expect_kernels():
        actual = fused.run_pointwise(zeros, unpool)
    leaf = x.cpu().double().requires_grad_()
    y = getattr(torch, f"max_pool{len(window)}d")(leaf, *zip(*window, strict=True))
    assert_exact(actual, torch.autograd.grad(y, leaf, grad.cpu().double()))
    assert_exact(actual, stages.run_stages(zeros, unpool, x.dtype)[1])


#: PyTorch's own derivatives of these are not good to fp64: one has 1/6 in fp32, and one cancels.
EXACT_FORMS = {
    "hardsigmoid": lambda x, _: torch.nn.functional.relu6(x + 3) / 6,
    "gelu_tanh": lambda x, _: x * torch.sigmoid((8 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_gradients(device, name, dtype):
    x = torch.linspace(-8, 8, 65, device=device, dtype=dtype).view(1, 5, 13, 1)
    chain = stages.load_aux(x), stages.mul_activation_grad(name, 0.2), stages.store()
    with expect_kernels():
        (actual,) = fused.run_pointwise(torch.ones_like(x), chain)
    leaf = x.cpu().double().requires_grad_()
    forward = EXACT_FORMS.get(name, ACTIVATIONS[name].forward)
    (expected,) = torch.autograd.grad(forward(leaf, 0.2).sum(), leaf)
    eps = torch.finfo(dtype).eps
    atol = 1e-6 if dtype.itemsize == 2 else 8 * eps
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=eps, atol=atol)


def test_an_operand_of_another_size_is_refused(device):
    x, vector = make_integers(device, (2, 4, 3, 3), (3,))
    with pytest.raises(RuntimeError, match=r"fit the size \[4\], but got one of size \[3\]"):
        fused.run_pointwise(x, [stages.add_vector(vector), stages.store()])


def test_a_program_survives_as_text():
    epilogue = *make_chain("inference", "cpu", (2, 4, 3, 3)), stages.max_pool(POOL, True)
    params = LAYERS["upsampling"].params
    program, *_ = Program(
        "backward", epilogue[:2], epilogue, params, (True,) * 3
    ).extract_operands()
    assert from_text(to_text(program)) == program


@pytest.mark.parametrize("is_conv", [False, True])
def test_5d_operands_whose_frames_are_not_stacked(device, is_conv):
    shapes = (2, 8, 3, 4, 4), (8, 8, 1, 1, 1), (1, 8, 3, 1, 4), (2, 1, 1, 2, 1), (2, 8, 3, 3, 4)
    input, weight, by_frame, by_row, buffer = make_integers(device, *shapes, dtype=torch.float16)
    chain = (stages.add(by_frame), stages.mul(by_row), stages.store(into=buffer[..., 1:, :]))
    first_rows = buffer[..., 0, :].clone()
    if is_conv:
        program, own = Program("forward", (), chain, make_default_params(3)), [weight]
    else:
        program, own = Program("pointwise", epilogue=chain), []
    assert_as_reference(program, input[..., 1:3, :], *own, kernel="restride")
    assert torch.equal(buffer[..., 0, :], first_rows)


@pytest.mark.parametrize(
    ("channels", "pattern"),
    [(24, "128x128w8.*fold2x2-tma1x"), (160, "extra64-tma1x.*tma_epilogue")],
)
def test_per_image_reductions_in_the_tiles_of_large_3d_layers(
    device, monkeypatch, channels, pattern
):
    monkeypatch.setattr(ConvOperands, "is_small", False)
    case = make_layer((2, 32, 2, 4, 6), (channels, 32, 2, 3, 3), 1, 1, **LAST)
    input, weight, _, _, output = case.make_tensors(device)
    tensor, _, by_image, vector, _ = make_operands(device, output.shape)
    chain = (stages.mul_vector(by_image), stages.load_aux(tensor), stages.store())
    program = Program("forward", (), (*chain, stages.reduce_norm_sums(vector, 1)), case.params)

    def choose(problem, pass_):
        names = (config.name for config in planning.list_candidates(problem, pass_, properties))
        return next(name for name in names if re.search(pattern, name))

    with simulate_small_device(device) as properties, context.override(chooser=choose):
        assert_as_reference(program, input, weight, kernel="gemm_fprop")
