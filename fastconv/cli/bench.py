"""Time layers or whole models beside PyTorch, or inspect their compiled code."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..bench import chart
from ..bench.steps import COMPILE_MODES, MODES, VARIANTS
from ..planning.device import DEVICES
from . import bench_dry, bench_layers, bench_models, bench_profile, bench_traffic, options
from .session import Session


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_layers(parser, ("forward", "train"), "train", "both, or with --dry-run nchw")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument(
        "--chart", type=Path, metavar="FILE.png", help="draw the speed-ups, or the profile"
    )
    parser.add_argument(
        "--dry-run",
        type=int,
        choices=DEVICES,
        help="time nothing, and need no GPU: compile layers, or count a model's bytes, for this "
        "compute capability",
    )
    whole = parser.add_argument_group("whole models (with --batch, --size, --dtype and --layout)")
    options.add_models(whole)
    options.add_multi_choice(whole, "--mode", MODES, "both")
    options.add_multi_choice(whole, "--variants", VARIANTS, "all")
    options.add_multi_choice(whole, "--compile-mode", COMPILE_MODES, "both; the faster is the peer")
    whole.add_argument(
        "--profile", action="store_true", help="list each launch of a step, the largest loss first"
    )
    options.add_results(parser)
    options.add_limits(parser)


def run(args: argparse.Namespace, session: Session) -> None:
    if args.model:
        others = ("layers", "class", "pass", "algorithm", "epilogue", "compile")
        geometry = (name for name in options.LAYER_FLAGS if name != "size")
        options.reject_options(args, "with --model", *others, *geometry)
        if args.profile:
            options.reject_options(args, "with --profile", "dry_run", "compile_mode", "resume")
        else:
            options.reject_options(args, "with --model, except with --profile", "chart")
        command = bench_profile if args.profile else bench_traffic if args.dry_run else bench_models
    else:
        options.reject_options(
            args, "without --model", "mode", "variants", "compile_mode", "profile"
        )
        command = bench_dry if args.dry_run else bench_layers
    if args.dry_run:
        options.reject_options(args, "with --dry-run", "compile", "compile_mode", "chart", "resume")
    else:
        options.reject_options(args, "without --dry-run; `fastconv sweep` times them", "epilogue")
    if args.chart:
        chart.check_path(args.chart)
    command.run(args, session)
