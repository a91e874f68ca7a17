"""The samples with which PyTorch tests its own convolutions."""

import re
import sys

import pytest
import torch
import torch.nn.functional as F
from parity import assert_parity, each_algorithm, expect_no_kernels, run_python

import fastconv

NAMES = ("conv1d", "conv_transpose1d", "conv2d", "conv_transpose2d", "conv3d", "conv_transpose3d")
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def save_samples(path):
    from torch.testing._internal.common_methods_invocations import op_db

    def get_arguments(sample):
        return [t for t in (sample.input, *sample.args) if t is not None], sample.kwargs

    infos = {info.name.removeprefix("nn.functional."): info for info in op_db}
    samples = {
        n: [get_arguments(s) for s in infos[n].sample_inputs("cpu", torch.float32)] for n in NAMES
    }
    samples["errors"] = [
        (name, *get_arguments(error.sample_input), error.error_regex)
        for name in ("conv1d", "conv2d", "conv3d")
        for error in infos[name].error_inputs("cpu")
    ]
    torch.save(samples, path)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    pytest.importorskip("expecttest")
    # In another process, as importing them freezes torch.backends and reconfigures Hypothesis.
    path = tmp_path_factory.mktemp("opinfo") / "samples.pt"
    run_python(__file__, path)
    return torch.load(path)


def assert_samples_match(device, samples, name, algorithm):
    assert samples
    for tensors, geometry in samples:
        integers = [t.round().to(device) for t in tensors]
        assert_parity(integers, name=name, algorithm=algorithm, **geometry)


@each_algorithm
@pytest.mark.parametrize("name", NAMES[:4])
def test_samples(device, samples, name, algorithm):
    assert_samples_match(device, samples[name], name, algorithm)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "algorithm"),
    [("conv3d", "direct"), ("conv3d", "implicit_gemm"), ("conv_transpose3d", "implicit_gemm")],
)
def test_3d_samples(device, samples, name, algorithm):
    assert_samples_match(device, samples[name], name, algorithm)


def test_errors(device, samples):
    assert samples["errors"]
    for name, tensors, geometry, message in samples["errors"]:
        with pytest.raises(RuntimeError, match=message):
            getattr(F, name)(*tensors, **geometry)
        # PyTorch takes the convolution's rank from the weight, and blames the input.
        cause = re.sub(r".*\d-dimensional weight.*", f"{int(name[-2]) + 2}D weight", message)
        with expect_no_kernels(), pytest.raises(RuntimeError, match=cause):
            getattr(fastconv, name)(*(t.to(device) for t in tensors), **geometry)


if __name__ == "__main__":
    save_samples(sys.argv[1])
