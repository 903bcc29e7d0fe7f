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


_AFFINE = "x", "weight", "bias"
_ARRAYS = {
    **dict.fromkeys(
        ("group_norm", "instance_norm", "batch_norm", "layer_norm", "normalize"), _AFFINE
    ),
    "rms_norm": ("x", "weight"),
    "add_layer_norm": ("x", "residual", "weight", "bias"),
    "add_rms_norm": ("x", "residual", "weight"),
    "weight_norm": ("v", "g"),
    "spectral_norm": ("weight",),
}


class Case(NamedTuple):
    operator: str
    shape: tuple
    attributes: dict
    channels_last: bool = False
    present: tuple = (True, True)  # the weight and the bias
    mean: float = 0.0
    dtypes: tuple = ("float32",)
    modulated: bool | str = False  # "elements" or "tokens" for shapes other than (N, C)
    extras: tuple = ()  # the chain's other arrays

    def __str__(self):
        optional = {
            "last": self.channels_last,
            f"mean{self.mean:g}": self.mean != 0,
            f"present{self.present}": not all(self.present),
            f"modulated{self.modulated}": self.modulated,
        }
        extras = [*(word for word, applies in optional.items() if applies), *self.extras]
        words = [self.operator, "x".join(map(str, self.shape)), *self.attributes.values(), *extras]
        return "-".join(map(str, words)).replace(" ", "")

    @property
    def names(self):
        """The arrays that have gradients."""
        modulation = ("scale", "shift") if self.modulated else ()
        return _ARRAYS.get(self.operator, ("x",)) + modulation + self.extras

    @property
    def launches(self):
        """CPU programs, forward and backward. A few wide rows need a pass for their parameters."""
        return 3 if "normalized_shape" in self.attributes and self.shape[-1] > 10000 else 2

    def arrays(self, dtype="float32"):
        """The input and its parameters, and an upstream gradient."""
        random = np.random.default_rng(0)

        def draw(shape, mean=0.0):
            return np.asarray(random.standard_normal(shape) + mean).astype(DTYPES[dtype])

        def parameter(name):
            if name == "g":
                axis = self.attributes["axis"]
                kept = [size if a == axis else 1 for a, size in enumerate(self.shape)]
                return draw(() if axis is None else kept)
            if name in ("residual", "shortcut", "gate") or (
                name in ("scale", "shift") and self.modulated == "elements"
            ):
                return lay_out(draw(self.shape))
            shape = self.attributes.get("normalized_shape") or [
                self.shape[self.attributes.get("axis", 1)]
            ]
            if name not in _AFFINE:
                middle = [1] * (len(self.shape) - 2) if self.modulated == "tokens" else []
                return draw((self.shape[0], *middle, *shape))
            has_weight, has_bias = self.present
            is_present = has_bias if name == "bias" else has_weight
            return draw(shape) if is_present else None

        lay_out = to_channels_last if self.channels_last else np.asarray
        x, dy = lay_out(draw(self.shape, self.mean)), lay_out(draw(self.shape))
        return [x, *map(parameter, self.names[1:])], dy

    def constants(self):
        """The arrays without gradients, in values that every dtype holds."""
        found = {}
        if self.operator == "spectral_norm":
            rows = np.moveaxis(self.arrays()[0][0], self.attributes["axis"], 0)
            left, _, right = np.linalg.svd(rows.reshape(len(rows), -1), full_matrices=False)
            found = {"u": left[:, 0], "v": right[0]}
        elif self.attributes.get("training") is False:
            ramp = np.linspace(-1, 1, self.shape[1])
            found = {"running_mean": ramp, "running_var": 1.5 - ramp}
        return {
            name: array.astype(ml_dtypes.bfloat16).astype("e").astype("d")
            for name, array in found.items()
        }

    def keywords(self, arrays):
        named = dict(zip(self.names, arrays, strict=True))
        if self.modulated:
            named["modulation"] = named.pop("scale"), named.pop("shift")
        return named | self.attributes

    def call(self, function, arrays, **extra):
        """Call a function that has `normkit.numpy`'s signature."""
        dtype = np.dtype(getattr(arrays[0], "dtype", "f")).newbyteorder("=")
        constants = {name: array.astype(dtype) for name, array in self.constants().items()}
        return function(**self.keywords(arrays) | constants | extra)

    def differentiate(self, vjp, arrays, dy, **extra):
        """The normalized result, and a gradient or None for each of `names`."""
        y, pullback = self.call(vjp, arrays, **extra)
        gradients = pullback(dy)
        named = dict(zip(_ARRAYS.get(self.operator, ("x",)), gradients, strict=False))
        keywords = self.extras
        if self.operator == "normalize":
            keywords += "weight", "bias"
        named |= {name: getattr(gradients, name) for name in keywords}
        if self.modulated:
            named["scale"], named["shift"] = gradients.modulation
        return [first(y), *(named[name] for name in self.names)]

    def expected(self, arrays, dy, **extra):
        return self.differentiate(getattr(_reference, self.operator), arrays, dy, **extra)


