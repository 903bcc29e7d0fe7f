"""Expressions around each norm, maps and sums, on the CPU's kernels and in the fallbacks."""

import math

import breadth
import expressions
import pytest
import torch
from expressions import MODELS, Case, check, drawn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from normkit._core import dispatch, expression
from normkit._core.fusion import MOST_OPERATIONS, Fusion
from normkit._core.primitives import PRIMITIVES
from normkit._core.slots import CHANNELS, ELEMENTS, POSITIONS, SAMPLE_CHANNELS
from normkit._cpu.layout import variant_of
from normkit._ops import GroupNorm, roles
from normkit.torch._kernels import planning, routes
from normkit.torch._operators import arguments

# The first eighteen have each kind in each layout.
SEEDS = breadth.slow_except(range(18), range(90))


@pytest.mark.parametrize("seed", SEEDS)
def test_drawn_expressions(seed, launches):
    check(drawn(seed))
    assert len(launches) >= 2


@pytest.mark.parametrize("seed", range(90))
def test_drawn_expressions_in_the_fallback(seed, launches, monkeypatch):
    monkeypatch.setattr(routes, "BACKEND", "framework")
    dispatch.clear()
    check(drawn(seed, shapes=[(2, 6, 7)]))
    assert not launches


@pytest.mark.parametrize("name", MODELS)
def test_a_backward_pass_that_is_differentiated_again(name):
    check(MODELS[name], torch.float32, create_graph=True)


