"""Launches of the `restride` kernel, for 5-D tensors whose frames are not stacked."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..kernels.restride import restride
from ..problem import Buffer, Stages, TensorLayout
from ..stages import get_spec
from ..tuples import map_leaves
from .builder import WORKSPACE_ALIGNMENT
from .device import DeviceProperties
from .frames import get_copy_layout, is_stacked
from .plan import Const, Descriptor, KernelLaunch, Plan, Pointer, make_simple_launch
from .views import cdiv, round_up

_BLOCK = 1024


def add_restride_copies(
    plan: Plan, device: DeviceProperties, sources: Iterable[Buffer], stages: Stages
) -> Plan:
    """`plan` with a copy before it or after it for each tensor whose frames are not stacked.

    `sources` are the tensors that it reads besides the operands of `stages`.
    """
    buffers = [*sources, *plan.results, *(b for stage in stages for b in stage.operands if b)]
    if not (unstacked := {b.name: b for b in buffers if not is_stacked(b.layout)}):
        return plan
    targets = [b for stage in stages if get_spec(stage).writes_operands for b in stage.operands]
    used = {pointer.buffer for launch in plan.launches for pointer in launch.list_pointers()}
    before: list[KernelLaunch] = []
    after: list[KernelLaunch] = []
    offsets, workspace_bytes = {}, plan.workspace_bytes
    for buffer in (buffer for name, buffer in unstacked.items() if name in used):
        name, layout, dtype = buffer
        offsets[name], dense = workspace_bytes, get_copy_layout(layout)
        touched = min(layout.numel, layout.span)
        original = Pointer(name, dtype, layout.span, layout.alignment, touched=touched)
        copy = Pointer("workspace", dtype, dense.span, offset_bytes=workspace_bytes)
        workspace_bytes += round_up(copy.bytes, WORKSPACE_ALIGNMENT)
        if buffer in (*plan.results, *targets):
            after.append(_make_launch(device, (copy, original), dense, layout))
        else:
            before.append(_make_launch(device, (original, copy), layout, dense))

    def redirect(leaf: Any) -> Any:
        if isinstance(leaf, Descriptor):
            return replace(leaf, pointer=redirect(leaf.pointer))
        if isinstance(leaf, Pointer) and leaf.buffer in offsets:
            offset = offsets[leaf.buffer] + leaf.offset_bytes
            return replace(leaf, buffer="workspace", offset_bytes=offset)
        return leaf

    launches = [k._replace(arguments=map_leaves(redirect, k.arguments)) for k in plan.launches]
    return plan._replace(launches=(*before, *launches, *after), workspace_bytes=workspace_bytes)


def _make_launch(
    device: DeviceProperties,
    pointers: tuple[Pointer, Pointer],
    source: TensorLayout,
    target: TensorLayout,
) -> KernelLaunch:
    dims = sorted(zip(target.strides, source.strides, source.shape, strict=True))
    target_strides, source_strides, sizes = zip(*dims, strict=True)
    arguments = (*pointers, sizes, source_strides, target_strides, Const(_BLOCK))
    programs = cdiv(source.numel, _BLOCK)
    launch = make_simple_launch(device, restride, programs, 4, *arguments, packed=4 * _BLOCK)
    int64_index = max(source.span, target.span) + _BLOCK >= 2**31
    return launch._replace(int64_index=int64_index)
