"""Chooses the graph for each call of an exported program, and compiles one if none suits it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from normkit.torch import _private
from normkit.torch._graph import compiling
from normkit.torch._graph.exported import lifting, tracing
from normkit.torch._graph.values import tensors_in
from normkit.torch._kernels import routes
from normkit.torch._kernels.guards import Guard, guard_for

Run = Callable[..., Any]

_MOST_GRAPHS = 64
_MOST_FORMS = 4096
_NOT_PLAIN = "it is traced or transformed, or takes a subclass of Tensor such as a MetaTensor"


class _Compiled(NamedTuple):
    """A graph, and the calls that it may serve."""

    kind: Hashable
    """This has the modes, and all about the arguments but the inputs' sizes and strides."""
    takes: Callable[[Sequence[object]], bool]
    run: Run


class _Known(NamedTuple):
    """The calls with one set of weights and modes. A guard is large, so they share it."""

    guard: Guard
    runs: dict[Hashable, Run]
    """This has the graph for each form of the inputs."""


class Runner(nn.Module):
    """Computes a program's flat results from its flat inputs, which have been checked."""

    def __init__(self, module: GraphModule, options: compiling.Options) -> None:
        super().__init__()
        self._options = options
        self._original, self._homes = lifting.lift(module)
        accelerator = torch.accelerator.current_accelerator()
        self._devices = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
        self._graphs: list[_Compiled] = []
        self._known: dict[Hashable, _Known] = {}

    def __getstate__(self) -> NoReturn:
        raise TypeError("an optimized module cannot be saved or copied; use its exported program")

    @_private.disable_compiler
    def forward(self, *inputs: object) -> Any:
        weights = [table[name] for table, name in self._homes]
        if not _are_plain(inputs):
            return self._unfused(_NOT_PLAIN)(*inputs, *weights)
        # A guard may see only plain tensors, and so is shown just those that it was made for.
        identity = hash(tuple(map(id, weights)))
        key = self._modes(), torch.is_inference_mode_enabled(), identity
        if (known := self._known.get(key)) is None or not known.guard(*weights):
            if not _are_plain(weights):
                return self._unfused(_NOT_PLAIN)(*inputs, *weights)
            if len(self._known) >= _MOST_GRAPHS:
                self._known.clear()
            known = self._known[key] = _Known(guard_for(weights), {})
        if (run := known.runs.get(forms := tuple(map(_form, inputs)))) is None:
            if len(known.runs) >= _MOST_FORMS:
                known.runs.clear()
            run = known.runs[forms] = self._graph_for(inputs, weights)
        return run(*inputs, *weights)

    def _modes(self) -> Hashable:
        autocasts = [
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
            for device in self._devices
        ]
        return torch.is_grad_enabled(), torch.get_default_dtype(), *autocasts

    def _graph_for(self, inputs: Sequence[object], weights: Sequence[Tensor]) -> Run:
        forms = [(_form(weight), type(weight), weight.is_inference()) for weight in weights]
        kind = self._modes(), *forms, *map(_kind, inputs)
        inputs = list(map(tracing.without_history, inputs))

        def find() -> Run | None:
            return next((g.run for g in self._graphs if g.kind == kind and g.takes(inputs)), None)

        if run := find():  # A new size does not wait while another thread compiles.
            return run
        has_gradients = torch.is_grad_enabled()
        # The fakes of `no_grad` serve inference mode too, and so the two share a graph.
        with compiling.LOCK, torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
            return find() or self._compile(kind, inputs, weights)

    def _compile(self, kind: Hashable, inputs: Sequence[object], weights: Sequence[Tensor]) -> Run:
        if len(self._graphs) >= _MOST_GRAPHS:
            return self._unfused(f"its calls have needed {_MOST_GRAPHS} graphs already")
        try:
            trace = tracing.Trace(self._original, inputs, weights)
        except Exception as error:  # The input may be a bad one, so no other call shares this.
            return self._unfused(f"on fake tensors it raised {type(error).__name__}: {error}")
        run = compiling.compile_graph(trace.module, [*inputs, *weights], self._options)
        self._graphs.append(_Compiled(kind, trace.guard(), run))
        return run

    def _unfused(self, problem: str) -> Run:
        def run(*arguments: object) -> Any:
            results = self._original(*arguments)  # A bad input gets its own error, and no warning.
            compiling.warn_of_unfused(problem)
            return results

        return run


def _are_plain(arguments: Sequence[object]) -> bool:
    tensors = tensors_in(arguments)
    is_watched = routes.is_traced() or _private.is_transformed() or _private.has_tangents(tensors)
    return not is_watched and routes.are_plain(tensors)


def _kind(given: object) -> Hashable:
    """The value of an argument that is no tensor is fixed by the program, or traced."""
    if not isinstance(given, Tensor):
        return tracing.may_be_a_size(given)
    return given.ndim, given.dtype, given.device, given.requires_grad


def _form(given: object) -> Hashable:
    if isinstance(given, Tensor):
        return _kind(given), given.shape, given.stride()
    return given if tracing.may_be_a_size(given) else None
