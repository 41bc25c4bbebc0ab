"""Simulates a CPU of many cores on one, by discrete events.

It stands in for the thread pool's parallel-for, and calls the pool's own scheduling code. The
virtual core whose clock is earliest takes the next piece. The piece really runs, and its measured
time, divided by that core's speed, advances the clock. Serial steps run on the first core.

Moving a job or a stolen piece between cores has a fixed cost. Moving the tensors' cache lines, and
sharing the memory's bandwidth, cost nothing here, so it stands for cores that share a cache.
"""

import time
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from statistics import median
from unittest.mock import patch

import numpy as np

from roundel.formats.source import ModelFile
from roundel.ir import Array
from roundel.lang import I32, I64, U8, Builder, Function, Pointer, Value
from roundel.lang.print_llvm import print_llvm
from roundel.lang.targets import TARGETS
from roundel.lang.values import maximum, minimum, select
from roundel.runtime.clock import read_clock
from roundel.runtime.codegen import jit
from roundel.runtime.codegen import work_division as policy
from roundel.runtime.codegen.work_division import POOL_WORDS, Slot, bounds, each_slot, slot_of
from roundel.runtime.library import Library, load_library, prelink
from roundel.runtime.session import Session

#: Nanoseconds to pass a word to another core and have it back: twice a cache line's latency.
ROUND_TRIP = 200
_ENTRY = "simulated_parallel_for"
#: The words after the pool's: the real and the virtual time of all calls, and then each `_Core`.
_REAL_TIME, _VIRTUAL_TIME, _CORES = range(POOL_WORDS, POOL_WORDS + 3)
_NEVER = 1 << 60
#: The pool takes some virtual milliseconds to learn the cores' speeds.
_WARM_UP_NANOSECONDS = 8_000_000


class _Core(IntEnum):
    PERCENT_SPEED = 0
    #: When it looks for its next piece, or `_NEVER` once it has left the job.
    CLOCK = 1
    ROWS_DONE = 2
    TIME_TAKEN = 3
    #: How far from it the range is that it takes pieces from.
    DISTANCE = 4
    SIZE = 5


def _core(pool: Pointer, number: Value) -> Pointer:
    return pool + _CORES + number * int(_Core.SIZE)


def _add(word: Pointer, amount: Value | int) -> None:
    word.store(word.load() + amount)


def _now(f: Builder, pool: Pointer) -> Value:
    return read_clock(f, slot_of(pool, 0) + Slot.CLOCK)


def _parallel_for() -> Function:
    f = Builder(_ENTRY, exported=True)
    pool, site = (Pointer(f.parameter(name, I64.pointer)) for name in ("pool", "site"))
    job, table = f.parameter("job", U8.pointer), f.parameter("table", U8.pointer)
    rows, grain, threads, shortest = (
        f.parameter(name, I64) for name in ("rows", "grain", "threads", "shortest")
    )
    zero, known = f.constant(I64, 0), site.load()

    def timed(start: Value, stop: Value, thread: Value) -> Value:
        began = _now(f, pool)
        f.call_through(job, I32, table, start, stop, thread)
        return _now(f, pool) - began

    with f.when((rows < 2) | ((known > 0) & (known < shortest))):
        site.store(timed(zero, rows, zero))
        f.return_(0)
    began, threads = _now(f, pool), minimum(threads, rows)
    f.call(policy.DEAL, I32, pool.value, job, table, rows, grain, threads, known)
    length = _run_job(f, pool, threads, timed)
    site.store(f.call(policy.LEARN, I64, pool.value, threads))
    _add(pool + _REAL_TIME, _now(f, pool) - began)
    _add(pool + _VIRTUAL_TIME, length)
    f.return_(0)
    return f.function


