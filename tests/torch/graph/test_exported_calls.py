"""The module from `optimize` does what `program.module()` does, whatever it is called with."""

import copy
import doctest
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from convolved import FILTERS, FORWARD, Block, assert_within, block, kernels, linked, sample
from graphs import fused
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

import normkit.torch as nk
from normkit.torch._graph import passes
from normkit.torch._graph.exported import running

SIZES = {0: Dim("samples", min=0, max=15), 2: Dim("height", max=64), 3: Dim("width", max=64)}


@pytest.fixture
def graphs(monkeypatch):
    """Each graph that the passes have run on."""
    seen, run = [], passes.run
    monkeypatch.setattr(passes, "run", lambda root, *rest: seen.append(root) or run(root, *rest))
    return seen


def exported(function=linked, sizes=SIZES, **parts):
    return export(block(function, **parts), (sample(),), dynamic_shapes=[(sizes,)])


def serve(program):
    return nk.optimize(program, freeze=True, convolutions="fused")


def check(served, program, x):
    found, true = served(x), program.module()(x)
    assert (found.dtype, found.stride()) == (true.dtype, true.stride())
    assert_within(found, true, 1e-5)


def test_one_frozen_graph_serves_every_size_without_gradients(graphs, launches):
    served = serve(program := exported())
    for index, (samples, *sizes) in enumerate([(2, 9, 11), (15, 64, 2), (3, 40, 64), (2, 2, 2)]):
        with torch.no_grad() if index % 2 else torch.inference_mode():
            check(served, program, sample(*sizes, samples=samples + 1)[1:])
    assert len(graphs) == 1 and kernels(launches).count(FORWARD) == 8
    launches.clear()
    with torch.no_grad():
        served(sample())
    assert FILTERS not in kernels(launches)


def test_a_convolutions_thresholds_need_no_graphs(graphs):
    model, sizes = block(lambda m, x: m.norm(m.a(x))), [({2: Dim.DYNAMIC},)]
    served = nk.optimize(export(model, (sample(samples=1),), dynamic_shapes=sizes))
    with torch.no_grad():
        for height in 5, 400:
            served(sample(height, 11, samples=1))
    assert len(graphs) == 1


def test_a_channels_last_volume_has_eagers_strides_at_every_size():
    model = block(lambda m, x: m.norm(m.a(x)), a=nn.Conv3d(16, 16, 3, padding=1))
    small, large = (torch.randn(1, size, size, 4, 16).movedim(-1, 1) for size in (4, 40))
    program = export(model, (small,), dynamic_shapes=[({2: Dim.AUTO, 3: Dim.AUTO},)])
    served = nk.optimize(program)
    with torch.no_grad():
        for x in small, large:
            check(served, program, x)


def test_all_sizes_share_one_guard_for_the_weights(monkeypatch):
    guards, guard_for = [], running.guard_for
    monkeypatch.setattr(running, "guard_for", lambda each: guards.append(1) or guard_for(each))
    served = nk.optimize(exported(lambda m, x: m.norm(x)))
    for height in 5, 6, 7:
        served(sample(height, 11))
    assert len(guards) == 1


@pytest.mark.filterwarnings("error:normkit")
def test_a_dynamic_integer_may_be_a_size(graphs, launches):
    model = block(lambda m, x, n: m.norm(F.interpolate(x, (n, 6))) * n)
    program = export(model, (x := sample(), 4), dynamic_shapes=[(None, Dim.DYNAMIC)])
    served = nk.optimize(program)
    for size in 4, 7, 30:
        assert_close(served(x, size), model(x, size))
    assert len(graphs) == 1 and len(launches) == 3


def test_an_integer_that_was_0_or_1_or_negative_is_not_kept():
    model = block(lambda m, x, n: m.norm(x) * (m.norm.weight[:, None, None] * n))
    served = serve(export(model, (x := sample(), 4), dynamic_shapes=[(None, Dim.DYNAMIC)]))
    with torch.no_grad():
        for factor in 1, 0, -1, -2, 3, 1:
            assert_within(served(x, factor), model(x, factor), 1e-5)


