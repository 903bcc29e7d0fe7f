"""The `normkit` command: `info`, `check` and each mode of `bench`."""

import collections
import functools
import json
import logging
import operator
import re
import sys
from types import SimpleNamespace
from unittest import mock

import breadth
import pytest
import torch
from rich.console import Console

import normkit._reference
import normkit.numpy
from normkit._command.bench import (
    architectures,
    contenders,
    models,
    peaks,
    report,
    sharded,
    timing,
    weights,
    workloads,
)
from normkit._command.check import accuracy, devices
from normkit._command.cli import main
from normkit._devices.samples import PUBLIC_SAMPLES
from normkit.torch import patch
from normkit.torch._tools.observing import observe


def test_info(capsys):
    main(["info"])
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("numba", "bits", "threads", "kernel cache"))


def test_bench_writes_a_table_json_and_a_plot(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(contenders, "is_installed", lambda peer: peer != "paddle")
    files = ["--json", str(tmp_path / "b.json"), "--plot", str(tmp_path / "b.png")]
    main(["bench", "1x32x4x4", "float32", "planar", *files])
    rows = json.loads((tmp_path / "b.json").read_text())["rows"]
    assert len(rows) == 16
    assert set(rows[0]["seconds"]) == {"normkit", "copy", "eager", "onnxruntime"}
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    assert "Not installed: paddle" in printed and "Microseconds for a call" in printed


def test_bench_does_not_time_a_wrong_result(monkeypatch):
    monkeypatch.setattr(contenders.functional, "renorm", lambda x, *_: x * 1)
    with pytest.raises(SystemExit, match="was not timed"):
        main(["bench", "renorm", "1x32x4x4"])


def shrunk(workload):
    def shrink(shape):
        return tuple(size if size == 256 else min(size, 16) for size in shape)

    operands = tuple(map(shrink, workload.written.operand_shapes))
    written = workload.written._replace(operand_shapes=operands)
    return workload._replace(shape=shrink(workload.shape), written=written)


WRITTEN = [shrunk(w) for w in workloads.select(["float32"], ["planar"]) if w.written]


@pytest.mark.parametrize(
    "workload", breadth.slow_after(1, WRITTEN[::-1]), ids=lambda w: w.written.formula
)
def test_bench_reaches_written_chains_by_the_back_end(workload, tmp_path, monkeypatch, launches):
    monkeypatch.setattr(workloads, "select", lambda *_: [workload])
    main(["bench", "--peers", "eager", "--json", str(tmp_path / "b.json")])
    _, both = json.loads((tmp_path / "b.json").read_text())["rows"]
    assert launches and both["error"] > 0 and set(both["seconds"]) == {"normkit", "copy", "eager"}


def test_bench_does_not_time_a_wrong_written_chain(monkeypatch):
    def off_by_a_little(graph, inputs):
        return lambda *tensors: [result * 1.001 for result in graph(*tensors)]

    monkeypatch.setattr(workloads, "select", lambda *_: WRITTEN[:1])
    monkeypatch.setattr(contenders, "backend", off_by_a_little)
    with pytest.raises(SystemExit, match="was not timed"):
        main(["bench"])


@pytest.mark.parametrize("mode", [[], ["--models"], ["--weights"], ["--first-call"]], ids=str)
def test_bench_explains_a_filter_that_matches_nothing(mode):
    with pytest.raises(SystemExit, match=r"name holds all of \['nonesuch'\]"):
        main(["bench", "nonesuch", *mode])


def test_an_unsteady_copy_gives_no_verdict():
    times = iter([0.6, 6] * 100)
    assert not timing.medians({"copy": None}, lambda call, count: next(times), 0.0)[1]
    assert timing.medians({"copy": None}, lambda call, count: 0.03, 0.0)[1]


def test_check_passes_and_can_fail(capsys, monkeypatch):
    main(["check"])
    assert "PASSED" in capsys.readouterr().out
    renorm = normkit.numpy.renorm_vjp
    monkeypatch.setattr(normkit.numpy, "renorm_vjp", lambda x, **rest: renorm(x * 1.001, **rest))
    with pytest.raises(SystemExit, match="FAILED"):
        main(["check"])


_CONVOLUTION_RESULTS = "y", "dx", "dweight", "dbias"


@pytest.mark.parametrize("wrong", _CONVOLUTION_RESULTS)
def test_check_notices_a_wrong_convolution(wrong, capsys, monkeypatch):
    monkeypatch.setattr(devices, "PUBLIC_SAMPLES", [])
    convolution = normkit._reference.convolution

    def slightly_off(*given):
        y, pullback = convolution(*given)
        factors = [1.00002 if name == wrong else 1 for name in _CONVOLUTION_RESULTS]
        return y * factors[0], lambda dy: tuple(map(operator.mul, pullback(dy), factors[1:]))

    monkeypatch.setattr(normkit._reference, "convolution", slightly_off)
    with pytest.raises(SystemExit, match="FAILED"):
        main(["check"])
    failures = re.findall(r"WRONG .* convolution.*", capsys.readouterr().out)
    assert {"with gradients" in line for line in failures} == {True, wrong != "y"}


def test_check_can_run_every_sample_through_pytorch():
    """A GPU is checked by that way."""
    run = functools.partial(devices._with_torch, "cpu")
    for sample in PUBLIC_SAMPLES:
        assert devices._error(sample, run) <= devices._BOUNDS[sample.dtype], sample


def test_every_public_operator_has_a_sample():
    public = {name.removesuffix("_vjp") for name in normkit.numpy.__all__ if name.endswith("_vjp")}
    assert {sample.record.name for sample in PUBLIC_SAMPLES} == public


def test_gpu_report_gives_bandwidth_and_a_verdict(capsys):
    rows = [
        {"workload": "w", "pass": name, "elements": 1 << 24, "bytes": 1 << 26, "steady": True}
        | {"moved": 2e9, "floor": 0.9e-3, "seconds": {"normkit": seconds, "eager": 1.5e-3}}
        for name, seconds in [("forward", 1e-3), ("forward+backward", 2e-3)]
    ]
    report.show(rows, Console(width=200), on_gpu=True, with_targets=True)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("2000", "90%", "1 of 2 large", "Slower than a peer"))


