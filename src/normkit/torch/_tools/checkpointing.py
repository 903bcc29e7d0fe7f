"""Activation checkpointing on a model's blocks, to compare `recompute()` with."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

_LISTS = nn.Sequential, nn.ModuleList, nn.ModuleDict


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the outermost members of the module's lists that have children themselves."""
    for child in module.children():
        has_parts = next(child.children(), None) is not None
        can_wrap = not isinstance(child, nn.ModuleList | nn.ModuleDict | torch.jit.ScriptModule)
        if isinstance(module, _LISTS) and has_parts and can_wrap:
            yield child
        else:
            yield from blocks_of(child)


@contextlib.contextmanager
def checkpointing(blocks: Iterable[nn.Module]) -> Iterator[None]:
    """Runs each block under `checkpoint` for as long as the context is open."""
    own_forwards = {block: vars(block).get("forward") for block in blocks}
    for block in own_forwards:
        vars(block)["forward"] = functools.partial(checkpoint, block.forward, use_reentrant=False)
    try:
        yield
    finally:
        for block, forward in own_forwards.items():
            del vars(block)["forward"]
            if forward is not None:
                vars(block)["forward"] = forward
