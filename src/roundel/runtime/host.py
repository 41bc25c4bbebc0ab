"""What the CPU under this process can do."""

import ctypes
import os
import platform
import sys
from functools import cache

from llvmlite import binding as llvm

from roundel.errors import OptionError
from roundel.lang.targets import TARGETS, Target

MOST_THREADS = 64
_AT_HWCAP = 16
_HWCAP_DOT_PRODUCT = 1 << 20


def architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@cache
def features() -> frozenset[str]:
    if architecture() == "x86_64":
        return frozenset(name for name, has in llvm.get_host_cpu_features().items() if has)
    # LLVM does not report the dot product instructions. Every Apple core has them.
    has_dot = architecture() == "aarch64" and sys.platform == "darwin"
    if architecture() == "aarch64" and sys.platform == "linux":
        has_dot = bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_DOT_PRODUCT)
    return frozenset(["dotprod"] * has_dot)


def available_targets() -> list[Target]:
    """Those that run here, the fastest first."""
    return [
        target
        for target in TARGETS.values()
        if target.architecture in ("", architecture()) and features().issuperset(target.features)
    ]


def choose_target(name: str | None) -> Target:
    available = available_targets()
    if name in (None, "host"):
        return available[0]
    if name not in (target.name for target in available):
        problem = "this CPU cannot run the target" if name in TARGETS else "there is no target"
        choices = ", ".join(target.name for target in available)
        raise OptionError(f"{problem} {name!r}", remedy=f"choose from {choices}")
    return TARGETS[name]


def usable_threads(wanted: int) -> int:
    """More threads than cores would only wait for each other."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(wanted, cores or 1, MOST_THREADS)
