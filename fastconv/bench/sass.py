"""Static properties of a compiled kernel, parsed from its SASS."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..runtime.compiled_code import parse_usage, run_cuobjdump

_LINE = re.compile(
    r"^\s*/\*(?P<address>[0-9a-f]+)\*/\s+(?:@\S+\s+)?(?P<opcode>[A-Z][\w.]*)(?P<operands>[^;]*);",
    re.MULTILINE,
)
_TENSOR_CORE = ("HGMMA", "HMMA", "DMMA", "UTCHMMA")


class SassCode(NamedTuple):
    registers: int
    spill_bytes: int
    opcodes: Sequence[str]
    #: The opcodes of the shortest loop among those with the most arithmetic.
    loop: Sequence[str]
    #: Whether an HGMMA takes an operand from registers.
    register_operands: bool
    #: For each HGMMA wait instruction, the number of groups that it leaves in flight.
    waits: Sequence[int]

    @property
    def uses_hgmma(self) -> bool:
        return _count_opcodes(self.opcodes, "HGMMA") > 0

    @property
    def serialised(self) -> bool:
        """Whether ptxas made each HGMMA wait for the previous one."""
        return 1 < _count_opcodes(self.loop, "HGMMA") <= len(self.waits) and not any(self.waits)

    @property
    def may_race(self) -> bool:
        """Whether an HGMMA may be in flight while the loop reloads its register operand."""
        return self.register_operands and any(self.waits)

    @property
    def copies_asynchronously(self) -> bool:
        return _count_opcodes(self.opcodes, ("LDGSTS", "UTMALDG")) > 0

    @property
    def per_tensor_cycle(self) -> float | None:
        """The loop's instructions for each cycle of Hopper's tensor cores. Over 1, they idle."""
        # HGMMA.64xNx16 takes N / 2 cycles.
        widths = [re.match(r"HGMMA\.\d+x(\d+)x", opcode) for opcode in self.loop]
        cycles = sum(int(width[1]) for width in widths if width) / 2
        return len(self.loop) / cycles if cycles else None

    def per_output(self, element_bytes: int) -> float | None:
        """Instructions for each element stored: by the loop if that stores, else by the kernel."""
        opcodes = self.loop if _count_stored_bytes(self.loop) else self.opcodes
        stored = _count_stored_bytes(opcodes)
        return len(opcodes) * element_bytes / stored if stored else None


@functools.cache
def read_cubin(cubin: bytes) -> SassCode:
    return parse_dump(run_cuobjdump(cubin, "-res-usage", "-sass"))


def parse_dump(dump: str) -> SassCode:
    """From the text of ``cuobjdump -res-usage -sass``."""
    lines = [line for line in _LINE.finditer(dump) if line["opcode"] != "NOP"]
    opcodes = [line["opcode"] for line in lines]
    position = {int(line["address"], 16): index for index, line in enumerate(lines)}
    # Code after the last EXIT retries barrier waits and jumps back, but is no loop.
    last_exit = len(opcodes) - 1 - opcodes[::-1].index("EXIT")
    loops = []
    for index, line in enumerate(lines[:last_exit]):
        target = re.search(r"0x([0-9a-f]+)\s*$", line["operands"])
        if line["opcode"].startswith("BRA") and target:
            start = position.get(int(target[1], 16), index)
            if start < index:
                loops.append(opcodes[start : index + 1])
    loop = max(
        loops,
        key=lambda ops: (_count_opcodes(ops, _TENSOR_CORE), _count_opcodes(ops, "FFMA"), -len(ops)),
        default=[],
    )
    register_operands = re.search(r"HGMMA\S* R\d+, R\d+,", dump) is not None
    waits = [int(n, 16) for n in re.findall(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\w+)", dump)]
    return SassCode(*parse_usage(dump), opcodes, loop, register_operands, waits)


def _count_opcodes(opcodes: Sequence[str], prefix: str | tuple[str, ...]) -> int:
    return sum(opcode.startswith(prefix) for opcode in opcodes)


def _count_stored_bytes(opcodes: Sequence[str]) -> int:
    """The bytes that one thread stores to global memory."""
    widths = (re.search(r"\.[US]?(8|16|64|128|256)\b", op) for op in opcodes if op[:3] == "STG")
    return sum(int(bits[1]) // 8 if bits else 4 for bits in widths)
