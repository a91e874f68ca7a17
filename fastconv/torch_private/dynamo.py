"""The private interfaces of Dynamo, of its graphs and of Inductor.

Importing Dynamo takes seconds, so each function does that itself.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib.abc
import importlib.metadata
import importlib.util
import itertools
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from . import FakeTensor, get_dispatch_modes
from .lookup import warn_if_missing
from .patching import ScopedPatch

_REGISTRY = "torch._dynamo.backends.registry"
_EXACT_CAPTURE_CONFIG = {
    "recompile_limit": 256,  # Dynamo's other limit, on all graphs of a function.
    "skip_nnmodule_hook_guards": False,
    "use_numpy_random_stream": True,
}
#: The modules whose functions are bindings of the ATen operators that have their names.
BINDING_MODULES = (
    "torch",
    "torch._C._nn",
    "torch._C._special",
    "torch._C._linalg",
    "torch._C._fft",
)
_serial_numbers = itertools.count()


class CaptureError(RuntimeError):
    """Dynamo could not take a call as one graph."""


def is_plain_fake(value: Any) -> bool:
    """Whether it stands for a strided tensor of no subclass."""
    return type(value) is FakeTensor and value.layout == torch.strided


def get_storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory."""
    has_storage = torch._C._has_storage(tensor)
    return tensor.untyped_storage()._cdata if has_storage else id(tensor)


def is_registered_op(target: Any) -> bool:
    """Whether it is an operator of the dispatcher, which has a schema."""
    return isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


class Schema(NamedTuple):
    """The names of an overload's parameters, in order, and of those that it overwrites."""

    parameters: tuple[str, ...]
    written: tuple[str, ...]
    #: Each parameter that has a default other than None, with that default.
    defaults: tuple[tuple[str, Any], ...] = ()


def get_op_schemas(op: Any) -> list[Schema]:
    """Of one overload, or of all that the dispatcher has for a packet."""
    return [
        Schema(
            tuple(argument.name for argument in arguments),
            tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write),
            tuple((a.name, a.default_value) for a in arguments if a.default_value is not None),
        )
        for arguments in (overload._schema.arguments for overload in _get_overloads(op))
    ]


def get_aten_schemas(name: str) -> list[Schema]:
    """Empty if ATen has no operator of that name."""
    return get_op_schemas(getattr(torch.ops.aten, name, None))


def has_aten_tag(name: str, tag: torch.Tag) -> bool:
    """Whether ATen has an operator of that name with `tag`."""
    overloads = _get_overloads(getattr(torch.ops.aten, name, None)) if name else []
    return any(tag in overload.tags for overload in overloads)


def _get_overloads(op: Any) -> list[Any]:
    if isinstance(op, torch._ops.OpOverloadPacket):
        # A packet also holds TorchScript's operators on lists and numbers.
        overloads = (getattr(op, name) for name in op.overloads())
        return [each for each in overloads if torch._C._dispatch_has_kernel(each.name())]
    return [op] if isinstance(op, torch._ops.OpOverload) else []


def is_erased(node: Node) -> bool:
    return node._erased


def get_module_path(node: Node) -> str:
    """From the source of the innermost module, such as ``L['self']._modules['blocks'].0``."""
    stack = node.meta.get("nn_module_stack") or {"": ("", None)}
    source = re.sub(r"\b[LG]\['[^']*'\]|\b_modules\b|getattr", "", list(stack.values())[-1][0])
    return ".".join(re.findall(r"\w+", source))


def get_module_id(node: Node) -> int | None:
    """The ``id`` of the innermost module that Dynamo had inlined when it made `node`."""
    key = next(reversed(node.meta.get("nn_module_stack") or {"": None})).partition("@")[0]
    return int(key) if key.isdigit() else None


def is_module_state(input: Node) -> bool:
    """Whether the node is a placeholder for a module's parameter or buffer."""
    if input.op != "placeholder":
        return False
    is_parameter = isinstance(input.meta.get("example_value"), torch.nn.Parameter)
    return is_parameter or bool(re.search("_(parameters|buffers)_", str(input.target)))


def specialize_number(number: Any) -> Any:
    """A symbolic number's present value, under a guard. None if it depends on tensors' data."""
    if number.node.hint is None:
        return None
    number_classes = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return number_classes[type(number)](number)


def is_statically_true(condition: Any) -> bool:
    """Whether it holds for all sizes that the graph takes. It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def get_size_hint(size: Any) -> int:
    """A size's present value, without a guard."""
    return size if isinstance(size, int) else int(size.node.hint or 1)


def get_size_expression(size: Any) -> Any:
    """A symbolic size as a SymPy expression, or an int as it is."""
    return size if isinstance(size, int) else size.node.expr


def get_break_reason(module: GraphModule) -> str | None:
    """Why and where Dynamo ended this graph, unless the function ended there."""
    reason: Any = getattr(module, "compile_subgraph_reason", None)
    is_break = reason and reason.graph_break and not reason.reason.startswith("DDPOptimizer")
    return format_break(reason) if is_break else None


