"""The C compilers that build an export, and how their failures are reported."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from roundel.errors import OptionError, UnsupportedError, VerificationError
from roundel.extras import install_hint
from roundel.firmware.boards import Board
from roundel.firmware.project import TUNING
from roundel.lang.targets import Target
from roundel.runtime.host import architecture

_ARM_GCC = "arm-none-eabi-gcc"
_BARE = "-ffreestanding", "-ffunction-sections", "-fdata-sections", "-fomit-frame-pointer"


class Linker(NamedTuple):
    command: tuple[str, ...]
    libraries: tuple[str, ...] = ()
    #: Whether it is the linker itself, which takes its options without "-Wl,".
    is_direct: bool = False


@dataclass(frozen=True)
class Toolchain:
    name: str
    #: With the flags that choose the CPU.
    compiler: tuple[str, ...]
    #: Each is tried if the one before it fails, as it does for want of a library.
    linkers: tuple[Linker, ...]

    def compile(self, folder: Path, sources: Sequence[str], flags: Sequence[str]) -> None:
        """Leaves an object file beside each."""
        # Given several, `zig cc` would merge them. On Windows it would end their names in .obj.
        for source in sources:
            output = str(Path(source).with_suffix(".o"))
            self._check(_ran([*self.compiler, *flags, "-c", source, "-o", output], folder))

    def link(self, folder: Path, output: str, arguments: Sequence[str]) -> Path:
        for linker in self.linkers:
            given = [word.removeprefix("-Wl," * linker.is_direct) for word in arguments]
            done = _ran([*linker.command, *given, *linker.libraries, "-o", output], folder)
            if not done.returncode:
                break
        self._check(done)
        return folder / output

    def _check(self, done: subprocess.CompletedProcess[str]) -> None:
        if done.returncode:
            lines = done.stderr.splitlines()
            telling = [line for line in lines if "error" in line.lower() or "undefined" in line]
            said = "; ".join((telling or lines)[:3])[:600] or f"status {done.returncode}"
            error = VerificationError(f"{self.name} could not build the C: {said}")
            error.add_note(done.stderr[:8000])
            raise error


def _ran(command: Sequence[str], folder: Path) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
    except OSError as error:
        raise UnsupportedError(f"cannot start {command[0]}: {error.strerror}") from error


def _zig() -> str | None:
    package = find_spec("ziglang")
    return (
        shutil.which("zig", path=Path(package.origin).parent)
        if package and package.origin
        else None
    )


def _no_zig(problem: str) -> UnsupportedError:
    return UnsupportedError(problem, remedy=install_hint("ziglang"))


def _found(name: str) -> str | None:
    path = shutil.which(name)
    return path and str(Path(path).absolute())


def _words(command: str) -> list[str]:
    """On Windows a backslash is part of a path, and no escape."""
    try:
        return shlex.split(command.replace("\\", "/") if os.name == "nt" else command) or [command]
    except ValueError as error:
        raise OptionError(f"cannot read the compiler's command {command!r}: {error}") from error


def cross_toolchain(board: Board, compiler: str | None) -> Toolchain:
    """`compiler` is "zig", "gcc" or the path of an arm-none-eabi-gcc. None takes what there is."""
    zig = _zig()
    if compiler == "zig" or (compiler is None and (zig or not board.gcc or not _found(_ARM_GCC))):
        if not zig:
            other = f"{_ARM_GCC} or " * bool(board.gcc and compiler is None)
            raise _no_zig(f"verifying needs a cross compiler, {other}zig")
        # `zig cc` first builds its runtime library, which takes a while and is seldom needed.
        headers = str(Path(zig).with_name("lib") / "include")
        clang = zig, "clang", *board.clang, "-nostdinc", "-isystem", headers
        linkers = Linker((zig, "ld.lld"), is_direct=True), Linker((zig, "cc", *board.zig, "-O2"))
        return Toolchain("zig", (*clang, *_BARE, *TUNING["Clang"]), linkers)
    if not board.gcc:
        raise OptionError(f"{compiler} cannot build for this target", remedy="use zig")
    name = _ARM_GCC if compiler in (None, "gcc") else str(compiler)
    if not (gcc := _found(name)):
        raise UnsupportedError(
            f"there is no compiler {name!r}", remedy="choose zig, gcc or the path of an " + _ARM_GCC
        )
    if not _ran([gcc, "-dumpmachine"], Path(gcc).parent).stdout.startswith("arm-"):
        raise OptionError(f"{name} does not build for Arm", remedy=f"use zig or an {_ARM_GCC}")
    linker = gcc, *board.gcc, "-nostdlib"
    linkers = Linker(linker, ("-lgcc",)), Linker(linker, ("-lm", "-lc", "-lgcc"))
    return Toolchain(Path(name).name, (gcc, *board.gcc, *_BARE, *TUNING["GNU"]), linkers)


def linux_toolchain(target: Target, compiler: str | None) -> Toolchain:
    """For another architecture. It links statically, so that QEMU needs no libraries."""
    gcc = f"{target.architecture}-linux-gnu-gcc"
    if compiler == "zig" or (compiler is None and not _found(gcc)):
        if not (zig := _zig()):
            raise _no_zig(f"verifying needs a cross compiler, {gcc} or zig")
        # Zig has its own names for the extensions.
        names = ("baseline", *target.features)
        system = f"{target.architecture}-linux-musl"
        command: tuple[str, ...] = zig, "cc", "-target", system, f"-mcpu={'+'.join(names)}"
        return Toolchain("zig", command, (Linker((*command, "-static"), ("-lm",)),))
    name = gcc if compiler in (None, "gcc") else str(compiler)
    if not (path := _found(name)):
        raise UnsupportedError(f"there is no compiler {name!r}", remedy=f"use zig or {gcc}")
    if not _ran([path, "-dumpmachine"], Path(path).parent).stdout.startswith(target.architecture):
        raise OptionError(
            f"{name} does not build for {target.architecture}", remedy=f"use zig or {gcc}"
        )
    linker = Linker((path, "-static"), ("-lm",))
    return Toolchain(Path(name).name, (path, *target.c_flags), (linker,))


def native_toolchain(target: Target, compiler: str | None) -> Toolchain:
    """`compiler` is "zig" or a command. None takes $CC, then cc, then zig."""
    if target.architecture not in ("", architecture()):
        raise OptionError(
            f"cannot build {target.name} code for this machine", remedy="use the target host"
        )
    name = compiler or os.environ.get("CC") or ("cc" if _found("cc") else "zig")
    if name == "zig":
        if not (zig := _zig()):
            raise _no_zig("this needs a C compiler, such as zig")
        # By default it would use all that this CPU has.
        command: tuple[str, ...] = zig, "cc", "-mcpu=baseline"
    else:
        program, *options = [name] if _found(name) else _words(name)
        if not (path := _found(program)):
            raise UnsupportedError(
                f"there is no compiler {name!r}", remedy="choose another, or zig"
            )
        command = path, *options
    flags = *target.c_flags, "-fno-asynchronous-unwind-tables"
    return Toolchain(Path(name).name, (*command, *flags), (Linker(command, ("-lm",)),))
