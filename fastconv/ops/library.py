"""Defining our ops, and invalidating torch.compile's disk caches when our source changes."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..torch_private import fakes

LIBRARY = torch.library.Library("fastconv", "FRAGMENT")


def _hash_sources() -> str:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    # The kernels' directory may be a symlink, which rglob does not follow.
    for file in sorted({*package.rglob("*"), *(package / "kernels").rglob("*")}):
        if file.suffix in (".py", ".json") and file.is_file():
            digest.update(file.read_bytes())
    return digest.hexdigest()


#: Taken at import, since an upgrade may replace the files while this process runs.
SOURCE_HASH = _hash_sources()


def define_op(schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """A new op ``fastconv::<schema>``, registered directly, which has the lowest host overhead.

    Autograd does not see it, so differentiate it with a Function around it.
    """
    name = schema.partition("(")[0]
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"fastconv::{name}", _wrap_fake_kernel(fake), lib=LIBRARY)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.fastconv, packet), overload or "default")


def define_differentiable_op(
    schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]
) -> torch.library.CustomOpDef:
    """As `define_op`, for an op that gets a backward formula from ``register_autograd``."""
    name, _, signature = schema.partition("(")
    op = torch.library.custom_op(
        f"fastconv::{name}", implementation, mutates_args=(), schema=f"({signature}"
    )
    op.register_fake(_wrap_fake_kernel(fake))
    return op


def _wrap_fake_kernel(fake: Callable[..., Any]) -> Callable[..., Any]:
    """A fake kernel that also adds `SOURCE_HASH` to the keys of torch.compile's disk caches.

    Those hold our backward formulas and strides, but see only an op's name. Dynamo runs an op's
    fake kernel before it looks the graph up, so the hash joins the keys in time.
    """

    def run_fake_kernel(*args: Any) -> Any:
        fakes.add_to_compile_cache_key("fastconv", SOURCE_HASH)
        return fake(*args)

    return run_fake_kernel
