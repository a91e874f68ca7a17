"""The `resample` kernel against PyTorch's operators and their gradients."""

import pytest
import torch
import torch.nn.functional as F
from parity import (
    assert_exact,
    compute_derivatives,
    expect_kernels,
    make_integers,
    make_normals,
    to_channels_last,
)

from fastconv import stages, testing
from fastconv.autograd.pooling import Resample
from fastconv.ops import fused

#: Each stage, and PyTorch's function.
CASES = {
    **{
        mode: (stages.pad(mode, [(2, 1), (0, 3)]), lambda x, m=mode: F.pad(x, (0, 3, 2, 1), m))
        for mode in stages.PADDING_MODES
    },
    **{
        f"{mode}_3d": (
            stages.pad(mode, [(2, 0), (1, 2), (0, 1)]),
            lambda x, m=mode: F.pad(x, (0, 1, 1, 2, 2, 0), m),
        )
        for mode in stages.PADDING_MODES
    },
    "average": (
        stages.sum_pool(((3, 2, 1), (2, 2, 0))),
        lambda x: F.avg_pool2d(x, (3, 2), 2, (1, 0)),
    ),
    "nearest": (stages.upsample("nearest", (2, 3)), lambda x: F.interpolate(x, None, (2, 3))),
    "linear": (
        stages.upsample("linear", (3, 2)),
        lambda x: F.interpolate(x, None, (3, 2), "bilinear"),
    ),
    "aligned": (
        stages.upsample("aligned", (2, 3)),
        lambda x: F.interpolate(x, None, (2, 3), "bilinear", True),
    ),
    "average_3d": (
        stages.sum_pool(((2, 1, 1), (3, 2, 1), (2, 2, 0))),
        lambda x: F.avg_pool3d(x, (2, 3, 2), (1, 2, 2), (1, 1, 0)),
    ),
    "nearest_3d": (
        stages.upsample("nearest", (2, 1, 2)),
        lambda x: F.interpolate(x, None, (2, 1, 2)),
    ),
    "linear_3d": (
        stages.upsample("linear", (2, 2, 1)),
        lambda x: F.interpolate(x, None, (2, 2, 1), "trilinear"),
    ),
    "aligned_3d": (
        stages.upsample("aligned", (2, 1, 1)),
        lambda x: F.interpolate(x, None, (2, 1, 1), "trilinear", True),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_pytorch(device, name):
    stage, function = CASES[name]
    shapes = [(2, 3, 4, 5), *([(1, 2, 1, 2), (1, 2, 2, 1)] if "upsample" in stage.kind else [])]
    for x in make_normals(device, *([(2, 2, 3, 4, 2)] if "3d" in name else shapes)):
        expected = compute_derivatives(function, [x])
        with expect_kernels() as names:
            actual = compute_derivatives(lambda x: Resample.apply(x, stage, x.dtype), [x])
        assert "resample" in names
        torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)
        # On a device without our kernels, the stage's reference runs.
        if stage.kind != "sum_pool":
            (grad,) = make_integers(device, expected[0].shape, dtype=x.dtype)
            pairs = (x, stage), (grad, stages.transpose_resampling(stage))
            references = [stages.run_stages(input, [s], x.dtype)[0] for input, s in pairs]
            torch.testing.assert_close(references, expected, rtol=1e-12, atol=1e-12)


def test_tiles_away_from_the_border_skip_no_tap_that_they_need(device):
    """The tiles of this plane hold 4 rows, so some have no row that the padding repeats."""
    (x,) = make_integers(device, (1, 1, 19, 64))
    stage = stages.pad("reflect", [(4, 3), (1, 1)])
    with expect_kernels():
        actual = compute_derivatives(lambda x: Resample.apply(x, stage, x.dtype), [x])
    assert_exact(actual, compute_derivatives(lambda x: F.pad(x, (1, 1, 4, 3), "reflect"), [x]))


def make_program(stage, x, vector):
    """A prologue that is not 0 at 0, and an epilogue with a tensor operand and a reduction."""
    shape = stages.infer_shape(stage, x.shape)
    other = to_channels_last(x.new_ones(shape))
    prologue = stages.add_vector(vector), stages.activate("relu")
    return [*prologue, stage, stages.add(other), stages.store(), stages.reduce_sum(by_image=True)]


@pytest.mark.parametrize("name", ["reflect", "nearest", "replicate_3d"])
def test_stages_run_before_and_after(device, name):
    x, vector = make_integers(device, (2, 3, 3, 5, 4) if "3d" in name else (2, 3, 8, 9), (3,))
    for stage in CASES[name][0], stages.transpose_resampling(CASES[name][0]):
        program = make_program(stage, x, vector + 3)
        with expect_kernels():
            actual = fused.run_pointwise(x, program)
        assert_exact(actual, stages.run_stages(x, program, x.dtype)[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reflect", "aligned", "replicate_3d"])
def test_compiles(name):
    x = to_channels_last(torch.empty(2, 64, *[5] * ("3d" in name), 48, 48, dtype=torch.bfloat16))
    with testing.dry_run() as launches:
        for stage in CASES[name][0], stages.transpose_resampling(CASES[name][0]):
            fused.run_pointwise(x, make_program(stage, x, torch.empty(64)))
    assert [launch.name for launch in launches].count("resample") == 2


@pytest.mark.parametrize(
    "stage",
    [
        stages.pad("reflect", [(1, 2)]),
        stages.transpose_resampling(stages.pad("circular", [(1, 2)])),
        stages.sum_pool(((3, 2, 1),)),
        stages.max_pool(((3, 2, 1),), taps=True),
        *(stages.upsample(mode, [2]) for mode in ("nearest", "linear", "aligned")),
        stages.transpose_resampling(stages.upsample("aligned", [2])),
    ],
    ids=lambda stage: stage.kind,
)
def test_the_reference_and_the_kernel_agree_on_one_spatial_axis(device, stage):
    x = torch.randn(2, 3, 8, dtype=torch.float64, device=device)
    with expect_kernels():
        actual = fused.run_pointwise(x, [stage, stages.store()])
    expected = stages.run_stages(x, [stage, stages.store()], x.dtype)[1]
    torch.testing.assert_close(actual, expected, check_stride=True)
