"""5-D tensors as the kernels take them: (n, c, d * h, w), with the frames stacked along h.

Only a convolution's taps need to tell frames apart. Copies, stages and reductions run as in 2-D.
A tensor whose frames are not stacked in memory, such as a crop along h, goes through a dense copy
in the workspace: see `restride`.
"""

from __future__ import annotations

from ..problem import Buffer, Shape, Stages, TensorLayout, get_dense_layout
from ..stages import infer_shape


def is_stacked(layout: TensorLayout) -> bool:
    if len(layout.shape) != 5 or 1 in layout.shape[2:4]:
        return True
    return layout.strides[2] == layout.shape[3] * layout.strides[3]


def get_copy_layout(layout: TensorLayout) -> TensorLayout:
    """The layout of the copy of a tensor that is not stacked."""
    return get_dense_layout(layout.shape, channels_last=layout.strides[1] <= 1)


def stack_frames(layout: TensorLayout) -> TensorLayout:
    """The 4-D view of a 5-D layout, or of its copy."""
    if len(layout.shape) != 5:
        return layout
    if not is_stacked(layout):
        layout = get_copy_layout(layout)
    (n, c, d, h, w), (by_n, by_c, by_d, by_h, by_w) = layout.shape, layout.strides
    strides = by_n, by_c, by_h if h > 1 else by_d, by_w
    return TensorLayout((n, c, d * h, w), strides, layout.alignment)


def expand_operands(stages: Stages, shape: Shape) -> Stages:
    """`stages`, on a value of `shape`, with no operand that is broadcast along only d or h.

    A stage with a window, whose operands are pooled and not broadcast, gets its `frame_height`.
    """
    if len(shape) != 5:
        return stages
    expanded = []
    for stage in stages:
        if stage.window:
            expanded.append(stage._replace(frame_height=shape[3]))
        else:
            operands = tuple(buffer and _expand(buffer, shape) for buffer in stage.operands)
            expanded.append(stage._replace(operands=operands))
        shape = infer_shape(stage, shape)
    return tuple(expanded)


def _expand(buffer: Buffer, shape: Shape) -> Buffer:
    layout = buffer.layout
    if len(layout.shape) != 5 or layout.shape[2:4].count(1) != 1:
        return buffer
    (n, c, d, h, w), strides = layout.shape, layout.canonicalize().strides
    expanded = n, c, shape[2] if d == 1 else d, shape[3] if h == 1 else h, w
    return buffer._replace(layout=TensorLayout(expanded, strides, layout.alignment))
