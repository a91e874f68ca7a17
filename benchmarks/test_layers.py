"""Each layer of layers.csv beside PyTorch: ``pytest benchmarks/test_layers.py -k resnet50``."""

import pytest
import torch

from fastconv.bench import compare
from fastconv.bench.entries import BenchEntry, group_by_case
from fastconv.bench.layers import read_layers
from fastconv.tuning import timing
from fastconv.tuning.cases import override_attributes

ENTRIES = [
    same[0]
    for pass_ in ("forward", "train")
    for same in group_by_case(BenchEntry(layer, pass_=pass_) for layer in read_layers()[0]).values()
]


class GpuClock:
    """Advances by the GPU's time for one call, so that the statistics are of that alone."""

    def __init__(self):
        self.seconds = 0.0

    def now(self):
        return self.seconds

    def measure(self, calls):
        self.seconds += timing.measure_graph_us(calls) / 1e6


CLOCK = GpuClock()


@pytest.mark.benchmark(timer=CLOCK.now)
@pytest.mark.parametrize("library", ["fastconv", "torch"])
@pytest.mark.parametrize("entry", ENTRIES, ids=str)
def test_layer(benchmark, entry, library):
    if (device := timing.find_gpu()) is None:
        pytest.skip("no GPU, so nothing is timed")
    benchmark.group = str(entry)
    benchmark.extra_info["roofline_us"] = entry.case.roofline_us
    with entry.case.activate(), override_attributes(torch.backends.cudnn, benchmark=True):
        tensors = compare.make_l2_rotation_inputs(entry.case, device)
        calls = compare.make_checked_calls(entry.case, tensors)
        benchmark.pedantic(CLOCK.measure, [calls[library]], rounds=3)
