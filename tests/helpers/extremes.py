"""Finite input at the ends of float32's range, for every front end and device."""

import math

import cases
import numpy as np
import torch
import torch_cases

from normkit._reference.activations import activate
from normkit.torch import functional

# The last takes the largest value to 3e38, so that differences and norms overflow too.
SCALES = [1e-36, 1e-25, 1e-13, 1e11, 1e18, 3e25, "largest"]

SMALL = [
    cases.group_norm((2, 6, 3, 5), 3, "silu", eps=0.0),
    cases.group_norm((2, 12, 3, 2), 2, channels_last=True, mean=3.0),
    cases.group_norm((5, 20), 2, eps=1e-60),
    cases.instance_norm((3, 4, 10), lengths=[10, 3, 7], eps=1e-60, modulated=True),
    cases.batch_norm((3, 5, 3, 4), eps=0.0),
    cases.rows("layer_norm", (3, 4, 19), eps=0.0),
    cases.rows("rms_norm", (2, 5, 3, 4), channel_axis=1, eps=1e-60),
    cases.normalize((3, 4, 19), 2, -1, eps=1e-30),
    cases.normalize((3, 4, 19), 2, -1),
    cases.lrn((2, 7, 3, 3), 5),
    cases.lrn((2, 11, 2, 2), 4, beta=0.6, channels_last=True),
    cases.Case("local_response_norm", (2, 5, 9), dict(size=3, alpha=1.0, beta=0.5, k=0.0)),
    *(
        cases.Case("renorm", (6, 19), dict(p=p, axis=axis, max_norm=limit))
        for p, axis, limit in [(2, 0, 1.0), (1, 1, 1e-27), (3, 0, 1e3), (math.inf, 0, 0.01)]
    ),
    cases.weight_norm((4, 3, 5), 0),
    cases.weight_norm((4, 3, 9), 2),
    cases.spectral_norm((5, 3, 4), 0),
]
# These are split into blocks and merged, on a CPU or on a GPU.
SPLIT = [
    cases.group_norm((1, 3, 70001), 1, eps=0.0),
    cases.batch_norm((3, 2, 30001), eps=0.0),
    cases.rows("layer_norm", (5, 20001), eps=0.0),
    cases.weight_norm((70, 130, 11), None),
]


def arrays_of(case, scale, dtype="float32"):
    (x, *parameters), dy = case.arrays(dtype)
    wide = x.astype("d")
    scale = 3e38 / abs(wide).max() if scale == "largest" else scale
    return [(wide * scale).astype(x.dtype), *parameters], dy


def assert_accurate(found, true, dtype="float32", roundings=1):
    """As `cases.assert_accurate`, but for results that are too small for a normal float32."""
    held = [index for index, t in enumerate(true) if t is None or not 0 < abs(t).max() < 1e-36]
    for index in set(range(len(true))) - set(held):
        np.testing.assert_allclose(found[index].astype("d"), true[index], 0.01, 1e-38)
    cases.assert_accurate([found[i] for i in held], [true[i] for i in held], dtype, roundings)


WEIGHTED = [
    cases.group_norm((2, 6, 35), 3, mean=3.0),
    cases.group_norm((1, 4, 9001), 2, mean=3.0),
    cases.instance_norm((2, 6, 5, 7), channels_last=True),
    cases.batch_norm((3, 5, 12)),
    cases.batch_norm((3, 5, 12), training=False),
    cases.rows("layer_norm", (3, 4, 19)),
    cases.rows("rms_norm", (3, 4, 19)),
]


WITH_COEFFICIENTS = [
    cases.group_norm((2, 6, 35), 3),
    cases.group_norm((1, 4, 70001), 1),
    cases.instance_norm((2, 6, 5, 7), channels_last=True),
    cases.batch_norm((3, 5, 12)),
    cases.rows("layer_norm", (3, 4, 19)),
]
# The weight divided by the spread leaves float32's range, and the result does not.
SPREADS_AND_WEIGHTS = [(1e-2, 1e37), (1e9, 1e-35)]


def check_extreme_weight(case, spread, weight, device):
    (x, gain, bias), dy = case.arrays()
    arrays = [x * np.float32(spread), gain * np.float32(weight), bias * np.float32(weight)]
    dy = dy * np.float32(spread * spread)
    found = torch_cases.results(case, arrays, dy, device=device)
    assert_accurate(found, case.expected(arrays, dy))


def check_distant_running_mean(function, device="cpu"):
    """x - mean overflows, but the result does not. `function` is called as `batch_norm` is."""
    x = torch.tensor([3e38, -1e38], device=device).repeat(2, 2, 4)
    mean = x.new_tensor([-3e38, 3e38])
    for variance in x.new_tensor([[100.0, 1e30], [100.0, 1e4]]):
        true = (x.double() - mean.double()[:, None]) / variance.double().sqrt()[:, None]
        found = function(x, mean, variance, eps=0)
        torch.testing.assert_close(found, true.float(), rtol=1e-6, atol=0)


