"""The import path under which pickles of version 0.1.0 refer to `legacy.fused_tracer`."""

from ..legacy.fused_tracer import _Tracer

__all__ = ["_Tracer"]
