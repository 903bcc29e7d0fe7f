"""Runs group and batch norm in two steps, with statistics from other parts or ranks in between."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._core.arrays import present
from normkit._ops import parts
from normkit._ops.moments import OverPositions, per_channel
from normkit._ops.operator import Attributes, Operator
from normkit._ops.parts import GroupNormOfPart, GroupStatistics
from normkit.torch import _private
from normkit.torch._kernels import planning, routes
from normkit.torch._kernels.planning import TorchCall
from normkit.torch._operators import arguments, fallback, policy, primitives
from normkit.torch._operators.aliases import OptionalTensors, Tensors

Join = Callable[[Tensor], Tensor]
"""A join turns a part's means of `g` and `g · x_hat` into the whole tensor's, where `g` is the
gradient of `x_hat`. Both are flat and float64, with a pair for each group."""


class Part:
    """A tensor's checked part. Statistics are float64, with (mean, variance) on the last axis."""

    def __init__(
        self,
        record: type[Operator],
        arrays: OptionalTensors,
        attributes: Attributes,
        out_dtype: torch.dtype | None = None,
        inplace: bool = False,
    ) -> None:
        given = present(arrays)
        casts, autocast_dtype = policy.under_autocast(record, given, attributes)
        op = arguments.check(record, given | casts, attributes)
        assert isinstance(op, OverPositions)
        self.arrays, self._inplace = op.in_slots(given | casts), inplace
        arguments.check_result(op, self.arrays, out_dtype, inplace)
        self.op, x = op, self.arrays["x"]
        self._dtype = out_dtype or (None if inplace else autocast_dtype) or x.dtype
        self.call: TorchCall | None = None
        if routes.choose(x, self.arrays.values()) is routes.KERNEL:
            call = planning.call_for(record, self.arrays, op.attributes, self._dtype, None)
            self.call = None if routes.why_unsupported(x) else call  # Binding may reject a GPU.
        self.shape, self.count = parts.extents(op, x.shape)

    @torch.no_grad()
    def measure(self) -> Tensor:
        x = self.arrays["x"]
        if self.call:
            found = self.call.split.measure(self.arrays)
        elif x.numel() == 0:
            found = x.new_zeros((*self.shape, 2), dtype=torch.float64)
        else:
            found = torch.stack(self.op.statistics_formula(primitives, _doubles(self.arrays)), -1)
        statistics: Tensor = found.reshape(*self.shape, 2)
        return statistics

    def apply(self, statistics: Tensor, join: Join | None = None) -> Tensor:
        """Normalizes the part. Without `join`, the statistics are constants to gradients.

        The backward pass calls `join` exactly once: with or without kernels, on an empty part,
        and whichever tensors need a gradient. So it may be a collective.
        """
        x = self.arrays["x"]
        if self.call:
            tensors = [self.arrays[name] for name in self.call.problem.inputs]
            y = _ByKernels.apply(
                self.call, statistics.flatten(), join or torch.zeros_like, *tensors
            )
        else:
            if join:
                trained = {n: t for n, t in self.arrays.items() if self.op.slots[n].trained}
                y = _ByFormula.apply(self.op, tuple(trained), statistics, join, *trained.values())
            else:
                y = _normalized(self.op, self.arrays, statistics)
            y = fallback.finish(self.op, x, {"y": y}, self._dtype, None)["y"]
        return x.copy_(y) if self._inplace else y


def _doubles(arrays: Tensors) -> Tensors:
    return {name: tensor.double() for name, tensor in arrays.items()}


def _normalized(op: OverPositions, arrays: Tensors, statistics: Tensor) -> Tensor:
    wide = _doubles(arrays)
    if wide["x"].numel() == 0:  # An empty part may have no groups. Each array gets a zero gradient.
        return wide["x"] + sum(array.sum() * 0 for array in wide.values())
    return op.formula_given(primitives, wide, *statistics.unbind(-1))


