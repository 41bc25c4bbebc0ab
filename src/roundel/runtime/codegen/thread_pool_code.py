"""Generates the thread pool's code: a parallel-for over a kernel's rows, with work stealing.

`work_division` decides which rows each thread computes. The caller works too, and takes over the
rows of a worker that is late or asleep, which therefore costs nothing but its help. Each call site
remembers how long its work takes, and stays on one thread if that is short. If threads have lost
time, as when another process takes a worker's core, the pool backs off for a while.
"""

from collections.abc import Callable
from typing import TypeAlias

from roundel.lang import I32, I64, INDEX, U8, Builder, Function, Pointer, Value
from roundel.lang.values import maximum, minimum, select
from roundel.runtime.clock import read_clock
from roundel.runtime.codegen.work_division import (
    CLAIM,
    DEAL,
    LEARN,
    MAX_ROWS,
    STEAL,
    Pool,
    Slot,
    bounds,
    each_slot,
    is_unfinished,
    leave_job,
    policy_functions,
    slot_of,
)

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

_OBJECT = U8.pointer


class _PythonThreads:
    """Emits calls of CPython's thread functions, which are the same on every system."""

    def start(self, f: Builder, pool: Pointer, slot: Pointer) -> Value:
        """Gives the slot a lock and starts its worker. Returns whether that succeeded."""
        lock = f.call("PyThread_allocate_lock", _OBJECT)
        started = f.variable(f.constant(I32, -1))
        with f.when(lock.not_equal(0)):
            self.wait(f, lock)
            (slot + Slot.LOCK).to(_OBJECT).store(lock)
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
        arguments = pool.value, f.address_of("serve"), slot.value, (slot + Slot.LOCK).value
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
        *policy_functions(),
        _work(),
        _worker_main(pause, can_yield, system),
        _parallel_for(pause, can_yield, system),
    )
    return [*shared] if in_python else [*shared, _stop_workers(system)]


def _stop_workers(system: _Threads) -> Function:
    """Generates the function that makes an idle pool's workers return."""
    f = Builder(STOP_WORKERS, exported=True)
    pool = Pointer(f.parameter("pool", I64.pointer))
    with f.loop(0, (pool + Pool.WORKERS).load().to(INDEX)) as worker:
        slot = slot_of(pool, worker + 1)
        (slot + Slot.STOP).atomic_store(1)
        system.wake(f, (slot + Slot.LOCK).to(_OBJECT).load())
    f.return_(0)
    return f.function


def _now(f: Builder, slot: Pointer) -> Value:
    return read_clock(f, slot + Slot.CLOCK)


def _spin(f: Builder, waited: Value, pause: str | None, can_yield: bool) -> None:
    """Emits a spin-wait, which yields in case the awaited thread needs this core."""
    if pause:
        f.call_void(pause)
    if can_yield:
        with f.when(waited > _SPIN_BEFORE_YIELD):
            f.call("sched_yield", I32)


def _work() -> Function:
    """Generates a thread's part in a job: its own range, and then what it can steal."""
    f = Builder("work")
    pool, own = Pointer(f.parameter("pool", I64.pointer)), f.parameter("thread", I64)
    #: A worker passes 0, and the caller all the threads, since it must see every row done.
    least_victims = f.parameter("victims", I64)
    slot, done = slot_of(pool, own), f.variable(f.constant(I64, 0))
    piece = f.variable(f.call(CLAIM, I64, slot.value))
    with f.when(piece.value.equals(0) & least_victims.equals(0)):
        f.return_(0)
    # The job cannot end before this thread leaves it, so its description is stable.
    job, table = ((slot + n).to(_OBJECT).load() for n in (Slot.JOB, Slot.TABLE))
    began = _now(f, slot)

    def compute_pieces(take_next: Callable[[], Value]) -> None:
        with f.while_(lambda: piece.value.not_equal(0)):
            start, stop = bounds(piece.value)
            f.call_through(job, I32, table, start, stop, own)
            done.value += stop - start
            piece.value = take_next()

    compute_pieces(lambda: f.call(CLAIM, I64, slot.value))
    ended = f.variable(_now(f, slot))
    victims = maximum((slot + Slot.VICTIMS).load(), least_victims)
    with each_slot(f, pool, 1, victims) as (_, other):
        other.prefetch(0)
    with each_slot(f, pool, 1, victims) as (distance, _):
        victim = slot_of(pool, (own + distance) % victims)
        piece.value = f.call(STEAL, I64, slot.value, victim.value)
        with f.when(piece.value.not_equal(0)):
            compute_pieces(lambda: f.call(STEAL, I64, slot.value, victim.value))
            ended.value = _now(f, slot)
    leave_job(slot, done.value, ended.value - began)
    f.return_(0)
    return f.function


