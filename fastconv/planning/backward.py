"""The pass "backward": one kernel for both gradients, or a separate kernel for each."""

from __future__ import annotations

from functools import lru_cache

from ..problem import PASSES, Pass, Problem
from . import ranking
from .conv_operands import ConvOperands, get_conv_operands
from .device import DeviceProperties
from .gemm import resident_candidates as resident
from .plan import Config, Strategy
from .size_classes import get_representative
from .window import strip_candidates as strips
from .window.launches import Window

#: The candidate module of each algorithm's kernel.
_KERNELS = {"direct": strips, "implicit_gemm": resident}
#: The passes "input_grad" and "weight_grad" then run in their own configurations.
SEPARATE = Strategy("separate", "one kernel for each gradient")


def get_default_config(problem: Problem, pass_: Pass, device: DeviceProperties) -> Config:
    config = _choose_for_size_class(get_representative(problem), device)
    if config is None or not _can_share_kernel(conv := get_conv_operands(problem, pass_)):
        return SEPARATE
    return _KERNELS[config.algorithm].resize(config, conv, device) or SEPARATE


@lru_cache(maxsize=256)
def list_candidates(problem: Problem, pass_: Pass, device: DeviceProperties) -> tuple[Config, ...]:
    """The default, `SEPARATE`, and then the other kernels by cost."""
    default = get_default_config(problem, pass_, device)
    return tuple(dict.fromkeys((default, SEPARATE, *rank_configs(problem, device))))


def rank_configs(
    problem: Problem, device: DeviceProperties, only_defaults: bool = False
) -> list[Config]:
    """The configurations that compute both gradients in one kernel, cheapest first."""
    if not _can_share_kernel(conv := get_conv_operands(problem, "backward")):
        return []
    kernel = _KERNELS[ranking.get_default_config(problem, "input_grad", device).algorithm]
    configs = (kernel.list_defaults if only_defaults else kernel.list_configs)(conv, device)
    return sorted(configs, key=lambda c: ranking.build_for_ranking(device, (c, conv)).cost)


@lru_cache(maxsize=2048)
def _choose_for_size_class(problem: Problem, device: DeviceProperties) -> Config | None:
    """It must move fewer bytes than separate kernels, in no more launches and at no more cost."""
    if not (ranked := rank_configs(problem, device, only_defaults=True)):
        return None
    configs = [ranking.get_default_config(problem, pass_, device) for pass_ in PASSES[1:]]
    # Banded kernels are chosen where sliding windows load badly, which the model underrates.
    if any(c.algorithm == "direct" and not isinstance(c, Window) for c in configs):
        return None
    convs = [get_conv_operands(problem, pass_) for pass_ in PASSES[1:]]
    baseline = ranking.build_for_ranking(device, *zip(configs, convs, strict=True))
    for config in ranked:
        plan = ranking.build_for_ranking(device, (config, get_conv_operands(problem, "backward")))
        if plan.cost > ranking.COST_TOLERANCE * baseline.cost:
            break
        if plan.bytes_moved < baseline.bytes_moved and len(plan.launches) <= len(baseline.launches):
            return config
    return None


def _can_share_kernel(conv: ConvOperands) -> bool:
    """Whether dy, x and dx have one memory format, and a mainloop can run their chains."""
    views, chain = resident.list_vectorized_tensors(conv), conv.epilogue
    alike = all(v.channels_last for v in views) or all(v.strides.w == 1 for v in views)
    runs_prologues = conv.prologue.is_elementwise and conv.input_prologue.is_elementwise
    runs_chains = runs_prologues and not (chain.uses_mma or chain.sums_channels)
    return alike and runs_chains and conv.input.size == conv.y.size
