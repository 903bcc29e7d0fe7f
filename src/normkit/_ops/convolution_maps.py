"""Restates the norm before a convolution as a map, which is all that kernels see in training."""

from collections.abc import Mapping
from typing import NamedTuple

from normkit._core import expression
from normkit._core.convolution import COEFFICIENTS
from normkit._core.expression import SYMBOLIC as xp
from normkit._core.expression import operand
from normkit._core.fusion import NORMALIZED, TENSORS, Fusion, X
from normkit._core.hoisting import Hoisted, hoist
from normkit._core.slots import ELEMENTS, SAMPLE_CHANNELS
from normkit._ops.chained import Chained
from normkit._ops.maps import Map

CENTER, A, B = COEFFICIENTS


class AsMap(NamedTuple):
    record: Map
    names: Mapping[str, str]
    """This maps each slot of the map to a slot of the norm, or to a coefficient."""
    hoisted: Hoisted


def as_map(side: Chained) -> AsMap:
    """A norm and its affine steps become (x − center) · a + b. A map stays as it is."""
    own = TENSORS[: len(side.tensor_roles)]
    if isinstance(side, Map):
        return AsMap(side, dict(zip(own, own, strict=True)), Hoisted())
    hoisted, late = hoist(side.expressions, (), coefficients=(*own, *side.numbers), summed=())
    z = xp.multiply_add(X - operand(CENTER), operand(A), operand(B))
    whole = expression.replace(late.after, NORMALIZED, z)
    arrays = [*COEFFICIENTS, *(name for name in expression.operands(whole) if name in own)]
    names = dict(zip(TENSORS, arrays, strict=False))
    frozen = CENTER, *side.frozen_tensors
    record = Map(
        axis=(1,),
        expressions=Fusion(
            after=expression.substitute(
                whole, {name: operand(slot) for slot, name in names.items()}
            )
        ),
        tensor_roles=tuple(side.role(n) if n in own else SAMPLE_CHANNELS for n in arrays),
        frozen_tensors=tuple(slot for slot, name in names.items() if name in frozen),
        number_values=side.number_values,
    )
    return AsMap(record, names, hoisted)


_input, _center, _x_coefficient, _dx_constant = map(operand, TENSORS[:4])
CORRECTING = Map(
    axis=(1,),
    expressions=Fusion(after=X + xp.multiply_add(_input - _center, _x_coefficient, _dx_constant)),
    tensor_roles=(ELEMENTS, SAMPLE_CHANNELS, SAMPLE_CHANNELS, SAMPLE_CHANNELS),
)
"""This adds the gradient through the statistics to that of the map, which is its own x.

Its operands are the norm's input, the center and the corrections.
"""
