"""A GPU's self-check, `normkit check` and `normkit warm` all draw on these sample calls.

A sample describes a call without its data. The two checks run it at its own shape. `warm` takes
its attributes to many shapes, so an attribute that selects another kernel needs a row here.
"""

import math
from typing import NamedTuple

from normkit import _ops
from normkit._core.expression import operand
from normkit._core.fusion import Fusion, X
from normkit._core.layout import Shape
from normkit._core.problem import Bilinear, Moments, NoNorm, Rows, Slices, Window
from normkit._core.slots import CHANNELS, Specs
from normkit._ops.operator import Attributes, Operator

AFFINE = "weight", "bias"
RUNNING = "running_mean", "running_var"
_CHANNEL_COUNT = "the size of axis 1"
"""An attribute with this value follows the sample's shape."""

_RUNNING_DEFAULTS = {"training": True, "momentum": 0.1, "eps": 1e-5, "unbiased": False}
# A record's `check` requires these attributes, for which the public functions have defaults.
_DEFAULTS: dict[type[Operator], Attributes] = {
    _ops.GroupNorm: {"eps": 1e-5},
    _ops.InstanceNorm: _RUNNING_DEFAULTS,
    _ops.BatchNorm: _RUNNING_DEFAULTS,
    _ops.Normalize: {"p": 2, "axis": 1, "eps": 1e-12},
}


