"""Runs one model in each way, and switches it between them."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from normkit._explain import tables
from normkit._explain.tables import EAGER, PATCH
from normkit.torch import _patching
from normkit.torch._graph.values import tensors_in
from normkit.torch._kernels.recompute.region import Region
from normkit.torch._tools import timing
from normkit.torch._tools.census import Census, take_census
from normkit.torch._tools.checkpointing import checkpointing
from normkit.torch._tools.memory import allocated, can_watch_process, process_peak
from normkit.torch._tools.untouched import Change
from normkit.torch._tools.ways import BACK_END, FROZEN, Line

_Saving = Callable[[], contextlib.AbstractContextManager[object]]


class Trial:
    def __init__(
        self, model: Callable[..., object], inputs: Sequence[object], keywords: dict[str, object]
    ) -> None:
        self.model = model
        self.modules: list[nn.Module] = []
        self.has_backward = False
        self.first_calls: dict[str, float] = {}
        """These are the seconds of the first step in each way that has been added."""
        self._given = self._arguments = inputs, keywords
        self.calls: dict[str, Callable[..., object]] = {}
        self._changes: dict[str, Change] = {}
        self._change = Change()

    def first_run(self) -> None:
        self._refresh()
        self.run(EAGER)

    def as_given(self) -> Census:
        """Counts the norms with what the caller has compiled. No way may have been added yet."""
        for _ in range(2):  # The first call may compile.
            self._refresh()
            inputs, keywords = self._arguments
            found = take_census(functools.partial(self.model, *inputs, **keywords))
        return found

    def add(self, way: str, line: Line) -> str | None:
        """Runs the way's line and its first step. If either fails, it returns the error."""
        try:
            if way != PATCH:  # `become` does what that line does, without its message in the log.
                self.become(EAGER)
                self._change = self._changes[way] = Change()
                with self._change.recording(self.modules):
                    self.calls[way] = line.run(self.model)
            self.become(way)
            self.first_calls[way] = timing.seconds_of(functools.partial(self.step, way))
        except Exception as error:  # The other ways are still worth reporting.
            return first_line(error)
        return None

    def become(self, way: str) -> None:
        """Prepares a step in this way, without gradients from an earlier one."""
        self._refresh()
        self._change.undo()
        for module in self.modules:
            (_patching.convert if way == PATCH else _patching.revert)(module)
            for parameter in module.parameters(recurse=False):
                parameter.grad = None
        self._change = self._changes.get(way, Change())
        self._change.redo()

    def _refresh(self) -> None:
        """Copies the arguments afresh, since a model may change them, as it does a cache."""
        inputs, keywords = self._given
        memo: dict[int, object] = {id(t): t.detach().clone() for t in tensors_in(self._given)}
        memo |= {id(m): m for m in (*inputs, *keywords.values()) if isinstance(m, nn.Module)}
        self._arguments = copy.deepcopy(self._given, memo)

    def run(self, way: str, saving: _Saving = contextlib.nullcontext) -> object:
        """Runs the forward pass, within the context that `saving` makes."""
        inputs, keywords = self._arguments
        with saving():
            if way in (BACK_END, FROZEN):
                return self.calls[way](*inputs, **keywords)
            with torch.compiler.set_stance("force_eager"):
                return self.model(*inputs, **keywords)

    def step(self, way: str, saving: _Saving = contextlib.nullcontext) -> None:
        """Runs the forward pass, and the backward pass if a result has a gradient."""
        outputs = tensors_in(self.run(way, saving))
        if losses := [y.float().square().mean() for y in outputs if y.requires_grad]:
            self.has_backward = True
            del outputs
            torch.autograd.backward(losses)

    def census(self, way: str) -> Census:
        self.become(way)
        return take_census(functools.partial(self.run, way))

    def memory(self, ways: Sequence[str], blocks: Sequence[nn.Module]) -> Iterator[object]:
        """Yields the table of the memory that each way takes, with and without `recompute()`."""
        device = next((t.device.type for t in tensors_in(self._given)), "cpu")
        found = {}
        for way in ways:
            found[way] = self._footprint(way, contextlib.nullcontext, device)
            if way != EAGER:
                self.become(way)
                self.step(way, Region)  # Compiling its kernels would count towards the peak.
                found[f"{way} with recompute()"] = self._footprint(way, Region, device)
        failure = None
        if blocks:
            try:
                saving = functools.partial(checkpointing, blocks)
                footprint = self._footprint(EAGER, saving, device)
                found[f"eager with checkpoints on {len(blocks)} blocks"] = footprint
            except Exception as error:  # A block that changes its arguments cannot run twice.
                failure = first_line(error)
        yield from tables.memory(found, can_watch_process(device))
        if failure:
            yield f"Checkpointing could not run: {failure}"

    def _footprint(self, way: str, saving: _Saving, device: str) -> tables.Footprint:
        def steps() -> None:
            for _ in range(2):  # The second meets the holes that the first has left in the heap.
                self.become(way)
                self.step(way, saving)

        self.become(way)
        kept = allocated(lambda: self.run(way, saving), device).kept
        peak = process_peak(steps) if can_watch_process(device) else allocated(steps, device).peak
        return tables.Footprint(kept, peak)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
