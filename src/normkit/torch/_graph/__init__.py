"""A `torch.compile` back end: each norm and its neighbours become one call, and the rest stays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from normkit.torch._graph import compiling
from normkit.torch._operators.arguments import argument_errors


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
    convolutions and linear layers to PyTorch, and "fused" gives normkit every one that it can run.
    The default, "auto", gives it those that should gain.
    """
    with argument_errors("backend"):
        checked = compiling.check_options(options or {}, mode)
    return compiling.compile_graph(graph, example_inputs, checked)
