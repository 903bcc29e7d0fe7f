"""The table with one row for each operator, which holds all that is particular to it in Paddle."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import paddle
import paddle.nn.functional as F
from paddle import Tensor
from paddle.nn.utils import weight_norm_hook

from normkit.paddle._operators import native


class Use(enum.IntEnum):
    """The purpose of a result. Each member asks more of a form than the one before it."""

    SAVED = enum.auto()
    """A saved program should be as quick as one without normkit, and may overflow like it."""
    TRAINED = enum.auto()
    """A static program that trains needs each gradient to be right, even if it asks for few."""
    ANY = enum.auto()
    """An eager or traced call takes only forms built on Paddle's own norms, or the formula."""


class NativeForm(NamedTuple):
    """One way to write a norm, with its weight and bias, in Paddle's own operators."""

    build: Callable[[Any, native.Tensors], Tensor]
    supports: Callable[[Any, native.Tensors], bool]
    highest_use: Use = Use.ANY  # The form serves this use and those before it.


class Policy(NamedTuple):
    probe: Callable[[Tensor, Tensor], Tensor]
    """The probe runs Paddle's operator on a tiny image and a parameter, to show AMP's dtype."""
    forms: Sequence[NativeForm] = ()
    """A call takes the first form that serves it, or the operator's formula if none does."""
    argument_names: Mapping[str, str] = {}
    """Errors say `epsilon` for `eps` and `dim` for `axis`, unless this gives another name."""


_LAYER_NORM = Policy(
    probe=lambda x, p: F.layer_norm(x, [1], p, p),
    forms=[
        NativeForm(native.layer_norm, native.is_over_last_axes_on_gpu),
        NativeForm(native.layer_norm, native.is_over_last_axes, Use.SAVED),
        NativeForm(native.layer_norm_then_affine, native.is_over_last_axes),
    ],
)
# RMS norm has no form, since Paddle's operator runs only on some devices.
_RMS_NORM = Policy(probe=lambda x, p: F.rms_norm(x, [1], p)[0], argument_names={"eps": "eps"})

POLICIES = {
    "group_norm": Policy(
        probe=lambda x, p: F.group_norm(x, 1, weight=p, bias=p),
        forms=[
            NativeForm(native.group_norm, native.has_unpadded_positions),
            NativeForm(native.group_norm, native.is_matrix_with_parameters, Use.SAVED),
        ],
    ),
    "instance_norm": Policy(
        probe=lambda x, p: F.instance_norm(x, weight=p, bias=p),
        forms=[NativeForm(native.instance_norm, native.supports_instance_norm)],
        argument_names={"eps": "eps"},
    ),
    "batch_norm": Policy(
        probe=lambda x, p: F.batch_norm(x, paddle.ones([1]), paddle.ones([1]), p, p),
        forms=[NativeForm(native.batch_norm, native.has_running_statistics)],
    ),
    "layer_norm": _LAYER_NORM,
    "add_layer_norm": _LAYER_NORM,
    "rms_norm": _RMS_NORM,
    "add_rms_norm": _RMS_NORM,
    "normalize": Policy(
        probe=lambda x, p: F.normalize(x),
        forms=[NativeForm(native.normalize, native.has_mild_powers, Use.SAVED)],
        argument_names={"axis": "axis"},
    ),
    "local_response_norm": Policy(
        probe=lambda x, p: F.local_response_norm(x, 1),
        forms=[NativeForm(native.local_response_norm, native.fits_float32, Use.TRAINED)],
    ),
    "renorm": Policy(
        probe=lambda x, p: paddle.renorm(x, 2.0, 0, 1.0),
        forms=[NativeForm(native.renorm, native.supports_renorm, Use.SAVED)],
        argument_names={"axis": "axis"},
    ),
    "weight_norm": Policy(
        probe=lambda x, p: weight_norm_hook._weight_norm(x, p, 1),
        forms=[NativeForm(native.weight_norm, native.has_known_shape, Use.TRAINED)],
    ),
    "spectral_norm": Policy(
        probe=lambda x, p: x / paddle.dot(p, p),
        forms=[NativeForm(native.spectral_norm, native.has_known_shape, Use.TRAINED)],
    ),
}
