"""Fits an operand of any broadcast shape to one of the roles that kernels know."""

import itertools
from collections.abc import Collection, Sequence

from normkit._core.layout import Order, Shape
from normkit._core.slots import CHANNELS, ELEMENTS, POSITIONS, SAMPLE_CHANNELS, ArraySpec
from normkit._ops import checks

_ROLES = CHANNELS, SAMPLE_CHANNELS, POSITIONS, ELEMENTS

# A copy of the input into another layout, and an operand that is expanded to the input's size, cost
# this many small expansions.
_COST_OF_COPY, _COST_OF_FULL_EXPANSION = 50, 100


def axes_of(role: str, rank: int, channel_axes: Collection[int]) -> list[int]:
    """Returns the input's axes along which an array of this role varies."""
    return {
        CHANNELS: list(channel_axes),
        SAMPLE_CHANNELS: [0, *channel_axes],
        POSITIONS: [axis for axis in range(rank) if axis not in channel_axes],
        ELEMENTS: list(range(rank)),
    }[role]


def shape_of(role: str, x: Shape, channel_axes: Collection[int]) -> Shape:
    """Returns the shape of an array of this role, with the input's rank."""
    axes = axes_of(role, len(x), channel_axes)
    return tuple(size if axis in axes else 1 for axis, size in enumerate(x))


def check(
    name: str, role: str, array: ArraySpec, x: ArraySpec, channel_axes: Collection[int]
) -> None:
    """Requires the role's shape. Values for channels may leave out or add axes of size 1."""
    shape = shape_of(checks.choice("role", role, _ROLES), x.shape, channel_axes)
    if role in (CHANNELS, SAMPLE_CHANNELS):
        array, shape = array._replace(shape=_squeezed(array.shape)), _squeezed(shape)
    checks.beside(name, checks.float_array(name, array), x, shape)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def role_for(shape: Shape, x: Shape, channel_axes: Collection[int]) -> str:
    """Returns the smallest role that holds an array which broadcasts against x, as in NumPy.

    The caller expands the array to `shape_of` that role. A scalar so gets a value for each channel.
    """
    own = _varying(shape, len(x))
    for role in CHANNELS, SAMPLE_CHANNELS, POSITIONS:
        axes = _varying(shape_of(role, x, channel_axes), len(x))
        if own <= axes < _varying(x, len(x)):
            return role
    return ELEMENTS


def channel_axes_for(x: Shape, order: Order, shapes: Sequence[Shape]) -> tuple[int, ...]:
    """Chooses the axes that a map or a sum calls channels, so that least is expanded or copied.

    `order` is that of x in memory, and `shapes` are those of the operands and of a sum's result.
    """
    in_memory = [axis for axis in order if x[axis] != 1]

    def cost(channel_axes: tuple[int, ...]) -> int:
        places = [in_memory.index(axis) for axis in channel_axes if axis in in_memory]
        is_one_run = all(second == first + 1 for first, second in itertools.pairwise(places))
        total = 0 if is_one_run else _COST_OF_COPY
        for shape in shapes:
            role = role_for(shape, x, channel_axes)
            added = _varying(shape_of(role, x, channel_axes), len(x)) - _varying(shape, len(x))
            if added:
                total += _COST_OF_FULL_EXPANSION if role == ELEMENTS else len(added)
        return total

    rank = len(x)
    runs = [tuple(range(a, a + n)) for n in range(1, rank + 1) for a in range(rank - n + 1)]
    return min([(), *runs], key=cost)


def _varying(shape: Shape, rank: int) -> set[int]:
    return {axis for axis, size in enumerate(shape, rank - len(shape)) if size != 1}
