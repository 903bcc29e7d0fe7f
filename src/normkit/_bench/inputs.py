"""A workload's tensors, and the check of normkit's answer on them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from normkit import _reference
from normkit._bench.workloads import EPS, FULL_SIZE, MOMENTS, ROWS, Workload

# The reference is slow, so it sees the last groups, samples or slices, up to this many elements.
_CHECKED_ELEMENTS = 1 << 19
_CHANNELS_LAST_RESULTS = "group_norm", "batch_norm", "rms_norm", "local_response_norm", "normalize"


class Inputs(NamedTuple):
    x: Tensor
    parameters: list[Tensor]  # and then the arrays of the chain's steps
    dy: Tensor


@functools.lru_cache(1)
def _noise(shape: tuple[int, ...]) -> Tensor:
    return torch.randn((2, *shape), generator=torch.Generator().manual_seed(0))


def make_inputs(workload: Workload, device: str) -> Inputs:
    dtype = getattr(torch, workload.dtype)
    x, dy = (noise.to(device, dtype, copy=True) for noise in _noise(workload.shape))
    if workload.layout == "channels_last":
        layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
        x = x.contiguous(memory_format=layout)
        if workload.operator in _CHANNELS_LAST_RESULTS:  # dy is laid out as the result is
            dy = dy.contiguous(memory_format=layout)
    generator = torch.Generator().manual_seed(1)
    parameters = [torch.randn(shape, generator=generator) for shape in workload.parameter_shapes]
    parameters = [parameter.to(device, dtype) for parameter in parameters]
    for step, shape in zip(workload.steps, workload.step_shapes, strict=True):
        values = torch.randn(shape, generator=generator).to(device, dtype)
        parameters.append(torch.empty_like(x).copy_(values) if step in FULL_SIZE else values)
    return Inputs(x, parameters, dy)


def keywords(workload: Workload, arrays: Sequence[Any]) -> dict[str, Any]:
    """For the chain's steps, whose arrays are the last."""
    named = dict(zip(workload.steps[::-1], arrays[::-1], strict=False))
    pair = {"modulation": (named.pop("scale"), named.pop("shift"))} if "scale" in named else {}
    return (
        named
        | pair
        | {k: v for k, v in workload.attributes.items() if k in ("activation", "gate_first")}
    )


def error(workload: Workload, inputs: Inputs, y: Tensor, gradients: Sequence[Tensor]) -> float:
    """The largest error of the result and the input gradient, over the largest true value."""
    attributes = dict(workload.attributes)
    axis = {**dict.fromkeys(MOMENTS, 1), "normalize": -1}.get(
        workload.operator, attributes.get("axis", 0)
    )
    units = 1 if axis is None else attributes.get("num_groups", workload.shape[axis])
    kept = min(max(units * _CHECKED_ELEMENTS // workload.size, 1), units)

    def part(tensor: Tensor) -> Any:
        if axis is not None and (tensor.ndim > 1 or workload.operator not in (*ROWS, "normalize")):
            along = axis if tensor.ndim > 1 else 0
            length = tensor.shape[along] // units * kept
            tensor = tensor.narrow(along, tensor.shape[along] - length, length)
        return tensor.detach().cpu().double().numpy()

    arguments = [part(parameter) for parameter in inputs.parameters]
    attributes |= keywords(workload, arguments)
    arguments = arguments[: len(workload.parameter_shapes)]
    if workload.operator == "normalize":
        attributes["weight"] = arguments.pop()
    if workload.operator in ROWS:
        arguments.insert(0, workload.shape[-1])
        attributes["eps"] = EPS
    if workload.operator == "group_norm":
        del attributes["num_groups"]
        arguments.insert(0, kept)
    reference = getattr(_reference, workload.operator)
    expected, pullback = reference(part(inputs.x), *arguments, **attributes)
    pairs = (y, expected), (gradients[0], pullback(part(inputs.dy))[0])
    return float(np.max([abs(part(found) - true).max() / abs(true).max() for found, true in pairs]))