def format_break(reason: Any) -> str:
    locations = [f" ({frame.filename}:{frame.lineno})" for frame in reason.user_stack[-1:]]
    cause = re.sub(r"^generic_jump .*", "Data-dependent branching", reason.reason)
    return "".join([cause.partition("\n")[0], *locations])


def compile_with_inductor(
    module: GraphModule,
    inputs: list[Any],
    mode: str | None,
    options: dict[str, Any] | None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compile as ``torch.compile`` does by default. torch 2.11 has no `name`."""
    name_option = {} if name is None else {"name": name}
    return torch._TorchCompileInductorWrapper(mode, options, None, **name_option)(module, inputs)


def find_overwritten_inputs(graph: Graph) -> list[Node]:
    """The inputs that the graph of forward and backward overwrites.

    It writes some itself. For those that need a gradient, it returns the new value.
    """
    results = graph.output_node().meta.get("desc") or ()
    returned = [result.mutated_input for result in results if hasattr(result, "mutated_input")]
    return [
        input
        for input in graph.find_nodes(op="placeholder")
        if input.meta.get("desc") in returned
        or any(is_input_write_back(u, input) for u in input.users)
    ]


def is_input_write_back(node: Node, input: Node) -> bool:
    """Whether it is how AOTAutograd's graph overwrites that input."""
    return node.target is torch.ops.aten.copy_.default and node.args[0] is input


def trace_for_inductor(function: Callable[..., Any], fakes: list[Any]) -> Graph | None:
    """`function` in the operators that Inductor lowers. None if it has constants or mutates."""
    from torch._inductor.pattern_matcher import fwd_only

    with fakes[0].fake_mode:
        inputs = [fake.detach() for fake in fakes]  # Equal objects would become one input.
        graph = fwd_only(function, inputs, run_functional_passes=False).graph
    schemas = [getattr(node.target, "_schema", None) for node in graph.nodes]
    if graph.find_nodes(op="get_attr") or any(schema and schema.is_mutable for schema in schemas):
        return None
    graph.eliminate_dead_code()
    return graph


def make_functional_update(
    arguments: dict[str, Any], name: str, bases: list[Any], slices: list[tuple[Any, ...]]
) -> tuple[Any, dict[str, Any]]:
    """The target and the keywords of a node that runs a mutating op on copies of `bases`.

    The op's parameter `name` is a list of `slices`: (index into `bases`, dim, start, stop). The
    node's one positional argument is the op. It returns the op's results and then the new bases.
    """
    kwargs = arguments | {f"_{name}_length": len(slices), "_all_bases": bases}
    for index, bounds in enumerate(slices):
        fields = ("base_index", "slice_dim", "slice_start", "slice_end")
        kwargs |= {f"_{name}_{index}_{f}": bound for f, bound in zip(fields, bounds, strict=True)}
    return torch.ops.higher_order.auto_functionalized_v2, kwargs


def find_updated_tensors(node: Node, op: Any, name: str) -> list[Node] | None:
    """The list parameter `name` of a functional update by `op`, unless it holds a view."""
    if node.target is not torch.ops.higher_order.auto_functionalized_v2 or node.args != (op,):
        return None
    kwargs: Any = node.kwargs
    keys = [f"_{name}_{index}_base_index" for index in range(kwargs[f"_{name}_length"])]
    if {key for key in kwargs if key.startswith(f"_{name}_")} != {*keys, f"_{name}_length"}:
        return None
    return [kwargs["_all_bases"][kwargs[key]] for key in keys]


def reset_cuda_graphs() -> None:
    """What ``torch.compiler.reset`` does for Inductor."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def register_backend_entry_point(name: str, reference: str) -> None:
    """Make a backend known as its entry point would, which a checkout does not have."""
    entry_point = importlib.metadata.EntryPoint(name, reference, "torch_dynamo_backends")

    def register(registry: Any) -> None:
        registry._BACKENDS.setdefault(name, entry_point)

    call_after_import(_REGISTRY, register)


def call_after_import(module_name: str, function: Callable[[Any], None]) -> None:
    """Call `function` with that module, now or once something else has imported it."""
    function = warn_if_missing(f"extend {module_name}")(function)
    if module_name in sys.modules:
        function(sys.modules[module_name])
    else:
        sys.meta_path.insert(0, _AfterImport(module_name, function))


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls a function with a module once something else has imported that."""

    def __init__(self, name: str, function: Callable[[Any], None]) -> None:
        self.name, self.function = name, function

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            if module.__name__ == name:
                self.function(module)

        spec.loader.exec_module = exec_module
        return spec


def unwrap_compiled(model: torch.nn.Module) -> torch.nn.Module:
    """The module that ``torch.compile`` wrapped, or else `model`."""
    return vars(model)["_modules"].get("_orig_mod", model)


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether it came from ``torch.compile``, or its ``compile`` method was called."""
    return unwrap_compiled(module) is not module or module._compiled_call_impl is not None


def unwrap_backend(callback: Any) -> Any:
    """The backend as ``torch.compile`` passed it on, without Dynamo's wrappers around it."""
    while inner := getattr(callback, "_torchdynamo_orig_backend", None):
        callback = inner
    return callback


def copy_function_code(function: Any, name: str) -> Callable[..., Any]:
    """A copy that shares neither Dynamo's graphs nor its record of changing sizes."""
    code = function.__code__.replace(co_name=f"{name}_{next(_serial_numbers)}")
    return types.FunctionType(code, function.__globals__, name, None, function.__closure__)


def skip_dynamo_frame(function: Any, recursive: bool = False) -> None:
    """Dynamo traces it as part of a caller, but never starts a graph at it."""
    with warn_if_missing("exclude its own frames from torch.compile"):
        set_frame_action(function.__code__, "SKIP", "SKIP" if recursive else "DEFAULT")


def set_frame_action(code: types.CodeType, action: str, recursive_action: str) -> None:
    """Set what Dynamo does with a frame of `code` and with its callees: "DEFAULT" or "SKIP"."""
    frames: Any = torch._C._dynamo.eval_frame
    actions = (getattr(frames._FrameAction, name) for name in (action, recursive_action))
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(*actions))


