"""Small networks, and what tests of whole models share."""

import collections

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


def randomize_statistics(model, *inputs):
    """The model in eval mode, with batch norms that are far from the identity.

    Given inputs, their statistics are measured, which keeps a deep network's values in range.
    """
    with torch.no_grad():
        for norm in model.modules():
            if getattr(norm, "running_var", None) is not None:
                norm.momentum = 1.0
                norm.running_mean.normal_()
                norm.running_var.uniform_(0.5, 2.0)
                if norm.weight is not None:
                    norm.weight.uniform_(0.5, 1.5)
                    norm.bias.normal_(0.0, 0.3)
        if inputs:
            model.train()(*inputs)
    return model.eval()


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that run, by name; an in-place one counts as its plain twin."""

    def __enter__(self):
        super().__enter__()
        self.counts = collections.Counter()
        return self.counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__.strip("_")] += 1
        return func(*args, **(kwargs or {}))


class UNet(nn.Module):
    def __init__(self, width=4):
        super().__init__()

        def make_block(inputs, outputs):
            conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

        self.top, self.bottom = make_block(3, width), make_block(width, 2 * width)
        self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.merge, self.head = make_block(2 * width, width), nn.Conv2d(width, 2, 1)

    def forward(self, x):
        top = self.top(x)
        up = self.up(self.bottom(nn.functional.max_pool2d(top, 2)))
        return self.head(self.merge(torch.cat([top, up], 1)))
