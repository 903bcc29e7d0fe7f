"""Runs a model with convolutions through the back end, and compares it with float64 and eager."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from graphs import compiled
from torch import nn
from torch.utils.checkpoint import checkpoint

from normkit._core.convolution import LayerKind
from normkit._cpu import target
from normkit.torch._graph.convolve import binding, rule

FORWARD, FILTERS = "convolution.forward", "convolution.filters"
WEIGHT_GRADIENT = "convolution.weight_gradient"
COEFFICIENTS, CORRECTIONS = "convolution.coefficients", "convolution.corrections"
CHANNELS = 16
"""Tests share this count, and so their kernels."""
BOUND = 5e-6
"""One layer's error is within this share of its largest result."""

needs_wide_vectors = pytest.mark.skipif(
    target.VECTOR_BITS < 256, reason="the default rule takes no layer on this processor"
)


class Block(nn.Module):
    """Computes `function(self, *inputs)`, where the parts are attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def convolution(rank=2, length=3, padding=1, channels=CHANNELS, **keywords):
    return getattr(nn, f"Conv{rank}d")(channels, CHANNELS, length, padding=padding, **keywords)


def randomized(norm):
    """A new norm's weights and statistics would hide a mistake."""
    for tensor in filter(torch.is_floating_point, norm.state_dict().values()):
        tensor.uniform_(0.5, 1.5)
    return norm


def block(function, rank=2, **parts):
    """Returns a model with the convolutions `a` and `b`, a group norm and a batch norm."""
    usual = {
        "a": convolution(rank),
        "b": convolution(rank),
        "norm": randomized(nn.GroupNorm(4, CHANNELS)),
        "frozen": randomized(getattr(nn, f"BatchNorm{rank}d")(CHANNELS)).eval(),
    }
    return Block(function, **usual | parts)


def linked(m, x):
    """The first layer measures its result for the norm in the second."""
    return m.b(F.silu(m.norm(m.a(x))))


def program(source):
    """Returns a model whose statements are these. `t` is a tensor that the graph has made."""
    names = {"torch": torch, "F": F, "checkpoint": checkpoint, "__name__": __name__}
    exec(f"def function(m, x, z): t = x.flip(2); {source}", names)
    weights = {
        "point": convolution(length=1).weight,
        "depth": convolution(groups=CHANNELS).weight,
        "up": convolution(length=2).weight,
    }
    return block(names["function"], wide=convolution(channels=2 * CHANNELS), **weights)


def count_of_layers(source):
    return sum(map(source.count, ["m.a(", "m.b(", "m.wide(", "conv2d(", "transpose2d(", "linear("]))


def sample(*sizes, samples=2, channels=CHANNELS, channels_last=False):
    x = torch.randn(samples, channels, *(sizes or (9, 11)))
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def kernels(launches):
    return [program.run.kernel.name for program in launches]


def copy_of(x, dtype=None):
    """Keeps the strides even of a slice or an expanded tensor."""
    if not isinstance(x, torch.Tensor):
        return x
    whole = x.as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)
    whole = whole.to(dtype if x.is_floating_point() else None, copy=True)
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())


def observed(model, inputs, dtype=None, run=None):
    """Returns the results, the inputs and the buffers after a call on copies of the inputs."""
    inputs = [copy_of(x, dtype) for x in inputs]
    with torch.no_grad():
        found = (model if run is None else run)(*inputs)
    results = found if isinstance(found, tuple) else (found,)
    return [each for each in (*results, *inputs, *model.buffers()) if torch.is_tensor(each)]


def assert_within(found, true, bound=BOUND):
    assert found.shape == true.shape
    if true.numel():
        assert (found - true).abs().max() <= bound * true.abs().max()


def owners(tensors):
    """Returns the first tensor that shares memory with each."""
    addresses = [each.untyped_storage().data_ptr() for each in tensors]
    return list(map(addresses.index, addresses))


