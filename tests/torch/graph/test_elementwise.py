"""Each row of the elementwise table against eager PyTorch, and the roundings between rows."""

import math
import platform
from collections.abc import Callable
from typing import NamedTuple

import breadth
import graphs
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import normkit.torch as nk
from normkit.torch._graph import elementwise

SIDE = 128  # A square of this side is large enough for a map.
DTYPES = torch.float32, torch.bfloat16, torch.float64, torch.float16
HALVES = torch.bfloat16, torch.float16


class Case(NamedTuple):
    row: str
    step: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    is_exact: bool = True  # whether its value has eager's bits, and not only its accuracy
    is_gate: bool = False  # whether its error is relative to 1 where its value is smaller
    unfused_in: tuple[torch.dtype, ...] = ()
    slope_ulps: float = 16  # the error of its first derivative


def function_case(name, home=torch, is_gate=False):
    return Case(name, lambda x, z: getattr(home, name)(x), is_exact=False, is_gate=is_gate)


def condition_case(name, condition):
    return Case(name, lambda x, z: torch.where(condition(x, z), x, -z))


def power_case(step):
    return Case("pow", step, is_exact=False, unfused_in=(torch.float64,))


CASES = {
    "x + z": Case("add", lambda x, z: x + z),
    "x + 0.3": Case("add", lambda x, z: x + 0.3),
    "add alpha": Case("add", lambda x, z: torch.add(x, z, alpha=0.3)),
    "x - z": Case("sub", lambda x, z: x - z),
    "0.3 - x": Case("sub", lambda x, z: 0.3 - x),
    "sub alpha": Case("sub", lambda x, z: torch.sub(x, z, alpha=0.3)),
    "rsub": Case("rsub", lambda x, z: torch.rsub(x, z, alpha=0.3)),
    "x * z": Case("mul", lambda x, z: x * z),
    "0.3 * x": Case("mul", lambda x, z: 0.3 * x),
    "mul(0.3, x)": Case("mul", lambda x, z: torch.mul(0.3, x)),
    "signed zeros": Case("mul", lambda x, z: torch.where(z > 0, x * -0.0, z * 0.0)),
    "x / z": Case("div", lambda x, z: x / z),
    "x / 0.3": Case("div", lambda x, z: x / 0.3),
    "0.3 / x": Case("div", lambda x, z: 0.3 / x),
    "div(0.3, x)": Case("div", lambda x, z: torch.div(0.3, x)),
    "addcmul": Case("addcmul", lambda x, z: torch.addcmul(x, z, x, value=0.3)),
    "neg": Case("neg", lambda x, z: -x),
    "abs": Case("abs", lambda x, z: x.abs()),
    "reciprocal": Case("reciprocal", lambda x, z: x.reciprocal()),
    "x ** -1": Case("reciprocal", lambda x, z: x**-1),
    "x ** 2": Case("square", lambda x, z: x**2),
    "x ** 3": Case("cube", lambda x, z: x**3),
    "x ** -2": Case("rsquare", lambda x, z: x**-2, unfused_in=HALVES),
    "x ** 0.5": Case("sqrt", lambda x, z: x**0.5, is_exact=False, unfused_in=(torch.float16,)),
    "x ** -0.5": Case("rsqrt", lambda x, z: x**-0.5, is_exact=False, unfused_in=(torch.float16,)),
    "x ** -0.0": Case("pow", lambda x, z: x**-0.0, unfused_in=DTYPES),
    "x ** 1": power_case(lambda x, z: x**1),
    "x ** -3": power_case(lambda x, z: x**-3),
    "x ** 1.25": power_case(lambda x, z: x**1.25),
    "1.3 ** x": power_case(lambda x, z: 1.3**x),
    "x ** z": power_case(lambda x, z: x**z),
    **{name: function_case(name) for name in ("sqrt", "rsqrt", "exp", "exp2", "log", "erf")},
    **{name: function_case(name, is_gate=True) for name in ("sin", "cos", "tanh", "sigmoid")},
    **{name: function_case(name, F, is_gate=True) for name in ("silu", "gelu", "mish")},
    # PyTorch's own slope loses digits, where it subtracts a tanh from 1.
    "gelu_tanh": Case(
        "gelu_tanh",
        lambda x, z: F.gelu(x, approximate="tanh"),
        is_exact=False,
        is_gate=True,
        slope_ulps=64,
    ),
    "hardswish": function_case("hardswish", F, is_gate=True),
    "hardsigmoid": Case("hardsigmoid", lambda x, z: F.hardsigmoid(x)),
    "relu": Case("relu", lambda x, z: x.relu()),
    "relu6": Case("relu6", lambda x, z: F.relu6(x)),
    "leaky_relu": Case("leaky_relu", lambda x, z: F.leaky_relu(x, 0.3)),
    "elu": Case("elu", lambda x, z: F.elu(x, 0.3), is_exact=False),
    "negative elu": Case("elu", lambda x, z: F.elu(x, -1.7), is_exact=False),
    "hardtanh": Case("hardtanh", lambda x, z: F.hardtanh(x, -0.3, 0.3)),
    "clamp": Case("clamp", lambda x, z: x.clamp(-0.3, 0.3)),
    "clamp to zero": Case("clamp", lambda x, z: x.clamp(min=0)),
    "crossed limits": Case("clamp", lambda x, z: x.clamp(2, -3)),
    "equal limits": Case("clamp", lambda x, z: x.clamp(2, 2)),
    "infinite limit": Case("clamp", lambda x, z: x.clamp_max(math.inf)),
    "NaN as min": Case("clamp", lambda x, z: x.clamp(min=math.nan)),
    "NaN as max": Case("clamp", lambda x, z: x.clamp(0, math.nan)),
    # PyTorch's vector and scalar code give different signs to the larger of two zeros.
    "maximum": Case("maximum", lambda x, z: torch.maximum(x, z) + 0.0),
    "minimum": Case("minimum", lambda x, z: torch.minimum(x, z) + 0.0),
    "where": Case("where", lambda x, z: torch.where(z > 0, x, 0.3) + z),
    "masked_fill": Case("masked_fill", lambda x, z: x.masked_fill(z > 0, 0.3) + z),
    "to": Case("to", lambda x, z: x.half().bfloat16().to(x.dtype), unfused_in=(torch.float64,)),
    "expand": Case("expand", lambda x, z: x * z[:1].detach().expand(SIDE, SIDE)),
    "lt": condition_case("lt", lambda x, z: x < z),
    "le": condition_case("le", lambda x, z: x <= 0.3),
    "gt": condition_case("gt", lambda x, z: x > 0.3),
    "ge": condition_case("ge", lambda x, z: x >= z),
    "eq": condition_case("eq", lambda x, z: x == z),
    "ne": condition_case("ne", lambda x, z: x != z),
    "logical_and": condition_case("logical_and", torch.logical_and),
    "logical_or": condition_case("logical_or", torch.logical_or),
    "logical_not": condition_case("logical_not", lambda x, z: torch.logical_not(x)),
    "and_": condition_case("and_", lambda x, z: (x > 0) & (z > 0)),
    "or_": condition_case("or_", lambda x, z: (x > 0) | (z > 0)),
    "invert": condition_case("invert", lambda x, z: ~(x > z)),
}
QUICK = {
    torch.float32: ["x ** -2", "x ** -0.5", "0.3 / x", "add alpha", "NaN as min", "minimum"],
    torch.float64: ["elu"],
    torch.bfloat16: ["x + 0.3", "x ** 3"],
}


