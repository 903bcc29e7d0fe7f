"""Checkpointed regions, which Dynamo captures as graphs of their own."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint, noop_context_fn

from normkit.torch import _private
from normkit.torch._graph import effects, operations
from normkit.torch._graph.values import needs_gradient

BUFFERS = "normkit_buffers"
"""Under this key, each region's `meta` has the places of the inputs that it may change."""


def region_of(module: GraphModule, node: Node) -> GraphModule | None:
    """Returns the region that this node of the module runs, if it runs one."""
    if node.op != "call_function" or operations.spelled_name(node) != _private.CHECKPOINT_NODE:
        return None
    region = module.get_submodule(str(node.all_input_nodes[0].target))
    assert isinstance(region, GraphModule)
    return region


def with_regions(module: GraphModule) -> Iterator[GraphModule]:
    """Yields the module, and then all the regions within it."""
    yield module
    for node in module.graph.nodes:
        if (region := region_of(module, node)) is not None:
            yield from with_regions(region)


def note_buffers(region: GraphModule) -> None:
    """Notes for `restore` which of its inputs the region may change."""
    inputs = region.graph.find_nodes(op="placeholder")
    changed = [not needs_gradient(each) and effects.is_written(each) for each in inputs]
    region.meta[BUFFERS] = tuple(place for place, is_changed in enumerate(changed) if is_changed)


def restore(root: GraphModule) -> None:
    """Turns each captured checkpoint back into a call of `torch.utils.checkpoint`.

    A captured checkpoint is only a mark for Inductor. Run as it stands, it keeps everything in
    PyTorch 2.11, and draws other dropout masks for the backward pass in 2.13.
    """
    for module in list(with_regions(root)):
        for node in module.graph.nodes:
            if (region := region_of(module, node)) is not None:
                state = region.meta.get(BUFFERS, ())
                node.target, node.args = _run, (node.args[0], state, *node.args[1:])
                module.recompile()


def _run(region: GraphModule, state: Sequence[int], *inputs: Any, **options: Any) -> Any:
    """Runs the region under `checkpoint`. `state` has the places of the buffers that may change.

    Dynamo has made the buffers inputs, and `checkpoint` refuses an input that has changed. So they
    reach the region through the closure.
    """

    def forward(*saved: Any) -> Any:
        return region.forward(*[buffers.get(place, each) for place, each in enumerate(saved)])

    buffers = {place: inputs[place] for place in state}
    context = region.meta.get(_private.CHECKPOINT_CONTEXT, noop_context_fn)
    options |= {"use_reentrant": False, "context_fn": context}
    others = [None if place in buffers else each for place, each in enumerate(inputs)]
    return checkpoint(forward, *others, **options)
