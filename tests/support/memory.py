"""Measures how much memory a piece of work takes."""

import tracemalloc


def peak_bytes(work):
    """The least of three runs, since all of the process is counted.

    One run may fill a cache, or pay for a table of the interpreter that happens to double. What
    the work itself needs shows in each. No other thread may be busy meanwhile.
    """
    return min(_peak_of_one_run(work) for _ in range(3))


def _peak_of_one_run(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
