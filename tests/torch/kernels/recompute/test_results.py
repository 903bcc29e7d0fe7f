"""`recompute()` changes what is kept for backward, and no bit of any result."""

import contextlib
import copy
import functools
import itertools
import math
import warnings

import breadth
import cases
import chains
import expressions
import extremes
import pytest
import torch
import torch_cases
from hypothesis import given
from torch import nn
from torch.utils import checkpoint as checkpoints
from torch_models import Block, groups
from written_norms import C

import normkit.torch.functional as F
from normkit.torch import parametrizations, patch, recompute
from normkit.torch._kernels.recompute import _warn_once, origins, saved
from normkit.torch._tools.memory import allocated

SHAPE = 2, C, 32, 32
BYTES = 4 * 2 * C * 32 * 32
as_usual = contextlib.nullcontext

pytestmark = pytest.mark.filterwarnings("ignore:recompute.. saved no memory")


def assert_same_bits(found, true):
    torch.testing.assert_close(found, true, rtol=0, atol=0, equal_nan=True)


def tensors():
    torch.manual_seed(0)
    return torch.randn(SHAPE, requires_grad=True), torch.randn(C, requires_grad=True)


def kept(function, saving):
    """In tensors of the input's size."""

    def forward():
        with saving():
            return function()

    return round(allocated(forward, "cpu").kept / BYTES, 2)


def gradients(function, saving, *leaves):
    with saving():
        loss = function(*leaves)
    return torch.autograd.grad(loss, [t for t in leaves if t is not None and t.requires_grad])


@breadth.draws(quick=4, full=30)
def test_drawn_chains_are_rebuilt_bit_for_bit(draws, launches):
    @draws
    @given(chains.cases_of_chains(running=False))
    def check_drawn(case):
        arrays, _ = case.arrays()

        def step(saving):
            leaves = torch_cases.leaves(arrays)
            launches.clear()
            with saving():
                found = torch_cases.function_of(case)(*leaves)
                loss = (found[0] if isinstance(found, tuple) else found).sin().sum()
                del found
            loss.backward()
            return [leaf.grad for leaf in leaves if leaf is not None], len(launches)

        (found, count), (true, usual) = step(recompute), step(as_usual)
        assert_same_bits(found, true)
        assert count == usual + 1 or "shortcut" in case.extras or case.modulated == "elements"

    check_drawn()


def assert_rebuilt(function, launches):
    """Returns how many kernels it took. A result that is still alive would be read as it is."""
    with recompute():
        found = function()
        y = found[0] if isinstance(found, tuple) else found
        reader, true = y.sin().grad_fn, y.detach().clone()
        del found, y
    launches.clear()
    assert_same_bits(reader._saved_self, true)
    return len(launches)


@pytest.mark.parametrize("case", cases.ONE_PER_KERNEL + breadth.slow_after(3, cases.LARGE), ids=str)
def test_every_schedule_rebuilds_its_own_bits(case, launches):
    leaves = torch_cases.leaves(case.arrays()[0])
    assert assert_rebuilt(lambda: torch_cases.function_of(case)(*leaves), launches)


@pytest.mark.parametrize("case", breadth.slow_after(1, extremes.SMALL), ids=str)
def test_results_at_the_ends_of_the_range_are_rebuilt(case, launches):
    for scale in extremes.SCALES:
        leaves = torch_cases.leaves(extremes.arrays_of(case, scale)[0])
        assert assert_rebuilt(functools.partial(torch_cases.function_of(case), *leaves), launches)


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("case", breadth.slow_after(1, extremes.SMALL), ids=str)
def test_an_overflow_does_not_pass_for_an_unseen_write(case, value):
    """Training in mixed precision meets these, and skips the step."""
    arrays, _ = case.arrays()
    arrays[0].flat[3] = value

    def loss(*leaves):
        return torch_cases.function_of(case)(*leaves).sin().sum()

    found, true = (
        gradients(loss, way, *torch_cases.leaves(arrays)) for way in (recompute, as_usual)
    )
    torch.testing.assert_close(found, true, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    "name", breadth.slow_except(["response sum", "dynamic tanh", "layer scale"], expressions.MODELS)
)
def test_expressions_are_rebuilt(name, launches):
    case = expressions.MODELS[name]
    count = assert_rebuilt(lambda: case.call(case.tensors()), launches)
    assert count == (0 if name in ("response sum", "masked shortcut") else 1)


