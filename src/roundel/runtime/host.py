"""Detects the host's architecture and CPU features, and chooses the target for the JIT.

LLVM and the descriptions of the instruction sets are slow to import, so the code cache keeps their
answers, and a cached model opens without them.
"""

from __future__ import annotations

import ctypes
import sys
from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING

from roundel.errors import OptionError, UnsupportedError
from roundel.ir.locks import importing
from roundel.runtime import cpu
from roundel.runtime.code_cache import cache as code_cache
from roundel.runtime.cores import usable_cores

if TYPE_CHECKING:
    from roundel.lang.targets import Target

MOST_THREADS = 64
#: Where Linux reports each Arm feature, as an entry of the auxiliary vector and a bit of it.
_LINUX_FEATURES = {"dotprod": (16, 20), "i8mm": (26, 13), "fullfp16": (16, 10)}
_MACOS_FEATURES = {"dotprod": "FEAT_DotProd", "i8mm": "FEAT_I8MM", "fullfp16": "FEAT_FP16"}


@cache
def architecture() -> str:
    """Returns this process's architecture, which is not the machine's under emulation."""
    name = cpu.process_triple().partition("-")[0]
    return {"amd64": "x86_64", "arm64": "aarch64", "arm64e": "aarch64"}.get(name, name)


def platform_name() -> str:
    """Returns the platform whose packages this process can load, such as x86_64-linux."""
    return f"{architecture()}-{sys.platform}"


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
        if not (signature := cpu.signature()):
            return frozenset(cpu.llvm_features())
        key = code_cache.make_key("features", signature)
        return frozenset(code_cache.memoized(key, cpu.llvm_features))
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
    with importing():
        from roundel.lang.targets import TARGETS

    return list(filter(runs_here, TARGETS.values()))


def _available_names() -> list[str]:
    """Returns the names of `available_targets`."""
    key = code_cache.make_key("targets", architecture(), sorted(features()))
    remembered: list[str] | None = code_cache.load_memo(key)
    # Once the targets have been imported, a program may have registered its own.
    if remembered and "roundel.lang.targets" not in sys.modules:
        return remembered
    names = [target.isa.name for target in available_targets()]
    if not remembered:
        with importing():
            from roundel.lang.targets import BUILT_IN_NAMES

        code_cache.store_memo(key, [name for name in names if name in BUILT_IN_NAMES])
    return names


def choose_target(name: str | None) -> Target:
    with importing():
        from roundel.lang.targets import TARGETS

    return TARGETS[_choose_name(name, [target.isa.name for target in available_targets()])]


def target_name(typed: str | None) -> str:
    return "host" if typed is None else str(typed).strip().lower().replace("_", "-")


def _choose_name(name: str | None, available: list[str]) -> str:
    name = target_name(name)
    if name == "host" or name in available:
        return available[0] if name == "host" else name
    with importing():
        from roundel.lang.targets import DEVICES, TARGETS

    if name in DEVICES.keys() - TARGETS.keys():
        raise OptionError(
            f"{name} is a microcontroller, and this runs models on the computer itself",
            remedy=f"use roundel export --target {name} --verify",
        )
    problem = "this CPU cannot run the target" if name in TARGETS else "there is no target"
    raise OptionError(f"{problem} {name!r}", remedy=f"choose from {', '.join(available)}")


def usable_threads(wanted: int) -> int:
    """Limits threads to the cores, since more would only wait for each other."""
    return 1 if wanted == 1 else min(wanted, usable_cores(), MOST_THREADS)


class LazyTarget:
    """Names a session's target, which is imported only if something has to be compiled."""

    def __init__(
        self,
        name: str | None,
        threads: int,
        *,
        bf16: bool,
        fp16: bool = False,
        caches_weights: bool = True,
        optimizes: bool = True,
    ) -> None:
        #: Whether a program goes into the code cache even if its weights are large.
        self.caches_weights = caches_weights
        #: Without optimization LLVM selects Arm's instructions by another, less complete method.
        self.optimizes = optimizes or architecture() != "x86_64"
        self.name = _choose_name(name, _available_names())
        self.threads, self.bf16, self.fp16 = usable_threads(threads), bf16, fp16

    @classmethod
    def of(cls, target: Target) -> LazyTarget:
        lazy = cls(target.isa.name, 1, bf16=target.options.bfloat16, fp16=target.options.float16)
        lazy.threads, lazy.resolved = target.options.threads, target
        return lazy

    @cached_property
    def resolved(self) -> Target:
        target = choose_target(self.name).with_options(threads=self.threads)
        target = _with_float16(target) if self.fp16 else target
        return with_bfloat(target) if self.bf16 else target


def session_target(name: str | None, threads: int, *, bf16: bool, fp16: bool = False) -> Target:
    return LazyTarget(name, threads, bf16=bf16, fp16=fp16).resolved


def machine_code_key(*inputs: object) -> str:
    """Returns the code cache's key for compiling `inputs` for this CPU."""
    return code_cache.make_key(inputs, architecture(), sorted(features()))


def _with_float16(target: Target) -> Target:
    """Enables float16 arithmetic if this CPU has it."""
    with importing():
        from roundel.lang.targets.arm import with_float16

    return wanted if runs_here(wanted := with_float16(target)) else target


def with_bfloat(target: Target) -> Target:
    """Enables bfloat16 products if this CPU has instructions that make them faster."""
    with importing():
        from roundel.lang.targets.x86 import BFLOAT_FEATURE

    if BFLOAT_FEATURE not in features() or "avx512f" not in target.isa.features:
        return target
    isa = replace(target.isa, features=(*target.isa.features, BFLOAT_FEATURE))
    return replace(target, isa=isa).with_options(bfloat16=True)
