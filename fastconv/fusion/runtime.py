"""The import path under which pickles of version 0.1.0 refer to `legacy.fused_layers`."""

from ..legacy.fused_layers import Addition, FusedConv2d, is_channels_last, lay_out, require_default

__all__ = ["Addition", "FusedConv2d", "is_channels_last", "lay_out", "require_default"]
