"""What the tests of fusion share."""

import contextlib
import logging

import torch
from networks import randomize_statistics
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._pytree import tree_leaves

import fastconv
from fastconv.bench.layers import LAYOUTS


class Net(nn.Module):
    """``function(self, x)``, with two convolutions, a batch norm and any further modules."""

    def __init__(self, function, **modules):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.a, self.b = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1, bias=False)
        self.bn = nn.BatchNorm2d(4)
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, x):
        return self.function(self, x)


def prepare_model(model):
    return randomize_statistics(model.double())


def make_input(*shape, layout=torch.contiguous_format):
    return torch.randn(shape or (2, 4, 6, 5), dtype=torch.float64).to(memory_format=layout)


def assert_same(model, fused, x):
    """The same values, dtypes and layouts, and the same writes to the input."""
    results = []
    for function in (fused, model):
        torch.manual_seed(0)
        with torch.no_grad():
            results.append((function(own := x.clone()), own))
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-10, equal_nan=True)
    for actual, expected in zip(*map(tree_leaves, results), strict=True):
        for layout in LAYOUTS.values():
            if isinstance(expected, torch.Tensor) and expected.ndim == 4:
                dense = expected.is_contiguous(memory_format=layout)
                assert not dense or actual.is_contiguous(memory_format=layout)


@contextlib.contextmanager
def capture_report_entries():
    """Collects the entries of the graphs that are rewritten meanwhile, from the log."""
    entries, logger = [], logging.getLogger("fastconv")

    def collect(record):
        entries.extend(e for report in record.args for e in getattr(report, "entries", ()))

    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addFilter(collect)
    try:
        yield entries
    finally:
        logger.removeFilter(collect)
        logger.setLevel(level)


def compile_without_codegen(module, inputs, mode, options, name):
    """Stands in for Inductor: our pass and its partition, after which operators run one by one."""

    def partition(joint, *args, **kwargs):
        if options:
            options["joint_custom_pre_pass"](joint.graph)
            options["joint_custom_post_pass"](joint.graph)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    return aot_autograd(fw_compiler=boxed_nop, partition_fn=partition)(module, inputs)


def format_entries(entries):
    """As ``"conv2d+relu, (add)"``, where what is left to PyTorch stands in brackets."""
    calls = (("+".join(entry.operators), entry.fused) for entry in entries)
    return ", ".join(text if fused else f"({text})" for text, fused in calls)


def fuse_and_check(model, x=None):
    """What the model is fused into, once that has given the model's own results."""
    fused = fastconv.fuse(prepare_model(model))
    with capture_report_entries() as entries:
        assert_same(model, fused, make_input() if x is None else x)
    return format_entries(entries)
