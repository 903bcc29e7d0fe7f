"""All that a device is told about a convolution with the steps around it.

    y = after(convolution(pad(before(x))) + bias)

x is one or two sources, each perhaps upsampled, and joined along the channels. The padding is zero
after `before`. Every rank is told as a volume, whose leading sizes are then 1. A
pointwise convolution or a linear layer is told as a sequence of all its positions.
"""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple, Protocol, TypeVar

from normkit._core.expression import Expression, operands
from normkit._core.hoisting import Hoisted
from normkit._core.interfaces import Device
from normkit._core.layout import Shape, dense_strides
from normkit._core.problem import Moments, Operand
from normkit._core.slots import CHANNELS, ELEMENTS, GROUPS, SAMPLE_CHANNELS
from normkit._core.winograd import DIRECT, Tiling, tilings_for

ScheduleT = TypeVar("ScheduleT")

SOURCES = "x", "x1"
MOMENTS = "parts", "parts1"
"""A norm is given these for the sources: a (mean, variance) pair for each sample and channel."""
AFTER = "after_"
"""The operands of `after` have this prefix, so that they differ from those of `before`."""


def moments_operand(samples: int, channels: int) -> Operand:
    return Operand(GROUPS, (2 * samples * channels,), (1,), "float64")


class Volume(NamedTuple):
    depth: int
    height: int
    width: int


def as_volume(sizes: Sequence[int], missing: int) -> Volume:
    return Volume(*[missing] * (3 - len(sizes)), *sizes)


class Source(NamedTuple):
    channels: int
    upsampling: Volume
    is_planar: bool  # Otherwise it is channels-last.


class Steps(NamedTuple):
    """The elementwise work on one side. It reads `x`, and `normalized` if it has a norm."""

    expression: Expression
    norm: Moments | None
    operands: Mapping[str, Operand]  # One with a value for each element is channels-last.
    numbers: Mapping[str, float]
    sums: tuple[Expression, ...] = ()
    """Only `after` has these. "statistics" gets their sums, by term, sample and channel."""

    @property
    def needs_moments(self) -> bool:
        return self.norm is not None and not self.norm.frozen


class Interleaving(NamedTuple):
    """A transposed convolution is one convolution for each *phase* of its stride.

    Their results alternate along each axis. Any other convolution has one phase.
    """

    phases: Volume
    cropped: Volume  # This many of the interleaved results are left out in front.
    size: Volume  # This is the size of what is stored.


class LayerKind(Enum):
    """The framework's operator. A depthwise convolution has one filter for each channel."""

    DENSE = "dense"
    DEPTHWISE = "depthwise"
    TRANSPOSED = "transposed"
    LINEAR = "linear"


class ConvolutionProblem(NamedTuple):
    kind: LayerKind
    samples: int
    sources: tuple[Source, ...]
    input_size: Volume  # This is the size after upsampling, and before padding.
    output_size: Volume  # This size and the filter's are those of one phase.
    interleaving: Interleaving
    out_channels: int
    filter_shape: Shape
    padding: Volume  # This much lies in front. What lies behind follows from the sizes.
    stride: Volume
    dilation: int
    before: Steps
    after: Steps
    inputs: Mapping[str, Operand]  # These are the sources, the bias and the steps' operands.
    weights: Mapping[str, Operand]  # These are `weight`, and weight norm's `gain`.
    result: Operand
    writes_planar: bool
    measures: bool  # If this is true, "statistics" gets the result's moments.
    is_flipped: bool  # A flipped weight has the input's channels first, and is met back to front.

    @property
    def statistics(self) -> Operand | None:
        """The array of the result's moments or of the sums, if there are any."""
        if self.measures:
            return moments_operand(self.samples, self.out_channels)
        shape = len(self.after.sums), self.samples, self.out_channels
        strides = dense_strides(shape, (0, 1, 2))
        return Operand(GROUPS, shape, strides, "float64") if self.after.sums else None

    @property
    def swaps_channels(self) -> bool:
        """Whether the weight has the input's channels first."""
        return self.is_flipped or self.kind is LayerKind.TRANSPOSED

    @property
    def gradient_inputs(self) -> dict[str, Operand]:
        """The arrays that `parameter_gradients` are computed from."""
        sources = {name: self.inputs[name] for name in SOURCES[: len(self.sources)]}
        return {"dy": self.result, **sources, **self.before.operands}

    @property
    def parameter_gradients(self) -> dict[str, Operand]:
        bias = Operand(CHANNELS, (self.out_channels,), (1,), "float32")
        return {"dweight": self.weights["weight"]._replace(role=ELEMENTS), "dbias": bias}

    @property
    def channels(self) -> int:
        return sum(source.channels for source in self.sources)

    @property
    def filter_channels(self) -> int:
        """Each result is a sum over this many channels."""
        return 1 if self.kind is LayerKind.DEPTHWISE else self.channels

    @property
    def tilings(self) -> list[Tiling]:
        """The tilings that serve this problem. The last is always `DIRECT`."""
        has_transforms = self.kind is LayerKind.DENSE and max(self.stride) == 1
        return [*(tilings_for(self.filter_shape) if has_transforms else []), DIRECT]


