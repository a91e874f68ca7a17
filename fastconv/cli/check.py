"""Match our kernels' results against PyTorch's, on this machine."""

from __future__ import annotations

import argparse
import contextlib
import functools
from collections.abc import Iterable, Mapping

from .. import testing
from ..bench import coverage
from ..bench.entries import DTYPES
from ..grouping import group_by
from ..runtime import launch_params
from ..tables import Cell, StatusCell
from ..tuning import accuracy
from ..tuning.accuracy import RelativeError
from ..tuning.cases import RESULTS, Case
from ..tuning.workers import Failure
from . import options
from .output import print_message, print_table
from .session import NoGpuError, Session

#: By result name. Empty for a case that raised an error.
Errors = dict[str, RelativeError]


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_dtypes(parser, DTYPES)
    depth = parser.add_mutually_exclusive_group()
    for name, help in (
        ("all", "on a GPU, every combination of tile and options (slow)"),
        ("quick", "on a GPU, each kernel once in each layout, all in this process"),
    ):
        depth.add_argument(f"--{name}", dest="depth", action="store_const", const=name, help=help)
    options.add_limits(parser)


def run(args: argparse.Namespace, session: Session) -> None:
    try:
        gpu = session.require_gpu()
    except NoGpuError as reason:
        gpu = None
        session.print_platform()
        print_message(f"{reason}: Triton's interpreter runs the kernels, at small sizes.")
    layers = [layer if gpu else coverage.shrink_layer(layer) for layer in coverage.SAMPLES]
    samples = {entry.case: entry for entry in coverage.list_samples(layers, args.dtype)}
    fused = {e.case: e for e in coverage.list_fused_samples(layers, args.dtype, bool(gpu))}
    forced = coverage.list_configurations(args.dtype, gpu, args.depth) if gpu else {}
    pointwise = coverage.list_normalise_cases(args.dtype, bool(gpu))
    names = {
        c: f"{e} {(*c.configs, e.algorithm)[0]}" for c, e in (samples | fused | forced).items()
    }
    names |= {case: f"the normalise pass {' '.join(words)}" for case, words in pointwise.items()}

    errors: dict[Case, Errors] = {}
    session.schedule.in_process = args.depth == "quick"
    work = functools.partial(accuracy.compute_float64_errors, device=session.schedule.device)
    with contextlib.nullcontext() if gpu else testing.interpreted():
        outcomes = session.schedule.run(work, names)
        for case, outcome in session.iter_outcomes(outcomes, names, lambda case: [names[case]]):
            errors[case] = {} if isinstance(outcome, Failure) else outcome
            if mismatches := accuracy.format_mismatches(errors[case]):
                session.report_failure(f"FAILED {names[case]}: {mismatches}")

    table: list[list[Cell]] = []
    for case in filter(errors.__contains__, samples):
        entry, by_name = samples[case], errors[case]
        labels = (entry.layer.model, str(entry.layer), entry.algorithm, entry.dtype, entry.layout)
        cells = (f"{by_name[name].worst:.0e}" if name in by_name else "" for name in RESULTS)
        table.append([*labels, *cells, _make_status_cell([by_name])])
    headers = ["model", "layer", "algorithm", "dtype", "layout", "y", "dx", "dw", "db", ""]
    print_table("The worst element's relative error, against PyTorch in float64", headers, table, 5)
    blocks = {case: (entry.epilogue, entry.pass_) for case, entry in fused.items()}
    blocks |= {case: ("normalise kernels", dtype) for case, (dtype, _) in pointwise.items()}
    _print_groups("Fused prologues and epilogues", blocks, errors)
    kinds = {case: (f"{e.dtype} {e.epilogue}".strip(), e.pass_) for case, e in forced.items()}
    _print_groups("The planner's tiles and options, each forced", kinds, errors)
    if not (session.failure_count or session.unfinished_count):
        print_message(f"All {len(names)} checks match PyTorch.")
    if (release := launch_params.get_triton_release()) not in launch_params.CHECKED_RELEASES:
        print_message(
            f"Warning: fastconv's direct launcher is off, because it was checked against Triton "
            f"{', '.join(launch_params.CHECKED_RELEASES)} and not {release}. Launches go through "
            "Triton's launcher, which gives the same results and takes more host time."
        )


def _make_status_cell(group: Iterable[Errors]) -> StatusCell:
    is_ok = all(errors and not accuracy.format_mismatches(errors) for errors in group)
    return StatusCell("ok" if is_ok else "FAILED", is_ok)


def _print_groups(
    title: str, labels: Mapping[Case, tuple[str, str]], errors: Mapping[Case, Errors]
) -> None:
    table: list[list[Cell]] = []
    for names, cases in group_by(filter(errors.__contains__, labels), labels.__getitem__).items():
        group = [errors[case] for case in cases]
        values = [error.worst for by_name in group for error in by_name.values()]
        worst = f"{max(values):.0e}" if values else ""
        table.append([*names, str(len(group)), worst, _make_status_cell(group)])
    print_table(title, ["", "", "checks", "worst error", ""], table, text_columns=2)
