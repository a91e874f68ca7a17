"""Plans for the depthwise tensor-core kernels."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass
from functools import partial

from ...kernels.common.geometry import Dims
from ...kernels.direct.banded import BandedParams, BandedTile, Patch
from ...kernels.direct.banded_fprop import banded_fprop
from ...kernels.direct.banded_wgrad import banded_wgrad
from ..axes import get_source_range
from ..builder import PlanBuilder, list_split_counts
from ..conv_operands import ConvOperands, make_fallback_args
from ..cost import Work, estimate_occupancy
from ..device import DeviceProperties
from ..plan import Config, Const, make_multiple, specialize_one
from ..views import (
    TensorView,
    annotate_divisibility,
    cdiv,
    get_divisibility,
    next_power_of_two,
    round_up,
)

_BAND_PIXELS = 64
STAGES = 3


@dataclass(frozen=True, kw_only=True)
class Banded(Config):
    algorithm = "direct"
    patch: Patch
    patches: int
    warps: int

    @property
    def family(self) -> str:
        return f"banded-{self.patch.h}x{self.patch.w}-{self.patches}w{self.warps}"

    @property
    def traits(self) -> dict[str, object]:
        traits = super().traits
        return {"tile": astuple(traits.pop("patch")), **traits}

    @property
    def reason(self) -> str:
        return "depthwise: the filter as a banded matrix on tensor cores"

    def get_arguments(self, conv: ConvOperands, x: TensorView) -> tuple[BandedParams, BandedTile]:
        patch, size = self.patch, conv.y.size
        (x,) = annotate_divisibility(x, columns=patch.w * conv.w.stride // conv.w.phases)
        vector = get_divisibility(x.size.w)
        top, bottom = get_source_range(conv.h, patch.h)
        left, right = get_source_range(conv.w, patch.w)
        left = left // vector * vector
        # With more phases than taps, a patch may read nothing. It still takes one band.
        bottom, right = max(bottom, top), max(right, left)
        # A patch that spans the plane needs no room for padding, which is zero.
        if size.h <= patch.h:
            top, bottom = 0, x.size.h - 1
        if size.w <= patch.w:
            left, right = 0, x.size.w - 1
        width = next_power_of_two(right - left + 1)
        band = Patch(max(_BAND_PIXELS // width, 1), width)

        def count_tiles(log: int) -> Dims:
            images = cdiv(size.n, self.patches >> log)
            return Dims(images, size.c, cdiv(size.h, patch.h << log), cdiv(size.w, patch.w))

        # The fewest tiles win. Among equals, more strips of one image find their overlap in the
        # cache; but narrow loads prefer one strip, since all its patches then share one mask.
        log = min(
            reversed(range(self.patches.bit_length())), key=lambda n: math.prod(count_tiles(n))
        )
        if vector < 4 and math.prod(count_tiles(0)) == math.prod(count_tiles(log)):
            log = Const(0)
        bands, left = specialize_one(cdiv(bottom - top + 1, band.h)), make_multiple(left, vector)
        params = BandedParams(
            bands, log, count_tiles(log), top, left, x.size, x.strides, conv.weight.strides
        )
        return params, BandedTile(self.patches, patch, band, conv.h, conv.w)

    def _count_work(
        self, tile: BandedTile, steps: int, loads: list[tuple[int, int]]
    ) -> dict[str, float]:
        """`loads` has the pixels that a step loads of each patch, with their vectors."""
        band, pixels = tile.band.h * tile.band.w, self.patch.h * self.patch.w
        return {
            "mma_bytes": steps * self.patches * band * pixels * 2,
            "loaded_bytes": steps * self.patches * sum(count for count, _ in loads) * 3,
            "copies": steps * self.patches * sum(count / vector for count, vector in loads),
            "band_steps": steps,
            "band_starts": 1,
        }


class BandedFprop(Banded):
    def add_to(self, builder: PlanBuilder, conv: ConvOperands) -> None:
        x, weight = builder.apply_prologue(conv.x), conv.weight
        if weight.pointer.dtype != conv.dtype:
            weight = builder.copy_weight(weight, conv.dtype)
        params, tile = self.get_arguments(conv._replace(weight=weight), x)
        chain, out = conv.epilogue.make_args(conv.y, columns=self.patch.w)
        programs = math.prod(params.tiles)
        band, pixels = tile.band.h * tile.band.w, self.patch.h * self.patch.w
        counts = self._count_work(tile, params.bands, [(band, get_divisibility(params.x_size.w))])
        counts["band_entries"] = params.bands * band * pixels
        counts["outputs"] = self.patches * pixels
        counts["stores"] = self.patches * pixels / get_divisibility(out.size.w)
        registers = (self.patches + band) * pixels / (32 * self.warps) + 80
        stages = min(int(params.bands), STAGES)
        shared = (stages * self.patches + pixels) * band * 2
        occupancy = estimate_occupancy(builder.device, self.warps, registers, shared)
        work = partial(Work.from_counts, builder.device, programs, occupancy, **counts)
        arguments = (x.pointer, weight.pointer, params, chain, make_fallback_args(conv, x), tile)
        builder.add_launch(banded_fprop, programs, self.warps, stages, arguments, work)


class BandedWgrad(Banded):
    def get_occupancy(self, tile: BandedTile, device: DeviceProperties) -> int:
        pixels = tile.band.h * tile.band.w + self.patch.h * self.patch.w
        return estimate_occupancy(device, self.warps, 160, STAGES * self.patches * pixels * 2)

    def list_splits(self, conv: ConvOperands, device: DeviceProperties) -> list[int]:
        params, tile = self.get_arguments(conv, conv.x)
        tiles, steps = params.bands * params.tiles.c, math.prod(params.tiles) // params.tiles.c
        occupancy = self.get_occupancy(tile, device)
        return list_split_counts(conv.weight, device, tiles, occupancy, steps, params.bands)

    def add_to(self, builder: PlanBuilder, conv: ConvOperands) -> None:
        x = builder.apply_prologue(conv.x)
        params, tile = self.get_arguments(conv, x)
        (dy,) = annotate_divisibility(builder.apply_prologue(conv.y), columns=self.patch.w)
        partials = builder.allocate_weight_partials(
            conv.weight, self.split_k * params.bands, always=True
        )
        share = cdiv(math.prod(params.tiles) // params.tiles.c, self.split_k)
        programs = self.split_k * params.bands * params.tiles.c
        band, pixels = tile.band.h * tile.band.w, self.patch.h * self.patch.w
        loads = [(band, get_divisibility(params.x_size.w)), (pixels, get_divisibility(dy.size.w))]
        counts = self._count_work(tile, share, loads)
        counts["diagonals"] = round_up(conv.weight.taps, 32) * pixels
        occupancy = self.get_occupancy(tile, builder.device)
        work = partial(Work.from_counts, builder.device, programs, occupancy, **counts)
        buffers = (x.pointer, dy.pointer, partials.pointer)
        arguments = (*buffers, params, dy.size, dy.strides, share, tile)
        builder.add_launch(banded_wgrad, programs, self.warps, STAGES, arguments, work)
