"""Options that several commands share."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..bench import zoo
from ..bench.entries import DTYPES, BenchEntry
from ..bench.epilogues import BLOCKS, filter_passes
from ..bench.layers import CLASSES, DEFAULT_LAYERS, LAYOUTS, LayerSpec, read_layers
from ..bench.steps import MODES, VARIANTS, Run
from ..ops.arguments import ALGORITHMS
from ..tuning.workers import get_default_job_count
from .session import Session

_SHORT_DTYPES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "tf32": "float32",
    "fp64": "float64",
}
#: Flags that take a number for each axis, with the prefixes of their columns in a layers file.
_AXIS_OPTIONS = {
    "size": "",
    "kernel": "k_",
    "stride": "stride_",
    "padding": "pad_",
    "dilation": "dilation_",
}
_SCALAR_OPTIONS = ("c_in", "c_out", "groups", "bias", "transposed")
LAYER_FLAGS = (*_SCALAR_OPTIONS, *_AXIS_OPTIONS)


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def parse_duration(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"expected a time above 0, not {text!r}")
    return float(text)


def add_multi_choice(
    parser: Any, flag: str, choices: Iterable[object], shown_default: str = "all", **rest: Any
) -> None:
    """An option that takes one or more of `choices`."""
    help = f"some of {', '.join(map(str, choices))} (default: {shown_default})"
    parser.add_argument(flag, nargs="+", choices=choices, metavar="NAME", help=help, **rest)


def add_layers(
    parser: argparse.ArgumentParser, passes: Sequence[str], shown_passes: str, shown_layouts: str
) -> None:
    group = parser.add_argument_group("layers from a file (by default, those of twelve models)")
    help = "a header, then a layer a row; 1-D, 2-D or 3-D"
    group.add_argument("--layers", type=Path, metavar="FILE.csv", help=help)
    add_multi_choice(group, "--class", CLASSES)
    help = "in place of each layer's own"
    group.add_argument("--batch", type=parse_positive_int, metavar="N", help=help)
    group = parser.add_argument_group(
        "one layer (--batch, --c-in, --size, --c-out and --kernel)",
        "Sizes take one number or H W. With --size D H W the layer is 3-D.",
    )
    for name in ("c-in", "c-out", "groups"):
        group.add_argument(f"--{name}", type=parse_positive_int, metavar="N")
    for name in _AXIS_OPTIONS:
        group.add_argument(f"--{name}", type=int, nargs="+", metavar="N")
    for name in ("bias", "transposed"):
        group.add_argument(f"--{name}", action="store_const", const=1)
    add_dtypes(parser, ["bfloat16"])
    add_multi_choice(parser, "--layout", LAYOUTS, shown_layouts)
    add_multi_choice(parser, "--pass", passes, shown_passes)
    add_multi_choice(parser, "--epilogue", BLOCKS, "none; fuse each layer as in these blocks")
    parser.add_argument("--algorithm", choices=ALGORITHMS, help="default: auto")


def add_models(parser: Any, default: Sequence[str] | None = None) -> None:
    names = ", ".join(name.partition("/")[2] for name in zoo.MODELS)
    help = f"classifiers of torchvision or timm, or some of {names}"
    help += f" (default: {' '.join(default)})" if default else ""
    parser.add_argument("--model", nargs="+", metavar="NAME", default=default, help=help)


def add_dtypes(parser: argparse.ArgumentParser, default: Iterable[str]) -> None:
    add_multi_choice(
        parser,
        "--dtype",
        DTYPES,
        f"{' '.join(default)}; float32 uses TF32, as PyTorch does",
        type=lambda name: _SHORT_DTYPES.get(name, name),
        default=list(default),
    )


def add_limits(parser: argparse.ArgumentParser) -> None:
    help = "stop after this long"
    parser.add_argument("--seconds", type=parse_duration, default=math.inf, help=help)
    help = "compiling processes (default: %(default)s)"
    parser.add_argument(
        "--jobs", type=parse_positive_int, default=get_default_job_count(), help=help
    )


def add_results(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="FILE.csv", help="write results as they come")
    parser.add_argument("--resume", action="store_true", help="keep and skip the rows of --out")


def list_runs(
    args: argparse.Namespace,
    layouts: Sequence[str],
    compile_modes: Sequence[str] = (),
    precisions: Sequence[tuple[str, bool | None]] = (),
) -> list[Run]:
    """The runs of whole models that the options ask for. Those that autotune come last.

    `precisions` are pairs of `Run.dtype` and `Run.use_autocast`, in place of ``--dtype``.
    """
    if args.size and (len(args.size) > 2 or min(args.size) < 1):
        raise ValueError("--size takes one or two numbers above 0")
    names, layouts, runs = map(zoo.resolve_name, args.model), args.layout or layouts, []
    precisions = precisions or [(dtype, None) for dtype in args.dtype]
    for name, (dtype, use_autocast), mode, variant in itertools.product(
        names, precisions, args.mode or MODES, args.variants or VARIANTS
    ):
        batch, size = zoo.get_default_batch_and_size(name)
        size = (args.size[0], args.size[-1]) if args.size else size
        run = Run(
            name, args.batch or batch, size, dtype, mode, layouts[-1], variant, "", use_autocast
        )
        # A compiler picks the layout inside the model, so one layout of the input is enough.
        if variant == "compile":
            modes = args.compile_mode or compile_modes
            runs += [run._replace(compile_mode="" if m == "default" else m) for m in modes]
        elif variant == "backend":
            runs.append(run)
        elif (variant, mode) != ("fused", "train"):
            runs += [run._replace(layout=layout) for layout in layouts]
    if not runs:
        raise ValueError("a fused model cannot be trained; the variant `backend` can")
    return sorted(dict.fromkeys(runs), key=lambda run: run.compile_mode)


def list_entries(
    args: argparse.Namespace,
    session: Session,
    passes: Sequence[str],
    layouts: Sequence[str] = ("nchw",),
) -> list[BenchEntry]:
    """The entries that the options ask for. `passes` and `layouts` are the defaults."""
    layers, passes = _list_layers(args, session), getattr(args, "pass") or passes
    layouts = args.layout or (["channels_last"] if args.epilogue else layouts)
    if args.epilogue:  # Forward and backward are separate fused calls.
        passes = [
            p for each in passes for p in (["forward", "backward"] if each == "train" else [each])
        ]
    choices = map(dict.fromkeys, (args.epilogue or [""], args.dtype, layouts, passes))
    entries = [
        BenchEntry(layer, dtype, layout, pass_, args.algorithm or "auto", block)
        for block, dtype, layout, pass_ in itertools.product(*choices)
        for layer in layers
        if not block or filter_passes(block, layer, [pass_])
    ]
    if not entries:
        raise ValueError(f"no layer has that pass with the epilogue {' or '.join(args.epilogue)}")
    return entries


def _list_layers(args: argparse.Namespace, session: Session) -> list[LayerSpec]:
    if args.layers:
        reject_options(args, "with --layers", *LAYER_FLAGS)
    if any(getattr(args, name) for name in LAYER_FLAGS):
        layers = [_parse_single_layer(args)]
    else:
        layers, row_errors = read_layers(args.layers or DEFAULT_LAYERS)
        for row_error in row_errors:
            session.report_failure(f"Skipped {row_error}")
    classes = getattr(args, "class") or CLASSES
    if not (layers := [layer for layer in layers if layer.kind in classes]):
        raise ValueError(f"no layer is of the class {' or '.join(classes)}")
    return [dataclasses.replace(layer, batch=args.batch or layer.batch) for layer in layers]


def reject_options(args: argparse.Namespace, condition: str, *names: str) -> None:
    """Raise `ValueError` if any option in `names` is set, since it would be ignored."""
    if flags := [_format_flag(name) for name in names if getattr(args, name)]:
        raise ValueError(f"{', '.join(flags)} cannot be used {condition}")


def _parse_single_layer(args: argparse.Namespace) -> LayerSpec:
    needed = ("batch", "c_in", "size", "c_out", "kernel")
    if missing := [_format_flag(name) for name in needed if getattr(args, name) is None]:
        raise ValueError(f"a layer also needs {', '.join(missing)}")
    values = {
        name: getattr(args, name) for name in ("batch", *_SCALAR_OPTIONS) if getattr(args, name)
    }
    axes = "dhw" if len(args.size) == 3 else "hw"
    for name, prefix in _AXIS_OPTIONS.items():
        if numbers := getattr(args, name):
            if len(numbers) not in (1, len(axes)):
                raise ValueError(f"--{name} takes 1 or {len(axes)} numbers, not {len(numbers)}")
            values |= zip((prefix + axis for axis in axes), itertools.cycle(numbers))
    return LayerSpec(**values)


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
