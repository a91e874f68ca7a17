"""A fused call without its tensors, and the text that stands for it in a graph."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..problem import ConvParams, Stage, Stages
from ..stored_names import PROGRAM_NAMES, build_record, get_stored_fields
from .spec import get_spec

_CHAIN_NAMES = ("prologue", "epilogue", "input_prologue")


class Program(NamedTuple):
    #: One of `fused.FUSED_OPS`.
    kind: str
    #: Their operands are indices into the call's tensors, which start with the kind's inputs.
    prologue: Stages = ()
    epilogue: Stages = ()
    params: ConvParams = ConvParams()
    #: Backward, whether the gradients of input, weight and bias are needed.
    needs: tuple[bool, ...] = ()
    #: Backward, the dtype of the weight's and the bias's gradients, if not the weight's.
    weight_grad_dtype: torch.dtype | None = None
    #: Whether it stands for a call of ``F.conv2d`` or a relative. Its tensors must then have one
    #: dtype, its last value is stored implicitly, and tuning may leave a pass to PyTorch.
    is_plain: bool = False
    #: The layout of a plain program's output and input gradient. None follows PyTorch's rule.
    channels_last: bool | None = True
    #: Backward, whether the weight's gradient is contiguous. Otherwise it has the weight's strides.
    contiguous_weight_grad: bool = False
    #: Backward, the forward call's prologue, which the weight's gradient repeats on the input.
    input_prologue: Stages = ()

    @property
    def stages(self) -> Stages:
        """Of all chains."""
        return self.prologue + self.epilogue + self.input_prologue

    def map_operands(self, function: Callable[[Any], Any]) -> Program:
        """Apply `function` to each operand that is not None."""
        if not self.stages:
            return self

        def map_chain(chain: Stages) -> Stages:
            stages = list(chain)
            for index, stage in enumerate(chain):
                if stage.operands:  # Eager calls come here, and `_replace` is slow.
                    operands = [o if o is None else function(o) for o in stage.operands]
                    stages[index] = Stage(stage.kind, tuple(operands), *stage[2:])
            return tuple(stages)

        fields = self.kind, map_chain(self.prologue), map_chain(self.epilogue), *self[3:-1]
        return Program._make((*fields, map_chain(self.input_prologue)))

    def extract_operands(self, *inputs: Any) -> tuple[Program, list[Any], list[Any]]:
        """The program with indices for operands, the operands that it reads, and those it writes.

        `inputs` are the tensors of the call that belong to no stage, such as its input.
        """
        written = [
            operand
            for stage in self.epilogue
            if get_spec(stage).writes_operands
            for operand in stage.operands
            if operand is not None
        ]
        seen = {id(o): o for stage in self.stages for o in stage.operands}
        for operand in (None, *inputs, *written):
            seen.pop(id(operand), None)
        read = [*inputs, *seen.values()]
        index = {id(operand): i for i, operand in enumerate((*read, *written))}
        return self.map_operands(lambda operand: index[id(operand)]), read, written

    def bind_operands(self, tensors: Sequence[Tensor | Any]) -> Program:
        """The reverse of `extract_operands`."""
        return self.map_operands(tensors.__getitem__)


@functools.lru_cache(maxsize=4096)
def to_text(program: Program) -> str:
    """Compact JSON with single quotes, since Inductor's ``cpp_wrapper`` does not escape strings."""
    fields = get_stored_fields(program, PROGRAM_NAMES)
    for name in fields.keys() & _CHAIN_NAMES:
        fields[name] = list(map(get_stored_fields, fields[name]))
    if "settings" in fields:
        fields["settings"] = get_stored_fields(program.params)
    text = json.dumps(fields, separators=(",", ":"), default=lambda dtype: str(dtype)[6:])
    return text.replace('"', "'")


@functools.lru_cache(maxsize=4096)
def from_text(text: str) -> Program:
    """Also takes plain JSON, which the exports of 0.2.0 hold."""

    def to_tuples(value: Any) -> Any:
        return tuple(map(to_tuples, value)) if isinstance(value, list) else value

    def decode_fields(fields: dict[str, Any]) -> Any:
        fields = {name: to_tuples(value) for name, value in fields.items()}
        for name in fields.keys() & {"dtype", "weight_grad_dtype"}:
            fields[name] = getattr(torch, fields[name])
        return fields

    fields = json.loads(text.replace("'", '"'), object_hook=decode_fields)
    for name in _CHAIN_NAMES:
        fields[name] = tuple(build_record(Stage, stage) for stage in fields.get(name, ()))
    fields["settings"] = build_record(ConvParams, fields.get("settings", {}))
    return build_record(Program, fields, PROGRAM_NAMES)