def test_every_row_has_a_case():
    assert {case.row for case in CASES.values()} == set(elementwise.ROWS)


def edge_pairs(dtype):
    """Returns x and z with every pair of special values, and ordinary ones in the rest."""
    info = torch.finfo(dtype)
    sizes = [0, 1, 2, 3, 6, 0.3, 0.5, 3 - 2 * info.eps, 1e-4, 1e-11, 20, 100, 127.75, 140, 1e11]
    sizes += [info.tiny / 4, info.tiny, info.max, math.inf]
    edges = torch.tensor(sizes, dtype=torch.float64)
    edges = torch.cat([edges, -edges, torch.tensor([math.nan])])
    pairs = torch.randn(SIDE * SIDE, 2, dtype=torch.float64) * 3
    pairs[: len(edges) ** 2] = torch.cartesian_prod(edges, edges)
    return [column.reshape(SIDE, SIDE).to(dtype).contiguous() for column in pairs.T]


class Spy:
    """The back end, which notes the operations that it is given and those that it leaves."""

    def __init__(self):
        self.given, self.left = set(), set()

    def __call__(self, module, inputs):
        self.given |= set(graphs.names_of(module.graph))
        run = nk.backend(module, inputs)
        self.left |= set(graphs.names_of(module.graph)) & set(elementwise.ROWS)
        return run


