"""Imports `normkit.torch` with some of PyTorch's private names hidden from it, and exercises it."""

import contextlib
import importlib
import sys
from inspect import getattr_static
from types import ModuleType
from unittest import mock

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close


class Hidden:
    """An attribute that normkit's code cannot read in any way. PyTorch itself still needs it."""

    def __init__(self, name, read):
        self.name = name
        self.read = read
        self.was_missed = False

    def __get__(self, instance, owner):
        if sys._getframe(1).f_globals["__name__"].startswith("normkit."):
            self.was_missed = True
            raise AttributeError(self.name)
        return self.read(instance, owner)

    def __set__(self, instance, value):  # With this, it comes before a module's own dictionary.
        vars(instance)[self.name] = value


def hide(module, path):
    """Hides one name from normkit for the rest of this process."""
    *parents, name = path.removesuffix(".apply").split(".")  # A built-in class cannot be changed.
    owner = importlib.import_module(module)
    for parent in parents:
        owner = getattr(owner, parent)
    if isinstance(owner, ModuleType):
        hidden = Hidden(name, lambda instance, _: module_attribute(instance, name))
        owner.__class__ = type("HidingModule", (type(owner),), {name: hidden})
    else:
        hidden = Hidden(name, getattr_static(owner, name).__get__)
        setattr(owner, name, hidden)
    return hidden


def module_attribute(module, name):
    if name not in vars(module):  # A build without CUDA lacks some.
        raise AttributeError(name)
    return vars(module)[name]


def exercise(nk):
    from normkit._cpu.program import Program

    torch.manual_seed(0)
    native = nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 1)),
        nn.GroupNorm(2, 4),
        nn.SiLU(),
        nn.Conv1d(4, 2, 1),
    )
    x = torch.randn(2, 3, 5, requires_grad=True)

    def step():
        return torch.autograd.grad(native(x).square().sum(), [x, *native.parameters()])

    true = step()
    nk.patch(native)
    with mock.patch.object(Program, "launch", autospec=True, side_effect=Program.launch) as kernels:
        for saving in contextlib.nullcontext, contextlib.nullcontext, nk.recompute:
            with saving():
                assert_close(step(), true, rtol=1e-4, atol=1e-4)
    assert kernels.call_count >= 6
    ours, theirs = (lambda x, f=f: f(x, 1) for f in (nk.functional.group_norm, torch.group_norm))
    assert_close(ours(x), theirs(x))
    assert_close(*(torch.func.grad(lambda x, f=f: f(x).sin().sum())(x) for f in (ours, theirs)))
    assert_close(*(torch.vmap(f)(x[None]) for f in (ours, theirs)))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.detach().sin())
        assert_close(*(forward_ad.unpack_dual(f(dual)).tangent for f in (ours, theirs)))
    for norm in nn.BatchNorm1d(3), nn.InstanceNorm1d(3), nn.InstanceNorm2d(2):
        assert_close(norm(x), nk.patch(norm)(x))
    assert not ours(torch._efficientzerotensor(x.shape)).any()


def check_without(*names):
    assert "normkit.torch" not in sys.modules
    hidden = [hide(module, path) for module, path in names]
    import normkit.torch as nk

    exercise(nk)
    assert all(each.was_missed for each in hidden)
