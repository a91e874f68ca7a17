"""Precision, TF32, repeatability, and where NaN and infinity may go."""

import functools

import pytest
import torch
import torch.nn.functional as F
from parity import (
    assert_exact,
    assert_parity,
    compute_derivatives,
    each_algorithm,
    expect_kernels,
    make_integers,
    make_normals,
    to_channels_last,
    to_fp64,
    use_fp32_precision,
)

import fastconv

HALVES = [torch.float16, torch.bfloat16]


@each_algorithm
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_the_bias_gradient_is_summed_in_fp32(device, algorithm, dtype):
    tensors = make_integers(device, (1, 1, 80, 80), (1, 1, 3, 3), (1,), dtype=dtype)
    ones = torch.ones(1, 1, 40, 40, device=device, dtype=dtype)
    *_, db = assert_parity(tensors, grad=ones, stride=2, padding=1, algorithm=algorithm)
    assert db.item() == 1600


@each_algorithm
def test_partial_sums_may_leave_the_range_of_fp16(device, algorithm):
    x = torch.full((1, 40, 1, 1), 200.0, device=device, dtype=torch.float16)
    w = x.clone()
    w[:, 20:] *= -1
    with expect_kernels():
        assert fastconv.conv2d(x, w, x[0, :1, 0, 0], algorithm=algorithm).item() == 200


@each_algorithm
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 15), (torch.float64, 40)], ids=str)
def test_strict_sums_keep_every_bit(device, algorithm, dtype, bits):
    x, w, b = make_integers(device, (1, 3, 4, 5), (4, 3, 3, 3), (4,), dtype=dtype)
    with use_fp32_precision("ieee"):
        assert_parity([x + 2.0**-bits, w, b], algorithm=algorithm)
        assert_parity([x, w + 2.0**-bits, b], algorithm=algorithm)


@each_algorithm
def test_padded_dilated_pointwise_layer_without_tf32(device, algorithm):
    tensors = make_integers(device, (2, 5, 4, 6), (3, 5, 1, 1))
    with use_fp32_precision("ieee"):
        assert_parity(tensors, padding=1, dilation=2, algorithm=algorithm)


def test_the_tf32_flag_is_read_at_each_call(device):
    # TF32 keeps 10 bits after the point, so it takes this input for ones.
    x = torch.full((1, 64, 4, 4), 1 + 2**-15, device=device)
    w = torch.ones(64, 64, 3, 3, device=device)
    for precision, product in [("tf32", 1), ("ieee", 1 + 2**-15), ("tf32", 1)]:
        with use_fp32_precision(precision), expect_kernels():
            y = fastconv.conv2d(x[:, :16], w[:, :16], algorithm="implicit_gemm")
        assert y.unique().tolist() == [144 * product]


@pytest.mark.parametrize("switch", ["cudnn", "variable"])
def test_fp32_is_strict_wherever_pytorchs_is(device, monkeypatch, switch):
    grad = torch.ones(1, 16, 4, 4, device=device)
    tensors = [grad + 2**-15, grad.new_ones(16, 16, 1, 1)]
    convolve = functools.partial(fastconv.conv2d, algorithm="implicit_gemm")
    with use_fp32_precision("tf32"), expect_kernels("fprop", "wgrad"):
        assert compute_derivatives(convolve, tensors, grad)[0].unique().tolist() == [16]
        if switch == "cudnn":
            monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
        else:
            monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        actual = compute_derivatives(convolve, tensors, grad)
    assert_exact(actual, compute_derivatives(F.conv2d, to_fp64(tensors), grad.cpu().double()))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("size", [1, 3])
