"""`normkit bench --models`: the peers, the engines' telemetry and the targets."""

import json
import os
from unittest import mock

import pytest
import torch
from rich.console import Console
from torch import nn

from normkit._command.bench import architectures, contenders, model_report, models, plot, serving
from normkit._command.cli import main

needs_openvino = pytest.mark.skipif(not contenders.is_installed("openvino"), reason="no OpenVINO")


def tiny():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
    return nn.Sequential(*layers), (torch.randn(2, 3, 8, 8),)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Returns a function that measures a tiny model under ResNet-50's name, and returns its row."""
    (resnet,) = (model for model in architectures.MODELS if model.name == "resnet-50")
    monkeypatch.setattr(models, "MODELS", [resnet._replace(build=tiny)])
    monkeypatch.setattr(models, "PADDLE_MODELS", ())

    def run(mode, *peers):
        path = tmp_path / "m.json"
        main(["bench", "--models", mode, "float32", "--json", str(path), "--peers", *peers])
        (row,) = json.loads(path.read_text())["models"]
        return row

    return run


@pytest.fixture
def export(monkeypatch):
    """Makes every engine seem installed, and hands it the model in place of a file."""
    export = mock.Mock(side_effect=lambda model, inputs, folder: model)
    monkeypatch.setattr(serving, "export", export)
    monkeypatch.setattr(contenders, "is_installed", lambda peer: True)
    return export


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param("onnxruntime", marks=pytest.mark.slow),
        pytest.param("openvino", marks=[pytest.mark.slow, needs_openvino]),
    ],
)
def test_an_engine_serves_one_sample(engine, bench):
    row = bench("batch", engine)
    assert set(row["seconds"]) == {"eager", "normkit", "backend", "freeze", engine}


def test_the_engines_share_one_export_and_their_second_calls_are_timed(bench, export, monkeypatch):
    calls = []

    def engine(model):
        calls.append(mock.Mock(side_effect=model))
        return calls[-1]

    monkeypatch.setattr(serving, "ENGINES", dict.fromkeys(serving.ENGINES, engine))
    row = bench("batch", "onnxruntime", "openvino")
    assert export.call_count == 1 and len(calls) == 2
    assert calls[1].call_count > 2 * len(row["samples"]["openvino"])
    assert row["targets"] == {"over_engines": 1.2} and row["difference"] < 1e-5
    assert set(row["peak"]) == {"eager", "backend", "freeze"}
    assert min(row["peak"].values()) >= 8 * 6 * 6 * 4  # These are the result's bytes.


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_peer_with_a_wrong_result_is_not_timed(factor, bench, export, monkeypatch):
    monkeypatch.setitem(serving.ENGINES, "openvino", lambda model: lambda x: model(x) * factor)
    with pytest.warns(UserWarning, match="openvino is left out of resnet-50: its result is off"):
        row = bench("batch", "openvino", "channels_last")
    assert "openvino" not in row["seconds"] and "channels_last" in row["seconds"]


def test_a_missing_engine_is_named(bench, capsys, monkeypatch):
    monkeypatch.setattr(contenders, "is_installed", lambda peer: False)
    assert "openvino" not in bench("batch", "openvino")["seconds"]
    assert "Not installed: openvino" in capsys.readouterr().out


def test_training_has_channels_last_but_no_engine_and_no_target(bench, export):
    row = bench("training", "channels_last", "openvino")
    assert "channels_last" in row["kept"] and not export.called and not row["targets"]


@pytest.mark.parametrize(
    ("mode", "targets"),
    [
        ("training", {"training": 2, "less_peak": 0.35}),
        ("inference", {"over_engines": 2, "unfrozen": 0.8}),
    ],
)
def test_a_row_has_the_targets_of_its_mode(mode, targets, bench, monkeypatch):
    monkeypatch.setattr(models, "MODELS", [architectures.Model("ddpm", tiny)])
    assert bench(mode)["targets"] == targets


