"""Imports point down only, no folder has a cycle, and PyTorch's private names stand in one file."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

import normkit

ROOT = Path(normkit.__file__).parent
FRAMEWORKS = {"torch", "paddle", "numba", "llvmlite", "triton"}
FRONT_END = {"_core", "_ops", "_cpu", "_gpu", "_explain", "_threads", "_devices", "_docstrings"}
MAY_IMPORT = {
    "_core": set(),
    "_ops": {"_core"},
    "_reference": set(),
    "_explain": set(),
    "_cpu": {"__version__", "_core", "_files", "_threads", "numba", "llvmlite"},
    "_gpu": {"_core", "triton"},
    "paddle": FRONT_END | {"paddle"},
    "numpy": FRONT_END,
    "torch": FRONT_END | {"torch"},
}
MODULES = {
    ("normkit", *path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")
}


def imported(path):
    """Every dotted name, those within functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (tuple((prefix + alias.name).split(".")) for alias in node.names)


def module_of(name):
    candidates = (
        each for n in range(len(name), 0, -1) for each in (name[:n], (*name[:n], "__init__"))
    )
    return next((each for each in candidates if each in MODULES), None)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_down(layer):
    names = {name for source in (ROOT / layer).rglob("*.py") for name in imported(source)}
    own = {name[1] for name in names if name[0] == "normkit"} - {layer}
    assert names
    assert own | ({name[0] for name in names} & FRAMEWORKS) <= MAY_IMPORT[layer]


def test_only_the_translation_of_control_code_imports_numba():
    users = {path for path in MODULES.values() if any(n[0] == "numba" for n in imported(path))}
    assert {path.stem for path in users} == {"entry", "job_types", "translation"}


def test_no_folder_has_a_cycle():
    """Among its files and its folders, each of which counts as one."""
    needs = defaultdict(set)
    for module, path in MODULES.items():
        for other in filter(None, map(module_of, imported(path))):
            depth = next(
                (i for i, (a, b) in enumerate(zip(module, other, strict=False)) if a != b), None
            )
            if depth is not None:
                needs[module[: depth + 1]].add(other[: depth + 1])
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) > 100


def test_private_pytorch_names_stand_in_one_file():
    private = re.compile(
        r"(?<![\w.])(torch|nn|F|dist)(\.\w+)*\._(?!_)\w+|from torch[\w.]* import (.*, )?_(?!_)"
    )
    files = [path for path in (ROOT / "torch").rglob("*.py") if private.search(path.read_text())]
    assert files == [ROOT / "torch" / "_private.py"]
