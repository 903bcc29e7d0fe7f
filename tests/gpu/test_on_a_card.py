"""What only real hardware can show."""

import cases
import pytest
import torch
from cases import assert_accurate
from torch_cases import (
    NATIVE,
    differentiate,
    expected,
    function_of,
    leaves,
    results,
    to_array,
    to_tensor,
)

import normkit.torch.functional as F

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
one_per_kernel = pytest.mark.parametrize("case", cases.ONE_PER_KERNEL + cases.LARGE[:3], ids=str)


@one_per_kernel
def test_graph_capture_on_a_side_stream(case, programs):
    arrays, dy = case.arrays()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        tensors, upstream = leaves(arrays, "cuda"), torch.zeros_like(to_tensor(dy, "cuda"))
        differentiate(function_of(case), tensors, upstream)
    stream.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        found = differentiate(function_of(case), tensors, upstream)
    upstream.copy_(to_tensor(dy))
    graph.replay()
    assert_accurate([to_array(tensor) for tensor in found], expected(case, arrays, dy))
    assert len(programs) == 4


@one_per_kernel
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one(case):
    assert_accurate(results(case, *case.arrays(), device="cuda:1"), expected(case, *case.arrays()))
    assert torch.cuda.current_device() == 0


@one_per_kernel
def test_autocast_gives_pytorchs_dtype(case):
    tensors = leaves(case.arrays("float16")[0], "cuda")
    with torch.autocast("cuda"):
        assert function_of(case)(*tensors).dtype == function_of(case, NATIVE)(*tensors).dtype


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.group_norm(x, 2),
        lambda x: F.local_response_norm(x, 5, 1.0),
        lambda x: F.renorm(x, 2, 0, 1.0),
    ],
)
def test_past_two_to_the_31_elements(function):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")
    x = torch.randn(2049, 16, 1 << 16, dtype=torch.float16, device="cuda", requires_grad=True)
    whole = differentiate(function, [x], x.detach())
    last = differentiate(function, [x[-1:].detach().requires_grad_()], x.detach()[-1:])
    torch.testing.assert_close([tensor[-1:] for tensor in whole], last)
