"""Generates the thread pool's code: a parallel-for over a kernel's rows, with work stealing.

The caller gives each thread an equal range and works on its own. A thread that runs out steals from
the far end of another's range, so one that is late or asleep costs nothing but its help. Each call
site remembers how long its work takes, and stays on one thread if that is short. If threads have
lost time, as when another process takes a worker's core, the pool backs off for a while.
"""

from enum import IntEnum
from typing import TypeAlias

from roundel.lang import I32, I64, INDEX, U8, Builder, Function, Pointer, Value
from roundel.lang.values import maximum, minimum, select
from roundel.runtime.clock import read_clock
from roundel.runtime.host import MOST_THREADS

PARALLEL_FOR = "roundel_share"
PYTHON_IMPORTS = (
    "PyThread_acquire_lock",
    "PyThread_allocate_lock",
    "PyThread_release_lock",
    "PyThread_start_new_thread",
)

STOP_WORKERS = "roundel_stop_workers"
_PAUSES = {"x86_64": "llvm.x86.sse2.pause"}

# Times are in nanoseconds.
#: A thread takes half of what is left in a range, but no less than this.
_MIN_CHUNK_TIME = 3_000
#: Waking a core takes long enough to show in a run, so a worker spins while it waits for the next.
_SPIN_BEFORE_SLEEP = 4_000_000
_SPIN_BEFORE_YIELD = 20_000
#: The savings that may offset a later loss, and the loss at which the pool backs off.
_MAX_CREDIT = 10_000_000
_MAX_DEBT = 500_000
#: A backoff is as long as the loss, or four times the last one if that ended within this.
_BACKOFF_MEMORY = 50_000_000
_MAX_BACKOFF = 500_000_000
_CALLS_BETWEEN_TIMINGS = 32
#: What a call may lose before it counts: the cost of waking a worker.
_FREE_LOSS = 30_000

#: A range is one word: the job's number of threads, then its first row and its end.
_ROW_BITS = 28
_MAX_ROWS = (1 << _ROW_BITS) - 1
_OBJECT = U8.pointer


class _Pool(IntEnum):
    """The words of the pool's state. Those that different threads write are in different lines."""

    IN_USE = 0
    WORKERS = 1
    CREDIT = 2
    BACKOFF_UNTIL = 3
    LAST_BACKOFF = 4
    JOB = 16
    TABLE = 17
    GRAIN = 18
    MIN_ROWS = 19
    ROWS_LEFT = 32
    SLOTS = 48


class _Slot(IntEnum):
    """The words of each thread. The first slot is the caller's."""

    RANGE = 0
    ASLEEP = 1
    LOCK = 2
    NUMBER = 3
    STOP = 4
    CLOCK = 16
    SIZE = 32


POOL_WORDS = _Pool.SLOTS + MOST_THREADS * _Slot.SIZE


class _PythonThreads:
    """Emits calls of CPython's thread functions, which are the same on every system."""

    def start(self, f: Builder, pool: Pointer, slot: Pointer) -> Value:
        """Gives the slot a lock and starts its worker. Returns whether that succeeded."""
        lock = f.call("PyThread_allocate_lock", _OBJECT)
        started = f.variable(f.constant(I32, -1))
        with f.when(lock.not_equal(0)):
            self.wait(f, lock)
            (slot + _Slot.LOCK).to(_OBJECT).store(lock)
            worker = f.address_of("serve")
            started.value = f.call("PyThread_start_new_thread", I32, worker, slot.value)
        return started.value.not_equal(-1)

    def wait(self, f: Builder, lock: Value) -> None:
        f.call("PyThread_acquire_lock", I32, lock, f.constant(I32, 1))

    def wake(self, f: Builder, lock: Value) -> None:
        f.call_void("PyThread_release_lock", lock)


class _LibraryThreads:
    """Emits calls of the C library's functions, in which a lock is a semaphore."""

    def start(self, f: Builder, pool: Pointer, slot: Pointer) -> Value:
        arguments = pool.value, f.address_of("serve"), slot.value, (slot + _Slot.LOCK).value
        return f.call("roundel_start_worker", I32, *arguments).equals(0)

    def wait(self, f: Builder, lock: Value) -> None:
        f.call_void("roundel_wait", lock)

    def wake(self, f: Builder, lock: Value) -> None:
        f.call_void("roundel_wake", lock)


_Threads: TypeAlias = _PythonThreads | _LibraryThreads


def pool_functions(architecture: str, *, can_yield: bool, in_python: bool = True) -> list[Function]:
    """Returns the pool's functions, for this process or else for the C library."""
    pause, system = _PAUSES.get(architecture), _PythonThreads() if in_python else _LibraryThreads()
    shared = (
        _work(),
        _worker_main(pause, can_yield, system),
        _parallel_for(pause, can_yield, system),
    )
    return [*shared] if in_python else [*shared, _stop_workers(system)]


