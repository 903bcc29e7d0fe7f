"""Times calls in turns, and tells a difference from noise."""

import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

# Each contender runs for this many seconds and rounds at least.
_BUDGET, _FEWEST_ROUNDS = 0.05, 3
_SMALLEST_DIFFERENCE = 0.03


def interleaved(
    seconds_of: Callable[[Callable[[], Any]], float],
    calls: Mapping[str, Callable[[], Any]],
    rounds: int = _FEWEST_ROUNDS,
    budget: float = _BUDGET,
    before_each: Callable[[str], Any] = lambda name: None,
) -> dict[str, list[float]]:
    """Each call's seconds in each round, after one that warms up."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    # What a call finds in the heap and in the caches depends on the one before it.
    names, count = list(calls), len(calls)
    # Rotations of a zigzag, and their reverses, put each call after every other equally often.
    zigzag = [(i + 1) // 2 * (1 if i % 2 else -1) for i in range(count)]
    rows = [[names[(first + step) % count] for step in zigzag] for first in range(count)]
    orders = itertools.cycle([*rows, *(row[::-1] for row in rows)])
    done = spent = 0.0
    while done <= rounds or spent < budget * len(calls):
        for name in next(orders):
            before_each(name)
            samples[name].append(seconds_of(calls[name]))
            spent += samples[name][-1] if done else 0
        done += 1
    return {name: times[1:] for name, times in samples.items()}


def medians(samples: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in samples.items()}


def verdict(before: Sequence[float], after: Sequence[float]) -> str:
    """Compares times that were taken in turns. Noise is what the rounds disagree on."""
    ratios = sorted(old / new for old, new in zip(before, after, strict=True))
    ratio, trimmed = statistics.median(ratios), len(ratios) // 8
    if ratios[trimmed] <= 1 <= ratios[-1 - trimmed] or abs(ratio - 1) < _SMALLEST_DIFFERENCE:
        return "no difference"
    return f"{ratio:.2f}× faster" if ratio > 1 else f"{1 / ratio:.2f}× slower"