@pytest.mark.parametrize("seed", breadth.slow_except([7], range(18)))
def test_drawn_expressions_have_the_same_bits(seed, launches):
    case = expressions.drawn(seed)
    tensors = case.tensors(torch.float64)
    if any(tensor.requires_grad for tensor in tensors.values()):
        assert_rebuilt(lambda: case.call(tensors), launches)


def test_a_result_that_the_program_keeps_is_not_rebuilt(launches):
    x, weight = tensors()
    with recompute():
        y = F.group_norm(x, 2, weight)
        reader = y.sin().grad_fn
    assert reader._saved_self.data_ptr() == y.data_ptr() and len(launches) == 1


def test_hundreds_of_norms_in_a_row(launches):
    def loss(x, weight):
        for _ in range(400):
            x = F.group_norm(x, 2, weight, activation="silu")
        return x.sin().sum()

    assert_same_bits(gradients(loss, recompute, *tensors()), gradients(loss, as_usual, *tensors()))
    assert len(launches) == 2 * 800 + 400 * 4 // 5  # Every fifth is kept.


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
        torch.autograd.grad(loss, [x, other])


def test_a_change_to_a_saved_result_raises_the_usual_error():
    x, weight = tensors()
    with recompute():
        y = F.group_norm(x, 2, weight)
        loss = y.sin().sum() + y.add_(1).sum()
    del y
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


UNSEEN_WRITES = {
    "clamp": lambda t: t.data.clamp_(-1, 1),
    "numpy": lambda t: t.detach().view(torch.uint8).numpy().__setitem__((1, 2, 3, 4), 7),
    "signs": lambda t: t.data[..., 1::2].neg_(),
    "order": lambda t: t.data.copy_(t.data.flip(0)),
    "assignment": lambda t: setattr(t, "data", t.data.sign()),
}


@pytest.mark.parametrize(
    ("write", "when"),
    [
        *itertools.product(UNSEEN_WRITES, ["result", "cast"]),
        *itertools.product(["clamp", "numpy"], ["saved result", "input"]),
    ],
)
def test_a_write_that_autograd_cannot_see(write, when):
    def loss(x, weight):
        def write_if(now, tensor):
            if now == when:
                UNSEEN_WRITES[write](tensor)
            return tensor

        h = x * 2
        y = write_if("result", F.group_norm(h, 2, weight))
        if when == "cast":
            y = write_if("cast", y.bfloat16())
        total = y.sin().sum()
        write_if("saved result", y), write_if("input", h)
        return total

    true = gradients(loss, as_usual, *tensors())
    try:
        assert_same_bits(gradients(loss, recompute, *tensors()), true)
    except RuntimeError as error:
        assert "recompute() rebuilt a result that differs" in str(error)


def scrubs_a_nan(saving, x, weight):
    x.data[0, 0, 0, 0] = math.inf
    with saving():
        y = F.group_norm(x, 2)
        y.data.nan_to_num_(0)
        return (y.mT[..., :C] * weight).sum()


def writes_after_the_region(saving, x, weight):
    with saving():
        y = F.group_norm(x, 2, weight)
        loss = y.sin().sum()
    y.data.clamp_(-1, 1)
    return loss


def writes_after_a_checkpoint(saving, x, weight):
    def block(x):
        with saving():
            y = F.group_norm(x, 2, weight)
            return y.sin().sum(), y

    loss, y = checkpoints.checkpoint(block, x, use_reentrant=False)
    y.data.clamp_(-1, 1)
    loss.alive = y
    return loss


def flips_every_sign_in_float64(saving, x, weight):
    with saving():
        y = F.group_norm(x.double().repeat(2 * 251, 1, 1, 1), 2, weight.double())
        y.data.neg_()
        return y.sin().sum()


