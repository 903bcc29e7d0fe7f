"""The kernels as registered operators, for `torch.compile`. Eager calls skip their overhead.

An operator returns its results, the statistics, and new values for the running statistics: one
that has a gradient may not change its inputs.
"""

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._core.activations import Choice
from normkit._core.layout import Order
from normkit._core.slots import Arrays, present
from normkit._ops import formulas
from normkit._ops.lowering import make_tape
from normkit._ops.operator import Operator
from normkit.torch._kernels import planning
from normkit.torch._operators import primitives
from normkit.torch._operators.arguments import DTYPES, dtype_name
from normkit.torch._operators.policy import POLICIES

_SCHEMA_TYPES: dict[Any, str] = {
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    int | None: "int?",
    tuple[int, ...]: "SymInt[]",
}
_AS_TEXT = Choice, tuple[str, ...]


def arguments_of(
    op: Operator, arrays: Arrays, dtype: torch.dtype, order: Order | None
) -> list[Any]:
    texts = _REGISTERED[op.name].texts
    attributes = [repr(a) if i in texts else a for i, a in enumerate(op.attributes)]
    return [dtype, order, *[arrays.get(name) for name in op.slots], *attributes]


def apply(op: Operator, arrays: Arrays, dtype: torch.dtype, order: Order | None) -> Arrays:
    found = getattr(torch.ops.normkit, op.name)(*arguments_of(op, arrays, dtype, order))
    stored = op.chain(arrays, dtype_name(arrays["x"].dtype)).stores
    results = {"y": found[0]} | ({stored: found[1]} if stored else {})
    for name, update in zip(op.updated(arrays), found[len(results) + 1 :], strict=True):
        primitives.assign(arrays[name], update)
    return results


def _empty(x: Tensor, shape: Sequence[int], strides: Sequence[int], dtype: str) -> Tensor:
    return x.new_empty_strided(shape, strides, dtype=DTYPES[dtype])