def check(model, *inputs, launches, layers=1, run=None, **options):
    """Checks values, strides and aliases, and that the kernel has run so many layers."""
    true = observed(copy.deepcopy(model).double(), inputs, torch.float64)
    eager = observed(copy.deepcopy(model), inputs)
    if run is None:
        run = compiled(model, **{"convolutions": "fused"} | options)
    launches.clear()
    found = observed(model, inputs, run=run)
    assert kernels(launches).count(FORWARD) == layers
    assert [(t.dtype, t.stride()) for t in found] == [(t.dtype, t.stride()) for t in eager]
    assert owners(found) == owners(eager)
    for ours, exact in zip(found, true, strict=True):
        assert_within(ours, exact, BOUND * max(layers, 1))
    return found[0]


# Layers that train.


def products(launches):
    """Counts the forward kernel, which also gives an input's gradient, and the weight's kernel."""
    return kernels(launches).count(FORWARD), kernels(launches).count(WEIGHT_GRADIENT)


def upstream(results):
    """Returns the same gradients for the results in any dtype and layout."""
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(y.shape, generator=generator).to(y.dtype) for y in results]


def first_derivatives(results, leaves):
    return torch.autograd.grad(results, leaves, upstream(results), allow_unused=True)


def leaves_of(model, inputs):
    named = [*zip("xz", inputs, strict=False), *model.named_parameters()]
    return {f"gradient of {n}": t for n, t in named if torch.is_tensor(t) and t.requires_grad}


def trained(model, inputs, dtype=None, run=None, derive=first_derivatives):
    """Returns the results, the gradients and the buffers by name, for copies of the inputs."""
    given = [
        copy_of(x.detach(), dtype).requires_grad_(x.requires_grad) if torch.is_tensor(x) else x
        for x in inputs
    ]
    found = (model if run is None else run)(*given)
    results = found if isinstance(found, tuple) else (found,)
    leaves = leaves_of(model, given)
    gradients = derive([y for y in results if y.requires_grad], list(leaves.values()))
    return (
        {f"result {place}": y.detach() for place, y in enumerate(results)}
        | dict(zip(leaves, gradients, strict=True))
        | dict(model.named_buffers())
    )


def form(tensor):
    """The stride of an axis of length 1 addresses nothing."""
    if tensor is None:
        return None
    return tensor.dtype, [s for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1]


def check_training(
    model, *inputs, launches, layers=1, ran=None, run=None, derive=first_derivatives, **options
):
    """Checks results, gradients and buffers. `ran` is what `products` must count.

    Without it, the kernel must have run all three products of every layer. A gradient has eager's
    strides, or else those that it would have as `grad`.
    """
    true = trained(copy.deepcopy(model).double(), inputs, torch.float64, derive=derive)
    eager = trained(copy.deepcopy(model), inputs, derive=derive)
    if run is None:
        run = compiled(model, **{"convolutions": "fused"} | options)
    launches.clear()
    found = trained(model, inputs, run=run, derive=derive)
    assert products(launches) == ((2 * layers, layers) if ran is None else ran)
    assert found.keys() == true.keys()
    leaves = leaves_of(model, inputs)
    for name, exact in true.items():
        try:
            allowed = [form(eager[name])]
            if exact is not None and name in leaves:
                allowed.append(form(torch.empty_like(leaves[name])))
            assert form(found[name]) in allowed
            if exact is not None:
                assert_within(found[name], exact, BOUND * layers)
        except AssertionError as error:
            error.add_note(name)
            raise
    return found


def variable(*sizes, **keywords):
    return sample(*sizes, **keywords).requires_grad_()


def batch_normed(**keywords):
    """The first layer has no bias, whose gradient would be nothing but rounding."""
    norm = randomized(nn.BatchNorm2d(CHANNELS, **keywords))
    return block(linked, a=convolution(bias=False), norm=norm)


def choose_products(monkeypatch, forward=True, input_gradient=True, weight_gradient=True):
    """Makes the rule take every layer that trains, and give these products to the kernel."""
    choose = rule.choose
    flags = {"forward": forward, "input_gradient": input_gradient}
    flags |= {"weight_gradient": weight_gradient}

    def chosen(plan, device, insists):
        possible = choose(plan, device, True)
        if plan.forward.kind is LayerKind.LINEAR:  # Such a layer has no products of PyTorch's.
            return possible
        return possible._replace(**{name: False for name, flag in flags.items() if not flag})

    monkeypatch.setattr(rule, "choose", chosen)
    # Layers that are alike share what has been bound, and so an earlier test's choice.
    monkeypatch.setattr(binding, "_binders", weakref.WeakValueDictionary())
