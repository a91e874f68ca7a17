"""Looking up torch's private names so that a missing one does not break ``import fastconv``."""

from __future__ import annotations

import contextlib
import pkgutil
import warnings
from collections.abc import Iterator
from typing import Any

import torch


class MissingPrivateName:
    """The base of the placeholders that `import_private` returns."""


def import_private(path: str) -> Any:
    """The object at `path`, written ``module:attribute``, or a placeholder if torch lacks it.

    The placeholder is a class, so it works as a base class and in ``isinstance``. Calling it
    raises `RuntimeError`.
    """
    with contextlib.suppress(ImportError, AttributeError):
        return pkgutil.resolve_name(path)

    def raise_missing(*args: Any, **kwargs: Any) -> None:
        raise RuntimeError(
            f"fastconv needs {path.replace(':', '.')}, which torch {torch.__version__} does not "
            "have; upgrade fastconv or use an earlier torch"
        )

    return type(path.rpartition(":")[2], (MissingPrivateName,), {"__new__": raise_missing})


@contextlib.contextmanager
def warn_if_missing(feature: str) -> Iterator[None]:
    """Turn the error from a missing private name into a warning that `feature` is disabled."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        message = f"fastconv cannot {feature} on torch {torch.__version__}: {error}"
        warnings.warn(message, stacklevel=3)
