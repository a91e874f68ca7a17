"""Writing one of our calls into Inductor's module.

The module's source describes every call, so a graph that is loaded from Inductor's disk cache
knows them too. For a call with static shapes it reads::

    fastconv_site_0 = CallSite(op, TracedCall(...), result_layouts)
    ...
    buf0 = fastconv_site_0.run(arg0_1, arg1_1)
    if buf0 is None: buf0 = fastconv_site_0.check(torch.ops.fastconv.fused.default(...))
"""

from __future__ import annotations

from ..ops.op_calls import to_program
from ..problem import VECTOR_BYTES
from ..runtime.tensor_meta import TensorMeta
from ..stages.program import to_text
from ..torch_private.extern_calls import ExternCall

_IMPORTS = """\
from fastconv.inductor.graph_calls import CallSite, GraphCalls
from fastconv.ops.tracing import TracedCall
from fastconv.runtime.tensor_meta import TensorMeta
from fastconv.stages.program import from_text
fastconv_calls = []
"""


def write_call(call: ExternCall) -> None:
    program, buffers = to_program(call.op, call.args)  # type: ignore[misc]
    layouts = [None if buffer is None else call.get_layout(buffer) for buffer in buffers]
    present = [layout for layout in layouts if layout is not None]
    if not all(layout.has_example for layout in present):
        call.write_default()
        return
    metas = tuple(
        each and TensorMeta(each.shape, each.strides, each.offset % VECTOR_BYTES, each.dtype)
        for each in layouts
    )
    if call.index == 0:
        call.write_header(_IMPORTS)
        call.write_footer(f"fastconv_graph = GraphCalls(fastconv_calls, {call.is_max_autotune})")
    description = f"from_text({to_text(program)!r}), {metas!r}, torch.{present[0].device!r}"
    call.write_header(f"fastconv_calls.append(TracedCall({description}))")
    if not all(layout.is_static for layout in present):
        call.write_default()
        return
    site, result = f"fastconv_site_{call.index}", call.result_name
    arguments = f"torch.ops.{call.op}, fastconv_calls[-1], {call.take_result_checks()!r}"
    call.write_header(f"{site} = CallSite({arguments})")
    tensors = ", ".join("None" if each is None else call.format_buffer(each) for each in buffers)
    call.write_line(f"{result} = {site}.run({tensors})")
    call.write_line(f"if {result} is None: {result} = {site}.check({call.format_op_call()})")
