"""The programs that stand for a call of ``F.conv2d`` and its relatives, and for its backward.

Their stages are part of stored tuning keys.
"""

from __future__ import annotations

from collections.abc import Sequence

from .. import stages
from ..problem import ConvParams, Stage, strip_activation
from ..stages.program import Program


def make_forward_program(
    params: ConvParams,
    has_bias: bool,
    has_residual: bool,
    has_preactivation: bool = False,
    channels_last: bool | None = None,
) -> Program:
    """Its tensors are (input, weight, bias, residual, preactivation), with None for an absent one.

    `preactivation` has the output's layout, and receives the value before the activation.
    """
    optional_stages = (
        has_bias and stages.add_vector(2),
        has_residual and stages.add_vector(3),
        has_preactivation and stages.store(into=4),
        params.activation and stages.activate(params.activation, params.negative_slope),
    )
    epilogue = tuple(stage for stage in optional_stages if isinstance(stage, Stage))
    return Program("forward", (), epilogue, params, is_plain=True, channels_last=channels_last)


def make_backward_program(
    params: ConvParams,
    needs: tuple[bool, ...],
    has_relu_output: bool,
    channels_last: bool | None = None,
) -> Program:
    """Its tensors are (input, weight, grad, relu_output), of which the last may be None.

    With `relu_output`, `grad` is the gradient after that ReLU.
    """
    relu_grad = Stage("keep", (3,)), Stage("activation_grad", activation="relu")
    prologue, params = relu_grad if has_relu_output else (), strip_activation(params)
    return Program(
        "backward", prologue, (), params, needs, is_plain=True, channels_last=channels_last
    )


def is_masked_in_kernels(activation: str | None, needs: Sequence[bool]) -> bool:
    """Whether the kernels apply ReLU's derivative as they load the gradient.

    Not if the residual needs a gradient (``needs[3]``), for which the product must be stored.
    """
    return activation == "relu" and not needs[3]
