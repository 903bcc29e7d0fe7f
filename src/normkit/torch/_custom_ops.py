"""The kernels as registered operators, for `torch.compile`. Eager calls skip their overhead."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._ops.batch_norm import BatchNorm, InstanceNorm
from normkit._ops.group_norm import GroupNorm
from normkit._ops.layer_norm import LayerNorm, RMSNorm
from normkit._ops.local_response_norm import LocalResponseNorm
from normkit._ops.operator import Operator
from normkit._ops.renorm import Renorm
from normkit._ops.spectral_norm import SpectralNorm
from normkit._ops.weight_norm import WeightNorm
from normkit.torch import _fallback, _planning
from normkit.torch._memory import DTYPES

_SCHEMA_TYPES: dict[Any, str] = {
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    int | None: "int?",
    str | None: "str?",
    tuple[int, ...]: "SymInt[]",
}


def apply(op: Operator, tensors: Sequence[Any], widen: bool) -> Tensor:
    attributes = [getattr(op, name) for name in _ATTRIBUTES[op.name]]
    y, _, *updates = getattr(torch.ops.normkit, op.name)(widen, *tensors, *attributes)
    for place, update in zip(_updated(op, tensors), updates, strict=True):
        tensors[place].detach().copy_(update)
    result: Tensor = y
    return result


def _updated(op: Operator, tensors: Sequence[Any]) -> list[int]:
    """Where the running statistics are. An operator with a gradient may not change its inputs."""
    return [i for i, name in enumerate(op.arrays) if name in op.updated and tensors[i] is not None]


def _register(record: Any) -> list[str]:
    """Register `normkit::<name>` and `normkit::<name>_backward`. Return the attributes' names."""
    fields = dataclasses.fields(record)
    count = len(record.arrays)
    arguments = ", ".join(
        ["bool widen", f"Tensor {record.arrays[0]}"]
        + [f"Tensor? {name}" for name in record.arrays[1:]]
        + [f"{_SCHEMA_TYPES[field.type]} {field.name}" for field in fields]
    )

    def split(args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return list(args[:count]), [tuple(a) if isinstance(a, list) else a for a in args[count:]]

    def forward(widen: bool, *args: Any) -> list[Tensor]:
        tensors, attributes = split(args)
        call = _planning.call_for(record, tensors, attributes, widen)
        places = _updated(call.plan.op, tensors)
        for place in places:
            tensors[place] = tensors[place].clone()
        return [*call.forward(tensors), *(tensors[place] for place in places)]

    def fake_forward(widen: bool, *args: Any) -> list[Tensor]:
        tensors, attributes = split(args)
        x, plan = args[0], _planning.plan_for(record(*attributes), tensors, widen)
        y = x.new_empty_strided(plan.shape, plan.output_strides, dtype=DTYPES[plan.output_dtype])
        updates = [tensors[place].clone() for place in _updated(plan.op, tensors)]
        return [y, x.new_empty(plan.statistics_size, dtype=torch.float64), *updates]

    def backward(dy: Tensor, statistics: Tensor, needs_dx: bool, widen: bool, *args: Any) -> Any:
        tensors, attributes = split(args)
        call = _planning.call_for(record, tensors, attributes, widen)
        return [g for g in call.backward(dy, tensors, statistics, needs_dx) if g is not None]

    def fake_backward(dy: Tensor, _: Tensor, needs_dx: bool, widen: bool, *args: Any) -> Any:
        tensors, attributes = split(args)
        x, plan = args[0], _planning.plan_for(record(*attributes), tensors, widen)
        parameters = [x.new_empty(form[0], dtype=DTYPES[form[2]]) for _, _, form in plan.trained]
        return [x.new_empty_strided(plan.shape, plan.strides)] * needs_dx + parameters

    name = f"normkit::{record.name}"
    forward_op = torch.library.custom_op(
        name, forward, mutates_args=(), schema=f"({arguments}) -> Tensor[]"
    )
    backward_schema = f"(Tensor dy, Tensor statistics, bool needs_dx, {arguments}) -> Tensor[]"
    backward_op = torch.library.custom_op(
        f"{name}_backward", backward, mutates_args=(), schema=backward_schema
    )
    forward_op.register_fake(fake_forward)
    backward_op.register_fake(fake_backward)

    def save(ctx: Any, inputs: Any, output: Any) -> None:
        tensors, ctx.attributes = split(inputs[1:])
        ctx.widen = inputs[0]
        ctx.mark_non_differentiable(*output[1:])
        for place, update in zip(
            _updated(record(*ctx.attributes), tensors), output[2:], strict=True
        ):
            tensors[place] = update  # The caller is about to overwrite the input.
        ctx.save_for_backward(output[1], *tensors)

    def differentiate(ctx: Any, upstream: list[Tensor]) -> Any:
        statistics, *tensors = ctx.saved_tensors
        needed, dy = ctx.needs_input_grad[1 : 1 + count], upstream[0]
        if torch.is_grad_enabled():
            op = record(*ctx.attributes)
            found = _fallback.gradients(op, tensors, statistics, needed, dy, ctx.widen)
        else:
            results = iter(
                backward_op(dy, statistics, needed[0], ctx.widen, *tensors, *ctx.attributes)
            )
            found = [next(results) if needed[0] else None] + [
                None if tensor is None or name in record.constants else next(results)
                for name, tensor in zip(record.arrays[1:], tensors[1:], strict=True)
            ]
        return None, *found, *(None for _ in fields)

    forward_op.register_autograd(differentiate, setup_context=save)
    return [field.name for field in fields]


_ATTRIBUTES = {
    record.name: _register(record)
    for record in (
        *(GroupNorm, InstanceNorm, BatchNorm, LayerNorm, RMSNorm),
        *(LocalResponseNorm, Renorm, WeightNorm, SpectralNorm),
    )
}
