"""The norms that the back end knows: PyTorch's functions, and formulas that are written out."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from normkit import _ops
from normkit._ops.operator import Operator
from normkit._ops.weight_norm import axis_for_dim
from normkit.torch._graph.matching import Pattern, call, capture
from normkit.torch._graph.operations import settled
from normkit.torch._graph.values import is_float, is_number
from normkit.torch.functional import _RENORM_EPS


class Function(NamedTuple):
    operator: type[Operator]
    attributes: Callable[[Mapping[str, Any]], dict[str, Any]]  # This reads the canonical arguments.


def _running(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: given.get(name) for name in ("training", "momentum", "eps")}


def _rows(given: Mapping[str, Any]) -> dict[str, Any]:
    return {"eps": given.get("eps"), "channel_axis": None}


FUNCTIONS = {
    "group_norm": Function(_ops.GroupNorm, lambda a: {"groups": a["num_groups"], "eps": a["eps"]}),
    "batch_norm": Function(_ops.BatchNorm, _running),
    "instance_norm": Function(_ops.InstanceNorm, _running),
    "layer_norm": Function(_ops.LayerNorm, _rows),
    "rms_norm": Function(_ops.RMSNorm, _rows),
    "normalize": Function(
        _ops.Normalize,
        lambda a: {"p": settled(a.get("p")), "axis": settled(a.get("dim")), "eps": a["eps"]},
    ),
    "local_response_norm": Function(
        _ops.LocalResponseNorm, lambda a: {name: a[name] for name in ("size", "alpha", "beta", "k")}
    ),
    "renorm": Function(
        _ops.Renorm,
        lambda a: {
            "p": settled(a["p"]),
            "axis": settled(a["dim"]),
            "max_norm": a["maxnorm"],
            "eps": _RENORM_EPS,
        },
    ),
    "weight_norm": Function(_ops.WeightNorm, lambda a: {"axis": axis_for_dim(settled(a["dim"]))}),
}

_X, _EPS = capture("x", is_float), capture("eps", is_number)
_COUNT = capture("count", is_number)  # It must be the number of values that are reduced.


def _reduced(name: str, terms: Pattern) -> Pattern:
    axes, keepdim = capture("axes", bool), capture("keepdim", lambda flag: flag is True)
    return call(name, input=terms, dim=axes, keepdim=keepdim)


def _mean(terms: Pattern) -> Pattern:
    return _reduced("mean", terms) | _reduced("sum", terms) / _COUNT


def _square(base: Pattern) -> Pattern:
    return call("square", input=base) | call("mul", input=base, other=base)


def _at_least_eps(small: Pattern) -> Pattern:
    return call("clamp", input=small, min=_EPS)


def _over(numerator: Pattern, divisor: Pattern) -> Pattern:
    divisor = divisor | call("expand", input=divisor)
    return numerator / divisor | numerator * call("reciprocal", input=divisor)


def _over_root(numerator: Pattern, square: Pattern) -> Pattern:
    return numerator * call("rsqrt", input=square) | _over(numerator, call("sqrt", input=square))


_DEVIATION = _X - _mean(_X)
_VARIANCE = _mean(_square(_DEVIATION)) | _reduced("var", _X)
_MEAN_SQUARE, _SUM_OF_SQUARES = _mean(_square(_X)), _reduced("sum", _square(_X))
_LENGTH = _reduced("norm", _X) | call("sqrt", input=_SUM_OF_SQUARES)


class Formula(NamedTuple):
    """The pattern is `factor` times the operator. `eps` and `factor` get the reduced count."""

    operator: type[Operator]
    pattern: Pattern
    eps: Callable[[float, int], float] | None = None  # This converts the pattern's eps.
    factor: Callable[[int], float] | None = None


FORMULAS = [
    Formula(_ops.LayerNorm, _over_root(_DEVIATION, _VARIANCE + _EPS | _VARIANCE)),
    Formula(_ops.RMSNorm, _over_root(_X, _MEAN_SQUARE + _EPS | _MEAN_SQUARE)),
    Formula(
        _ops.Normalize,
        _over(_X, _at_least_eps(_LENGTH) | _LENGTH) | _over_root(_X, _SUM_OF_SQUARES),
    ),
    Formula(
        _ops.Normalize,
        _over_root(_X, _at_least_eps(_SUM_OF_SQUARES)),
        eps=lambda eps, count: math.sqrt(max(eps, 0)),
    ),
    Formula(
        _ops.RMSNorm,
        _over_root(_X, _SUM_OF_SQUARES + _EPS),
        eps=lambda eps, count: eps / count,
        factor=lambda count: count**-0.5,
    ),
]
