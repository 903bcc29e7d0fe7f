"""Finds the norm calls that a piece of code makes, and times them beside PyTorch's."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FrameType

import torch
from torch import Tensor, nn

from normkit._core.layout import Order
from normkit._ops.operator import Operator
from normkit.torch import _dispatch
from normkit.torch._operators import fallback, primitives
from normkit.torch._operators.aliases import Results, Tensors
from normkit.torch._tools.timing import interleaved, medians


@dataclass
class Site:
    """Calls that differ only in their data, with copies of the first one's tensors."""

    module: nn.Module | None
    op: Operator
    arrays: Tensors
    route: str
    replay: Callable[[Tensors], Tensor]
    calls: int = 0

    def seconds(self, backward: bool = False) -> dict[str, float]:
        """Times all the calls, "before" with PyTorch's operators and "after" with normkit's."""
        calls = {
            "before": self._step(self._native, backward),
            "after": self._step(self.replay, backward),
        }
        return {name: self.calls * each for name, each in medians(interleaved(calls)).items()}

    def _native(self, arrays: Tensors) -> Tensor:
        return fallback.as_written(self.op, arrays, primitives.dtype_name(arrays["x"]))["y"]

    def _step(self, function: Callable[[Tensors], Tensor], backward: bool) -> Callable[[], object]:
        leaves = [tensor for tensor in self.arrays.values() if tensor.requires_grad]
        if not backward or not leaves:
            return torch.no_grad()(partial(function, self.arrays))
        upstream = function(self.arrays).detach()
        return lambda: torch.autograd.grad(function(self.arrays), leaves, upstream)


def observe(run: Callable[[], object]) -> list[Site]:
    """Calls `run`, and returns the norm calls that it made on this thread."""
    sites: dict[object, Site] = {}
    thread = threading.get_ident()

    def note(
        op: Operator, arrays: Tensors, route: str, dtype: torch.dtype, order: Order | None
    ) -> None:
        if threading.get_ident() != thread:
            return

        def replay(copies: Tensors) -> Tensor:
            found: Results = _dispatch.apply(type(op), copies, op.attributes, dtype, False, order)
            return found[0] if isinstance(found, tuple) else found

        x = arrays["x"]
        key = op, x.shape, x.stride(), x.dtype, x.device, route, *arrays
        if key not in sites:
            copies = {name: _copy(tensor) for name, tensor in arrays.items()}
            sites[key] = Site(_calling_module(), op, copies, route, replay)
        sites[key].calls += 1

    _dispatch.observers.append(note)
    try:
        run()
    finally:
        _dispatch.observers.remove(note)
    return list(sites.values())


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _calling_module() -> nn.Module | None:
    """Returns the innermost module on the stack. A hook would keep it from being fused."""
    frame: FrameType | None = sys._getframe()
    while frame and not isinstance(frame.f_locals.get("self"), nn.Module):
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]
