"""Tells a user whether normkit is worth it for a model, and what it cannot reach."""

import functools
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.nn.utils import parametrize

from normkit._explain import tables
from normkit._explain.tables import EAGER, PATCH
from normkit.torch import _patching
from normkit.torch._graph import report
from normkit.torch._kernels import routes
from normkit.torch._operators.arguments import dtype_name
from normkit.torch._tools import capture, observing, timing
from normkit.torch._tools.census import Census
from normkit.torch._tools.checkpointing import blocks_of
from normkit.torch._tools.naming import Names
from normkit.torch._tools.observing import Site
from normkit.torch._tools.trial import Trial, first_line
from normkit.torch._tools.untouched import left_as_found
from normkit.torch._tools.ways import BACK_END, CHANNELS_LAST, FROZEN, lines_for

_ROUNDS_PER_WAY = 2  # Each way then follows every other equally often.
_EARLIER_CAUSES = (
    "If the back end reaches more above, the model has another back end, or earlier calls have "
    "reached torch.compiler.config.recompile_limit."
)


def explain(model: Callable[..., object], /, *inputs: object, **keywords: object) -> str:
    """Prints, and returns, what normkit gains on `model(*inputs, **keywords)`.

    The model is any callable. If it is in training mode and gradients are on, a step is its forward
    and backward pass, and otherwise its forward pass. It is left as it was, patched or not.
    `torch.compiler.reset()` is called, so whatever was compiled before is compiled again.
    """
    if not callable(model):
        raise TypeError(f"explain: model is a {type(model).__name__}, expected a callable")
    caller = sys._getframe(1)
    names = Names({**caller.f_globals, **caller.f_locals})
    trial = Trial(model, inputs, keywords)
    with left_as_found(model, trial.first_run) as snapshots:
        roots = list(filter(_is_a_network, snapshots.roots))
        trial.modules = [module for root in roots for module in root.modules()]
        with torch.set_grad_enabled(torch.is_grad_enabled() and _trains(trial.modules)):
            try:
                parts = list(_Report(trial, roots, snapshots.called, names).parts())
            finally:
                trial.become(EAGER)
                torch.compiler.reset()  # These graphs would count towards the caller's limit.
    return tables.show(parts)


def _is_a_network(root: nn.Module) -> bool:
    """A model may call a function that is wrapped in a module, which `eval()` never reaches."""
    return bool([*root.parameters(), *root.buffers()]) or capture.has_norms(root)


def _trains(modules: Sequence[nn.Module]) -> bool:
    """Returns whether a module is in training mode, apart from those that `eval()` misses.

    A parametrization may have been added after that call, and an exported module refuses it.
    """
    holders = [m.parametrizations for m in modules if parametrize.is_parametrized(m)]
    holders += [m for m in modules if isinstance(m, GraphModule) and "eval" in vars(m)]
    missed = {each for holder in holders for each in holder.modules()}  # type: ignore[union-attr]
    return any(module.training for module in modules if module not in missed)


