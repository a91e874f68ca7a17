"""Which configuration runs a pass.

Each kernel lists the configurations that are legal for a pass. Each is planned in full, with its
copies and reductions, and the cost model ranks the plans. An untuned call takes the ranking of
its size class, so a new size builds only its own plan.

A kernel's *candidate module* has these functions of ``(conv, device)``:

- `list_configs`: all that tuning may pick.
- `list_defaults`: those that may run untuned.
- `resize`, with a configuration of the size class first: that adapted to this size, or None if it
  is illegal there.
- `get_zero_workspace_config`, for an algorithm's last kernel: one that needs no workspace.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from types import ModuleType
from typing import NamedTuple

from ..problem import Pass, Problem
from . import workspace
from .banded import candidates as banded
from .builder import PlanBuilder
from .conv_operands import ConvOperands, get_conv_operands
from .device import DeviceProperties
from .gemm import fprop_candidates as gemm_fprop
from .gemm import resident_candidates as resident
from .gemm import wgrad_candidates as gemm_wgrad
from .plan import Config, Plan
from .size_classes import get_representative
from .window import candidates as window
from .window import strip_candidates as strips

#: With more channels than this on both sides of a group, direct kernels cannot win.
_MAX_DIRECT_CHANNELS = 4
#: The cost model cannot tell apart two configurations whose costs are within this ratio.
COST_TOLERANCE = 1.05
#: The number of candidates that are ranked for a pass with no defaults. It bounds planning time.
_MAX_RANKED = 48
#: The number of candidates that a size class keeps, for sizes at which the first is illegal.
_MAX_CACHED = 16


class RankedCandidate(NamedTuple):
    config: Config
    kernel: ModuleType
    cost: float
    workspace_bytes: int


def get_default_config(problem: Problem, pass_: Pass, device: DeviceProperties) -> Config:
    """The configuration that runs unless the layer was tuned."""
    standard = get_representative(problem)
    if standard != problem:
        conv = get_conv_operands(problem, pass_)
        for candidate in rank_defaults(standard, pass_, device):
            if config := candidate.kernel.resize(candidate.config, conv, device):
                return config
    ranked = rank_defaults(problem, pass_, device)
    return ranked[0].config if ranked else get_zero_workspace_config(problem, pass_, device)


@lru_cache(maxsize=256)
def list_candidates(problem: Problem, pass_: Pass, device: DeviceProperties) -> tuple[Config, ...]:
    """The default first, the others by cost, and each family's other split-K factors last."""
    ranking = _rank_candidates(problem, pass_, device, _iter_candidates(problem, pass_, device))
    first = get_default_config(problem, pass_, device)
    ranked = list(dict.fromkeys((first, *(candidate.config for candidate in ranking))))
    leaders = {config.family: config for config in reversed(ranked)}
    return tuple(sorted(ranked, key=lambda config: leaders[config.family] is not config))


def iter_legal_configs(problem: Problem, pass_: Pass, device: DeviceProperties) -> Iterator[Config]:
    """The configurations that can run a pass, unranked."""
    return (config for _, config in _iter_candidates(problem, pass_, device))


def get_zero_workspace_config(problem: Problem, pass_: Pass, device: DeviceProperties) -> Config:
    """The fallback where faster configurations would exceed the workspace limit."""
    conv = get_conv_operands(problem, pass_)
    kernel = _list_kernels(conv, _choose_algorithm(problem, conv))[-1]
    return kernel.get_zero_workspace_config(conv, device)


def _iter_candidates(
    problem: Problem, pass_: Pass, device: DeviceProperties
) -> Iterator[tuple[ModuleType, Config]]:
    conv, algorithms = get_conv_operands(problem, pass_), [problem.params.algorithm]
    if algorithms == ["auto"]:
        few = min(conv.weight.size.out, conv.weight.size.source) <= _MAX_DIRECT_CHANNELS
        algorithms = ["direct"] * few + ["implicit_gemm"] * (not conv.depthwise)
    for algorithm in algorithms:
        for kernel in _list_kernels(conv, algorithm):
            yield from ((kernel, config) for config in kernel.list_configs(conv, device))


