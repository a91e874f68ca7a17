"""Matches a convolution, with the padding or upsampling before it that it can absorb."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .. import stages
from ..autograd.gradient_layout import get_dim_order
from ..ops import arguments, conv_ops
from ..planning import profitability
from ..problem import ConvParams, Stage, Stages, strip_activation
from ..torch_private import dynamo
from . import aliasing, calls, editing, operators, steps, windows
from .operators import count_elements, get_constant, get_input, get_op_name, get_value

_NAMES = frozenset(f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3))
#: Operators that change only a tensor's dtype or layout.
_CONVERSIONS = ("contiguous", "to", "type_as", "float")
_GEOMETRY = ("stride", "padding", "dilation", "groups", "output_padding")


class ConvMatch(NamedTuple):
    """The input has the output's dtype. Under autocast, the weight and the bias may not."""

    node: Node
    input: Node
    weight: Node
    bias: Node | None
    #: Without an activation.
    params: ConvParams
    #: The residual and the activation that ``fastconv.conv2d`` was called with.
    epilogue: Stages = ()
    #: The names of the operators before it that it has absorbed.
    absorbed: tuple[str, ...] = ()

    @classmethod
    def from_node(cls, node: Any) -> ConvMatch | None:
        """A prepared convolution. Its node has the other fields, so rewrites of them reach it."""
        return cls(node, *node.args) if node.target is cls else None

    def write(self) -> None:
        """Make its node a prepared convolution, which a rule must then replace."""
        self.node.meta |= {"fastconv": True, "label": self.labels[-1]}
        self.weight.meta["is_weight"] = True
        editing.set_call(self.node, ConvMatch, *self[1:])

    @property
    def operands(self) -> list[Node]:
        return [node for node in (self.input, self.weight, self.bias) if node]

    @property
    def labels(self) -> tuple[str, ...]:
        is_transposed = self.params.transposed and "interpolate" not in self.absorbed
        kind = "conv_transpose" if is_transposed else "conv"
        return (*self.absorbed, f"{kind}{get_value(self.node).ndim - 2}d")


def is_convolution(node: Node) -> bool:
    return get_op_name(node) in _NAMES or node.target is torch.ops.fastconv.conv2d.default


def prepare_convolution(node: Node, autocast: bool) -> str | None:
    """Write its `ConvMatch`, or return why it has none. `autocast` is whether that may be on."""
    layer = _match_torch_conv(node) if get_op_name(node) else _match_converted_conv(node)
    if isinstance(layer, str):
        return layer
    dtype = get_value(node).dtype
    if not autocast and any(get_value(n).dtype != dtype for n in layer.operands):
        return "its tensors differ in dtype"
    old_inputs = node.all_input_nodes
    weight, bias = (n and _skip_conversions(layer, n) for n in (layer.weight, layer.bias))
    layer = layer._replace(weight=weight, bias=bias)  # type: ignore[arg-type]
    for name, absorb in _ABSORBERS.items():
        producer = _skip_conversions(layer, layer.input)
        if get_op_name(producer) != name or layer.params.transposed:
            continue
        source = _get_bypass_source(layer, producer)
        if source and (longer := absorb(layer._replace(input=source), producer)):
            layer = longer._replace(absorbed=(name, *layer.absorbed))
    if get_value(layer.input).dtype != dtype:
        layer = layer._replace(input=_insert_autocast(layer.input, dtype, node))
    # In eager PyTorch, the input's gradient has the output's layout.
    layer.input.meta.setdefault("gradient_order", get_dim_order(get_value(node)))
    layer.write()
    for old in old_inputs:
        _erase_bypassed(old)
    return None


def _match_torch_conv(node: Node) -> ConvMatch | str:
    args = operators.get_arguments(node)
    input, weight, bias = args["input"], args["weight"], args["bias"]
    if not all(map(steps.is_supported_tensor, filter(None, (node, input, weight, bias)))):
        return "our kernels do not take its tensors"
    if get_value(input).ndim != get_value(weight).ndim:
        return "its input has no batch dimension"
    if not (steps.is_feature_map(node) and steps.is_feature_map(input)):
        return "it is empty"
    geometry = {key: get_constant(args[key]) for key in _GEOMETRY if key in args}
    params = arguments.parse_conv_params(get_value(weight), **geometry)
    return ConvMatch(node, input, weight, bias, ConvParams._make(get_constant(params)))


