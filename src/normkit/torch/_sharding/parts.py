"""Group and batch norm in two steps, with statistics from other parts or ranks in between."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._core.slots import Arrays, present
from normkit._ops import parts
from normkit._ops.moments import OverPositions
from normkit._ops.parts import GroupNormOfPart, GroupStatistics
from normkit.torch._kernels import planning, routes
from normkit.torch._kernels.planning import TorchCall
from normkit.torch._operators import arguments, fallback, policy, primitives


class Part:
    """One checked part. Statistics are float64, with (mean, variance) on the last axis.

    Without kernels they are differentiable, and autograd does the rest.
    """

    def __init__(
        self,
        record: Any,
        arrays: Arrays,
        attributes: Sequence[Any],
        out_dtype: Any = None,
        inplace: Any = False,
    ) -> None:
        arrays, widened = policy.under_autocast(record, arrays, attributes)
        self.arrays, self._inplace = present(arrays), inplace
        op = arguments.check(record, self.arrays, attributes)
        assert isinstance(op, OverPositions)
        arguments.check_result(op, self.arrays, out_dtype, inplace)
        if inplace:
            arguments.check_overwriting(op, self.arrays)
        self.op, x = op, arrays["x"]
        self._dtype = out_dtype or (None if inplace else widened) or x.dtype
        self.call: TorchCall | None = None
        if routes.choose(x, self.arrays.values()) is routes.KERNEL:
            self.call = planning.call_for(record, self.arrays, op.attributes, self._dtype, None)
        self.shape, self.count = parts.extents(op, x.shape)

    def measure(self) -> Tensor:
        x = self.arrays["x"]
        if self.call:
            found = self.call.measure(self.arrays)
        elif x.numel() == 0:
            found = x.double().sum().expand(*self.shape, 2)
        else:
            found = torch.stack(self.op.statistics_formula(primitives, self._doubles()), -1)
        statistics: Tensor = found.reshape(*self.shape, 2)
        return statistics

    def apply(self, statistics: Tensor, join: Callable[[Tensor], Tensor]) -> Tensor:
        """`join` is as for `Call.backward_in_halves`."""
        x = self.arrays["x"]
        if self.call:
            tensors = [self.arrays[name] for name in self.call.problem.inputs]
            y = _Apply.apply(self.call, statistics.flatten(), join, *tensors)
        else:
            y = self.op.formula_given(primitives, self._doubles(), *statistics.unbind(-1))
            y = fallback.finish(self.op, x, {"y": y}, self._dtype, None)["y"]
        return x.copy_(y) if self._inplace else y

    def _doubles(self) -> Arrays:
        return {name: tensor.double() for name, tensor in self.arrays.items()}


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: TorchCall, statistics: Tensor, join: Any, *tensors: Any) -> Any:
        ctx.call, ctx.statistics, ctx.join = call, statistics, join
        named = call.apply(dict(zip(call.problem.inputs, tensors, strict=True)), statistics)
        ctx.save_for_backward(*call.kept(named))
        return named["y"]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:  # type: ignore[override]
        problem = ctx.call.problem
        named = dict(zip(problem.tape.kept, ctx.saved_tensors, strict=True))
        named |= {"dy": dy, "statistics": ctx.statistics}
        found = ctx.call.backward_in_halves(named, ctx.join, ctx.needs_input_grad[3])
        return None, None, None, *map(found.get, problem.inputs)


def accumulate(arrays: Arrays, num_groups: int, previous: Any) -> GroupStatistics:
    part = Part(GroupNormOfPart, arrays, (num_groups, 0.0, 1, None))
    if previous is not None:
        _check("group_statistics", "previous", previous, part)
    with torch.no_grad():
        return parts.extend(previous, part.count, part.measure(), torch.stack)


def normalize(arrays: Arrays, attributes: Sequence[Any], statistics: Any, *result: Any) -> Tensor:
    part = Part(GroupNormOfPart, arrays, attributes, *result)
    _check("group_norm", "statistics", statistics, part)
    given = torch.stack([statistics.mean, statistics.variance], -1).detach().double()
    return part.apply(given, torch.zeros_like)


def _check(function: str, name: str, statistics: Any, part: Part) -> None:
    with arguments.refusals(function):
        x = arguments.describe("x", part.arrays["x"])
        parts.check(name, statistics, x, part.shape, arguments.describe)
