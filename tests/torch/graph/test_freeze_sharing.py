"""All graphs share the constants that they compute alike from the same weights, and no others."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from graphs import compiled, fused
from torch import nn
from torch.testing import assert_close

from normkit.torch._kernels import frozen

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def entries(monkeypatch):
    """A weak reference to each entry that has been computed, and to its sample's memory.

    A graph's joined entry shares that memory, and so shows if it keeps old values.
    """
    seen, computed = [], frozen._computed

    def record(*arguments):
        entry = computed(*arguments)
        seen.append((weakref.ref(entry), weakref.ref(entry.sample.on_cpu._copies[0])))
        return entry

    monkeypatch.setattr(frozen, "_computed", record)
    return seen


def alive(entries):
    gc.collect()
    return [any(each() is not None for each in pair) for pair in entries]


def block():
    return nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.LeakyReLU(0.2)).eval()


def check(served, model, batches):
    for batch in batches:
        x = torch.randn(batch, 8, 16, 16)
        assert_close(served(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("convolutions", ["native", "fused"])
def test_graphs_share_one_copy_which_goes_with_the_weights(convolutions, entries, findings):
    model = block()
    served = compiled(model, freeze=True, convolutions=convolutions)
    check(served, model, [2, 3, 1])
    assert len(fused(findings)) == 3 and alive(entries) == [True]
    if convolutions == "fused":
        (filters,) = entries[0][0]().values
        assert len(filters) == 1
        del filters
    model[0].weight.neg_()
    check(served, model, [1])
    assert alive(entries) == [False, True]  # The other graphs have not run since.
    check(served, model, [2, 3])
    assert alive(entries) == [False, True]
    del model, served
    assert alive(entries) == [False, False]


def test_the_copy_goes_with_the_last_graph(entries):
    weight = torch.randn(4)
    graphs = [frozen.Frozen([frozen.Group(lambda w: (-w,), "negative", [0])]) for _ in range(2)]
    assert graphs[0](weight)[0] is graphs[1](weight)[0]
    for remains in True, False:
        del graphs[0]
        assert alive(entries) == [remains]


def test_threads_that_call_first_at_once_compute_one_copy(entries):
    weight, barrier = torch.randn(4), threading.Barrier(4)

    def slowly(weight):
        time.sleep(0.02)  # The other threads arrive meanwhile.
        return (-weight,)

    def first_call(_):
        graph = frozen.Frozen([frozen.Group(slowly, "negative", [0])])
        barrier.wait()
        return graph, graph(weight)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(first_call, range(4)))
    assert len(entries) == 1 and len({id(values[0]) for _, values in found}) == 1


def test_like_layers_in_one_storage_have_a_copy_each(entries):
    model = nn.Sequential(nn.Conv2d(8, 8, 3, bias=False), nn.Conv2d(8, 8, 3, bias=False))
    model[0].weight.data, model[1].weight.data = torch.randn(2, 8, 8, 3, 3) / 8
    check(compiled(model, freeze=True, convolutions="native"), model, [2, 2, 3, 1, 2])
    assert alive(entries) == [True, True]


def convolved(x, w, slope=0.1, **settings):
    return F.leaky_relu(F.conv2d(x, w, **settings), slope)


def under(mode):
    def function(x, w):
        with mode():
            return x.sum() * (w[0, 0] @ w[0, 1])

    return function


PAIRS = {
    "number": (lambda x, w: x[0, 0, 0, 0] * (w * 2), lambda x, w: x[0, 0, 0, 0] * (w * 3)),
    "sign of zero": (lambda x, w: x.sum() / (w * 0.0), lambda x, w: x.sum() / (w * -0.0)),
    "type of number": (
        lambda x, w: x.sum().int() * (w.int() + 1),
        lambda x, w: x.sum().int() * (w.int() + 1.0),
    ),
    "slice": (lambda x, w: x.sum() * w[:2].exp(), lambda x, w: x.sum() * w[2:].exp()),
    "wiring": (
        lambda x, w: x.sum() * ((y := w.exp()) - y.sin()),
        lambda x, w: x.sum() * (w - w.exp().sin()),
    ),
    "norm": (
        lambda x, w: x.sum() * F.group_norm(w, 2),
        lambda x, w: x.sum() * F.group_norm(w, 2, eps=0.5),
    ),
    "stride": (convolved, lambda x, w: convolved(x, w, stride=2)),
    "activation": (convolved, lambda x, w: convolved(x, w, 0.3)),
    "autocast": (under(torch.no_grad), under(lambda: torch.autocast("cpu", torch.bfloat16))),
}


@pytest.mark.parametrize("name", PAIRS)
def test_different_constants_of_one_weight_stay_apart(name, entries):
    x, weight = torch.randn(2, 4, 6, 6), nn.Parameter(torch.randn(4, 4, 3, 3))
    for function in PAIRS[name] * 2:
        served = compiled(function, dynamic=False, freeze=True, convolutions="native")
        assert_close(served(x, weight), function(x, weight), rtol=1e-4, atol=1e-4)
    assert alive(entries) == [True, True]
