"""Every use of torch's private interfaces, so that a new release breaks one file at most."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from .lookup import import_private

suggest_memory_format = import_private("torch._prims_common:suggest_memory_format")
FakeTensor = import_private("torch._subclasses.fake_tensor:FakeTensor")
FakeTensorMode = import_private("torch._subclasses.fake_tensor:FakeTensorMode")
FunctionalTensor = import_private("torch._subclasses.functional_tensor:FunctionalTensor")
TorchDispatchMode: Any = import_private("torch.utils._python_dispatch:TorchDispatchMode")


def suggests_channels_last(tensor: torch.Tensor) -> bool:
    """PyTorch's own test, by stride order."""
    if not torch.jit.is_tracing():
        return suggest_memory_format(tensor) != torch.contiguous_format
    # TorchScript's tracer would turn sizes into tensors.
    state, set_state = torch._C._get_tracing_state(), vars(torch._C)["_set_tracing_state"]
    set_state(None)
    try:
        return suggests_channels_last(tensor)
    finally:
        set_state(state)


def get_conv_fp32_precision() -> str:
    """``torch.backends.cudnn.conv.fp32_precision``, without its slow attribute lookup."""
    return torch._C._get_fp32_precision_getter("cuda", "conv")


#: The tensor classes that PyTorch's tracers put in place of real tensors.
TRACER_TENSORS = (FakeTensor, FunctionalTensor)

# Bound directly, since they run on every call.
is_any_autocast_enabled = import_private("torch._C:_is_any_autocast_enabled")
is_cudnn_enabled = import_private("torch._C:_get_cudnn_enabled")
foreach_copy = import_private("torch:_foreach_copy_")
#: PReLU with a weight that broadcasts.
prelu_kernel = import_private("torch:ops.aten._prelu_kernel")
count_dispatch_modes = import_private("torch._C:_len_torch_dispatch_stack")
get_dispatch_modes = import_private("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
assert_size_stride = import_private("torch._C:_dynamo.guards.assert_size_stride")
_has_storage = import_private("torch._C:_has_storage")
_jit_tracing = import_private("torch._C:_is_tracing")
_included = import_private("torch._C:_dispatch_tls_is_dispatch_key_included")
_PRE_DISPATCH = import_private("torch._C:DispatchKey.PreDispatch")


def get_current_gpu() -> int:
    """``torch.cuda.current_device()``, once CUDA is initialised."""
    return torch._C._cuda_getDevice()


def get_allocator(device_type: str) -> Callable[[Any, Any, torch.dtype], torch.Tensor]:
    """Inductor's ``empty_strided(shape, strides, dtype)`` for the current device, on plain tuples.

    It skips the dispatcher, and so the filling of new memory in deterministic mode.
    """
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device_type}")


def mark_constant_result[Function: Callable[..., Any]](function: Function) -> Function:
    """``torch.compiler.assume_constant_result``, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_dispatch_mode_active() -> bool:
    """Whether a dispatch mode or a tracer expects to see every operation."""
    return count_dispatch_modes() > 0 or _jit_tracing() or _included(_PRE_DISPATCH)


def is_exporting_to_onnx() -> bool:
    """``torch.onnx.is_in_onnx_export()``, which Dynamo would take to be False."""
    if torch.jit.is_tracing():
        return torch.onnx.is_in_onnx_export()
    if not torch.compiler.is_exporting():
        return False
    flags = sys.modules.get("torch.onnx._internal.exporter._flags")
    return flags is not None and flags._is_onnx_exporting


def is_transform_active() -> bool:
    """Whether the call is inside a ``torch.func`` transform or forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_dispatcher(tensor: torch.Tensor) -> bool:
    """Whether its values are not simply what its memory holds, so that only the dispatcher knows.

    Autograd makes lazily negated views, zeros without memory, and batches of gradients.
    """
    return tensor.is_neg() or tensor._is_zerotensor() or not _has_storage(tensor)


