"""`conv_norm` against the modules themselves in float64, over several steps."""

import copy

import pytest
import torch
from parity import expect_kernels, make_normals
from torch import nn

import fastconv
from fastconv import stages
from fastconv.ops import fused
from fastconv.ops.aten import apply_activation
from fastconv.stages.program import Program

CONVS = {
    "dense": lambda: nn.Conv2d(8, 16, 3, padding=1, bias=False),
    "strided with bias": lambda: nn.Conv2d(8, 16, 3, 2, 1),
    "depthwise": lambda: nn.Conv2d(8, 8, 3, 1, 1, groups=8, bias=False),
    "grouped": lambda: nn.Conv2d(8, 16, 3, 1, 1, groups=2, bias=False),
    "transposed": lambda: nn.ConvTranspose2d(8, 8, 2, 2, bias=False),
    "widening": lambda: nn.Conv2d(8, 32, 1, bias=False),
    "strided widening": lambda: nn.Conv2d(8, 32, 1, 2, bias=False),
}


def make_frozen_norm(channels):
    return nn.BatchNorm2d(channels).eval()


NORMS = {
    "cumulative": lambda c: nn.BatchNorm2d(c, momentum=None),
    "no affine": lambda c: nn.BatchNorm2d(c, affine=False, momentum=0.7),
    "no running statistics": lambda c: nn.BatchNorm2d(c, track_running_stats=False).eval(),
    "eval": make_frozen_norm,
    "eval without gradients": lambda c: make_frozen_norm(c).requires_grad_(False),
    "without gradients": lambda c: nn.BatchNorm2d(c).requires_grad_(False),
    "group": lambda c: nn.GroupNorm(4, c),
    "one group": lambda c: nn.GroupNorm(1, c, affine=False),
}


def make_block(conv, norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    conv = CONVS[conv]()
    modules = nn.ModuleList([conv, norm(conv.out_channels)])
    with torch.no_grad():
        for tensor in (*modules[1].parameters(), *modules[1].buffers()):
            if tensor.ndim:
                tensor.uniform_(0.5, 1.5)
        if modules[1].weight is not None:
            modules[1].weight[0] = 0  # As the last norm of a residual block often starts.
        conv.weight.copy_(conv.weight.bfloat16())
    return modules


def run_unfused(x, conv, norm, residual=None, activation=None):
    y = norm(conv(x))
    return apply_activation(y if residual is None else y + residual, activation, 0.01)


def run_steps(function, modules, x, dtype, add, activation, count=1, output_grad=None):
    """Outputs, gradients and buffers, by name. In 16 bits the weights are fp32, under autocast."""
    modules = copy.deepcopy(modules).to(x.device, torch.promote_types(dtype, torch.float32))
    with torch.no_grad():
        shape = copy.deepcopy(modules[0]).to("meta")(x.to("meta", modules[0].weight.dtype)).shape
    found = {}
    for step in range(count):
        residual, grad = (t.bfloat16().to(dtype) for t in make_normals(x.device, shape, shape))
        input = (x * 2**step).to(dtype).requires_grad_()
        residual = residual.requires_grad_() if add else None
        with torch.autocast(x.device.type, dtype, enabled=dtype.itemsize == 2):
            output = function(input, *modules, residual=residual, activation=activation)
        output.backward(grad if output_grad is None else output_grad.to(output))
        found |= {f"output {step}": output, f"input {step}": input.grad}
        found[f"residual {step}"] = residual.grad if add else None
    found |= {name: parameter.grad for name, parameter in modules.named_parameters()}
    found |= dict(modules.named_buffers())
    return {name: t.detach().double().cpu() for name, t in found.items() if t is not None}


def make_inputs(device, size=6, mean=0.0):
    (x,) = make_normals(device, (4, 8, size, size))
    return (x + mean).bfloat16().double().contiguous(memory_format=torch.channels_last)


def assert_matches_float64(device, modules, *options):
    with expect_kernels("fprop", "wgrad") as names:
        actual = run_steps(
            fastconv.conv_norm, modules, make_inputs(device), torch.float64, *options, 2
        )
    expected = run_steps(run_unfused, modules, make_inputs("cpu"), torch.float64, *options, 2)
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)
    assert "pointwise" in names


@pytest.mark.parametrize("conv", list(CONVS)[:-1])
def test_each_kind_of_layer(device, conv):
    assert_matches_float64(device, make_block(conv), True, "relu")


