"""The operators that keep a feature map's shape, and that a prologue or an epilogue can run."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from .. import stages
from ..autograd.norm import Norm
from ..ops.aten import ACTIVATIONS
from ..ops.routing import DTYPES
from ..problem import Stage
from ..torch_private import dynamo
from . import aliasing, operators
from .operators import get_constant, get_op_name, get_value, is_known_equal


class Step(NamedTuple):
    """An operator applied to the value before it. Its tensors are nodes.

    With neither a stage nor a norm, it changes the dtype or the layout, or nothing.
    """

    node: Node
    #: An "add", a "mul" or an "activation".
    stage: Stage | None = None
    #: Instance norm has a group for each channel.
    norm: Norm | None = None

    @property
    def kind(self) -> str:
        return self.stage.kind if self.stage else "norm" if self.norm else "copy"

    @property
    def operands(self) -> list[Node]:
        nodes: list[Node] = []
        map_arg((self.stage, self.norm), nodes.append)
        return nodes

    @property
    def label(self) -> str:
        return (self.stage and self.stage.activation) or get_op_name(self.node)

    @property
    def needs_statistics(self) -> bool:
        """Whether it must see all of the value before it can give any result."""
        return bool(self.norm and self.norm.training)


def is_feature_map(argument: Any) -> bool:
    """Whether it is a batch of 1-D, 2-D or 3-D feature maps, of a kind that our kernels take."""
    tensor = get_value(argument)
    return (
        is_supported_tensor(argument)
        and tensor.ndim in (3, 4, 5)
        and not is_known_equal(tensor.numel(), 0)
    )


def is_supported_tensor(argument: Any) -> bool:
    tensor = get_value(argument)
    return dynamo.is_plain_fake(tensor) and tensor.dtype in DTYPES


def match_step(node: Node, source: Node) -> Step | None:
    """`node` as a step applied to `source`, if it is one."""
    if not (is_feature_map(node) and is_feature_map(source)) or "out" in node.kwargs:
        return None
    device, name = get_value(node).device, get_op_name(node)
    if get_value(source).device != device or not operators.has_same_shape(node, source):
        return None
    arguments = operators.get_arguments(node)
    if name in ("add", "sub", "mul", "div"):
        step = _match_arithmetic(node, source, name, arguments)
    elif arguments["input"] is not source:
        return None
    elif name in (*operators.CONVERSIONS, "clone"):
        return None if aliasing.get_base(node) else Step(node)
    elif name in ("batch_norm", "group_norm", "instance_norm"):
        step = _match_norm(node, name, arguments)
    else:
        step = _match_activation(node, name, arguments)
    operands = step.operands if step else []
    is_supported = all(is_supported_tensor(n) and get_value(n).device == device for n in operands)
    return step if is_supported else None


def find_narrowing_cast(node: Node) -> Node | None:
    """The only user of `node`, if that is a cast to a smaller dtype, such as autocast's."""
    cast = next(iter(node.users), node)
    step = match_step(cast, node) if len(node.users) == 1 else None
    if step is None or step.kind != "copy" or get_value(cast).itemsize >= get_value(node).itemsize:
        return None
    return cast if aliasing.can_move([], node, cast) else None


def is_plane_mean(node: Node) -> bool:
    name, result = get_op_name(node), get_value(node)
    if not name.startswith("adaptive_avg_pool"):
        return name == "mean" and _reduces_planes(node, 2)
    rank = result.ndim - 2 if is_feature_map(node) else 0
    return name == f"adaptive_avg_pool{rank}d" and is_known_equal(result.shape[2:], (1,) * rank)


def is_plane_norm(node: Node, first_dim: int = 2) -> bool:
    """Whether it is the 2-norm over the spatial axes, which start at `first_dim` and are kept."""
    if get_op_name(node) not in ("norm", "linalg_vector_norm"):
        return False
    arguments = operators.get_arguments(node)
    is_plain = arguments["p"] == 2 and arguments["keepdim"] is True and not arguments["dtype"]
    return is_plain and _reduces_planes(node, first_dim)


