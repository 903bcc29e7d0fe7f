import os

import pytest
import torch

INTERPRETED = os.environ.get("NORMKIT_BACKEND") == "triton"
# Without a GPU, `test_gpu_without_a_card.py` runs these in a process that has the interpreter on.
collect_ignore_glob = [] if INTERPRETED or torch.cuda.is_available() else ["test_*.py"]


@pytest.fixture
def device():
    return "cpu" if INTERPRETED else "cuda"


@pytest.fixture
def programs(monkeypatch):
    """The launches of every GPU call, as proof of which kernels ran."""
    from normkit._gpu.program import Program

    seen, run = [], Program.__call__

    def record(program, *args):
        seen.append(program.schedule.launches)
        run(program, *args)

    monkeypatch.setattr(Program, "__call__", record)
    return seen
