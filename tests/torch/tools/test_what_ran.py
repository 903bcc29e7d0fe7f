"""`explain` counts the norms that ran, says why others did not, and prints a line that works."""

import logging
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normkit.torch as nk
from normkit._explain.tables import PATCH
from normkit.torch._graph import report
from normkit.torch._tools import observing, timing
from normkit.torch._tools.census import take_census
from normkit.torch._tools.ways import BACK_END, CHANNELS_LAST, FROZEN


@pytest.fixture(autouse=True)
def favour(monkeypatch):
    """Runs each way once in place of timing it. The way that a test favours is the fastest."""
    favoured = set()

    def interleaved(steps, rounds, before_each):
        for way, step in steps.items():
            before_each(way)
            step()
        return {way: [0.5 if way in favoured else 1] * 4 for way in steps}

    monkeypatch.setattr(timing, "interleaved", interleaved)
    monkeypatch.setattr(observing.Site, "seconds", lambda *_: {"before": 1, "after": 1})
    yield favoured.add
    torch.compiler.reset()


@pytest.fixture
def x():
    return torch.randn(2, 4, 6, 6)


def block(norm=None):
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), norm or nn.GroupNorm(2, 4), nn.SiLU())


def line_of(printed):
    return printed.splitlines()[-1].removeprefix("The line to write: ")


def native_norms(call):
    with torch.no_grad():
        call()
        with torch.profiler.profile(acc_events=True) as profile:
            call()
    return sum(bool(re.fullmatch(r"aten::[a-z]+_norm", event.name)) for event in profile.events())


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.norm = nn.ModuleList([block()]), nn.GroupNorm(2, 4)

    def _decode(self, z):
        return F.silu(self.norm(self.blocks[0](z)))

    decode = _decode
    del _decode  # The method's `__name__` is then no attribute, as after some decorators.

    def sample(self, z):
        for _ in range(2):
            z = self.blocks[0](z)
        return self.norm(z)


@pytest.mark.parametrize(
    ("call", "way", "start"),
    [
        ("net", PATCH, "import normkit.torch; normkit.torch.patch(net)"),
        ("net", FROZEN, 'net = torch.compile(net, backend="normkit", options={"freeze": True})'),
        ("vae.blocks[0]", BACK_END, "vae.blocks[0] = torch.compile(vae.blocks[0], "),
        ("vae.decode", PATCH, "import normkit.torch; normkit.torch.patch(vae)"),
        ("vae.decode", BACK_END, "vae.decode = torch.compile(vae.decode, "),
        ("function", PATCH, "import normkit.torch; normkit.torch.patch(net)"),
        ("function", BACK_END, "function = torch.compile(function, "),
    ],
)
def test_the_line_works_when_it_is_copied(call, way, start, favour, x):
    favour(way)
    scope = {"torch": torch, "nk": nk, "x": x, "net": block().eval(), "vae": Autoencoder().eval()}
    exec("def function(x): return net(x) + 1", scope)
    before = eval(f"{call}(x)", scope)
    line = line_of(eval(f"nk.explain({call}, x)", scope))
    assert line.startswith(start) and native_norms(lambda: eval(f"{call}(x)", scope)) > 0
    exec(line, scope)
    assert native_norms(lambda: eval(f"{call}(x)", scope)) == 0
    torch.testing.assert_close(eval(f"{call}(x)", scope), before)


def test_a_model_without_a_name_gets_one(favour, x):
    favour(BACK_END)
    printed = nk.explain(block().eval(), x)
    assert "In the line below, model is the Sequential." in printed
    assert line_of(printed) == 'model = torch.compile(model, backend="normkit")'
    assert re.search(r"first call, s\n(.*\n)+ backend=.* \d+\.\d\d\n", printed)


def test_the_line_for_generate_compiles_the_encoder_too(favour):
    transformers = pytest.importorskip("transformers")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        **{f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()},
        **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=60,
        num_mel_bins=8,
        d_model=16,
        max_source_positions=10,
        begin_suppress_tokens=None,
    )
    whisper = transformers.WhisperForConditionalGeneration(config).eval()
    audio, length = torch.randn(1, 8, 20), {"min_new_tokens": 2, "max_new_tokens": 2}
    whisper.compile(backend="normkit")
    favour(BACK_END)
    printed = nk.explain(whisper.generate, audio, **length)
    assert "As it was given, 8 of 11 norms ran" in printed
    assert "were not compiled: whisper.model.encoder." in printed
    assert "With the back end, 11 of 11 norms ran" in printed
    assert native_norms(lambda: whisper.generate(audio, **length)) == 3
    exec(line_of(printed))
    assert native_norms(lambda: whisper.generate(audio, **length)) == 0


def test_a_norm_beside_a_loop_is_reported(x):
    vae = Autoencoder().eval()
    printed = nk.explain(vae.sample, x)
    assert "With the back end, 2 of 3 norms ran" in printed
    assert "were not compiled: vae.norm." in printed


