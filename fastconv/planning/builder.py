"""`PlanBuilder` collects a plan's launches, copies and reductions, and lays out its workspace."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch

from ..kernels.common.geometry import Axis, Dims, FilterDims
from ..kernels.gemm.transforms import WeightTransform
from ..problem import NCHW, NHWC, Buffer, TensorLayout
from .chain import EMPTY_CHAIN, StageChain
from .conv_operands import ConvOperands
from .cost import make_simple_work
from .device import DeviceProperties
from .merging import Merge
from .packing import TensorCopy, WeightCopy, make_pack_launch
from .plan import Config, KernelLaunch, Plan, Pointer
from .reduction import NO_TAIL, Reduction, append_tail, make_reduce_launch
from .views import Filter, TensorView, cdiv, get_accumulator_dtype, round_up

#: The limit on the size of one pass's split-K partials.
MAX_PARTIALS_BYTES = 30 * 2**20
#: Each buffer in a workspace starts at a cache line.
WORKSPACE_ALIGNMENT = 128
#: Kernels that only combine partials, and read no activation tensor.
_SHORT_KERNELS = frozenset({"reduce", "project", "widening_rows", "widening_mix"})


def count_nonempty_splits(steps: int, count: int) -> int:
    """The number of non-empty splits when `steps` is divided into `count` equal ranges."""
    return cdiv(steps, cdiv(steps, count))


def clamp_splits(steps: int, requested: int) -> int:
    """The split count closest to `requested` that leaves each split at least two of `steps`."""
    return count_nonempty_splits(steps, max(min(requested, steps // 2), 1))


def list_split_counts(
    weight: Filter,
    device: DeviceProperties,
    tiles: int,
    occupancy: int,
    steps: int,
    parts_each: int = 1,
) -> list[int]:
    """Split-K factors with which a weight gradient's `tiles` fill whole waves of programs."""
    part_bytes = math.prod(weight.size) * get_accumulator_dtype(weight.pointer.dtype).itemsize
    max_partials = MAX_PARTIALS_BYTES // (part_bytes * parts_each)
    slots = (
        device.multiprocessors * waves for waves in (1, occupancy, 2 * occupancy, 3 * occupancy)
    )
    return sorted({clamp_splits(steps, min(programs // tiles, max_partials)) for programs in slots})


@lru_cache(maxsize=2048)
def _get_filter_strides(size: FilterDims) -> FilterDims:
    dense = TensorLayout.make_dense(size, (0, 1, 3, 4, 2)).strides
    return FilterDims(*[stride * (n > 1) for n, stride in zip(size, dense, strict=True)])


class PlanBuilder:
    def __init__(self, device: DeviceProperties) -> None:
        self.device = device
        self._configs: list[Config] = []
        #: The chain that must run on each of these tensors before it is read.
        self._prologues: dict[TensorView, StageChain] = {}
        self._int64_index = False
        self._workspace = 0
        #: The element count of the largest workspace buffer.
        self._longest = 0
        #: In execution order. A copy precedes the first launch that reads it.
        self._items: list[TensorCopy | WeightCopy | KernelLaunch] = []
        self._sums: list[Reduction] = []
        self._merge: Merge | None = None
        #: A tensor that is yet to be summed for the bias's gradient, and that gradient's dtype.
        self._bias_grad: tuple[TensorView, torch.dtype] | None = None

    def declare_operands(self, conv: ConvOperands) -> None:
        """Apply the prologues of `conv`, and its need for 64-bit offsets, to the whole plan."""
        self._prologues.update(conv.prologues)
        self._int64_index |= conv.int64_index

    def add_pass(self, config: Config, conv: ConvOperands) -> None:
        self.declare_operands(conv)
        self._configs.append(config)
        config.add_to(self, conv)

    def request_bias_grad(self, grad: TensorView, dtype: torch.dtype) -> None:
        """Sum `grad` by channel: in a kernel for both gradients if it can, or else in `pack`."""
        self._bias_grad = grad, dtype

    def allocate(self, elements: int, dtype: torch.dtype) -> Pointer:
        pointer = Pointer("workspace", dtype, elements, offset_bytes=self._workspace)
        self._workspace += round_up(elements * dtype.itemsize, WORKSPACE_ALIGNMENT)
        self._longest = max(self._longest, elements)
        return pointer

    def allocate_tensor(
        self, size: Sequence[int], order: Sequence[int], dtype: torch.dtype
    ) -> TensorView:
        return TensorView.from_order(self.allocate(math.prod(size), dtype), size, order)

    def allocate_filter(self, size: FilterDims, dtype: torch.dtype, copies: int = 1) -> Filter:
        """Laid out as (copy, group, out, h, w, source)."""
        pointer = self.allocate(copies * math.prod(size), dtype)
        return Filter(pointer, size, _get_filter_strides(size))

    def apply_prologue(self, tensor: TensorView) -> TensorView:
        """`tensor`, or a copy in the same layout if it has a prologue to run."""
        if not self._get_prologue(tensor):
            return tensor
        return self._copy(
            tensor, tensor.size.c, NHWC if tensor.channels_last else NCHW, None, False
        )

    def pack_tensor(
        self, tensor: TensorView, groups: int = 1, width: int | None = None, tf32: bool = False
    ) -> TensorView:
        """A channels-last copy in which each of `groups` has `width` channels."""
        source_width = tensor.size.c // groups
        width = width or source_width
        widths = (source_width, width) if groups > 1 and width != source_width else None
        return self._copy(tensor, groups * width, NHWC, widths, tf32)

    def add_weight_copy(self, copy: WeightCopy) -> None:
        self._items.append(copy)

    def copy_weight(self, weight: Filter, dtype: torch.dtype) -> Filter:
        """A copy in `dtype`, laid out as `allocate_filter` is."""
        copy, h, w = self.allocate_filter(weight.size, dtype), *map(Axis, weight.size[3:])
        self.add_weight_copy(WeightCopy(weight, copy, WeightTransform(h, w, h, w)))
        return copy

    def allocate_partials(self, chain: StageChain, size: Dims, slots: int) -> list[TensorView]:
        """Buffers for `slots` partials of each channel, if `chain` ends in a reduction."""
        if (stage := chain.reduction) is None:
            return []
        count = len(stage.results) - 2 * (stage.kind == "norm_sums")  # Its means need no partials.
        channels = (size.c, size.c, 1) if stage.kind == "moments" else (size.c,) * count
        partials = [
            self.allocate_tensor((1, c, 1, slots), NCHW, get_accumulator_dtype(chain.dtype))
            for c in channels
        ]
        self._merge = Merge(stage, size, partials)
        return partials

    def add_launch(
        self, kernel: Any, programs: int, warps: int, stages: int, arguments: Any, *rest: Any
    ) -> None:
        """For the parameters, see `KernelLaunch`. `arguments` omits a kernel's `tail`."""
        if kernel.arg_names[-2] == "tail":
            arguments += (NO_TAIL,)
        use_pdl = self.device.supports_pdl
        self._items.append(KernelLaunch(kernel, use_pdl, programs, warps, stages, arguments, *rest))

    def add_simple_launch(
        self, kernel: Any, programs: int, warps: int, stages: int, *arguments: Any, **counts: float
    ) -> None:
        work = make_simple_work(self.device, programs, **counts)
        self.add_launch(kernel, programs, warps, stages, arguments, work)

    def add_reduction(self, total: Reduction) -> None:
        self._sums.append(total)

    def pop_reduction(self) -> Reduction | None:
        """The last sum that was asked for, which the caller's own kernel then does."""
        return self._sums.pop() if self._sums else None

    def allocate_weight_partials(self, weight: Filter, count: int, always: bool = False) -> Filter:
        """A buffer for `count` consecutive partials of a weight gradient, or `weight` itself."""
        group, out, source, h, w = weight.size
        stores_well = source == 1 or weight.strides.source == 1 or weight.bytes <= 2**16
        if count == 1 and (stores_well or weight.bytes > MAX_PARTIALS_BYTES) and not always:
            return weight
        dtype = get_accumulator_dtype(weight.pointer.dtype) if count > 1 else weight.pointer.dtype
        partials = self.allocate_filter(weight.size, dtype, count)
        strides = (weight.strides.out if out > 1 else weight.strides.group, *weight.strides[2:])
        whole = TensorView.from_strides(weight.pointer, (group * out, source, h, w), strides)
        self.add_reduction(Reduction(partials.pointer, count, whole))
        return partials

    def allocate_gradient_partials(
        self, conv: ConvOperands, count: int, can_sum_bias: bool
    ) -> tuple[Filter, Pointer | None]:
        """For the pass "backward": `count` partials of dw, ordered as `conv.weight`, and of db."""
        dw = self.allocate_weight_partials(conv.wgrad.weight, count)
        # A filter of one tap may see a view of dy that skips pixels, which the bias must count.
        sums_bias = can_sum_bias and self._bias_grad and self._bias_grad[0].size == conv.x.size
        db = self._allocate_bias_partials(count) if sums_bias else None
        return dw if conv.wgrad.reads_grad else dw.transpose(), db

    def _pack_bias_grad(self, grad: TensorView) -> None:
        """Sum `grad` by channel, in an existing copy of it if there is one."""
        if not self._find_copies(grad):
            self._items.append(TensorCopy(grad, None, prologue=self._get_prologue(grad)))
        index, copy = self._find_copies(grad)[0]
        sums = self._allocate_bias_partials(copy.split_pixels(summing=True)[0])
        self._items[index] = copy._replace(sums=sums)

    def _allocate_bias_partials(self, count: int) -> Pointer:
        """A buffer for `count` consecutive partials of the bias gradient, or the result itself."""
        assert self._bias_grad
        (grad, dtype), self._bias_grad = self._bias_grad, None
        result = Pointer("bias_grad", dtype, grad.size.c)
        if count == 1:
            return result
        partials = self.allocate(count * grad.size.c, get_accumulator_dtype(dtype))
        self.add_reduction(Reduction(partials, count, TensorView.from_vector(result)))
        return partials

    def flush_reductions(self, allow_tail: bool) -> None:
        """Run the pending reductions: in the last launch if `allow_tail` and that is faster."""
        if not (self._sums or self._merge):
            return
        if allow_tail and isinstance(self._items[-1], TensorCopy):
            # It only sums the bias gradient, so it can precede the launch that takes the tail.
            self._items.insert(-1, self._items.pop())
        last, pending = self._items[-1], (self.device, self._sums, self._merge)
        if allow_tail and isinstance(last, KernelLaunch):
            self._items[-1] = append_tail(last, *pending, self.allocate) or last
        if self._items[-1] is last:
            self._items.append(make_reduce_launch(*pending))
        self._sums, self._merge = [], None

    def finish(self, results: Iterable[Buffer] = (), int64_index: bool = False) -> Plan:
        """`int64_index` says whether an offset into a tensor of no pass can exceed 2^31."""
        if self._bias_grad:
            self._pack_bias_grad(self._bias_grad[0])
        needs_int64 = int64_index or self._int64_index or self._longest >= 2**31
        # Split-K partials alone keep their launch: such plans have been timed as they are.
        self.flush_reductions(allow_tail=self._merge is not None and not needs_int64)
        launches = list(self._iter_launches())
        # Programs that start early take whichever multiprocessors have room, so beside a
        # convolution they could be distributed unevenly. A short launch leaves room on all, and
        # tolerates any placement.
        short = [launch.name in _SHORT_KERNELS for launch in launches]
        for index, launch in enumerate(launches):
            if any(short[index : index + 2]):
                launches[index] = launch = launch._replace(releases_early=True)
            # A launch that uses TMA has 64-bit offsets only if it asked for them itself.
            if needs_int64 and not launch.uses_tma:
                launches[index] = launch._replace(int64_index=True)
        return Plan(tuple(launches), tuple(self._configs), self._workspace, tuple(results))

    def _iter_launches(self) -> Iterator[KernelLaunch]:
        """A pending activation copy and a pending weight copy share one `pack` launch."""
        tensors: list[TensorCopy] = []
        weights: list[WeightCopy] = []
        for item in (*self._items, None):
            if isinstance(item, TensorCopy):
                tensors.append(item)
            elif isinstance(item, WeightCopy):
                weights.append(item)
            else:
                for job in itertools.zip_longest(tensors, weights):
                    yield make_pack_launch(self.device, *job)
                tensors, weights = [], []
                if item:
                    yield item

    def _get_prologue(self, tensor: TensorView) -> StageChain:
        return self._prologues.get(tensor, EMPTY_CHAIN) if self._prologues else EMPTY_CHAIN

    def _find_copies(self, tensor: TensorView) -> list[tuple[int, TensorCopy]]:
        items = enumerate(self._items)
        return [(i, c) for i, c in items if isinstance(c, TensorCopy) and c.source == tensor]

    def _copy(
        self,
        tensor: TensorView,
        channels: int,
        order: Sequence[int],
        widths: tuple[int, int] | None,
        tf32: bool,
    ) -> TensorView:
        n, _, h, w = tensor.size
        size = (n, channels, h, w)
        for _, copy in self._find_copies(tensor):
            target, is_alike = copy.target, (copy.widths, copy.tf32) == (widths, tf32)
            if target and is_alike and target == TensorView.from_order(target.pointer, size, order):
                return target
        target = self.allocate_tensor(size, order, tensor.pointer.dtype)
        self._items.append(TensorCopy(tensor, target, widths, tf32, self._get_prologue(tensor)))
        return target
