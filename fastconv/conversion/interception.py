"""Routing PyTorch's own functions to our kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..functional import CONV_FUNCTIONS, CONV_TRANSPOSE_FUNCTIONS, run_conv, run_conv_transpose
from ..ops import aten
from ..ops.arguments import Size, check_options, parse_conv_params
from ..ops.routing import select_route

#: The functions that `enabled` routes: plain and then transposed, each by rank.
TORCH_FUNCTIONS = tuple(
    getattr(F, function.__name__)
    for function in (*CONV_FUNCTIONS.values(), *CONV_TRANSPOSE_FUNCTIONS.values())
)


class enabled(TorchFunctionMode, contextlib.ContextDecorator):
    """``with fastconv.enabled():`` runs this thread's calls of PyTorch's convolution functions
    on our kernels. It is a decorator too. `algorithm` is as for `fastconv.conv2d`.
    """

    def __init__(self, *, algorithm: str = "auto") -> None:
        super().__init__()
        check_options(algorithm)
        self.algorithm = algorithm

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        for rank in (2, 1, 3):
            if func is TORCH_FUNCTIONS[rank - 1]:
                return self._run_convolution(rank, *args, **kwargs)
            if func is TORCH_FUNCTIONS[rank + 2]:
                return run_conv_transpose(rank, *args, **kwargs, algorithm=self.algorithm)
        return func(*args, **kwargs)

    def _run_convolution(
        self,
        rank: int,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
    ) -> Tensor:
        # A checkpoint may recompute with PyTorch's function, which must then save the tensors
        # that we saved. For the odd pixel of "same", PyTorch saves a padded copy of the input.
        if isinstance(padding, str) and select_route(input, weight, bias, None) != "torch":
            params = parse_conv_params(weight, stride, padding, dilation, groups, rank=rank)
            input, padding = aten.apply_asymmetric_padding(input, params), params.padding
        geometry = (stride, padding, dilation, groups)
        return run_conv(rank, input, weight, bias, *geometry, algorithm=self.algorithm)
