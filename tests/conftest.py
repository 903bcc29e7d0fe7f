"""Fixtures for every folder, and one thread for each process that runs tests."""

import os
import subprocess
import sys
import textwrap

import pytest

import normkit


def pytest_configure():
    """Idle OpenMP threads spin on another worker's core. A test of threads asks for its own."""
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    normkit.set_num_threads(1)


@pytest.fixture
def launches(monkeypatch):
    """The program of each norm's CPU kernel call, as proof that the fast path ran."""
    from normkit._cpu.kernels import transpose
    from normkit._cpu.program import Program

    seen, launch = [], Program.launch

    def record(program, arguments):
        if program.run.kernel is not transpose.KERNEL:
            seen.append(program)
        return launch(program, arguments)

    monkeypatch.setattr(Program, "launch", record)
    return seen


@pytest.fixture
def python(request, monkeypatch):
    """Run code in a new process that has all cores and the helpers, and return its output."""

    def run(code, **environment):
        with monkeypatch.context() as patch:
            patch.chdir(request.config.rootpath / "tests/helpers")
            patch.delenv("OMP_NUM_THREADS", raising=False)
            for name, value in environment.items():
                patch.setenv(name, str(value))
            command = [sys.executable, "-c", textwrap.dedent(code)]
            done = subprocess.run(command, capture_output=True, text=True, timeout=1500)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def two_torch_threads():
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def process_group(tmp_path):
    """Of this process alone."""
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{tmp_path}/ranks", rank=0, world_size=1)
    yield
    dist.destroy_process_group()
