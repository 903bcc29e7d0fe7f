"""Convolutions with their steps, for the kernel's tests."""

import random

from normkit._command.check import layers, training
from normkit._devices.layer_samples import (
    LayerSample,
    batch_norm,
    group_norm,
    instance_norm,
    steps,
)
from normkit._devices.samples import RUNNING
from normkit._ops.convolution import Convolution, Depthwise, Transposed
from normkit._reference import CONVOLUTION_TOLERANCE

SILU = group_norm(groups=1, activation="silu")
FILTERS = (3, 3), (3, 3, 3), (1, 3, 3), *((length,) for length in range(3, 17))
BEFORE = (
    None,
    SILU,
    steps(activation=("elu", 1.0)),
    instance_norm("scale", "shift"),
    batch_norm(activation="relu"),
    batch_norm(training=True),
)
AFTER = None, steps("shortcut"), steps("offset", activation="gelu"), batch_norm("shortcut")
BEFORE_IN_TRAINING = (
    *BEFORE,
    steps("offset", activation="silu"),
    batch_norm(*RUNNING, training=True, activation="silu"),
)
# These have so many tiles that the partial sums of the weight's gradient are in float64.
LONGEST = [
    LayerSample((1, 2, 3_500_000), 2, (3,), trains=True),
    LayerSample((1, 2, 2_500_000), 2, (7,), trains=True),
    LayerSample((70_000, 2, 9, 9), 2, (3, 3), trains=True),
    LayerSample((1, 2, 150_000, 5, 5), 2, (3, 3, 3), trains=True),
    LayerSample((1, 2, 500_000), 2, (4,), stride=2, record=Transposed, trains=True),
]


def assert_accurate(sample):
    assert layers.error(sample) <= CONVOLUTION_TOLERANCE, sample


def assert_trains_accurately(sample, arrays):
    errors = training.errors(sample, arrays)
    assert all(error <= CONVOLUTION_TOLERANCE for error in errors.values()), (errors, sample)


def training_arrays(sample):
    """The bias's gradient in one channel could cancel to nearly nothing, unless dy has a mean."""
    arrays = training.make_arrays(sample)
    arrays["dy"] += sample.out_channels == 1
    return arrays


def _drawn_layouts(draw, channels):
    return {
        "second_channels": draw.choice([0, 0, draw.randrange(channels)]),
        "reads_planar": draw.random() < 0.3,
        "writes_planar": draw.random() < 0.3,
    }