def test_cpu_report_summarizes_operators_and_judges_the_targets(capsys):
    rows = [
        {"workload": f"renorm {dtype}", "operator": "renorm", "dtype": dtype, "steady": True}
        | {"pass": "forward+backward", "elements": 1 << 24, "bytes": 1 << 26, "moved": 2e9}
        | {"floor": 1e-3, "seconds": {"normkit": seconds, "eager": 4.8e-3}}
        for dtype, seconds in [("float32", 1.2e-3), ("bfloat16", 2.4e-3)]
    ]
    report.show(rows, Console(width=200), on_gpu=False, with_targets=True)
    printed = capsys.readouterr().out
    assert re.search(r"renorm +2 +1.70× +2.83× +2.83×", printed)
    assert re.search(r"1.20× +1.25× met.*out of cache, worst +2.00× +1× missed", printed, re.DOTALL)


def test_bench_with_paddle(capsys):
    main(["bench", "1x32x4x4", "--dtypes", "float32", "--peers", "paddle"])
    assert "Called from Paddle" in capsys.readouterr().out


def test_random_workloads_repeat_span_the_sizes_and_run(capsys):
    drawn = workloads.draw(400, 1, ["float32", "bfloat16"])
    assert (
        drawn
        == workloads.draw(400, 1, ["float32", "bfloat16"])
        != workloads.draw(400, 2, ["float32"])
    )
    sizes = sorted(workload.size for workload in drawn)
    assert 500 < sizes[0] < 2e3 and 1e5 < sizes[200] < 1e6 and 5e7 < sizes[-1] < 2e8
    assert len({(workload.operator, workload.layout) for workload in drawn}) == 16
    main(["bench", "--random", "2", "--seed", "4", "--dtypes", "float32"])
    assert "speed-up over each peer" in capsys.readouterr().out


def test_accuracy_table_holds_normkit_to_its_bound(capsys, monkeypatch):
    main(["check", "--accuracy"])
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("normkit", "PyTorch", "Paddle", "ONNX Runtime"))
    monkeypatch.setattr(accuracy, "_BOUND", 1e-9)
    with pytest.raises(SystemExit, match="FAILED"):
        main(["check", "--accuracy"])


