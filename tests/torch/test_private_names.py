"""normkit works without any one of PyTorch's private names."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close


def private_names():
    from normkit.torch import _private

    # Inductor's name is looked up only when it is needed, as it may have been in an earlier test.
    return sorted(name for name in set(_private.NAMES) if "Inductor" not in name[1])


def test_all_private_names_may_be_missing(python):
    python(f"import private_names; private_names.check_without(*{private_names()})")


@pytest.mark.slow
def test_each_private_name_may_be_missing(python):
    names = private_names()
    printed = python(f"""
        import multiprocessing, numba, torch._dynamo, private_names
        forking = multiprocessing.get_context("fork")
        for name in {names}:
            child = forking.Process(target=private_names.check_without, args=[name])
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
