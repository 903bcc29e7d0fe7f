"""A layer that trains behaves in autograd as the steps that it stands for do."""

import contextlib
import copy
import functools
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from breadth import slow
from convolved import (
    BOUND,
    FORWARD,
    assert_within,
    batch_normed,
    block,
    check_training,
    choose_products,
    first_derivatives,
    kernels,
    linked,
    products,
    program,
    sample,
    upstream,
    variable,
)
from graphs import compiled
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import normkit.torch as nk
from normkit.torch._kernels.recompute import _warn_once

CHANGED = "modified by an inplace operation"
both_norms = pytest.mark.parametrize(
    "build", [batch_normed, slow(lambda: block(linked))], ids=["batch", "group"]
)


def fused_run(model, **options):
    return compiled(model, convolutions="fused", **options)


def within(context, run):
    def wrapped(*inputs):
        with context():
            return run(*inputs)

    return wrapped


# What is kept.


@pytest.mark.parametrize("in_kernel", [True, False])
def test_only_the_norms_input_is_kept(in_kernel, monkeypatch):
    choose_products(monkeypatch, in_kernel, in_kernel, in_kernel)
    model, x, saved = block(linked), variable(), []
    run = fused_run(model)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = run(x)
    assert y.grad_fn.name() == "normkit::convolutionBackward"
    assert_close([each for each in saved if each.shape == x.shape], [x, model.a(x)])


def test_the_backward_pass_frees_what_was_kept(launches):
    def pack(tensor):
        kept.append(weakref.ref(packed := tensor.detach()))
        return packed

    run, kept = fused_run(block(linked)), []
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        y = run(variable())
    assert kept and all(each() is not None for each in kept)
    y.sum().backward()
    assert all(each() is None for each in kept)
    assert products(launches) == (4, 2)


@both_norms
def test_saved_tensors_may_be_copied(build, launches):
    def transposed(tensor):
        return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor.clone()

    def copies():
        return torch.autograd.graph.saved_tensors_hooks(transposed, lambda t: t)

    model = build()
    for context in torch.autograd.graph.save_on_cpu, copies:
        run = within(context, fused_run(model))
        check_training(model, variable(), launches=launches, layers=2, run=run)


@pytest.mark.parametrize("as_option", [False, True])
def test_recompute_has_nothing_to_add_and_does_not_warn(as_option, launches):
    _warn_once.cache_clear()
    model = block(linked)
    run = fused_run(model, recompute=True) if as_option else within(nk.recompute, fused_run(model))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*recompute")
        check_training(model, variable(), launches=launches, layers=2, run=run)


def test_recompute_rebuilds_a_source_that_another_norm_gave(launches):
    model, x = program("h = F.silu(m.norm(x)); return m.a(h) + m.b(h)"), variable()
    counts = []
    for context in contextlib.nullcontext, nk.recompute:
        run = within(context, fused_run(model))
        check_training(model, x, x, launches=launches, layers=2, run=run)
        counts.append(len(launches))
    assert counts[1] > counts[0]


# Which gradients are asked for.


@pytest.mark.parametrize(
    ("name", "ran"),
    [
        ("x", (4, 0)),
        ("a.weight", (3, 1)),
        ("a.bias", (3, 0)),
        ("norm.weight", (3, 0)),
        ("norm.bias", (3, 0)),
        ("b.weight", (2, 1)),
        ("b.bias", (2, 0)),
    ],
)
@pytest.mark.parametrize("way", ["frozen", "grad", slow("inputs")])
def test_only_the_products_that_are_needed_run(name, ran, way, launches):
    def derive(results, leaves):
        leaf = leaves[0 if way == "frozen" else names.index(name)]
        if way == "inputs":
            torch.autograd.backward(results, upstream(results), inputs=[leaf])
            return [each.grad for each in leaves]
        (gradient,) = first_derivatives(results, [leaf])
        return [gradient if each is leaf else None for each in leaves]

    model, x = block(linked), variable()
    named = {"x": x, **dict(model.named_parameters())}
    names = list(named)
    if way == "frozen":
        for other, leaf in named.items():
            leaf.requires_grad_(other == name)
    check_training(model, x, launches=launches, layers=2, ran=ran, derive=derive)