def disable_dynamo() -> contextlib.AbstractContextManager[object]:
    """Compiled functions run as they are written, and Dynamo remembers nothing of that."""
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")


def transform_before_backend(transform: Callable[[GraphModule], Any]) -> None:
    """Change the graph that Dynamo is tracing now, once it is complete."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output: Any = InstructionTranslator.current_tx().output
    backend = output.compiler_fn
    if getattr(backend, "transform", None) is transform:
        return

    def compile_transformed(module: GraphModule, inputs: Any, **options: Any) -> Any:
        transform(module)
        return backend(module, inputs, **options)

    functools.update_wrapper(compile_transformed, backend)
    vars(compile_transformed)["transform"] = transform
    output.compiler_fn = compile_transformed


def is_jit_or_fx_tracing() -> bool:
    """Whether a tracer is running under which ``torch.compile`` raises."""
    return torch._C._is_tracing() or torch.fx._symbolic_trace.is_fx_symbolic_tracing()


@contextlib.contextmanager
def patch_dynamo_for_exact_capture() -> Iterator[None]:
    """Dynamo captures all that it can, and changes no result.

    By default it gives up after a function's eighth graph and under a dispatch mode, misses hooks
    that are added later, and draws NumPy's random numbers from PyTorch's generator.
    """
    config: Any = torch._dynamo.config
    modes = [vars(mode) for mode in get_dispatch_modes()]
    modes = [mode for mode in modes if "ignore_compile_internals" not in mode]
    for mode in modes:
        mode["ignore_compile_internals"] = lambda: True
    try:
        with config.patch(_EXACT_CAPTURE_CONFIG), _get_deque_patch()(object()):
            yield
    finally:
        for mode in modes:
            del mode["ignore_compile_internals"]


def _get_bounded_class(get_class: Callable[[Any], Any], value: Any) -> Any:
    """Makes Dynamo keep the `maxlen` of a deque that was created outside the graph."""
    from torch._dynamo.variables import ConstantVariable

    config: Any = torch._dynamo.config
    is_our_capture = all(getattr(config, name) == v for name, v in _EXACT_CAPTURE_CONFIG.items())
    if is_our_capture and type(value) is collections.deque and value.maxlen is not None:
        return functools.partial(get_class(value), maxlen=ConstantVariable.create(value.maxlen))
    return get_class(value)


@functools.cache
def _get_deque_patch() -> Callable[[object], contextlib.AbstractContextManager[object]]:
    """From torch 2.16, Dynamo keeps `maxlen` itself."""
    if torch.__version__ >= "2.16":
        return contextlib.nullcontext
    from torch._dynamo.variables.lists import BaseListVariable

    return ScopedPatch(BaseListVariable, "cls_for_instance", _get_bounded_class).hold


def call_inside_export(
    function: Callable[..., Any], transform: Callable[[GraphModule], Any], args: Any, kwargs: Any
) -> Any:
    """Capture a call, and let ``torch.export`` trace the transformed graph, as ``torch.cond`` does.

    Raises:
        CaptureError: It is not one graph. The call has had no effect.
    """
    from torch._dynamo import exc
    from torch._higher_order_ops.utils import setup_compilation_env

    with setup_compilation_env() as eager:

        def backend(module: GraphModule, inputs: Any) -> Any:
            transform(module)
            return eager(module, inputs)

        try:
            return torch.compile(function, backend=backend, fullgraph=True)(*args, **kwargs)
        except (exc.Unsupported, exc.UserError) as error:
            raise CaptureError(str(error).partition("\n")[0]) from error
