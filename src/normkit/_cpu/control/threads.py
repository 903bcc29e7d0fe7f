"""Generates the code that hands a launch's shares to an OpenMP runtime's threads, or normkit's own.

Share `i` goes to thread `i` each time, so that a thread finds its blocks in its own cache. The
first shares go to the *team*, which is the caller and OpenMP's threads, and any others to the pool.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from normkit._cpu import target
from normkit._cpu.simd import instructions
from normkit._cpu.simd.frame import WORDS, loop
from normkit._cpu.simd.vector import I32, I64
from normkit._threads import MOST_THREADS

ENTRY = ir.FunctionType(ir.VoidType(), [I64, I64, I64, I64, WORDS])
"""A kernel's `entry(share, shares, step, tasks, arguments)` does one share of a launch."""

_VOID = ir.VoidType()

# A worker of the pool has a seat of these words, padded so that no two share a cache line.
_STATE, _LOCK, _WORK, _SHARE = range(4)
_SEAT_WORDS = 16
_IDLE, _ASLEEP, _CALLED, _WORKING = map(I64, range(4))
# An idle worker offers its core this often before it sleeps, which takes a few hundred µs.
_POLLS = 1000
_YIELD = "SwitchToThread" if target.IS_WINDOWS else "sched_yield"
# A team's idle members spin, and use up a CPU quota. So a team has at most this many threads for
# each one that the call may use.
_MOST_MEMBERS_PER_THREAD = 2


class OpenMP(NamedTuple):
    """The addresses of a runtime's functions, or 0. With all 0, normkit's own pool serves."""

    omp_get_thread_num: int = 0
    omp_get_num_threads: int = 0
    omp_get_max_threads: int = 0
    GOMP_parallel: int = 0
    # Intel's runtime for Windows lacks GNU's interface. The names of these start with two "_".
    kmpc_fork_call: int = 0
    kmpc_push_num_threads: int = 0
    kmpc_global_thread_num: int = 0


class Work(NamedTuple):
    """A launch, as the words that its threads read."""

    entry: ir.Value
    shares: ir.Value
    step: ir.Value
    tasks: ir.Value
    arguments: ir.Value
    openmp: ir.Value  # This is the address of the words of an `OpenMP`.
    team_size: ir.Value


def at(builder: ir.IRBuilder, words: ir.Value, index: int) -> ir.Value:
    return builder.gep(words, [I64(index)])


def read(builder: ir.IRBuilder, words: ir.Value, count: int) -> list[ir.Value]:
    return [builder.load(at(builder, words, index)) for index in range(count)]


def call(builder: ir.IRBuilder, address: ir.Value, result: ir.Type, *values: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(builder.inttoptr(address, signature.as_pointer()), values)


def _function(
    module: ir.Module, name: str, *parameters: ir.Type, result: ir.Type = _VOID
) -> ir.IRBuilder:
    function = ir.Function(module, ir.FunctionType(result, parameters), name)
    function.linkage = "internal"
    function.attributes.add("nounwind")
    return ir.IRBuilder(function.append_basic_block())


def _global(module: ir.Module, name: str, value: ir.Constant) -> ir.GlobalVariable:
    variable = ir.GlobalVariable(module, value.type, name)
    variable.linkage, variable.initializer, variable.align = "internal", value, 8 * _SEAT_WORDS
    return variable


def _work(builder: ir.IRBuilder, words: ir.Value) -> Work:
    return Work(*read(builder, words, len(Work._fields)))


def _openmp(builder: ir.IRBuilder, address: ir.Value) -> OpenMP:
    return OpenMP(*read(builder, builder.inttoptr(address, WORDS), len(OpenMP._fields)))


def _is(builder: ir.IRBuilder, value: ir.Value, other: ir.Value) -> ir.Value:
    return builder.icmp_signed("==", value, other)


def _do_share(builder: ir.IRBuilder, work: Work, share: ir.Value) -> None:
    arguments = builder.inttoptr(work.arguments, WORDS)
    call(builder, work.entry, _VOID, share, work.shares, work.step, work.tasks, arguments)


@contextmanager
def _repeat_while(builder: ir.IRBuilder, condition: Callable[[], ir.Value]) -> Iterator[None]:
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition(), body, end)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(end)


