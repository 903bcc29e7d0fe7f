"""The elementary functions over their whole domain, and gradients at their edges."""

import math

import pytest
import torch
from expressions import NATIVE, Case, natively
from torch.testing import assert_close

from normkit._core.slots import ELEMENTS

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, math.inf, -math.inf, math.nan]


def mapped(tree, x, *others):
    case = Case("map", tree, roles=(ELEMENTS,) * len(others), shape=(1, 1, len(x)))
    tensors = dict(zip(("x", "t0"), (t.view(case.shape) for t in (x, *others)), strict=False))
    return case.call(tensors)[0].view(-1)


def whole_domain(dtype):
    """Every binade with the subnormals, and more densely where functions change their method."""
    generator, info = torch.Generator().manual_seed(0), torch.finfo(dtype)
    uniform = torch.rand(20000, dtype=torch.float64, generator=generator)
    lowest, highest = math.log2(info.tiny) - 20, math.log2(info.max) - 1e-3
    sizes = [2 ** (lowest + uniform * (highest - lowest))]
    sizes += [uniform * limit for limit in (2, 10, 110, 750, 1e4, 2e5, 1e9)]
    sizes += [torch.arange(1, 20000, dtype=torch.float64) * (math.pi / 2)]
    return torch.cat([*sizes, *(-size for size in sizes), torch.tensor(EDGES)]).to(dtype)


def assert_within_ulps(found, true, ulps, floor=0.0):
    info = torch.finfo(found.dtype)
    rounded = true.to(found.dtype)
    true = torch.where(rounded.isinf(), rounded, true)
    atol = floor + ulps * info.eps * info.tiny
    assert_close(found.double(), true, rtol=ulps * info.eps, atol=atol, equal_nan=True)


@DTYPES
@pytest.mark.parametrize("name", ["exp", "full_exp2", "log", "tanh", "erf", "sqrt", "rsqrt"])
def test_relative_accuracy(name, dtype, launches):
    x = whole_domain(dtype)
    assert_within_ulps(mapped((name, "x"), x), NATIVE[name](x.double()), 4)
    assert launches


@DTYPES
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sine_and_cosine_of_any_argument(name, dtype):
    """Even next to a zero, the error is far below one rounding of 1."""
    x = whole_domain(dtype)
    floor = torch.finfo(dtype).eps / 1000
    assert_within_ulps(mapped((name, "x"), x), NATIVE[name](x.double()), 3, floor)


@DTYPES
@pytest.mark.parametrize("name", ["sigmoid", "normal_cdf"])
def test_absolute_accuracy_of_gates(name, dtype):
    x = whole_domain(dtype)
    assert_within_ulps(mapped((name, "x"), x), NATIVE[name](x.double()), 4, torch.finfo(dtype).eps)


@DTYPES
def test_powers(dtype):
    base = whole_domain(dtype)
    generator = torch.Generator().manual_seed(0)
    exponent = torch.randn(len(base), generator=generator).to(dtype) * 4
    exponent[::2] = exponent[::2].round()
    # Float64 has no wider type for the logarithm, whose error grows with the result's exponent.
    ulps = 1 if dtype == torch.float32 else 2000
    found = mapped(("pow", "x", "t0"), base, exponent)
    assert_within_ulps(found, base.double() ** exponent.double(), ulps)


@pytest.mark.parametrize(
    "tree",
    [
        *((name, "x", "t0") for name in ("pow", "maximum", "minimum", "div")),
        ("mul", ("abs", "x"), ("sqrt", "t0")),
        ("add", ("at_least", "x", 0.5), ("at_most", "t0", 2.0)),
        (
            "where",
            ("logical_or", ("eq", "x", "t0"), ("logical_not", ("le", "x", 1.0))),
            ("log", "x"),
            "t0",
        ),
    ],
    ids=lambda tree: tree[0],
)
def test_values_and_gradients_at_zeros_ties_infinities_and_nan(tree):
    pairs = torch.cartesian_prod(*[torch.tensor(EDGES)] * 2)
    x, other = (column.clone().requires_grad_() for column in pairs.T)
    found, true = mapped(tree, x, other), natively(tree, {"x": x, "t0": other})
    assert_close(found, true, equal_nan=True)
    gradients = [torch.autograd.grad(y.sum(), (x, other)) for y in (found, true)]
    assert_close(*gradients, equal_nan=True)
