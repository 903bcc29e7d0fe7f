"""`torch.compile(backend="normkit")` gives eager's results, from one call for each norm."""

import copy
from functools import partial

import chains
import pytest
import spellings
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from spellings import SPELLINGS, C, H, N, W
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import normkit.torch
from normkit._core.call import Call
from normkit.torch._graph import rewrite


@pytest.fixture(autouse=True)
def findings(monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(0)
    found = []
    monkeypatch.setattr(rewrite, "listeners", [found.append])
    return found


def fused(findings):
    return [finding.name for finding in findings if not finding.problem]


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="normkit", dynamic=dynamic, options=options or None)


def as_tuple(found):
    return found if isinstance(found, tuple) else (found,)


def run(function, dtype=torch.float32, layout=torch.contiguous_format, trains=True):
    """Its results, and all that it may have changed or differentiated."""
    torch.manual_seed(0)
    p = spellings.parameters(dtype)
    x, z = (torch.randn(N, C, H, W).to(dtype, memory_format=layout) for _ in range(2))
    with torch.set_grad_enabled(trains):
        results = as_tuple(function(x.requires_grad_(trains), z.requires_grad_(trains), p))
    if trains:
        sum((y * torch.randn(y.shape)).sum() for y in results).backward()
    tensors = x, z, *vars(p).values()
    return results, tensors, [tensor.grad for tensor in tensors]


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_norms_are_found_by_what_they_compute(name, layout, findings, launches):
    function, call = SPELLINGS[name]
    found, true = (run(f, layout=layout) for f in (compiled(function), function))
    assert_close(found, true, rtol=1e-4, atol=1e-4)
    assert [y.stride() for y in found[0]] == [y.stride() for y in true[0]]
    assert fused(findings) == [call] * bool(call) and len(launches) == 2 * bool(call)


@pytest.mark.parametrize("name", [name for name, (_, call) in SPELLINGS.items() if call])
def test_inference_in_bfloat16_keeps_dtypes_and_the_callers_tensors(name, findings):
    function, call = SPELLINGS[name]
    found, true = (run(f, torch.bfloat16, trains=False) for f in (compiled(function), function))
    assert_close(found, true, rtol=0.03, atol=0.03)
    assert torch.equal(found[1][0], true[1][0]) and fused(findings) == [call]


@pytest.mark.parametrize("name", ["widened_rms", "one_plus_weight", "gate_after", "gate_before"])
def test_a_hand_written_norm_keeps_its_rounding(name):
    """Rounding once where it rounds twice would change a quarter of the values."""
    function = SPELLINGS[name][0]
    found, true = (run(f, torch.bfloat16, trains=False) for f in (compiled(function), function))
    assert (found[0][0] != true[0][0]).float().mean() < 0.005


def test_a_norm_that_is_left_is_reported_with_the_reason(findings):
    run(compiled(spellings.statistic_read_again))
    assert [f.problem for f in findings] == ["another operator reads or changes one of its values"]


# Each takes two earlier tensors. Drawn sequences give norms second readers, views and changes.
LINES = [
    *[lambda a, b, p: F.group_norm(a.contiguous(), 2, p.cw, p.cb)] * 2,
    *[lambda a, b, p: F.batch_norm(a, p.mean, p.var, p.cw, p.cb, True)] * 2,
    lambda a, b, p: F.batch_norm(a, p.mean.clone(), p.var.clone(), p.cw, p.cb),
    lambda a, b, p: F.instance_norm(a.contiguous()),
    lambda a, b, p: F.layer_norm(a, (W,), p.w),
    lambda a, b, p: a * torch.rsqrt(a.pow(2).mean(-1, keepdim=True) + 1e-2),
    *[lambda a, b, p: a + b] * 2,
    lambda a, b, p: a.add_(b * 1),
    lambda a, b, p: a.add_(b),
    lambda a, b, p: a * F.silu(b),
    lambda a, b, p: a + p.cell[:, :, None, None],
    lambda a, b, p: a.mul_(p.w),
    lambda a, b, p: F.silu(a),
    lambda a, b, p: F.leaky_relu(a, 0.5, inplace=True),
    lambda a, b, p: a.relu_(),
    lambda a, b, p: a[:],
    lambda a, b, p: a.flatten(2).unflatten(2, (H, W)),
    lambda a, b, p: a.detach(),
    lambda a, b, p: a.double(),
    lambda a, b, p: (a[:, 1].mul_(2), b)[1],
    lambda a, b, p: (p.mean.add_(1), a)[1],
    lambda a, b, p: a * spellings.channel(p.mean.clone()),
]
_BACK = st.sampled_from([1, 1, 1, 1, 2, 2, 3, 5])


