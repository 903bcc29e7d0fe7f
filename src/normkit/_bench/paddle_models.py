"""Models of `paddle.vision`, as they are and patched, with seeded random weights."""

import copy
from functools import partial
from typing import Any

import paddle

import normkit
from normkit._explain import timing
from normkit.paddle import patch
from normkit.paddle._explain import seconds_of


def _step(model: Any, x: Any) -> None:
    y = model(x)
    if paddle.is_grad_enabled():
        y.square().mean().backward()
        model.clear_gradients()


def measure(name: str, mode: str, rounds: int) -> dict[str, Any]:
    paddle.seed(0)
    paddle.base.core.set_num_threads(normkit.get_num_threads())
    stock, x = getattr(paddle.vision.models, name)(), paddle.randn([2, 3, 224, 224])
    (stock.train if mode == "training" else stock.eval)()
    field = {"eager": stock, "normkit": patch(copy.deepcopy(stock))}
    with paddle.set_grad_enabled(mode == "training"):
        true, found = (model(x).detach() for model in field.values())
        steps = {way: partial(_step, model, x) for way, model in field.items()}
        samples = timing.interleaved(seconds_of, steps, rounds)
    return {
        "model": f"paddle-{name}",
        "pretrained": False,
        "mode": mode,
        "dtype": "float32",
        "seconds": timing.medians(samples),
        "samples": samples,
        "difference": float((found - true).abs().max() / true.abs().max()),
    }
