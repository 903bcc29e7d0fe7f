"""`patch` on models built from PyTorch's own modules."""

import copy
import io
import pickle

import accelerate
import breadth
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_models import calls

import normkit.torch as nk

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def network(weights=False):
    torch.manual_seed(0)
    shared = nn.SiLU()
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), shared, nn.LocalResponseNorm(3, 0.5)),
        *(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), shared),
        *(nn.Conv2d(8, 8, 1), nn.InstanceNorm2d(8, affine=True), nn.GELU("tanh")),
        *(
            nn.Conv2d(8, 8, 1),
            nn.Flatten(2),
            nn.AdaptiveAvgPool1d(6),
            nn.LayerNorm(6),
            nn.RMSNorm(6),
        ),
    )
    if weights:
        parametrizations.weight_norm(model[0])
        nn.utils.weight_norm(model[4], dim=None)
        parametrizations.spectral_norm(model[8])
        nn.utils.spectral_norm(model[11])
    return model


ACTIVATED = ["group_norm silu", "batch_norm relu", "instance_norm gelu_tanh"]


def step(model, x):
    y = model(x)
    y.sin().sum().backward()
    return [y, *(p.grad for p in model.parameters())]


@pytest.fixture
def x():
    return torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(1))


def test_a_patched_model_trains_the_same_and_keeps_what_it_was(x, launches):
    native, model = network(weights=True), network(weights=True)
    for each in native, model:
        each[1].bias.requires_grad_(False)
        each[9].weight = each[1].weight
    optimizers = [torch.optim.SGD(each.parameters(), 1e-3) for each in (native, model)]
    parameters, classes = list(model.parameters()), [type(m) for m in model.modules()]
    assert nk.patch(model) is model and repr(model) == repr(native)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert all(isinstance(m, cls) for m, cls in zip(model.modules(), classes, strict=True))
    for _ in range(2):
        assert_close(step(model, x), step(native, x), rtol=1e-3, atol=1e-3)
        for optimizer in optimizers:
            optimizer.step()
    assert len(launches) == 2 * 2 * 10
    assert_close(model.state_dict(), native.state_dict(), **CLOSE)
    patched = [type(m) for m in model.modules()]
    assert [type(m) for m in nk.patch(model).modules()] == patched
    assert [type(m) for m in nk.unpatch(model).modules()] == classes
    assert calls(model, x) == []


def test_it_fuses_only_what_nobody_watches(x):
    model, seen = nk.patch(network()), []
    assert set(ACTIVATED) <= set(calls(model, x))
    hooks = [
        model[1].register_forward_hook(lambda module, args, y: seen.append(y.min())),
        model[6].register_forward_pre_hook(lambda module, args: seen.append(args[0].min())),
    ]
    model[10].forward = torch.tanh
    assert not set(ACTIVATED) & set(calls(model, x))
    assert len(seen) == 2 and max(seen) < -1  # They saw values from before the activation.
    for hook in hooks:
        hook.remove()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not set(ACTIVATED) & set(calls(model, x))
    assert set(ACTIVATED[:2]) <= set(calls(model, x))


def test_subclasses(x):
    class Doubled(nn.GroupNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    class Named(nn.GroupNorm):
        activation = "not normkit's"

    class Leaky(nn.ReLU):
        def forward(self, x):
            return x

    class Negated(nn.GroupNorm):
        def __call__(self, x):
            return -super().__call__(x)

    scripted = torch.jit.script(nn.Tanh())
    model = nn.Sequential(
        Doubled(1, 3), nn.ReLU(), Named(3, 3), Leaky(), Negated(3, 3), nn.ReLU(), scripted
    )
    true = model(x)
    assert_close(nk.patch(model)(x), true)
    assert type(model[0]) is Doubled and calls(model, x) == ["group_norm"] * 2


@pytest.mark.parametrize("patch_first", [False, True])
def test_parametrized_norms(patch_first, x):
    norm = nk.patch(nn.GroupNorm(1, 3)) if patch_first else nn.GroupNorm(1, 3)
    parametrize.register_parametrization(norm, "weight", nn.Tanh())
    twin = copy.deepcopy(norm)
    assert calls(nk.patch(norm), x) == ["group_norm"] and calls(nk.unpatch(norm), x) == []
    assert bool(calls(twin, x)) == patch_first
    assert_close(twin(x), norm(x))
    assert type(parametrize.remove_parametrizations(norm, "weight")) is nn.GroupNorm


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_normkit_refuses_still_goes_to_pytorch():
    nested = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)])
    assert nk.patch(nn.LayerNorm(4))(nested).is_nested
    x, norm = torch.rand(1, 3, 2), nn.LocalResponseNorm(3, alpha=-1e-3)
    assert_close(norm(x), nk.patch(norm)(x))
    assert_close(torch.compile(nn.Sequential(norm), fullgraph=True, backend="eager")(x), norm(x))
    with pytest.raises(TypeError, match="model is a list"):
        nk.patch([norm])


def test_copies_stay_patched_and_independent(x):
    model = nk.patch(network()).eval()
    accelerate.hooks.add_hook_to_module(model, accelerate.hooks.ModelHook())
    accelerate.hooks.remove_hook_from_module(model)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert calls(twin, x) == calls(model, x)
        assert torch.equal(twin(x), model(x))
        assert type(nk.unpatch(twin)[1]) is nn.GroupNorm and calls(model, x)


