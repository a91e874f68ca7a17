"""The models and calls behind the files of 0.1.0, which commit 5236674 wrote with torch 2.11.

The pickles name this module and its classes. Later releases' modules share its functions.
"""

import torch
from torch import nn

import fastconv
from fastconv.runtime import context

VERSION, CONVOLUTION_COUNT, INPUT_SHAPE = "0.1.0", 4, (2, 3, 3)


class Net(nn.Module):
    """Each thing that a fused model of 0.1.0 could hold."""

    def __init__(self, library=nn, **options):
        super().__init__()
        self.stem = library.Conv2d(2, 4, 3, padding=1, padding_mode="reflect", **options)
        self.dense = library.Conv2d(4, 4, 2, padding="same", bias=False, **options)
        self.norm = nn.BatchNorm2d(4)
        self.depthwise = library.Conv2d(4, 4, 3, padding=1, groups=4, **options)
        self.leaky = nn.LeakyReLU(0.25)
        self.up = library.ConvTranspose2d(4, 2, 3, 2, output_padding=1, **options)

    def forward(self, x, flip=False):
        x = self.stem(x)
        x = torch.relu(self.norm(self.dense(x)) + x)
        x = self.up(self.leaky(self.depthwise(x)))
        return x.flip(3) if flip else x


def make_network(library=nn, **options):
    return fill_weights(Net(library, **options).double())


def fill_weights(model):
    """Returns `model` in eval mode, with the same weights under every version of torch."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(make_pattern(tensor.shape))
        if name.endswith("running_var"):
            tensor.abs_().add_(1)
    return model.eval()


def make_pattern(shape, dtype=torch.float64):
    count = torch.Size(shape).numel()
    return ((torch.arange(count) * 5 % 7 - 3) / 4).view(shape).to(dtype)


def list_tuned_calls():
    """(function, tensors, options) of calls that differ in each part of a tuning key."""

    def make_tensors(*shapes, dtype=torch.float16, layout=torch.contiguous_format):
        tensors = [make_pattern(shape, dtype) for shape in shapes]
        return [t.to(memory_format=layout) if t.ndim == 4 else t for t in tensors]

    x, w, last = (1, 16, 4, 8), (16, 16, 3, 3), torch.channels_last
    residual = make_tensors(x, layout=last)[0]
    fused = {"padding": 1, "residual": residual}
    return [
        ("conv2d", make_tensors(x, (16, 16, 1, 1)), {}),
        (
            "conv2d",
            make_tensors(x, w, (16,), dtype=torch.bfloat16),
            {"stride": (1, 2), "padding": 1},
        ),
        ("conv2d", make_tensors(x, w, (16,), layout=last), {**fused, "activation": "relu"}),
        ("conv2d", make_tensors(x, w), {"dilation": (1, 2), "activation": "relu"}),
        ("conv2d", make_tensors(x, w), {"padding": 2, "activation": "silu"}),
        ("conv2d", make_tensors(x, w), {"activation": "leaky_relu", "negative_slope": 0.25}),
        (
            "conv2d",
            make_tensors(x, (16, 1, 2, 2), dtype=torch.float32),
            {"padding": "same", "groups": 16},
        ),
        ("conv2d", make_tensors((2, 2, 4, 8), (2, 2, 3, 3)), {"algorithm": "direct"}),
        ("conv_transpose2d", make_tensors(x, (16, 8, 3, 3)), {"stride": 2, "output_padding": 1}),
    ]


def run_training_call(function, tensors, options):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = getattr(fastconv, function)(*leaves, **options)
    torch.autograd.grad(output, leaves, torch.ones_like(output))


def run_plain_calls():
    for call in list_tuned_calls():
        run_training_call(*call)


def collect_passes(run_calls, ignored_passes=()):
    """Each (problem, pass) that `run_calls` plans for an H100, once and in order."""
    passes = {}

    def record_pass(problem, pass_):
        if pass_ not in ignored_passes:
            passes[problem, pass_] = None

    with fastconv.testing.dry_run(90, compile=False), context.override(chooser=record_pass):
        run_calls()
    return list(passes)
