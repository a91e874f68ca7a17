"""Reductions by channel in an epilogue. Each program stores partials, which `norm.merge` combines.

Partials have the layout (channel, slot). A program's `slot` is a tuple of its index, the mask of
its channels, and the pixel mask of each tile.

Tiles are [channels, pixels]; or with LANES, [threads, channels of a thread], where threads that are
LANES apart have the same channels.
"""

import triton
import triton.language as tl


@triton.jit
def store_moments(values, targets, c, slot, LANES: tl.constexpr, SHORT: tl.constexpr):
    """The mean, the centred sum of squares and the count. A raw sum of squares would cancel.

    SHORT values have 16 bits, so that a tile's sum of equal ones is exact. The mean of longer ones
    is corrected once, or a constant channel would be left with the sum's rounding error.
    """
    DTYPE: tl.constexpr = values[0].dtype
    count = tl.zeros(slot[2][0].shape, DTYPE)
    total = tl.zeros(values[0].shape, DTYPE)
    for t in tl.static_range(len(values)):
        count += slot[2][t].to(DTYPE)
        total += tl.where(slot[2][t], values[t], 0.0)
    if count.shape[0] == 1:
        count = tl.sum(count)
    else:
        count = _sum_over_pixels(count, LANES)
    mean = divide(_sum_over_pixels(total, LANES), tl.maximum(count, 1.0))
    center = _broadcast_sums(mean, total, LANES)

    squares = tl.zeros(values[0].shape, DTYPE)
    residual = squares
    for t in tl.static_range(len(values)):
        centered = tl.where(slot[2][t], values[t] - center, 0.0)
        squares += centered * centered
        residual += centered
    square = _sum_over_pixels(squares, LANES)
    if not SHORT:
        error = divide(_sum_over_pixels(residual, LANES), tl.maximum(count, 1.0))
        mean, square = mean + error, square - error * error * count
    _store_partial(targets[0], mean, c, slot[0], slot[1], LANES)
    _store_partial(targets[1], square, c, slot[0], slot[1], LANES)
    # All channels have one count.
    _store_partial(targets[2], count, c, slot[0], slot[1] & (c == 0), LANES)


@triton.jit
def add_to_moments(sums, values, masks, is_first, LANES: tl.constexpr):
    """`sums` is the sum of ``value - pivot``, the sum of its squares, and the pivot.

    The pivot is the first tile's mean or, with LANES, the thread's first value. Cancellation then
    costs the variance at most one fp32 rounding for each tile, which 16-bit values can afford.
    """
    total, squares, pivot = sums
    if LANES is not None:
        pivot = tl.where(is_first, values[0], pivot)
    elif is_first:
        count = tl.sum(tl.where(masks[0], tl.full(values[0].shape, 1.0, total.dtype), 0.0), 1)
        pivot = divide(tl.sum(tl.where(masks[0], values[0], 0.0), 1), count)[:, None]
    for t in tl.static_range(len(values)):
        centered = tl.where(masks[t], values[t] - pivot, 0.0)
        total += _sum_within_tile(centered, LANES)
        squares += _sum_within_tile(centered * centered, LANES)
    return total, squares, pivot


@triton.jit
def store_carried_moments(sums, count, targets, c, slot, LANES: tl.constexpr):
    """As `store_moments`, from `add_to_moments`. Each element of `sums` has `count` terms."""
    total, squares, pivot = sums
    count = tl.broadcast_to(count.to(total.dtype), total.shape)
    offset = divide(total, tl.maximum(count, 1.0))
    squares = tl.maximum(squares - total * offset, 0.0, tl.PropagateNan.ALL)
    counts = _sum_over_pixels(count, LANES)
    # Threads are merged around their largest pivot, which keeps a constant channel's mean exact.
    common = pivot
    if LANES is not None:
        pivots = _split_lanes(tl.where(count > 0, pivot, -float("inf")), LANES)
        common = _broadcast_sums(tl.max(pivots, 0), total, LANES)
    offset = tl.where(count > 0, pivot - common + offset, 0.0)
    shift = _broadcast_sums(
        divide(_sum_over_pixels(count * offset, LANES), tl.maximum(counts, 1.0)), total, LANES
    )
    squares += count * (offset - shift) * (offset - shift)
    _store_broadcast(targets[0], common + shift, c, slot[0], slot[1])
    _store_partial(targets[1], _sum_over_pixels(squares, LANES), c, slot[0], slot[1], LANES)
    _store_partial(targets[2], counts, c, slot[0], slot[1] & (c == 0), LANES)


