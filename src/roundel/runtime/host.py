"""Detects the host's architecture and CPU features, and chooses the target for the JIT."""

import ctypes
import sys
from dataclasses import replace
from functools import cache

from llvmlite import binding as llvm

from roundel.errors import OptionError, UnsupportedError
from roundel.lang.targets import DEVICES, TARGETS, Target
from roundel.lang.targets.x86 import BFLOAT_FEATURE
from roundel.runtime.cores import usable_cores

MOST_THREADS = 64
#: Where Linux reports each Arm feature, as an entry of the auxiliary vector and a bit of it.
_LINUX_FEATURES = {"dotprod": (16, 20), "i8mm": (26, 13)}
_MACOS_FEATURES = {"dotprod": "FEAT_DotProd", "i8mm": "FEAT_I8MM"}


@cache
def architecture() -> str:
    """Returns this process's architecture, which is not the machine's under emulation."""
    name = str(llvm.get_process_triple()).partition("-")[0]
    return {"amd64": "x86_64", "arm64": "aarch64", "arm64e": "aarch64"}.get(name, name)


def require_jit_support() -> None:
    """Checks for what generated code assumes: CPython, on x86-64 or AArch64."""
    bits, name = 8 * ctypes.sizeof(ctypes.c_void_p), sys.implementation.name
    if (bits, name) != (64, "cpython") or architecture() not in ("x86_64", "aarch64"):
        raise UnsupportedError(
            "the native engine needs a 64-bit CPython for x86_64 or aarch64, "
            f"but this is a {bits}-bit {name} for {architecture()}",
            remedy='install such a Python, or use Session(..., engine="reference") or exported C',
        )


@cache
def features() -> frozenset[str]:
    if architecture() == "x86_64":
        return frozenset(name for name, has in llvm.get_host_cpu_features().items() if has)
    # LLVM's own detection leaves out the Arm features that matter here.
    if architecture() == "aarch64" and sys.platform in ("linux", "android"):
        entry = ctypes.CDLL(None).getauxval
        entry.restype, entry.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
        return frozenset(
            name for name, (at, bit) in _LINUX_FEATURES.items() if entry(at) >> bit & 1
        )
    if architecture() == "aarch64" and sys.platform == "darwin":
        return frozenset(name for name, key in _MACOS_FEATURES.items() if _macos_has(key))
    return frozenset()


def _macos_has(key: str) -> bool:
    has = ctypes.c_int32()
    size, name = ctypes.c_size_t(ctypes.sizeof(has)), f"hw.optional.arm.{key}".encode()
    query = ctypes.CDLL(None).sysctlbyname
    return not query(name, ctypes.byref(has), ctypes.byref(size), None, ctypes.c_size_t()) and bool(
        has
    )


def runs_here(target: Target) -> bool:
    return target.isa.architecture in ("", architecture()) and features().issuperset(
        target.isa.features
    )


def available_targets() -> list[Target]:
    """Returns the targets that this CPU can run, the fastest first."""
    return list(filter(runs_here, TARGETS.values()))


def choose_target(name: str | None) -> Target:
    available = available_targets()
    name = None if name is None else str(name).strip().lower().replace("_", "-")
    if name in (None, "host"):
        return available[0]
    if name in DEVICES.keys() - TARGETS.keys():
        raise OptionError(
            f"{name} is a microcontroller, and this runs models on the computer itself",
            remedy=f"use roundel export --target {name} --verify",
        )
    if name not in (target.isa.name for target in available):
        problem = "this CPU cannot run the target" if name in TARGETS else "there is no target"
        choices = ", ".join(target.isa.name for target in available)
        raise OptionError(f"{problem} {name!r}", remedy=f"choose from {choices}")
    return TARGETS[name]


def usable_threads(wanted: int) -> int:
    """Limits threads to the cores, since more would only wait for each other."""
    return 1 if wanted == 1 else min(wanted, usable_cores(), MOST_THREADS)


def session_target(name: str | None, threads: int, *, bf16: bool) -> Target:
    target = choose_target(name).with_options(threads=usable_threads(threads))
    return with_bfloat(target) if bf16 else target


def with_bfloat(target: Target) -> Target:
    """Enables bfloat16 products if this CPU has instructions that make them faster."""
    if BFLOAT_FEATURE not in features() or "avx512f" not in target.isa.features:
        return target
    isa = replace(target.isa, features=(*target.isa.features, BFLOAT_FEATURE))
    return Target(isa, replace(target.options, bfloat16=True))
