"""normkit works without any one of PyTorch's private names, and leaves the frameworks alone."""

import contextlib
import importlib
import sys
from unittest import mock

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close


@contextlib.contextmanager
def without(module, path):
    """While normkit looks it up. PyTorch itself needs it back afterwards."""
    *parents, name = path.split(".")
    owner = importlib.import_module(module)
    for parent in parents:
        owner = getattr(owner, parent)
    lookup = getattr

    def hiding(target, attribute, *default):
        is_hidden = target is owner and attribute == name and default
        return default[0] if is_hidden else lookup(target, attribute, *default)

    with mock.patch("builtins.getattr", hiding):
        yield


def exercise(nk):
    from normkit._cpu.program import Program

    torch.manual_seed(0)
    stock = nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 1)),
        nn.GroupNorm(2, 4),
        nn.SiLU(),
        nn.Conv1d(4, 2, 1),
    )
    x = torch.randn(2, 3, 5, requires_grad=True)

    def step():
        return torch.autograd.grad(stock(x).square().sum(), [x, *stock.parameters()])

    true = step()
    nk.patch(stock)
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
    assert not ours(torch._efficientzerotensor(x.shape)).any()


def check_without(module, path):
    assert "normkit.torch" not in sys.modules
    with without(module, path):
        import normkit.torch as nk
    exercise(nk)


def test_each_private_name_may_be_missing(python):
    from normkit.torch import _private

    names = sorted(name for name in set(_private.NAMES) if "inductor" not in name[0])
    printed = python(f"""
        import multiprocessing, numba, torch._dynamo, test_private_names as tests
        forking = multiprocessing.get_context("fork")
        for name in {names}:
            child = forking.Process(target=tests.check_without, args=name)
            child.start()
            child.join()
            print(name, child.exitcode)
    """)
    assert printed.splitlines() == [f"{name} 0" for name in names]


def test_inductors_entry_point_may_be_missing(monkeypatch, launches):
    from normkit.torch import _private

    monkeypatch.setattr(_private, "_find", lambda module, path: None)
    compiled = torch.compile(nn.GroupNorm(1, 2), backend="normkit", options={"then": "inductor"})
    assert_close(compiled(torch.eye(2)), torch.group_norm(torch.eye(2), 1))
    assert len(launches) == 1


def test_a_build_without_torch_distributed(python):
    python("""
        import sys, torch
        torch.distributed.is_available = lambda: False
        for name in "nn", "nn.functional", "tensor":
            sys.modules[f"torch.distributed.{name}"] = None
        for name in "ProcessGroup", "group", "all_reduce", "all_gather", "is_initialized":
            delattr(torch.distributed, name)
        import normkit.torch as nk
        assert nk.SyncBatchNorm(2)(torch.eye(2)).sum() == 0
    """)


def test_importing_normkit_changes_nothing_in_paddle(python):
    python("""
        import sys, paddle, paddle.nn.functional
        def state():
            modules = [m for name, m in list(sys.modules.items()) if name.startswith("paddle")]
            classes = [c for m in modules for c in vars(m).values() if isinstance(c, type)]
            return {(id(o), k): v for o in modules + classes for k, v in vars(o).items()}
        before = state()
        import normkit.paddle
        after = state()
        assert not [key for key, value in before.items() if after[key] is not value]
    """)
