"""A large fresh output gets huge pages, but never more than one that is slow."""

import mmap
import sys
from unittest import mock

import numpy as np
import pytest

import normkit.numpy as nk
from normkit._cpu import pages
from normkit._cpu.pages import HUGE_PAGE, SMALLEST_OUTPUT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux takes the advice.")


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(pages, "_paused_until", 0.0)


@pytest.fixture
def fresh():
    """Bytes that nothing has touched. They hold seven whole huge pages, and two parts."""
    whole = np.frombuffer(mmap.mmap(-1, 10 * HUGE_PAGE, mmap.MAP_PRIVATE), np.uint8)
    return whole[-whole.ctypes.data % HUGE_PAGE + 64 :][: 8 * HUGE_PAGE]


def mapped_pages(array, seconds, threads=2, succeeds=True, now=0.0):
    """Returns the offsets of the pages that `populate` maps, if they take these times in turn."""
    durations, clock = iter(seconds), [now]

    def take_time(page):
        clock[0] += next(durations)
        return succeeds

    with (
        mock.patch.object(pages, "perf_counter", side_effect=lambda: clock[0]),
        mock.patch.object(pages, "_map_huge_page", side_effect=take_time) as map_page,
    ):
        pages.populate(array.ctypes.data, array.nbytes, threads)
    return [call.args[0] - array.ctypes.data for call in map_page.call_args_list]


def test_quick_pages_fill_the_output_and_nothing_beside_it(fresh):
    assert mapped_pages(fresh, [1e-4] * 7) == [n * HUGE_PAGE - 64 for n in range(1, 8)]


def test_the_first_slow_page_is_the_last(fresh):
    assert len(mapped_pages(fresh, [1e-4, 1e-4, 2e-3, 1e-4])) == 3


def test_a_slow_page_pauses_the_advice_for_all_but_large_outputs(fresh, monkeypatch):
    assert len(mapped_pages(fresh, [5e-3])) == 1
    assert not mapped_pages(fresh, [0] * 7, now=0.1)
    assert len(mapped_pages(fresh, [0] * 7, now=0.11)) == 7
    monkeypatch.setattr(pages, "LARGE_OUTPUT", fresh.nbytes)
    assert len(mapped_pages(fresh, [0] * 7, now=0.1)) == 7


def test_many_threads_are_left_to_fault_in_small_pages(fresh):
    assert len(mapped_pages(fresh, [1e-4] * 7, threads=64)) == 1


def test_a_refusal_ends_the_advice(fresh):
    assert len(mapped_pages(fresh, [0] * 7, succeeds=False)) == 1


def test_memory_in_use_gets_no_advice(fresh):
    fresh[:] = 1
    assert not mapped_pages(fresh, [0] * 7)


def test_a_page_is_mapped_and_keeps_its_values(fresh):
    first = HUGE_PAGE - 64
    fresh[first] = 7
    if not all(pages._map_huge_page(fresh.ctypes.data + first + n * HUGE_PAGE) for n in (0, 1)):
        pytest.skip("This Linux lacks huge pages, or cannot populate them.")
    assert fresh[first] == 7
    assert pages._is_resident(fresh.ctypes.data + first + HUGE_PAGE)


@pytest.mark.parametrize("size", [SMALLEST_OUTPUT - 4096, SMALLEST_OUTPUT])
def test_only_a_large_output_is_populated(size, launches):
    x = np.ones((size // 4096, 1024), np.float32)
    with mock.patch.object(pages, "populate", wraps=pages.populate) as populate:
        y = nk.rms_norm(x, 1024, eps=0.0)
    expected = [(y.ctypes.data, size)] if size >= SMALLEST_OUTPUT else []
    assert [call.args[:2] for call in populate.call_args_list] == expected
    assert np.array_equal(y, x) and len(launches) == 1
