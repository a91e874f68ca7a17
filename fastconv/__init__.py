"""Convolutions for PyTorch, written in Triton."""

from typing import TYPE_CHECKING

from . import inductor as _inductor  # noqa: F401 (Registers the code generation for our ops.)
from . import testing
from .autograd.conv_function import Conv2dFunction
from .conversion import conversion_report, convert
from .conversion.interception import enabled
from .export.decompositions import decompositions
from .export.revert import revert
from .functional import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from .fusion import fuse, fusion_report
from .fusion.blocks import conv_norm
from .inspection.summary import summary
from .inspection.warmup import warmup
from .modules import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from .ops import op_calls as _op_calls  # noqa: F401 (Registers the ops that stored graphs hold.)

if TYPE_CHECKING:
    from .tuning.tuner import tune

__version__ = "0.3.0"
__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv2dFunction",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_norm",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "conversion_report",
    "convert",
    "decompositions",
    "enabled",
    "fuse",
    "fusion_report",
    "revert",
    "summary",
    "testing",
    "tune",
    "warmup",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """`tune` is imported on first use, since it brings the timing code with it."""
        if name != "tune":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .tuning.tuner import tune

        return tune

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
