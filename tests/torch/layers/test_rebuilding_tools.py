"""A tool that rebuilds or folds a norm keeps its `activation` and `channel_axis`, or raises."""

import copy
import inspect
import pickle

import breadth
import pytest
import torch
from torch import nn
from torch.ao.nn import quantized
from torch.ao.quantization import fuse_modules
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval
from torch.optim.swa_utils import update_bn
from torch.testing import assert_close
from torch.utils.mkldnn import to_mkldnn

import normkit.torch as nk

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

DROPS_RELU = "would drop its activation='relu'"
WITH_OPTION = {
    "batch": lambda: nk.BatchNorm2d(4, eps=0.5, activation="relu"),
    "sync": lambda: nk.SyncBatchNorm(4, eps=0.5, activation="relu"),
    "instance": lambda: nk.InstanceNorm2d(4, eps=0.5, affine=True, activation="relu"),
    "group": lambda: nk.GroupNorm(2, 4, eps=0.5, activation="relu"),
    "layer": lambda: nk.LayerNorm(4, eps=0.5, channel_axis=1),
    "rms": lambda: nk.RMSNorm(4, eps=0.5, channel_axis=1),
}


@pytest.fixture
def x():
    return torch.randn(2, 4, 3, 3, generator=torch.Generator().manual_seed(1))


def fold(norm):
    return fuse_conv_bn_eval(nn.Conv2d(4, 4, 1).eval(), norm)


@pytest.mark.parametrize(
    ("tool", "cls"),
    [
        (nn.SyncBatchNorm.convert_sync_batchnorm, nk.BatchNorm1d),
        (nn.SyncBatchNorm.convert_sync_batchnorm, nk.BatchNorm2d),
        (nn.SyncBatchNorm.convert_sync_batchnorm, nk.BatchNorm3d),
        (nn.SyncBatchNorm.convert_sync_batchnorm, nk.SyncBatchNorm),
        (fold, nk.BatchNorm2d),
        (fold, nk.SyncBatchNorm),
        (fold, nk.InstanceNorm2d),
        (lambda norm: fuse_linear_bn_eval(nn.Linear(4, 4).eval(), norm), nk.BatchNorm1d),
    ],
)
def test_a_tool_takes_the_plain_norm_and_refuses_an_activation(tool, cls):
    assert type(tool(cls(4, track_running_stats=True).eval())) is not cls
    with pytest.raises(RuntimeError, match=DROPS_RELU):
        tool(cls(4, track_running_stats=True, activation="relu").eval())


def test_mkldnn_refuses_an_activation():
    with pytest.raises(RuntimeError, match=DROPS_RELU):
        to_mkldnn(WITH_OPTION["batch"]().eval())


@pytest.mark.parametrize("name", ["batch", "instance", "group", "layer"])
def test_quantized_norms_refuse_the_option(name, x):
    norm = WITH_OPTION[name]()
    norm.activation_post_process = torch.ao.quantization.MinMaxObserver()
    norm.activation_post_process(x)
    with pytest.raises(RuntimeError, match="would drop its"):
        getattr(quantized, type(norm).__name__).from_float(norm)


def test_fuse_modules_refuses_an_activation():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), WITH_OPTION["batch"]()).eval()
    with pytest.raises(AssertionError, match=r"did not find fuser method.*normkit"):
        fuse_modules(model, ["0", "1"])


def test_the_transformers_fast_path_takes_only_the_last_axis():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    x = torch.randn(2, 4, 4)
    with torch.no_grad():
        true = layer(x)
        layer.norm1 = nk.LayerNorm(4, channel_axis=-1)
        assert_close(layer(x), true)
        layer.norm1 = nk.LayerNorm(4, channel_axis=1)
        with pytest.raises(RuntimeError, match="would drop its channel_axis=1"):
            layer(x)


@pytest.mark.parametrize(
    "tool",
    [
        lambda model, x: nk.SyncBatchNorm.convert_sync_batchnorm(model),
        lambda model, x: nk.patch(model),
        lambda model, x: update_bn([x, x + 1], model),
        lambda model, x: torch.func.replace_all_batch_norm_modules_(model),
    ],
)
def test_tools_that_keep_the_activation(tool, x):
    ours = nn.Sequential(WITH_OPTION["batch"](), nn.SiLU())
    native = nn.Sequential(nn.BatchNorm2d(4, eps=0.5), nn.ReLU(), nn.SiLU())
    for model in ours, native:
        tool(model, x)
    assert_close(ours.eval()(x), native.eval()(x))
    assert_close(ours.state_dict(), native.state_dict())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", breadth.slow_after(2, WITH_OPTION))
def test_eps_is_out_of_reach_of_nothing_else(name, x):
    norm = WITH_OPTION[name]().eval()
    with pytest.raises(RuntimeError, match="norm_eps"):
        getattr(norm, "eps", 1e-5)
    assert dict(inspect.getmembers(norm))["norm_eps"] == 0.5 and "eps=0.5" in repr(norm)
    true = norm(x)
    torch.compiler.reset()
    compiled = torch.compile(norm, backend="normkit", fullgraph=True)
    copies = copy.deepcopy(norm), pickle.loads(pickle.dumps(norm))
    exported = [torch.export.export(norm, (x,), strict=strict).module() for strict in (False, True)]
    for twin in compiled, *copies, *exported, torch.jit.trace(norm, x):
        assert_close(twin(x), true)
    norm.eps = 8.0
    assert not torch.allclose(norm(x), true)
    assert_close(compiled(x), norm(x))
