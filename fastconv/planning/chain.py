"""A prologue or an epilogue in a plan, and the argument that kernels take for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch

from ..kernels.common import epilogue as kernel
from ..kernels.common.geometry import Axis, Dims
from ..problem import Buffer, Pair, Stage, Stages
from ..stages import evaluate, get_spec, has_implicit_store
from ..stages.expression import parse_expression
from .plan import TYPE_NAMES, Const, Scalar, specialize_one
from .views import (
    TensorView,
    annotate_divisibility,
    get_accumulator_dtype,
    get_divisibility,
    merge_pixels,
)

EMPTY_CHAIN_ARGS = kernel.ChainArgs(None, Const(0), None)
_ABSENT = kernel.View()
#: For each reduction with a `total_count`, an expression with the same totals.
_REDUCTION_TERMS = {"sum": "total:0", "norm_sums": "mul:0,1;total:0;total:6"}
#: The additional instructions for each element, if an activation is not piecewise linear.
_SMOOTH_ACTIVATION_INSTRUCTIONS = 7


class StageChain:
    """Stages whose operands and results are `TensorView`s. A store's target is its operand.

    It is immutable. What planning asks for many times is computed in one pass over the stages.
    """

    def __init__(self, stages: Sequence[Stage] = (), dtype: torch.dtype = torch.float32) -> None:
        """`dtype` is the default for results."""
        self.stages, self.dtype = tuple(stages), dtype
        #: The last stage, if it reduces over pixels.
        self.reduction: Stage | None = None
        #: Whether a stage needs a tile of channels by pixels, and one with all channels.
        self.uses_mma = self.sums_channels = False
        self.stores: list[TensorView] = []
        #: The loaded operands that take as many registers as the tile itself.
        self.tile_loads: list[TensorView] = []
        #: The number of loaded operands that vary by channel alone.
        self.vector_count = 0
        for stage in stages:
            spec = get_spec(stage)
            self.uses_mma |= spec.uses_mma
            self.sums_channels |= spec.sums_channels
            if spec.is_reduction:
                self.reduction = stage
            elif stage.kind == "store":
                self.stores.append(stage.operands[0])
            else:
                for view in filter(None, stage.operands):
                    if any(view.strides[2:]) or all(view.strides[:2]):
                        self.tile_loads.append(view)
                    else:
                        self.vector_count += 1
        self.loads = len(self.tile_loads)
        self.reduces_by_image = self.reduction is not None and self.reduction.group_size > 0

    @classmethod
    def from_stages(
        cls, stages: Sequence[Stage], dtype: torch.dtype, output: TensorView | None = None
    ) -> StageChain:
        """From a problem's stages. `output` is the target of an implicit store."""
        if not stages:
            return cls([Stage("store", (output,))] if output else (), dtype)

        def to_views(buffers: Sequence[Buffer | None]) -> tuple[TensorView | None, ...]:
            return tuple(b and TensorView.from_buffer(*b) for b in buffers)

        bound = []
        for stage in stages:
            operands, results = to_views(stage.operands), to_views(stage.results)
            if stage.kind == "store":
                operands, results = results or operands, ()
            bound.append(stage._replace(operands=operands, results=results))
        if output and has_implicit_store(stages):
            bound.append(Stage("store", (output,)))
        return cls(_lower_totals(bound), dtype)

    def __bool__(self) -> bool:
        return bool(self.stages)

    def has_kind(self, kind: str) -> bool:
        return kind in [stage.kind for stage in self.stages]

    @property
    def has_window(self) -> bool:
        """Whether a stage needs each pixel's row and column."""
        return any(stage.window for stage in self.stages)

    @property
    def is_elementwise(self) -> bool:
        """Whether a kernel may run it any number of times on an element, in a tile of any shape."""
        return all(get_spec(stage).is_elementwise for stage in self.stages)

    @property
    def has_totals(self) -> bool:
        """Whether it ends in a reduction that only needs plain sums."""
        return self.reduction is not None and get_spec(self.reduction).total_count > 0

    @property
    def has_image_vectors(self) -> bool:
        """Whether an operand varies by image, and not by pixel."""
        return any(map(_is_image_vector, self.operands))

    @property
    def image_vector_bytes(self) -> int:
        """The part of `loaded_bytes` that does not vary by pixel."""
        return sum(v.pointer.dtype.itemsize for v in self.tile_loads if _is_image_vector(v))

    def select_one_image(self) -> StageChain:
        """For estimates: the chain as a program that stays in one image sees it."""

        def drop_image_stride(view: TensorView | None) -> TensorView | None:
            if view and _is_image_vector(view):
                return view._replace(strides=view.strides._replace(n=0))
            return view

        stages = [
            s._replace(operands=tuple(map(drop_image_stride, s.operands))) for s in self.stages
        ]
        return StageChain(stages, self.dtype)

    @property
    def operands(self) -> list[TensorView]:
        return [view for stage in self.stages for view in stage.operands if view]

    @property
    def loaded_bytes(self) -> int:
        """For each element of a tile, of `tile_loads`."""
        return sum(view.pointer.dtype.itemsize for view in self.tile_loads)

    @property
    def stored_bytes(self) -> int:
        """For each element of a tile."""
        return sum(view.pointer.dtype.itemsize for view in self.stores)

    @property
    def has_smooth_activation(self) -> bool:
        return any(s.activation and "relu" not in s.activation for s in self.stages)

    @property
    def has_long_expression(self) -> bool:
        """Whether an expression has a transcendental function, or as many other instructions."""
        return any(s.expression and get_spec(s).instruction_count > 12 for s in self.stages)

    @property
    def instruction_count(self) -> int:
        """For each element."""
        count = sum(get_spec(stage).instruction_count for stage in self.stages)
        return count + self.has_smooth_activation * _SMOOTH_ACTIVATION_INSTRUCTIONS

    @property
    def can_run_in_loop(self) -> bool:
        """A loop accumulates moments around a pivot, which is accurate for 16-bit values only."""
        return not self.has_kind("moments") or self._widest_store.itemsize == 2

    @property
    def is_cheap(self) -> bool:
        """Whether it only reads vectors, at most two by image, so that a mainloop can repeat it."""
        if not self.is_elementwise or any(get_spec(stage).uses_aux for stage in self.stages):
            return False
        return self.loads <= 2 and not self._list_per_pixel_operands()

    @property
    def bytes(self) -> int:
        """The total size of the operands that vary by pixel."""
        pointers = {view.pointer for view in self._list_per_pixel_operands()}
        return sum(pointer.bytes for pointer in pointers)

    def list_pixel_loads(self) -> list[TensorView]:
        """The operands that it reads and that vary by pixel."""
        return [view for view in self.tile_loads if any(view.strides[2:])]

    def drop_input_load(self) -> StageChain:
        """For a kernel that passes its tiles of the layer's input to `run_in_loop`, as `aux`."""
        for index, stage in enumerate(self.stages):
            if stage.kind == "keep" and stage.operands[0].pointer.buffer == "input":
                stages = list(self.stages)
                stages[index] = stage._replace(operands=(None, *stage.operands[1:]))
                return StageChain(stages, self.dtype)
            if get_spec(stage).uses_aux:
                break
        return self

    def map_views(self, function: Callable[[TensorView], TensorView]) -> StageChain:
        """Apply `function` to each operand that varies by pixel."""
        views = self._list_per_pixel_operands()
        return self._replace_per_pixel_operands(list(map(function, views)))

    def merge_pixels(
        self, *views: TensorView, by_image: bool = False
    ) -> tuple[StageChain, list[TensorView]]:
        """The chain and `views` after `merge_pixels`, as far as its stages allow that."""
        if not self.stages:
            return self, merge_pixels(*views, by_image=by_image)
        if self._is_single_store(*views):
            merged = merge_pixels(*views, by_image=by_image)
            return StageChain((Stage("store", (merged[0],)),), self.dtype), merged
        if self.has_window:
            return self, list(views)
        by_image = by_image or self.reduces_by_image or self.has_image_vectors
        merged = merge_pixels(*views, *self._list_per_pixel_operands(), by_image=by_image)
        return self._replace_per_pixel_operands(merged[len(views) :]), merged[: len(views)]

    def make_args(
        self,
        value: TensorView,
        partials: Sequence[TensorView] = (),
        get_view: Callable[[TensorView], kernel.View] | None = None,
        **limits: int,
    ) -> tuple[kernel.ChainArgs, TensorView]:
        """The kernel's argument, and `value` with the same divisibility as its operands.

        `value` is any view of the chain's size. A reduction writes to `partials`. `get_view`
        replaces `to_kernel_view` for the operands that a stage reads or writes element by element.
        `limits` go to `annotate_divisibility`.
        """
        if self._is_single_store(value):
            (value,) = annotate_divisibility(value, **limits)
            views = ((get_view or to_kernel_view)(value), _ABSENT, _ABSENT, _ABSENT)
            op = kernel.StageOp("store", dtype=TYPE_NAMES[self._widest_store])
            return kernel.ChainArgs(value.size, Const(1), (kernel.StageArgs(op, views),)), value
        annotated = iter(annotate_divisibility(value, *self._list_per_pixel_operands(), **limits))
        value, args = next(annotated), []
        for index, stage in enumerate(self.stages[:-1] if self.reduction else self.stages):
            operands = _pad_views(_make_operand_views(stage, annotated, value.size, get_view))
            pooled_size = Dims._make(map(int, stage.operands[0].size)) if stage.window else None
            op, number = self._make_op(index), self._make_scalar(stage)
            args.append(
                kernel.StageArgs(op, operands, number, pooled_size, get_frame_heights(stage))
            )
        chain = kernel.ChainArgs(value.size, Const(len(args)), tuple(args) or None)
        if last := self.reduction:
            kind = "totals" if last.expression else "moments" if last.kind == "moments" else "sums"
            op = kernel.StageOp(kind, dtype=TYPE_NAMES[self._widest_store])
            targets = _pad_views([kernel.View(p.pointer, c=p.strides.c) for p in partials])
            chain = chain._replace(reduction=op, partials=targets)
        return chain, value

    def _is_single_store(self, view: TensorView, *others: TensorView) -> bool:
        """A fast path for the most common chain, since each new size is planned again."""
        first = self.stages[0] if len(self.stages) == 1 and not others else None
        return first is not None and first.kind == "store" and first.operands[0] is view

    def _list_per_pixel_operands(self) -> list[TensorView]:
        return [s.operands[i] for s in self.stages for i in _list_per_pixel_indices(s)]

    def _replace_per_pixel_operands(self, views: Sequence[TensorView]) -> StageChain:
        remaining, stages = iter(views), []
        for stage in self.stages:
            operands = list(stage.operands)
            for index in _list_per_pixel_indices(stage):
                operands[index] = next(remaining)
            stages.append(Stage(stage.kind, tuple(operands), *stage[2:]))
        return StageChain(stages, self.dtype)

    def _make_op(self, index: int) -> kernel.StageOp:
        stage, *following = self.stages[index : index + 2]
        # Rounding depends on its own dtype, and an activation's accuracy on the widest result.
        kind, dtype = stage.kind, self._widest_store
        options: dict[str, Any] = {}
        if kind == "round":
            dtype = stage.dtype or self.dtype
        elif kind == "store" and following and following[0].kind == "round":
            if stage.operands[0].pointer.dtype == (rounded := following[0].dtype or self.dtype):
                dtype, options = rounded, {"is_rounded_next": True}
        elif kind == "expression":
            first_total = sum(get_spec(earlier).total_count for earlier in self.stages[:index])
            options = {"code": parse_expression(stage.expression), "first_total": first_total}
        h, w, d = get_window_axes(stage)
        return kernel.StageOp(kind, stage.activation, TYPE_NAMES[dtype], h, w, d, **options)

    def _make_scalar(self, stage: Stage) -> Scalar | None:
        """The stage's number, if the kernel reads it."""
        if stage.number is None or stage.activation not in (None, "leaky_relu"):
            return None
        return Scalar(stage.number, get_accumulator_dtype(self.dtype))

    @property
    def _widest_store(self) -> torch.dtype:
        dtypes = [view.pointer.dtype for view in self.stores]
        return max((self.dtype, *dtypes), key=attrgetter("itemsize"))


