"""The table of cases through Triton: on a GPU, or on CPU tensors under the interpreter."""

import math

import breadth
import cases
import chains
import extremes
import numpy as np
import pytest
import running_cases
import torch
from cases import assert_accurate
from hypothesis import given
from hypothesis import strategies as st
from torch_cases import differentiate, expected, function_of, leaves, results, to_array, to_tensor

import normkit.torch
import normkit.torch.functional as F
from normkit import _ops
from normkit._core import dispatch
from normkit._devices import self_check
from normkit._gpu.schedules import moments, rows, tiling
from normkit.torch import _private
from normkit.torch._kernels.memory import TorchMemory
from normkit.torch._operators import primitives
from normkit.torch._sharding.parts import Part

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on masked lanes

# A case for each branch of the launch rules: its forward launches, and settings that it must have.
BRANCHES = [
    (cases.group_norm((2, 8, 4, 4), 2), 1, {"planar": True, "vector": 4}),
    (cases.group_norm((1, 3, 5, 5), 1), 1, {"planar": True, "skewed": False}),
    (cases.group_norm((2, 8, 7, 7), 2, mean=1e4), 1, {"skewed": True}),
    (cases.group_norm((2, 24, 5, 5), 2, channels_last=True), 1, {"planar": False}),
    (cases.group_norm((70, 72), 2, "silu"), 1, {"many": False}),
    (cases.group_norm((2, 8200), 1), 1, {"many": True}),
    (cases.group_norm((2, 4, 6145), 2, "silu", mean=1e4), 2, {"skewed": True, "steps": 16}),
    (cases.group_norm((1, 320, 19, 9), 2, channels_last=True), 2, {"columns": 32, "steps": 3}),
    (cases.lrn((1, 70, 8, 8), 5), 1, {"halo": 2, "margin": 0}),
    (cases.lrn((2, 70, 9, 9), 4), 1, {"halo": 2, "margin": 4}),
    (cases.lrn((2, 1100, 3), 6, channels_last=True), 1, {"halo": 4, "planar": False}),
    (cases.lrn((1, 100, 6), 81), 1, {"halo": 0, "on_chip": True}),
    (cases.lrn((2, 130, 3), 81), 1, {"on_chip": False}),
    (cases.lrn((1, 1030, 2), 530, channels_last=True), 1, {"on_chip": False}),
    (cases.renorm((36, 75), 2.5, 0), 1, {"skewed": True}),
    (cases.renorm((4, 9001), 2.5, 0), 3, {"planar": True, "steps": 16}),
    (cases.renorm((3, 4, 131), 1, 1), 3, {"planar": True, "batch": 3}),
    (cases.renorm((200, 40), math.inf, 1), 3, {"planar": False}),
    (cases.weight_norm((90, 12, 11), 1), 3, {"group_size": 11}),
    (cases.group_norm((2, 4, 2051), 2, lengths=[2049, 7]), 2, {"skewed": True, "steps": 9}),
    (cases.batch_norm((3, 4, 49)), 2, {"pool": 3, "skewed": True, "depth": 2}),
    (cases.batch_norm((19, 4, 3), mean=1e4), 2, {"depth": 16, "stacks": 2}),
    (cases.batch_norm((2, 4, 81)), 2, {"depth": 1, "stacks": 2}),
    (cases.rows("add_layer_norm", (2, 300, 40), channel_axis=1), 1, {"many": True, "planar": True}),
    (cases.rows("rms_norm", (70, 100)), 1, {"many": False, "centered": False}),
    (cases.spectral_norm((3, 4, 700), 1), 3, {"planar": True, "batch": 3}),
]
BRANCH_CASES = [case for case, _, _ in BRANCHES]
EXTREME_BRANCHES = [
    cases.group_norm((1, 2, 4500), 1, eps=0.0),
    cases.rows("layer_norm", (1, 8200), eps=0.0),
]
if torch.cuda.is_available():  # The interpreter takes an hour over such a window in float64.
    EXTREME_BRANCHES.append(cases.lrn((1, 130, 2), 81))


