"""Layers in the convolution's kernel follow their weights, and the caller's modes and threads."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from convolved import (
    FILTERS,
    FORWARD,
    block,
    check,
    convolution,
    kernels,
    linked,
    products,
    program,
    sample,
)
from graphs import compiled, fused
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from normkit._ops.convolution_call import ConvolutionCall

slow = pytest.mark.slow


# Weights that change.

UPDATES = {
    "in place": lambda model: model.a.weight.mul_(2),
    "through data": lambda model: model.a.weight.data.neg_(),
    "replaced": lambda model: setattr(model.a, "weight", convolution().weight),
    "loaded": lambda model: model.a.load_state_dict(convolution().state_dict()),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("freeze", [False, True])
def test_a_changed_weight_is_seen(update, freeze, launches):
    model, x = block(linked), sample()
    run = compiled(model, convolutions="fused", freeze=freeze)
    for transforms in 2, 0 if freeze else 2:
        check(model, x, launches=launches, layers=2, run=run)
        assert kernels(launches).count(FILTERS) == transforms
    with torch.no_grad():
        UPDATES[update](model)
    check(model, x, launches=launches, layers=2, run=run)
    assert kernels(launches).count(FILTERS) == (1 if freeze else 2)


def test_frozen_layers_see_a_changed_gain_bias_or_statistic(launches, findings):
    model, x = program("return (m.frozen(m.a(x)) + z).relu()"), sample()
    weight_norm(model.a)
    run = compiled(model, convolutions="fused", freeze=True)
    for tensor in model.a.parametrizations.weight.original0, model.a.bias, model.frozen.running_var:
        check(model, x, x, launches=launches, run=run)
        with torch.no_grad():
            tensor.mul_(2)
    check(model, x, x, launches=launches, run=run)
    assert kernels(launches) == [FORWARD]
    assert fused(findings) == ["frozen weight_norm + conv2d + batch_norm + add + relu"]


def test_a_module_that_is_called_twice_keeps_its_weights_once(launches):
    model = program("return m.a(m.a(x))")
    check(model, sample(), sample(), launches=launches, layers=2, freeze=True)
    assert kernels(launches) == [FILTERS, FORWARD, FORWARD]


def test_a_weight_that_the_graph_changes_is_transformed_again(launches):
    model = program("y = m.a(x); m.a.weight.data.neg_(); return m.a(y)")
    run = compiled(model, convolutions="fused", freeze=True)
    for _ in range(3):
        check(model, sample(), sample(), launches=launches, layers=2, run=run)


@pytest.mark.parametrize(
    "weight",
    [
        "m.a.weight.transpose(2, 3)",
        "m.a.weight * z.mean()",
        "m.a.weight * x.size(2)",
        "m.a.weight * (m.b.weight > 0)",
        "torch.cat([m.a.weight, m.b.weight])",
        "m.start.expand(16, 16, 3, 3)",
    ],
)
@pytest.mark.parametrize("freeze", [True, pytest.param(False, marks=slow)])
def test_a_filter_may_be_computed_from_parameters_and_inputs(weight, freeze, launches):
    model = program(f"return F.conv2d(x, {weight})")
    model.start = nn.Parameter(torch.randn(3, 3))
    run = compiled(model, dynamic=True, convolutions="fused", freeze=freeze)
    for height in 9, 7:
        check(model, sample(height, 11), sample() + 1, launches=launches, run=run)


def test_two_models_of_one_class_share_a_graph_but_no_weights(launches):
    models, x = [block(linked), block(linked)], sample()
    for model in models * 2:
        check(model, x, launches=launches, layers=2, freeze=True)
    assert FILTERS not in kernels(launches)


def test_a_layer_may_read_a_parameter(launches):
    model = block(lambda m, x: linked(m, m.start) + x, start=nn.Parameter(sample()))
    run = compiled(model, convolutions="fused", freeze=True)
    for _ in range(2):
        check(model, sample(), launches=launches, layers=2, run=run)


def test_kept_weights_are_freed_with_the_model(monkeypatch):
    kept, transform = [], ConvolutionCall._transformed

    def watched(*given):
        kept.append(weakref.ref(filters := transform(*given)))
        return filters

    monkeypatch.setattr(ConvolutionCall, "_transformed", watched)
    model = block(linked)
    with torch.no_grad():
        compiled(model, convolutions="fused", freeze=True)(sample())
    assert [each() is not None for each in kept] == [True, True]
    del model
    gc.collect()
    assert [each() for each in kept] == [None, None]


# Modes and threads.


@pytest.mark.parametrize("freeze", [False, True])
def test_inference_mode_and_no_grad_may_take_turns(freeze, launches):
    model, x = block(linked), sample()
    run = compiled(model, convolutions="fused", freeze=freeze)
    with torch.inference_mode():
        assert check(model, x, launches=launches, layers=2, run=run).is_inference()
    assert not check(model, x, launches=launches, layers=2, run=run).is_inference()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_fixed_layer_may_feed_a_checkpoint_that_is_trained(reentrant, recompute, launches):
    def function(m, x):
        h = m.a(x) * m.frozen.weight[:, None, None]
        return checkpoint(lambda t: m.b(F.silu(m.norm(t))), h, use_reentrant=reentrant)

    model, x, gradients = block(function), sample(), []
    model.a.requires_grad_(False)
    for run in compiled(model, convolutions="fused", recompute=recompute), model:
        model.zero_grad()
        run(x).square().mean().backward()
        gradients.append([each.grad for each in model.parameters()])
    assert_close(*gradients)
    # The fixed layer runs once. The other runs twice, and then for its input's gradient.
    assert products(launches) == (1 + 3, 1)


def test_a_dispatch_mode_sees_the_convolutions(launches):
    model, x, counts = block(linked), sample(), []
    run = compiled(model, convolutions="fused")
    check(model, x, launches=launches, layers=2, run=run)
    for way in run, model:
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            assert_close(way(x), model(x))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_a_function_mode_changes_the_convolutions_once(launches):
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            found = function(*args, **(kwargs or {}))
            return found + found if function is torch.conv2d else found

    model, x = block(linked), sample()
    with Doubling():
        check(model, x, launches=launches, layers=2)


def test_a_default_device_and_dtype_change_nothing(launches):
    model, x = block(linked), sample()
    run = compiled(model, convolutions="fused")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            check(model, x, launches=launches, layers=2, run=run)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_dual_input_keeps_its_tangent():
    model, x, tangent = block(linked).requires_grad_(False), sample(), sample()
    run = compiled(model, convolutions="fused")
    run(x)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, tangent)
        ours, eager = (torch.autograd.forward_ad.unpack_dual(way(dual)) for way in (run, model))
    assert_close(ours, eager)


@pytest.mark.parametrize("freeze", [False, True])
def test_threads_may_call_at_once(freeze, launches):
    model = block(linked).requires_grad_(False)
    run = compiled(model, convolutions="fused", freeze=freeze)
    inputs = [sample(40, 37) * scale for scale in range(1, 5)]
    alone = [run(x) for x in inputs]
    launches.clear()
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, inputs * 10))
    assert kernels(launches).count(FORWARD) == 80
    assert all(map(torch.equal, together, alone * 10))


def test_the_thread_count_changes_no_bit(request, launches):
    model, x = block(linked), sample(40, 37)
    alone = check(model, x, launches=launches, layers=2)
    request.getfixturevalue("two_torch_threads")
    assert torch.equal(check(model, x, launches=launches, layers=2), alone)
