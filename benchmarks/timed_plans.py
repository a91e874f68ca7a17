"""The plans that ran when `results/layers-h200.csv` was timed, and how today's differ from them.

python benchmarks/timed_plans.py
"""

import csv
from pathlib import Path
from typing import NamedTuple

from fastconv import planning
from fastconv.bench.entries import BenchEntry
from fastconv.bench.layers import LayerSpec
from fastconv.planning import ranking
from fastconv.planning.device import H100
from fastconv.problem import PASSES

RESULTS = Path(__file__).parent / "results"


class TimedLayer(NamedTuple):
    layer: LayerSpec
    #: Of all three passes together.
    microseconds: float
    launches: int
    #: The name of each pass's configuration.
    names: tuple[str, ...]

    def make_plans(self, as_timed):
        """Forward and backward, in the timed configurations or else in the default ones."""
        case = BenchEntry(self.layer, pass_="all").case
        configs = []
        for pass_, name in zip(PASSES, self.names, strict=True):
            call = (case.get_problem(pass_), pass_, H100)  # An H200 plans as an H100 does.
            named = (config for config in ranking.iter_legal_configs(*call) if config.name == name)
            configs.append(next(named) if as_timed else planning.get_default_config(*call))
        both = planning.get_default_config(case.get_problem("input_grad"), "backward", H100)
        if not as_timed and both is not planning.backward.SEPARATE:
            configs[1:] = both, both
        return (
            planning.plan_forward(case.problem, H100, configs[0]),
            planning.plan_backward(case.get_problem("input_grad"), H100, case.needs, *configs[1:]),
        )

    def compare_with_defaults(self):
        """Today's configurations, with their bytes and launches over those timed; or None."""
        default_plans = self.make_plans(as_timed=False)
        names = tuple(config.name for plan in default_plans for config in plan.configs)
        launches = sum(len(plan.launches) for plan in default_plans)
        if (names, launches) == (self.names, self.launches):
            return None
        moved = [
            sum(plan.bytes_moved for plan in plans)
            for plans in (default_plans, self.make_plans(True))
        ]
        return names, moved[0] / moved[1], launches - self.launches


def read_timed_layers():
    """Each distinct layer once."""
    layers_by_problem = {}
    with (
        (RESULTS / "layers-h200.csv").open() as times,
        (RESULTS / "plans-h200.csv").open() as plans,
    ):
        for time, plan in zip(csv.DictReader(times), csv.DictReader(plans), strict=True):
            layer, names = LayerSpec.parse(plan), tuple(plan[pass_] for pass_ in PASSES)
            timed = TimedLayer(layer, float(time["fastconv_us"]), int(plan["launches"]), names)
            layers_by_problem.setdefault(BenchEntry(layer).case.problem, timed)
    return list(layers_by_problem.values())


if __name__ == "__main__":
    layers = read_timed_layers()
    changes = [
        (timed.layer, change) for timed in layers if (change := timed.compare_with_defaults())
    ]
    for layer, (names, moved, launches) in changes:
        print(f"{layer}: {', '.join(names)}; {moved:.2f} of the bytes, {launches:+} launches")
    print(f"{len(changes)} of {len(layers)} distinct layers have changed since they were timed.")
