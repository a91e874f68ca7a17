"""The cost model: a launch's estimated time. It ranks configurations, and is never reported.

A planner counts what one program does. The tables give each count's cost in cycles of an H100's
multiprocessor. They are estimates, which `fastconv fit` replaces for a GPU model with timings.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from . import measured
from .device import DeviceProperties

#: Work on different units of a multiprocessor, which overlaps.
PARALLEL = {
    "mma_bytes": 1 / 4096,  # MMA multiply-adds, times the element size.
    "fma_bytes": 1 / 256,  # The same without tensor cores.
    "loaded_bytes": 1 / 48,  # From the L2 cache.
    "copies": 1 / 14,  # Load instructions of one thread.
    # Loads of at most 4 bytes, which an operand needs if it is not packed. This is the rate that
    # the committed timings give for all loads by pointers.
    "narrow_copies": 0.4,
    "instructions": 1 / 4,  # Of one warp.
    "special_functions": 1 / 16,  # Exponentials and roots, of one thread.
    "cache_lines": 1.0,
    "shared_bytes": 1 / 128,  # Read from and written to shared memory.
    "band_entries": 1 / 20,
}
#: Work during which the other units idle.
SERIAL = {
    "pointer_steps": 20.0,
    "tma_steps": 20.0,
    "outputs": 1 / 40,
    "stores": 1 / 12,  # Of one thread.
    "runs": 1 / 3,  # Contiguous address ranges that are stored.
    "partial_sums": 1 / 8,
    "thread_sums": 30.0,
    "diagonals": 0.2,
    "packed": 0.03,
    "summed": 0.04,
    # Vectors by image that a prologue loads for each pixel. The rate assumes that those loads cause
    # all the time that squeeze-excite's prologue added in the committed timings, which is untested.
    "gathered_bytes": 1 / 8,
}
#: Latency: the program waits, and other programs can use the multiprocessor.
WAITING = {
    "gemm_starts": 2000.0,
    "persistent_starts": 500.0,
    "window_starts": 1000.0,
    "band_starts": 2000.0,
    "copy_starts": 1200.0,
    "pipelined_steps": 700.0,  # Divided by the square of the stages.
    "shallow_steps": 300.0,  # Two steps in flight, whose MMAs take less than a load's latency.
    "blocking_steps": 1200.0,
    "drained_steps": 600.0,  # Steps that wait for their own MMAs.
    "window_steps": 450.0,
    "band_steps": 200.0,
    "sum_steps": 150.0,
    "dependent_instructions": 1.2,  # Of one thread, whose warp cannot issue in every cycle.
}
GLOBAL_PARAMETERS = {
    "us_per_launch": 1.5,
    "us_per_megabyte": 0.36,
    #: The exponent of the norm that combines overlapping times: 1 adds them, infinity takes the
    #: longest.
    "sharpness": 3.0,
}
DEFAULT_CONSTANTS = PARALLEL | SERIAL | WAITING | GLOBAL_PARAMETERS
_CYCLES_PER_US = 1700
#: Of one thread.
MAX_REGISTERS = 255
#: For an estimate that was not fitted. The margin is for its error, since a tile might spill.
MAX_ESTIMATED_REGISTERS = MAX_REGISTERS - 12
#: Async copies move 4 bytes or more. Narrower loads go through registers and are not pipelined.
ASYNC_BYTES = 4


class Work(NamedTuple):
    #: Tiles that the busiest multiprocessor takes, and the waves that it takes them in.
    queue: int
    waves: int
    #: For one tile, by the tables' names.
    counts: Mapping[str, float]
    constants: Mapping[str, float] = DEFAULT_CONSTANTS

    @classmethod
    def from_counts(
        cls, device: DeviceProperties, tiles: int, occupancy: int, **counts: float
    ) -> Work:
        """`occupancy` is the programs that a multiprocessor holds at once."""
        queue = -(-tiles // device.multiprocessors)
        return cls(queue, -(-queue // occupancy), counts, get_constants(device.name))

    def estimate_us(self, bytes_moved: int) -> float:
        constants, power = self.constants, self.constants["sharpness"]
        busy = estimate_busy_cycles(self.counts, constants)
        latency = sum(constants[name] * n for name, n in self.counts.items() if name in WAITING)
        # A program's neighbours work while it waits.
        shared = self.queue * busy * (self.queue > self.waves)
        cycles = _combine_overlapping(power, shared, self.waves * (busy + latency))
        compute = cycles / _CYCLES_PER_US
        memory = bytes_moved / 1e6 * constants["us_per_megabyte"]
        return constants["us_per_launch"] + _combine_overlapping(power, compute, memory)


def make_simple_work(device: DeviceProperties, tiles: int, **counts: float) -> Callable[[], Work]:
    """For a launch that has no candidates, and whose cost is mostly its bytes."""
    return lambda: Work.from_counts(device, tiles, 8, copy_starts=1, **counts)


@functools.cache
def get_constants(gpu_name: str) -> Mapping[str, float]:
    """The constants that were fitted to this GPU model's committed timings, or the defaults."""
    return {**DEFAULT_CONSTANTS, **measured.load_data(gpu_name).constants}


def estimate_busy_cycles(
    counts: Mapping[str, float], constants: Mapping[str, float] = DEFAULT_CONSTANTS
) -> float:
    times = (constants[name] * n for name, n in counts.items() if name in PARALLEL)
    parallel = _combine_overlapping(constants["sharpness"], *times)
    return parallel + sum(constants[name] * n for name, n in counts.items() if name in SERIAL)


def _combine_overlapping(power: float, *times: float) -> float:
    """A p-norm of `times`, which lies between their maximum and their sum."""
    return sum(time**power for time in times) ** (1 / power)


def get_register_limit(warps: int, occupancy: int) -> int:
    """The register limit of a thread at which `occupancy` programs fit on a multiprocessor."""
    # Each of the four warp schedulers has a quarter of the registers.
    return min(16_384 // (32 * -(-warps * occupancy // 4)) // 8 * 8, MAX_REGISTERS)


def estimate_occupancy(
    device: DeviceProperties, warps: int, registers: float, shared_bytes: int = 0
) -> int:
    """Programs that fit on one multiprocessor."""
    by_registers = int(65_536 // (32 * warps * min(registers, MAX_REGISTERS)))
    by_shared_memory = device.shared_bytes // (shared_bytes + 1024)
    return max(min(by_registers, by_shared_memory, device.max_resident_warps // warps), 1)