def test_tf32_rounds_and_does_not_truncate(device, size, layout):
    shapes = (1, 256, 6, 6), (32, 256, size, size), (1, 32, 7 - size, 7 - size)
    *tensors, grad = (
        t.abs().to(memory_format=layout) for t in make_normals(device, *shapes, dtype=torch.float32)
    )
    with use_fp32_precision("tf32"), expect_kernels():
        actual = compute_derivatives(fastconv.conv2d, tensors, grad)
    expected = compute_derivatives(F.conv2d, to_fp64(tensors), grad.cpu().double())
    for ours, exact in zip(actual, expected, strict=True):
        # Truncating one operand alone loses 3.5e-4 of each product on average.
        assert ((ours.cpu() - exact) / exact).mean().abs() < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(torch.float32, "ieee"), (torch.float32, "tf32"), *((d, "tf32") for d in HALVES)],
    ids=str,
)
@pytest.mark.parametrize(
    ("input", "weight", "stride"),
    [
        pytest.param((8, 128, 28, 28), (128, 128, 3, 3), 1, id="dense"),
        pytest.param((8, 256, 14, 14), (512, 256, 1, 1), 1, id="pointwise"),
        pytest.param((8, 96, 28, 28), (96, 1, 7, 7), 1, id="depthwise"),
        pytest.param((8, 3, 64, 64), (64, 3, 7, 7), 2, id="stem"),
    ],
)
def test_the_error_is_at_most_twice_pytorchs(input, weight, stride, dtype, precision):
    geometry = {"stride": stride, "padding": weight[2] // 2, "groups": input[1] // weight[1]}
    tensors = make_normals("cuda", input, weight, weight[:1], dtype=dtype)
    (grad,) = make_normals("cuda", F.conv2d(*tensors, **geometry).shape, dtype=dtype)

    def compute_results(function, cast):
        operands = [cast(t) for t in tensors]
        return compute_derivatives(lambda *t: function(*t, **geometry), operands, cast(grad))

    def compute_errors(function, cast):
        pairs = zip(compute_results(function, cast), exact, strict=True)
        return [((a - e).norm() / e.norm()).item() for a, e in pairs]

    exact = compute_results(F.conv2d, torch.Tensor.double)
    # cuDNN may decline TF32 where it is allowed, so its factors are rounded to as many bits.
    rounded = torch.float16 if (dtype, precision) == (torch.float32, "tf32") else dtype
    with use_fp32_precision(precision), expect_kernels():
        ours = compute_errors(fastconv.conv2d, torch.clone)
        theirs = compute_errors(F.conv2d, lambda t: t.to(rounded).to(dtype))
    assert all(a <= 2 * b for a, b in zip(ours, theirs, strict=True)), (ours, theirs)


@pytest.mark.parametrize("groups", [1, 8])
def test_the_same_inputs_give_the_same_bits(device, groups):
    input = (64, 8, 56, 56) if device == "cuda" else (2, 8, 6, 6)
    tensors = make_normals(device, input, (8, 8 // groups, 3, 3), (8,), dtype=torch.float32)
    with expect_kernels():
        first, *later = (
            compute_derivatives(lambda *t: fastconv.conv2d(*t, groups=groups), tensors)
            for _ in range(3)
        )
    for again in later:
        assert all(map(torch.equal, first, again))


NON_FINITE_LAYERS = {
    "dense": ((4, 4, 3, 3), {"padding": 1, "algorithm": "implicit_gemm"}),
    "direct": ((4, 4, 3, 3), {"padding": 1, "algorithm": "direct"}),
    "pointwise": ((4, 4, 1, 1), {}),
    "strided": ((4, 4, 3, 3), {"padding": 1, "stride": 2}),
    "grouped": ((4, 2, 3, 3), {"padding": 1, "groups": 2}),
    "depthwise": ((4, 1, 3, 3), {"padding": 1, "groups": 4}),
}


@pytest.mark.parametrize("layer", NON_FINITE_LAYERS)
@pytest.mark.parametrize(
    ("value", "dtype", "layout"),
    [
        pytest.param(torch.nan, torch.bfloat16, torch.clone, id="nan"),
        pytest.param(torch.inf, torch.float32, to_channels_last, id="inf"),
    ],
)
def test_non_finite_values_spread_as_in_pytorch(device, layer, value, dtype, layout):
    weight, options = NON_FINITE_LAYERS[layer]
    geometry = {key: options[key] for key in options.keys() - {"algorithm"}}
    x, w = make_integers(device, (3, 4, 6, 8), weight, dtype=dtype)
    (grad,) = make_integers(device, F.conv2d(*to_fp64([x, w]), **geometry).shape, dtype=dtype)
    for tensor in (x, grad):  # Next, in memory, to the images before and after.
        tensor[1, 0, 0, 0] = tensor[1, -1, -1, -1] = value
    with expect_kernels():
        actual = compute_derivatives(
            lambda *t: fastconv.conv2d(*t, **options), [layout(x), w], grad
        )
    expected = compute_derivatives(
        lambda *t: F.conv2d(*t, **geometry), to_fp64([x, w]), grad.cpu().double()
    )
    for ours, theirs in zip(actual[:2], expected[:2], strict=True):
        ours, theirs = ours.isfinite().cpu(), theirs.isfinite()
        assert not (ours & ~theirs).any()
        assert ours[0].all() and ours[2].all()
        if "groups" not in geometry and "stride" not in geometry:
            assert torch.equal(ours, theirs)
    assert not actual[2].isfinite().all()


def test_tf32_rounding_keeps_nan_and_finite_values_apart(device):
    # Rounding by adding to the bits would carry these NaNs into the sign, and leave zeros.
    bits = torch.tensor([0x7FFFFFFF, -1, 0x7F800000, 0x3F800000], dtype=torch.int32)
    x = bits.view(torch.float32).to(device).view(4, 1, 1, 1).repeat(1, 16, 3, 3)
    with use_fp32_precision("tf32"), expect_kernels():
        y = fastconv.conv2d(x, torch.ones(16, 16, 3, 3, device=device), algorithm="implicit_gemm")
    assert y[:2].isnan().all() and y[2].isposinf().all() and (y[3] == 144).all()
