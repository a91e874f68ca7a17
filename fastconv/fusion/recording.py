"""Building a `FusionReport` from one call: its graphs, and the operators that run outside them."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from .. import torch_private
from ..passes.report import FusionReport, ReportEntry, Share
from ..torch_private import find_tensors, frames

#: Set while `fusion_report` runs.
current_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


class Recorder(torch_private.TorchDispatchMode):
    """Sees each operator of a call of `model`, and is told of each graph that the call runs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._names = {id(module): name for name, module in model.named_modules()}
        self._entries: list[ReportEntry] = []
        self._graph_breaks: list[str] = []
        self._flops = self._bytes = Share()
        self._in_graph = False
        #: The storages of the values that depend on no input, such as weights and their casts.
        self._constants: weakref.WeakSet[Any] = weakref.WeakSet(
            _get_storages([*model.parameters(), *model.buffers()])
        )

    def get_report(self) -> FusionReport:
        graph_breaks = tuple(dict.fromkeys(self._graph_breaks))
        return FusionReport(tuple(self._entries), graph_breaks, self._flops, self._bytes)

    @contextlib.contextmanager
    def record_graph(self, report: FusionReport, owner: nn.Module | None) -> Iterator[None]:
        """The graph runs inside this block. The names in its `report` are relative to `owner`."""
        prefix = self._names.get(id(owner), "")
        self._entries += (e._replace(name=f"{prefix}.{e.name}".strip(".")) for e in report.entries)
        self._graph_breaks += report.graph_breaks
        outer, self._in_graph = self._in_graph, True
        try:
            yield
        finally:
            self._in_graph = outer

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if torch.compiler.is_compiling() or torch_private.is_free_op(op):
            return result
        inputs, outputs = find_tensors((args, kwargs)), find_tensors(result)
        is_ours = op.namespace == "fastconv"
        if formula := flop_registry.get(op.overloadpacket):
            self._flops = self._flops.add(formula(*args, **kwargs, out_val=result), is_ours)
        self._bytes = self._bytes.add(torch_private.count_bytes(inputs + outputs), is_ours)
        if all(storage in self._constants for storage in _get_storages(inputs)):
            self._constants.update(_get_storages(outputs))
            return result
        self._constants.difference_update(_get_storages(outputs))
        if not self._in_graph and any(tensor.ndim > 1 for tensor in inputs + outputs):
            self._record_eager_operator(op.overloadpacket.__name__, is_ours)
        return result

    def _record_eager_operator(self, op_name: str, is_ours: bool) -> None:
        label = re.sub(r"^_*(native_|cudnn_)?|_+$", "", op_name)
        name = self._names.get(id(frames.find_running_module()), "")
        self._entries.append(ReportEntry(name, (label,), is_ours, "it runs outside any graph"))
        if reason := frames.find_break_reason():
            self._graph_breaks.append(reason)


def _get_storages(tensors: list[Tensor]) -> list[Any]:
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
