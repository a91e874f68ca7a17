"""Worker processes that can be killed and replaced one at a time.

Each is a loky executor with one process. Unlike those of `multiprocessing`, loky's processes do
not import the caller's script, so that needs no main guard.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import loky.backend
import torch
from tqdm import tqdm
from triton.compiler import CompilationError


class Failure(NamedTuple):
    """Why an item has no result."""

    reason: str
    #: Whether the worker process died or had to be killed.
    fatal: bool = False


def try_call[Item, Result](function: Callable[[Item], Result], item: Item) -> Result | Failure:
    """Return `function(item)`, or a `Failure` that describes its exception."""
    try:
        return function(item)
    except Exception as error:
        logging.getLogger("fastconv").debug("%s failed", item, exc_info=True)
        cause = error
        while isinstance(cause, CompilationError) and isinstance(cause.__cause__, Exception):
            cause = cause.__cause__  # The outer errors only quote the calling kernels.
        text = " ".join(str(cause).split())
        # CUDA's errors begin with their cause, and the compiler's end with it.
        text = text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
        return Failure(f"{type(error).__name__}: {text}")


class Worker:
    """Runs calls in another process, which is replaced if it hangs or loses its CUDA context."""

    def __init__(self, device: torch.device | None = None, **environment: str) -> None:
        self._device = device
        # By default loky restarts a process that has grown by 300 MB, as compiling makes it do.
        self._environment = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15", **environment}
        self._executor: loky.ProcessPoolExecutor | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def start(self) -> loky.ProcessPoolExecutor:
        """Start the process, unless it is running. This does not wait for its imports."""
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the worker is closed")
            if self._executor is None:
                self._executor = loky.ProcessPoolExecutor(
                    1, context=loky.backend.get_context("loky"), env=self._environment
                )
                self._startup = self._executor.submit(_initialize, os.getpid(), self._device)
            return self._executor

    def wait_until_started(self, timeout_seconds: float) -> None:
        self.start()
        wait([self._startup], timeout_seconds)

    def call[Item, Result](
        self, function: Callable[[Item], Result], item: Item, timeout_seconds: float | None = None
    ) -> Result | Failure:
        try:
            result = self.start().submit(_run_task, function, item).result(timeout_seconds)
        except TimeoutError:
            result = Failure(f"no result after {timeout_seconds:.0f} s", fatal=True)
        except RuntimeError as error:  # The executor is broken, or was closed by another thread.
            exit_codes = str(error).partition("exit codes of the workers are ")[2].split("\n")[0]
            result = Failure(f"the worker process ended {exit_codes or error}", fatal=True)
        if isinstance(result, Failure) and result.fatal:
            self._kill()
        return result

    def close(self) -> None:
        self._is_closed = True
        self._kill()

    def _kill(self) -> None:
        with self._lock:
            executor, self._executor = self._executor, None
            if executor is not None:
                executor.shutdown(kill_workers=True)


@contextlib.contextmanager
def start_pool(function: Callable[[Any], Any], jobs: int) -> Iterator[Callable[[Any], Future[Any]]]:
    """Gives a function that submits an item to `function`, in one of up to `jobs` workers.

    They see no GPU, and compile even if this process interprets.
    """
    environment = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    workers = [Worker(None, **environment) for _ in range(jobs)]
    unused, local = iter(workers), threading.local()
    threads = ThreadPoolExecutor(jobs, initializer=lambda: setattr(local, "worker", next(unused)))
    try:
        yield lambda item: threads.submit(lambda: local.worker.call(function, item))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.close()
        threads.shutdown()


def get_default_job_count() -> int:
    """Leave two cores to the process that times, and do not fill a big machine's memory."""
    return min(max(loky.cpu_count() - 2, 1), 32)


def _initialize(parent_pid: int, device: torch.device | None) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its workers.
    tqdm.set_lock(threading.RLock())  # Its default is a semaphore, which a killed process leaks.
    threading.Thread(target=exit_with_parent, daemon=True).start()
    if device is not None and device.type == "cuda":
        # Load CUDA and cuDNN while the first kernels compile.
        torch.cuda.set_device(device)
        pixel = torch.ones(1, 2, 1, 1, device=device)
        torch.conv2d(pixel, pixel)


def _run_task[Item, Result](function: Callable[[Item], Result], item: Item) -> Result | Failure:
    result = try_call(function, item)
    if isinstance(result, Failure):
        return result._replace(fatal=not _is_gpu_usable(result))
    return result


def _is_gpu_usable(failure: Failure) -> bool:
    """False after an illegal access or a failed graph capture, which corrupt the CUDA context."""
    if not torch.cuda.is_initialized():
        return True
    return "captur" not in failure.reason and try_call(torch.cuda.synchronize, None) is None
