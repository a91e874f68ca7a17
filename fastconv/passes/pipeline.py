"""The passes over Dynamo's graph, in their order."""

from __future__ import annotations

import logging

import torch
from torch.fx import Graph, GraphModule, Node

from .. import torch_private
from ..runtime.target import can_run_kernels
from ..torch_private import dynamo
from . import (
    aliasing,
    chains,
    compiler_boundary,
    concat_elimination,
    convolutions,
    expressions,
    inference,
    join,
    layout,
    operators,
    pixel_shuffle,
    pooling,
    regions,
    report,
    training,
)
from .canonicalize import canonicalize_graph
from .operators import get_op_name, get_value

_log = logging.getLogger("fastconv")


def rewrite_graph(module: GraphModule, on_any_device: bool = False) -> list[report.ReportEntry]:
    """Replace the graph's convolutions, and what can be fused with them, with our calls.

    The backend does so only on the devices where our kernels run. `fuse` sets `on_any_device`,
    and may run the graph without AOTAutograd.
    """
    # A fused model inside the backend gets here twice. The result cannot go into `module.meta`,
    # which the graphs of DDP's buckets share.
    if "_fastconv_entries" not in vars(module):
        vars(module)["_fastconv_entries"] = _run_passes(module, on_any_device)
    return vars(module)["_fastconv_entries"]


def _run_passes(
    module: GraphModule, on_any_device: bool, nested: bool = False
) -> list[report.ReportEntry]:
    graph, module.meta["recomputed"] = module.graph, nested
    entries = []
    # Other subgraphs than those of activation checkpoints have their own rules of autograd.
    for node in filter(operators.is_checkpoint, graph.nodes):
        body = getattr(module, node.args[0].target)
        _record_written_inputs(node, body)
        body_entries = _run_passes(body, on_any_device, nested=True)
        node.meta["fastconv"] = any(entry.fused for entry in body_entries)
        entries += body_entries
    if not (any(entry.fused for entry in entries) or _find_convolutions(graph, on_any_device)):
        return entries + (report.collect_entries(graph) if on_any_device else [])
    autocast = torch_private.is_any_autocast_enabled() or any(
        "autocast" in getattr(node.target, "__name__", "") for node in graph.nodes
    )
    aliasing.analyze_aliasing(graph)
    canonicalize_graph(graph)
    layers = _find_convolutions(graph, on_any_device)
    for node in graph.nodes:
        is_source = (
            node in layers or operators.is_inserted(node) or (nested and node.op == "placeholder")
        )
        sources = (source.meta["after_convolution"] for source in node.all_input_nodes)
        node.meta["after_convolution"] = is_source or any(sources)
    for node in layers:
        if reason := convolutions.prepare_convolution(node, autocast):
            report.record_entry(node, node, [get_op_name(node) or "conv2d"], reason, fused=False)
    for node in list(graph.nodes):
        if get_op_name(node) == "pixel_shuffle":
            pixel_shuffle.split_shuffled_convolution(node)
        elif get_op_name(node) == "cat":
            convolutions.cast_before_concat(node)
    for node in list(graph.nodes):
        if not dynamo.is_erased(node):
            _apply_rules(node)
    join.join_calls(graph)
    concat_elimination.eliminate_concats(graph, has_inductor=not on_any_device)
    compiler_boundary.report_boundaries(graph)
    entries += report.collect_entries(graph)
    layout.hide_channels_last(graph, nested, eager_autograd=on_any_device)
    concat_elimination.store_in_final_layout(graph)
    graph.lint()
    module.recompile()
    _log.debug("fused a graph:\n%r", report.FusionReport(tuple(entries), ()))
    return entries


def _record_written_inputs(checkpoint: Node, body: GraphModule) -> None:
    for node in filter(operators.is_checkpoint, body.graph.nodes):
        _record_written_inputs(node, getattr(body, node.args[0].target))  # type: ignore[union-attr]
    if "written_inputs" not in checkpoint.meta:
        checkpoint.meta["written_inputs"] = aliasing.find_written_inputs(body.graph)


def _apply_rules(node: Node) -> None:
    layer = convolutions.ConvMatch.from_node(node)
    chain = chains.find_conv_chain(layer) if layer else chains.find_pointwise_chain(node)
    if chain is None:
        pooling.fuse_pooling(node)
    elif layer or not (regions.is_fused_whole(node, chain.input) and expressions.fuse_region(node)):
        (training if training.is_applicable(chain) else inference).fuse_chain(chain)
    if not dynamo.is_erased(node):
        expressions.fuse_region(node)


def _find_convolutions(graph: Graph, on_any_device: bool) -> list[Node]:
    layers = filter(convolutions.is_convolution, graph.nodes)
    return [node for node in layers if on_any_device or _can_run_kernels(node)]


def _can_run_kernels(node: Node) -> bool:
    result = get_value(node)
    return isinstance(result, torch.Tensor) and (result.is_meta or can_run_kernels(result))
