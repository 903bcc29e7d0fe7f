"""The convolutions, and the operations between them, that may run channels-last or packed.

oneDNN has other kernels for channels-last images and for packed weights. On unusual geometries
some of those give wrong results, or write outside their arrays. So a convolution is converted or
packed only if it is of a common kind, which `tests/helpers/screening.py` has compared with float64.
That draws from the table below. Run it at length before you add to the table.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from normkit._core.layout import Shape
from normkit.torch import _private

Sizes = int | Sequence[int]

_SCREENED_DTYPES = {"AVX2": (torch.float32,), "AVX512": (torch.float32, torch.bfloat16)}
"""The keys are PyTorch's names for instruction sets."""
MOST_DILATION = 9


class Geometry(NamedTuple):
    """A convolution apart from its input. The last three fields have a number for each axis."""

    weight: Shape
    groups: int
    is_transposed: bool
    stride: Shape
    padding: Shape
    dilation: Shape


class Window(NamedTuple):
    """A filter's size and stride along one axis."""

    size: int
    stride: int


class Kind(NamedTuple):
    """A family of convolutions that has been screened. A rank counts the axes of positions."""

    ranks: Collection[int]
    windows: Collection[Window]
    grouping: Literal["dense", "depthwise", "grouped"] = "dense"
    channel_multiple: int = 1
    """This divides a group's inputs and outputs, or the groups of a depthwise convolution."""
    is_transposed: bool = False
    may_pad: bool = True


def _windows(sizes: Sequence[int], stride: int) -> list[Window]:
    return [Window(size, stride) for size in sizes]


_PLAIN, _HALVING = _windows((1, 3, 5, 7), stride=1), _windows((3, 5, 7), stride=2)
_POINT, _THREE = _windows([1], stride=1), _windows([3], stride=1)
_DOUBLING = _windows((2, 3, 4), stride=2)

KINDS = {
    "sequence": Kind([1], _windows((1, 3, 5, 7, 9, 11), stride=1)),
    "image": Kind([2], [*_PLAIN, *_HALVING, *_windows((2, 4), stride=2)]),
    "volume": Kind([3], [*_POINT, *_THREE, *_windows((2, 3), stride=2)]),
    "patches": Kind([2], [Window(4, 4)], may_pad=False),
    "wide stem": Kind([2], [Window(11, 4)], may_pad=False),
    "projection": Kind([2, 3], [*_POINT, Window(1, 2)], channel_multiple=16),
    "depthwise": Kind([2], [*_PLAIN[1:], *_HALVING], "depthwise", channel_multiple=8),
    "grouped": Kind([2], [*_THREE, Window(5, 1), Window(3, 2)], "grouped", channel_multiple=4),
    "upsampling": Kind([1, 2], _DOUBLING, channel_multiple=8, is_transposed=True),
    "upsampling a volume": Kind(
        [3], [*_POINT, Window(2, 2)], channel_multiple=8, is_transposed=True
    ),
}


def geometry_of(
    weight: Sequence[int],
    groups: int,
    is_transposed: bool,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
) -> Geometry | None:
    """Returns the geometry of PyTorch's arguments, or None if they pad two sides unequally."""
    filter_sizes = weight[2:]

    def by_axis(given: Sizes) -> Shape:
        numbers = (given,) if isinstance(given, int) else tuple(given)
        return numbers * len(filter_sizes) if len(numbers) == 1 else numbers

    if padding == "same":
        steps = by_axis(dilation)
        totals = [step * (size - 1) for step, size in zip(steps, filter_sizes, strict=True)]
        if any(total % 2 for total in totals):
            return None
        padding = [total // 2 for total in totals]
    elif isinstance(padding, str):
        padding = 0
    return Geometry(
        tuple(weight), groups, is_transposed, by_axis(stride), by_axis(padding), by_axis(dilation)
    )


def covers_processor(dtype: torch.dtype) -> bool:
    """Returns whether oneDNN's kernels for this dtype on this CPU have been screened."""
    dtypes = _SCREENED_DTYPES.get(torch.backends.cpu.get_cpu_capability(), ())
    takes_amx = dtype == torch.bfloat16 and _private.may_have_amx()  # AMX has other kernels.
    return dtype in dtypes and not takes_amx and torch.backends.mkldnn.is_available()


@functools.lru_cache(maxsize=4096)
def covers(geometry: Geometry, input_shape: Shape) -> bool:
    """Returns whether the convolution is of a screened kind, and the input is large enough."""
    if len(input_shape) != len(geometry.weight) or 0 in (*input_shape, *geometry.weight):
        return False
    may_dilate = max(geometry.stride) == 1 and geometry.groups == 1 and not geometry.is_transposed
    most_dilation = MOST_DILATION if may_dilate else 1
    for axis, size in enumerate(geometry.weight[2:]):
        dilation = geometry.dilation[axis]
        extent = dilation * (size - 1) + 1
        if dilation > most_dilation or 2 * geometry.padding[axis] >= extent:
            return False
        length, stride = input_shape[2 + axis], geometry.stride[axis]
        takes_a_step = length + 2 * geometry.padding[axis] >= extent + stride
        if length < extent or (stride > 1 and not takes_a_step):
            return False
    return any(_is_of_kind(geometry, kind) for kind in KINDS.values())


def _is_of_kind(geometry: Geometry, kind: Kind) -> bool:
    outputs, inputs, *sizes = geometry.weight
    if geometry.groups == 1:
        grouping, channels = "dense", [inputs, outputs]
    elif inputs == 1 and outputs == geometry.groups:
        grouping, channels = "depthwise", [geometry.groups]
    else:
        grouping, channels = "grouped", [inputs, outputs // geometry.groups]
    return (
        len(sizes) in kind.ranks
        and geometry.is_transposed == kind.is_transposed
        and (kind.may_pad or not any(geometry.padding))
        and grouping == kind.grouping
        and all(count % kind.channel_multiple == 0 for count in channels)
        and all(window in kind.windows for window in map(Window, sizes, geometry.stride))
    )


def covers_operation(name: str, rank: int, arguments: Mapping[str, Any]) -> bool:
    """Returns whether a pooling, resizing or padding gives the same values channels-last."""
    if rank not in (4, 5):
        return False
    if name == "interpolate":
        # At a factor such as 2.01, the two layouts' kernels pick different pixels.
        factor = arguments.get("scale_factor", ())
        factors = factor if isinstance(factor, tuple | list) else [factor]
        are_plain = all(isinstance(f, int | float) and (f % 1 == 0 or f == 0.5) for f in factors)
        return are_plain and not arguments.get("antialias")
    if name == "pad":
        amounts = arguments.get("pad")
        if not isinstance(amounts, tuple | list) or len(amounts) > 2 * (rank - 2):
            return False
        never_crops = all(isinstance(amount, int) and amount >= 0 for amount in amounts)
        return never_crops or arguments.get("mode") == "constant"
    if name == "pixel_shuffle":
        return rank == 4
    # A 3-D pooling also takes one volume without a batch, which is no channels-last image.
    return name.endswith(f"pool{rank - 2}d")