def test_sizes_of_0_and_1_get_their_own_graphs(launches):
    def function(m, x):
        y = m.norm(F.conv2d(x, m.a.weight, None, 2, 1))
        return y * y.mean(3, keepdim=True).sigmoid() + y.mean(0)

    program = exported(function, SIZES | {2: Dim.DYNAMIC, 3: Dim.DYNAMIC})
    program._guards_code = []  # Not every program refuses a size of 1 between its layers.
    served = serve(program)
    with torch.no_grad():
        for samples, *sizes in (1, 9, 11), (2, 9, 11), (3, 1, 11), (2, 7, 2), (0, 5, 5), (3, 8, 8):
            check(served, program, sample(*sizes, samples=samples))
    assert launches


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.mT,
        lambda x: x[:, :, 1::2, 2:],
        lambda x: x[:1].expand(x.shape),
    ],
)
def test_other_strides_give_eagers_strides(change, launches):
    served = serve(program := exported())
    with torch.no_grad():
        for x in sample(), change(sample()), change(sample(12, 14)), sample():
            check(served, program, x)
    assert kernels(launches).count(FORWARD) == 8


def test_other_dtypes_and_autocast(launches):
    served = serve(
        program := exported(lambda m, x: F.group_norm(F.conv2d(x, x[:, :, :1, :1]), 1), {})
    )
    x = sample()
    for given, autocasts in (x, False), (x.double(), False), (x, True), (x, False):
        launches.clear()
        with torch.no_grad(), torch.autocast("cpu", enabled=autocasts):
            assert_close(served(given), program.module()(given))
        assert launches


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "inputs",
    [
        lambda: [sample(65, 9)],
        lambda: [sample(channels=8)],
        lambda: [sample().bfloat16()],
        lambda: [sample(9, 2)],
        lambda: [sample(), sample()],
        lambda: [[1.0]],
    ],
    ids=["out of range", "fixed size", "dtype", "too small", "count", "no tensor"],
)
def test_a_bad_input_raises_the_programs_error_and_harms_no_later_call(inputs, launches):
    sizes = {2: Dim("height", min=4, max=64), 3: Dim.DYNAMIC}
    program = exported(lambda m, x: m.norm(m.a(x)), sizes, a=nn.Conv2d(16, 16, 3))
    served = serve(program)
    with torch.no_grad():
        with pytest.raises(Exception) as true:
            program.module()(*inputs())
        with pytest.raises(true.type) as found:
            served(*inputs())
        assert str(found.value) == str(true.value)
        check(served, program, sample())
    assert FORWARD in kernels(launches)


@pytest.mark.parametrize("options", [{"freeze": True}, {"recompute": True}])
def test_a_call_with_gradients_follows_one_without(options, launches):
    served = nk.optimize(program := exported(), **options)
    x = sample()
    with torch.inference_mode():
        served(x)
    for trains_weights, trains_x in (True, False), (False, True), (True, True):
        served.requires_grad_(trains_weights)
        leaves = [x.requires_grad_(trains_x), *served.a.parameters(), *served.norm.parameters()]
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        launches.clear()
        found, true = (torch.autograd.grad(f(x).mean(), leaves) for f in (served, program.module()))
        assert_close(found, true)
        assert len(launches) >= 2


def test_changed_weights_are_noticed(launches):
    served, other, x = serve(exported()), block(linked), sample()
    assert served.state_dict().keys() == other.state_dict().keys()
    with torch.no_grad():
        for assigns in False, True:
            served(x)
            served.load_state_dict((other := block(linked)).state_dict(), assign=assigns)
            assert_within(served(x), other(x), 1e-5)
        assert kernels(launches).count(FORWARD) == 8
        assert_close(served.double()(x.double()), other.double()(x.double()))


@pytest.mark.parametrize("decomposes", [False, True])
def test_buffers_and_inputs_are_changed_as_the_model_changes_them(decomposes, launches):
    model = block(lambda m, x: m.norm(m.frozen(x.mul_(2))) * m.frozen.running_mean[0]).train()
    program = export(copy.deepcopy(model), (sample(),))
    served = serve(program.run_decompositions() if decomposes else program)
    with torch.no_grad():
        for x in sample(), sample():
            assert_close((served(ours := x.clone()), ours), (model(x), x))
    assert_close(served.state_dict(), model.state_dict())
    assert launches


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.randn(11)

    def forward(self, pair, count, *, scale, mask=None):
        y = F.layer_norm(pair["a"] + pair["b"], (11,)) * self.table.exp() * scale
        return {"y": y, "more": [y[:, :count], None, 3]}


