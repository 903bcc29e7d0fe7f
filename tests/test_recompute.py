"""`recompute()` changes what is kept for backward, and no bit of any result."""

import contextlib
import copy
import functools

import cases
import chains
import pytest
import torch
import torch_cases
from hypothesis import given
from test_backend import Block, C, groups
from torch import nn
from torch.utils import checkpoint as checkpoints

import normkit.torch.functional as F
from normkit.torch import parametrizations, patch, recompute
from normkit.torch._tools.memory import allocated

SHAPE = 2, C, 32, 32
BYTES = 4 * 2 * C * 32 * 32
as_usual = contextlib.nullcontext


def assert_same_bits(found, true):
    torch.testing.assert_close(found, true, rtol=0, atol=0)


def tensors():
    torch.manual_seed(0)
    return torch.randn(SHAPE, requires_grad=True), torch.randn(C, requires_grad=True)


def kept(function, saving):
    """In tensors of the input's size."""
    with saving():
        return round(allocated(function, "cpu")[0] / BYTES, 1)


def gradients(function, saving, *leaves):
    with saving():
        loss = function(*leaves)
    return torch.autograd.grad(loss, leaves)


@chains.drawn(30)
@given(chains.cases_of_chains(running=False))
def test_drawn_chains_are_rebuilt_bit_for_bit(launches, case):
    arrays, _ = case.arrays()

    def step(saving):
        leaves = torch_cases.leaves(arrays)
        launches.clear()
        with saving():
            found = torch_cases.function_of(case)(*leaves)
            loss = (found[0] if isinstance(found, tuple) else found).sin().sum()
        loss.backward()
        return [leaf.grad for leaf in leaves if leaf is not None], len(launches)

    (found, count), (true, usual) = step(recompute), step(as_usual)
    assert_same_bits(found, true)
    assert count == usual + 1 or "shortcut" in case.extras


@pytest.mark.parametrize("case", cases.ONE_PER_KERNEL + cases.LARGE, ids=str)
def test_every_schedule_rebuilds_its_own_bits(case):
    arrays, _ = case.arrays()
    leaves = torch_cases.leaves(arrays)
    with recompute():
        found = torch_cases.function_of(case)(*leaves)
        y = found[0] if isinstance(found, tuple) else found
        reader = y.sin()
    assert_same_bits(reader.grad_fn._saved_self, y)


READERS = {
    "itself": lambda y: y.sin(),
    "a view": lambda y: y.flatten(2).transpose(1, 2).sin(),
    "a slice": lambda y: y[1:, ::2].sin(),
    "a cast": lambda y: y.bfloat16().sin(),
    "a cast of a view": lambda y: y.flatten(2).transpose(1, 2).bfloat16().sin(),
    "a view of a cast": lambda y: y.bfloat16()[1].sin(),
    "three readers": lambda y: y.sin() + y.cos() + y.square(),
    "another norm": lambda y: F.layer_norm(y, 32).sin(),
    "autocast": torch.autocast("cpu", torch.bfloat16)(
        lambda y: torch.conv2d(y, torch.ones(1, C, 1, 1, requires_grad=True))
    ),
}


@pytest.mark.parametrize("name", READERS)
def test_no_reader_keeps_the_result(name, launches):
    def loss(x, weight):
        return READERS[name](F.group_norm(x, 2, weight, activation="silu")).sum()

    assert_same_bits(gradients(loss, recompute, *tensors()), gradients(loss, as_usual, *tensors()))
    assert len(launches) == (10 if name == "another norm" else 5)
    step = functools.partial(loss, *tensors())
    assert kept(step, recompute) < 0.2 < kept(step, as_usual)


@pytest.mark.parametrize(
    "change", [lambda y: y.add_(1), lambda y: y.bfloat16().add_(1), lambda y: (y[0].zero_(), y)[1]]
)
def test_a_changed_result_is_kept_as_usual(change, launches):
    def loss(x, weight):
        return change(F.group_norm(x, 2, weight)).sin().sum()

    assert_same_bits(gradients(loss, recompute, *tensors()), gradients(loss, as_usual, *tensors()))
    assert len(launches) == 4


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_a_recipe_keeps_no_more_alive_than_it_frees(activation):
    x, _ = tensors()

    def loss():
        return F.group_norm(x * 2, 2, shortcut=x * 3, activation=activation).sin().sum()

    assert kept(loss, recompute) <= kept(loss, as_usual)


