"""All that a device is told about a convolution with the steps around it.

    y = after(convolution(pad(before(x))) + bias)

x is one or two sources, each perhaps upsampled, and joined along the channels. The padding is zero
after `before`. Every rank is told as a volume, whose leading sizes are then 1. A
pointwise convolution or a linear layer is told as a sequence of all its positions.
"""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple, Protocol, TypeVar

from normkit._core.expression import Expression
from normkit._core.interfaces import Device
from normkit._core.layout import Shape
from normkit._core.problem import Moments, Operand
from normkit._core.slots import GROUPS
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


class FilterForm(NamedTuple):
    """Transformed weights depend on nothing else, beside the weights themselves."""

    tiling: Tiling
    kind: LayerKind
    phases: Volume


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
