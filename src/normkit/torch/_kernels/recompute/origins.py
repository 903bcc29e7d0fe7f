"""Follows the autograd graph from a saved tensor back to the call whose result it holds."""

from typing import Any

import torch
from torch import Tensor

from normkit.torch import _private
from normkit.torch._kernels.recompute.recipes import Recipe
from normkit.torch._operators.arguments import DTYPES


def recipe_for(tensor: Tensor) -> Recipe | None:
    """Returns the recipe of a tensor that is an unchanged result, its cast, or a view of either."""
    if type(tensor) is not Tensor or not tensor.requires_grad or tensor.is_neg():
        return None
    base = _private.base(tensor)
    if base is None or base.grad_fn is None or base.dtype != tensor.dtype:
        return None
    if recipe := _recipe_on(base.grad_fn, base.output_nr):
        # Assigning to `.data` changes the storage and the dtype, and not the version.
        is_same = tensor.untyped_storage() is recipe.storage()
        dtype = DTYPES[recipe.call.problem.results["y"].dtype]
        return recipe if is_same and tensor.dtype == dtype else None
    is_cast = _private.is_cast(base.grad_fn) and base.layout == torch.strided
    return _recipe_of_cast(base) if is_cast and _private.version(base) == 0 else None


def _recipe_on(node: Any, output: int) -> Recipe | None:
    """Returns the recipe that a call left on this autograd node, if its result is unchanged."""
    reference = getattr(node, "normkit_recipe", None)
    recipe: Recipe | None = reference() if reference and output == 0 else None
    return None if recipe is None or recipe.watch.has_changed else recipe


def _recipe_of_cast(cast: Tensor) -> Recipe | None:
    """Returns the recipe of the result that was cast, perhaps through views.

    The cast must hold the result's values in the result's order. It does if undoing the views on
    its strides gives the result's strides.
    """
    source = torch.empty_strided(cast.shape, cast.stride(), device="meta")
    node: Any = cast.grad_fn
    node, output = node.next_functions[0]
    while (before := _private.undo_view(node, source)) is not None:
        source, (node, output) = before, node.next_functions[0]
    recipe = _recipe_on(node, output)
    if recipe is None or recipe.device != cast.device:
        return None
    y = recipe.call.problem.as_returned("y")
    return recipe if (y.shape, y.strides) == (source.shape, source.stride()) else None
