"""Runs a program that is given as source text, and records all that its caller can observe."""

import contextlib
import functools
import math
import re
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint


class Line(NamedTuple):
    code: str
    name: str | None = None  # of the value that it assigns
    follows: str | None = None  # the value that stands in for it, if the line is taken out


@dataclass(frozen=True)
class Arguments:
    """Of one call."""

    shape: tuple[int, ...]
    x_order: tuple[int, ...]
    z_order: tuple[int, ...]
    trained: tuple[str, ...]
    is_grad_enabled: bool = True
    overlap: tuple[str, str] | None = None  # the first is a view of the second, as ("z", "x")
    dim: int = 1
    factor: float = 1.5


@dataclass(frozen=True)
class Program:
    calls: tuple[Arguments, ...]
    dtype: torch.dtype
    autocasts: bool = False
    recomputes: bool = False
    freezes: bool = False
    lines: tuple[Line, ...] = ()
    returned: tuple[str, ...] = ("x",)

    @functools.cached_property
    def source(self):
        body = [line.code for line in self.lines] + [f"return {', '.join(self.returned)},"]
        return "\n    ".join(["def program(x, z, p, dim, factor):", *body])

    def function(self):
        names = {"torch": torch, "F": F, "checkpoint": checkpoint, "__name__": __name__}
        names |= {"convolve": _convolve, "group_norm": _group_norm, "add_hook": _add_hook}
        exec(self.source, names)
        return names["program"]

    def without(self, line):
        def rename(text):
            return re.sub(rf"\b{line.name}\b", line.follows, text) if line.name else text

        rest = [other for other in self.lines if other is not line]
        return replace(
            self,
            lines=tuple(
                Line(rename(k.code), k.name, k.follows and rename(k.follows)) for k in rest
            ),
            returned=tuple(dict.fromkeys(map(rename, self.returned))),
        )

    def without_checkpoints(self):
        def direct(code):
            return code.replace("checkpoint(", "(lambda region, t, use_reentrant: region(t))(")

        return replace(self, lines=tuple(k._replace(code=direct(k.code)) for k in self.lines))

    def __str__(self):
        settings = f"{self.dtype}, autocast {self.autocasts}, recompute {self.recomputes}"
        settings += f", freeze {self.freezes}"
        return "\n".join([self.source, settings, *map(str, self.calls)])


def _group_norm(x, weight, bias):
    """PyTorch's backward pass crashes on a channels-last input that needs no gradient."""
    return F.group_norm(x if x.requires_grad else x.contiguous(), 2, weight, bias)


def _convolve(x, filters, *arguments, **keywords):
    if x.ndim == 3:
        return F.conv1d(x, filters[..., 0], *arguments, **keywords)
    return F.conv2d(x, filters, *arguments, **keywords)


def _halve(gradient):
    return gradient * 0.5


def _add_hook(tensor, hook=_halve):
    if not torch.compiler.is_compiling():
        # PyTorch crashes on a view whose base has changed, unless its node is refreshed first.
        _ = tensor.grad_fn
    tensor.register_hook(hook)


def _parameter_shapes(shape):
    samples, channels, width = shape[0], shape[1], shape[-1]
    ones = (1,) * (len(shape) - 2)
    return {
        "w": (width,),
        "b": (width,),
        "cw": (channels,),
        "cb": (channels,),
        "channel": (1, channels, *ones),
        "spread": (1, channels, *ones),
        "sample": (samples, channels, *ones),
        "position": (samples, 1, *shape[2:]),
        "scalar": (),
        "filters": (channels, channels, 3, 3),
        "matrix": (width, width),
    }


def parameter_names():
    return list(_parameter_shapes((1, 1)))


@functools.lru_cache(8)
def _tensors(arguments, dtype, noise):
    """Seeded, with each value changed by about `noise` of itself."""
    generator, shape = torch.Generator().manual_seed(0), arguments.shape

    def normal(*shape):
        values, change = torch.randn(2, *shape, generator=generator, dtype=torch.float64)
        return (values * (1 + noise * change)).to(dtype)

    leaves = {name: normal(*sizes) for name, sizes in _parameter_shapes(shape).items()}
    leaves |= {"mean": normal(shape[1]), "var": normal(shape[1]).abs() + 0.5}
    leaves["filters"] /= 4
    leaves["spread"] = leaves["spread"].abs() + 0.5
    leaves["zero_spread"] = leaves["spread"].index_fill(1, torch.tensor(1), 0)
    leaves |= {"mask": normal(*shape) > 0, "rows": torch.tensor([0, 2]), "count": torch.tensor(0)}
    for name, order in ("x", arguments.x_order), ("z", arguments.z_order):
        leaves[name] = torch.empty_permuted(shape, order, dtype=dtype).copy_(normal(*shape))
    return leaves


class Observed(NamedTuple):
    facts: dict[str, object]  # which must be equal
    values: dict[str, torch.Tensor]
    gradients: dict[str, torch.Tensor]


