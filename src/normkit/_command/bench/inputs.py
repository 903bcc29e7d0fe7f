"""Makes a workload's tensors, and checks normkit's answer on them.

A fast wrong answer must not be reported, so each workload is checked before it is timed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from normkit import _reference
from normkit._command.bench.workloads import EPS, FULL_SIZE, MOMENTS, ROWS, Workload
from normkit._command.bench.written_chains import FORMULAS, Results, as_tuple

# The reference is slow, so it sees the last groups, samples or slices, up to this many elements.
_CHECKED_ELEMENTS = 1 << 19
_CHANNELS_LAST_RESULTS = "group_norm", "batch_norm", "rms_norm", "local_response_norm", "normalize"

Calls = dict[str, Callable[[], Any]]
"""A contender has a call for each pass that it can run, by the name of the pass.

A call returns its own framework's tensors: the result, or after both passes the gradients.
"""


class Inputs(NamedTuple):
    x: Tensor
    # The arrays of the chain's steps follow the operator's own parameters.
    parameters: list[Tensor]
    dy: Tensor


@functools.lru_cache(1)
def _noise(shape: tuple[int, ...]) -> Tensor:
    return torch.randn((2, *shape), generator=torch.Generator().manual_seed(0))


def _as_operand(noise: Tensor, x: Tensor) -> Tensor:
    """Gives a full-size operand the input's layout, and moves any other to around 1.

    Snake divides by an operand, which so must be far from zero.
    """
    return torch.empty_like(x).copy_(noise) if noise.shape == x.shape else (noise / 4).exp()


def make_inputs(workload: Workload, device: str) -> Inputs:
    dtype = getattr(torch, workload.dtype)
    x, dy = (noise.to(device, dtype, copy=True) for noise in _noise(workload.shape))
    if workload.layout == "channels_last":
        layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
        x = x.contiguous(memory_format=layout)
        if workload.operator in _CHANNELS_LAST_RESULTS:  # dy has the layout of the result.
            dy = dy.contiguous(memory_format=layout)
    generator = torch.Generator().manual_seed(1)
    parameters = [torch.randn(shape, generator=generator) for shape in workload.parameter_shapes]
    parameters = [parameter.to(device, dtype) for parameter in parameters]
    if workload.written:
        parameters = [_as_operand(parameter, x) for parameter in parameters]
    for step, shape in zip(workload.steps, workload.step_shapes, strict=True):
        values = torch.randn(shape, generator=generator).to(device, dtype)
        parameters.append(torch.empty_like(x).copy_(values) if step in FULL_SIZE else values)
    return Inputs(x, parameters, dy)


def keywords(workload: Workload, arrays: Sequence[object]) -> dict[str, object]:
    """Returns the keywords of the chain's steps, given arrays in the order of `parameters`."""
    first_step = len(arrays) - len(workload.steps)
    named = dict(zip(workload.steps, arrays[first_step:], strict=True))
    if "scale" in named:
        named["modulation"] = named.pop("scale"), named.pop("shift")
    for name in "activation", "gate_first":
        if name in workload.attributes:
            named[name] = workload.attributes[name]
    return named


def _independent_axis(workload: Workload) -> int | None:
    """Returns an axis along which the input can be cut without changing the result, or None."""
    if workload.operator in MOMENTS:
        return 1
    if workload.operator == "normalize":
        return -1
    return workload.attributes.get("axis", 0)


def _error_of_written(formula: str, inputs: Inputs, results: Results, dx: Tensor) -> float:
    """Returns the error of a written chain, against the same formula in float64."""
    x = inputs.x.detach().double().requires_grad_()
    true = as_tuple(FORMULAS[formula](x, *(operand.double() for operand in inputs.parameters)))
    (true_dx,) = torch.autograd.grad(true, x, [inputs.dy.double()] * len(true))
    pairs = zip((*as_tuple(results), dx), (*true, true_dx), strict=True)
    errors = [
        (found - true).detach().abs().max() / true.detach().abs().max() for found, true in pairs
    ]
    return float(torch.stack(errors).max())


def error(workload: Workload, inputs: Inputs, y: Tensor, gradients: Sequence[Tensor]) -> float:
    """Returns the largest error of the result and the input gradient, over the true peak."""
    if workload.written:
        return _error_of_written(workload.written.formula, inputs, y, gradients[0])
    axis = _independent_axis(workload)
    if axis is None:
        units = 1
    elif workload.operator in MOMENTS:
        units = workload.groups
    else:
        units = workload.shape[axis]
    checked_units = min(max(units * _CHECKED_ELEMENTS // workload.size, 1), units)
    # In these operators the weight and the bias lie along another axis than the cut.
    keeps_vectors = workload.operator in (*ROWS, "normalize")

    def part(tensor: Tensor) -> NDArray[np.float64]:
        is_vector = tensor.ndim <= 1
        if axis is not None and not (is_vector and keeps_vectors):
            along = 0 if is_vector else axis
            length = tensor.shape[along] // units * checked_units
            tensor = tensor.narrow(along, tensor.shape[along] - length, length)
        return tensor.detach().cpu().double().numpy()

    arrays = [part(parameter) for parameter in inputs.parameters]
    attributes = {**workload.attributes, **keywords(workload, arrays)}
    names = ("g",) if workload.operator == "weight_norm" else ("weight", "bias")
    attributes.update(zip(names, arrays[: len(workload.parameter_shapes)], strict=False))
    if workload.operator in ROWS:
        attributes.update(normalized_shape=workload.shape[-1], eps=EPS)
    if workload.operator == "group_norm":
        attributes["num_groups"] = checked_units
    true_y, pullback = getattr(_reference, workload.operator)(part(inputs.x), **attributes)
    true_dx, *_ = pullback(part(inputs.dy))
    dx, *_ = gradients
    pairs = (y, true_y), (dx, true_dx)
    return float(np.max([abs(part(found) - true).max() / abs(true).max() for found, true in pairs]))
