"""Scores today's defaults with the timings of fused calls in `results/calls-h200.jsonl`.

python benchmarks/timed_calls.py
"""

import collections
import json
from pathlib import Path
from typing import NamedTuple

import torch

from fastconv.ops import fused
from fastconv.stages.program import from_text

RESULTS = Path(__file__).parent / "results" / "calls-h200.jsonl"
COLUMNS = ("timed defaults", "today's defaults", "fastest")


class TimedCall(NamedTuple):
    #: Of fastconv, where it was timed.
    commit: str
    gpu: str
    torch: str
    triton: str
    #: The argument of `fastconv::fused`.
    program: str
    #: The shape, strides and dtype of each.
    tensors: list
    #: How often each model's step makes this call.
    counts: dict[str, int]
    #: Pairs of the passes' configuration names and microseconds. The default was the first. With
    #: two passes, the second has each pass's own default, and the others change one of those.
    timings: list

    def list_default_names(self):
        tensors = [
            torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="meta")
            for shape, strides, dtype in self.tensors
        ]
        plan = fused.make_entry(from_text(self.program), *tensors).make_default_plan()
        return [config.name for config in plan.configs]  # An H200 plans as an H100 does.

    def find_us(self, names):
        """None if `names` were not timed. Two passes that were timed apart add their changes."""
        by_names = {tuple(each): us for each, us in reversed(self.timings)}
        if len(names) != 2 or tuple(names) in by_names:
            return by_names.get(tuple(names))
        (dgrad, wgrad), separate_us = self.timings[1]
        times = [by_names.get(pair) for pair in ((names[0], wgrad), (dgrad, names[1]))]
        return None if None in times else sum(times) - separate_us


def read_timed_calls():
    return [TimedCall(**json.loads(line)) for line in RESULTS.read_text().splitlines()]


def score_defaults(calls):
    """Each step's microseconds for `COLUMNS`, and the defaults that were not timed.

    Such a default counts with the time of the one that it replaced.
    """
    totals, untimed = collections.defaultdict(lambda: [0.0] * len(COLUMNS)), []
    for call in calls:
        names, timed_us = call.list_default_names(), call.timings[0][1]
        if (default_us := call.find_us(names)) is None:
            untimed.append((call, names))
        times = timed_us, default_us or timed_us, min(us for _, us in call.timings)
        for step, count in call.counts.items():
            totals[step] = [
                total + count * us for total, us in zip(totals[step], times, strict=True)
            ]
    return dict(totals), untimed


if __name__ == "__main__":
    totals, untimed = score_defaults(read_timed_calls())
    for call, names in untimed:
        print(f"Not timed: {', '.join(names)} for {call.tensors[0][0]} and {call.tensors[1][0]}")
    for step, times in totals.items():
        cells = (f"{name} {us / 1000:.2f} ms" for name, us in zip(COLUMNS, times, strict=True))
        print(f"{step}: {', '.join(cells)}")
