"""Which configuration runs a pass: a named one, the tuned one, or the planner's best."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .. import planning
from ..planning.device import DeviceProperties
from ..problem import Pass, Problem
from . import context, store
from .target import get_device_properties

#: In place of a configuration's name: PyTorch's own kernel.
PYTORCH = "pytorch"


def get_tuned_name(problem: Problem, pass_: Pass, properties: DeviceProperties) -> str | None:
    """The stored tuning result, or None if there is none or it is no longer a candidate."""
    name = store.find_choice(problem, pass_, properties) if context.current.tuned else None
    if name in (None, PYTORCH) or name in _get_candidates_by_name(problem, pass_, properties):
        return name
    return None


def get_config(
    problem: Problem, pass_: Pass, properties: DeviceProperties, name: str | None
) -> planning.Config:
    """The configuration of that name, or with None the planner's best."""
    if name is None:
        return planning.get_default_config(problem, pass_, properties)
    if config := _get_candidates_by_name(problem, pass_, properties).get(name):
        return config
    raise ValueError(f"{name!r} is not one of this {pass_} pass's configurations")


def list_choices(passes: Sequence[tuple[Problem, Pass]]) -> Sequence[tuple[Problem, Pass]]:
    """What a call can name a configuration for: `passes` and, after both gradients, "backward"."""
    return [*passes, (passes[0][0], "backward")] if len(passes) == 2 else passes


def get_configs(
    passes: Sequence[tuple[Problem, Pass]],
    properties: DeviceProperties,
    names: Sequence[str | None],
) -> list[planning.Config | None]:
    """A configuration for each of `passes`, or None for PyTorch. `names` follow `list_choices`.

    A kernel for both gradients is returned for both. It runs if "backward" names it, or if it is
    the default and neither gradient has a name.
    """
    if len(passes) == 2 and names[2] != PYTORCH and (names[2] or not any(names)):
        config = get_config(passes[0][0], "backward", properties, names[2])
        if config.computes_both_gradients:
            return [config, config]
    return [
        None if name == PYTORCH else get_config(*each, properties, name)
        for each, name in zip(passes, names, strict=False)
    ]


def choose_strategy(problem: Problem, pass_: Pass, device: torch.device) -> planning.Config:
    """The configuration of a pass that is chosen outside a cache entry, or while tracing."""
    properties, name = get_device_properties(device), None
    if all(type(size) is int for size in (*problem.input.shape, *problem.weight.shape)):
        if chooser := context.current.chooser:
            name = chooser(problem, pass_)
        else:
            name = get_tuned_name(problem, pass_, properties)
    return get_config(problem, pass_, properties, None if name == PYTORCH else name)


def _get_candidates_by_name(
    problem: Problem, pass_: Pass, properties: DeviceProperties
) -> dict[str, planning.Config]:
    configs = planning.list_candidates(problem, pass_, properties)
    configs += planning.list_occupancy_variants(problem, pass_, properties)
    return {config.name: config for config in configs}
