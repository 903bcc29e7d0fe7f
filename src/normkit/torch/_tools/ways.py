"""The ways to run a model. Each is a line of Python, which is both run and printed."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from normkit._explain.tables import EAGER, PATCH
from normkit.torch._tools.naming import Names

CHANNELS_LAST, BACK_END, FROZEN = "eager, channels-last", 'backend="normkit"', "and freeze"
_FORMATS = {4: "channels_last", 5: "channels_last_3d"}


class Line(NamedTuple):
    """A statement, with `{0}` in the place of each of its subjects."""

    statement: str = ""
    subjects: Sequence[object] = ()

    def written(self, names: Names) -> str:
        return self._code(map(names.of, self.subjects))

    def run(self, model: Callable[..., object]) -> Callable[..., object]:
        """Runs the line, and returns what the model's name then stands for."""
        subjects = {f"subject{index}": each for index, each in enumerate(self.subjects)}
        namespace: dict[str, Any] = {"torch": torch, **subjects}
        exec(self._code(subjects), namespace)
        return next((namespace[name] for name, each in subjects.items() if each is model), model)

    def _code(self, names: Iterable[str]) -> str:
        imports = ["import normkit.torch"] if "normkit.torch" in self.statement else []
        return "; ".join([*imports, *map(self.statement.format, names)])


def lines_for(
    model: object, roots: Sequence[nn.Module], called: Counter[nn.Module]
) -> dict[str, Line]:
    """Returns each way's line, in rising order of what it asks of a user.

    `roots` hold all the modules, and `called` counts the calls that no other module made.
    """
    lines = {EAGER: Line()}
    ranks = {weight.ndim for root in roots for weight in root.parameters()} & _FORMATS.keys()
    if len(ranks) == 1:
        statement = f"{{0}}.to(memory_format=torch.{_FORMATS[ranks.pop()]})"
        lines[CHANNELS_LAST] = Line(statement, roots)
    lines[PATCH] = Line("normkit.torch.patch({0})", roots)
    is_installed = "normkit" in torch.compiler.list_backends()
    backend = BACK_END if is_installed else "backend=normkit.torch.backend"
    parts = _parts_of_a_loop(model, called)
    # Before PyTorch 2.14, the `compile` method does nothing for a class such as `nn.Sequential`.
    has_stock_part = any(type(part).forward.__module__.startswith("torch.") for part in parts)
    for way, options in (BACK_END, ""), (FROZEN, ', options={{"freeze": True}}'):
        if parts and not has_stock_part:
            lines[way] = Line(f"{{0}}.compile({backend}{options})", parts)
        else:
            what = "{0}.forward" if parts else "{0}"
            lines[way] = Line(
                f"{what} = torch.compile({what}, {backend}{options})", parts or [model]
            )
    return lines


def _parts_of_a_loop(model: object, called: Counter[nn.Module]) -> list[nn.Module]:
    """Returns the networks that a loop such as `generate` drives, or nothing for any other call.

    Dynamo would unroll the loop, or break its graph in every round.
    """
    networks = [module for module in called if any(True for _ in module.children())]
    owner = getattr(model, "__self__", None)
    is_loop = any(called[each] > 1 or each is owner for each in networks)
    return networks if is_loop else []
