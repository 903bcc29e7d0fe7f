"""The chain's arguments, and the launches that add up partial gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

from triton import cdiv

from normkit._core.problem import Problem, Stage
from normkit._gpu.chains import Links
from normkit._gpu.kernels.totals import add_up
from normkit._gpu.launch import Launch, Names

# Channels for one program: few, so that many programs share the work, but whole sectors.
_BAND = 16


def chain_settings(
    problem: Problem, stage: Stage, affine: int, summed: Sequence[str]
) -> Mapping[str, Any]:
    chain, arrays = problem.chain_in(stage), problem.arrays(stage)
    wanted = [*chain.inputs, *(f"d{name}" for name in problem.tape.computed)]
    names = [name for name in wanted if name in arrays] or ["x"]  # Triton takes no empty tuple.
    roles = tuple((name, arrays[name].role) for name in names)
    return {
        "CHAIN": Links(chain, affine, roles, tuple(problem.numbers), tuple(summed)),
        "arrays": Names(names),
        "number": next(iter(problem.numbers.values()), 0.0),
    }


def adding_up(
    table: str,
    planes: Sequence[str],
    names: Sequence[str],
    channels: int,
    rows: int,
    samples: int = 1,
) -> list[Launch]:
    """For `names`, which are adjacent among the table's planes of `samples` times `rows` rows."""
    if not names:
        return []
    settings = {
        "tables": Names([table]),
        "gradients": Names(f"d{name}" for name in names),
        "first_plane": planes.index(names[0]),
        "plane": samples * rows * channels,
        "channels": channels,
        "partial_rows": rows,
        "BAND": _BAND,
    }
    return [Launch(add_up, samples * cdiv(channels, _BAND), 4, settings)]
