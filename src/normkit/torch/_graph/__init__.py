"""A `torch.compile` back end: each norm and its neighbours become one call, and the rest stays."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from normkit._ops import checks
from normkit.torch import _private
from normkit.torch._graph import checkpoints, convolve, freeze, passes, report
from normkit.torch._kernels.recompute.region import Region
from normkit.torch._operators.arguments import argument_errors

_OPTIONS = "then", "recompute", "freeze", "convolutions", "mode"
_MODES = "default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles a captured graph for `torch.compile(model, backend="normkit")`.

    `options={"then": "inductor"}` gives the rest of the graph to Inductor, with the mode and any
    options of Inductor's. `options={"recompute": True}` keeps no norm's result for backward, as
    `recompute()` does. `options={"freeze": True}` computes once whatever depends only on the
    weights, in calls without gradients. `options={"convolutions": "native"}` leaves all
    convolutions to PyTorch, and "fused" gives normkit every one that it can run. The default,
    "auto", gives it those that should gain.
    """
    given = dict(options or {})
    with argument_errors("backend"):
        then = checks.choice("then", given.pop("then", "eager"), ("eager", "inductor"))
        recomputes = checks.flag("recompute", given.pop("recompute", False))
        freezes = checks.flag("freeze", given.pop("freeze", False))
        if freezes and then == "inductor":
            raise checks.ArgumentError("freeze", "is True", 'False beside "then": "inductor"')
        chosen = checks.choice("convolutions", given.pop("convolutions", "auto"), convolve.CHOICES)
        if chosen == "fused" and then == "inductor":
            expected = "'auto' or 'native' beside \"then\": \"inductor\""
            raise checks.ArgumentError("convolutions", "is 'fused'", expected)
        # `torch.compile` refuses a mode beside options, so it may be one of them.
        mode = checks.choice("mode", given.pop("mode", mode or "default"), _MODES)
        if then == "eager":
            for name in given:
                checks.choice('an option, without "then": "inductor",', name, _OPTIONS)
    settings = passes.Settings(
        for_inductor=then == "inductor", recomputes=recomputes, freezes=freezes, convolutions=chosen
    )
    _rewrite(graph, settings, example_inputs)
    if settings.for_inductor:
        return _private.inductor(graph, list(example_inputs), mode, given)
    checkpoints.restore(graph)
    if not recomputes:
        return graph.forward

    def run(*inputs: Any) -> Any:
        if not torch.is_grad_enabled():
            return graph.forward(*inputs)
        with Region():  # Unlike `recompute()`, this accepts a graph without a norm in silence.
            return graph.forward(*inputs)

    return run


def _rewrite(root: GraphModule, settings: passes.Settings, inputs: Sequence[object]) -> None:
    """Runs the passes and reports on them. If one fails, the graphs stay as they were captured."""
    captured = {module: copy.deepcopy(module.graph) for module in checkpoints.with_regions(root)}
    try:
        unfrozen = freeze.mark_weights(root.graph, inputs) if settings.freezes else []
        found = passes.run(root, settings) + unfrozen
    except Exception as error:
        for module, graph in captured.items():
            module.graph = graph
        problem = f"a pass failed with {type(error).__name__}: {error}"
        message = f"normkit runs a graph unfused, because {problem}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        report.tell([report.Finding("the model", "graph", problem)], warns=False)
    else:
        report.tell(found, warns=not settings.for_inductor)