def _reduces_planes(node: Node, first_dim: int) -> bool:
    arguments = operators.get_arguments(node)
    if not (is_feature_map(arguments["input"]) and is_supported_tensor(node)) or arguments["out"]:
        return False
    rank, dims = get_value(arguments["input"]).ndim, get_constant(arguments["dim"])
    dims = dims if isinstance(dims, tuple) else (dims,)
    return None not in dims and sorted(d % rank - first_dim for d in dims) == [*range(rank - 2)]


def _match_arithmetic(
    node: Node, source: Node, name: str, arguments: dict[str, Any]
) -> Step | None:
    if len(node.args) > 2 or arguments.get("alpha", 1) != 1 or arguments.get("rounding_mode"):
        return None
    first, other = arguments["input"], arguments["other"]
    if other is source and name in ("add", "mul"):
        first, other = other, first
    if first is not source:
        return None
    if isinstance(get_value(other), torch.SymFloat) and name in ("mul", "div"):
        # Under dynamic=True every float attribute is symbolic, and most such scales are 1.
        other = 1 if get_constant(get_value(other) == 1) else other
    if isinstance(get_value(other), Tensor):
        return Step(node, Stage(name, (other,))) if name in ("add", "mul") else None
    if not isinstance(other, int | float) or (name == "div" and other == 0):
        return None
    if name in ("add", "sub"):
        return Step(node, stages.add(other if name == "add" else -other))
    factor = other if name == "mul" else 1 / other
    return Step(node) if factor == 1 else Step(node, stages.mul(factor))


def _match_norm(node: Node, name: str, arguments: dict[str, Any]) -> Step | None:
    vectors: Any = [arguments.get(key) for key in ("running_mean", "running_var", "weight", "bias")]
    channels, eps = get_value(node).shape[1], get_constant(arguments["eps"])
    if not all(is_vector(vector, channels) for vector in filter(None, vectors)):
        return None
    if any(get_value(statistic).requires_grad for statistic in filter(None, vectors[:2])):
        return None  # No rule gives running statistics a gradient.
    if name == "group_norm" or arguments.get("use_input_stats"):
        if any(vectors[:2]):
            return None
        options = {"groups": get_constant(arguments.get("num_groups", channels))}
    else:
        training = bool(get_constant(arguments.get("training")))
        if training and is_known_equal(get_value(node).numel(), channels):
            return None  # ``torch.batch_norm`` takes one value for each channel, and we do not.
        momentum = get_constant(arguments["momentum"]) if training else 0.0
        options = {"training": training, "momentum": momentum}
    is_constant = all(map(_is_number, (eps, *options.values())))
    norm = Norm(*vectors)._replace(copies_weight=name == "instance_norm")
    return Step(node, norm=norm._replace(eps=eps, **options)) if is_constant else None


def is_vector(argument: Any, size: int) -> bool:
    return is_supported_tensor(argument) and is_known_equal(get_value(argument).shape, (size,))


def _is_number(argument: Any) -> bool:
    return isinstance(argument, int | float)


def _match_activation(node: Node, name: str, arguments: dict[str, Any]) -> Step | None:
    slope = get_constant(arguments.get("negative_slope", 0.01))
    if name == "gelu" and arguments["approximate"] != "none":
        name = f"gelu_{arguments['approximate']}"
    elif name == "clamp" and get_value(node).requires_grad:
        return None  # Its derivative differs from ReLU's at NaN and, in torch 2.11, at the bounds.
    elif name in ("hardtanh", "clamp"):
        bounds = [arguments[key] for key in arguments if key.startswith(("min", "max"))]
        if any(isinstance(get_value(bound), Tensor) for bound in bounds):
            return None
        name = {(0, 6): "relu6", (0, None): "relu"}.get(get_constant(bounds), "")
    is_known = name in ACTIVATIONS and _is_number(slope)
    return Step(node, stages.activate(name, slope)) if is_known else None
