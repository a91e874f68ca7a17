"""The limit on a plan's workspace: one packed copy of each operand, plus 64 MiB."""

from __future__ import annotations

from ..problem import VECTOR_BYTES, Problem, count_pixels
from .plan import Plan
from .views import round_up

SPARE_BYTES = 64 * 2**20
#: The limit on the zeros that channel padding or group merging adds to one packed copy.
PADDING_BYTES = 16 * 2**20


def is_within_limit(plan: Plan, problem: Problem, backward: bool) -> bool:
    """A packed copy has its channels padded to whole vectors. Forward, the output has none."""
    if plan.workspace_bytes <= SPARE_BYTES:
        return True
    total = SPARE_BYTES
    for operand in (problem.input, problem.weight, problem.output)[: 2 + backward]:
        pixels, channels = count_pixels(operand.shape), operand.shape[1]
        total += pixels * round_up(channels * problem.dtype.itemsize, VECTOR_BYTES)
    return plan.workspace_bytes <= total
