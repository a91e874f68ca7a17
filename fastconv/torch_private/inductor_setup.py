"""Inductor's caches and entry points, and the backend behind a compiled module."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from . import dynamo


def mark_cacheable(options: dict[str, Any], versions: dict[str, str]) -> dict[str, Any]:
    """Inductor's `options`, with a version string for each qualified function name."""
    from torch._inductor import config

    name = "unsafe_marked_cacheable_functions"
    return options | {name: options.get(name, getattr(config, name)) | versions}


def is_max_autotune(mode: str | None, options: dict[str, Any]) -> bool:
    from torch._inductor import config, list_mode_options

    mode_options = list_mode_options(mode) if mode else {}
    return bool((mode_options | options).get("max_autotune", config.max_autotune))


def share_triton_cache(device: torch.device) -> None:
    """Choose Triton's cache directory now, as Inductor does when it loads its first GPU kernel.

    Otherwise a cold and a warm start, which load graphs in different orders, could disagree on it.
    """
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    if device.type == "cuda":
        os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(device.index))


def run_graph_passes(
    module: GraphModule, inputs: list[Any], options: dict[str, Any]
) -> Callable[..., Any]:
    """As Inductor, but it generates no code: the result calls the final graphs' ops one by one."""
    from torch._inductor import compile_fx
    from torch._inductor.virtualized import V

    def skip_codegen(
        graph: GraphModule, examples: Any, is_inference: bool = False, **_: Any
    ) -> Any:
        with V.set_fake_mode(torch._guards.detect_fake_mode(examples)):
            compile_fx._recursive_post_grad_passes(graph, is_inference)
        return torch._functorch.aot_autograd.make_boxed_func(torch.fx.Interpreter(graph).run)

    uncached = {"fx_graph_cache": False, "fx_graph_remote_cache": False}
    patches = torch._TorchCompileInductorWrapper(None, options | uncached, None).config
    # Donated buffers rule out a second backward pass.
    with torch._functorch.config.patch(enable_autograd_cache=False, donated_buffer=False):
        return compile_fx.compile_fx(module, inputs, skip_codegen, patches)  # type: ignore[return-value, arg-type]


def get_compile_arguments(module: nn.Module) -> dict[str, Any] | None:
    """The `backend` function, `dynamic` and `options` with which `module` was compiled, if it was.

    `backend` is None for Inductor itself.
    """
    if not dynamo.is_compiled(module):
        return None
    state = vars(module)
    if "dynamo_ctx" in state:
        backend = state["dynamo_ctx"].callback
    else:
        backend = inspect.getclosurevars(state["_compiled_call_impl"]).nonlocals.get("callback")
    backend = dynamo.unwrap_backend(backend)
    return {
        "backend": getattr(backend, "compiler_fn", None),
        "dynamic": getattr(backend, "dynamic", None),
        "options": getattr(backend, "kwargs", {}).get("options"),
    }