def drawn_direct(seed, with_steps=True):
    """Any filter and stride, in a dense, depthwise or transposed convolution."""
    draw = random.Random(seed)
    record = draw.choice([Convolution, Convolution, Depthwise, Transposed])
    rank, stride = draw.choice([1, 2, 2, 3]), draw.choice([1, 1, 2, 2, 3])
    if record is Transposed:
        lengths = tuple(stride * draw.choice([1, 1, 2, 3]) for _ in range(rank))
    elif draw.random() < 0.3:
        lengths = (1,) * rank
    else:
        lengths = tuple(draw.choice([1, 2, 3, 5]) for _ in range(rank))
    is_plain = rank == stride == 1 and record is not Transposed
    dilation = draw.choice([1, 1, 3]) if is_plain else 1
    upsampling = draw.choice([1, 1, 1, 2]) if dilation == 1 else 1
    amounts = [0, 0, 1, 1, 4] if max(lengths) > 1 or draw.random() < 0.2 else [0]
    padding = tuple((draw.choice(amounts), draw.choice(amounts)) for _ in range(rank))
    sizes = []
    for length, zeros in zip(lengths, padding, strict=True):
        least = max(dilation * (length - 1) + 1 - sum(zeros), 1)
        least = sum(zeros) + 1 if record is Transposed else least
        size = least + draw.choice([0, 1, draw.randrange({1: 700, 2: 30, 3: 7}[rank])])
        sizes.append(-(-size // upsampling) * upsampling)
    widest = {1: 400, 2: 140, 3: 40}[rank]
    channels, out_channels = (draw.choice([1, 3, 16, draw.randrange(1, widest)]) for _ in range(2))
    # The largest of a few results may be tiny, and a norm of a few values magnifies rounding.
    if max(sizes) < 8 * stride * dilation:
        channels, out_channels = max(channels, 16), max(out_channels, 16)
    has_many_values = with_steps and max(sizes) >= 8 * upsampling
    return LayerSample(
        (draw.choice([1, 2, 5]), channels, *sizes),
        channels if record is Depthwise else out_channels,
        lengths,
        before=draw.choice(BEFORE) if has_many_values else None,
        after=draw.choice(AFTER) if with_steps else None,
        parameters=("bias",)
        if record is Transposed
        else draw.choice([("bias",), ("bias", "gain")]),
        padding=padding,
        dilation=dilation,
        upsampling=upsampling,
        **_drawn_layouts(draw, channels),
        measures=draw.random() < 0.5,
        stride=stride,
        record=record,
    )


def drawn(seed, with_steps=True):
    """Any sizes, channel counts, padding and layouts. Without steps, few kernels are compiled."""
    draw = random.Random(seed)
    filter_shape = draw.choice([*FILTERS[:3], draw.choice(FILTERS[3:])])
    rank = len(filter_shape)
    dilation = draw.choice([1, 1, 2, 3, 9]) if rank == 1 else 1
    upsampling = draw.choice([1, 1, 2, 3, 4]) if dilation == 1 else 1
    padding = tuple((draw.choice([0, 1, 1, 2, 7]), draw.choice([0, 1, 1, 5])) for _ in range(rank))
    sizes = []
    for length, zeros in zip(filter_shape, padding, strict=True):
        least = max(dilation * (length - 1) + 1 - sum(zeros), 1)
        size = least + draw.choice([0, 1, draw.randrange({1: 900, 2: 40, 3: 14}[rank])])
        sizes.append(-(-size // upsampling) * upsampling)
    channels, out_channels = (draw.choice([1, 3, 16, draw.randrange(1, 140)]) for _ in range(2))
    if max(sizes) < 2 * dilation * max(filter_shape):  # The largest of a few results may be tiny.
        out_channels = max(out_channels, 16)
    # A norm of a few values magnifies the rounding of its own input.
    has_many_values = with_steps and max(sizes) >= 8 * upsampling
    return LayerSample(
        (draw.choice([1, 2, 5]), channels, *sizes),
        out_channels,
        filter_shape,
        before=draw.choice(BEFORE) if has_many_values else None,
        after=draw.choice(AFTER) if with_steps else None,
        parameters=draw.choice([(), ("bias",), ("bias", "gain")]) if with_steps else ("bias",),
        padding=padding,
        dilation=dilation,
        upsampling=upsampling,
        **_drawn_layouts(draw, channels),
        measures=draw.random() < 0.7 or not with_steps,
    )


def drawn_training(seed, with_steps=True):
    """Even seeds have a transform, and odd ones any filter and stride."""
    draw = random.Random(seed)
    sample = (drawn_direct if seed % 2 else drawn)(seed // 2, with_steps)
    samples, channels, *sizes = sample.shape
    if len(sizes) < 3 and draw.random() < 0.1:
        channels = draw.randrange(channels + 100, channels + 400)
    # The largest of a few gradients may be tiny, and an operand has one for each channel.
    has_operands = sample.before is not None and channels >= 16
    return sample._replace(
        shape=(samples, channels, *sizes),
        before=draw.choice(BEFORE_IN_TRAINING) if has_operands else sample.before and BEFORE[2],
        after=sample.after and draw.choice([steps("shortcut"), steps("offset")]),
        parameters=sample.parameters[:1],
        record=Convolution if sample.record is Depthwise else sample.record,
        trains=True,
    )