def exclude_autocast() -> Any:
    """A context in which the dispatcher skips autocast, unseen by tracers."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
    return torch._C._ExcludeDispatchKeyGuard(keys.add(torch._C.DispatchKey.AutocastCUDA))


def get_raw_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` without the Python wrapper, which only ``torch.func`` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def break_graph(reason: str) -> None:
    """Make Dynamo, which must be tracing the caller, run it eagerly."""
    torch._dynamo.graph_break(msg=reason)


#: The base of every convolution layer, of any rank.
ConvNd: Any = torch.nn.Conv2d.__base__
#: The base of batch norm and instance norm.
NormBase: Any = next(
    c for c in torch.nn.BatchNorm2d.__mro__ if issubclass(torch.nn.InstanceNorm2d, c)
)
#: The method in which a layer that is not transposed calls PyTorch's convolution.
CONV_FORWARD = "_conv_forward"
#: The method that runs a module's hooks and its `forward`, and what `Module.compile` makes of it.
CALL, COMPILED_CALL = "_call_impl", "_compiled_call_impl"
#: The methods that a call of a convolution layer or of a norm may run.
CALLED_METHODS = (CALL, "forward", CONV_FORWARD, "_output_padding", "_check_input_dim")
#: The method with which `nn.DataParallel` copies a module.
REPLICATE = "_replicate_for_data_parallel"


def get_explicit_padding(layer: Any) -> list[int]:
    """A convolution layer's padding, as ``F.pad`` takes it."""
    return layer._reversed_padding_repeated_twice


def get_output_padding(layer: Any, input: torch.Tensor, size: list[int] | None, rank: int) -> Any:
    """The output padding with which a transposed layer gives an output of that size."""
    geometry = (layer.stride, layer.padding, layer.kernel_size, rank, layer.dilation)
    return layer._output_padding(input, size, *geometry)


def runs_only_forward(module: torch.nn.Module) -> bool:
    """Whether calling `module` does no more than run the `forward` of its class."""
    return not (
        "forward" in module.__dict__
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch.nn.modules.module._has_any_global_hook()
        or type(module)._call_impl is not torch.nn.Module._call_impl
    )


def get_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """The hooks that calling `module` runs, its own and those of all modules."""
    kinds = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
    tables = [vars(module).get(f"_{kind}", {}) for kind in kinds]
    tables += [getattr(torch.nn.modules.module, f"_global_{kind}") for kind in kinds]
    return [hook for table in tables for hook in table.values()]


#: An assertion that FX records as a node.
traced_assert = import_private("torch:_assert")


def clear_tracer_class(module: Any, package: str) -> bool:
    """If a class in `package` traced a GraphModule, keep that out of its pickles, and say so."""
    holders = (module, module.graph)
    if not any(getattr(h._tracer_cls, "__module__", "").startswith(package) for h in holders):
        return False
    for holder in holders:
        holder._tracer_cls = None
    return True


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """`value`, with `function` applied to the tensors in it, however they are nested."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, value)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """`value`, with `function` applied to all in it that PyTorch does not know as a container."""
    return torch.utils._pytree.tree_map(function, value)


def find_tensors(value: Any) -> list[torch.Tensor]:
    """The tensors in `value`, however they are nested."""
    return [v for v in torch.utils._pytree.tree_leaves(value) if isinstance(v, torch.Tensor)]


def make_fake_executor() -> Callable[[Any, Any, Any], Any]:
    """A function that calls an operator on fakes of real tensors, to learn its results' layouts."""
    mode = FakeTensorMode()

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        # The mode's own conversion rebuilds views and autograd state, and is several times slower.
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return FakeTensor(mode, meta, tensor.device)

    def execute(op: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_tensors(fake, (args, kwargs))
        with mode:
            return op(*args, **kwargs)

    return execute


def decompose(op: Any, args: Any, kwargs: Any) -> Any:
    """Call `op` as simpler operators. Returns ``NotImplemented`` if it has no decomposition."""
    decomposition = torch._decomp.decomposition_table.get(op, op.decompose)
    return decomposition(*args, **kwargs)


def is_free_op(op: Any) -> bool:
    """Whether it only allocates, makes a view, reads one number, or marks a profile."""
    name = op.overloadpacket.__name__
    return (
        op.is_view
        or op.namespace == "profiler"
        or "empty" in name
        or name in ("_unsafe_view", "set_")
        or not {torch.Tag.inplace_view, torch.Tag.data_dependent_output}.isdisjoint(op.tags)
    )


def count_bytes(value: Any) -> int:
    """The bytes of the distinct elements of the tensors in `value`, however they are nested."""

    def count_elements(tensor: torch.Tensor) -> int:
        if tensor.layout != torch.strided:
            return tensor.numel()
        sizes = zip(tensor.shape, tensor.stride(), strict=True)
        return math.prod(size if stride else min(size, 1) for size, stride in sizes)

    return sum(count_elements(tensor) * tensor.itemsize for tensor in find_tensors(value))


def find_auto_functionalized_kernel(op: Any) -> Callable[..., Any] | None:
    """If `op` wraps a mutating op in a functional graph, the function that copies and calls it."""
    if op.namespace == "higher_order" and op.name().startswith("auto_functionalized"):
        return op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd]
    return None


