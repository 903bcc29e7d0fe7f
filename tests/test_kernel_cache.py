"""Waiting for kernels: `normkit warm`, the lock, the notice and the cache's folder."""

import logging
import shlex

import pytest
from filelock import FileLock

from normkit._cli import main
from normkit._cpu import cache, compiler

# Shapes that `warm` does not list, in both layouts, with and without each pass's extras.
AFTER_WARMING = """
    import itertools, torch, normkit.torch.functional as F
    from normkit._core.activations import OFFERED
    from normkit._cpu import compiler
    compiler.store = None
    shapes = (3, 12, 5, 7), (2, 320, 64, 64), (40, 32, 2, 2), (1, 8, 300, 500), (33, 64)
    activations = [None, *(("leaky_relu", 0.2) if a == "leaky_relu" else a for a in OFFERED)]
    for shape, activation, is_last in itertools.product(shapes, activations, [False, True]):
        x = torch.randn(shape)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else x
        weight, bias = torch.randn(2, shape[1]).unbind()
        for needs_dx in True, False:
            leaves = x.requires_grad_(needs_dx), weight.requires_grad_(), bias.requires_grad_()
            F.group_norm(x, 4, weight, bias, activation=activation).backward(torch.ones(shape))
    print("nothing was compiled")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NORMKIT_CACHE_DIR", str(tmp_path))
    cache.folder.cache_clear()
    yield cache.folder()
    cache.folder.cache_clear()


def test_warm_needs_no_framework_and_leaves_nothing_to_compile(python, tmp_path):
    command = [
        "import sys; sys.modules['torch'] = sys.modules['paddle'] = None",
        "from normkit._cli import main",
        "main(['warm', 'group_norm', '--dtypes', 'float32'])",
    ]
    assert str(tmp_path) in python("; ".join(command), NORMKIT_CACHE_DIR=tmp_path)
    assert python(AFTER_WARMING, NORMKIT_CACHE_DIR=tmp_path) == "nothing was compiled"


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


def test_a_tilde_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NORMKIT_CACHE_DIR", "~/x")
    assert cache.root() == tmp_path / "x"


def test_info_shows_other_caches_and_never_a_users_folder(folder, capsys):
    stale, own = folder.with_name("0" * 16), folder.with_name("notes")
    for each in stale, own, folder:
        each.mkdir()
        (each / "unit.o").write_bytes(bytes(2**20))
    main(["info"])
    lines = {line[:14].strip(): line[14:] for line in capsys.readouterr().out.splitlines()}
    assert lines["other caches"].startswith("1.0 MiB")
    assert shlex.split(lines["to clear them"]) == ["rm", "-r", str(stale)]
