"""Tells a user whether normkit is worth it for a model, and what it cannot reach."""

import contextlib
import copy
import functools
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normkit._explain import tables
from normkit.torch import _patching, _private
from normkit.torch._graph import backend, rewrite
from normkit.torch._kernels import routes
from normkit.torch._kernels.recompute import recompute
from normkit.torch._operators.arguments import dtype_name
from normkit.torch._tools import observing, timing
from normkit.torch._tools.memory import allocated
from normkit.torch._tools.observing import Site
from normkit.torch._tools.untouched import left_as_found

_ROUNDS = 6  # every order of three contenders
_EAGER, _PATCH, _BACK_END = tables.EAGER, tables.PATCH, 'backend="normkit"'
_SAVINGS = contextlib.nullcontext, recompute


def explain(*model_and_inputs: Any, **keywords: Any) -> str:
    """`explain(model, *inputs, **keywords)` prints, and returns, what normkit gains on a model.

    The model is any callable. If it is in training mode and gradients are on, a step is its forward
    and backward pass, and otherwise its forward pass. It is left as it was, patched or not.
    """
    model, *inputs = model_and_inputs or [keywords.pop("model", None)]
    if not callable(model):
        raise TypeError(f"explain: model is a {type(model).__name__}, expected a callable")
    trial = _Trial(model, inputs, keywords)
    with left_as_found(model, trial.first_run) as snapshots:
        modules = [module for root in snapshots.roots for module in root.modules()]
        trains = torch.is_grad_enabled() and any(module.training for module in modules)
        names = {m: name for root in snapshots.roots for name, m in root.named_modules()}
        with trial.switching(modules), torch.set_grad_enabled(trains):
            parts = list(trial.report(names))
    return tables.show(parts)


def _tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, dict | tuple | list):
        return [
            t
            for each in (tree.values() if isinstance(tree, dict) else tree)
            for t in _tensors(each)
        ]
    return [tree] if isinstance(tree, Tensor) else []


class _Trial:
    def __init__(self, model: Any, inputs: list[Any], keywords: dict[str, Any]) -> None:
        self._model, self._given = model, (inputs, keywords)
        self._modules: list[nn.Module] = []
        self._arguments = self._given
        self._has_backward = False

        def call(*inputs: Any, **keywords: Any) -> Any:
            return model(*inputs, **keywords)

        # Code of its own, so that nothing that is compiled here meets an earlier call's.
        own = types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
        self._compiled = torch.compile(own, backend=functools.partial(backend))

    def first_run(self) -> None:
        with torch.compiler.set_stance("force_eager"):
            self._refresh()
            self._forward(self._model)

    @contextlib.contextmanager
    def switching(self, modules: list[nn.Module]) -> Iterator[None]:
        self._modules = modules
        hooks = [(hook, type(hook)) for module in modules for hook in _private.pre_hooks(module)]
        try:
            yield
        finally:
            for hook, cls in hooks:
                if type(hook) is not cls:
                    hook.__class__ = cls

    def _refresh(self) -> None:
        """A model may change its inputs, a cache of keys and values for one."""
        memo: dict[int, Any] = {id(t): t.detach().clone() for t in _tensors(self._given)}
        memo |= {
            id(m): m
            for m in (*self._given[0], *self._given[1].values())
            if isinstance(m, nn.Module)
        }
        self._arguments = copy.deepcopy(self._given, memo)

    def _become(self, way: str) -> None:
        self._refresh()
        for module in self._modules:
            (_patching.convert if way == _PATCH else _patching.revert)(module)
            for parameter in module.parameters(recurse=False):
                parameter.grad = None

    def _forward(self, function: Callable[..., Any]) -> Any:
        return function(*self._arguments[0], **self._arguments[1])

    def _run(self, way: str) -> Any:
        if way == _BACK_END:
            return self._forward(self._compiled)
        with torch.compiler.set_stance("force_eager"):
            return self._forward(self._model)

    def _step(self, way: str) -> None:
        if losses := [
            y.float().square().mean() for y in _tensors(self._run(way)) if y.requires_grad
        ]:
            self._has_backward = True
            torch.autograd.backward(losses)

    def _kept(self, way: str, saving: Any) -> int:
        self._become(way)
        device = next((t.device.type for t in _tensors(self._given)), "cpu")
        with saving():
            return allocated(lambda: self._run(way), device)[0]

    def report(self, names: dict[nn.Module, str]) -> Iterator[Any]:
        self._become(_PATCH)
        sites = observing.observe(lambda: self._run(_PATCH))
        left = Counter(
            (type(m).__name__, why) for m in self._modules if (why := _patching.why_left(m))
        )
        is_synced = any(isinstance(module, nn.SyncBatchNorm) for module in self._modules)
        findings, failure = self._compile()
        ways = [_EAGER, _PATCH, _BACK_END][: 2 if failure else 3]
        steps = {way: functools.partial(self._step, way) for way in ways}
        samples = timing.interleaved(steps, _ROUNDS, before_each=self._become)
        seconds = timing.medians(samples)

        kept = {
            way: [self._kept(way, saving) for saving in _SAVINGS[: 1 if way == _EAGER else 2]]
            for way in ways
            if self._has_backward
        }
        kinds = [_kind(site, names, self._has_backward) for site in sites]
        yield from tables.whole_model(samples, self._has_backward, kept)
        yield from tables.norms(kinds, seconds[_EAGER], left)
        if is_synced:
            yield "PyTorch's convert_sync_batchnorm makes new modules: call patch after it."
        yield from [f"The back end could not run: {failure}"] if failure else _fused(findings)

    def _compile(self) -> tuple[list[rewrite.Finding], str | None]:
        self._become(_BACK_END)
        try:
            with rewrite.findings() as findings:
                self._step(_BACK_END)
        except Exception as error:  # The other ways are still worth reporting.
            return [], f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
        return findings, None


def _kind(site: Site, names: dict[Any, str], backward: bool) -> tables.Kind:
    x = site.arrays["x"]
    path = f"{'CPU' if x.is_cpu else 'GPU'} kernel" if site.route is routes.KERNEL else site.route
    place = names.get(site.module) or type(site.module).__name__
    form = x.shape, dtype_name(x.dtype), _layout(x)
    return tables.Kind(site.op, place, *form, path, site.calls, site.seconds(backward))


def _fused(findings: list[rewrite.Finding]) -> Iterator[Any]:
    fused = Counter(finding.name for finding in findings if not finding.problem)
    listed = ", ".join(f"{count} × {name}" for name, count in fused.most_common())
    yield (
        f"The back end makes one call of each of these: {listed}."
        if fused
        else "The back end reaches no norm."
    )
    left: dict[tuple[str, str], list[str]] = {}
    for place, name, problem in findings:
        if problem:
            left.setdefault((name, problem), []).append(place)
    for (name, problem), places in left.items():
        yield f"The back end leaves {len(places)} × {name}, first in {places[0]}: {problem}."


def _layout(x: Tensor) -> str:
    if x.is_contiguous():
        return "contiguous"
    return "channels-last" if x.ndim > 2 and x.movedim(1, -1).is_contiguous() else "permuted"
