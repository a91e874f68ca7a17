"""One frozen, hashable description of a convolution."""

from __future__ import annotations

import functools
import math
import operator
import os
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from . import torch_private

Pair = tuple[int, int]
Shape = tuple[int, ...]
#: What a configuration is chosen for. "backward" is both gradients together, and "statistics" the
#: tensor from which a batch norm after a 1x1 layer takes its statistics.
Pass = Literal["forward", "input_grad", "weight_grad", "backward", "statistics"]
PASSES: tuple[Pass, ...] = ("forward", "input_grad", "weight_grad")

#: The widest access to memory, in bytes. Alignment beyond it changes nothing.
VECTOR_BYTES = 16


class ConvParams(NamedTuple):
    """The arguments of a convolution other than its tensors. Tuples have one item for each axis."""

    stride: Shape = (1, 1)
    padding: Shape = (0, 0)
    dilation: Shape = (1, 1)
    groups: int = 1
    transposed: bool = False
    #: If transposed, ``output_padding``. Otherwise the padding at the end of each axis minus
    #: `padding`: 1 for ``"same"`` with an even filter, and negative for causal padding.
    extra_padding: Shape = (0, 0)
    algorithm: str = "auto"
    activation: str | None = None
    negative_slope: float = 0.01


#: The name in pickles of 0.1.0.
Settings = ConvParams


def make_default_params(spatial_rank: int) -> ConvParams:
    """With a stride and a dilation of 1, and no padding."""
    ones, zeros = (1,) * spatial_rank, (0,) * spatial_rank
    return ConvParams(ones, zeros, ones, extra_padding=zeros)


def strip_activation(params: ConvParams) -> ConvParams:
    if params.activation is None:
        return params
    return params._replace(activation=None, negative_slope=ConvParams().negative_slope)


