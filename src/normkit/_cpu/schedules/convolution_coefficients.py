"""Schedules the coefficients of a norm inside a convolution in training, and their gradients."""

from normkit._core.contraction import round_each_step
from normkit._core.convolution import (
    COEFFICIENTS,
    CORRECTIONS,
    MOMENTS,
    CoefficientsProblem,
    moments_operand,
)
from normkit._core.formulas import hoisted_gradients
from normkit._core.hoisting import Hoisted
from normkit._cpu.kernels import totals
from normkit._cpu.kernels.convolution import coefficients, norms
from normkit._cpu.kernels.totals import Terms
from normkit._cpu.run import Kernel, Launch, Run, Schedule, fields_of
from normkit._cpu.schedules.convolution import norm_settings
from normkit._cpu.steps import PREPARE


def schedule_coefficients(problem: CoefficientsProblem) -> Schedule:
    return _schedule(problem, coefficients.FORWARD, list(COEFFICIENTS), terms=())


def schedule_corrections(problem: CoefficientsProblem) -> Schedule:
    found = hoisted_gradients(problem.hoisted)
    terms = {f"d{name}": found[name] for name in problem.trained}
    names = ["da", "db", *CORRECTIONS, *terms]
    return _schedule(problem, coefficients.BACKWARD, names, tuple(terms.items()))


def _schedule(
    problem: CoefficientsProblem, kernel: Kernel, by_sample: list[str], terms: Terms
) -> Schedule:
    norm, parameters = problem.norm, (*problem.inputs, *problem.numbers)
    pools = norm_settings(norm, problem.samples, problem.channels)
    count = pools.pool * pools.group_size * problem.positions
    arrays = dict(problem.inputs) | dict.fromkeys(by_sample, problem.by_sample)
    for name, channels in zip(
        MOMENTS, () if norm.frozen else problem.source_channels, strict=False
    ):
        arrays[name] = moments_operand(problem.samples, channels)
    settings = coefficients.Settings(
        channels=problem.channels,
        first_channels=problem.source_channels[0],
        share=1 / count,
        momentum=float(norm.momentum),
        unbias=count / max(count - norm.unbiased, 1),
    )
    hoisted = Hoisted(*(round_each_step(each, parameters, True) for each in problem.hoisted))
    run = Run(
        kernel,
        [Launch(PREPARE, problem.samples // pools.pool)],
        size=problem.samples * problem.channels,
        compute_dtype="float32",
        arrays=arrays,
        settings=fields_of(settings, pools),
        constants=fields_of(
            coefficients.Constants(bool(problem.updated), norm.frozen, terms),
            norms.Constants(hoisted),
            totals.Constants((), (), ()),
        ),
        lengths=fields_of(coefficients.Lengths(problem.channels)),
        numbers=problem.numbers,
    )
    return (run,)
