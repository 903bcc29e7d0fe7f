"""Merges a group's partial sums in float64, in a fixed order.

One program merges a whole group. In the backward pass it may merge only a part of the group's
channels, and then one program adds up the parts.

The launch that applies the result merges first. Its programs draw tickets for the groups, and
then wait until all are done. Whoever holds a ticket is running, so the wait ends in any order of
programs. The launch before it has cleared `tickets`.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from normkit._core.moment_formulas import mean_and_variance, sums_around_anchor
from normkit._gpu.kernels.arguments import Groups, Operands
from normkit._gpu.kernels.precision import exact, halves, joined, moved
from normkit._gpu.kernels.rescaling import (
    rescaled_rstd,
    unit_of,
)
from normkit._gpu.kernels.tiles import Channels, Size, kernel
from normkit._gpu.tracing import traced

_sums_around_anchor, _mean_and_variance = traced(sums_around_anchor), traced(mean_and_variance)

PARTIAL_SIZE = tl.constexpr(5)
"""A partial of the forward pass has this many values."""

BLOCK = tl.constexpr(512)
"""A merging program reads this many partials at once."""

MOST_PARTS = tl.constexpr(128)
"""A group's gradient sums are merged in at most this many parts."""

ROUND_WORDS = tl.constexpr(64)
"""Each of the two rounds that a launch can share out has this many words in `tickets`."""

MOST_POLLS = tl.constexpr(1 << 25)
"""A poll is a round trip to the L2 cache, so this many take seconds. A merge takes far less."""


class Merging(NamedTuple):
    """The partial sums that one launch leaves, and how the next shares out their merge."""

    partials: tl.tensor
    tickets: tl.tensor  # This is None unless the launch that applies also merges.
    stacks: Size  # A pool is reduced in this many stacks of samples.
    pooled_pieces: Size  # A channel has this many partials in a pool.
    share: Size  # One ticket stands for this many merges.


class GradientMeans(NamedTuple):
    """The tables in which the backward merge leaves each group's means of g and of g · x_hat."""

    gradient_means: tl.tensor
    shares: tl.tuple  # Its one table gets the parts' shares, and is `gradient_means` for one part.
    parts: Size  # A group is cut into this many parts, and one program merges each.


@triton.jit
def extent(lengths: tl.tensor, sample: tl.tensor, positions: Size, present: tl.tensor) -> tl.tensor:
    """Returns how many positions come before the padding, as a float64."""
    if lengths is None:
        count = positions.to(tl.float64)
    else:
        count = tl.load(lengths + sample, present, 0.0)
        count = tl.minimum(tl.maximum(count, 0.0), positions.to(tl.float64))
    return count


@triton.jit
def _counter(tickets: tl.tensor, which: tl.constexpr) -> tl.tensor:
    """Returns the address of the count of tickets that are drawn (0) or done (1).

    The counters lie a cache line apart, and 2 and 3 are those of the second round.
    """
    return tickets.to(tl.pointer_type(tl.int32), bitcast=True) + which * 32


@triton.jit
def clear(tickets: tl.tensor) -> None:
    if tickets is not None:  # noqa: SIM102 (The outer condition is decided when compiling.)
        if tl.program_id(0) == 0:
            for which in tl.static_range(4):
                tl.store(_counter(tickets, which), 0)


@triton.jit
def _done(tickets: tl.tensor) -> tl.tensor:
    count = tl.atomic_add(_counter(tickets, 1), 0, sem="acquire")
    tl.debug_barrier()  # Threads get it through shared memory, which the next atomic overwrites.
    return count


@triton.jit
def _draw(tickets: tl.tensor) -> tl.tensor:
    ticket = tl.atomic_add(_counter(tickets, 0), 1, sem="relaxed")
    tl.debug_barrier()
    return ticket


