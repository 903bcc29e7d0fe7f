"""`normkit check --accuracy` shows float32 errors as the input's mean grows, beside the peers'.

A variance that is computed as E[x²] − E[x]² loses its digits at a large mean. The table shows
which libraries do, and the command fails if normkit is outside its bound.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table

import normkit.numpy
from normkit import _reference
from normkit._command.check.arguments import Floats, channels_last

_BOUND = _reference.TOLERANCES["float32"]
_MEANS = 0, 1, 10, 100, 1e3, 1e4
_SHAPE = 4, 32, 64, 64
_CHANNELS, _WIDTH = _SHAPE[1], _SHAPE[-1]
_GROUPS = 8
# These arguments follow the input. Layer norm normalizes the last axis.
_ARGUMENTS = {"group_norm": (_GROUPS,), "layer_norm": (_WIDTH,)}


class _Case(NamedTuple):
    operator: str
    channels_last: bool = False


_CASES = [
    _Case("group_norm"),
    _Case("group_norm", channels_last=True),
    _Case("instance_norm"),
    _Case("batch_norm"),
    _Case("batch_norm", channels_last=True),
    _Case("layer_norm"),
]


def _normkit(operator: str, x: Floats) -> Floats:
    return getattr(normkit.numpy, operator)(x, *_ARGUMENTS.get(operator, ()))


def _torch(operator: str, x: Floats) -> Floats:
    import torch
    import torch.nn.functional as F

    tensor = torch.from_numpy(x)
    if operator == "batch_norm":
        return F.batch_norm(tensor, running_mean=None, running_var=None, training=True).numpy()
    if operator == "layer_norm":
        return F.layer_norm(tensor, [_WIDTH]).numpy()
    return getattr(F, operator)(tensor, *_ARGUMENTS.get(operator, ())).numpy()


def _paddle(operator: str, x: Floats) -> Floats:
    import paddle

    function = getattr(paddle.nn.functional, operator)
    arguments = _ARGUMENTS.get(operator, ())
    if operator == "batch_norm":
        function = partial(
            function,
            running_mean=paddle.ones([_CHANNELS]),
            running_var=paddle.ones([_CHANNELS]),
            weight=paddle.ones([_CHANNELS]),
            bias=paddle.zeros([_CHANNELS]),
            training=True,
        )
    if x.flags.c_contiguous:
        return function(paddle.to_tensor(x), *arguments).numpy()
    y = function(paddle.to_tensor(np.moveaxis(x, 1, -1)), *arguments, data_format="NHWC")
    return np.moveaxis(y.numpy(), -1, 1)


def _onnxruntime(operator: str, x: Floats) -> Floats | None:
    from normkit._command.bench.onnx_graphs import session_for

    if operator == "batch_norm" or not x.flags.c_contiguous:
        return None
    weight = np.ones(_WIDTH if operator == "layer_norm" else _CHANNELS, np.float32)
    bias = np.zeros_like(weight)
    (y,) = session_for(operator, {"num_groups": _GROUPS}, [x, weight, bias], threads=1)()
    return y


class _Library(NamedTuple):
    name: str
    packages: tuple[str, ...]
    run: Callable[[str, Floats], Floats | None]  # It returns None for a case that it cannot run.


_LIBRARIES = [
    _Library("normkit", (), _normkit),
    _Library("PyTorch", ("torch",), _torch),
    _Library("Paddle", ("paddle",), _paddle),
    _Library("ONNX Runtime", ("onnx", "onnxruntime"), _onnxruntime),
]


def _errors(case: _Case) -> dict[str, list[float]]:
    """Returns the error at each mean, for each installed library that can run the case."""
    noise = np.random.default_rng(0).standard_normal(_SHAPE)
    if case.channels_last:
        noise = channels_last(noise)
    installed = [each for each in _LIBRARIES if all(map(importlib.util.find_spec, each.packages))]
    reference = getattr(_reference, case.operator)
    errors: dict[str, list[float]] = {}
    for mean in _MEANS:
        x = (noise + mean).astype(np.float32)
        expected, _pullback = reference(x, *_ARGUMENTS.get(case.operator, ()))
        for library in installed:
            y = library.run(case.operator, x)
            if y is not None:
                error = abs(y - expected).max() / abs(expected).max()
                errors.setdefault(library.name, []).append(error)
    return errors


def main() -> None:
    means = (Column(f"{mean:g}", justify="right") for mean in _MEANS)
    title = "Largest error against float64, over the largest result, by the input's mean"
    table = Table("operator", "library", *means, title=title, box=box.MARKDOWN)
    ours = []
    for case in _CASES:
        errors = _errors(case)
        ours += errors["normkit"]
        label = f"{case.operator}, channels-last" if case.channels_last else case.operator
        for library, by_mean in errors.items():
            figures = (f"{error:.0e}" for error in by_mean)
            table.add_row(label if library == "normkit" else "", library, *figures)
    Console(width=120).print(table)
    if not np.max(ours) <= _BOUND:  # A NaN fails too.
        raise SystemExit(f"FAILED: normkit is off by {np.max(ours):.1e}, above {_BOUND:.0e}.")
