"""`normkit bench --convolutions`, and `--models` where normkit's kernel convolves."""

import json
import time
from functools import partial

import pytest
import torch

from normkit._command.bench import convolutions, models
from normkit._command.bench.convolutions import Layer
from normkit._command.cli import main
from normkit._ops.convolution_call import ConvolutionCall

TINY = [
    Layer("tiny", "instance_norm snake weight_norm conv add", (1, 32, 40), (7,), dilation=3),
    Layer("tiny", "group_norm silu conv add", (1, 32, 8, 8), (3, 3)),
    Layer("tiny", "conv batch_norm relu", (1, 32, 2, 6, 6), (1, 3, 3)),
]


@pytest.fixture(autouse=True)
def tiny_layers(monkeypatch):
    monkeypatch.setattr(convolutions, "LAYERS", TINY)
    monkeypatch.setattr(convolutions, "_BRIEF_BUDGET", 0)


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
def test_the_kernel_runs_in_each_rank(rank, bench, launches):
    row = bench("convolutions", rank)
    assert any("convolution" in repr(program.run.kernel).lower() for program in launches)
    assert set(row["seconds"]) == {"eager", "eager_planar", "alone", "copy", *row["errors"]}
    assert all(0 < error < 5e-6 for error in row["errors"].values())


def test_a_layer_that_falls_back_to_onednn_is_not_timed(bench, monkeypatch):
    monkeypatch.setattr(ConvolutionCall, "run", lambda *_: None)
    with pytest.raises(SystemExit, match="did not run the kernel"):
        bench("convolutions", "2d")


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


@torch.no_grad()
def test_the_kernel_counts_as_a_convolution_in_a_models_profile(monkeypatch, launches):
    run = ConvolutionCall.run
    monkeypatch.setattr(ConvolutionCall, "run", lambda *given: time.sleep(2) or run(*given))
    layer = torch.nn.Conv2d(32, 32, 3)
    fused = partial(
        models.compiled(layer, backend="normkit", options={"convolutions": "fused"}),
        torch.randn(1, 32, 8, 8),
    )
    fused()
    assert models._outside(fused) < 2 and launches