class Sample(NamedTuple):
    """A call without its data. Its channels are on axis 1, unless it has an `axis` attribute."""

    record: type[Operator]
    shape: Shape
    attributes: Attributes
    arrays: tuple[str, ...] = ()  # These are the keywords of the arrays beside the input.
    dtype: str = "float32"
    channels_last: bool = False
    mean: float = 0.0
    in_self_check: bool = False

    @property
    def shapes(self) -> dict[str, Shape]:
        """Returns the shapes of the input "x" and of the other arrays, by name."""
        axis = self.attributes.get("axis")
        channels = self.shape[axis if isinstance(axis, int) else 1]
        others = {
            **dict.fromkeys(("residual", "shortcut", "gate"), self.shape),
            **dict.fromkeys(("offset", "scale", "shift"), self.shape[:2]),
            "v": (math.prod(self.shape) // channels,),
        }
        return {"x": self.shape} | {name: others.get(name, (channels,)) for name in self.arrays}

    @property
    def keywords(self) -> dict[str, object]:
        """Returns the attributes, with the channel count filled in."""
        return {
            name: self.shape[1] if value == _CHANNEL_COUNT else value
            for name, value in self.attributes.items()
        }

    def check(self, specs: Specs) -> Operator:
        return self.record.check(specs, **{**_DEFAULTS.get(self.record, {}), **self.keywords})


_SILU = {"activation": "silu"}
_TWO_GROUPS = {"groups": 2}
_TRAINING, _FROZEN = {"training": True}, {"training": False}
_ROW = {"normalized_shape": _CHANNEL_COUNT, "channel_axis": 1, "eps": 1e-5}
_MODULATED = *AFFINE, "scale", "shift"
_SUM_OF_PRODUCTS = {
    "expressions": Fusion(after=X * operand("t0")),
    "tensor_roles": (CHANNELS,),
    "axis": (1,),
    "keeps": CHANNELS,
}


def _window(beta: float, size: int = 5) -> Attributes:
    return {"size": size, "alpha": 0.5, "beta": beta, "k": 1.0}


def _limit(p: float, axis: int, max_norm: float) -> Attributes:
    return {"p": p, "axis": axis, "max_norm": max_norm}


# Each reduction has samples that one task finishes, and samples that are split and merged.
SAMPLES: dict[type, list[Sample]] = {
    Moments: [
        Sample(_ops.GroupNorm, (2, 4, 49), _TWO_GROUPS | _SILU, AFFINE, in_self_check=True),
        Sample(_ops.GroupNorm, (2, 4, 4201), _TWO_GROUPS | _SILU, AFFINE, in_self_check=True),
        Sample(_ops.GroupNorm, (2, 8, 7, 7), {"groups": _CHANNEL_COUNT}, AFFINE, mean=1e4),
        Sample(_ops.GroupNorm, (1, 6, 131, 133), {"groups": 1}, AFFINE, mean=1e4),
        Sample(
            _ops.GroupNorm, (1, 40, 61, 63), _TWO_GROUPS, AFFINE, "bfloat16", channels_last=True
        ),
        Sample(_ops.GroupNorm, (70, 48), _TWO_GROUPS, AFFINE, "float16"),
        Sample(_ops.GroupNorm, (2, 32, 9, 9), _TWO_GROUPS | _SILU, (*_MODULATED, "offset")),
        Sample(_ops.InstanceNorm, (2, 8, 7, 7), _TRAINING, AFFINE),
        Sample(_ops.InstanceNorm, (2, 8, 7, 7), _TRAINING, AFFINE + RUNNING),
        Sample(_ops.InstanceNorm, (2, 8, 7, 7), _FROZEN, AFFINE + RUNNING),
        Sample(_ops.BatchNorm, (5, 6, 31, 33), _TRAINING, AFFINE, mean=1e4),
        Sample(_ops.BatchNorm, (5, 6, 31, 33), _TRAINING, AFFINE + RUNNING),
        Sample(_ops.BatchNorm, (5, 6, 31, 33), _FROZEN, AFFINE + RUNNING),
        Sample(
            _ops.BatchNorm,
            (5, 24, 9, 9),
            _TRAINING | {"activation": "relu"},
            (*AFFINE, "shortcut"),
            channels_last=True,
        ),
    ],
    Rows: [
        Sample(_ops.LayerNorm, (9, 768), _ROW, AFFINE, in_self_check=True),
        Sample(_ops.LayerNorm, (70, 333), _ROW, AFFINE, mean=1e4),
        Sample(
            _ops.LayerNorm,
            (2, 40, 50),
            _ROW | {"activation": "gelu"},
            _MODULATED,
            channels_last=True,
        ),
        Sample(_ops.RMSNorm, (3, 9001), _ROW, ("weight",), "bfloat16"),
        Sample(_ops.RMSNorm, (2, 40, 50), _ROW, ("weight", "gate"), "bfloat16"),
        Sample(_ops.RMSNorm, (70, 333), _ROW | {"gate_first": True}, ("weight", "gate")),
        Sample(_ops.AddLayerNorm, (70, 333), _ROW, ("residual", *AFFINE)),
        Sample(_ops.AddRMSNorm, (70, 333), _ROW, ("residual", "weight")),
        Sample(_ops.Normalize, (2, 40, 50), _SILU, AFFINE),
    ],
    Slices: [
        Sample(_ops.WeightNorm, (24, 75), {"axis": 0}, ("gain",), in_self_check=True),
        Sample(_ops.WeightNorm, (150, 24), {"axis": 1}, ("gain",), in_self_check=True),
        Sample(_ops.WeightNorm, (16, 20, 11), {"axis": 1}, ("gain",), "float16"),
        Sample(_ops.Renorm, (40, 300), _limit(1, 0, 239.0)),
        Sample(_ops.Renorm, (40, 300), _limit(2, 0, 17.3)),
        Sample(_ops.Renorm, (3, 20001), _limit(2.5, 0, 1.0), dtype="float64"),
        Sample(_ops.Renorm, (40, 300), _limit(3, 0, 7.8)),
        Sample(_ops.Renorm, (40, 300), _limit(4, 0, 5.5)),
        Sample(_ops.Renorm, (700, 40), _limit(math.inf, 1, 3.3)),
    ],
    Window: [
        Sample(_ops.LocalResponseNorm, (2, 19, 66), _window(0.75), in_self_check=True),
        Sample(_ops.LocalResponseNorm, (2, 70, 9, 9), _window(0.5)),
        Sample(_ops.LocalResponseNorm, (2, 19, 66), _window(0.6)),
        Sample(
            _ops.LocalResponseNorm,
            (2, 24, 9, 9),
            _window(1, size=4),
            (),
            "bfloat16",
            channels_last=True,
        ),
    ],
    Bilinear: [
        Sample(_ops.SpectralNorm, (40, 70), {"axis": 0}, ("u", "v"), mean=1, in_self_check=True)
    ],
    NoNorm: [Sample(_ops.Sum, (2, 4, 600), _SUM_OF_PRODUCTS, ("t0",), in_self_check=True)],
}

PUBLIC_SAMPLES = [each for kind, own in SAMPLES.items() if kind is not NoNorm for each in own]
"""These samples have a public function. Only the `torch.compile` back end calls a map or a sum."""