def test_keywords_trees_numbers_and_constants(launches):
    model, keywords = Structured(), {"scale": 0.5, "mask": None}
    pair = {"a": sample(), "b": sample()}
    sizes = {"pair": {"a": None, "b": None}, "count": Dim.DYNAMIC, "scale": None, "mask": None}
    served = serve(export(model, (pair, 4), keywords, dynamic_shapes=sizes))
    for given, count in (pair, 4), (dict.fromkeys(pair, sample()), 7), (pair, 2):
        assert_close(served(given, count, mask=None, scale=0.5), model(given, count, **keywords))
    assert len(launches) == 3
    with pytest.raises(AssertionError, match="scale"):
        served(pair, 4, scale=2.0, mask=None)


def test_a_region_without_gradients_is_reached_in_such_a_call(launches):
    def function(m, x):
        with torch.no_grad():
            with torch.autocast("cpu", enabled=False):
                y = x.flip(2)
            y = m.norm(y)
        return y + x

    served, x = serve(program := exported(function, {})), sample()
    assert "wrap_with_set_grad_enabled" in str(program) and not served(x).requires_grad
    with torch.no_grad():
        check(served, program, x)
    assert len(launches) == 1


def test_branches_and_sizes_that_depend_on_data(launches):
    def function(m, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.norm(x),))[x > 0]

    served = serve(program := exported(function, {}))
    for x in sample().abs(), sample() - 1:
        check(served, program, x)
    assert len(launches) == 2


def test_the_program_is_not_changed():
    program = exported()
    before = (
        str(program),
        copy.deepcopy(program.state_dict),
        [dict(n.meta) for n in program.graph.nodes],
    )
    with torch.no_grad():
        serve(program)(sample())
    assert_close(program.state_dict, before[1], rtol=0, atol=0)
    assert str(program) == before[0]
    assert [node.meta.keys() for node in program.graph.nodes] == [meta.keys() for meta in before[2]]


def test_threads_make_their_first_calls_at_once(graphs, launches):
    served, start = serve(program := exported()), threading.Barrier(4)
    inputs = [sample(size, 20 - size) for size in range(8, 12)]

    def call(x):
        start.wait()
        with torch.inference_mode():
            return served(x)

    with ThreadPoolExecutor(4) as pool:
        for found, x in zip(pool.map(call, inputs), inputs, strict=True):
            assert_within(found, program.module()(x), 1e-5)
    assert len(graphs) == 1 and kernels(launches).count(FORWARD) == 8


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("problem", "call"),
    [
        ("a pass failed with ZeroDivisionError", lambda f, x: f(x)),
        ("needed 0 graphs", lambda f, x: f(x)),
        ("a subclass", lambda f, x: f(x.as_subclass(Marked))),
        ("transformed", lambda f, x: torch.vmap(f)(x[None])),
    ],
)
def test_a_graph_that_runs_unfused_says_why(problem, call, monkeypatch, launches):
    monkeypatch.setattr(passes, "emit", lambda *given: 1 / 0)
    if "graphs" in problem:
        monkeypatch.setattr(running, "_MOST_GRAPHS", 0)
    program, x = exported(), sample()
    with pytest.warns(RuntimeWarning, match=f"unfused, because .*{problem}"), torch.no_grad():
        assert_close(call(serve(program), x), call(program.module(), x), rtol=0, atol=0)
    assert not launches


@pytest.mark.slow
def test_inductor_may_take_the_rest(launches, findings):
    program = exported(lambda m, x: F.silu(m.norm(x)).flip(2) + 1)
    served = nk.optimize(program, then="inductor")
    with torch.no_grad():
        for x in sample(), sample(20, 7, samples=3):
            check(served, program, x)
    assert set(fused(findings)) == {"group_norm + silu"} and len(launches) == 2


def test_bad_arguments_are_named():
    program = export(Block(lambda m, x: -x), (torch.ones(2),))
    with pytest.raises(TypeError, match=r"optimize: program is a ReLU, expected a torch\.export"):
        nk.optimize(nn.ReLU())
    with pytest.raises(TypeError, match="optimize: freeze is 1, expected True or False"):
        nk.optimize(program, freeze=1)
    with pytest.raises(ValueError, match=r"optimize: an option.* is 'frozen', expected one of"):
        nk.optimize(program, frozen=True)
    with pytest.raises(TypeError, match="cannot be saved or copied"):
        copy.deepcopy(nk.optimize(program))


def test_the_docstrings_example_runs(launches):
    example = doctest.DocTestParser().get_doctest(nk.optimize.__doc__, {}, "optimize", None, None)
    assert doctest.DocTestRunner().run(example).failed == 0 and launches
