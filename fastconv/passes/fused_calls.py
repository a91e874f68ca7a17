"""A node that runs a `Program`, in Dynamo's graph or in the joint graph of forward and backward.

In both graphs the node's arguments are its tensors and the program's text, and each result is a
``getitem`` node. The passes that join calls and redirect their stores therefore serve both.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import stages
from ..ops.fused import FUSED_OPS, MUTATING_OP_RESULT_COUNT
from ..ops.tracing import TracedCall, plan_call
from ..planning import Plan
from ..problem import Stage
from ..stages.program import Program, from_text, to_text
from ..torch_private import dynamo
from . import calls, editing, joint_graph
from .operators import get_value, is_joint

FUSED_OP = torch.ops.fastconv.fused.default
#: For each kind of program, the index of the input that its first stage reads.
_SOURCE_INDICES = {"pointwise": 0, "forward": 0, "backward": 2}


@dataclass(frozen=True)
class FusedCall:
    """The state of a node when it was read. `update` changes the node, and not this object."""

    node: Node
    #: Its operands are nodes.
    program: Program
    #: The tensors that precede the stages' operands, such as the input and the weight.
    inputs: tuple[Node, ...]
    #: The ``getitem`` node of each result, or None for a result that nothing reads.
    results: tuple[Any, ...]

    @classmethod
    def from_node(cls, node: Any) -> FusedCall | None:
        if getattr(node, "target", None) not in (FUSED_OP, calls.run_program):
            return None
        tensors, program = node.args[0], from_text(node.args[1])
        inputs = tuple(tensors[: len(FUSED_OPS[program.kind].input_names)])
        if is_joint(node):  # One spelling for a store in the input's dtype.
            explicit = stages.store(get_value(inputs[0]).dtype)
            epilogue = tuple(stages.store() if s == explicit else s for s in program.epilogue)
            program = program._replace(epilogue=epilogue)
        items = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        count = len(node.meta["val"]) if is_joint(node) else node.meta["result_count"]
        results = tuple(map(items.get, range(count)))
        return cls(node, program.bind_operands(tensors), inputs, results)

    @classmethod
    def from_result(cls, result: Any) -> FusedCall | None:
        """The call that returns `result`."""
        is_item = getattr(result, "target", None) is operator.getitem
        return cls.from_node(result.args[0]) if is_item else None

    @classmethod
    def from_final_value(cls, value: Any) -> FusedCall | None:
        """The call whose last stage stores `value`, and whose epilogue can thus continue."""
        call = cls.from_result(value)
        return call if call and call.final_value is value else None

    @property
    def is_pointwise(self) -> bool:
        return self.program.kind == "pointwise"

    @property
    def dtype(self) -> torch.dtype:
        """The default dtype of its stores."""
        return get_value(self.inputs[0]).dtype

    @property
    def phase(self) -> tuple[Any, ...]:
        return joint_graph.get_phase(self.node)

    @property
    def source(self) -> Node:
        """The tensor that its first stage reads."""
        return self.inputs[_SOURCE_INDICES.get(self.program.kind, 0)]

    @property
    def final_value(self) -> Node | None:
        """The result of its last stage, if that is a store to a new tensor."""
        last = self.program.epilogue[-1:]
        if not last or last[0].kind != "store" or last[0].operands:
            return None
        return self.results[-1 - sum(self.program.needs[1:])]

    def reads_as_source_only(self, value: Node) -> bool:
        """Whether its first stage starts from `value`, and nothing else in it reads `value`."""
        is_source = self.program.kind in _SOURCE_INDICES and self.source is value
        if not is_source or self.inputs.count(value) > 1:
            return False
        return not any(value in s.operands for s in self.program.stages)

    def find_store(self, result: Node) -> int | None:
        """The index of the stage that stores `result`, or None if another kind returns it."""
        epilogue = self.program.epilogue
        indices = [
            i for i, stage in enumerate(epilogue) for _ in range(stages.count_results(stage))
        ]
        position = self.results.index(result)
        is_store = position < len(indices) and epilogue[indices[position]].kind == "store"
        return indices[position] if is_store and self.program.kind in _SOURCE_INDICES else None

    def make_plan(self) -> Plan | None:
        """In the joint graph. None if a size depends on data, or if PyTorch would run the call."""
        program, read, written = self.program.extract_operands(*self.inputs)
        traced = TracedCall.from_tensors(program, [node.meta["val"] for node in (*read, *written)])
        return plan_call(*traced) if traced else None

    def update(
        self,
        source: Node | None = None,
        results: Sequence[Node | None] | None = None,
        before: Node | None = None,
        **fields: Any,
    ) -> None:
        """Replace its source, its results or `fields` of its program, and move it to `before`."""
        node, results = self.node, self.results if results is None else results
        inputs = [source if source and input is self.source else input for input in self.inputs]
        program, read, written = self.program._replace(**fields).extract_operands(*inputs)
        node.args = ([*read, *written], to_text(program))
        node.meta["result_count"] = len(results)
        if before is not None and before is not node:
            before.prepend(node)
        if is_joint(node):
            joint_graph.infer_value(node, FUSED_OP)
            # `functionalize` turns a call that writes into a functional one.
            node.target = calls.run_program if written else FUSED_OP
        for index, result in reversed(list(enumerate(results))):
            if result is not None:
                result.args = (node, index)
                node.append(result)
                if is_joint(node):
                    joint_graph.infer_value(result)

    def replace_stage(self, index: int, new_stages: Sequence[Stage], **changes: Any) -> None:
        """`update` with `new_stages` in place of one stage of the epilogue."""
        epilogue = self.program.epilogue
        self.update(epilogue=(*epilogue[:index], *new_stages, *epilogue[index + 1 :]), **changes)

    def erase(self) -> None:
        editing.erase_nodes([self.node, *self.node.users])


class FunctionalUpdate(FusedCall):
    """A call that writes running statistics, in the wrapper that AOTAutograd gives it.

    Only what it reads can change, so it has no `results`.
    """

    @classmethod
    def from_node(cls, node: Any) -> FunctionalUpdate | None:
        written = dynamo.find_updated_tensors(node, torch.ops.fastconv.fused_.default, "targets")
        if written is None:
            return None
        read, program = node.kwargs["tensors"], from_text(node.kwargs["program"])
        inputs = tuple(read[: len(FUSED_OPS[program.kind].input_names)])
        return cls(node, program.bind_operands([*read, *written]), inputs, ())

    def update(self) -> None:  # type: ignore[override]
        """Write `program` and `inputs` to the node."""
        program, read, _ = self.program.extract_operands(*self.inputs)
        self.node.kwargs = self.node.kwargs | {"tensors": read, "program": to_text(program)}
        joint_graph.record_input_values(self.node)


def insert_fused_call(before: Node, program: Program, *inputs: Node) -> FusedCall:
    """Insert a call of `program`, whose operands are nodes, with a node for each result."""
    node = editing.insert_node(before, calls.run_program)
    count = sum(map(stages.count_results, program.epilogue))
    results = tuple(editing.insert_node(node, operator.getitem) for _ in range(count))
    call = FusedCall(node, program, inputs, results)
    call.update()
    return call


def insert_pointwise_call(before: Node, source: Node, *epilogue: Stage) -> FusedCall:
    return insert_fused_call(before, Program("pointwise", (), epilogue), source)


def apply_until_stable(graph: Graph, rule: Callable[[FusedCall], bool]) -> None:
    """Apply `rule` to each call in order, and again until it returns False for all."""
    while True:
        nodes = (node for node in list(graph.nodes) if not dynamo.is_erased(node))
        if not sum(map(rule, filter(None, map(FusedCall.from_node, nodes)))):
            return


def is_stored(node: Any) -> bool:
    """Whether a call stores this value in a new tensor."""
    call = FusedCall.from_result(node)
    return call is not None and call.find_store(node) is not None


def can_store_into(result: Any) -> bool:
    """Whether `add_store` can apply to `result`.

    The op that writes its arguments has a fixed number of results. An exported program goes
    without that op, since no decomposition could reach it there.
    """
    call = FusedCall.from_result(result)
    if call is None or torch.compiler.is_exporting():
        return False
    return is_stored(result) and len(call.results) <= MUTATING_OP_RESULT_COUNT


def add_store(result: Node, destination: Node) -> None:
    """Make the call that returns `result` store that value in `destination` too."""
    call: Any = FusedCall.from_result(result)
    index = call.find_store(result)
    call.replace_stage(index, (stages.store(into=destination), call.program.epilogue[index]))


def replace_result(result: Node, substitute: Node) -> None:
    """Give the users of `result` to `substitute`, and remove the store that returned it."""
    call: Any = FusedCall.from_result(result)
    editing.replace_nodes([result], substitute)
    results = [other for other in call.results if other is not result]
    call.replace_stage(call.find_store(result), (), results=results)
