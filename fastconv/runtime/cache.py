"""The plan cache: from a call's tensors to a `CacheEntry`, and from there to a `Runner`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from ..planning.device import H100, DeviceProperties
from ..planning.plan import Config, KernelLaunch, Plan
from ..problem import Pass, Problem, uses_tf32
from ..torch_private import fakes
from . import choices, context
from .runner import Runner
from .target import can_compile_for, get_device_properties

#: Training takes two entries per distinct layer and input size, so ResNet-50 takes 46.
MAX_CACHE_ENTRIES = 65_536
_MAX_EXPECTED_CALLS = 4096
#: For each pass: a configuration's name, `choices.PYTORCH`, or None for the planner's best.
_Names = tuple[str | None, ...]
_log = logging.getLogger("fastconv")


class CacheEntry:
    """What all calls with the same static arguments and tensor layouts have in common.

    A subclass's constructor takes ``(static, *tensors)``, checks them, and keeps no tensor.
    """

    __slots__ = ("_chosen", "_default", "device", "device_properties", "inputs", "passes", "used")

    def __init__(
        self, device: torch.device, inputs: Sequence[str], passes: Sequence[tuple[Problem, Pass]]
    ) -> None:
        """`inputs` has a buffer's name for each tensor, and `passes` each need a configuration."""
        self.device, self.inputs, self.passes = device, inputs, passes
        self.device_properties = get_device_properties(device)
        #: The reference bit for second-chance eviction. Each cache hit sets it.
        self.used = False
        self._default: Runner | EllipsisType | None = ...
        self._chosen: dict[_Names, Runner | None] | None = None

    def plan(
        self, device_properties: DeviceProperties, configs: Sequence[Config | None]
    ) -> Plan | None:
        """The plan, given each pass's configuration, or None for a pass that PyTorch is to run.

        It may be asked for again, and must then be the same.
        """
        raise NotImplementedError

    def get_successors(self, hint: Any) -> Iterable[CacheEntry]:
        """Entries, built from meta tensors, for the calls that are likely to follow.

        Their kernels compile in one batch with this entry's.
        """
        return ()

    def get_runner(self, hint: Any = ()) -> Runner | None:
        """The runner, or None if `plan` returned None. `hint` is passed to `get_successors`."""
        if chooser := context.current.chooser:
            names = tuple(chooser(*each) for each in choices.list_choices(self.passes))
            chosen = self._chosen = self._chosen or {}
            if names not in chosen:
                chosen[names] = self._prepare(names, tuple)
            return chosen[names]
        if self._default is ...:
            self._default = self._prepare(
                self._get_tuned_names(), functools.partial(self._iter_upcoming_launches, hint)
            )
        return self._default

    def make_default_plan(self) -> Plan | None:
        """The plan that `get_runner` binds when there is no chooser."""
        return self._replan(self._get_tuned_names())

    def _get_tuned_names(self) -> _Names:
        properties, passes = self.device_properties, choices.list_choices(self.passes)
        if properties is not H100 and not can_compile_for(properties.capability):
            return (choices.PYTORCH,) * len(passes)
        return tuple([choices.get_tuned_name(*each, properties) for each in passes])

    def _replan(self, names: _Names) -> Any:
        configs = choices.get_configs(self.passes, self.device_properties, names)
        plan = self.plan(self.device_properties, configs)
        return plan and plan._replace(passes=tuple(itertools.compress(self.passes, configs)))

    def _iter_upcoming_launches(self, hint: Any) -> Iterator[KernelLaunch]:
        with fakes.disable_torch_modes():
            plans = [entry.make_default_plan() for entry in self.get_successors(hint)]
        expected = context.current.expected
        for call in list(expected):
            if call.device == self.device:
                expected.pop(call, None)
                with contextlib.suppress(Exception):  # The actual call raises the same error.
                    plans.append(call.make_entry().make_default_plan())
        for plan in filter(None, plans):
            yield from plan.launches

    def _prepare(
        self, names: _Names, get_upcoming_launches: Callable[[], Iterable[KernelLaunch]]
    ) -> Runner | None:
        if (plan := self._replan(names)) is None:
            return None
        if self.passes and _log.isEnabledFor(logging.DEBUG):
            _log_plan(self.passes[0][0], plan.configs, tuple(k.name for k in plan.launches))
        return Runner(
            plan,
            self.inputs,
            self.device,
            functools.partial(self._replan, names),
            get_upcoming_launches,
        )


def expect_calls(calls: Iterable[Any]) -> None:
    """Queue `ops.tracing.TracedCall`s, whose kernels join the next compile on their device."""
    if len(expected := context.current.expected) < _MAX_EXPECTED_CALLS:
        expected.update(dict.fromkeys(calls))


def find_entry[Entry: CacheEntry](
    entry_class: Callable[..., Entry],
    static: Hashable,
    tensors: Sequence[Tensor | None],
    same_dtype_and_device: bool = False,
) -> tuple[Entry, list[int]]:
    """The entry for a call, and its tensors' addresses, which its runner takes.

    On a miss the entry is ``entry_class(static, *tensors)``. The first tensor is not None. With
    `same_dtype_and_device`, the key leaves out the dtypes and devices of the other tensors.
    """
    fields: list[Any] = [entry_class, static]
    addresses = []
    for tensor in tensors:
        if tensor is None:
            addresses.append(0)
            fields.append(None)
        elif same_dtype_and_device and addresses:
            addresses.append(address := tensor.data_ptr())
            fields += tensor.shape, tensor.stride(), address & 15
        else:
            addresses.append(address := tensor.data_ptr())
            fields += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address & 15
    if fields[4] is torch.float32:  # The first tensor's dtype.
        fields.append(uses_tf32(torch.float32))
    key, entries = tuple(fields), context.current.entries
    entry = entries.get(key)
    if entry is not None:
        entry.used = True
        return entry, addresses
    entry = entry_class(static, *tensors)
    with contextlib.suppress(KeyError):  # Another thread may be dropping entries too.
        while len(entries) >= MAX_CACHE_ENTRIES:
            # Second chance: almost LRU, and a hit need not hash its key again to move it.
            oldest_key, oldest = entries.popitem(last=False)
            if oldest.used:
                oldest.used, entries[oldest_key] = False, oldest
    return entries.setdefault(key, entry), addresses


@functools.lru_cache(maxsize=4096)
def _log_plan(problem: Problem, configs: Sequence[Config], kernels: Sequence[str]) -> None:
    """Cached, so that each plan is logged once."""
    _log.debug(
        "%s input %s, weight %s: %s; launches %s",
        problem.dtype,
        problem.input.shape,
        problem.weight.shape,
        ", ".join(f"{config.name} ({config.reason})" for config in configs),
        ", ".join(kernels),
    )
