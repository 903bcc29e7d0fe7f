import json

import pytest
from rich.console import Console

import normkit.numpy
from normkit._bench import contenders, report, timing
from normkit._cli import main


def test_info(capsys):
    main(["info"])
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("numba", "bits", "threads", "kernel cache"))


def test_bench_writes_a_table_json_and_a_plot(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(contenders, "is_installed", lambda peer: peer != "paddle")
    files = ["--json", str(tmp_path / "b.json"), "--plot", str(tmp_path / "b.png")]
    main(["bench", "1x32x4x4", "float32", "planar", *files])
    rows = json.loads((tmp_path / "b.json").read_text())["rows"]
    assert len(rows) == 8
    assert set(rows[0]["seconds"]) == {"normkit", "copy", "eager", "onnxruntime"}
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")
    assert "Not installed: paddle" in capsys.readouterr().out


def test_bench_does_not_time_a_wrong_result(monkeypatch):
    monkeypatch.setattr(contenders.functional, "renorm", lambda x, *_: x * 1)
    with pytest.raises(SystemExit, match="was not timed"):
        main(["bench", "renorm", "1x32x4x4"])


def test_bench_explains_a_filter_that_matches_nothing():
    with pytest.raises(SystemExit, match="no workload"):
        main(["bench", "nonesuch"])


def test_an_unsteady_copy_gives_no_verdict():
    times = iter([0.03, 0.3] * 100)
    assert not timing.medians({"copy": None}, lambda call, count: next(times), 0.0)[1]
    assert timing.medians({"copy": None}, lambda call, count: 0.03, 0.0)[1]


def test_check_passes_and_can_fail(capsys, monkeypatch):
    main(["check"])
    assert "PASSED" in capsys.readouterr().out
    renorm = normkit.numpy.renorm_vjp
    monkeypatch.setattr(normkit.numpy, "renorm_vjp", lambda x, *args: renorm(x * 1.001, *args))
    with pytest.raises(SystemExit, match="FAILED"):
        main(["check"])


def test_gpu_report_gives_bandwidth_and_a_verdict(capsys):
    rows = [
        {"workload": "w", "pass": name, "elements": 1 << 24, "bytes": 1 << 26, "steady": True}
        | {"moved": 2e9, "floor": 0.9e-3, "seconds": {"normkit": seconds, "eager": 1.5e-3}}
        for name, seconds in [("forward", 1e-3), ("forward+backward", 2e-3)]
    ]
    report.show(rows, Console(width=200), on_gpu=True)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("2000", "90%", "1 of 2 large", "Slower than a peer"))


def test_bench_with_paddle(capsys):
    main(["bench", "1x32x4x4", "--dtypes", "float32", "--peers", "paddle"])
    assert "Called from Paddle" in capsys.readouterr().out