class _ByKernels(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: TorchCall, statistics: Tensor, join: Join, *tensors: Tensor
    ) -> Tensor:
        ctx.call, ctx.statistics, ctx.join = call, statistics, join
        named = call.split.apply(dict(zip(call.problem.inputs, tensors, strict=True)), statistics)
        ctx.save_for_backward(*call.kept(named))
        return named["y"]

    @staticmethod
    @torch.autograd.function.once_differentiable
    @_private.untraced
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        problem = ctx.call.problem
        named = dict(zip(problem.backward_plan.kept, ctx.saved_tensors, strict=True))
        named |= {"dy": dy, "statistics": ctx.statistics}
        found = ctx.call.split.backward(named, ctx.join, ctx.needs_input_grad[3])
        return None, None, None, *map(found.get, problem.inputs)


class _ByFormula(torch.autograd.Function):
    """The formula as one node. Autograd alone would skip `join` where x needs no gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        op: OverPositions,
        names: Sequence[str],
        statistics: Tensor,
        join: Join,
        *tensors: Tensor,
    ) -> Tensor:
        ctx.op, ctx.names, ctx.statistics, ctx.join = op, names, statistics, join
        ctx.save_for_backward(*tensors)
        # Autograd forbids changing a view that a custom function returns, as `relu_` would.
        return _normalized(op, dict(zip(names, tensors, strict=True)), statistics).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    @_private.untraced
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        arrays = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        return None, None, None, None, *_gradients(ctx.op, arrays, ctx.statistics, dy, ctx.join)


def _gradients(
    op: OverPositions, arrays: Tensors, statistics: Tensor, dy: Tensor, join: Join
) -> Sequence[Tensor]:
    """Returns each array's gradient, from dh = rstd · (g − mean(g) − x_hat · mean(g · x_hat))."""
    if dy.numel() == 0:
        join(statistics.new_zeros(statistics.numel()))
        return [torch.zeros_like(array) for array in arrays.values()]

    axis, grouped_rank = op.channel_axis, dy.ndim + 1

    def per_group(pairs: Tensor) -> list[Tensor]:
        return [per_channel(each, grouped_rank, axis) for each in pairs.unbind(-1)]

    mean, variance = per_group(statistics)
    rstd = torch.rsqrt(variance + op.eps)
    leaves = {name: array.detach().double().requires_grad_() for name, array in arrays.items()}
    with torch.enable_grad():
        fusion = op.fusion("float64")
        (h,) = op.evaluate(primitives, [fusion.before], leaves)
        x_hat = (primitives.split_axis(h, axis, statistics.shape[1]) - mean) * rstd
        y = op.after_norm(primitives, fusion, leaves, h, x_hat.reshape(h.shape))
    (g,) = torch.autograd.grad(y, x_hat, dy, retain_graph=True)
    reduced = [a for a in range(0 if op.pooled else 1, grouped_rank) if a != axis]
    own_means = torch.stack([g.mean(reduced), (g * x_hat).mean(reduced)], -1)
    mean_g, mean_g_x_hat = per_group(join(own_means.flatten()).view(statistics.shape))
    through_statistics = -(mean_g + x_hat * mean_g_x_hat)
    return torch.autograd.grad([y, x_hat], list(leaves.values()), [dy, through_statistics])


def accumulate(
    arrays: OptionalTensors, num_groups: int, previous: GroupStatistics[Tensor] | None
) -> GroupStatistics[Tensor]:
    part = Part(GroupNormOfPart, arrays, {"groups": num_groups, "eps": 0.0})
    if previous is not None:
        _check("group_statistics", "previous", previous, part)
    with torch.no_grad():
        return parts.extend(previous, part.count, part.measure(), torch.stack)


def normalize(
    arrays: OptionalTensors,
    attributes: Attributes,
    statistics: GroupStatistics[Tensor],
    out_dtype: torch.dtype | None,
    inplace: bool,
) -> Tensor:
    part = Part(GroupNormOfPart, arrays, attributes, out_dtype, inplace)
    _check("group_norm", "statistics", statistics, part)
    given = torch.stack([statistics.mean, statistics.variance], -1).detach().double()
    return part.apply(given)


def _check(function: str, name: str, statistics: object, part: Part) -> None:
    with arguments.argument_errors(function):
        x = arguments.describe("x", part.arrays["x"])
        parts.check(name, statistics, x, part.shape, arguments.describe)
