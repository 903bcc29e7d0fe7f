"""`torch.compile(backend="normkit")` gives eager's results, from one call for each norm."""

import copy
from functools import partial

import breadth
import pytest
import torch
import torch.nn.functional as F
import written_norms
from graphs import compiled, fused
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch_models import Block, groups
from written_norms import WRITTEN_NORMS, C, H, N, W

import normkit.torch
from normkit._core.call import Call


def as_tuple(found):
    return found if isinstance(found, tuple) else (found,)


def run(function, dtype=torch.float32, layout=torch.contiguous_format, trains=True):
    """Its results, and all that it may have changed or differentiated."""
    torch.manual_seed(0)
    p = written_norms.parameters(dtype)
    x, z = (torch.randn(N, C, H, W).to(dtype, memory_format=layout) for _ in range(2))
    with torch.set_grad_enabled(trains):
        results = as_tuple(function(x.requires_grad_(trains), z.requires_grad_(trains), p))
    if trains:
        sum((y * torch.randn(y.shape)).sum() for y in results).backward()
    tensors = x, z, *vars(p).values()
    return results, tensors, [tensor.grad for tensor in tensors]


@pytest.mark.parametrize("name", WRITTEN_NORMS)
@pytest.mark.parametrize(
    "layout", [torch.contiguous_format, breadth.slow(torch.channels_last)], ids=str
)
def test_norms_are_found_by_what_they_compute(name, layout, findings, launches):
    function, calls = WRITTEN_NORMS[name]
    found, true = (run(f, layout=layout) for f in (compiled(function), function))
    assert_close(found, true, rtol=1e-4, atol=1e-4)
    assert [y.stride() for y in found[0]] == [y.stride() for y in true[0]]
    if (name, layout) == ("layer_scale", torch.channels_last):
        calls = ["layer_norm"]  # The sum is channels-last, and the norm's result is not.
    assert fused(findings) == calls and len(launches) == 2 * len(calls)


@pytest.mark.parametrize(
    "name", breadth.slow_after(6, [name for name, (_, calls) in WRITTEN_NORMS.items() if calls])
)
def test_inference_in_bfloat16_keeps_dtypes_and_the_callers_tensors(name, findings):
    function, calls = WRITTEN_NORMS[name]
    found, true = (run(f, torch.bfloat16, trains=False) for f in (compiled(function), function))
    assert_close(found, true, rtol=0.03, atol=0.03)
    assert torch.equal(found[1][0], true[1][0]) and fused(findings) == calls


@pytest.mark.parametrize(
    "name",
    ["widened_rms", "one_plus_weight", "gate_after", "gate_before", "gated_groups", "frozen"],
)
def test_a_hand_written_norm_keeps_its_rounding(name):
    """Rounding once where it rounds twice would change a quarter of the values."""
    function = WRITTEN_NORMS[name][0]
    found, true = (run(f, torch.bfloat16, trains=False) for f in (compiled(function), function))
    assert (found[0][0] != true[0][0]).float().mean() < 0.005


NORMS = {
    "group": lambda x: F.group_norm(x, 2),
    "batch": lambda x: F.batch_norm(x, None, None, training=True),
    "instance": F.instance_norm,
    "layer": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms": lambda x: F.rms_norm(x, x.shape[-1:]),
    "normalize": F.normalize,
    "local_response": lambda x: F.local_response_norm(x, 3),
    "renorm": lambda x: x.renorm(2, 0, 1),
    "weight": lambda x: torch._weight_norm(x, torch.ones(1, C, *[1] * (x.ndim - 2)), 1),
}


def laid_out(order):
    return torch.empty_permuted((N, C, H, W)[: len(order)], order).normal_()


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(
    "order", breadth.slow_after(1, [(0, 2, 3, 1), (0, 1, 3, 2), (0, 2, 1)]), ids=str
)
def test_results_have_eagers_strides_whatever_fake_tensors_say(name, order, findings):
    def function(x, z):
        norm = NORMS[name]
        return norm(x), F.silu(norm(x)), F.relu(norm(x) + z), z + norm(x), norm(x[:, :, ::2])

    x = laid_out(order)
    z = torch.randn(x.shape)
    assert_close(compiled(function)(x, z), function(x, z), check_stride=True)
    assert len(fused(findings)) == 5


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("dynamic", [None, breadth.slow(True)])
@pytest.mark.parametrize(("name", "order"), [("group", (0, 2, 3, 1)), ("batch", (0, 1, 3, 2))])
def test_later_norms_have_eagers_strides_too(name, order, dynamic, is_checkpointed, findings):
    def region(function, x):
        return checkpoint(function, x, use_reentrant=False) if is_checkpointed else function(x)

    def later(h):
        return F.instance_norm(h * 2), F.silu(F.group_norm(h * 3, 2)), F.normalize(h * 4)

    def function(x):
        return region(later, region(NORMS[name], x).chunk(2, 2)[0].tanh())

    x = laid_out(order)
    with torch.no_grad():  # Norms then overwrite their inputs, if those have the result's strides.
        assert_close(compiled(function, dynamic)(x), function(x), check_stride=True)
    assert len(fused(findings)) == 4


