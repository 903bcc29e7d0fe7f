"""Launch rules for group norm."""

from typing import Any

from normkit._cpu.grid import Grid, cut, divide_up, even_step
from normkit._cpu.kernels import moments, rows
from normkit._cpu.kernels.blocks import APPLY, FUSED, MERGE, PARAMETERS, REDUCE
from normkit._cpu.program import Program
from normkit._ops.group_norm import GroupNorm
from normkit._ops.plan import Plan, Steps

# Channels whose parameter gradients one task adds up.
_PARAMETER_STEP = 256
# Without positions, a task takes enough samples to outweigh its partial parameter gradients.
_FEWEST_SAMPLES, _MOST_SAMPLES, _ROW_BLOCK = 16, 64, 1 << 14


def prepare(plan: Plan, op: GroupNorm) -> Steps:
    _, outer, channels, inner = plan.fold
    common: dict[str, Any] = {
        "activation": op.activation or "none",
        "planar": outer == 1,
        "groups": op.groups,
        "group_size": channels // op.groups,
    }
    return (_rows if outer == inner == 1 else _blocks)(plan, op, common)


def _arrays(plan: Plan) -> tuple[dict[str, str], dict[str, str]]:
    return plan.forward_arrays("weight", "bias"), plan.backward_arrays("weight", "bias")


def _parameter_launch(channels: int) -> tuple[int, int]:
    return PARAMETERS, divide_up(channels, _PARAMETER_STEP)


def _cells(grid: Grid, groups: int, planar: bool) -> Grid:
    """The blocks that statistics are reduced over: in planar memory a group is one long run."""
    if not planar:
        return grid
    size = grid.channels // groups
    length = size * grid.positions
    if grid.fused:
        return Grid(grid.batch, groups, length, grid.channel_step // size, length, True)
    return Grid(grid.batch, groups, length, 1, even_step(length, 1 << 16, 64), False)


def _blocks(plan: Plan, op: GroupNorm, common: dict[str, Any]) -> Steps:
    batch, outer, channels, inner = plan.fold
    grid = cut(batch, channels, outer * inner, common["group_size"], common["planar"])
    cells = _cells(grid, op.groups, common["planar"])
    groups = batch * op.groups
    table = plan.compute_dtype, grid.channel_step
    forward_arrays, backward_arrays = _arrays(plan)
    split = [(REDUCE, cells.tasks), (MERGE, groups), (APPLY, grid.tasks)]
    forward = Program(
        moments.forward,
        plan,
        grid.launches(groups) if grid.fused else split,
        forward_arrays,
        shared=dict.fromkeys(("means", "squares"), ("float64", cells.partials)),
        private=dict.fromkeys(("center", "a", "b"), table),
        eps=op.eps,
        cells=cells.channels,
        cell_length=cells.positions,
        cell_step=cells.channel_step,
        cell_position_step=cells.position_step,
        **grid.settings(),
        **common,
    )

    def backward(input_gradient: bool) -> Program:
        return Program(
            moments.backward,
            plan,
            [*grid.launches(groups, input_gradient), _parameter_launch(channels)],
            backward_arrays,
            shared={
                **dict.fromkeys(("sums", "products"), ("float64", grid.partials)),
                "slopes": ("float64", 2 * groups),
            },
            private=dict.fromkeys(("center", "a", "b", "p", "q", "rounded"), table),
            parameter_step=_PARAMETER_STEP,
            partial_rows=batch,
            partial_stride=grid.pieces * channels,
            **grid.settings(),
            **common,
        )

    return Steps(forward, backward(True), backward(False))


def _rows(plan: Plan, op: GroupNorm, common: dict[str, Any]) -> Steps:
    batch, _, channels, _ = plan.fold
    step = min(max(_ROW_BLOCK // common["group_size"], _FEWEST_SAMPLES), _MOST_SAMPLES)
    bands = divide_up(batch, step)
    common = {**common, "batch": batch, "channels": channels, "sample_step": step}
    coefficients = dict.fromkeys(("center", "a", "b"), (plan.compute_dtype, step))
    forward_arrays, backward_arrays = _arrays(plan)
    forward = Program(
        rows.forward,
        plan,
        [(FUSED, bands * op.groups)],
        forward_arrays,
        shared={},
        private={**coefficients, **dict.fromkeys(("means", "squares"), ("float64", step))},
        eps=op.eps,
        **common,
    )

    def backward(steps: int) -> Program:
        return Program(
            rows.backward,
            plan,
            [(steps, bands * op.groups), _parameter_launch(channels)],
            backward_arrays,
            shared=dict.fromkeys(("sums", "products"), ("float64", bands * channels)),
            private={**coefficients, **dict.fromkeys(("p", "q"), ("float64", step))},
            parameter_step=_PARAMETER_STEP,
            partial_rows=bands,
            partial_stride=channels,
            **common,
        )

    return Steps(forward, backward(FUSED), backward(REDUCE))
