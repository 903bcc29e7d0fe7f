import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def launches(monkeypatch):
    """The (program, threads) of each norm's CPU kernel call, as proof that the fast path ran."""
    from normkit._cpu.kernels import transpose
    from normkit._cpu.program import Program

    seen, launch = [], Program.launch

    def record(program, threads, arguments):
        if program.run.kernel is not transpose.KERNEL:
            seen.append((program, threads))
        launch(program, threads, arguments)

    monkeypatch.setattr(Program, "launch", record)
    return seen


@pytest.fixture
def python(request, monkeypatch):
    """Run code in a new process that can import the tests' modules, and return its output."""

    def run(code, **environment):
        with monkeypatch.context() as patch:
            patch.chdir(request.config.rootpath / "tests")
            for name, value in environment.items():
                patch.setenv(name, str(value))
            command = [sys.executable, "-c", textwrap.dedent(code)]
            done = subprocess.run(command, capture_output=True, text=True, timeout=1500)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def process_group(tmp_path):
    """Of this process alone."""
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{tmp_path}/ranks", rank=0, world_size=1)
    yield
    dist.destroy_process_group()
