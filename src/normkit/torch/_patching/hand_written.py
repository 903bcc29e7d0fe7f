"""Recognizes transformers' RMS norms by the operators that they run, for each pair of dtypes."""

import copy
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit._core.dispatch import dispatcher
from normkit._ops import RMSNorm
from normkit._ops.operator import Attributes
from normkit.torch import _dispatch, _private
from normkit.torch._kernels import routes
from normkit.torch._operators import strides
from normkit.torch._operators.aliases import Tensors
from normkit.torch._patching.norms import Function

RECIPES = "_normkit_recipes"
"""Under this name a module keeps a `Recipe`'s fields for each dtype of its input and weight."""

_DTYPES = torch.float32, torch.bfloat16, torch.float16


class Recipe(NamedTuple):
    """A module's arithmetic for a pair of dtypes. Modules and pickles hold it as a plain tuple."""

    eps_name: str
    """The module keeps its eps in the attribute of this name."""
    adds_one_in: torch.dtype | None
    """The gain is `1 + weight` in this dtype, or the weight itself for None."""
    rounds_x_hat: bool
    """This says whether `x_hat` is rounded to the input's dtype before the gain."""
    returns_float32: bool


class _Value(NamedTuple):
    """A recorded tensor: the operator that made it, from other values and from numbers."""

    operator: str
    dtype: torch.dtype
    arguments: tuple[Any, ...] = ()


def wrap(original: Function) -> Function:
    """Returns a `forward` that takes a kernel where it can, and otherwise calls the original."""

    @functools.wraps(original)
    def forward(self: nn.Module, *arguments: object, **keywords: object) -> object:
        if len(arguments) == 1 and not keywords and isinstance(arguments[0], Tensor):
            y = _by_kernel(self, arguments[0])
            if y is not None:
                return y
        return original(self, *arguments, **keywords)

    return forward


def _by_kernel(module: nn.Module, x: Tensor) -> Tensor | None:
    """Returns the module's result, or None if this call has no recipe or cannot take a kernel."""
    weight: Any = module.weight
    recipe = vars(module).get(RECIPES, {}).get((x.dtype, getattr(weight, "dtype", None)))
    if recipe is None or type(weight) not in routes.PLAIN:
        return None
    eps_name, adds_one_in, _, _ = recipe
    if adds_one_in is not None and routes.is_traced():
        return None  # The trace would hold the gain twice.
    gain = weight if adds_one_in is None else weight.to(adds_one_in) + 1
    return _run(recipe, {"x": x, "weight": gain}, {"eps": getattr(module, eps_name)})


def _bind(fields: tuple[Any, ...], arrays: Tensors, attributes: Attributes) -> object:
    x, weight = arrays["x"], arrays["weight"]
    if routes.choose(x, (x, weight)) is not routes.KERNEL:
        return None
    if x.shape[-1:] != weight.shape or x.device != weight.device:
        return None
    recipe = Recipe(*fields)
    rounds_after = ("norm",) if recipe.rounds_x_hat else ()
    own = {"normalized_shape": x.shape[-1], "rounds_after": rounds_after}
    dtype = torch.float32 if recipe.returns_float32 else x.dtype
    order = strides.as_input(None, x.shape, x.stride())
    return _dispatch.bind(RMSNorm, arrays, {**attributes, **own}, dtype, False, order)


_run = dispatcher(_dispatch.describe, _bind)


def recognize(module: nn.Module) -> bool:
    """Returns whether the module is an RMS norm over the last axis. If so, it gets its recipes."""
    parameters = dict(module.named_parameters())
    others = [*module.children(), *module.buffers()]
    if list(parameters) != ["weight"] or others or parameters["weight"].ndim != 1:
        return False
    if _private.DispatchMode is object:
        return False
    # It must compute the same at any rank, in training and in evaluation.
    settings = itertools.product((2, 3, 4), (False, True))
    found = {_recipe(module, torch.float32, torch.float32, *each) for each in settings}
    if len(found) > 1 or None in found:
        return False
    recipes = {
        pair: _recipe(module, *pair, 3, False) for pair in itertools.product(_DTYPES, _DTYPES)
    }
    vars(module)[RECIPES] = {pair: tuple(recipe) for pair, recipe in recipes.items() if recipe}
    return True


