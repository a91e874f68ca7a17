"""The text under which a tuned choice is stored."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..problem import Buffer, Pass, Problem, Stage, TensorLayout
from ..stored_names import get_stored_fields


@functools.lru_cache(maxsize=1024)
def format_key(problem: Problem, pass_: Pass) -> str:
    """The key of format 2: `name=value` for each non-default field, sorted by stored name."""
    return f"{pass_} {_format_value(problem)[1:-1]}"


def _format_value(value: Any) -> str:
    if isinstance(value, TensorLayout):
        value = value.canonicalize()
    elif isinstance(value, Stage):  # Its number is a run-time argument, and its results follow.
        value = value._replace(number=None, results=())
    elif isinstance(value, Buffer):  # Its name does not affect the choice.
        return f"{_format_value(value.dtype)}{_format_value(value.layout)}"
    if hasattr(value, "_fields"):
        fields = get_stored_fields(value)
        return f"({' '.join(f'{name}={_format_value(fields[name])}' for name in sorted(fields))})"
    if isinstance(value, tuple):
        return f"[{','.join(map(_format_value, value))}]"
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else str(value)
