"""Reads the arguments of a convolution or a linear layer from its node."""

from typing import Any, NamedTuple

from torch.fx import Node
from torch.fx.node import map_aggregate

from normkit.torch._graph import operations
from normkit.torch._graph.values import has_known_sizes, hint, shape_of, sizes_of
from normkit.torch._kernels import screened
from normkit.torch._kernels.screened import Geometry

TENSORS = "input", "weight", "bias"
"""Every product takes these first, and a linear layer nothing else."""
_CONVOLUTION = *TENSORS, "stride", "padding", "dilation", "groups"
_TRANSPOSED = *TENSORS, "stride", "padding", "output_padding", "groups", "dilation"
_DEFAULTS = {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1, "groups": 1}


def arguments_of(product: Node) -> dict[str, Any]:
    """Returns all the node's arguments by name, in the order of the function's parameters."""
    name = operations.read(product).name
    names = TENSORS if name == "linear" else _TRANSPOSED if "transpose" in name else _CONVOLUTION
    given = _DEFAULTS | dict(zip(names, product.args, strict=False)) | product.kwargs
    return {name: given.get(name) for name in names}


class Settings(NamedTuple):
    """A product's arguments beside its tensors. A linear layer has the defaults."""

    groups: Any
    stride: Any
    padding: Any
    dilation: Any
    output_padding: Any


def settings_of(product: Node) -> Settings:
    given = _DEFAULTS | arguments_of(product)
    return Settings(*(given[name] for name in Settings._fields))


def screened_geometry(convolution: Node) -> Geometry | None:
    """Returns the geometry in the first call, or None if that call has not been screened."""
    given = arguments_of(convolution)
    x, weight = given["input"], given["weight"]
    settings = Settings(*hint(settings_of(convolution)))
    if not (has_known_sizes(x) and has_known_sizes(weight)) or not _are_constants(settings):
        return None
    is_transposed = "transpose" in operations.read(convolution).name
    steps = settings.stride, settings.padding, settings.dilation
    geometry = screened.geometry_of(shape_of(weight), settings.groups, is_transposed, *steps)
    return geometry if geometry is not None and screened.covers(geometry, shape_of(x)) else None


def has_fixed_geometry(convolution: Node) -> bool:
    """Returns whether every call has the same filter, stride, padding, dilation and groups."""
    weight = arguments_of(convolution)["weight"]
    return _are_constants([operations.settled(settings_of(convolution)), sizes_of(weight)])


def has_fixed_image(convolution: Node) -> bool:
    """Returns whether every call's input has the same sizes, apart from its batch."""
    return _are_constants(sizes_of(arguments_of(convolution)["input"])[2:])


def _are_constants(arguments: Any) -> bool:
    kinds: set[type] = set()
    map_aggregate(arguments, lambda each: kinds.add(type(each)))
    return kinds <= {int, str}
