"""Estimates what convolutions gain from channels-last, by their processor, dtype and kind.

A planar convolution on a CPU reorders its input and its result, and a channels-last one does not.
But that one first reorders a planar weight, and its arithmetic can be slower. Everything is
counted in the time of reordering one element. The rates were measured on single convolutions, and
then checked on the models of `normkit bench --models`.
"""

import math
from typing import NamedTuple

import torch
from torch.fx import Node

from normkit.torch._graph import operations
from normkit.torch._graph.values import dtype_of, needs_gradient, numel_of, shape_of, value
from normkit.torch._kernels import screened


class Rates(NamedTuple):
    """A dense convolution's extra cost channels-last, for each weight and each multiplication."""

    per_weight: float
    per_product: float


class _Kind(NamedTuple):
    instructions: str
    dtype: torch.dtype
    trains: bool
    is_sequence: bool = False


_ON_A_CPU = {
    _Kind("AVX512", torch.float32, trains=False): Rates(2, 1 / 500),
    _Kind("AVX512", torch.float32, trains=True): Rates(2, 1 / 500),
    _Kind("AVX512", torch.float32, trains=False, is_sequence=True): Rates(2, 0),
    _Kind("AVX512", torch.bfloat16, trains=False): Rates(1, 0),
    _Kind("AVX512", torch.bfloat16, trains=True): Rates(1, 0),
    _Kind("AVX2", torch.float32, trains=False): Rates(3, 1 / 300),
    _Kind("AVX2", torch.float32, trains=True): Rates(5, 1 / 100),
}

# The Python code of one conversion takes this long.
_PER_CONVERSION = 30_000
PER_POOLED_ELEMENT = 5
"""Max pooling gains this much for each element, since only channels-last has vector code."""


def rates_for(convolution: Node) -> Rates | None:
    """Returns None where the layout is better left alone, or has not been measured and screened."""
    dtype, is_sequence = dtype_of(convolution), len(shape_of(convolution)) == 3
    if not (value(convolution).is_cpu and screened.covers_processor(dtype)):
        return None
    instructions = torch.backends.cpu.get_cpu_capability()
    return _ON_A_CPU.get(_Kind(instructions, dtype, needs_gradient(convolution), is_sequence))


def convolution_gain(convolution: Node, x: Node, weight: Node, rates: Rates) -> float:
    """Returns the time that the convolution saves channels-last, which may be negative."""
    filters, activations = shape_of(weight), numel_of(x) + numel_of(convolution)
    is_pointwise, is_depthwise = math.prod(filters[2:]) == 1, filters[1] == 1
    if is_pointwise or is_depthwise:
        return activations
    is_transposed = "transpose" in operations.read(convolution).name
    products = numel_of(x if is_transposed else convolution) * math.prod(filters[1:])
    return activations - rates.per_weight * numel_of(weight) - rates.per_product * products


def conversion_cost(node: Node) -> float:
    return numel_of(node) + _PER_CONVERSION


def pays(gain: float) -> bool:
    return gain > 0
