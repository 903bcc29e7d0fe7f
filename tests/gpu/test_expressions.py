"""Expressions through Triton: on a GPU, or on CPU tensors under the interpreter."""

import math

import breadth
import expressions
import pytest
import torch
from expressions import MODELS, Case

from normkit._core import dispatch
from normkit._core.slots import CHANNELS, ELEMENTS, POSITIONS, SAMPLE_CHANNELS
from normkit._gpu.schedules import moments, rows, tiling

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on masked lanes


def kernels_of(programs):
    return {launch.kernel.fn.__module__.rpartition(".")[2] for each in programs for launch in each}


@pytest.fixture
def small_tiles(monkeypatch):
    """A small tensor takes a large one's path: several bands, pieces and steps."""
    dispatch.clear()
    for name, value in {"ON_CHIP": 32, "STREAMED": 64, "_ENOUGH_PROGRAMS": 4, "_WAVES": 1}.items():
        monkeypatch.setattr(tiling, name, value)
    monkeypatch.setattr(tiling, "_COLUMNS", (16,))
    monkeypatch.setattr(tiling, "_LINE_BYTES", 32)
    monkeypatch.setattr(rows, "_BACKWARD_ON_CHIP", 16)
    monkeypatch.setattr(rows, "_SHORTEST_RUN", 2)
    monkeypatch.setattr(rows, "_PROGRAMS", 2)
    monkeypatch.setattr(moments, "_MOST_TICKETS", 3)
    yield
    dispatch.clear()


@pytest.mark.parametrize("name", breadth.slow_except(["response sum"], list(MODELS)))
def test_models(name, device, programs):
    expressions.check(MODELS[name]._replace(shape=(2, 4, 9)), torch.float32, device)
    assert len(programs) == 2


@pytest.mark.parametrize("seed", breadth.slow_after(1, range(0, 18, 2)))
def test_drawn_expressions(seed, device, programs):
    case = expressions.drawn(seed, shapes=((2, 4, 37), (1, 10, 5)))
    expressions.check(case, torch.float64 if seed % 4 else torch.float32, device)
    assert len(programs) == 2


def every_role(kind, shape, **fields):
    """With operands of each role on both sides of the norm. Zeros would make each side NaN."""

    def side(value, names, number):
        for name in names:
            value = "add", ("mul", value, 0.7), ("mul", value, name)
        return "mul", ("div", value, ("sqrt", ("abs", names[0]))), ("log", ("abs", number))

    roles = CHANNELS, SAMPLE_CHANNELS, POSITIONS, ELEMENTS
    before = side("x", ["t0", "t1", "t2", "t3"], "n0")
    if kind in ("map", "sum"):
        return Case(kind, before, "x", roles, (-1.7,), shape, **fields)
    after = "mul", ("div", ("mul", "normalized", "n1"), ("mul", "t4", "t5")), ("div", "t6", "t7")
    return Case(kind, after, before, roles * 2, (-1.7, 0.3), shape, stores=True, **fields)


# For each kind: its kernels where it fits on chip, and where it does not.
KERNELS = {
    "group": ("moments_on_chip", "moments"),
    "layer": ("rows", "rows"),
    "batch": ("moments", "moments"),
    "grouped_rms": ("rows", "rows"),
    "map": ("elementwise", "elementwise"),
}


@pytest.mark.parametrize("kind", breadth.slow_after(2, list(KERNELS)))
def test_every_role_in_one_tile(kind, device, programs):
    channels_last = kind in ("batch", "grouped_rms")
    expressions.check(every_role(kind, (2, 6, 6), channels_last=channels_last), device=device)
    assert kernels_of(programs) == {KERNELS[kind][0], "totals"}


@pytest.mark.parametrize("channels_last", [breadth.slow(False), True])
@pytest.mark.parametrize("kind", breadth.slow_after(2, list(KERNELS)))
def test_every_role_in_many_tiles(kind, channels_last, device, programs, small_tiles):
    shape = (2, 10, 2) if KERNELS[kind][1] == "rows" else (2, 6, 18)
    expressions.check(every_role(kind, shape, channels_last=channels_last), device=device)
    settings = programs[1][0].settings
    assert kernels_of(programs) == {KERNELS[kind][1], "totals"} and settings["bands"] > 1


@pytest.mark.parametrize("keeps", breadth.slow_after(1, [POSITIONS, CHANNELS, SAMPLE_CHANNELS]))
def test_sums(keeps, device, programs, small_tiles):
    channels_last = keeps == CHANNELS
    case = every_role("sum", (2, 6, 18), keeps=keeps, channels_last=channels_last)
    expressions.check(case._replace(frozen=("x", "t1")), device=device)
    assert kernels_of(programs) == {"elementwise", "totals"}


@pytest.mark.parametrize("kind", breadth.slow_after(1, ["group", "batch"]))
def test_a_coefficient_that_is_not_finite_past_the_last_channel(kind, device, programs):
    after = "silu", ("add", ("mul", "normalized", ("div", 0.3, "t0")), ("log", ("abs", "t1")))
    expressions.check(Case(kind, after, roles=(CHANNELS,) * 2, shape=(2, 6, 5)), device=device)
    assert programs[1][0].settings["FORMULAS"].hoisted.factor.primitive == "div"


