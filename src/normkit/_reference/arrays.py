"""The reference's functions take and return these types."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Pair = tuple[ArrayLike, ArrayLike]


class Gradients(tuple[Floats | None, ...]):
    """The gradients of the positional arrays, in order. Those of keyword arrays are attributes."""

    @classmethod
    def of(cls, *positional: Floats | None, **keywords: Floats | Sequence[Floats] | None) -> Self:
        gradients = cls(positional)
        vars(gradients).update(keywords)
        return gradients


Pullback = Callable[[ArrayLike], tuple[Floats | None, ...]]
"""A pullback maps the result's gradient to those of the arrays."""


def doubles(array: ArrayLike | None, default: float = 0.0) -> Floats:
    """Converts an array to float64. The default stands for an absent array."""
    return np.asarray(default if array is None else array, np.float64)
