"""A patched model is the same model to PyTorch's tools, to subclasses and to hooks."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as native
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_models import calls

import normkit.torch as nk

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture
def x():
    return torch.randn(2, 4, 6, 6, generator=torch.Generator().manual_seed(1))


def block(norm=None, activation=None):
    return nn.Sequential(nn.Conv2d(4, 4, 1), norm or nn.BatchNorm2d(4), activation or nn.SiLU())


def test_tables_of_classes_still_know_every_module(x):
    model = nk.patch(block().eval())
    assert [type(m) for m in model.modules()] == [nn.Sequential, nn.Conv2d, nn.BatchNorm2d, nn.SiLU]
    folded = fuse(model)
    assert not any(isinstance(m, nn.BatchNorm2d) for m in folded.modules())
    assert_close(folded(x), model(x))


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("cls", [nn.GroupNorm, nn.SiLU, nn.Sequential])
def test_a_forward_that_is_assigned_to_a_class_runs(cls, patch_first, x, monkeypatch):
    model, original = block(nn.GroupNorm(2, 4)), cls.forward
    plain = model(x)
    if patch_first:
        nk.patch(model)
    monkeypatch.setattr(cls, "forward", lambda self, x: original(self, x) + 3)
    true = nk.unpatch(copy.deepcopy(model))(x)
    assert not torch.allclose(true, plain)
    assert_close((model if patch_first else nk.patch(model))(x), true)


def test_a_plain_average_under_checkpointing():
    pair = nn.BatchNorm1d(1, momentum=None), nk.patch(nn.BatchNorm1d(1, momentum=None))
    for norm in pair:
        for mean in 0, 10, 20:
            batch = torch.tensor([[mean - 1.0], [mean + 1.0]], requires_grad=True)
            checkpoint(norm, batch, use_reentrant=False).sum().backward()
    assert_close(pair[1].state_dict(), pair[0].state_dict())
    assert pair[1].running_mean == 10 and pair[1].num_batches_tracked == 6


def test_converting_to_sync_batch_norm(x):
    model = block()
    model[1].qconfig = qconfig = object()
    assert nk.SyncBatchNorm.convert_sync_batchnorm(model)[1].qconfig is qconfig
    theirs = nn.SyncBatchNorm.convert_sync_batchnorm(nk.patch(block())).eval()
    assert "call patch after it" in nk.explain(theirs, x)
    assert calls(theirs, x) == [] and calls(nk.patch(theirs), x) == ["batch_norm"]


@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_the_older_hooks_weight_is_the_loaded_one(wrap):
    source, target = wrap(nn.Linear(3, 3)).eval(), nk.patch(wrap(nn.Linear(3, 3)))
    target.load_state_dict(source.state_dict())
    source(torch.ones(3))
    assert_close(target.weight, source.weight)


class WithActivation(nn.BatchNorm2d):
    """Subclasses in model libraries call the function themselves."""

    def forward(self, x):
        running = self.running_mean, self.running_var
        return native.batch_norm(x, *running, self.weight, self.bias, self.training).relu()


class OverChannels(nn.LayerNorm):
    def forward(self, x):
        last = native.layer_norm(x.movedim(1, -1), self.normalized_shape, self.weight, self.bias)
        return last.movedim(-1, 1)


def test_patch_reaches_a_subclass_that_calls_the_function(x, launches):
    model = nn.Sequential(WithActivation(4), OverChannels(4))
    twin = nk.patch(copy.deepcopy(model))
    assert_close(twin(x), model(x), rtol=1e-4, atol=1e-4)
    assert_close(twin.state_dict(), model.state_dict())
    assert len(launches) == 2


class Labelled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, cls) and isinstance(args[0], cls):
            result.__dict__.update(args[0].__dict__)
        return result


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result * 2 if function.__name__ == "instance_norm" else result


@pytest.mark.parametrize(("cls", "kernels"), [(Labelled, 2), (Doubling, 0)])
def test_a_tensor_subclass_keeps_its_type_and_its_meaning(cls, kernels, x, launches):
    model, given = block(nn.InstanceNorm2d(4, affine=True), nn.LeakyReLU()), x.as_subclass(cls)
    given.label = "spleen"
    true, found = model(given), nk.patch(model)(given)
    assert type(found) is cls and vars(found) == vars(true)
    assert_close(*(torch.autograd.grad(y.sum(), model[1].weight) for y in (found, true)))
    assert_close(found.as_subclass(torch.Tensor), true.as_subclass(torch.Tensor))
    assert len(launches) == kernels


@pytest.mark.parametrize(
    ("activation", "fused"),
    [
        (nn.ReLU6(), "relu6"),
        (nn.Hardswish(), "hardswish"),
        (nn.LeakyReLU(0.2), "leaky_relu"),
        (nn.ELU(0.5), "elu"),
    ],
)
def test_patch_fuses_each_activation(activation, fused, x):
    model = block(activation=activation)
    true = model(x * 5)
    assert_close(nk.patch(model)(x * 5), true)
    assert calls(model, x) == [f"batch_norm {fused}"]


def test_patch_logs_what_it_converted_and_left(caplog):
    class OwnNorm(nn.Module):
        pass

    class NoNormLayer(nn.Sequential):
        pass

    with caplog.at_level(logging.INFO, "normkit"):
        nk.patch(block().extend([OwnNorm(), NoNormLayer(nn.Conv2d(2, 2, 1), nn.GELU())]))
    assert "converted 1 norms and left 1 (OwnNorm)" in caplog.text
