"""The table of cases, in Paddle's terms."""

import numpy as np
import paddle

from normkit.paddle import functional


def to_tensor(array, trainable=False):
    if array is None:
        return None
    stored = np.array(array, order="C")
    tensor = paddle.to_tensor(stored.view(np.uint16) if array.dtype.name == "bfloat16" else stored)
    tensor.stop_gradient = not trainable
    return tensor


def to_array(tensor):
    return None if tensor is None else tensor.astype("float64").numpy()


def function_of(case, data_format="NCHW"):
    operator, keywords = getattr(functional, case.operator), case.attributes
    if case.operator == "group_norm":
        return lambda x, w, b: operator(x, weight=w, bias=b, data_format=data_format, **keywords)
    if case.operator == "local_response_norm":
        return lambda x: operator(x, data_format=data_format, **keywords)
    if case.operator == "weight_norm":
        return lambda v, g: operator(v, g, keywords["axis"])
    return lambda x: operator(x, **keywords)


def differentiate(function, tensors, dy, **options):
    y = function(*tensors)
    found = iter(paddle.grad(y, [t for t in tensors if t is not None], dy, **options))
    return [y, *(None if tensor is None else next(found) for tensor in tensors)]


def results(function, arrays, dy, **options):
    tensors = [to_tensor(array, trainable=True) for array in arrays]
    return [to_array(t) for t in differentiate(function, tensors, to_tensor(dy), **options)]