@pytest.mark.parametrize(("add", "activation"), [(True, "silu"), (False, "relu6")])
@pytest.mark.parametrize("norm", NORMS)
def test_each_kind_of_norm(device, norm, add, activation):
    assert_matches_float64(device, make_block("widening", NORMS[norm]), add, activation)


@pytest.mark.parametrize("activation", [None, "leaky_relu", "gelu", "hardswish", "sigmoid"])
@pytest.mark.parametrize("add", [False, True])
def test_each_activation(device, activation, add):
    assert_matches_float64(device, make_block("widening"), add, activation)


def assert_at_most_twice_pytorchs_error(modules, x, dtype, *options):
    """In every result, and with the same bits each time. Returns the kernels that ran."""
    with expect_kernels() as names:
        ours = run_steps(fastconv.conv_norm, modules, x, dtype, *options)
    again = run_steps(fastconv.conv_norm, modules, x, dtype, *options)
    theirs = run_steps(run_unfused, modules, x, dtype, *options)
    for name, exact in run_steps(run_unfused, modules, x, torch.float64, *options).items():
        assert torch.equal(ours[name], again[name])
        # A result that is exact but for fp32's own rounding has no error to double.
        rounding = 4 * torch.finfo(torch.float32).eps * exact.norm()
        error, usual = ((found[name] - exact).norm() for found in (ours, theirs))
        assert error <= max(2 * usual, rounding), name
    return names


@pytest.mark.parametrize("data", ["plain", "large mean", "constant channels"])
@pytest.mark.parametrize(
    ("conv", "dtype", "add", "activation"),
    [
        ("widening", torch.bfloat16, True, "silu"),
        ("widening", torch.bfloat16, False, None),
        ("strided widening", torch.bfloat16, False, "gelu"),
        ("widening", torch.float16, True, "silu"),
        ("depthwise", torch.bfloat16, False, "silu"),
    ],
    ids=str,
)
def test_the_error_is_at_most_twice_pytorchs(device, conv, dtype, add, activation, data):
    """On smooth activations: at ReLU's kink, a single element would decide the comparison."""
    modules = make_block(conv)
    x = make_inputs(device, 14 if "widening" in conv else 6, 200.0 * (data == "large mean"))
    if data == "constant channels":
        x[:, :2] = 3.0
        modules[0].weight.data[1, 2:] = modules[0].weight.data[2] = 0
    names = assert_at_most_twice_pytorchs_error(modules, x, dtype, add, activation)
    assert ("gram" in names) == (dtype == torch.bfloat16 and "widening" in conv)


@pytest.mark.parametrize(
    ("shared", "own", "mean", "noise"),
    [
        (0, 1, 0, 0.1),
        (10, 1, 0, 0.1),
        (30, 1, 0, 0),
        (300, 1, 0, 0.1),
        (10, 1, 50, 0),
        (30, 0, 0, 0),
    ],
)
def test_a_widening_layers_sums_may_cancel(device, shared, own, mean, noise):
    """The gradient follows the output, and the weights reject what the input's channels share.

    With nothing of their `own`, the channels are identical.
    """
    modules = make_block("widening")
    weight = modules[0].weight.data
    weight.copy_((weight - weight.mean(1, keepdim=True)).bfloat16())
    x = make_inputs("cpu", 14)
    x = (own * x + shared * x[:, :1].flip(0) + mean).bfloat16().double()
    grad = run_unfused(x, *copy.deepcopy(modules).double()).detach()
    grad = (grad + noise * grad.flip(0)).bfloat16()
    options = torch.bfloat16, False, None, 1, grad
    assert "widening_mix" in assert_at_most_twice_pytorchs_error(modules, x.to(device), *options)


def test_a_widening_layers_variance_may_cancel_over_long_sums(device, monkeypatch):
    """Each program sums as many pixels as in a real layer, and the channels fill several tiles."""
    monkeypatch.setattr("fastconv.planning.conv1x1_bn._count_gram_splits", lambda *_: 1)
    signal, x, weight = make_normals(device, (4, 1, 20, 19), (4, 72, 20, 19), (16, 72, 1, 1))
    x, weight = (x + 100 * signal).bfloat16(), (weight - weight.mean(1, True)).bfloat16()
    with expect_kernels() as names:
        variance = fused.run_program(
            Program("statistics", (), (stages.reduce_moments(),)), x, weight
        )[1]
    assert "gram" in names
    y = nn.functional.conv2d(x.double(), weight.double())
    exact, usual = (t.double().var((0, 2, 3), correction=0) for t in (y, y.bfloat16()))
    assert (variance - exact).norm() <= (usual - exact).norm()


