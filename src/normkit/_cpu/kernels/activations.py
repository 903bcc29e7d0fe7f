"""Each activation's value and slope. LLVM drops the one that a formula does not use."""

import math

from normkit._cpu.simd.functions import at_least, at_most, exp, normal_distribution
from normkit._cpu.simd.vector import Vector, where


def _identity(z: Vector) -> tuple[Vector, Vector]:
    return z, z.like(1.0)


def _relu(z: Vector) -> tuple[Vector, Vector]:
    return at_least(z, 0), where(z > 0, z.like(1.0), 0)


def _silu(z: Vector) -> tuple[Vector, Vector]:
    denominator = 1 + exp(z, -1)
    gate = 1 / denominator
    return z / denominator, gate * (1 + z * (1 - gate))


def _gelu(z: Vector) -> tuple[Vector, Vector]:
    gate, density = normal_distribution(z)
    return z * gate, gate + z * density


def _gelu_tanh(z: Vector) -> tuple[Vector, Vector]:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u.
    linear = 2 * math.sqrt(2 / math.pi)
    cubic = linear * 0.044715
    gate = 1 / (1 + exp(z * (linear + cubic * (z * z)), -1))
    return z * gate, gate + z * gate * (1 - gate) * (linear + 3 * cubic * (z * z))


def _mish(z: Vector) -> tuple[Vector, Vector]:
    # tanh(softplus(z)) is n / (n + 2) with n = e^z (e^z + 2). It rounds to 1 before z is 21.
    clipped = at_most(z, 21)
    growth = exp(clipped)
    n = growth * (growth + 2)
    inverse = 1 / (n + 2)
    gate = n * inverse
    return z * gate, gate + 4 * clipped * (growth * inverse) * ((growth + 1) * inverse)


ACTIVATIONS = {
    "none": _identity,
    "relu": _relu,
    "silu": _silu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "mish": _mish,
}
