"""``mode="max-autotune"``: tuning a graph's calls while it compiles, shared among local ranks."""

from __future__ import annotations

import contextlib
import os
import sys
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor
from torch.fx import GraphModule, Interpreter

from ..grouping import group_by
from ..ops.tracing import TracedCall
from ..planning.device import DeviceProperties
from ..planning.keys import format_key
from ..runtime import choices, context, store
from ..runtime.target import can_run_kernels, get_device_properties
from ..torch_private import fakes
from . import timing
from .cases import Case
from .collect_cases import make_cases, record_statistics_cases
from .schedule import Schedule
from .search import TunedChoice, check_store_is_writable, tune_cases
from .workers import get_default_job_count

CANDIDATE_COUNT = 6
#: Cases share this many lock files, which keeps a process within its limit of open files.
_LOCK_COUNT = 64


def autotune_calls(calls: Sequence[TracedCall]) -> None:
    """Tune the calls of a compiled graph, forward or backward."""
    with fakes.disable_torch_modes():
        for device, device_calls in group_by(calls, lambda call: call.device).items():
            autotune_cases(make_cases(device_calls), device)


def autotune_statistics(module: GraphModule, inputs: Sequence[Any]) -> None:
    """Tune the pass "statistics" for a rewritten Dynamo graph, before AOTAutograd traces it."""
    tensors = [input for input in inputs if isinstance(input, Tensor)]
    device = next((tensor.device for tensor in tensors if can_run_kernels(tensor)), None)
    has_dynamic_shapes = any(isinstance(input, torch.SymInt) for input in inputs)
    if device is None or has_dynamic_shapes:  # Symbolic sizes always take the default.
        return
    # A graph that cannot run at example sizes keeps its defaults. AOTAutograd reports real errors.
    with record_statistics_cases(device) as cases, contextlib.suppress(Exception):
        fakes.run_on_copies_of_fakes(Interpreter(module).run, inputs)
    with fakes.disable_torch_modes():
        autotune_cases(cases, device)


def autotune_cases(cases: Iterable[Case], device: torch.device) -> list[TunedChoice]:
    """Tune the cases that have no stored winner, and return the choices that this process made.

    A case is tuned under a file lock, and only if the store still lacks it, so all processes end
    with the same choices. Each rank first takes its own share, and then waits for all other locks.
    """
    if not context.current.tuned or timing.find_gpu([torch.empty(0, device=device)]) is None:
        return []
    properties = get_device_properties(device)
    by_lock = group_by(_filter_untuned(dict.fromkeys(cases), properties), _get_lock_index)
    if not by_lock:
        return []
    check_store_is_writable(properties)
    rank, rank_count = _get_local_rank()
    schedule = Schedule(device, max(get_default_job_count() // rank_count, 1))
    progress = context.current.progress and os.environ.get("FASTCONV_PROGRESS") != "0"
    tuned: list[TunedChoice] = []
    attempted: set[Case] = set()  # A case whose candidates are all rejected gets no winner.
    own_locks = [index for index in by_lock if index % rank_count == rank]
    for indexes, blocking in ((own_locks, False), (by_lock, True)):
        with contextlib.ExitStack() as stack:
            claimed = []
            for index in sorted(indexes):  # One order in all processes rules out a deadlock.
                with contextlib.suppress(Timeout):
                    lock = FileLock(store.get_lock_path(f"{properties.name}-{index}"))
                    stack.enter_context(lock.acquire(blocking=blocking))
                    claimed += by_lock[index]
            store.reload_choices()
            if untuned := _filter_untuned((c for c in claimed if c not in attempted), properties):
                attempted.update(untuned)
                tuned += tune_cases(untuned, CANDIDATE_COUNT, schedule, progress and rank == 0)
    if tuned and progress:
        print(_format_report(tuned), file=sys.stderr)
    return tuned


def _get_lock_index(case: Case) -> int:
    return zlib.crc32(format_key(case.problem, "forward").encode()) % _LOCK_COUNT


def _filter_untuned(cases: Iterable[Case], device: DeviceProperties) -> list[Case]:
    return [
        case
        for case in cases
        if not all(choices.get_tuned_name(case.get_problem(p), p, device) for p in case.passes)
    ]


def _get_local_rank() -> tuple[int, int]:
    """This process's rank on its machine, and the number of ranks there."""
    if "LOCAL_RANK" in os.environ and "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        rank_count = min(torch.distributed.get_world_size(), max(torch.cuda.device_count(), 1))
        return torch.distributed.get_rank() % rank_count, rank_count
    return 0, 1


def _format_report(tuned: Sequence[TunedChoice]) -> str:
    changed = [choice for choice in tuned if choice.tuned_us != choice.default_us]
    torch_count = sum(choice.config == choices.PYTORCH for choice in tuned)
    title = (
        f"fastconv tuned {len(tuned)} passes: the default won {len(tuned) - len(changed)}, "
        f"another candidate {len(changed) - torch_count}, and PyTorch's kernel {torch_count}"
    )
    return "\n  ".join([title, *map(repr, changed)])