@pytest.mark.parametrize(
    "loss",
    [scrubs_a_nan, writes_after_the_region, writes_after_a_checkpoint, flips_every_sign_in_float64],
)
@pytest.mark.filterwarnings("ignore:recompute")
def test_no_write_slips_past_the_checksum(loss):
    def gradient(saving):
        x, weight = tensors()
        return torch.autograd.grad(loss(saving, x, weight), weight)

    true = gradient(as_usual)
    try:
        assert_same_bits(gradient(recompute), true)
    except RuntimeError as error:
        assert "recompute() rebuilt a result that differs" in str(error)


def test_a_parameter_whose_data_is_replaced_between_the_passes():
    """Optimizers that shard parameters do this."""
    x, weight = tensors()
    with recompute():
        loss = (F.group_norm(x, 2).mT[..., :C] * weight).sum()
    weight.data = torch.zeros(C)
    assert not torch.autograd.grad(loss, x)[0].any()


def test_it_warns_once_where_it_saves_nothing():
    _warn_once.cache_clear()
    x, weight = tensors()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with recompute():
            F.group_norm(x, 2, weight).sin()
        with recompute(), torch.no_grad():
            F.group_norm(x, 2, weight).sin()
        assert not caught
        for norm in torch.group_norm, torch.group_norm, F.group_norm:
            with recompute():
                norm(x, 2, weight).sum()
    unconverted, unread = caught
    assert "Convert the model" in str(unconverted.message) and unconverted.filename == __file__
    assert "no operator saved a result" in str(unread.message)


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


def test_the_back_end_drops_the_result_of_a_map(launches):
    def block(x, weight):
        return torch.conv2d(torch.tanh(x * weight[:, None, None]) * 2 + 1, filters).sum()

    torch.compiler.reset()
    filters = torch.ones(1, C, 1, 1, requires_grad=True)
    compiled = torch.compile(block, backend="normkit")
    found, true = (gradients(compiled, way, *tensors()) for way in (recompute, as_usual))
    assert_same_bits(found, true)
    assert len(launches) == 3 + 2
    step = functools.partial(compiled, *tensors())
    assert kept(step, recompute) < 0.2 < kept(step, as_usual)


@pytest.mark.slow
@pytest.mark.parametrize("is_inside", [False, True])
def test_across_a_graph_break_and_inside_a_compiled_function(is_inside, launches):
    torch.compiler.reset()
    model = Block(groups, breaks=True)
    compiled = torch.compile(model, backend="normkit")
    true = copy.deepcopy(train(compiled, within()))
    model.zero_grad()
    launches.clear()

    def inside(model, x):
        with recompute():
            return model(x)

    if is_inside:
        found = train(model, torch.compile(inside, backend="normkit"))
    else:
        found = train(compiled, inside)
    assert_same_bits(found, true)
    assert len(launches) == 2 * (4 + 1)


@pytest.mark.filterwarnings("ignore:recompute.. saved no memory")
def test_dynamo_does_not_trace_the_hooks_between_two_graphs(monkeypatch):
    def spy(tensor):
        traced.append(torch.compiler.is_compiling())
        return tensor

    @torch.compiler.disable(recursive=False)
    def between_graphs(x):
        torch.autograd.grad(x.sin(), x)

    traced = []
    monkeypatch.setattr(origins, "recipe_for", lambda x: spy(x).grad_fn)
    monkeypatch.setattr(saved.Kept, "read", lambda self: spy(self._tensor))
    with recompute():
        torch.compile(lambda x: between_graphs(x), backend="eager")(torch.ones(()).requires_grad_())
    assert traced == [False, False]


def test_the_back_end_offers_it():
    torch.compiler.reset()
    model, (x, _) = Block(), tensors()
    usual, saving = (
        torch.compile(copy.deepcopy(model), backend="normkit", options={"recompute": flag})
        for flag in (False, True)
    )
    assert_same_bits(train(saving, within()), train(usual, within()))
    assert round(kept(lambda: usual(x), as_usual) - kept(lambda: saving(x), as_usual)) == 1
