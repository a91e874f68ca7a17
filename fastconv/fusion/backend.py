"""``torch.compile(model, backend="fastconv")``. Dynamo imports this when the name is first used."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from ..ops.library import SOURCE_HASH
from ..ops.tracing import ignore_traced_calls
from ..passes.chains import LEAVES_GRAPH
from ..passes.merge import merge_fused_calls
from ..passes.pipeline import rewrite_graph
from ..passes.saved_inputs import protect_saved_inputs
from ..torch_private import dynamo, frames, inductor_setup
from ..torch_private.joint_pass import add_joint_passes
from .cache_key import add_cache_key
from .graph_breaks import warn_unfused


def fastconv(
    module: GraphModule,
    inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Rewrite Dynamo's graph onto our launches, and give it to Inductor.

    `mode`, `options` and `name` are ``torch.compile``'s, and mean what they mean to Inductor.
    The max-autotune modes also tune our calls.
    """
    entries = [entry for entry in rewrite_graph(module) if entry.fused]
    reason = dynamo.get_break_reason(module)
    if reason and any(
        e.operators[-1].startswith("conv") and LEAVES_GRAPH in e.reason for e in entries
    ):
        warn_unfused("a convolution is not fused with what follows it", reason)
    if not entries:
        return dynamo.compile_with_inductor(module, inputs, mode, options, name)
    options = _prepare_inductor(inputs, options)
    if inductor_setup.is_max_autotune(mode, options):
        from ..tuning.autotune import autotune_statistics  # Slow to import.

        autotune_statistics(module, inputs)  # `GraphCalls` tunes the calls that result.
    options = add_cache_key(options, module, inputs)
    # The joint passes replace the traced calls, and Inductor's Python module lists the final ones.
    with contextlib.nullcontext() if options.get("cpp_wrapper") else ignore_traced_calls():
        return dynamo.compile_with_inductor(module, inputs, mode, options, name)


def trace_graph(
    module: GraphModule, inputs: list[Any], *, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """A backend for fake tensors, whose graphs make the same calls as those of `fastconv`."""
    if not any(entry.fused for entry in rewrite_graph(module)):
        return module.forward
    with ignore_traced_calls():
        return inductor_setup.run_graph_passes(module, inputs, _prepare_inductor(inputs, options))


def _prepare_inductor(inputs: list[Any], options: dict[str, Any] | None) -> dict[str, Any]:
    """Choose Triton's cache directory, and return `options` with our graph passes."""
    for device in dict.fromkeys(input.device for input in inputs if isinstance(input, Tensor)):
        inductor_setup.share_triton_cache(device)
    return add_joint_passes(options or {}, merge_fused_calls, protect_saved_inputs, SOURCE_HASH)


fastconv.reset = dynamo.reset_cuda_graphs  # type: ignore[attr-defined]
frames.observe_backend(fastconv)
