"""The commands that run each kernel under NVIDIA's compute-sanitizer."""

from __future__ import annotations

import os
import shutil
import sys

from ..bench import coverage

#: Accesses out of bounds, races on shared memory, and misused barriers.
TOOLS = ("memcheck", "racecheck", "synccheck")
#: In PyTorch's caching allocator, an overrun would land in another tensor and go unseen.
ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}


def find_executable() -> str | None:
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def make_command(tool: str) -> list[str]:
    """PyTorch's kernels, which compute the expected results, are not instrumented."""
    names = "|".join(coverage.list_kernel_names())
    return [
        *(str(find_executable()), "--tool", tool),
        *("--error-exitcode", "1", "--report-api-errors", "no"),
        *("--target-processes", "application-only", "--kernel-name", f"regex=^({names})$"),
        *(sys.executable, "-m", "fastconv", "check", "--quick", "--dtype", "bfloat16"),
    ]
