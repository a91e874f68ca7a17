"""Timing a layer as a user calls it, beside PyTorch, once their results match."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from .. import functional
from ..problem import Problem
from ..tuning import accuracy, timing
from ..tuning.cases import RESULTS, Case, Tensors, override_attributes
from ..tuning.trials import make_l2_rotation_inputs

Calls = list[Callable[[], Tensors]]
Convolve = Callable[..., torch.Tensor]
#: Layers that share one backward call in an eager timing, as far as memory allows.
_MAX_CHAIN_LENGTH = 20


def compare_layer(device: torch.device, with_compile: bool, case: Case) -> dict[str, object]:
    """The cells of a results row: each side's median microseconds for one call, and what ran."""
    cells: dict[str, object] = {"floor_us": case.roofline_us}
    cells["input_grad"] = int("input_grad" in case.passes)
    # cuDNN keeps its first choice for a shape, so the flag must cover the match as well.
    with case.activate(), override_attributes(torch.backends.cudnn, benchmark=True):
        tensors = make_l2_rotation_inputs(case, device)
        calls, functions = make_checked_calls(case, tensors), _bind_functions(case)
        fitting_count = max(timing.get_memory_bytes() // 8 // case.problem.min_bytes, 1)
        chain = (tensors * _MAX_CHAIN_LENGTH)[: min(fitting_count, _MAX_CHAIN_LENGTH)]
        for side, convolve in functions.items():
            cells[f"{side}_us"] = timing.measure_graph_us(calls[side])
            chain_us = timing.measure_eager_us(_make_autograd_call(case, chain, convolve))
            cells[f"{side}_eager_us"] = chain_us / len(chain)
        kernels = sorted(timing.profile_kernels(calls["torch"][0]), key=lambda k: -k.time_us)
        cells["torch_kernels"] = " | ".join(dict.fromkeys(kernel.name for kernel in kernels))
        if with_compile:
            compiled = _compile_function(functions["torch"])
            compiled_calls = [_make_autograd_call(case, [each], compiled) for each in tensors]
            cells["compile_us"] = timing.measure_graph_us(compiled_calls)
    return cells


def make_checked_calls(case: Case, tensors: list[Tensors]) -> dict[str, Calls]:
    """By library, a call for each set of tensors. Raises `Mismatch` unless the libraries agree."""
    calls = {
        side: [_make_autograd_call(case, [each], convolve) for each in tensors]
        for side, convolve in _bind_functions(case).items()
    }
    results = accuracy.run_on_kernels(calls["fastconv"][0]), calls["torch"][0]()
    actual, expected = (
        {n: t.unsqueeze(2) if t.ndim == 3 else t for n, t in r.items()} for r in results
    )
    accuracy.check_results(case, tensors[0], actual, expected)
    return calls


def _make_autograd_call(
    case: Case, chain: Sequence[Tensors], convolve: Convolve
) -> Callable[[], Tensors]:
    """`convolve` on each set of tensors, then one backward call for all, as in a model.

    The call returns the results for the first set.
    """
    if _get_rank(case.problem) == 1:
        chain = [{n: t.squeeze(2) if t.ndim == 4 else t for n, t in each.items()} for each in chain]
    layers = [
        [
            tensors[name].detach().requires_grad_(need) if name in tensors else None
            for name, need in zip(("input", "weight", "bias"), case.needs, strict=True)
        ]
        for tensors in chain
    ]
    leaves = [t for operands in layers for t in operands if t is not None and t.requires_grad]
    names = list(itertools.compress(RESULTS, (True, *case.needs)))

    def call() -> Tensors:
        outputs = [convolve(*operands) for operands in layers]
        grads = torch.autograd.grad(outputs, leaves, [t["grad"] for t in chain]) if leaves else ()
        # A surviving autograd graph would tie the leaves to this stream and break a capture.
        return dict(zip(names, (outputs[0].detach(), *grads), strict=False))

    return call


def _get_rank(problem: Problem) -> int:
    """A 2-D problem is called as 1-D if its height is 1, and its layout is not channels_last."""
    heights = {operand.shape[2] for operand in (problem.input, problem.weight, problem.output)}
    is_flat = heights == {1} and not problem.params.padding[0] and problem.input.shape[3] > 1
    is_1d = is_flat and problem.spatial_rank == 2 and not problem.channels_last
    return 1 if is_1d else problem.spatial_rank


def _bind_functions(case: Case) -> dict[str, Convolve]:
    """Our function and PyTorch's, as functions of input, weight and bias."""
    params, rank = case.problem.params, _get_rank(case.problem)
    options = {name: getattr(params, name)[-rank:] for name in ("stride", "padding", "dilation")}
    options["groups"] = params.groups
    name = f"conv{'_transpose' * params.transposed}{rank}d"
    ours = functools.partial(getattr(functional, name), **options, algorithm=params.algorithm)
    return {"fastconv": ours, "torch": functools.partial(getattr(F, name), **options)}


def _compile_function(convolve: Convolve) -> Convolve:
    torch.compiler.reset()  # Past its limit of recompilations, Dynamo would run eagerly.
    return torch.compile(
        lambda *arguments: convolve(*arguments), mode="max-autotune-no-cudagraphs", dynamic=False
    )
