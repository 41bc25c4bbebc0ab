"""Holds the variables that a session keeps between runs, such as RNN state or a KV cache."""

import mmap
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeAlias

import numpy as np

from roundel.errors import RoundelError
from roundel.ir.dtypes import Array
from roundel.ir.locks import RUN_WAIT_SECONDS, ForkSafeLock

_LAZY_FROM_BYTES = 64 << 10
#: The key of the generator that random operators with no seed share. Those of the others' start so.
RANDOM_KEY = "random numbers"


#: Each variable's current and initial contents, by key.
Saved: TypeAlias = dict[str, tuple[Array, Array | int]]


class _Buffer(NamedTuple):
    current: Array
    initial: Array | int


def variable_key(name: str, container: str = "") -> str:
    """Returns the key of a resource variable."""
    return repr((container, name))


def _filled(size: int, initial: Array | int) -> Array:
    """Large zeroed buffers are mapped lazily, so a KV cache takes memory only as it fills."""
    if isinstance(initial, int) and not initial and size >= _LAZY_FROM_BYTES:
        return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
    return np.full(size, initial, np.uint8)


class State:
    """The bytes of each variable. They never move, so compiled code can hold their address."""

    def __init__(self, fork_wait_seconds: float = RUN_WAIT_SECONDS) -> None:
        self._buffers: dict[str, _Buffer] = {}
        self._lock = ForkSafeLock(fork_wait_seconds)

    def __contains__(self, key: str) -> bool:
        return key in self._buffers

    def locked(self) -> AbstractContextManager[object]:
        """Returns the lock to hold during a run that may touch a variable."""
        if self._lock.was_abandoned:
            raise RoundelError(
                "this process was forked during another thread's long run of the model, "
                "so the model's variables are half updated",
                remedy="call reset() on the session, or fork between runs",
            )
        return self._lock.held()

    def buffer(self, key: str, size: int, initial: Array | int) -> Array:
        """Returns a variable's bytes, which are allocated and initialized on first use."""
        if key not in self._buffers:
            # Of two threads that get here at once, both must use the same buffer.
            self._buffers.setdefault(key, _Buffer(_filled(size, initial), initial))
        return self._buffers[key].current

    def seed(self, seed: int) -> None:
        """Chooses the stream of the random operators that have no seed. Call it before any run."""
        initial = np.array([0, seed], np.uint64).view(np.uint8)
        self.buffer(RANDOM_KEY, initial.size, initial)

    def reset(self) -> None:
        with self._lock.held():
            for current, initial in self._buffers.copy().values():
                current[:] = initial
            self._lock.was_abandoned = False

    def saved(self, keys: Iterable[str] | None = None) -> Saved:
        """Returns copies of some variables, or of all."""
        with self.locked():
            buffers = self._buffers.copy() if keys is None else {k: self._buffers[k] for k in keys}
            return {key: (now.copy(), initial) for key, (now, initial) in buffers.items()}

    def restore(self, saved: Saved) -> None:
        with self.locked():
            for key, (current, initial) in saved.items():
                self.buffer(key, current.size, initial)[:] = current
