"""Drops a result that later operators save for backward, and rebuilds it there."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

from normkit.torch._kernels.recompute.region import Region


@contextlib.contextmanager
def recompute() -> Iterator[None]:
    """Saves memory in training: backward rebuilds a norm's result, so no operator keeps it.

    Rebuilding takes one pass over memory, from the input and the statistics that the norm keeps
    anyway. Gradients are the same bit for bit. Put the forward pass of a patched or compiled model
    inside `with recompute():`, and call `backward` after it. It warns if nothing could be dropped.
    """
    covered_before = Region.covered
    with Region() as region:
        yield
    if region.has_saved and Region.covered == covered_before:
        _warn_once(_NONE_SAVED if region.has_calls else _NO_CALLS)


_NO_CALLS = (
    "none of normkit's kernels ran directly inside it. Convert the model with `patch` or "
    '`torch.compile(backend="normkit")`. Inside `checkpoint` or `save_on_cpu`, enter `recompute()` '
    'again. With Inductor, give the back end `options={"recompute": True}`.'
)
_NONE_SAVED = (
    "no operator saved a result that can be rebuilt. The results were changed in place, or their "
    "own backward pass needs them, or what reads them saves nothing."
)


@functools.cache  # Python's own record of warnings is lost whenever a library changes a filter.
def _warn_once(reason: str) -> None:
    warnings.warn(f"recompute() saved no memory, because {reason}", stacklevel=4)
