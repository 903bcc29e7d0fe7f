"""Merges a group's partial sums in float64, in a fixed order. One program does a whole group.

The launch that applies the result does that first. Its programs draw tickets for the groups, and
then wait until all are done. Whoever holds a ticket is running, so the wait ends in any order of
programs. The launch before it has cleared `tickets`.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from normkit._gpu.kernels.precision import exact, halves, joined, moved
from normkit._gpu.kernels.tiles import Size, kernel

BLOCK = tl.constexpr(512)
"""The partials that a merging program reads at once."""


@triton.jit
def extent(lengths: tl.tensor, sample: tl.tensor, positions: Size, present: tl.tensor) -> Any:
    """How many positions come before the padding, as a float64."""
    if lengths is None:
        count = positions.to(tl.float64)
    else:
        count = tl.load(lengths + sample, present, 0.0)
        count = tl.minimum(tl.maximum(count, 0.0), positions.to(tl.float64))
    return count


@triton.jit
def _counter(tickets: tl.tensor, which: tl.constexpr) -> Any:
    """Of the tickets that are drawn (0) and done (1), a cache line apart."""
    return tickets.to(tl.pointer_type(tl.int32), bitcast=True) + which * 32


@triton.jit
def clear(tickets: tl.tensor) -> None:
    if tickets is not None:  # noqa: SIM102 (the first is decided when compiling)
        if tl.program_id(0) == 0:
            tl.store(_counter(tickets, 0), 0)
            tl.store(_counter(tickets, 1), 0)


@triton.jit
def _done(tickets: tl.tensor) -> Any:
    count = tl.atomic_add(_counter(tickets, 1), 0, sem="acquire")
    tl.debug_barrier()  # Threads get it through shared memory, which the next atomic overwrites.
    return count


@triton.jit
def _draw(tickets: tl.tensor) -> Any:
    ticket = tl.atomic_add(_counter(tickets, 0), 1, sem="relaxed")
    tl.debug_barrier()
    return ticket


@triton.jit
def share_out(
    tickets: tl.tensor,
    count: Size,
    share: Size,
    given: tl.tuple,
    lengths: tl.tensor,
    MERGE: tl.constexpr,
    T: tl.constexpr,
    CHAIN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """Returns when all `count` groups are merged. A ticket is for `share` of them."""
    needed = (count + share - 1) // share
    done = _done(tickets)
    if done < needed:
        ticket = _draw(tickets)
        while ticket < needed:
            for group in range(ticket * share, tl.minimum(ticket * share + share, count)):
                MERGE(tl.full((), group, tl.int64), given, lengths, T, CHAIN, ACROSS)
            tl.debug_barrier()  # Every thread's stores come before the release.
            tl.atomic_add(_counter(tickets, 1), 1, sem="release")
            ticket = _draw(tickets)
        while done < needed:
            done = _done(tickets)


@triton.jit
def merge_moments(
    group: tl.tensor,
    given: tl.tuple,
    lengths: tl.tensor,
    T: tl.constexpr,
    CHAIN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """A partial is a count, two values that add up to a mean, and the squared deviations."""
    partials, statistics, group_size, pooled_pieces = given
    length = group_size.to(tl.int64) * pooled_pieces
    first = partials + group * length * 4
    anchor = joined((tl.load(first + 1), tl.load(first + 2)))
    counts = tl.full((ACROSS,), 0.0, tl.float64)
    offsets = counts
    squares = counts
    for start in range(0, length, ACROSS):
        i = start + tl.arange(0, ACROSS)
        slot, present = first + i * 4, i < length
        count = tl.load(slot, present, 0.0).to(tl.float64)
        mean = joined((tl.load(slot + 1, present, 0.0), tl.load(slot + 2, present, 0.0)))
        distance = mean - anchor
        counts += count
        offsets += count * distance
        squares += tl.load(slot + 3, present, 0.0) + count * distance * distance
    total = tl.maximum(tl.sum(counts), 1.0)
    offset = tl.sum(offsets) / total
    variance = tl.sum(squares) / total - offset * offset
    tl.store(statistics + group * 2, anchor + offset)
    tl.store(statistics + group * 2 + 1, tl.where(variance < 0, 0.0, variance))


@triton.jit
def merge_slopes(
    group: tl.tensor,
    given: tl.tuple,
    lengths: tl.tensor,
    T: tl.constexpr,
    CHAIN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """Write the pool's parameter gradients, and the group's two means in `slopes`."""
    partials, statistics, totals, slopes, links, sizes, eps = given
    groups, group_size, pooled_pieces, plane, positions, pool = sizes
    DOWN: tl.constexpr = BLOCK // ACROSS
    mean = halves(tl.load(statistics + group * 2), T)
    inverse_std = 1 / tl.sqrt(tl.load(statistics + group * 2 + 1) + exact(eps))
    total = tl.full((DOWN,), 0.0, tl.float64)
    correlation = total
    for first in range(0, group_size, DOWN):
        member = first + tl.arange(0, DOWN)
        c, cell = group % groups * group_size + member, group * group_size + member
        has_c = member < group_size
        sums = tl.full((DOWN, ACROSS), 0.0, tl.float64)
        products = sums
        for start in range(0, pooled_pieces, ACROSS):
            piece = start + tl.arange(0, ACROSS)[None, :]
            slot = partials + (cell[:, None] * pooled_pieces + piece) * 2
            present = has_c[:, None] & (piece < pooled_pieces)
            sums += tl.load(slot, present, 0.0)
            products += tl.load(slot + 1, present, 0.0)
        dbias, site = tl.sum(sums, 1), (c, c, cell, has_c)
        factor, _addend, displacement = CHAIN("coefficients", 0, 0, links, site, T)
        dweight = (tl.sum(products, 1) - moved(mean, -displacement)[1] * dbias) * inverse_std
        places = totals + cell, plane.to(tl.int64)
        CHAIN("store_coefficient_gradients", (dbias, dweight), places, links, site, T)
        total += factor * dbias
        correlation += factor * dweight
    length = extent(lengths, group // groups, positions, group >= 0)
    values = tl.maximum(length * group_size * pool, 1.0)
    tl.store(slopes + group * 2, tl.sum(total) / values)
    tl.store(slopes + group * 2 + 1, tl.sum(correlation) / values)


@kernel
def merge(
    partials: tl.tensor, statistics: tl.tensor, group_size: Size, pooled_pieces: Size
) -> None:
    """A launch of its own, where nothing is applied. So is the next."""
    given = partials, statistics, group_size, pooled_pieces
    merge_moments(tl.program_id(0).to(tl.int64), given, None, None, None, BLOCK)


@kernel
def merge_gradient(
    partials: tl.tensor,
    statistics: tl.tensor,
    arrays: tl.tuple,
    number: tl.float64,
    lengths: tl.tensor,
    totals: tl.tensor,
    slopes: tl.tensor,
    groups: Size,
    group_size: Size,
    positions: Size,
    pooled_pieces: Size,
    pool: Size,
    plane: Size,
    eps: tl.float64,
    T: tl.constexpr,
    CHAIN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    sizes = groups, group_size, pooled_pieces, plane, positions, pool
    given = partials, statistics, totals, slopes, (arrays, number), sizes, eps
    merge_slopes(tl.program_id(0).to(tl.int64), given, lengths, T, CHAIN, ACROSS)