@pytest.mark.parametrize("dtype", [torch.float32, breadth.slow(torch.bfloat16)], ids=str)
@pytest.mark.parametrize("shape", [(2, 6, 37), (2, 70, 2051), (19, 1100, 9), (300, 6, 2)], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_what_models_write(name, shape, dtype, launches):
    """The larger shapes are cut into bands and pieces, whose sums are merged."""
    check(MODELS[name]._replace(shape=shape), dtype)
    assert len(launches) >= 2


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("kind", breadth.slow_except(["group", "map"], expressions.KINDS))
def test_every_role_in_many_blocks(kind, channels_last):
    inner = "x" if kind in ("map", "sum") else "normalized"
    after = "mul", ("add", ("mul", inner, "t0"), "t1"), ("add", "t2", "t3")
    every_role = CHANNELS, SAMPLE_CHANNELS, POSITIONS, ELEMENTS
    before = "x" if inner == "x" else ("add", ("mul", "x", "t2"), ("mul", "t0", "t1"))
    for shape in (2, 1100, 150), (2, 34, 4099):
        check(Case(kind, after, before, every_role, shape=shape, channels_last=channels_last))


@pytest.mark.parametrize("keeps", [CHANNELS, SAMPLE_CHANNELS, POSITIONS])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_long_sum_is_rounded_once(keeps, channels_last):
    shape = (1, 1 << 20, 3) if keeps == POSITIONS else (1, 3, 1 << 20)
    case = Case("sum", ("abs", "x"), shape=shape, keeps=keeps, channels_last=channels_last)
    x = case.tensors()["x"].detach() + 100
    (found,) = case.call({"x": x})
    assert_close(found, x.double().sum_to_size(found.shape).float(), rtol=1.2e-7, atol=0)


@pytest.mark.parametrize("name", ["snake", "response sum", "layer scale"])
def test_through_the_custom_operators(name, launches):
    case = MODELS[name]

    def call(tensors):
        contexts = create_selective_checkpoint_contexts([])
        return checkpoint(case.call, tensors, use_reentrant=False, context_fn=lambda: contexts)

    with torch.profiler.profile() as profile:
        check(case, torch.float32, call=call)
    assert any(
        event.name.endswith("_backward") and "normkit" in event.name for event in profile.events()
    )
    assert launches


def test_batch_norm_beside_an_operand_per_sample_that_backward_does_not_read():
    after = "add", "normalized", "t0"
    check(Case("batch", after, roles=(SAMPLE_CHANNELS,), frozen=("t0",), channels_last=True))


def test_coefficients_of_constants_alone():
    check(Case("group", ("add", ("mul", ("mul", "normalized", 2.0), ("exp", 1.0)), 3.0)))


@pytest.mark.parametrize("keeps", [CHANNELS, SAMPLE_CHANNELS, POSITIONS])
def test_a_sum_of_relus_does_not_read_their_slopes_off_its_result(keeps):
    check(Case("sum", ("relu", ("add", "x", "t0")), roles=(ELEMENTS,), keeps=keeps))


@pytest.mark.parametrize("role", [CHANNELS, SAMPLE_CHANNELS])
@pytest.mark.parametrize("kind", ["group", "batch"])
def test_a_coefficient_with_an_operand_that_no_gradient_reaches(kind, role):
    factor = "where", ("lt", "t0", 0.0), "t1", 2.0
    after = "add", ("mul", "normalized", factor), ("detach", "t2")
    for shape in (2, 6, 37), (40, 6, 3):
        check(Case(kind, after, roles=(role, CHANNELS, CHANNELS), shape=shape))


@pytest.mark.parametrize("dtype", [torch.float64, breadth.slow(torch.float32)], ids=str)
def test_rows_are_rebuilt_from_their_statistics_bit_for_bit(dtype):
    """Measured again by a sweep that stores no second result, a variance can differ by a bit."""
    case = Case(
        "layer",
        ("add", ("mul", "normalized", "t2"), "t3"),
        before=("add", ("mul", "x", "t0"), "t1"),
        roles=(POSITIONS, ELEMENTS, CHANNELS, CHANNELS),
        shape=(30, 6, 6),
        stores=True,
    )
    tensors = case.tensors(dtype)
    y, _ = case.call(tensors)
    call = y.grad_fn.call
    named = call.forward(tensors)
    statistics = named["statistics"].clone()
    kept = dict(zip(call.problem.backward_plan.kept, call.kept(named), strict=True))
    assert torch.equal(call.rebuild(kept | {"statistics": statistics}), y)
    assert torch.equal(statistics, named["statistics"])


@pytest.mark.parametrize(("step", "can_rebuild"), [("add", True), ("mul", False)])
def test_moments_with_a_second_result_are_rebuilt_only_from_it(step, can_rebuild):
    """From x and t0, the product would be rounded in one pass and not in the other."""
    fusion = Fusion(expressions.build((step, "x", "t0")), stores=True)
    tensors = dict.fromkeys(("x", "t0"), torch.empty(2, 6, 37))
    attributes = {"groups": 2, "eps": 1e-5, "expressions": fusion, "tensor_roles": (ELEMENTS,)}
    op = arguments.check(GroupNorm, tensors, attributes)
    assert planning.problem_for(op, tensors, torch.float32, None).can_rebuild == can_rebuild


def test_only_the_second_result_is_used():
    case = MODELS["layer scale"]
    tensors = case.tensors()
    _, total = case.call(tensors)
    found = torch.autograd.grad(total.sum(), list(tensors.values()), allow_unused=True)
    true = (tensors["x"] + tensors["t2"] * tensors["t3"]).sum()
    assert_close(found, torch.autograd.grad(true, list(tensors.values()), allow_unused=True))


def test_the_second_result_needs_a_gradient_only_if_its_terms_do():
    case = MODELS["layer scale"]._replace(frozen=("x", "t2", "t3"))
    y, total = case.call(case.tensors())
    assert y.requires_grad and not total.requires_grad
    check(case)


def saved_elements(case):
    tensors, saved = case.tensors(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        results = case.call(tensors)
    named = tensors | dict(zip(("y", "total"), results, strict=False))
    large = {t.data_ptr() for t in saved if t.shape == case.shape}
    return {name for name, tensor in named.items() if tensor.data_ptr() in large}


def test_backward_keeps_only_what_its_expressions_read():
    assert saved_elements(MODELS["layer scale"]) == {"total", "t2"}
    assert saved_elements(MODELS["layer scale"]._replace(frozen=("t3",))) == {"total"}
    assert saved_elements(MODELS["per pixel"]) == {"x", "t2", "t3"}
    assert saved_elements(MODELS["masked shortcut"]) == {"x", "y"}


def test_a_new_number_compiles_nothing(launches):
    for slope in 0.5, 3.0:
        check(Case("map", ("sin", ("mul", "x", "n0")), numbers=(slope,)))
    first, _, second, _ = (program.run for program in launches)
    assert first.numbers != second.numbers and variant_of(first) == variant_of(second)


@pytest.mark.parametrize(("role", "barriers"), [(CHANNELS, 0), (ELEMENTS, 1)])
def test_only_a_norms_weight_and_bias_may_be_contracted(role, barriers, launches):
    check(Case("layer", ("add", ("mul", "normalized", "t0"), "t1"), roles=(CHANNELS, role)))
    assert repr(launches[0].run.constants["y"]).count("barrier") == barriers


def test_the_oracle_knows_every_primitive():
    assert set(expressions.NATIVE) == {name for name in PRIMITIVES if not name.startswith("_")}


def test_text_gives_the_same_fusion_again():
    deep = expression.operand("x")
    for _ in range(40):  # Written out, this would have 2⁴⁰ leaves.
        deep = deep * deep + math.inf
    fusion = Fusion(deep, expressions.build(MODELS["snake"].after), stores=True)
    assert Fusion.from_text(fusion.to_text()) == fusion != fusion._replace(before=deep + 1)


@pytest.mark.parametrize(
    ("shape", "role"),
    [
        ((), CHANNELS),
        ((6, 1, 1), CHANNELS),
        ((2, 1, 1, 1), SAMPLE_CHANNELS),
        ((2, 6, 1, 1), SAMPLE_CHANNELS),
        ((5,), POSITIONS),
        ((2, 1, 4, 5), POSITIONS),
        ((6, 4, 5), ELEMENTS),
    ],
)
def test_an_operand_gets_the_smallest_role_that_holds_it(shape, role):
    assert roles.role_for(shape, (2, 6, 4, 5), [1]) == role


def test_a_maps_channels_are_those_of_its_operands():
    x = 2, 6, 4, 5
    assert roles.channel_axes_for(x, (0, 1, 2, 3), [x]) == ()
    assert roles.channel_axes_for(x, (0, 2, 3, 1), [(6, 1, 1), (2, 6, 1, 1)]) == (1,)
    assert roles.channel_axes_for(x, (0, 1, 2, 3), [(5,), (2, 1, 1, 5)]) == (3,)


def too_long():
    tree = "x"
    for _ in range(MOST_OPERATIONS + 1):
        tree = "sin", tree
    return tree


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("map", too_long()), "33 operations, expected at most 32"),
        (Case("map", ("add", "x", "t0")), "expected the given operands"),
        (Case("map", ("add", "x", "normalized")), "only where there is a norm"),
        (Case("group", "x"), "the norm's result in `after`"),
        (Case("sum", "x", shape=(0, 3, 4)), "at least one element"),
    ],
)
def test_what_kernels_cannot_do_is_refused(case, message, launches):
    with pytest.raises(ValueError, match=message):
        case.call(case.tensors())
    assert not launches


def test_an_operand_must_have_the_shape_of_its_role():
    case = Case("map", ("add", "x", "t0"), roles=(SAMPLE_CHANNELS,))
    with pytest.raises(ValueError, match=r"t0 has shape \(6,\), expected \(2, 6\)"):
        case.call(case.tensors() | {"t0": torch.ones(6)})
