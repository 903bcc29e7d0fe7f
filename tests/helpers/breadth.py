"""Divides a test's parameters between the quick tests and `pytest -m slow`.

The quick tests keep a representative of each kind of check. The rest is breadth, which CI runs.
"""

import pytest
from hypothesis import HealthCheck, settings


def slow(*values):
    """One set of a test's parameters that only `pytest -m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def huge(*values):
    """One for which CI has no time, and which only `pytest -m huge` runs."""
    return pytest.param(*values, marks=pytest.mark.huge)


def slow_except(quick, values):
    """The values of one parameter. Those that are not among `quick` are slow."""
    unknown = [value for value in quick if value not in values]
    assert not unknown, f"{unknown} would never run"
    return [value if value in quick else slow(value) for value in values]


def slow_after(count, values):
    """The values of one parameter. Only the first `count` are quick."""
    values = list(values)
    return values[:count] + [slow(value) for value in values[count:]]


def draws(*, quick, full):
    """Runs a test twice, with Hypothesis's settings for so many examples as its `draws`."""
    return pytest.mark.parametrize(
        "draws", [_settings(quick), slow(_settings(full))], ids=["few", "many"]
    )


def _settings(count):
    return settings(
        derandomize=True,
        deadline=None,
        max_examples=count,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
