"""`normkit bench --convolutions`, and `--models` where normkit's kernel convolves."""

import json

import pytest
import torch

from normkit._command.bench import architectures, convolutions, models
from normkit._command.bench.convolutions import Layer
from normkit._command.cli import main
from normkit._cpu import estimate_convolution
from normkit._ops.convolution_call import ConvolutionCall

TINY = [
    Layer("tiny", "instance_norm snake weight_norm conv add", (1, 32, 40), (7,), dilation=3),
    Layer("tiny", "group_norm silu conv add", (1, 32, 8, 8), (3, 3)),
    Layer("tiny", "conv batch_norm relu", (1, 32, 2, 6, 6), (1, 3, 3)),
]


def promise(monkeypatch, speedup):
    """Decides the rule on the shape, which would leave every tiny layer to oneDNN."""

    def estimate(problem, keeps_filters):
        return estimate_convolution(problem, keeps_filters)._replace(speedup=speedup)

    monkeypatch.setattr("normkit._cpu.estimate_convolution", estimate)


@pytest.fixture(autouse=True)
def tiny_layers(monkeypatch):
    monkeypatch.setattr(convolutions, "LAYERS", TINY)
    monkeypatch.setattr(convolutions, "_BRIEF_BUDGET", 0)
    promise(monkeypatch, 2.0)


@pytest.fixture
def bench(tmp_path):
    def run(mode, *words):
        main(["bench", f"--{mode}", *words, "--json", str(tmp_path / "b.json")])
        results = json.loads((tmp_path / "b.json").read_text())
        assert results["format"] == 1
        (row,) = results[mode]
        return row

    return run


@pytest.mark.parametrize("rank", ["1d", "2d", "3d"])
def test_the_kernel_runs_in_each_rank(rank, bench, launches, capsys):
    row = bench("convolutions", rank)
    assert any("convolution" in repr(program.run.kernel).lower() for program in launches)
    assert row["kernel_ran"] == {"native": False, "backend": True, "freeze": True}
    assert set(row["seconds"]) == {"eager", "eager_planar", "alone", "copy", *row["errors"]}
    assert all(0 < error < 5e-6 for error in row["errors"].values())
    assert "×*" not in capsys.readouterr().out


@pytest.mark.parametrize("when", ["compiled", "called"])
def test_a_layer_that_is_left_to_onednn_is_marked(when, bench, monkeypatch, capsys):
    if when == "compiled":
        promise(monkeypatch, 0.0)
    else:
        monkeypatch.setattr(ConvolutionCall, "run", lambda *_: None)
    assert not any(bench("convolutions", "2d")["kernel_ran"].values())
    assert capsys.readouterr().out.count("×*") == 2


@pytest.mark.parametrize("factor", [1.00002, float("nan")])
def test_a_wrong_result_is_not_timed(factor, bench, monkeypatch):
    run = ConvolutionCall.run

    def spoiled(*arguments):
        found = run(*arguments)
        return found._replace(y=found.y * factor)

    monkeypatch.setattr(ConvolutionCall, "run", spoiled)
    with pytest.raises(SystemExit, match=r"backend is off by .* was not timed"):
        bench("convolutions", "2d")


@pytest.mark.parametrize(
    "option", ["--device cuda", "--dtypes bfloat16", "--peers", "--targets", "--plot b.png"]
)
def test_an_option_that_does_not_apply_is_rejected(option):
    with pytest.raises(SystemExit, match=f"--convolutions .*{option.split()[0]}"):
        main(["bench", "--convolutions", *option.split()])


def test_models_count_and_profile_norms_apart_from_the_kernel(bench, monkeypatch, launches):
    def tiny():
        first, second = (torch.nn.Conv2d(32, 32, 3) for _ in range(2))
        layers = first, torch.nn.GroupNorm(32, 32), torch.nn.SiLU(), second
        return torch.nn.Sequential(*layers), (torch.randn(1, 32, 12, 12),)

    ran = []
    monkeypatch.setattr(models, "MODELS", [architectures.Model("tiny", tiny)])
    monkeypatch.setattr(
        models, "_outside", lambda call: ran.append(convolutions._runs_the_kernel(call)) or 1.0
    )
    row = bench("models", "tiny", "inference", "float32", "--peers")
    assert any("convolution" in repr(program.run.kernel).lower() for program in launches)
    assert (row["fused"], row["left"]) == (1, 0) and row["difference"] < 1e-5
    assert ran and not any(ran)