def _describe(tensor):
    """The stride of an axis of length 1 addresses nothing."""
    strides = [s if n > 1 else None for n, s in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.dtype, tuple(tensor.shape), strides, tensor.requires_grad


def _backward(results):
    """Returns what a hook on each result sees."""
    seen, generator, losses = {}, torch.Generator().manual_seed(1), []
    for name, y in results.items():
        if y.requires_grad:
            _add_hook(y, lambda dy, name=name: seen.update({f"hook on {name}": dy.clone()}))
            losses.append((y * torch.randn(y.shape, generator=generator)).sum())
    if losses:
        sum(losses).backward()
    return seen


def _observe_call(function, program, arguments, noise):
    leaves = {
        name: tensor.clone().requires_grad_(name in arguments.trained)
        for name, tensor in _tensors(arguments, program.dtype, noise).items()
        if name in ("x", "z") or re.search(rf"\bp\.{name}\b", program.source)
    }
    if program.freezes:  # Only parameters and buffers are frozen.
        leaves |= {
            name: torch.nn.Parameter(tensor.detach(), tensor.requires_grad)
            for name, tensor in leaves.items()
            if name not in ("x", "z")
        }
    # Copies, since autograd lets nothing change a leaf.
    given = leaves | {"x": leaves["x"].clone(), "z": leaves["z"].clone()}
    if arguments.overlap and set(arguments.overlap) <= set(given):
        view, base = arguments.overlap
        # Dynamo adds an input's hook after the graph, which can meet the crash of `_add_hook`.
        if f"add_hook({view})" not in program.source:
            given[view] = given[base].as_strided(given[view].shape, given[view].stride())
    x, z = given.pop("x"), given.pop("z")
    p = SimpleNamespace(**given)
    torch.manual_seed(0)
    autocast = torch.autocast("cpu") if program.autocasts else contextlib.nullcontext()
    with torch.set_grad_enabled(arguments.is_grad_enabled), autocast:
        results = function(x, z, p, arguments.dim, arguments.factor)
        facts = {"modes": (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"))}
    facts["next random number"] = torch.rand(()).item()
    results = dict(zip(program.returned, results, strict=True))
    tensors = results | {"x": x, "z": z} | {f"p.{name}": t for name, t in vars(p).items()}
    owners, values = {}, {}
    for name, tensor in tensors.items():
        facts[name] = _describe(tensor)
        facts[f"memory of {name}"] = owners.setdefault(tensor.untyped_storage().data_ptr(), name)
        values[name] = tensor.detach().clone()
    gradients = _backward(results)
    gradients |= {f"gradient of {n}": t.grad for n, t in leaves.items() if t.grad is not None}
    facts["gradients"] = {name: (g.dtype, g.shape) for name, g in sorted(gradients.items())}
    # A checkpointed batch norm updates them again in the backward pass.
    values |= {f"p.{n} after backward": leaves[n] for n in ("mean", "var", "count") if n in leaves}
    return Observed(facts, values, gradients)


def observe(function, program, noise=0.0):
    return [_observe_call(function, program, call, noise) for call in program.calls]


class Precision(NamedTuple):
    """Both are relative to a tensor's largest value, or to 1 if that is less."""

    rounding: float
    tolerance: float


_DOUBLE, _SINGLE, _HALF = Precision(1e-15, 1e-9), Precision(2e-7, 2e-4), Precision(4e-3, 6e-2)
_ROUND_TRIPS = re.compile(r"\.to\((dtype=)?torch\.b?float16\)\.(to|type_as)\(")
# PyTorch's frozen batch norm keeps its statistics for backward, and misses such an update of them.
_STALE_STATISTICS = re.compile(r"p\.var, p\.cw, p\.cb\).*_norm\(\w+, p\.mean", re.DOTALL)
_KINKS = re.compile(r"relu|clamp|max|where\(\w+ >|abs|renorm|normalize\(\w+, 1")


def _precision(source, program):
    if program.autocasts or "float16" in source or ".half()" in source:
        return _HALF
    return _SINGLE if program.dtype == torch.float32 or ".float()" in source else _DOUBLE


def _precisions(program):
    """Of values and of gradients. A fused call rounds values as eager does, but not gradients."""
    of_gradients = _precision(program.source, program)
    of_values = _precision(_ROUND_TRIPS.sub("", program.source), program)
    return _DOUBLE if of_values is _DOUBLE else of_gradients, of_gradients


def _error(found, true):
    found, true = found.double(), true.double()
    is_finite = true.isfinite()
    if not torch.allclose(found[~is_finite], true[~is_finite], equal_nan=True):
        return math.inf
    distance = (found - true).where(is_finite, 0).abs().max()
    return (distance / true.where(is_finite, 0).abs().max().clamp(min=1)).item()


def differences(program, found, true, share=1.0):
    """Sentences on what differs by more than that share of the tolerance."""
    of_values, of_gradients = _precisions(program)
    # In 16 bits, rounding decides on which side of a kink some values fall.
    has_steady_gradients = of_values is not _HALF or not _KINKS.search(program.source)
    for call, (ours, eager) in enumerate(zip(found, true, strict=True), 1):
        for name, fact in eager.facts.items():
            if ours.facts[name] != fact:
                yield f"call {call}: {name} is {ours.facts[name]}, expected {fact}"
        if ours.facts != eager.facts:
            continue
        groups = [(ours.values, eager.values, of_values)]
        if has_steady_gradients:
            groups.append((ours.gradients, eager.gradients, of_gradients))
        for our_tensors, eager_tensors, precision in groups:
            for name, tensor in eager_tensors.items():
                error = _error(our_tensors[name], tensor)
                if not error <= share * precision.tolerance:
                    yield f"call {call}: {name} is off by {error:.2g}"


def is_well_conditioned(program):
    """Whether it runs eagerly, and rounding errors in its inputs stay well within the tolerance."""
    of_values, of_gradients = _precisions(program)
    if "float8" in program.source and of_gradients is _HALF:
        return False
    if program.calls[0].trained and _STALE_STATISTICS.search(program.source):
        return False
    function = program.function()
    try:
        true = observe(function, program)
        disturbed = observe(function, program, of_values.rounding)
    except (RuntimeError, ValueError, IndexError, TypeError, NameError, AssertionError):
        return False
    for call in true:
        has_nan = any(tensor.isnan().any() for tensor in call.values.values())
        if has_nan or not all(tensor.isfinite().all() for tensor in call.gradients.values()):
            return False
    return not any(differences(program, disturbed, true, share=0.25))