def first(result):
    return result[0] if isinstance(result, tuple) else result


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


def _case(operator, shape, **keywords):
    options = {name: keywords.pop(name) for name in Case._fields if name in keywords}
    return Case(operator, shape, keywords, **options)


def group_norm(shape, num_groups, activation=None, **keywords):
    return _case("group_norm", shape, num_groups=num_groups, activation=activation, **keywords)


def instance_norm(shape, training=True, **keywords):
    return _case("instance_norm", shape, training=training, **keywords)


def batch_norm(shape, training=True, **keywords):
    return _case("batch_norm", shape, training=training, **keywords)


def rows(operator, shape, axes=1, **keywords):
    axis = keywords.get("channel_axis")
    normalized = shape[-axes:] if axis is None else (shape[axis],)
    return _case(operator, shape, normalized_shape=normalized, **keywords)


def normalize(shape, p, axis, activation=None, **keywords):
    return _case("normalize", shape, p=p, axis=axis, activation=activation, **keywords)


def spectral_norm(shape, axis, **options):
    return _case("spectral_norm", shape, n_power_iterations=0, axis=axis, **options)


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
    group_norm((4, 6, 11), 2, lengths=[11, 4, 0, 1]),
    group_norm((3, 10, 5), 2, "silu", lengths=[2, 5, 3], channels_last=True, modulated=True),
    group_norm((2, 6, 3, 3), 3, "silu", modulated=True, dtypes=WIDE),
    group_norm((3, 12), 3, modulated=True, present=(False, False)),
    instance_norm((2, 3, 4, 5)),
    instance_norm((2, 9, 2, 3), channels_last=True, activation="silu", present=(False, False)),
    instance_norm((3, 4, 10), lengths=[10, 3, 7]),
    instance_norm((3, 4, 10), training=False, lengths=[10, 3, 0]),
    batch_norm((3, 5, 3, 4), dtypes=EVERY),
    batch_norm((2, 10, 2, 3), channels_last=True),
    batch_norm((7, 11), present=(False, True)),
    batch_norm((7, 4, 3), activation="silu"),
    batch_norm((2, 5, 9), training=False, activation="relu"),
    batch_norm((5, 3, 2), training=False),
    batch_norm((2, 9, 2, 2), training=False, channels_last=True),
    rows("layer_norm", (3, 4, 19), dtypes=EVERY),
    rows("layer_norm", (3, 4, 5), axes=2),
    rows("layer_norm", (9,), present=(False, False)),
    rows("layer_norm", (2, 3, 11), present=(True, False)),
    rows("layer_norm", (2, 5, 3, 4), channel_axis=1, dtypes=WIDE),
    rows("layer_norm", (2, 5, 3, 4), channel_axis=1, channels_last=True),
    rows("layer_norm", (2, 5, 7), channels_last=True),
    rows("rms_norm", (3, 4, 19), dtypes=EVERY),
    rows("rms_norm", (2, 5, 3, 4), channel_axis=1),
    rows("rms_norm", (2, 5, 3, 4), channels_last=True),
    rows("add_layer_norm", (3, 4, 19), dtypes=("float32", "float16")),
    rows("add_rms_norm", (2, 5, 12), channel_axis=1),
    spectral_norm((5, 3, 4), 0, dtypes=EVERY),
    spectral_norm((4, 9), 1),
    spectral_norm((3, 4, 5), 1),
    normalize((2, 5, 3, 4), 2, 1, "silu", dtypes=EVERY),
    normalize((3, 4, 19), 2, -1, present=(False, False)),
    normalize((2, 5, 3, 4), 2, 1, channels_last=True, present=(True, False)),
    batch_norm(
        (3, 5, 3, 4), activation="relu", extras=("shortcut",), dtypes=("float32", "bfloat16")
    ),
    batch_norm((3, 5, 3, 4), training=False, extras=("shortcut",), channels_last=True),
    group_norm((2, 6, 3, 5), 3, "silu", extras=("offset", "shortcut"), modulated=True),
    instance_norm((3, 4, 10), lengths=[10, 3, 7], extras=("shortcut",), modulated=True),
    rows("layer_norm", (3, 4, 19), modulated="tokens", activation="gelu"),
    rows("add_rms_norm", (3, 4, 19), modulated="elements"),
    rows("rms_norm", (3, 4, 19), extras=("gate",), dtypes=("float32", "bfloat16")),
    rows(
        "rms_norm", (2, 5, 3, 4), channel_axis=1, extras=("gate",), gate_first=True, modulated=True
    ),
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
    group_norm((2, 4, 70001), 2, lengths=[70001, 12345], mean=1e3, modulated=True),
    group_norm((2, 40, 2001), 2, lengths=[130, 2001], channels_last=True),
    instance_norm((3, 70, 23, 19), mean=1e4),
    batch_norm((5, 70, 23, 19), mean=1e4),
    batch_norm((3, 2, 30001), mean=1e4),
    batch_norm((5, 70, 23, 19), channels_last=True, mean=1e4),
    batch_norm((301, 70, 5), mean=100),
    rows("layer_norm", (301, 333), mean=1e4),
    rows("layer_norm", (5, 20001), mean=100),
    rows("layer_norm", (2, 70, 23, 29), channel_axis=1, mean=1e4),
    rows("add_rms_norm", (301, 333)),
    spectral_norm((130, 70, 11), 0),
    spectral_norm((701, 130), 1),
    instance_norm((3, 37, 23, 19), channels_last=True, dtypes=("float32", "bfloat16")),
    instance_norm((3, 5, 61, 59), channels_last=True),
    batch_norm((5, 9001)),
    group_norm((71, 70, 7), 2, "silu", dtypes=("float32", "bfloat16")),
    group_norm((2, 70, 41, 53), 7, "silu", channels_last=True, mean=1e4, extras=("offset",)),
    group_norm((1, 4, 70001), 2, "silu", mean=1e4, extras=("offset", "shortcut")),
    batch_norm((5, 70, 23, 19), activation="silu", extras=("shortcut",)),
    rows("layer_norm", (3, 301, 133), modulated=True, extras=("gate",)),
    normalize((2, 70, 23, 29), 2, 1, "silu"),
]

