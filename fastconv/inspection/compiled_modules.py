"""Copying a model with compiled parts, so that it runs on fake tensors and makes the same calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .. import torch_private
from ..conversion.copying import copy_model
from ..fusion.methods import ATTRIBUTE
from ..torch_private import dynamo, frames, inductor_setup


def copy_for_tracing(
    model: nn.Module, to_fake: Callable[[Tensor], Tensor]
) -> tuple[nn.Module, contextlib.AbstractContextManager[object]]:
    """The copy, and the context in which to call it.

    Inductor's code cannot run without data. So a part that our backend compiles goes through the
    backend's passes alone, and any other compiled part runs as it is written.
    """
    root = dynamo.unwrap_compiled(model)
    copy = copy_model(root, to_fake)
    pairs = [(part, copy.get_submodule(path)) for path, part in root.named_modules()]
    needs_dynamo = any(ATTRIBUTE in vars(part) for part, _ in pairs)
    for part, part_copy in [*pairs, (model, copy)] if model is not root else pairs:
        if (arguments := inductor_setup.get_compile_arguments(part)) is None:
            continue
        if (inner := dynamo.unwrap_compiled(part_copy)) is not part_copy:
            part_copy.forward = inner.__call__
        if getattr(arguments.pop("backend"), "__module__", "") == "fastconv.fusion.backend":
            _compile_for_tracing(inner, arguments)
            needs_dynamo = True
    return copy, contextlib.nullcontext() if needs_dynamo else dynamo.disable_dynamo()


def _compile_for_tracing(module: nn.Module, arguments: dict[str, Any]) -> None:
    from ..fusion.backend import trace_graph  # Importing it loads Dynamo.

    call_module = getattr(module, torch_private.CALL)

    def entry(*args: Any, **kwargs: Any) -> Any:
        return call_module(*args, **kwargs)

    # With code of its own, it does not use up the original's recompile limit.
    function = dynamo.copy_function_code(entry, f"{type(module).__name__}_warmup")
    compiled = frames.compile_observed(function, trace_graph, **arguments)
    setattr(module, torch_private.COMPILED_CALL, compiled)
