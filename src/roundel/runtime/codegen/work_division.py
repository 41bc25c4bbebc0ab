"""Generates the thread pool's scheduling policy: weighted static ranges, and then work stealing.

Each thread gets one range of a kernel's rows, in proportion to the speed that its core has shown.
So it meets the same part of an image in every layer, and finds it in its own cache. It takes most
of that range as one piece, since each piece reads the weights again. A thread that runs out steals
from the far end of another's range.

Nothing here waits or reads a clock, so a simulation can run the same code on virtual cores.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from roundel.lang import I64, INDEX, U8, Builder, Function, Pointer, Value
from roundel.lang.values import maximum, minimum, select
from roundel.runtime.host import MOST_THREADS

DEAL, CLAIM, STEAL, LEARN = "deal_ranges", "claim_piece", "steal_piece", "learn_speeds"

#: A range is one word: its first row, its end, and whether its thread has joined the job.
_ROW_BITS = 31
MAX_ROWS = (1 << _ROW_BITS) - 1
_JOINED = 1 << 2 * _ROW_BITS

# Times are in nanoseconds.
#: A shorter piece is not worth moving its inputs to another core.
_MIN_PIECE_TIME = 5_000
#: A piece is half of the rows left. The first is three quarters, unless they make so many pieces.
_LONG_RANGE = 64
#: Speeds are measured on pieces this long, and are updated after so much work.
_MIN_MEASURED_TIME, _LEARNING_TIME = 4_000, 500_000

#: The speed of the fastest core. One that is nearly as fast counts as equal, for steady ranges.
_FULL_SPEED, _NEARLY_FULL_SPEED, _LEAST_SPEED = 1024, 870, 128
#: The search for the shortest schedule raises its length by one such part of a unit at a time.
_SEARCH_STEPS = 8


class Pool(IntEnum):
    """The words of the pool's state, which only the calling thread touches."""

    IN_USE = 0
    WORKERS = 1
    CREDIT = 2
    BACKOFF_UNTIL = 3
    LAST_BACKOFF = 4
    MEASURED_TIME = 5
    SLOTS = 16


class Slot(IntEnum):
    """The words of each thread. The first slot is the caller's.

    One cache line carries a job to its worker and the result back, since each further line would
    cost as much again. Other groups of words are two lines apart, as CPUs fetch lines in pairs.
    """

    RANGE = 0
    JOB = 1
    TABLE = 2
    GRAIN = 3
    #: The fewest rows that are worth stealing.
    MIN_ROWS = 4
    #: How many ranges to steal from, or 0 if the job is too short for that.
    VICTIMS = 5
    ROWS_DONE = 6
    TIME_TAKEN = 7
    # These are seldom written. A slowness is what a speed lacks of `_FULL_SPEED`.
    ASLEEP = 16
    LOCK = 17
    NUMBER = 18
    STOP = 19
    SLOWNESS = 20
    # Only the caller touches these.
    MEASURED_SLOWNESS = 32
    MEASURED_WORK = 33
    MEASURED_TIME = 34
    CLOCK = 48
    SIZE = 64


POOL_WORDS = Pool.SLOTS + MOST_THREADS * Slot.SIZE


def policy_functions() -> list[Function]:
    """Returns the functions DEAL, CLAIM, STEAL and LEARN."""
    return [_deal(), _claim(), _steal(), _learn()]


def slot_of(pool: Pointer, thread: Value | int) -> Pointer:
    return pool + int(Pool.SLOTS) + thread * int(Slot.SIZE)


@contextmanager
def each_slot(f: Builder, pool: Pointer, first: int, end: Value) -> Iterator[tuple[Value, Pointer]]:
    """Opens a loop over threads, and yields the number and the slot of each."""
    with f.loop(first, end.to(INDEX)) as counter:
        thread = f.index(counter).to(I64)
        yield thread, slot_of(pool, thread)


def bounds(word: Value) -> tuple[Value, Value]:
    """Returns the first row and the end of a range or a piece."""
    return (word >> _ROW_BITS) & MAX_ROWS, word & MAX_ROWS


def _range(first: Value, end: Value) -> Value:
    return first << _ROW_BITS | end


def is_unfinished(slot: Pointer) -> Value:
    """Checks whether the slot has rows left, or its thread is still at work."""
    word = (slot + Slot.RANGE).atomic_load()
    first, end = bounds(word)
    return (first < end) | (word >= _JOINED)


def leave_job(slot: Pointer, rows: Value, time: Value) -> None:
    """Reports the work of a thread that has joined the job, and whose range is empty."""
    (slot + Slot.ROWS_DONE).store(rows)
    (slot + Slot.TIME_TAKEN).store(time)
    (slot + Slot.RANGE).release_store(0)


