"""Follows the autograd graph from a saved tensor back to the call whose result it holds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normkit.torch import _private
from normkit.torch._kernels.recompute.recipes import Recipe
from normkit.torch._operators.arguments import DTYPES

# How to undo a view of a whole tensor, from what its autograd node has saved.
_UNDO: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "PermuteBackward0": lambda node, t: t.movedim(
        tuple(range(t.ndim)), tuple(map(_signed, node._saved_dims))
    ),
    "TransposeBackward0": lambda node, t: t.transpose(
        _signed(node._saved_dim0), _signed(node._saved_dim1)
    ),
    "ViewBackward0": lambda node, t: t.view(node._saved_self_sym_sizes),
}


def _signed(axis: int) -> int:
    """A node shows a negative axis as a 64-bit number without a sign."""
    return axis - 2**64 if axis >= 2**63 else axis


def recipe_for(tensor: Tensor) -> Recipe | None:
    """If the tensor is an unchanged result, a cast of that, or a view of either."""
    if type(tensor) is not Tensor or not tensor.requires_grad or tensor.is_neg():
        return None
    base = _private.base(tensor)
    if base is None or base.grad_fn is None or base.dtype != tensor.dtype:
        return None
    if recipe := _recipe_on(base.grad_fn, base.output_nr):
        # Assigning to `.data` changes these, and not the version.
        is_same = tensor.untyped_storage() is recipe.storage()
        dtype = DTYPES[recipe.call.problem.results["y"].dtype]
        return recipe if is_same and tensor.dtype == dtype else None
    is_cast = base.grad_fn.name() == "ToCopyBackward0" and base.layout == torch.strided
    return _recipe_of_cast(base) if is_cast and _private.version(base) == 0 else None


def _recipe_on(node: Any, output: int) -> Recipe | None:
    reference = getattr(node, "normkit_recipe", None)
    recipe: Recipe | None = reference() if reference and output == 0 else None
    return None if recipe is None or recipe.watch.has_changed else recipe


def _recipe_of_cast(cast: Tensor) -> Recipe | None:
    """It holds the result's values in the result's order, if its strides lead back to those."""
    model = torch.empty_strided(cast.shape, cast.stride(), device="meta")
    node, output = cast.grad_fn.next_functions[0]  # type: ignore[union-attr]
    try:
        while node is not None and node.name() in _UNDO:
            model, (node, output) = _UNDO[node.name()](node, model), node.next_functions[0]
    except (RuntimeError, AttributeError):
        return None
    recipe = _recipe_on(node, output)
    if recipe is None or recipe.device != cast.device:
        return None
    y = recipe.call.problem.as_returned("y")
    return recipe if (y.shape, y.strides) == (model.shape, model.stride()) else None
