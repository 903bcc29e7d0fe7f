"""Results that never leave a graph without gradients take turns in a few buffers."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from convolved import CHANNELS, block, check, linked, sample
from graphs import compiled
from torch.testing import assert_close

from normkit.torch._kernels import scratch

SIZE = 48, 48  # A result is then large enough for a buffer.


@pytest.fixture
def leases(monkeypatch):
    """A weak reference to the buffer of each result that has got one."""
    seen, lend = [], scratch.Scratch.lend

    def record(self, size):
        lease = lend(self, size)
        seen.append(weakref.ref(lease.obj))
        return lease

    scratch.release()
    monkeypatch.setattr(scratch.Scratch, "lend", record)
    return seen


def deep(m, x):
    for _ in range(4):
        x = linked(m, x)
    return x


def served(model, **options):
    return torch.no_grad()(compiled(model, convolutions="fused", **options))


def alive(leases):
    return {id(each()) for each in leases if each() is not None}


def test_a_frozen_model_keeps_two_buffers_until_it_is_freed(leases, launches):
    model, x = block(deep), sample(*SIZE)
    run = served(model, freeze=True)
    for _ in range(2):
        check(model, x, launches=launches, layers=8, run=run)
    assert len(leases) == 2 * 7 and len(alive(leases)) == 2
    del model, run
    gc.collect()
    assert not alive(leases)


def test_without_freeze_the_buffers_last_one_call(leases, launches, monkeypatch):
    made, buffer = [], scratch._Buffer
    monkeypatch.setattr(scratch, "_Buffer", lambda memory: made.append(1) or buffer(memory))
    check(block(deep), sample(*SIZE), launches=launches, layers=8)
    assert (len(leases), len(made)) == (7, 2) and not alive(leases)


def test_small_results_that_live_long_hold_no_large_buffers(leases, launches):
    def video(m, frames):
        return torch.stack([m.a(F.max_pool2d(m.b(frame), 3)) for frame in frames.split(1)])

    model = block(video)
    check(model, sample(200, 200, samples=6), launches=launches, layers=12, freeze=True)
    sizes = {id(each()): each().nbytes for each in leases if each() is not None}
    assert len(leases) >= 12 and sum(sizes.values()) <= 3 * max(sizes.values())


def test_buffers_grow_with_the_input_and_all_graphs_share_them(leases, launches):
    model = block(deep)
    run = served(model, freeze=True)
    for sizes in SIZE, (70, 50), (50, 60), (90, 50):
        check(model, sample(*sizes), launches=launches, layers=8, run=run)
    assert len(alive(leases)) == 2


@pytest.mark.parametrize(
    "leaving",
    [
        lambda m, h: h,
        lambda m, h: h[:, 1:].mT,
        lambda m, h: h.contiguous(),
        lambda m, h: h.cumsum_(1),
        lambda m, h: m.norm(h),  # The norm writes over h.
        lambda m, h: (m.b(h), h),
    ],
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_result_that_leaves_is_an_ordinary_tensor(leaving, channels_last, leases):
    model = block(lambda m, x: leaving(m, linked(m, x)))
    x = sample(*SIZE, channels_last=channels_last)
    found = served(model, freeze=True)(x)
    assert leases
    for tensor in found if isinstance(found, tuple) else [found]:
        assert tensor.untyped_storage().resizable()
    assert_close(found, model(x), atol=1e-4, rtol=1e-4)


def test_a_buffer_that_a_tensor_still_uses_is_not_lent_again():
    new = scratch.using(scratch.allocator((scratch.SMALLEST,), (1,), torch.float32))
    buffers = scratch.Scratch()
    view = new(buffers)[5:]
    address = view.data_ptr() - 5 * view.itemsize
    assert new(buffers).data_ptr() != address
    del view
    assert new(buffers).data_ptr() == address


def test_nothing_that_autograd_saves_lies_in_a_buffer(leases):
    model = block(lambda m, x, gain: m.b(m.a(x)) * gain).requires_grad_(False)
    x, gain = sample(*SIZE), torch.ones(CHANNELS, 1, 1, requires_grad=True)
    run = compiled(model, convolutions="fused", freeze=True)
    losses = [run(each, gain).mean() for each in (x, 2 * x)]
    assert len(leases) == 2
    true = torch.autograd.grad(model(x, gain).mean(), gain)
    assert_close(torch.autograd.grad(losses[0], gain), true)


def test_threads_that_call_at_once_have_buffers_of_their_own(leases):
    meeting = threading.Barrier(3, timeout=60)

    @torch.compiler.allow_in_graph
    def meet(x):
        if threading.current_thread() is not threading.main_thread():
            meeting.wait()
        return x + 0

    def with_a_pause(m, x):
        h = m.a(x)
        return m.b(F.silu(h) + meet(x))

    model, inputs = block(with_a_pause), [sample(*SIZE) for _ in range(3)]
    run = served(model, freeze=True)
    true = [run(x) for x in inputs]
    leases.clear()
    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(run, inputs))
    assert_close(found, true, rtol=0, atol=0)
    assert len(alive(leases)) == len(leases) >= 3
