"""Charts: each layer's speed-up by class, and the launches that lose the most time."""

from __future__ import annotations

import contextlib
import importlib.util
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..grouping import group_by
from .entries import BenchEntry
from .launch_profile import LaunchProfile
from .layers import CLASSES

_FORMATS = (".png", ".svg", ".pdf")
_BLUE, _RED = "#2a6fbb", "#d1495b"


def check_path(path: Path) -> None:
    """Fail before the measuring, and not after it."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("a chart needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"a chart's name must end in {', '.join(_FORMATS)}, unlike {path}")


@contextlib.contextmanager
def _draw_panels(path: Path, width: float, heights: list[float], **options: Any) -> Iterator[Any]:
    """Gives panels of these heights in inches, one below the other, and saves them to `path`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, sum(heights)), layout="constrained")
    panels = figure.subplots(len(heights), height_ratios=heights, squeeze=False, **options)[:, 0]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    yield panels
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def draw_speedups(speedups: Mapping[BenchEntry, float], gpu: str, path: Path) -> None:
    """One panel for each variant: a dot for each layer, and a bar at each class's mean."""
    variants = group_by(speedups, lambda entry: entry.variant)
    with _draw_panels(path, 8, [3.0] * len(variants), sharex=True) as panels:
        for axes, (variant, entries) in zip(panels, variants.items(), strict=True):
            labels, by_class = [], group_by(entries, lambda entry: entry.layer.kind)
            for line, kind in enumerate(sorted(by_class, key=CLASSES.index)):
                values = [speedups[entry] for entry in by_class[kind]]
                heights = [line + 0.6 * ((i + 0.5) / len(values) - 0.5) for i in range(len(values))]
                axes.scatter(values, heights, 14, [_BLUE if x >= 1 else _RED for x in values])
                mean = statistics.geometric_mean(values)
                axes.vlines(mean, line - 0.4, line + 0.4, "black", linewidth=2)
                labels.append(f"{kind}: {mean:.2f}x")
            axes.set_yticks(range(len(labels)), labels)
            axes.invert_yaxis()
            axes.axvline(1, color="grey", linewidth=1, zorder=0)
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}x")
            axes.set_title(f"{gpu}, {variant}", loc="left", parse_math=False)
        axes.set_xlim(min(0.5, *speedups.values()) / 1.1, max(2, *speedups.values()) * 1.1)
        axes.set_xlabel("Speed-up over PyTorch. A dot is a layer, and a bar the geometric mean.")


def draw_losses(profiles: Mapping[str, Sequence[LaunchProfile]], gpu: str, path: Path) -> None:
    """One panel for each run, with a bar for each launch: its roofline, then the time above it."""
    heights = [1.2 + 0.2 * len(launches) for launches in profiles.values()]
    with _draw_panels(path, 11, heights) as panels:
        for axes, (title, launches) in zip(panels, profiles.items(), strict=True):
            rows, rooflines = range(len(launches)), [launch.roofline_us for launch in launches]
            own_losses = [max(each.loss_us, 0) if each.roofline_us else 0 for each in launches]
            other_times = [0 if each.roofline_us else each.time_us for each in launches]
            axes.barh(rows, rooflines, color=_BLUE, label="roofline")
            axes.barh(rows, own_losses, left=rooflines, color=_RED, label="above the roofline")
            axes.barh(rows, other_times, color="grey", label="not a fastconv kernel")
            labels = [f"{each.layer[:40]} {each.passes} {each.kernel[:40]}" for each in launches]
            axes.set_yticks(rows, labels, fontsize=8, parse_math=False)
            axes.set(xlim=0, ylim=(len(launches) - 0.5, -0.5), xlabel="Microseconds")
            axes.set_title(f"{gpu}\n{title}", loc="left", fontsize=10, parse_math=False)
        axes.figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
