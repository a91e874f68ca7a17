"""The models and calls behind the files of 0.3.0, which `write_files.py` wrote with torch 2.11."""

import torch
import torch.nn.functional as F
from originals import fill_weights, run_training_call
from originals_0_2_0 import make_tensor
from torch import nn

import fastconv
from fastconv import stages
from fastconv.ops import fused
from fastconv.problem import make_default_params

VERSION, CONVOLUTION_COUNT, INPUT_SHAPE = "0.3.0", 5, (2, 2, 2, 2)


class Network(nn.Module):
    """Reaches 3-D layers, causal padding, expressions and resampling, and then a 2-D layer."""

    def __init__(self, library=nn, **options):
        super().__init__()
        self.causal = library.Conv3d(2, 4, 2, **options)
        self.gain = nn.Parameter(torch.empty(4, 1, 1, 1))
        self.depthwise = library.Conv3d(4, 4, (2, 1, 2), groups=4, **options)
        self.norm = nn.InstanceNorm3d(4, affine=True)
        self.up = library.ConvTranspose3d(4, 2, (2, 1, 1), (2, 1, 1), **options)
        self.mix = library.Conv3d(2, 2, 1, bias=False, **options)
        self.planar = library.Conv2d(2, 2, 1, **options)

    def forward(self, x):
        x = self.causal(F.pad(x, (1, 0, 0, 1, 1, 0)))
        x = F.silu(F.normalize(x, dim=1) * self.gain)
        x = F.leaky_relu(self.norm(self.depthwise(F.pad(x, (1, 0, 0, 0, 1, 0), "replicate"))))
        x = self.mix(F.avg_pool3d(self.up(x), (2, 1, 1)))
        x = self.planar(x.flatten(2, 3))
        return F.interpolate(x + torch.sin(x).square(), scale_factor=2, mode="bilinear")


def make_network(library=nn, **options):
    return fill_weights(Network(library, **options).double())


def run_plain_calls():
    x, weight = make_tensor(2, 16, 4, 8, 8), make_tensor(16, 16, 3, 3, 3)
    run_training_call("conv3d", [x, weight, make_tensor(16)], {"padding": (0, 1, 1)})
    run_training_call("conv3d", [x, make_tensor(16, 1, 3, 3, 3)], {"padding": 1, "groups": 16})
    run_training_call("conv_transpose3d", [x.contiguous(), weight], {"stride": (1, 2, 2)})
    run_training_call("conv2d", [make_tensor(2, 16, 8, 8), make_tensor(32, 16, 1, 1)], {})


def run_fused_calls():
    """The pass "statistics", and the stages and paddings that 0.2.0 did not have."""
    x, weight = make_tensor(2, 16, 4, 8, 8), make_tensor(16, 16, 3, 3, 3)
    conv, norm = nn.Conv2d(16, 96, 1, bias=False), nn.BatchNorm2d(96)
    with torch.autocast("cpu", torch.bfloat16):
        fastconv.conv_norm(make_tensor(2, 16, 8, 8).requires_grad_(), conv, norm, activation="relu")
    causal = make_default_params(3)._replace(padding=(2, 1, 1), extra_padding=(-2, 0, 0))
    expression = stages.evaluate("mul:0,2;sin:6;value:7", [make_tensor(16, dtype=torch.float32)])
    fused.run_conv(x, weight, causal, [expression, stages.store(), stages.reduce_moments(1)])