@pytest.mark.parametrize(
    ("backend", "dynamic"), [breadth.slow("inductor", False), ("normkit", False), ("normkit", True)]
)
def test_torch_compile(backend, dynamic, x, launches):
    """Another compiler gets PyTorch's own operators, just as without `patch`."""
    torch.compiler.reset()
    native, model = network(), nk.patch(network())
    for each in native, model:
        parametrizations.weight_norm(each[0])
    compiled = torch.compile(nk.patch(model), fullgraph=True, dynamic=dynamic, backend=backend)
    assert_close(step(compiled, x), step(native, x), rtol=1e-3, atol=1e-3)
    if dynamic:
        with torch.compiler.set_stance("fail_on_recompile"):
            other = torch.randn(5, 3, 11, 11)
            assert_close(compiled(other), native(other), **CLOSE)
    assert_close(model.state_dict(), native.state_dict(), **CLOSE)
    # The back end takes six norms, and leaves the weight norm to PyTorch's fused kernel.
    assert len(launches) == (backend == "normkit") * 6 * (3 if dynamic else 2)


def test_autocast_checkpointing_inference_mode_and_meta(x, launches):
    native, model = network().eval(), nk.patch(network()).eval()
    with torch.autocast("cpu"):
        assert_close(model(x), native(x), rtol=0.2, atol=0.2)
    with torch.inference_mode():
        assert_close(model(x), native(x), **CLOSE)
    assert len(launches) == 12
    true = step(native, x)
    checkpoint(model, x, use_reentrant=False).sin().sum().backward()
    assert_close([p.grad for p in model.parameters()], true[1:], rtol=1e-3, atol=1e-3)
    with torch.device("meta"):
        assert nk.patch(network())(x.to("meta")).shape == true[0].shape


@pytest.mark.parametrize("patch_first", [False, True])
def test_offloading_with_accelerate(patch_first, x, launches):
    model = nk.patch(network()) if patch_first else network()
    nk.patch(accelerate.cpu_offload(model.eval(), torch.device("cpu")))
    true = network().eval()(x)
    assert_close(model(x), true, **CLOSE)
    assert len(launches) == 6
    assert_close(nk.unpatch(model)(x), true)
    assert len(launches) == 6


def test_exported_programs_run_without_normkit(x, tmp_path, python):
    model = nk.patch(network()).eval()
    parametrizations.weight_norm(model[0])
    sizes = {"input": {0: torch.export.Dim("batch")}}
    program = torch.export.export(nk.patch(model), (x,), dynamic_shapes=sizes)
    assert_close(torch.export.export(model, (x,), strict=True).module()(x), model(x), **CLOSE)
    other = torch.randn(5, 3, 8, 8)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((other, model(other)), tmp_path / "data.pt")
    python(f"""
        import sys, torch
        sys.modules["normkit"] = None
        x, y = torch.load("{tmp_path}/data.pt")
        found = torch.export.load("{tmp_path}/model.pt2").module()(x)
        torch.testing.assert_close(found, y, rtol=1e-4, atol=1e-4)
    """)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamic_shapes=sizes, verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (found,) = session.run(None, {"input": other.numpy()})
    assert_close(torch.from_numpy(found), model(other), **CLOSE)


def test_fx_and_tracing_work_and_scripting_needs_unpatch(x):
    model = nk.patch(network()).eval()
    assert_close(torch.fx.symbolic_trace(model)(x), model(x), **CLOSE)
    with pytest.warns(torch.jit.TracerWarning):
        traced = torch.jit.trace(model, x)
    torch.jit.save(traced, io.BytesIO())
    assert_close(traced(x), model(x), **CLOSE)
    with pytest.raises(RuntimeError, match=r"call normkit\.torch\.unpatch"):
        torch.jit.script(model)
    assert_close(torch.jit.script(nk.unpatch(model))(x), traced(x), **CLOSE)


@pytest.mark.parametrize("is_patched", [False, True])
def test_explain_shows_each_norm_and_changes_nothing(is_patched, x, capsys):
    class OwnNorm(nn.Module):
        def forward(self, x):
            return x / (x.var(-1, keepdim=True) + 1).sqrt()

    model = network().append(nn.Dropout()).append(OwnNorm()).insert(0, nn.LeakyReLU(inplace=True))
    model.register_buffer("expanded", torch.arange(4).expand(2, 4))
    given = x.clone()
    nk.patch(model if is_patched else nn.ReLU())
    state, classes = copy.deepcopy(model.state_dict()), [type(m) for m in model.modules()]
    generator = torch.get_rng_state()
    printed = nk.explain(model, x)
    assert capsys.readouterr().out == printed + "\n"
    wanted = "group_norm + silu", "2x8x6x6 float32", "contiguous", "CPU kernel", "whole model"
    assert "patch leaves 1 × OwnNorm" in printed and "back end leaves 1 × hand-written" in printed
    assert all(text in printed for text in (*wanted, "rms_norm", "with recompute()"))
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [type(m) for m in model.modules()] == classes
    assert all(p.grad is None for p in model.parameters())
    assert ("forward" in vars(model[2])) == is_patched
    assert torch.equal(generator, torch.get_rng_state()) and torch.equal(x, given)


def test_a_lazy_module_stays_patched(x):
    norm = nk.patch(nn.LazyBatchNorm2d())
    assert calls(norm, x) == calls(norm, x) == ["batch_norm"]
    assert type(nk.unpatch(norm)) is nn.BatchNorm2d
