"""What `summary` returns, and how it prints."""

from __future__ import annotations

import html
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..problem import PASSES, Pass, Shape
from ..tables import Table, escape_control_characters, format_shape


class PlanChoice(NamedTuple):
    """What runs a pass, and why."""

    #: ``"direct"``, ``"implicit_gemm"`` or ``"PyTorch"``.
    algorithm: str
    #: The planner's name for the kernel and its tiles; empty for PyTorch.
    config: str
    reason: str


class LayerSummary(NamedTuple):
    """One call of a convolution. `flops` and `bound` are those of its forward pass."""

    name: str
    input_shape: Shape
    output_shape: Shape
    filter_shape: Shape
    parameters: int
    flops: int
    #: ``"memory"`` or ``"compute"``.
    bound: str
    plans: Mapping[Pass, PlanChoice]


_HEADERS = ("Layer", "Input", "Output", "Filter", "Parameters", "FLOPs", "Bound", "Plans")
_NUMERIC_HEADERS = ("Parameters", "FLOPs")


@dataclass(frozen=True, repr=False)
class Summary:
    """A model's convolutions in the order they run. Prints as text, and as HTML in a notebook."""

    layers: tuple[LayerSummary, ...]
    #: Of the convolutions, a shared weight counting once.
    parameters: int
    notes: tuple[str, ...]
    #: Whether the model ran to its end. If not, the totals are of the layers before it stopped.
    complete: bool = True

    @property
    def flops(self) -> int:
        return sum(layer.flops for layer in self.layers)

    def __repr__(self) -> str:
        return "\n".join([self._make_table().format_text(), "", *self._iter_footer_lines()])

    def _repr_html_(self) -> str:
        footer = html.escape("\n".join(self._iter_footer_lines()))
        return f"{self._make_table().format_html()}<pre>{footer}</pre>"

    def _make_table(self) -> Table:
        *layers, total = self._iter_rows()
        return Table(_HEADERS, layers, [_HEADERS.index(name) for name in _NUMERIC_HEADERS], total)

    def _number_choices(self) -> dict[PlanChoice, int]:
        """Reasons are long and layers share them, so the table refers to each by a number."""
        choices = dict.fromkeys(layer.plans[pass_] for layer in self.layers for pass_ in PASSES)
        return {choice: number for number, choice in enumerate(choices, 1)}

    def _iter_rows(self) -> Iterator[tuple[str, ...]]:
        numbers = self._number_choices()
        for layer in self.layers:
            shapes = (layer.input_shape, layer.output_shape, layer.filter_shape)
            plans = [layer.plans[pass_] for pass_ in PASSES]
            algorithms = "/".join(dict.fromkeys(plan.algorithm for plan in plans))
            yield (
                layer.name or "(model)",
                *map(format_shape, shapes),
                f"{layer.parameters:,}",
                f"{layer.flops:,}",
                layer.bound,
                f"{algorithms} [{' '.join(str(numbers[plan]) for plan in plans)}]",
            )
        label = "Total" if self.complete else "Total so far"
        yield (label, "", "", "", f"{self.parameters:,}", f"{self.flops:,}", "", "")

    def _iter_footer_lines(self) -> Iterator[str]:
        if self.layers:
            yield "Plans [forward, input gradient, weight gradient]:"
        for choice, number in self._number_choices().items():
            yield f"{number:4}  {choice.config or choice.algorithm}: {choice.reason}"
        yield from map(escape_control_characters, self.notes)
