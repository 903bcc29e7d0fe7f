"""Runs the kernels on arrays that touch a protected page. One byte too far ends the process."""

import ctypes
import itertools
import math
import mmap

import cases
import layer_cases
import numpy as np
from numpy_cases import results

import normkit
from normkit import _cpu, _ops
from normkit._command.check import layers
from normkit._core import dispatch
from normkit._core.call import Call
from normkit._core.slots import ArraySpec
from normkit._cpu import bind, layout, program, schedule_transposition, target
from normkit._ops.lowering import lower
from normkit.numpy._memory import DTYPES, NumpyMemory

LANES = target.VECTOR_BITS // 32

mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(shape, strides, dtype, at_end):
    length = math.prod(shape) * dtype.itemsize
    usable = (length // mmap.PAGESIZE + 1) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, usable + 2 * mmap.PAGESIZE), np.uint8)
    for guard in 0, mmap.PAGESIZE + usable:
        assert mprotect(memory.ctypes.data + guard, mmap.PAGESIZE, 0) == 0
    offset = usable - length if at_end else 0
    return np.ndarray(shape, dtype, memory, mmap.PAGESIZE + offset, strides)


_BASE = np.zeros(1 << 12, np.uint8)  # Every workspace starts here, and holds only the arguments.
_MALLOC = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(lambda size: _BASE.ctypes.data)
_FREE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda address: None)


