"""Loads the process's one thread pool, whose workers start when a run first needs them."""

import ctypes
import json
import os
from functools import cache

import numpy as np

from roundel.compiler.memory.allocation import aligned_bytes
from roundel.ir.locks import COMPILE_WAIT_SECONDS, ForkSafeLock, importing
from roundel.runtime import host
from roundel.runtime.code_cache import cache as code_cache
from roundel.runtime.library import load_library, prelink

_lock = ForkSafeLock(COMPILE_WAIT_SECONDS)


def pool_addresses() -> tuple[int, int]:
    """Returns the addresses of the parallel-for function and of the pool's state."""
    with _lock.held():
        return _load_pool()


def _compile_pool() -> list[bytes]:
    """Returns the pool's description as JSON, and then its code."""
    with importing():
        from roundel.lang.print_llvm import print_llvm
        from roundel.lang.targets import TARGETS
        from roundel.runtime.codegen import jit, thread_pool_code, work_division

    can_yield = hasattr(os, "sched_yield")
    functions = thread_pool_code.pool_functions(host.architecture(), can_yield=can_yield)
    code = jit.compile_object(print_llvm(functions), TARGETS["portable"].isa)
    entry = thread_pool_code.PARALLEL_FOR
    description = entry, thread_pool_code.PYTHON_IMPORTS, work_division.POOL_WORDS
    return [json.dumps(description).encode(), *prelink([code], [entry])]


@cache
def _load_pool() -> tuple[int, int]:
    key = host.machine_code_key("thread pool")
    if not (parts := list(map(bytes, code_cache.load(key, code_cache.MEMO) or ()))):
        code_cache.store(key, parts := _compile_pool(), code_cache.MEMO)
    entry, python_imports, words = json.loads(parts[0])
    library = load_library(parts[1:], [entry], python_imports)
    memory = aligned_bytes(words * np.dtype(np.int64).itemsize)
    # Workers still sleep in this code as the interpreter shuts down, so it is never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, memory)))
    if hasattr(os, "register_at_fork"):
        # A child has no workers, and starts its own.
        os.register_at_fork(after_in_child=lambda: memory.fill(0))
    return library.address(entry), memory.ctypes.data
