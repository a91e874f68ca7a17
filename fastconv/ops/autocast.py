"""The casts that autocast applies to the arguments of ``F.conv2d``."""

from __future__ import annotations

from typing import Any

import torch


def cast_tensors(*tensors: Any, device: str | None = None) -> Any:
    """The tensors, of which all but the first may be None, in the dtype of the active autocast.

    `device` is the type of device whose autocast applies, if not their own.
    """
    device = device or ("cuda" if tensors[0].is_cuda else tensors[0].device.type)
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return [
        t
        if t is None or t.dtype in (dtype, torch.float64) or not t.is_floating_point()
        else t.to(dtype=dtype)  # `to` parses a keyword argument faster.
        for t in tensors
    ]
