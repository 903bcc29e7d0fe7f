"""Layer norm and RMS norm, alone and after a residual sum. RMS norm takes the mean to be zero."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from normkit._core.activations import Choice
from normkit._core.chain import Chain, make_chain
from normkit._core.layout import Fold, Shape
from normkit._core.problem import Rows
from normkit._core.slots import ELEMENTS, Array, Arrays, Namespace, Slot, Specs
from normkit._ops import checks
from normkit._ops.chained import AFFINE, MODULATION, Standardized
from normkit._ops.checks import Refusal
from normkit._ops.operator import INPUT
from normkit._ops.rows import OverChannels

# What `eps=None` means to RMS norm.
_FLOAT64_EPS, _FLOAT32_EPS = 2.0**-52, 2.0**-23


def as_shape(normalized_shape: Any) -> Any:
    """A form that can key a cache. It keeps 2.0 apart from 2, which the check refuses."""
    if not isinstance(normalized_shape, tuple | list):
        return normalized_shape
    if len(normalized_shape) == 1 and not isinstance(normalized_shape[0], tuple | list | None):
        return normalized_shape[0]
    is_plain = all(type(size) is int for size in normalized_shape)
    return tuple(normalized_shape) if is_plain else list(normalized_shape)


def check_layer(normalized_shape: Any, eps: Any, channel_axis: Any) -> Shape:
    """What a layer can check when it is built. Returns the normalized shape."""
    sizes = normalized_shape if isinstance(normalized_shape, tuple | list) else [normalized_shape]
    shape = tuple(checks.size("normalized_shape", size) for size in sizes)
    if not shape:
        raise Refusal("normalized_shape", "is empty", "at least one size")
    if channel_axis is not None:
        checks.integer("channel_axis", channel_axis)
        if len(shape) != 1:
            raise Refusal("normalized_shape", f"is {shape}", "one size beside channel_axis")
    checks.finite("eps", eps)
    return shape


@dataclass(frozen=True)
class LayerNorm(OverChannels):
    normalized_shape: tuple[int, ...]
    eps: float
    channel_axis: int | None
    activation: Choice = None
    gate_first: bool = False
    rounds_after: tuple[str, ...] = ()
    """Where the hand-written norm that this stands in for rounds to the input's dtype."""

    name = "layer_norm"
    slots = INPUT | AFFINE | MODULATION | {"gate": Slot(ELEMENTS)}
    centered: ClassVar[bool] = True

    @classmethod
    def check(
        cls,
        arrays: Specs,
        normalized_shape: Any,
        eps: Any,
        channel_axis: Any,
        activation: Any = None,
        gate_first: Any = False,
        rounds_after: tuple[str, ...] = (),
    ) -> Self:
        x = checks.float_array("x", arrays.get("x"), lowest_rank=1)
        if eps is None and not cls.centered:
            eps = _FLOAT64_EPS if x.dtype == "float64" else _FLOAT32_EPS
        shape = check_layer(normalized_shape, eps, channel_axis)
        if channel_axis is None:
            found, where = x.shape[-len(shape) :], "the last sizes"
        else:
            channel_axis = checks.axis("channel_axis", channel_axis, len(x.shape))
            found, where = (x.shape[channel_axis],), f"the size of axis {channel_axis}"
        if not checks.matches(found, shape):
            raise Refusal("normalized_shape", f"is {shape}", f"{where} of an input of {x.shape}")
        if checks.flag("gate_first", gate_first) and "gate" not in arrays:
            raise Refusal("gate_first", "is True", "False without a gate")
        activation = checks.activation(activation)
        op = cls(shape, float(eps), channel_axis, activation, bool(gate_first), rounds_after)
        # PyTorch's RMS norm takes a weight of any precision.
        op.check_arrays(arrays, free=() if cls.centered else tuple(AFFINE))
        if "residual" in cls.slots:
            dtype = checks.float_array("residual", arrays.get("residual")).dtype
            if dtype != x.dtype:
                expected = f"the input's, {x.dtype}"
                raise Refusal("residual", f"has dtype {dtype}", expected, wrong_type=True)
        return op

    def axes(self, rank: int) -> list[int]:
        if self.channel_axis is None:
            return list(range(rank - len(self.normalized_shape), rank))
        return [self.channel_axis]

    def reduction(self, arrays: Specs, fold: Fold) -> Rows:
        return Rows(self.eps, self.centered)

    def chain(self, arrays: Arrays, dtype: str) -> Chain:
        return make_chain(arrays, dtype, self.activation, self.gate_first, self.rounds_after)

    def standardize(self, xp: Namespace, h: Array, arrays: Arrays) -> Standardized:
        axes = self.axes(h.ndim)
        if self.centered:  # The second subtraction removes the rounding error of the first mean.
            h = h - xp.constant(xp.mean(h, axes))
            h = h - xp.mean(h, axes)
        inverse_std = xp.rsqrt(xp.mean(h * h, axes) + self.eps)
        standard = h * inverse_std

        def pull(g: Array) -> Array:
            dh = g - standard * xp.mean(g * standard, axes)
            return (dh - xp.mean(g, axes) if self.centered else dh) * inverse_std

        return standard, pull


@dataclass(frozen=True)
class RMSNorm(LayerNorm):
    name = "rms_norm"
    centered = False


@dataclass(frozen=True)
class AddLayerNorm(LayerNorm):
    name = "add_layer_norm"
    slots = INPUT | AFFINE | MODULATION | {"residual": Slot(ELEMENTS)}
    offers_inplace = False


@dataclass(frozen=True)
class AddRMSNorm(AddLayerNorm):
    name = "add_rms_norm"
    centered = False
