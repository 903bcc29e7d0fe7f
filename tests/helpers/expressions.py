"""Drawn expressions around each kind of norm, and their float64 oracle, for every device.

A tree is a nested tuple, `("mul", "x", "t0")`. The oracle evaluates it with PyTorch's own
operators and autograd, and so shares nothing with the table of primitives.
"""

import functools
import operator
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F

from normkit import _ops
from normkit._core import expression
from normkit._core.fusion import TENSORS, Fusion
from normkit._core.layout import memory_order
from normkit._core.slots import CHANNELS, ELEMENTS, POSITIONS, SAMPLE_CHANNELS
from normkit._ops import roles
from normkit.torch import _dispatch

EPS = 1e-5
KINDS = ["group", "instance", "batch", "frozen", "layer", "grouped_rms", "normalize", "map", "sum"]


def _rounded(dtype):
    return lambda x: x + (x.to(dtype).to(x.dtype) - x).detach()


NATIVE = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "eq")},
    **{
        name: getattr(torch, name)
        for name in (
            *("div", "abs", "detach", "where", "maximum", "minimum", "pow", "sqrt", "rsqrt"),
            *("exp", "exp2", "log", "sin", "cos", "tanh", "sigmoid", "erf"),
            *("logical_and", "logical_or", "logical_not"),
        )
    },
    **{name: getattr(F, name) for name in ("silu", "relu", "gelu", "mish", "relu6", "hardswish")},
    # The gradient passes at the limit itself, where PyTorch's versions disagree.
    "at_least": lambda x, limit: x.where(x >= limit, x.detach().clamp_min(limit)),
    "at_most": lambda x, limit: x.where(x <= limit, x.detach().clamp_max(limit)),
    "clamp_min": lambda x, limit: x.where(x >= limit, limit),
    "clamp_max": lambda x, limit: x.where(x <= limit, limit),
    "strict_clamp_min": lambda x, limit: x.where(x > limit, limit),
    "strict_clamp_max": lambda x, limit: x.where(x < limit, limit),
    "multiply_add": lambda a, b, c: a * b + c,
    "inner_mul": operator.mul,
    "inner_div": operator.truediv,
    "barrier": torch.detach,
    "fixed_power": torch.pow,
    "full_exp2": torch.exp2,
    "normal_cdf": torch.special.ndtr,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "leaky_relu": lambda z, slope: F.leaky_relu(z, float(slope)),
    "elu": lambda z, alpha: F.elu(z, float(alpha)),
    "round_to_float16": _rounded(torch.float16),
    "round_to_bfloat16": _rounded(torch.bfloat16),
    "round_to_float32": _rounded(torch.float32),
}


def build(tree):
    if isinstance(tree, tuple):
        return expression.apply(tree[0], *map(build, tree[1:]))
    return expression.operand(tree) if isinstance(tree, str) else expression.constant(tree)


def natively(tree, values):
    if isinstance(tree, tuple):
        return NATIVE[tree[0]](*(natively(each, values) for each in tree[1:]))
    return values[tree] if isinstance(tree, str) else torch.tensor(tree, dtype=torch.float64)


