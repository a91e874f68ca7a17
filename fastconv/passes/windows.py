"""Matches padding, pooling and upsampling as stages with a window."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from .. import stages
from ..problem import Stage
from ..torch_private import dynamo
from . import aliasing, operators, steps
from .operators import get_constant, get_op_name, get_value, is_known_equal

MAX_POOLS = ("max_pool2d", "max_pool3d")
#: The kernel unrolls the taps of a row, and one thread reads all taps of an output.
_MAX_WINDOW = 8
_INTERPOLATION_MODES = {
    **dict.fromkeys(("nearest", "nearest-exact"), "nearest"),
    **dict.fromkeys(("linear", "bilinear", "trilinear"), "linear"),
}


def match_window_stage(node: Node) -> Stage | None:
    """Average pooling gives a "sum_pool" stage."""
    name = get_op_name(node)
    if not steps.is_feature_map(node) or aliasing.get_base(node):
        return None
    arguments, rank = operators.get_arguments(node), get_value(node).ndim - 2
    if not steps.is_feature_map(arguments["input"]):
        return None
    if name == "pad":
        return _match_padding(arguments, rank)
    if name == "interpolate":
        return _match_upsampling(node, arguments)
    if name in MAX_POOLS and name == f"max_pool{rank}d":
        if arguments["ceil_mode"] or set(_expand_to_rank(arguments["dilation"], rank)) != {1}:
            return None
        return stages.max_pool(_get_window(arguments, rank))
    return _match_average_pool(node, arguments, rank) if name == f"avg_pool{rank}d" else None


def parse_padding(sizes: Any) -> list[tuple[int, int]]:
    """``F.pad``'s `sizes` as (start, end) for each axis in order, or empty if one is not fixed."""
    # Sizes that depend on the input's would need a graph for each.
    if not (isinstance(sizes, tuple | list) and all(type(n) is int and n >= 0 for n in sizes)):
        return []
    return list(zip(sizes[::2], sizes[1::2], strict=True))[::-1]


def _match_padding(arguments: dict[str, Any], rank: int) -> Stage | None:
    padding, mode = parse_padding(arguments["pad"]), arguments["mode"]
    if mode not in stages.PADDING_MODES or len(padding) != rank:
        return None
    is_too_wide = mode == "replicate" and max(map(sum, padding)) > _MAX_WINDOW
    return None if is_too_wide else stages.pad(mode, padding)


def _match_upsampling(node: Node, arguments: dict[str, Any]) -> Stage | None:
    mode, scales = _INTERPOLATION_MODES.get(arguments["mode"]), get_integer_scales(node)
    if mode is None or scales is None or arguments["antialias"] or max(scales) > _MAX_WINDOW:
        return None
    return stages.upsample("aligned" if get_constant(arguments["align_corners"]) else mode, scales)


def _match_average_pool(node: Node, arguments: dict[str, Any], rank: int) -> Stage | None:
    window = _get_window(arguments, rank)
    if arguments.get("divisor_override") or max(size for size, _, _ in window) > _MAX_WINDOW:
        return None
    if not arguments["count_include_pad"] and any(padding for _, _, padding in window):
        return None
    stage = stages.sum_pool(window)
    shape = stages.infer_shape(stage, get_value(arguments["input"]).shape)
    is_cut_off = arguments["ceil_mode"] and not is_known_equal(get_value(node).shape, shape)
    return None if is_cut_off else stage


def _get_window(arguments: dict[str, Any], rank: int) -> stages.Window:
    """From the `arguments` of a pooling operator."""
    names = ("kernel_size", "stride" if arguments["stride"] else "kernel_size", "padding")
    return tuple(zip(*(_expand_to_rank(arguments[name], rank) for name in names), strict=True))


def get_integer_scales(node: Node) -> tuple[int, ...] | None:
    """The scale factors of an ``interpolate``, if they are whole for all inputs of the graph."""
    arguments, plane = operators.get_arguments(node), get_value(node).shape[2:]
    sizes = list(zip(plane, get_value(arguments["input"]).shape[2:], strict=True))
    scales = tuple(dynamo.get_size_hint(new) // dynamo.get_size_hint(old) for new, old in sizes)
    if arguments["scale_factor"] is not None:
        is_whole = scales == _expand_to_rank(arguments["scale_factor"], len(scales))
    else:
        is_whole = all(is_known_equal(a, b * s) for (a, b), s in zip(sizes, scales, strict=True))
    return scales if is_whole else None


def _expand_to_rank(argument: Any, rank: int) -> tuple[Any, ...]:
    """One constant for each spatial axis, from a number or a sequence of 1 or `rank` items."""
    value = get_constant(argument)
    items = value if isinstance(value, tuple) else (value,)
    return items * (rank // len(items))