def derivatives(function, inputs, has_second):
    """Returns the value and its derivatives by name. Kernels compute those named "first"."""
    leaves = {name: each.clone().requires_grad_() for name, each in inputs.items()}
    y = function(**leaves)
    dy = torch.tensor([1.0, -0.5], dtype=y.dtype).repeat(SIDE, SIDE // 2)

    def gradients(label, of, **options):
        found = [torch.zeros_like(y)] * len(leaves)
        if of.requires_grad:
            options |= {"retain_graph": True, "materialize_grads": True}
            found = torch.autograd.grad(of, list(leaves.values()), dy, **options)
        return {f"{label} by {name}": each for name, each in zip(leaves, found, strict=True)}

    found = {"value": y} | gradients("first", y) | gradients("traced first", y, create_graph=True)
    if has_second:
        for name in leaves:
            found |= gradients(f"second of {name}", found[f"traced first by {name}"])
    return {name: each.detach() for name, each in found.items()}


def has_same_bits(found, true):
    return (found == true) & (found.signbit() == true.signbit()) | (found.isnan() & true.isnan())


def is_near(case, label, found, true):
    if case.row == "hardsigmoid" and found.dtype == torch.float64:
        found = found.float()  # PyTorch's slope is the float32 nearest to 1/6.
    by_kind = {"value": 4, "second": 8 * case.slope_ulps}
    ulps = by_kind.get(label.split()[0], case.slope_ulps)
    if found.dtype in HALVES:
        ulps = 1 if label == "value" else 4
    info, true = torch.finfo(found.dtype), true.to(found.dtype).double()
    atol = ulps * info.eps * (1.0 if case.is_gate else info.tiny)
    return torch.isclose(found.double(), true, ulps * info.eps, atol, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, dtype) if name in QUICK.get(dtype, []) else breadth.slow(name, dtype)
        for dtype in DTYPES
        for name in CASES
    ],
    ids=str,
)
def test_a_row_has_eagers_value_and_two_derivatives(name, dtype, launches):
    case, spy = CASES[name], Spy()

    def function(x, z, ones):
        """The gradient of `ones` shows the value that the backward pass recomputes."""
        return case.step(x, z) * ones

    def results(way, own_dtype):
        inputs = {"x": x.to(own_dtype), "z": z.to(own_dtype)}
        inputs["ones"] = torch.ones_like(inputs["x"])
        return derivatives(way, inputs, has_second=case.row != "hardsigmoid")  # PyTorch has none.

    x, z = edge_pairs(dtype)
    found = results(torch.compile(function, backend=spy), dtype)
    assert case.row in spy.given
    if dtype in case.unfused_in:
        assert case.row in spy.left
    else:
        assert not spy.left and len(launches) >= 2

    eager = results(function, dtype)
    wider = [each for each in (torch.float32, torch.float64) if each.itemsize > dtype.itemsize]
    references = [eager, *(results(function, each) for each in wider)]
    for label, own in found.items():
        if label == "value" and case.is_exact:
            is_right = has_same_bits(own, eager[label])
        else:
            # Where one of eager's inner steps overflows or cancels, a better result is right too.
            is_right = torch.stack([is_near(case, label, own, r[label]) for r in references]).any(0)
            is_huge = x.abs() == torch.finfo(dtype).max
            if case.row == "mish" and label != "value":  # PyTorch's derivatives take exp(x).
                is_huge |= x >= 100
            is_right |= is_huge & ~eager[label].isfinite() & own.isfinite()
        if label.startswith("second"):
            is_right |= x.isnan() & own.isfinite()  # There it depends on how a kink is tested.
        shown = torch.stack([x, z, own, eager[label]], -1)[~is_right]
        assert is_right.all(), f"{label}: x, z, ours and eager's are {shown[:4].tolist()}"


def fully_fused(function, *inputs, dynamic=None):
    spy = Spy()
    found = torch.compile(function, backend=spy, dynamic=dynamic)(*inputs)
    assert spy.given and not spy.left
    return found


def assert_equal(found, true):
    assert_close(found, true, rtol=0, atol=0, equal_nan=True)


