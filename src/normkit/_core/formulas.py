"""Derives a problem's expressions for one stage, in the form in which kernels evaluate them."""

from collections.abc import Mapping
from typing import NamedTuple

from normkit._core import expression
from normkit._core.contraction import round_each_step, without_last_barrier
from normkit._core.evaluation import gradients
from normkit._core.expression import ZERO, Expression, operand
from normkit._core.fusion import DH, X, differentiate
from normkit._core.hoisting import Hoisted, hoist
from normkit._core.problem import Moments, NoNorm, Problem, Rows, Stage
from normkit._core.slots import CHANNELS, SAMPLE_CHANNELS

SUMS, PRODUCTS = operand("sum_g"), operand("sum_g_x_hat")
"""These stand for each sample's and channel's sums of `Formulas.g` and of g · x_hat."""


class Formulas(NamedTuple):
    """A kernel reads `normalized` = x_hat · factor + addend, where x_hat is the norm of h + offset.

    Only `Moments` has an offset, a factor and an addend. Names are those of `Problem.arrays`.
    """

    h: Expression
    hoisted: Hoisted
    outputs: Mapping[str, Expression]
    """Each result or gradient has a term for each element. An array of another role sums them."""
    g: Expression = ZERO
    """This is the gradient of `normalized`."""
    coefficient_gradients: Mapping[str, Expression] = {}
    """The operands of the factor and the addend get these gradients, by sample and channel."""


def formulas_for(problem: Problem, stage: Stage) -> Formulas:
    """Returns a stage's formulas, with each step rounded as the framework's operators round it."""
    found, reduction = _derive(problem, stage), problem.reduction
    parameters = _named(problem, [CHANNELS, SAMPLE_CHANNELS])
    is_uncentered = isinstance(reduction, Rows) and not reduction.centered

    def separate(whole: Expression) -> Expression:
        return round_each_step(whole, parameters, normalized_is_a_product=is_uncentered)

    def output(whole: Expression) -> Expression:
        """Rounds each step but the last, whose product a norm's own sums may take in."""
        has_norm = not isinstance(reduction, NoNorm)
        is_free = has_norm and whole != found.h
        return without_last_barrier(separate(whole)) if is_free else separate(whole)

    return Formulas(
        h=separate(found.h),
        hoisted=Hoisted(*map(separate, found.hoisted)),
        outputs={name: output(whole) for name, whole in found.outputs.items()},
        g=output(found.g),
        coefficient_gradients=found.coefficient_gradients,
    )


def _derive(problem: Problem, stage: Stage) -> Formulas:
    fusion, plan, arrays = problem.fusion, problem.backward_plan, problem.arrays(stage)
    hoisted = Hoisted()
    if isinstance(problem.reduction, Moments):
        # Pooled samples share their coefficients.
        roles = [CHANNELS] if problem.reduction.pooled else [CHANNELS, SAMPLE_CHANNELS]
        offset_roles = [] if problem.reduction.pooled else [SAMPLE_CHANNELS]
        hoisted, fusion = hoist(
            fusion,
            offsets=_named(problem, offset_roles),
            coefficients=_named(problem, roles),
            summed=[*problem.with_role(CHANNELS), *problem.with_role(SAMPLE_CHANNELS)],
        )
    if stage is Stage.REBUILD and plan.keeps_h:
        fusion = fusion.given_h()
    if stage.is_forward:
        h = fusion.before if hoisted.offset == ZERO else X
        outputs = {"y": fusion.after, "total": fusion.before}
        return Formulas(h, hoisted, _present(outputs, arrays))

    by_operand = hoisted_gradients(hoisted)
    coefficient_gradients = {f"d{name}": term for name, term in by_operand.items()}
    trained = tuple(name for name in plan.computed if name not in by_operand)
    derivative = differentiate(fusion, trained, plan.keeps_h, plan.keeps_y)
    outputs = {f"d{name}": term for name, term in derivative.terms.items()}
    return Formulas(
        h=derivative.h if hoisted.offset == ZERO else X,
        hoisted=hoisted,
        outputs=_present(outputs, arrays),
        g=derivative.g,
        coefficient_gradients=_present(coefficient_gradients, arrays),
    )


def hoisted_gradients(hoisted: Hoisted) -> dict[str, Expression]:
    """Returns the gradients of the factor's and the addend's operands, from the two sums."""
    # An operand that only a condition or `detach` reads gets its zero in the same way as the rest.
    found = dict.fromkeys(expression.operands(hoisted.factor, hoisted.addend), ZERO)
    return found | gradients([(hoisted.factor, PRODUCTS), (hoisted.addend, SUMS)])


def reads_dh(term: Expression) -> bool:
    """Returns whether a term needs dh, and so must wait for the means of the gradient."""
    return expression.contains(term, DH)


def _named(problem: Problem, roles: list[str]) -> list[str]:
    """Returns the names of the problem's numbers, and of its inputs that have these roles."""
    return [*problem.numbers, *(n for n, array in problem.inputs.items() if array.role in roles)]


def _present(
    expressions: Mapping[str, Expression], arrays: Mapping[str, object]
) -> dict[str, Expression]:
    return {name: each for name, each in expressions.items() if name in arrays}
