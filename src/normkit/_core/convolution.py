"""All that a device is told about a convolution with the steps around it.

    y = after(convolution(pad(before(x))) + bias)

x is one or two sources, each perhaps upsampled, and joined along the channels. The padding is zero
after `before`. Every rank is told as a volume, whose leading sizes are then 1. A
pointwise convolution or a linear layer is told as a sequence of all its positions.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from normkit._core.expression import Expression
from normkit._core.interfaces import Device
from normkit._core.layout import Shape
from normkit._core.problem import Moments, Operand
from normkit._core.slots import GROUPS
from normkit._core.winograd import Tiling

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

    @property
    def needs_moments(self) -> bool:
        return self.norm is not None and not self.norm.frozen


class ConvolutionProblem(NamedTuple):
    samples: int
    sources: tuple[Source, ...]
    input_size: Volume  # This is the size after upsampling, and before padding.
    output_size: Volume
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
    is_linear: bool  # The framework would run a matrix product, and not a convolution.

    @property
    def channels(self) -> int:
        return sum(source.channels for source in self.sources)


class Estimate(NamedTuple):
    """The quickest tiling, and how many times as fast as the framework it should be."""

    tiling: Tiling
    speedup: float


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
