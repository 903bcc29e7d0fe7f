"""Spectral norm's power iteration."""

import numpy as np
import pytest
import torch
from cases import assert_accurate
from torch import nn

import normkit.numpy as nk
import normkit.torch
from normkit import _reference


def test_power_iteration_finds_the_largest_singular_value():
    weight = np.random.default_rng(0).standard_normal((4, 6, 3))
    ours, true = ([np.ones(6), np.ones(12)] for _ in range(2))
    y = nk.spectral_norm(weight, *ours, 200, axis=1)
    assert_accurate(
        [y, *ours], [_reference.spectral_norm(weight, *true, 200, axis=1)[0], *true], "float64"
    )
    assert np.linalg.norm(np.moveaxis(y, 1, 0).reshape(6, 12), 2) == pytest.approx(1)
    with pytest.raises(ValueError, match=r"v has shape \(6,\), expected \(12,\)"):
        nk.spectral_norm(weight, ours[0], ours[0], axis=1)
    with pytest.raises(ValueError, match="v is all zeros"):
        nk.spectral_norm(weight, np.zeros(6), np.zeros(12), axis=1)


def test_a_spectrally_normalized_layer_of_zeros_stays_finite_and_learns():
    layer = nn.Linear(3, 2)
    nn.init.zeros_(layer.weight)
    normkit.torch.parametrizations.spectral_norm(layer, n_power_iterations=20)
    assert not layer.weight.any()
    layer(torch.ones(3)).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1)
