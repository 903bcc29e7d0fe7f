"""Drawn sequences of autograd's calls, on normkit's operators and on Paddle's own."""

import random

import numpy as np
import paddle
import paddle.nn.functional as native

import normkit.paddle.functional as F


def _added(x, residual, weight, bias):
    total = x + residual
    return native.layer_norm(total, [6]) * weight + bias + total


def _block(library, x, _, weight, bias, **fused):
    running = paddle.zeros([6], "float64"), paddle.ones([6], "float64")
    return library.batch_norm(x, *running, weight, bias, True, **fused)


# Paddle's layer and batch norm lose gradients when a parameter is frozen, so those stand apart.
PAIRS = [
    (
        lambda x, z, w, b: F.group_norm(x, 2, 1e-5, w, b) * z,
        lambda x, z, w, b: native.group_norm(x, 2, 1e-5, w, b) * z,
    ),
    (
        lambda x, z, w, b: F.layer_norm(x * z, 6, w, b),
        lambda x, z, w, b: (native.layer_norm(x * z, 6) * w + b) * 1.0,
    ),
    (lambda x, z, w, b: paddle.add(*F.add_layer_norm(x, z, 6, w, b)), _added),
    (
        lambda *t: _block(F, *t, shortcut=t[1], activation="silu"),
        lambda x, z, w, b: (
            native.silu(_block(native, x, z, None, None) * w[:, None] + b[:, None] + z) * 1.0
        ),
    ),
]
ACTIONS = "backward", "grad", "hook", "leaf hook", "detach", "in place", "clear"


def play(function, seed):
    draw, values = random.Random(seed), np.random.default_rng(seed)
    leaves = [paddle.to_tensor(values.standard_normal(s)) for s in [(3, 6, 6)] * 2 + [(6,)] * 2]
    for leaf in leaves[:1] + draw.sample(leaves[1:], draw.randint(0, 3)):
        leaf.stop_gradient = False
    trained, y, seen = [t for t in leaves if not t.stop_gradient], function(*leaves), []
    for action in draw.choices(ACTIONS, k=6):
        if action == "backward":
            y.sin().sum().backward(retain_graph=True)
        elif action == "grad":
            wanted = draw.sample([*trained, y], draw.randint(1, len(trained)))
            seen += [g.numpy() for g in paddle.grad(y.sin().sum(), wanted, retain_graph=True)]
        elif action in ("hook", "leaf hook"):
            (y if action == "hook" else trained[-1]).register_hook(lambda g: 2 * g + 1)
        elif action == "detach":
            y = y * y.detach().cos()
        elif action == "in place":
            y.scale_(0.5)
        else:
            trained[0].clear_gradient()
    y.sin().sum().backward()
    return [*seen, *(leaf.grad.numpy() for leaf in trained)]


def compare(count):
    for seed in range(count):
        for found, true in zip(*(play(f, seed) for f in PAIRS[seed % len(PAIRS)]), strict=True):
            np.testing.assert_allclose(found, true, rtol=1e-5, atol=1e-5, err_msg=f"seed {seed}")
    return count