@pytest.mark.parametrize("changed", [0, 1, 2])
def test_a_change_before_backward_raises_the_usual_error(changed):
    x, weight = tensors()
    other = torch.ones(SHAPE, requires_grad=True)
    with recompute():
        loss = (F.group_norm(x, 2, weight) * other).sum()
    with torch.no_grad():
        (x, weight, other)[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, [other, x][changed == 2])


def test_retain_graph_and_second_derivatives():
    def both(saving):
        leaves = tensors()
        with saving():
            loss = F.group_norm(leaves[0], 2, leaves[1], activation="gelu").sin().sum()
            first = [torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2)]
            (slope,) = torch.autograd.grad(loss, leaves[0], create_graph=True)
        return first, torch.autograd.grad(slope.square().sum(), leaves)

    assert_same_bits(both(recompute), both(as_usual))


def within(*contexts):
    def run(model, x):
        with contextlib.ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context())
            return model(x)

    return run


def checkpointed(run, reentrant=False, **keywords):
    return lambda model, x: checkpoints.checkpoint(
        run, model, x, use_reentrant=reentrant, **keywords
    )


def around(run):
    return lambda model, x: within(recompute)(functools.partial(run, model), x)


def selective():
    return checkpoints.create_selective_checkpoint_contexts([torch.ops.aten.convolution.default])


def train(model, run):
    torch.manual_seed(0)
    for _ in range(2):
        run(model, torch.randn(SHAPE, requires_grad=True)).square().mean().backward()
    whole = [
        p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad
        for p in model.parameters()
    ]
    return whole, list(model.buffers())


on_cpu = torch.autograd.graph.save_on_cpu
WAYS = {
    "alone": within(recompute),
    "inside save_on_cpu": within(on_cpu, recompute),
    "around save_on_cpu": within(recompute, on_cpu),
    "inside checkpoint": checkpointed(within(recompute)),
    "around checkpoint": around(checkpointed(within())),
    "inside reentrant checkpoint": checkpointed(within(recompute), True),
    "around reentrant checkpoint": around(checkpointed(within(), True)),
    "selective checkpointing": checkpointed(within(), context_fn=selective),
}


@pytest.mark.parametrize("way", WAYS)
def test_beside_other_ways_to_save_memory(way, launches):
    model = patch(Block(groups))
    found = train(copy.deepcopy(model), WAYS[way])
    assert len(launches) > 2 * 4 or way == "around save_on_cpu"
    assert_same_bits(found, train(model, within()))


def test_running_statistics_and_weight_norm(launches):
    model = patch(Block())
    for layer in model.first[0], model.head:
        parametrizations.weight_norm(layer)
    launches.clear()
    true = train(copy.deepcopy(model), within())
    usual = len(launches)
    assert_same_bits(train(model, within(recompute)), true)
    assert len(launches) == 2 * usual + 2 * 3


@pytest.mark.parametrize("wrap", ["DDP", "FSDP2"])
def test_data_parallel(wrap, process_group, launches):
    from torch.distributed.fsdp import fully_shard

    model = patch(Block())
    true = train(copy.deepcopy(model), within())
    if wrap == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        for part in model.first, model.second, model:
            fully_shard(part)
    assert_same_bits(train(model, within(recompute)), true)
    assert len(launches) == 2 * (4 + 5)


def test_the_back_end_offers_it():
    torch.compiler.reset()
    model, (x, _) = Block(), tensors()
    usual, saving = (
        torch.compile(copy.deepcopy(model), backend="normkit", options={"recompute": flag})
        for flag in (False, True)
    )
    assert_same_bits(train(saving, within()), train(usual, within()))
    assert kept(lambda: saving(x), as_usual) == pytest.approx(kept(lambda: usual(x), as_usual) - 1)