@triton.jit
def add_to_sums(sums, values, kept, masks, LANES: tl.constexpr):
    """`sums` starts with the sum of the values and that of their products with `kept`."""
    total, products, unused = sums
    for t in tl.static_range(len(values)):
        value = tl.where(masks[t], values[t], 0.0)
        total += _sum_within_tile(value, LANES)
        products += _sum_within_tile(value * kept[t], LANES)
    return total, products, unused


@triton.jit
def add_terms(sums, terms, mask, FIRST: tl.constexpr, LANES: tl.constexpr):
    """Add one tile's ``terms[1:]`` to `sums`, from the index FIRST on."""
    updated = ()
    for i in tl.static_range(3):
        if i >= FIRST and i - FIRST + 1 < len(terms):
            term = tl.where(mask, terms[i - FIRST + 1], 0.0)
            updated += (sums[i] + _sum_within_tile(term, LANES),)
        else:
            updated += (sums[i],)
    return updated


@triton.jit
def _sum_within_tile(tile, LANES: tl.constexpr):
    """[channels, 1] of [channels, pixels]. With LANES, each thread keeps its own terms."""
    if LANES is None:
        return tl.sum(tile, 1)[:, None]
    else:
        return tile


@triton.jit
def store_sums(sums, targets, c, slot, LANES: tl.constexpr):
    """Store each of the three `sums` that has a target."""
    for i in tl.static_range(3):
        if targets[i].pointer is not None:
            total = _sum_over_pixels(sums[i], LANES)
            _store_partial(targets[i], total, c, slot[0], slot[1], LANES)


@triton.jit
def divide(a, b):
    """Rounded to nearest, so that the mean of equal values is that value."""
    return a / b if a.dtype == tl.float64 else tl.div_rn(a, tl.broadcast_to(b, a.shape))


@triton.jit
def _sum_over_pixels(tile, LANES: tl.constexpr):
    """Each channel's sum: [channels], or [LANES, channels of a thread].

    Were the summed dimension kept, Triton would lay the whole tile out to suit the small store.
    """
    if LANES is None:
        return tl.sum(tile, 1)
    else:
        return tl.sum(_split_lanes(tile, LANES), 0)


@triton.jit
def _broadcast_sums(sums, tile, LANES: tl.constexpr):
    """From the shape of `_sum_over_pixels` to one that broadcasts to `tile`."""
    if LANES is None:
        return sums[:, None]
    else:
        return sums[None].broadcast_to(_split_lanes(tile, LANES).shape).reshape(tile.shape)


@triton.jit
def _split_lanes(tile, LANES: tl.constexpr):
    return tile.reshape(tile.shape[0] // LANES, LANES, tile.shape[1])


@triton.jit
def _store_partial(view, sums, c, index, mask, LANES: tl.constexpr):
    if LANES is None:
        at = view.pointer + (c * view.c + index)
        tl.store(at.reshape(at.shape[0]), sums, mask.reshape(at.shape[0]))
    else:
        _store_broadcast(view, _broadcast_sums(sums, c, LANES), c, index, mask)


@triton.jit
def _store_broadcast(view, sums, c, index, mask):
    """As `_store_partial`, for `sums` in the shape that `_broadcast_sums` gives."""
    tl.store(view.pointer + (c * view.c + index), sums, mask)
