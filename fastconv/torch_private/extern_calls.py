"""Inductor's hook for writing the call of a custom op into its Python wrapper."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from . import dynamo

#: For each checked result of an op: its index, shape and strides.
ResultLayouts = tuple[tuple[int, tuple[int, ...], tuple[int, ...]], ...]


class BufferLayout(NamedTuple):
    """Symbolic sizes have their example values, or -1 if they depend on tensor data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    is_static: bool

    @property
    def has_example(self) -> bool:
        return -1 not in (*self.shape, *self.strides, self.offset)


class ExternCall:
    """One call that Inductor is about to write. `args` has its buffers in place of tensors."""

    def __init__(self, node: Any) -> None:
        from torch._inductor import config
        from torch._inductor.virtualized import V

        self._node, self._graph = node, V.graph
        self._wrapper = V.graph.wrapper_code
        self._module: Any = self._wrapper
        while parent := getattr(self._module, "parent_wrapper", None):
            self._module = parent
        self.op, self.result_name = node.op_overload, node.get_name()
        args, kwargs = node.unflatten_args(node.inputs, node.constant_args)
        self.args = (*args, *(kwargs[a.name] for a in self.op._schema.arguments[len(args) :]))
        self.is_max_autotune = bool(config.max_autotune)

    @functools.cached_property
    def index(self) -> int:
        """The number of the module's earlier calls that have read this property."""
        self._module.fastconv_call_count = getattr(self._module, "fastconv_call_count", 0) + 1
        return self._module.fastconv_call_count - 1

    def get_layout(self, buffer: Any) -> BufferLayout:
        import sympy

        layout, examples = buffer.get_layout(), self._graph.sizevars.shape_env.backed_var_to_val
        sizes = [sympy.sympify(size) for size in (*layout.size, *layout.stride, layout.offset)]
        values = (sympy.sympify(size.xreplace(examples)) for size in sizes)
        *numbers, offset = (int(value) if value.is_number else -1 for value in values)
        rank, is_static = len(layout.size), all(size.is_number for size in sizes)
        shape, strides = tuple(numbers[:rank]), tuple(numbers[rank:])
        return BufferLayout(shape, strides, offset, layout.dtype, layout.device, is_static)

    def take_result_checks(self) -> ResultLayouts:
        """Stop Inductor from checking the items of the op's result, which the caller must do."""
        checks = []
        for output in self._node.outputs:
            if len(getattr(output, "indices", ())) == 1:
                output.skip_size_stride_alignment_checks = True
                checks.append((output.indices[0][1], *self.get_layout(output)[:2]))
        return tuple(checks)

    def format_buffer(self, buffer: Any) -> str:
        return buffer.codegen_reference()

    def format_op_call(self) -> str:
        arguments = [*self._node.codegen_args(), *self._node.codegen_kwargs()]
        return f"{self._node.python_kernel_name}({', '.join(arguments)})"

    def write_header(self, text: str) -> None:
        """Add code that runs when the module is loaded."""
        self._module.header.splice(text)

    def write_footer(self, text: str) -> None:
        """Add code that runs when the module is loaded, after all of the header."""
        self._module.suffix.splice(text)

    def write_line(self, line: str) -> None:
        self._wrapper.writeline(line)

    def write_default(self) -> None:
        """Write the call as Inductor would."""
        from torch._inductor.codegen.wrapper import ExternKernelAllocLine

        self._wrapper.writeline(ExternKernelAllocLine(self._wrapper, self._node))


def register_writer(ops: Iterable[Any], write: Callable[[ExternCall], None]) -> None:
    """Have Inductor call `write` for each call of `ops`. It does not import Inductor."""

    def write_node(node: Any, _: Any) -> None:
        from torch._inductor import config

        if config.fx_wrapper:  # It builds a graph, and takes no lines of text.
            ExternCall(node).write_default()
        else:
            write(ExternCall(node))

    def register(registry: Any) -> None:
        for op in ops:
            codegen = registry.CustomCodegen(python=write_node)
            registry.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = codegen

    dynamo.call_after_import("torch._inductor.codegen.custom_extern_kernel_codegen", register)
