"""Registers the kernels as operators, for `torch.compile`. Eager calls skip their overhead.

An operator returns its results, the statistics, and new values for the running statistics: one
that has a gradient may not change its inputs.
"""

import ast
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit._core import expression
from normkit._core.arrays import present
from normkit._core.fusion import Fusion
from normkit._core.layout import Order
from normkit._core.problem import BackwardPlan
from normkit._ops import formulas
from normkit._ops.lowering import plan_backward
from normkit._ops.operator import Attributes, Operator
from normkit.torch._kernels import planning
from normkit.torch._operators import primitives
from normkit.torch._operators.aliases import Tensors
from normkit.torch._operators.arguments import DTYPES, dtype_name
from normkit.torch._operators.policy import POLICIES

_SCHEMA_TYPES: dict[object, str] = {
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    int | None: "int?",
    tuple[int, ...]: "SymInt[]",
    tuple[float, ...]: "float[]",
}


class _Text(NamedTuple):
    write: Callable[[Any], str]
    read: Callable[[str], object]  # This runs on every call.


_LITERAL = _Text(repr, functools.lru_cache(ast.literal_eval))
# A schema has no type for these attributes, so they travel as text.
_AS_TEXT: dict[object, _Text] = {
    tuple[str, ...]: _LITERAL,
    Fusion: _Text(Fusion.to_text, functools.lru_cache(Fusion.from_text)),
}
# The backward operator takes these, and then the forward operator's. `strides` are the input's.
_BACKWARD_PARAMETERS = [
    "Tensor dy",
    "Tensor? dtotal",
    "Tensor? y",
    "Tensor statistics",
    "bool needs_dx",
    "SymInt[] strides",
]


def arguments_of(
    op: Operator, arrays: Tensors, dtype: torch.dtype, order: Order | None
) -> list[object]:
    """Returns the arguments in the order of the schema. `Registered.parse` is the inverse."""
    registered, named = _REGISTERED[op.name], op.attributes
    texts = registered.texts
    attributes = [
        texts[name].write(named[name]) if name in texts else named[name]
        for name in registered.attribute_names
    ]
    return [dtype, order, *[arrays.get(name) for name in op.slots], *attributes]


def apply(op: Operator, arrays: Tensors, dtype: torch.dtype, order: Order | None) -> Tensors:
    found = getattr(torch.ops.normkit, op.name)(*arguments_of(op, arrays, dtype, order))
    results = {"y": found[0]}
    if op.fusion(dtype_name(arrays["x"].dtype)).stores:
        results["total"] = found[1]
    for name, update in zip(op.updated(arrays), found[len(results) + 1 :], strict=True):
        primitives.assign(arrays[name], update)
    return results


def _returned_gradients(plan: BackwardPlan, needs_dx: bool) -> list[str]:
    return ["x", *plan.computed] if needs_dx else list(plan.computed)


def _empty(x: Tensor, shape: Sequence[int], strides: Sequence[int], dtype: str) -> Tensor:
    return x.new_empty_strided(shape, strides, dtype=DTYPES[dtype])


class Arguments(NamedTuple):
    """A registered operator's arguments, by name."""

    arrays: dict[str, Tensor]
    attributes: Attributes
    dtype: torch.dtype  # This and the order are the result's.
    order: Order | None  # None leaves it to PyTorch's rule.