ELUS = {
    "inplace=True": (lambda x: F.elu(x, 0.5, inplace=True), True),
    "elu_": (F.elu_, True),
    "elu_ with alpha": (lambda x: F.elu_(x, alpha=0.5), True),
    "scale by position": (lambda x: F.elu_(x, 0.5, 2.0), False),
    "scale": (lambda x: F.elu_(x, scale=2.0), False),
    "input_scale": (lambda x: F.elu_(x, input_scale=2.0), False),
    "aten's": (lambda x: torch.ops.aten.elu(x, 0.5, 2.0, 3.0), False),
}


@pytest.mark.parametrize("name", ELUS)
def test_elu_is_fused_unless_it_is_scaled(name):
    (step, is_fused), spy = ELUS[name], Spy()

    def function(x):
        return step(x * 2 + 1)

    x = torch.randn(SIDE, SIDE, dtype=torch.float64, requires_grad=True)
    found, true = torch.compile(function, backend=spy)(x), function(x)
    assert ("elu" in spy.given) == is_fused and not (is_fused and spy.left)
    assert_close(found, true)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, true)))


def test_the_deviation_of_a_flat_image_is_zero():
    def deviation(mean_square, mean):
        return (mean_square - mean * mean).sqrt()

    x = torch.rand(SIDE, SIDE, 1, 1).expand(-1, -1, 2, 2)
    assert not fully_fused(deviation, F.avg_pool2d(x * x, 2), F.avg_pool2d(x, 2)).any()


ENDS_IN_A_PRODUCT = {
    "silu": F.silu,
    "rms_norm": lambda x: F.rms_norm(x, [SIDE]),
    "weight": lambda x: F.rms_norm(x, [SIDE], torch.linspace(1, 2, SIDE)),
    "gelu": F.gelu,
    "hardswish": F.hardswish,
    "elu": lambda x: F.elu(x, 0.3),
    "exp": torch.exp,
    "cube": lambda x: x**3,
}


@pytest.mark.parametrize("name", breadth.slow_after(2, ENDS_IN_A_PRODUCT))
def test_a_step_less_its_stored_result_is_zero(name):
    step, x = ENDS_IN_A_PRODUCT[name], torch.randn(SIDE, SIDE)
    stored = fully_fused(lambda x: -step(x), x)
    assert not fully_fused(lambda x, stored: step(x) + stored, x, stored).any()


def test_the_backward_pass_rounds_each_step_too():
    """A tie shares the gradient of a maximum, and two opposite gradients leave none."""

    def function(x, z, product, zeros):
        return torch.maximum(x * z - product, zeros)

    x, z, w = (torch.randn(SIDE, SIDE, requires_grad=True) for _ in range(3))
    inputs, dy = (x, z, (x * z).detach(), torch.zeros(SIDE, SIDE)), torch.randn(SIDE, SIDE)
    found, true = fully_fused(function, *inputs), function(*inputs)
    assert_equal(*(torch.autograd.grad(y, x, dy) for y in (found, true)))
    opposite = fully_fused(lambda w, z, minus_z: w * z + w * minus_z, w, z, -z)
    assert not torch.autograd.grad(opposite, w, dy)[0].any()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="PyTorch's choice differs elsewhere")