@chains.drawn(150)
@given(
    st.lists(st.tuples(st.sampled_from(range(len(LINES))), _BACK, _BACK), min_size=4, max_size=9),
    st.lists(_BACK, max_size=2),
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
    st.booleans(),
)
def test_drawn_graphs_give_eagers_results(lines, returned, layout, trains):
    def function(x, z, p):
        values = [x * 1, z * 1] if trains else [x, z]
        for line, a, b in lines:
            count = len(values)
            values.append(LINES[line](values[-a % count], values[-b % count], p))
        return values[-1], *(values[-back] for back in returned)

    try:
        true = run(function, torch.float64, layout, trains)
    except RuntimeError:  # A change in place that autograd refuses.
        trains = False
        true = run(function, torch.float64, layout, trains)
    torch.compiler.reset()
    assert_close(run(compiled(function), torch.float64, layout, trains), true, rtol=1e-6, atol=1e-6)


class Block(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d, breaks=False, checkpoints=False):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(C, C, 3, padding=1), norm(C), nn.ReLU6(True))
        self.second = nn.Sequential(nn.Conv2d(C, C, 1), norm(C))
        self.head, self.breaks, self.checkpoints = nn.Conv2d(C, 3, 1), breaks, checkpoints

    def forward(self, x):
        h = checkpoint(self.first, x, use_reentrant=False) if self.checkpoints else self.first(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return self.head(F.relu(self.second(h) + x))


def groups(channels):
    return nn.GroupNorm(2, channels)


def assert_trains_alike(model, convert, shapes=((N, C, H, W),), **tolerances):
    twin = copy.deepcopy(model)
    ours = convert(twin)
    for shape in shapes:
        x = torch.randn(shape)
        found, true = ours(x), model(x)
        for y in found, true:
            y.float().square().mean().backward()
        assert_close(found, true, **tolerances)
    assert_close(twin.state_dict(), model.state_dict(), **tolerances)
    assert_close(*([p.grad for p in m.parameters()] for m in (twin, model)), **tolerances)


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("dynamic", [None, True])
def test_training_with_changing_shapes(patched, breaks, dynamic, findings, launches):
    def convert(model):
        return compiled(normkit.torch.patch(model) if patched else model, dynamic)

    assert_trains_alike(Block(breaks=breaks), convert, [(2, C, 5, 6), (3, C, 7, 4), (4, C, 3, 9)])
    assert set(fused(findings)) == {"batch_norm + relu6", "batch_norm + shortcut + relu"}
    assert len(launches) == 3 * 4 and len(findings) <= 4


def test_a_limit_that_was_taken_for_relu6s_is_guarded():
    model, x = nn.Sequential(nn.GroupNorm(1, C), nn.ReLU6()), torch.randn(N, C, H)
    ours = compiled(model, dynamic=True)
    for model[1].max_val in 6.0, 0.5:
        assert_close(ours(x), model(x))


def test_checkpointed_regions_are_fused_too(findings, launches):
    assert_trains_alike(Block(groups, checkpoints=True), compiled)
    assert len(fused(findings)) == 2 and len(launches) == 5


@pytest.mark.parametrize("options", [{}, {"recompute": True}])
@pytest.mark.parametrize(
    "kind",
    [
        {"use_reentrant": False},
        {"use_reentrant": True},
        {
            "use_reentrant": False,
            "context_fn": partial(
                create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
            ),
        },
    ],
)
def test_a_checkpointed_region_draws_the_same_dropout_mask_again(kind, options, launches):
    region = nn.Sequential(nn.Linear(C, C), nn.Dropout(), nn.LayerNorm(C), nn.Linear(C, C))
    x = torch.randn(N, C)

    def loss(x):
        return checkpoint(region, x, **kind).square().sum()

    def gradient(function):
        torch.manual_seed(0)
        function(leaf := x.clone().requires_grad_()).backward()
        return leaf.grad

    assert_close(gradient(compiled(loss, **options)), gradient(loss))
    assert len(launches) >= 3


@pytest.mark.parametrize("dynamic", [None, True])
def test_normkits_own_modules_take_their_neighbours_in(dynamic, findings):
    assert_trains_alike(Block(normkit.torch.BatchNorm2d), lambda model: compiled(model, dynamic))
    assert fused(findings) == ["batch_norm + relu6", "batch_norm + shortcut + relu"]


@pytest.mark.parametrize("inside", [False, True])
def test_autocast(inside, findings, launches):
    autocast = torch.autocast("cpu", torch.bfloat16)
    model = nn.Sequential(nn.LayerNorm(W), nn.Linear(W, W), nn.LayerNorm(W), nn.GELU())
    x = torch.randn(N, H, W)
    ours = compiled(autocast(model)) if inside else autocast(compiled(model))
    assert_close(ours(x), autocast(model)(x), rtol=0.02, atol=0.02)
    assert fused(findings) == ["layer_norm", "layer_norm + gelu"] and len(launches) == 2


def test_distributed_data_parallel(process_group, findings, launches):
    assert_trains_alike(Block(), lambda m: compiled(nn.parallel.DistributedDataParallel(m)))
    assert len(fused(findings)) == 2 and len(launches) == 4


@pytest.mark.parametrize("recompute", [False, True])
def test_the_rest_can_go_to_inductor(recompute, findings, launches):
    model = Block(groups).to(memory_format=torch.channels_last)
    model.second[0] = nn.Conv2d(C, C, 3, padding=1).to(memory_format=torch.channels_last)
    assert_trains_alike(model, lambda m: compiled(m, then="inductor", recompute=recompute))
    assert len(fused(findings)) == 2 and len(launches) == 4 + 2 * recompute


@pytest.mark.parametrize(("is_training", "reason"), [(True, "channels-last"), (False, "frozen")])
def test_inductor_keeps_the_norms_that_it_does_better(is_training, reason, findings, monkeypatch):
    monkeypatch.setattr("normkit.torch._private.inductor", lambda graph, inputs: graph.forward)
    compiled(Block().train(is_training), then="inductor")(torch.randn(N, C, H, W))
    assert [reason in finding.problem for finding in findings] == [True, True]


@pytest.fixture
def overwrites(monkeypatch):
    seen, forward = [], Call.forward

    def record(call, arrays, out=None):
        seen.append(out is not None)
        return forward(call, arrays, out)

    monkeypatch.setattr(Call, "forward", record)
    normkit._core.cache.clear()
    yield seen
    normkit._core.cache.clear()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_overwrites_only_what_the_graph_made_and_has_done_with(mode, overwrites):
    def function(x):
        own = F.group_norm(x, 2)
        kept = F.layer_norm(own, (W,))
        return F.rms_norm(kept, (W,)), kept[0]

    with mode():
        x = torch.randn(N, C, H, W)
        before = x.clone()
        assert_close(compiled(function)(x), function(before))
    assert overwrites == [False, True, False] and torch.equal(x, before)


@pytest.mark.parametrize("is_seen", [False, True])
def test_instance_norm_stays_channels_last_unless_a_reader_can_tell(is_seen, monkeypatch):
    model = nn.Sequential(nn.InstanceNorm2d(C), nn.LeakyReLU(), nn.Conv2d(C, C, 3))
    model.to(memory_format=torch.channels_last)
    x = torch.randn(N, C, H, W).to(memory_format=torch.channels_last)
    function = (lambda x: model[:2](x).view(-1)) if is_seen else model
    layouts, lay_out = [], Call._lay_out
    monkeypatch.setattr(Call, "_lay_out", lambda *a: layouts.append(1) or lay_out(*a))
    assert_close(compiled(function)(x), function(x), check_stride=True)
    assert bool(layouts) == is_seen


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match=r"then is 'xla', expected one of"):
        compiled(nn.LayerNorm(3), then="xla")(torch.ones(3))
