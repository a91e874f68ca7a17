"""The properties of a GPU that planning depends on."""

from typing import NamedTuple


class DeviceProperties(NamedTuple):
    name: str
    capability: int
    multiprocessors: int
    #: The shared memory limit of one program.
    shared_bytes: int

    @property
    def supports_pdl(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= 90

    @property
    def max_resident_warps(self) -> int:
        """For one multiprocessor. Only the data-centre architectures hold 64."""
        return 64 if self.capability == 80 or self.capability // 10 in (9, 10) else 48


H100 = DeviceProperties("H100", 90, 132, 232_448)
#: One device of each architecture, for planning and compiling without a GPU.
DEVICES = {
    device.capability: device
    for device in (
        DeviceProperties("A100", 80, 108, 166_912),
        DeviceProperties("RTX 3090 Ti", 86, 84, 101_376),
        DeviceProperties("RTX 4090", 89, 128, 101_376),
        H100,
        DeviceProperties("B200", 100, 148, 232_448),
        DeviceProperties("RTX 5090", 120, 170, 101_376),
    )
}