@pytest.fixture
def replan(monkeypatch):
    """Change a launch rule's constant, so that a small tensor takes a large one's path."""
    dispatch.clear()
    monkeypatch.setattr(rows, "_PROGRAMS", 2)
    monkeypatch.setattr(moments, "_MOST_TICKETS", 3)
    yield lambda name, value: monkeypatch.setattr(tiling, name, value)
    dispatch.clear()


def check(case, device, dtype="float32", arrays=None):
    arrays, dy = arrays or case.arrays(dtype)
    found = results(case, arrays, dy, device=device)
    # The interpreter truncates to bfloat16, where a GPU rounds.
    roundings = 2 if device == "cpu" and dtype == "bfloat16" else 1
    assert_accurate(found, expected(case, arrays, dy), dtype, roundings)


# The interpreter takes minutes over the large cases, whose paths the branches above take too.
LARGE = [] if torch.cuda.is_available() else [pytest.mark.huge]
TYPED = [pytest.param(*pair, marks=LARGE if pair[0] in cases.LARGE else []) for pair in cases.TYPED]


@pytest.mark.parametrize(("case", "dtype"), TYPED, ids=str)
def test_matches_reference(case, dtype, device, programs):
    check(case, device, dtype)
    assert len(programs) == 2


@pytest.mark.parametrize(("case", "launches", "wanted"), BRANCHES, ids=map(str, BRANCH_CASES))
@pytest.mark.parametrize("long", [False, True])
def test_each_branch_of_the_launch_rules(case, launches, wanted, long, device, programs, replan):
    replan("_ENOUGH_PROGRAMS", 1)
    replan("_WAVES", 2)
    replan("NEEDS_64_BITS", 0 if long else 2**31)
    check(case, device)
    settings = programs[0][0].settings
    found = {**settings, **settings["T"]._asdict()}
    found |= settings["MODE"]._asdict() if "MODE" in settings else {}
    assert len(programs[0]) == launches and found["long"] == long
    assert {name: found[name] for name in wanted} == wanted


# In 16 bits: a case, and its forward tile's rows, columns and whether it is skewed.
LEAN_TILES = [
    (cases.group_norm((1, 3, 4000), 1, "silu"), (1, 2048, False)),
    (cases.group_norm((2, 4, 6001), 2, lengths=[4099, 7]), (1, 2048, True)),
    (cases.group_norm((1, 32, 19, 19), 1, channels_last=True), (64, 32, False)),
    (cases.group_norm((2, 8, 200), 2), (4, 256, False)),
    (cases.batch_norm((5, 32, 56)), (32, 64, False)),
    (cases.lrn((1, 40, 11, 11), 5), (32, 128, True)),
    (cases.weight_norm((6, 16, 11), 0), (8, 256, False)),
    (cases.renorm((100, 64), 2, 1), (32, 64, False)),
]


@pytest.mark.parametrize(("case", "wanted"), LEAN_TILES, ids=str)
def test_the_lean_tiles_of_16_bit_forward_passes(case, wanted, device, programs, replan):
    replan("_ENOUGH_PROGRAMS", 1)
    replan("_LEAN_FREE_LANES", 0)
    check(case, device, "float16")
    tile = programs[0][0].settings["T"]
    assert (tile.rows, tile.columns, tile.skewed) == wanted and tile.per_warp == tiling.LEAN_WARP


