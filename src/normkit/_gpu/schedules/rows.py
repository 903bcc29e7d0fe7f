"""Schedules layer norm, RMS norm, `normalize`, and group norm without positions."""

from triton import cdiv, next_power_of_2

from normkit._core.problem import Problem, Rows, Stage
from normkit._core.slots import CHANNELS, ELEMENTS, SAMPLE_CHANNELS
from normkit._gpu.formulas import TileFormulas
from normkit._gpu.kernels import rows
from normkit._gpu.launch import Launch, Schedule, Table
from normkit._gpu.schedules import tiling
from normkit._gpu.schedules.outputs import Outputs

# Backward holds five tiles in registers, so its bands are narrower than forward's.
_BACKWARD_ON_CHIP = 4096
# Planar tiles span this many positions, for whole cache lines.
_SHORTEST_RUN = 32
# A backward pass has enough programs to fill a card, and few enough to keep their partials small.
_PROGRAMS, _MOST_STEPS = 512, 64

_SUMMED = CHANNELS, SAMPLE_CHANNELS


def schedule(problem: Problem, reduction: Rows, stage: Stage) -> Schedule:
    batch, outer, channels, inner = problem.collapsed
    planar, groups, arrays = inner > 1, reduction.groups, problem.arrays(stage)
    samples = (
        batch if planar or any(a.role == SAMPLE_CHANNELS for a in problem.inputs.values()) else 1
    )
    positions, size = batch * outer * inner // samples, channels // groups
    summed = [] if stage.is_forward else [n for role in _SUMMED for n in problem.with_role(role)]
    # Each further array of elements, and each further sum, takes registers.
    held = len(summed[2:]) + len(problem.with_role(ELEMENTS))
    on_chip = (tiling.ON_CHIP if stage.is_forward else _BACKWARD_ON_CHIP) // (2 if held else 1)
    shortest = _SHORTEST_RUN if planar else 1
    band = min(next_power_of_2(size), tiling.capacity(problem, on_chip) // shortest)
    is_lean = tiling.needs_lean(problem, stage) and size <= band
    elements = tiling.capacity(problem, tiling.STREAMED)
    if is_lean and not planar and tiling.vector_for(problem, size, planar)[0] > 1:
        elements = tiling.LEAN_WARP
    length = max(elements // band, shortest)
    if (fitted := next_power_of_2(positions)) < length:
        length = tiling.preferred(problem, [length, fitted], lambda n: samples * n * channels)
    tile = tiling.aligned_tiling(problem, band, length, positions if planar else size, planar)
    if is_lean:
        tile = tiling.lean(tile, positions if planar else size)
    bands, tiles = cdiv(size, band), cdiv(positions, length)
    settings = {
        "groups": groups,
        "group_size": size,
        "positions": positions,
        "bands": bands,
        "tiles": tiles,
        "share": 1 / size,
        "eps": reduction.eps,
        "T": tile,
    }
    mode = rows.Mode(reduction.centered, reduction.clamped, many=bands > 1)
    outputs = Outputs(problem, stage, samples, groups * bands)
    if stage.is_forward:
        settings |= {"MODE": mode, **outputs.settings(outputs.formulas())}
        launch = Launch(rows.forward, samples * groups * tiles, tile.warps, settings)
        return Schedule([launch], arrays, {})

    def steps_for(spread: int) -> int:
        return int(min(cdiv(samples * groups * spread * tiles, _PROGRAMS), _MOST_STEPS, tiles))

    def backward(spread: int, formulas: TileFormulas, mode: rows.Mode, **absent: None) -> Launch:
        steps = steps_for(spread)
        pieces = cdiv(tiles, steps)
        own = {"spread": spread, "pieces": pieces, "steps": steps, "MODE": mode}
        own |= outputs.settings(formulas)
        programs = samples * pieces * groups * spread
        return Launch(rows.backward, programs, tile.warps, {**settings, **own, **absent})

    pieces = cdiv(tiles, steps_for(bands))
    # What is stored waits for dx. Stores between the loads and the row's sums cost registers.
    early = {n: term for n, term in outputs.early_terms.items() if arrays[n].role != ELEMENTS}
    late = {n: term for n, term in outputs.early_terms.items() if n not in early}
    formulas = outputs.formulas(
        outputs.routed(early, pieces), outputs.routed(late | outputs.late_terms, pieces)
    )
    tables = dict(outputs.tables)
    by_band = mode._replace(many=False, measures=False)
    if stage is Stage.PARAMETERS:
        launches = [backward(bands, formulas, by_band)]
    elif bands == 1 or not summed:
        launches = [backward(1, formulas, mode)]
    else:
        launches = [
            backward(1, outputs.formulas(), mode, dx=None),
            backward(bands, formulas, by_band),
        ]
        tables["gradient_means"] = Table(problem.compute_dtype, problem.statistics.shape[0])
    return Schedule([*launches, *outputs.adding_up()], arrays, tables)