@lru_cache(maxsize=4096)
def rank_defaults(problem: Problem, pass_: Pass, device: DeviceProperties) -> list[RankedCandidate]:
    """The default candidates at exactly this size, cheapest first."""
    conv = get_conv_operands(problem, pass_)
    kernels = _list_kernels(conv, _choose_algorithm(problem, conv))
    for kernel in kernels:
        defaults = ((kernel, config) for config in kernel.list_defaults(conv, device))
        if ranking := _rank_candidates(problem, pass_, device, defaults):
            break
    else:
        offered = ((k, c) for k in kernels for c in k.list_configs(conv, device))
        ranking = _rank_candidates(problem, pass_, device, islice(offered, _MAX_RANKED))
    if ranking and pass_ == "weight_grad" and problem.channels_last:
        ranking.insert(0, _prefer_fewer_partials(ranking, problem))
    return ranking[:_MAX_CACHED]


def _prefer_fewer_partials(ranking: list[RankedCandidate], problem: Problem) -> RankedCandidate:
    """The cheapest candidate, unless one within `COST_TOLERANCE` saves 2% of the pass's bytes."""
    first = ranking[0]
    max_bytes = first.workspace_bytes - problem.min_bytes // 50
    tied = (
        d
        for d in ranking
        if d.cost <= COST_TOLERANCE * first.cost and d.workspace_bytes <= max_bytes
    )
    return min(tied, key=lambda candidate: candidate.workspace_bytes, default=first)


def _rank_candidates(
    problem: Problem,
    pass_: Pass,
    device: DeviceProperties,
    offered: Iterable[tuple[ModuleType, Config]],
) -> list[RankedCandidate]:
    """The configurations of `offered` that are within the workspace limit, cheapest first."""
    conv, ranking = get_conv_operands(problem, pass_), []
    for kernel, config in offered:
        plan = build_for_ranking(device, (config, conv))
        if workspace.is_within_limit(plan, problem, backward=pass_ != "forward"):
            ranking.append(RankedCandidate(config, kernel, plan.cost, plan.workspace_bytes))
    return sorted(ranking, key=lambda candidate: candidate.cost)


def build_for_ranking(device: DeviceProperties, *passes: tuple[Config, ConvOperands]) -> Plan:
    """With reductions in a launch of their own, which is how the cost model was fitted."""
    builder = PlanBuilder(device)
    for config, conv in passes:
        builder.add_pass(config, conv)
    builder.flush_reductions(allow_tail=False)
    return builder.finish()


def _list_kernels(conv: ConvOperands, algorithm: str) -> tuple[ModuleType, ...]:
    """Candidate modules. The first that has defaults for the pass runs it untuned."""
    if conv.epilogue.sums_channels:  # Only `gemm_fprop` takes such an epilogue.
        return (gemm_fprop,)
    if algorithm == "direct":
        return banded, strips, window
    return (gemm_wgrad,) if conv.pass_ == "weight_grad" else (resident, gemm_fprop)


def _choose_algorithm(problem: Problem, conv: ConvOperands) -> str:
    """For "auto": direct where packing a pixel would cost more than its multiply-adds."""
    if problem.params.algorithm != "auto":
        return problem.params.algorithm
    groups, out, source = conv.weight.size[:3]
    if conv.depthwise:
        return "direct"
    if conv.x.channels_last or conv.y.channels_last or conv.weight.taps == 1:
        return "direct" if groups > 1 and min(out, source) == 1 else "implicit_gemm"
    if groups > 1:
        return "direct" if min(out, source) == 1 or out * source <= 16 else "implicit_gemm"
    plain = conv.h.phases * conv.w.phases == 1 and conv.weight.taps <= 25
    # One thread loops over all source channels, so only a large output fills the device.
    narrow = (source == 1 and out <= 64) or (out <= _MAX_DIRECT_CHANNELS and not conv.is_small)
    return "direct" if plain and narrow else "implicit_gemm"