def _stop_workers(system: _Threads) -> Function:
    """Generates the function that makes an idle pool's workers return."""
    f = Builder(STOP_WORKERS, exported=True)
    pool = Pointer(f.parameter("pool", I64.pointer))
    with f.loop(0, (pool + _Pool.WORKERS).load().to(INDEX)) as worker:
        slot = _slot(pool, worker + 1)
        (slot + _Slot.STOP).atomic_store(1)
        system.wake(f, (slot + _Slot.LOCK).to(_OBJECT).load())
    f.return_(0)
    return f.function


def _slot(pool: Pointer, number: Value | int) -> Pointer:
    return pool + int(_Pool.SLOTS) + number * int(_Slot.SIZE)


def _now(f: Builder, slot: Pointer) -> Value:
    return read_clock(f, slot + _Slot.CLOCK)


def _spin(f: Builder, waited: Value, pause: str | None, can_yield: bool) -> None:
    """Emits a spin-wait, which yields in case the awaited thread needs this core."""
    if pause:
        f.call_void(pause)
    if can_yield:
        with f.when(waited > _SPIN_BEFORE_YIELD):
            f.call("sched_yield", I32)


def _bounds(word: Value) -> tuple[Value, Value]:
    return (word >> _ROW_BITS) & _MAX_ROWS, word & _MAX_ROWS


