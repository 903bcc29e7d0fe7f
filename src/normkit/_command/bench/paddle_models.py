"""Times Paddle's models for `--models`: native and patched, each in dynamic mode and compiled."""

from functools import partial
from typing import Any

import paddle

import normkit
from normkit._command.bench.paddle_architectures import MODELS
from normkit._command.bench.results import ModelRow
from normkit._explain import timing
from normkit.paddle import patch
from normkit.paddle._tools.timing import seconds_of


def _step(model: Any, x: Any) -> None:
    y = model(x)
    if paddle.is_grad_enabled():
        y.square().mean().backward()
        model.clear_gradients()


def _build(name: str, mode: str, is_patched: bool, is_compiled: bool) -> Any:
    paddle.seed(0)  # A layer with Paddle's weight norm cannot be copied.
    model = MODELS[name].build()
    model = model.train() if mode == "training" else model.eval()
    if is_patched:
        patch(model)
    return paddle.jit.to_static(model, full_graph=True) if is_compiled else model


def measure(name: str, mode: str, rounds: int) -> ModelRow:
    paddle.base.core.set_num_threads(normkit.get_num_threads())
    variants = {
        "eager": _build(name, mode, is_patched=False, is_compiled=False),
        "normkit": _build(name, mode, is_patched=True, is_compiled=False),
        "to_static": _build(name, mode, is_patched=False, is_compiled=True),
        "normkit+to_static": _build(name, mode, is_patched=True, is_compiled=True),
    }
    if mode == "training" and not MODELS[name].trains_compiled:
        del variants["to_static"]
    x = paddle.randn(MODELS[name].input_shape)
    with paddle.set_grad_enabled(mode == "training"):
        true = variants["eager"](x).detach()
        found = [variants[way](x).detach() for way in ("normkit", "normkit+to_static")]
        steps = {way: partial(_step, model, x) for way, model in variants.items()}
        if mode == "training":
            samples = timing.interleaved(seconds_of, steps, rounds)
        else:  # The first of two calls meets the last contender's threads, which still spin.
            samples = timing.interleaved(
                seconds_of, steps, rounds, before_each=lambda way: steps[way]()
            )
    return {
        "model": f"paddle-{name}",
        "pretrained": False,
        "mode": mode,
        "dtype": "float32",
        "seconds": timing.medians(samples),
        "samples": samples,
        "difference": max(float((y - true).abs().max() / true.abs().max()) for y in found),
    }
