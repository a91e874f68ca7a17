"""Runs a `reduce` launch as the last programs, the *reducers*, of the launch before it.

Each other program, a *producer*, sets its own flag after its last store. Reducers wait for all
flags, and then add the partials in the order of their indices. So the order in which programs
finish does not affect the result.

Flags are in the call's workspace, which is never initialized and which no concurrent launch shares,
on any stream or in any CUDA graph. A flag counts as set only if it holds `_DONE`, and the launch
clears all flags before it ends, so that no later workspace starts with that value.

Programs are dispatched in the order of their indices, as CUB's single-pass scan assumes too. A
waiting reducer therefore never occupies a multiprocessor that a producer needs in order to start.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .common.geometry import get_program_index, pdl_wait
from .common.ptx import fence_gpu
from .reduce import ReduceTasks, run_tasks

#: As fp32 values, two signaling NaNs, which no arithmetic instruction produces.
_DONE = tl.constexpr(0x7FA5C3D2_7F96E1B4)
#: Flags that a reducer loads at once.
_BLOCK = tl.constexpr(512)


class Tail(NamedTuple):
    """A kernel's last argument before `USE_PDL`."""

    #: Of length 0 if the launch has no reducers.
    tasks: ReduceTasks
    producers: int | None = None
    #: An int64 for each producer, and then the count of reducers that have seen them all set.
    #: None if all partials come from earlier launches.
    flags: Any = None


@triton.jit
def start_program(tail, PDL_MODE: tl.constexpr):
    """`pdl_wait`, and all of a reducer's work. The kernel must return if the result is true."""
    pdl_wait(PDL_MODE)
    if tail.tasks.length == 0:
        return False
    else:
        reducer = get_program_index(tail.producers) - tail.producers
        if reducer >= 0:
            if PDL_MODE > 0:  # The next launch is scheduled once all producers have exited.
                tl.extra.cuda.gdc_launch_dependents()
            if tail.flags is not None:
                _wait_for_producers(tail.flags, tail.producers, reducer, tail.tasks.programs)
            run_tasks(reducer, tail.tasks)
        return reducer >= 0


@triton.jit
def signal_tail(tail):
    """A producer's last step. Partials must be stored by `tl.store`: this does not wait for TMA."""
    if tail.flags is not None:
        producer = get_program_index(tail.producers)
        if producer == 0:
            tl.store(tail.flags + tail.producers, 0)
        tl.debug_barrier()  # One thread's release then covers the stores of all threads.
        tl.atomic_xchg(tail.flags + producer, _DONE, sem="release", scope="gpu")


@triton.jit
def count_producers(tail):
    """``tl.num_programs(0)`` without the reducers."""
    return tl.num_programs(0) if tail.tasks.length == 0 else tail.producers


@triton.jit
def _wait_for_producers(flags, count, reducer, reducers):
    # A reducer may start long before the producers end. Polling one flag adds little L2 traffic.
    while tl.load(flags + (count - 1 - reducer % count), volatile=True) != _DONE:
        pass
    lane = tl.arange(0, _BLOCK)
    for first in range(0, count, _BLOCK):
        block = flags + tl.minimum(first + lane, count - 1)
        while tl.max((tl.load(block, volatile=True) != _DONE).to(tl.int32)) > 0:
            pass
    fence_gpu()  # With the loads above, an acquire by each thread.
    tl.debug_barrier()
    # Producer 0 zeroed this counter before it set its flag.
    if tl.atomic_add(flags + count, 1, sem="relaxed", scope="gpu") == reducers - 1:
        for first in range(0, count, _BLOCK):
            tl.store(flags + first + lane, 0, first + lane < count)
