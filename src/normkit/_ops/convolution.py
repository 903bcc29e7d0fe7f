"""A convolution between two other records: a norm or a map before it, and one after it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from normkit._core import expression, layout, winograd
from normkit._core.convolution import AFTER, SOURCES, ConvolutionProblem, Source, Steps, Volume
from normkit._core.fusion import X
from normkit._core.layout import Order, Shape
from normkit._core.problem import Moments, Operand
from normkit._core.slots import CHANNELS, ELEMENTS, POSITIONS, ArraySpec, Specs
from normkit._ops import checks
from normkit._ops.batch_norm import InstanceNorm
from normkit._ops.chained import Chained
from normkit._ops.checks import ArgumentError
from normkit._ops.group_norm import GroupNorm
from normkit._ops.maps import Map

_FILTERS = "a filter of 3 to 16, of 3×3, of 3×3×3 or of 1×3×3"


class Side(NamedTuple):
    """The unchecked steps before or after a convolution, as a call of their own would have them."""

    record: type[Chained]
    attributes: Mapping[str, Any]


@dataclass(frozen=True)
class Convolution:
    """Computes y = after(convolution(before(x)) + bias) at stride 1, without gradients.

    Its arrays are the sources x and x1, `weight`, `bias` and weight norm's `gain`. Those of
    `before` have the names of its slots, and those of `after` have the prefix `AFTER`.
    """

    padding: tuple[tuple[int, int], ...]  # Each axis has zeros in front and behind.
    dilation: int
    upsampling: tuple[Shape, ...]  # Each source repeats its values this often along each axis.
    before: Chained | None = None
    after: Chained | None = None
    measures: bool = False

    name = "convolution"

    @classmethod
    def check(
        cls,
        arrays: Specs,
        *,
        padding: Sequence[Sequence[object]],
        dilation: object = 1,
        upsampling: Sequence[Sequence[object]] | None = None,
        before: Side | None = None,
        after: Side | None = None,
        measures: object = False,
    ) -> Self:
        """Returns the record, or raises an `ArgumentError`."""
        x = checks.float_array("x", arrays.get("x"), lowest_rank=3)
        weight = checks.float_array("weight", arrays.get("weight"))
        for name, array in arrays.items():
            _check_array(name, array, x)
        rank, sources = len(x.shape) - 2, [name for name in SOURCES if name in arrays]
        if len(weight.shape) != rank + 2 or not winograd.tilings_for(weight.shape[2:]):
            raise ArgumentError("weight", f"has shape {weight.shape}", f"{_FILTERS} for {x.shape}")
        upsampling = [[1] * rank] * len(sources) if upsampling is None else upsampling
        op = cls(
            padding=tuple((a, b) for a, b in _table("padding", padding, rank, 2, minimum=0)),
            dilation=checks.integer("dilation", dilation, minimum=1),
            upsampling=_table("upsampling", upsampling, len(sources), rank, minimum=1),
            measures=checks.flag("measures", measures),
        )
        op._check_geometry(arrays)
        joined, y = (x._replace(shape=s) for s in (op.input_shape(arrays), op.result_shape(arrays)))
        op = replace(
            op,
            before=_check_side("before", before, {**_operands(arrays, ""), "x": joined}),
            after=_check_side("after", after, {**_operands(arrays, AFTER), "x": y}),
        )
        op._check_roles()
        return op

    def _check_geometry(self, arrays: Specs) -> None:
        x, weight, joined = arrays["x"], arrays["weight"].shape, self.input_shape(arrays)
        if self.dilation > 1 and (len(x.shape) > 3 or self._upsamples):
            expected = "1, except for a sequence that is not upsampled"
            raise ArgumentError("dilation", f"is {self.dilation}", expected)
        if (other := arrays.get(SOURCES[1])) is not None:
            factors = self.upsampling[1]
            sizes = tuple(n * f for n, f in zip(other.shape[2:], factors, strict=False))
            if len(other.shape) != len(x.shape) or (other.shape[0], sizes) != _outline(joined):
                expected = f"the batch and the sizes of {joined} once it is upsampled"
                raise ArgumentError(SOURCES[1], f"has shape {other.shape}", expected)
        if weight[1] != joined[1]:
            raise ArgumentError("weight", f"has shape {weight}", f"{joined[1]} input channels")
        if min(self.result_shape(arrays)) < 1:
            raise ArgumentError("x", f"has shape {x.shape}", "room for the filter, with padding")
        if "bias" in arrays:
            checks.beside("bias", arrays["bias"], x, weight[:1])
        if "gain" in arrays:
            checks.beside(
                "gain", arrays["gain"], x, weight[:1], (weight[0], *[1] * len(weight[1:]))
            )

    def _check_roles(self) -> None:
        """Refuses steps that need more than the kernel knows where it evaluates them."""
        roles = set(() if self.before is None else self.before.tensor_roles)
        if (len(self.upsampling) > 1 or self._upsamples) and roles & {ELEMENTS, POSITIONS}:
            expected = "operands by sample and channel, beside upsampling or a second source"
            raise ArgumentError("before", "has an operand that varies by position", expected)
        for name, side in ("before", self.before), ("after", self.after):
            if side is not None and self.dilation > 1 and POSITIONS in side.tensor_roles:
                raise ArgumentError(name, "has an operand by position", "none beside a dilation")
        if self.after is not None and _measures(self.after):
            raise ArgumentError("after", f"is {self.after.name}", "a map or a frozen norm")

    @property
    def _upsamples(self) -> bool:
        return max(map(max, self.upsampling)) > 1

    def input_shape(self, arrays: Specs) -> Shape:
        """Returns the shape of the sources, once they are upsampled and joined."""
        samples, _, *sizes = arrays["x"].shape
        channels = sum(arrays[name].shape[1] for name in SOURCES if name in arrays)
        return samples, channels, *(n * f for n, f in zip(sizes, self.upsampling[0], strict=True))

    def result_shape(self, arrays: Specs) -> Shape:
        samples, _, *sizes = self.input_shape(arrays)
        out_channels, _, *lengths = arrays["weight"].shape
        axes = zip(sizes, self.padding, lengths, strict=True)
        return samples, out_channels, *(n + sum(p) - self.dilation * (k - 1) for n, p, k in axes)

    def lower(
        self, arrays: Specs, strides: Mapping[str, Shape], order: Order
    ) -> ConvolutionProblem:
        """`strides` are the sources', and `order` is the one in which the result is wanted."""
        y, last = self.result_shape(arrays), layout.channels_last_order(len(order))

        def as_operand(shape: Shape, own_strides: Shape) -> tuple[Operand, bool]:
            """Returns the form in which the kernel takes a tensor, and whether that is planar."""
            if layout.is_dense(shape, own_strides, last):
                return Operand(ELEMENTS, shape, own_strides, "float32"), False
            # Only adjacent positions can be transposed, and a dilation takes them apart.
            if self.dilation == 1 and layout.is_dense(shape, own_strides, tuple(sorted(last))):
                return Operand(ELEMENTS, shape, own_strides, "float32"), True
            return _dense(ELEMENTS, shape), False

        inputs, sources = {}, []
        for name, factors in zip(SOURCES, self.upsampling, strict=False):
            inputs[name], is_planar = as_operand(arrays[name].shape, strides[name])
            sources.append(Source(arrays[name].shape[1], _volume(factors, 1), is_planar))
        result, writes_planar = as_operand(y, layout.dense_strides(y, order))
        before = _steps(self.before, arrays, "", self.input_shape(arrays))
        after = _steps(self.after, arrays, AFTER, y)
        flat = {n: _dense(CHANNELS, arrays[n].shape) for n in _PARAMETERS if n in arrays}
        bias = {"bias": flat.pop("bias")} if "bias" in flat else {}
        return ConvolutionProblem(
            samples=y[0],
            sources=tuple(sources),
            input_size=_volume(self.input_shape(arrays)[2:], 1),
            output_size=_volume(y[2:], 1),
            out_channels=y[1],
            filter_shape=arrays["weight"].shape[2:],
            padding=_volume([front for front, _ in self.padding], 0),
            dilation=self.dilation,
            before=before,
            after=after,
            inputs={**inputs, **bias, **before.operands, **after.operands},
            weights=flat,
            result=result,
            writes_planar=writes_planar,
            measures=self.measures or self._may_be_flat(arrays["weight"].shape[2:]),
        )

    def _may_be_flat(self, filter_shape: Shape) -> bool:
        """Only its moments show that a result is flat. Zeros around the input prevent that."""
        axes = zip(filter_shape, self.padding, strict=True)
        return any(length > 1 and not any(zeros) for length, zeros in axes)