def test_freeze_keeps_a_fixed_layer_and_follows_one_that_trains(launches):
    model, x = block(linked), sample()
    model.a.requires_grad_(False)
    run = fused_run(model, freeze=True)
    for _ in range(2):
        check_training(model, x, launches=launches, layers=2, ran=(3, 1), run=run)
        model.b.weight.data.neg_()
    model.requires_grad_(False)
    for _ in range(2):
        check_training(model, variable(), launches=launches, layers=2, ran=(4, 0), run=run)
        model.b.weight.neg_()


def test_a_value_between_two_layers_has_its_gradient(launches):
    model, found = program("h = m.a(x); return m.b(F.silu(m.norm(h))), h"), []
    x = variable()
    for run, given in (fused_run(model), x), (copy.deepcopy(model).double(), x.double()):
        y, h = run(given, given)
        h.retain_grad()
        (asked,) = torch.autograd.grad(y, h, upstream([y]), retain_graph=True)
        h.register_hook(lambda dh: dh * 2)
        h.grad = None
        (dx,) = torch.autograd.grad(y, given, upstream([y]))
        found.append([asked, h.grad, dx])
    assert products(launches) == (5, 0)
    for ours, true in zip(*found, strict=True):
        assert_within(ours, true, 2 * BOUND)


def test_hooks_on_parameters_run_once_and_gradients_accumulate(launches):
    model, x, seen = block(linked), sample(), []
    run, true = fused_run(model), copy.deepcopy(model).double()
    for name, each in model.named_parameters():
        each.register_post_accumulate_grad_hook(lambda _, name=name: seen.append(name))
    for _ in range(2):
        run(x).sin().sum().backward()
        true(x.double()).sin().sum().backward()
    used = [name for name, each in true.named_parameters() if each.grad is not None]
    assert sorted(seen) == sorted(used * 2)
    for name in used:
        assert_within(model.get_parameter(name).grad, true.get_parameter(name).grad, 2 * BOUND)
    assert products(launches) == (6, 4)


class Stopped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, y: y.clone())
    backward = staticmethod(lambda ctx, dy: None)


def test_without_an_upstream_gradient_no_parameter_gets_one():
    """Zeros would let weight decay and momentum move the parameters."""
    model = block(lambda m, x: m.norm(linked(m, x)).cumsum(1))
    x = variable()
    for run in model, fused_run(model):
        Stopped.apply(run(x)).sum().backward()
        assert [each.grad for each in (x, *model.parameters()) if each.grad is not None] == []


def test_a_backward_pass_in_inference_mode_may_go_step_by_step():
    model, x = block(linked), variable()
    dy = torch.randn(x.shape)
    dy[0, 0, 0, 0] = torch.inf
    found = []
    for run in model, fused_run(model):
        y = run(x)
        with torch.inference_mode():
            found += torch.autograd.grad(y, x, dy.clone())
    assert not found[1][0].isfinite().any()
    assert_close(found[1][1], found[0][1])


def test_an_expanded_upstream_gradient_is_left_as_it_is(launches):
    def derive(results, leaves):
        return torch.autograd.grad(sum(map(torch.sum, results)), leaves, allow_unused=True)

    model = program("return m.b(F.silu(m.norm(m.a(x)))) + z * 2")
    check_training(model, variable(), variable(), launches=launches, layers=2, derive=derive)


# Several backward passes, and other kinds.


@both_norms
def test_a_retained_graph_gives_the_same_bits_again(build, launches):
    model, x = build(), variable(channels_last=True)
    run = fused_run(model)
    y, leaves = run(x), [x, *model.norm.parameters(), model.a.weight, model.b.weight]
    dy = sample(channels_last=True)
    first = torch.autograd.grad(y, leaves, dy, retain_graph=True)
    run(variable() * 3)  # Its statistics are not those of the first call.
    assert_close(torch.autograd.grad(y, leaves, dy), first, rtol=0, atol=0)
    assert products(launches) == (8, 4)
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(y, leaves, dy)


def penalty(results, leaves):
    loss = sum(y.sin().sum() for y in results)
    first = torch.autograd.grad(loss, leaves, create_graph=True, allow_unused=True)
    used = [each for each in first if each is not None]
    second = torch.autograd.grad(used, leaves, upstream(used), allow_unused=True)
    return [each if each is None else each.contiguous() for each in second]