def _match_converted_conv(node: Node) -> ConvMatch | str:
    args: Any = node.args
    input, weight, bias, residual = args[:4]
    if not all(map(steps.is_feature_map, (node, input, weight))):
        return "it is empty"
    params = conv_ops.unflatten_conv_params(get_constant(args[5:]))
    epilogue = [Stage("add", (residual,))] if residual else []
    if params.activation:
        epilogue.append(stages.activate(params.activation, params.negative_slope))
    return ConvMatch(node, input, weight, bias, strip_activation(params), tuple(epilogue))


def _get_bypass_source(layer: ConvMatch, node: Node) -> Node | None:
    """The input of `node`, if the convolution can read that in place of its result."""
    source = get_input(node)
    if not steps.is_supported_tensor(source) or get_value(source).device != get_value(node).device:
        return None
    if get_value(layer.node).requires_grad:
        # Backward would read `source` in place of a private copy, unless a cast makes another.
        is_saved = get_value(source).dtype == get_value(layer.node).dtype
        if is_saved and aliasing.may_change_before_backward(source, layer.node):
            # `fuse` adds such a copy of its frozen weights, which the original model saves as is.
            is_frozen = dynamo.is_module_state(source) and not get_value(source).requires_grad
            if not is_frozen or aliasing.is_overwritten_after(source, layer.node):
                return None
        if aliasing.is_returned_with_gradient(node):
            return None
    is_unchanged = not aliasing.find_writers(node) and aliasing.can_move([source], node, layer.node)
    return source if is_unchanged else None


def _skip_conversions(layer: ConvMatch, node: Node) -> Node:
    """The source of `node` before any copy or cast to the layer's dtype, which our calls repeat."""
    while get_op_name(node) in _CONVERSIONS and (source := _get_bypass_source(layer, node)):
        if get_value(node).dtype not in (get_value(source).dtype, get_value(layer.node).dtype):
            break
        node = source
    return node


def _absorb_padding(layer: ConvMatch, pad: Node) -> ConvMatch | None:
    args, params = operators.get_arguments(pad), layer.params
    if not isinstance(sizes := args["pad"], tuple | list):
        return None
    # Causal padding in depth depends only on the number of cached frames, which the filter bounds.
    sizes = (*sizes[:4], *(_specialize_frame_count(size, layer) for size in sizes[4:]))
    padding = windows.parse_padding(sizes)
    if not padding or len(padding) > get_value(pad).ndim - 2:
        return None
    adds_zeros = args["mode"] == "constant" and get_constant(args["value"]) in (None, 0)
    if not adds_zeros and any(map(any, padding)):
        return None
    starts, ends = zip(*[(0, 0)] * (len(params.stride) - len(padding)), *padding, strict=True)
    extras = map(operator.sub, ends, starts)
    params = params._replace(
        padding=tuple(map(operator.add, params.padding, starts)),
        extra_padding=tuple(map(operator.add, params.extra_padding, extras)),
    )
    return layer._replace(params=params)


def _specialize_frame_count(size: Any, layer: ConvMatch) -> Any:
    """`size` as an int if it is less than the filter's depth. That adds a guard."""
    depth = dynamo.get_size_hint(get_value(layer.weight).shape[2])
    is_small = isinstance(size, Node) and dynamo.get_size_hint(get_value(size)) < depth
    return get_constant(size) if is_small else size