def _worker_main(pause: str | None, can_yield: bool, system: _Threads) -> Function:
    """Generates a worker's main loop. It never touches the interpreter, so it may outlast it."""
    f = Builder("serve")
    slot = Pointer(f.parameter("slot", I64.pointer))
    number, lock = (slot + Slot.NUMBER).load(), (slot + Slot.LOCK).to(_OBJECT).load()
    pool = slot + -(number * int(Slot.SIZE) + int(Pool.SLOTS))
    since, asleep = f.variable(_now(f, slot)), slot + Slot.ASLEEP

    def has_work() -> Value:
        first, end = bounds((slot + Slot.RANGE).atomic_load())
        return first < end

    with f.while_(lambda: (slot + Slot.STOP).atomic_load().equals(0)):
        with f.when(has_work()):
            f.call("work", I32, pool.value, number, f.constant(I64, 0))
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
    zero, known, in_use = f.constant(I64, 0), site.load(), pool + Pool.IN_USE

    def run_alone() -> None:
        f.return_(f.call_through(job, I32, table, zero, rows, zero))

    with f.when((rows < 2) | (rows > MAX_ROWS)):
        run_alone()
    is_short = (known > 0) & (known < min_nanoseconds)
    # The time's low bits count the calls, so that a short one whose work grows is timed again.
    with f.when(is_short & (known & (_CALLS_BETWEEN_TIMINGS - 1)).not_equal(0)):
        site.store(known + 1)
        run_alone()
    with f.when(~in_use.compare_exchange(0, 1)):
        run_alone()
    began = _now(f, slot_of(pool, 0))
    with f.when(is_short):
        status = f.call_through(job, I32, table, zero, rows, zero)
        site.store((_now(f, slot_of(pool, 0)) - began) | 1)
        in_use.atomic_store(0)
        f.return_(status)
    rest = (pool + Pool.BACKOFF_UNTIL).load() - began
    with f.when((rest > 0) & (rest <= _MAX_BACKOFF)):
        in_use.atomic_store(0)
        run_alone()

    threads = minimum(minimum(threads, rows), _spawn_workers(f, pool, threads - 1, system) + 1)
    f.call(DEAL, I32, pool.value, job, table, rows, grain, threads, known)
    _wake_workers(f, pool, threads, system)
    f.call("work", I32, pool.value, zero, threads)
    worked = _now(f, slot_of(pool, 0))
    with each_slot(f, pool, 1, threads) as (_, slot), f.while_(lambda: is_unfinished(slot)):
        _spin(f, _now(f, slot_of(pool, 0)) - worked, pause, can_yield)
    ended = _now(f, slot_of(pool, 0))

    alone = f.call(LEARN, I64, pool.value, threads)
    with f.when(alone > 0):
        site.store(select(known > 0, minimum(alone, known + (known >> 2)), alone))
        # A caller that lost its core meanwhile would overrate the work.
        _update_backoff(f, pool, minimum(alone, 2 * site.load()) - (ended - began), ended)
    in_use.atomic_store(0)
    f.return_(0)
    return f.function


def _spawn_workers(f: Builder, pool: Pointer, wanted: Value, system: _Threads) -> Value:
    """Starts workers until there are so many or the system refuses, and returns their number."""
    workers, tries = pool + Pool.WORKERS, (pool + Pool.WORKERS).load()
    with f.loop(tries.to(INDEX), wanted.to(INDEX)):
        number = workers.load() + 1
        slot = slot_of(pool, number)
        (slot + Slot.NUMBER).store(number)
        with f.when(system.start(f, pool, slot)):
            workers.store(number)
    return workers.load()


def _wake_workers(f: Builder, pool: Pointer, threads: Value, system: _Threads) -> None:
    """Wakes those that sleep. One that is just falling asleep misses this job, but not the next."""
    with each_slot(f, pool, 1, threads) as (_, slot):
        asleep = slot + Slot.ASLEEP
        with f.when(asleep.atomic_load().not_equal(0)), f.when(asleep.compare_exchange(1, 0)):
            system.wake(f, (slot + Slot.LOCK).to(_OBJECT).load())


def _update_backoff(f: Builder, pool: Pointer, saved: Value, now: Value) -> None:
    """Records the time that threads saved or lost, and starts a backoff if they lose too much.

    Losses count twice, so that threading which merely breaks even stops too.
    """
    counted = select(saved < -_FREE_LOSS, 2 * saved, saved)
    credit = minimum((pool + Pool.CREDIT).load() + counted, _MAX_CREDIT)
    (pool + Pool.CREDIT).store(credit)
    with f.when(credit < -_MAX_DEBT):
        until, last = pool + Pool.BACKOFF_UNTIL, pool + Pool.LAST_BACKOFF
        least = select(now - until.load() < _BACKOFF_MEMORY, 4 * last.load(), 0)
        last.store(minimum(maximum(-credit, least), _MAX_BACKOFF))
        until.store(now + last.load())
        (pool + Pool.CREDIT).store(0)
