"""The names under which record fields appear in tuning keys and exported program texts.

Each table maps a Python attribute to its stored name, in the order that program texts use. To
rename an attribute, change its key. Changing a value makes users' stored files unreadable.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .problem import ConvParams, Problem, Stage, TensorLayout

FieldNames = Mapping[str, str]

STORED_NAMES: dict[type, FieldNames] = {
    ConvParams: {
        "stride": "stride",
        "padding": "padding",
        "dilation": "dilation",
        "groups": "groups",
        "transposed": "transposed",
        "extra_padding": "extra",
        "algorithm": "algorithm",
        "activation": "activation",
        "negative_slope": "negative_slope",
    },
    TensorLayout: {"shape": "shape", "strides": "strides", "alignment": "alignment"},
    Stage: {
        "kind": "kind",
        "operands": "operands",
        "number": "number",
        "activation": "activation",
        "group_size": "group_size",
        "window": "window",
        "dtype": "dtype",
        "results": "results",
        "expression": "expression",
        "frame_height": "frame_height",
    },
    Problem: {
        "params": "settings",
        "dtype": "dtype",
        "tf32": "tf32",
        "input": "input",
        "weight": "weight",
        "output": "output",
        "channels_last": "channels_last",
        "prologue": "prologue",
        "epilogue": "epilogue",
        "weight_dtype": "weight_dtype",
        "weight_grad_dtype": "weight_grad_dtype",
        "contiguous_weight_grad": "contiguous_weight_grad",
        "input_prologue": "input_prologue",
    },
}
#: For `stages.program.Program`, which this module cannot import.
PROGRAM_NAMES: FieldNames = {
    "kind": "kind",
    "prologue": "prologue",
    "epilogue": "epilogue",
    "params": "settings",
    "needs": "needs",
    "weight_grad_dtype": "weight_grad_dtype",
    "contiguous_weight_grad": "contiguous_weight_grad",
    "is_plain": "plain",
    "channels_last": "channels_last",
    "input_prologue": "input_prologue",
}


def get_stored_fields(record: Any, names: FieldNames | None = None) -> dict[str, Any]:
    """The fields of the named tuple `record` by stored name. `names` defaults to its type's table.

    Fields at their defaults are omitted, so adding a field with a default changes no stored text.
    """
    names, defaults = names or STORED_NAMES[type(record)], record._field_defaults
    if len(names) != len(record):
        raise TypeError(f"each field of {type(record).__name__} needs one stored name")
    return {
        stored_name: value
        for attribute, stored_name in names.items()
        if (value := getattr(record, attribute)) != defaults.get(attribute, ...)
    }


def build_record[Record](
    cls: type[Record], fields: Mapping[str, Any], names: FieldNames | None = None
) -> Record:
    """The inverse of `get_stored_fields`. Raises `TypeError` for an unknown stored name."""
    attributes = {stored: attribute for attribute, stored in (names or STORED_NAMES[cls]).items()}
    if unknown := sorted(fields.keys() - attributes.keys()):
        raise TypeError(f"{cls.__name__} has no field stored as {', '.join(unknown)}")
    return cls(**{attributes[stored]: value for stored, value in fields.items()})