def _absorb_upsampling(layer: ConvMatch, upsampled: Node) -> ConvMatch | None:
    """Repeating pixels and then filtering them is one transposed layer with a wider filter."""
    params, mode = layer.params, operators.get_arguments(upsampled)["mode"]
    is_unit_stride = {*params.stride, *params.dilation} == {1} and not any(params.extra_padding)
    if get_value(upsampled).ndim < 4 or not mode.startswith("nearest") or not is_unit_stride:
        return None
    if (scale := windows.get_integer_scales(upsampled)) is None:
        return None
    kernel_size = get_constant(get_value(layer.weight).shape[2:])
    padding = tuple(k - 1 - p for k, p in zip(kernel_size, params.padding, strict=True))
    sizes = map(count_elements, (layer.weight, upsampled))
    is_legal = min(padding) >= 0 and len(upsampled.users) == 1
    if not (is_legal and profitability.should_fold_upsampling(kernel_size, scale, *sizes)):
        return None
    options = scale, params.groups, get_value(layer.node).dtype
    weight = editing.insert_with_example(
        layer.node, calls.make_upsampling_filter, layer.weight, *options
    )
    params = params._replace(stride=scale, padding=padding, transposed=True)
    return layer._replace(input=_skip_upcast(layer, layer.input), weight=weight, params=params)


def _skip_upcast(layer: ConvMatch, node: Node) -> Node:
    """The source of `node` if that only widens a tensor of the layer's dtype, and else `node`."""
    source = _get_bypass_source(layer, node) if get_op_name(node) in _CONVERSIONS else None
    dtype, wider = get_value(layer.node).dtype, get_value(node).dtype
    is_exact = torch.promote_types(dtype, wider) == wider
    return source if source and is_exact and get_value(source).dtype == dtype else node


def _absorb_unshuffle(layer: ConvMatch, unshuffled: Node) -> ConvMatch | None:
    """Filtering an unshuffled tensor is filtering the tensor itself with a larger stride."""
    params = layer.params
    if len(unshuffled.users) > 1 or params.dilation != (1, 1) or params.groups > 1:
        return None
    if not profitability.should_fold_unshuffle(*map(count_elements, (layer.weight, unshuffled))):
        return None
    factor = get_constant(operators.get_arguments(unshuffled)["downscale_factor"])
    weight = editing.insert_with_example(layer.node, torch.pixel_shuffle, layer.weight, factor)
    fields = ("stride", "padding", "extra_padding")
    scaled: Any = {name: tuple(factor * n for n in getattr(params, name)) for name in fields}
    return layer._replace(weight=weight, params=params._replace(**scaled))


#: By the operator that each absorbs, in order. The match that it takes has that operator's input.
_ABSORBERS = {
    "pad": _absorb_padding,
    "interpolate": _absorb_upsampling,
    "pixel_unshuffle": _absorb_unshuffle,
}


def _insert_autocast(input: Node, dtype: torch.dtype, reader: Node) -> Node:
    """Autocast's cast as a node, which the chain before it can absorb."""
    for user in input.users:
        is_same_cast = user.meta.get("autocast") is dtype and user < reader
        if is_same_cast and aliasing.can_move([input], user, reader):
            return user
    with reader.graph.inserting_before(reader):
        cast = reader.graph.call_method("to", (input, dtype))
    cast.meta |= {"example_value": get_value(input).to(dtype), "autocast": dtype}
    return cast


def cast_before_concat(cat: Node) -> None:
    """Apply a narrowing cast of a concatenation to its pieces, whose calls can absorb it.

    On a GPU, autocast upsamples in fp32, and a concatenation with that result is fp32 too.
    """
    cast, pieces = steps.find_narrowing_cast(cat), get_input(cat)
    if cast is None or "out" in cat.kwargs or not isinstance(pieces, tuple | list):
        return
    if not all(map(steps.is_feature_map, pieces)):
        return
    for piece in cat.all_input_nodes:
        if piece in pieces and get_value(piece).dtype != get_value(cast).dtype:
            cat.replace_input_with(piece, _insert_autocast(piece, get_value(cast).dtype, cat))
    cat.meta["gradient_order"] = cast.meta.get("gradient_order", get_dim_order(get_value(cast)))
    editing.replace_nodes([cast], cat)


def _erase_bypassed(node: Node) -> None:
    is_bypassable = get_op_name(node) in (*_CONVERSIONS, *_ABSORBERS)
    if is_bypassable and not node.users and not dynamo.is_erased(node):
        source = get_input(node)
        node.graph.erase_node(node)
        _erase_bypassed(source)
