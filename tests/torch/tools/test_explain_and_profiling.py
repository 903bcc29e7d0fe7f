"""What `explain` and PyTorch's profiler report about a model's norms."""

import re
import sys
import warnings

import pytest
import torch
from torch import nn
from torch_models import calls

import normkit.torch as nk
import normkit.torch.functional as F


@pytest.fixture
def x():
    return torch.randn(2, 4, 6, 6, generator=torch.Generator().manual_seed(1))


def block(norm=None, activation=None):
    return nn.Sequential(nn.Conv2d(4, 4, 1), norm or nn.BatchNorm2d(4), activation or nn.SiLU())


def test_a_profile_names_each_call(x):
    with torch.profiler.profile(acc_events=True) as profile:
        F.group_norm(x, 2)
        F.rms_norm(x.requires_grad_(), 6).sum().backward()
    names = {event.name for event in profile.events()}
    assert {"normkit::group_norm", "normkit::rms_norm", "normkit::rms_normBackward"} <= names


def test_explain_takes_a_method_and_any_keyword(x):
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = block(nn.GroupNorm(2, 4))

        def decode(self, z, model):
            return self.layers(z) * model

    decoder = Decoder()
    printed = nk.explain(decoder.decode, x, model=2)
    assert "forward and backward" in printed and "and freeze" not in printed
    printed = nk.explain(decoder.eval().decode, z=x, model=2)
    assert "The whole model, forward:" in printed and "1 × group_norm + silu" in printed
    assert "and freeze" in printed and "line to write" in printed.splitlines()[-1]
    assert calls(decoder.layers, x) == []
    with pytest.raises(TypeError, match="model is a Tensor, expected a callable"):
        nk.explain(x)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's size from /proc")
def test_explain_reports_the_peak_of_each_way_to_save_memory():
    def layer():
        return nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 4, 1))

    model = nn.Sequential(*(layer() for _ in range(4)))
    printed = nk.explain(model, torch.randn(1, 4, 256, 256))  # 1 MiB
    table = printed.split("peak of the process")[1].split("The norms")[0]
    rows = re.findall(r"(\S.*?) +([\d.]+) +([\d.]+)\n", table)
    kept = {way: round(float(size)) for way, size, _ in rows}
    assert (kept["eager"], kept["patch"], kept["patch with recompute()"]) == (12, 8, 4)
    assert kept["eager with checkpoints on 4 blocks"] == 4
    assert float(rows[0][2]) > 6 and not any("forward" in vars(block) for block in model)


def test_explain_leaves_a_lazy_module_lazy(x):
    with warnings.catch_warnings(action="ignore"):
        model = nn.Sequential(nn.LazyConv2d(5, 1), nn.LazyBatchNorm2d())
    assert "batch_norm" in nk.explain(model, x)
    assert all(module.has_uninitialized_params() for module in model)
    assert model(torch.ones(2, 7, 3, 3)).shape == (2, 5, 3, 3)


@pytest.mark.parametrize("is_patched", [False, True])
def test_explain_leaves_a_weight_hook_as_it_was(is_patched, x):
    model = block()
    nn.utils.spectral_norm(model[0])
    if is_patched:
        nk.patch(model)
    (hook,) = model[0]._forward_pre_hooks.values()
    before = type(hook)
    assert "spectral_norm" in nk.explain(model, x)
    assert type(hook) is before


@pytest.mark.parametrize(
    ("patched", "compiled", "frozen", "best"),
    [
        (1, 1.2, 0.99, "eager"),
        (0.8, 0.79, 0.9, "patch"),
        (0.8, 0.6, 0.59, 'backend="normkit"'),
        (1.2, 1, 0.5, "and freeze"),
    ],
)
def test_the_line_to_write_is_the_simplest_of_the_fastest(patched, compiled, frozen, best):
    from normkit.torch._tools.explain import _best

    seconds = {"eager": 1, "patch": patched, 'backend="normkit"': compiled, "and freeze": frozen}
    assert _best({way: [each] * 4 for way, each in seconds.items()}) == best


def test_a_difference_inside_the_noise_is_none():
    from normkit.torch._tools.timing import verdict

    assert verdict([1, 1, 1, 1], [0.5, 0.8, 1.1, 0.7]) == "no difference"
    assert verdict([1, 1, 1, 1], [0.99] * 4) == "no difference"
    assert verdict([1, 1, 1, 1], [0.5, 0.5, 0.6, 0.4]) == "2.00× faster"
