"""Checks the options and compiles a graph, which Dynamo has captured or a program has exported."""

import copy
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from normkit._ops import checks
from normkit.torch import _private
from normkit.torch._graph import aten, checkpoints, convolve, freeze, passes, report
from normkit.torch._kernels.recompute.region import Region

_OPTIONS = "then", "recompute", "freeze", "convolutions", "mode"
_MODES = "default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"

LOCK = threading.RLock()
"""One thread compiles at a time, since the passes of all graphs share a mode for fake tensors."""


class Options(NamedTuple):
    settings: passes.Settings
    mode: str
    for_inductor: Mapping[str, Any]


def check_options(options: Mapping[str, Any], mode: str | None = None) -> Options:
    given = dict(options)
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
    return Options(settings, mode, given)


def compile_graph(
    graph: GraphModule, example_inputs: Sequence[Any], options: Options
) -> Callable[..., Any]:
    """Returns a function that runs the graph. Each node must have its fake value."""
    with LOCK:
        _rewrite(graph, options.settings, example_inputs)
    if options.settings.for_inductor:
        return _private.inductor(graph, list(example_inputs), options.mode, options.for_inductor)
    checkpoints.restore(graph)
    if not options.settings.recomputes:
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
        for module in captured:
            aten.respell(module.graph)
        unfrozen = freeze.mark_weights(root.graph, inputs) if settings.freezes else []
        found = passes.run(root, settings) + unfrozen
    except Exception as error:
        for module, graph in captured.items():
            module.graph = graph
        warn_of_unfused(f"a pass failed with {type(error).__name__}: {error}")
    else:
        report.tell(found, warns=not settings.for_inductor)


def warn_of_unfused(problem: str) -> None:
    warnings.warn(f"normkit runs a graph unfused, because {problem}", RuntimeWarning, stacklevel=1)
    report.tell([report.Finding("the model", "graph", problem)], warns=False)
