"""Which arguments an operator in Dynamo's graph overwrites, according to ATen's schemas.

An operator is known only if it has a schema, or is listed here as a composition of operators that
overwrite nothing. Of any other, the rules assume the worst.
"""

# As lists, the tables of names would take a line for each name.
# ruff: noqa: SIM905

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Collection, Sequence
from typing import Any

from torch import Size, Tensor
from torch.fx import Node, map_arg

from ..torch_private import dynamo
from ..torch_private.dynamo import Schema

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
#: Python's augmented assignments, such as ``+=``, each with its plain operator's name.
AUGMENTED = {getattr(operator, f"i{name}"): name for name in _ARITHMETIC}
_WRITING_SYMBOLS = frozenset({"setitem", *(f"i{name}" for name in _ARITHMETIC)})
_PURE_SYMBOLS = frozenset(
    _ARITHMETIC
    + [f"r{name}" for name in _ARITHMETIC]
    + "getitem neg pos abs invert not is is_not eq ne lt le gt ge".split()
)
_PURE_BUILTINS = (getattr, abs, round, min, max, pow, float, int, len, slice, tuple, list, Size)
#: PyTorch's functions and methods that have no schema and overwrite nothing, unless `inplace`.
_COMPOSITIONS = frozenset(
    "float half bfloat16 double bool byte char short int long cfloat cdouble type cpu cuda new "
    "new_tensor tensor as_tensor asarray ndimension nelement element_size unique dropout1d "
    "dropout2d dropout3d interpolate upsample upsample_nearest upsample_bilinear grid_sample "
    "affine_grid fold normalize local_response_norm lp_pool1d lp_pool2d lp_pool3d max_unpool1d "
    "softmin softsign tanhshrink _threshold gumbel_softmax cross_entropy gaussian_nll_loss "
    "multi_head_attention_forward".split()
)
_TORCH_MODULES = frozenset({*dynamo.BINDING_MODULES, "torch.nn.functional", "torch.functional"})


def is_known_function(node: Node) -> bool:
    """Whether `node` calls a function or method of Python, PyTorch or einops with known effects."""
    return _get_schemas(node.target) is not None and not dynamo.is_registered_op(node.target)


def get_written_arguments(node: Node) -> list[Node] | None:
    """The arguments that a call overwrites, or None if its effects are unknown."""
    schemas = _get_schemas(node.target)
    if schemas is None:
        return None
    written = [node.kwargs.get("out")]
    for schema in schemas:
        arguments = dict(zip(schema.parameters, node.args, strict=False)) | dict(node.kwargs)
        arguments.setdefault("self", arguments.get("input"))
        names = {*schema.written, *_get_undeclared_writes(arguments, schema.parameters)}
        written += [arguments.get(name) for name in sorted(names)]
    nodes: list[Node] = []
    map_arg(written, nodes.append)
    return list(dict.fromkeys(nodes))


def _get_undeclared_writes(arguments: dict[str, Any], parameters: Sequence[str]) -> Collection[str]:
    """The parameters that a call overwrites although its schema does not say so."""
    written = list(parameters[:1]) if arguments.get("inplace") else []
    if arguments.get("max_norm") is not None:  # Embeddings renormalise their table.
        written.append("weight")
    # F.batch_norm's `training` is False by default. Every other norm's default is to update.
    if arguments.get("training", arguments.get("use_input_stats", "training" not in parameters)):
        written += "running_mean", "running_var"
    return written


@functools.lru_cache(maxsize=4096)
def _get_schemas(target: Any) -> Sequence[Schema] | None:
    """One for each overload that `target`, a function or a method's name, may reach."""
    if dynamo.is_registered_op(target):
        return dynamo.get_op_schemas(target)
    is_method = isinstance(target, str)
    name = target if is_method else getattr(target, "__name__", "")
    module = getattr(target, "__module__", None) or ""
    if module == "_operator" or (is_method and name.startswith("__")):
        if name.strip("_") in _WRITING_SYMBOLS:
            return [Schema(("self",), ("self",))]
        return [] if name.strip("_") in _PURE_SYMBOLS else None
    if target in _PURE_BUILTINS or module.partition(".")[0] in ("math", "einops"):
        return []
    if not (hasattr(Tensor, name) if is_method else module in _TORCH_MODULES):
        return None
    schemas = dynamo.get_aten_schemas(name)
    if not schemas and name not in _COMPOSITIONS and not name.startswith("sym_"):
        return None
    if inspect.isfunction(target):  # Its parameters may have another order than the schema's.
        parameters = tuple(inspect.signature(target).parameters)
        return [Schema(parameters, schema.written) for schema in schemas or [Schema((), ())]]
    return schemas