class _Registered:
    def __init__(self, record: Any) -> None:
        self.record, fields = record, dataclasses.fields(record)
        self.texts = [i for i, field in enumerate(fields) if field.type in _AS_TEXT]
        kinds = ["str" if field.type in _AS_TEXT else _SCHEMA_TYPES[field.type] for field in fields]
        own = ", ".join(
            ["ScalarType out_dtype", "int[]? order", *(f"Tensor? {name}" for name in record.slots)]
            + [f"{kind} {field.name}" for kind, field in zip(kinds, fields, strict=True)]
        )
        early = "Tensor dy, Tensor? dtotal, Tensor? y, Tensor statistics"
        early += ", bool needs_dx, SymInt[] strides"
        forward = self._define("", own, self._forward, self._fake_forward)
        self._backward_op = self._define(
            "_backward", f"{early}, {own}", self._backward, self._fake_backward
        )
        forward.register_autograd(self._differentiate, setup_context=self._save)

    def _define(self, suffix: str, parameters: str, real: Any, fake: Any) -> Any:
        name, schema = f"normkit::{self.record.name}{suffix}", f"({parameters}) -> Tensor[]"
        operator = torch.library.custom_op(
            name, lambda *a: real(*a), mutates_args=(), schema=schema
        )
        operator.register_fake(lambda *a: fake(*a))
        return operator

    def split(
        self, dtype: Any, order: Any, *rest: Any
    ) -> tuple[dict[str, Any], list[Any], Any, Any]:
        slots = self.record.slots
        attributes = [
            ast.literal_eval(a) if i in self.texts else tuple(a) if isinstance(a, list) else a
            for i, a in enumerate(rest[len(slots) :])
        ]
        arrays = present(dict(zip(slots, rest, strict=False)))
        return arrays, attributes, dtype, None if order is None else tuple(order)

    def _forward(self, *arguments: Any) -> list[Tensor]:
        arrays, attributes, dtype, order = self.split(*arguments)
        copies = {name: arrays[name].clone() for name in self.record(*attributes).updated(arrays)}
        call = planning.call_for(self.record, arrays | copies, attributes, dtype, order)
        named = call.forward(arrays | copies)
        return [named[name] for name in (*call.problem.results, "statistics", *copies)]

    def _fake_forward(self, *arguments: Any) -> list[Tensor]:
        arrays, attributes, *result = self.split(*arguments)
        x, problem = arrays["x"], planning.problem_for(self.record(*attributes), arrays, *result)
        return [
            *(
                _empty(x, x.shape, problem.output_strides, r.dtype)
                for r in problem.results.values()
            ),
            _empty(x, *problem.statistics.form),
            *(arrays[name].clone() for name in problem.updated),
        ]

    def _backward(
        self,
        dy: Any,
        dtotal: Any,
        y: Any,
        statistics: Any,
        needs_dx: bool,
        strides: Any,
        *arguments: Any,
    ) -> list[Tensor]:
        arrays, attributes, dtype, order = self.split(*arguments)
        call = planning.call_for(self.record, arrays, attributes, dtype, order, tuple(strides))
        named = arrays | present({"dy": dy, "dtotal": dtotal, "y": y, "statistics": statistics})
        found = call.backward(named, needs_dx)
        return [found[name] for name in ["x"] * needs_dx + [*call.problem.tape.computed]]

    def _fake_backward(
        self,
        dy: Any,
        dtotal: Any,
        y: Any,
        statistics: Any,
        needs_dx: bool,
        strides: Any,
        *arguments: Any,
    ) -> list[Tensor]:
        arrays, attributes, dtype, order = self.split(*arguments)
        problem = planning.problem_for(self.record(*attributes), arrays, dtype, order, strides)
        names = ["x"] * needs_dx + [*problem.tape.computed]
        return [_empty(dy, *problem.inputs[name].form) for name in names]

    def _save(self, ctx: Any, inputs: Any, output: Any) -> None:
        arrays, attributes, *ctx.result = self.split(*inputs)
        ctx.op = op = self.record(*attributes)
        chain = op.chain(arrays, dtype_name(arrays["x"].dtype))
        ctx.tape, ctx.strides = make_tape(op, arrays, chain), arrays["x"].stride()
        results = ["y", chain.stores] if chain.stores else ["y"]
        named = arrays | dict(zip([*results, "statistics"], output, strict=False))
        ctx.unkept = {n: (t.shape, t.dtype) for n, t in arrays.items() if n not in ctx.tape.kept}
        ctx.mark_non_differentiable(*output[len(results) :])
        ctx.save_for_backward(named["statistics"], *(named[n] for n in ctx.tape.kept.values()))

    def _differentiate(self, ctx: Any, upstream: list[Tensor]) -> Any:
        op, tape, (statistics, *kept) = ctx.op, ctx.tape, ctx.saved_tensors
        named, dy = dict(zip(tape.kept, kept, strict=True)), upstream[0]
        dtotal = upstream[1] if "total" in tape.kept.values() else None
        if torch.is_grad_enabled():
            named |= present({"dy": dy, "dtotal": dtotal, "statistics": statistics})
            found = formulas.gradients(primitives, op, named, tape)
        else:
            # These only show the plan what the forward pass had, and take no memory.
            named |= {n: dy.new_zeros((), dtype=d).expand(s) for n, (s, d) in ctx.unkept.items()}
            needs_dx = ctx.needs_input_grad[2] or "dx" in tape.shared.values()
            early = dy, dtotal, named.get("y"), statistics, needs_dx, ctx.strides
            results = self._backward_op(*early, *arguments_of(op, named, *ctx.result))
            found = dict(zip(["x"] * needs_dx + [*tape.computed], results, strict=True))
            found |= {name: dy if by == "dy" else found["x"] for name, by in tape.shared.items()}
        return None, None, *map(found.get, op.slots), *(None for _ in op.attributes)


_REGISTERED = {name: _Registered(row.record) for name, row in POLICIES.items()}


def registered_as(target: Any) -> _Registered | None:
    """For what a graph's node calls."""
    namespace, _, name = str(target).partition(".")
    return _REGISTERED.get(name) if namespace == "normkit" else None
