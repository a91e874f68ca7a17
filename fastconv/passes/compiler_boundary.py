"""Leaves a pointwise pass to Inductor, where a call of ours would cut one of its kernels in two.

Inductor cannot fuse across our ops. A pass of ours whose result only Inductor's kernels read, or
whose source only it needs from them, therefore costs a store and a load that plain Inductor avoids.
On the joint graph such a pass is replaced by its reference in ATen operators. Convolutions stay.
"""

from __future__ import annotations

import logging
import math
from typing import Any

import torch
from torch import Tag
from torch.fx import Graph, Node

from .. import stages
from ..ops import fused
from ..ops.layouts import get_memory_format
from ..problem import Stage
from ..torch_private import dynamo
from . import aliasing, editing, joint_graph, operators, windows
from .fused_calls import FusedCall, apply_until_stable, insert_pointwise_call
from .join import is_self_contained
from .operators import get_op_name, get_value, is_known_equal

_log = logging.getLogger("fastconv")
#: The operators that Inductor fuses with their neighbours, besides those tagged as pointwise.
_FUSIBLE = frozenset(
    "_to_copy convert_element_type dropout dropout1d dropout2d dropout3d native_dropout "  # noqa: SIM905
    "native_dropout_backward sum mean var var_mean amax amin norm layer_norm softmax log_softmax "
    "flip roll pad constant_pad_nd interpolate _unsafe_index index index_select rev".split()
)
#: The operators of a report that stay on our kernels, or that have no pass.
_OWN_KERNELS = frozenset({*windows.MAX_POOLS, "pixel_shuffle", "mean", "adaptive_avg_pool2d"})


def leave_passes_to_inductor(graph: Graph) -> None:
    """For the joint graph, once its calls are joined."""
    apply_until_stable(graph, _split_at_boundary)
    apply_until_stable(graph, _decompose_at_boundary)
    apply_until_stable(graph, _request_channels_last)


def _request_channels_last(call: FusedCall) -> bool:
    """Have Inductor store a dense layer's source in the layout to which the layer would pack it."""
    source, value = call.source, get_value(call.source)
    if call.program.kind not in ("forward", "backward") or call.program.params.groups > 1:
        return False
    if value.ndim < 4 or any(is_known_equal(n, 1) for n in (value.shape[1], value.stride(1))):
        return False
    is_1x1 = is_known_equal(math.prod(get_value(call.inputs[1]).shape[2:]), 1)
    readers = list(source.users)
    if is_1x1 or not joint_graph.is_generated(source) or aliasing.is_view(source):
        return False
    if not all(map(FusedCall.from_node, readers)):
        return False
    memory_format = get_memory_format(value.ndim, True)
    copy = editing.insert_call(
        source, torch.ops.aten.clone.default, source, memory_format=memory_format
    )
    source.append(copy)
    for reader in readers:
        reader.replace_input_with(source, copy)
        joint_graph.record_input_values(reader)
    return True


def _is_fusible(name: str) -> bool:
    # A clone changes the layout, and a kernel that transposes cannot also reduce.
    return name in _FUSIBLE or (name != "clone" and dynamo.has_aten_tag(name, Tag.pointwise))


def _feeds_only_inductor(value: Node | None) -> bool:
    readers = aliasing.find_element_readers(value) if value else ()
    # In the joint graph, the passes insert ATen operators too.
    is_ours = any(operators.is_inserted(n) and not operators.is_joint(n) for n in readers)
    is_fusible = (_is_fusible(get_op_name(n)) or is_inductor_concat(n) for n in readers)
    return bool(readers) and not is_ours and all(is_fusible)


def is_inductor_concat(node: Node) -> bool:
    """Whether it concatenates pointwise passes, and Inductor can compute them for its readers."""
    if get_op_name(node) != "cat":
        return False
    producers = filter(None, map(FusedCall.from_result, node.all_input_nodes))
    is_pointwise = all(p.is_pointwise and _can_decompose(p.program.epilogue) for p in producers)
    return is_pointwise and _feeds_only_inductor(node)


