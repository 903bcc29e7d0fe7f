"""Lists the passes in their order, and runs them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch.fx import Graph, GraphModule

from normkit.torch._graph import (
    calls,
    checkpoints,
    convolve,
    eager_strides,
    effects,
    freeze,
    fuse,
    report,
    results,
    reusing,
)
from normkit.torch._graph.canonicalize import canonicalize
from normkit.torch._graph.clipping import clip_in_place
from normkit.torch._graph.emit import emit
from normkit.torch._graph.layout import choose_layouts
from normkit.torch._graph.own_calls import recognize_own_calls
from normkit.torch._graph.recognize import recognize

Pass = Callable[[Graph], None]


class Settings(NamedTuple):
    for_inductor: bool = False
    recomputes: bool = False
    freezes: bool = False
    convolutions: str = "auto"


def rewriting_passes(settings: Settings) -> list[Pass]:
    """Each pass leaves a valid graph, in which calls are data. `emit` follows them."""
    if settings.for_inductor:  # It makes its own sums and maps, and plans its own memory.
        return [
            canonicalize,
            partial(recognize, leaves_to_inductor=True),
            fuse.fuse_norms,
            results.narrow_for_autocast,
        ]
    fuse_convolutions = partial(convolve.fuse_convolutions, choice=settings.convolutions)
    return [
        canonicalize,
        recognize_own_calls,
        recognize,
        *([] if settings.convolutions == "native" else [fuse_convolutions]),
        *([freeze.freeze] if settings.freezes else []),
        fuse.fuse_norms,
        fuse.fuse_sums,
        fuse.fuse_maps,
        results.narrow_for_autocast,
        choose_layouts,
        freeze.add_in_place,
        clip_in_place,
        results.write_in_place,
    ]


def run(root: GraphModule, settings: Settings) -> list[report.Finding]:
    """Rewrites a graph and its checkpointed regions, and returns what it has fused and left."""
    eager_strides.annotate(root)
    found: list[report.Finding] = []
    for module in checkpoints.with_regions(root):
        graph = module.graph
        module.meta[calls.FOR_INDUCTOR] = settings.for_inductor
        if module is not root:
            checkpoints.note_buffers(module)
        if reason := effects.why_not_understood(graph):
            found += report.survey(graph, reason)
            continue
        for rewrite in rewriting_passes(settings):
            rewrite(graph)
        reason = "Inductor fuses it" if settings.for_inductor else report.SAVES_NO_PASS
        found += report.survey(graph, reason)
        intermediates = [] if settings.for_inductor else reusing.intermediates(graph)
        emit(graph, settings.for_inductor, settings.recomputes)
        reusing.reuse_buffers(intermediates)
        graph.lint()  # type: ignore[no-untyped-call]
        module.recompile()
    return found
