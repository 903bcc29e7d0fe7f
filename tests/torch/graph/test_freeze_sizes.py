"""A packed weight suits every input size, and is kept once for each of oneDNN's layouts."""

from concurrent.futures import ThreadPoolExecutor

import breadth
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from normkit.torch import _private
from normkit.torch._kernels import packed, screened

pytestmark = pytest.mark.skipif(not packed.is_available(torch.float32), reason="nothing is packed")


@pytest.mark.parametrize(
    ("rank", "dtype", "instructions"),
    [
        (2, torch.float32, "ALL"),
        breadth.slow(2, torch.float32, "AVX2"),
        breadth.slow(2, torch.bfloat16, "ALL"),
        breadth.slow(3, torch.float32, "ALL"),
    ],
)
def test_no_size_makes_onednn_reorder_a_weight(rank, dtype, instructions, python):
    if not packed.is_available(dtype):
        pytest.skip("this dtype is not packed")
    count, layers = 16, 6 if rank == 2 else 4
    code = f"import reorders, torch; reorders.report({rank}, {dtype}, {count})"
    printed = python(code, ONEDNN_MAX_CPU_ISA=instructions)
    assert printed.count("exec,cpu,convolution") == count * layers
    assert printed.count("exec,cpu,reorder") == 0


def layer_of(weight):
    geometry = screened.geometry_of(weight.shape, 1, False, 1, "same", 1)
    return packed.pack(weight, None, geometry)


def test_ever_new_sizes_keep_one_copy_and_a_bounded_table(monkeypatch):
    monkeypatch.setattr(packed, "_MOST_SIZES", 4)
    layer = layer_of(weight := torch.randn(16, 16, 3, 3) / 12)  # It has only one layout.
    inputs = [torch.randn(1, 16, side, side) for side in range(3, 19)]
    with ThreadPoolExecutor(4) as pool:
        copies = list(pool.map(layer.weight.for_input, inputs))
    assert copies[0].is_mkldnn and len(set(map(id, copies))) == 1
    for x in inputs:
        assert_close(packed.packed_convolution(x, layer), F.conv2d(x, weight, padding=1))
    assert len(layer.weight._by_size) <= 4 and len(layer.weight._copies) == 1


def test_a_known_size_is_neither_packed_nor_unpacked_again(monkeypatch):
    layer = layer_of(weight := torch.randn(16, 16, 3, 3) / 12)
    inputs = [torch.randn(1, 16, side, side) for side in (2, 6, 1)]  # Only 6 has been screened.
    assert [layer.weight.for_input(x).is_mkldnn for x in inputs] == [False, True, False]
    monkeypatch.setattr(_private.onednn, "pack", None)
    monkeypatch.setattr(torch.Tensor, "to_dense", None)
    for x in inputs:
        assert_close(packed.packed_convolution(x, layer), F.conv2d(x, weight, padding=1))
