"""Running one pass of a layer in a configuration of the test's choice."""

import contextlib
from typing import NamedTuple
from unittest.mock import patch

import torch
from parity import assert_exact, expect_kernels, use_fp32_precision

from fastconv import planning
from fastconv.ops import aten, plain_conv
from fastconv.ops.plain_conv import make_conv_problem
from fastconv.planning.gemm import common as gemm
from fastconv.problem import ConvParams, get_output_shape
from fastconv.runtime import context, target

#: By rank.
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class LayerCase(NamedTuple):
    input: tuple
    weight: tuple
    params: ConvParams = ConvParams()
    dtype: torch.dtype = torch.bfloat16
    channels_last: bool = False
    tf32: bool = True

    def make_tensors(self, device, fill=True):
        """Input, weight, bias, residual and output gradient, of small whole numbers."""
        output = get_output_shape(self.input, self.weight, self.params)
        generator = torch.Generator().manual_seed(0)
        tensors = []
        for shape in (self.input, self.weight, output[1:2], output, output):
            layout = CHANNELS_LAST.get(len(shape) * self.channels_last, torch.contiguous_format)
            tensor = torch.empty(shape, dtype=self.dtype, device=device, memory_format=layout)
            tensors.append(
                tensor.copy_(torch.randint(-2, 3, shape, generator=generator)) if fill else tensor
            )
        return tensors

    def use_precision(self):
        return use_fp32_precision("tf32" if self.tf32 else "ieee")


def make_layer(input, weight, stride=1, padding=0, dilation=1, groups=1, **rest):
    rank = len(input) - 2
    per_axis = [v if isinstance(v, tuple) else (v,) * rank for v in (stride, padding, dilation)]
    rest.setdefault("extra_padding", (0,) * rank)
    options = {name: rest.pop(name) for name in ConvParams._fields if name in rest}
    return LayerCase(input, weight, ConvParams(*per_axis, groups, **options), **rest)


def list_configs(params, tensors, pass_, device_properties):
    input, weight, bias, residual, grad = tensors
    if pass_ == "forward":
        problem = make_conv_problem(input, weight, params, bias=bias, residual=residual)
    else:
        problem = make_conv_problem(input, weight, params, grad=grad)
    return planning.list_candidates(problem, pass_, device_properties)


def run_pass(params, tensors, pass_, backend=plain_conv):
    input, weight, bias, residual, grad = tensors
    if pass_ == "forward":
        return [backend.forward(input, weight, bias, residual, params)]
    needs = (pass_ == "input_grad", pass_ == "weight_grad", pass_ == "weight_grad")
    return [g for g in backend.backward(grad, input, weight, params, needs) if g is not None]


def assert_pass_exact(params, tensors, pass_, name):
    """Bit for bit, since sums of whole numbers are exact."""
    with context.override(chooser=lambda *_: name), expect_kernels():
        actual = run_pass(params, tensors, pass_)
    exact = [t if t is None else t.cpu().double().contiguous() for t in tensors]
    assert_exact(actual, run_pass(params, exact, pass_, aten))


@contextlib.contextmanager
def simulate_small_device(device="cpu"):
    """Offer small layers every path. Gives the device that they are then planned for."""
    actual = target.get_device_properties(torch.device(device))
    device_properties = actual._replace(
        multiprocessors=2
    )  # Small layers then take many waves, as large ones do.
    with patch.object(gemm, "TMA_WORK", 0), context.override(device_properties=device_properties):
        yield device_properties


def get_traits(config):
    """What a configuration has that another may lack: its tile, and each of its options."""
    options = config.traits
    tile = options.pop("tile")[:3]  # Stages follow from the depth of the sum and from the device.
    options["box"] = options.get("box") is not None
    return (type(config), tile), {(type(config), *option) for option in options.items()}