@pytest.mark.parametrize(
    "dtypes", breadth.slow_after(1, [["float32"], ["float32", "bfloat16"]]), ids="+".join
)
def test_bench_models(dtypes, tmp_path, capsys, monkeypatch):
    def tiny():
        layers = torch.nn.Conv2d(3, 8, 3), torch.nn.GroupNorm(2, 8), torch.nn.SiLU()
        return torch.nn.Sequential(*layers, torch.nn.Conv2d(8, 1, 1)), (torch.randn(2, 3, 34, 34),)

    monkeypatch.setattr(models, "MODELS", [architectures.Model("tiny", tiny)])
    monkeypatch.setattr(models, "target", SimpleNamespace(HAS_BFLOAT16="bfloat16" in dtypes))
    files = ["--json", str(tmp_path / "m.json"), "--plot", str(tmp_path / "m.svg")]
    main(["bench", "--models", "tiny", "--peers", "eager", *files])
    assert "normkit, frozen" in (tmp_path / "m.svg").read_text()
    rows = json.loads((tmp_path / "m.json").read_text())["models"]
    assert [row["dtype"] for row in rows[::2]] == dtypes
    inference, training = rows[:2]
    assert inference["difference"] < 1e-5 and "random weights" in capsys.readouterr().out
    activation_input = 2 * 8 * 32 * 32 * 4
    assert training["kept"]["eager"] - training["kept"]["normkit"] > 0.99 * activation_input


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's size from /proc")
def test_bench_memory(tmp_path, capsys, monkeypatch):
    def tiny():
        layers = (layer for _ in range(8) for layer in (torch.nn.GroupNorm(2, 4), torch.nn.SiLU()))
        return torch.nn.Sequential(*layers), (torch.randn(1, 4, 1 << 17),)

    monkeypatch.setattr(peaks, "MODELS", [architectures.Model("unet-3d", tiny)])
    monkeypatch.setattr(peaks, "in_new_process", lambda function, *given: function(*given))
    monkeypatch.setenv("COLUMNS", "200")
    main(["bench", "--memory", "--targets", "--json", str(tmp_path / "m.json")])
    (row,) = json.loads((tmp_path / "m.json").read_text())["memory"]
    assert row["process_peak"]["eager"] > 120 << 20
    assert row["process_peak"]["normkit+recompute"] < 0.7 * row["process_peak"]["eager"]
    printed = capsys.readouterr().out
    assert "checkpointing" in printed and printed.count("35% less") == 2


@pytest.mark.parametrize(("way", "recomputes"), [("backend", False), ("recompute", True)])
def test_bench_memory_runs_the_back_end_with_and_without_recompute(way, recomputes, monkeypatch):
    region, compiled = mock.MagicMock(), mock.Mock(side_effect=lambda model, backend: model)
    monkeypatch.setattr(peaks, "recompute", region)
    monkeypatch.setattr(models, "compiled", compiled)
    monkeypatch.setattr(peaks, "process_peak", lambda steps: steps())
    peaks._train(architectures.Model("ddpm", lambda: (torch.nn.PReLU(), (torch.ones(2),))), way)
    assert compiled.called and region.called == recomputes


def test_bench_memory_has_each_model_with_a_target_for_its_peak():
    wanted = {name for name, targets in architectures.TARGETS.items() if "less_peak" in targets}
    assert len(wanted) == 4 and wanted <= set(peaks._BATCHES)


def test_bench_models_converts_a_buffer_that_is_a_view():
    def tiny():
        norm = torch.nn.BatchNorm2d(8)
        norm.running_mean = torch.randn(1, 8)[0]
        return norm.eval(), (torch.randn(2, 8, 4, 4),)

    norm, (x,) = models.build(architectures.Model("tiny", tiny), "bfloat16", "cpu")
    compiled = torch.compile(norm, backend="eager", fullgraph=True)
    assert norm.running_mean.dtype == torch.bfloat16 and torch.equal(compiled(x), norm(x))


def test_bench_models_passes_over_what_pytorch_cannot_run(tmp_path, capsys, monkeypatch):
    def tiny():
        return torch.nn.LocalResponseNorm(5), (torch.randn(2, 8, 4, 4),)

    (alexnet,) = (model for model in architectures.MODELS if model.name == "alexnet")
    monkeypatch.setattr(models, "MODELS", [alexnet._replace(build=tiny)])
    monkeypatch.setattr(models, "PADDLE_MODELS", ())
    options = ["--dtypes", "bfloat16", "float32", "--peers", "--json", str(tmp_path / "m.json")]
    main(["bench", "--models", "alexnet", "inference", *options])
    (row,) = json.loads((tmp_path / "m.json").read_text())["models"]
    assert row["dtype"] == "float32" and "cannot run alexnet" in capsys.readouterr().out


# The norm calls in one forward pass that `patch` converts: one for each norm module.
NORM_CALLS = {
    "vae-decoder": {"group_norm": 30},
    "hifi-gan": {"weight_norm": 78},
    "dac-decoder": {},
    "bit": {"group_norm": 49},
    "alexnet": {"local_response_norm": 2},
    "resnet-18": {"batch_norm": 20},
    "resnet-18-gn": {"group_norm": 20},
    "resnet-50": {"batch_norm": 53},
    "mobilenet-v2": {"batch_norm": 52},
    "efficientnet-b0": {"batch_norm": 49},
    "unet-2d": {"instance_norm": 18},
    "unet-3d": {"instance_norm": 14},
    "convnext": {"layer_norm": 23},
    "wan-decoder": {},
    "dit": {"layer_norm": 25},
    "convnext-v2": {"layer_norm": 23},
    "styletts2-block": {"instance_norm": 6, "weight_norm": 6},
    "movq-decoder": {"group_norm": 33},
    "flux": {"layer_norm": 13, "rms_norm": 16},
}
LEFT_TO_THE_BACK_END = {"wan-decoder": 30}


