"""Weight norm for static graphs."""

from typing import Any, Self

import paddle
from paddle.base.layer_helper_base import LayerHelperBase

from normkit._ops import checks
from normkit._ops.weight_norm import WeightNorm
from normkit.paddle import _conventions, _fallback
from normkit.paddle._memory import Tensor, dtype_name

__all__ = ["WeightNormParamAttr"]

# Paddle calls this for every WeightNormParamAttr, and has no public hook.
_HOOK = "_create_weight_normalize"
_stock_hook = getattr(LayerHelperBase, _HOOK, None)


class WeightNormParamAttr(paddle.static.WeightNormParamAttr):
    """Makes a layer's weight `g * v / norm(v)`, and trains `<name>_g` and `<name>_v`.

    `dim` is the one dimension that the norm leaves out: -1 is the last, and None leaves out none.
    The startup program sets `g`, of shape `[1, ..., size, ..., 1]`, to the norm of the initial `v`.
    """

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        if _stock_hook is not None:  # Only now, so that importing normkit changes nothing.
            setattr(LayerHelperBase, _HOOK, _create_weight)
        return super().__new__(cls)

    def __init__(
        self,
        dim: int | None = None,
        name: str | None = None,
        initializer: Any = None,
        learning_rate: float = 1.0,
        regularizer: Any = None,
        trainable: bool = True,
        do_model_average: bool = False,
        need_clip: bool = True,
    ) -> None:
        if _stock_hook is None:
            raise RuntimeError(
                f"WeightNormParamAttr needs LayerHelperBase.{_HOOK}, "
                f"which Paddle {paddle.__version__} does not have"
            )
        with _conventions.refusals("WeightNormParamAttr"):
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


def _create_weight(helper: Any, attr: Any, shape: Any, dtype: Any) -> Tensor:
    if not isinstance(attr, WeightNormParamAttr):
        return _stock_hook(helper, attr, shape, dtype)  # type: ignore[misc]
    if not paddle.framework.in_pir_mode():
        raise RuntimeError(
            "WeightNormParamAttr needs a static graph: call paddle.enable_static() first, "
            "or use normkit.paddle.utils.weight_norm"
        )
    with _conventions.refusals("WeightNormParamAttr"):
        op = WeightNorm(None if attr.dim is None else checks.axis("dim", attr.dim, len(shape)))
    dtype = paddle.pir.core.vartype_to_datatype.get(dtype, dtype)
    options = attr._to_kwargs(with_initializer=True)
    name, initializer = options.pop("name"), options.pop("initializer")
    initial = []  # v in the startup program

    def initialize_v(*args: Any) -> Tensor:
        initial.append(initializer(*args))
        return initial[0]

    def initialize_g(*_: Any) -> Tensor:
        return _fallback.initial_gain(op, initial[0])

    create = paddle.pir.core.create_parameter
    v = create(dtype, shape, f"{name}_v", initializer=initialize_v, **options)
    g = create(dtype, list(op.gain_shape(shape)), f"{name}_g", initializer=initialize_g, **options)
    return _fallback.native(op, {"x": v, "gain": g}, dtype_name(v.dtype))["y"]
