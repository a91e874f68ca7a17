"""A layer as one row of a layers file, and reading such files."""

from __future__ import annotations

import csv
import dataclasses
import io
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..ops.layouts import allocate_dense
from ..problem import ConvParams, Shape, get_output_shape
from ..tables import format_shape

#: The layers of twelve common models. signals.csv and volumes.csv beside it have 1-D and 3-D
#: layers. In a checkout, all are links to the files in benchmarks/.
DEFAULT_LAYERS = Path(__file__).with_name("layers.csv")
LAYOUTS = {"nchw": torch.contiguous_format, "channels_last": torch.channels_last}
CLASSES = ("depthwise", "stem", "grouped", "dense", "transposed", "1x1")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSpec:
    model: str = "layer"
    batch: int
    #: How often the model has this layer.
    count: int = 1
    c_in: int
    h: int
    w: int
    c_out: int
    k_h: int
    k_w: int
    stride_h: int = 1
    stride_w: int = 1
    pad_h: int = 0
    pad_w: int = 0
    dilation_h: int = 1
    dilation_w: int = 1
    groups: int = 1
    bias: int = 0
    transposed: int = 0
    #: The input's depth, for a 3-D layer. The other depth columns default as those of h do.
    d: int | None = None
    k_d: int | None = None
    stride_d: int | None = None
    pad_d: int | None = None
    dilation_d: int | None = None

    def __post_init__(self) -> None:
        depth_columns = [name for name in DEPTH_COLUMNS if getattr(self, name) is not None]
        if depth_columns and None in (self.d, self.k_d):
            raise ValueError(f"a layer with {depth_columns[0]} is 3-D, and needs both d and k_d")
        for name in (*COLUMNS[1:], *depth_columns):
            value, minimum = getattr(self, name), 0 if name.startswith("pad") else 1
            if name in _BOOLEAN_COLUMNS:
                if value not in (0, 1):
                    raise ValueError(f"{name} must be 0 or 1, not {value}")
            elif not minimum <= value < 2**31:
                raise ValueError(f"{name} must be from {minimum} to {2**31 - 1}, not {value}")
        if self.c_in % self.groups or self.c_out % self.groups:
            raise ValueError(
                f"groups ({self.groups}) must divide c_in ({self.c_in}) and c_out ({self.c_out})"
            )
        if min(get_output_shape(*self.shapes, self.params)) < 1:
            size = format_shape(self.shapes[0][2:])
            raise ValueError(f"this filter and padding leave no output of a {size} input")

    @classmethod
    def parse(cls, row: Mapping[str, str]) -> LayerSpec:
        """From the cells of a row, by column name. Other columns are ignored."""
        names = [*(n for n in COLUMNS[1:] if n in row), *filter(row.get, DEPTH_COLUMNS)]
        numbers = {name: _parse_number(name, row[name]) for name in names}
        return cls(model=row.get("model", "").strip() or cls.model, **numbers)

    @property
    def params(self) -> ConvParams:
        return ConvParams(
            self._get_axes("stride_", 1),
            self._get_axes("pad_", 0),
            self._get_axes("dilation_", 1),
            self.groups,
            bool(self.transposed),
            (0,) * len(self.kernel_size),
        )

    @property
    def kernel_size(self) -> Shape:
        return self._get_axes("k_")

    def _get_axes(self, prefix: str, default: int = 0) -> Shape:
        """The columns that start with `prefix`, one for each spatial axis."""
        return tuple(getattr(self, prefix + axis) or default for axis in "dhw"[self.d is None :])

    @property
    def shapes(self) -> tuple[Shape, Shape]:
        """Of the input and the weight."""
        leading, grouped = (self.c_in, self.c_out) if self.transposed else (self.c_out, self.c_in)
        weight = (leading, grouped // self.groups, *self.kernel_size)
        return (self.batch, self.c_in, *self._get_axes("")), weight

    @property
    def kind(self) -> str:
        """One of `CLASSES`. Stems include patchify layers."""
        if max(self.kernel_size) == 1:
            return "1x1"
        if self.transposed:
            return "transposed"
        if self.groups > 1:
            return "depthwise" if self.groups == self.c_in else "grouped"
        patchify = self.kernel_size == self.params.stride
        return "stem" if self.c_in <= 4 or patchify else "dense"

    @property
    def reads_images(self) -> bool:
        """Whether its input has the channels of an image, which training needs no gradient of."""
        return self.c_in <= 3 and self.groups == 1 and not self.transposed

    def make_meta_tensors(
        self, dtype: torch.dtype, layout: str
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The input and the weight, both in `layout`, and the bias."""
        input, weight = (
            allocate_dense(shape, dtype, torch.device("meta"), layout == "channels_last")
            for shape in self.shapes
        )
        return input, weight, input.new_empty(self.c_out) if self.bias else None

    def __str__(self) -> str:
        words = [f"{format_shape(self.shapes[0])}->{self.c_out}"]
        params = self.params
        for letter, sizes, default in (
            ("k", self.kernel_size, None),
            ("s", params.stride, 1),
            ("p", params.padding, 0),
            ("d", params.dilation, 1),
            ("g", (self.groups,), 1),
        ):
            if set(sizes) != {default}:
                words.append(letter + format_shape(sizes if len(set(sizes)) > 1 else sizes[:1]))
        return " ".join(words + [name for name in _BOOLEAN_COLUMNS if getattr(self, name)])


#: They are empty or absent for a 1-D or 2-D layer.
DEPTH_COLUMNS = ("d", "k_d", "stride_d", "pad_d", "dilation_d")
COLUMNS = tuple(f.name for f in dataclasses.fields(LayerSpec) if f.name not in DEPTH_COLUMNS)
_REQUIRED = {f.name for f in dataclasses.fields(LayerSpec) if f.default is dataclasses.MISSING}
_BOOLEAN_COLUMNS = ("bias", "transposed")
_BOOLEAN_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error


def read_layers(path: Path = DEFAULT_LAYERS) -> tuple[list[LayerSpec], list[str]]:
    """A file's layers, and an error message for each row that is not one."""
    lines = io.StringIO(read_text(path)).readlines()
    start, delimiter, header = _find_header(path, lines)
    layers, row_errors = [], []
    # Each line is parsed alone, so that one stray quote cannot swallow the rows after it.
    for number, line in enumerate(lines[start:], start + 1):
        cells = _split_cells(line, delimiter)
        if not any(cells) or (line.lstrip().startswith("#") and len(cells) < len(header)):
            continue
        if _normalize_names(cells) == header:  # Two files joined.
            continue
        try:
            if any(cells[len(header) :]) or any(name in COLUMNS for name in header[len(cells) :]):
                raise ValueError(f"{len(cells)} values for {len(header)} columns")
            layers.append(LayerSpec.parse(dict(zip(header, cells, strict=False))))
        except ValueError as error:
            row_errors.append(f"{path}, line {number}: {error}")
    if not layers:
        raise ValueError("\n".join([*row_errors, f"{path} has no layers"]))
    return layers, row_errors


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter and the column names."""
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            header = _normalize_names(_split_cells(line, delimiter))
            if len(set(header) & set(COLUMNS)) < 3:
                continue
            where = f"{path}, line {number}"
            if duplicates := [name for name in COLUMNS + DEPTH_COLUMNS if header.count(name) > 1]:
                raise ValueError(f"{where}: more than one column is named {', '.join(duplicates)}")
            missing = [name for name in COLUMNS if name not in header]
            unknown = [name for name in header if name and name not in COLUMNS + DEPTH_COLUMNS]
            # An unknown column may be a missing one misspelt, so then no geometry has a default.
            if _REQUIRED & set(missing) or (unknown and set(missing) - {"model", "count"}):
                hint = f" (not understood: {', '.join(unknown)})" if unknown else ""
                raise ValueError(f"{where}: no column named {', '.join(missing)}{hint}")
            return number, delimiter, header
    raise ValueError(f"{path} has no header line; it should read {','.join(COLUMNS)}")


def _split_cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        cells = [line]
    return [cell.strip() for cell in cells]


def _normalize_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]


def _parse_number(name: str, cell: str) -> int:
    if name in _BOOLEAN_COLUMNS and cell.lower() in _BOOLEAN_WORDS:
        return _BOOLEAN_WORDS[cell.lower()]
    # "3.0" and "3,00" are 3, but "1.000" may be a thousand.
    if match := re.fullmatch(r"([+-]?\d+)([.,]00?)?", cell):
        return int(match[1])
    raise ValueError(f"{name} must be a whole number in plain digits, not {cell!r}")
