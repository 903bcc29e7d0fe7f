"""Layer norm and RMS norm, alone and after a residual sum. RMS norm takes the mean to be zero."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from normkit._core.activations import Choice
from normkit._core.fusion import Fusion
from normkit._core.layout import CollapsedShape, Shape
from normkit._core.problem import Rows
from normkit._core.slots import ELEMENTS, Slot, Specs
from normkit._ops import checks, keywords
from normkit._ops.chained import AFFINE, MODULATION, Standardized
from normkit._ops.checks import ArgumentError
from normkit._ops.namespace import Namespace, TensorT
from normkit._ops.operator import INPUT
from normkit._ops.rescaling import rescaled
from normkit._ops.rows import OverChannels

# What `eps=None` means to RMS norm.
_FLOAT64_EPS, _FLOAT32_EPS = 2.0**-52, 2.0**-23


def as_shape(normalized_shape: object) -> object:
    """A form that can key a cache. It keeps 2.0 apart from 2, which the check rejects."""
    if not isinstance(normalized_shape, tuple | list):
        return normalized_shape
    if len(normalized_shape) == 1 and not isinstance(normalized_shape[0], tuple | list | None):
        return normalized_shape[0]
    is_plain = all(type(size) is int for size in normalized_shape)
    return tuple(normalized_shape) if is_plain else list(normalized_shape)


def check_layer(normalized_shape: object, eps: object, channel_axis: object) -> Shape:
    """What a layer can check when it is built. Returns the normalized shape."""
    sizes = normalized_shape if isinstance(normalized_shape, tuple | list) else [normalized_shape]
    shape = tuple(checks.size("normalized_shape", size) for size in sizes)
    if not shape:
        raise ArgumentError("normalized_shape", "is empty", "at least one size")
    if channel_axis is not None:
        checks.integer("channel_axis", channel_axis)
        if len(shape) != 1:
            raise ArgumentError("normalized_shape", f"is {shape}", "one size beside channel_axis")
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
        *,
        normalized_shape: object,
        eps: object,
        channel_axis: object = None,
        activation: object = None,
        gate_first: object = False,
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
            raise ArgumentError(
                "normalized_shape", f"is {shape}", f"{where} of an input of {x.shape}"
            )
        if checks.flag("gate_first", gate_first) and "gate" not in arrays:
            raise ArgumentError("gate_first", "is True", "False without a gate")
        op = cls(
            normalized_shape=shape,
            eps=checks.real("eps", eps),
            channel_axis=channel_axis,
            activation=checks.activation(activation),
            gate_first=bool(gate_first),
            rounds_after=rounds_after,
        )
        # PyTorch's RMS norm takes a weight of any precision.
        op.check_arrays(arrays, free=() if cls.centered else tuple(AFFINE))
        if "residual" in cls.slots:
            dtype = checks.float_array("residual", arrays.get("residual")).dtype
            if dtype != x.dtype:
                expected = f"the input's, {x.dtype}"
                raise ArgumentError("residual", f"has dtype {dtype}", expected, wrong_type=True)
        return op

    def axes(self, rank: int) -> list[int]:
        if self.channel_axis is None:
            return list(range(rank - len(self.normalized_shape), rank))
        return [self.channel_axis]

    def reduction(self, arrays: Specs, collapsed: CollapsedShape) -> Rows:
        return Rows(self.eps, centered=self.centered)

    def fusion(self, arrays: Collection[str], dtype: str) -> Fusion:
        return keywords.fusion_of(
            arrays, dtype, self.activation, self.gate_first, self.rounds_after
        )

    def standardize(
        self, xp: Namespace[TensorT], h: TensorT, arrays: Mapping[str, TensorT]
    ) -> Standardized[TensorT]:
        """x_hat = (h − mean(h)) · rstd, where rstd = 1 / sqrt(variance + eps).

        dh = rstd · (g − mean(g) − x_hat · mean(g · x_hat)). RMS norm drops mean(h) and mean(g).
        """
        return self._standardize_over(xp, h, self.axes(h.ndim))

    def _standardize_over(
        self, xp: Namespace[TensorT], h: TensorT, axes: list[int]
    ) -> Standardized[TensorT]:
        scaled = rescaled(xp, h, axes, self.eps, self.centered)
        h = scaled.values
        if self.centered:  # The second subtraction removes the rounding error of the first mean.
            h = h - xp.constant(xp.mean(h, axes))
            h = h - xp.mean(h, axes)
        rstd = xp.rsqrt(xp.mean(h * h, axes) + scaled.eps)
        x_hat = h * rstd

        def pullback(g: TensorT) -> TensorT:
            dh = g - x_hat * xp.mean(g * x_hat, axes)
            if self.centered:
                dh = dh - xp.mean(g, axes)
            return dh * rstd * scaled.unit

        return Standardized(x_hat, pullback)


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
