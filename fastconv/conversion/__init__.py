"""Moving a model's convolutions onto our kernels."""

from ..legacy.converted_layers import replicate as _replicate  # noqa: F401 (in 0.1.0's pickles)
from .converting import convert, convert_layers, warn_if_unreached
from .report import (
    ConversionReport,
    LayerStatus,
    conversion_report,
    get_algorithm,
    get_layer_status,
)

__all__ = [
    "ConversionReport",
    "LayerStatus",
    "conversion_report",
    "convert",
    "convert_layers",
    "get_algorithm",
    "get_layer_status",
    "warn_if_unreached",
]
