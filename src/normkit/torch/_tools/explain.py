"""Tells a user whether normkit is worth it for a model, and what it cannot reach."""

import contextlib
import copy
import functools
import types
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from normkit._explain import tables
from normkit.torch import _patching
from normkit.torch._graph import backend
from normkit.torch._graph.report import Finding, sentences
from normkit.torch._graph.report import findings as collecting_findings
from normkit.torch._graph.values import tensors_in
from normkit.torch._kernels import routes
from normkit.torch._kernels.recompute.region import Region
from normkit.torch._operators.arguments import dtype_name
from normkit.torch._tools import observing, timing
from normkit.torch._tools.checkpointing import blocks_of, checkpointing
from normkit.torch._tools.memory import allocated, can_watch_process, process_peak
from normkit.torch._tools.observing import Site
from normkit.torch._tools.untouched import left_as_found

_ROUNDS_PER_WAY = 2  # Each way then follows every other equally often.
_EAGER, _PATCH, _BACK_END = tables.EAGER, tables.PATCH, 'backend="normkit"'
_FROZEN = "and freeze"
_LINES = {
    _PATCH: "normkit.torch.patch(model)",
    _BACK_END: 'model = torch.compile(model, backend="normkit")',
    _FROZEN: 'model = torch.compile(model, backend="normkit", options={"freeze": True})',
}
"""These are in rising order of what they ask of a user."""

_Saving = Callable[[], contextlib.AbstractContextManager[object]]


def explain(model: Callable[..., object], /, *inputs: object, **keywords: object) -> str:
    """Prints, and returns, what normkit gains on `model(*inputs, **keywords)`.

    The model is any callable. If it is in training mode and gradients are on, a step is its forward
    and backward pass, and otherwise its forward pass. It is left as it was, patched or not.
    """
    if not callable(model):
        raise TypeError(f"explain: model is a {type(model).__name__}, expected a callable")
    trial = _Trial(model, _Arguments(inputs, keywords))
    with left_as_found(model, trial.first_run) as snapshots:
        modules = [module for root in snapshots.roots for module in root.modules()]
        trains = torch.is_grad_enabled() and any(module.training for module in modules)
        names = {m: name for root in snapshots.roots for name, m in root.named_modules()}
        blocks = [block for root in snapshots.roots for block in blocks_of(root)]
        with torch.set_grad_enabled(trains):
            parts = list(trial.report(modules, names, blocks))
    return tables.show(parts)


class _Arguments(NamedTuple):
    inputs: tuple[object, ...]
    keywords: dict[str, object]


