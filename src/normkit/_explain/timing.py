"""Times calls in interleaved rounds, and tells a difference from noise.

A machine's speed changes from second to second, so only times from the same round are compared.
"""

import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence

# Each contender runs for this many seconds and rounds at least.
_BUDGET = 0.05
_FEWEST_ROUNDS = 3
_SMALLEST_DIFFERENCE = 0.03


def _balanced_orders(names: Sequence[str]) -> list[list[str]]:
    """Returns orders in which each name follows every other equally often, as a Latin square.

    What a call finds in the heap and in the caches depends on the call before it.
    """
    count = len(names)
    zigzag = [(i + 1) // 2 if i % 2 else -(i // 2) for i in range(count)]  # 0, 1, -1, 2, -2, ...
    rotations = [[names[(first + step) % count] for step in zigzag] for first in range(count)]
    return rotations + [order[::-1] for order in rotations]


def interleaved(
    seconds_of: Callable[[Callable[[], object]], float],
    calls: Mapping[str, Callable[[], object]],
    rounds: int = _FEWEST_ROUNDS,
    budget: float = _BUDGET,
    before_each: Callable[[str], object] = lambda name: None,
) -> dict[str, list[float]]:
    """Returns each call's seconds in each round, after one round that warms up."""
    orders = itertools.cycle(_balanced_orders(list(calls)))

    def one_round() -> dict[str, float]:
        seconds = {}
        for name in next(orders):
            before_each(name)
            seconds[name] = seconds_of(calls[name])
        return seconds

    one_round()
    measured: list[dict[str, float]] = []
    spent = 0.0
    while len(measured) < rounds or spent < budget * len(calls):
        measured.append(one_round())
        spent += sum(measured[-1].values())
    return {name: [seconds[name] for seconds in measured] for name in calls}


def medians(samples: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in samples.items()}


def verdict(before: Sequence[float], after: Sequence[float]) -> str:
    """Compares the times from `interleaved`. Noise is what the rounds disagree on."""
    ratios = sorted(old / new for old, new in zip(before, after, strict=True))
    ratio = statistics.median(ratios)
    outliers = len(ratios) // 8  # This many are ignored at each end.
    rounds_disagree = ratios[outliers] <= 1 <= ratios[-1 - outliers]
    if rounds_disagree or abs(ratio - 1) < _SMALLEST_DIFFERENCE:
        return "no difference"
    return f"{ratio:.2f}× faster" if ratio > 1 else f"{1 / ratio:.2f}× slower"
