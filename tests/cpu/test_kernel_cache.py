"""Waiting for kernels: `normkit warm`, the lock, the notice and the cache's folder."""

import argparse
import contextlib
import logging
import os
import pickle
import random
import re
import resource
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import breadth
import pytest
from filelock import FileLock

import normkit
from normkit import _files
from normkit._command import warm
from normkit._command.cli import main
from normkit._cpu import cache, compiler
from normkit._cpu.layout import variant_of

# Shapes that `warm` does not list, in both layouts, with and without each pass's extras.
GROUP_NORM_CALLS = """
    import itertools, torch, normkit.torch.functional as F
    from normkit._core.activations import ACTIVATIONS, OFFERED
    from normkit._cpu import compiler
    compiler.store = None
    shapes = (3, 12, 5, 7), (2, 320, 64, 64), (40, 32, 2, 2), (1, 8, 300, 500), (33, 64)
    activations = [None, *((a, 0.2) if ACTIVATIONS[a].parameter else a for a in OFFERED)]
    for shape, activation, is_last in itertools.product(shapes, activations, [False, True]):
        x = torch.randn(shape)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else x
        weight, bias = torch.randn(2, shape[1]).unbind()
        for needs_dx in True, False:
            leaves = x.requires_grad_(needs_dx), weight.requires_grad_(), bias.requires_grad_()
            F.group_norm(x, 4, weight, bias, activation=activation).backward(torch.ones(shape))
    print("nothing was compiled")
"""
WEIGHT_NORM_CALLS = """
    import numpy as np, normkit.numpy as nk
    from normkit._cpu import compiler
    compiler.store = None
    for shape in (3, 12, 5, 7), (320, 64, 3, 3), (33, 64), (2, 90000):
        for axis in 0, 1:
            v, g = np.ones(shape, "f"), np.ones(shape[axis], "f")
            nk.weight_norm_vjp(v, g, axis)[1](v)
    print("nothing was compiled")
"""
CONVOLUTION_CALLS = """
    import torch
    from torch import nn
    from normkit._cpu import compiler
    compiler.store = None
    def block(channels, out_channels):
        return nn.GroupNorm(8, channels), nn.SiLU(), nn.Conv2d(channels, out_channels, 3, padding=1)
    model = nn.Sequential(*block(32, 128), *block(128, 320), *block(320, 64))
    fused = torch.compile(model, backend="normkit", options={"convolutions": "fused"})
    with torch.no_grad():
        fused(torch.randn(2, 32, 21, 24))
    fused(torch.randn(2, 32, 21, 24)).square().sum().backward()
    for kernel in "forward", "weight_gradient", "corrections":
        assert any(name.startswith(f"convolution.{kernel}") for name in compiler._engines)
    print("nothing was compiled")
"""
CALLS = {
    "group_norm": GROUP_NORM_CALLS,
    "weight_norm": WEIGHT_NORM_CALLS,
    "convolution": CONVOLUTION_CALLS,
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NORMKIT_CACHE_DIR", str(tmp_path))
    cache.folder.cache_clear()
    yield cache.folder()
    cache.folder.cache_clear()


@pytest.mark.parametrize("operator", breadth.slow_except(["weight_norm"], CALLS))
def test_warm_needs_no_framework_and_leaves_nothing_to_compile(operator, python, tmp_path):
    command = [
        "import sys; sys.modules['torch'] = sys.modules['paddle'] = None",
        "from normkit._command.cli import main",
        f"main(['warm', '{operator}', '--dtypes', 'float32'])",
    ]
    assert str(tmp_path) in python("; ".join(command), NORMKIT_CACHE_DIR=tmp_path)
    assert python(CALLS[operator], NORMKIT_CACHE_DIR=tmp_path) == "nothing was compiled"


def test_warm_without_words_can_schedule_every_operator():
    tasks = warm._tasks([])
    assert len({sample.record for sample in tasks}) == 12
    for sample in pickle.loads(pickle.dumps(tasks)):  # Worker processes get them in this way.
        assert list(warm._schedules(next(warm._variations(sample)), "bfloat16"))


def units_for(samples):
    schedules = (
        schedule
        for sample in samples
        for each in warm._variations(sample)
        for schedule in warm._schedules(each, "float32")
    )
    variants = {variant_of(run) for schedule in schedules for run in schedule}
    return {unit.name for variant in variants for unit in compiler.units(variant) if unit}


@pytest.mark.parametrize(
    "operator",
    breadth.slow_except(
        ["group_norm"], ["group_norm", "batch_norm", "instance_norm", "layer_norm", "weight_norm"]
    ),
)
def test_random_shapes_need_no_unit_that_warm_lacks(operator, monkeypatch):
    samples = [each for each in warm._tasks([operator]) if not each.attributes.get("activation")]
    built = units_for(samples)
    generator = random.Random(4)

    def size(largest):
        return int(largest ** generator.random())

    shapes = [
        (size(300), 2 * size(1000), generator.choice([1, 1, 16, 64]) * (1 + size(5000)))
        for _ in range(150)
    ]
    monkeypatch.setattr(warm, "_SHAPES", shapes)
    needed = units_for(samples)
    assert needed and not needed - built


def test_warm_refuses_an_unknown_word():
    with pytest.raises(SystemExit, match="'nonesuch' is in none of"):
        main(["warm", "nonesuch"])


def test_a_read_only_cache_is_used_and_the_rest_is_built_in_memory(folder, monkeypatch):
    cache.fill("stored", lambda: b"old")

    def refuse(*arguments, **keywords):  # File modes do not stop the superuser.
        raise PermissionError

    monkeypatch.setattr(FileLock, "acquire", refuse)
    monkeypatch.setattr(type(folder), "write_bytes", refuse)
    assert cache.fill("stored", lambda: b"new") == b"old"
    assert cache.fill("missing", lambda: b"new") == b"new" and cache.read("missing") is None


@contextlib.contextmanager
def full_disk():
    """A write fails after a file's first 100 bytes, in this process and in those that it starts."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".lock")


def test_a_full_disk_leaves_nothing_and_the_kernel_is_stored_later(folder):
    code = bytes(1000)
    with full_disk():
        found = cache.fill("unit", lambda: code)
    assert found == code and contents(folder) == []
    assert cache.fill("unit", lambda: code) == cache.read("unit") == code


def test_an_interrupted_write_leaves_nothing(folder, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cache.fill("unit", lambda: b"code")
    assert contents(folder) == []


def test_a_killed_writers_file_is_removed_once_it_is_too_old_to_be_in_use(folder):
    killed = [
        "import os, pathlib, signal",
        "from normkit._cpu import cache",
        "pathlib.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)",
        "cache.fill('killed', lambda: b'code')",
    ]
    assert subprocess.run([sys.executable, "-c", "; ".join(killed)]).returncode == -signal.SIGKILL
    (partial,) = contents(folder)
    cache.fill("first", lambda: b"code")
    assert contents(folder) == [partial, "first.o"]
    for path in folder.iterdir():
        os.utime(path, (time.time() - 7200,) * 2)
    cache.fill("second", lambda: b"code")
    assert contents(folder) == ["first.o", "second.o"]


def test_warm_fails_on_a_full_disk_even_if_the_cache_has_other_kernels(folder, python):
    cache.fill("stored", lambda: b"code")
    code = """
        import resource
        from normkit._command.cli import main
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        try:
            main(["warm", "spectral_norm", "--dtypes", "float32"])
        except SystemExit as error:
            print(error)
    """
    assert f"cannot write to {folder}" in python(code, PYTHONDONTWRITEBYTECODE=1)
    assert contents(folder) == ["stored.o"]


@pytest.mark.parametrize("name", ["results.json", "plot.png"])
def test_a_full_disk_leaves_the_benchmarks_earlier_file(name, tmp_path):
    from normkit._command.bench import plot, results

    path = tmp_path / name
    path.write_text("earlier")
    row = {
        "elements": 1,
        "operator": "renorm",
        "pass": plot.FORWARD,
        "seconds": {"normkit": 2},
        "floor": 1,
    }
    with pytest.raises(OSError, match="too large"), full_disk():
        if name == "plot.png":
            plot.save_plot([row], str(path))
        else:
            options = argparse.Namespace(device="cpu", reuse_memory=False, json=str(path))
            results.save(options, "rows", [row])
    assert contents(tmp_path) == [name] and path.read_text() == "earlier"


def test_the_benchmark_writes_through_a_link_and_into_a_pipe(tmp_path):
    link, (reader, writer) = tmp_path / "link", os.pipe()
    link.symlink_to(tmp_path / "target")
    with open(reader, "rb") as received:
        with open(writer, "wb"):
            for name in str(link), f"/dev/fd/{writer}":
                _files.save_output(name, b"rows")
        assert received.read() == (tmp_path / "target").read_bytes() == b"rows"


def test_a_lock_that_is_never_released_delays_a_build_but_does_not_stop_it(folder, monkeypatch):
    monkeypatch.setattr(cache, "LONGEST_WAIT", 0.1)
    with FileLock(folder / "unit.lock"):
        assert cache.fill("unit", lambda: b"code") == b"code" == cache.read("unit")


def test_one_line_is_logged_after_two_seconds(folder, monkeypatch, caplog):
    now = [0.0]
    monkeypatch.setattr(compiler, "waited", 0.0)
    monkeypatch.setattr(compiler.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(compiler, "store", lambda unit: now.insert(0, now[0] + 0.9))
    with caplog.at_level(logging.WARNING, "normkit"):
        lines = [compiler._wait_for(None) or len(caplog.records) for _ in range(5)]
    assert lines == [0, 0, 1, 1, 1] and "once" in caplog.text and str(folder) in caplog.text


@pytest.mark.parametrize("changed", ["__init__.py", "_core/layout.py", "_cpu/kernels/slices.py"])
def test_an_upgrade_of_a_zip_gets_another_folder(changed, python, tmp_path):
    package, archive = Path(normkit.__file__).parent, tmp_path / "app.zip"

    def folder_of_release(version):
        with zipfile.ZipFile(archive, "w") as zipped:
            for path in package.rglob("*.py"):
                line = f"__version__ = '{version}'" if path == package / changed else ""
                zipped.writestr(str(path.relative_to(package.parent)), path.read_text() + line)
        code = """
            from normkit._cpu import cache
            assert "app.zip" in cache.__file__
            print(cache.folder())
        """
        return python(code, PYTHONPATH=archive)

    assert folder_of_release("1.0") != folder_of_release("1.1")


def test_the_cache_is_private_under_any_umask(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("NORMKIT_CACHE_DIR", str(tmp_path / "app/cache"))
    cache.folder.cache_clear()
    umask = os.umask(0)
    try:
        cache.fill("unit", lambda: b"code")
    finally:
        os.umask(umask)
    created = tmp_path / "app", cache.root(), cache.folder()
    assert [path.stat().st_mode & 0o777 for path in created] == [0o755, 0o700, 0o700]
    assert cache.read("unit") == b"code"


@pytest.mark.skipif(os.getuid() != 0, reason="changes its user")
def test_another_user_reads_a_cache_after_the_documented_step(python, request):
    manual = (request.config.rootpath / "docs/compiling.md").read_text()
    (step,) = re.findall("chmod .*", manual)
    as_another_user = """
        import os
        from normkit._command import info
        from normkit._cpu import cache
        folder = cache.folder()
        os.setuid(65534)
        info._size(folder, *cache.other_folders())
        print(cache.fill("unit", lambda: b"own").decode(), os.access(folder, os.W_OK))
    """
    with tempfile.TemporaryDirectory() as image:  # Other users cannot reach pytest's folders.
        os.chmod(image, 0o755)
        place = {"NORMKIT_CACHE_DIR": f"{image}/cache"}
        python("from normkit._cpu import cache; cache.fill('unit', lambda: b'warmed')", **place)
        assert python(as_another_user, **place) == "own False"
        subprocess.run(step, shell=True, env=os.environ | place, check=True)
        assert python(as_another_user, **place) == "warmed False"


def test_a_tilde_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NORMKIT_CACHE_DIR", "~/x")
    assert cache.root() == tmp_path / "x"


def test_a_user_without_a_home_keeps_kernels_in_memory(folder, monkeypatch):
    for name in "NORMKIT_CACHE_DIR", "XDG_CACHE_HOME", "HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 2**31 - 2)  # It is in no list of users.
    monkeypatch.chdir(folder.parent)
    cache.folder.cache_clear()
    assert cache.fill("unit", lambda: b"code") == b"code"
    assert cache.read("unit") is None and not any(folder.parent.iterdir())


def test_info_shows_other_caches_and_never_a_users_folder(folder, capsys):
    stale, own = folder.with_name("0" * 16), folder.with_name("notes")
    for each in stale, own, folder:
        each.mkdir()
        (each / "unit.o").write_bytes(bytes(2**20))
    main(["info"])
    lines = {line[:14].strip(): line[14:] for line in capsys.readouterr().out.splitlines()}
    assert lines["other caches"].startswith("1.0 MiB")
    assert shlex.split(lines["to clear them"]) == ["rm", "-r", str(stale)]