def test_inference_is_one_convolution(device):
    conv, norm = make_block("strided with bias", make_frozen_norm).to(device, torch.float64)
    x = make_inputs(device)
    with torch.no_grad():
        options = {"residual": conv(x), "activation": "silu"}
        with expect_kernels("fprop") as names:
            actual = fastconv.conv_norm(x, conv, norm, **options)
        torch.testing.assert_close(actual, run_unfused(x, conv, norm, **options))
    assert "pointwise" not in names


ALTERED = {
    "no count": (nn.BatchNorm2d(16, momentum=None), {"num_batches_tracked": None}),
    "a count in a vector": (nn.BatchNorm2d(16), {"num_batches_tracked": torch.ones(1)}),
    "no variance": (nn.BatchNorm2d(16), {"running_var": None}),
    "no epsilon": (nn.BatchNorm2d(16, eps=0), {}),
    "another dtype": (nn.BatchNorm2d(16).double(), {}),
    "uneven groups": (nn.GroupNorm(4, 16), {"num_groups": 5}),
}


@pytest.mark.parametrize("name", ALTERED)
def test_an_altered_norm_does_as_the_module_does(device, name):
    conv, x = make_block("dense")[0].to(device), make_inputs(device).float()

    def get_outcome(function):
        norm, changes = copy.deepcopy(ALTERED[name])
        for attribute, value in changes.items():
            setattr(norm, attribute, value)
        try:
            return function(x, conv, norm.to(device)).tolist(), str(norm.state_dict())
        except (RuntimeError, ValueError) as error:
            return repr(error)

    assert get_outcome(fastconv.conv_norm) == get_outcome(run_unfused)


def test_a_layer_of_another_dtype_is_an_error(device):
    conv, norm = make_block("dense").to(device)
    with torch.autocast(device, torch.bfloat16), pytest.raises(RuntimeError, match=r"type"):
        fastconv.conv_norm(make_inputs(device), conv, norm)


def test_one_value_a_channel_is_an_error(device):
    conv, norm = make_block("widening").to(device)
    with pytest.raises(ValueError, match="Expected more than 1 value per channel"):
        fastconv.conv_norm(torch.ones(1, 8, 1, 1, device=device), conv, norm)


def test_a_second_derivative_is_refused(device):
    x = make_inputs(device).requires_grad_()
    output = fastconv.conv_norm(x, *make_block("widening").to(device, x.dtype))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(output.square().sum(), x, create_graph=True)


def test_other_modules_and_hooks_are_called_as_they_are(device):
    conv, norm = make_block("dense").to(device, torch.float64)
    x, hooked = make_inputs(device), copy.deepcopy(norm)
    hooked.register_forward_hook(lambda _, args, output: output * 2)
    for module in (hooked, nn.InstanceNorm2d(16)):
        actual = fastconv.conv_norm(x, conv, module, activation="relu")
        assert torch.equal(actual, module(conv(x)).relu())
    row = x.new_ones(6)
    assert torch.equal(fastconv.conv_norm(x, conv, norm, residual=row), norm(conv(x)) + row)


@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize("converted", [False, True])
def test_a_replaced_method_is_called(device, monkeypatch, converted, on_class):
    conv, norm = make_block("dense").to(device, torch.float64)
    x = make_inputs(device)
    if converted:
        fastconv.convert(conv)
    with expect_kernels("fprop") as names:
        fastconv.conv_norm(x, conv, norm)
    assert "pointwise" in names

    def convolve_circularly(*args):
        return nn.functional.conv2d(nn.functional.pad(args[-3], (1,) * 4, "circular"), args[-2])

    monkeypatch.setattr(nn.Conv2d if on_class else conv, "_conv_forward", convolve_circularly)
    torch.testing.assert_close(fastconv.conv_norm(x, conv, norm), norm(conv(x)))


@pytest.mark.parametrize("conv", ["dense", "widening"])
@pytest.mark.parametrize("activation", ["leaky_relu", "relu6"])
def test_the_caller_may_overwrite_a_result_that_pytorch_does_not_save(device, conv, activation):
    def overwrite_result_of(function):
        return lambda *args, **options: function(*args, **options).neg_()

    options = make_block(conv), make_inputs(device), torch.float64, True, activation
    with expect_kernels("fprop", "wgrad"):
        actual = run_steps(overwrite_result_of(fastconv.conv_norm), *options)
    torch.testing.assert_close(actual, run_steps(overwrite_result_of(run_unfused), *options))
