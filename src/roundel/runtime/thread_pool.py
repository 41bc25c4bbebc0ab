"""Loads the process's one thread pool, whose workers start when a run first needs them."""

import ctypes
import os
from functools import cache

import numpy as np

from roundel.compiler.memory.allocation import aligned_bytes
from roundel.ir.locks import COMPILE_WAIT_SECONDS, ForkSafeLock
from roundel.lang.print_llvm import print_llvm
from roundel.lang.targets import TARGETS
from roundel.runtime import host, jit, thread_pool_code

_PAUSES = {"x86_64": "llvm.x86.sse2.pause"}
_lock = ForkSafeLock(COMPILE_WAIT_SECONDS)


def pool_addresses() -> tuple[int, int]:
    """Returns the addresses of the parallel-for function and of the pool's state."""
    with _lock.held():
        return _load_pool()


@cache
def _load_pool() -> tuple[int, int]:
    pause = _PAUSES.get(host.architecture())
    functions = thread_pool_code.pool_functions(pause, can_yield=hasattr(os, "sched_yield"))
    code = jit.compile_object(print_llvm(functions), TARGETS["portable"].isa)
    library = jit.Library([code], [thread_pool_code.PARALLEL_FOR], thread_pool_code.PYTHON_IMPORTS)
    memory = aligned_bytes(thread_pool_code.POOL_WORDS * np.dtype(np.int64).itemsize)
    # Workers still sleep in this code as the interpreter shuts down, so it is never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, memory)))
    if hasattr(os, "register_at_fork"):
        # A child has no workers, and starts its own.
        os.register_at_fork(after_in_child=lambda: memory.fill(0))
    return library.address(thread_pool_code.PARALLEL_FOR), memory.ctypes.data