def _is_fed_only_by_inductor(call: FusedCall) -> bool:
    """Whether Inductor stores the call's source for this call alone.

    With a second reader, as in a norm's backward, Inductor would store a value in fp32 instead.
    """
    source = call.source
    is_private = len(source.users) == 1 and call.reads_as_source_only(source)
    return is_private and _is_fusible(get_op_name(source))


def _can_decompose(chain: tuple[Stage, ...]) -> bool:
    """Inductor would add gradients of windows with atomics, and store max-pooling's indices."""

    def is_supported(stage: Stage) -> bool:
        spec = stages.get_spec(stage)
        is_written = spec.writes_operands and any(stage.operands)
        return (spec.is_gather or not stage.window) and not (is_written or spec.uses_mma)

    return bool(chain) and all(map(is_supported, chain))


def _split_at_boundary(call: FusedCall) -> bool:
    """Take the stages next to Inductor's kernels out of a convolution, as a pointwise call."""
    program = call.program
    if call.is_pointwise:
        return False
    if _can_decompose(program.prologue) and _is_fed_only_by_inductor(call):
        first = insert_pointwise_call(call.node, call.source, *program.prologue, stages.store())
        call.update(first.results[0], prologue=())
        return True
    # The value before the last stages is stored anyway, as an activation's argument is.
    stores = [index for index, stage in enumerate(program.epilogue) if stage.kind == "store"]
    if len(stores) < 2 or program.epilogue[stores[-2]] != stages.store():
        return False
    tail = program.epilogue[stores[-2] + 1 :]
    if not (_feeds_only_inductor(call.final_value) and is_self_contained(tail[:-1])):
        return False
    value: Any = call.final_value
    index = call.results.index(value)
    if (stored := call.results[index - 1]) is None:
        return False
    editing.replace_nodes([value], *insert_pointwise_call(value, stored, *tail).results)
    results = call.results[:index] + call.results[index + 1 :]
    call.update(results=results, epilogue=program.epilogue[: stores[-2] + 1])
    return True


def _decompose_at_boundary(call: FusedCall) -> bool:
    is_at_boundary = _is_fed_only_by_inductor(call) or _feeds_only_inductor(call.final_value)
    is_supported = call.is_pointwise and _can_decompose(call.program.epilogue)
    return is_at_boundary and is_supported and _decompose(call)


def _decompose(call: FusedCall) -> bool:
    node, graph = call.node, call.node.graph
    program, tensors, _ = call.program.extract_operands(*call.inputs)
    traced = dynamo.trace_for_inductor(
        lambda *values: fused.run_reference(program, values), [n.meta["val"] for n in tensors]
    )
    if traced is None:
        return False
    phase = {key: node.meta[key] for key in joint_graph.PARTITION_KEYS if key in node.meta}
    copies = dict(zip(traced.find_nodes(op="placeholder"), tensors, strict=True))
    with graph.inserting_before(node):
        outputs: Any = graph.graph_copy(traced, copies)
    for original, copy in copies.items():
        if original.op != "placeholder":
            copy.meta |= phase
    for result, output in zip(call.results, outputs, strict=True):
        if result is not None:
            result.replace_all_uses_with(output)
    call.erase()
    _log.debug("left to Inductor: %s", " + ".join(stage.kind for stage in program.epilogue))
    return True


def report_boundaries(graph: Graph) -> None:
    """In Dynamo's graph, name the calls whose last pass the backend will leave to Inductor."""
    for node in graph.nodes:
        call = FusedCall.from_node(node)
        entry, value = node.meta.get("report"), call.final_value if call else node
        if not (entry and entry.fused and value and get_value(value) is not None):
            continue
        # A convolution has a pass of its own only for a norm in training.
        has_norm = not call and any(name.endswith("norm") for name in entry.operators)
        has_convolution = any(name.startswith("conv") for name in entry.operators)
        if (has_convolution and not has_norm) or entry.operators[-1] in _OWN_KERNELS:
            continue
        if _feeds_only_inductor(value):
            note = "the backend leaves its last pass to Inductor, which fuses it with that"
            reader = min(aliasing.find_element_readers(value))
            reason = entry.reason or f"followed by {get_op_name(reader)}"
            node.meta["report"] = entry._replace(reason=f"{reason}; {note}")
