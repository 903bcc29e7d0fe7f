"""`normkit check` and `normkit warm` draw on these samples of a convolution with its steps."""

from typing import Any, NamedTuple

from normkit import _ops
from normkit._core import expression, layout
from normkit._core.convolution import AFTER, SOURCES, ConvolutionProblem, LayerKind
from normkit._core.fusion import NORMALIZED, Fusion, X
from normkit._core.layout import Order, Shape
from normkit._core.slots import ArraySpec
from normkit._core.winograd import Tiling
from normkit._devices.samples import AFFINE, RUNNING, Sample
from normkit._ops.chained import Chained
from normkit._ops.convolution import Convolution, Depthwise, Side, Transposed, same_padding
from normkit._ops.convolution_lowering import lower
from normkit._ops.convolution_training import Training, lower_training

BEFORE = "before_"
"""A sample's arrays for the steps before the convolution have this prefix, and then a keyword."""


class Checked(NamedTuple):
    op: Convolution
    names: dict[str, str]  # This maps the operator's name for each array to the sample's.
    specs: dict[str, ArraySpec]


class LayerSample(NamedTuple):
    """A layer without its data. Its sides are samples too, whose own shapes are ignored."""

    shape: Shape  # The input has this shape once its sources are upsampled and joined.
    out_channels: int
    filter_shape: Shape
    before: Sample | None = None
    after: Sample | None = None
    parameters: tuple[str, ...] = ("bias",)  # The other is weight norm's "gain".
    padding: tuple[tuple[int, int], ...] | None = None  # By default it keeps the sizes.
    dilation: int = 1
    upsampling: int = 1  # The first source repeats its values this often along each axis.
    second_channels: int = 0
    reads_planar: bool = False
    writes_planar: bool = False
    measures: bool = True
    mean: float = 0.0
    stride: int = 1
    record: type[Convolution] = Convolution
    trains: bool = False

    @property
    def geometry(self) -> Convolution:
        rank = len(self.filter_shape)
        padding = self.padding or same_padding(self.filter_shape, self.dilation)
        factors = [self.upsampling, 1] if self.second_channels else [self.upsampling]
        upsampling = tuple((each,) * rank for each in factors)
        return self.record(padding, (self.stride,) * rank, self.dilation, upsampling)

    @property
    def _convolution_shapes(self) -> dict[str, Shape]:
        samples, channels, *sizes = self.shape
        first = samples, channels - self.second_channels, *(n // self.upsampling for n in sizes)
        second = {SOURCES[1]: (samples, self.second_channels, *sizes)}
        channel_sizes = {
            LayerKind.DEPTHWISE: (channels, 1),
            LayerKind.TRANSPOSED: (channels, self.out_channels),
        }.get(self.record.kind, (self.out_channels, channels))
        return {
            SOURCES[0]: first,
            **(second if self.second_channels else {}),
            "weight": (*channel_sizes, *self.filter_shape),
            **dict.fromkeys(self.parameters, (self.out_channels,)),
        }

    @property
    def sides(self) -> dict[str, Sample]:
        """The sides at their true shapes, by the prefix of their arrays."""
        y = self.geometry.result_shape(_specs(self._convolution_shapes))
        both = (BEFORE, self.before, self.shape), (AFTER, self.after, y)
        return {prefix: side._replace(shape=shape) for prefix, side, shape in both if side}

    @property
    def shapes(self) -> dict[str, Shape]:
        return self._convolution_shapes | {
            prefix + name: side.shapes[name]
            for prefix, side in self.sides.items()
            for name in side.arrays
        }

    @property
    def tilings(self) -> list[Tiling]:
        """Each of these serves the layer, or in training at least one of its products."""
        backward = self.lower_training().sources[0].product if self.trains else None
        return list(dict.fromkeys(self.lower().tilings + (backward.tilings if backward else [])))

    def order(self, is_planar: bool) -> Order:
        last = layout.channels_last_order(len(self.shape))
        return layout.contiguous_order(self.shape) if is_planar else last

    def check(self) -> Checked:
        names = {name: name for name in self._convolution_shapes}
        sides: dict[str, Any] = {}
        for prefix, side in self.sides.items():
            op = side.check(_specs(side.shapes))
            assert isinstance(op, Chained)
            slots = op.in_slots({name: prefix + name for name in side.arrays})
            names |= {prefix.removeprefix(BEFORE) + slot: name for slot, name in slots.items()}
            sides[prefix.rstrip("_")] = _side_of(op)
        specs = _specs({own: self.shapes[name] for own, name in names.items()})
        checked = self.geometry.check_with(
            specs, measures=self.measures, trains=self.trains, **sides
        )
        return Checked(checked, names, specs)

    def lower(self) -> ConvolutionProblem:
        return lower(*self._for_lowering())

    def lower_training(self) -> Training:
        return lower_training(*self._for_lowering())

    def _for_lowering(self) -> tuple[Convolution, dict[str, ArraySpec], dict[str, Shape], Order]:
        op, _, specs = self.check()
        order = self.order(self.reads_planar)
        strides = {n: layout.dense_strides(specs[n].shape, order) for n in SOURCES if n in specs}
        return op, specs, strides, self.order(self.writes_planar)


def _specs(shapes: dict[str, Shape]) -> dict[str, ArraySpec]:
    return {name: ArraySpec(shape, "float32", "cpu") for name, shape in shapes.items()}


def _side_of(op: Chained) -> Side:
    """A map has the steps that its keywords would have around a norm."""
    before, after, _ = op.expressions
    joined = Fusion(X, expression.replace(after, NORMALIZED, before))
    return Side(type(op), op.attributes | ({} if op.has_norm else {"expressions": joined}))


def steps(*arrays: str, activation: object = None) -> Sample:
    return Sample(_ops.Map, (), {"axis": (1,), "activation": activation}, arrays)


def group_norm(*arrays: str, groups: int = 2, activation: object = None) -> Sample:
    return Sample(_ops.GroupNorm, (), {"groups": groups, "activation": activation}, AFFINE + arrays)


def instance_norm(*arrays: str, activation: object = None) -> Sample:
    attributes = {"training": True, "activation": activation}
    return Sample(_ops.InstanceNorm, (), attributes, AFFINE + arrays)


def batch_norm(*arrays: str, training: bool = False, activation: object = None) -> Sample:
    own = AFFINE + arrays + (() if training else RUNNING)
    attributes = {"training": training, "unbiased": True, "activation": activation}
    return Sample(_ops.BatchNorm, (), attributes, own)


_LEAKY, _NORMED = ("leaky_relu", 0.1), ("bias", "gain")
_SILU, _RELU = group_norm(activation="silu"), batch_norm(activation="relu")
_SHORTCUT, _INSTANCE = steps("shortcut"), instance_norm(activation=_LEAKY)

_RELU6 = batch_norm(activation="relu6")
_UPSAMPLING: dict[str, Any] = {"record": Transposed, "stride": 2, "padding": ((0, 0),) * 3}

# These are the layers of diffusion models, ResNets, U-Nets for volumes, vocoders and MobileNets.
LAYER_SAMPLES = [
    LayerSample((2, 32, 19, 22), 70, (3, 3), _SILU, _SHORTCUT),
    LayerSample((2, 20, 13, 18), 16, (3, 3), _SILU, steps("offset"), reads_planar=True, mean=1e4),
    LayerSample((1, 40, 12, 20), 3, (3, 3), _SILU, writes_planar=True),
    LayerSample((1, 32, 12, 20), 32, (3, 3), upsampling=2),
    LayerSample((3, 24, 7, 7), 48, (3, 3), None, _RELU, ()),
    LayerSample((3, 24, 7, 7), 24, (3, 3), None, batch_norm("shortcut", activation="relu"), ()),
    LayerSample((3, 24, 7, 7), 24, (3, 3), _RELU, _RELU, ()),
    LayerSample((1, 16, 7, 9, 10), 32, (3, 3, 3), _INSTANCE),
    LayerSample((2, 24, 4, 6, 10), 16, (1, 3, 3), second_channels=8, reads_planar=True),
    LayerSample((1, 32, 203), 32, (3,), steps(activation=_LEAKY), _SHORTCUT, _NORMED),
    LayerSample((2, 16, 99), 24, (5,), _INSTANCE, None, _NORMED),
    LayerSample((1, 32, 203), 32, (11,), None, steps(activation=_LEAKY), _NORMED, dilation=5),
    LayerSample((1, 32, 203), 32, (7,), steps(activation=_LEAKY), None, _NORMED, dilation=3),
    LayerSample((3, 24, 7, 7), 64, (1, 1), None, _RELU, (), measures=False),
    LayerSample((1, 70, 45), 64, (1,), None, steps(activation="gelu"), measures=False),
    LayerSample((1, 16, 7, 9, 10), 32, (3, 3, 3), _INSTANCE, stride=2),
    LayerSample((1, 32, 3, 4, 5), 16, (2, 2, 2), _INSTANCE, **_UPSAMPLING),
    LayerSample((2, 40, 13, 18), 40, (3, 3), None, _RELU6, (), measures=False, record=Depthwise),
]

_UPDATING = batch_norm(*RUNNING, training=True, activation="relu")

# These are the layers of diffusion models, ResNets, U-Nets and vocoders in training.
TRAINING_SAMPLES = [
    sample._replace(trains=True)
    for sample in [
        LayerSample((2, 32, 19, 22), 70, (3, 3), _SILU, _SHORTCUT),
        LayerSample((2, 20, 13, 18), 16, (3, 3), _SILU, steps("offset"), mean=1e4),
        LayerSample((1, 32, 12, 20), 32, (3, 3), upsampling=2),
        LayerSample((3, 24, 7, 7), 48, (3, 3), _UPDATING, None, ()),
        LayerSample((3, 24, 7, 7), 64, (1, 1), _UPDATING, None, ()),
        LayerSample((2, 56, 12, 10), 16, (3, 3), _INSTANCE, second_channels=32, reads_planar=True),
        LayerSample((1, 16, 7, 9, 10), 32, (3, 3, 3), _INSTANCE),
        LayerSample((1, 16, 7, 9, 10), 32, (3, 3, 3), _INSTANCE, stride=2),
        LayerSample((1, 32, 3, 4, 5), 16, (2, 2, 2), _INSTANCE, **_UPSAMPLING),
        LayerSample((1, 32, 203), 32, (3,), steps(activation=_LEAKY), _SHORTCUT),
        LayerSample((1, 32, 203), 32, (7,), steps(activation=_LEAKY), dilation=3),
        LayerSample((1, 32, 203), 32, (11,), steps(activation=_LEAKY), dilation=5),
    ]
]
