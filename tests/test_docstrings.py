"""Every public name has a docstring with its arguments, its formula and an example that runs."""

import doctest
import importlib
import inspect
import re

import pytest

from normkit._core.activations import OFFERED

MODULES = ["numpy", "torch", "torch.functional", "torch.parametrizations"]
MODULES += ["paddle", "paddle.functional", "paddle.utils", "paddle.static"]
PUBLIC = {
    f"{path}.{name}": getattr(module, name)
    for path in MODULES
    for module in [importlib.import_module(f"normkit.{path}")]
    for name in module.__all__
    if callable(getattr(module, name)) and name != "GroupStatistics"  # Users only receive those.
}
TOOL_NAMES = {"patch", "unpatch", "explain", "backend", "optimize", "recompute"}
OPERATORS = [name for name, public in PUBLIC.items() if public.__name__ not in TOOL_NAMES]
TOOLS = [name for name in PUBLIC if name not in OPERATORS and name.startswith("paddle")]


def section(public, title):
    return re.search(rf"^{title}:\n((?:    .+\n)+)", public.__doc__, re.MULTILINE)[1]


def described(public, title="Args"):
    return dict(re.findall(r"^    (\w+): (.+)", section(public, title), re.MULTILINE))


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_has_its_formula_shapes_arguments_and_result(name):
    public = PUBLIC[name]
    assert " = " in section(public, "Formula")
    assert section(public, "Shapes") and section(public, "Returns")
    real = public
    if name == "paddle.functional.group_norm":  # It takes `*args`, for two orders of arguments.
        real = inspect.getmodule(public)._group_norm
    assert list(described(public)) == list(inspect.signature(real).parameters)
    if hasattr(public, "forward"):
        _self, *parameters = inspect.signature(public.forward).parameters
        assert list(described(public, "Args of a call")) == parameters


@pytest.mark.parametrize("name", TOOLS)
def test_a_tool_names_its_arguments(name):
    parameters = inspect.signature(PUBLIC[name]).parameters
    assert [each for each in parameters if f"`{each}`" not in PUBLIC[name].__doc__] == []


@pytest.mark.parametrize("name", OPERATORS + TOOLS)
def test_the_example_runs_by_itself(name):
    public = PUBLIC[name]
    example = doctest.DocTestParser().get_doctest(public.__doc__, {}, name, None, None)
    assert any(f"{public.__name__}(" in line.source for line in example.examples)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed == 0


def test_frameworks_keep_their_own_conventions():
    assert "new value" in described(PUBLIC["torch.BatchNorm2d"])["momentum"]
    assert "old value" in described(PUBLIC["paddle.BatchNorm2D"])["momentum"]
    assert "no effect" in described(PUBLIC["paddle.InstanceNorm2D"])["momentum"]


def test_every_activation_is_listed():
    listed = section(PUBLIC["numpy.group_norm"], "Args")
    assert [name for name in OFFERED if f'"{name}"' not in listed] == []


def test_the_functions_work_without_docstrings(python):
    code = "import normkit.numpy as nk; print(nk.renorm.__doc__, nk.renorm([4.0], 2, 0, 1.0))"
    assert python(code, PYTHONOPTIMIZE=2) == "None [1.]"