class Case(NamedTuple):
    """The channels are axis 1 of a (batch, channels, positions) input."""

    kind: str
    after: object
    before: object = "x"
    roles: tuple = ()
    numbers: tuple = ()
    shape: tuple = (2, 6, 37)
    channels_last: bool = False
    stores: bool = False
    frozen: tuple = ()
    keeps: str = CHANNELS  # of a sum

    def __str__(self):
        layout = "last" if self.channels_last else "planar"
        return f"{self.kind}-{'x'.join(map(str, self.shape))}-{layout}-{build(self.after)}"[:90]

    def tensors(self, dtype=torch.float32, device="cpu"):
        generator = torch.Generator().manual_seed(0)
        found = {}
        for name, role in zip(("x", *TENSORS), (ELEMENTS, *self.roles), strict=False):
            values = torch.randn(roles.shape_of(role, self.shape, [1]), generator=generator)
            if self.channels_last:
                values = values.mT.contiguous().mT
            found[name] = values.to(device, dtype).requires_grad_(name not in self.frozen)
        if self.kind == "frozen":
            statistics = torch.rand(2, self.shape[1], generator=generator).to(device, dtype) + 0.5
            found |= {"running_mean": statistics[0], "running_var": statistics[1]}
        return found

    def call(self, tensors, out_dtype=None, inplace=False, order=None):
        """The results, as a tuple."""
        channels = self.shape[1]
        running = {"training": self.kind != "frozen", "momentum": 0.1, "eps": EPS}
        rows = {"normalized_shape": (channels,), "eps": EPS, "channel_axis": 1}
        record, attributes = {
            "group": (_ops.GroupNorm, {"groups": 2, "eps": EPS}),
            "instance": (_ops.InstanceNorm, running),
            "batch": (_ops.BatchNorm, running),
            "frozen": (_ops.BatchNorm, running),
            "layer": (_ops.LayerNorm, rows),
            "grouped_rms": (_ops.RMSNorm, rows | {"groups": 2}),
            "normalize": (_ops.Normalize, {"p": 2, "axis": 1, "eps": EPS}),
            "map": (_ops.Map, {"axis": (1,)}),
            "sum": (_ops.Sum, {"axis": (1,), "keeps": self.keeps}),
        }[self.kind]
        attributes = attributes | {
            "expressions": Fusion(build(self.before), build(self.after), self.stores),
            "tensor_roles": self.roles,
            "frozen_tensors": tuple(name for name in self.frozen if name != "x"),
            "number_values": self.numbers,
        }
        x = tensors["x"]
        order = order or memory_order(x.shape, x.stride())
        found = _dispatch.apply(record, tensors, attributes, out_dtype, inplace, order)
        return found if self.stores else (found,)

    def oracle(self, tensors, dtype):
        values = dict(tensors)
        for index, number in enumerate(self.numbers):
            values[f"n{index}"] = torch.tensor(number, dtype=torch.float64)
        h = natively(self.before, values)
        if self.stores:
            h = _rounded(dtype)(h)
        y = natively(self.after, values | {"normalized": self._norm(h, tensors)})
        if self.kind == "sum":
            y = y.sum_to_size(roles.shape_of(self.keeps, self.shape, [1]))
        return (y, h) if self.stores else (y,)

    def _norm(self, h, tensors):
        if self.kind == "frozen":
            mean, variance = tensors["running_mean"][:, None], tensors["running_var"][:, None]
            return (h - mean) / (variance + EPS).sqrt()
        if self.kind == "normalize":
            return F.normalize(h, 2, 1, EPS)
        grouped = h.unflatten(1, (2 if self.kind in ("group", "grouped_rms") else 1, -1))
        if self.kind == "grouped_rms":
            return (grouped / (grouped.square().mean(2, True) + EPS).sqrt()).flatten(1, 2)
        axes = {"group": (2, 3), "batch": (0, 3), "layer": (1, 2)}.get(self.kind, (3,))
        variance, mean = torch.var_mean(grouped, axes, correction=0, keepdim=True)
        return ((grouped - mean) / (variance + EPS).sqrt()).flatten(1, 2)


def with_gradients(results, tensors, upstream, **options):
    trained = [tensor for tensor in tensors.values() if tensor.requires_grad]
    used = [(y, dy) for y, dy in zip(results, upstream, strict=True) if y.requires_grad]
    outputs, upstream = zip(*used, strict=True)
    return [*results, *torch.autograd.grad(outputs, trained, upstream, **options)]


def check(case, dtype=torch.float64, device="cpu", call=None, **options):
    """Both passes, within the bound for the dtype. `options` go to `torch.autograd.grad`."""
    tensors = case.tensors(dtype, device)
    wide = {
        n: t.detach().cpu().double().requires_grad_(t.requires_grad) for n, t in tensors.items()
    }
    results, true_results = (call or case.call)(tensors), case.oracle(wide, dtype)
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(y.shape, generator=generator).to(dtype) for y in results]
    found = with_gradients(results, tensors, [dy.to(device) for dy in upstream], **options)
    true = with_gradients(
        true_results, wide, [dy.double() for dy in upstream], materialize_grads=True
    )
    # A gradient that is a sum can cancel, as an offset's does. It is then as good as its terms.
    largest = max(float(t.detach().abs().max()) for t in true[len(results) :])
    bound = 1e-12 if dtype == torch.float64 else 1e-5
    rounding = torch.finfo(dtype).eps / 2 if dtype.itemsize == 2 else 0
    for index, (own, expected) in enumerate(zip(found, true, strict=True)):
        size = float(expected.detach().abs().max()) if index < len(results) else largest
        torch.testing.assert_close(
            own.cpu().double(),
            expected,
            rtol=rounding,
            atol=bound * size,
            msg=lambda text, index=index: f"result {index} of {case!r}: {text}",
        )


def _positive(tree):
    return "add", ("abs", tree), 0.5


def _bounded(tree):
    return "tanh", tree