@pytest.mark.parametrize(
    "reader",
    [
        lambda y: y.view(-1) if y.is_contiguous() else y.reshape(-1),
        lambda y: y.as_strided(y.shape, y.stride()),
    ],
    ids=["view", "as_strided"],
)
@pytest.mark.parametrize(("name", "order"), [("group", (0, 2, 3, 1)), ("batch", (0, 1, 3, 2))])
def test_a_graph_that_was_traced_for_a_fake_tensors_strides_gets_those(name, order, reader):
    def function(x):
        return reader(NORMS[name](x))

    x = laid_out(order)
    assert_close(compiled(function)(x), function(x))


def test_a_norm_that_is_left_is_reported_with_the_reason(findings):
    run(compiled(written_norms.statistic_read_again))
    assert [f.problem for f in findings] == ["another operator reads one of its values"]


def _with_relu6(dynamic):
    """With `dynamic=True` the module's limits are symbols, which may change from call to call."""
    return "batch_norm + hardtanh" if dynamic else "batch_norm + relu6"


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
@pytest.mark.parametrize("breaks", [breadth.slow(False), True])
@pytest.mark.parametrize("dynamic", [None, True])
def test_training_with_changing_shapes(patched, breaks, dynamic, findings, launches):
    def convert(model):
        return compiled(normkit.torch.patch(model) if patched else model, dynamic)

    assert_trains_alike(Block(breaks=breaks), convert, [(2, C, 5, 6), (3, C, 7, 4), (4, C, 3, 9)])
    assert set(fused(findings)) == {_with_relu6(dynamic), "batch_norm + add + relu"}
    assert len(launches) == 3 * 4 and len(findings) <= 4


def test_the_limit_of_a_relu6_module_may_change():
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
    assert fused(findings) == [_with_relu6(dynamic), "batch_norm + add + relu"]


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


@pytest.mark.parametrize("recompute", [breadth.slow(False), True])
def test_the_rest_can_go_to_inductor(recompute, findings, launches):
    model = Block(groups).to(memory_format=torch.channels_last)
    model.second[0] = nn.Conv2d(C, C, 3, padding=1).to(memory_format=torch.channels_last)
    assert_trains_alike(model, lambda m: compiled(m, then="inductor", recompute=recompute))
    assert len(fused(findings)) == 2 and len(launches) == 4 + 2 * recompute


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_changing_number_is_left_to_inductor(dynamic, launches, monkeypatch):
    def function(x, factor):
        return F.leaky_relu(norm(x * factor), 0.1) * factor

    traces_like_inductor = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(
        "normkit.torch._private.inductor", lambda *given: traces_like_inductor(*given[:2])
    )
    norm, x = nn.LayerNorm(W), torch.randn(N, C, H, W)
    fast = compiled(function, dynamic=dynamic, then="inductor")
    for factor in 1.5, 2.5:
        assert_close(fast(x, factor), function(x, factor))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(fast(x, -0.75), function(x, -0.75))
    assert len(launches) == 3


@pytest.mark.parametrize(("is_training", "reason"), [(True, "channels-last"), (False, "frozen")])
def test_inductor_keeps_the_norms_that_it_does_better(is_training, reason, findings, monkeypatch):
    monkeypatch.setattr("normkit.torch._private.inductor", lambda graph, *rest: graph.forward)
    compiled(Block().train(is_training), then="inductor")(torch.randn(N, C, H, W))
    assert [reason in finding.problem for finding in findings] == [True, True]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_overwrites_only_what_the_graph_made_and_has_done_with(mode, monkeypatch):
    def function(x):
        own = F.group_norm(x, 2)
        kept = F.layer_norm(own, (W,))
        return F.rms_norm(kept, (W,)), kept[0]

    overwritten, overwrite = [], Call.infer_in_place
    monkeypatch.setattr(
        Call, "infer_in_place", lambda call, *a: overwritten.append(call) or overwrite(call, *a)
    )
    with mode():
        x = torch.randn(N, C, H, W)
        before = x.clone()
        assert_close(compiled(function)(x), function(before))
    assert [call.op.name for call in overwritten] == ["layer_norm"] and torch.equal(x, before)


