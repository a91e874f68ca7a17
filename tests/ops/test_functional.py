"""What `conv2d` shares with ``F.conv2d`` besides arithmetic: layouts, strides and edge cases."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from parity import (
    assert_exact,
    assert_parity,
    compute_derivatives,
    each_algorithm,
    each_dtype,
    expect_kernels,
    expect_no_kernels,
    make_integers,
    to_channels_last,
    to_fp64,
)

import fastconv
from fastconv import testing

each_function = pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])


def embed_in_nans(tensor):
    """A copy with gaps in every dimension, cut from a buffer of NaN."""
    buffer = tensor.new_full([n + 3 for n in tensor.shape], torch.nan)
    return buffer[tuple(slice(1, n + 1) for n in tensor.shape)].copy_(tensor)


def copy_to_offset(tensor, offset=1):
    """A dense copy with NaN just before and after it."""
    buffer = tensor.new_full([tensor.numel() + 64], torch.nan)
    return buffer.as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor)


def reverse_strides(tensor):
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


VIEWS = {
    "gaps": embed_in_nans,
    "offset": copy_to_offset,
    "channels_last_offset": lambda t: copy_to_offset(to_channels_last(t) if t.ndim == 4 else t),
    "reversed": reverse_strides,
    "every_other": lambda t: torch.stack([t, t * torch.nan], -1)[..., 0],
    "broadcast": lambda t: t[:1].expand_as(t),
    "overlapping": lambda t: t.as_strided(t.shape, [1] * t.ndim),
}
#: Input, weight and output shapes with the geometry, for each kind of layer.
LAYERS = {
    "dense": ((2, 3, 5, 6), (4, 3, 3, 3), (2, 4, 5, 6), {"padding": 1}),
    "pointwise": ((2, 3, 4, 6), (4, 3, 1, 1), (2, 4, 4, 6), {}),
    "depthwise": ((2, 3, 5, 6), (3, 1, 3, 3), (2, 3, 5, 6), {"padding": 1, "groups": 3}),
}


@each_dtype
@each_algorithm
@each_function
def test_output_and_gradients(device, name, algorithm, dtype):
    tensors = make_integers(device, (2, 4, 5, 6), (4, 2, 3, 2), (4,), dtype=dtype)
    geometry = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2), "groups": 2}
    assert_parity(tensors, name=name, algorithm=algorithm, **geometry)


@each_algorithm
def test_no_pytorch_arithmetic_is_behind_any_pass(device, algorithm):
    tensors = make_integers(device, (1, 3, 5, 5), (4, 3, 3, 3), (4,))
    activities = [torch.profiler.ProfilerActivity.CPU]

    def run_on_shared_storage(function):
        with torch.profiler.profile(activities=activities) as profile:
            compute_derivatives(function, tensors)
        names = {event.name for event in profile.events() if event.name.startswith("aten::")}
        return {
            n for n in names if any(w in n for w in ("conv", "mm", "mul", "col", "fold", "sum"))
        }

    assert run_on_shared_storage(F.conv2d)
    assert not run_on_shared_storage(lambda *t: fastconv.conv2d(*t, algorithm=algorithm))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("layer", LAYERS)
def test_any_strides_and_offset(device, layer, view):
    input, weight, output, geometry = LAYERS[layer]
    tensors = make_integers(device, input, weight, weight[:1], output, dtype=torch.float16)
    *tensors, grad = map(VIEWS[view], tensors)
    assert_parity(tensors, grad=grad, **geometry)


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("size", [1, 3])
def test_one_shape_aligned_and_then_each_tensor_misaligned(device, size, groups):
    shapes = (1, 16, 4, 8), (16, 16 // groups, size, size), (16,), (1, 16, 4, 8)
    aligned = make_integers(device, *shapes, dtype=torch.float16)
    for moved in (None, 0, 1, 2, 3):
        *tensors, grad = (copy_to_offset(t) if i == moved else t for i, t in enumerate(aligned))
        assert_parity(tensors, grad=grad, padding=size // 2, groups=groups)


@pytest.mark.parametrize("weight", [(16, 16, 1, 1), (16, 16, 3, 3), (16, 1, 3, 3)], ids=str)
def test_aligned_rows_of_odd_width(device, weight):
    x, w = make_integers(device, (1, 16, 8, 32), weight, dtype=torch.float16)
    assert_parity([x[..., :17], w], groups=16 // weight[1])


@each_algorithm
@pytest.mark.parametrize(
    "loss",
    [lambda y: y.sum(), lambda y: torch.cat([y, y.detach()], 1).square().sum()],
    ids=["sum", "cat"],
)
def test_gradients_as_autograd_lays_them_out(device, algorithm, loss):
    tensors = make_integers(device, (2, 2, 4, 5), (3, 2, 3, 3), (3,), requires_grad=True)
    with expect_kernels("wgrad"):
        actual = torch.autograd.grad(loss(fastconv.conv2d(*tensors, algorithm=algorithm)), tensors)
    reference = to_fp64(tensors)
    assert_exact(actual, torch.autograd.grad(loss(F.conv2d(*reference)), reference))


@pytest.mark.parametrize(
    "virtual",
    [torch._neg_view, lambda t: torch._efficientzerotensor(t.shape, device=t.device)],
    ids=["negated", "zeros"],
)
def test_tensors_whose_values_are_not_in_their_memory(device, virtual):
    tensors = make_integers(device, (1, 2, 4, 5), (3, 2, 3, 3), (3,), (1, 3, 2, 3))
    for chosen in range(4):
        *views, grad = (virtual(t) if i == chosen else t for i, t in enumerate(tensors))
        assert_parity(views, grad=grad)


LAYOUTS = {
    "nchw": lambda t: t,
    "channels_last": to_channels_last,
    "channels_last_with_gaps": lambda t: to_channels_last(t.repeat(1, 2, 1, 1))[:, : t.shape[1]],
}


@each_function
@pytest.mark.parametrize(("input", "weight"), list(itertools.product(LAYOUTS, repeat=2)))
def test_output_layout_follows_stride_order(device, name, input, weight):
    x, w = make_integers(device, (2, 3, 4, 5), (3, 3, 2, 2))
    x, w = LAYOUTS[input](x), LAYOUTS[weight](w)
    y, _, dw = assert_parity([x, w], name=name)
    layout = torch.contiguous_format if input == weight == "nchw" else torch.channels_last
    assert y.is_contiguous(memory_format=layout)
    assert dw.stride() == torch.empty_like(w).stride()


@pytest.mark.parametrize("input", [(2, 1, 4, 5), (2, 3, 1, 1), (2, 3, 4, 5)], ids=str)
@pytest.mark.parametrize("moved", ["neither", "input", "weight"])
def test_output_layout_where_tensors_are_contiguous_both_ways(device, input, moved):
    x, w = make_integers(device, input, (4, input[1], 1, 1))
    x = to_channels_last(x) if moved == "input" else x
    w = to_channels_last(w) if moved == "weight" else w
    with expect_kernels():
        actual = fastconv.conv2d(x, w, padding=1)
    assert actual.stride() == F.conv2d(x.cpu(), w.cpu(), padding=1).stride()


@each_function
@pytest.mark.parametrize("layout", ["nchw", "channels_last"])
def test_empty_batch_gives_zero_gradients(device, name, layout):
    x, w, b = make_integers(device, (0, 3, 5, 5), (3, 3, 3, 3), (3,))
    tensors = [x, LAYOUTS[layout](w), b]
    actual = compute_derivatives(getattr(fastconv, name), tensors)
    assert_exact(actual, compute_derivatives(getattr(F, name), to_fp64(tensors)))
    assert not actual[2].any() and not actual[3].any()


def test_no_input_channels_give_no_output_channels(device):
    tensors = make_integers(device, (3, 0, 16, 16), (4, 0, 3, 3), (4,))
    actual = compute_derivatives(fastconv.conv2d, tensors)
    assert actual[0].shape == (3, 0, 14, 14)
    assert_exact(actual, compute_derivatives(F.conv2d, to_fp64(tensors)))


@each_algorithm
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("input", "weight", "geometry"),
    [
        pytest.param((1, 2, 5, 6), (3, 2, 2, 4), {"padding": "same"}, id="lopsided"),
        pytest.param(
            (1, 2, 5, 6),
            (2, 1, 4, 2),
            {"padding": "same", "dilation": (1, 3), "groups": 2},
            id="lopsided_dilated",
        ),
        pytest.param((1, 2, 11, 14), (2, 2, 3, 3), {"padding": 4}, id="padding_past_the_filter"),
        pytest.param((1, 1, 6, 6), (1, 1, 3, 3), {"stride": 2}, id="unread_border"),
        pytest.param((1, 1, 2, 2), (1, 1, 1, 1), {"stride": 2}, id="unread_pixels"),
        pytest.param((1, 2, 1, 1), (2, 2, 1, 1), {"stride": 3, "padding": 1}, id="nothing_read"),
    ],
)
def test_awkward_geometry(device, algorithm, input, weight, geometry):
    assert_parity(make_integers(device, input, weight, weight[:1]), algorithm=algorithm, **geometry)


def test_nothing_divides_a_tile(device):
    tensors = make_integers(device, (2, 33, 34, 41), (34, 33, 3, 3), (34,), dtype=torch.float16)
    assert_parity(tensors, stride=(2, 3), padding=(4, 5))


@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize("padding", [0, 1])
def test_wide_channels_last_layer(device, padding, dilation):
    input = (8, 128, 32, 32) if device == "cuda" else (1, 128, 6, 6)
    tensors = make_integers(device, input, (128, 128, 3, 3), dtype=torch.bfloat16)
    assert_parity([to_channels_last(t) for t in tensors], padding=padding, dilation=dilation)


@each_algorithm
def test_transposed_output_padding_beyond_the_stride(device, algorithm):
    geometry = {"stride": (2, 1), "dilation": (1, 3), "output_padding": (1, 2), "padding": 1}
    tensors = make_integers(device, (1, 2, 3, 4), (2, 3, 3, 2), (3,))
    assert_parity(tensors, name="conv_transpose2d", algorithm=algorithm, **geometry)


def test_arguments_are_left_as_they_were(device):
    tensors = make_integers(device, (1, 2, 4, 5), (3, 2, 1, 1), (3,), (1, 3, 4, 5))
    before = [t.clone() for t in tensors]
    assert_parity(tensors[:3], grad=tensors[3])
    assert_exact(tensors, before)


def test_each_call_returns_new_memory_and_sees_new_values(device):
    x, w = make_integers(device, (1, 2, 4, 5), (3, 2, 3, 3))
    with expect_kernels():
        first = fastconv.conv2d(x, w)
        w.data.neg_()  # Leaves the version counter alone, as some optimizers do.
        second = fastconv.conv2d(x, w)
    expected = F.conv2d(*to_fp64([x, w]))
    assert_exact([first, second], [-expected, expected])


def test_cpu_tensors_go_to_pytorch():
    tensors = make_integers("cpu", (1, 2, 4, 5), (3, 2, 3, 3), (3,))
    with expect_no_kernels():
        actual = compute_derivatives(fastconv.conv2d, tensors)
    assert_exact(actual, compute_derivatives(F.conv2d, tensors))


@pytest.mark.parametrize("dtype", [torch.int64, torch.complex64], ids=str)
def test_integers_and_complex_numbers_go_to_pytorch(dtype):
    tensors = make_integers("cpu", (1, 2, 4, 5), (3, 2, 3, 3), (3,), dtype=dtype)
    with testing.interpreted(), expect_no_kernels():
        actual = fastconv.conv2d(*tensors)
    assert torch.equal(actual, F.conv2d(*tensors))


def test_a_sparse_tensor_gets_pytorchs_error(device):
    x, w = make_integers(device, (1, 2, 4, 5), (3, 2, 3, 3))
    with pytest.raises(RuntimeError) as expected:
        F.conv2d(x.to_sparse(), w)
    with pytest.raises(expected.type) as actual:
        fastconv.conv2d(x.to_sparse(), w)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize("position", range(3))
def test_a_tensor_subclass_sees_pytorchs_function(device, position):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    tensors = make_integers(device, (1, 2, 4, 5), (3, 2, 3, 3), (3,))
    tensors[position] = tensors[position].as_subclass(Watched)
    with expect_no_kernels():
        assert type(fastconv.conv2d(*tensors)) is Watched
    assert F.conv2d in seen


def test_the_default_device_and_dtype_do_not_matter(device):
    tensors = make_integers(device, (1, 2, 4, 7), (3, 2, 3, 3), (3,), (1, 3, 2, 5))
    expected = compute_derivatives(F.conv2d, to_fp64(tensors[:3]), tensors[3].cpu().double())
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"), expect_kernels():
            actual = compute_derivatives(fastconv.conv2d, tensors[:3], tensors[3])
    finally:
        torch.set_default_dtype(torch.float32)
    assert_exact(actual, expected)