class _Trial:
    """Runs one model in each way: eager, patched, and through the `torch.compile` back end."""

    def __init__(self, model: Callable[..., object], given: _Arguments) -> None:
        self._model, self._given = model, given
        self._modules: list[nn.Module] = []
        self._arguments = self._given
        self._has_backward = False

        def call(*inputs: object, **keywords: object) -> object:
            return model(*inputs, **keywords)

        self._compiled: dict[str, Callable[..., object]] = {}
        for way, options in (_BACK_END, {}), (_FROZEN, {"freeze": True}):
            # Dynamo caches by code object, so each way gets a new one, without earlier graphs.
            own = types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
            self._compiled[way] = torch.compile(
                own, backend=functools.partial(backend, options=options)
            )

    def first_run(self) -> None:
        self._refresh()
        self._run(_EAGER)

    def _refresh(self) -> None:
        """Copies the arguments afresh, since a model may change them, as it does a cache."""
        memo: dict[int, object] = {id(t): t.detach().clone() for t in tensors_in(self._given)}
        memo |= {
            id(m): m
            for m in (*self._given.inputs, *self._given.keywords.values())
            if isinstance(m, nn.Module)
        }
        self._arguments = copy.deepcopy(self._given, memo)

    def _become(self, way: str) -> None:
        """Prepares a step in this way: it patches or unpatches, and clears the gradients."""
        self._refresh()
        for module in self._modules:
            (_patching.convert if way == _PATCH else _patching.revert)(module)
            for parameter in module.parameters(recurse=False):
                parameter.grad = None

    def _run(self, way: str, saving: _Saving = contextlib.nullcontext) -> object:
        """Runs the forward pass, within the context that `saving` makes."""
        inputs, keywords = self._arguments
        with saving():
            if way in self._compiled:
                return self._compiled[way](*inputs, **keywords)
            with torch.compiler.set_stance("force_eager"):
                return self._model(*inputs, **keywords)

    def _step(self, way: str, saving: _Saving = contextlib.nullcontext) -> None:
        """Runs the forward pass, and the backward pass if a result has a gradient."""
        outputs = tensors_in(self._run(way, saving))
        if losses := [y.float().square().mean() for y in outputs if y.requires_grad]:
            self._has_backward = True
            del outputs
            torch.autograd.backward(losses)

    def _footprint(self, way: str, saving: _Saving, device: str) -> tables.Footprint:
        def steps() -> None:
            for _ in range(2):  # The second meets the holes that the first has left in the heap.
                self._become(way)
                self._step(way, saving)

        self._become(way)
        kept = allocated(lambda: self._run(way, saving), device).kept
        peak = process_peak(steps) if can_watch_process(device) else allocated(steps, device).peak
        return tables.Footprint(kept, peak)

    def _memory(self, ways: list[str], blocks: list[nn.Module]) -> Iterator[object]:
        """Yields the table of the memory that each way takes, with and without `recompute()`."""
        device = next((t.device.type for t in tensors_in(self._given)), "cpu")
        found = {}
        for way in ways:
            found[way] = self._footprint(way, contextlib.nullcontext, device)
            if way != _EAGER:
                self._become(way)
                self._step(way, Region)  # Compiling its kernels would count towards the peak.
                found[f"{way} with recompute()"] = self._footprint(way, Region, device)
        failure = None
        if blocks:
            try:
                saving = functools.partial(checkpointing, blocks)
                footprint = self._footprint(_EAGER, saving, device)
                found[f"eager with checkpoints on {len(blocks)} blocks"] = footprint
            except Exception as error:  # A block that changes its arguments cannot run twice.
                failure = _first_line(error)
        yield from tables.memory(found, can_watch_process(device))
        if failure:
            yield f"Checkpointing could not run: {failure}"

    def report(
        self, modules: list[nn.Module], names: dict[nn.Module, str], blocks: list[nn.Module]
    ) -> Iterator[object]:
        """Measures each way, and yields the tables and sentences of the report."""
        self._modules = modules
        self._become(_PATCH)
        sites = observing.observe(lambda: self._run(_PATCH))
        left = Counter(
            (type(m).__name__, why) for m in self._modules if (why := _patching.why_left(m))
        )
        is_synced = any(isinstance(module, nn.SyncBatchNorm) for module in self._modules)
        findings, failure = self._compile(_BACK_END)
        ways = [_EAGER, _PATCH] if failure else [_EAGER, _PATCH, _BACK_END]
        freezing_failure = None
        if not failure and not torch.is_grad_enabled():
            _, freezing_failure = self._compile(_FROZEN)
            ways += [] if freezing_failure else [_FROZEN]
        steps = {way: functools.partial(self._step, way) for way in ways}
        rounds = _ROUNDS_PER_WAY * max(len(ways), 3)
        samples = timing.interleaved(steps, rounds, before_each=self._become)
        seconds = timing.medians(samples)

        kinds = [_kind(site, names, self._has_backward) for site in sites]
        yield from tables.whole_model(samples, self._has_backward)
        if self._has_backward:
            yield from self._memory(ways, blocks)
        yield from tables.norms(kinds, seconds[_EAGER], left)
        if is_synced:
            yield "PyTorch's convert_sync_batchnorm makes new modules: call patch after it."
        if failure:
            yield f"The back end could not run: {failure}"
        else:
            yield from sentences(findings)
        if freezing_failure:
            yield f"The back end could not freeze the model: {freezing_failure}"
        yield _advice(samples)

    def _compile(self, way: str) -> tuple[list[Finding], str | None]:
        """Compiles by one step, and returns the back end's findings, or why it has failed."""
        self._become(way)
        try:
            with collecting_findings() as findings:
                self._step(way)
        except Exception as error:  # The other ways are still worth reporting.
            return [], _first_line(error)
        return findings, None


def _advice(samples: Mapping[str, Sequence[float]]) -> str:
    """Names the line to write. A way that asks more must beat the simpler ones beyond the noise."""
    best = _EAGER
    for way in filter(samples.__contains__, _LINES):
        if all("faster" in timing.verdict(samples[each], samples[way]) for each in (_EAGER, best)):
            best = way
    if best == _EAGER:
        return "No way is faster than eager mode beyond the noise, so there is no line to write."
    return f"The line to write: {_LINES[best]}"


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


def _kind(site: Site, names: dict[nn.Module, str], backward: bool) -> tables.Kind:
    x = site.arrays["x"]
    path = f"{'CPU' if x.is_cpu else 'GPU'} kernel" if site.route is routes.KERNEL else site.route
    place = type(site.module).__name__
    if site.module is not None:
        place = names.get(site.module) or place
    return tables.Kind(
        site.op,
        place,
        x.shape,
        dtype_name(x.dtype),
        _layout(x),
        path,
        site.calls,
        site.seconds(backward),
    )


def _layout(x: Tensor) -> str:
    if x.is_contiguous():
        return "contiguous"
    return "channels-last" if x.ndim > 2 and x.movedim(1, -1).is_contiguous() else "permuted"