@pytest.mark.parametrize(
    "build",
    [
        batch_normed,
        lambda: program("return m.a(F.silu(m.norm(x) * x.mean((2, 3), True))) + z"),
        slow(lambda: program("return m.a(F.pad(F.silu(t), (1, 0)))")),
        slow(lambda: program("return m.a(F.interpolate(F.silu(m.frozen(x)), scale_factor=2))")),
    ],
)
def test_second_derivatives(build, launches):
    model = build()
    layers = 2 if build is batch_normed else 1
    inputs = [variable() for _ in range(3 - layers)]
    # The first pass goes step by step, and the second one meets each layer again.
    check_training(model, *inputs, launches=launches, layers=layers, derive=penalty)


def test_upstream_gradients_may_be_batched(launches):
    def derive(results, leaves):
        batch = [torch.stack([dy, dy.flip(0)]) for dy in upstream(results)]
        found = torch.autograd.grad(
            results, leaves, batch, is_grads_batched=True, allow_unused=True
        )
        return [each if each is None else each.contiguous() for each in found]

    model = program("return m.b(F.silu(m.frozen(m.a(x).tanh()))) + z").train()
    x, z = variable(), variable()
    check_training(model, x, z, launches=launches, layers=2, ran=(2, 0), derive=derive)


def test_a_dispatch_mode_sees_the_backward_pass(launches):
    def derive(results, leaves):
        with FlopCounterMode(display=False) as counter:
            found = first_derivatives(results, leaves)
        counts.append(counter.get_total_flops())
        return found

    counts = []
    check_training(
        batch_normed(), variable(), launches=launches, layers=2, ran=(2, 0), derive=derive
    )
    assert counts[2] >= counts[1] > 0


@pytest.mark.parametrize("in_kernel", [True, False])
def test_a_backward_pass_under_autocast_stays_in_float32(in_kernel, launches, monkeypatch):
    choose_products(monkeypatch, in_kernel, in_kernel, in_kernel)
    derive = within(lambda: torch.autocast("cpu"), first_derivatives)
    ran = (4, 2) if in_kernel else (0, 0)
    check_training(block(linked), variable(), launches=launches, layers=2, ran=ran, derive=derive)


def test_autocast_leaves_all_but_the_layers_that_it_is_switched_off_for(launches):
    def function(m, x):
        h = m.a(x)
        with torch.autocast("cpu", enabled=False):
            return m.b(F.silu(m.norm(h.float()))), h

    model, x, found = block(function), variable(), []
    for run in fused_run(model), model:
        with torch.autocast("cpu"):
            y, h = run(x)
        found.append([y, h, *first_derivatives([y], [model.b.weight, model.norm.weight])])
    for ours, eager in zip(*found, strict=True):
        assert ours.dtype == eager.dtype
        assert_within(ours, eager)
    assert products(launches) == (2, 1)


# Checkpoints.


def by_backward(results, leaves):
    """A reentrant checkpoint refuses `autograd.grad`."""
    torch.autograd.backward(results, upstream(results))
    return [leaf.grad for leaf in leaves]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_captured", [False, True])
@both_norms
def test_checkpoints(reentrant, is_captured, build, launches):
    inner = build()
    model = block(lambda m, x: checkpoint(m.inner, x, use_reentrant=reentrant), inner=inner)
    region = fused_run(inner)
    run = None if is_captured else functools.partial(checkpoint, region, use_reentrant=reentrant)
    settings = {"layers": 2, "ran": (6, 2), "derive": by_backward}
    check_training(model, variable(), launches=launches, run=run, **settings)


def test_a_selective_checkpoint_sees_the_convolutions(launches):
    def policy(context, operator, *arguments, **keywords):
        is_kept = operator is torch.ops.aten.convolution.default
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    def function(m, x):
        h = checkpoint(lambda t: linked(m, t), x, use_reentrant=False, context_fn=contexts)
        return m.a(h)

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    check_training(block(function), variable(), launches=launches, layers=3, ran=(2, 1))


# Changes in place between the two passes.


def test_the_caller_may_change_a_result_and_a_shortcut(launches):
    def changing(run):
        def function(x, z):
            shortcut = z * 2
            y = run(x, shortcut)
            shortcut.zero_()
            return y.mul_(3).sigmoid_()

        return function

    inner = program("return m.a(F.silu(m.norm(x))) + z")
    model = block(lambda m, x, z: changing(m.inner)(x, z), inner=inner)
    check_training(model, variable(), variable(), launches=launches, run=changing(fused_run(inner)))


