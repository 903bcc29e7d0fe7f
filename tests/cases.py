"""The table of cases. Attributes carry `normkit.numpy`'s names, and channels are axis 1."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from normkit import _reference

DTYPES = {
    "float32": np.float32,
    "float64": np.float64,
    "bfloat16": ml_dtypes.bfloat16,
    "float16": np.float16,
}
# Of a tensor's largest value. A 16-bit result may add half a unit in the last place of each value.
BOUNDS = {"float64": 1e-12, "float32": 2e-6, "bfloat16": 2e-6, "float16": 2e-6}
ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-11}


class Case(NamedTuple):
    operator: str
    shape: tuple
    attributes: dict
    channels_last: bool = False
    present: tuple = (True, True)  # group norm's weight and bias
    mean: float = 0.0
    dtypes: tuple = ("float32",)

    def __str__(self):
        extras = ["last"] * self.channels_last + [f"mean{self.mean:g}"] * bool(self.mean)
        extras += [f"present{self.present}"] * (not all(self.present))
        words = [self.operator, "x".join(map(str, self.shape)), *self.attributes.values(), *extras]
        return "-".join(map(str, words)).replace(" ", "")

    def arrays(self, dtype="float32"):
        """The input and its parameters, and an upstream gradient."""
        random = np.random.default_rng(0)

        def draw(shape, mean=0.0):
            return np.asarray(random.standard_normal(shape) + mean).astype(DTYPES[dtype])

        x, dy = draw(self.shape, self.mean), draw(self.shape)
        if self.channels_last:
            x, dy = to_channels_last(x), to_channels_last(dy)
        if self.operator == "group_norm":
            return [x, *(draw(self.shape[1]) if wanted else None for wanted in self.present)], dy
        if self.operator == "weight_norm":
            axis = self.attributes["axis"]
            kept = [size if a == axis else 1 for a, size in enumerate(self.shape)]
            return [x, draw(() if axis is None else kept)], dy
        return [x], dy

    def call(self, function, arrays, **extra):
        """Call a function that has `normkit.numpy`'s signature."""
        names = {"group_norm": ("x", "weight", "bias"), "weight_norm": ("v", "g")}
        named = dict(zip(names.get(self.operator, ("x",)), arrays, strict=True))
        return function(**named, **self.attributes, **extra)

    def expected(self, arrays, dy, **extra):
        y, pullback = self.call(getattr(_reference, self.operator), arrays, **extra)
        return [y, *pullback(dy)]


def to_channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def assert_accurate(results, expected, dtype="float32", roundings=1):
    for index, (found, true) in enumerate(zip(results, expected, strict=True)):
        if true is None:
            assert found is None
            continue
        assert found.shape == true.shape
        allowed = BOUNDS[dtype] * np.abs(true).max(initial=0)
        allowed = allowed + roundings * ROUNDING.get(dtype, 0) * np.abs(true)
        excess = np.abs(found.astype(np.float64) - true) - allowed
        assert np.all(excess <= 0), f"result {index} is {np.max(excess):.2e} beyond the bound"


def group_norm(shape, num_groups, activation=None, **options):
    return Case("group_norm", shape, dict(num_groups=num_groups, activation=activation), **options)


def lrn(shape, size, beta=0.75, **options):
    return Case(
        "local_response_norm", shape, dict(size=size, alpha=0.7, beta=beta, k=1.5), **options
    )


