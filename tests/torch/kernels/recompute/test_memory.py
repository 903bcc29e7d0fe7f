"""Where dropped results live, and what that does to the process."""

import contextlib
import sys
import weakref

import pytest
import torch

import normkit.torch.functional as F
from normkit.torch import recompute
from normkit.torch._kernels.recompute import buffers
from normkit.torch._tools.memory import allocated

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="buffers serve only on Linux")


def layers(x, results):
    for _ in range(6):
        y = F.group_norm(x, 2, activation="silu")
        results.append(y.data_ptr())
        x = y.sin()
        del y
    return x.sum()


def test_results_share_a_buffer_that_goes_with_the_backward_pass():
    x, addresses = torch.randn(2, 4, 10_000, requires_grad=True), []
    (true,) = torch.autograd.grad(layers(x, []), x)
    with recompute():
        loss, pool = layers(x, addresses), weakref.ref(buffers.pool())
    assert pool().most_lent == x.nbytes and pool().lent == 0 and len(set(addresses)) == 1
    assert torch.equal(torch.autograd.grad(loss, x)[0], true)
    assert pool() is None


@pytest.mark.filterwarnings("ignore:recompute.. saved no memory")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_buffer_is_not_reused_while_anything_reads_it(layout):
    def results(saving):
        torch.manual_seed(0)
        found = []
        with saving():
            for index, rows in enumerate([90, 70, 80, 90, 100, 70, 110, 70]):
                x = torch.randn(2, 8, rows, 64).to(memory_format=layout).requires_grad_()
                y = F.instance_norm(x)
                found.append(y.detach()[1].numpy() if index % 3 == 2 else y.detach().numpy().copy())
        return [torch.from_numpy(each) for each in found]

    torch.testing.assert_close(results(recompute), results(contextlib.nullcontext), rtol=0, atol=0)


def test_a_buffer_counts_as_allocated():
    x = torch.randn(2, 4, 10_000, requires_grad=True)

    @recompute()
    def forward():
        y = F.group_norm(x, 2)
        return y, y.sin().sum()

    assert allocated(forward, "cpu").kept // x.nbytes == 1


@pytest.mark.slow
def test_the_peak_of_the_process_falls(python):
    code = """
        import contextlib, os, torch, normkit.torch as nk
        from torch import nn
        from normkit.torch._tools.memory import process_peak
        layer = lambda: nn.Sequential(nn.GroupNorm(4, 16), nn.ReLU(), nn.Conv3d(16, 16, 3, 1, 1))
        model, saving = nn.Sequential(*(layer() for _ in range(16))), contextlib.nullcontext
        if os.environ["WAY"] == "recompute":
            model, saving = nk.patch(model), nk.recompute

        def train(size):
            for _ in range(2):
                with saving():
                    loss = model(torch.randn(2, 16, size, size, size)).square().mean()
                loss.backward()

        train(8)
        print(process_peak(lambda: train(40)))
    """
    assert int(python(code, WAY="recompute")) < 0.7 * int(python(code, WAY="eager"))
