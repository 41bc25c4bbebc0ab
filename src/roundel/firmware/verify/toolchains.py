"""Finds and runs the C compilers and linkers that build an export, and reports their errors."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from roundel.errors import OptionError, UnsupportedError, VerificationError
from roundel.extras import install_hint
from roundel.firmware.project import TUNING
from roundel.firmware.verify.boards import Board
from roundel.firmware.verify.flags import for_compiler, last_value, not_overridden, split_command
from roundel.lang.targets import Target
from roundel.runtime.host import architecture

_BARE = "-ffreestanding", "-ffunction-sections", "-fdata-sections"


class Linker(NamedTuple):
    command: tuple[str, ...]
    libraries: tuple[str, ...] = ()
    #: Whether it is the linker itself, which takes its options without "-Wl,".
    is_direct: bool = False
    #: Whether it is the compiler's own driver, which takes the same flags when it links.
    takes_flags: bool = True

    def arguments(self, flags: Sequence[str], given: Sequence[str]) -> list[str]:
        words = [*(f for f in flags if self.takes_flags or f.startswith("-Wl,")), *given]
        if not self.is_direct:
            return words
        return [part for w in words for part in (w[4:].split(",") if w[:4] == "-Wl," else [w])]


@dataclass(frozen=True)
class Toolchain:
    name: str
    #: The compiler's command, with the flags that choose the CPU.
    compiler: tuple[str, ...]
    #: Each is tried if the one before it fails, as it does for want of a library.
    linkers: tuple[Linker, ...]

    def compile(self, folder: Path, sources: Sequence[str], flags: Sequence[str]) -> None:
        """Compiles each source to an object file beside it."""
        # Given several, `zig cc` would merge them. On Windows it would end their names in .obj.
        for source in sources:
            self._translate(folder / source, (folder / source).with_suffix(".o"), [*flags, "-c"])

    def listing(self, source: Path, flags: Sequence[str]) -> str:
        """Returns the assembly that the compiler makes of a source."""
        output = source.with_suffix(".s")
        self._translate(source, output, [*flags, "-fno-lto", "-S"])
        return output.read_text(errors="replace")

    def _translate(self, source: Path, output: Path, flags: Sequence[str]) -> None:
        # It runs in the user's own folder, since their flags may hold relative paths.
        command = [*self.compiler, *for_compiler(flags), str(source), "-o", str(output)]
        done = _run_tool(command, None)
        done.stderr = done.stderr.replace(f"{source.parent}{os.sep}", "")
        self._check(done)

    def link(
        self, folder: Path, output: str, arguments: Sequence[str], flags: Sequence[str] = ()
    ) -> Path:
        """Links with the first linker that works. `flags` are those of the objects' compilation."""
        for linker in self.linkers:
            given = linker.arguments(flags, arguments)
            done = _run_tool([*linker.command, *given, *linker.libraries, "-o", output], folder)
            if not done.returncode:
                break
        self._check(done)
        return folder / output

    def run(self, folder: Path, command: Sequence[str]) -> None:
        """Runs another of the toolchain's programs, such as its archiver."""
        self._check(_run_tool(command, folder))

    def _check(self, done: subprocess.CompletedProcess[str]) -> None:
        if done.returncode:
            # The source that a compiler quotes, after a bar, only repeats an #error.
            lines = [line for line in done.stderr.splitlines() if " | " not in line[:12]]
            errors = [line for line in lines if "error" in line.lower() or "undefined" in line]
            summary = "; ".join((errors or lines)[:3])[:600] or f"status {done.returncode}"
            error = VerificationError(f"{self.name} could not build the C: {summary}")
            error.add_note(done.stderr[:8000])
            raise error


def _run_tool(command: Sequence[str], folder: Path | None) -> subprocess.CompletedProcess[str]:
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


def require_zig(purpose: str) -> str:
    if not (zig := _zig()):
        raise _no_zig(f"{purpose} needs zig")
    return zig


def _find_program(name: str) -> str | None:
    path = shutil.which(name)
    return str(Path(path).absolute()) if path else None


