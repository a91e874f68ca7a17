"""Canonical names, arguments and values of a graph's nodes.

They serve Dynamo's graph and, where they test `is_joint`, AOTAutograd's joint graph.
"""

# As lists, the tables of names would take a line for each name.
# ruff: noqa: SIM905

from __future__ import annotations

import functools
import inspect
import re
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..torch_private import dynamo
from . import effects

_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "radd": "add",
    "rmul": "mul",
    "concat": "cat",
    "concatenate": "cat",
    "clip": "clamp",
    "expit": "sigmoid",
    "special_expit": "sigmoid",
}
_METADATA = frozenset(
    "size dim numel shape ndim dtype device layout is_cuda is_cpu is_meta get_device "
    "is_floating_point sym_size requires_grad".split()
)
#: Other names of the parameters that the rules read.
_PARAMETER_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "train": "training", "ord": "p"}
#: Operators that change only a tensor's dtype or layout, and return it if it has those already.
CONVERSIONS = frozenset("to type type_as float half bfloat16 double contiguous".split())


def is_joint(node: Node) -> bool:
    """Whether `node` is in a graph that `joint_graph.mark_backward` has seen."""
    return "is_gradient" in node.meta


def get_op_name(node: Node) -> str:
    """One name for an operator as a function, a method, a symbol or in place.

    It is empty for nodes that call nothing, and for code whose effects are unknown.
    """
    if is_joint(node):
        return getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "")
    name = effects.AUGMENTED.get(node.target) or _get_raw_name(node).strip("_")
    return _SYNONYMS.get(name, name)


def get_label(node: Node) -> str:
    """Its name in a report. A node that a rule has inserted is named after the one it replaces."""
    return (
        get_op_name(node) or node.meta.get("label") or getattr(node.target, "__name__", node.name)
    )


def _get_raw_name(node: Node) -> str:
    if node.meta.get("opaque"):
        return ""
    if "spelling" in node.meta:
        return node.meta["spelling"]
    if not (node.op.startswith("call") and effects.is_known_function(node)):
        return ""
    if node.target is getattr:
        return str(node.args[1])
    return getattr(node.target, "__name__", str(node.target))


def get_arguments(node: Node) -> dict[str, Any]:
    """A known operator's arguments by name, with defaults. The first is always called ``input``."""
    defaults = _get_parameters(node.target, get_op_name(node))
    given = defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)
    arguments = {_PARAMETER_SYNONYMS.get(name, name): value for name, value in given.items()}
    keywords = (given[name] for name in ("input", "tensors", "x") if name in node.kwargs)
    return arguments | {"input": node.args[0] if node.args else next(keywords, None)}


@functools.lru_cache(maxsize=4096)
def _get_parameters(target: Any, name: str) -> dict[str, Any]:
    """The parameters of a Python function, or else of ATen's operator `name`, with defaults."""
    parameters = inspect.signature(target).parameters if inspect.isfunction(target) else {}
    if parameters and "args" not in parameters:
        return {k: None if p.default is p.empty else p.default for k, p in parameters.items()}
    # The other overloads of each operator that a rule reads have a prefix of the longest one's.
    schemas = dynamo.get_aten_schemas(name)
    names = max((schema.parameters for schema in schemas), key=len, default=())
    return dict.fromkeys(names) | {k: v for schema in schemas for k, v in schema.defaults}


def get_input(node: Node) -> Any:
    """A known operator's first argument."""
    return get_arguments(node)["input"]


def is_in_place(node: Node) -> bool:
    """Whether it is a known operator that overwrites its first argument."""
    if not _get_raw_name(node) or "spelling" in node.meta:
        return False
    return get_input(node) in (effects.get_written_arguments(node) or ())


def is_inactive_dropout(node: Node) -> bool:
    """Eager PyTorch then returns the input itself, although Dynamo's example may be a copy."""
    if "dropout" not in get_op_name(node) or not isinstance(get_value(node), Tensor):
        return False
    arguments = get_arguments(node)
    return arguments.get("training") is False or arguments.get("p") == 0


def is_inserted(node: Node) -> bool:
    """Whether a rule inserted it. Such a node takes any layout."""
    return node.meta.get("fastconv", False)


def is_opaque(node: Node) -> bool:
    """Whether it runs code that was not captured."""
    return node.op.startswith("call") and not get_op_name(node) and not is_inserted(node)


def is_metadata(node: Node) -> bool:
    """Whether it asks for a tensor's size, dtype or the like, and not for its elements."""
    name = get_op_name(node)
    return name.startswith("sym_") if is_joint(node) else name in _METADATA


def is_barrier(node: Node) -> bool:
    """Whether it may have any effect, such as the change of mode at a ``no_grad`` block's edge."""
    if not is_opaque(node) or is_checkpoint(node):
        return False
    if node.meta.get("opaque") or effects.get_written_arguments(node) is None:
        return True
    # A schema does not show a change of global state, such as the current stream's.
    uses_tensors = any(isinstance(get_value(n), Tensor) for n in (node, *node.all_input_nodes))
    return not uses_tensors and getattr(node.target, "namespace", "") != "aten"


def get_value(argument: Any) -> Any:
    """A node's fake value in the original model. A constant is returned as it is."""
    if not isinstance(argument, Node):
        return argument
    if is_joint(argument):
        return argument.meta.get("val")
    return None if argument.meta.get("reshaped") else argument.meta.get("example_value")


def get_constant(argument: Any) -> Any:
    """Symbolic numbers as Python numbers. It adds a guard on each value."""
    if isinstance(argument, Node):
        argument = get_value(argument)
    if isinstance(argument, tuple | list):
        return tuple(map(get_constant, argument))
    if isinstance(argument, torch.SymFloat | torch.SymInt | torch.SymBool):
        return dynamo.specialize_number(argument)
    return argument


def is_known_equal(first: Any, second: Any) -> bool:
    """Whether two sizes, or sequences of them, are equal for every input that the graph takes."""
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(is_known_equal, first, second))
    return dynamo.is_statically_true(first == second)


def has_same_shape(first: Node, second: Node) -> bool:
    return is_known_equal(get_value(first).shape, get_value(second).shape)


def count_elements(node: Node) -> int:
    """At the present sizes. It adds no guard."""
    return dynamo.get_size_hint(get_value(node).numel())


def get_readers(node: Node) -> list[Node]:
    """The users that read its elements, in the order in which they run."""
    return sorted(user for user in node.users if not is_metadata(user))


def get_module_path(node: Node) -> str:
    """The name of the innermost module that was running, as ``named_modules`` gives it."""
    if "module_name" in node.meta:
        return node.meta["module_name"]
    # Dynamo's path leads through the `FusedMethod` of each module that has one.
    return re.sub(r"(\w+\.)?fused_module\.?", "", dynamo.get_module_path(node)).strip(".")


def is_checkpoint(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "tag_activation_checkpoint"


def is_recomputed(node: Node) -> bool:
    """Whether it is in the body of an activation checkpoint."""
    return getattr(node.graph.owning_module, "meta", {}).get("recomputed", False)