EMPTY_CHAIN = StageChain()


def _is_image_vector(view: TensorView) -> bool:
    return bool(view.strides.n) and not (view.strides.h or view.strides.w)


def _lower_totals(stages: Sequence[Stage]) -> Stages:
    """If an expression has totals, collect all sums' results in one final reduction.

    Expressions then accumulate every sum, and that reduction, which has an `expression` too, only
    stores them.
    """
    summing = [stage for stage in stages if stage.expression and stage.results]
    if not summing:
        return tuple(stages)
    results = tuple(result for stage in summing for result in stage.results)
    if get_spec(last := stages[-1]).is_reduction:
        terms = evaluate(_REDUCTION_TERMS[last.kind])
        stages, results = [*stages[:-1], terms], results + last.results
    else:
        last = Stage("sum", group_size=summing[0].group_size)
    return (*stages, last._replace(results=results, expression=summing[0].expression))


def get_window_axes(stage: Stage) -> tuple[Axis | None, Axis | None, Axis | None]:
    """(h, w, d), with None for each axis that the stage's window lacks."""
    axes = [Axis(size, stride, offset=-padding) for size, stride, padding in stage.window]
    *_, d, h, w = None, None, None, *axes
    return h, w, d


def get_frame_heights(stage: Stage) -> Pair | None:
    """Of 3-D pooling: the height of one frame before and after it."""
    if not stage.frame_height:
        return None
    size, stride, padding = stage.window[1]
    return stage.frame_height, (stage.frame_height + 2 * padding - size) // stride + 1


