"""The table of cases, in Paddle's terms."""

import cases
import numpy as np
import paddle
import pytest

from normkit.paddle import functional
from normkit.paddle._layers import spectral


def to_tensor(array, trainable=False):
    if array is None:
        return None
    stored = np.array(array, order="C")
    tensor = paddle.to_tensor(stored.view(np.uint16) if array.dtype.name == "bfloat16" else stored)
    tensor.stop_gradient = not trainable
    return tensor


def to_array(tensor):
    return None if tensor is None else tensor.astype("float64").numpy()


def function_of(case):
    renamed = {"eps": "epsilon"} if case.operator != "instance_norm" else {}
    renamed |= {"x": "input"} if "rms" in case.operator else {}
    renamed |= {"axis": "dim"} if case.operator in ("weight_norm", "spectral_norm") else {}
    operator = getattr(functional, case.operator, spectral.scale)
    constants = case.constants()
    if case.operator == "instance_norm" and constants:
        pytest.skip("Paddle's instance norm has no running statistics")

    def function(*tensors):
        keywords = case.keywords(tensors)
        keywords |= {n: to_tensor(array).astype(tensors[0].dtype) for n, array in constants.items()}
        keywords.pop("training" if case.operator == "instance_norm" else "n_power_iterations", None)
        if case.operator == "batch_norm":
            keywords = {"running_mean": None, "running_var": None} | keywords
        if "rms" in case.operator:  # as the reference has it
            keywords["eps"] = 2.0 ** (-52 if tensors[0].dtype == paddle.float64 else -23)
            renamed.pop("eps", None)
        return cases.first(operator(**{renamed.get(n, n): v for n, v in keywords.items()}))

    return function


def differentiate(function, tensors, dy, **options):
    y = function(*tensors)
    found = iter(paddle.grad(y, [t for t in tensors if t is not None], dy, **options))
    return [y, *(None if tensor is None else next(found) for tensor in tensors)]


def results(function, arrays, dy, **options):
    tensors = [to_tensor(array, trainable=True) for array in arrays]
    return [to_array(t) for t in differentiate(function, tensors, to_tensor(dy), **options)]
