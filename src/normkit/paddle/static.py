"""Weight norm for static graphs, in place of the class of `paddle.static`, which fails in 3.3."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn
from paddle.base.layer_helper_base import LayerHelperBase
from paddle.nn.initializer import Initializer
from paddle.regularizer import WeightDecayRegularizer

from normkit._docstrings import documented
from normkit._ops import checks
from normkit._ops.weight_norm import WeightNorm
from normkit.paddle._operators import fallback
from normkit.paddle._operators.arguments import argument_errors
from normkit.paddle._operators.dtypes import dtype_name
from normkit.paddle._patching import computed_weights

__all__ = ["WeightNormParamAttr"]

# Paddle calls this method for every WeightNormParamAttr, and has no public hook.
_HOOK = "_create_weight_normalize"
_native_hook = getattr(LayerHelperBase, _HOOK, None)
_native_setattr, _native_add_parameter = nn.Layer.__setattr__, nn.Layer.add_parameter


class _ComputedWeight(NamedTuple):
    weight: Tensor  # Holding the weight keeps its id from being reused.
    v: Tensor
    g: Tensor
    axis: int | None


_computed: dict[int, _ComputedWeight] = {}
"""Computed weights are listed by their ids, since a graph's values take no attributes."""


@documented(
    "weight_norm",
    returns="A layer that is built with the attribute gets the computed weight.",
    initializer="What sets the initial `v`.",
    learning_rate="The factor of the learning rate for both parameters.",
    regularizer="The weight decay of both parameters, if any.",
    trainable="Whether both parameters are trained.",
    do_model_average="Whether model averaging covers them.",
    need_clip="Whether gradient clipping covers them.",
)
class WeightNormParamAttr(paddle.static.WeightNormParamAttr):
    """An attribute for static graphs that trains a weight as `<name>_g` and `<name>_v`.

    Here `dim=-1` is the last axis. The startup program sets `g`, of shape `[1, ..., size, ..., 1]`,
    to the norm of the initial `v`. A layer that keeps the weight as `weight` has the two as its
    `weight_g` and `weight_v`.

    >>> paddle.enable_static()
    >>> with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
    ...     layer = paddle.nn.Linear(4, 3, weight_attr=WeightNormParamAttr(dim=1))
    >>> paddle.disable_static()
    """

    def __init__(
        self,
        dim: int | None = None,
        name: str | None = None,
        initializer: Initializer | None = None,
        learning_rate: float = 1.0,
        regularizer: WeightDecayRegularizer | None = None,
        trainable: bool = True,
        do_model_average: bool = False,
        need_clip: bool = True,
    ) -> None:
        if _native_hook is None:
            raise RuntimeError(
                f"WeightNormParamAttr needs LayerHelperBase.{_HOOK}, "
                f"which Paddle {paddle.__version__} does not have"
            )
        _install_hook()
        with argument_errors("WeightNormParamAttr"):
            dim = None if dim is None else checks.integer("dim", dim)
        super().__init__(
            dim,
            name,
            initializer,
            learning_rate,
            regularizer,
            trainable,
            do_model_average,
            need_clip,
        )

    def __setstate__(self, state: dict[str, object]) -> None:
        """Installs the hook too, since unpickling skips `__init__`."""
        _install_hook()
        vars(self).update(state)


def _install_hook() -> None:
    """Wraps Paddle's methods. Attributes call this, so that importing normkit changes nothing."""
    if _native_hook is not None:
        setattr(LayerHelperBase, _HOOK, _create_weight)
        nn.Layer.__setattr__ = _set_attribute  # type: ignore[method-assign,assignment]
        nn.Layer.add_parameter = _add_parameter  # type: ignore[method-assign,assignment]


def _set_attribute(self: nn.Layer, name: str, value: object) -> None:
    """Replaces `Layer.__setattr__`, to list a computed weight's `v` and `g` as parameters."""
    computed = _computed.get(id(value))
    if computed is None:
        _native_setattr(self, name, value)
        return
    _native_setattr(self, f"{name}_v", computed.v)
    _native_setattr(self, f"{name}_g", computed.g)
    self._parameters.pop(name, None)
    vars(self)[name] = value
    computed_weights.start_computing(self, name, computed.axis)


def _add_parameter(self: nn.Layer, name: str, parameter: Tensor) -> Tensor:
    """Replaces `Layer.add_parameter`, which would list a computed weight that nothing can train."""
    # A container finds its items among its parameters, so the weight must stay there.
    is_container = isinstance(self, nn.ParameterList | nn.ParameterDict)
    if id(parameter) not in _computed or is_container:
        return _native_add_parameter(self, name, parameter)
    setattr(self, name, parameter)
    return parameter


def _create_weight(
    helper: LayerHelperBase, attr: paddle.ParamAttr, shape: Sequence[int], dtype: Any
) -> Tensor:
    if not isinstance(attr, WeightNormParamAttr):
        return _native_hook(helper, attr, shape, dtype)  # type: ignore[misc]
    if not paddle.framework.in_pir_mode():
        raise RuntimeError(
            "WeightNormParamAttr needs a static graph: call paddle.enable_static() first, "
            "or use normkit.paddle.utils.weight_norm"
        )
    with argument_errors("WeightNormParamAttr"):
        op = WeightNorm(None if attr.dim is None else checks.axis("dim", attr.dim, len(shape)))
    dtype = paddle.pir.core.vartype_to_datatype.get(dtype, dtype)
    options = attr._to_kwargs(with_initializer=True)
    name = options.pop("name")
    initializer = options.pop("initializer")
    initial: list[Tensor] = []  # This receives the startup program's v.

    def initialize_v(*args: object) -> Tensor:
        initial.append(initializer(*args))
        return initial[0]

    def initialize_g(*_: object) -> Tensor:
        return fallback.initial_gain(op, initial[0])

    create = paddle.pir.core.create_parameter
    v = create(dtype, shape, f"{name}_v", initializer=initialize_v, **options)
    g = create(dtype, list(op.gain_shape(shape)), f"{name}_g", initializer=initialize_g, **options)
    weight = fallback.results(op, {"x": v, "gain": g}, dtype_name(v.dtype))["y"]
    _computed[id(weight)] = _ComputedWeight(weight, v, g, op.axis)
    return weight