class _Recorder(_private.DispatchMode):  # type: ignore[misc, valid-type]
    """A dispatch mode that notes, for each tensor, the operator and the values that made it."""

    def __init__(self, **inputs: Tensor) -> None:
        super().__init__()
        self.values = {tensor: _Value(name, tensor.dtype) for name, tensor in inputs.items()}

    def __torch_dispatch__(
        self,
        function: Any,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = function(*args, **(kwargs or {}))
        name = function.overloadpacket.__name__
        if name == "to" and result is args[0]:
            return result
        arguments = tuple(self.values[a] if isinstance(a, Tensor) else a for a in args)
        if name in _private.CASTING_OPERATORS:
            name, arguments = "cast", arguments[:1]
        elif kwargs:
            name = "unknown"
        self.values[result] = _Value(name, result.dtype, arguments)
        return result


def _recipe(
    module: nn.Module, dtype: torch.dtype, weight_dtype: torch.dtype, rank: int, training: bool
) -> Recipe | None:
    """Runs a copy of the module on ones, and returns its recipe if it computes an RMS norm."""
    width = module.get_parameter("weight").shape
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        x = torch.ones((2,) * (rank - 1) + tuple(width), dtype=dtype, device="cpu")
        weight = torch.ones(width, dtype=weight_dtype, device="cpu")
        twin = copy.copy(module)
        vars(twin).update(weight=weight, training=training)  # They hide the module's own.
        try:
            with _Recorder(x=x, weight=weight) as recorder:
                result = type(module).forward(twin, x)
            y = recorder.values[result]
        except Exception:  # The module is no norm of one input.
            return None
    product = y.arguments[0] if y.operator == "cast" and y.dtype == dtype else y
    if product.operator != "mul" or y.dtype not in (dtype, torch.float32):
        return None
    for gain, x_hat in itertools.permutations(map(_unwidened, product.arguments)):
        rounds_x_hat = x_hat.operator == "cast" and x_hat.dtype == dtype
        eps = _eps_of(x_hat.arguments[0] if rounds_x_hat else x_hat, rank)
        names = [
            name for name, value in vars(module).items() if type(value) is float and value == eps
        ]
        adds_one = gain.operator == "add" and gain.arguments[1] == 1
        is_weight = _unwidened(gain.arguments[0] if adds_one else gain).operator == "weight"
        if len(names) == 1 and is_weight and product.dtype in (y.dtype, torch.float32):
            return Recipe(
                eps_name=names[0],
                adds_one_in=gain.dtype if adds_one else None,
                rounds_x_hat=rounds_x_hat,
                returns_float32=y.dtype != dtype,
            )
    return None


def _unwidened(value: object) -> _Value:
    """Returns the value before any casts to float32, which change nothing."""
    if not isinstance(value, _Value):
        return _Value("number", torch.float32)
    is_widening = value.operator == "cast" and value.dtype == torch.float32
    return _unwidened(value.arguments[0]) if is_widening else value


def _eps_of(x_hat: _Value, rank: int) -> float | None:
    """Returns eps if the value is `x * rsqrt(mean(x ** 2) + eps)` in float32, or else None."""

    def form(value: object) -> object:
        """Returns the value as nested lists of an operator and its arguments."""
        if not isinstance(value, _Value):
            return value
        value = _unwidened(value)
        if value.operator == "x":
            return "x"
        return (
            [value.operator, *map(form, value.arguments)] if value.dtype == torch.float32 else None
        )

    match form(x_hat):
        case ["mul", "x", ["rsqrt", ["add", mean, eps]] | ["pow", ["add", mean, eps], -0.5]]:
            squares = ["pow", "x", 2], ["mul", "x", "x"]
            means = [
                ["mean", square, [axis], True] for square in squares for axis in (-1, rank - 1)
            ]
            return eps if mean in means and isinstance(eps, float) else None
    return None
