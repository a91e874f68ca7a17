"""Allocates a plan's results and workspace, and launches its kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
import triton
from torch import Tensor

from .. import torch_private
from ..planning.plan import KernelLaunch, Plan
from . import context, kernels, packed, target
from .launcher import Launcher, has_launch_hooks, make_triton_launcher

_knobs = triton.knobs.runtime


class Runner:
    """A plan, ready to run on one device.

    The plan itself is many times larger than its packed launches, and few calls need it. So it is
    dropped, and `replan` makes it again.
    """

    __slots__ = (
        "_allocate",
        "_allocations",
        "_device",
        "_launch",
        "_launch_with_hooks",
        "_names",
        "_needs_device_guard",
        "_plan",
        "_replan",
        "_stream",
        "passes",
        "results",
    )

    def __init__(
        self,
        plan: Plan,
        inputs: Sequence[str],
        device: torch.device,
        replan: Callable[[], Plan],
        get_upcoming_launches: Callable[[], Iterable[KernelLaunch]] = tuple,
    ) -> None:
        """The kernels of `get_upcoming_launches()` compile in one batch with those of `plan`."""
        self._plan: Plan | None = plan
        self._replan, self._device = replan, device
        self.passes = tuple([pass_ for _, pass_ in plan.passes])
        #: The names of the results' buffers.
        self.results = tuple([result.name for result in plan.results])
        sizes = [(r.layout.shape, r.layout.strides, r.dtype) for r in plan.results]
        names = (*inputs, *self.results)
        if plan.workspace_bytes:
            sizes.append(((plan.workspace_bytes,), (1,), torch.uint8))
            names += ("workspace",)
        self._allocations, self._names = tuple(sizes), names
        self._allocate = torch_private.get_allocator(device_type := device.type)
        self._needs_device_guard = device_type == "cuda" and _has_multiple_gpus()
        self._stream: Callable[[], int] = int
        self._launch_with_hooks: Launcher | None = None
        self._launch: Launcher
        if device_type == "cpu" and context.current.cpu_backend == "interpreter":
            from .interpreter import make_launcher  # Slow to import.

            self._launch = self._launch_with_hooks = make_launcher(plan.launches, names)
        else:
            with target.use_device(device):
                self._bind(plan, get_upcoming_launches)

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            self._plan = self._replan()
        return self._plan

    def __call__(self, addresses: list[int]) -> list[Tensor]:
        """The results, in order, from the inputs at `addresses`. The workspace may follow them."""
        if self._needs_device_guard and torch_private.get_current_gpu() != self._device.index:
            with target.use_device(self._device):
                return self(addresses)
        allocate, tensors = self._allocate, []
        for sizes in self._allocations:
            tensors.append(tensor := allocate(*sizes))
            addresses.append(tensor.data_ptr())
        for observe in context.current.observers:
            observe(self.plan, tensors)
        if not has_launch_hooks():
            self._launch(self._stream(), addresses)
            return tensors
        if self._launch_with_hooks is None:
            calls = kernels.load_calls(self.plan.launches)
            self._launch_with_hooks = make_triton_launcher(calls, self._names, self._device)
        self._launch_with_hooks(self._stream(), addresses)
        return tensors

    def _bind(
        self, plan: Plan, get_upcoming_launches: Callable[[], Iterable[KernelLaunch]]
    ) -> None:
        if _knobs.interpret:
            raise RuntimeError(
                "With TRITON_INTERPRET=1, fastconv runs CPU tensors only, "
                f"but got one on {self._device}"
            )
        driver = triton.runtime.driver.active
        self._stream = _make_stream_getter(driver, driver.get_current_device())
        if hasattr(driver, "make_recording_launcher"):  # The driver of `testing.dry_run`.
            self._launch = self._launch_with_hooks = driver.make_recording_launcher(
                plan, self._names, get_upcoming_launches
            )
            return
        calls = kernels.load_calls(plan.launches, get_upcoming_launches)
        if all(map(packed.can_pack, calls)):
            self._launch, self._plan = packed.PackedLauncher(calls, self._names).launch_all, None
        else:
            self._launch = self._launch_with_hooks = make_triton_launcher(
                calls, self._names, self._device
            )


@functools.cache
def _has_multiple_gpus() -> bool:
    return torch.cuda.device_count() > 1


@functools.lru_cache(maxsize=64)
def _make_stream_getter(driver: triton.backends.DriverBase, device: int) -> Callable[[], int]:
    return functools.partial(driver.get_current_stream, device)
