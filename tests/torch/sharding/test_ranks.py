"""Sharded norms on real processes. The checks that each rank runs are in `helpers/ranks.py`."""

import subprocess
import sys

import breadth
import pytest
import ranks
import torch


@pytest.mark.parametrize("count", [2, breadth.slow(3)])
def test_on_real_processes(count, tmp_path):
    torch.multiprocessing.spawn(ranks.main, (count, tmp_path), count)
    assert len(list(tmp_path.glob("passed*"))) == count


@pytest.mark.slow
def test_the_example_runs_under_torchrun(request):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    local = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    command = [*launcher, *local, request.config.rootpath / "examples/sharded_image.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.stdout.count("the same gradients") == 2, done.stderr
