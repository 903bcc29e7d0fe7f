"""Runs saved programs in each way that Paddle offers, in a process that cannot import normkit."""

import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import inference


def predict(prefix, x, onednn):
    config = inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.disable_glog_info()
    if not onednn:
        config.disable_onednn()
    assert config.onednn_enabled() is onednn
    predictor = inference.create_predictor(config)
    for _ in range(2):
        found = predictor.run([paddle.to_tensor(x)])
    return found


def check(folder):
    """Each program has its input and its true results beside it."""
    sys.modules["normkit"] = None
    files = sorted(Path(folder).glob("*.npz"))
    wrong = []
    for file in files:
        prefix = str(file.with_suffix(""))
        x, *true = np.load(file).values()
        ways = {
            "load": paddle.utils.flatten(paddle.jit.load(prefix)(paddle.to_tensor(x))),
            "oneDNN": predict(prefix, x, onednn=True),
            "plain": predict(prefix, x, onednn=False),
        }
        for way, found in ways.items():
            for number, (y, expected) in enumerate(zip(found, true, strict=True)):
                where = f"{file.stem}, result {number}, {way}"
                if y.shape != list(expected.shape) or not np.allclose(
                    y.numpy(), expected, 1e-4, 1e-4
                ):
                    wrong.append(where)
    assert not wrong, wrong
    return len(files)