class TensorLayout(NamedTuple):
    """The shape, strides and alignment of a tensor."""

    shape: Shape
    strides: Shape
    #: The largest power of two, up to `VECTOR_BYTES`, that divides its address.
    alignment: int = VECTOR_BYTES

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> TensorLayout:
        """Describe a real, fake or meta tensor."""
        has_storage = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
        address = (
            tensor.data_ptr() if has_storage else tensor.storage_offset() * tensor.element_size()
        )
        return cls(tuple(tensor.shape), tensor.stride(), math.gcd(address, VECTOR_BYTES))

    @classmethod
    def make_dense(cls, shape: Sequence[int], order: Sequence[int]) -> TensorLayout:
        """The dense layout whose strides decrease along the dimensions in `order`."""
        strides, step = [0] * len(shape), 1
        for dim in reversed(order):
            strides[dim] = step
            step *= max(shape[dim], 1)
        return cls(tuple(shape), tuple(strides))

    @functools.lru_cache(maxsize=1024)  # noqa: B019 (`empty_like` is slow on meta tensors.)
    def get_empty_like_layout(self) -> TensorLayout:
        """The layout that ``torch.empty_like`` gives."""
        like = torch.empty_like(torch.empty_strided(self.shape, self.strides, device="meta"))
        return TensorLayout(self.shape, like.stride())

    @functools.lru_cache(maxsize=1024)  # noqa: B019 (PyTorch's test is slow.)
    def suggests_channels_last(self) -> bool:
        meta = torch.empty_strided(self.shape, self.strides, device="meta")
        return torch_private.suggests_channels_last(meta)

    def to_4d(self) -> TensorLayout:
        """A scalar, (c,) or (n, c) as (n, c, 1, 1). Layouts with spatial axes are unchanged."""
        if len(self.shape) >= 4:
            return self
        missing_dims = 2 - len(self.shape)
        shape, strides = (1,) * missing_dims + self.shape, (0,) * missing_dims + self.strides
        return TensorLayout((*shape, 1, 1), (*strides, 0, 0), self.alignment)

    def canonicalize(self) -> TensorLayout:
        """With stride 0 in each dimension of size 1, whose stride is arbitrary."""
        strides = (s * (n > 1) for n, s in zip(self.shape, self.strides, strict=True))
        return self._replace(strides=tuple(strides))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The number of storage elements from the first element to the last, inclusive."""
        return 1 + sum(map(operator.mul, self.shape, self.strides)) - sum(self.strides)


NCHW = (0, 1, 2, 3)
NHWC = (0, 2, 3, 1)


def get_dense_order(rank: int, channels_last: bool) -> tuple[int, ...]:
    """The dimensions by decreasing stride. `channels_last` puts dimension 1 last."""
    dims = tuple(range(rank))
    return dims[:1] + dims[2:] + dims[1:2] if channels_last else dims


@functools.lru_cache(maxsize=1024)
def get_dense_layout(shape: Shape, channels_last: bool) -> TensorLayout:
    """The layout of a new tensor of any rank."""
    return TensorLayout.make_dense(shape, get_dense_order(len(shape), channels_last))


def count_pixels(shape: Sequence[int]) -> int:
    """The number of elements in one channel of the whole batch. Sizes may be symbolic."""
    return math.prod([shape[0], *shape[2:]])


class Buffer(NamedTuple):
    """A tensor of a call, by the name that plans know it under."""

    name: str
    layout: TensorLayout
    dtype: torch.dtype


class Stage(NamedTuple):
    """One step of a prologue or an epilogue. `fastconv.stages` has the kinds."""

    kind: str
    #: Tensors in a call, and `Buffer`s in a `Problem`. An absent one is None.
    operands: tuple[Any, ...] = ()
    #: A term, a factor, an epsilon, a slope or a momentum.
    number: float | None = None
    activation: str | None = None
    #: Of a reduction: how many channels of one image it joins. With 0, one channel of all images.
    group_size: int = 0
    #: Of pooling: (size, stride, padding) for each axis.
    window: tuple[tuple[int, int, int], ...] = ()
    #: Of its results, if not the problem's own.
    dtype: torch.dtype | None = None
    #: In a `Problem`, the new tensors that it writes.
    results: tuple[Any, ...] = ()
    #: The program of an expression stage.
    expression: str = ""
    #: Of 3-D pooling in a plan, where frames are stacked: the height of one frame before pooling.
    frame_height: int = 0


Stages = tuple[Stage, ...]


class Problem(NamedTuple):
    """A convolution with the layouts of its tensors, which are 4-D or 5-D.

    Forward and backward each have their own problem.
    """

    #: Its activation is part of the epilogue, and None here.
    params: ConvParams
    dtype: torch.dtype
    tf32: bool
    input: TensorLayout
    weight: TensorLayout
    #: In forward, the layout of the output. In backward, that of the output's gradient.
    output: TensorLayout
    #: The layout of the output and of the input gradient.
    channels_last: bool
    #: Runs on the input or, backward, on the output gradient. Padding is added after it.
    prologue: Stages = ()
    #: Runs on the output or, backward, on the input gradient.
    epilogue: Stages = ()
    #: Of the weight and of its and the bias's gradients, if not `dtype`. The weight is then
    #: rounded to `dtype`.
    weight_dtype: torch.dtype | None = None
    #: Of the weight's and the bias's gradients, if not the weight's dtype.
    weight_grad_dtype: torch.dtype | None = None
    #: Whether the weight's gradient is contiguous. Otherwise it has the weight's strides.
    contiguous_weight_grad: bool = False
    #: Backward: the forward call's prologue, which the weight's gradient repeats on the input.
    input_prologue: Stages = ()

    def get_weight_dtype(self, pass_: Pass) -> torch.dtype:
        """The dtype of the weight that `pass_` reads, or of the gradient that it writes."""
        grad_dtype = self.weight_grad_dtype if pass_ == "weight_grad" else None
        return grad_dtype or self.weight_dtype or self.dtype

    def find_operand_layout(self, name: str) -> TensorLayout | None:
        """The layout of the stage operand of that name."""
        operands = (o for stage in (*self.prologue, *self.epilogue) for o in stage.operands)
        return next((o.layout for o in operands if o and o.name == name), None)

    @property
    def spatial_rank(self) -> int:
        return len(self.input.shape) - 2

    @property
    def flops(self) -> int:
        """The FLOPs of one pass. A multiply-add counts as two."""
        shape = (self.input if self.params.transposed else self.output).shape
        return 2 * count_pixels(shape) * self.weight.numel

    @property
    def min_bytes(self) -> int:
        """Of one pass that moves the input, the weight and the output once."""
        return (self.input.numel + self.weight.numel + self.output.numel) * self.dtype.itemsize

    @property
    def input_grad(self) -> TensorLayout:
        return get_dense_layout(self.input.shape, self.channels_last)

    @property
    def weight_grad(self) -> TensorLayout:
        if self.contiguous_weight_grad:
            return get_dense_layout(self.weight.shape, channels_last=False)
        return self.weight.get_empty_like_layout()


def get_output_shape(input: Sequence[int], weight: Sequence[int], params: ConvParams) -> Shape:
    """The output's shape for a batched input. Sizes may be symbolic."""
    sizes = []
    for axis in range(len(input) - 2):
        size, stride = input[2 + axis], params.stride[axis]
        window = (weight[2 + axis] - 1) * params.dilation[axis] + 1
        border, extra = 2 * params.padding[axis], params.extra_padding[axis]
        if params.transposed:
            sizes.append((size - 1) * stride + window - border + extra)
        else:
            sizes.append((size + border + extra - window) // stride + 1)
    channels = weight[1] * params.groups if params.transposed else weight[0]
    return (input[0], 0 if input[1] == 0 else channels, *sizes)


def is_channels_last(input: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether PyTorch's output and input gradient are channels-last. In 1-D they never are."""
    suggests = torch_private.suggests_channels_last
    return suggests(input) or suggests(weight)


def uses_tf32(dtype: torch.dtype) -> bool:
    """Whether PyTorch's convolution may use TF32 for `dtype` under the current global flags."""
    return (
        dtype is torch.float32
        and torch_private.get_conv_fp32_precision() == "tf32"
        and torch_private.is_cudnn_enabled()
        and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    )