def _run_job(f: Builder, pool: Pointer, threads: Value, timed: Callable[..., Value]) -> Value:
    """Emits the loop over events, and returns the virtual time at which the job ends."""
    length, first_rows, first_time, earliest = (f.variable(f.constant(I64, 0)) for _ in range(4))
    with each_slot(f, pool, 0, threads) as (thread, _):
        core = _core(pool, thread)
        (core + _Core.CLOCK).store(minimum(thread, 1) * ROUND_TRIP)
        for word in (_Core.ROWS_DONE, _Core.TIME_TAKEN, _Core.DISTANCE):
            (core + word).store(0)

    def has_event() -> Value:
        with each_slot(f, pool, 0, threads) as (thread, _):
            this, best = ((_core(pool, n) + _Core.CLOCK).load() for n in (thread, earliest.value))
            earliest.value = select(this < best, thread, earliest.value)
        return (_core(pool, earliest.value) + _Core.CLOCK).load() < _NEVER

    with f.while_(has_event):
        thread = earliest.value
        core, slot = _core(pool, thread), slot_of(pool, thread)
        speed, clock, done, taken, distance = (core + word for word in range(_Core.SIZE))
        piece = f.variable(f.constant(I64, 0))
        with f.when(distance.load().equals(0)):
            piece.value = f.call(policy.CLAIM, I64, slot.value)
        with f.otherwise():
            victim = slot_of(pool, (thread + distance.load()) % threads)
            piece.value = f.call(policy.STEAL, I64, slot.value, victim.value)
        start, stop = bounds(piece.value)
        with f.when(start < stop):
            real = timed(start, stop, thread)
            with f.when(first_rows.value.equals(0)):
                first_rows.value, first_time.value = stop - start, real
            # Only the first piece finds the code and the weights cold here, but each core would.
            cold = select(done.load() > 0, 0, first_time.value * (stop - start) // first_rows.value)
            virtual = maximum(real, cold) * 100 // speed.load()
            _add(clock, virtual + minimum(distance.load(), 1) * ROUND_TRIP)
            _add(taken, virtual)
            _add(done, stop - start)
        with f.otherwise():
            _add(distance, 1)
            victims = select(done.load() > 0, (slot + Slot.VICTIMS).load(), 0)
            with f.when(distance.load() >= select(thread > 0, victims, threads)):
                policy.leave_job(slot, done.load(), taken.load())
                length.value = maximum(length.value, clock.load() + ROUND_TRIP)
                clock.store(_NEVER)
    return length.value


@cache
def _library() -> Library:
    functions = [*policy.policy_functions(), _parallel_for()]
    code = jit.compile_object(print_llvm(functions), TARGETS["portable"].isa)
    return load_library(prelink([code], [_ENTRY]), [_ENTRY], ())


class VirtualCpu:
    """A session whose threads run on virtual cores of these speeds, where this core's is 1."""

    def __init__(self, file: ModelFile, speeds: Sequence[float], inputs: Sequence[Array]) -> None:
        self._state = np.zeros(_CORES + len(speeds) * _Core.SIZE, np.int64)
        self._state[_CORES :: _Core.SIZE] = np.round(np.multiply(speeds, 100))
        self._inputs = inputs
        pool = _library().address(_ENTRY), self._state.ctypes.data
        with (
            patch("roundel.runtime.host.usable_threads", lambda wanted: wanted),
            patch("roundel.runtime.thread_pool.pool_addresses", lambda: pool),
        ):
            self._session = Session(file, threads=len(speeds))
            self._session.run(*inputs)
        elapsed = 0
        while elapsed < _WARM_UP_NANOSECONDS:
            elapsed += self._run()

    def nanoseconds(self, runs: int) -> float:
        """Returns the median virtual time of so many runs."""
        return median(self._run() for _ in range(runs))

    def _run(self) -> int:
        self._state[[_REAL_TIME, _VIRTUAL_TIME]] = 0
        began = time.perf_counter_ns()
        self._session.run(*self._inputs)
        elapsed = time.perf_counter_ns() - began
        return elapsed - int(self._state[_REAL_TIME]) + int(self._state[_VIRTUAL_TIME])
