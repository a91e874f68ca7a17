"""Lower bounds on the memory traffic and launch count of PyTorch's operators on a GPU."""

from __future__ import annotations

from typing import Any

from ..torch_private import count_bytes, dynamo

#: Operators that do not read their first argument.
_OVERWRITING = ("copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_", "_foreach_copy_")


def estimate_traffic(op: Any, args: Any, kwargs: Any, result: Any) -> tuple[int, int]:
    """Bytes and launches: one pass over the operands and results, and any passes beyond it."""
    name = op.overloadpacket.__name__
    (schema,) = dynamo.get_op_schemas(op)
    arguments = dict(zip(schema.parameters, args, strict=False)) | kwargs
    read = list(arguments.values())
    if name in _OVERWRITING or name.endswith("_like") or name.startswith("new_"):
        read = read[1:]
    written = [value for key, value in arguments.items() if key in schema.written] or result
    extra_passes = _list_extra_passes(name, args, result)
    return count_bytes(read) + count_bytes(written) + sum(extra_passes), 1 + len(extra_passes)


def _list_extra_passes(name: str, args: Any, result: Any) -> list[int]:
    if name == "native_group_norm" or (name == "native_batch_norm" and args[5]):
        return [count_bytes(args[0])]  # The statistics come first.
    if name in ("native_batch_norm_backward", "native_group_norm_backward"):
        return [count_bytes(args[:2])]  # The sums come first.
    if name == "convolution" and args[2] is not None:
        return [2 * count_bytes(result)]  # PyTorch adds the bias after cuDNN's kernel.
    if name == "convolution_backward":
        return [count_bytes(args[0])] * (sum(args[-1]) - 1)  # Each gradient reads dy.
    return []