_UNARY = [
    *(
        lambda a, name=name: (name, a)
        for name in (
            *("neg", "abs", "sin", "cos", "tanh", "sigmoid", "erf", "normal_cdf"),
            *("silu", "relu", "gelu", "gelu_tanh", "mish", "relu6", "hardswish"),
        )
    ),
    *(lambda a, name=name: (name, _positive(a)) for name in ("sqrt", "rsqrt", "log")),
    *(lambda a, name=name: (name, _bounded(a)) for name in ("exp", "exp2")),
    lambda a: ("at_least", a, -0.3),
    lambda a: ("at_most", a, 0.3),
    lambda a: ("mul", a, ("detach", a)),
]
_BINARY = [
    *(lambda a, b, name=name: (name, a, b) for name in ("add", "mul") * 4),
    *(lambda a, b, name=name: (name, a, b) for name in ("sub", "maximum", "minimum")),
    lambda a, b: ("sub", b, a),
    lambda a, b: ("div", a, _positive(b)),
    lambda a, b: ("pow", _positive(a), _bounded(b)),
    lambda a, b: ("where", ("lt", a, b), a, ("mul", a, b)),
]


def drawn(seed, shapes=((2, 6, 37), (3, 38, 5), (1, 4, 7), (3, 70, 67))):
    """The kind and the layout go round with the seed, so that a few seeds cover them all."""
    choose = random.Random(seed)
    kind, own_roles, numbers = KINDS[seed % len(KINDS)], [], []

    def operand():
        pick = choose.random()
        if pick < 0.15:
            numbers.append(choose.uniform(0.5, 2))
            return f"n{len(numbers) - 1}"
        if pick < 0.25:
            return "x"
        if pick < 0.35 and own_roles:
            return f"t{choose.randrange(len(own_roles))}"
        own_roles.append(choose.choice([CHANNELS, CHANNELS, SAMPLE_CHANNELS, POSITIONS, ELEMENTS]))
        return f"t{len(own_roles) - 1}"

    def steps(tree, count):
        for _ in range(count):
            if choose.random() < 0.35:
                tree = choose.choice(_UNARY)(tree)
            else:
                tree = choose.choice(_BINARY)(tree, operand())
        return tree

    has_norm = kind not in ("map", "sum")
    before = steps("x", choose.choice([0, 0, 1, 2])) if has_norm else "x"
    after = steps("normalized" if has_norm else "x", choose.randint(1, 4))
    if before != "x" and choose.random() < 0.2:
        after = "add", after, before
    names = ["x", *(f"t{index}" for index in range(len(own_roles)))]
    return Case(
        kind,
        after,
        before,
        tuple(own_roles),
        tuple(numbers),
        shape=choose.choice(shapes),
        channels_last=seed // len(KINDS) % 2 == 1,
        stores=before != "x" and choose.random() < 0.4,
        frozen=tuple(name for name in names[:-1] if choose.random() < 0.2),
        keeps=choose.choice([CHANNELS, SAMPLE_CHANNELS, POSITIONS]),
    )


def _affine(tree, weight="t0", bias="t1"):
    return "add", ("mul", tree, weight), bias


_MODULATED = _affine("normalized")
_SINE = "sin", ("mul", _MODULATED, "t2")
_GELU = "gelu", "x"

# What real models put around their norms.
MODELS = {
    "snake": Case(
        "instance",
        ("add", _MODULATED, ("mul", ("mul", _SINE, _SINE), "t3")),
        roles=(SAMPLE_CHANNELS, SAMPLE_CHANNELS, CHANNELS, CHANNELS),
    ),
    "response sum": Case("sum", ("mul", _GELU, _GELU), keeps=SAMPLE_CHANNELS, channels_last=True),
    "response map": Case(
        "map", ("add", _affine(_GELU), _GELU), roles=(SAMPLE_CHANNELS, CHANNELS), channels_last=True
    ),
    "per pixel": Case(
        "group",
        ("silu", _affine(_affine("normalized"), "t2", "t3")),
        roles=(CHANNELS, CHANNELS, ELEMENTS, ELEMENTS),
    ),
    "audio codec": Case("group", ("elu", _affine("normalized"), 0.7), roles=(CHANNELS, CHANNELS)),
    "grouped gate": Case(
        "grouped_rms",
        ("mul", "normalized", "t1"),
        before=("mul", "x", ("silu", "t0")),
        roles=(ELEMENTS, CHANNELS),
        channels_last=True,
    ),
    "layer scale": Case(
        "layer",
        _affine("normalized"),
        before=("add", "x", ("mul", "t2", "t3")),
        roles=(CHANNELS, CHANNELS, ELEMENTS, CHANNELS),
        stores=True,
        channels_last=True,
    ),
    "dynamic tanh": Case(
        "map", _affine(("tanh", ("mul", "x", "t2"))), roles=(CHANNELS,) * 3, channels_last=True
    ),
    "masked shortcut": Case(
        "batch",
        ("relu", ("add", ("mul", _affine("normalized"), "t2"), "t3")),
        roles=(CHANNELS, CHANNELS, POSITIONS, ELEMENTS),
    ),
}
