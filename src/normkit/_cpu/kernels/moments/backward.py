"""Computes the backward pass. Here dz is the gradient of z, and g = dz · factor that of x_hat.

    dh = rstd · (g − mean(g) − x_hat · mean(g · x_hat))

Each channel's sums of dz and of dz · x_hat give both means, and the gradients of the factor's and
the addend's operands. Every other gradient is an expression of dy, z and dh.
"""

from typing import NamedTuple

from normkit._core.expression import Expression
from normkit._core.slots import CHANNELS, ELEMENTS
from normkit._cpu.control.inlining import inline, most
from normkit._cpu.control.job import Job, Pointer
from normkit._cpu.kernels import swept, tabulated, totals
from normkit._cpu.kernels.blocks import Block, locate_task, row_of
from normkit._cpu.kernels.float_range import leaves_to_float64, require_float32_range
from normkit._cpu.kernels.moments import common
from normkit._cpu.kernels.moments.common import (
    prepare_coefficients,
    split_off_padding,
    spread_pairs,
    valid_positions,
    zero_padding,
)
from normkit._cpu.kernels.pipelining import pipe_share
from normkit._cpu.kernels.totals import Terms, add_up
from normkit._cpu.kernels.transposed_result import transpose_gradient
from normkit._cpu.run import COMPUTE, Kernel, Sharing, Table
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.frame import Tile
from normkit._cpu.simd.pipeline import Pipeline, TableFormula
from normkit._cpu.simd.vector import Vector
from normkit._cpu.steps import APPLY, MERGE, REDUCE, TOTALS


class Constants(NamedTuple):
    frozen: bool  # Frozen statistics are constants, so dh = rstd · g.
    dz: Expression
    dz_again: Expression  # The second sweep gets dz from this, since the first may have stored it.
    first_terms: Terms  # The first sweep writes or sums these terms.
    coefficient_terms: Terms
    second_terms: Terms  # These terms need dh, and so wait for the second sweep.
    position_terms: Terms


class Lengths(NamedTuple):
    band_length: int
    partial_sums: int
    gradient_mean_pairs: int
    buffered_block: int


@swept()
def _gradient_sums(job: Job, at: At) -> Outputs:
    if not job.reduces:
        return {}
    terms = (*job.first_terms, ("sums", job.dz))
    values = at.evaluate_all(terms, normalized=lambda: common.z_at(job, at))
    values["products"] = values["sums"] * common.deviation(job, at)
    return totals.routed(job, values, "partial_index")


@tabulated
def affine_gradients(job: Job, at: At) -> Outputs:
    """Finds the gradients of the factor's and the addend's operands.

    It also turns the sums of dz and dz · (h − center) into those of g and g · x_hat.
    """
    if not job.reduces:
        return {}
    require_float32_range(at, at.products, at.sums / at.rstd)
    read = common.parameters(job, at)
    products = (at.products - at.mean * at.sums) * at.rstd
    values = at.evaluate_all(
        job.coefficient_terms, sum_g=lambda: at.sums, sum_g_x_hat=lambda: products, **read
    )
    factor = at.evaluate(job.hoisted.factor, **read)
    values |= {"sums": at.sums * factor, "products": products * factor}
    return totals.routed(job, values, "sample_channel_index")


@tabulated
def dx_coefficients(job: Job, at: At) -> Outputs:
    """Finds the coefficients in dh = a · dz + x_coefficient · (h − center) + dx_constant."""
    x_coefficient = -(at.rstd * at.rstd * at.mean_g_x_hat)
    dx_constant = -(at.rstd * at.mean_g) - x_coefficient * at.mean
    if not job.frozen:
        require_float32_range(at, x_coefficient)
    return {"x_coefficient": x_coefficient, "dx_constant": dx_constant}


def _with_dh(job: Job, at: At, terms: Terms) -> Outputs:
    def z() -> Vector:
        return common.z_at(job, at)

    def dh() -> Vector:
        found = at.a * at.evaluate(job.dz_again, normalized=z)
        if not job.frozen:
            found += at.x_coefficient * common.deviation(job, at) + at.dx_constant
        return found + at.dtotal if "dtotal" in at else found

    return totals.routed(job, at.evaluate_all(terms, normalized=z, dh=dh), "partial_index")


@swept()
def _input_gradient(job: Job, at: At) -> Outputs:
    return _with_dh(job, at, job.second_terms)


@swept()
def _position_sums(job: Job, at: At) -> Outputs:
    return _with_dh(job, at, job.position_terms)


def _pooled_gradients(job: Job, at: At) -> Outputs:
    if job.is_pooled:
        at = at.given(**{name: common.sum_of_parts(at, name) for name in ("sums", "products")})
    return affine_gradients.formula(job, at)


