"""Seeded random models that mix fusable layers with what makes fusing them unsafe."""

import random

import torch
import torch.nn.functional as F
from networks import randomize_statistics
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d

CHANNELS = 4
ACTIVATIONS = [
    F.relu,
    F.silu,
    F.leaky_relu,
    F.relu6,
    F.elu,
    lambda y: y.clamp(min=0),
    lambda y: y * y.sigmoid(),
    torch.relu_,
    lambda y: F.hardswish(y, inplace=True),
]


def view_per_channel(vector):
    return vector.view(1, -1, 1, 1)


# Each statement takes the model, the latest value, any earlier value, and a random integer. It
# returns the next value.


def convolve(m, y, other, choice):
    return m.convs[choice % len(m.convs)](y)


def convolve_earlier_value(m, y, other, choice):
    return convolve(m, other, y, choice) + y


def pad_and_convolve(m, y, other, choice):
    return F.conv2d(F.pad(y, (1, 1, 1, 1)), m.convs[0].weight)


def normalize(m, y, other, choice):
    return m.norms[choice % len(m.norms)](y)


def activate(m, y, other, choice):
    return ACTIVATIONS[choice % len(ACTIVATIONS)](y)


def combine(m, y, other, choice):
    return (torch.add, torch.mul, torch.Tensor.add_)[choice % 3](y, other)


def modulate(m, y, other, choice):
    if choice % 2:
        return convolve(m, other, y, choice // 2) * m.norms[2](y)
    return m.norms[2](y) * convolve(m, other, y, choice // 2) + other


def excite(m, y, other, choice):
    return y * m.convs[1](y.mean((2, 3), keepdim=True)).sigmoid()


def concatenate(m, y, other, choice):
    return m.merge(torch.cat([y, other], 1))


def concatenate_densely(m, y, other, choice):
    first = m.merge(torch.cat([other, y], 1))
    pieces = torch.cat([other, y, first.relu()], 1)
    return m.merge(pieces[:, CHANNELS:]) + pieces[:, :CHANNELS]


def split_and_swap(m, y, other, choice):
    first, second = convolve(m, y, other, choice).chunk(2, 1)
    return m.merge(torch.cat([first, second, second.sin(), first], 1))


def resample(m, y, other, choice):
    if choice % 2:
        return F.avg_pool2d(F.interpolate(y, scale_factor=2, mode="bilinear"), 2)
    mode = ("reflect", "replicate", "circular")[choice % 3]
    return F.conv2d(F.pad(y, (1, 1, 1, 1), mode), m.convs[0].weight) + y


def normalize_with_own_statistics(m, y, other, choice):
    source = (y, other, y.detach())[choice % 3]
    mean, variance = source.mean((0, 2, 3)), source.var((0, 2, 3))
    scale = m.gain * torch.rsqrt(variance + 0.1)
    return y * view_per_channel(scale) + view_per_channel(m.offset - mean * scale)


def checkpoint_block(m, y, other, choice):
    return checkpoint(lambda t: F.silu(m.convs[2](t)), y, use_reentrant=False)


def read_buffer(m, y, other, choice):
    norm = m.norms[choice % 2]
    buffer = (norm.running_mean, norm.running_var, norm.num_batches_tracked)[choice % 3]
    m.buffer_reads.append(buffer * 2)
    return y


def add_buffer_read(m, y, other, choice):
    return y - view_per_channel(m.buffer_reads[-1]) if m.buffer_reads else y


def write_buffers(m, y, other, choice):
    norm = m.norms[choice % 2]
    if choice % 3:
        torch._foreach_mul_([m.unused, norm.running_mean, norm.running_var], 0.5)
    else:
        norm.running_mean[:2].add_(1)
    return y


def write_weights(m, y, other, choice):
    torch._foreach_mul_([conv.weight.detach() for conv in m.convs], 0.5)
    return y


def write_earlier_value(m, y, other, choice):
    if choice % 3 == 0:
        other[:, :2].neg_()
    elif choice % 3 == 1:
        torch.broadcast_tensors(y, other)[1].mul_(0.5)
    else:
        F.dropout(other, training=False).add_(1)
    return y


FUSABLE = [convolve_earlier_value, pad_and_convolve, combine, excite, concatenate]
FUSABLE += [concatenate_densely, split_and_swap, resample, resample, modulate]
HAZARDS = [
    *(normalize_with_own_statistics, checkpoint_block, read_buffer, read_buffer),
    *(add_buffer_read, write_buffers, write_weights, write_earlier_value),
]


class RandomModel(nn.Module):
    """Blocks of a convolution, a norm and an activation, with other statements in between."""

    def __init__(self, seed, block_count=3):
        super().__init__()
        torch.manual_seed(seed)
        draw, c = random.Random(seed), CHANNELS
        depthwise = nn.Conv2d(c, c, 3, padding=1, groups=c, bias=False)
        self.convs = nn.ModuleList([nn.Conv2d(c, c, 3, padding=1), nn.Conv2d(c, c, 1), depthwise])
        others = nn.GroupNorm(2, c), FrozenBatchNorm2d(c)
        self.norms = nn.ModuleList([nn.BatchNorm2d(c), nn.BatchNorm2d(c), *others])
        self.merge = nn.Conv2d(2 * c, c, 1)
        self.gain, self.offset = nn.Parameter(torch.rand(c) + 0.5), nn.Parameter(torch.randn(c))
        self.register_buffer("unused", torch.ones(c))
        randomize_statistics(self)
        self.norms[0].momentum = self.norms[1].momentum = 0.3

        functions = []
        for function in [convolve, normalize, activate] * block_count:
            functions += [function] * (function is convolve or draw.random() < 0.8)
            functions += draw.choices(FUSABLE, k=draw.random() < 0.35)
            functions += draw.choices(HAZARDS, k=draw.random() < 0.5)
        self.statements = [
            (function, draw.randint(0, index), draw.randrange(1000))
            for index, function in enumerate(functions)
        ]
        self.returned = [*draw.sample(range(1, len(functions)), draw.randint(0, 2)), -1]
        self.hooked = draw.sample(["convs.0", "convs.1", "norms.0", "norms.2"], draw.randint(0, 2))
        self.buffer_reads = []

    def extra_repr(self):
        lines = (f"{f.__name__}({other}, {choice})" for f, other, choice in self.statements)
        return f"{'; '.join(lines)}\nreturned={self.returned}, hooked={self.hooked}"

    def forward(self, x):
        values, self.buffer_reads = [x], []
        for function, other, choice in self.statements:
            values.append(function(self, values[-1], values[other], choice))
        return [values[index] for index in self.returned] + self.buffer_reads