def test_the_larger_of_two_zeros_is_the_second():
    def function(x, z):
        return 1 / torch.maximum(x, z) + 1 / torch.minimum(x, z)

    x = torch.tensor([0.0, -0.0]).repeat(SIDE, SIDE // 2)
    assert_equal(fully_fused(function, x, -x), function(x, -x))


def test_a_sum_of_opposite_products_is_zero():
    x, z = torch.randn(2, 1, SIDE * SIDE)
    inputs = torch.cat([x, -x]), torch.cat([z, z])
    assert not fully_fused(lambda x, z: (x * z).sum(0), *inputs).any()


def test_steps_beside_a_group_norm_are_rounded_to_16_bits():
    def function(x, z, square):
        return F.group_norm(x, 2) * (z * z - square)

    x, z = torch.randn(2, 2, 4, 64, dtype=torch.bfloat16)
    assert not fully_fused(function, x, z, z * z).any()


def near(*points, dtype):
    """Returns a square of values at every small distance from these points."""
    count = SIDE * SIDE // (2 * len(points))
    distances = torch.logspace(-20, -1, count, dtype=torch.float64)
    around = [point + sign * distances for point in points for sign in (1, -1)]
    return torch.cat(around).view(SIDE, SIDE).to(dtype)


MARGINS = {
    "1 - cos": (lambda x: 1 - x.cos().abs(), (0, math.pi)),
    "1 - sin": (lambda x: 1 - x.sin().abs(), (math.pi / 2, -7.5 * math.pi)),
    "x - sin": (lambda x: x.abs() - x.sin().abs(), (0,)),
    "x - tanh": (lambda x: x.abs() - x.tanh().abs(), (0,)),
    "1 - tanh": (lambda x: 1 - (1 / x).tanh().abs(), (0,)),
    "1 - erf": (lambda x: 1 - (1 / x).erf().abs(), (0,)),
    "1 - sigmoid": (lambda x: 1 - (1 / x.abs()).sigmoid(), (0,)),
    "exp - 1": (lambda x: x.abs().exp() - 1, (0,)),
    "x - 1 - log": (lambda x: x - 1 - x.log(), (1,)),
}


@pytest.mark.parametrize("dtype", [torch.float32, breadth.slow(torch.float64)], ids=str)
@pytest.mark.parametrize("name", breadth.slow_after(1, MARGINS))
def test_a_function_reaches_its_bound_and_does_not_pass_it(name, dtype):
    margin, points = MARGINS[name]
    x = near(*points, dtype=dtype)
    found, true = fully_fused(margin, x), margin(x)
    assert (found >= 0).all()
    # The two may round differently for a few values, where the margin stops being zero.
    assert ((found == 0) != (true == 0)).float().mean() < 0.01 < (true == 0).float().mean()


OTHER_DTYPES = {
    "integers": lambda: torch.randint(250, 5000, (SIDE,)),
    "a float32 scalar": lambda: torch.tensor(1.2345),
    "a float64 scalar": lambda: torch.tensor(1.2345, dtype=torch.float64),
    "one integer": lambda: torch.tensor([2053], dtype=torch.int32),
    "bytes": lambda: torch.randint(256, (SIDE,), dtype=torch.uint8),
    "a mask": lambda: torch.rand(SIDE) < 0.5,
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, breadth.slow(torch.float16)], ids=str)
@pytest.mark.parametrize("name", breadth.slow_after(2, OTHER_DTYPES))
def test_an_operand_of_another_dtype_is_converted_as_eager_converts_it(name, dtype):
    def function(x, other):
        return (other * x + other) / other - (x / 64) * other

    inputs = torch.randn(SIDE, SIDE, dtype=dtype), OTHER_DTYPES[name]()
    assert_equal(fully_fused(function, *inputs), function(*inputs))


def test_a_change_in_place_is_computed_in_the_wider_dtype():
    def function(x, other):
        return (-x).mul_(other).add_(other)

    inputs = torch.randn(SIDE, SIDE, dtype=torch.bfloat16), torch.randn(SIDE)
    assert_equal(fully_fused(function, *inputs), function(*inputs))


def test_a_comparison_with_float64_is_not_made_in_float32():
    def function(x, tenth):
        return torch.where(x > tenth, x, -x) * 2

    inputs = torch.full((SIDE, SIDE), 0.1), torch.full((SIDE,), 0.1, dtype=torch.float64)
    assert_equal(graphs.compiled(function)(*inputs), function(*inputs))


def test_a_changing_number_is_rounded_and_may_become_nan(launches):
    x = torch.randn(SIDE, SIDE, dtype=torch.bfloat16)
    for each in lambda x, limit: -(x + limit), lambda x, limit: -x.clamp(min=limit):
        ours = graphs.compiled(each, dynamic=True)
        for limit in 0.3, 1.2345, math.nan:
            assert_equal(ours(x, limit), each(x, limit))
    assert len(launches) == 6


def test_a_changing_exponent_has_eagers_special_cases():
    def function(x, exponent):
        return -(x**exponent)

    (x, _), spy = edge_pairs(torch.float32), Spy()
    ours = torch.compile(function, backend=spy, dynamic=True)
    for exponent in 1.25, 0.5, -2.0:
        assert_close(ours(x, exponent), function(x, exponent), rtol=2e-7, atol=0, equal_nan=True)
    assert "pow" in spy.left