COEFFICIENTS = "center", "a", "b"
"""With these for each sample and channel, a norm and its affine steps are (x − center) · a + b."""
CORRECTIONS = "x_coefficient", "dx_constant"
"""The gradient through a norm's statistics is (x − center) · x_coefficient + dx_constant."""


class CoefficientsProblem(NamedTuple):
    """In training, this finds `COEFFICIENTS` from the sources' moments or the running statistics.

    Its backward pass takes their gradients "da" and "db" to `CORRECTIONS`, and to the gradient of
    each operand of the affine steps, for each sample and channel.
    """

    samples: int
    source_channels: tuple[int, ...]
    positions: int
    norm: Moments
    hoisted: Hoisted
    inputs: Mapping[str, Operand]  # These are the affine operands and the running statistics.
    numbers: Mapping[str, float]
    updated: tuple[str, ...]

    @property
    def channels(self) -> int:
        return sum(self.source_channels)

    @property
    def by_sample(self) -> Operand:
        """The form of each coefficient, correction and gradient."""
        shape = self.samples, self.channels
        return Operand(SAMPLE_CHANNELS, shape, (self.channels, 1), "float32")

    @property
    def trained(self) -> list[str]:
        read = operands(self.hoisted.factor, self.hoisted.addend)
        return [name for name in read if name in self.inputs]


class FilterForm(NamedTuple):
    """Transformed weights depend on nothing else, beside the weights themselves."""

    tiling: Tiling
    kind: LayerKind
    phases: Volume


class Estimate(NamedTuple):
    """The quickest tiling and its time, counted in multiply-adds of whole registers."""

    tiling: Tiling
    cost: float
    native_cost: float  # This is the framework's, or 0 where nothing can be promised.

    @property
    def speedup(self) -> float:
        return self.native_cost / self.cost


class ConvolvingDevice(Device[ScheduleT], Protocol):
    """A device that has the convolution's kernels. Only the CPU does."""

    def estimate_convolution(self, problem: ConvolutionProblem, keeps_filters: bool) -> Estimate:
        """`keeps_filters` says whether the weights are transformed once, and not in each call."""

    def transformed_filters(self, problem: ConvolutionProblem, tiling: Tiling) -> Operand:
        """Describes the array of transformed weights. It suits inputs of any size."""

    def schedule_filters(self, problem: ConvolutionProblem, tiling: Tiling) -> ScheduleT:
        """Schedules the transform of the weights into "y"."""

    def schedule_convolution(
        self, problem: ConvolutionProblem, tiling: Tiling, threads: int
    ) -> ScheduleT:
        """Schedules the convolution with "filters". No bit of a result depends on `threads`."""

    def estimate_weight_gradient(self, problem: ConvolutionProblem) -> Estimate: ...

    def schedule_weight_gradient(
        self, problem: ConvolutionProblem, tiling: Tiling, threads: int
    ) -> ScheduleT:
        """Schedules `parameter_gradients` from "dy", which is channels-last, and from the sources.

        `before` has no norm, and `after` is ignored. No bit of a result depends on `threads`.
        """

    def schedule_coefficients(self, problem: CoefficientsProblem) -> ScheduleT: ...

    def schedule_corrections(self, problem: CoefficientsProblem) -> ScheduleT:
        """Schedules the backward pass of the coefficients."""