@pytest.mark.parametrize("steps", ["F.pad(x, (1, 1))", "x + 1", "F.interpolate(x, scale_factor=2)"])
def test_the_caller_may_change_a_source_that_eager_mode_does_not_keep(steps, launches):
    def changing(run):
        def function(x):
            y = run(given := x * 2, x)
            given.zero_()
            return y

        return function

    inner = program(f"return m.a({steps})")
    model = block(lambda m, x: changing(m.inner)(x), inner=inner)
    check_training(model, variable(), launches=launches, run=changing(fused_run(inner)))


@pytest.mark.parametrize(
    "steps", ["F.instance_norm(x)", "F.silu(m.norm(x))", "F.silu(m.norm(t) * z)", "F.silu(t + z)"]
)
def test_steps_without_gradients_may_read_inference_tensors(steps, launches):
    """Eager mode keeps only their result, so autograd never sees those tensors."""

    def run(*inputs):
        with torch.inference_mode():
            copies = [each.clone() for each in inputs]
        return inner(*copies)

    model = program(f"return m.a({steps})")
    model.norm.requires_grad_(False)
    inner = fused_run(model)
    check_training(model, sample(), sample(1, 1), launches=launches, ran=(1, 1), run=run)


@pytest.mark.parametrize(
    "source",
    [
        "y = m.a(t); return y, F.silu(m.norm(t)) * 2",
        "y = m.a(F.silu(m.norm(t))); return y, F.conv2d(z, m.point, stride=(1, 1)) + t",
    ],
)
def test_no_later_call_writes_over_a_source(source, launches):
    model = program(source).requires_grad_(False)
    model.a.requires_grad_()
    ran = 1 + source.count("conv2d"), 1
    check_training(model, sample(), sample(), launches=launches, ran=ran, freeze=True)


def test_gradients_of_a_single_pixel_share_no_memory(launches):
    model, x = program("return m.a(x) + m.b(x)"), sample(1, 1, samples=1)
    model.a.weight.requires_grad = model.b.weight.requires_grad = False
    run, dy = fused_run(model), torch.ones_like(x)
    for _ in range(2):
        run(x, x).backward(dy * 1)
    assert_close([model.a.bias.grad, model.b.bias.grad], [2 * dy.flatten()] * 2)
    assert products(launches) == (4, 0)


@pytest.mark.parametrize("name", ["x", "a.weight", "norm.weight", "b.weight"])
def test_a_changed_source_or_weight_is_refused(name, launches):
    model = block(linked)
    for run in fused_run(model), model:
        y = run(x := variable() * 1)
        with torch.no_grad():
            (x if name == "x" else model.get_parameter(name)).mul_(2)
        with pytest.raises(RuntimeError, match=CHANGED):
            y.sum().backward()
    assert FORWARD in kernels(launches)


def test_a_frozen_norm_keeps_the_statistics_of_its_forward_pass(launches):
    model, x = batch_normed().eval(), variable()
    run = fused_run(model)
    expected = first_derivatives([run(x)], [x, model.norm.weight])
    y = run(x)
    model.train()(sample() + 1)
    assert_close(first_derivatives([y], [x, model.norm.weight]), expected, rtol=0, atol=0)
    assert products(launches) == (8, 0)


# Other ways to run a model.


@pytest.mark.parametrize("wrap", ["DDP", "FSDP2"])
def test_data_parallel(wrap, process_group, launches):
    from torch.distributed.fsdp import fully_shard

    model = batch_normed()
    del model.frozen
    true, inputs = copy.deepcopy(model).double(), [sample(), sample()]
    if wrap == "DDP":
        run = fused_run(nn.parallel.DistributedDataParallel(model))
    else:
        run = fused_run(fully_shard(model, reshard_after_forward=True))
    for way, dtype in (run, torch.float32), (true, torch.float64):
        optimizer = torch.optim.SGD(way.parameters(), 0.1)
        for x in inputs:
            optimizer.zero_grad()
            way(x.to(dtype)).sin().mean().backward()
            optimizer.step()
    assert products(launches) == (6, 4)
    for ours, exact in zip(model.parameters(), true.parameters(), strict=True):
        gradient = ours.grad if wrap == "DDP" else ours.grad.full_tensor()
        assert_within(gradient, exact.grad, 2 * BOUND)
    assert_within(model.norm.running_var, true.norm.running_var)


@both_norms
def test_an_exported_program_trains(build, launches):
    model, x = build(), variable()
    exported = torch.export.export(model, (x,))
    run = nk.optimize(exported, convolutions="fused")
    check_training(model, x, launches=launches, layers=2, run=run)
