"""Finds the operators after a convolution or a norm that can move into one call with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from . import aliasing, editing, operators, regions, steps
from .convolutions import ConvMatch
from .operators import get_readers, get_value
from .steps import Step

LEAVES_GRAPH = "its result leaves the graph"


@dataclass(frozen=True)
class OpChain:
    """A convolution, or else a bare input, and the steps that are applied to it one by one.

    Any prefix of a chain can be replaced by one call, inserted before its `insertion_point`.
    """

    input: Node
    convolution: ConvMatch | None
    steps: tuple[Step, ...] = ()
    #: Why the next operator is not part of the chain.
    end_reason: str = ""

    @property
    def nodes(self) -> list[Node]:
        first_nodes = [self.convolution.node] if self.convolution else []
        return list(dict.fromkeys(first_nodes + [step.node for step in self.steps]))

    @property
    def output(self) -> Node:
        return self.nodes[-1]

    @property
    def shared_nodes(self) -> list[Node]:
        """The values before the output that something outside the chain reads too."""
        nodes = self.nodes
        return [node for node in nodes[:-1] if not set(get_readers(node)) <= set(nodes)]

    @property
    def insertion_point(self) -> Node:
        """The last step, or the first outside user of a value if that comes earlier."""
        nodes = self.nodes
        return min([self.output, *(u for node in nodes for u in node.users if u not in nodes)])

    @property
    def needs_gradient(self) -> bool:
        return any(get_value(node).requires_grad for node in self.nodes)

    def truncate(self, length: int, end_reason: str = "no rule takes") -> OpChain:
        """The first `length` steps, which must not split the steps of one node."""
        if length >= len(self.steps):
            return self
        assert self.steps[length].node not in [step.node for step in self.steps[:length]]
        return replace(
            self, steps=self.steps[:length], end_reason=f"{end_reason} {self.steps[length].label}"
        )

    def get_unshared_prefix(self) -> OpChain:
        """The longest prefix of which only the output is read."""
        first = next(iter(self.shared_nodes), None)
        if first is None:
            return self
        length = sum(step.node <= first for step in self.steps)
        return self.truncate(length, "something else reads the value before")

    def replace_with(self, results: Sequence[Node]) -> None:
        """Remove the chain. `results` are the new nodes for its shared values and its output."""
        nodes = self.nodes
        for old, new in zip([*self.shared_nodes, self.output], results, strict=True):
            editing.replace_value(old, new)
        for old in nodes:  # The remaining users read sizes, which are the same along the chain.
            aliasing.replace_uses(old, results[-1])
        editing.erase_nodes(nodes)


def find_conv_chain(convolution: ConvMatch) -> OpChain:
    own_steps = tuple(Step(convolution.node, stage) for stage in convolution.epilogue)
    return _extend_chain(OpChain(convolution.input, convolution, own_steps))


def find_pointwise_chain(node: Node) -> OpChain | None:
    """The chain without a convolution whose first step is `node`."""
    for source in node.all_input_nodes[:2]:
        if (step := steps.match_step(node, source)) and source not in step.operands:
            is_visible = aliasing.writes_visibly(node)
            return None if is_visible else _extend_chain(OpChain(source, None, (step,)))
    return None


def _extend_chain(chain: OpChain) -> OpChain:
    while True:
        outcomes = [_append_step(chain, reader) for reader in get_readers(chain.output)]
        longer = next((outcome for outcome in outcomes if isinstance(outcome, OpChain)), None)
        if longer is None:
            return replace(chain, end_reason="; ".join(dict.fromkeys(map(str, outcomes))))
        chain = longer


def _append_step(chain: OpChain, reader: Node) -> OpChain | str:
    """The chain with one more step, or why `reader` cannot be that."""
    if reader.op == "output":
        return LEAVES_GRAPH
    name = operators.get_label(reader)
    step = steps.match_step(reader, chain.output)
    if step is None or regions.is_fused_whole(reader, chain.output):
        return f"followed by {name}"
    if aliasing.writes_visibly(reader):
        return f"{name} overwrites memory that has an alias"
    longer = replace(chain, steps=(*chain.steps, step))
    nodes, position = longer.nodes, longer.insertion_point
    if any(operand in nodes for operand in step.operands):
        return f"{name} reads two values of this call"
    if any(operand >= position for operand in step.operands):
        return f"the value is needed before {name} has its other operand"
    # Other users of the chain's values will run after the call, so none may overwrite one first.
    if any(
        writer not in nodes and writer < reader
        for node in nodes
        for writer in aliasing.find_writers(node)
        if writer > node
    ):
        return f"the value is overwritten before {name}"
    first = [(chain.convolution.node, chain.convolution.operands)] if chain.convolution else []
    reads = [*first, (nodes[0], [chain.input]), *((s.node, s.operands) for s in longer.steps)]
    if not all(aliasing.can_move(operands, node, position, nodes) for node, operands in reads):
        return f"an operand, the gradient mode or autocast may change before {name}"
    for norm in (s.node for s in longer.steps if s.norm):
        written = norm.meta.get("written", frozenset())
        others = (operand for node, operands in reads if node > norm for operand in operands)
        in_order = not written or aliasing.can_move([], norm, position, nodes, written)
        if not in_order or written & aliasing.get_storages(others):
            return f"the norm's running statistics are used before {name} ends"
    return longer