class Registered:
    """`normkit::<name>` and `normkit::<name>_backward`, with schemas from the record's fields."""

    def __init__(self, record: type[Operator]) -> None:
        self.record = record
        fields = dataclasses.fields(record)  # type: ignore[arg-type]
        self.attribute_names = [field.name for field in fields]
        self.texts = {f.name: _AS_TEXT[f.type] for f in fields if f.type in _AS_TEXT}
        parameters = ["ScalarType out_dtype", "int[]? order"]
        parameters += [f"Tensor? {name}" for name in record.slots]
        for field in fields:
            kind = "str" if field.type in _AS_TEXT else _SCHEMA_TYPES[field.type]
            parameters.append(f"{kind} {field.name}")
        forward = self._define("", parameters, self._forward, self._fake_forward)
        self._backward_op = self._define(
            "_backward", _BACKWARD_PARAMETERS + parameters, self._backward, self._fake_backward
        )
        forward.register_autograd(self._differentiate, setup_context=self._save)

    def _define(
        self,
        suffix: str,
        parameters: list[str],
        real: Callable[..., list[Tensor]],
        fake: Callable[..., list[Tensor]],
    ) -> torch.library.CustomOpDef:
        name = f"normkit::{self.record.name}{suffix}"
        schema = f"({', '.join(parameters)}) -> Tensor[]"
        operator = torch.library.custom_op(
            name, lambda *a: real(*a), mutates_args=(), schema=schema
        )
        operator.register_fake(lambda *a: fake(*a))
        return operator

    def parse(self, positional: Sequence[Any]) -> Arguments:
        """Names the values, which come in the order of the schema that has checked their types."""
        dtype, order, *rest = positional
        slots = self.record.slots
        attributes = {}
        for name, value in zip(self.attribute_names, rest[len(slots) :], strict=True):
            value = self.texts[name].read(value) if name in self.texts else value
            attributes[name] = tuple(value) if isinstance(value, list) else value
        arrays = present(dict(zip(slots, rest, strict=False)))
        return Arguments(arrays, attributes, dtype, None if order is None else tuple(order))

    def _forward(self, *arguments: object) -> list[Tensor]:
        arrays, attributes, dtype, order = self.parse(arguments)
        copies = {name: arrays[name].clone() for name in self.record(**attributes).updated(arrays)}
        call = planning.call_for(self.record, arrays | copies, attributes, dtype, order)
        named = call.forward(arrays | copies)
        return [named[name] for name in (*call.problem.results, "statistics", *copies)]

    def _fake_forward(self, *arguments: object) -> list[Tensor]:
        arrays, attributes, dtype, order = self.parse(arguments)
        x = arrays["x"]
        problem = planning.problem_for(self.record(**attributes), arrays, dtype, order)
        return [
            *(_empty(x, *problem.as_returned(name).form) for name in problem.results),
            _empty(x, *problem.statistics.form),
            *(arrays[name].clone() for name in problem.updated),
        ]

    def _backward(
        self,
        dy: Tensor,
        dtotal: Tensor | None,
        y: Tensor | None,
        statistics: Tensor,
        needs_dx: bool,
        strides: Sequence[int],
        *arguments: object,
    ) -> list[Tensor]:
        arrays, attributes, dtype, order = self.parse(arguments)
        call = planning.call_for(self.record, arrays, attributes, dtype, order, tuple(strides))
        named = arrays | present({"dy": dy, "dtotal": dtotal, "y": y, "statistics": statistics})
        found = call.backward(named, needs_dx)
        return [found[name] for name in _returned_gradients(call.problem.backward_plan, needs_dx)]

    def _fake_backward(
        self,
        dy: Tensor,
        dtotal: Tensor | None,
        y: Tensor | None,
        statistics: Tensor,
        needs_dx: bool,
        strides: Sequence[int],
        *arguments: object,
    ) -> list[Tensor]:
        arrays, attributes, dtype, order = self.parse(arguments)
        problem = planning.problem_for(self.record(**attributes), arrays, dtype, order, strides)
        names = _returned_gradients(problem.backward_plan, needs_dx)
        return [_empty(dy, *problem.inputs[name].form) for name in names]

    def _save(self, ctx: Any, inputs: Sequence[object], output: list[Tensor]) -> None:
        arrays, attributes, ctx.dtype, ctx.order = self.parse(inputs)
        ctx.op = op = self.record(**attributes)
        fusion = op.fusion(dtype_name(arrays["x"].dtype))
        ctx.backward_plan, ctx.strides = plan_backward(op, arrays, fusion), arrays["x"].stride()
        results = ["y", "total"] if fusion.stores else ["y"]
        named = arrays | dict(zip([*results, "statistics"], output, strict=False))
        ctx.unkept = {
            n: (t.shape, t.dtype) for n, t in arrays.items() if n not in ctx.backward_plan.kept
        }
        terms_of_total = [arrays[n] for n in expression.operands(fusion.before) if n in arrays]
        differentiable = len(results) if any(t.requires_grad for t in terms_of_total) else 1
        ctx.mark_non_differentiable(*output[differentiable:])
        ctx.save_for_backward(
            named["statistics"], *(named[n] for n in ctx.backward_plan.kept.values())
        )

    def _differentiate(self, ctx: Any, upstream: list[Tensor]) -> tuple[object, ...]:
        op, backward_plan, (statistics, *kept) = ctx.op, ctx.backward_plan, ctx.saved_tensors
        named, dy = dict(zip(backward_plan.kept, kept, strict=True)), upstream[0]
        dtotal = upstream[1] if backward_plan.fusion.stores else None
        if torch.is_grad_enabled():
            named |= present({"dy": dy, "dtotal": dtotal, "statistics": statistics})
            found = formulas.gradients(primitives, op, named, backward_plan)
        else:
            # These only show the plan what the forward pass had, and take no memory.
            named |= {n: dy.new_zeros((), dtype=d).expand(s) for n, (s, d) in ctx.unkept.items()}
            needs_dx = ctx.needs_input_grad[2] or backward_plan.shares_dx
            forward_arguments = arguments_of(op, named, ctx.dtype, ctx.order)
            results = self._backward_op(
                dy, dtotal, named.get("y"), statistics, needs_dx, ctx.strides, *forward_arguments
            )
            names = _returned_gradients(backward_plan, needs_dx)
            computed = {f"d{name}": each for name, each in zip(names, results, strict=True)}
            found = backward_plan.by_input(computed | {"dy": dy})
        # PyTorch takes an empty list for one of tensors, and wants as many gradients.
        others = arguments_of(op, {}, ctx.dtype, ctx.order)
        no_gradients: list[object] = [[] if argument == () else None for argument in others]
        return *no_gradients[:2], *map(found.get, op.slots), *no_gradients[2 + len(op.slots) :]


_REGISTERED = {name: Registered(row.record) for name, row in POLICIES.items()}


def registered_as(target: object) -> Registered | None:
    """Returns the registered operator that a graph's node calls, if it calls one."""
    namespace, _, name = str(target).partition(".")
    return _REGISTERED.get(name) if namespace == "normkit" else None
