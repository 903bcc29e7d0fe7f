"""normkit's modules and parametrizations stand in for PyTorch's, checkpoints included."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import normkit.torch as nk

NEEDS_BIAS_OPTION = pytest.mark.skipif(
    "bias" not in inspect.signature(nn.GroupNorm).parameters, reason="this PyTorch has none"
)


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("GroupNorm", (2, 6), {}),
        pytest.param("GroupNorm", (2, 6), {"bias": False}, marks=NEEDS_BIAS_OPTION),
        ("GroupNorm", (3, 6, 0.1, False), {}),
        ("LocalResponseNorm", (3, 0.5, 0.75, 2.0), {}),
    ],
)
def test_modules_stand_in_for_pytorchs(name, args, options, launches):
    native, ours = (getattr(library, name)(*args, **options) for library in (nn, nk))
    for parameter in native.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(native.state_dict())
    stored = pickle.dumps(ours)
    x = torch.randn(2, 6, 5)
    assert_close(pickle.loads(stored)(x), native(x))
    assert isinstance(ours, type(native)) and repr(ours) == repr(native) and launches
    assert b"normkit.torch._" not in stored


def test_module_with_an_activation():
    x = torch.randn(2, 6, 5)
    assert_close(nk.GroupNorm(2, 6, activation="silu")(x), nn.SiLU()(nn.GroupNorm(2, 6)(x)))


def test_modules_refuse_bad_arguments_when_built():
    with pytest.raises(ValueError, match=r"num_groups is 4, expected .* 6 channels"):
        nk.GroupNorm(4, 6)
    with pytest.raises(ValueError, match="size is 0"):
        nk.LocalResponseNorm(0)
    layer = nn.Linear(2, 3)
    with pytest.raises(ValueError, match="dim is 2"):
        nk.parametrizations.weight_norm(layer, dim=2)
    with pytest.raises(ValueError, match="name is 'kernel'"):
        nk.parametrizations.weight_norm(layer, "kernel")
    assert not parametrize.is_parametrized(layer)


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -2, None])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_checkpoints_interchange(dim, launches):
    plain = nn.Conv1d(3, 4, 5)
    ours = nk.parametrizations.weight_norm(copy.deepcopy(plain), dim=dim)
    assert_close(ours.weight, plain.weight)
    assert launches
    for wrap in nn.utils.weight_norm, parametrizations.weight_norm:
        native = wrap(nn.Conv1d(3, 4, 5), dim=dim)
        ours.load_state_dict(native.state_dict())
        assert_close(ours.weight, native.weight)
    native = parametrizations.weight_norm(nn.Conv1d(3, 4, 5), dim=dim)
    native.load_state_dict(ours.state_dict())
    assert_close(ours.weight, native.weight)


def test_weight_norm_survives_deepcopy_and_removal():
    layer = nn.Linear(2, 2)
    weight = layer.weight.data = torch.tensor([[0.0, 0.0], [3.0, 4.0]])
    twin = copy.deepcopy(nk.parametrizations.weight_norm(layer))
    twin(torch.ones(2)).sum().backward()
    assert all(p.grad.isfinite().all() for p in twin.parameters())
    assert all(p.grad is None for p in layer.parameters())
    assert_close(parametrize.remove_parametrizations(twin, "weight").weight, weight)


@pytest.mark.parametrize(
    ("name", "args", "options", "shape"),
    [
        ("LayerNorm", ((6, 5),), {"bias": False}, (2, 6, 5)),
        ("RMSNorm", (5,), {}, (2, 6, 5)),
        ("BatchNorm1d", (6,), {"momentum": None}, (4, 6)),
        ("BatchNorm2d", (6, 1e-3, 0.4), {}, (2, 6, 3, 5)),
        ("BatchNorm3d", (6,), {"track_running_stats": False, "affine": False}, (2, 6, 2, 3, 2)),
        ("InstanceNorm1d", (6,), {}, (6, 5)),
        ("InstanceNorm2d", (6,), {"affine": True, "track_running_stats": True}, (2, 6, 3, 5)),
        pytest.param(
            "InstanceNorm3d",
            (6,),
            {"affine": True, "bias": False},
            (2, 6, 2, 3, 2),
            marks=NEEDS_BIAS_OPTION,
        ),
        ("SyncBatchNorm", (6,), {}, (4, 6, 2)),
    ],
)
def test_modules_train_and_evaluate_as_pytorchs(name, args, options, shape, launches):
    native, ours = (getattr(library, name)(*args, **options) for library in (nn, nk))
    for parameter in native.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(native.state_dict())
    ours = pickle.loads(pickle.dumps(ours))
    for training in True, True, False:
        x = torch.randn(shape) * 3 + 1
        assert_close(ours.train(training)(x), native.train(training)(x))
    assert_close(ours.state_dict(), native.state_dict())
    assert repr(ours) == repr(native) and len(launches) == 3
    assert isinstance(ours, type(native)) or name == "SyncBatchNorm"


@pytest.mark.parametrize("make", [lambda: nn.Conv1d(3, 4, 2), lambda: nn.ConvTranspose1d(3, 4, 2)])
def test_spectral_norm_iterates_and_stores_as_pytorchs(make, launches):
    ours, native = nk.parametrizations.spectral_norm(make()), parametrizations.spectral_norm(make())
    old = nn.utils.spectral_norm(make()).eval()
    x = torch.randn(2, 3, 5)
    old.train()(x)
    ours.load_state_dict(old.state_dict())
    assert_close(ours.eval()(x), old.eval()(x))
    native.load_state_dict(ours.state_dict())
    launches.clear()
    for layer in ours.train(), native:
        (layer(x) * layer(x)).sum().backward()
    assert_close(ours.state_dict(), native.state_dict())
    assert_close(
        *([p.grad for p in layer.parameters()] for layer in (ours, native)), atol=1e-4, rtol=1e-4
    )
    assert len(launches) == 4


def test_spectral_norm_keeps_channels_last_and_survives_a_vector_that_wants_a_gradient():
    layer = nk.parametrizations.spectral_norm(
        nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    )
    assert layer.weight.is_contiguous(memory_format=torch.channels_last)
    u = layer.eval().requires_grad_(False).parametrizations.weight[0]._u.requires_grad_()
    layer.weight.sum().backward()
    assert u.grad is None


@pytest.mark.parametrize(
    ("module", "function"),
    [
        (nk.GroupNorm(2, 4, activation="silu"), nk.functional.group_norm),
        (nk.LayerNorm(4, channel_axis=1), nk.functional.layer_norm),
        (nk.RMSNorm(4, channel_axis=1), nk.functional.rms_norm),
        (nk.BatchNorm1d(4, activation="silu"), nk.functional.batch_norm),
        (nk.SyncBatchNorm(4, activation="silu"), nk.functional.batch_norm),
        (nk.InstanceNorm1d(4, activation="silu"), nk.functional.instance_norm),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_module_takes_its_functions_keywords_and_hands_them_on(module, function, monkeypatch):
    def keywords_of(callable_):
        parameters = inspect.signature(callable_).parameters.values()
        return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}

    settings = {name: vars(module)[name] for name in keywords_of(function) if name in vars(module)}
    assert keywords_of(function) | settings == keywords_of(module.forward) | settings
    given = {name: object() for name in keywords_of(module.forward)}
    monkeypatch.setattr(nk.functional, function.__name__, lambda *_, **keywords: keywords)
    assert module(torch.ones(2, 4, 3), **given) == given | settings
