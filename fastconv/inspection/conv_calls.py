"""Listing a model's convolution calls by running a copy on the meta device."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import torch_private
from ..conversion.copying import copy_model
from ..fusion import FusedConv2d, suspend_fusion
from ..ops import arguments, conv_ops
from ..ops.fused_ops import ConvForwardOp
from ..ops.plain_programs import make_forward_program
from ..ops.tracing import CallTracer
from ..problem import ConvParams
from ..torch_private import dynamo
from .meta_inputs import to_meta_tensor

LAYERS = (torch_private.ConvNd, FusedConv2d)
_aten = torch.ops.aten
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
#: PyTorch's errors for `numpy()` and `tolist()`, which do not go through the dispatcher.
_NO_VALUES = re.compile("convert meta device|unallocated storage|out of meta tensor")
_NEEDS_VALUES = "needs its tensors' values"


class ConvCall(NamedTuple):
    """One convolution. Its tensors are on the meta device."""

    #: The innermost module that was running.
    path: str
    #: The shape of the layer's input, before the layer's own padding.
    layer_input_shape: tuple[int, ...]
    input: Tensor
    #: As the model holds it: 3-D in a 1-D convolution.
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    output: Tensor
    params: ConvParams
    #: Whether it was dispatched to fastconv's op.
    uses_fastconv: bool


def find_calls(
    model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[ConvCall], str]:
    """The calls for meta arguments, and why tracing stopped early (empty if it finished).

    Tracing stops at a data-dependent operation, such as a detector's box selection.
    """
    copy, tracer = copy_model(model, to_meta_tensor), _LayerTracer()
    for path, module in copy.named_modules():
        if isinstance(module, torch_private.NormBase):
            module.training = False  # Training mode rejects one value per channel.
        if isinstance(module, torch.jit.ScriptModule):
            raise ValueError(f"summary cannot enter {path or 'the model'}: it is TorchScript")
        module.register_forward_pre_hook(functools.partial(tracer.enter_module, path))
        module.register_forward_hook(tracer.exit_module, always_call=True)
    try:
        with torch.device("meta"), tracer, suspend_fusion(), dynamo.disable_dynamo():
            copy(*args, **kwargs)
    except Exception as error:
        if _NO_VALUES.search(str(error)):
            tracer.stop_recording(_NEEDS_VALUES)
        elif re.search(r"\b[Mm]eta\b", str(error)):
            tracer.stop_recording(f"fails on meta tensors ({str(error).splitlines()[0]})")
        if not tracer.stop_reason:
            raise
        if not tracer.conv_calls:
            message = f"summary does no arithmetic, but this model {tracer.stop_reason}"
            raise ValueError(message) from error
    return tracer.conv_calls, tracer.stop_reason


class _LayerTracer(CallTracer):
    """Also lists PyTorch's convolutions, and names the module that makes each call."""

    def __init__(self) -> None:
        super().__init__()
        self.conv_calls: list[ConvCall] = []
        #: Why tracing diverged from a run with data. A model that catches the error may take a
        #: different branch than it would with data, so later calls are not recorded.
        self.stop_reason = ""
        self._module_stack: list[tuple[str, Tensor | None]] = [("", None)]

    def enter_module(self, path: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        layer_input = args[0] if isinstance(module, LAYERS) and args else None
        self._module_stack.append((path, layer_input if isinstance(layer_input, Tensor) else None))

    def exit_module(self, *_: Any) -> None:
        self._module_stack.pop()

    def stop_recording(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason

    def run_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.namespace == "aten" and op.__name__.startswith("conv"):
            with self:  # In inference mode, the composite conv ops arrive undecomposed.
                output = op.decompose(*args, **kwargs)
            if output is not NotImplemented:
                return output
        uses_fastconv = op is torch.ops.fastconv.conv2d.default
        convolves = uses_fastconv or op is _aten.convolution.default
        if convolves or any(t.is_meta for t in torch_private.find_tensors((args, kwargs))):
            # The model may read tensors that it does not own, or move its own to a real device.
            args, kwargs = torch_private.map_tensors(_move_to_meta, (args, kwargs))
            if kwargs.get("device") is not None:
                kwargs["device"] = torch.device("meta")
        if convolves:
            return self._run_convolution(args, uses_fastconv)
        try:
            return op(*args, **kwargs)
        except Exception as error:
            if _READS_VALUES.intersection(op.tags) and re.search("[Mm]eta|nonzero", str(error)):
                self.stop_recording(_NEEDS_VALUES)
            raise

    def _run_convolution(self, args: Any, uses_fastconv: bool) -> Tensor:
        input, weight, bias = args[:3]
        if uses_fastconv:
            residual, params = args[3], conv_ops.unflatten_conv_params(args[5:])
        else:
            stride, padding, dilation, transposed, output_padding, groups = args[3:]
            geometry = stride, padding, dilation, groups, output_padding if transposed else None
            residual, params = None, arguments.parse_conv_params(weight, *geometry)
        # PyTorch's own meta kernel skips checks, and may choose another layout.
        program = make_forward_program(params, bias is not None, residual is not None)
        (output,) = ConvForwardOp.run_fake(program, (input, weight, bias, residual))
        path, layer_input = self._module_stack[-1]
        shape = tuple((input if layer_input is None else layer_input).shape)
        call = ConvCall(path, shape, input, weight, bias, residual, output, params, uses_fastconv)
        if not self.stop_reason:
            self.conv_calls.append(call)
        return output


def _move_to_meta(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta or tensor.ndim == 0 else to_meta_tensor(tensor)
