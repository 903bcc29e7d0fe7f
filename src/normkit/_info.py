"""What `normkit info` prints."""

import platform
import shlex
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
    size = sum(path.stat().st_size for folder in folders for path in folder.glob("*.o"))
    return f"{size / 2**20:.1f} MiB"


def _gpus() -> dict[str, str]:
    if not util.find_spec("torch"):
        return {}
    import torch

    from normkit.torch._kernels import routes

    def state(index: int) -> str:
        obstacle = routes.obstacle_on_gpu(index)
        path = f"PyTorch's operators: {obstacle}" if obstacle else "normkit's kernels"
        return f"{torch.cuda.get_device_name(index)}, with {path}"

    return {f"GPU {index}": state(index) for index in range(torch.cuda.device_count())}


def describe() -> dict[str, str]:
    from normkit._cpu import cache

    settings = {"threads": str(normkit.get_num_threads())}
    settings["kernel cache"] = f"{cache.folder()} ({_size(cache.folder())})"
    if others := cache.other_folders():
        settings["other caches"] = f"{_size(*others)}, of other versions or processors"
        settings["to clear them"] = shlex.join(["rm", "-r", *map(str, sorted(others))])
    return versions() | processor() | _gpus() | settings
