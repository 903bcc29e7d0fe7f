"""What `normkit info` prints."""

import platform
from importlib import metadata

import normkit
from normkit._cpu import compiler, target

_PACKAGES = "numpy", "numba", "torch", "triton", "paddlepaddle", "onnxruntime"


def _version(package: str) -> str:
    found = next(iter(metadata.distributions(name=package)), None)
    return found.version if found else "not installed"


def describe() -> dict[str, str]:
    return {
        "normkit": normkit.__version__,
        "python": platform.python_version(),
        **{package: _version(package) for package in _PACKAGES},
        "processor": f"{platform.machine()} {target.CPU}",
        "vector width": f"{target.VECTOR_BITS} bits ({target.INSTRUCTION_SET})",
        "threads": str(normkit.get_num_threads()),
        "kernel cache": str(compiler.cache_folder()),
    }
