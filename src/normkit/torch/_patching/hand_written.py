"""Recognizes transformers' RMS norms by the operators that they run, for each pair of dtypes."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit._ops import RMSNorm
from normkit.torch import _dispatch, _private
from normkit.torch._kernels import routes
from normkit.torch._operators import strides

RECIPES = "_normkit_recipes"
"""Where a module keeps a `Recipe`'s fields for each dtype of its input and of its weight."""

_DTYPES = torch.float32, torch.bfloat16, torch.float16


class Recipe(NamedTuple):
    eps: str  # the attribute's name
    adds_one_in: torch.dtype | None
    rounds_twice: bool
    widens: bool


class _Value(NamedTuple):
    operator: str
    dtype: torch.dtype
    arguments: tuple[Any, ...] = ()


def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        x: Any
        x, weight = arguments[0] if len(arguments) == 1 and not keywords else None, self.weight
        if routes.choose(x, (x, weight)) is routes.KERNEL:
            recipe = self.__dict__.get(RECIPES, {}).get((x.dtype, weight.dtype))
            if recipe and x.shape[-1:] == weight.shape and x.device == weight.device:
                eps, adds_one_in, rounds_twice, widens = recipe
                weight = weight if adds_one_in is None else weight.to(adds_one_in) + 1
                attributes = (
                    x.shape[-1],
                    getattr(self, eps),
                    None,
                    None,
                    False,
                    ("norm",) * rounds_twice,
                )
                dtype, order = (
                    torch.float32 if widens else x.dtype,
                    strides.as_input(None, x.shape, x.stride()),
                )
                return _dispatch.apply(
                    RMSNorm, {"x": x, "weight": weight}, attributes, dtype, False, order
                )
        return original(self, *arguments, **keywords)

    return forward


def recognize(module: nn.Module) -> bool:
    """Whether it is an RMS norm over the last axis. If so, it gets its recipes."""
    weight: Any = module._parameters.get("weight")
    has_more = module._modules or module._buffers or sum(1 for _ in module.parameters()) != 1
    if weight is None or has_more or weight.ndim != 1 or _private.DispatchMode is object:
        return False
    others = [(rank, training) for rank in (2, 3, 4) for training in (False, True)]
    found = {_recipe(module, torch.float32, torch.float32, *other) for other in others}
    if len(found) > 1 or None in found:
        return False
    recipes = {
        pair: _recipe(module, *pair, 3, False) for pair in itertools.product(_DTYPES, _DTYPES)
    }
    vars(module)[RECIPES] = {pair: tuple(recipe) for pair, recipe in recipes.items() if recipe}
    return True


class _Recorder(_private.DispatchMode):  # type: ignore[misc, valid-type]
    def __init__(self, **inputs: Tensor) -> None:
        super().__init__()
        self.values = {tensor: _Value(name, tensor.dtype) for name, tensor in inputs.items()}

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name = function.overloadpacket.__name__
        if name == "to" and result is args[0]:
            return result
        arguments = tuple(self.values[a] if isinstance(a, Tensor) else a for a in args)
        if name in ("to", "_to_copy", "type_as"):
            name, arguments = "cast", arguments[:1]
        elif kwargs:
            name = "unknown"
        self.values[result] = _Value(name, result.dtype, arguments)
        return result


def _recipe(
    module: nn.Module, dtype: torch.dtype, weight_dtype: torch.dtype, rank: int, training: bool
) -> Recipe | None:
    width: Any = module._parameters["weight"].shape  # type: ignore[union-attr]
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        x = torch.ones((2,) * (rank - 1) + tuple(width), dtype=dtype, device="cpu")
        weight = torch.ones(width, dtype=weight_dtype, device="cpu")
        twin = copy.copy(module)
        vars(twin).update(_parameters={"weight": weight}, training=training)
        try:
            with _Recorder(x=x, weight=weight) as recorder:
                result = type(module).forward(twin, x)
            y = recorder.values[result]
        except Exception:  # It is something else.
            return None
    product = y.arguments[0] if y.operator == "cast" and y.dtype == dtype else y
    if product.operator != "mul" or y.dtype not in (dtype, torch.float32):
        return None
    for gain, standard in itertools.permutations(map(_unwidened, product.arguments)):
        rounds_twice = standard.operator == "cast" and standard.dtype == dtype
        eps = _eps_of(standard.arguments[0] if rounds_twice else standard, rank)
        names = [
            name for name, value in vars(module).items() if type(value) is float and value == eps
        ]
        adds_one = gain.operator == "add" and gain.arguments[1] == 1
        is_weight = _unwidened(gain.arguments[0] if adds_one else gain).operator == "weight"
        if len(names) == 1 and is_weight and product.dtype in (y.dtype, torch.float32):
            return Recipe(
                names[0], gain.dtype if adds_one else None, rounds_twice, y.dtype != dtype
            )
    return None


def _unwidened(value: Any) -> Any:
    """Without casts to float32, which change no value."""
    if not isinstance(value, _Value):
        return _Value("number", torch.float32)
    is_widening = value.operator == "cast" and value.dtype == torch.float32
    return _unwidened(value.arguments[0]) if is_widening else value


def _eps_of(standard: _Value, rank: int) -> float | None:
    """The eps in `x * rsqrt(mean(x ** 2) + eps)`, computed in float32. None for anything else."""

    def form(value: Any) -> Any:
        if not isinstance(value, _Value):
            return value
        value = _unwidened(value)
        if value.operator == "x":
            return "x"
        return (
            [value.operator, *map(form, value.arguments)] if value.dtype == torch.float32 else None
        )

    match form(standard):
        case ["mul", "x", ["rsqrt", ["add", mean, eps]] | ["pow", ["add", mean, eps], -0.5]]:
            squares = ["pow", "x", 2], ["mul", "x", "x"]
            means = [
                ["mean", square, [axis], True] for square in squares for axis in (-1, rank - 1)
            ]
            return eps if mean in means and isinstance(eps, float) else None
    return None
