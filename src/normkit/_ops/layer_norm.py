"""Layer norm and RMS norm, alone and after a residual sum. RMS norm takes the mean to be zero."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from normkit._core.layout import CollapsedShape, Shape
from normkit._core.problem import Rows
from normkit._core.slots import Specs
from normkit._ops import checks
from normkit._ops.chained import Standardized
from normkit._ops.checks import ArgumentError
from normkit._ops.namespace import Namespace, TensorT
from normkit._ops.rescaling import rescaled
from normkit._ops.rows import OverChannels

# RMS norm takes these for `eps=None`.
_FLOAT64_EPS, _FLOAT32_EPS = 2.0**-52, 2.0**-23
# These are tuples, since a union would be built on each use.
_SEQUENCES, _NO_SIZES = (tuple, list), (tuple, list, type(None))


def as_shape(normalized_shape: object) -> object:
    """Returns a form that can key a cache. It keeps 2.0 apart from 2, which the check rejects."""
    if not isinstance(normalized_shape, _SEQUENCES):
        return normalized_shape
    if len(normalized_shape) == 1 and not isinstance(normalized_shape[0], _NO_SIZES):
        return normalized_shape[0]  # Under `torch.jit.trace` this size is a tensor.
    is_plain = all(type(size) is int for size in normalized_shape)
    return tuple(normalized_shape) if is_plain else list(normalized_shape)


def check_layer(normalized_shape: object, eps: object, channel_axis: object) -> Shape:
    """Checks what a layer knows when it is built, and returns the normalized shape."""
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
    groups: int = 1
    """Each group has its own statistics, over adjacent channels of the one normalized axis."""

    name = "layer_norm"
    centered: ClassVar[bool] = True

    @classmethod
    def check_norm(
        cls,
        arrays: Specs,
        *,
        normalized_shape: object,
        eps: object,
        channel_axis: object = None,
        groups: object = 1,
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
        count = checks.integer("groups", groups, minimum=1)
        if count > 1 and (len(shape) > 1 or shape[0] % count != 0):
            expected = f"a divisor of one normalized size, for {shape}"
            raise ArgumentError("groups", f"is {count}", expected)
        return cls(shape, checks.real("eps", eps), channel_axis, count)

    def channel_axes(self, rank: int) -> list[int]:
        if self.channel_axis is None:
            return list(range(rank - len(self.normalized_shape), rank))
        return [self.channel_axis]

    def reduction(self, arrays: Specs, collapsed: CollapsedShape) -> Rows:
        return Rows(self.eps, centered=self.centered, groups=self.groups)

    def standardize(
        self, xp: Namespace[TensorT], h: TensorT, arrays: Mapping[str, TensorT]
    ) -> Standardized[TensorT]:
        """Computes x_hat = (h − mean(h)) · rstd, where rstd = 1 / sqrt(variance + eps).

        dh = rstd · (g − mean(g) − x_hat · mean(g · x_hat)). RMS norm drops mean(h) and mean(g).
        """
        axes = self.channel_axes(h.ndim)
        if self.groups == 1:
            return self._standardize_over(xp, h, axes)
        grouped = xp.split_axis(h, axes[0], self.groups)
        x_hat, pullback = self._standardize_over(xp, grouped, [axes[0] + 1])
        return Standardized(
            xp.reshape_like(x_hat, h),
            lambda g: xp.reshape_like(pullback(xp.reshape_like(g, grouped)), h),
        )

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
    mixes_precisions = True


@dataclass(frozen=True)
class AddLayerNorm(LayerNorm):
    name = "add_layer_norm"
    offers_inplace = False

    @classmethod
    def check(cls, arrays: Specs, **attributes: Any) -> Self:
        op = super().check(arrays, **attributes)
        if not op.expressions.stores:
            raise ArgumentError("residual", "is None", "an array", wrong_type=True)
        return op


@dataclass(frozen=True)
class AddRMSNorm(AddLayerNorm):
    name = "add_rms_norm"
    centered = False
    mixes_precisions = True