def define_team_size(module: ir.Module) -> ir.Function:
    """Generates `team_size(openmp, threads)` for a call that may use `threads` threads.

    GNU's runtime ends the threads that a smaller team leaves out, and starts them again for a
    larger one. So its team has the size that the framework's own operators ask for, or else is the
    caller alone. The size does not depend on the number of shares, for the same reason.
    """
    builder = _function(module, "team_size", I64, I64, result=I64)
    address, threads = builder.function.args
    openmp = _openmp(builder, address)
    with builder.if_then(_is(builder, threads, I64(1))):
        builder.ret(I64(1))
    # Intel's and LLVM's runtimes keep their threads for a team of any size.
    with builder.if_then(instructions.is_nonzero(builder, openmp.kmpc_fork_call)):
        builder.ret(threads)
    with builder.if_then(_is(builder, openmp.GOMP_parallel, I64(0))):
        builder.ret(I64(1))
    usual = builder.zext(call(builder, openmp.omp_get_max_threads, I32), I64)
    # A framework that uses one thread leaves the runtime's other threads as they are.
    with builder.if_then(_is(builder, usual, I64(1))):
        builder.ret(threads)
    most = builder.mul(threads, I64(_MOST_MEMBERS_PER_THREAD))
    builder.ret(builder.select(builder.icmp_signed("<=", usual, most), usual, I64(1)))
    return builder.function


def define_launch(module: ir.Module) -> ir.Function:
    """Generates `launch(work)`, which returns when every share is done."""
    builder = _function(module, "launch", WORDS)
    (words,) = builder.function.args
    work, run_team = _work(builder, words), _define_run_team(module)
    with builder.if_then(_is(builder, work.shares, I64(1))):
        _do_share(builder, work, I64(0))
        builder.ret_void()
    with builder.if_then(builder.icmp_signed("<=", work.shares, work.team_size)):
        builder.call(run_team, [words])
        builder.ret_void()
    _run_with_pool(builder, words, work, run_team)
    builder.ret_void()
    return builder.function


def _define_run_team(module: ir.Module) -> ir.Function:
    """Generates `run_team(work)`, which does at most one share for each member of the team."""
    builder = _function(module, "run_team", WORDS)
    (words,) = builder.function.args
    work, member = _work(builder, words), _define_member(module)
    openmp, size = _openmp(builder, work.openmp), builder.trunc(work.team_size, I32)
    with builder.if_then(_is(builder, work.team_size, I64(1))):
        _do_share(builder, work, I64(0))
        builder.ret_void()
    with builder.if_then(instructions.is_nonzero(builder, openmp.GOMP_parallel)):
        call(builder, openmp.GOMP_parallel, _VOID, member, words, size, I32(0))
        builder.ret_void()
    _fork_call(builder, openmp, member, words, size)
    builder.ret_void()
    return builder.function


def _define_member(module: ir.Module) -> ir.Function:
    """Generates the function that each thread of an OpenMP team runs.

    The runtime may give fewer threads than it was asked for.
    """
    builder = _function(module, "member", WORDS)
    work = _work(builder, builder.function.args[0])
    openmp = _openmp(builder, work.openmp)
    first = builder.zext(call(builder, openmp.omp_get_thread_num, I32), I64)
    size = builder.zext(call(builder, openmp.omp_get_num_threads, I32), I64)
    needs_pool = builder.icmp_signed(">", work.shares, work.team_size)
    end = builder.select(needs_pool, work.team_size, work.shares)
    share = builder.alloca(I64)
    builder.store(first, share)
    with _repeat_while(builder, lambda: builder.icmp_signed("<", builder.load(share), end)):
        _do_share(builder, work, builder.load(share))
        builder.store(builder.add(builder.load(share), size), share)
    builder.ret_void()
    return builder.function


def _fork_call(
    builder: ir.IRBuilder, openmp: OpenMP, member: ir.Function, words: ir.Value, size: ir.Value
) -> None:
    """Emits what Clang would for `#pragma omp parallel num_threads(size)`."""
    module, text = builder.module, bytearray(b";normkit;launch;0;0;;\0")
    source = _global(module, "source", ir.ArrayType(ir.IntType(8), len(text))(text))
    fields = I32(0), I32(2), I32(0), I32(len(text) - 1), source  # These fields make an `ident_t`.
    location = _global(module, "location", ir.Constant.literal_struct(fields))
    outlined = _function(module, "outlined", WORDS, WORDS, WORDS)  # Two thread ids come first.
    outlined.call(member, outlined.function.args[2:])
    outlined.ret_void()

    caller = call(builder, openmp.kmpc_global_thread_num, I32, location)
    call(builder, openmp.kmpc_push_num_threads, _VOID, location, caller, size)
    fixed = location, I32(1), outlined.function
    signature = ir.FunctionType(_VOID, [value.type for value in fixed], var_arg=True)
    builder.call(builder.inttoptr(openmp.kmpc_fork_call, signature.as_pointer()), [*fixed, words])


def _changes(builder: ir.IRBuilder, seat: ir.Value, old: ir.Value, new: ir.Value) -> ir.Value:
    """Atomically moves the seat's state on, and tells whether it was `old`."""
    exchange = builder.cmpxchg(at(builder, seat, _STATE), old, new, "acq_rel", "acquire")
    return builder.extract_value(exchange, 1)


