"""Identifies this process's CPU, and loads LLVM for that only where it must."""

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy  # noqa: F401 (loads the module that `signature` reads)

from roundel.ir.locks import importing


def process_triple() -> str:
    # The interpreter's own triple, unlike `uname`, is right for a 32-bit Python on a 64-bit kernel.
    if sys.platform == "linux":
        return str(getattr(sys.implementation, "_multiarch", "") or os.uname().machine)
    with importing():
        from llvmlite import binding as llvm

    return str(llvm.get_process_triple())


def llvm_features() -> list[str]:
    with importing():
        from llvmlite import binding as llvm

    return [name for name, has in llvm.get_host_cpu_features().items() if has]


@cache
def signature() -> str | None:
    """Returns a text that differs between x86 CPUs with other features, or None if there is none.

    Linux describes the real CPU, and NumPy the one that an emulator or a debugger presents.
    """
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("flags"):
                return f"{line}{sys.modules['numpy._core._multiarray_umath'].__cpu_features__}"
    return None
