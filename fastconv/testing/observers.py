"""Observers of the plans that run, on any device and in all threads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ..planning import Plan
from ..runtime import context


@contextlib.contextmanager
def recording() -> Iterator[list[str]]:
    """Collect the names of the kernels that are launched."""
    names: list[str] = []
    with observe_plans(lambda plan, _: names.extend(launch.name for launch in plan.launches)):
        yield names


def poisoned() -> contextlib.AbstractContextManager[None]:
    """Start results and workspaces as NaN, so that an element nobody writes shows."""

    def poison(_: Plan, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            memory = tensor.as_strided((tensor.numel(),), (1,))
            memory.view(torch.uint8).fill_(0xFF)  # NaN in every floating-point type.

    return observe_plans(poison)


def observe_plans(observer: context.Observer) -> contextlib.AbstractContextManager[None]:
    """Call `observer` before each plan runs, with the tensors that were allocated for it."""
    return context.override(observers=(observer,))
