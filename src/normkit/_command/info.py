"""`normkit info` prints the versions, processor, GPUs and kernel cache that a bug report needs."""

import argparse
import os
import platform
import shlex
import subprocess
import sys
import warnings
from importlib import metadata, util
from pathlib import Path

import normkit

_PACKAGES = "numpy", "numba", "torch", "triton", "paddlepaddle", "onnxruntime"


def _version(package: str) -> str:
    found = next(iter(metadata.distributions(name=package)), None)
    return found.version if found else "not installed"


def versions() -> dict[str, str]:
    own = {"normkit": normkit.__version__, "python": platform.python_version()}
    return own | {package: _version(package) for package in _PACKAGES}


def processor() -> dict[str, str]:
    from normkit._cpu import target

    return {
        "processor": f"{platform.machine()} {target.CPU}",
        "vector width": f"{target.VECTOR_BITS} bits ({target.INSTRUCTION_SET})",
    }


def _size(*folders: Path) -> str:
    # Other users' folders are private.
    readable = [folder for folder in folders if os.access(folder, os.R_OK)]
    size = sum(path.stat().st_size for folder in readable for path in folder.glob("*.o"))
    return f"{size / 2**20:.1f} MiB"


def _removal(folders: list[Path]) -> str:
    """Returns a shell command that deletes the folders. On Windows it works in PowerShell too."""
    names = [str(folder) for folder in sorted(folders)]
    if sys.platform == "win32":
        return subprocess.list2cmdline(["cmd", "/c", "rmdir", "/s", "/q", *names])
    return shlex.join(["rm", "-r", *names])


def _gpus() -> dict[str, str]:
    if not util.find_spec("torch"):
        return {}
    import torch

    from normkit import _devices
    from normkit.torch._kernels import routes

    def state(index: int) -> str:
        name = torch.cuda.get_device_name(index)
        try:
            reason = routes.why_gpu_index_unsupported(index)
        except (MemoryError, RuntimeError) as error:
            return f"{name}, not checked: {_devices.in_brief(error)}"
        path = f"PyTorch's operators: {reason}" if reason else "normkit's kernels"
        return f"{name}, with {path}"

    return {f"GPU {index}": state(index) for index in range(torch.cuda.device_count())}


def _thread_pools() -> str:
    """Says which threads each front end uses.

    NumPy comes first, since its calls would take the runtime of a PyTorch that is loaded.
    """
    from normkit._cpu import pool
    from normkit.numpy._memory import NumpyMemory

    pools = {"NumPy": pool.describe(NumpyMemory.openmp_libraries)}
    if util.find_spec("torch"):
        from normkit.torch._kernels.memory import TorchMemory

        pools["PyTorch"] = pool.describe(TorchMemory.openmp_libraries)
    if util.find_spec("paddle"):
        with warnings.catch_warnings(action="ignore"):  # Paddle remarks on its build tools.
            from normkit.paddle._kernels.memory import PaddleMemory

        pools["Paddle"] = pool.describe(PaddleMemory.openmp_libraries)
    return ", ".join(f"{kind} for {name}" for name, kind in pools.items())


def describe() -> dict[str, str]:
    from normkit._cpu import cache

    settings = {
        "threads": str(normkit.get_num_threads()),
        "thread pools": _thread_pools(),
        "kernel cache": f"{cache.folder()} ({_size(cache.folder())})",
    }
    if others := cache.other_folders():
        settings["other caches"] = f"{_size(*others)}, of other versions or processors"
        settings["to clear them"] = _removal(others)
    return versions() | processor() | _gpus() | settings


def main(options: argparse.Namespace) -> None:
    for name, value in describe().items():
        print(f"{name:<14}{value}")
