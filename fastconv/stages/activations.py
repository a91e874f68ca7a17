"""Each activation as PyTorch computes it. `kernels.common.activations` has the kernel code."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_aten = torch.ops.aten


class ActivationSpec(NamedTuple):
    #: (input, slope) -> output.
    forward: Callable[[Tensor, float], Tensor]
    #: (output's gradient, input, slope) -> input's gradient. It is differentiable itself.
    backward: Callable[[Tensor, Tensor, float], Tensor]
    #: The same from the output in place of the input, where that is enough.
    backward_from_output: Callable[[Tensor, Tensor, float], Tensor] | None = None


def _make_piecewise_linear(
    forward: Callable[[Tensor, float], Tensor], backward: Callable[[Tensor, Tensor, float], Tensor]
) -> ActivationSpec:
    """Its output lies on the same piece as its input."""
    return ActivationSpec(forward, backward, backward)


def _silu_backward(grad: Tensor, x: Tensor, _: float) -> Tensor:
    if not torch.is_grad_enabled():
        return _aten.silu_backward(grad, x)
    sigmoid = x.sigmoid()  # The fused kernel has no derivative of its own.
    return grad * sigmoid * (1 + x * (1 - sigmoid))


def _mish_backward(grad: Tensor, x: Tensor, _: float) -> Tensor:
    gate = F.softplus(x, threshold=40).tanh()
    return grad * (gate + x * x.sigmoid() * (1 - gate * gate))


ACTIVATIONS = {
    "relu": _make_piecewise_linear(
        lambda x, _: F.relu(x), lambda g, x, _: _aten.threshold_backward(g, x, 0)
    ),
    "relu6": _make_piecewise_linear(
        lambda x, _: F.relu6(x), lambda g, x, _: _aten.hardtanh_backward(g, x, 0, 6)
    ),
    "leaky_relu": _make_piecewise_linear(
        F.leaky_relu, lambda g, x, slope: _aten.leaky_relu_backward(g, x, slope, False)
    ),
    "silu": ActivationSpec(lambda x, _: F.silu(x), _silu_backward),
    "gelu": ActivationSpec(lambda x, _: F.gelu(x), lambda g, x, _: _aten.gelu_backward(g, x)),
    "hardswish": ActivationSpec(
        lambda x, _: F.hardswish(x), lambda g, x, _: _aten.hardswish_backward(g, x)
    ),
    "sigmoid": ActivationSpec(
        lambda x, _: x.sigmoid(),
        lambda g, x, _: _aten.sigmoid_backward(g, x.sigmoid()),
        lambda g, y, _: _aten.sigmoid_backward(g, y),
    ),
    "hardsigmoid": ActivationSpec(
        lambda x, _: F.hardsigmoid(x), lambda g, x, _: torch.where(x.abs() < 3, g / 6, 0)
    ),
    "tanh": ActivationSpec(
        lambda x, _: x.tanh(),
        lambda g, x, _: _aten.tanh_backward(g, x.tanh()),
        lambda g, y, _: _aten.tanh_backward(g, y),
    ),
    "gelu_tanh": ActivationSpec(
        lambda x, _: F.gelu(x, approximate="tanh"),
        lambda g, x, _: _aten.gelu_backward(g, x, approximate="tanh"),
    ),
    "mish": ActivationSpec(lambda x, _: F.mish(x), _mish_backward),
}


def needs_preactivation(name: str | None, slope: float) -> bool:
    """Whether backward needs the value before the activation, the output not being enough."""
    return name is not None and (ACTIVATIONS[name].backward_from_output is None or slope < 0)


def accepts_output_in_backward(name: str, slope: float) -> bool:
    """Whether `ActivationSpec.backward`, which the kernels have, also works from the output."""
    return ACTIVATIONS[name].backward_from_output is ACTIVATIONS[name].backward and slope >= 0
