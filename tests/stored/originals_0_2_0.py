"""The models and calls behind the files of 0.2.0, which commit c345bff wrote with torch 2.11."""

import originals
import torch
import torch.nn.functional as F
from originals import fill_weights, make_pattern
from torch import nn

import fastconv
from fastconv import stages
from fastconv.ops import fused
from fastconv.ops.layouts import get_memory_format
from fastconv.problem import ConvParams

VERSION, CONVOLUTION_COUNT, INPUT_SHAPE = "0.2.0", 8, (2, 3, 3)


class ScaledConv2d(nn.Conv2d):
    """Calls `F.conv2d` itself, so `convert` wraps its whole call."""

    def forward(self, x):
        return F.conv2d(x, self.weight * 0.5, self.bias, self.stride, self.padding)


class Network(nn.Module):
    """Reaches each binding, each field of `ConvParams` and each inference stage of 0.2.0."""

    def __init__(self, library=nn, **options):
        super().__init__()
        self.stem = library.Conv2d(2, 4, 3, padding=2, dilation=2, **options)
        self.batch_norm = nn.BatchNorm2d(4)
        self.dense = library.Conv2d(4, 4, 2, padding="same", bias=False, **options)
        self.group_norm = nn.GroupNorm(2, 4)
        self.depthwise = library.Conv2d(4, 4, 3, padding=1, groups=4, **options)
        self.gate = library.Conv2d(4, 4, 1, **options)
        self.scaled = ScaledConv2d(4, 2, 1)
        self.up = library.ConvTranspose2d(2, 2, 3, 2, output_padding=1, **options)
        self.temporal = library.Conv1d(2, 2, 3, padding=1, **options)
        self.temporal_up = library.ConvTranspose1d(2, 2, 2, 2, **options)

    def extract_features(self, x):
        x = F.max_pool2d(F.leaky_relu(self.batch_norm(self.stem(x)), 0.25), 3, 2, 1)
        x = self.depthwise(F.silu(self.group_norm(self.dense(x)))) * 0.5 + x
        return x * torch.sigmoid(self.gate(x.mean((2, 3), keepdim=True)))

    def forward(self, x):
        x = self.up(self.scaled(self.extract_features(x)))
        return self.temporal_up(torch.tanh(self.temporal(x.flatten(2))))


class CastNetwork(nn.Module):
    """Its fused calls round, and store in another dtype."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 1)

    def forward(self, x):
        return torch.relu(self.conv(x).half()).float()


def make_network(library=nn, **options):
    return fill_weights(Network(library, **options).double())


def make_tensor(*shape, dtype=torch.bfloat16):
    tensor = make_pattern(shape, dtype)
    return tensor.to(memory_format=get_memory_format(len(shape), channels_last=True))


def run_plain_calls():
    originals.run_plain_calls()
    originals.run_training_call(
        "conv1d", [make_tensor(2, 16, 32), make_tensor(16, 16, 3)], {"stride": 2}
    )


def run_fused_calls():
    """The public entry points, then each kind of stage that a convolution takes."""
    x, weight = make_tensor(2, 16, 8, 8), make_tensor(16, 16, 3, 3)
    conv = nn.Conv2d(16, 16, 3, padding=1, bias=False)
    with torch.autocast("cpu", torch.bfloat16):
        for norm in (nn.BatchNorm2d(16), nn.GroupNorm(4, 16)):
            output = fastconv.conv_norm(x.clone().requires_grad_(), conv, norm, activation="relu")
            output.backward(x)
        with torch.no_grad():
            fastconv.conv_norm(x, conv, nn.BatchNorm2d(16).eval(), residual=x, activation="silu")

    vector, params = make_tensor(16, dtype=torch.float32), ConvParams(padding=(1, 1))
    normalize = stages.normalize(vector, vector + 1, vector + 2, None, 1e-5)
    activation = stages.activate("leaky_relu", 0.25)
    epilogue = [
        stages.mul(0.5),
        stages.add(x.clone()),
        stages.store(torch.float32),
        stages.reduce_mean(),
    ]
    fused.run_conv(x, weight, params, epilogue, [normalize, activation])
    fused.run_conv(
        x, weight, params, [stages.store(), stages.round_to(), stages.reduce_sum(by_image=True)]
    )

    keep, grad = stages.load_aux(x.clone(), vector, vector + 1, 1e-5), x.clone()
    prologue = [keep, stages.normalize_grad(vector + 1, None, [vector + 2, vector + 3], 1e-5)]
    epilogue = [
        keep,
        stages.mul_activation_grad("silu"),
        stages.store(),
        stages.reduce_norm_sums(vector),
    ]
    fused.run_conv_backward(grad, x, weight, params, (True, True, False), epilogue, prologue)
    taps = make_tensor(2, 16, 4, 4, dtype=torch.int8)
    unpool = stages.unpool(make_tensor(2, 16, 4, 4), taps, ((2, 2, 0), (2, 2, 0)))
    add_product = stages.add_product(x, make_tensor(16, stages.MATRIX_PARTS * 16))
    for stage in (unpool, add_product):
        arguments = grad, x, make_tensor(16, 16, 1, 1), ConvParams(), (True, False, False)
        fused.run_conv_backward(*arguments, [stage, stages.store()])