def guard_workspace(at_end, alive):
    """Give each table of a one-thread run memory of its own, between protected pages."""

    def lay_out_tables(run, reserved_bytes):
        assert not reserved_bytes  # A call with a pullback has statistics of its own.
        variant = layout.variant_of(run)
        words = variant.fields().for_control["statistics"].word + len(variant.array_order)
        start = -(-(_BASE.ctypes.data + 8 * words) // target.CACHE_LINE) * target.CACHE_LINE
        tables = [
            guarded((size,), None, np.dtype("u1"), at_end)
            for size in program.table_bytes(run).values()
        ]
        for table in tables:
            table[:] = 0xFF  # A value that is read before it is written is then a NaN.
        alive.extend(tables)
        places = [word for table in tables for word in (table.ctypes.data - start, 0)]
        return program.Workspace(places, shared_bytes=0, private_bytes=0)

    normkit.set_num_threads(1)
    program.lay_out_tables = lay_out_tables
    program.allocation_functions = lambda: [
        ctypes.cast(f, ctypes.c_void_p).value for f in (_MALLOC, _FREE)
    ]


def guard_allocations(at_end):
    def allocator(_, shape, strides, name):
        byte_strides = [stride * DTYPES[name].itemsize for stride in strides]
        return lambda: guarded(shape, byte_strides, DTYPES[name], at_end)

    NumpyMemory.allocator = allocator
    dispatch.clear()  # A planned call keeps its allocators.


def place(array, at_end):
    copy = guarded(array.shape, array.strides, array.dtype, at_end)
    copy[...] = array
    return copy


def check(case, dtype, at_end):
    guard_allocations(at_end)
    guard_workspace(at_end, alive := [])
    arrays, dy = case.arrays(dtype)
    found = results(case, [place(array, at_end) for array in arrays], place(dy, at_end))
    cases.assert_accurate(found[:1], case.expected(arrays, dy)[:1], dtype)
    assert alive


def check_transposing(shape, at_end):
    """A channels-last input with a planar result, which NumPy's front end never asks for."""
    case, memory = cases.instance_norm(shape, channels_last=True), NumpyMemory()
    check(case, "float32", at_end)
    guard_workspace(at_end, alive := [])
    (x, *_), dy = case.arrays()
    specs = {"x": ArraySpec(shape, "float32", "cpu")}
    op = _ops.InstanceNorm.check(specs, training=True, momentum=0.1, eps=1e-5, unbiased=False)
    problem = lower(op, op.in_slots(specs), memory.strides(x), (0, 1, 2), "float32")
    call, planar = Call(problem, memory, _cpu, {"x": x}), guarded(shape, None, dy.dtype, at_end)
    planar[...] = dy
    named = call.forward({"x": x})
    found = named["y"], call.backward(named | {"dy": planar}, True)["x"]
    cases.assert_accurate(found, case.expected([x, None, None], dy)[:2])
    assert alive and named["y"].flags.c_contiguous


def run_tails(lengths, dtypes):
    """Returns how many cases it has checked."""
    count = 0
    for n, dtype, at_end in itertools.product(lengths, dtypes, [True, False]):
        for case in (
            cases.group_norm((2, 3, n), 3),
            cases.group_norm((2, n, 5), 1, channels_last=True),
            cases.group_norm((3, n), 1),
            cases.lrn((2, 4, n), 3),
            cases.lrn((2, n, 3), 4, channels_last=True),
            cases.lrn((1, n, 700 // n + 1), 3, channels_last=True),
            cases.renorm((3, n), 2, 1),
            cases.weight_norm((3, n), 0),
            cases.group_norm((2, 2, n), 1, lengths=[n // 2, n], modulated=True),
            cases.batch_norm((2, 3, n)),
            cases.batch_norm((3, n), training=False),
            cases.rows("add_layer_norm", (3, n)),
            cases.rows("rms_norm", (2, 3, n), channel_axis=1),
            cases.spectral_norm((3, n), 0),
            cases.group_norm((2, 4, n), 2, "silu", extras=("offset", "shortcut")),
            cases.batch_norm((3, n), activation="relu", extras=("shortcut",)),
            cases.rows("rms_norm", (2, 3, n), gate_first=True, extras=("gate",), modulated=True),
            cases.normalize((2, 3, n), 2, 1, "silu"),
        ):
            check(case, dtype, at_end)
            count += 1
        source = guarded((n, 2**15 // n + 1), None, DTYPES[dtype], at_end).T
        copy, memory = guarded(source.shape, None, DTYPES[dtype], at_end), NumpyMemory()
        if n > 1:
            schedule = schedule_transposition(copy.shape, memory.strides(source), (n, 1), dtype)
            bind(schedule, memory)({"y": copy, "x": source})
    return count


def run_convolutions(count, with_steps):
    """Every other layer is cut for 64 threads, and one thread does all of its tasks."""
    make_arrays, schedule = layers.make_arrays, _cpu.schedule_convolution
    for seed, at_end in itertools.product(range(count), [True, False]):
        layers.make_arrays = lambda sample, at_end=at_end: {
            name: place(array, at_end) for name, array in make_arrays(sample).items()
        }
        threads = 64 if seed % 2 else 1
        _cpu.schedule_convolution = lambda *given, n=threads: schedule(*given[:2], n)
        guard_allocations(at_end)
        guard_workspace(at_end, alive := [])
        for draw in layer_cases.drawn, layer_cases.drawn_direct:
            layer_cases.assert_accurate(draw(seed, with_steps))
        assert alive
    return count


def run_training(count, with_steps):
    """Half of the layers are cut for 64 threads, and one thread does all of their tasks."""
    schedules = {n: getattr(_cpu, n) for n in ("schedule_convolution", "schedule_weight_gradient")}
    samples = [layer_cases.drawn_training(seed, with_steps) for seed in range(count)]
    samples += layer_cases.LONGEST[:2] if with_steps else []
    for (index, sample), at_end in itertools.product(enumerate(samples), [True, False]):
        threads = 64 if index // 2 % 2 else 1
        for name, schedule in schedules.items():
            setattr(_cpu, name, lambda *given, f=schedule, n=threads: f(*given[:2], n))
        guard_allocations(at_end)
        guard_workspace(at_end, alive := [])
        arrays = layer_cases.training_arrays(sample)
        placed = {name: place(array, at_end) for name, array in arrays.items()}
        layer_cases.assert_trains_accurately(sample, placed)
        assert alive
    return count


def run_some_tails():
    return run_tails([2, LANES - 1, LANES + 1, 8 * LANES + 3], ["float32"])


def run_every_tail():
    # Every tail of a brief row, and of a row long enough for the unrolled loop.
    lengths = [*range(1, 2 * LANES + 1), *range(8 * LANES + 1, 12 * LANES + 2)]
    count = run_tails(lengths, ["float32", "bfloat16"])
    for case, at_end in itertools.product(cases.LARGE, [True, False]):  # blocks, merges and totals
        check(case, "float32", at_end)
    for shape, at_end in itertools.product([(3, 1027, 43), (2, 45, 1545)], [True, False]):
        check_transposing(shape, at_end)
    return count