def test_channels_last_converts_a_copy_of_each_kind_of_convolution():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Conv3d(4, 4, 3))
    image, volume = serving.channels_last(model)
    assert image(torch.randn(2, 1, 5, 5)).stride(1) == 1
    assert volume(torch.randn(2, 4, 5, 5, 5)).stride(1) == 1
    assert model[1].weight.is_contiguous() and not serving.has_channels_last(nn.Conv1d(4, 4, 3))


def test_only_models_take_their_peers():
    with pytest.raises(SystemExit, match="openvino is a peer only with --models"):
        main(["bench", "--peers", "openvino"])


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=needs_openvino)])
def test_openvino_is_imported_without_its_telemetry(is_real, tmp_path, python):
    """The mock telemetry leaves a file when it is imported, and does nothing else."""
    trace, telemetry = tmp_path / "trace", tmp_path / "openvino_telemetry"
    telemetry.mkdir()
    (telemetry / "__init__.py").write_text(f"open({str(trace)!r}, 'w').close()\nraise ImportError")
    if not is_real:
        source = "try:\n    import openvino_telemetry\nexcept ImportError:\n    pass\nCore = object"
        (tmp_path / "openvino.py").write_text(source)
    start = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); "
    python(start + "from normkit._command.bench import serving; serving.import_openvino().Core()")
    assert not trace.exists()
    python(start + "import openvino")
    assert trace.exists()


def test_the_command_turns_off_the_telemetry_of_onnx_runtime(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    main(["info"])
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def row_of(seconds, **optional):
    samples = {way: [time] * 3 for way, time in seconds.items()}
    required = {"model": "m", "pretrained": True, "mode": "inference", "dtype": "float32"}
    return required | {"seconds": seconds, "samples": samples, "difference": 0.0} | optional


def shown(row, with_targets):
    console = Console(width=200, record=True)
    model_report.show([row], console, with_targets)
    return " ".join(console.export_text().split())


def test_the_report_judges_against_the_faster_engine(tmp_path):
    row = row_of(
        {"eager": 8, "backend": 2, "freeze": 1, "onnxruntime": 4, "openvino": 3},
        targets=architectures.TARGETS["hifi-gan"],
        peak={"eager": 9 << 20, "backend": 5 << 20, "freeze": 4 << 20},
    )
    assert "OpenVINO 3.00× 2.5× met 0.50× 0.8× missed 9.0 5.0 4.0" in shown(row, True)
    assert "OpenVINO 3.00× 0.50× 9.0 5.0 4.0" in shown(row, False)
    plot.save_model_plot([row], {"processor": "p"}, str(tmp_path / "m.svg"))
    assert "OpenVINO" in (tmp_path / "m.svg").read_text()


@pytest.mark.parametrize(
    ("model", "peak", "cells"),
    [
        ("unet-3d", 60, "1.80× 2× missed 60% 35% less met"),
        ("unet-3d", 70, "1.80× 2× missed 70% 35% less missed"),
        ("resnet-18", 70, "1.80× 1.6× met 70% *"),
        ("bit", 70, "1.80× 70% *"),
    ],
)
def test_the_report_judges_a_training_step(model, peak, cells):
    row = row_of(
        {"eager": 9, "backend": 5},
        mode="training",
        targets=architectures.TARGETS.get(model, {}),
        peak={"eager": 100, "backend": peak},
    )
    assert cells in shown(row, True) and f"1.80× {peak}% *" in shown(row, False)


def test_the_report_takes_a_row_without_the_optional_keys():
    row = row_of({"eager": 8, "backend": 2, "freeze": 1, "onnxruntime": 4})
    assert "ONNX Runtime 4.00× 0.50×" in shown(row, True)


def test_each_target_names_a_model():
    assert set(architectures.TARGETS) <= {model.name for model in architectures.MODELS}


def test_random_batch_norms_keep_the_activations_in_range():
    (mobilenet,) = (model for model in architectures.MODELS if model.name == "mobilenet-v2")
    model, (x,) = models.build(mobilenet, "float32", "cpu")
    assert 0.1 < serving.first_output(model.eval(), [x[:1]]).std() < 10
