"""Makes the arrays and the keywords that the checks pass to an operator."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normkit._devices.samples import Sample

Floats = NDArray[np.floating]

NUMPY_NAMES = {"groups": "num_groups", "gain": "g"}
"""The samples use the records' names for arguments. NumPy's functions and the reference differ."""


def channels_last(array: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


def keywords_for(
    sample: Sample, arrays: Mapping[str, object], names: Mapping[str, str]
) -> dict[str, Any]:
    keywords = {
        names.get(name, name): value for name, value in {**sample.keywords, **arrays}.items()
    }
    if "scale" in keywords:
        keywords["modulation"] = keywords.pop("scale"), keywords.pop("shift")
    return keywords
