"""Lists the calls that normkit is measured on: shapes from real models, and drawn ones.

A workload is only a description, so the list can be filtered by name before any tensor is made.
"""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Shape = tuple[int, ...]

FORWARD, BOTH = "forward", "forward+backward"
"""Each workload is timed in these two passes."""

# Below this many elements a row measures the call, not the kernel.
LARGE = 10**5
EPS = 1e-5
# The operators are grouped by the reduction that they lower to.
MOMENTS = "group_norm", "instance_norm", "batch_norm"
ROWS = "layer_norm", "rms_norm"
# The array of each of these steps has the input's shape.
FULL_SIZE = "shortcut", "gate"


class Written(NamedTuple):
    """A chain in plain PyTorch."""

    formula: str  # This is a key of `written_chains.FORMULAS`.
    operand_shapes: tuple[Shape, ...]
    reduction_size: int | None = None  # If it is set, it overrides that of the workload's operator.
    returns_sum: bool = False  # The sum is a second result, for the next residual connection.


class Workload(NamedTuple):
    operator: str
    shape: Shape
    attributes: Mapping[str, Any]  # The keys are the names in `normkit.numpy`.
    source: str  # The shape is from this model.
    dtype: str = "float32"
    layout: str = "planar"
    steps: tuple[str, ...] = ()  # These are the names of the chain's arrays.
    # A chain should reach this speed-up over eager, forward plus backward.
    target: float | None = None
    written: Written | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        short_keys = {"num_groups": "groups", "activation": "act"}
        words = [self.operator, "x".join(map(str, self.shape))]
        for key, value in self.attributes.items():
            if isinstance(value, tuple):  # A tuple is an activation with its parameter.
                value, _parameter = value
            if key != "max_norm":
                words.append(f"{short_keys.get(key, key)}={value}")
        if self.written:
            words.append(self.written.formula)
        words += [*self.steps, self.dtype, self.layout]
        if self.target:
            words.append("chain")
        return " ".join(words)

    @property
    def groups(self) -> int:
        """The number of groups. Instance and batch norm have one for each channel."""
        return self.attributes["num_groups"] if self.operator == "group_norm" else self.shape[1]

    @property
    def step_shapes(self) -> list[Shape]:
        sample_channels = self.shape[0], self.shape[-1 if self.operator in ROWS else 1]
        return [self.shape if step in FULL_SIZE else sample_channels for step in self.steps]

    @property
    def parameter_shapes(self) -> list[Shape]:
        if self.written:
            return list(self.written.operand_shapes)
        if self.operator == "normalize":
            return [(self.shape[1],)]
        if self.operator in MOMENTS:
            return [(self.shape[1],)] * 2
        if self.operator in ROWS:
            return [self.shape[-1:]] * (2 if self.operator == "layer_norm" else 1)
        if self.operator != "weight_norm":
            return []
        axis = self.attributes["axis"]
        kept = tuple(size if a == axis else 1 for a, size in enumerate(self.shape))
        return [() if axis is None else kept]

    @property
    def reduction_size(self) -> int:
        """The number of elements that must be read before the first of them can be written."""
        if self.written and self.written.reduction_size:
            return self.written.reduction_size
        if self.operator in MOMENTS:
            # In channels-last, a sample's groups are interleaved and are read together.
            groups = self.groups if self.layout == "planar" else 1
            samples = 1 if self.operator == "batch_norm" else self.shape[0]
            return self.size // samples // groups
        if self.operator in ROWS:
            return self.shape[-1]
        if self.operator == "normalize":
            return self.shape[1]
        if self.operator == "local_response_norm":
            return self.attributes["size"]
        return self.size // self.shape[0] if self.attributes["axis"] == 0 else self.size


def _group_norm(shape: Shape, groups: int, source: str, **extra: str) -> Workload:
    return Workload("group_norm", shape, {"num_groups": groups, **extra}, source)


def _renorm(shape: Shape, p: float, axis: int, source: str) -> Workload:
    # The limit is about the norm of a slice of standard normal values, so that some slices are
    # scaled.
    length = math.prod(shape) / shape[axis]
    if p == math.inf:
        limit = 0.9 * math.sqrt(2 * math.log(length))
    else:
        limit = (length * 2 ** (p / 2) * math.gamma((p + 1) / 2) / math.sqrt(math.pi)) ** (1 / p)
    return Workload("renorm", shape, {"p": p, "axis": axis, "max_norm": limit}, source)