def _speed(slot: Pointer) -> Value:
    return _FULL_SPEED - (slot + Slot.SLOWNESS).load()


def _ceil_div(a: Value, b: Value | int) -> Value:
    return (a + b - 1) // b


def _deal() -> Function:
    """Generates the function that gives each thread its range. `time` is the job's, or 0."""
    f = Builder(DEAL)
    pool = Pointer(f.parameter("pool", I64.pointer))
    job, table = f.parameter("job", U8.pointer), f.parameter("table", U8.pointer)
    rows, grain, threads, time = (f.parameter(n, I64) for n in ("rows", "grain", "threads", "time"))
    # Ranges are whole grains, unless that makes the longest more than an eighth longer.
    in_grains = _ceil_div(rows, grain * threads) * grain * 8 <= _ceil_div(rows, threads) * 9
    unit = select(in_grains, grain, 1)
    min_rows = select(time > 0, rows * _MIN_PIECE_TIME // maximum(time, 1), 0) + 1
    victims = select(4 * min_rows * threads <= rows, threads, 0)
    first = f.variable(f.constant(I64, 0))
    for slot, units_so_far in _apportion(f, pool, _ceil_div(rows, unit), threads):
        end = minimum(units_so_far * unit, rows)
        for word, address in ((Slot.JOB, job), (Slot.TABLE, table)):
            (slot + word).to(U8.pointer).store(address)
        (slot + Slot.GRAIN).store(grain)
        (slot + Slot.MIN_ROWS).store(min_rows)
        (slot + Slot.VICTIMS).store(victims)
        (slot + Slot.ROWS_DONE).store(0)
        (slot + Slot.RANGE).release_store(_range(first.value, end))
        first.value = end
    f.return_(0)
    return f.function


def _apportion(
    f: Builder, pool: Pointer, units: Value, threads: Value
) -> Iterator[tuple[Pointer, Value]]:
    """Yields, inside a loop, each slot and the unit at which its range ends.

    Rounding each share alone could leave a slow core to finish last. So this first finds the
    shortest time in which the threads can do all the units, and holds each to what it can do then.
    """
    total, capacity, speed_so_far, end = (f.variable(f.constant(I64, 0)) for _ in range(4))
    with each_slot(f, pool, 0, threads) as (_, slot):
        total.value += _speed(slot)
    # The time is in units for each 2**24 of speed.
    time = f.variable(_ceil_div(units << 24, total.value))
    step = _ceil_div(threads << 24, total.value * _SEARCH_STEPS)

    def capacity_of(thread: Value, slot: Pointer) -> Value:
        # An idle caller would take the range of a worker that is just about to start.
        return maximum((time.value * _speed(slot)) >> 24, thread.equals(0).to(I64))

    def is_too_short() -> Value:
        capacity.value = f.constant(I64, 0)
        with each_slot(f, pool, 0, threads) as (thread, slot):
            capacity.value += capacity_of(thread, slot)
        return capacity.value < units

    with f.while_(is_too_short):
        time.value += step
    with each_slot(f, pool, 0, threads) as (thread, slot):
        speed_so_far.value += _speed(slot)
        own = capacity_of(thread, slot)
        capacity.value -= own
        in_proportion = _ceil_div(units * speed_so_far.value, total.value)
        end.value = minimum(maximum(in_proportion, units - capacity.value), end.value + own)
        yield slot, end.value


def _while_rows_remain(f: Builder, slot: Pointer) -> Iterator[tuple[Value, Value, Value]]:
    """Yields a range's word and bounds, inside a loop that retries a compare-and-swap of it."""
    word = f.variable(f.constant(I64, 0))

    def has_rows() -> Value:
        word.value = (slot + Slot.RANGE).atomic_load()
        first, end = bounds(word.value)
        return first < end

    with f.while_(has_rows):
        yield word.value, *bounds(word.value)


def _claim() -> Function:
    """Generates the function that takes the next piece of a thread's own range, or returns 0.

    The thread thereby joins the job, which cannot end until it leaves.
    """
    f = Builder(CLAIM, I64)
    slot = Pointer(f.parameter("slot", I64.pointer))
    for word, first, end in _while_rows_remain(f, slot):
        # Before the thread joins, these may be another job's, which only makes a piece's size odd.
        least, grain = ((slot + n).atomic_load() for n in (Slot.MIN_ROWS, Slot.GRAIN))
        length = end - first
        in_halves = (word >= _JOINED) | (length >= _LONG_RANGE * least)
        spare = select(in_halves, length // 2, length // 4)
        stop = first + _ceil_div(length - spare, grain) * grain
        stop = select(end - stop < least, end, stop)
        with f.when((slot + Slot.RANGE).compare_exchange(word, _range(stop, end) | _JOINED)):
            f.return_(_range(first, stop))
    f.return_(0)
    return f.function


def _steal() -> Function:
    """Generates the function that takes a piece from the end of another's range, or returns 0.

    Two threads at work divide what is left by their speeds, so a slow one leaves a fast one its
    last rows. The range of a thread that has not joined, which may be asleep, can be taken whole.
    """
    f = Builder(STEAL, I64)
    own, other = (Pointer(f.parameter(name, I64.pointer)) for name in ("thief", "victim"))
    for word, first, end in _while_rows_remain(f, other):
        least, grain = ((own + n).load() for n in (Slot.MIN_ROWS, Slot.GRAIN))
        grains, speeds = _ceil_div(end - first, grain), _speed(own) + _speed(other)
        stolen = (grains * _speed(own) + speeds // 2) // speeds
        with f.when(stolen.equals(0) & (word >= _JOINED)):
            f.return_(0)
        start = first + (grains - maximum(stolen, 1)) * grain
        start = select(start - first < least, first, start)
        with f.when((other + Slot.RANGE).compare_exchange(word, word - (end - start))):
            f.return_(_range(start, end))
    f.return_(0)
    return f.function


def _learn() -> Function:
    """Generates the function that updates the cores' speeds from a job that has ended.

    It returns how long the job would have taken the caller alone, or 0 if nothing tells.
    """
    f = Builder(LEARN, I64)
    pool, threads = Pointer(f.parameter("pool", I64.pointer)), f.parameter("threads", I64)
    rows, work = (f.variable(f.constant(I64, 0)) for _ in range(2))
    for slot, done, time in _reports(f, pool, threads):
        rows.value += done
        work.value += time * _measured_speed(slot)
    caller = slot_of(pool, 0)
    own_rows, own_time = ((caller + n).load() for n in (Slot.ROWS_DONE, Slot.TIME_TAKEN))
    with f.when((own_rows <= 0) | (own_time <= 0)):
        f.return_(0)
    with f.when((own_time >= _MIN_MEASURED_TIME) & (own_rows < rows.value)):
        work_per_row = work.value // rows.value
        for slot, done, time in _reports(f, pool, threads):
            _add_to(slot + Slot.MEASURED_WORK, done * work_per_row)
            _add_to(slot + Slot.MEASURED_TIME, time)
        _add_to(pool + Pool.MEASURED_TIME, own_time)
        with f.when((pool + Pool.MEASURED_TIME).load() >= _LEARNING_TIME):
            (pool + Pool.MEASURED_TIME).store(0)
            _update_speeds(f, pool, threads)
    f.return_(own_time * rows.value // own_rows)
    return f.function


def _reports(f: Builder, pool: Pointer, threads: Value) -> Iterator[tuple[Pointer, Value, Value]]:
    """Yields, inside a loop, the slot, the rows and the time of each thread that took part."""
    with each_slot(f, pool, 0, threads) as (_, slot):
        rows = (slot + Slot.ROWS_DONE).load()
        with f.when(rows > 0):
            yield slot, rows, maximum((slot + Slot.TIME_TAKEN).load(), 1)


def _measured_speed(slot: Pointer) -> Value:
    return _FULL_SPEED - (slot + Slot.MEASURED_SLOWNESS).load()


def _add_to(word: Pointer, amount: Value) -> None:
    word.store(word.load() + amount)


def _update_speeds(f: Builder, pool: Pointer, threads: Value) -> None:
    """Moves each speed towards its measurement, but not far, as that may be an interruption."""
    fastest = f.variable(f.constant(I64, 1))
    with each_slot(f, pool, 0, threads) as (_, slot):
        work, time = slot + Slot.MEASURED_WORK, slot + Slot.MEASURED_TIME
        speed = _measured_speed(slot)
        measured = select(time.load() > 0, work.load() // maximum(time.load(), 1), speed)
        speed = (3 * speed + minimum(maximum(measured, speed // 2), 2 * speed)) // 4
        (slot + Slot.MEASURED_SLOWNESS).store(_FULL_SPEED - speed)
        fastest.value = maximum(fastest.value, speed)
        work.store(0)
        time.store(0)
    with each_slot(f, pool, 0, threads) as (_, slot):
        speed = maximum(_measured_speed(slot) * _FULL_SPEED // fastest.value, _LEAST_SPEED)
        (slot + Slot.MEASURED_SLOWNESS).store(_FULL_SPEED - speed)
        (slot + Slot.SLOWNESS).store(select(speed < _NEARLY_FULL_SPEED, _FULL_SPEED - speed, 0))
