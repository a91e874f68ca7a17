"""Replacing one of torch's functions for as long as something needs that."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any


class ScopedPatch:
    """While it has a holder, in any thread, ``owner.name(...)`` is ``wrapper(original, ...)``."""

    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._set_function = functools.partial(setattr, owner, name)
        self._original, self._lock = inspect.getattr_static(owner, name), threading.Lock()
        self._replacement = staticmethod(functools.partial(wrapper, self._original))
        self.holders: set[Hashable] = set()

    def set_holder(self, holder: Hashable, is_holding: bool) -> None:
        with self._lock:
            (self.holders.add if is_holding else self.holders.discard)(holder)
            self._set_function(self._replacement if self.holders else self._original)

    @contextlib.contextmanager
    def hold(self, holder: Hashable) -> Iterator[None]:
        self.set_holder(holder, True)
        try:
            yield
        finally:
            self.set_holder(holder, False)
