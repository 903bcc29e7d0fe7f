"""How batch norm and instance norm update and read their running statistics."""

import breadth
import numpy as np
import pytest
import running_cases
import torch
from cases import assert_accurate
from torch import nn
from torch.testing import assert_close

import normkit.numpy as nk
import normkit.torch
from normkit._core import dispatch
from normkit.torch._kernels import routes

tracking = pytest.mark.parametrize("case", running_cases.CASES, ids=str)


@tracking
def test_running_statistics_in_numpy(case):
    running = running_cases.start(case)
    case.call(getattr(nk, case.operator), case.arrays()[0], momentum=0.3, **running)
    assert_accurate(running.values(), running_cases.expected(case))


@pytest.mark.parametrize(
    "case", breadth.slow_except(running_cases.CASES[::4], running_cases.CASES), ids=str
)
@pytest.mark.parametrize("way", ["kernel", "compiled", "framework"])
def test_running_statistics_in_pytorch(case, way, launches, monkeypatch):
    monkeypatch.setattr(routes, "BACKEND", way)
    dispatch.clear()
    torch.compiler.reset()
    compile = torch.compile(fullgraph=True, backend="aot_eager", disable=way != "compiled")
    running_cases.check_with_torch(case, wrap=compile)
    assert len(launches) == (way != "framework")


def test_a_refused_call_leaves_running_statistics_untouched():
    norm = normkit.torch.BatchNorm1d(3)
    for bad, message in (torch.ones(1, 3), "more than 1 value"), (torch.ones(2, 4), "mean has"):
        with pytest.raises(ValueError, match=message):
            norm(bad)
    assert_close(norm.state_dict(), nn.BatchNorm1d(3).state_dict())
    x, mean = np.ones((2, 3), "f"), np.zeros(3, "f")
    with pytest.raises(ValueError, match="running_var is read-only"):
        nk.batch_norm(x, training=True, running_mean=mean, running_var=np.broadcast_to(mean[0], 3))
    with pytest.raises(ValueError, match="running_var is None, expected an array beside"):
        nk.batch_norm(x, training=True, running_mean=mean)
    with pytest.raises(ValueError, match="running_mean is None, expected an array in evaluation"):
        nk.instance_norm(x, training=False)
    assert not mean.any()


@pytest.mark.parametrize("create_graph", [False, True])
def test_evaluation_gradients_ignore_a_later_training_step(create_graph):
    norm, x = normkit.torch.BatchNorm1d(3, eps=0), torch.randn(4, 3, requires_grad=True)
    y = norm.eval()(x)
    norm.train()(10 * x)
    assert_close(torch.autograd.grad(y.sum(), x, create_graph=create_graph)[0], torch.ones(4, 3))