TYPED = [(case, dtype) for case in SMALL + LARGE for dtype in case.dtypes]
ONE_PER_KERNEL = [case for case in SMALL if case.dtypes == EVERY]
CHAINS = [case for case in SMALL if case.extras or case.modulated]
# For the tests that cost a compilation for each case: each kernel, and the longest chain.
TYPICAL = [*ONE_PER_KERNEL, next(case for case in CHAINS if "offset" in case.extras)]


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
_BATCH, _INSTANCE = batch_norm((2, 6, 3)), instance_norm((2, 6, 3))
_LAYER, _ADDED = rows("layer_norm", (2, 6, 3)), rows("add_rms_norm", (2, 6, 3))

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
    Mistake(_GROUP, TypeError, "dtype complex64, expected", arrays={0: _ones(2, 6, dtype="F")}),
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
    Mistake(_GROUP, ValueError, "lengths is 4 for sample 1, expected 0 to 3", {"lengths": [3, 4]}),
    Mistake(_GROUP, ValueError, "lengths is -1", {"lengths": [-1, 2]}),
    Mistake(_GROUP, ValueError, r"lengths has shape \(3,\)", {"lengths": [1, 2, 3]}),
    Mistake(_GROUP, TypeError, "lengths .*(float|1.5)", {"lengths": [1.5, 2.0]}),
    Mistake(_GROUP, ValueError, "an input of 3 dim", {"lengths": [1, 1]}, {0: _ones(2, 6)}),
    Mistake(_GROUP, TypeError, "modulation is a float, expected a pair", {"modulation": 1.0}),
    Mistake(_GROUP._replace(modulated=True), ValueError, "scale has shape", arrays={3: _ones(6)}),
    Mistake(_BATCH, ValueError, "momentum is nan", {"momentum": math.nan}),
    Mistake(_BATCH, ValueError, "(eps|epsilon) is -1, expected", {"eps": -1}),
    Mistake(_BATCH, TypeError, "training is 'yes', expected True or False", {"training": "yes"}),
    Mistake(_INSTANCE, ValueError, r"weight has shape \(5,\)", arrays={1: _ones(5)}),
    Mistake(_LAYER, ValueError, r"normalized_shape is \(4,\), .*last", {"normalized_shape": 4}),
    Mistake(_LAYER, ValueError, "normalized_shape is empty", {"normalized_shape": ()}),
    Mistake(_LAYER, TypeError, "normalized_shape is 3.0", {"normalized_shape": [3.0]}),
    Mistake(_LAYER, ValueError, "channel_axis is 3, expected", {"channel_axis": 3}),
    Mistake(_LAYER, ValueError, "expected the size of axis 1", {"channel_axis": 1}),
    Mistake(_LAYER, ValueError, r"bias has shape \(6,\)", arrays={2: _ones(6)}),
    Mistake(_ADDED, ValueError, r"^add_rms_norm: residual has shape \(3,\)", arrays={1: _ones(3)}),
    Mistake(_ADDED, TypeError, "residual has dtype float64", arrays={1: np.ones((2, 6, 3))}),
    Mistake(_ADDED, TypeError, "residual is None", arrays={1: None}),
]
