"""Compiling many kernels at once, with a progress bar if that takes long.

Triton's Python front end holds the GIL, so a large batch compiles in worker processes. They write
to Triton's disk cache, from which this process then reads. A small batch compiles in threads, which
start at once. All threads and workers have ended by the time that `compile_all` returns.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace

import triton

from . import compiler, context
from .specification import Specification, fill_disk_cache

#: Each worker process takes a few hundred MB.
_MAX_JOBS = 32
#: Below this, threads finish before worker processes would.
_MIN_KERNELS_FOR_PROCESSES = 8
#: Seconds of compiling after which the bar shows.
_PROGRESS_DELAY_SECONDS = 2.0
#: Batches less than this far apart, such as a model's layers, share one progress count.
_PROGRESS_RESET_SECONDS = 10.0
_progress_state = SimpleNamespace(kernels=0, seconds=0.0, ended=-_PROGRESS_RESET_SECONDS)


def compile_all(specifications: Iterable[Specification]) -> None:
    """Compile in parallel. Errors are suppressed, since loading a failed kernel raises them."""
    missing = [each for each in dict.fromkeys(specifications) if not compiler.is_compiled(each)]
    if not missing:
        return
    job_count = _count_jobs()
    if job_count > 1 and len(missing) >= _MIN_KERNELS_FOR_PROCESSES:
        _run_in_threads(functools.partial(_compile, cached_only=True), missing, job_count)
        missing = [each for each in missing if not compiler.is_compiled(each)]
    with (
        _show_progress(len(missing)) as advance,
        _start_workers(len(missing), job_count) as compile_one,
    ):
        _run_in_threads(compile_one, missing, job_count, advance)


def _compile(specification: Specification, cached_only: bool = False) -> None:
    kernel = compiler.compile_kernel(specification, cached_only)
    # Triton 3.6 builds a launcher in C for each signature, and keeps it on disk for the load.
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


def _run_in_threads(
    function: Callable[[Specification], None],
    specifications: Sequence[Specification],
    thread_count: int,
    advance: Callable[[int], object] = int,
) -> None:
    """Call `function` on each item, ignoring its errors. `advance` is told how many finished."""
    pool = concurrent.futures.ThreadPoolExecutor(thread_count, "fastconv-compile")
    pending: set[concurrent.futures.Future[None]] = set()
    try:
        # Python starts no threads once the main thread has ended. Loading then compiles.
        with contextlib.suppress(RuntimeError):
            pending.update(pool.submit(function, each) for each in specifications)
        while pending:
            done, pending = concurrent.futures.wait(pending, timeout=0.25)
            advance(len(done))
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _start_workers(kernel_count: int, job_count: int) -> Iterator[Callable[[Specification], None]]:
    """Gives a function that compiles one kernel: in a worker process, if the batch is large."""
    executor = None
    if (
        job_count > 1
        and kernel_count >= _MIN_KERNELS_FOR_PROCESSES
        and not multiprocessing.current_process().daemon  # A daemon may have no children.
        and not triton.knobs.compilation.always_compile
    ):
        with contextlib.suppress(OSError, RuntimeError):  # For example, there is no /dev/shm.
            executor = _make_executor(min(job_count, kernel_count))
    if executor is None:
        yield _compile
        return

    def compile_in_worker(specification: Specification) -> None:
        with contextlib.suppress(Exception):  # If the worker fails, `_compile` does the work.
            executor.submit(fill_disk_cache, specification).result()
        _compile(specification)

    with executor:
        yield compile_in_worker


def _make_executor(process_count: int) -> concurrent.futures.Executor:
    """Its workers are new interpreters: they inherit no CUDA state, and do not run ``__main__``."""
    import loky.backend

    package, package_path = __name__.partition(".")[0], [str(Path(__file__).parents[1])]

    def skip_package_init() -> None:
        """``fastconv/__init__.py`` would import torch. A local function is pickled by value."""
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = package_path

    environment = {
        "TRITON_CACHE_DIR": triton.knobs.cache.dir,
        "CUDA_VISIBLE_DEVICES": "",
        "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",  # Otherwise loky restarts a worker that has grown.
        "OMP_NUM_THREADS": "1",
        "PYTHONWARNINGS": "ignore",
    }
    start_method = loky.backend.get_context("loky")
    return loky.ProcessPoolExecutor(
        process_count, context=start_method, initializer=skip_package_init, env=environment
    )


def _count_jobs() -> int:
    """``FASTCONV_COMPILE_JOBS``, or the usable cores divided among this machine's ranks."""
    import loky

    if setting := os.environ.get("FASTCONV_COMPILE_JOBS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"FASTCONV_COMPILE_JOBS must be a positive integer, not {setting!r}")
        return int(setting)
    rank_count = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return min(max(loky.cpu_count() // rank_count, 1), _MAX_JOBS)


@contextlib.contextmanager
def _show_progress(count: int) -> Iterator[Callable[[int], object]]:
    from tqdm import tqdm

    start = time.monotonic()
    if start - _progress_state.ended >= _PROGRESS_RESET_SECONDS:
        _progress_state.kernels, _progress_state.seconds = 0, 0.0
    try:
        with tqdm(
            desc="fastconv is compiling kernels",
            bar_format="{desc}: {n}/{total} |{bar:20}| {elapsed}",
            initial=_progress_state.kernels,
            total=_progress_state.kernels + count,
            delay=max(_PROGRESS_DELAY_SECONDS - _progress_state.seconds, 0),
            miniters=0,
            mininterval=1,
            leave=False,
            disable=not context.current.progress or os.environ.get("FASTCONV_PROGRESS") == "0",
        ) as bar:
            yield bar.update
    finally:
        _progress_state.ended = time.monotonic()
        _progress_state.kernels += count
        _progress_state.seconds += _progress_state.ended - start
