"""Shares a compile's work among short-lived threads.

`ThreadPoolExecutor` would refuse work once the main thread has ended, or where threads are scarce.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from roundel.runtime.cores import usable_cores

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

#: Python's own part of the work is serial, so more threads would add only memory.
_MAX_THREADS = 6


def parallel_map(
    function: Callable[[_Item], _Result],
    items: Sequence[_Item],
    meanwhile: Callable[[], object] | None = None,
) -> list[_Result]:
    """Returns the results in order. No thread outlives the call, and one item needs none.

    The calling thread runs `meanwhile` as the others begin, and then works with them.
    After an error or an interrupt, the items that are under way finish and no others start.
    """
    waiting = deque(enumerate(items))
    results: dict[int, _Result] = {}
    errors: list[BaseException] = []

    def work() -> None:
        while not errors:
            try:
                number, item = waiting.popleft()
            except IndexError:
                return
            results[number] = function(item)

    def assist() -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)

    count = min(len(items), usable_cores(), _MAX_THREADS) if len(items) > 1 else 1
    threads = [threading.Thread(target=assist, name="roundel-compile") for _ in range(count - 1)]
    try:
        # If the system has no thread to give, the caller does more itself.
        with suppress(RuntimeError):
            for thread in threads:
                thread.start()
        if meanwhile:
            meanwhile()
        work()
    finally:
        waiting.clear()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
    if errors:
        raise errors[0]
    return [results[number] for number in range(len(items))]