def mapped(tree, x, *others, numbers=()):
    case = Case("map", tree, roles=(ELEMENTS,) * len(others), numbers=numbers)
    tensors = dict(zip(("x", "t0"), (each.view(1, 1, -1) for each in (x, *others)), strict=False))
    return case.call(tensors)[0].flatten().cpu()


SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.0, 3.0, -3.0, 2.5, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sin", "cos", "erf", "sqrt", "rsqrt"])
def test_functions_over_their_whole_domain(name, dtype, device, programs):
    limits = torch.finfo(dtype)
    exponents = math.log2(limits.tiny * limits.eps), math.log2(limits.max) - 0.01
    sizes = torch.linspace(*exponents, 500, dtype=torch.float64).exp2()
    x = torch.cat([sizes, -sizes, *(torch.linspace(-a, a, 500) for a in (2, 110))])
    x = torch.cat([x, torch.tensor(SPECIAL)]).to(dtype)
    found, true = mapped((name, "x"), x.to(device)), getattr(torch, name)(x.double()).to(dtype)
    torch.testing.assert_close(found, true, rtol=4 * limits.eps, atol=limits.tiny, equal_nan=True)
    assert len(programs) == 1


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-7), (torch.float64, 1e-13)])
def test_pow_is_that_of_c(dtype, bound, device, programs):
    values = torch.tensor([*SPECIAL, 1e-30, 1e30, 1.001, 77.0], dtype=dtype)
    base, exponent = torch.cartesian_prod(values, values).T.contiguous()
    found = mapped(("pow", "x", "t0"), base.to(device), exponent.to(device))
    true, tiny = base.double().pow(exponent.double()).to(dtype), torch.finfo(dtype).tiny
    torch.testing.assert_close(found, true, rtol=bound, atol=tiny, equal_nan=True)
    assert len(programs) == 1


@pytest.mark.parametrize("power", [-2.0, *map(breadth.slow, (-0.5, 0.5))])
def test_a_fixed_power_and_its_slope_are_pytorchs(power, device, programs):
    x = torch.tensor([*SPECIAL, 1e-11, 1e11], device=device, requires_grad=True)
    found, true = mapped(("fixed_power", "x", power), x), (x**power).cpu()
    torch.testing.assert_close(found, true, rtol=3e-7, atol=0, equal_nan=True)
    slopes = [torch.autograd.grad(y.sum(), x) for y in (found, true)]
    torch.testing.assert_close(*slopes, rtol=5e-7, atol=0, equal_nan=True)
    assert len(programs) == 2


def test_a_limit_that_is_nan_gives_nan(device, programs):
    x = torch.tensor(SPECIAL, device=device)
    tree = "clamp_max", ("strict_clamp_min", ("multiply_add", "x", 2.0, "x"), "n0"), 2.0
    for limit in 0.5, math.nan:
        true = (3 * x).clamp(limit, 2.0).cpu()
        torch.testing.assert_close(mapped(tree, x, numbers=(limit,)), true, equal_nan=True)
    assert len(programs) == 2


@pytest.mark.parametrize("name", ["maximum", breadth.slow("minimum")])
def test_either_nan_is_the_extreme(name, device, programs):
    a, b = torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2).T.contiguous()
    found = mapped((name, "x", "t0"), a.to(device), b.to(device))
    torch.testing.assert_close(found, getattr(torch, name)(a, b), equal_nan=True)
    assert len(programs) == 1


def test_the_tanh_exceeds_neither_its_argument_nor_one(device, programs):
    x = torch.logspace(-10, 2, 2000)
    found = mapped(("tanh", "x"), x.to(device))
    assert (found <= x.clamp(max=1)).all() and torch.equal(found[x < 1e-4], x[x < 1e-4])
    assert len(programs) == 1


def test_numbers_and_constants_keep_all_their_digits(device, programs):
    numbers = 0.1, -1 / 3, 1e300, -1e-300, 5e-324, 0.0, math.pi, -7.0
    x, tree = torch.arange(9, dtype=torch.float64) + 0.1, 0.7
    for index in range(8):
        is_chosen = "logical_not", ("logical_or", ("lt", "x", index), ("lt", index + 0.1, "x"))
        tree = "where", is_chosen if index < 2 else ("eq", "x", index + 0.1), f"n{index}", tree
    assert mapped(tree, x.to(device), numbers=numbers).tolist() == [*numbers, 0.7]
    assert len(programs) == 1


@pytest.mark.slow
def test_a_long_sum_is_as_accurate_as_a_short_one(device, programs):
    case = Case("sum", ("mul", "x", "x"), shape=(1, 8, 1 << 12))
    x = case.tensors(device=device)["x"].detach() + 100
    true = x.double().square().sum(2, keepdim=True)
    torch.testing.assert_close(case.call({"x": x})[0].double(), true, rtol=2e-7, atol=0)
    assert kernels_of(programs) == {"elementwise", "totals"}
