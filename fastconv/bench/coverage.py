"""What `fastconv check` runs: a few real layers, and one case for every configuration."""

from __future__ import annotations

import dataclasses
import importlib
import itertools
import pkgutil
from collections.abc import Iterator, Sequence
from typing import Literal

from ..planning import Config, backward
from ..planning.device import DeviceProperties
from ..problem import PASSES
from ..tuning.cases import Case
from . import epilogues
from .entries import DTYPES, BenchEntry, group_by_case
from .layers import LAYOUTS, LayerSpec, read_layers

ALGORITHMS = ("implicit_gemm", "direct")
_PASSES: tuple[str, ...] = (*PASSES, "backward")


def _make_square_layer(
    model: str, c_in: int, size: int, c_out: int, k: int, s: int = 1, **rest: int
) -> LayerSpec:
    sizes = {"h": size, "k_h": k, "stride_h": s, "pad_h": (k - 1) // 2}
    sizes |= {name.replace("h", "w"): value for name, value in sizes.items()}
    return LayerSpec(model=model, batch=2, c_in=c_in, c_out=c_out, bias=1, **sizes, **rest)


SAMPLES = (
    _make_square_layer("resnet50", 3, 224, 64, 7, 2),
    _make_square_layer("resnet50", 64, 56, 64, 3),
    _make_square_layer("resnet50", 64, 56, 256, 1),
    _make_square_layer("resnext50", 128, 56, 128, 3, groups=32),
    _make_square_layer("mobilenet_v2", 96, 112, 96, 3, 2, groups=96),
    _make_square_layer("convnext", 96, 56, 96, 7, groups=96),
    _make_square_layer("unet", 128, 128, 64, 2, 2, transposed=1),
    LayerSpec(model="hifigan", batch=2, c_in=64, h=1, w=4096, c_out=64, k_h=1, k_w=7, pad_w=3),
    _make_square_layer("wan", 96, 48, 96, 3, d=4, k_d=3, pad_d=1),
    _make_square_layer("nnunet", 64, 64, 32, 3, d=4, k_d=3, pad_d=1),
    _make_square_layer("mednext", 32, 32, 32, 3, groups=32, d=16, k_d=3, pad_d=1),
    _make_square_layer("nnunet", 64, 16, 32, 2, 2, transposed=1, d=16, k_d=2, stride_d=2),
)
#: The passes that run in strips, and a size at which they do on the largest devices.
_STRIP_CASES, _STRIP_SHAPE = ("statistics", "sums", "unpool"), (24, 200, 27, 29)
#: The passes that have code of their own for a depth axis.
_VOLUME_CASES = ("pool", "unpool", "padding", "average pool", "upsampling")
#: Input and output channels of widening 1x1 layers, for each size of their kernels' tiles.
_WIDENING = ((16, 96), (24, 144), (64, 256), (128, 512), (256, 1024))


def shrink_layer(layer: LayerSpec) -> LayerSpec:
    """The same filter on few pixels and channels, for the interpreter."""
    groups = min(layer.groups, 16)
    c_in, c_out = (groups * min(c // layer.groups, 16) for c in (layer.c_in, layer.c_out))
    size = 4 if layer.d else 7 if layer.transposed else 14
    d, h = layer.d and 3, min(layer.h, size)
    return dataclasses.replace(layer, d=d, h=h, w=size, c_in=c_in, c_out=c_out, groups=groups)


def list_samples(layers: Sequence[LayerSpec], dtypes: Sequence[str]) -> list[BenchEntry]:
    """Each layer in each algorithm. Dtypes and layouts alternate, to avoid a cross product."""
    variants = itertools.cycle([(dtype, layout) for layout in LAYOUTS for dtype in dtypes])
    pairs = itertools.product(layers, ALGORITHMS)
    return [BenchEntry(layer, *next(variants), "all", algorithm) for layer, algorithm in pairs]


def list_fused_samples(
    layers: Sequence[LayerSpec], dtypes: Sequence[str], exhaustive: bool
) -> list[BenchEntry]:
    """Each block on every layer if `exhaustive`, else on one layer. Dtypes alternate."""
    blocks, dtype_cycle = list(epilogues.BLOCKS), itertools.cycle(dtypes)
    pairs = (
        itertools.product(blocks, layers) if exhaustive else zip(blocks, itertools.cycle(layers))
    )
    return [
        BenchEntry(layer, dtype, "channels_last", pass_, epilogue=block)
        for (block, layer), dtype in zip(pairs, dtype_cycle, strict=False)
        for pass_ in epilogues.filter_passes(block, layer, ("forward", "backward"))
    ]


def list_normalise_cases(dtypes: Sequence[str], exhaustive: bool) -> dict[Case, tuple[str, str]]:
    """Each case's dtype and name. Unless `exhaustive`, shapes are small and dtypes alternate."""
    shape = (4, 200, 27, 29) if exhaustive else (2, 12, 5, 7)
    labels: dict[Case, tuple[str, str]] = {}
    for index, dtype in enumerate(dtypes):
        cases = list(epilogues.make_pointwise_cases(shape, DTYPES[dtype][0]).items())
        for name, case in cases if exhaustive else cases[index :: len(dtypes)]:
            labels[case] = dtype, name
        labels[epilogues.make_weights_case(DTYPES[dtype][0])] = dtype, "weights"
        if index == 0:
            labels[epilogues.make_video_case(DTYPES[dtype][0])] = dtype, "video"
            volumes = epilogues.make_pointwise_cases((*shape[:2], 3, *shape[2:]), DTYPES[dtype][0])
            labels |= {volumes[name]: (dtype, f"3-D {name}") for name in _VOLUME_CASES}
        if exhaustive:
            large = epilogues.make_pointwise_cases(_STRIP_SHAPE, DTYPES[dtype][0])
            labels |= {large[name]: (dtype, f"large {name}") for name in _STRIP_CASES}
    if "bfloat16" in dtypes:
        for inputs, outputs in _WIDENING if exhaustive else _WIDENING[:1]:
            widening = epilogues.make_widening_cases((shape[0], inputs, *shape[2:]), outputs)
            labels |= {case: ("bfloat16", name) for name, case in widening.items()}
    return labels


def list_configurations(
    dtypes: Sequence[str],
    device: DeviceProperties,
    depth: Literal["quick", "all"] | None = None,
) -> dict[Case, BenchEntry]:
    """Every configuration that the planner picks for real layers, and every tile and option.

    Each runs on the smallest layer that it is offered for. The depth "all" adds every
    combination of tile, options and layout that tuning can pick. "quick" is each kernel and layout.
    """
    entries: dict[Case, BenchEntry] = {}
    seen: set[object] = set()
    for entry in _iter_entries(dtypes, depth):
        for rank, (config, case) in enumerate(_list_candidates(entry, device)):
            traits: list[object] = [entry.layout]
            if depth != "quick":
                traits += config.traits.items()
                if entry.layer.d and not entry.epilogue:  # Depth changes each option's code.
                    traits += [("3-D", *t) for t in config.traits.items() if t[0] != "tile"]
            if depth == "all" or (depth is None and rank == 0 and not entry.epilogue):
                traits.append((config.family, entry.layout))
            if new := {(entry.dtype, entry.epilogue, type(config), t) for t in traits} - seen:
                seen |= new
                entries[case] = entry
    return entries


def _list_candidates(entry: BenchEntry, device: DeviceProperties) -> list[tuple[Config, Case]]:
    """The entry's configurations, each with the case that runs it."""
    case = entry.case
    if entry.pass_ == "backward":
        if len(case.passes) < 2:
            return []
        config = case.get_candidates("backward", device)[0]
        return [] if config is backward.SEPARATE else [(config, case)]
    (pass_,) = case.passes
    return [
        (config, case.select_passes([pass_], config.name))
        for config in case.get_candidates(pass_, device)
    ]


def _iter_entries(dtypes: Sequence[str], depth: str | None) -> Iterator[BenchEntry]:
    """The entries to draw configurations from. Epilogues use only the first dtype by default."""
    variants = _list_layer_variants()
    for dtype, (layer, layout, algorithm), pass_ in itertools.product(dtypes, variants, _PASSES):
        # The samples are too small to default to a kernel for both gradients.
        if depth != "quick" or layer in SAMPLES or pass_ == "backward":
            yield BenchEntry(layer, dtype, layout, pass_, algorithm)
    variants = [variant for variant in variants if depth != "quick" or variant[0] in SAMPLES]
    blocks = list(epilogues.BLOCKS)
    channels_last = (variant for variant in variants if variant[1] == "channels_last")
    for index, (layer, layout, algorithm) in enumerate(channels_last):
        exhaustive = depth == "all" or layer in SAMPLES
        for dtype, block in itertools.product(
            dtypes if depth == "all" else dtypes[:1],
            blocks if exhaustive else [blocks[index % len(blocks)]],
        ):
            for pass_ in epilogues.filter_passes(block, layer, _PASSES):
                yield BenchEntry(layer, dtype, layout, pass_, algorithm, block)


def _list_layer_variants() -> list[tuple[LayerSpec, str, str]]:
    """Layers with a layout and an algorithm, the smallest first."""
    variants = list(itertools.product(SAMPLES, LAYOUTS, ALGORITHMS))
    for index, (entry, *_) in enumerate(group_by_case(map(BenchEntry, read_layers()[0])).values()):
        sizes = entry.layer, dataclasses.replace(entry.layer, batch=1)
        layouts = list(LAYOUTS)[:: -1 if index % 2 else 1]
        variants += zip(sizes, layouts, ["auto"] * 2, strict=True)
    return sorted(variants, key=lambda variant: BenchEntry(variant[0]).case.roofline_us)


def list_kernel_names() -> list[str]:
    """The names of all launchable kernels, whose last argument is `USE_PDL`."""
    kernels = importlib.import_module("fastconv.kernels")
    modules = pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
    members = (item for m in modules for item in vars(importlib.import_module(m.name)).items())
    names = {name for name, each in members if getattr(each, "arg_names", [])[-1:] == ["USE_PDL"]}
    return sorted(names - {"pdl_wait"})