def _gradient_means(job: Job, at: At) -> Outputs:
    sum_g, sum_g_x_hat = (
        common.sum_of_parts(at, name) if job.has_groups else at[name]
        for name in ("sums", "products")
    )
    return {"mean_g": sum_g * at.share, "mean_g_x_hat": sum_g_x_hat * at.share}


def _dx_coefficients_of_groups(job: Job, at: At) -> Outputs:
    means = {name: common.of_group(job, at, at.view(name)) for name in ("mean_g", "mean_g_x_hat")}
    return dx_coefficients.formula(job, at.given(**means))


_PIPELINE = Pipeline(
    preparing=[TableFormula(common.coefficients_from_statistics, "channels")],
    summing=_gradient_sums,
    settling=[
        TableFormula(_pooled_gradients, "channels"),
        TableFormula(_gradient_means, "groups"),
        TableFormula(_dx_coefficients_of_groups, "channels"),
    ],
    writing=_input_gradient,
)


@inline
def _merge(job: Job, block: Block, gradient_means: Pointer) -> None:
    sums, products = job.sums + block.scratch_index, job.products + block.scratch_index
    pitch = job.channel_step if job.fused else job.channels
    for row in range(1, job.pool * job.pieces):
        for c in range(block.channels):
            sums[c] += sums[row * pitch + c]
            products[c] += products[row * pitch + c]
    affine_gradients(job, row_of(block.channels), block)
    size = job.group_size
    share = 1 / most(job.pool * size * valid_positions(job, block.sample, job.positions), 1)
    for group in range(block.groups):
        sum_g = sum_g_x_hat = 0.0
        for c in range(group * size, group * size + size):
            sum_g += sums[c]
            sum_g_x_hat += products[c]
        gradient_means[2 * group] = share * sum_g
        gradient_means[2 * group + 1] = share * sum_g_x_hat


@inline
def _valid_tile(job: Job, steps: int, task: int) -> tuple[Tile, Tile, Block]:
    """Returns a task's valid elements, its padding and its block."""
    whole, block = locate_task(job, steps, task)
    tile, padding = split_off_padding(job, whole, block, job.positions)
    return tile, padding, block


@inline
def _control(job: Job, steps: int, task: int) -> None:
    if steps & TOTALS:
        add_up(job, steps, task)
        return
    if job.pipelined:
        pipe_share(job, task)
        return
    samples = job.pool if job.fused else 1  # The same band of the next sample is `bands` tasks on.
    tile, padding, block = _valid_tile(job, steps, task)
    if leaves_to_float64(job, prepare_coefficients(job, block)):
        return
    # A sharded call keeps the means in an array, since other ranks add to them between two runs.
    gradient_means = job.gradient_means if job.gradient_means else job.own_gradient_means
    if not job.fused:
        gradient_means = gradient_means + block.pair_index
    own = block
    if steps & REDUCE:
        for sample in range(samples):
            if samples > 1:
                tile, padding, own = _valid_tile(job, steps, task + sample * job.bands)
            transpose_gradient(job, tile, own)
            _gradient_sums(job, tile, own)
    if steps & MERGE:
        _merge(job, block, gradient_means)
    if steps & APPLY:
        spread_pairs(job, block, gradient_means, job.mean_g, job.mean_g_x_hat, False)
        dx_coefficients(job, row_of(block.channels), block)
        for sample in range(samples):
            if samples > 1:
                tile, padding, own = _valid_tile(job, steps, task + sample * job.bands)
            _position_sums(job, tile, own)
            _input_gradient(job, tile, own)
            zero_padding(job, padding, own)


_PARTIAL = Table(CHANNELS, "partial_sums", sharing=Sharing.BETWEEN_LAUNCHES, start="scratch_index")

KERNEL = Kernel(
    "moments.backward",
    _control,
    sweeps=(
        common.coefficients,
        transpose_gradient,
        _gradient_sums,
        affine_gradients,
        dx_coefficients,
        _input_gradient,
        _PIPELINE,
        _position_sums,
        zero_padding,
        *totals.SWEEPS,
    ),
    tables={
        **common.TABLES,
        **totals.TABLES,
        "sums": _PARTIAL,
        "products": _PARTIAL,
        "own_gradient_means": Table(
            CHANNELS, "gradient_mean_pairs", sharing=Sharing.BETWEEN_LAUNCHES
        ),
        "mean_g": common.PER_CHANNEL,
        "mean_g_x_hat": common.PER_CHANNEL,
        "x_coefficient": common.COEFFICIENT,
        "dx_constant": common.COEFFICIENT,
        "buffered": Table(ELEMENTS, "buffered_block", COMPUTE, stride="width"),
    },
    site=Block,
)
