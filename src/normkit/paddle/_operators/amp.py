"""Under `paddle.amp.auto_cast`, results have the dtypes that Paddle's own operators give."""

import functools
from collections.abc import Hashable

import paddle
from paddle import Tensor
from paddle.base import core, framework

from normkit._core.slots import CHANNELS, FLOAT_DTYPES
from normkit._ops.operator import Operator
from normkit.paddle._operators.dtypes import DTYPES, dtype_name
from normkit.paddle._operators.policy import POLICIES

_OFF = core.AmpLevel.O0.value
_HALF_DTYPES = "float16", "bfloat16"
_state = vars(core)["_get_amp_attrs"]


def is_on() -> bool:
    return bool(_state()._amp_level.value != _OFF)


def cast(record: type[Operator], arrays: dict[str, Tensor]) -> tuple[dict[str, Tensor], str | None]:
    """Returns the tensors in precisions that go together, and the result's dtype."""
    # Nothing has been checked yet, so an argument may be no tensor.
    given = {name: dtype_name(getattr(t, "dtype", None)) for name, t in arrays.items()}
    if given.get("x") not in FLOAT_DTYPES or given["x"] == "float64":
        return arrays, None
    dtypes = dict(given)
    if "residual" in dtypes and dtypes["residual"] != dtypes["x"]:
        dtypes["x"] = dtypes["residual"] = "float32"

    parameters = [name for name in arrays if record.slot_for(name).role == CHANNELS]
    parameter_dtype = dtypes[parameters[0]] if parameters else dtypes["x"]
    if parameter_dtype not in FLOAT_DTYPES:
        parameter_dtype = "float32"
    if paddle.in_dynamic_mode():
        result_dtype = _cached_native_dtype(record.name, dtypes["x"], parameter_dtype, _settings())
    else:
        result_dtype = _native_dtype(record.name, dtypes["x"], parameter_dtype)

    for name in parameters:
        is_another_half = dtypes[name] in _HALF_DTYPES and dtypes[name] != dtypes["x"]
        if is_another_half and not record.slot_for(name).state:
            dtypes[name] = "float32"
    changed = {
        name: tensor.astype(DTYPES[dtypes[name]])
        for name, tensor in arrays.items()
        if dtypes[name] != given[name]
    }
    return arrays | changed, result_dtype


def _settings() -> Hashable:
    """Returns all that Paddle's choice of a dtype depends on, beside the call itself."""
    state = _state()
    operator_lists = framework._dygraph_tracer()._get_amp_op_list()
    modes = state._amp_level, state._amp_dtype, state._use_promote, paddle.device.get_device()
    return *modes, *map(frozenset, operator_lists)


def _native_dtype(operator: str, x_dtype: str, parameter_dtype: str) -> str:
    """Returns the dtype of a tiny call of Paddle's operator.

    No table could tell it, since the rules depend on the level, the user's lists and the device.
    """
    x = paddle.ones([2, 1, 2, 1], DTYPES[x_dtype])
    parameter = paddle.ones([1], DTYPES[parameter_dtype])
    try:
        return dtype_name(POLICIES[operator].probe(x, parameter).dtype)
    except (RuntimeError, ValueError, TypeError):  # Paddle has no kernel for these dtypes.
        return x_dtype


@functools.lru_cache(256)
def _cached_native_dtype(
    operator: str, x_dtype: str, parameter_dtype: str, settings: Hashable
) -> str:
    """`settings` is only a part of the cache's key."""
    return _native_dtype(operator, x_dtype, parameter_dtype)
