"""The values that a session keeps from one run to the next."""

import mmap
import threading
from typing import NamedTuple, TypeAlias

import numpy as np

from roundel.ir.dtypes import Array

_LAZY_FROM_BYTES = 64 << 10


#: By key, each variable as it is and as it began.
Saved: TypeAlias = dict[str, tuple[Array, Array | int]]


class _Buffer(NamedTuple):
    current: Array
    initial: Array | int


def _filled(size: int, initial: Array | int) -> Array:
    """Zeros that span pages take memory only once they are written, as a cache of keys is."""
    if isinstance(initial, int) and not initial and size >= _LAZY_FROM_BYTES:
        return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
    return np.full(size, initial, np.uint8)


class State:
    """The bytes of each variable. They never move, so compiled code can hold their address."""

    def __init__(self) -> None:
        self._buffers: dict[str, _Buffer] = {}
        #: Held for the whole of a run that may touch a variable.
        self.lock = threading.RLock()

    def buffer(self, key: str, size: int, initial: Array | int) -> Array:
        """Made on first use, from its bytes or from one byte that fills it."""
        if key not in self._buffers:
            self._buffers[key] = _Buffer(_filled(size, initial), initial)
        return self._buffers[key].current

    def reset(self) -> None:
        with self.lock:
            for current, initial in self._buffers.values():
                current[:] = initial

    def saved(self) -> Saved:
        with self.lock:
            return {key: (now.copy(), initial) for key, (now, initial) in self._buffers.items()}

    def restore(self, saved: Saved) -> None:
        with self.lock:
            for key, (current, initial) in saved.items():
                self.buffer(key, current.size, initial)[:] = current
