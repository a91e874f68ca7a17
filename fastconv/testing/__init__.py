"""Running and inspecting the kernels without a GPU."""

from .backends import Launch, dry_run, interpreted
from .observers import poisoned, recording

__all__ = ["Launch", "dry_run", "interpreted", "poisoned", "recording"]