@pytest.mark.parametrize("case", BRANCH_CASES, ids=str)
def test_a_nan_spreads_as_in_the_reference_and_runs_repeat(case, device):
    arrays, dy = case.arrays()
    arrays[0][(-1,) * dy.ndim] = arrays[0][(0,) * dy.ndim] = math.nan
    first, second = (results(case, arrays, dy, device=device) for _ in range(2))
    for found, again, true in zip(first[:2], second, expected(case, arrays, dy), strict=False):
        np.testing.assert_array_equal(found, again)
        np.testing.assert_allclose(found, true, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("case", [c for c in BRANCH_CASES if len(c.arrays()[0]) > 1], ids=str)
def test_parameter_gradients_alone(case, device):
    arrays, dy = case.arrays()
    tensors = [to_tensor(arrays[0], device), *leaves(arrays[1:], device)]
    found = differentiate(function_of(case), tensors, to_tensor(dy, device))
    assert_accurate([to_array(t) for t in found[2:]], expected(case, arrays, dy)[2:])


@pytest.mark.parametrize("case", BRANCH_CASES[:7], ids=str)
def test_group_norm_of_a_constant_is_exactly_the_bias(case, device):
    x, weight, bias = (to_tensor(array, device) for array in case.arrays()[0])
    case = case._replace(attributes={**case.attributes, "activation": None})
    assert function_of(case)(x.fill_(100.1), weight, bias).movedim(1, -1).eq(bias).all()


@pytest.mark.parametrize("scale", [1e-36, 1e11, 3e25, "largest"])
@pytest.mark.parametrize("case", extremes.SMALL + EXTREME_BRANCHES, ids=str)
def test_the_ends_of_the_range(case, scale, device):
    arrays, dy = extremes.arrays_of(case, scale)
    extremes.assert_accurate(results(case, arrays, dy, device=device), expected(case, arrays, dy))


def tiny_limit(shape, axis):
    return cases.Case("renorm", shape, dict(p=2, axis=axis, max_norm=1e-35))


@pytest.mark.parametrize(
    ("case", "x_scale", "parameter_scale", "dy_scale"),
    [
        *(
            (cases.weight_norm((4, 3, 9), axis), x_scale, 1e30, dy_scale)
            for axis in (0, 2)
            for x_scale, dy_scale in [(3e-10, 1e-9), (1e8, 1e10)]
        ),
        *((tiny_limit((6, 19), axis), 1e8, 1, 1e20) for axis in (0, 1)),
        *((tiny_limit((6, 19), axis), 1e-30, 1, 1e-10) for axis in (0, 1)),
        *(
            (case, 1e8, 1, dy_scale)
            for case in (
                cases.group_norm((2, 6, 15), 3),
                cases.batch_norm((3, 5, 12)),
                cases.rows("layer_norm", (3, 19)),
                cases.weight_norm((4, 3, 9), 0),
                cases.spectral_norm((5, 3, 4), 0),
            )
            for dy_scale in (1e31, 1e-25)
        ),
    ],
    ids=str,
)
def test_coefficients_stay_in_range(case, x_scale, parameter_scale, dy_scale, device):
    (x, *parameters), dy = case.arrays()
    arrays = [x * x_scale, *(parameter * parameter_scale for parameter in parameters)]
    dy = dy * dy_scale
    extremes.assert_accurate(results(case, arrays, dy, device=device), expected(case, arrays, dy))


@pytest.mark.parametrize(("spread", "weight"), extremes.SPREADS_AND_WEIGHTS)
@pytest.mark.parametrize("case", extremes.WITH_COEFFICIENTS[::3], ids=str)
def test_an_extreme_weight(case, spread, weight, device):
    extremes.check_extreme_weight(case, spread, weight, device)


def test_a_distant_running_mean(device):
    extremes.check_distant_running_mean(F.batch_norm, device)


@pytest.mark.parametrize("activation", ["silu", None])
def test_input_far_from_the_running_statistics(activation, device):
    extremes.check_input_far_from_running_statistics(activation, device)


@pytest.mark.parametrize("eps", [1e-40, 1e-300])
@pytest.mark.parametrize("value", [0.0, 1e30])
@pytest.mark.parametrize("case", [BRANCH_CASES[0], BRANCH_CASES[4], extremes.SMALL[4]], ids=str)
def test_a_tiny_eps_is_not_zero(case, value, eps, device):
    x, weight, bias = (to_tensor(array, device) for array in case.arrays()[0])
    case = case._replace(attributes={**case.attributes, "activation": None, "eps": eps})
    assert function_of(case)(x.fill_(value), weight, bias).movedim(1, -1).eq(bias).all()


@pytest.mark.parametrize("activation", ["relu", "relu6", "hardswish"])
def test_activations_treat_nan_as_pytorch_does(activation, device):
    extremes.check_nan_gradients(activation, device)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("alpha", [1.0, -0.3])
def test_elu_keeps_its_digits_near_zero(alpha, dtype, device):
    extremes.check_elu(alpha, dtype, device)


@pytest.mark.parametrize("case", extremes.WEIGHTED, ids=str)
def test_an_infinite_weight_gives_infinities(case, device):
    extremes.check_infinite_weight(case, device)


def test_one_value_per_group_has_no_input_gradient(device):
    case = cases.group_norm((4, 6), 6)
    assert not results(case, *case.arrays(), device=device)[1].any()


@pytest.mark.parametrize("shape", [(4, 12), (4, 9000)])
def test_zero_and_infinite_slices(shape, device):
    for case in cases.weight_norm(shape, 0), cases.renorm(shape, 2.5, 0):
        arrays, dy = case.arrays()
        arrays[0][1] = 0
        check(case, device, arrays=(arrays, dy))
    arrays[0][2, 3] = math.inf
    np.testing.assert_allclose(
        results(case, arrays, dy, device=device)[0], expected(case, arrays, dy)[0], rtol=1e-5
    )


@pytest.mark.parametrize("case", cases.ONE_PER_KERNEL, ids=str)
def test_autocast_writes_float32_in_the_same_pass(case, device, programs, monkeypatch):
    widened = "group_norm", "layer_norm", "rms_norm", "local_response_norm", "renorm"
    widened += "weight_norm", "normalize"  # In float16, weight norm is not fused.
    if device == "cpu":  # Take CUDA's rule.
        rule = _private.autocast_widens
        monkeypatch.setattr(_private, "autocast_widens", lambda names, _: rule(names, "cuda"))
    arrays, dy = case.arrays("float16")
    with torch.autocast(device):
        found = differentiate(function_of(case), leaves(arrays, device), to_tensor(dy, device))
    dtype = "float32" if case.operator in widened else "float16"
    true = expected(case, arrays, dy)
    assert found[0].dtype == getattr(torch, dtype) and len(programs) == 2
    assert_accurate([to_array(found[0])], true[:1], dtype)
    assert_accurate([to_array(t) for t in found[1:]], true[1:], "float16")


@pytest.mark.parametrize("case", running_cases.CASES, ids=str)
def test_running_statistics(case, device, programs):
    running_cases.check_with_torch(case, device)
    assert len(programs) == 1


def test_the_sum_and_its_gradient(device, programs):
    x, residual, dy, dtotal = torch.randn(4, 5, 70, device=device)
    found, true = (
        [*pair, *torch.autograd.grad(pair, (x, residual), (dy, dtotal))]
        for pair in (
            F.add_rms_norm(x.requires_grad_(), residual.requires_grad_(), 70),
            (torch.rms_norm(x + residual, [70]), x + residual),
        )
    )
    torch.testing.assert_close(found, true)
    assert len(programs) == 2


@pytest.mark.parametrize(
    ("shape", "axis", "launches"), [((9, 75), 0, 1), ((3, 4, 131), 1, 3), ((20, 70), 1, 3)]
)
def test_renorm_in_place_skips_slices_within_the_limit(shape, axis, launches, device, programs):
    x = torch.rand(shape, device=device) / 100
    x.select(axis, 1).mul_(1000)
    true = torch.renorm(x, 2, axis, 1.0)
    # A slice with a NaN passes through. Any arithmetic would change a signalling one.
    last, signalling = x.view(torch.int32).view(-1)[-1:], 0x7F800001
    last.fill_(signalling)
    copy = F.renorm(x, 2, axis, 1.0)
    F.renorm(x, 2, axis, 1.0, inplace=True)
    assert last.item() == signalling and len(programs[1]) == launches
    for found in x, copy:
        torch.testing.assert_close(found.view(-1)[:-1], true.view(-1)[:-1])


def test_a_wide_group_is_merged_in_parts(device, programs):
    check(cases.group_norm((1, 150, 70), 1), device)
    assert programs[1][1].settings["parts"] == 19


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_row_does_not_depend_on_its_neighbours(dtype, device):
    case = cases.rows("layer_norm", (4, 200), mean=100)
    arrays, dy = case.arrays(dtype)
    usual = results(case, arrays, dy, device=device)
    arrays[0][1] = 100.1  # These two take the long way to their statistics.
    arrays[0][2] *= 1e25
    for found, before in zip(results(case, arrays, dy, device=device)[:2], usual, strict=False):
        np.testing.assert_array_equal(found[::3], before[::3])
    check(case, device, dtype, (arrays, dy))


def test_two_steps(device, programs):
    x, weight = torch.randn(2, 6, 50, device=device), torch.randn(6, device=device)
    statistics = F.group_statistics(x[..., 20:], 2, F.group_statistics(x[..., :20], 2))
    y = F.group_norm(x.requires_grad_(), 2, weight.requires_grad_(), statistics=statistics)
    true = torch.group_norm(x, 2, weight)
    torch.testing.assert_close(y, true)
    dx, dweight = torch.autograd.grad(y, (x, weight), x)
    torch.testing.assert_close(dweight, torch.autograd.grad(true, weight, x)[0])
    scale = (statistics.variance.float() + 1e-5).rsqrt().repeat_interleave(3, 1) * weight
    torch.testing.assert_close(dx, x * scale[..., None])
    assert len(programs) == 5


@breadth.draws(quick=4, full=40)
def test_drawn_chains(draws, device, programs):
    @draws
    @given(chains.cases_of_chains(), st.sampled_from(["float32", "float64", "float16"]))
    def check_drawn(case, dtype):
        arrays, dy = case.arrays(dtype)
        programs.clear()
        chains.assert_accurate(
            case, results(case, arrays, dy, device=device), expected(case, arrays, dy), dtype
        )
        assert len(programs) == 2

    check_drawn()


@pytest.mark.parametrize("case", BRANCH_CASES[:7] + BRANCH_CASES[-3:-1], ids=str)
def test_in_place_and_rebuilt_results_have_the_same_bits(case, device, programs):
    tensors = leaves(case.arrays()[0], device)
    with normkit.torch.recompute():
        y = function_of(case)(*tensors)
        kept, y = y.sin().grad_fn, y.detach().clone()
    assert torch.equal(kept._saved_self, y) and len(programs) == 2
    if "add" not in case.operator:
        with torch.no_grad():
            function_of(case._replace(attributes=case.attributes | {"inplace": True}))(*tensors)
        assert_accurate([to_array(tensors[0])], [to_array(y)])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
@pytest.mark.parametrize("reduction", list(self_check.SAMPLES)[::-1], ids=lambda r: r.__name__)
def test_the_kernels_pass_the_self_check(reduction, dtype, device, programs):
    samples = [sample for sample in self_check.SAMPLES[reduction] if sample.in_self_check]
    memory = TorchMemory(torch.empty(0).to(device).device)
    found = [self_check.errors(sample, dtype, memory, primitives) for sample in samples]
    assert all(share <= self_check._TOLERANCES[dtype] for each in found for share in each.values())
    assert len(programs) == 2 * len(samples)
    if len(samples) == 2:  # The second is split and merged.
        assert len(programs[0]) == 1 and len(programs[2]) > 1


def test_ranks_are_joined_by_one_kernel(device, programs):
    x = torch.randn(7, 130, 5, device=device) + 3
    running = {name: torch.ones(130, device=device) for name in ("running_mean", "running_var")}
    attributes, parts = {"training": True, "momentum": 0.25, "eps": 1e-05, "unbiased": False}, []
    for strip in x[:0], x[:2], x[2:]:
        part = Part(_ops.BatchNorm, {"x": strip, **running}, attributes)
        parts += [part.measure().flatten(), x.new_full([1], part.count, dtype=torch.float64)]
    programs.clear()
    whole = part.call.split.join(torch.cat(parts), 3, running)
    variance, mean = torch.var_mean(x, (0, 2), correction=0)
    found = whole[:-1:2].float(), whole[1::2].float(), *running.values()
    true = mean, variance, 0.75 + mean / 4, 0.75 + x.var((0, 2)) / 4
    torch.testing.assert_close(found, true)
    assert whole[-1] == 35 and [len(launches) for launches in programs] == [1]
