"""The shapes that normkit is measured on, each from a real model."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

Shape = tuple[int, ...]

# Below this many elements a row measures the call, not the kernel.
LARGE = 10**5
EPS = 1e-5
MOMENTS, ROWS = ("group_norm", "instance_norm", "batch_norm"), ("layer_norm", "rms_norm")
FULL_SIZE = "shortcut", "gate"


class Workload(NamedTuple):
    operator: str
    shape: Shape
    attributes: dict[str, Any]  # as `normkit.numpy` names them
    source: str
    dtype: str = "float32"
    layout: str = "planar"
    steps: tuple[str, ...] = ()  # the chain's arrays
    target: float | None = None  # a chain's speed-up over eager, forward plus backward

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        shown = {"num_groups": "groups", "activation": "act"}
        attributes = (
            f"{shown.get(key, key)}={value}"
            for key, value in self.attributes.items()
            if key != "max_norm"
        )
        shape = "x".join(map(str, self.shape))
        return " ".join(
            [
                self.operator,
                shape,
                *attributes,
                *self.steps,
                self.dtype,
                self.layout,
                *["chain"] * bool(self.target),
            ]
        ).replace("('leaky_relu', 0.01)", "leaky_relu")

    @property
    def step_shapes(self) -> list[Shape]:
        cells = self.shape[0], self.shape[-1 if self.operator in ROWS else 1]
        return [self.shape if step in FULL_SIZE else cells for step in self.steps]

    @property
    def parameter_shapes(self) -> list[Shape]:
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
        """The elements that must be read before the first of them can be written."""
        if self.operator in MOMENTS:
            groups = self.attributes.get("num_groups", self.shape[1])
            samples = 1 if self.operator == "batch_norm" else self.shape[0]
            return self.size // samples // int(groups if self.layout == "planar" else 1)
        if self.operator in ROWS:
            return self.shape[-1]
        if self.operator == "normalize":
            return self.shape[1]
        if self.operator == "local_response_norm":
            return int(self.attributes["size"])
        return self.size // self.shape[0] if self.attributes["axis"] == 0 else self.size


def _group_norm(shape: Shape, groups: int, source: str, **extra: str) -> Workload:
    return Workload("group_norm", shape, {"num_groups": groups, **extra}, source)


def _renorm(shape: Shape, p: float, axis: int, source: str) -> Workload:
    # About the norm of a slice of standard normal values, so that some slices are scaled.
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
        operator: str, shape: Shape, source: str, target: float, *steps: str, **attributes: Any
    ) -> Workload:
        return Workload(operator, shape, attributes, source, steps=steps, target=target)

    for image in (32, 256, 56, 56), (32, 1024, 14, 14):
        yield chain("batch_norm", image, "ResNet-50", 2, "shortcut", activation="relu")
    yield chain("batch_norm", (32, 96, 56, 56), "MobileNetV2", 2, activation="relu6")
    yield chain(
        "instance_norm", (2, 32, 64, 64, 64), "nnU-Net", 2.5, activation=("leaky_relu", 0.01)
    )
    yield chain(
        "group_norm",
        (2, 320, 64, 64),
        "Stable Diffusion U-Net",
        2.5,
        "offset",
        num_groups=32,
        activation="silu",
    )
    yield chain("layer_norm", (2, 1024, 1152), "DiT", 2, "scale", "shift")
    for shape, is_first in itertools.product([(2048, 2048), (32768, 128)], [False, True]):
        yield chain(
            "rms_norm", shape, "Mamba 2, gated linear attention", 4, "gate", gate_first=is_first
        )
    yield chain("normalize", (1, 96, 4, 128, 128), "Wan VAE", 4, activation="silu")


def one_each(dtype: str) -> list[Workload]:
    """A workload of middling size for each operator, and for some chains."""
    listed = [w._replace(dtype=dtype) for w in _shapes() if 10**6 < w.size < 10**7]
    chains = [w._replace(dtype=dtype) for w in _chains() if w.size < 7 * 10**6 and w.steps]
    chosen = {(w.operator, bool(w.steps)): w for w in reversed(listed + chains)}
    normalize = next(w for w in _chains() if w.operator == "normalize")._replace(dtype=dtype)
    return [*sorted(chosen.values(), key=lambda w: (bool(w.steps), w.operator)), normalize]


def select(dtypes: Sequence[str], words: Sequence[str]) -> list[Workload]:
    """The workloads whose name holds every word."""
    variants = [
        workload._replace(dtype=dtype, layout=layout)
        for workload in (*_shapes(), *_chains())
        for layout in ("planar", "channels_last")[: 2 if len(workload.shape) > 3 else 1]
        for dtype in dtypes
    ]
    return matching(variants, words)


def tenfold(dtypes: Sequence[str]) -> list[Workload]:
    """Each operator on a tensor that no cache holds, and then on one ten times as long."""

    def at(length: int) -> list[Workload]:
        shape = 1, 64, length, 512
        return [
            _group_norm(shape, 32, "scaling"),
            _group_norm(shape, 32, "scaling")._replace(layout="channels_last"),
            Workload("local_response_norm", (length // 32, 64, 32, 512), {"size": 5}, "scaling"),
            _renorm(shape, 2, 1, "scaling"),
            Workload("weight_norm", shape, {"axis": 3}, "scaling"),
            *(Workload(operator, (64 * length, 512), {}, "scaling") for operator in ROWS),
            *(Workload(operator, shape, {}, "scaling") for operator in MOMENTS[1:]),
        ]

    pairs = zip(at(384), at(3840), strict=True)
    return [w._replace(dtype=dtype) for pair in pairs for dtype in dtypes for w in pair]


def matching(workloads: Sequence[Workload], words: Sequence[str]) -> list[Workload]:
    return [w for w in workloads if all(word in w.name for word in words)]


def draw(count: int, seed: int, dtypes: Sequence[str]) -> list[Workload]:
    """Workloads that nobody tuned for, log-uniform from 1e3 to 1e8 elements."""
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