def renorm(shape, p, axis, **options):
    """With a limit between two slices' norms, so that some are scaled and some are not."""
    case = Case("renorm", shape, {}, **options)
    slices = np.moveaxis(case.arrays("float64")[0][0], axis, 0).reshape(shape[axis], -1)
    norms = np.sort(np.linalg.norm(slices, p, axis=1))
    limit = norms[len(norms) // 2 - 1 :][:2].mean() if len(norms) > 1 else norms[0] / 2
    return case._replace(attributes=dict(p=p, axis=axis, max_norm=float(f"{limit:.6g}")))


def weight_norm(shape, axis, **options):
    return Case("weight_norm", shape, dict(axis=axis), **options)


EVERY = tuple(DTYPES)
WIDE = ("float32", "float64")

SMALL = [
    group_norm((2, 6, 3, 5), 3, dtypes=EVERY),
    group_norm((2, 12, 3, 2), 2, channels_last=True, dtypes=EVERY),
    group_norm((5, 20), 2, dtypes=EVERY),
    group_norm((2, 6, 7), 6, channels_last=True),
    group_norm((2, 4, 2, 3, 2), 1, channels_last=True),
    group_norm((1, 4, 2, 1, 2, 3), 2),
    group_norm((2, 6, 5), 2, present=(False, True)),
    group_norm((2, 6, 5), 2, present=(True, False)),
    group_norm((3, 12), 3, present=(False, False)),
    *(
        group_norm((2, 4, 11), 2, activation, dtypes=WIDE)
        for activation in ("silu", "relu", "gelu", "gelu_tanh", "mish")
    ),
    group_norm((2, 12, 2, 2), 4, "silu", channels_last=True),
    group_norm((3, 18), 2, "silu"),
    lrn((2, 7, 3, 3), 5, dtypes=EVERY),
    lrn((2, 11, 2, 2), 4, channels_last=True, dtypes=EVERY),
    lrn((2, 5, 9), 2, beta=0.5),
    lrn((2, 5, 9), 1, beta=1),
    lrn((1, 3, 2, 2, 3), 9, beta=0.6, dtypes=WIDE),
    lrn((2, 3, 2, 2), 8, channels_last=True),
    renorm((6, 19), 2, 0, dtypes=EVERY),
    renorm((7, 10), 2, -1, dtypes=EVERY),
    renorm((3, 4, 5), 1, 1),
    renorm((4, 3, 2, 2), 3, 0, channels_last=True),
    renorm((4, 11), 2.5, 0, dtypes=WIDE),
    renorm((4, 11), 0.3, 0),
    renorm((4, 11), 40, 0),
    renorm((4, 11), math.inf, 0),
    renorm((3, 10, 2), math.inf, 1),
    weight_norm((4, 3, 5), 0, dtypes=EVERY),
    weight_norm((4, 3, 5), 1),
    weight_norm((4, 3, 9), 2),
    weight_norm((4, 3, 5), None),
    weight_norm((4, 3, 2, 2), 0, channels_last=True),
]

# Large enough for threads, and for reductions that are split into blocks and merged.
LARGE = [
    group_norm((1, 3, 70001), 1, mean=1e4),
    group_norm((1, 70, 41, 53), 2, mean=1e4),
    group_norm((1, 70, 41, 53), 7, channels_last=True, mean=1e4),
    group_norm((1, 1300, 13, 11), 1, channels_last=True),
    group_norm((9, 1300, 7, 7), 26, channels_last=True, mean=100),
    group_norm((9, 130, 7, 7), 26, mean=1e3),
    group_norm((301, 256), 8, mean=1e4),
    group_norm((3, 20002), 2, mean=10),
    lrn((2, 9, 37, 61), 5),
    lrn((2, 70, 23, 19), 5, channels_last=True),
    renorm((300, 333), 2, 0),
    renorm((701, 130), 2, 1),
    renorm((3, 70001), 2.5, 0),
    renorm((5, 30, 601), math.inf, 1),
    renorm((3001, 9, 3), math.inf, 1),
    weight_norm((70, 130, 11), 1),
    weight_norm((70, 130, 11), None),
]

TYPED = [(case, dtype) for case in SMALL + LARGE for dtype in case.dtypes]
ONE_PER_KERNEL = [case for case in SMALL if case.dtypes == EVERY]


class Mistake(NamedTuple):
    """A good case with attributes or arrays replaced, and what the error must say."""

    case: Case
    error: type
    message: str
    attributes: dict | None = None
    arrays: dict | None = None

    def __str__(self):
        return f"{self.case.operator}-{self.message}"

    def apply(self):
        arrays = dict(enumerate(self.case.arrays()[0])) | (self.arrays or {})
        attributes = self.case.attributes | (self.attributes or {})
        return self.case._replace(attributes=attributes), list(arrays.values())


def _ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


_GROUP, _LRN = group_norm((2, 6, 3), 3), lrn((2, 6, 3), 3)
_RENORM, _WEIGHT = renorm((4, 3), 2, 0), weight_norm((4, 3), 0)

MISTAKES = [
    Mistake(_GROUP, ValueError, "num_groups is 4, expected .* 6 channels", {"num_groups": 4}),
    Mistake(_GROUP, ValueError, "num_groups is 0, expected", {"num_groups": 0}),
    Mistake(_GROUP, ValueError, "num_groups is 1000000000000,", {"num_groups": 10**12}),
    Mistake(_GROUP, TypeError, "num_groups is 3.0, expected an integer", {"num_groups": 3.0}),
    Mistake(_GROUP, TypeError, "num_groups is True", {"num_groups": True}),
    Mistake(_GROUP, TypeError, r"num_groups is \[3\]", {"num_groups": [3]}),
    Mistake(_GROUP, ValueError, "(eps|epsilon) is nan, expected a finite", {"eps": math.nan}),
    Mistake(_GROUP, TypeError, "(eps|epsilon) is '1e-5', expected a number", {"eps": "1e-5"}),
    Mistake(_GROUP, ValueError, "activation is 'tanh', expected .*'silu'", {"activation": "tanh"}),
    Mistake(_GROUP, ValueError, r"shape \(6,\), expected at least 2", arrays={0: _ones(6)}),
    Mistake(_GROUP, TypeError, "dtype int32, expected", arrays={0: _ones(2, 6, dtype=np.int32)}),
    Mistake(_GROUP, TypeError, "(x|input) is None", arrays={0: None}),
    Mistake(_GROUP, ValueError, r"weight has shape \(5,\), expected \(6,\)", arrays={1: _ones(5)}),
    Mistake(_GROUP, ValueError, r"bias has shape \(6, 1\)", arrays={2: _ones(6, 1)}),
    Mistake(_GROUP, TypeError, "bias has dtype float64, .*float32", arrays={2: np.ones(6)}),
    Mistake(_LRN, ValueError, r"shape \(2, 6\), expected at least 3", arrays={0: _ones(2, 6)}),
    Mistake(_LRN, ValueError, "size is 0, expected", {"size": 0}),
    Mistake(_LRN, TypeError, "size is 2.5, expected an integer", {"size": 2.5}),
    Mistake(_LRN, ValueError, "alpha is -1, expected", {"alpha": -1}),
    Mistake(_LRN, ValueError, "beta is inf, expected", {"beta": math.inf}),
    Mistake(_LRN, TypeError, "k is None, expected a number", {"k": None}),
    Mistake(_RENORM, ValueError, "p is 0, expected a positive", {"p": 0}),
    Mistake(_RENORM, ValueError, "p is nan", {"p": math.nan}),
    Mistake(_RENORM, TypeError, "p is 'fro'", {"p": "fro"}),
    Mistake(_RENORM, ValueError, "(axis|dim) is 2, expected 0 to 1 or -2 to -1", {"axis": 2}),
    Mistake(_RENORM, ValueError, "max_?norm is -1, expected", {"max_norm": -1}),
    Mistake(_RENORM, TypeError, "dtype bool", arrays={0: _ones(4, 3, dtype=bool)}),
    Mistake(_WEIGHT, ValueError, "(axis|dim) is -3, expected", {"axis": -3}),
    Mistake(_WEIGHT, ValueError, r"g has shape \(3,\), expected \(4, 1\)", arrays={1: _ones(3)}),
    Mistake(_WEIGHT, TypeError, "g is None", arrays={1: None}),
]
