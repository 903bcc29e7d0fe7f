"""A `torch.compile` back end: each norm and its neighbours become one call, and the rest stays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint, noop_context_fn

from normkit._ops import checks
from normkit.torch import _private
from normkit.torch._graph import rewrite
from normkit.torch._kernels.recompute import recompute
from normkit.torch._operators.arguments import refusals

_OPTIONS = {"then": "eager", "recompute": False}


def _run_checkpointed(region: GraphModule, *inputs: Any, **options: Any) -> Any:
    context = region.meta.get(_private.CHECKPOINT_CONTEXT, noop_context_fn)
    options |= {"use_reentrant": False, "context_fn": context}
    return checkpoint(region.forward, *inputs, **options)


def _restore_checkpoints(module: GraphModule) -> None:
    """A captured checkpoint is only a mark for Inductor.

    Run as it stands, it keeps everything in PyTorch 2.11, and draws other dropout masks for the
    backward pass in 2.13.
    """
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", None) == _private.CHECKPOINT_NODE:
            node.target = _run_checkpointed
    module.recompile()


def backend(
    graph: GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """For `torch.compile(model, backend="normkit")`.

    `options={"then": "inductor"}` gives the rest of the graph to Inductor, and
    `options={"recompute": True}` keeps no norm's result for backward, as `recompute()` does.
    """
    with refusals("backend"):
        for name in options or {}:
            checks.choice("an option", name, _OPTIONS)
        chosen = _OPTIONS | dict(options or {})
        is_compiled = checks.choice("then", chosen["then"], ("eager", "inductor")) == "inductor"
        recomputes = checks.flag("recompute", chosen["recompute"])
    for module in graph.modules():  # Checkpointed regions are graphs of their own.
        if isinstance(module, GraphModule):
            rewrite.fuse(module, is_compiled, recomputes)
            if not is_compiled:
                _restore_checkpoints(module)
    if is_compiled:
        return _private.inductor(graph, list(example_inputs))
    if not recomputes:
        return graph.forward

    def run(*inputs: Any) -> Any:
        with recompute() if torch.is_grad_enabled() else torch.no_grad():
            return graph.forward(*inputs)

    return run
