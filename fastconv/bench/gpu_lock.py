"""Giving a GPU to one of several processes at a time, while the others compile."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from ..runtime import parallel
from ..torch_private import compile_hooks
from ..tuning import timing
from ..tuning.cases import override_attributes


class GpuLock:
    """A lock between processes. All threads share it, since autograd has a thread of its own."""

    def __init__(self, path: Path) -> None:
        self._file_lock = FileLock(path, thread_local=False)

    def acquire(self) -> None:
        """Wait for the lock, unless this process holds it."""
        if not self._file_lock.is_locked:
            self._file_lock.acquire(poll_interval=0.01)

    def release(self) -> None:
        if self._file_lock.is_locked:
            try:
                timing.cuda.synchronize()  # Queued kernels would run into the next holder's timing.
                timing.release_memory()
            finally:
                self._file_lock.release()

    @contextlib.contextmanager
    def release_while_compiling(self) -> Iterator[None]:
        """Release the lock before torch.compile or fastconv compiles, and acquire it afterwards.

        Inductor's timings hold it too. ``torch.compiler.reset`` would remove these hooks.
        """
        benchmarker = compile_hooks.get_inductor_benchmarker()
        with (
            compile_hooks.wrap_compiles(self._suspend_lock),
            override_attributes(
                benchmarker, benchmark_gpu=self._hold_lock()(benchmarker.benchmark_gpu)
            ),
            override_attributes(parallel, compile_all=self._suspend_lock()(parallel.compile_all)),
        ):
            yield

    @contextlib.contextmanager
    def _suspend_lock(self) -> Iterator[None]:
        self.release()
        try:
            yield
        finally:
            self.acquire()

    @contextlib.contextmanager
    def _hold_lock(self) -> Iterator[None]:
        was_held = self._file_lock.is_locked
        self.acquire()
        try:
            yield
        finally:
            if not was_held:
                self.release()