def to_kernel_view(view: TensorView) -> kernel.View:
    return kernel.View(view.pointer, *view.strides)


def _list_per_pixel_indices(stage: Stage) -> Sequence[int]:
    """The indices of the operands that are addressed by the chain's pixel coordinates."""
    spec = get_spec(stage)
    if spec.is_reduction:
        return ()
    if spec.writes_operands or spec.independent_operands:
        return () if 0 in spec.independent_operands else (0,)
    # `merge_pixels` may have moved an operand's pixels to its batch axis. Its height is then Const.
    return [
        index
        for index, view in enumerate(stage.operands)
        if view and (type(view.size.h) is Const or view.strides.h or view.strides.w)
    ]


def _pad_views(views: Sequence[kernel.View]) -> tuple[kernel.View, ...]:
    return (*views, *[_ABSENT] * (4 - len(views)))


def _make_operand_views(
    stage: Stage,
    per_pixel_views: Iterator[TensorView],
    size: Dims,
    get_view: Callable[[TensorView], kernel.View] | None,
) -> list[kernel.View]:
    """Takes the stage's operands that vary by pixel from `per_pixel_views`."""
    if get_view is None or get_spec(stage).uses_mma:
        get_view = to_kernel_view
    per_pixel = _list_per_pixel_indices(stage)
    return [
        get_view(next(per_pixel_views)) if i in per_pixel else _make_broadcast_view(stage, i, size)
        for i in range(len(stage.operands))
    ]


def _make_broadcast_view(stage: Stage, index: int, size: Dims) -> kernel.View:
    """For an operand that is not addressed by the chain's pixel coordinates."""
    view = stage.operands[index]
    if view is None:
        return _ABSENT
    if index in get_spec(stage).independent_operands:
        return to_kernel_view(*annotate_divisibility(view, columns=1))
    n, c = view.strides[:2]
    if not n:
        return kernel.View(view.pointer, c=specialize_one(c))
    if not c:
        return kernel.View(view.pointer, n)
    (view,) = annotate_divisibility(view, channels=get_divisibility(size.c))
    return kernel.View(view.pointer, *view.strides[:2])
