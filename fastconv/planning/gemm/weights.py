"""The weights as `gemm_fprop` reads them: in place, transformed on load, or packed."""

from __future__ import annotations

from typing import NamedTuple

from ...kernels.common.geometry import Axis, FilterDims
from ...kernels.gemm.transforms import Fold, WeightLayout, WeightTransform
from ..builder import PlanBuilder
from ..cost import ASYNC_BYTES
from ..packing import WeightCopy
from ..plan import Const, make_multiple
from ..views import Filter
from .common import SMALL_WORK, count_multiply_adds, get_max_vector, is_expanded
from .mapping import ImplicitGemm

#: The narrowest load with which the mainloop transforms weights. Each needs an address and a mask.
_MIN_TRANSFORM_BYTES = 8


class Weights(NamedTuple):
    filter: Filter
    #: Set if the mainloop transforms the weights as it loads them.
    transform: WeightTransform | None
    unpacked: bool

    @property
    def vector(self) -> tuple[int, int]:
        """With a transform: the elements of one load, along M and along K."""
        if self.transform is None:
            return 1, 1
        contiguous_dim, vector = self.filter.find_contiguous_dim()
        return (vector, 1) if contiguous_dim == "out" else (1, vector)

    def get_layout(self) -> WeightLayout:
        """Only a transform needs channel counts. With merged groups they are constant divisors."""
        size, strides = self.filter.size, self.filter.annotate_strides()
        if self.transform is None:
            return WeightLayout(None, None, strides)
        if self.transform.merged > 1:
            return WeightLayout(Const(size.out), Const(size.source), strides)
        out, source = map(make_multiple, size[1:3], self.vector)
        return WeightLayout(out, source, strides)


def prepare_weights(gemm: ImplicitGemm, builder: PlanBuilder, tma: bool) -> Weights:
    """Return the weights for the kernel, and add a packed copy to `builder` if one is needed."""
    conv, s2d, transform = gemm.conv, gemm.source.s2d, None
    if gemm.merged > 1 or gemm.fold is not Fold() or gemm.tap_channels < gemm.block_k or s2d:
        transform = WeightTransform(
            conv.h,
            conv.w,
            gemm.h,
            gemm.folded_w,
            gemm.fold,
            gemm.merged,
            s2d,
            conv.depth_taps.total,
        )
    plain = _to_plain_matrix(gemm) if transform else conv.weight
    if plain and _can_load_in_place(gemm, plain, tma):
        return Weights(plain, None, True)
    if transform and not tma and _can_transform_on_load(gemm):
        return Weights(conv.weight, transform, True)
    packed = builder.allocate_filter(gemm.packed_weight_size, conv.dtype)
    transform = transform or WeightTransform(conv.h, conv.w, conv.h, conv.w)
    builder.add_weight_copy(WeightCopy(conv.weight, packed, transform, conv.tf32))
    return Weights(packed._replace(strides=packed.strides._replace(source=1)), None, False)


def _to_plain_matrix(gemm: ImplicitGemm) -> Filter | None:
    """A view that equals the transform, if any: channels_last with non-overlapping windows."""
    pointer, size, s = gemm.conv.weight
    if gemm.has_zeros or gemm.tap_channels < gemm.block_k or gemm.fold.inner > 1 or size.group > 1:
        return None
    if s2d := gemm.source.s2d:
        in_order = (s.source, s.w) == (1, size.source) and s2d.channels == size.source
        if gemm.fold is not Fold() or not in_order:
            return None
        wider = size._replace(source=gemm.width, w=gemm.w.taps)
        return Filter(pointer, wider, s._replace(w=gemm.width * (gemm.w.taps > 1)))
    # The folded pixels must be the filter's taps, in the same order.
    axes = (gemm.conv.h, gemm.conv.w), (gemm.fold.h, gemm.fold.w)
    tiled = all(a is Axis(n, 1, -1 if n > 1 else 1, 0, n) for a, n in zip(*axes, strict=True))
    dense = (1, size.w * size.out * (size.h > 1), size.out * (size.w > 1))
    if not tiled or (s.out, s.h, s.w) != dense:
        return None
    depth = gemm.conv.depth_taps.total
    strides = s._replace(h=gemm.rows * (depth > 1), w=0)
    return Filter(pointer, FilterDims(1, gemm.rows, size.source, depth, 1), strides)


def _can_load_in_place(gemm: ImplicitGemm, weight: Filter, tma: bool) -> bool:
    conv, (pointer, size, strides) = gemm.conv, weight
    if gemm.width != size.source or pointer.dtype != conv.dtype:
        return False
    contiguous_dim, vector = weight.find_contiguous_dim()
    if tma:
        one_axis = 1 in size[3:] or strides.h == size.w * strides.w
        rows_in_order = 1 in size[:2] or strides.group == size.out * strides.out
        plain = (contiguous_dim == "source" and rows_in_order) or (
            contiguous_dim == "out" and gemm.groups == 1
        )
        aligned = vector == get_max_vector(conv.dtype)
        return plain and one_axis and aligned and not (conv.tf32 or is_expanded(weight))
    if gemm.zero_workspace or (gemm.unpacked and count_multiply_adds(conv) < SMALL_WORK):
        return True
    min_vector = (
        ASYNC_BYTES // conv.dtype.itemsize if gemm.taps == 1 else get_max_vector(conv.dtype)
    )
    return contiguous_dim in ("source", "out") and vector >= min_vector and not conv.tf32


def _can_transform_on_load(gemm: ImplicitGemm) -> bool:
    """If `x` is packed, packing the weights shares its launch, and so is preferred."""
    conv, (contiguous_dim, vector) = gemm.conv, gemm.conv.weight.find_contiguous_dim()
    adjacent = contiguous_dim == "source" or (contiguous_dim == "out" and gemm.fold.inner == 1)
    wide = adjacent and vector * conv.dtype.itemsize >= _MIN_TRANSFORM_BYTES
    needs_no_rounding = conv.weight.pointer.dtype == conv.dtype and not conv.tf32
    return wide and needs_no_rounding and gemm.unpacked and not gemm.source.s2d
