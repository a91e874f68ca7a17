"""`fastconv bench --model NAME --profile`: each launch of a step, the largest loss first."""

from __future__ import annotations

import argparse
import functools
import importlib.util
from pathlib import Path

from ..bench import chart
from ..bench.launch_profile import LaunchProfile, StepProfile, profile_run
from ..bench.steps import FASTCONV_VARIANTS, Run
from . import options
from .output import format_microseconds, print_message, print_table
from .session import Session

_COLUMNS = (
    *("model", "batch", "h", "w", "gpu", "torch", "triton", "fastconv", "layout", "dtype", "mode"),
    *("variant", "index", *LaunchProfile._fields, "roofline_ratio", "loss_us"),
)
#: Launches that the table and the chart show. The file has them all.
_SHOWN_COUNT = 30


def run(args: argparse.Namespace, session: Session) -> None:
    args.variants, args.out = args.variants or ["backend"], args.out or Path("fastconv-profile.csv")
    if not set(args.variants) <= set(FASTCONV_VARIANTS):
        raise ValueError(f"--profile takes only the --variants {', '.join(FASTCONV_VARIANTS)}")
    runs = options.list_runs(args, ["channels_last"])
    gpu, results, schedule = session.require_gpu(), session.open_results(_COLUMNS), session.schedule
    schedule.timeout_seconds *= 30
    outcomes = schedule.run(functools.partial(profile_run, schedule.device), runs, lambda _: None)
    largest_losses = {}
    for run, profile in session.iter_successes(outcomes, runs):
        ranked = sorted(enumerate(profile.launches), key=lambda item: -item[1].loss_us)
        for index, launch in ranked:
            losses = {"roofline_ratio": launch.roofline_ratio, "loss_us": launch.loss_us}
            results.add({**run.cells, "index": index, **launch._asdict(), **losses})
        shown = largest_losses[str(run)] = [launch for _, launch in ranked[:_SHOWN_COUNT]]
        _print_profile(run, profile, shown)
    if largest_losses:
        print_message(f"\n{args.out} has every launch.")
        if importlib.util.find_spec("matplotlib"):
            chart_path = args.chart or Path("fastconv-profile.png")
            chart.draw_losses(largest_losses, gpu.name, chart_path)
            print_message(f"{chart_path} has the chart.")
        else:
            print_message("For a chart, install matplotlib.")


def _print_profile(run: Run, profile: StepProfile, shown: list[LaunchProfile]) -> None:
    rows = [
        [
            *(launch.layer, launch.shapes, launch.passes, launch.kernel[:40], launch.config),
            format_microseconds(launch.time_us),
            f"{launch.bytes_moved / 1e6:,.1f}" if launch.bytes_moved else "",
            f"{launch.flops / 1e9:,.1f}" if launch.flops else "",
            f"{launch.roofline_ratio:.2f}x" if launch.roofline_ratio else "",
            format_microseconds(launch.loss_us),
        ]
        for launch in shown
    ]
    headers = ["layer", "shapes", "pass", "kernel", "configuration", "us", "MB", "GFLOP"]
    print_table(str(run), [*headers, "over roofline", "loss us"], rows, text_columns=5)
    launches, rates = profile
    own = [launch for launch in launches if launch.roofline_us]
    print_message(
        f"{len(launches)} launches take {sum(each.time_us for each in launches) / 1e3:.2f} ms. "
        f"fastconv's {len(own)} take {sum(each.time_us for each in own) / 1e3:.2f} ms, against a "
        f"roofline of {sum(each.roofline_us for each in own) / 1e3:.2f} ms at the measured "
        f"{rates.bytes_per_us / 1e6:.2f} TB/s and {rates.flops_per_us / 1e6:.0f} TFLOP/s."
    )
