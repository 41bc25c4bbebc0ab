"""Lists the platforms that packages and the C library are built for."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from roundel.errors import OptionError, nearest_hint
from roundel.lang.targets import TARGETS, Target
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

    @property
    def architecture(self) -> str:
        return self.name.partition("-")[0]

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


_X86 = _targets("avx512-vnni", "avx512", "avx2-vnni", "avx2", "portable")
_ARM = _targets("neon-i8mm", "neon-dot", "neon")

PLATFORMS = {
    platform.name: platform
    for platform in (
        Platform("x86_64-linux", "x86_64-linux-gnu", _X86, "x86_64-linux-gnu.2.17"),
        Platform("aarch64-linux", "aarch64-linux-gnu", _ARM, "aarch64-linux-gnu.2.17"),
        # Zig has no headers for Android, so the library is compiled with musl's: see `sdk`.
        Platform(
            "aarch64-android",
            "aarch64-unknown-linux-android",
            _ARM,
            "aarch64-linux-musl",
            ("-ffixed-x18", "-D__ANDROID__", "-D__errno_location=__errno"),
        ),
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
