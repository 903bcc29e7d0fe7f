"""The float32 errors of normkit and of each installed peer, as the input's mean grows."""

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table

import normkit.numpy
from normkit import _reference

_BOUND = 2e-6
_MEANS = 0, 1, 10, 100, 1e3, 1e4
_SHAPE, _GROUPS = (4, 32, 64, 64), 8
_ROWS = [
    ("group_norm", False),
    ("group_norm", True),
    ("instance_norm", False),
    ("batch_norm", False),
    ("batch_norm", True),
    ("layer_norm", False),
]
_ARGUMENTS = {"group_norm": (_GROUPS,), "layer_norm": _SHAPE[-1:]}


def _normkit(operator: str, x: Any) -> Any:
    return getattr(normkit.numpy, operator)(x, *_ARGUMENTS.get(operator, ()))


def _torch(operator: str, x: Any) -> Any:
    import torch

    arguments = {**_ARGUMENTS, "layer_norm": (_SHAPE[-1:],), "batch_norm": (None,) * 4 + (True,)}
    function = getattr(torch.nn.functional, operator)
    return function(torch.from_numpy(x), *arguments.get(operator, ())).numpy()


def _paddle(operator: str, x: Any) -> Any:
    import paddle

    function, arguments = getattr(paddle.nn.functional, operator), _ARGUMENTS.get(operator, ())
    if operator == "batch_norm":
        arguments = *(paddle.ones(_SHAPE[1:2]) for _ in range(4)), True  # type: ignore[assignment]
        arguments[3].zero_()  # type: ignore[attr-defined, misc]
    if x.flags.c_contiguous:
        return function(paddle.to_tensor(x), *arguments).numpy()
    y = function(paddle.to_tensor(np.moveaxis(x, 1, -1)), *arguments, data_format="NHWC")
    return np.moveaxis(y.numpy(), -1, 1)


def _onnxruntime(operator: str, x: Any) -> Any:
    from normkit._bench.onnx_graphs import session_for

    if operator == "batch_norm" or not x.flags.c_contiguous:
        return None
    weight = np.ones(_SHAPE[-1 if operator == "layer_norm" else 1], np.float32)
    return session_for(operator, {"num_groups": _GROUPS}, [x, weight, weight * 0], 1)()[0]


_CONTENDERS: dict[str, tuple[list[str], Callable[[str, Any], Any]]] = {
    "normkit": ([], _normkit),
    "PyTorch": (["torch"], _torch),
    "Paddle": (["paddle"], _paddle),
    "ONNX Runtime": (["onnx", "onnxruntime"], _onnxruntime),
}


def main() -> None:
    means = (Column(f"{mean:g}", justify="right") for mean in _MEANS)
    title = "Largest error against float64, over the largest result, by the input's mean"
    table = Table("operator", "library", *means, title=title, box=box.MARKDOWN)
    noise, ours = np.random.default_rng(0).standard_normal(_SHAPE), []
    for operator, is_last in _ROWS:
        laid_out = np.moveaxis(np.moveaxis(noise, 1, -1).copy(), -1, 1) if is_last else noise
        inputs = [(laid_out + mean).astype(np.float32) for mean in _MEANS]
        reference, arguments = getattr(_reference, operator), _ARGUMENTS.get(operator, ())
        expected = [reference(x, *arguments)[0] for x in inputs]
        for name, (packages, run) in _CONTENDERS.items():
            if not all(map(importlib.util.find_spec, packages)) or run(operator, inputs[0]) is None:
                continue
            pairs = zip(inputs, expected, strict=True)
            errors = [abs(run(operator, x) - y).max() / abs(y).max() for x, y in pairs]
            ours += errors if name == "normkit" else []
            label = operator + ", channels-last" * is_last if name == "normkit" else ""
            table.add_row(label, name, *(f"{error:.0e}" for error in errors))
    Console(width=120).print(table)
    if not np.max(ours) <= _BOUND:
        raise SystemExit(f"FAILED: normkit is off by {np.max(ours):.1e}, above {_BOUND:.0e}.")
