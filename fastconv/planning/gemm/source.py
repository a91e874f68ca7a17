"""The source as a GEMM reads it: in place or packed, and optionally with space-to-depth."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from ...kernels.common.geometry import Axis, Dims
from ...kernels.gemm.transforms import SpaceToDepth, Unshuffle
from ...problem import TensorLayout
from ..conv_operands import ConvOperands
from ..cost import ASYNC_BYTES
from ..plan import Const
from ..views import TensorView, annotate_divisibility, cdiv, inherit_divisibility
from .common import STEM_CHANNELS, get_max_vector, get_operand_layout


class Source(NamedTuple):
    """With `unshuffle`, `x` has the channel count after it, and the pixel count before it."""

    x: TensorView
    w: Axis
    s2d: SpaceToDepth | None = None
    unshuffle: Unshuffle = Unshuffle()

    @property
    def unshuffles(self) -> bool:
        return self.unshuffle.stride > 1

    def count_unshuffled_loads(self, elements: int, warps: int) -> int:
        """Loads per thread for a tile of `elements`. Each needs address and data registers."""
        if not self.unshuffles:
            return 0
        vector = math.gcd(self._columns, self.x.vector)
        return self.unshuffle.count_loaded(elements) // (32 * warps * vector)

    def get_iteration_layout(self, positions: Dims, channels: int) -> tuple[TensorView, Dims]:
        """For a spatial filter: `x` with divisibility hints, and `positions` before unshuffling."""
        (x,) = annotate_divisibility(self.x, channels=channels, columns=self._columns)
        if self.unshuffles:
            return x, positions._replace(
                w=inherit_divisibility(positions.w * self.unshuffle.stride, x.size.w)
            )
        if self.s2d and x.pointer.buffer != "workspace":
            # With a constant stride, the many narrow loads of a row share one address.
            x = x._replace(strides=x.strides._replace(w=Const(x.strides.w)))
        return x, positions

    @property
    def _columns(self) -> int:
        """For `annotate_divisibility`. A row that taps shift is aligned only to the stride."""
        shifts = self.w.taps > 1 or self.w.offset != 0
        return self.unshuffle.stride if shifts or not self.unshuffles else 0


def get_source(conv: ConvOperands, w: Axis, groups: int, unpacked: bool, s2d: bool) -> Source:
    """`w` is the horizontal axis with any fold. `s2d` asks for `find_unpacked_s2d`."""
    if s2d:
        source = find_unpacked_s2d(conv, w)
        assert source
        return source
    x = get_operand_layout(conv, conv.x, groups, unpacked)
    # In a packed stem, space-to-depth makes the loads 16 bytes wide.
    narrow = not unpacked and conv.weight.size.group == 1 and x.size.c < get_max_vector(conv.dtype)
    return (
        _make_interleaved_source(x, w)
        if narrow and w is conv.w and _is_regular(w, x)
        else Source(x, w)
    )


@lru_cache(maxsize=4)
def find_unpacked_s2d(conv: ConvOperands, w: Axis) -> Source | None:
    """Space-to-depth on the caller's own tensor, if that makes a strided layer's loads async."""
    x, groups = conv.x, conv.weight.size.group
    if conv.dtype.itemsize != 2 or conv.prologue:  # Rounding to TF32 and prologues need a copy.
        return None
    source, stem = None, is_stem(conv)
    if w is not conv.w and not (stem and conv.w.stride > 1):
        return None  # Other folds would unshuffle more than their tiles have registers for.
    if x.channels_last:
        if stem and x.strides.w == x.size.c and _is_regular(w, x):
            source = _make_interleaved_source(x, w)
    elif x.strides.w == 2 and conv.pointwise:
        source = _make_subsampled_source(x)
    # A dense layer whose windows overlap would unshuffle each pixel many times.
    elif x.strides.w == 1 and _is_regular(w, x) and (stem or groups > 1 or w.taps == w.stride):
        source = _make_planar_source(x, w)
    return source if source and source.x.vector * conv.dtype.itemsize >= ASYNC_BYTES else None


def is_stem(conv: ConvOperands) -> bool:
    return conv.x.size.c <= STEM_CHANNELS and conv.weight.size.group == 1


def _is_regular(w: Axis, x: TensorView) -> bool:
    whole = w.stride in (2, 4, 8, 16) and x.size.w % w.stride == 0
    return whole and w.dilation == 1 and w.taps >= w.stride


def _make_interleaved_source(x: TensorView, w: Axis) -> Source:
    """Space-to-depth on dense channels_last, which is only a change of view."""
    (n, c, h, width), (first, lead) = x.size, divmod(w.offset, w.stride)
    strides = x.strides._replace(c=1, w=x.strides.w * w.stride)
    return Source(
        TensorView.from_strides(x.pointer, (n, c * w.stride, h, width // w.stride), strides),
        Axis(cdiv(lead + w.taps, w.stride), offset=first),
        SpaceToDepth(w.stride, c, w.taps, lead),
    )


def _make_planar_source(x: TensorView, w: Axis) -> Source:
    lead = w.offset % w.stride
    return Source(
        x._replace(size=x.size._replace(c=x.size.c * w.stride)),
        Axis(cdiv(lead + w.taps, w.stride), 1, w.stride, w.offset - lead),
        SpaceToDepth(w.stride, None, w.taps, lead),
        Unshuffle(w.stride, w.stride),
    )


def _make_subsampled_source(x: TensorView) -> Source | None:
    """For a 1x1 layer's view of every second pixel: load whole rows, and discard half."""
    if TensorLayout(x.size, x.strides).span >= x.pointer.span:  # No pixel follows the last one.
        return None
    whole = TensorView(x.pointer, x.size._replace(w=2 * x.size.w), x.strides._replace(w=1))
    return Source(whole, Axis(dilation=2), None, Unshuffle(2, 1))
