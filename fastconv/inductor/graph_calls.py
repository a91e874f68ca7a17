"""What Inductor's generated modules construct when they are loaded, and call when they run."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import conv_ops, fused
from ..ops.tracing import TracedCall
from ..problem import VECTOR_BYTES, uses_tf32
from ..runtime import cache, context
from ..runtime.runner import Runner
from ..torch_private import assert_size_stride, count_dispatch_modes
from ..torch_private.extern_calls import ResultLayouts


class GraphCalls:
    """The calls of one compiled graph, forward or backward. Its first launch compiles for all."""

    def __init__(self, calls: Sequence[TracedCall], autotune: bool) -> None:
        """`autotune` is whether the graph was compiled in one of the max-autotune modes."""
        self.calls = calls
        if autotune:
            from ..tuning.autotune import autotune_calls  # Slow to import.

            autotune_calls(calls)
        cache.expect_calls(calls)


class _ResolvedCall(NamedTuple):
    """What a `CallSite` resolved, and the state under which that is valid."""

    context: context.Context | None = None
    #: The TF32 setting, or None if the dtype is not float32.
    tf32: bool | None = None
    #: None if the op must run the call, for example because tuning chose PyTorch's kernel.
    runner: Runner | None = None
    #: From ``[*results, None]`` to the op's return value.
    select_results: Any = None


class CallSite:
    """A call with static shapes. After its first run it skips the dispatcher and the plan cache.

    Inductor fixes the shapes, strides, dtypes and device of the call's tensors, so only their
    addresses are read.
    """

    __slots__ = ("_binding", "_op", "_program", "_result_layouts")

    def __init__(self, op: Any, call: TracedCall, result_layouts: ResultLayouts) -> None:
        self._op, self._program, self._result_layouts = op, call.program, result_layouts
        self._binding = _ResolvedCall()

    def run(self, *tensors: Any) -> Any:
        """The op's return value, or None if the caller must call the op, and then `check`."""
        bound_context, tf32, runner, select_results = self._binding
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if math.gcd(VECTOR_BYTES, *addresses) < VECTOR_BYTES or count_dispatch_modes():
            return None
        if bound_context is not context.current or not (
            tf32 is None or tf32 == uses_tf32(torch.float32)
        ):
            self._binding = self._bind(tensors)
            return None
        if runner is None:
            return None
        results: list[Any] = runner(addresses)
        results.append(None)
        return select_results(results)

    def check(self, results: Any) -> Any:
        """Raise unless the op's `results` have the layouts that the graph was compiled for."""
        for index, shape, strides in self._result_layouts:
            assert_size_stride(results[index], shape, strides, str(self._op))
        return results

    def _bind(self, tensors: Sequence[Tensor]) -> _ResolvedCall:
        current, dtype, program = context.current, tensors[0].dtype, self._program
        binding = _ResolvedCall(current, uses_tf32(dtype) if dtype is torch.float32 else None)
        if current.chooser or not tensors[0].numel():
            return binding
        entry, _ = cache.find_entry(fused.FUSED_OPS[program.kind], program, tensors)
        runner = entry.get_runner() if entry.runs_kernels else None
        if runner is None or len(runner.passes) != len(entry.passes):
            return binding
        return binding._replace(runner=runner, select_results=self._make_selector(entry, runner))

    def _make_selector(self, entry: Any, runner: Runner) -> Callable[[list[Any]], Any]:
        count = len(runner.results)
        if self._op is conv_ops.COMPILED_FORWARD:
            return operator.itemgetter(0)
        if self._op is conv_ops.COMPILED_BACKWARD:
            return entry.select_gradients
        if self._op is torch.ops.fastconv.fused_.default:  # Nothing reads its padding results.
            padding = [-1] * (fused.MUTATING_OP_RESULT_COUNT - count)
            return operator.itemgetter(*range(count), *padding)
        return operator.itemgetter(slice(count))