def _shapes() -> Iterator[Workload]:
    for shape, source in [
        ((2, 320, 64, 64), "Stable Diffusion U-Net"),
        ((2, 1280, 16, 16), "Stable Diffusion U-Net"),
        ((1, 128, 512, 512), "Stable Diffusion VAE decoder"),
        ((1, 128, 9, 128, 128), "video VAE"),
    ]:
        yield _group_norm(shape, 32, source)
        yield _group_norm(shape, 32, source, activation="silu")
    yield _group_norm((32, 256, 14, 14), 32, "ResNet")
    yield _group_norm((32, 2048, 7, 7), 32, "ResNet")
    yield _group_norm((1, 512, 31999), 512, "wav2vec 2.0")
    yield _group_norm((1, 64, 240000), 1, "audio codec")
    yield _group_norm((4096, 256), 8, "MLP")
    yield _group_norm((64, 512, 16), 8, "diffusion policy")
    for shape in (16, 96, 55, 55), (16, 256, 27, 27), (1, 192, 56, 56):
        yield Workload("local_response_norm", shape, {"size": 5}, "AlexNet, GoogLeNet")
    for p in 2, 1, 3, math.inf:
        for shape, axis in ((8192, 512), 0), ((8192, 512), 1), ((50000, 300), 0):
            yield _renorm(shape, p, axis, "embeddings")
    yield _renorm((256, 128, 3, 3), 2, 0, "filters")
    for kept in 0, 1, None:
        yield Workload("weight_norm", (512, 512, 11), {"axis": kept}, "HiFi-GAN")
    yield Workload("weight_norm", (768, 48, 128), {"axis": 2}, "wav2vec 2.0")
    for operator, shape in itertools.product(ROWS, [(4096, 768), (2048, 4096), (1, 4096)]):
        yield Workload(operator, shape, {}, "transformers")
    for operator in "batch_norm", "instance_norm":
        yield Workload(operator, (32, 64, 56, 56), {}, "ResNet")
        yield Workload(operator, (1, 32, 96, 96, 96), {}, "3-D U-Net")
    tiny = 1, 32, 4, 4
    for operator in *ROWS, "batch_norm", "instance_norm":
        yield Workload(operator, tiny, {}, "call overhead")
    yield _group_norm(tiny, 8, "call overhead")
    yield Workload("local_response_norm", tiny, {"size": 5}, "call overhead")
    yield _renorm(tiny, 2, 1, "call overhead")
    yield Workload("weight_norm", tiny, {"axis": 0}, "call overhead")


def _chains() -> Iterator[Workload]:
    def chain(
        operator: str, shape: Shape, source: str, *steps: str, target: float, **attributes: object
    ) -> Workload:
        return Workload(operator, shape, attributes, source, steps=steps, target=target)

    for image in (32, 256, 56, 56), (32, 1024, 14, 14):
        yield chain("batch_norm", image, "ResNet-50", "shortcut", activation="relu", target=2)
    yield chain("batch_norm", (32, 96, 56, 56), "MobileNetV2", activation="relu6", target=2)
    yield chain(
        "instance_norm", (2, 32, 64, 64, 64), "nnU-Net", activation=("leaky_relu", 0.01), target=2.5
    )
    yield chain(
        "group_norm",
        (2, 320, 64, 64),
        "Stable Diffusion U-Net",
        "offset",
        num_groups=32,
        activation="silu",
        target=2.5,
    )
    yield chain("layer_norm", (2, 1024, 1152), "DiT", "scale", "shift", target=2)
    source = "Mamba 2, gated linear attention"
    for shape, gate_first in itertools.product([(2048, 2048), (32768, 128)], [False, True]):
        yield chain("rms_norm", shape, source, "gate", gate_first=gate_first, target=4)
    yield chain("normalize", (1, 96, 4, 128, 128), "Wan VAE", activation="silu", target=4)


def _written_chains() -> Iterator[Workload]:
    def chain(
        operator: str, shape: Shape, source: str, target: float, written: Written, **attributes: int
    ) -> Workload:
        return Workload(operator, shape, attributes, source, target=target, written=written)

    snake = Written("snake", ((1, 128, 1),) * 3)
    yield chain("instance_norm", (1, 128, 24000), "StyleTTS 2, Kokoro", 4, snake)
    response = Written("global_response", ((1, 1, 1, 384),) * 2, reduction_size=56 * 56 * 384)
    yield chain("gelu", (8, 56, 56, 384), "ConvNeXt V2", 4, response)
    image = 1, 256, 128, 128
    spatial = Written("spatial", ((256,), (256,), image, image))
    yield chain("group_norm", image, "MoVQ, SPADE", 2, spatial, num_groups=32)
    rows = 2048, 4096
    yield chain("rms_norm", rows, "Mamba 2 hybrids", 4, Written("grouped_gate", ((4096,), rows)))
    tokens = 8, 257, 768
    scaled = Written("layer_scale", ((768,), (768,), (768,), tokens), returns_sum=True)
    yield chain("layer_norm", tokens, "DINOv2", 1.5, scaled)


