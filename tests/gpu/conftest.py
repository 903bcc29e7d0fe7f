"""Chooses the GPU tests that can run here: on a card, under Triton's interpreter, or neither."""

import os

import pytest
import torch

INTERPRETED = os.environ.get("NORMKIT_BACKEND") == "triton"
if INTERPRETED:  # These need Triton's compiler, or would start the interpreter again.
    collect_ignore = ["test_compiled_code.py", "test_launches.py", "test_interpreted.py"]
    collect_ignore.append("test_safety.py")
elif torch.cuda.is_available():
    collect_ignore = ["test_interpreted.py"]
else:  # `test_interpreted.py` runs the kernels' tests, in processes that have the interpreter on.
    collect_ignore = ["test_kernels.py", "test_expressions.py", "test_on_a_card.py"]

# Under the interpreter these tests have a quick case for each operator, and the others have one.
BY_OPERATOR = "test_matches_reference", "test_each_branch_of_the_launch_rules"


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """The interpreter takes about a second for a case, so a test's further cases are slow."""
    if not INTERPRETED:
        return
    seen = set()
    for item in items:
        if item.path.name != "test_kernels.py" or item.get_closest_marker("huge"):
            continue
        name = item.originalname
        operator = item.callspec.params["case"].operator if name in BY_OPERATOR else None
        if (name, operator) in seen:
            item.add_marker(pytest.mark.slow)
        seen.add((name, operator))


@pytest.fixture
def device():
    return "cpu" if INTERPRETED else "cuda"


@pytest.fixture
def without_self_check(monkeypatch):
    """Its calls would be counted among a test's own."""
    from normkit._devices import self_check

    monkeypatch.setattr(self_check, "ensure", lambda *_: None)


@pytest.fixture(autouse=True)
def no_gpu_is_rejected():
    """The framework's operators would pass a test in the kernels' place."""
    from normkit._devices import faults

    yield
    assert not faults


@pytest.fixture
def driver(monkeypatch):
    """CPU tensors pass for those of GPU 0, whose launches do nothing."""
    import stand_in

    yield from stand_in.installed(monkeypatch)


@pytest.fixture
def programs(monkeypatch, without_self_check):
    """The launches of every GPU call, as proof of which kernels ran."""
    from normkit._gpu.program import Program

    seen, run = [], Program.__call__

    def record(program, *args):
        seen.append(program.schedule.launches)
        run(program, *args)

    monkeypatch.setattr(Program, "__call__", record)
    return seen