def cross_toolchain(board: Board, compiler: str | None, flags: Sequence[str] = ()) -> Toolchain:
    """Finds a board's compiler: "zig", "gcc", a path to the core's GCC, or None for any."""
    zig = _zig()
    # Profiling needs the frame pointer, and GCC refuses to omit it.
    bare = _BARE if "-pg" in flags else (*_BARE, "-fomit-frame-pointer")
    if compiler == "zig" or (compiler is None and (zig or not _find_program(board.gcc_name))):
        if not zig:
            other = f"{board.gcc_name} or " if compiler is None else ""
            raise _no_zig(f"building for a board needs a cross compiler, {other}zig")
        # `zig cc` first builds its runtime library, which takes a while and is seldom needed.
        headers = str(Path(zig).with_name("lib") / "include")
        clang = zig, "clang", *board.clang, "-nostdinc", "-isystem", headers
        # The library must pass floats as the model's code does.
        is_soft = last_value(flags, "-mfloat-abi=") in ("soft", "softfp")
        system = [word.replace("eabihf", "eabi") if is_soft else word for word in board.zig]
        linkers = (
            Linker((zig, "ld.lld"), is_direct=True, takes_flags=False),
            Linker((zig, "cc", *system, "-O2"), takes_flags=False),
        )
        return Toolchain("zig", (*clang, *bare, *TUNING["Clang"]), linkers)
    name = board.gcc_name if compiler in (None, "gcc") else str(compiler)
    if not (gcc := _find_program(name)):
        raise UnsupportedError(
            f"there is no compiler {name!r}",
            remedy=f"choose zig, gcc or the path of {board.gcc_name}",
        )
    if not _run_tool([gcc, "-dumpmachine"], Path(gcc).parent).stdout.startswith(board.gcc_machine):
        raise OptionError(
            f"{name} does not build for this target", remedy=f"use zig or {board.gcc_name}"
        )
    core = not_overridden(board.gcc, flags)
    linker = gcc, *core, "-nostdlib"
    linkers = Linker(linker, ("-lgcc",)), Linker(linker, ("-lm", "-lc", "-lgcc"))
    return Toolchain(Path(name).name, (gcc, *core, *bare, *TUNING["GNU"]), linkers)


def linux_toolchain(target: Target, compiler: str | None) -> Toolchain:
    """Finds a Linux cross compiler. It links statically, so that QEMU needs no libraries."""
    gcc = f"{target.isa.architecture}-linux-gnu-gcc"
    if compiler == "zig" or (compiler is None and not _find_program(gcc)):
        if not (zig := _zig()):
            raise _no_zig(f"verifying needs a cross compiler, {gcc} or zig")
        # Zig has its own names for the extensions.
        names = ("baseline", *target.isa.features)
        system = f"{target.isa.architecture}-linux-musl"
        command: tuple[str, ...] = zig, "cc", "-target", system, f"-mcpu={'+'.join(names)}"
        return Toolchain("zig", command, (Linker((*command, "-static"), ("-lm",)),))
    name = gcc if compiler in (None, "gcc") else str(compiler)
    if not (path := _find_program(name)):
        raise UnsupportedError(f"there is no compiler {name!r}", remedy=f"use zig or {gcc}")
    if not _run_tool([path, "-dumpmachine"], Path(path).parent).stdout.startswith(
        target.isa.architecture
    ):
        raise OptionError(
            f"{name} does not build for {target.isa.architecture}", remedy=f"use zig or {gcc}"
        )
    linker = Linker((path, "-static"), ("-lm",))
    return Toolchain(Path(name).name, (path, *target.isa.c_flags), (linker,))


def native_toolchain(target: Target, compiler: str | None) -> Toolchain:
    """Finds the host's compiler: "zig", a command, or None for $CC, then cc, then zig."""
    if target.isa.architecture not in ("", architecture()):
        raise OptionError(
            f"cannot build {target.isa.name} code for this machine", remedy="use the target host"
        )
    name = compiler or os.environ.get("CC") or ("cc" if _find_program("cc") else "zig")
    if name == "zig":
        if not (zig := _zig()):
            raise _no_zig("this needs a C compiler, such as zig")
        # By default it would use all that this CPU has.
        command: tuple[str, ...] = zig, "cc", "-mcpu=baseline"
    else:
        program, *options = (
            [name]
            if _find_program(name)
            else (split_command(name, "the compiler's command") or [name])
        )
        if not (path := _find_program(program)):
            raise UnsupportedError(
                f"there is no compiler {name!r}", remedy="choose another, or zig"
            )
        command = path, *options
    flags = *target.isa.c_flags, "-fno-asynchronous-unwind-tables"
    return Toolchain(Path(name).name, (*command, *flags), (Linker(command, ("-lm",)),))
