"""Schedules local response norm."""

from triton import cdiv, next_power_of_2

from normkit._core.problem import Problem, Stage, Window
from normkit._gpu.kernels import window
from normkit._gpu.kernels.tiles import Kernel
from normkit._gpu.launch import Launch, Schedule, Table
from normkit._gpu.schedules import tiling

# A tile has twice the usual number of elements, since its halo is read but not written.
_TILE = 4096
# These are the usual and the largest number of channels in a tile. Planar tiles keep rows long.
_PLANAR_BANDS, _CHANNELS_LAST_BANDS = (64, 128), (1024, 1024)
# A halo on each side takes at most this fraction of a band.
_BAND_PER_HALO = 4


def schedule(problem: Problem, reduction: Window, stage: Stage) -> Schedule:
    before, after, arrays = reduction.before, reduction.after, problem.arrays(stage)
    if stage.is_forward:
        is_lean = tiling.needs_lean(problem, stage)
        forward = _launch(problem, reduction, window.forward, max(before, after), is_lean)
        return Schedule([forward], arrays, {})
    # A gradient depends on its neighbours' windows, so it reaches twice as far.
    backward = _launch(problem, reduction, window.backward, before + after)
    if backward.settings["MODE"].on_chip:
        return Schedule([backward], arrays, {})
    first = backward._replace(settings={**backward.settings, "dx": None})
    return Schedule(
        [first, backward], arrays, {"terms": Table(problem.compute_dtype, problem.size)}
    )


def _launch(
    problem: Problem, reduction: Window, kernel: Kernel, reach: int, is_lean: bool = False
) -> Launch:
    """Chooses a tile of every channel, or of a band and its halo.

    A window that is too wide for any tile takes its neighbours from the cache.
    """
    _, outer, channels, inner = problem.collapsed
    planar = inner > 1
    batch, positions, width = (outer, inner, inner) if planar else (1, outer, channels)
    vector, span = tiling.vector_for(problem, width, planar)
    usual, largest = _PLANAR_BANDS if planar else _CHANNELS_LAST_BANDS
    if is_lean and span != width:  # Longer rows give less of a tile to their margins.
        usual //= 2
    halo = reach if planar else cdiv(reach, vector) * vector
    band = max(usual, next_power_of_2(_BAND_PER_HALO * halo))
    on_chip = min(band, channels) <= largest
    if not on_chip:
        band, halo = usual, 0
    elif channels <= band:
        band, halo = next_power_of_2(channels), 0
    length = tiling.capacity(problem, _TILE) // band
    margin = vector if span != width else 0
    if margin:  # Each row has its own skew, and the margins hold its neighbours' values.
        length = max(length, _BAND_PER_HALO * margin)
    rows, columns = (band, length) if planar else (length, band)
    tile = tiling.make_tiling(problem, rows, columns, width, planar)
    tile = tile._replace(skewed=bool(margin))
    if is_lean and on_chip:
        tile = tiling.lean(tile, width)
    bands = cdiv(channels, band - 2 * halo)
    tiles = cdiv(span if planar else positions, length - 2 * margin)
    settings = {
        "channels": channels,
        "positions": positions,
        "bands": bands,
        "tiles": tiles,
        **reduction._asdict(),
        "largest_base": reduction.largest_base,
        "T": tile,
        "MODE": window.Mode(halo, margin, on_chip, reduction.power),
    }
    return Launch(kernel, batch * bands * tiles, tile.warps, settings)