def test_folded_and_hand_written_norms_count(x):
    class RMSNorm(nn.Module):
        def forward(self, x):
            return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()

    printed = nk.explain(block(nn.BatchNorm2d(4)).append(RMSNorm()).eval(), x)
    assert "With patch, 1 of 2 norms" in printed and "With freeze, 2 of 2 norms" in printed


@pytest.mark.parametrize(
    ("call", "count"),
    [
        (lambda x: F.instance_norm(x), 1),
        (lambda x: F.rms_norm(F.normalize(x), [6]), 2),
        (lambda x: (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True), 1),
        (lambda x: x.abs().sqrt() * x / torch.tensor(2.0).sqrt(), 0),
    ],
)
def test_each_norm_counts_once(call, count, x):
    assert take_census(lambda: call(x)).native == count


def test_a_graph_break_is_named(x):
    class Broken(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = layer(x)
                torch._dynamo.graph_break()
            return x

    printed = nk.explain(Broken(nn.GroupNorm(2, 4)).eval(), x)
    assert "With the back end, 0 of 1 norms" in printed
    assert re.search(r"The graph breaks here.*\n  test_what_ran.py:\d+: .*graph_break", printed)


class Modes(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(2, 4)

    def forward(self, x, mode):
        return self.norm(x) * len(mode)


@torch.compiler.config.patch(recompile_limit=2)
def test_the_recompile_limit_is_named(x):
    net = Modes().eval()
    printed = nk.explain(lambda x: [net(x, mode) for mode in ("a", "bb")], x)
    assert "With freeze, 2 of 2 norms" in printed and "limit" not in printed
    printed = nk.explain(lambda x: [net(x, mode) for mode in ("a", "bb", "ccc")], x)
    assert "With the back end, 2 of 3 norms" in printed
    assert "recompile limit in 'forward'" in printed

    net.compile(backend="normkit")
    for mode in "a", "bb", "ccc":
        net(x, mode)
    printed = nk.explain(net, x, "dddd")
    assert "As it was given, 0 of 1 norms" in printed and "recompile_limit" in printed


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
def test_monais_tensor_gets_a_warning_and_a_remedy(caplog):
    monai = pytest.importorskip("monai")
    net = monai.networks.nets.DynUNet(2, 1, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[4] * 3).eval()
    image = monai.data.MetaTensor(torch.randn(1, 1, 16, 16))
    compiled = torch.compile(net, backend="normkit")
    report._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, "normkit"):
        assert native_norms(lambda: compiled(image)) > 0
    (warning,) = [record.getMessage() for record in caplog.records if record.name == "normkit"]
    assert "MetaTensor" in warning and "model(x.as_subclass(torch.Tensor))" in warning
    assert native_norms(lambda: compiled(image.as_subclass(torch.Tensor))) == 0
    assert native_norms(lambda: nk.patch(net)(image)) == 0


def test_a_subclass_that_dynamo_traces_gets_no_warning(x):
    class Tagged(torch.Tensor):
        pass

    printed = nk.explain(block().eval(), x.as_subclass(Tagged))
    assert "With the back end, 1 of 1 norms" in printed and "cannot trace" not in printed


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_channels_last_is_timed_and_undone(mode, favour, x):
    net, layouts = block().eval(), set()
    net.register_buffer("mask", torch.ones(1, 4, 1, 1).expand(2, 4, 6, 6), persistent=False)
    net[0].register_forward_hook(lambda conv, *_: layouts.add(conv.weight.is_contiguous()))

    def memory():
        tensors = *net.parameters(), *net.buffers()
        return [(id(t), t.data_ptr(), t.stride(), t.is_inference(), t._version) for t in tensors]

    before = memory()
    favour(CHANNELS_LAST)
    with mode():
        assert line_of(nk.explain(net, x)) == "net.to(memory_format=torch.channels_last)"
    assert layouts == {True, False} and memory() == before and "mask" not in net.state_dict()
    net(x).sum().backward()


def test_channels_last_is_skipped_where_it_fails_or_means_nothing(x):
    net = block().eval()
    assert CHANNELS_LAST not in nk.explain(lambda x: net(x).view(2, -1), x)
    assert net[0].weight.is_contiguous()
    assert CHANNELS_LAST not in nk.explain(nn.LayerNorm(6).eval(), x)


def test_a_weight_norm_that_is_added_later_does_not_mean_training(x):
    net = block().eval()
    nn.utils.parametrizations.weight_norm(net[0])
    assert "The whole model, forward:" in nk.explain(net, x)


def test_an_exported_module_does_not_mean_training(x):
    net = torch.export.export(block().eval(), (x,)).module()
    assert "The whole model, forward:" in nk.explain(net, x)


def test_a_module_that_holds_its_owner_may_be_among_the_callers_variables(x):
    other = block()
    other[0].owner = other
    assert "1 of 1 norms" in nk.explain(nn.GroupNorm(2, 4).eval(), x)


def test_a_module_that_is_made_in_a_call_is_no_part_of_the_model(favour, x):
    net = block().eval()
    favour(PATCH)
    printed = nk.explain(lambda x: nn.ReLU()(net(x)), x)
    assert "The whole model, forward:" in printed
    assert line_of(printed) == "import normkit.torch; normkit.torch.patch(net)"
