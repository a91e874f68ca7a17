"""Prologues and epilogues: a chain of stages that every kernel runs on its tiles in the same way.

`fastconv.stages` says what each stage computes. A chain carries two values for each
element, in the accumulator's precision: `value`, and `aux`, which gradient stages set and read.

A kernel passes a tuple of tiles that share their images `n` and channels `c`, and for each tile
its `pixels`: (h, w, mask). An operand that does not vary by pixel is then loaded only once. Where
an operand is a tensor descriptor, `pixels` has a fourth item: the `corner` that `load_tile` takes.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .activations import activate
from .constant import Constant
from .expression import evaluate
from .geometry import (
    Axis,
    Dims,
    div_mod,
    get_accumulator_type,
    is_constant,
    is_in_range,
    locate,
    to_int32,
)
from .partials import (
    add_terms,
    add_to_moments,
    add_to_sums,
    store_carried_moments,
    store_moments,
    store_sums,
)
from .ptx import narrow, widen

#: The K tile of `add_product`'s loop.
_BLOCK_K = tl.constexpr(32)
#: The parts whose sum is `add_product`'s matrix. Three in bf16 hold all the bits of fp32.
MATRIX_PARTS = tl.constexpr(3)


class StageOp(Constant):
    """The compile-time part of a stage."""

    kind: str
    activation: str | None = None
    #: Triton's name for the dtype of the results.
    dtype: str = "fp32"
    #: The window of `unpool`. `d` is None in 2-D.
    h: Axis | None = None
    w: Axis | None = None
    d: Axis | None = None
    #: Of a store: whether the next stage rounds to the stored dtype, which is then `dtype`.
    is_rounded_next: bool = False
    #: Of `unpool`: whether the tiles are one block of h.stride by w.stride pixels, row-major.
    is_aligned: bool = False
    #: The instructions of an expression.
    code: tuple[tuple[Any, ...], ...] | None = None
    #: The number of totals in the expressions before it.
    first_total: int = 0


class View(NamedTuple):
    """An operand and its strides. Those of the dimensions that it is broadcast along are None."""

    #: A pointer, a tensor descriptor, or None for an absent operand. Triton 3.6 cannot compare a
    #: whole tuple with None.
    pointer: Any = None
    n: int | None = None
    c: int | None = None
    h: int | None = None
    w: int | None = None


class StageArgs(NamedTuple):
    op: StageOp
    #: Always four.
    operands: tuple[View, ...]
    number: Any = None
    #: Of `unpool`'s pooled tensor.
    size: Dims | None = None
    #: Of `unpool` in 3-D: the height of one frame of the value, and of the pooled tensor.
    frame_heights: tuple[int, int] | None = None


class ChainArgs(NamedTuple):
    size: Dims | None
    #: The number of stages before the reduction.
    length: int
    stages: tuple[StageArgs, ...] | None
    #: Its kind is "moments", "sums", "totals" for the sums of expressions, or "" if there is none.
    reduction: StageOp = StageOp("")
    #: Where the reduction stores its partials.
    partials: tuple[View, ...] | None = None


@triton.jit
def run_chain(values, chain, n, c, pixels, slot=None, LANES: tl.constexpr = None, vectors=None):
    """The tiles after all stages. For `slot` and LANES, which reductions need, see `partials`.

    A loop over the same channels passes `vectors` from `load_vectors`.
    """
    KIND: tl.constexpr = chain.reduction.kind
    totals = ((c, c, c), values)  # A placeholder, unless stages add to them.
    if KIND == "sums" or KIND == "totals":
        totals = ((tl.zeros(c.shape, values[0].dtype),) * 3, slot[2])
    values, sums = _run_stages(values, values, totals, chain, n, c, pixels, LANES, vectors)
    if KIND == "moments":
        IS_16_BIT: tl.constexpr = _parse_dtype(chain.reduction.dtype).primitive_bitwidth == 16
        store_moments(values, chain.partials, c, slot, LANES, IS_16_BIT)
    elif KIND != "":
        store_sums(sums, chain.partials, c, slot, LANES)
    return values


@triton.jit
def run_in_loop(values, inputs, chain, n, c, pixels, state, vectors, LANES: tl.constexpr = None):
    """`run_chain` for one iteration of a loop. A reduction adds to the sums, which it returns.

    `state` is the sums, the pixels of each tile that count, and whether this is the first
    iteration. The sums are then three tensors of zeros: [channels, 1], or with LANES of the tiles'
    shape. `store_loop_sums` stores them after the last. A `load_aux` stage with no tensor takes
    `inputs`, which the kernel has loaded.
    """
    totals = (state[0], state[1])
    values, sums = _run_stages(values, inputs, totals, chain, n, c, pixels, LANES, vectors)
    if chain.reduction.kind == "moments":
        sums = add_to_moments(sums, values, state[1], state[2], LANES)
    return sums


@triton.jit
def store_loop_sums(sums, count, chain, c, slot, LANES: tl.constexpr):
    """`count` is the number of pixels that went into each element of `sums`."""
    if chain.reduction.kind == "moments":
        store_carried_moments(sums, count, chain.partials, c, slot, LANES)
    elif chain.reduction.kind != "":
        store_sums(sums, chain.partials, c, slot, LANES)


@triton.jit
def load_vectors(chain, c, n=None):
    """Each stage's operands that vary by channel alone or, given `n`, by image and channel.

    Triton moves no load out of a loop that stores.
    """
    vectors = ()
    for i in tl.static_range(chain.length):
        vectors += (_load_stage_vectors(chain.stages[i], chain.size, c, n),)
    return vectors


@triton.jit
def load_tile(view, n, c, pixel):
    """A tile of a tensor, which is zero outside the mask or, with a descriptor, out of bounds.

    `pixel[3]` is the tile's first channel and flat pixel index. For a 3-D descriptor, that index is
    within the image that follows it. For a 5-D descriptor, which is as `gemm.boxes.load_box` has
    it, the box's (n, h, w) and its two phases follow.
    """
    if is_descriptor(view.pointer):
        block = view.pointer.load(_get_block_offsets(view, pixel[3]))
        return block.reshape(block.numel // c.shape[0], c.shape[0]).T
    else:
        return tl.load(_get_address(view, n, c, pixel[0], pixel[1]), pixel[2], 0.0)


@triton.jit
def _store_tile(view, value, n, c, pixel):
    if is_descriptor(view.pointer):
        block = value.to(view.pointer.dtype).T.reshape(view.pointer.block_shape)
        view.pointer.store(_get_block_offsets(view, pixel[3]), block)
    else:
        target = _get_address(view, n, c, pixel[0], pixel[1])
        tl.store(target, value.to(target.dtype.element_ty), pixel[2])


@triton.jit
def _get_block_offsets(view, corner):
    if len(view.pointer.block_shape) == 2:
        return corner[1], corner[0]
    elif len(view.pointer.block_shape) == 3:
        return corner[2], corner[1], corner[0]
    else:
        c, _, n, h, w, phase_h, phase_w = corner
        return to_int32((n, h, phase_h, w, phase_w * view.w + c))


@triton.constexpr_function
def is_descriptor(operand):
    return hasattr(operand, "block_shape")


@triton.jit
def _run_stages(values, aux, totals, chain, n, c, pixels, LANES: tl.constexpr, vectors):
    """`totals` is three sums and the pixel mask of each tile. Returns the tiles and the sums."""
    for i in tl.static_range(chain.length):
        if vectors is None:
            stage_vectors = _load_stage_vectors(chain.stages[i], chain.size, c, None)
        else:
            stage_vectors = vectors[i]
        values, aux, totals = _run_stage(
            values, aux, totals, stage_vectors, chain.stages[i], chain.size, n, c, pixels, LANES
        )
    sums, masks = totals
    if chain.reduction.kind == "sums":
        sums = add_to_sums(sums, values, aux, masks, LANES)
    return values, sums


@triton.jit
def _load_stage_vectors(stage, size, c, n):
    """The integer tensor `c` is the placeholder for each operand that is not loaded here."""
    loaded = ()
    for i in tl.static_range(4):
        if (
            stage.operands[i].pointer is None
            or stage.operands[i].h is not None
            or (stage.operands[i].n is not None and n is None)
        ):
            loaded += (c,)
        else:
            loaded += (_load_vector(stage.operands[i], size, n, c),)
    return loaded


@triton.jit
def _run_stage(values, aux, totals, vectors, stage, size, n, c, pixels, LANES: tl.constexpr):
    KIND: tl.constexpr = stage.op.kind
    if KIND == "store":
        for t in tl.static_range(len(values)):
            value = values[t]
            if stage.op.is_rounded_next:  # The two stages then share one conversion.
                value = narrow(value, _parse_dtype(stage.op.dtype))
            _store_tile(stage.operands[0], value, n, c, pixels[t])
    elif KIND == "add_product":
        values = (_add_product(values[0], stage, size, n, c, pixels[0]),)
    elif KIND == "unpool" and stage.op.is_aligned:
        values = _unpool(values, stage, n, c, pixels[0])
    elif KIND == "unpool":
        updated = ()
        for t in tl.static_range(len(values)):
            updated += _unpool((values[t],), stage, n, c, pixels[t])
        values = updated
    else:
        operands = ()
        for i in tl.static_range(4):
            operands += (_load_operand(stage.operands[i], vectors[i], values, size, n, c, pixels),)
        FAST_MATH: tl.constexpr = _parse_dtype(stage.op.dtype).primitive_bitwidth == 16
        updated, updated_aux = (), ()
        for t in tl.static_range(len(values)):
            loaded = (operands[0][t], operands[1][t], operands[2][t], operands[3][t])  # type: ignore[misc]
            if KIND == "expression":
                registers = (values[t], aux[t]) + loaded
                value, other, terms = evaluate(registers, stage.op, c < size.c, FAST_MATH)
                sums = add_terms(totals[0], terms, totals[1][t], stage.op.first_total, LANES)
                totals = (sums, totals[1])
            else:
                value, other = _run_elementwise(values[t], aux[t], loaded, stage, FAST_MATH)
            updated, updated_aux = updated + (value,), updated_aux + (other,)
        values, aux = updated, updated_aux
    return values, aux, totals


@triton.jit
def _run_elementwise(value, aux, loaded, stage, FAST_MATH: tl.constexpr):
    """A stage that needs nothing but its own element of each operand."""
    KIND: tl.constexpr = stage.op.kind
    if KIND == "add":
        value += stage.number if stage.operands[0].pointer is None else loaded[0]
    elif KIND == "mul":
        value *= stage.number if stage.operands[0].pointer is None else loaded[0]
    elif KIND == "normalize":  # mean, variance, weight, bias
        scale = _scale(tl.rsqrt(loaded[1] + stage.number), loaded[2], stage.operands[2])
        value = _shift((value - loaded[0]) * scale, loaded[3], stage.operands[3])
    elif KIND == "activation":
        value, _ = activate(value, value, stage.number, stage.op.activation, FAST_MATH)
    elif KIND == "round":
        value = widen(narrow(value, _parse_dtype(stage.op.dtype)), value.dtype)
    elif KIND == "keep":  # tensor, mean, variance
        if stage.operands[0].pointer is not None:
            aux = tl.broadcast_to(loaded[0], value.shape)
        if stage.operands[1].pointer is not None:
            aux = (aux - loaded[1]) * tl.rsqrt(loaded[2] + stage.number)
    elif KIND == "activation_grad":  # weight, bias
        x = _shift(_scale(aux, loaded[0], stage.operands[0]), loaded[1], stage.operands[1])
        _, value = activate(x, value, stage.number, stage.op.activation, FAST_MATH)
    else:  # variance, weight, and the means of weight * value and of weight * value * kept
        tl.static_assert(KIND == "normalize_grad")
        value = _scale(value, loaded[1], stage.operands[1])
        if stage.operands[2].pointer is not None:
            value = value - loaded[2] - aux * loaded[3]
        value *= tl.rsqrt(loaded[0] + stage.number)
    return value, aux


@triton.jit
def _scale(value, factor, view):
    return value if view.pointer is None else value * factor


@triton.jit
def _shift(value, term, view):
    return value if view.pointer is None else value + term


@triton.constexpr_function
def _parse_dtype(dtype):
    return tl.dtype(dtype)


@triton.jit
def _get_address(view, n, c, h, w):
    return view.pointer + locate(view, n, c, h, w)


@triton.jit
def _load_operand(view, vector, values, size, n, c, pixels):
    """The operand for each tile. An absent one gives `values`, which nothing reads."""
    if view.pointer is None:
        return values
    else:
        if view.h is None:
            if not vector.dtype.is_floating():
                vector = _load_vector(view, size, n, c)
        loaded = ()
        for t in tl.static_range(len(values)):
            if view.h is None:
                loaded += (vector.to(values[t].dtype),)
            elif is_constant(view.c):  # Channels are adjacent.
                loaded += (widen(load_tile(view, n, c, pixels[t]), values[t].dtype),)
            else:
                loaded += (load_tile(view, n, c, pixels[t]).to(values[t].dtype),)
        return loaded


@triton.jit
def _load_vector(view, size, n, c):
    if view.n is None:
        return tl.load(view.pointer + c * view.c, c < size.c, 0.0)
    elif view.c is None:
        return tl.load(view.pointer + n * view.n, n < size.n, 0.0)
    else:
        return tl.load(view.pointer + (n * view.n + c * view.c), (n < size.n) & (c < size.c), 0.0)


@triton.jit
def _add_product(value, stage, size, n, c, pixel):
    """Adds a tensor's 1x1 convolution with each part of a matrix, to [channels, pixels]."""
    h, w = pixel[0], pixel[1]
    in_bounds = (n < size.n) & (h < size.h) & (w < size.w)
    lane = tl.arange(0, _BLOCK_K)
    for k in range(0, tl.maximum(size.c, 1), _BLOCK_K):
        k_mask = k + lane < size.c
        row = stage.operands[1].pointer + c * stage.operands[1].n + (k + lane)[None, :]
        address = _get_address(stage.operands[0], n, (k + lane)[:, None], h, w)
        source = tl.load(address, in_bounds & k_mask[:, None], 0.0)  # [K, N]
        for index in tl.static_range(MATRIX_PARTS):
            part = tl.load(row + index * size.c, (c < size.c) & k_mask[None, :], 0.0)  # [M, K]
            value = tl.dot(part, source, value, input_precision="ieee", out_dtype=value.dtype)
    return value


