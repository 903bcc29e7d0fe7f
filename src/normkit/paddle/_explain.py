"""Tells a user whether normkit is worth it for a model, and what it cannot reach."""

import copy
import functools
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import paddle
from paddle import nn

from normkit._core.slots import Arrays
from normkit._explain import tables, timing
from normkit._ops import formulas
from normkit._ops.chained import Chained
from normkit.paddle import _bridge, _conventions, _patch, _primitives
from normkit.paddle._memory import Tensor, dtype_name
from normkit.paddle._policy import POLICIES

_ROUNDS = 6


def explain(model: nn.Layer, /, *inputs: Any, **keywords: Any) -> str:
    """Prints, and returns, what `patch` gains on a model, or on a method of one.

    If it is in training mode and gradients are on, a step is its forward and backward pass, and
    otherwise its forward pass. Only copies of the model run.
    """
    owner = getattr(model, "__self__", model)
    _patch.layers("explain", owner)
    twins = {tables.EAGER: _patch.unpatch(_twin(owner)), tables.PATCH: _twin(owner)}
    named = dict(twins[tables.PATCH].named_sublayers(include_self=True))
    for layer in reversed(named.values()):
        _patch.convert(layer)
    trains = paddle.is_grad_enabled() and any(layer.training for layer in named.values())

    def step(twin: nn.Layer) -> None:
        copies: Any = paddle.utils.map_structure(_copy, (inputs, keywords))
        function = twin if owner is model else getattr(twin, model.__name__)
        _differentiate(function(*copies[0], **copies[1]))
        twin.clear_gradients(set_to_zero=False)

    generator = paddle.get_rng_state()
    try:
        with paddle.set_grad_enabled(trains):
            steps = {way: functools.partial(step, twin) for way, twin in twins.items()}
            kinds = _observe(steps[tables.PATCH], {id(layer): n for n, layer in named.items()})
            samples = timing.interleaved(seconds_of, steps, _ROUNDS)
    finally:
        paddle.set_rng_state(generator)
    left = Counter((type(m).__name__, why) for m in named.values() if (why := _patch.why_left(m)))
    norms = tables.norms(kinds, timing.medians(samples)[tables.EAGER], left)
    return tables.show([*tables.whole_model(samples, trains, {}), *norms])


def seconds_of(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    if paddle.device.get_device() != "cpu":
        paddle.device.synchronize()
    return time.perf_counter() - start


def _twin(model: nn.Layer) -> nn.Layer:
    """Paddle's hooks leave computed weights behind, which `deepcopy` refuses."""
    held = (value for layer in _patch.layers("explain", model) for value in vars(layer).values())
    buffers = (*held, *model.buffers())
    return copy.deepcopy(model, {id(t): _copy(t) for t in buffers if isinstance(t, paddle.Tensor)})


def _copy(value: Any) -> Any:
    if not isinstance(value, paddle.Tensor):
        return value
    twin = value.detach().clone()
    twin.stop_gradient = value.stop_gradient
    return twin


def _differentiate(results: Any) -> None:
    tensors = {id(y): y for y in paddle.utils.flatten(results) if isinstance(y, paddle.Tensor)}
    if traced := [y for y in tensors.values() if not y.stop_gradient and paddle.is_grad_enabled()]:
        paddle.autograd.backward(traced, [y.detach() for y in traced])


def _observe(run: Callable[[], Any], names: dict[int, str]) -> list[tables.Kind]:
    first: dict[Any, tuple[Any, ...]] = {}
    counts: Counter[Any] = Counter()

    def note(record: Any, arrays: Arrays, attributes: Any, has_kernel: bool) -> None:
        op = _conventions.check(record, arrays, attributes, None, False)[0]
        key = op, *arrays["x"].shape, dtype_name(arrays["x"].dtype), *arrays
        counts[key] += 1
        if key not in first:
            frame: Any = sys._getframe()
            while frame.f_back and id(frame.f_locals.get("self")) not in names:
                frame = frame.f_back
            copies = {name: _copy(tensor) for name, tensor in arrays.items()}
            first[key] = (
                op,
                attributes,
                copies,
                names.get(id(frame.f_locals.get("self"))),
                has_kernel,
            )

    _bridge.observers.append(note)
    try:
        run()
    finally:
        _bridge.observers.remove(note)
    return [_kind(count, *first[key]) for key, count in counts.items()]


def _kind(
    calls: int, op: Any, attributes: Any, arrays: Arrays, place: str, has_kernel: bool
) -> tables.Kind:
    x = arrays["x"]
    ways = {
        "before": lambda: _differentiate(_as_written(op, arrays)),
        "after": lambda: _differentiate(_bridge.apply(type(op), arrays, attributes)),
    }
    each = timing.medians(timing.interleaved(seconds_of, ways))
    device = "CPU" if x.place.is_cpu_place() else "GPU"
    path = f"{device} kernel" if has_kernel else "Paddle's operators"
    layout = "contiguous" if getattr(op, "channel_axis", 1) in (1, None) else "channels-last"
    seconds = {when: calls * found for when, found in each.items()}
    form = x.shape, dtype_name(x.dtype), layout
    return tables.Kind(op, place or "the model", *form, path, calls, seconds)


def _as_written(op: Any, arrays: Arrays) -> Tensor:
    policy, dtype = POLICIES[op.name], dtype_name(arrays["x"].dtype)
    if isinstance(op, Chained) and policy.stock and policy.has_stock(op, arrays):
        return formulas.around(_primitives, op, arrays, dtype, functools.partial(policy.stock, op))[
            "y"
        ]
    return formulas.results(_primitives, op, arrays, dtype)["y"]
