"""The kernels as registered operators, for `torch.compile`. Eager calls skip their overhead."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._ops.group_norm import GroupNorm
from normkit._ops.local_response_norm import LocalResponseNorm
from normkit._ops.operator import Operator
from normkit._ops.renorm import Renorm
from normkit._ops.weight_norm import WeightNorm
from normkit.torch import _fallback, _planning
from normkit.torch._memory import DTYPES

_SCHEMA_TYPES: dict[Any, str] = {
    int: "SymInt",
    float: "float",
    str: "str",
    int | None: "int?",
    str | None: "str?",
}


def apply(op: Operator, tensors: Sequence[Any], widen: bool) -> Tensor:
    attributes = [getattr(op, name) for name in _ATTRIBUTES[op.name]]
    y: Tensor = getattr(torch.ops.normkit, op.name)(widen, *tensors, *attributes)[0]
    return y


def _register(record: Any) -> list[str]:
    """Register `normkit::<name>` and `normkit::<name>_backward`. Return the attributes' names."""
    fields = dataclasses.fields(record)
    count = len(record.arrays)
    arguments = ", ".join(
        ["bool widen", f"Tensor {record.arrays[0]}"]
        + [f"Tensor? {name}" for name in record.arrays[1:]]
        + [f"{_SCHEMA_TYPES[field.type]} {field.name}" for field in fields]
    )

    def forward(widen: bool, *args: Any) -> tuple[Tensor, Tensor]:
        call = _planning.call_for(record, args[:count], args[count:], widen)
        return call.forward(args[0], args[1:count])

    def fake_forward(widen: bool, *args: Any) -> tuple[Tensor, Tensor]:
        x = args[0]
        plan = _planning.plan_for(record(*args[count:]), args[:count], widen)
        y = x.new_empty_strided(plan.shape, plan.output_strides, dtype=DTYPES[plan.output_dtype])
        return y, x.new_empty(plan.statistics_size, dtype=torch.float64)

    def backward(dy: Tensor, statistics: Tensor, needs_dx: bool, widen: bool, *args: Any) -> Any:
        call = _planning.call_for(record, args[:count], args[count:], widen)
        gradients = call.backward(dy, args[0], statistics, args[1:count], needs_dx)
        return [gradient for gradient in gradients if gradient is not None]

    def fake_backward(dy: Tensor, _: Tensor, needs_dx: bool, widen: bool, *args: Any) -> Any:
        x = args[0]
        plan = _planning.plan_for(record(*args[count:]), args[:count], widen)
        dtype = DTYPES[plan.parameter_dtype]
        parameters = [p.new_empty(p.shape, dtype=dtype) for p in args[1:count] if p is not None]
        return [x.new_empty_strided(plan.shape, plan.strides)] * needs_dx + parameters

    name = f"normkit::{record.name}"
    forward_op = torch.library.custom_op(
        name, forward, mutates_args=(), schema=f"({arguments}) -> (Tensor, Tensor)"
    )
    backward_schema = f"(Tensor dy, Tensor statistics, bool needs_dx, {arguments}) -> Tensor[]"
    backward_op = torch.library.custom_op(
        f"{name}_backward", backward, mutates_args=(), schema=backward_schema
    )
    forward_op.register_fake(fake_forward)
    backward_op.register_fake(fake_backward)

    def save(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.widen, ctx.attributes = inputs[0], inputs[1 + count :]
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(output[1], *inputs[1 : 1 + count])

    def differentiate(ctx: Any, dy: Tensor, _: Tensor) -> Any:
        statistics, *tensors = ctx.saved_tensors
        needed = ctx.needs_input_grad[1 : 1 + count]
        if torch.is_grad_enabled():
            found = _fallback.gradients(record(*ctx.attributes), tensors, needed, dy, ctx.widen)
        else:
            results = iter(
                backward_op(dy, statistics, needed[0], ctx.widen, *tensors, *ctx.attributes)
            )
            present = [needed[0], *(tensor is not None for tensor in tensors[1:])]
            found = [next(results) if is_present else None for is_present in present]
        return None, *found, *[None] * len(fields)

    forward_op.register_autograd(differentiate, setup_context=save)
    return [field.name for field in fields]


_ATTRIBUTES = {
    record.name: _register(record) for record in (GroupNorm, LocalResponseNorm, Renorm, WeightNorm)
}