def same_padding(filter_shape: Shape, dilation: int) -> tuple[tuple[int, int], ...]:
    """Returns the padding that keeps the sizes. As in PyTorch, an odd zero goes behind."""
    totals = [dilation * (length - 1) for length in filter_shape]
    return tuple((total // 2, total - total // 2) for total in totals)


_PARAMETERS = "weight", "gain", "bias"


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


def _operands(arrays: Specs, prefix: str) -> dict[str, ArraySpec]:
    """Returns one side's arrays, by the names of its slots."""
    slots = [slot for slot in InstanceNorm.slots if slot != "x"]
    return {slot: arrays[prefix + slot] for slot in slots if prefix + slot in arrays}


def _check_side(name: str, side: Side | None, arrays: Specs) -> Chained | None:
    if side is None:
        return None
    if side.record is not Map and not issubclass(side.record, GroupNorm | InstanceNorm):
        expected = "a map, or group, instance or batch norm"
        raise ArgumentError(name, f"is {side.record.name}", expected)
    op = side.record.check(arrays, **side.attributes)
    is_simple = op.expressions.before == X and not op.expressions.stores
    if not is_simple or "lengths" in arrays or op.updated(arrays):
        expected = "no steps before its norm, no lengths and no update of running statistics"
        raise ArgumentError(name, f"is {op}", expected)
    if (axes := op.channel_axes(len(arrays["x"].shape))) != [1]:
        raise ArgumentError(name, f"has its channels on {axes}", "axis 1")
    return op


def _measures(side: Chained) -> bool:
    """Returns whether the side has a norm that needs the statistics of its input."""
    return side.has_norm and getattr(side, "training", True)


def _steps(side: Chained | None, arrays: Specs, prefix: str, shape: Shape) -> Steps:
    if side is None:
        return Steps(X, None, {}, {})
    own, whole = _operands(arrays, prefix), side.expressions.after
    for name in *own, *side.numbers:
        whole = expression.replace(
            whole, expression.operand(name), expression.operand(prefix + name)
        )
    norm = None
    if isinstance(side, GroupNorm | InstanceNorm):
        groups = side.group_count(shape[1])
        norm = Moments(groups, side.eps, pooled=side.pooled, frozen=not _measures(side))
    return Steps(
        whole,
        norm,
        operands={prefix + n: _dense(side.role(n), array.shape) for n, array in own.items()},
        numbers={prefix + name: number for name, number in side.numbers.items()},
    )


def _dense(role: str, shape: Shape) -> Operand:
    is_last = role == ELEMENTS
    order = layout.channels_last_order(len(shape)) if is_last else layout.contiguous_order(shape)
    return Operand(role, shape, layout.dense_strides(shape, order), "float32")


def _volume(sizes: Sequence[int], missing: int) -> Volume:
    return Volume(*[missing] * (3 - len(sizes)), *sizes)
