"""Our passes in the form that Inductor can cache. Importing this loads Inductor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph

GraphPass = Callable[[Graph], None]


def add_joint_passes(
    options: dict[str, Any], first: GraphPass, last: GraphPass, version: str
) -> dict[str, Any]:
    """Inductor's options, with passes over the graph of forward and backward around its own.

    `version` stands for them in the keys of Inductor's caches.
    """
    passes = {"joint_custom_pre_pass": first, "joint_custom_post_pass": last}
    return options | {
        name: JointPass(options.get(name, getattr(config, name)) or [], run, version)
        for name, run in passes.items()
    }


class JointPass(CustomGraphPass):
    """Runs the user's pass or list of passes, and then ours."""

    def __init__(self, user_passes: Any, own_pass: GraphPass, version: str) -> None:
        self._user_passes = user_passes if isinstance(user_passes, list | tuple) else [user_passes]
        self._own_pass, self._version = own_pass, version

    def __call__(self, graph: Graph) -> None:
        for run in (*self._user_passes, self._own_pass):
            run(graph)

    def uuid(self) -> Any:
        """None, which turns the cache off, if one of the user's passes has no such key."""
        keys = [isinstance(run, CustomGraphPass) and run.uuid() for run in self._user_passes]
        return (self._version, *keys) if all(keys) else None
