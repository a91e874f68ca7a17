"""The registers that a thread of `gemm_fprop` takes, which decide whether a tile is offered.

A thread holds its accumulators throughout. Beside them it holds either what the mainloop needs or
what the epilogue needs, so the larger of the two counts. The tables give the registers for one of
each counted thing. They are fitted to 530 random tiles of real layers, compiled for sm_80 and sm_90
by Triton 3.6 and 3.9, with a median error of 22 registers. A missed spill weighed most in the fit.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ..chain import StageChain
from ..cost import ASYNC_BYTES
from ..device import DeviceProperties
from ..views import cdiv
from .common import get_max_vector, uses_tensor_cores
from .mapping import ImplicitGemm

if TYPE_CHECKING:
    from .fprop import GemmFprop

MAINLOOP = {
    "base": 60.51,
    "addresses": 1.08,
    "blocking_loads": 0.05,
    "register_operands": 0.73,
    "register_pixels": 1.14,
    "prologue_values": 0.63,
    "prologue_loads": 0.67,
}
EPILOGUE = {
    "base": 70.39,
    "loaded_values": 0.7,
    "reduced_values": 0.4,
    "reduced_wide_values": 0.08,
    "reduced_activations": 1.05,
    "image_masks": 0.0,
    "addresses": 0.14,
    "scattered_addresses": 1.24,
    "fallback_addresses": 0.33,
    "fallback_values": 0.26,
}


def count_registers(config: GemmFprop, gemm: ImplicitGemm, device: DeviceProperties) -> float:
    """An estimate of what ptxas allocates when its limit is the hardware's."""
    chain, accumulators = gemm.conv.epilogue, count_accumulators(config, gemm)
    if config.has_extra_rows and config.box and config.tma_epilogue and _is_short(chain):
        # The fit had no tile this large, and overestimates it. These are from its compiled code.
        return accumulators + 28 + 25 * chain.loaded_bytes / 2
    mainloop = _sum_features(MAINLOOP, count_mainloop(config, gemm, device))
    epilogue = _sum_features(EPILOGUE, count_epilogue(config, gemm, accumulators))
    # The fit has no expressions. In fp32, Snake spills beside 128 accumulators. A total is treated
    # as a reduction after a smooth activation is: its terms are live beside the values.
    if chain.has_long_expression and (chain.reduction or gemm.conv.dtype.itemsize > 2):
        epilogue += 0.5 * accumulators
    return accumulators + max(mainloop, epilogue)


def _sum_features(weights: dict[str, float], features: dict[str, float]) -> float:
    return math.sumprod(map(weights.__getitem__, features), features.values())


def _is_short(chain: StageChain) -> bool:
    """Whether `chain` does no more than a bias, a residual and an activation do."""
    return not chain.reduction and chain.vector_count <= 1 and chain.instruction_count <= 11


def count_accumulators(config: GemmFprop, gemm: ImplicitGemm) -> float:
    _, block_n, warps, _ = config.tile
    return (
        config.block_m * block_n * config.joined * cdiv(gemm.conv.dtype.itemsize, 4) / (32 * warps)
    )


def count_mainloop(
    config: GemmFprop, gemm: ImplicitGemm, device: DeviceProperties
) -> dict[str, float]:
    """The features of `MAINLOOP`, for one thread and one step."""
    (block_m, block_n, warps, _), conv = config.tile, gemm.conv
    size = conv.dtype.itemsize
    pixels, weights = block_n * gemm.block_k / (32 * warps), block_m * gemm.block_k / (32 * warps)
    vector = math.gcd(gemm.x.vector, gemm.tap_channels) if gemm.x.channels_last else gemm.x.vector
    loads = gemm.source.count_unshuffled_loads(block_n * gemm.block_k, warps) or pixels / vector
    is_blocking = vector * size < ASYNC_BYTES or gemm.source.unshuffles
    # Only Hopper reads MMA operands from shared memory, and only with 64 rows or more.
    rows = block_n if config.swap else block_m
    in_registers = not (device.capability == 90 and uses_tensor_cores(conv) and rows >= 64)
    return {
        "base": 1,
        "addresses": 0 if config.box else loads + weights / get_max_vector(conv.dtype),
        "blocking_loads": 0 if config.box else loads * is_blocking,
        "register_operands": in_registers * math.sqrt(pixels * weights * warps) * size / 4,
        "register_pixels": in_registers * pixels * size / 4,
        "prologue_values": gemm.runs_prologue * pixels,
        "prologue_loads": gemm.runs_prologue and pixels * conv.prologue.loads,
    }


def count_epilogue(config: GemmFprop, gemm: ImplicitGemm, values: float) -> dict[str, float]:
    """The features of `EPILOGUE`, for a thread with that many `values`.

    The non-finite fallback duplicates the epilogue's code.
    """
    chain, y, size = gemm.conv.epilogue, gemm.conv.y, gemm.conv.dtype.itemsize
    vector, loads, loaded_bytes = y.vector, chain.loads, chain.loaded_bytes
    if gemm.conv.d and chain.reduces_by_image:  # Per-image vectors then take no tile of registers.
        sizes = [view.pointer.dtype.itemsize for view in chain.list_pixel_loads()]
        loads, loaded_bytes = len(sizes), sum(sizes)
    if not y.channels_last and (gemm.phases > 1 or gemm.rows > gemm.channels):
        vector = min(vector, gemm.fold.inner * config.joined)
    accesses = 0 if config.tma_epilogue else values / vector * (1 + loads)
    reduced = values if chain.reduction else 0
    return {
        "base": 1,
        "loaded_values": values * loaded_bytes / max(size, 4),
        "reduced_values": reduced,
        "reduced_wide_values": reduced * (size > 2),
        "reduced_activations": reduced and reduced * chain.has_smooth_activation,
        "image_masks": values * chain.reduces_by_image,
        "addresses": accesses,
        "scattered_addresses": accesses * (y.channels_last and y.vector == 1),
        "fallback_addresses": accesses * (gemm.has_zeros and gemm.merged == 1),
        "fallback_values": values * gemm.has_zeros * (1 + bool(reduced or loads)),
    }
