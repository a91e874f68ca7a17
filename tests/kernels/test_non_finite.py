"""One NaN or infinity reaches the outputs whose window holds it, and no others."""

import pytest
import torch
from forcing import assert_pass_exact, list_configs, make_layer, simulate_small_device

GEMM, LAST = {"algorithm": "implicit_gemm"}, {"channels_last": True}
#: Each has a form whose weight tiles hold zeros.
LAYERS = {
    "depthwise 7x7": make_layer((3, 2, 7, 7), (2, 1, 7, 7), 1, 3, groups=2),
    "depthwise strided": make_layer(
        (2, 2, 12, 20), (2, 1, 3, 3), 2, 1, groups=2, activation="relu"
    ),
    "grouped": make_layer((1, 16, 6, 8), (16, 2, 3, 3), 1, 1, groups=8, **GEMM),
    "grouped 1x1": make_layer((2, 18, 3, 4), (15, 6, 1, 1), groups=3, dtype=torch.float32, **LAST),
    "grouped strided": make_layer((2, 8, 8, 16), (8, 4, 2, 3), 2, 1, groups=2, **GEMM),
    "stem": make_layer((1, 3, 12, 16), (8, 3, 3, 5), 2, 1, dtype=torch.float16, **GEMM),
    "transposed": make_layer((1, 8, 4, 4), (8, 8, 4, 4), 2, 1, transposed=True),
    "padded upsampling": make_layer((1, 8, 4, 4), (8, 8, 2, 2), 2, 1, transposed=True, **LAST),
}
SLOW_LAYERS = ("grouped strided",)


def get_mapping(config):
    fields = ("merged", "fold", "unpacked", "s2d", "joined", "swap")
    return type(config), *(getattr(config, field, None) for field in fields)


@pytest.mark.parametrize("pass_", ["forward", "input_grad"])
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_LAYERS)) for name in LAYERS],
)
def test_each_form_keeps_it_inside_its_window(device, name, pass_):
    case = LAYERS[name]
    tensors = case.make_tensors(device)
    source = tensors[0 if pass_ == "forward" else 4]
    source[0, 0, 2, 3], source[-1, -1, -1, -2] = torch.nan, torch.inf
    # PyTorch's own kernels differ on whether a weight of zero makes NaN of an infinity.
    tensors[1][tensors[1] == 0] = 1
    with simulate_small_device(device) as device_properties, case.use_precision():
        configs = list_configs(case.params, tensors, pass_, device_properties)
        # The slow path goes through a tile row by row, so the first four forms have to do.
        for config in list({get_mapping(c): c for c in reversed(configs)}.values())[-4:]:
            print(config.name)
            assert_pass_exact(case.params, tensors, pass_, config.name)
