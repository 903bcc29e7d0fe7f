"""Under `paddle.amp.auto_cast`, results have the dtypes that Paddle's own operators give."""

import functools
from typing import Any

import paddle
from paddle.base import core, framework

from normkit._core.slots import CHANNELS, FLOAT_DTYPES, Arrays
from normkit.paddle._memory import dtype_name
from normkit.paddle._policy import POLICIES

_OFF, _state = core.AmpLevel.O0.value, vars(core)["_get_amp_attrs"]


def is_on() -> bool:
    return bool(_state()._amp_level.value != _OFF)


def cast(record: Any, arrays: Arrays) -> tuple[Arrays, str | None]:
    """The tensors in precisions that go together, and the result's dtype."""
    dtypes = {name: dtype_name(getattr(t, "dtype", None)) for name, t in arrays.items()}
    if dtypes.get("x") not in FLOAT_DTYPES or dtypes["x"] == "float64":
        return arrays, None
    if "residual" in dtypes and dtypes["residual"] != dtypes["x"]:
        dtypes["x"] = dtypes["residual"] = "float32"
    parameters = [name for name in arrays if record.slots[name].role == CHANNELS]
    small = dtypes[parameters[0]] if parameters else dtypes["x"]
    key = record.name, dtypes["x"], small if small in FLOAT_DTYPES else "float32"
    result = _known(*key, _settings()) if paddle.in_dynamic_mode() else _ask(*key)
    for name in parameters:
        if "16" in dtypes[name] != dtypes["x"] and not record.slots[name].state:
            dtypes[name] = "float32"
    changed = {
        name: tensor.astype(dtypes[name])
        for name, tensor in arrays.items()
        if dtypes[name] != dtype_name(getattr(tensor, "dtype", None))
    }
    return {**arrays, **changed}, result


def _settings() -> Any:
    state, lists = _state(), framework._dygraph_tracer()._get_amp_op_list()
    modes = state._amp_level, state._amp_dtype, state._use_promote, paddle.device.get_device()
    return *modes, *map(frozenset, lists)


def _ask(name: str, dtype: Any, small: Any) -> str:
    """Paddle's rules depend on the level, the user's lists and the device, so try a tiny call."""
    x, parameter = paddle.ones([2, 1, 2, 1], dtype), paddle.ones([1], small)
    try:
        return dtype_name(POLICIES[name].own(x, parameter).dtype)
    except (RuntimeError, ValueError, TypeError):  # It has no kernel for these dtypes.
        return str(dtype)


@functools.lru_cache(256)
def _known(name: str, dtype: str, small: str, settings: Any) -> str:
    return _ask(name, dtype, small)