def _first_of_each_operator(workloads: Sequence[Workload]) -> list[Workload]:
    first: dict[str, Workload] = {}
    for workload in workloads:
        first.setdefault(workload.operator, workload)
    return [first[operator] for operator in sorted(first)]


def one_each(dtype: str) -> list[Workload]:
    """Returns a workload of middling size for each operator, and for some chains."""
    plain = _first_of_each_operator([w for w in _shapes() if 10**6 < w.size < 10**7])
    chains = _first_of_each_operator([w for w in _chains() if w.size < 7 * 10**6 and w.steps])
    normalize = [w for w in _chains() if w.operator == "normalize"]
    return [w._replace(dtype=dtype) for w in plain + chains + normalize]


def select(dtypes: Sequence[str], words: Sequence[str]) -> list[Workload]:
    """Returns the listed workloads whose names hold every word, in each dtype and layout."""
    variants = []
    for workload in *_shapes(), *_chains(), *_written_chains():
        # ConvNeXt V2's shape already has its channels last.
        has_two_layouts = len(workload.shape) > 3 and workload.source != "ConvNeXt V2"
        layouts = ["planar", "channels_last"] if has_two_layouts else ["planar"]
        for layout, dtype in itertools.product(layouts, dtypes):
            variants.append(workload._replace(dtype=dtype, layout=layout))
    return [workload for workload in variants if matches(workload.name, words)]


def tenfold(dtypes: Sequence[str]) -> list[Workload]:
    """Lists each operator on a tensor that no cache holds, and then on one ten times as long."""

    def at(length: int) -> list[Workload]:
        shape = 1, 64, length, 512
        return [
            _group_norm(shape, 32, "scaling"),
            _group_norm(shape, 32, "scaling")._replace(layout="channels_last"),
            Workload("local_response_norm", (length // 32, 64, 32, 512), {"size": 5}, "scaling"),
            _renorm(shape, 2, 1, "scaling"),
            Workload("weight_norm", shape, {"axis": 3}, "scaling"),
            *(Workload(operator, (64 * length, 512), {}, "scaling") for operator in ROWS),
            Workload("instance_norm", shape, {}, "scaling"),
            Workload("batch_norm", shape, {}, "scaling"),
        ]

    pairs = zip(at(384), at(3840), strict=True)
    return [w._replace(dtype=dtype) for pair in pairs for dtype in dtypes for w in pair]


def matches(name: str, words: Sequence[str]) -> bool:
    return all(word in name for word in words)


def draw(count: int, seed: int, dtypes: Sequence[str]) -> list[Workload]:
    """Draws workloads that nobody tuned for, log-uniform from 1e3 to 1e8 elements."""
    generator = random.Random(seed)
    return [_draw(generator)._replace(dtype=generator.choice(dtypes)) for _ in range(count)]


def _draw(generator: random.Random) -> Workload:
    operator = generator.choice([*MOMENTS, *ROWS, "local_response_norm", "renorm", "weight_norm"])
    rank = generator.randint(3 if operator in ("instance_norm", "local_response_norm") else 2, 5)
    # The exponent is shared out at random. Sizes from 3 leave every norm something to reduce.
    shares = [generator.expovariate(1) for _ in range(rank)]
    spare = 10 ** generator.uniform(3, 8) / 3**rank
    shape = tuple(round(3 * spare ** (share / sum(shares))) for share in shares)
    layout = generator.choice(["planar", "channels_last"]) if rank > 3 else "planar"
    axis = generator.randrange(rank)
    if operator == "group_norm":
        divisors = [d for d in range(1, min(shape[1] // 3, 64) + 1) if shape[1] % d == 0]
        extra = generator.choice([{}, {"activation": "silu"}])
        workload = _group_norm(shape, generator.choice(divisors), "random", **extra)
    elif operator == "renorm":
        workload = _renorm(shape, generator.choice([2, 1, 3, math.inf]), axis, "random")
    else:
        own = {
            "local_response_norm": {"size": generator.randint(2, 7)},
            "weight_norm": {"axis": axis},
        }
        workload = Workload(operator, shape, own.get(operator, {}), "random")
    return workload._replace(layout=layout)
