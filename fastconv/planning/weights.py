"""Plans for `prepare_weights`, which copies a graph's weights ahead of its convolutions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ..kernels.weights import FLAT_BLOCK, KERNEL_BLOCK, WeightJobs, prepare_weights
from ..problem import Buffer
from .builder import PlanBuilder
from .device import DeviceProperties
from .plan import Const, Plan, Pointer
from .views import cdiv

#: The job counts that are compiled. The largest takes 3 of the 4 KiB of kernel parameters.
_JOB_COUNTS = (8, 32, 96)
#: Offsets have 32 bits, and those of a tile's masked elements must not overflow.
MAX_WEIGHT_ELEMENTS = 2**30


def plan_weights(
    sources: Sequence[Buffer], targets: Sequence[Buffer], device: DeviceProperties
) -> Plan:
    """Each source is contiguous, or has the strides of its target."""
    builder = PlanBuilder(device)
    for pairs in itertools.batched(zip(sources, targets, strict=True), _JOB_COUNTS[-1]):
        jobs, programs = [], 0
        for source, target in pairs:
            shape, numel = source.layout.shape, source.layout.numel
            is_transposed = source.layout.strides != target.layout.strides
            taps = math.prod(shape[2:]) if is_transposed else 1
            # The least alignment, so that one kernel serves all weights.
            pointers = [Pointer(b.name, b.dtype, numel, b.dtype.itemsize) for b in (source, target)]
            jobs.append((*pointers, programs, numel // taps, shape[1], taps))
            programs += cdiv(numel // taps, (KERNEL_BLOCK if taps > 1 else FLAT_BLOCK).value)
        length = next(count for count in _JOB_COUNTS if count >= len(jobs))
        jobs += jobs[-1:] * (length - len(jobs))
        argument = WeightJobs(Const(length), *zip(*jobs, strict=True))
        builder.add_simple_launch(
            prepare_weights, programs, 4, 1, argument, packed=FLAT_BLOCK.value
        )
    return builder.finish(targets)
