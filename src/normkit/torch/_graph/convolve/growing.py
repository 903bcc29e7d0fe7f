"""Lets each layer take in the nodes around its convolution. From the input on, those are:

    interpolate -> cat -> a norm -> elementwise steps -> interpolate -> pad -> contiguous
    -> the convolution -> a frozen norm -> elementwise steps

Each function yields ever smaller layers, and the first that passes the check is taken.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from torch.fx import Node

from normkit import _ops
from normkit._core.convolution import SOURCES
from normkit._core.layout import Shape
from normkit._ops.convolution import Transposed
from normkit._ops.moments import OverPositions
from normkit.torch._graph import calls, effects, elementwise, fuse, operations, regions
from normkit.torch._graph.calls import Call, Refused
from normkit.torch._graph.convolve import reading
from normkit.torch._graph.convolve.reading import Layer, is_read_only_by
from normkit.torch._graph.regions import Region
from normkit.torch._graph.values import has_known_sizes, shape_of, sizes_of

Growth = Callable[[Layer], Iterator[Layer]]


def grow(layers: list[Layer]) -> list[Layer]:
    """Returns the layers with all that they can take in.

    Steps between two layers go to the first, which evaluates them once for each element. Later
    layers choose first, so that the sum of two convolutions goes to the one that runs last.
    """
    taken = {layer.convolution for layer in layers}
    layers = layers[::-1]
    growths: list[Growth] = [
        _with_steps_after,
        _with_weight_norm,
        _with_contiguous,
        _with_padding,
        _with_upsampling,
        _with_steps_before,
        _with_concatenation,
        _with_upsampling,
    ]
    for growth in growths:
        for index, layer in enumerate(layers):
            layers[index] = next((x for x in growth(layer) if _is_allowed(x, layer, taken)), layer)
            # Several layers may compute a node that stays in the graph.
            taken |= layers[index].nodes - layers[index].staying
    return layers[::-1]


def _is_allowed(grown: Layer, layer: Layer, taken: Collection[Node]) -> bool:
    if any(node in taken for node in grown.nodes - layer.nodes):
        return False
    # A node that other operators read too would be kept by those, and its inputs by this layer.
    readers = {user for node in grown.staying - layer.staying for user in node.users}
    if grown.trains and not all(
        each in taken or effects.is_query(each) for each in readers - grown.nodes
    ):
        return False
    try:
        reading.check(grown)
    except Refused:
        return False
    return True


def size_queries(node: Node) -> list[Node]:
    return [user for user in node.users if operations.read(user).name == "size"]


def _calls_for(
    layer: Layer, choices: list[Region], x: Node | None = None
) -> Iterator[tuple[Region, Call]]:
    """Yields each region that could be a call of its own, with that call."""
    for region in choices:
        try:
            call = dataclasses.replace(regions.call_for(region, x), channel_axes=layer.channel_axes)
            effects.check_replacement(region.nodes, call)
        except Refused:
            continue
        yield region, call


def _is_norm(node: Node, layer: Layer) -> bool:
    if not calls.is_call(node):
        return False
    call = calls.read(node)
    has_same_channels = call.channel_axes == layer.channel_axes
    return issubclass(call.operator, OverPositions) and call.can_grow and has_same_channels


def _with_steps_after(layer: Layer) -> Iterator[Layer]:
    convolution = layer.convolution
    queries = size_queries(convolution)
    readers = [user for user in convolution.users if user not in queries]
    if len(readers) == 1 and _is_norm(norm := readers[0], layer):
        endings = fuse.endings(norm, norm) if reading.is_frozen(calls.read(norm)) else ()
        choices = [Region(norm, frozenset(steps)) for steps in endings]
    else:
        endings = fuse.endings(convolution, convolution, ignored=queries)
        choices = [Region(None, frozenset(steps)) for steps in endings if steps]
    for region, call in _calls_for(layer, choices[::-1], convolution):
        if call.x is convolution and all(query > max(region.nodes) for query in queries):
            yield replace(layer, nodes=layer.nodes | region.nodes, after=call)


def _with_steps_before(layer: Layer) -> Iterator[Layer]:
    (x,) = layer.sources.values()
    steps = [x, *fuse.feeding(None, [x])] if elementwise.is_elementwise(x) else []
    choices = [Region(None, frozenset(steps[:count])) for count in range(1, len(steps) + 1)]
    inputs = sorted({source for step in steps for source in elementwise.tensors_of(step)} or {x})
    for norm in [each for each in inputs if _is_norm(each, layer)]:
        if shape_of(norm) == shape_of(x) and (norm is x or is_read_only_by(norm, steps)):
            choices.append(Region(norm, frozenset(steps)))
    for region, call in _calls_for(layer, choices[::-1]):
        if call.updated and layer.geometry.upsamples:
            continue  # The unbiased variance would count each value once for each of its copies.
        nodes, sources = layer.nodes | region.nodes, {SOURCES[0]: call.x}
        grown = replace(layer, nodes=nodes, sources=sources, before=call)
        if x not in grown.staying:  # Otherwise the steps would run twice.
            yield grown


def _with_weight_norm(layer: Layer) -> Iterator[Layer]:
    node = layer.weights["weight"]
    name, given, _ = operations.read(node)
    if calls.is_call(node) and (call := calls.read(node)).operator is _ops.WeightNorm:
        weight, gain, axis = call.x, call.tensors["gain"], call.attributes["axis"]
    elif name == "weight_norm":
        weight, gain, axis = given["input"], given["g"], operations.settled(given["dim"])
    else:
        return
    if axis == 0 and is_read_only_by(node, [layer.convolution]):
        weights = {"weight": weight, "gain": gain}
        yield replace(layer, nodes=layer.nodes | {node}, weights=weights, weight_norm=node)


def _with_contiguous(layer: Layer) -> Iterator[Layer]:
    """The kernel reads any layout. A copy would hide what lies in front of it."""
    (x,) = layer.sources.values()
    if operations.read(x).name == "contiguous" and is_read_only_by(x, [layer.convolution]):
        yield replace(layer, nodes=layer.nodes | {x}, sources={SOURCES[0]: x.all_input_nodes[0]})


def _with_padding(layer: Layer) -> Iterator[Layer]:
    (x,) = layer.sources.values()
    name, given, _ = operations.read(x)
    if layer.record is Transposed:  # Its padding is cut off the result.
        return
    if name != "pad" or given["mode"] != "constant" or operations.settled(given.get("value", 0)):
        return
    amounts, count = operations.settled(given["pad"]), 2 * len(layer.padding)
    if not isinstance(amounts, tuple) or len(amounts) > count:
        return
    if any(type(amount) is not int or amount < 0 for amount in amounts):
        return
    # PyTorch lists the amounts from the last axis to the first.
    every = (*amounts, *[0] * (count - len(amounts)))
    added = zip(every[-2::-2], every[::-2], layer.padding, strict=True)
    padding = tuple((front + own[0], back + own[1]) for front, back, own in added)
    nodes, sources = layer.nodes | {x}, {SOURCES[0]: given["input"]}
    yield replace(layer, nodes=nodes, sources=sources, padding=padding, pad_amounts=amounts)


def _with_concatenation(layer: Layer) -> Iterator[Layer]:
    (x,) = layer.sources.values()
    name, given, _ = operations.read(x)
    if name != "cat" or operations.axes_of(given["dim"], len(shape_of(x))) != (1,):
        return
    parts = given["tensors"]
    if isinstance(parts, tuple | list) and len(parts) == len(SOURCES):
        sources = dict(zip(SOURCES, parts, strict=True))
        upsampling = layer.upsampling * len(SOURCES)
        yield replace(layer, nodes=layer.nodes | {x}, sources=sources, upsampling=upsampling)


def _with_upsampling(layer: Layer) -> Iterator[Layer]:
    nodes, sources, upsampling = layer.nodes, dict(layer.sources), list(layer.upsampling)
    for index, (name, node) in enumerate(layer.sources.items()):
        if (factors := _repeats(node)) is not None and len(factors) == len(layer.padding):
            nodes, sources[name] = nodes | {node}, operations.read(node).arguments["input"]
            upsampling[index] = tuple(
                a * b for a, b in zip(upsampling[index], factors, strict=True)
            )
    if nodes != layer.nodes:
        yield replace(layer, nodes=nodes, sources=sources, upsampling=tuple(upsampling))


def _repeats(node: Node) -> Shape | None:
    """Returns how often the node repeats each value along each axis, if that is all it does.

    PyTorch finds a pixel's source with a rounded reciprocal, which is exact for a power of two.
    """
    name, given, _ = operations.read(node)
    if name != "interpolate" or given["mode"] not in ("nearest", "nearest-exact"):
        return None
    if not has_known_sizes(source := given["input"]) or 0 in shape_of(source):
        return None
    factors = tuple(new // old for new, old in zip(shape_of(node), shape_of(source), strict=True))
    if "scale_factor" in given:
        scales = operations.settled(given["scale_factor"])
        scales = scales if isinstance(scales, tuple) else (scales,) * len(factors[2:])
        is_exact = scales == factors[2:]
    else:
        sizes = zip(sizes_of(node), sizes_of(source), factors, strict=True)
        is_exact = all(new == old * factor for new, old, factor in sizes)
    return factors[2:] if is_exact and all(n.bit_count() == 1 for n in factors) else None