@pytest.mark.parametrize("is_seen", [False, True])
def test_instance_norm_stays_channels_last_unless_a_reader_can_tell(is_seen, monkeypatch):
    model = nn.Sequential(nn.InstanceNorm2d(C), nn.LeakyReLU(), nn.Conv2d(C, C, 3))
    model.to(memory_format=torch.channels_last)
    x = torch.randn(N, C, H, W).to(memory_format=torch.channels_last)
    function = (lambda x: model[:2](x).view(-1)) if is_seen else model
    calls, infer = [], Call.infer
    monkeypatch.setattr(Call, "infer", lambda call, *a: calls.append(call) or infer(call, *a))
    assert_close(compiled(function)(x), function(x), check_stride=True)
    assert [call.problem.changes_layout for call in calls] == [is_seen]


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match=r"then is 'xla', expected one of"):
        compiled(nn.LayerNorm(3), then="xla")(torch.ones(3))


def test_an_option_of_inductors_needs_inductor():
    with pytest.raises(Exception, match=r"an option.* is 'max_autotune', expected one of"):
        compiled(nn.LayerNorm(3), max_autotune=True)(torch.ones(3))


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_modes_are_accepted(mode, launches):
    x = torch.randn(N, W)
    ours = torch.compile(nn.LayerNorm(W), backend="normkit", mode=mode)
    assert_close(ours(x), F.layer_norm(x, (W,)))
    assert len(launches) == 1


def test_the_mode_and_inductors_options_go_on_to_it(monkeypatch):
    seen = {}

    def compile_fx(graph, inputs, config_patches, **others):
        seen.update(config_patches)
        return graph.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    options = {"then": "inductor", "mode": "max-autotune", "epilogue_fusion": False}
    compiled(nn.LayerNorm(W), **options)(torch.randn(N, W))
    assert (seen["max_autotune"], seen["epilogue_fusion"]) == (True, False)


def test_a_graph_runs_unfused_if_a_pass_fails(monkeypatch, launches):
    def fail(graph):
        raise KeyError("lost")

    monkeypatch.setattr("normkit.torch._graph.results.write_in_place", fail)
    with pytest.warns(RuntimeWarning, match="unfused.*KeyError: 'lost'") as warned:
        assert_trains_alike(Block(groups, checkpoints=True), compiled)
    assert len([each for each in warned if "normkit" in str(each.message)]) == 1
    assert not launches
    torch.compiler.reset()
    with pytest.raises(Exception, match="unfused"):  # In this project's tests, it is an error.
        compiled(nn.LayerNorm(W))(torch.randn(N, W))


@pytest.mark.parametrize(("p", "level"), [(2, "INFO"), (3, "WARNING")])
def test_the_logger_says_what_was_fused_and_what_was_left(p, level, caplog):
    with caplog.at_level("INFO", "normkit"):
        compiled(lambda x: (F.layer_norm(x, (W,)), F.normalize(x, p)))(torch.randn(N, W))
    (record,) = [record for record in caplog.records if "back end" in record.getMessage()]
    assert record.levelname == level and "1 × layer_norm" in record.getMessage()
    assert ("no kernel for these arguments" in record.getMessage()) == (p == 3)


def test_a_norm_that_is_left_at_no_loss_gives_no_warning(caplog):
    with caplog.at_level("INFO", "normkit"):
        compiled(lambda x: x / x.std(-1, keepdim=True))(torch.randn(N, W))
    (record,) = [record for record in caplog.records if "back end" in record.getMessage()]
    assert record.levelname == "INFO" and "would save no pass" in record.getMessage()


def test_a_frozen_batch_norm_is_fused_under_autocast(findings, launches):
    def function(x, p):
        return F.conv2d(written_norms.frozen(F.conv2d(x, filters), None, p), filters)

    x, filters, p = torch.randn(N, C, H, W), torch.randn(C, C, 1, 1), written_norms.parameters()
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert_close(compiled(function)(x, p), function(x, p), rtol=0.02, atol=0.02)
    assert fused(findings) == ["map + mul + add + relu"] and len(launches) == 1
