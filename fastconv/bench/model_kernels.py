"""Listing the default kernels of whole models and compiling them, with no GPU.

The interpreter runs any kernel that is valid Python, so only a compile shows that Triton accepts
it for a dtype and an architecture.
"""

from __future__ import annotations

import collections
import itertools
import random
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch
import triton

from .. import testing
from ..planning.plan import Plan
from ..runtime import compiler
from ..runtime.specification import Specification
from ..testing.observers import observe_plans
from . import sass, traffic, zoo
from .steps import Run

#: Each name's key in `entries.DTYPES`, and whether the weights stay in fp32 under autocast.
PRECISIONS = {
    "bf16-autocast": ("bfloat16", True),
    "fp16-autocast": ("float16", True),
    "bf16": ("bfloat16", False),
    "fp16": ("float16", False),
    "tf32": ("float32", False),
}


def collect_kernels(capabilities: Sequence[int], run: Run) -> list[Specification]:
    """The distinct kernels that one step of `run` launches on each architecture, in order."""
    specifications: list[Specification] = []

    def record_plan(plan: Plan, _: object) -> None:
        target = triton.runtime.driver.active.get_current_target()
        specifications.extend(compiler.make_specification(each, target) for each in plan.launches)

    model, input = zoo.create_model(run.model), run.make_empty_input(torch.device("cpu"))
    with traffic.simulate_step(capabilities[0], run, model, input) as (step, _):
        # A compiled graph does not depend on the architecture, so only the first step traces.
        for capability in capabilities:
            with testing.dry_run(capability, compile=False), observe_plans(record_plan):
                step()
    if not specifications:
        raise RuntimeError("the step launched none of fastconv's kernels")
    return list(dict.fromkeys(specifications))


def compile_kernel(specification: Specification) -> int:
    """Returns the bytes that the kernel spills.

    Raises if it does not compile, exceeds a limit of its architecture, or may race.
    """
    with testing.dry_run(specification.target.arch):
        code = sass.read_cubin(compiler.load_kernel(specification).kernel)
    if code.may_race:
        raise RuntimeError("it reloads the register operand of an HGMMA that is in flight")
    return code.spill_bytes


def sample_stratified[Item](
    items: Iterable[Item], count: int | None, seed: int, get_stratum: Callable[[Item], Hashable]
) -> list[Item]:
    """`count` random items, or all with None. Each stratum gives one before any gives a second."""
    shuffled = list(items)
    random.Random(seed).shuffle(shuffled)
    ranks: dict[Hashable, itertools.count[int]] = collections.defaultdict(itertools.count)
    return sorted(shuffled, key=lambda item: next(ranks[get_stratum(item)]))[:count]
