"""What was fused, and why the rest was not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn
from torch.fx import Graph, GraphModule, Node

from ..tables import Table
from ..torch_private import dynamo, find_tensors
from . import aliasing, effects, operators, steps
from .chains import OpChain
from .operators import get_module_path, get_op_name, get_value


class ReportEntry(NamedTuple):
    """One fused call, or one pass over an activation tensor that is left to PyTorch."""

    #: The module that holds its convolution or, without one, its first operator.
    name: str
    operators: tuple[str, ...]
    fused: bool
    #: Why it does not absorb the next operator or, if not `fused`, why it is left.
    reason: str


class Share(NamedTuple):
    """A count over one forward call, and the part of it that runs on our kernels."""

    ours: int = 0
    total: int = 0

    def add(self, amount: int, is_ours: bool) -> Share:
        return Share(self.ours + amount * is_ours, self.total + amount)

    def __str__(self) -> str:
        """A percentage, rounded down so that 100% means all."""
        return f"{100 * self.ours // (self.total or 1)}%"


class FusionReport(NamedTuple):
    """Prints as a table."""

    entries: tuple[ReportEntry, ...]
    #: Why Dynamo ended a graph before the call's end. Nothing is fused across these.
    graph_breaks: tuple[str, ...]
    #: Of convolutions, matrix products and attention. None for a graph that has not run.
    flops: Share | None = None
    #: Each operator's operands and results, counted once.
    bytes_moved: Share | None = None

    def __repr__(self) -> str:
        rows = [
            (name or "(model)", " + ".join(operators), reason if fused else f"left: {reason}")
            for name, operators, fused, reason in self.entries
        ]
        lines = [Table((), rows).format_text()] if rows else []
        fused = [entry for entry in self.entries if entry.fused]
        lines += [f"graph break: {reason}" for reason in self.graph_breaks]
        operators, left = sum(len(e.operators) for e in fused), len(self.entries) - len(fused)
        lines.append(f"{operators} operators in {len(fused)} fused calls; {left} left")
        if self.flops is not None:
            shares = f"{self.flops} of FLOPs and {self.bytes_moved} of bytes"
            lines.append(f"{shares} run on fastconv's kernels")
        return "\n".join(lines)


def name_modules(graph_module: GraphModule, owner: nn.Module) -> None:
    """Give each node the name that its module has in `owner`, whichever variable led to it."""
    names: dict[int | None, str] = {id(module): name for name, module in owner.named_modules()}
    for part in graph_module.modules():
        for node in part.graph.nodes if isinstance(part, GraphModule) else ():
            if (module_id := dynamo.get_module_id(node)) in names:
                node.meta["module_name"] = names[module_id]


def record_chain(call: Node, chain: OpChain) -> None:
    """Record that `call` replaces `chain`."""
    head = chain.convolution.labels if chain.convolution else ()
    labels = [step.label for step in chain.steps if not step.node.meta.get("autocast")]
    record_entry(call, chain.nodes[0], (*head, *labels), chain.end_reason)


def record_entry(
    call: Node, original: Node, labels: Sequence[str], reason: str = "", fused: bool = True
) -> None:
    call.meta["report"] = ReportEntry(get_module_path(original), tuple(labels), fused, reason)
    call.meta["label"] = operators.get_label(original)


def append_label(call: Node, *labels: str, reader_name: str = "") -> None:
    """Record that `call` also runs operators that followed it, and no longer ends at them."""
    if entry := call.meta.get("report"):
        obsolete = {f"followed by {name}" for name in (*labels, reader_name)}
        reason = "; ".join(part for part in entry.reason.split("; ") if part not in obsolete)
        call.meta["report"] = entry._replace(operators=(*entry.operators, *labels), reason=reason)


def append_entry(call: Node, reader: Node) -> None:
    if entry := reader.meta.get("report"):
        append_label(call, *entry.operators, reader_name=reader.meta["label"])


def prepend_entry(call: Node, producer: Node) -> None:
    if (entry := call.meta.get("report")) and (first := producer.meta.get("report")):
        call.meta["report"] = entry._replace(operators=first.operators + entry.operators)


def collect_entries(graph: Graph) -> list[ReportEntry]:
    """The entries of a graph that the rules have rewritten."""
    entries = []
    activations: set[Node] = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            is_activation = bool(find_tensors(get_value(node))) and not dynamo.is_module_state(node)
        else:
            reads_activation = not activations.isdisjoint(node.all_input_nodes)
            is_activation = reads_activation and not operators.is_metadata(node)
        if is_activation:
            activations.add(node)
        if "report" in node.meta:
            entries.append(node.meta["report"])
        elif is_activation and _moves_elements(node):
            name, reason = get_module_path(node), _get_unfused_reason(node)
            entries.append(ReportEntry(name, (_get_label(node),), False, reason))
    return entries


def _moves_elements(node: Node) -> bool:
    """Whether it is one of the model's operators that reads or writes a whole tensor."""
    is_added = operators.is_inserted(node) or "autocast" in node.meta
    if not node.op.startswith("call") or is_added or operators.is_checkpoint(node):
        return False
    examples = [n.meta.get("example_value") for n in (node, *node.all_input_nodes)]
    if not any(tensor.ndim > 1 for tensor in find_tensors(examples)):
        return False
    if effects.get_written_arguments(node) != []:
        return not aliasing.is_metadata_mutation(node)
    return not aliasing.is_view(node)


def _get_label(node: Node) -> str:
    step = _match_any_step(node)
    return step.label if step else operators.get_label(node)


def _match_any_step(node: Node) -> steps.Step | None:
    return next(filter(None, (steps.match_step(node, n) for n in node.all_input_nodes[:2])), None)


def _get_unfused_reason(node: Node) -> str:
    if operators.is_opaque(node):
        return "its code is not captured"
    if get_op_name(node) == "cat" and get_value(node).requires_grad:
        return "it needs a gradient, so only the backend can store its pieces in place"
    if _match_any_step(node) is None:
        return "no rule takes it"
    if any("report" in n.meta or n.meta.get("fastconv") for n in node.all_input_nodes):
        return "the call before it cannot take it"
    source = next(filter(steps.is_feature_map, node.all_input_nodes))
    if source.op == "placeholder":
        return "it reads an input of the graph"
    return f"it follows {_get_label(source)}"
