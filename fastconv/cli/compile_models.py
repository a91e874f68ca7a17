"""Compile the default kernels of whole models, in each precision and for each architecture."""

from __future__ import annotations

import argparse
import collections
import functools

from ..bench.layers import LAYOUTS
from ..bench.model_kernels import PRECISIONS, collect_kernels, compile_kernel, sample_stratified
from ..bench.steps import FASTCONV_VARIANTS, MODES, Run
from ..planning.device import DEVICES
from ..runtime.specification import Specification
from . import options
from .output import print_message, print_table
from .session import Session

_DEFAULT_MODELS = ("resnet50", "mobilenet_v2", "efficientnet_b0", "convnext_tiny", "sd_vae_decoder")


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_models(parser, _DEFAULT_MODELS)
    parser.add_argument("--batch", type=options.parse_positive_int, metavar="N")
    parser.add_argument("--size", type=int, nargs="+", metavar=("H", "W"))
    options.add_multi_choice(parser, "--precision", PRECISIONS)
    options.add_multi_choice(parser, "--mode", MODES)
    options.add_multi_choice(parser, "--variants", FASTCONV_VARIANTS)
    options.add_multi_choice(parser, "--layout", LAYOUTS)
    options.add_multi_choice(parser, "--capability", DEVICES, type=int)
    help = "take a random sample of this size"
    for flag in ("--sample-runs", "--sample-kernels"):
        parser.add_argument(flag, type=options.parse_positive_int, metavar="N", help=help)
    parser.add_argument("--seed", type=int, default=0, help="of both samples (default: 0)")
    options.add_limits(parser)


def run(args: argparse.Namespace, session: Session) -> None:
    session.print_platform()
    args.variants, capabilities = args.variants or FASTCONV_VARIANTS, args.capability or DEVICES
    precisions = [PRECISIONS[name] for name in args.precision or PRECISIONS]
    runs = options.list_runs(args, list(LAYOUTS), precisions=precisions)
    runs = sample_stratified(
        runs, args.sample_runs, args.seed, lambda r: (r.dtype, r.autocast, r.mode, r.variant)
    )
    collect = functools.partial(collect_kernels, list(capabilities))
    traces = dict(session.iter_successes(session.schedule.map_without_gpu(collect, runs), runs))
    first_runs: dict[Specification, Run] = {}
    for run in runs:  # Not in the order of `traces`, which depends on the workers' timing.
        for kernel in traces.get(run, ()):
            first_runs.setdefault(kernel, run)
    print_message(f"{len(traces)} runs launch {len(first_runs):,} distinct kernels.")
    # By name, so that a kernel with few variants is in every sample.
    kernels = sample_stratified(
        first_runs,
        args.sample_kernels,
        args.seed,
        lambda kernel: (kernel.name, first_runs[kernel].dtype, first_runs[kernel].autocast),
    )

    names = {k: f"{k.name} for sm_{k.target.arch} in {first_runs[k]}" for k in kernels}
    counts: collections.Counter[tuple[str, int]] = collections.Counter()
    outcomes = session.schedule.map_without_gpu(compile_kernel, kernels)
    for kernel, spill_bytes in session.iter_successes(outcomes, kernels, lambda k: [names[k]]):
        counts[kernel.name, kernel.target.arch] += 1
        if spill_bytes:
            print_message(f"Warning: {names[kernel]}: it spills {spill_bytes} bytes")
    columns = sorted(set(capabilities))
    rows = [
        [name, *(f"{counts[name, capability]:,}" for capability in columns)]
        for name in sorted({kernel.name for kernel in kernels})
    ]
    headers = ["kernel", *(f"sm_{capability}" for capability in columns)]
    print_table("Variants that compiled. Nothing ran.", headers, rows)
    print_message(f"{counts.total():,} of {len(kernels):,} kernels compiled.")
