"""Hooks around torch.compile's compiling and Inductor's timings."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def wrap_compiles(
    make_context: Callable[[], contextlib.AbstractContextManager[object]],
) -> Iterator[None]:
    """Run each compile of a frame, or of its backward graph, inside `make_context()`."""
    from torch._dynamo.callback import callback_handler

    stack = contextlib.ExitStack()

    def enter(args: Any) -> None:
        if args.callback_trigger.name in ("DYNAMO", "LAZY_BACKWARD"):
            stack.enter_context(make_context())

    start = callback_handler.register_start_callback(enter)
    end = callback_handler.register_end_callback(lambda _: stack.close())
    try:
        yield
    finally:
        callback_handler.remove_start_callback(start)
        callback_handler.remove_end_callback(end)


def get_inductor_benchmarker() -> Any:
    """The object whose `benchmark_gpu` method takes all of Inductor's autotuning timings."""
    from torch._inductor.runtime.benchmarking import benchmarker

    return benchmarker