@triton.jit
def _unpool(values, stage, n, c, pixel):
    """Adds the elements of a pooled tensor whose window selected each pixel.

    `values` is one tile at `pixel` or, if the stage is aligned, the block that starts there.
    """
    D: tl.constexpr = stage.op.d
    ADD_FRAME: tl.constexpr = _unpool_block if stage.op.is_aligned else _unpool_tile
    if D is None:
        values = ADD_FRAME(values, stage, n, c, pixel, 0, stage.size.h, 0)
    else:
        frame, row = div_mod(pixel[0], stage.frame_heights[0])
        padded_d, height = frame - D.offset, stage.frame_heights[1]
        for i in range((D.taps + D.stride - 1) // D.stride):
            frame_row, t = (padded_d // D.stride - i) * height, padded_d % D.stride + i * D.stride
            covers = pixel[2] & (t < D.taps) & is_in_range(frame_row, stage.size.h)
            values = ADD_FRAME(values, stage, n, c, (row, pixel[1], covers), frame_row, height, t)
    return values


@triton.jit
def _unpool_tile(values, stage, n, c, pixel, frame_row, height, t):
    """`_unpool` for the pooled frame that starts at `frame_row`, through the depth tap `t`."""
    (value,) = values
    H: tl.constexpr = stage.op.h
    W: tl.constexpr = stage.op.w
    padded_h, padded_w = pixel[0] - H.offset, pixel[1] - W.offset
    for i in tl.static_range((H.taps + H.stride - 1) // H.stride):
        h, r = padded_h // H.stride - i, padded_h % H.stride + i * H.stride
        for j in tl.static_range((W.taps + W.stride - 1) // W.stride):
            w, s = padded_w // W.stride - j, padded_w % W.stride + j * W.stride
            covers = (
                (r < H.taps) & (s < W.taps) & is_in_range(h, height) & is_in_range(w, stage.size.w)
            )
            pooled = _load_pooled(stage, n, c, frame_row + h, w, pixel[2] & covers)
            value += _take_tap(pooled, t * H.taps + r, s, stage)
    return (value,)


@triton.jit
def _unpool_block(values, stage, n, c, pixel, frame_row, height, t):
    """`_unpool_tile` where each tile's tap is a constant, so that the tiles share their loads."""
    H: tl.constexpr = stage.op.h
    W: tl.constexpr = stage.op.w
    top, left = pixel[0] // H.stride, pixel[1] // W.stride
    for i in tl.static_range(_get_first_window(H), (H.stride - 1 - H.offset) // H.stride + 1):
        for j in tl.static_range(_get_first_window(W), (W.stride - 1 - W.offset) // W.stride + 1):
            mask = pixel[2] & is_in_range(top + i, height) & is_in_range(left + j, stage.size.w)
            pooled, updated = _load_pooled(stage, n, c, frame_row + top + i, left + j, mask), ()
            for k in tl.static_range(len(values)):
                value = values[k]
                if _get_tap(k // W.stride, i, H) >= 0 and _get_tap(k % W.stride, j, W) >= 0:
                    r, s = _get_tap(k // W.stride, i, H), _get_tap(k % W.stride, j, W)
                    value += _take_tap(pooled, t * H.taps + r, s, stage)
                updated += (value,)
            values = updated
    return values


@triton.constexpr_function
def _get_first_window(axis):
    """The first window that covers pixel 0."""
    return -((axis.taps - 1 + axis.offset) // axis.stride)


@triton.constexpr_function
def _get_tap(pixel, window, axis):
    """The tap through which `window` reads `pixel`, or -1."""
    tap = pixel - axis.offset - window * axis.stride
    return tap if 0 <= tap < axis.taps else -1


@triton.jit
def _load_pooled(stage, n, c, h, w, mask):
    """The elements, and the taps that they came from. With no taps, the elements twice."""
    term = tl.load(_get_address(stage.operands[0], n, c, h, w), mask, 0.0)
    term = term.to(get_accumulator_type(term.dtype))
    if stage.operands[1].pointer is None:
        return term, term
    else:
        return term, tl.load(_get_address(stage.operands[1], n, c, h, w), mask, 0)


@triton.jit
def _take_tap(pooled, r, s, stage):
    if stage.operands[1].pointer is None:
        return pooled[0]
    else:
        return tl.where(pooled[1] == r * stage.op.w.taps + s, pooled[0], 0.0)
