"""The Inductor options that let AOTAutograd cache a rewritten graph, and never return a stale one.

AOTAutograd's cache refuses a graph that calls an unknown Python function, since its key holds only
the function's name. Ours are declared cacheable, with a version that covers everything they read
while they are traced: our source, the context, the TF32 setting and the tuned choices of
the pass "statistics". Those of other passes are read when a call runs.
"""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..ops.library import SOURCE_HASH
from ..problem import uses_tf32
from ..runtime import context, store
from ..runtime.target import can_run_kernels, get_device_properties
from ..torch_private import inductor_setup


def add_cache_key(
    options: dict[str, Any], module: GraphModule, inputs: list[Any]
) -> dict[str, Any]:
    """`options`, with our functions in `module` marked as cacheable."""
    if context.current.chooser:  # An arbitrary function has no key.
        return options
    version = _hash_tracing_state(inputs)
    # Fake kernels add the key "fastconv" to the global options if it is absent.
    versions = dict.fromkeys(sorted(_iter_function_names(module)), version)
    return inductor_setup.mark_cacheable(options, versions | {"fastconv": SOURCE_HASH})


def _iter_function_names(module: GraphModule) -> Iterator[str]:
    """Of our module-level functions. A closure has state that its name does not show."""
    for graph_module in module.modules():
        for node in graph_module.graph.nodes if isinstance(graph_module, GraphModule) else ():
            module_name = getattr(node.target, "__module__", None) or ""
            if node.op == "call_function" and module_name.startswith("fastconv."):
                name = getattr(node.target, "__name__", "")
                if getattr(sys.modules[module_name], name, None) is node.target:
                    yield f"{module_name}.{name}"


def _hash_tracing_state(inputs: list[Any]) -> str:
    current = context.current
    state: list[Any] = [SOURCE_HASH, current.cpu_backend, uses_tf32(torch.float32)]
    devices = {x.device for x in inputs if isinstance(x, Tensor) and can_run_kernels(x)}
    for device in sorted(devices, key=str):
        properties = get_device_properties(device)
        choices = store.load_choices(properties).items() if current.tuned else ()
        state += properties, sorted(each for each in choices if each[0].startswith("statistics "))
    return hashlib.sha256(repr(state).encode()).hexdigest()
