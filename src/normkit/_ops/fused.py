"""Operators that take any expression. The `torch.compile` back end builds their calls.

Their operands have fixed names: x, the other tensors t0, t1 and so on, and the numbers n0, n1 and
so on. A call leaves no gap in either series.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from normkit._core import expression
from normkit._core.arrays import Shaped
from normkit._core.fusion import (
    MOST_NUMBERS,
    MOST_OPERATIONS,
    MOST_TENSORS,
    NORMALIZED,
    Fusion,
)
from normkit._core.layout import CollapsedShape, Order, Shape
from normkit._core.problem import NoNorm, Rows
from normkit._core.slots import CHANNELS, ELEMENTS, POSITIONS, SAMPLE_CHANNELS, Slot, Specs
from normkit._ops import checks, roles
from normkit._ops.batch_norm import RUNNING, BatchNorm, InstanceNorm
from normkit._ops.chained import Chained, Standardized
from normkit._ops.checks import ArgumentError
from normkit._ops.group_norm import GroupNorm
from normkit._ops.layer_norm import LayerNorm
from normkit._ops.moments import OverPositions
from normkit._ops.namespace import Namespace, TensorT
from normkit._ops.normalize import Normalize
from normkit._ops.operator import INPUT
from normkit._ops.rows import OverChannels

TENSORS = tuple(f"t{index}" for index in range(MOST_TENSORS))
NUMBERS = tuple(f"n{index}" for index in range(MOST_NUMBERS))

_SLOTS = INPUT | dict.fromkeys(TENSORS, Slot(ELEMENTS))


@dataclass(frozen=True, kw_only=True)
class Fused(Chained):
    """Comes first among a record's bases, and gives that norm a fusion in place of its keywords."""

    expressions: Fusion = Fusion()  # noqa: RUF009 (it is immutable)
    tensor_roles: tuple[str, ...] = ()
    frozen_tensors: tuple[str, ...] = ()  # those that get no gradient
    number_values: tuple[float, ...] = ()

    has_norm: ClassVar[bool] = True

    @classmethod
    def check(
        cls,
        arrays: Specs,
        *,
        expressions: Fusion = Fusion(),  # noqa: B008 (it is immutable)
        tensor_roles: Sequence[str] = (),
        frozen_tensors: Sequence[str] = (),
        number_values: Sequence[object] = (),
        **attributes: Any,
    ) -> Self:
        """The other attributes are those of the norm."""
        op = dataclasses.replace(
            cls._check_norm({n: a for n, a in arrays.items() if n not in TENSORS}, attributes),
            expressions=expressions,
            tensor_roles=tuple(checks.choice("role", role, roles.ROLES) for role in tensor_roles),
            frozen_tensors=tuple(frozen_tensors),
            number_values=tuple(checks.real("a number", value) for value in number_values),
        )
        op._check_expressions(arrays)
        op._check_tensors(arrays)
        return op

    @classmethod
    def _check_norm(cls, arrays: Specs, attributes: Mapping[str, Any]) -> Self:
        return super().check(arrays, **attributes)  # type: ignore[safe-super]

    def _check_expressions(self, arrays: Specs) -> None:
        before, after, stores = self.expressions
        if (count := expression.operation_count(before, after)) > MOST_OPERATIONS:
            found = f"have {count} operations"
            raise ArgumentError("expressions", found, f"at most {MOST_OPERATIONS}")
        tensors = [name for name in TENSORS if name in arrays]
        given = {"x", *tensors, *NUMBERS[: len(self.number_values)]}
        if set(self.expressions.operands) != given or len(self.number_values) > MOST_NUMBERS:
            found = f"read {sorted(self.expressions.operands)}"
            raise ArgumentError("expressions", found, f"the given operands, {sorted(given)}")
        if tuple(tensors) != TENSORS[: len(self.tensor_roles)]:
            raise ArgumentError(
                "tensor_roles", f"is {self.tensor_roles}", f"one each for {tensors}"
            )
        has_norm = expression.contains(after, NORMALIZED)
        if has_norm != self.has_norm or expression.contains(before, NORMALIZED):
            expected = "the norm's result in `after`, and only where there is a norm"
            raise ArgumentError("expressions", f"are {self.expressions}", expected)
        if stores and not has_norm:
            raise ArgumentError("expressions", "have two results", "one without a norm")

    def _check_tensors(self, arrays: Specs) -> None:
        x = arrays["x"]
        if any(size == 0 for size in x.shape):
            raise ArgumentError("x", f"has shape {x.shape}", "at least one element")
        channel_axes = self.channel_axes(len(x.shape))
        if self.varies_by_sample(arrays) and 0 in channel_axes:
            raise ArgumentError("role", "is per sample", "another where axis 0 has the channels")
        for name, role in zip(TENSORS, self.tensor_roles, strict=False):
            array = checks.float_array(name, arrays[name])
            if array.dtype == "float64" and x.dtype != "float64":
                expected = f"at most float32 for a {x.dtype} input"
                raise ArgumentError(name, "has dtype float64", expected, wrong_type=True)
            shape = roles.shape_of(role, x.shape, channel_axes)
            if role in (CHANNELS, SAMPLE_CHANNELS):  # Axes of size 1 may be left out, or added.
                array, shape = array._replace(shape=_squeezed(array.shape)), _squeezed(shape)
            checks.beside(name, array, x, shape)

    @property
    def attributes(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def channel_axes(self, rank: int) -> list[int]:
        if isinstance(self, OverPositions):
            return [self.channel_axis]
        assert isinstance(self, OverChannels)
        return self.axes(rank)

    def role(self, name: str, arrays: Mapping[str, Shaped]) -> str:
        return self.tensor_roles[TENSORS.index(name)] if name in TENSORS else self.slots[name].role

    def is_trained(self, name: str) -> bool:
        return self.slots[name].trained and name not in self.frozen_tensors

    def fusion(self, arrays: Collection[str], dtype: str) -> Fusion:
        before, after, stores = self.expressions
        if not stores:
            return self.expressions
        # The norm sees the second result as the caller does.
        total = expression.rounded(before, dtype)
        return Fusion(total, expression.replace(after, before, total), stores)

    @property
    def numbers(self) -> dict[str, float]:
        return dict(zip(NUMBERS, self.number_values, strict=False))

    def _aligned(self, xp: Namespace[TensorT], name: str, arrays: Mapping[str, TensorT]) -> TensorT:
        if name not in TENSORS:
            return arrays[name]
        x = tuple(arrays["x"].shape)
        shape = roles.shape_of(self.role(name, arrays), x, self.channel_axes(len(x)))
        return arrays[name].reshape(shape)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


@dataclass(frozen=True)
class FusedGroupNorm(Fused, GroupNorm):
    name = "fused_group_norm"
    slots = _SLOTS


@dataclass(frozen=True)
class FusedInstanceNorm(Fused, InstanceNorm):
    name = "fused_instance_norm"
    slots = _SLOTS | RUNNING


@dataclass(frozen=True)
class FusedBatchNorm(Fused, BatchNorm):
    name = "fused_batch_norm"
    slots = _SLOTS | RUNNING

    def collapse(self, arrays: Specs, order: Order) -> CollapsedShape | None:  # type: ignore[override]
        if self.varies_by_sample(arrays):  # Then the batch must be the real one.
            return OverPositions.collapse(self, arrays, order)
        return super().collapse(arrays, order)


@dataclass(frozen=True)
class FusedNormalize(Fused, Normalize):
    name = "fused_normalize"
    slots = _SLOTS


@dataclass(frozen=True)
class FusedLayerNorm(Fused, LayerNorm):
    groups: int = 1
    """Each group has its own statistics, over adjacent channels of the one normalized axis."""

    name = "fused_layer_norm"
    slots = _SLOTS

    @classmethod
    def _check_norm(cls, arrays: Specs, attributes: Mapping[str, Any]) -> Self:
        others = dict(attributes)
        groups = checks.integer("groups", others.pop("groups", 1), minimum=1)
        op = super()._check_norm(arrays, others)
        if groups > 1 and (len(op.normalized_shape) > 1 or op.normalized_shape[0] % groups != 0):
            expected = f"a divisor of one normalized size, for {op.normalized_shape}"
            raise ArgumentError("groups", f"is {groups}", expected)
        return dataclasses.replace(op, groups=groups)

    def reduction(self, arrays: Specs, collapsed: CollapsedShape) -> Rows:
        return Rows(self.eps, centered=self.centered, groups=self.groups)

    def standardize(
        self, xp: Namespace[TensorT], h: TensorT, arrays: Mapping[str, TensorT]
    ) -> Standardized[TensorT]:
        if self.groups == 1:
            return super().standardize(xp, h, arrays)
        (axis,) = self.axes(h.ndim)
        grouped = xp.split_axis(h, axis, self.groups)
        x_hat, pullback = self._standardize_over(xp, grouped, [axis + 1])
        return Standardized(
            xp.reshape_like(x_hat, h),
            lambda g: xp.reshape_like(pullback(xp.reshape_like(g, grouped)), h),
        )


@dataclass(frozen=True)
class FusedRMSNorm(FusedLayerNorm):
    name = "fused_rms_norm"
    centered = False


@dataclass(frozen=True)
class Map(Fused, OverChannels):
    """y = after(x, operands). Its channels are whichever adjacent axes suit the operands."""

    axis: tuple[int, ...]

    name = "map"
    slots = _SLOTS
    has_norm = False

    @classmethod
    def _check_norm(cls, arrays: Specs, attributes: Mapping[str, Any]) -> Self:
        rank = len(checks.float_array("x", arrays.get("x"), lowest_rank=1).shape)
        axes = tuple(checks.axis("axis", axis, rank) for axis in attributes["axis"])
        if any(axis != axes[0] + index for index, axis in enumerate(axes)):
            raise ArgumentError("axis", f"is {axes}", "adjacent axes, rising")
        return cls(axis=axes)

    def axes(self, rank: int) -> list[int]:
        return list(self.axis)

    def collapse(self, arrays: Specs, order: Order) -> CollapsedShape | None:
        found = super().collapse(arrays, order)
        if found is None or found.channels != 1:
            return found
        # One channel is planar too, and then its rows are long.
        return found._replace(outer=1, inner=found.outer * found.inner)

    def reduction(self, arrays: Specs, collapsed: CollapsedShape) -> NoNorm:
        return NoNorm()

    def standardize(
        self, xp: Namespace[TensorT], h: TensorT, arrays: Mapping[str, TensorT]
    ) -> Standardized[TensorT]:
        return Standardized(h, lambda g: g)  # No expression reads either.


@dataclass(frozen=True)
class Sum(Map):
    """A map, summed to one value for each channel, each sample and channel, or each position."""

    keeps: str = CHANNELS  # the role of the result, which has the input's rank

    name = "sum"
    offers_inplace = False

    @classmethod
    def _check_norm(cls, arrays: Specs, attributes: Mapping[str, Any]) -> Self:
        keeps = checks.choice("keeps", attributes["keeps"], (CHANNELS, SAMPLE_CHANNELS, POSITIONS))
        return dataclasses.replace(super()._check_norm(arrays, attributes), keeps=keeps)

    @property
    def result_role(self) -> str:
        return self.keeps

    def result_shape(self, x: Shape) -> Shape:
        return roles.shape_of(self.keeps, x, self.axis)

    def formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], fusion: Fusion
    ) -> dict[str, TensorT]:
        terms = super().formula(xp, arrays, fusion)["y"]
        shape = self.result_shape(tuple(terms.shape))
        return {"y": xp.sum(terms, [axis for axis, size in enumerate(shape) if size == 1])}

    def upstream(self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT]) -> TensorT:
        return xp.zeros_like(arrays["x"]) + arrays["dy"]
