"""The kernels that compute both gradients from one read of dy, against float64."""

import pytest
import torch
from forcing import make_layer, simulate_small_device
from parity import assert_exact, expect_kernels
from test_stages import assert_as_reference, make_chain, make_operands

from fastconv import planning, stages, testing
from fastconv.bench.sass import read_cubin
from fastconv.ops import aten, plain_conv
from fastconv.planning import backward
from fastconv.planning.device import DEVICES
from fastconv.runtime import context
from fastconv.runtime.target import get_device_properties
from fastconv.stages.program import Program

LAST, NEEDS = {"channels_last": True}, (True, True, False)


def make_depthwise(input, taps, *geometry, **options):
    taps = taps if isinstance(taps, tuple) else (taps, taps)
    return make_layer(input, (input[1], 1, *taps), *geometry, groups=input[1], **options)


LAYERS = {
    "depthwise": make_depthwise((2, 24, 5, 14), 3, 1, 1, **LAST),
    "depthwise strided": make_depthwise((3, 20, 7, 10), 3, 2, 1, **LAST),
    "depthwise 5x5 strided": make_depthwise((2, 6, 9, 8), 5, 2, 2, dtype=torch.float16, **LAST),
    "depthwise uneven": make_depthwise((2, 3, 8, 9), (2, 3), (3, 1), (0, 3), (1, 2), **LAST),
    "depthwise transposed": make_depthwise((2, 4, 3, 5), 4, 2, 1, transposed=True, **LAST),
    "depthwise skipping": make_depthwise((2, 2, 5, 4), 1, (2, 1), transposed=True, **LAST),
    "depthwise NCHW": make_depthwise((9, 2, 14, 24), 3, 1, 1),
    "depthwise NCHW strided": make_depthwise((5, 2, 9, 20), 3, 2, 1, dtype=torch.float32),
    "widening": make_layer((3, 24, 9, 11), (72, 24, 1, 1), **LAST),
    "narrowing": make_layer((2, 136, 9, 11), (20, 136, 1, 1), dtype=torch.float16, **LAST),
    "1x1 NCHW": make_layer((5, 70, 6, 10), (33, 70, 1, 1)),
    "1x1 transposed": make_layer((4, 10, 8, 8), (10, 40, 1, 1), transposed=True),
}


