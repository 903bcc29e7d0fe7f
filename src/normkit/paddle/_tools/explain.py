"""Tells a user whether normkit is worth it for a model, and what it cannot reach."""

import copy
import functools
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from types import FrameType
from typing import Any, NamedTuple

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from normkit._explain import tables, timing
from normkit._ops.local_response_norm import LocalResponseNorm
from normkit._ops.operator import Operator
from normkit.paddle import _dispatch, _patching
from normkit.paddle._operators import fallback, native
from normkit.paddle._operators.dtypes import dtype_name
from normkit.paddle._operators.policy import Use
from normkit.paddle._tools.timing import seconds_of

_ROUNDS = 6


class _Example(NamedTuple):
    """One norm call, which stands for all those that differ from it only in their data."""

    op: Operator
    arrays: Mapping[str, Tensor]
    layer_name: str | None
    has_kernel: bool


def explain(model: Callable[..., object], /, *inputs: object, **keywords: object) -> str:
    """Prints, and returns, what `patch` gains on `model`, which is a layer or a method of one.

    `inputs` and `keywords` are the model's arguments. If it is in training mode and gradients are
    on, a step is its forward and backward pass, and otherwise its forward pass. Only copies of the
    model run.

    >>> import paddle, normkit.paddle as nk
    >>> report = nk.explain(paddle.nn.GroupNorm(2, 8), paddle.randn([2, 8, 5, 5]))
    The ...
    """
    owner = getattr(model, "__self__", model)
    eager = _patching.unpatch(_copy_model(owner))
    patched = _copy_model(owner)
    layers = dict(patched.named_sublayers(include_self=True))
    for layer in reversed(layers.values()):
        _patching.convert(layer)
    trains = paddle.is_grad_enabled() and any(layer.training for layer in layers.values())

    def step(twin: nn.Layer) -> None:
        copies: Any = paddle.utils.map_structure(_copy, (inputs, keywords))
        own_inputs, own_keywords = copies
        function = twin if owner is model else getattr(twin, model.__name__)
        _differentiate(function(*own_inputs, **own_keywords))
        twin.clear_gradients(set_to_zero=False)

    steps = {
        tables.EAGER: functools.partial(step, eager),
        tables.PATCH: functools.partial(step, patched),
    }
    random_state = paddle.get_rng_state()
    try:
        with paddle.set_grad_enabled(trains):
            names = {id(layer): name for name, layer in layers.items()}
            kinds = _observe(steps[tables.PATCH], names)
            samples = timing.interleaved(seconds_of, steps, _ROUNDS)
    finally:
        paddle.set_rng_state(random_state)

    left: Counter[tuple[str, str]] = Counter()
    for layer in layers.values():
        if reason := _patching.why_left(layer):
            left[type(layer).__name__, reason] += 1
    norms = tables.norms(kinds, timing.medians(samples)[tables.EAGER], left)
    return tables.show([*tables.whole_model(samples, trains, kinds), *norms])


def _copy_model(model: object) -> nn.Layer:
    """Copies the model, with the weights that hooks have computed, which `deepcopy` refuses."""
    layers = _patching.layers_of("explain", model)
    assert isinstance(model, nn.Layer)
    held = [value for layer in layers for value in vars(layer).values()]
    copies = {id(t): _copy(t) for t in (*held, *model.buffers()) if isinstance(t, Tensor)}
    return copy.deepcopy(model, copies)


def _copy(value: object) -> object:
    return _copy_tensor(value) if isinstance(value, Tensor) else value


def _copy_tensor(tensor: Tensor) -> Tensor:
    twin = tensor.detach().clone()
    twin.stop_gradient = tensor.stop_gradient
    return twin


def _differentiate(results: object) -> None:
    """Runs the backward pass from every tensor among the results that has one."""
    if not paddle.is_grad_enabled():
        return
    distinct = {id(y): y for y in paddle.utils.flatten(results) if isinstance(y, Tensor)}
    if roots := [y for y in distinct.values() if not y.stop_gradient]:
        paddle.autograd.backward(roots, [y.detach() for y in roots])


def _observe(run: Callable[[], object], names: Mapping[int, str]) -> list[tables.Kind]:
    """Times each kind of norm call that `run` makes. `names` has the layers' names by their ids."""
    examples: dict[Hashable, _Example] = {}
    counts: Counter[Hashable] = Counter()

    def note(op: Operator, arrays: Mapping[str, Tensor], has_kernel: bool) -> None:
        key = op, *arrays["x"].shape, dtype_name(arrays["x"].dtype), *arrays
        counts[key] += 1
        if key not in examples:
            copies = {name: _copy_tensor(tensor) for name, tensor in arrays.items()}
            examples[key] = _Example(op, copies, _calling_layer(names), has_kernel)

    _dispatch.observers.append(note)
    try:
        run()
    finally:
        _dispatch.observers.remove(note)
    return [_measure(examples[key], calls) for key, calls in counts.items()]


def _calling_layer(names: Mapping[int, str]) -> str | None:
    """Returns the name of the innermost layer on the stack. A hook would switch fusion off."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if (name := names.get(id(frame.f_locals.get("self")))) is not None:
            return name
        frame = frame.f_back
    return None


def _measure(example: _Example, calls: int) -> tables.Kind:
    op, arrays = example.op, example.arrays
    ways = {
        "before": lambda: _differentiate(_as_written(op, arrays)),
        "after": lambda: _differentiate(_dispatch.apply(type(op), arrays, op.attributes)),
    }
    seconds_per_call = timing.medians(timing.interleaved(seconds_of, ways))
    x = arrays["x"]
    device = "CPU" if x.place.is_cpu_place() else "GPU"
    is_contiguous = getattr(op, "channel_axis", 1) in (1, None)
    return tables.Kind(
        op=op,
        place=example.layer_name or "the model",
        shape=x.shape,
        dtype=dtype_name(x.dtype),
        layout="contiguous" if is_contiguous else "channels-last",
        path=f"{device} kernel" if example.has_kernel else "Paddle's operators",
        calls=calls,
        seconds={way: calls * seconds for way, seconds in seconds_per_call.items()},
    )


def _as_written(op: Operator, arrays: Mapping[str, Tensor]) -> Tensor:
    """Runs what the model runs without normkit: Paddle's norm, and each step around it in turn."""
    x = arrays["x"]
    dtype = dtype_name(x.dtype)
    if isinstance(op, LocalResponseNorm) and dtype == "float32" and x.ndim <= 5:
        return F.local_response_norm(x, op.size, op.alpha, op.beta, op.k, native.data_format(op))
    form = fallback.form_for(op, arrays, Use.SAVED)
    if form is not None and form.highest_use is Use.ANY and x.ndim <= 5:
        # The model gives a fused operator its half-precision tensors without widening them.
        return fallback.by_form(form, op, arrays, dtype)["y"]
    return fallback.results(op, arrays, dtype, Use.SAVED)["y"]