class _Report:
    def __init__(
        self, trial: Trial, roots: list[nn.Module], called: Counter[nn.Module], names: Names
    ) -> None:
        self._trial, self._roots, self._called, self._names = trial, roots, called, names
        self._lines = lines_for(trial.model, roots, called)

    def parts(self) -> Iterator[object]:
        """Measures each way, and yields the tables and sentences of the report."""
        trial = self._trial
        for root in self._roots:  # A part is then named after the module that holds it.
            self._names.of(root)
        of_given = self._try_as_given()
        if CHANNELS_LAST in self._lines:
            trial.add(CHANNELS_LAST, self._lines[CHANNELS_LAST])
        of_patch, sites, left = self._try_patch()
        of_back_end = list(self._try_back_end())

        ways = [EAGER, *trial.first_calls]
        steps = {way: functools.partial(trial.step, way) for way in ways}
        rounds = _ROUNDS_PER_WAY * max(len(ways), 3)
        samples = timing.interleaved(steps, rounds, before_each=trial.become)
        yield from tables.whole_model(samples, trial.has_backward, first_calls=trial.first_calls)
        if trial.has_backward:
            blocks = [block for root in self._roots for block in blocks_of(root)]
            yield from trial.memory([way for way in ways if way != CHANNELS_LAST], blocks)
        places = {module: name for root in self._roots for name, module in root.named_modules()}
        kinds = [_kind(site, places, trial.has_backward) for site in sites]
        yield from tables.norms(kinds, timing.medians(samples)[EAGER], left)
        yield from (*of_patch, *of_back_end, *of_given)
        yield from self._advice(samples)

    @functools.cached_property
    def _total(self) -> int:
        eager = self._trial.census(EAGER)
        return eager.native + eager.own

    def _count(self, how: str, census: Census) -> list[str]:
        """A norm that PyTorch has not computed ran in normkit, even if no call is named for it."""
        ran = max(self._total - census.native, 0)
        return [f"{how}, {ran} of {self._total} norms ran in normkit."] if self._total else []

    def _try_as_given(self) -> list[str]:
        """Says what ran in a model that the caller has compiled already."""
        model = self._trial.model
        if not any(map(capture.is_compiled, (model, *self._trial.modules))):
            return []
        try:
            with capture.troubles() as troubles:
                census = self._trial.as_given()
        except Exception as error:  # The other ways are still worth reporting.
            return [f"As it was given, the model could not run: {first_line(error)}"]
        # Another compiler also makes PyTorch's norms vanish from a profile.
        if census.has_inductor or (not census.own and census.native < self._total):
            return []
        causes = [*capture.not_compiled(model, self._called, self._names), *troubles.sentences()]
        if census.native and not causes:
            causes.append(_EARLIER_CAUSES)
        return [*self._count("As it was given", census), *causes]

    def _try_patch(self) -> tuple[list[str], list[Site], Counter[tuple[str, str]]]:
        """Returns the sentences about `patch`, its calls, and the modules that it leaves."""
        trial = self._trial
        if failure := trial.add(PATCH, self._lines[PATCH]):
            return [f"patch could not run: {failure}"], [], Counter()
        trial.become(PATCH)
        sites = observing.observe(lambda: trial.run(PATCH))
        reasons = ((type(module).__name__, _patching.why_left(module)) for module in trial.modules)
        left = Counter((name, why) for name, why in reasons if why)
        said = self._count("With patch", trial.census(PATCH))
        if any(isinstance(module, nn.SyncBatchNorm) for module in trial.modules):
            said.append("PyTorch's convert_sync_batchnorm makes new modules: call patch after it.")
        return said, sites, left

    def _try_back_end(self) -> Iterator[str]:
        trial = self._trial
        # An earlier graph would hide its findings and its cost. Even with `isolate_recompiles`,
        # so would a function that Dynamo has given up on.
        torch.compiler.reset()
        with report.findings() as findings, capture.troubles() as troubles:
            if failure := trial.add(BACK_END, self._lines[BACK_END]):
                yield f"The back end could not run: {failure}"
                return
            census = trial.census(BACK_END)
        missed = capture.not_compiled(trial.calls[BACK_END], self._called, self._names)
        yield from self._count("With the back end", census)
        yield from (*report.sentences(findings), *missed, *troubles.sentences())
        if torch.is_grad_enabled() or troubles.over_limit:  # Dynamo has then stopped compiling.
            return
        config = torch.compiler.config  # The two ways share the limit of each function's graphs.
        with config.patch(recompile_limit=2 * config.recompile_limit):  # type: ignore[attr-defined]
            if failure := trial.add(FROZEN, self._lines[FROZEN]):
                yield f"The back end could not freeze the model: {failure}"
            else:
                yield from self._count("With freeze", trial.census(FROZEN))

    def _advice(self, samples: Mapping[str, Sequence[float]]) -> Iterator[str]:
        best = _best(samples)
        if not self._lines[best].subjects:
            yield "No way is faster than eager mode beyond the noise, so there is no line to write."
            return
        line = self._lines[best].written(self._names)
        for name, meaning in self._names.invented.items():
            if re.search(rf"(?<![.\w]){name}\b", line):
                yield f"In the line below, {name} is the {meaning}."
        yield f"The line to write: {line}"


def _best(samples: Mapping[str, Sequence[float]]) -> str:
    """A later way asks more of a user, and so must beat the earlier ones beyond the noise."""
    best = EAGER
    for way, seconds in samples.items():
        if all("faster" in timing.verdict(samples[each], seconds) for each in (EAGER, best)):
            best = way
    return best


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