def call_cpu_kernel(op: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator's own CPU code, so that a dispatch mode sees only the calls inside it."""
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def override_cpu_autocast(
    to_float32: Iterable[str], unchanged: Iterable[str]
) -> contextlib.AbstractContextManager[object]:
    """Have the CPU's autocast run these ATen operators in float32, or in their input's dtype."""

    def call_in_float32(op: Any, *args: Any, **kwargs: Any) -> Any:
        with exclude_autocast():
            return op(*map_tensors(torch.Tensor.float, args), **kwargs)

    # PyTorch warns that the operators in `unchanged` have a kernel already.
    with contextlib.ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for name in unchanged:
            library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
        for name in to_float32:
            op = getattr(torch.ops.aten, name).default
            library.impl(op, functools.partial(call_in_float32, op), "AutocastCPU")
        return stack.pop_all()


class InductorSchedule(NamedTuple):
    #: After Inductor's graph passes. Each node has a fake value in ``meta["val"]``.
    graph: torch.fx.Graph
    #: The nodes that Inductor calls as operators, in order.
    calls: list[torch.fx.Node]
    #: For each kernel that it would generate: whether it reduces, and the bytes that it moves.
    kernels: list[tuple[bool, int]]


@contextlib.contextmanager
def skip_inductor_codegen(
    make_stub: Callable[[InductorSchedule], Callable[[list[Any]], Any]], multiprocessors: int
) -> Iterator[None]:
    """Inductor fuses CPU graphs by its rules for Triton kernels, and then builds nothing.

    `make_stub` makes the function that runs in place of each graph. Long reductions are split for
    a device with that many `multiprocessors`, and not for the host's core count.
    """
    from unittest import mock

    from torch._inductor.graph import GraphLowering
    from torch._inductor.runtime.hints import DeviceProperties

    host = DeviceProperties.create(torch.device("cpu"))
    target = host._replace(multi_processor_count=multiprocessors)

    def schedule(lowering: Any) -> Any:
        lowering.init_wrapper_code()
        lowering._update_scheduler()
        nodes = lowering.scheduler.nodes
        calls = dict.fromkeys(node.node.fx_node for node in nodes if node.is_extern())
        sizes = [(n, n.get_read_write_buffers_sizes()) for n in nodes if not n.is_extern()]
        kernels = [(node.is_reduction(), int(size)) for node, size in sizes if size]
        result = InductorSchedule(lowering.orig_gm.graph, list(calls), kernels)
        return types.SimpleNamespace(call=make_stub(result))

    with (
        patch_inductor_config(cpu_backend="triton", compile_threads=1),
        patch_inductor_config(fx_graph_cache=False, fx_graph_remote_cache=False),
        torch._functorch.config.patch(
            enable_autograd_cache=False, enable_remote_autograd_cache=False
        ),
        mock.patch.object(GraphLowering, "compile_to_module", schedule),
        mock.patch.object(DeviceProperties, "create", lambda _: target),
    ):
        yield


def patch_inductor_config(**options: object) -> contextlib.AbstractContextManager[object]:
    """Some options, such as ``freezing``, work only if they are set before Dynamo traces."""
    from torch._inductor import config

    return config.patch(options)