def _has_state(builder: ir.IRBuilder, seat: ir.Value, state: ir.Value) -> ir.Value:
    return _is(builder, builder.load_atomic(at(builder, seat, _STATE), "acquire", 8), state)


def _run_with_pool(
    builder: ir.IRBuilder, words: ir.Value, work: Work, run_team: ir.Function
) -> None:
    """Emits a launch in which normkit's own pool does the shares beyond the team's.

    The caller never waits for a worker to wake or to start: it takes back a share not yet begun. So
    the pool costs a launch little even where it gains nothing. It serves one launch at a time, and
    a second caller does those shares itself.
    """
    module = builder.module
    is_busy = _global(module, "is_busy", I64(0))
    seats = _global(module, "seats", ir.ArrayType(I64, MOST_THREADS * _SEAT_WORDS)(None))

    @contextmanager
    def each_worker() -> Iterator[tuple[ir.Value, ir.Value]]:
        with loop(builder, work.team_size, work.shares) as share:
            yield share, builder.gep(seats, [I64(0), builder.mul(share, I64(_SEAT_WORDS))])

    with builder.if_then(
        _is(builder, builder.atomic_rmw("xchg", is_busy, I64(1), "acquire"), I64(1))
    ):
        builder.call(run_team, [words])
        with loop(builder, work.team_size, work.shares) as share:
            _do_share(builder, work, share)
        builder.ret_void()
    with each_worker() as (share, seat):
        with builder.if_then(_is(builder, builder.load(at(builder, seat, _LOCK)), I64(0))):
            _start_worker(builder, seat, share)
        builder.store(builder.ptrtoint(words, I64), at(builder, seat, _WORK))
        before = builder.atomic_rmw("xchg", at(builder, seat, _STATE), _CALLED, "acq_rel")
        with builder.if_then(_is(builder, before, _ASLEEP)):
            lock = builder.load(at(builder, seat, _LOCK))
            instructions.call(builder, "PyThread_release_lock", _VOID, lock)
    builder.call(run_team, [words])
    with each_worker() as (share, seat), builder.if_then(_changes(builder, seat, _CALLED, _IDLE)):
        _do_share(builder, work, share)
    with (
        each_worker() as (_, seat),
        _repeat_while(builder, lambda: _has_state(builder, seat, _WORKING)),
    ):
        instructions.call(builder, _YIELD, I32)
    builder.store_atomic(I64(0), is_busy, "release", 8)


def _start_worker(builder: ir.IRBuilder, seat: ir.Value, share: ir.Value) -> None:
    """Emits the start of a worker, by Python's C interface, which has threads on every platform.

    A worker never takes the GIL. If the thread cannot start, nobody answers at this seat, and
    callers do its share.
    """
    worker = _define_worker(builder.module)
    # Starting a thread reads Python's settings.
    before = instructions.call(builder, "PyGILState_Ensure", I32)
    lock = instructions.call(builder, "PyThread_allocate_lock", I64)
    with builder.if_then(instructions.is_nonzero(builder, lock)):
        _wait_for(builder, lock)
        builder.store(lock, at(builder, seat, _LOCK))
        builder.store(share, at(builder, seat, _SHARE))
        instructions.call(builder, "PyThread_start_new_thread", I64, worker, seat)
    instructions.call(builder, "PyGILState_Release", _VOID, before)


def _wait_for(builder: ir.IRBuilder, lock: ir.Value) -> None:
    instructions.call(builder, "PyThread_acquire_lock", I32, lock, I32(1))


def _define_worker(module: ir.Module) -> ir.Function:
    """Generates a worker, which polls its seat and then sleeps until a caller releases its lock."""
    builder = _function(module, "worker", WORDS)
    (seat,) = builder.function.args
    polling = builder.append_basic_block()
    builder.branch(polling)
    builder.position_at_end(polling)
    with loop(builder, I64(0), I64(_POLLS)):
        # Reading first keeps the cache line shared, where each exchange would take it away.
        with (
            builder.if_then(_has_state(builder, seat, _CALLED)),
            builder.if_then(_changes(builder, seat, _CALLED, _WORKING)),
        ):
            words = builder.inttoptr(builder.load(at(builder, seat, _WORK)), WORDS)
            _do_share(builder, _work(builder, words), builder.load(at(builder, seat, _SHARE)))
            builder.store_atomic(_IDLE, at(builder, seat, _STATE), "release", 8)
            builder.branch(polling)
        instructions.call(builder, _YIELD, I32)
    with builder.if_then(_changes(builder, seat, _IDLE, _ASLEEP)):
        _wait_for(builder, builder.load(at(builder, seat, _LOCK)))
    builder.branch(polling)
    return builder.function