def iter_backward_configs(device, count):
    """Chooses `count` of the kernels for both gradients by name, one for each iteration."""
    for index in range(count):

        def choose(problem, pass_, index=index):
            if pass_ != "backward":
                return None
            properties = get_device_properties(torch.device(device))
            configs = backward.rank_configs(problem, properties)
            return configs[index * len(configs) // count].name

        with context.override(chooser=choose):
            yield


@pytest.mark.parametrize("name", LAYERS)
def test_both_gradients_are_exact(device, name):
    case = LAYERS[name]
    input, weight, _, _, grad = case.make_tensors(device)
    exact = (t.cpu().double() for t in (grad, input, weight))
    expected = aten.backward(*exact, case.params, (True,) * 3)
    with simulate_small_device(device):
        for _ in iter_backward_configs(device, 2):
            with expect_kernels("dgrad_wgrad") as names:
                actual = plain_conv.backward(grad, input, weight, case.params, (True,) * 3)
            # Where the blocks skip pixels of dy, the bias takes a launch of its own. Whether they
            # reach the last columns of a dy that is wider than dx depends on their width.
            if name != "depthwise uneven":
                assert ("pack" in names) == (name == "depthwise skipping")
            assert set(names[1:]) <= {"pack", "reduce"}
            assert_exact(actual, expected)


def make_norm_backward_stages(device, shape):
    """What a batch norm and a ReLU after the layer make of dy. It is not zero in the padding."""
    _, kept, _, vector, variance = make_operands(device, shape)
    return (
        stages.load_aux(kept, vector, variance, 0.25),
        stages.mul_activation_grad("relu", 0, vector, vector),
        stages.normalize_grad(variance * 0 + 0.75, vector, (vector, vector * 0), 0.25),
    )


@pytest.mark.parametrize(
    ("name", "by_image"),
    [
        *((name, False) for name in ("depthwise", "depthwise strided", "widening", "narrowing")),
        ("narrowing", True),
    ],
)
def test_a_prologue_on_dy_and_an_epilogue_on_dx(device, name, by_image):
    case = LAYERS[name]
    input, weight, _, _, grad = case.make_tensors(device)
    epilogue = make_chain("gradient", device, input.shape)
    if by_image:
        epilogue[-1] = stages.reduce_sum(by_image=True)
    program = Program(
        "backward",
        make_norm_backward_stages(device, grad.shape),
        tuple(epilogue),
        case.params,
        NEEDS,
    )
    with simulate_small_device(device):
        for _ in iter_backward_configs(device, 1):
            names = assert_as_reference(program, input, weight.float(), grad)
    assert names[0].endswith("dgrad_wgrad") and "pack" not in names


@pytest.mark.parametrize("name", ["depthwise NCHW", "1x1 NCHW"])
def test_a_relu_masks_dy_in_nchw(device, name):
    case = LAYERS[name]
    input, weight, _, mask, grad = tensors = case.make_tensors(device)
    for _ in iter_backward_configs(device, 1):
        with expect_kernels("dgrad_wgrad"):
            actual = plain_conv.backward(grad, input, weight, case.params, NEEDS, mask)[:2]
    input, weight, _, mask, grad = (t.cpu().double() for t in tensors)
    assert_exact(actual, aten.backward(grad, input, weight, case.params, NEEDS, mask)[:2])


@pytest.mark.parametrize("name", ["depthwise strided", "widening"])
def test_a_nan_in_dy_or_x_stays_inside_its_window_of_dx(device, name):
    case = LAYERS[name]
    input, weight, _, _, grad = case.make_tensors(device)
    grad[0, 1, 2, 2] = input[1, 0, 1, 1] = torch.nan
    for _ in iter_backward_configs(device, 1):
        with expect_kernels("dgrad_wgrad"):
            dx = plain_conv.backward(grad, input, weight, case.params, NEEDS)[0]
    exact = (t.cpu().double().contiguous() for t in (grad, input, weight))
    assert_exact([dx], aten.backward(*exact, case.params, NEEDS)[:1])


MODEL_LAYERS = {
    "depthwise": make_depthwise((128, 144, 56, 56), 3, 1, 1, **LAST),
    "depthwise strided": make_depthwise((128, 96, 112, 112), 3, 2, 1, **LAST),
    "depthwise NCHW": make_depthwise((128, 144, 56, 56), 3, 1, 1),
    "widening": make_layer((128, 64, 56, 56), (256, 64, 1, 1), **LAST),
    "narrowing NCHW": make_layer((128, 256, 56, 56), (64, 256, 1, 1)),
}


@pytest.mark.parametrize("name", MODEL_LAYERS)
def test_real_layers_read_dy_once_and_compile_without_faults(name):
    case = MODEL_LAYERS[name]
    input, weight, _, _, grad = case.make_tensors("cpu", fill=False)
    with testing.dry_run(90) as launches:
        plain_conv.backward(grad, input, weight, case.params, (True, True, "NCHW" in name))
    min_bytes = (2 * input.numel() + grad.numel()) * input.itemsize
    assert sum(launch.bytes_moved for launch in launches) < 1.1 * min_bytes
    code = read_cubin(launches[0].cubin)
    assert not code.spill_bytes and not code.may_race


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        ((), "gemm_dgrad_wgrad"),
        (("input_grad",), "resident_fprop"),
        (("weight_grad",), "resident_fprop"),
        (("input_grad", "weight_grad", "backward"), "gemm_dgrad_wgrad"),
        (("separate",), "resident_fprop"),
    ],
)
def test_names_decide_between_one_kernel_and_two(named, expected):
    case = MODEL_LAYERS["widening"]
    input, weight, _, _, grad = case.make_tensors("cpu", fill=False)

    def choose(problem, pass_):
        if pass_ == "backward" and "separate" in named:
            return "separate"
        default = planning.list_candidates(problem, pass_, DEVICES[90])[0]
        return default.name if pass_ in named else None

    with testing.dry_run(90, compile=False) as launches, context.override(chooser=choose):
        plain_conv.backward(grad, input, weight, case.params, NEEDS)
    assert launches[0].name == expected
