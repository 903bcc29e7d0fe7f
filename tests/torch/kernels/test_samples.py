"""A sample of a weight shows any change to the whole of it, and any change to a small one."""

import pytest
import torch

from normkit.torch._kernels import samples
from normkit.torch._kernels.samples import Sample

LARGE = {
    "dense": lambda: torch.randn(64, 32, 3, 3),
    "channels-last": lambda: torch.randn(64, 3, 3, 32).permute(0, 3, 1, 2),
    "sliced": lambda: torch.randn(256, 128)[1::2, 7:90],
    "bfloat16": lambda: torch.randn(128, 128).bfloat16(),
}


@pytest.fixture(params=[True, False], ids=["CPU", "as on a GPU"], autouse=True)
def device(request, monkeypatch):
    monkeypatch.setattr(samples, "_is_addressable", lambda weight: request.param)


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("part", [slice(None), slice(8), slice(-8, None), slice(20, 30)], ids=str)
def test_a_change_to_many_rows_shows(name, part):
    weight = LARGE[name]()
    sample = Sample.of([weight])
    assert sample.matches([weight])
    weight[part] *= 2
    assert not sample.matches([weight])


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("place", [(5, 3), (41, 17), (-1, -1)], ids=str)
def test_a_change_to_the_whole_of_a_sparse_weight_shows(name, place):
    weight = LARGE[name]().zero_()
    weight[place] = -1
    sample = Sample.of([weight])
    weight *= 2
    assert not sample.matches([weight])


@pytest.mark.parametrize("shape", [(), (7,), (1, 9, 1, 1), (4, 4, 16, 16)])
def test_a_small_tensor_is_compared_whole(shape):
    weights = [torch.empty(0), torch.full((3,), torch.nan), torch.zeros(shape)]
    sample = Sample.joined([Sample.of(weights[:2]), Sample.of(weights[2:])])
    for value in weights[2].view(-1)[:: 1 + weights[2].numel() // 100]:
        value.add_(1)
        assert not sample.matches(weights)
        value.zero_()
    assert sample.matches(weights)


def test_what_lies_between_a_weights_elements_does_not_count():
    table = torch.randn(128, 256)
    weights = [table[:, ::2], table[0, :1].expand(100, 100)]
    sample = Sample.of(weights)
    table[:, 1::2] = 0
    assert sample.matches(weights)


def test_a_freed_weight_is_not_read(monkeypatch):
    monkeypatch.undo()
    weight = torch.ones(8)[2:]
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage freed"):
        Sample.of([weight])
