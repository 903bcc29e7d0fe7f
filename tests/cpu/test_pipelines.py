"""The loop that sums the next block while it writes this one, across every kind of boundary."""

import breadth
import cases
import expressions
import numpy as np
import pytest
import torch
from numpy_cases import results

import normkit
import normkit.numpy as nk
from normkit._core import dispatch
from normkit._core.slots import CHANNELS
from normkit._cpu import program
from normkit._cpu.steps import SUBTOTALS

# Rows of whole vectors, with a tail, of several chunks, and tiny. Most end in a smaller block.
CASES = [
    cases.rows("layer_norm", (203, 128)),
    cases.rows("layer_norm", (203, 333)),
    cases.rows("layer_norm", (131, 1100)),
    cases.rows("layer_norm", (3, 67, 70), modulated="tokens"),
    cases.rows("rms_norm", (203, 100), extras=("gate",)),
    cases.rows("add_layer_norm", (203, 100)),
    cases.normalize((203, 100), 2, 1),
    cases.group_norm((5, 30, 140), 3),
    cases.group_norm((5, 3, 140), 1),
    cases.group_norm((5, 60, 7), 10, present=(False, False)),  # Each group is one row.
    cases.group_norm((3, 6, 2100), 3, modulated=True),
    cases.instance_norm((3, 43, 128)),
    cases.instance_norm((3, 301, 25)),
    cases.batch_norm((5, 43, 200)),
    cases.batch_norm((5, 43, 200), extras=("shortcut",)),
    cases.weight_norm((203, 100), 0),
    cases.weight_norm((2003, 9), 0),
    cases.renorm((203, 100), 2, 0),
    cases.renorm((29, 2100), 1, 0),
]
CENTERED = "layer_norm", "group_norm", "instance_norm", "batch_norm"
EACH_CASE = pytest.mark.parametrize("case", CASES, ids=str)


def assert_pipelined(launches):
    assert launches and all(each.run.constants["pipelined"] for each in launches)


@pytest.fixture
def threads(monkeypatch):
    """Sets the thread count, and lets even a small call use every thread."""
    monkeypatch.setattr(program, "useful_threads", lambda elements, openmp: 8)
    before = normkit.get_num_threads()
    dispatch.clear()
    yield normkit.set_num_threads
    normkit.set_num_threads(before)
    dispatch.clear()


@EACH_CASE
@pytest.mark.parametrize("dtype", breadth.slow_except(["float32"], cases.EVERY))
def test_results_and_gradients(case, dtype, launches):
    arrays, dy = case.arrays(dtype)
    cases.assert_accurate(results(case, arrays, dy), case.expected(arrays, dy), dtype)
    takes_no_pipeline = dtype not in cases.WIDE and "shortcut" in case.extras
    assert launches[0].run.constants["pipelined"] != takes_no_pipeline
    if dtype in cases.WIDE:
        assert_pipelined(launches)


@EACH_CASE
def test_bits_do_not_depend_on_where_a_share_begins(case, threads, launches):
    arrays, dy = case.arrays()
    arrays[0][1::3] += 50  # Some blocks are summed twice.
    threads(1)
    alone = results(case, arrays, dy)
    for count in 2, 3, 7:
        threads(count)
        for found, true in zip(results(case, arrays, dy), alone, strict=True):
            assert np.array_equal(found, true)
    assert_pipelined(launches)
    assert launches[0]._most_threads > 1


_COSINE = "cos", ("mul", "normalized", "t1")


@pytest.mark.parametrize("kind", ["instance", "layer"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_branch_in_a_formula_changes_no_sum(kind, dtype, threads, launches):
    """A cosine and a store to bfloat16 branch, which may keep a product apart from its sum."""
    shape = (3, 200, 67) if kind == "layer" else (3, 67, 200)
    case = expressions.Case(
        kind, _COSINE, ("mul", "x", "t0"), (CHANNELS, CHANNELS), (), shape, kind == "layer"
    )
    tensors = case.tensors(dtype)
    found, before = [], torch.get_num_threads()
    try:
        for count in 1, 7:
            torch.set_num_threads(count)
            results = case.call(tensors)
            found.append(expressions.with_gradients(results, tensors, [tensors["x"].detach()]))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *found))
    assert launches[0].run.constants["pipelined"] or (kind, dtype) == ("instance", torch.bfloat16)


@pytest.mark.parametrize("case", [case for case in CASES if case.operator in CENTERED], ids=str)
def test_a_large_mean_keeps_its_digits(case, launches):
    arrays, dy = case._replace(mean=1e4).arrays()
    cases.assert_accurate(results(case, arrays, dy), case.expected(arrays, dy))
    assert_pipelined(launches)


WEIGHT = np.linspace(1, 2, 30)
NORMS = {
    "layer": lambda x, **out: nk.layer_norm(x, x.shape[-1:], **out),
    "rms": lambda x, **out: nk.rms_norm(x, x.shape[-1:], **out),
    "group": lambda x, **out: nk.group_norm(x, 3, WEIGHT.astype(x.dtype), **out),
    "instance": lambda x, **out: nk.instance_norm(x, **out),
    "batch": lambda x, **out: nk.batch_norm(x, None, None, training=True, **out),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("place", [(0, 0), (2, 17), (4, 29)], ids=["first", "middle", "last"])
def test_a_block_beyond_float32_keeps_its_input_in_place(name, place, threads, launches):
    threads(2)
    x = np.random.default_rng(0).standard_normal((5, 30, 140), "f")
    x[place] *= 1e30
    true = NORMS[name](x.astype("d"))
    launches.clear()
    apart = NORMS[name](x)
    NORMS[name](x, out=x)
    cases.assert_accurate([apart, x], [true, true])
    assert_pipelined(launches)
    assert [each.run.compute_dtype for each in launches] == ["float32", "float64"] * 2


def test_tiny_rows_beyond_float32_are_whole():
    """The float64 repeat keeps float32's loops for tiny rows, with half of the lanes."""
    for width in range(2, 33):
        x = np.random.default_rng(width).standard_normal((5, width), "f") * np.float32(1e20)
        cases.assert_accurate([NORMS["layer"](x)], [NORMS["layer"](x.astype("d"))])


@pytest.mark.parametrize("name", NORMS)
def test_a_nan_stays_in_its_own_statistic(name, launches):
    x = np.random.default_rng(0).standard_normal((5, 30, 140), "f")
    x[2, 17, 139] = np.nan
    shared = {"group": np.s_[2, 10:20], "batch": np.s_[:, 17]}.get(name, np.s_[2, 17])
    expected = np.zeros(x.shape, bool)
    expected[shared] = True
    assert np.array_equal(np.isnan(NORMS[name](x)), expected)
    assert_pipelined(launches)


@pytest.mark.parametrize(
    "name", ["snake", "per pixel", "audio codec", "layer scale", "grouped gate"]
)
def test_expressions(name, launches):
    case = expressions.MODELS[name]
    shape = (2, 140, 37) if case.channels_last else (3, 22, 140)
    expressions.check(case._replace(shape=shape), torch.float32)
    assert launches[0].run.constants["pipelined"]


def test_many_samples_are_added_up_through_subtotals(launches):
    case = cases.group_norm((67, 48, 5, 5), 8)
    arrays, dy = case.arrays()
    cases.assert_accurate(results(case, arrays, dy), case.expected(arrays, dy))
    assert SUBTOTALS in [launch.steps for launch in launches[-1].run.launches]