def _work() -> Function:
    """Generates the work-stealing loop, which returns how many rows the thread computed."""
    f = Builder("work", I64)
    pool, own = Pointer(f.parameter("pool", I64.pointer)), f.parameter("thread", I64)
    done, other = f.variable(f.constant(I64, 0)), f.variable(f.constant(I64, 0))
    threads = (_slot(pool, own) + _Slot.RANGE).atomic_load() >> 2 * _ROW_BITS
    with f.while_(lambda: other.value < threads):
        place = _slot(pool, (own + other.value) % threads) + _Slot.RANGE
        word = place.atomic_load()
        first, end = _bounds(word)
        # By now the range may be a later job's, which has no scratch for this thread.
        with f.when((first >= end) | (own >= word >> 2 * _ROW_BITS)):
            other.value += 1
        with f.otherwise():
            least, grain = ((pool + n).atomic_load() for n in (_Pool.MIN_ROWS, _Pool.GRAIN))
            half = ((end - first + 1) // 2 + grain - 1) // grain * grain
            count = select(end - first < 2 * least, end - first, minimum(half, end - first))
            is_own = other.value.equals(0)
            rest = select(is_own, word + (count << _ROW_BITS), word - count)
            with f.when(place.compare_exchange(word, rest)):
                # The job cannot end before this piece does, so its description is stable.
                job, table = ((pool + n).to(_OBJECT).load() for n in (_Pool.JOB, _Pool.TABLE))
                start = select(is_own, first, end - count)
                f.call_through(job, I32, table, start, start + count, own)
                (pool + _Pool.ROWS_LEFT).atomic_add(-count)
                done.value += count
    f.return_(done.value)
    return f.function


def _worker_main(pause: str | None, can_yield: bool, system: _Threads) -> Function:
    """Generates a worker's main loop. It never touches the interpreter, so it may outlast it."""
    f = Builder("serve")
    slot = Pointer(f.parameter("slot", I64.pointer))
    number, lock = (slot + _Slot.NUMBER).load(), (slot + _Slot.LOCK).to(_OBJECT).load()
    pool = slot + -(number * int(_Slot.SIZE) + int(_Pool.SLOTS))
    since, asleep = f.variable(_now(f, slot)), slot + _Slot.ASLEEP

    def has_work() -> Value:
        first, end = _bounds((slot + _Slot.RANGE).atomic_load())
        return first < end

    with f.while_(lambda: (slot + _Slot.STOP).atomic_load().equals(0)):
        with f.when(has_work()):
            f.call("work", I64, pool.value, number)
            since.value = _now(f, slot)
        waited = _now(f, slot) - since.value
        _spin(f, waited, pause, can_yield)
        with f.when((waited > _SPIN_BEFORE_SLEEP) | (waited < 0)):
            asleep.atomic_store(1)
            # Whoever clears the flag wakes the worker. A caller does so by releasing the lock.
            must_wait = f.variable(f.constant(I32, 1))
            with f.when(has_work()), f.when(asleep.compare_exchange(1, 0)):
                must_wait.value = f.constant(I32, 0)
            with f.when(must_wait.value.not_equal(0)):
                system.wait(f, lock)
            since.value = _now(f, slot)
    f.return_(0)
    return f.function


def _parallel_for(pause: str | None, can_yield: bool, system: _Threads) -> Function:
    """Generates the parallel-for, which runs job(table, start, stop, thread) over all rows.

    `site` holds the time that this call takes on one thread, or 0. It falls at once, but rises only
    by steps, as attention's does with the context, since a long time may be an interruption.
    """
    f = Builder(PARALLEL_FOR, exported=True)
    pool, site = (Pointer(f.parameter(name, I64.pointer)) for name in ("pool", "site"))
    job, table = f.parameter("job", _OBJECT), f.parameter("table", _OBJECT)
    rows, grain, threads, min_nanoseconds = (
        f.parameter(name, I64) for name in ("rows", "grain", "threads", "shortest")
    )
    zero, known, in_use = f.constant(I64, 0), site.load(), pool + _Pool.IN_USE

    def run_alone() -> None:
        f.return_(f.call_through(job, I32, table, zero, rows, zero))

    with f.when((rows < 2) | (rows > _MAX_ROWS)):
        run_alone()
    is_short = (known > 0) & (known < min_nanoseconds)
    # The time's low bits count the calls, so that a short one whose work grows is timed again.
    with f.when(is_short & (known & (_CALLS_BETWEEN_TIMINGS - 1)).not_equal(0)):
        site.store(known + 1)
        run_alone()
    with f.when(~in_use.compare_exchange(0, 1)):
        run_alone()
    began = _now(f, _slot(pool, 0))
    with f.when(is_short):
        status = f.call_through(job, I32, table, zero, rows, zero)
        site.store((_now(f, _slot(pool, 0)) - began) | 1)
        in_use.atomic_store(0)
        f.return_(status)
    rest = (pool + _Pool.BACKOFF_UNTIL).load() - began
    with f.when((rest > 0) & (rest <= _MAX_BACKOFF)):
        in_use.atomic_store(0)
        run_alone()

    threads = minimum(minimum(threads, rows), _spawn_workers(f, pool, threads - 1, system) + 1)
    for word, address in ((_Pool.JOB, job), (_Pool.TABLE, table)):
        (pool + word).to(_OBJECT).store(address)
    (pool + _Pool.ROWS_LEFT).store(rows)
    (pool + _Pool.GRAIN).atomic_store(grain)
    (pool + _Pool.MIN_ROWS).atomic_store(rows * _MIN_CHUNK_TIME // maximum(known, 1) + grain)
    _distribute(f, pool, rows, threads, system)
    own_rows = f.call("work", I64, pool.value, zero)
    worked = _now(f, _slot(pool, 0))
    with f.while_(lambda: (pool + _Pool.ROWS_LEFT).atomic_load() > 0):
        _spin(f, _now(f, _slot(pool, 0)) - worked, pause, can_yield)
    ended = _now(f, _slot(pool, 0))

    with f.when((own_rows > 0) & (worked > began)):
        alone = (worked - began) * rows // own_rows
        site.store(select(known > 0, minimum(alone, known + (known >> 2)), alone))
        # A caller that lost its core meanwhile would overrate the work.
        _update_backoff(f, pool, minimum(alone, 2 * site.load()) - (ended - began), ended)
    in_use.atomic_store(0)
    f.return_(0)
    return f.function


def _spawn_workers(f: Builder, pool: Pointer, wanted: Value, system: _Threads) -> Value:
    """Starts workers until there are so many or the system refuses, and returns their number."""
    workers, tries = pool + _Pool.WORKERS, (pool + _Pool.WORKERS).load()
    with f.loop(tries.to(INDEX), wanted.to(INDEX)):
        number = workers.load() + 1
        slot = _slot(pool, number)
        (slot + _Slot.NUMBER).store(number)
        with f.when(system.start(f, pool, slot)):
            workers.store(number)
    return workers.load()


def _distribute(f: Builder, pool: Pointer, rows: Value, threads: Value, system: _Threads) -> None:
    """Gives each thread an equal range of the rows, and wakes those that sleep."""
    with f.loop(0, threads.to(INDEX)) as counter:
        thread = f.index(counter).to(I64)
        slot = _slot(pool, thread)
        first, end = ((rows * n + threads - 1) // threads for n in (thread, thread + 1))
        (slot + _Slot.RANGE).atomic_store(threads << 2 * _ROW_BITS | first << _ROW_BITS | end)
        asleep = slot + _Slot.ASLEEP
        with f.when(asleep.atomic_load().not_equal(0)), f.when(asleep.compare_exchange(1, 0)):
            system.wake(f, (slot + _Slot.LOCK).to(_OBJECT).load())


def _update_backoff(f: Builder, pool: Pointer, saved: Value, now: Value) -> None:
    """Records the time that threads saved or lost, and starts a backoff if they lose too much.

    Losses count twice, so that threading which merely breaks even stops too.
    """
    counted = select(saved < -_FREE_LOSS, 2 * saved, saved)
    credit = minimum((pool + _Pool.CREDIT).load() + counted, _MAX_CREDIT)
    (pool + _Pool.CREDIT).store(credit)
    with f.when(credit < -_MAX_DEBT):
        until, last = pool + _Pool.BACKOFF_UNTIL, pool + _Pool.LAST_BACKOFF
        least = select(now - until.load() < _BACKOFF_MEMORY, 4 * last.load(), 0)
        last.store(minimum(maximum(-credit, least), _MAX_BACKOFF))
        until.store(now + last.load())
        (pool + _Pool.CREDIT).store(0)
