"""Schedules for rows: layer norm, RMS norm, `normalize`, and group norm without positions."""

from triton import cdiv, next_power_of_2

from normkit._core.problem import Problem, Rows, Stage
from normkit._core.slots import CELLS, CHANNELS, ELEMENTS
from normkit._gpu.kernels import rows
from normkit._gpu.launch import Launch, Schedule
from normkit._gpu.schedules import tiling, totals

# Backward holds five tiles in registers, so its bands are narrower than forward's.
_BACKWARD_ON_CHIP = 4096
# Planar tiles span this many positions, for whole cache lines.
_SHORTEST_RUN = 32
# Programs of a backward pass: enough to fill a card, and few enough to keep their partials small.
_PROGRAMS, _MOST_STEPS = 512, 64


def schedule(problem: Problem, reduction: Rows, stage: Stage) -> Schedule:
    batch, outer, channels, inner = problem.fold
    planar, groups, arrays = inner > 1, reduction.groups, problem.arrays(stage)
    samples = batch if planar or any(a.role == CELLS for a in problem.inputs.values()) else 1
    positions, size = batch * outer * inner // samples, channels // groups
    per_channel, per_cell = problem.with_role(CHANNELS), problem.with_role(CELLS)
    summed = [] if stage.is_forward else per_channel + per_cell
    # Each further array of elements, and each further sum, takes registers.
    held = len(summed[2:]) + len(problem.with_role(ELEMENTS))
    on_chip = (tiling.ON_CHIP if stage.is_forward else _BACKWARD_ON_CHIP) // (2 if held else 1)
    shortest = _SHORTEST_RUN if planar else 1
    band = min(next_power_of_2(size), tiling.capacity(problem, on_chip) // shortest)
    length = max(tiling.capacity(problem, tiling.STREAMED) // band, shortest)
    if (fitted := next_power_of_2(positions)) < length:
        length = tiling.preferred(problem, [length, fitted], lambda n: samples * n * channels)
    tile = tiling.aligned_tiling(problem, band, length, positions if planar else size, planar)
    bands, tiles = cdiv(size, band), cdiv(positions, length)
    settings = {
        "groups": groups,
        "group_size": size,
        "positions": positions,
        "bands": bands,
        "tiles": tiles,
        "eps": reduction.eps,
        "T": tile,
        "MANY": bands > 1,
        "CENTERED": reduction.centered,
        "CLAMPED": reduction.clamped,
        **totals.chain_settings(problem, stage, 0, summed),
    }
    if stage.is_forward:
        return Schedule(
            [Launch(rows.forward, samples * groups * tiles, tile.warps, settings)], arrays, {}
        )

    def backward(spread: int, **absent: None) -> Launch:
        steps = min(cdiv(samples * groups * spread * tiles, _PROGRAMS), _MOST_STEPS, tiles)
        pieces = cdiv(tiles, steps)
        walk = {
            "spread": spread,
            "pieces": pieces,
            "steps": steps,
            "plane": samples * pieces * channels,
        }
        programs = samples * pieces * groups * spread
        return Launch(rows.backward, programs, tile.warps, {**settings, **walk, **absent})

    if not summed:
        return Schedule([backward(1)], arrays, {})
    if bands == 1 or stage is Stage.PARAMETERS:
        launches = [backward(bands)]
    else:
        launches = [backward(1, totals=None), backward(bands, dx=None, dtotal=None)]
    pieces = launches[-1].settings["pieces"]
    launches += totals.adding_up("totals", summed, per_channel, channels, samples * pieces)
    launches += totals.adding_up("totals", summed, per_cell, channels, pieces, samples)
    table = problem.compute_dtype, len(summed) * samples * pieces * channels
    return Schedule(launches, arrays, {"totals": table})
