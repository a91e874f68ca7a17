"""Properties of a compiled kernel, from its cubin and from Triton's IR."""

from __future__ import annotations

import functools
import os
import re
import subprocess
import tempfile
from typing import NamedTuple

import triton
from triton.compiler import CompiledKernel


class ResourceUsage(NamedTuple):
    registers: int
    spill_bytes: int


def run_cuobjdump(cubin: bytes, *flags: str) -> str:
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run(
            [tools.cuobjdump.path, *flags, file.name],
            env={**os.environ, "NVDISASM_PATH": os.path.dirname(tools.nvdisasm.path)},
            capture_output=True,
            text=True,
            check=True,
        ).stdout


def parse_usage(dump: str) -> ResourceUsage:
    """From the text of ``cuobjdump -res-usage``."""
    fields = dict(re.findall(r"\b(REG|STACK):(\d+)", dump))
    return ResourceUsage(int(fields["REG"]), int(fields["STACK"]))


@functools.cache
def read_usage(cubin: bytes) -> ResourceUsage:
    return parse_usage(run_cuobjdump(cubin, "-res-usage"))


@functools.cache
def list_blocking_pointers(kernel: CompiledKernel) -> list[int]:
    """The pointer parameters, by index, from which it loads without an asynchronous copy."""
    body = kernel.asm["ttgir"].partition("tt.func public")[2]
    signature, *lines = body.splitlines()
    names = re.findall(r"(%[\w.$-]+): !tt\.ptr<", signature)
    parameters, blocking = {name: index for index, name in enumerate(names)}, set()
    for line in lines:
        # A result, or a loop's variable, derives from the first operand after its equals sign.
        for result, operation, operand in re.findall(r"(%[\w.$-]+) = ([\w.]+ )?(%[\w.$-]+)", line):
            index = parameters.get(operand)
            parameters.pop(result, None)
            if index is not None and operation == "tt.load ":
                blocking.add(index)
            elif index is not None:
                parameters[result] = index
    return sorted(blocking)
