"""Finds the elementwise subgraphs that can become one expression stage.

No operator is listed here. A node is elementwise if `stages.tracing` can record it, and if its
shapes broadcast. The subgraph may also sum over channels, as layer norm and RMS norm do.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ..autograd.expression import ExpressionPair
from ..ops.routing import DTYPES
from ..runtime.target import can_run_kernels
from ..stages.expression import MAX_OPERANDS, MAX_SUMMED_CHANNELS
from ..stages.tracing import Trace, UnsupportedOperatorError, format_differentiable, trace_function
from ..torch_private import dynamo, is_exporting_to_onnx
from . import aliasing, channel_ops, editing, operators, steps
from .operators import get_constant, get_op_name, get_readers, get_value, is_known_equal

#: The limit on the nodes that one search visits, which bounds the time to compile a graph.
_MAX_NODES = 40
#: Their other arguments only name a dtype, a device or a layout.
_CASTS = ("to", "type", "type_as")


class Region(NamedTuple):
    """A subgraph of which only the last node is read elsewhere."""

    nodes: list[Node]
    #: The tensors that it reads. The first has the output's shape.
    inputs: list[Node]
    pair: ExpressionPair

    def list_unstable_inputs(self) -> list[int]:
        """The indices of the inputs that backward reads, and that may change before then."""
        saved, output = self.pair.list_saved_inputs(), self.nodes[-1]
        return [i for i in saved if aliasing.may_change_before_backward(self.inputs[i], output)]


def is_fused_whole(node: Node, source: Node) -> bool:
    """Whether `node` is one of several readers of `source` in a region, and so must not be a step.

    In ``x * torch.sigmoid(1.702 * x)``, a chain would take the inner product, and store `x` too.
    """
    readers = [user for user in get_readers(source) if get_op_name(user)]
    if len(readers) < 2 or node not in readers:
        return False
    for first in (reader for reader in readers if reader <= node):
        region = next(iter_regions(first, source), None)
        if region and node in region.nodes and len({*readers} & {*region.nodes}) > 1:
            return True
    return False


def iter_regions(first: Node, source: Node) -> Iterator[Region]:
    """The valid regions that have `first`, which reads `source`. Larger ones come first."""
    shape = get_value(source).shape
    candidates: list[Node] = []
    pending = [first]
    while pending and len(candidates) < _MAX_NODES:
        node = heapq.heappop(pending)
        if node not in candidates and _is_elementwise(node, shape):
            candidates.append(node)
            for user in node.users:
                heapq.heappush(pending, user)
    for output in reversed(candidates):
        if _is_valid_output(output, shape) and first in (nodes := _collect(output, first, shape)):
            try:
                region = _build_region(nodes, first, source)
            except UnsupportedOperatorError:
                continue
            if region and _can_replace(region):
                yield region


def _is_valid_output(node: Node, shape: Sequence[int]) -> bool:
    is_supported = _has_shape(node, shape) and steps.is_supported_tensor(node)
    return is_supported and not aliasing.returns_view(node)


def _collect(output: Node, first: Node, shape: Sequence[int]) -> list[Node]:
    """`output`, and the elementwise nodes that nothing but the collected nodes reads.

    Before `first`, those are functions of one small tensor, such as Snake's ``1 / (alpha + eps)``.
    """
    nodes, pending = {output}, set(output.all_input_nodes)
    while pending and len(nodes) < _MAX_NODES:
        pending.remove(node := max(pending))
        if not (nodes.issuperset(get_readers(node)) and _is_elementwise(node, shape)):
            continue
        inputs = _list_tensor_inputs(node)
        if any(_varies_by_pixel(input, shape) for input in inputs):
            is_included = node >= first
        else:
            is_included = len(inputs) == 1 and not operators.is_in_place(node)
        if is_included:
            nodes.add(node)
            pending.update(inputs)
    return sorted(nodes)


def _build_region(nodes: list[Node], first: Node, source: Node) -> Region | None:
    shape, output = get_value(source).shape, get_value(nodes[-1])
    leaves = [n for node in nodes for n in _list_tensor_inputs(node) if n not in nodes]
    inputs = list(dict.fromkeys([source, *leaves]))
    if len(inputs) > 1 + MAX_OPERANDS or not all(map(steps.is_supported_tensor, inputs)):
        return None
    # The rest can join the call that computes the later feature map.
    if any(_varies_by_pixel(n, shape) and aliasing.get_storage_root(n) > first for n in inputs):
        return None
    dtypes = [get_value(node).dtype for node in inputs]
    if torch.float64 in [get_value(n).dtype for n in nodes + inputs] and dtypes[0].itemsize < 8:
        return None  # The source's dtype sets the precision of a call.
    if torch.compiler.is_exporting():  # Its gradients will come from the stage's reference.
        # Where no kernel runs, and after `decompositions`, a graph has only the forward primitives.
        has_detach = any(get_op_name(node) in ("detach", "data") for node in nodes)
        if has_detach or not can_run_kernels(output) or is_exporting_to_onnx():
            return None
        text = format_differentiable(_trace_nodes(nodes, inputs, [True] * len(inputs), shape))
        return Region(nodes, inputs, ExpressionPair(text))
    needs = [output.requires_grad and get_value(node).requires_grad for node in inputs]
    is_vector = [not _has_shape(node, shape) for node in inputs]
    summed = [
        n for n, need, vector in zip(inputs, needs, is_vector, strict=True) if need and vector
    ]
    if any(_varies_by_pixel(node, shape) for node in summed):
        return None
    tensors = map(get_value, summed)
    by_image = any(t.ndim == len(shape) and not is_known_equal(t.shape[0], 1) for t in tensors)
    # Totals share a launch with the sums of the norm before them only if both are by image.
    by_image |= bool(summed) and source.meta.get("is_instance_norm", False)
    trace = _trace_nodes(nodes, inputs, needs, shape)
    pair = ExpressionPair.from_trace(trace, dtypes, output.dtype, is_vector, by_image)
    return Region(nodes, inputs, pair)


def _can_replace(region: Region) -> bool:
    """Whether one call at the position of its output computes the same, forward and backward."""
    nodes, source = region.nodes, region.inputs[0]
    shape = get_value(source).shape
    for node in nodes:
        if not aliasing.can_move(_list_tensor_inputs(node), node, nodes[-1], nodes):
            return False
        # Autograd ignores an in-place operator under no_grad.
        if operators.is_in_place(node) and not aliasing.can_move([], source, node):
            return False
        for user in node.users if node is not nodes[-1] else ():
            reads_size = get_op_name(user) in ("size", "shape") and _has_shape(node, shape)
            if user not in nodes and not (reads_size and user > source):
                return False
    # Eager PyTorch may have saved other tensors than these inputs. Only a vector is worth a copy.
    return not any(_varies_by_pixel(region.inputs[i], shape) for i in region.list_unstable_inputs())


def is_pointwise(node: Node) -> bool:
    """Whether each element of this feature map depends only on the same element of its inputs."""
    return _is_elementwise(node, get_value(node).shape) and not node.meta["sums_channels"]


def _is_elementwise(node: Node, shape: Sequence[int]) -> bool:
    """Whether a kernel can compute it at each element of a feature map of `shape`."""
    result, inputs = get_value(node), _list_tensor_inputs(node)
    if not (get_op_name(node) and inputs and dynamo.is_plain_fake(result)) or "out" in node.kwargs:
        return False
    tensors = [result, *map(get_value, inputs)]
    if any(t.dtype not in (*DTYPES, torch.bool) or t.device != result.device for t in tensors):
        return False
    if aliasing.writes_visibly(node):
        return False
    shapes = [get_value(input).shape for input in inputs]
    if not all(_can_broadcast(own, shape) for own in (result.shape, *shapes)):
        return False
    if "sums_channels" not in node.meta:
        try:
            trace = _trace_nodes([node], inputs, [False] * len(inputs), shape)
            node.meta["sums_channels"] = trace.sums_channels
        except UnsupportedOperatorError:
            node.meta["sums_channels"] = None
    if node.meta["sums_channels"]:  # The traced tensors all have the dimensions of `shape`.
        is_narrow = get_constant(shape[1]) <= MAX_SUMMED_CHANNELS
        summed = shapes[:1] if node.target in channel_ops.DECOMPOSITIONS else shapes
        return is_narrow and all(is_known_equal(own, shape) for own in summed)
    # A slice or a view with an added dimension would not show on the small traced tensors.
    is_traced = node.meta["sums_channels"] is False
    return is_traced and is_known_equal(result.shape, torch.broadcast_shapes(*shapes))


def _trace_nodes(
    nodes: Sequence[Node], inputs: Sequence[Node], needs_grad: Sequence[bool], shape: Sequence[int]
) -> Trace:
    numbers = {
        argument: _get_number(argument, node)
        for node in nodes
        for argument in node.all_input_nodes
        if get_op_name(node) not in _CASTS and not isinstance(get_value(argument), Tensor)
    }

    def replay(*tensors: Tensor) -> Tensor:
        values: dict[Node, Any] = numbers | dict(zip(inputs, tensors, strict=True))
        for node in nodes:
            arguments: Any = map_arg((node.args, node.kwargs), values.get)
            args, kwargs = arguments
            function: Any = channel_ops.DECOMPOSITIONS.get(node.target, node.target)
            if get_op_name(node) in _CASTS:
                values[node] = args[0].to(get_value(node).dtype)
            elif node.op == "call_method":
                values[node] = getattr(args[0], function)(*args[1:], **kwargs)
            else:
                values[node] = function(*args, **kwargs)
            # `contiguous` or `to` may return the traced tensor itself, where the model gets a copy.
            if not aliasing.get_base(node):
                values[node] = values[node].clone()
        return values[nodes[-1]]

    dtypes = [get_value(input).dtype for input in inputs]
    # Only a sum depends on the number of channels, which must then be a constant.
    is_exact = any(node.meta.get("sums_channels") for node in nodes)
    channels = get_constant(shape[1]) if is_exact else dynamo.get_size_hint(shape[1])
    return trace_function(replay, dtypes, needs_grad, channels, len(shape))


def _get_number(argument: Node, user: Node) -> Any:
    """The value of a scalar node. An option such as a slope is specialised, under a guard."""
    number = get_value(argument)
    if isinstance(number, torch.SymInt):
        number = editing.get_static_size(number)
    elif isinstance(number, torch.SymFloat):
        # A factor or a term may follow a schedule, and each of its values would compile again.
        is_option = get_op_name(user) not in ("add", "sub", "mul", "div")
        number = get_constant(number) if is_option else None
    if not isinstance(number, int | float):
        raise UnsupportedOperatorError(f"{argument.name} is not a constant")
    return number


def _list_tensor_inputs(node: Node) -> list[Node]:
    inputs = node.all_input_nodes[:1] if get_op_name(node) in _CASTS else node.all_input_nodes
    return [input for input in inputs if isinstance(get_value(input), Tensor)]


def _has_shape(node: Node, shape: Sequence[int]) -> bool:
    return is_known_equal(get_value(node).shape, shape)


def _varies_by_pixel(node: Node, shape: Sequence[int]) -> bool:
    spatial_sizes = get_value(node).shape[2 - len(shape) :]
    return _has_shape(node, shape) or not all(is_known_equal(size, 1) for size in spatial_sizes)


def _can_broadcast(shape: Sequence[int], target: Sequence[int]) -> bool:
    sizes = zip(shape[::-1], target[::-1], strict=False)
    fits = all(is_known_equal(size, 1) or is_known_equal(size, whole) for size, whole in sizes)
    return fits and len(shape) <= len(target)
