"""Local response norm's cut into pieces and lines, and its power from estimates."""

import breadth
import cases
import numpy as np
import pytest
from numpy_cases import results

import normkit.numpy as nk
from normkit._cpu import compiler, layout, target

# No grain divides these positions, so the last piece is short and its last line overlaps.
PLANAR = [(1, 3, 2113), (1, 19, 1291)]
CHANNELS_LAST = [(1, 3, 9001), (2, 70, 233), (1, 700, 31)]
SHAPES = pytest.mark.parametrize(
    ("shape", "channels_last"),
    [*((shape, False) for shape in PLANAR), *((shape, True) for shape in CHANNELS_LAST)],
    ids=str,
)


def assert_cut(launches):
    assert launches and all(program.run.settings["pieces"] > 1 for program in launches)


@SHAPES
@pytest.mark.parametrize("dtype", breadth.slow_except(["float32"], list(cases.DTYPES)))
def test_pieces_and_lines(shape, channels_last, dtype, launches):
    for size in 1, 2, 5, 40:
        case = cases.lrn(shape, size, channels_last=channels_last)
        arrays, dy = case.arrays(dtype)
        cases.assert_accurate(results(case, arrays, dy), case.expected(arrays, dy), dtype)
    assert_cut(launches)


@SHAPES
def test_nan_does_not_linger_in_tables(shape, channels_last, launches):
    case = cases.lrn(shape, 4, channels_last=channels_last)
    (x,), dy = case.arrays()
    x[:, 0, ::7] = x[:, -1, ::5] = np.nan
    for found, true in zip(results(case, [x], dy), case.expected([x], dy), strict=True):
        np.testing.assert_allclose(found, true, rtol=1e-5, atol=1e-6)
    assert_cut(launches)


def test_three_quarters_over_the_range_of_float32(launches):
    k = 2.0**-39
    x = np.exp2(np.linspace(-25, 22, 1 << 18)).astype("f").reshape(1, 1, -1)
    true = x * (k + x.astype("d") ** 2) ** -0.75
    found = nk.local_response_norm(x, 1, 1.0, 0.75, k)
    np.testing.assert_allclose(found, true, rtol=3e-7 if target.VECTOR_BITS >= 256 else 4e-7)
    assert [program.run.compute_dtype for program in launches] == ["float32"]


@pytest.mark.skipif(target.VECTOR_BITS < 256, reason="this processor takes exact roots")
def test_three_quarters_takes_no_root(launches):
    nk.local_response_norm(np.ones((1, 3, 64), "f"), 3)
    sweep = compiler.units(layout.variant_of(launches[0].run))[-1]
    code = target.machine().emit_assembly(compiler.optimized(sweep))
    assert "vrsqrt" in code and "vsqrt" not in code
