"""Launches of the `resample` kernel."""

from __future__ import annotations

from ..kernels.norm.pointwise import PointwiseTile
from ..kernels.norm.resample import ResampleAxis, ResampleDepth, resample
from ..problem import Shape, Stage, get_dense_layout
from ..stages import infer_shape
from .builder import PlanBuilder
from .chain import StageChain, to_kernel_view
from .views import TensorView, cdiv, choose_channel_block, count_pixel_tiles, get_accumulator_dtype


def add_resample(
    builder: PlanBuilder,
    x: TensorView,
    source_shape: Shape,
    stage: Stage,
    prologue: StageChain,
    epilogue: StageChain,
) -> int:
    """Returns the largest index that the kernel computes, apart from its tensors' offsets.

    If `source_shape` is 5-D, `x` has its frames stacked.
    """
    shape = infer_shape(stage, source_shape)
    y = TensorView.from_buffer("", get_dense_layout(shape, True), epilogue.dtype)
    sizes = list(zip(source_shape[2:], shape[2:], strict=True))
    *d, h, w = (_make_axis(stage.kind, *axis) for axis in zip(stage.window, sizes, strict=True))
    depth = ResampleDepth(d[0], *source_shape[2:4], *shape[2:4]) if d else ResampleDepth()
    # The taps of a row are unrolled. A reduction takes larger tiles, which keeps its partials few.
    tile_bytes = 2**14 if epilogue.reduction or w.taps == 1 else 2**13
    elements = tile_bytes // get_accumulator_dtype(epilogue.dtype).itemsize
    channels = choose_channel_block(x.size.c)
    pixels = min(elements // channels, 256)
    tile = PointwiseTile(channels, pixels, epilogue.reduces_by_image, h, w)
    slots = count_pixel_tiles(y.size, tile.pixels, tile.by_image)
    partials = builder.allocate_partials(epilogue, y.size, slots)
    prologue_args, source = prologue.make_args(x, columns=1)
    epilogue_args, _ = epilogue.make_args(y, partials, columns=1)
    arguments = to_kernel_view(source), prologue_args, epilogue_args, depth, tile
    builder.add_simple_launch(resample, slots * cdiv(y.size.c, channels), 8, 1, *arguments)
    max_taps = max(axis.taps for axis in (*d, h, w))
    products = [(a + max_taps) * b for a, b in sizes if "aligned" in stage.kind]
    return max([2 * y.pixels, *products])


def _make_axis(kind: str, window: tuple[int, int, int], sizes: tuple[int, int]) -> ResampleAxis:
    """`sizes` are the source's and the result's."""
    (size, stride, padding), (source_size, result_size) = window, sizes
    if window == (1, 1, 0):
        kind = "sum_pool"
    if kind == "upsample_aligned_grad" and result_size > 1:
        tap_count = cdiv(2 * (source_size - 1), result_size - 1)
    else:
        tap_count = {
            **dict.fromkeys(("sum_pool", "pad_replicate_grad"), size),
            **dict.fromkeys(("pad_reflect_grad", "pad_circular_grad"), 3),
            **dict.fromkeys(("upsample_linear", "upsample_aligned"), 2),
            **dict.fromkeys(("upsample_linear_grad", "upsample_aligned_grad"), 2 * stride),
        }.get(kind, 1)
    has_border_taps = kind.startswith("pad") and kind.endswith("grad")
    return ResampleAxis(kind, tap_count, stride, padding, size - 1 - padding, has_border_taps)
