"""Compiles with the back end, or runs some of its passes on a captured graph."""

import torch

from normkit.torch._graph import calls, operations


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="normkit", dynamic=dynamic, options=options or None)


def fused(findings):
    return [finding.name for finding in findings if not finding.problem]


def after(passes, function, *inputs, dynamic=None):
    """The function's one graph after these passes. No kernel is compiled."""
    graphs = []

    def backend(module, example_inputs):
        for rewrite in passes:
            rewrite(module.graph)
            module.graph.lint()
        graphs.append(module.graph)
        raise _Captured

    torch.compiler.reset()
    try:
        torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)(*inputs)
    except Exception as error:
        if not isinstance(getattr(error, "inner_exception", None), _Captured):
            raise
    return graphs[0]


class _Captured(Exception):
    pass


def calls_of(graph):
    return [calls.read(node) for node in graph.nodes if calls.is_call(node)]


def names_of(graph):
    """The canonical names of its operations."""
    return [operations.read(node).name for node in graph.nodes if node.op.startswith("call_")]