@pytest.mark.parametrize(
    "model", [m for m in architectures.MODELS if not m.is_pretrained], ids=lambda m: m.name
)
def test_each_model_with_random_weights_builds_and_has_its_norms(model, caplog):
    with torch.device("meta"):
        network, inputs = model.build()
    with caplog.at_level(logging.INFO, "normkit"):
        patch(network)
    calls = collections.Counter()
    for site in observe(lambda: network(*inputs)):
        calls[site.op.name] += site.calls
    assert calls == NORM_CALLS[model.name]
    assert re.search(rf"and left {LEFT_TO_THE_BACK_END.get(model.name, 0)}\b", caplog.text)


@pytest.mark.slow
def test_bench_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr(sharded, "SHAPES", [(1, 64, 8, 8), (1, 64, 33, 16)])
    main(["bench", "--ranks", "2", "--json", str(tmp_path / "r.json")])
    small, large = json.loads((tmp_path / "r.json").read_text())["sharded"]
    assert 0 < small["sent"]["normkit"] == large["sent"]["normkit"] < 2000
    assert large["sent"]["gather"] > small["sent"]["gather"]


@pytest.mark.slow
def test_bench_weights(tmp_path, capsys, monkeypatch):
    shapes = list(weights.vocoder_shapes(512))
    assert len(shapes) == NORM_CALLS["hifi-gan"]["weight_norm"]
    monkeypatch.setattr(weights, "vocoder_shapes", lambda channels: shapes[-3:])
    monkeypatch.setattr(weights, "TABLE", (300, 20))
    monkeypatch.setattr(weights, "_SECONDS", 0)
    main(["bench", "--weights", "--json", str(tmp_path / "w.json")])
    rows = json.loads((tmp_path / "w.json").read_text())["weights"]
    assert [set(row["seconds"]) - {"eager", "normkit"} for row in rows] == [set(), set(), {"copy"}]
    assert "renorm in place" in capsys.readouterr().out


def test_bench_first_call(tmp_path):
    main(["bench", "--first-call", "renorm", "--json", str(tmp_path / "f.json")])
    (row,) = json.loads((tmp_path / "f.json").read_text())["first_calls"]
    assert row["call"] == "renorm" and list(row["seconds"]) == ["empty", "warm"]
    assert row["seconds"]["empty"] > row["seconds"]["warm"]


def test_bench_scaling_compares_pairs(capsys, monkeypatch):
    listed = workloads.tenfold(["float32"])
    assert len({workload.operator for workload in listed}) == 8
    assert {(a.size, b.size) for a, b in zip(listed[::2], listed[1::2], strict=True)} == {
        (3 << 22, 30 << 22)
    }
    pair = [workloads.Workload("rms_norm", (rows, 8), {}, "") for rows in (3, 30)]
    monkeypatch.setattr(workloads, "tenfold", lambda dtypes: pair)
    seconds = iter([1, 1, 11, 13])
    monkeypatch.setattr(timing, "medians", lambda *_: ({"normkit": next(seconds), "copy": 1}, True))
    main(["bench", "--scaling", "--targets"])
    assert re.search(r"11.0× .* met.*13.0× .* missed", capsys.readouterr().out, re.DOTALL)


def test_bench_quick_is_one_screen_without_targets(capsys, monkeypatch):
    listed = workloads.one_each("float32")
    assert len({workload.operator for workload in listed}) == 9
    monkeypatch.setattr(workloads, "one_each", lambda dtype: listed[:2])
    main(["bench", "--quick"])
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("PyTorch", "a copy", listed[0].operator))
    assert "target" not in printed and len(printed.splitlines()) + len(listed) - 2 <= 24


def test_bench_models_in_paddle(tmp_path, capsys, monkeypatch):
    from normkit._command.bench.paddle_architectures import MODELS

    assert tuple(MODELS) == models.PADDLE_MODELS
    monkeypatch.setitem(MODELS, "decoder", MODELS["decoder"]._replace(input_shape=[1, 4, 2, 2]))
    main(["bench", "--models", "paddle-decoder", "inference", "--json", str(tmp_path / "m.json")])
    (row,) = json.loads((tmp_path / "m.json").read_text())["models"]
    assert set(row["seconds"]) == {"eager", "normkit", "to_static", "normkit+to_static"}
    assert row["difference"] < 1e-4
    assert "to_static" in capsys.readouterr().out
