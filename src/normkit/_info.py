"""What `normkit info` prints."""

import platform
from importlib import metadata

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


def describe() -> dict[str, str]:
    from normkit._cpu.compiler import cache_folder

    settings = {"threads": str(normkit.get_num_threads()), "kernel cache": str(cache_folder())}
    return versions() | processor() | settings
