"""How fprop maps to a GEMM: merged groups, folded or clipped axes, and operand placement."""

from __future__ import annotations

import itertools
import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch

from ...kernels.common.geometry import Axis, Dims, FilterDims
from ...kernels.gemm.transforms import Fold
from ..axes import get_overhang, get_source_range, reaches_every_phase, reads_padding
from ..conv_operands import ConvOperands
from ..views import TensorView, cdiv, get_frame_size, next_power_of_two, round_up
from ..workspace import PADDING_BYTES
from .common import (
    get_max_block_k,
    get_max_vector,
    get_padded_width,
    is_memory_bound,
    list_group_merge_factors,
    supports_vectorized_load,
    to_lines,
)
from .source import Source, find_unpacked_s2d, get_source, is_stem

#: From this overhang on, an axis may be clipped or folded whole.
_MIN_OVERHANG = 1.5


class GemmMapping(NamedTuple):
    """How a convolution's dimensions are assigned to M, N and K."""

    merged: int = 1
    fold: Fold = Fold()
    clipped: tuple[bool, bool] = (False, False)


def _fold_axis(axis: Axis, pixels: int, outputs: int, size: int) -> Axis:
    if pixels == 1:
        return axis
    if pixels == outputs and get_overhang(axis, outputs, size) >= _MIN_OVERHANG:
        return Axis(size)  # One position, which reads the whole source and no padding.
    first, last = get_source_range(axis, pixels)
    return Axis(last - first + 1, pixels * axis.stride // axis.phases, 1, first)


def _is_aligned_axis(axis: Axis) -> bool:
    return (axis.stride, axis.offset, abs(axis.dilation)) == (1, 0, 1) and axis.taps <= axis.phases


@lru_cache(maxsize=1024)
def _choose_block_k(width: int, taps: int, max_block_k: int, dtype: torch.dtype) -> tuple[int, int]:
    """(BLOCK_K, channels per tap), where up to `taps` taps of `width` channels share a step."""
    if taps > 1:
        tap_channels = get_padded_width(width, dtype)
        return max(min(max_block_k, next_power_of_two(taps * tap_channels)), 16), tap_channels
    block_ks = (d for d in (max_block_k, max_block_k // 2, max_block_k // 4) if d >= 16)
    # A smaller BLOCK_K is less efficient, so it must save a good deal of padding.
    block_k = min(block_ks, key=lambda d: cdiv(width, d) * (d + max_block_k // 4))
    return block_k, block_k


class ImplicitGemm:
    def __init__(
        self,
        conv: ConvOperands,
        merged: int,
        fold: Fold,
        clipped: tuple[bool, bool],
        unpacked: bool,
        zero_workspace: bool = False,
        s2d: bool = False,
    ) -> None:
        self.conv, self.merged, self.fold = conv, merged, fold
        #: For each axis, whether every output is a phase, with only the taps that are in bounds.
        self.clipped = clipped
        #: Whether `x` is read in place, and not from a packed copy.
        self.unpacked = unpacked
        #: Whether the weights are read in place too, even if that is slow.
        self.zero_workspace = zero_workspace
        #: Whether `x` is read in place with space-to-depth.
        self.s2d = s2d

        self.groups = conv.weight.size.group // merged
        self.channels = conv.weight.size.out * merged
        self.rows = self.channels * fold.h * fold.w
        n, _, height, width = conv.y_frame_size
        self.h = h = _fold_axis(conv.h, fold.h, height, conv.x_frame_size.h)
        self.folded_w = _fold_axis(conv.w, fold.w, width, conv.x.size.w)
        self.source = get_source(conv, self.folded_w, self.groups, unpacked, s2d)
        #: The layout that the kernel reads, and a group's channels in it.
        self.x, self.width = self.source.x, self.source.x.size.c // self.groups
        self.frame_size = get_frame_size(self.x.size, conv.x_frames)
        self.w = w = self.source.w
        #: For one depth tap.
        self.taps = h.taps * w.taps
        self.phases_h = height if clipped[0] else h.phases
        self.phases_w = width if clipped[1] else w.phases
        self.phases = self.phases_h * self.phases_w
        plane = cdiv(height, self.phases_h * fold.h), cdiv(width, self.phases_w * fold.w)
        #: Of one output frame.
        self.positions = Dims(n, 1, *plane)
        is_aligned = not conv.d and _is_aligned_axis(h) and _is_aligned_axis(w)
        #: Whether each position reads only the source pixel with the same coordinates.
        self.pointwise = plane == self.x.size[2:] and is_aligned

        narrow = self.width <= get_max_block_k(conv) // 4
        taps_share_steps = self.taps > 1 and self.phases == 1 and narrow and not zero_workspace
        #: BLOCK_K, and the channels of one tap in a step of the mainloop.
        self.block_k, self.tap_channels = _choose_block_k(
            self.width, self.taps if taps_share_steps else 1, get_max_block_k(conv), conv.dtype
        )
        #: Whether the weights' transform inserts zeros, which would spread a NaN in `x`.
        self.has_zeros = self._inserts_zeros()
        self.runs_prologue = self._should_run_prologue()
        # `get_source` assumed the dense copy that other prologues make.
        if self.runs_prologue:
            self.source, self.x = Source(conv.x, w), conv.x

    @property
    def reads_padding(self) -> bool:
        h, w, positions, size = self.h, self.w, self.positions, self.frame_size
        pads_h = not self.clipped[0] and reads_padding(h, positions.h * h.phases, size.h)
        columns = positions.w * w.phases * self.source.unshuffle.stride
        return pads_h or (not self.clipped[1] and reads_padding(w, columns, size.w))

    @property
    def is_ragged(self) -> bool:
        """Whether some step of K is only partly filled."""
        if self.tap_channels < self.block_k:
            return self.frame_steps * self.block_k > self.taps * self.width
        return self.width % self.block_k > 0

    @property
    def reaches_every_phase(self) -> bool:
        return not any(self.clipped) and reaches_every_phase(self.h) and reaches_every_phase(self.w)

    @cached_property
    def lines(self) -> TensorView:
        """A pointwise `x` as TMA sees it."""
        return to_lines(self.x)[0]

    @cached_property
    def is_vectorized(self) -> bool:
        """Whether the caller's `x` loads as fast as a packed copy would."""
        x = self.conv.x
        return self.s2d or supports_vectorized_load(
            x, x.size.c // self.groups, self.pointwise, self.conv.dtype
        )

    def _inserts_zeros(self) -> bool:
        s2d = self.source.s2d
        if self.merged > 1 or (not s2d and self.fold is Fold()):
            return self.merged > 1
        taps = (self.h.taps, self.w.taps * (s2d.pixels if s2d else 1))
        return any(
            count * (axis.phases if pixels > 1 else 1) != axis.taps
            for axis, pixels, count in zip(
                (self.conv.h, self.conv.w), (self.fold.h, self.fold.w), taps, strict=True
            )
        )

    def _should_run_prologue(self) -> bool:
        """Running the prologue in the mainloop saves a copy, but makes the MMAs synchronous."""
        conv = self.conv
        # Backward, the weight gradient needs the copy anyway.
        if not conv.prologues or conv.x.pointer.buffer != "input":
            return False
        loaded_once = conv.pointwise and self.unpacked and self.is_vectorized and not self.has_zeros
        cheap = bool(conv.prologue) and conv.prologue.is_cheap
        return loaded_once and cheap and conv.dtype.itemsize == 2 and is_memory_bound(conv)

    @property
    def gathers(self) -> bool:
        return self.unpacked and not self.is_vectorized

    @property
    def steps(self) -> int:
        """Steps of the mainloop for an average output frame, in all phases together."""
        return max(math.ceil(self.frame_steps * self.conv.depth_taps.mean), 1)

    @property
    def frame_steps(self) -> int:
        """As `steps`, for one depth tap."""
        if self.tap_channels < self.block_k:
            return cdiv(self.taps * self.tap_channels, self.block_k)
        # On a clipped axis, a tap reaches one phase for each source pixel.
        sources = math.prod(itertools.compress(self.frame_size[2:], self.clipped))
        return sources * self.taps * cdiv(self.width, self.block_k)

    @property
    def packed_weight_size(self) -> FilterDims:
        shared = self.tap_channels < self.block_k
        width = (
            self.tap_channels if shared else round_up(self.width, get_max_vector(self.conv.dtype))
        )
        return FilterDims(
            self.groups, self.rows, width, self.conv.depth_taps.total * self.h.taps, self.w.taps
        )


#: The configurations of a pass share a few of these, and so their cached properties.
get_implicit_gemm = lru_cache(maxsize=16)(ImplicitGemm)


def list_mappings(conv: ConvOperands) -> list[GemmMapping]:
    """All mappings, except those whose inserted zeros make the packed weights too large."""
    max_elements = (conv.weight.bytes + PADDING_BYTES) // conv.dtype.itemsize

    def is_within_limit(mapping: GemmMapping) -> bool:
        if (mapping.merged, mapping.fold) == (1, Fold()):
            return True
        size = get_implicit_gemm(conv, *mapping, False).packed_weight_size
        return math.prod(size) <= max_elements

    def list_with(merged: int) -> list[GemmMapping]:
        folded = [GemmMapping(merged, fold) for fold in _list_folds(conv, merged)]
        return list(filter(is_within_limit, folded + _list_overhang_mappings(conv, merged)))

    mappings = [each for merged in list_group_merge_factors(conv) for each in list_with(merged)]
    return list(dict.fromkeys(mappings or list_with(1)))


def allows_s2d(conv: ConvOperands, fold: Fold) -> bool:
    w = _fold_axis(conv.w, fold.w, conv.y.size.w, conv.x.size.w)
    return find_unpacked_s2d(conv, w) is not None


def find_aligned_mapping(conv: ConvOperands) -> GemmMapping | None:
    """For a strided stem that is read in place: the fold whose stride is one whole vector.

    Its loads are 16 bytes wide, at the cost of more zeros in the weights.
    """
    fold_w, rest = divmod(get_max_vector(conv.dtype), conv.w.stride)
    if rest or fold_w in (1, get_max_vector(conv.dtype)) or not is_stem(conv):
        return None
    if conv.w.dilation != 1 or conv.h.phases > 1:
        return None
    fold = _make_fold(conv, 1, fold_w)
    return GemmMapping(1, fold) if allows_s2d(conv, fold) else None


def _list_overhang_mappings(conv: ConvOperands, merged: int) -> list[GemmMapping]:
    """Each axis that overhangs its source is left as it is, clipped, or folded whole."""
    options = [
        [(1, False), (1, True), (outputs, False)] if overhang >= _MIN_OVERHANG else [(1, False)]
        for overhang, outputs in zip(conv.overhangs, conv.y_frame_size[2:], strict=True)
    ]
    return [
        GemmMapping(merged, _make_fold(conv, fold_h, fold_w), (clip_h, clip_w))
        for (fold_h, clip_h), (fold_w, clip_w) in itertools.product(*options)
    ][1:]


def _make_fold(conv: ConvOperands, fold_h: int, fold_w: int) -> Fold:
    """In NCHW, horizontally folded pixels are stored contiguously where possible."""
    return Fold(fold_h, fold_w, fold_w if not conv.y.channels_last and 16 % fold_w == 0 else 1)


def _list_folds(conv: ConvOperands, merged: int) -> list[Fold]:
    """The ways to move adjacent output pixels from N to M, so that they share loads."""
    h, w = conv.h, conv.w
    phases, channels = h.phases * w.phases, conv.weight.size.out * merged
    if abs(h.dilation) != 1 or abs(w.dilation) != 1 or h.stride * w.stride > 1:
        return [Fold()]
    overlap = min(h.taps - h.phases, w.taps - w.phases)
    shapes = []
    # In 3-D, a fold also fills the 64 rows that Hopper's MMA needs with a box of pixels.
    is_narrow = conv.d and channels < 64 and not conv.is_small
    if overlap > 0 and (phases > 1 or merged > 1 or is_narrow):
        multiples = ((1, 1), (1, 2), (2, 2), (2, 4), (4, 4))
        shapes = [
            (fold_h * h.phases, fold_w * w.phases)
            for fold_h, fold_w in multiples
            if 32 <= channels * phases * fold_h * fold_w <= 256
        ]
    # One pixel of each phase: that adds no zeros if windows do not overlap, and it fills the rows
    # of a layer with few channels and a long stride, such as an inverse STFT.
    tiles_exactly = (h.taps, w.taps) == (h.phases, w.phases)
    if not shapes and (tiles_exactly or (overlap >= 0 and channels < 16)):
        shapes = [(h.phases, w.phases)]
    return [Fold()] + [_make_fold(conv, *shape) for shape in shapes if shape != (1, 1)]