def check_input_far_from_running_statistics(activation, device="cpu"):
    """The standardized input overflows, but a small weight brings every result back in range."""
    generator = torch.Generator().manual_seed(0)
    # A channel has one sign, so that no sum cancels and each value has a relative bound.
    x = torch.rand(2, 4, 9, generator=generator) * torch.tensor([[3e38], [3e38], [-3e38], [3e38]])
    dy = torch.rand(x.shape, generator=generator) * 1e-10
    running = torch.ones(4), torch.tensor([1e-6, 1e-2, 1e-6, 100.0])
    trained = x, torch.tensor([1e-10, -1e-4, 0.0, 0.5]), torch.ones(4)

    def by_normkit(x, weight, bias):
        mean, variance = (t.to(device) for t in running)
        return functional.batch_norm(x, mean, variance, weight, bias, activation=activation)

    def by_pytorch(x, weight, bias):
        mean, variance = (t.double() for t in running)
        y = torch.nn.functional.batch_norm(x, mean, variance, weight, bias)
        return torch_cases.activate(y, activation)

    in_float64 = [t.double().requires_grad_() for t in trained]
    on_device = [t.to(device).requires_grad_() for t in trained]
    expected = torch_cases.differentiate(by_pytorch, in_float64, dy)
    found = torch_cases.differentiate(by_normkit, on_device, dy.to(device))
    for value, true in zip(found, expected, strict=True):
        torch.testing.assert_close(value.cpu().double(), true, rtol=2e-6, atol=0)


def check_infinite_weight(case, device):
    arrays, dy = case.arrays()
    arrays[1][:2] = math.inf, -math.inf
    with np.errstate(all="ignore"):
        true = case.expected(arrays, dy)[0]
    found = torch_cases.results(case, arrays, dy, device=device)[0]
    assert np.isinf(true).any() and not np.isnan(true).any()
    np.testing.assert_allclose(found, true, atol=1e-4)


def elu_inputs(dtype):
    """Returns special values, and values of every size on both sides of zero."""
    info = np.finfo(dtype)
    sizes = [np.geomspace(info.tiny * 8, 800, 2000), np.linspace(0, 4, 2000), [info.max, math.inf]]
    return np.concatenate([*sizes, *map(np.negative, sizes), [math.nan]]).astype(dtype)


def assert_is_elu(found, z, alpha):
    """Asserts a relative error of a few ulps, and that a zero keeps its sign."""
    true, _ = activate(z.astype(np.float64), ("elu", alpha))
    assert found.dtype == z.dtype
    np.testing.assert_allclose(found, true, rtol=4 * np.finfo(z.dtype).eps, atol=0)
    np.testing.assert_array_equal(np.signbit(found[z == 0]), np.signbit(z[z == 0]))


def check_elu(alpha, dtype, device):
    """Checks a kernel's value and slope, after a norm that changes no value."""
    z = elu_inputs(dtype)
    x = torch.tensor(z, device=device).reshape(1, 1, -1).requires_grad_()
    running = x.new_zeros(1), x.new_ones(1)
    y = functional.batch_norm(x, *running, eps=0, activation=("elu", alpha))
    plain = functional.batch_norm(x, *running, eps=0)  # The norm decides the sign of a zero.
    assert_is_elu(*(each.detach().cpu().numpy().ravel() for each in (y, plain)), alpha)
    wide = x.detach().double().requires_grad_()
    (true,) = torch.autograd.grad(torch.nn.functional.elu(wide, alpha).sum(), wide)
    info, is_number = np.finfo(dtype), ~x.isnan()  # PyTorch has two slopes at NaN.
    for has_graph in False, True:
        (found,) = torch.autograd.grad(y.sum(), x, retain_graph=True, create_graph=has_graph)
        torch.testing.assert_close(
            found[is_number].double(), true[is_number], rtol=4 * info.eps, atol=info.tiny
        )


def check_nan_gradients(activation, device):
    """A NaN at the activation's input, and an infinite gradient where it is flat."""
    x = torch.tensor([math.nan, -5.0, 1.0, 7.0], device=device).repeat(16).reshape(1, 1, 64)
    dy = torch.tensor([2.0, math.inf, 3.0, math.inf], device=device).repeat(16).reshape(x.shape)
    running = x.new_zeros(1), x.new_ones(1)
    (true,) = torch.autograd.grad(torch_cases.activate(x.requires_grad_(), activation), x, dy)
    y = functional.batch_norm(x, *running, eps=0, activation=activation)
    for has_graph in False, True:
        (found,) = torch.autograd.grad(y, x, dy, retain_graph=True, create_graph=has_graph)
        torch.testing.assert_close(found, true, equal_nan=True)
