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
    """Yields every dotted name that the file imports, within functions too."""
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
    """A folder's files and subfolders are the nodes, so a subfolder counts as one."""
    needs = defaultdict(set)
    for module, path in MODULES.items():
        for other in filter(None, map(module_of, imported(path))):
            depth = next(
                (i for i, (a, b) in enumerate(zip(module, other, strict=False)) if a != b), None
            )
            if depth is not None:
                needs[module[: depth + 1]].add(other[: depth + 1])
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) > 100


PRIVATE = re.compile(r"_[A-Za-z]\w*")
# These private names are Python's and accelerate's. The last is the suffix of a custom operator.
NOT_PYTORCHS = {"_replace", "_asdict", "_fields", "_getframe", "_old_forward", "_backward"}


def foreign_private_names(source):
    """Returns the private names that this code reads, passes, imports or spells, and does not own.

    It owns what it defines, and what it reads from `self` or from an import of normkit's.
    """
    nodes = list(ast.walk(ast.parse(source)))
    owners, defined, used = {"self"}, set(NOT_PYTORCHS), set()
    for node in nodes:
        match node:
            case ast.ImportFrom(module, names) if module.startswith("normkit"):
                owners |= {alias.asname or alias.name for alias in names}
    for node in nodes:
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                defined.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                defined.add(name)
            case ast.Attribute(ast.Name(owner)) if owner in owners:
                pass
            case ast.Attribute(_, name) | ast.keyword(str(name)) | ast.Constant(str(name)):
                used.add(name)
            case ast.ImportFrom(module, names) if not module.startswith("normkit"):
                used |= {*module.split("."), *(alias.name for alias in names)}
            case ast.Import(names):
                used |= {part for alias in names for part in alias.name.split(".")}
    return {name for name in used - defined if PRIVATE.fullmatch(name) and "normkit" not in name}


@pytest.mark.parametrize(
    "source",
    [
        "node._hidden",
        "self.module._hidden",
        "torch.nn.Module()._hidden = 1",
        "getattr(tensor, '_hidden')",
        "vars(module).update(_hidden={})",
        "from torch._hidden import name",
        "from torch import _hidden",
        "import torch._hidden.name",
    ],
)
def test_each_spelling_of_a_private_name_is_found(source):
    assert foreign_private_names(source) == {"_hidden"}


def test_private_pytorch_names_stand_in_one_file():
    found = {
        path.relative_to(ROOT / "torch").as_posix(): names
        for path in (ROOT / "torch").rglob("*.py")
        if (names := foreign_private_names(path.read_text()))
    }
    assert found.pop("_private.py")
    # Pickles hold these names of normkit's own.
    found["_patching/stored.py"] -= {"_SpectralNorm", "_WeightNorm", "_rename"}
    found["_patching/stored.py"] -= {"_rename_old_keys", "_rename_old_spectral_keys"}
    assert not any(found.values()), found
