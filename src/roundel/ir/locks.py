"""Provides locks that stay usable in a forked child, by `os.register_at_fork` handlers.

A forked child has only the thread that forked, so it could never take a lock that another thread
held, and would find that thread's work half done. A fork therefore first waits for each
`ForkSafeLock` to be free, and the child gets new locks.
"""

# Fork handlers run in reverse order of registration. This import puts logging's after ours, so
# that a thread we wait for can still take logging's lock, as importing a library often does.
import logging  # noqa: F401
import os
import sys
import threading
import time
import weakref
from collections import defaultdict
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

#: How long a fork waits for a run, which may be endless or be waiting for the forking thread.
RUN_WAIT_SECONDS = 5.0
#: How long it waits for work that is sure to end, such as a compile.
COMPILE_WAIT_SECONDS = 600.0
_POLL_SECONDS = 0.0005

# A set can be changed and copied atomically, which a WeakSet cannot.
_locks: set[weakref.ref["ForkSafeLock"]] = set()
#: The forking thread holds this. Others queue on it, so that a busy one cannot starve the fork.
_gate = threading.RLock()
_fork_is_pending = False


class ForkSafeLock:
    """A reentrant lock, used as `with lock.held():`. A fork waits up to `wait_seconds` for it."""

    def __init__(self, wait_seconds: float) -> None:
        self.wait_seconds = wait_seconds
        #: Set in a child that was forked while another thread still held the lock.
        self.was_abandoned = False
        self._lock: Any = threading.RLock()
        _locks.add(weakref.ref(self, _locks.discard))

    def held(self) -> AbstractContextManager[object]:
        # A thread that the fork is waiting for must go on.
        if _fork_is_pending and not _delays_fork():
            with _gate:
                pass
        return self._lock  # type: ignore[no-any-return]

    def held_at_once(self) -> AbstractContextManager[object]:
        """Does not queue behind a fork: for finalizers and imports, which run under any lock."""
        return self._lock  # type: ignore[no-any-return]


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.compiling = ForkSafeLock(COMPILE_WAIT_SECONDS)
        self.running = ForkSafeLock(RUN_WAIT_SECONDS)
        #: What this thread has acquired in order to fork.
        self.acquired: list[Any] = []


_thread = _PerThread()
_import_lock = ForkSafeLock(COMPILE_WAIT_SECONDS)


def importing() -> AbstractContextManager[object]:
    """For deferred imports, which threads must do in turn.

    Some packages import all their modules. If two threads enter one by different modules, each
    waits for the other's module, and Python raises a deadlock error.
    """
    return _import_lock.held_at_once()


def compiling() -> AbstractContextManager[object]:
    """Delays forks, but not other threads, during a block that parses or compiles."""
    return _thread.compiling.held()


def running() -> AbstractContextManager[object]:
    """Delays forks, but not other threads, during a block that may be endless."""
    return _thread.running.held()


def _all_locks() -> list[ForkSafeLock]:
    return [lock for reference in _locks.copy() if (lock := reference()) is not None]


def _delays_fork() -> bool:
    """Whether this thread holds a lock that a fork waits for."""
    return any(lock.wait_seconds and lock._lock._is_owned() for lock in _all_locks())


def _before_fork() -> None:
    """Takes all the locks at once or none, so the order in which threads nest them is free."""
    global _fork_is_pending
    acquired = _thread.acquired
    _gate.acquire()
    _fork_is_pending = True
    # Each time limit has its own clock, so that a run's first compile does not use up its time.
    waited: defaultdict[float, float] = defaultdict(float)
    while True:
        began, wait_seconds = time.monotonic(), 0.0
        for lock in _all_locks():
            if lock._lock.acquire(blocking=False):
                acquired.append(lock._lock)
            else:
                wait_seconds = max(wait_seconds, lock.wait_seconds)
        if waited[wait_seconds] >= wait_seconds:
            return
        _release_acquired()
        time.sleep(_POLL_SECONDS)
        waited[wait_seconds] += time.monotonic() - began


def _release_acquired() -> None:
    while _thread.acquired:
        _thread.acquired.pop().release()


def _after_fork_in_parent() -> None:
    global _fork_is_pending
    _release_acquired()
    _fork_is_pending = False
    _gate.release()


def _after_fork_in_child() -> None:
    global _fork_is_pending, _gate
    _fork_is_pending, _gate = False, threading.RLock()
    locks = _all_locks()
    for lock in locks:
        if lock._lock.acquire(blocking=False):
            lock._lock.release()
        else:
            lock.was_abandoned = True
    _release_acquired()
    for lock in locks:
        # Even a free lock may still list the parent's threads as waiting for it.
        if not lock._lock._is_owned():
            lock._lock = threading.RLock()
    if sys.version_info < (3, 12):
        _renew_cached_property_locks()


def _renew_cached_property_locks() -> None:
    """Python 3.11 gives each `cached_property` one lock, which all instances of its class share."""
    for name, module in sys.modules.copy().items():
        if name.startswith("roundel.") and module:
            for item in vars(module).values():
                if isinstance(item, type) and item.__module__ == name:
                    for member in vars(item).values():
                        if isinstance(member, cached_property):
                            vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
