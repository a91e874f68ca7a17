"""Counting a step's bytes, launches and memory kept for backward, with no GPU.

The model runs on CPU memory that is allocated and never touched, so nothing is computed. Our
operators are planned, and count as their launches. Inductor's kernels are scheduled and not built.
Every other operator counts as `operator_traffic` says. A count is not a timing.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from .. import testing, torch_private
from ..ops.tracing import CallTracer
from ..planning.device import DEVICES, DeviceProperties
from ..torch_private import InductorSchedule, find_tensors, map_tensors
from ..tuning.cases import override_attributes
from . import operator_traffic, zoo
from .kernel_checks import is_exposed
from .steps import ModelStep, Run

#: Operators that the CPU's autocast runs in float32, and CUDA's in their input's dtype.
_FLOAT32_ON_CPU_ONLY = (
    *(f"{kind}_pool3d" for kind in ("max", "avg", "adaptive_avg")),
    *(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)),
)


@dataclasses.dataclass
class TrafficCount:
    bytes_moved: int = 0
    launches: int = 0
    #: The size of the operator's outputs that are still alive when the backward pass starts.
    bytes_kept: int = 0
    #: Of `bytes_moved`, those of launches that `is_exposed`. It takes compiled kernels to tell.
    bytes_exposed: int = 0


def sum_counts(counts: Iterable[TrafficCount]) -> TrafficCount:
    return TrafficCount(*map(sum, zip(*map(dataclasses.astuple, counts), strict=True)))


def count_run(capability: int, run: Run, compile: bool = False) -> dict[str, TrafficCount]:
    """By operator, the most bytes first."""
    model, input = zoo.create_model(run.model), run.make_empty_input(torch.device("cpu"))
    return count_step(capability, run, model, input, compile)


def count_step(
    capability: int, run: Run, model: torch.nn.Module, input: Tensor, compile: bool = False
) -> dict[str, TrafficCount]:
    """As `count_run`, for any model. `run` says how to run it."""
    with simulate_step(capability, run, model, input, compile) as (step, counter):
        step()  # The first step also makes the optimizer's state.
        counter.reset()
        step(before_backward=counter.count_kept)
    return dict(sorted(counter.counts.items(), key=lambda item: -item[1].bytes_moved))


@contextlib.contextmanager
def simulate_step(
    capability: int, run: Run, model: torch.nn.Module, input: Tensor, compile: bool = False
) -> Iterator[tuple[ModelStep, _TrafficCounter]]:
    """Gives a step that, inside the block, plans our launches and computes nothing."""
    device = DEVICES[capability]
    with (
        contextlib.ExitStack() as stack,
        run.activate(),
        testing.dry_run(capability, compile=compile) as launches,
        # As on a GPU: no graph rewrites for oneDNN, and CUDA's autocast.
        override_attributes(torch.backends.mkldnn, enabled=False),
        torch_private.override_cpu_autocast(("layer_norm", "group_norm"), _FLOAT32_ON_CPU_ONLY),
    ):
        stack.callback(torch.compiler.reset)  # Drop the stub graphs, so no later call runs them.
        step, counter = ModelStep(run, model, input), _TrafficCounter(launches, device)
        make_stub = counter.make_graph_stub
        with torch_private.skip_inductor_codegen(make_stub, device.multiprocessors), counter:
            yield step, counter


class _TrafficCounter(CallTracer):
    """Counts each operator, and returns unwritten tensors in place of its results."""

    def __init__(self, launches: list[Any], device: DeviceProperties) -> None:
        super().__init__()
        self._launches, self._device = launches, device
        self._on_fakes = torch_private.make_fake_executor()
        self.reset()

    def reset(self) -> None:
        self.counts: dict[str, TrafficCount] = collections.defaultdict(TrafficCount)
        #: The row of each live allocation, and the row that was counted last.
        self._producers: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._last_row = ""

    def count_kept(self) -> None:
        gc.collect()
        for storage, row in self._producers.items():
            self.counts[row].bytes_kept += storage.nbytes()

    def run_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.namespace == "fastconv":
            result = self._run_fastconv_op(op, args, kwargs)
        elif torch_private.is_free_op(op):
            return op(*args, **kwargs)
        else:
            result = self._simulate_torch_op(op, args, kwargs)
        input_storages = {tensor.untyped_storage() for tensor in find_tensors((args, kwargs))}
        for tensor in find_tensors(result):
            if tensor.untyped_storage() not in input_storages:
                self._producers.setdefault(tensor.untyped_storage(), self._last_row)
        return result

    def _add(self, row: str, bytes_moved: int, launches: int = 1) -> None:
        self.counts[row].bytes_moved += bytes_moved
        self.counts[row].launches += launches
        self._last_row = row

    def _run_fastconv_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        with self:  # Whatever it leaves to PyTorch counts too.
            result = torch_private.call_cpu_kernel(op, args, kwargs)
        # The results go to the last row, which is then that of the largest launch.
        for launch in sorted(self._launches, key=lambda launch: launch.bytes_moved):
            self._add(f"{op.name()} {launch.name}", launch.bytes_moved)
            if is_exposed(launch, self._device):
                self.counts[self._last_row].bytes_exposed += launch.bytes_moved
        self._launches.clear()
        return result

    def _simulate_torch_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        if (name := op.overloadpacket.__name__).endswith("_"):  # in place
            result = None if op.name().startswith("aten::_foreach") else args[0]
        else:
            result = map_tensors(_allocate_like, self._on_fakes(op, args, kwargs))
        self._add(name, *operator_traffic.estimate_traffic(op, args, kwargs, result))
        return result

    def make_graph_stub(self, schedule: InductorSchedule) -> Callable[[list[Any]], Any]:
        return functools.partial(self._run_graph, schedule)

    def _run_graph(self, schedule: InductorSchedule, inputs: list[Any]) -> Any:
        """Count a compiled graph. Its outputs share memory as they would after a real run."""
        for reduces, size in schedule.kernels:
            self._add("inductor reduction" if reduces else "inductor pointwise", size)
        producers = {}
        for node in schedule.calls:
            args, kwargs = map_tensors(_allocate_like, _get_fake_values((node.args, node.kwargs)))
            if node.target is torch.ops.aten.convolution.default:
                args = *args[:2], None, *args[3:]  # On a GPU, the next kernel adds the bias.
            node.target(*args, **kwargs)  # type: ignore[operator]
            for result in find_tensors(_get_fake_values(node)):
                producers[result.untyped_storage()] = self._last_row

        placeholders = _get_fake_values(list(schedule.graph.find_nodes(op="placeholder")))
        memory = {
            fake.untyped_storage(): real.untyped_storage()
            for fake, real in zip(placeholders, inputs, strict=True)
            if isinstance(fake, Tensor)
        }
        inputs.clear()  # As compiled code does, so that the backward pass frees its inputs.

        def allocate_output(fake: Tensor) -> Tensor:
            if (key := fake.untyped_storage()) not in memory:
                memory[key] = torch.UntypedStorage(key.nbytes())
                self._producers[memory[key]] = producers.get(key, "inductor pointwise")
            layout = fake.storage_offset(), fake.shape, fake.stride()
            return torch.empty(0, dtype=fake.dtype).set_(memory[key], *layout)  # type: ignore[call-overload]

        outputs = _get_fake_values(schedule.graph.output_node().args[0])
        return list(map_tensors(allocate_output, outputs))


def _get_fake_values(nodes: Any) -> Any:
    return fx.map_arg(nodes, lambda node: node.meta.get("val"))


def _allocate_like(fake: Tensor) -> Tensor:
    memory = torch.empty(fake.untyped_storage().nbytes() // fake.itemsize, dtype=fake.dtype)
    return memory.as_strided(fake.shape, fake.stride(), fake.storage_offset()).detach()
