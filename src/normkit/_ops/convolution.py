"""A convolution between two other records: a norm or a map before it, and one after it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from normkit._core.convolution import AFTER, SOURCES, LayerKind
from normkit._core.expression import ONE, Expression
from normkit._core.fusion import MOST_TENSORS, X
from normkit._core.layout import Order, Shape
from normkit._core.slots import ELEMENTS, POSITIONS, ArraySpec, Specs
from normkit._ops import checks
from normkit._ops.batch_norm import BatchNorm, InstanceNorm
from normkit._ops.chained import Chained
from normkit._ops.checks import ArgumentError
from normkit._ops.convolution_maps import as_map
from normkit._ops.group_norm import GroupNorm
from normkit._ops.maps import Map

# The pixels that a stride skips take room in the kernel's workspace.
_LONGEST_STRIDE = 32
# The kernel's code grows with a depthwise filter's row.
_LONGEST_DEPTHWISE_ROW = 32
# The rounding of a longer sum of equal terms would exceed the error bound.
MOST_TERMS = 40_000
_GEOMETRY = "padding", "stride", "dilation", "upsampling"


class Side(NamedTuple):
    """The unchecked steps before or after a convolution, as a call of their own would have them."""

    record: type[Chained]
    attributes: Mapping[str, Any]


@dataclass(frozen=True)
class Convolution:
    """Computes y = after(convolution(before(x)) + bias).

    Its arrays are the sources x and x1, `weight`, `bias` and weight norm's `gain`. Those of
    `before` have the names of its slots, and those of `after` have the prefix `AFTER`.
    """

    padding: tuple[tuple[int, int], ...]  # Each axis has zeros in front and behind.
    stride: Shape
    dilation: int
    upsampling: tuple[Shape, ...]  # Each source repeats its values this often along each axis.
    before: Chained | None = None
    after: Chained | None = None
    measures: bool = False
    trains: bool = False
    """If this is true, `convolution_training.py` splits the record into ones that kernels run."""
    is_gradient: bool = False
    """If this is true, x is the dy of another convolution, whose weight this one takes as it is."""
    is_flipped: bool = False
    """If this is true, the weight has the input's channels first, and is met back to front."""
    differentiates: bool = False
    """If this is true, the backward pass of `after` runs in its place, at the array `after_x`."""

    name = "convolution"
    kind = LayerKind.DENSE
    channel_axis = 1

    @classmethod
    def check(
        cls,
        arrays: Specs,
        *,
        padding: Sequence[Sequence[object]],
        stride: Sequence[object] | None = None,
        dilation: object = 1,
        upsampling: Sequence[Sequence[object]] | None = None,
        before: Side | None = None,
        after: Side | None = None,
        measures: object = False,
        trains: object = False,
    ) -> Self:
        """Returns the record, or raises an `ArgumentError`."""
        x = checks.float_array("x", arrays.get("x"), lowest_rank=2)
        checks.float_array("weight", arrays.get("weight"), lowest_rank=2)
        for name, array in arrays.items():
            _check_array(name, array, x)
        rank, sources = cls._check_ranks(arrays), [name for name in SOURCES if name in arrays]
        upsampling = [[1] * rank] * len(sources) if upsampling is None else upsampling
        op = cls(
            padding=tuple((a, b) for a, b in _table("padding", padding, rank, 2, minimum=0)),
            stride=_table("stride", [[1] * rank if stride is None else stride], 1, rank, 1)[0],
            dilation=checks.integer("dilation", dilation, minimum=1),
            upsampling=_table("upsampling", upsampling, len(sources), rank, minimum=1),
            measures=checks.flag("measures", measures),
            trains=checks.flag("trains", trains),
        )
        op._check_geometry(arrays)
        joined, y = (x._replace(shape=s) for s in (op.input_shape(arrays), op.result_shape(arrays)))
        axis = cls.channel_axis % len(x.shape)
        op = replace(
            op,
            before=_check_side("before", before, {**operands_of(arrays, ""), "x": joined}, axis),
            after=_check_side("after", after, {**operands_of(arrays, AFTER), "x": y}, axis),
        )
        op._check_roles()
        op._check_gradients(arrays)
        return op

    def check_with(self, arrays: Specs, **others: Any) -> Self:
        """Returns the checked record with this one's geometry, and these sides."""
        geometry = {name: getattr(self, name) for name in _GEOMETRY}
        return self.check(arrays, **geometry, **others)

    @staticmethod
    def _check_ranks(arrays: Specs) -> int:
        """Returns the count of the filter's axes."""
        x, weight = arrays["x"].shape, arrays["weight"].shape
        if not 3 <= len(x) <= 5:
            raise ArgumentError("x", f"has shape {x}", "a batch of sequences, images or volumes")
        if len(weight) != len(x):
            raise ArgumentError("weight", f"has shape {weight}", f"the rank of {x}")
        return len(x) - 2

    def _check_geometry(self, arrays: Specs) -> None:
        x, weight, joined = arrays["x"], arrays["weight"].shape, self.input_shape(arrays)
        if max(self.stride, default=1) > _LONGEST_STRIDE:
            raise ArgumentError("stride", f"is {self.stride}", f"at most {_LONGEST_STRIDE}")
        if self.dilation > 1 and (self.stride != (1,) or self.upsamples):
            expected = "1, except for a sequence without a stride or upsampling"
            raise ArgumentError("dilation", f"is {self.dilation}", expected)
        if (other := arrays.get(SOURCES[1])) is not None:
            factors = self.upsampling[1]
            sizes = tuple(n * f for n, f in zip(other.shape[2:], factors, strict=False))
            if len(other.shape) != len(x.shape) or (other.shape[0], sizes) != _outline(joined):
                expected = f"the batch and the sizes of {joined} once it is upsampled"
                raise ArgumentError(SOURCES[1], f"has shape {other.shape}", expected)
        self._check_weight(arrays, joined[self.channel_axis])
        if min(y := self.result_shape(arrays)) < 1:
            raise ArgumentError("x", f"has shape {x.shape}", "room for the filter, with padding")
        if math.prod(weight) > MOST_TERMS * y[self.channel_axis]:
            expected = f"at most {MOST_TERMS} weights for each output channel"
            raise ArgumentError("weight", f"has shape {weight}", expected)
        if "bias" in arrays:
            checks.beside("bias", arrays["bias"], x, (y[self.channel_axis],))
        if "gain" in arrays:
            checks.beside(
                "gain", arrays["gain"], x, weight[:1], (weight[0], *[1] * len(weight[1:]))
            )

    def _check_weight(self, arrays: Specs, channels: int) -> None:
        if (weight := arrays["weight"].shape)[1] != channels:
            raise ArgumentError("weight", f"has shape {weight}", f"{channels} input channels")

    @property
    def interleaves(self) -> bool:
        """Whether the results that are stored together lie apart. None can then be transposed."""
        return self.dilation > 1 or self.kind is LayerKind.TRANSPOSED

    def _check_roles(self) -> None:
        """Refuses steps that need more than the kernel knows where it evaluates them."""
        roles = set(() if self.before is None else self.before.tensor_roles)
        if (len(self.upsampling) > 1 or self.upsamples) and roles & {ELEMENTS, POSITIONS}:
            expected = "operands by sample and channel, beside upsampling or a second source"
            raise ArgumentError("before", "has an operand that varies by position", expected)
        for name, side in ("before", self.before), ("after", self.after):
            if side is not None and self.interleaves and POSITIONS in side.tensor_roles:
                expected = "none in a dilated or transposed convolution"
                raise ArgumentError(name, "has an operand by position", expected)
        if self.after is not None and measures_input(self.after):
            raise ArgumentError("after", f"is {self.after.name}", "a map or a frozen norm")

    def _check_gradients(self, arrays: Specs) -> None:
        """Refuses what would make the backward pass keep more than the sources."""
        before, after = self.before, self.after
        updates = before is not None and before.updated(arrays)
        if updates and not (self.trains and isinstance(before, BatchNorm)):
            expected = "no update of running statistics, except by a batch norm with gradients"
            raise ArgumentError("before", f"is {before}", expected)
        if not self.trains:
            return
        if self.kind is LayerKind.DEPTHWISE:
            raise ArgumentError("trains", "is True", "False in a depthwise convolution")
        if "gain" in arrays:
            raise ArgumentError("gain", "is given", "none beside gradients")
        if before is not None and set(before.tensor_roles) & {ELEMENTS, POSITIONS}:
            expected = "operands by sample and channel, beside gradients"
            raise ArgumentError("before", "has an operand that varies by position", expected)
        if before is not None and len(as_map(before).record.tensor_roles) > MOST_TENSORS:
            raise ArgumentError("before", f"is {before}", "room for its norm's coefficients")
        if after is not None and (after.has_norm or not _only_adds(after.expressions.after)):
            raise ArgumentError("after", f"is {after}", "a sum of tensors, beside gradients")

    @property
    def upsamples(self) -> bool:
        return any(factor > 1 for factors in self.upsampling for factor in factors)

    def channels_last(self, rank: int) -> Order:
        """Returns the order of a tensor's axes in which its channels are adjacent."""
        axis = self.channel_axis % rank
        return *(each for each in range(rank) if each != axis), axis

    def input_shape(self, arrays: Specs) -> Shape:
        """Returns the shape of the sources, once they are upsampled and joined."""
        samples, _, *sizes = arrays["x"].shape
        channels = sum(arrays[name].shape[1] for name in SOURCES if name in arrays)
        return samples, channels, *(n * f for n, f in zip(sizes, self.upsampling[0], strict=True))

    def result_shape(self, arrays: Specs) -> Shape:
        samples, _, *sizes = self.input_shape(arrays)
        weight = arrays["weight"].shape
        axes = zip(sizes, self.padding, weight[2:], self.stride, strict=True)
        sizes = [(n + sum(p) - self.dilation * (k - 1) - 1) // s + 1 for n, p, k, s in axes]
        return samples, weight[1 if self.is_flipped else 0], *sizes


class Depthwise(Convolution):
    """Each channel has a filter of its own, and gives one channel of the result."""

    kind = LayerKind.DEPTHWISE

    def _check_weight(self, arrays: Specs, channels: int) -> None:
        if (weight := arrays["weight"].shape)[:2] != (channels, 1):
            raise ArgumentError("weight", f"has shape {weight}", f"{channels} filters of 1 channel")
        if weight[-1] > _LONGEST_DEPTHWISE_ROW:
            expected = f"rows of at most {_LONGEST_DEPTHWISE_ROW} weights"
            raise ArgumentError("weight", f"has shape {weight}", expected)


class Transposed(Convolution):
    """The weight has the input's channels first, and the padding is cut off the result."""

    kind = LayerKind.TRANSPOSED

    def _check_weight(self, arrays: Specs, channels: int) -> None:
        weight = arrays["weight"].shape
        has_remainder = any(k % s for k, s in zip(weight[2:], self.stride, strict=True))
        if weight[0] != channels or has_remainder:
            expected = f"{channels} input channels, and a multiple of the stride {self.stride}"
            raise ArgumentError("weight", f"has shape {weight}", expected)
        if self.dilation > 1:
            raise ArgumentError("dilation", f"is {self.dilation}", "1 in a transposed convolution")
        if "gain" in arrays:
            raise ArgumentError("gain", "is given", "none in a transposed convolution")

    def result_shape(self, arrays: Specs) -> Shape:
        samples, _, *sizes = self.input_shape(arrays)
        _, out_channels, *lengths = arrays["weight"].shape
        axes = zip(sizes, self.padding, lengths, self.stride, strict=True)
        return samples, out_channels, *((n - 1) * s + k - sum(p) for n, p, k, s in axes)


class Linear(Convolution):
    """A linear layer is a pointwise convolution whose channels are the last axis.

    Its filter has no axes, and so its padding, stride and upsampling have no entries.
    """

    kind = LayerKind.LINEAR
    channel_axis = -1

    @staticmethod
    def _check_ranks(arrays: Specs) -> int:
        if len(weight := arrays["weight"].shape) != 2:
            raise ArgumentError("weight", f"has shape {weight}", "a matrix")
        if SOURCES[1] in arrays:
            raise ArgumentError(SOURCES[1], "is given", "a single source")
        return 0

    def _check_roles(self) -> None:
        if self.before is not None and measures_input(self.before):
            raise ArgumentError("before", f"is {self.before.name}", "a map or a frozen norm")
        if self.measures:
            raise ArgumentError("measures", "is True", "False in a linear layer")
        super()._check_roles()

    def _check_gradients(self, arrays: Specs) -> None:
        if self.trains and (weight := arrays["weight"].shape)[0] > MOST_TERMS:
            expected = f"at most {MOST_TERMS} output channels, beside gradients"
            raise ArgumentError("weight", f"has shape {weight}", expected)
        super()._check_gradients(arrays)

    def input_shape(self, arrays: Specs) -> Shape:
        return tuple(arrays["x"].shape)

    def result_shape(self, arrays: Specs) -> Shape:
        return *arrays["x"].shape[:-1], arrays["weight"].shape[1 if self.is_flipped else 0]


def same_padding(filter_shape: Shape, dilation: int) -> tuple[tuple[int, int], ...]:
    """Returns the padding that keeps the sizes. As in PyTorch, an odd zero goes behind."""
    totals = [dilation * (length - 1) for length in filter_shape]
    return tuple((total // 2, total - total // 2) for total in totals)


def _check_array(name: str, array: ArraySpec, x: ArraySpec) -> None:
    if array.dtype != "float32":
        raise ArgumentError(name, f"has dtype {array.dtype}", "float32", wrong_type=True)
    if 0 in array.shape:
        raise ArgumentError(name, f"has shape {array.shape}", "at least one element")
    checks.beside(name, array, x, array.shape)


def _table(
    name: str, given: Sequence[Sequence[object]], rows: int, columns: int, minimum: int
) -> tuple[Shape, ...]:
    if [len(row) for row in given] != [columns] * rows:
        raise ArgumentError(name, f"is {given}", f"{rows} rows of {columns} integers")
    return tuple(tuple(checks.integer(name, each, minimum) for each in row) for row in given)


def _outline(shape: Shape) -> tuple[int, Shape]:
    return shape[0], shape[2:]


def operands_of(arrays: Specs, prefix: str) -> dict[str, ArraySpec]:
    """Returns one side's arrays, by the names of its slots."""
    slots = [slot for slot in InstanceNorm.slots if slot != "x"]
    return {slot: arrays[prefix + slot] for slot in slots if prefix + slot in arrays}


def _check_side(name: str, side: Side | None, arrays: Specs, axis: int) -> Chained | None:
    if side is None:
        return None
    if side.record is not Map and not issubclass(side.record, GroupNorm | InstanceNorm):
        expected = "a map, or group, instance or batch norm"
        raise ArgumentError(name, f"is {side.record.name}", expected)
    op = side.record.check(arrays, **side.attributes)
    is_simple = op.expressions.before == X and not op.expressions.stores
    if not is_simple or "lengths" in arrays:
        raise ArgumentError(name, f"is {op}", "no steps before its norm, and no lengths")
    if (axes := op.channel_axes(len(arrays["x"].shape))) != [axis]:
        raise ArgumentError(name, f"has its channels on {axes}", f"axis {axis}")
    return op


def _only_adds(whole: Expression) -> bool:
    """Returns whether each operand has the result's own gradient."""

    def summands(node: Expression) -> list[Expression]:
        if node.primitive in ("mul", "div") and node.arguments[1] == ONE:
            return summands(node.arguments[0])
        if node.primitive == "add":
            return [each for argument in node.arguments for each in summands(argument)]
        return [node]

    found = summands(whole)
    return len(set(found)) == len(found) and not any(each.arguments for each in found)


def measures_input(side: Chained) -> bool:
    """Returns whether the side has a norm that needs the statistics of its input."""
    return side.has_norm and getattr(side, "training", True)