@triton.jit
def share_out(
    tickets: tl.tensor,
    count: Size,
    share: Size,
    given: tl.tuple,
    MERGE: tl.constexpr,
    T: tl.constexpr,
    FORMULAS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """Takes part in `count` merges, `share` for each ticket, and returns when all are done."""
    needed = (count + share - 1) // share
    done = _done(tickets)
    if done < needed:
        ticket = _draw(tickets)
        while ticket < needed:
            for group in range(ticket * share, tl.minimum(ticket * share + share, count)):
                MERGE(tl.full((), group, tl.int64), given, T, FORMULAS, ACROSS)
            tl.debug_barrier()  # Every thread's stores come before the release.
            tl.atomic_add(_counter(tickets, 1), 1, sem="release")
            ticket = _draw(tickets)
        polls = 0
        while (done < needed) & (polls < MOST_POLLS):
            done = _done(tickets)
            polls += 1
    tl.device_assert(done == needed, "normkit: a merge of partial sums did not finish")


@triton.jit
def merge_moments(
    group: tl.tensor, given: tl.tuple, T: tl.constexpr, FORMULAS: tl.constexpr, ACROSS: tl.constexpr
) -> None:
    """Merges a group's partials into its mean and variance, around the first partial's mean.

    A partial is a count, two values that add up to a mean, the squared deviations, and the scale
    that undoes their unit.
    """
    sizes, merging, statistics = given
    length = sizes.group_size.to(tl.int64) * merging.pooled_pieces
    first = merging.partials + group * length * PARTIAL_SIZE
    anchor = joined((tl.load(first + 1), tl.load(first + 2))) * tl.load(first + 4)
    counts = tl.full((ACROSS,), 0.0, tl.float64)
    distances, squares = counts, counts
    for start in range(0, length, ACROSS):
        i = start + tl.arange(0, ACROSS)
        slot, present = first + i * PARTIAL_SIZE, i < length
        count = tl.load(slot, present, 0.0).to(tl.float64)
        mean = joined((tl.load(slot + 1, present, 0.0), tl.load(slot + 2, present, 0.0)))
        scale = tl.load(slot + 4, present, 0.0).to(tl.float64)
        own_squares = tl.load(slot + 3, present, 0.0) * scale * scale
        part_distances, part_squares = _sums_around_anchor(
            count, mean * scale - anchor, own_squares
        )
        counts += count
        distances += part_distances
        squares += part_squares
    share = 1 / tl.maximum(tl.sum(counts), 1.0)
    whole_mean, variance = _mean_and_variance(anchor, tl.sum(distances), tl.sum(squares), share)
    tl.store(statistics + group * 2, whole_mean)
    tl.store(statistics + group * 2 + 1, tl.where(variance < 0, 0.0, variance))


@triton.jit
def merge_gradient_means(
    part: tl.tensor, given: tl.tuple, T: tl.constexpr, FORMULAS: tl.constexpr, ACROSS: tl.constexpr
) -> None:
    """Finds each channel's dbias = Σ dz and dweight = Σ dz · x_hat, and hands them to FORMULAS.

    `means.shares` gets the part's share of the group's mean of g, Σ factor · dbias / values, and of
    that of g · x_hat, Σ factor · dweight / values. A group's parts take its channels in turns.
    """
    sizes, merging, statistics, lengths, operands, means, eps = given
    groups, group_size, positions, pool, _pools = sizes
    partials, pooled_pieces, parts = merging.partials, merging.pooled_pieces, means.parts
    group = part // parts
    DOWN: tl.constexpr = BLOCK // ACROSS
    whole_mean, variance = tl.load(statistics + group * 2), tl.load(statistics + group * 2 + 1)
    shift, _rstd = rescaled_rstd(whole_mean, variance, eps, T)
    mean, unit = halves(whole_mean, shift, T), unit_of(shift, T)
    rstd = 1 / (tl.sqrt(variance + exact(eps)) * unit)
    total = tl.full((DOWN,), 0.0, tl.float64)
    mean_g_x_hat = total
    for first in range((part % parts).to(tl.int32) * DOWN, group_size, parts * DOWN):
        member = first + tl.arange(0, DOWN)
        c, sample_channel = group % groups * group_size + member, group * group_size + member
        has_c = member < group_size
        sums = tl.full((DOWN, ACROSS), 0.0, tl.float64)
        products = sums
        for start in range(0, pooled_pieces, ACROSS):
            piece = start + tl.arange(0, ACROSS)[None, :]
            slot = partials + (sample_channel[:, None] * pooled_pieces + piece) * 2
            present = has_c[:, None] & (piece < pooled_pieces)
            sums += tl.load(slot, present, 0.0)
            products += tl.load(slot + 1, present, 0.0)
        dbias, site = tl.sum(sums, 1), Channels(c, sample_channel, has_c)
        factor, _addend, displacement = FORMULAS("coefficients", 0, 0, operands, site, T)
        dweight = (tl.sum(products, 1) - moved(mean, -displacement * unit)[1] * dbias) * rstd
        FORMULAS("store_coefficient_gradients", dbias, dweight, operands, site, T)
        total += factor * dbias
        mean_g_x_hat += factor * dweight
    length = extent(lengths, group // groups, positions, group >= 0)
    values = tl.maximum(length * group_size * pool, 1.0)
    tl.store(means.shares[0] + part * 2, tl.sum(total) / values)
    tl.store(means.shares[0] + part * 2 + 1, tl.sum(mean_g_x_hat) / values)


@triton.jit
def add_parts(
    group: tl.tensor, given: tl.tuple, T: tl.constexpr, FORMULAS: tl.constexpr, ACROSS: tl.constexpr
) -> None:
    """Adds up a group's gradient means from the shares of at most ACROSS parts."""
    gradient_means, shares, parts = given
    part = tl.arange(0, ACROSS)
    for which in tl.static_range(2):
        own = tl.load(shares[0] + (group * parts + part) * 2 + which, part < parts, 0.0)
        tl.store(gradient_means + group * 2 + which, tl.sum(own))


@kernel
def merge(statistics: tl.tensor, sizes: Groups, merging: Merging) -> None:
    """Runs `merge_moments` as a launch of its own, for a stage that applies nothing."""
    merge_moments(tl.program_id(0).to(tl.int64), (sizes, merging, statistics), None, None, BLOCK)


@kernel
def merge_gradient(
    gradient_means: tl.tensor,
    statistics: tl.tensor,
    lengths: tl.tensor,
    operands: Operands,
    sizes: Groups,
    merging: Merging,
    eps: tl.float64,
    T: tl.constexpr,
    FORMULAS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """Runs `merge_gradient_means` as a launch of its own, for a stage that applies nothing."""
    means = GradientMeans(gradient_means, (gradient_means,), 1)
    given = sizes, merging, statistics, lengths, operands, means, eps
    merge_gradient_means(tl.program_id(0).to(tl.int64), given, T, FORMULAS, ACROSS)
