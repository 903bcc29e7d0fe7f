"""Each activation's value and slope. The compiler drops the one that a kernel does not use."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl


@triton.jit
def activate(z: tl.tensor, ACTIVATION: tl.constexpr) -> Any:
    if ACTIVATION is None:
        value, slope = z, tl.full(z.shape, 1.0, z.dtype)
    elif ACTIVATION == "relu":
        value, slope = tl.where(z < 0, 0.0, z), (z > 0).to(z.dtype)
    else:
        gate, gate_slope = _gate(z, ACTIVATION)
        value, slope = z * gate, gate + z * gate_slope
    return value, slope


@triton.jit
def _gate(z: tl.tensor, ACTIVATION: tl.constexpr) -> Any:
    if ACTIVATION == "silu":
        gate = 1 / (1 + tl.exp(-z))
        slope = gate * (1 - gate)
    elif ACTIVATION == "gelu":
        gate = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)  # sqrt(1 / 2)
        slope = tl.exp(-0.5 * z * z) * 0.3989422804014327  # 1 / sqrt(2 pi)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is the sigmoid of 2u, and the constant is 2 sqrt(2 / pi).
        gate = 1 / (1 + tl.exp((z + 0.044715 * z * z * z) * -1.5957691216057308))
        slope = gate * (1 - gate) * (1 + 3 * 0.044715 * z * z) * 1.5957691216057308
    else:
        # tanh(softplus(z)) is n / (n + 2) with n = e^z (e^z + 2). It rounds to 1 before z is 21.
        growth = tl.exp(tl.minimum(z, 21.0))
        inverse = 1 / (growth * (growth + 2) + 2)
        gate = growth * (growth + 2) * inverse
        slope = tl.where(z > 21, 0.0, 4 * (growth * inverse) * ((growth + 1) * inverse))
    return gate, slope
