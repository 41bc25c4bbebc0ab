"""Lists the platforms that packages and the C library are built for."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from roundel.deploy.wasm_linker import link_module
from roundel.errors import OptionError, nearest_hint
from roundel.lang.targets import TARGETS, Target
from roundel.lang.targets.armv7 import ARMV7_NEON
from roundel.lang.targets.wasm import RELAXED_SIMD, SIMD128
from roundel.options import one_of
from roundel.runtime.codegen.linker import link_image
from roundel.runtime.host import platform_name


@dataclass(frozen=True)
class Platform:
    name: str
    #: LLVM's triple, which sets the calling convention and the reserved registers. LLVM sees
    #: the system and the ABI only if it has all four parts.
    triple: str
    #: Its instruction sets, the fastest first. The last runs on every CPU of the platform.
    targets: tuple[Target, ...]
    #: Zig's name for the system that the C library is built for, with the oldest libc supported.
    zig_target: str
    c_flags: tuple[str, ...] = ()
    #: Joins object files into the code that a package stores, given the names to export.
    link: Callable[[Sequence[bytes], Iterable[str]], bytes] = link_image
    has_threads: bool = True
    #: What Zig needs beyond `c_flags`, in its own names.
    zig_flags: tuple[str, ...] = ()

    @property
    def architecture(self) -> str:
        return self.name.partition("-")[0]

    def with_float_abi(self, name: str | None) -> "Platform":
        """Returns the platform with its C library built for a calling convention of 32-bit Arm.

        Generated code passes no floats to functions, so packages are the same for both.
        """
        if name is None:
            return self
        if self.architecture != "armv7":
            raise OptionError(
                f"{self.name} has only one float ABI", remedy="that option is for armv7-linux"
            )
        abi = one_of("the float ABI", name, list(_ARMV7_SYSTEMS))
        return replace(self, zig_target=_ARMV7_SYSTEMS[abi])

    @property
    def has_c_library(self) -> bool:
        """Whether C runs its packages. Otherwise a JavaScript module does."""
        return bool(self.zig_target)

    def chosen_targets(self, names: Sequence[str]) -> list[Target]:
        """Returns the named instruction sets, the fastest first, or all if none is named."""
        known = [target.isa.name for target in self.targets]
        for name in names:
            if name not in known:
                raise OptionError(
                    f"{self.name} has no target {name!r}", remedy=f"choose from {', '.join(known)}"
                )
        return [target for target in self.targets if not names or target.isa.name in names]


def _targets(*names: str) -> tuple[Target, ...]:
    return tuple(TARGETS[name] for name in names)


_X86 = _targets("avx512-zen5", "avx512-vnni", "avx512", "avx2-vnni", "avx2", "portable")
_ARM = _targets("neon-i8mm", "neon-dot", "neon")
_ARMV7_SYSTEMS = {"hard": "arm-linux-gnueabihf.2.17", "softfp": "arm-linux-gnueabi.2.17"}
_WASM = Target(RELAXED_SIMD), Target(SIMD128)

PLATFORMS = {
    platform.name: platform
    for platform in (
        Platform("x86_64-linux", "x86_64-linux-gnu", _X86, "x86_64-linux-gnu.2.17"),
        Platform("aarch64-linux", "aarch64-linux-gnu", _ARM, "aarch64-linux-gnu.2.17"),
        Platform(
            "armv7-linux",
            ARMV7_NEON.triple,
            _targets(ARMV7_NEON.name),
            _ARMV7_SYSTEMS["hard"],
            # Otherwise `stat` fails on a file system whose inode numbers have 64 bits.
            ("-D_FILE_OFFSET_BITS=64",),
            # The library itself does without NEON, so that it can say when a CPU has none.
            zig_flags=("-mcpu=generic+v7a+vfp3d16-neon-d32",),
        ),
        # Zig has no headers for Android, so the library is compiled with musl's: see `sdk`.
        Platform(
            "aarch64-android",
            "aarch64-unknown-linux-android",
            _ARM,
            "aarch64-linux-musl",
            (
                "-mcpu=generic+reserve_x18",
                "-D__ANDROID__",
                "-D__errno_location=__errno",
                "-fno-builtin-bcmp",
            ),
        ),
        Platform("wasm32", SIMD128.triple, _WASM, "", link=link_module, has_threads=False),
    )
}


def platform_named(name: str | None) -> Platform:
    """Returns a platform, which by default is this machine's."""
    wanted = platform_name() if name is None else str(name).strip().lower()
    if wanted in PLATFORMS:
        return PLATFORMS[wanted]
    choices = f"choose from {', '.join(PLATFORMS)}"
    if name is None:
        raise OptionError(f"packages do not run on {sys.platform}: name a platform", remedy=choices)
    hint = nearest_hint(wanted, PLATFORMS)
    raise OptionError(f"there is no platform {name!r}", remedy=f"{choices}; {hint}".rstrip("; "))
